"""Which accesses of other programs come before the running one's, through the atomics between them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import NamedTuple


class Release(NamedTuple):
    segment: int  # that it ends
    barrier: int  # the time of the last one before it
    site: int


class Ordering:
    """A *segment* is a stretch of one program's time between atomics. A set of segments is the bits of an integer."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.programs: list[int] = []
        self.known: dict[int, int] = {}  # for each program, the segments that are behind it
        self.released: dict[int, int] = {}  # for each address
        self.releases: dict[int, list[Release]] = {}  # for each program

    def start_segment(self, program: int, now: int) -> None:
        self.known[program] = self.known.get(program, 0) | 1 << len(self.starts)
        self.starts.append(now)
        self.programs.append(program)

    def acquire(self, addresses: Iterable[int]) -> None:
        for segments in {id(x): x for x in map(self.released.get, addresses) if x}.values():
            self.known[self.programs[-1]] |= segments

    def release(self, addresses: Iterable[int], barrier: int, site: int) -> None:
        self.releases.setdefault(self.programs[-1], []).append(Release(len(self.starts) - 1, barrier, site))
        known = self.known[self.programs[-1]]
        for address in addresses:
            self.released[address] = self.released[address] | known if address in self.released else known

    def finish(self, program: int) -> None:
        del self.known[program]

    def program_at(self, time: int) -> int:
        return self.programs[bisect.bisect(self.starts, time) - 1]

    def last_release(self, time: int) -> Release | None:
        """The last that is behind the running program, by the other program that ran at this time."""
        other, known = self.program_at(time), self.known[self.programs[-1]]
        releases = self.releases.get(other, []) if other != self.programs[-1] else []
        return next((release for release in reversed(releases) if known >> release.segment & 1), None)

    def ordered_range(self, time: int) -> tuple[int, int]:
        """The times of the segment that holds this one, if that is behind the running program. Otherwise none."""
        segment = bisect.bisect(self.starts, time) - 1
        is_behind = self.known[self.programs[-1]] >> segment & 1
        return (self.starts[segment], self.starts[segment + 1]) if is_behind else (0, 0)
