"""Which lines and which program the user wants to stop in."""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from bevel.errors import BevelError, printable


@dataclass(eq=False)
class Line:
    file: str  # as the user wrote it: a path, or the end of one
    number: int
    path: str
    has_stopped: bool = False

    def is_in(self, file: str, first: int, last: int) -> bool:
        if not first <= self.number <= last:
            return False
        return os.path.abspath(file).endswith(os.sep + self.file) or os.path.realpath(file) == self.path


def lines() -> Sequence[Line]:
    return _parsed(os.environ.get("BEVEL_BREAK", "").strip())


@functools.cache
def _parsed(setting: str) -> list[Line]:
    found = []
    for place in re.split(r"(?<=\d),", setting) if setting else ():
        if not (parts := re.fullmatch(r"(.+):([1-9]\d*)", place.strip())):
            raise BevelError("bad-setting", f"`{place}` names no line to stop at", hint="write FILE:LINE")
        found.append(Line(parts[1], int(parts[2]), os.path.realpath(parts[1])))
    atexit.register(_tell_of_unreached, setting, found)
    return found


def _tell_of_unreached(setting: str, wanted: Sequence[Line]) -> None:
    for line in wanted if setting == os.environ.get("BEVEL_BREAK", "").strip() else ():
        if not line.has_stopped:
            reason = "PYTHONBREAKPOINT is 0" if is_off() else "no kernel ran a statement there"
            say(f"this process never stopped at {line.file}:{line.number}: {reason}")


def program() -> tuple[int, ...] | None:
    if not (setting := os.environ.get("BEVEL_BREAK_PROGRAM", "").strip()):
        return None
    if not re.fullmatch(r"\d+(, *\d+){0,2}", setting):
        raise BevelError("bad-setting", f"`{setting}` names no program", hint="give its ids, such as 3 or 1,0,2")
    return (*map(int, setting.split(",")), 0, 0)[:3]


def is_off() -> bool:
    """Whether Python's own `breakpoint()` would do nothing."""
    is_usual = sys.breakpointhook is sys.__breakpointhook__ and not sys.flags.ignore_environment
    return is_usual and os.environ.get("PYTHONBREAKPOINT") == "0"


def say(text: str) -> None:
    sys.stdout.flush()
    print(printable(f"bevel: {text}"), file=sys.stderr)
