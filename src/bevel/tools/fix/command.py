"""Goes through the files, and reports."""

from __future__ import annotations

import difflib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bevel.errors import BevelError, printable
from bevel.frontends.source.names import Imports
from bevel.ir.limits import checked_nodes
from bevel.progress import Task
from bevel.tools.fix.edits import apply_fixes
from bevel.tools.fix.finder import Level, Search, find_fixes
from bevel.tools.fix.source_file import NotTriton, SourceFile
from bevel.tools.fix.summary import Summary

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def fix_paths(paths: Sequence[Path], diff: bool = False, check: bool = False, level: Level = Level.EXACT) -> int:
    """Returns the exit status."""
    report, summary, imports = sys.stderr if diff else sys.stdout, Summary(), Imports()

    def complain(error: BevelError) -> None:
        summary.errors += 1
        sys.stdout.flush()
        print(error, file=sys.stderr)

    def say(line: str) -> None:
        encoding = report.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=report)

    files = list(_python_files(paths, complain))
    with Task("fixing", len(files), "files") as task:
        for path in files:
            try:
                source = SourceFile(path)
                search, data = fixed(source, level, imports)
                if search.fixes and not (diff or check):
                    source.write(data)
            except NotTriton:
                summary.without_triton += 1
                continue
            except BevelError as error:
                complain(error)
                continue
            finally:
                task.done += 1
            summary.add(search)
            for fix in search.fixes:
                column = len(source.text.splitlines()[fix.node.lineno - 1][: fix.node.col_offset].decode()) + 1
                say(f"{path}:{fix.node.lineno}:{column}: {fix.reason}" + "".join(f" ({note})" for note in fix.notes))
            for name, line, reason in search.unread:
                say(f"{path}:{line}: could not read `{name}`: {reason}")
            if search.fixes and diff:
                _show_diff(path, source.raw, data)
    for text in summary.lines(imports.guessed, writes=not (diff or check)):
        say(text)
    return 2 if summary.errors else 1 if check and summary.removed else 0


def fixed(source: SourceFile, level: Level = Level.EXACT, imports: Imports | None = None) -> tuple[Search, bytes]:
    """What was found in the file, and its new contents."""
    try:
        search = find_fixes(source.module, source.path, imports or Imports(), level, source.ignored_lines)
        if not search.fixes:
            return search, source.raw
        checked_nodes(source.module, str(source.path))  # the edits are checked against the whole file
        return search, source.encoded(apply_fixes(source, search.fixes))
    except RecursionError:
        raise BevelError("syntax", f"`{source.path}` nests too deeply, and was skipped") from None


def _python_files(paths: Sequence[Path], complain: Callable[[BevelError], None]) -> Iterator[Path]:
    """A file that is named is always taken. Each file comes once, however many paths lead to it."""
    seen = set()
    for path in paths:
        for file in _walk(path, complain) if os.path.isdir(path) else [path]:
            if os.path.exists(file) and not os.path.isfile(file):
                complain(BevelError("unreadable-file", f"`{file}` is not a regular file"))
            elif (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _walk(top: Path, complain: Callable[[BevelError], None]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        complain(BevelError("unreadable-file", f"`{error.filename}` cannot be read: {error.strerror}"))

    for folder, folders, files in os.walk(top, onerror=unreadable):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and name not in _SKIPPED_FOLDERS
            if not os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
        )
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py") and not name.startswith("."))


def _show_diff(path: Path, old: bytes, new: bytes) -> None:
    """For `patch`, byte for byte; for a terminal, with control characters spelled out."""
    name = os.fsencode(printable(str(path))) + b"\t" * (" " in str(path))
    before, after = (io.BytesIO(data).readlines() for data in (old, new))
    sys.stdout.flush()
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, name, name):
        if sys.stdout.isatty():
            line = printable(line.rstrip(b"\r\n").decode(errors="replace").expandtabs(4)).encode() + b"\n"
        sys.stdout.buffer.write(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    sys.stdout.buffer.flush()
