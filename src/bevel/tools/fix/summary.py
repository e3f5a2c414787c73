"""The last lines of a run: what was read, what was not, and what came of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bevel.tools.fix.finder import Search


@dataclass
class Summary:
    files: int = 0
    changed: int = 0
    removed: int = 0
    withheld: int = 0
    kernels: int = 0
    unread: int = 0
    errors: int = 0  # files and folders that could not be read or written
    without_triton: int = 0  # files that do not parse, and need not

    def add(self, search: Search) -> None:
        self.files += 1
        self.changed += bool(search.fixes)
        self.removed += len(search.fixes)
        self.withheld += search.withheld
        self.kernels += search.read
        self.unread += len(search.unread)

    def lines(self, guessed: Mapping[str, set[str]], writes: bool) -> Iterator[str]:
        for module, names in sorted(guessed.items()):
            listed = " and ".join(f"`{name}`" for name in sorted(names))
            yield f"Took {listed} from `{module}` to be Triton's: no source was found that says otherwise."
        read = f"Read {_count(self.kernels, 'kernel')}"
        read += f", and could not read {self.unread:,}." if self.unread else "."
        if self.errors:
            read += f" Skipped {_count(self.errors, 'path')} because of errors."
        if self.without_triton:
            read += f" Skipped {_count(self.without_triton, 'unparsable file')} with no Triton."
        yield read
        offer = f" --assume-float32 would remove {self.withheld}{' more' * bool(self.removed)}." * bool(self.withheld)
        if self.removed:
            verb, files = "Removed" if writes else "Would remove", f"{self.changed} of {_count(self.files, 'file')}"
            yield f"{verb} {_count(self.removed, 'operation')} in {files}.{offer}"
        else:
            yield f"Nothing to remove in {_count(self.files, 'file')}.{offer}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
