"""A finding, and how it reads in a terminal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from bevel.errors import Location, call_chain, counted, excerpt, printable

KINDS = {
    "out-of-bounds": "An access falls outside its argument's view.",
    "undefined-lane": "An undefined lane reaches a store, an address, a mask or a branch.",
    "offset-overflow": "Integer arithmetic that feeds an address wraps.",
    "race": "Two accesses touch one address, one of them writes, and nothing orders them.",
    "wrong-padding": "Padding changes a reduction or makes a NaN, and that is stored.",
}


class Related(NamedTuple):
    location: Location
    message: str


@dataclass
class Finding:
    """One kind of fault at one place. `notes` describe its first occurrence, and `count` is of elements."""

    kind: str
    location: Location
    kernel: str
    message: str
    hint: str
    notes: list[str] = field(default_factory=list)
    related: list[Related] = field(default_factory=list)
    count: int = 0

    @property
    def severity(self) -> str:
        return "warning" if self.kind == "wrong-padding" else "error"

    def __str__(self) -> str:
        places = [self.location, *(other.location for other in self.related)]
        gutter = " " * max(len(str(place.line)) for place in places)
        lines = [f"{self.severity}[{self.kind}]: {self.message}", *excerpt(self.location, gutter)]
        callers = (f"called from {caller}" for caller in call_chain(self.location.caller))
        notes = [*self.notes, *[f"{counted(self.count, 'lane')} in all"] * bool(self.count), *callers]
        lines += [f"{gutter} = note: {note}" for note in notes]
        for other in self.related:
            lines += [f"note: {other.message}", *excerpt(other.location, gutter)]
        return "\n".join(map(printable, [*lines, f"{gutter} = help: {self.hint}"]))
