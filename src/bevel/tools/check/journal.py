"""How other processes report to the one that opened a check: each appends to a file of its own, as it goes."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path

from bevel.tools.check.findings import Tally


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder, self._read_so_far = Path(folder), dict[Path, int]()

    def write(self, tally: Tally) -> None:
        """A child that outlives the check has no one to tell."""
        with contextlib.suppress(FileNotFoundError), (self.folder / str(os.getpid())).open("ab") as file:
            file.write(pickle.dumps(tally))

    def news(self) -> Iterator[Tally]:
        for path in sorted(self.folder.glob("*")):
            with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):  # one half written
                file.seek(self._read_so_far.get(path, 0))
                while True:
                    tally, self._read_so_far[path] = pickle.load(file), file.tell()
                    yield tally
