"""A cursor over IR text. Its complaints carry the line and the column."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from bevel.errors import BevelError, Location

T = TypeVar("T")
_GAP = re.compile(r"(?:\s+|//[^\n]*)*")


class Scanner:
    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.position = 0
        self.starts_line = True
        self._advance(0)

    def _advance(self, to: int) -> None:
        gap = _GAP.match(self.text, to)
        assert gap is not None
        self.position, self.starts_line = gap.end(), "\n" in gap[0] or gap.end() == len(self.text)

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def location(self, position: int | None = None) -> Location:
        position = self.position if position is None else position
        return Location(
            self.file, self.text.count("\n", 0, position) + 1, position - self.text.rfind("\n", 0, position)
        )

    def error(self, message: str, position: int | None = None, hint: str | None = None) -> BevelError:
        return BevelError("malformed-ir", message, self.location(position), hint)

    def _unexpected(self, wanted: str) -> BevelError:
        found = self.text[self.position : self.position + 40].split()
        return self.error(f"expected {wanted}, found {f'`{found[0]}`' if found else 'the end of the text'}")

    def sees(self, literal: str) -> bool:
        return self.text.startswith(literal, self.position)

    def accept(self, literal: str) -> bool:
        if found := self.sees(literal):
            self._advance(self.position + len(literal))
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self._unexpected(f"`{literal}`")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self._advance(found.end())
        return found

    def read(self, pattern: re.Pattern[str], wanted: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self._unexpected(wanted)

    def separated(self, item: Callable[[], T], until: str | None = None) -> list[T]:
        """Items with commas between them. With `until` there may be none, and that closing text is consumed."""
        if until and self.accept(until):
            return []
        items = [item()]
        while self.accept(","):
            items.append(item())
        if until:
            self.expect(until)
        return items
