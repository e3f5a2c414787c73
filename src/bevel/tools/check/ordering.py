"""Which accesses of other programs come before the running one's, through the atomics between them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable


class Ordering:
    """A *segment* is a stretch of one program's time between atomics. A set of segments is the bits of an integer."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.programs: list[int] = []
        self.known: dict[int, int] = {}  # for each program, the segments that are behind it
        self.released: dict[int, int] = {}  # for each address

    def start_segment(self, program: int, now: int) -> None:
        self.known[program] = self.known.get(program, 0) | 1 << len(self.starts)
        self.starts.append(now)
        self.programs.append(program)

    def acquire(self, addresses: Iterable[int]) -> None:
        for segments in {id(x): x for x in map(self.released.get, addresses) if x}.values():
            self.known[self.programs[-1]] |= segments

    def release(self, addresses: Iterable[int]) -> None:
        known = self.known[self.programs[-1]]
        for address in addresses:
            self.released[address] = self.released[address] | known if address in self.released else known

    def finish(self, program: int) -> None:
        del self.known[program]

    def program_at(self, time: int) -> int:
        return self.programs[bisect.bisect(self.starts, time) - 1]

    def ordered_range(self, time: int) -> tuple[int, int]:
        """The times of the segment that holds this one, if that is behind the running program. Otherwise none."""
        segment = bisect.bisect(self.starts, time) - 1
        is_behind = self.known[self.programs[-1]] >> segment & 1
        return (self.starts[segment], self.starts[segment + 1]) if is_behind else (0, 0)
