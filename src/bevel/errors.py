"""The errors that Bevel raises on purpose, and how they are drawn."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

PLEASE_REPORT = "this is a fault in Bevel, not in your kernel; please report it"


class Location(NamedTuple):
    """A place in the user's source. Lines and characters count from 1; column 0 means the whole line."""

    file: str
    line: int
    column: int = 0
    caller: Location | None = None

    @classmethod
    def at_byte(cls, file: str, line: int, column: int, caller: Location | None = None) -> Location:
        """Python's syntax trees, and so Triton, count a line's bytes in UTF-8."""
        is_at_hand = file in linecache.cache or os.path.isfile(file)
        if column > 1 and is_at_hand and not (text := linecache.getline(file, line)).isascii():
            column = len(text.encode(errors="replace")[: column - 1].decode(errors="ignore")) + 1
        return cls(file, line, column, caller)

    @property
    def byte_offset(self) -> int:
        """As a syntax tree would give it."""
        before = linecache.getline(self.file, self.line)[: max(self.column - 1, 0)]
        return self.column - 1 + len(before.encode(errors="replace")) - len(before)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")


def call_chain(loc: Location | None) -> Iterator[Location]:
    """The place itself, and then each of its callers."""
    while loc:
        yield loc
        loc = loc.caller


class BevelError(Exception):
    """Something that Bevel cannot or will not do. `name` is a short, stable label such as `unsupported-op`."""

    def __init__(
        self,
        name: str,
        message: str,
        location: Location | None = None,
        hint: str | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        Exception.__init__(self, name, message, location, hint)
        self.name, self.message, self.location, self.hint, self.notes = name, message, location, hint, notes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)

    def __str__(self) -> str:
        lines = [f"error[{self.name}]: {self.message}"]
        gutter = " " * len(str(self.location.line)) if self.location else ""
        if self.location:
            lines += excerpt(self.location, gutter)
            lines += [f"{gutter} = note: called from {caller}" for caller in call_chain(self.location.caller)]
        lines += [f"{gutter} = {note}" for note in self.notes]
        if self.hint:
            lines.append(f"{gutter} = help: {self.hint}")
        return "\n".join(map(printable, lines))


class OutOfRoom(BevelError):
    """A kernel needs `required` bytes of an on-chip memory that has `limit`."""

    def __init__(
        self,
        name: str,
        message: str,
        location: Location | None = None,
        hint: str | None = None,
        notes: Sequence[str] = (),
        required: int | None = None,
        limit: int | None = None,
    ) -> None:
        BevelError.__init__(self, name, message, location, hint, notes)
        self.required, self.limit = required, limit


class MissingName(BevelError, AttributeError):  # type: ignore[misc]
    """So that `hasattr` still answers."""


def internal_error(message: str, location: Location | None = None) -> BevelError:
    return BevelError("internal", message, location, PLEASE_REPORT)


def calling_line(*packages: str) -> Location | None:
    """The innermost line on the stack that is not Bevel's, Triton's or these packages': the user's launch."""
    frame, passed = inspect.currentframe(), ("bevel", "triton", "importlib", "ast", *packages)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in passed:
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def excerpt(at: Location, gutter: str) -> list[str]:
    lines = [f"{gutter}--> {at}"]
    source = linecache.getline(at.file, at.line).rstrip()
    if source:
        indent = len(source) - len(source.lstrip())
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"  # it spells out what it cannot show
        before = printable(source[: max(at.column - 1, indent)].expandtabs(4))
        before = before.encode(encoding, "backslashreplace").decode(encoding)
        width = sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in before)
        lines += [f"{gutter} |", f"{at.line:{len(gutter)}} | {source.expandtabs(4)}", f"{gutter} | {' ' * width}^"]
    return lines
