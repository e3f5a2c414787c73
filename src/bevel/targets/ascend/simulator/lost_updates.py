"""The one race between cores that running them in turn would hide with a right-looking result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bevel.errors import BevelError, Location
from bevel.targets.ascend.simulator.core import Group
from bevel.targets.ascend.simulator.memory import HostRows

_MAX_TRIED = 1000  # places that two cores write; they may all be stores of equal values
_HINT = (
    "on an NPU the cores run at once, and one update would be lost; use an atomic, or give each program its own part"
)


class _Access(NamedTuple):
    rows: HostRows
    core: int
    order: int
    loc: Location | None


class Traffic:
    """Each core's accesses to the user's tensors over one launch."""

    def __init__(self) -> None:
        self.reads: dict[int, list[HostRows]] = {}
        self.writes: list[_Access] = []

    def record(self, number: int, group: Group) -> None:
        reads = self.reads.setdefault(number, [])
        for rows, (pipe, place, wrote) in (x for core in group.cores for x in core.host_log.whole):
            if wrote:
                self.writes.append(_Access(rows, number, len(reads), group.queues[pipe].log[place - 1].loc))
            else:
                reads.append(rows)

    def check(self) -> None:
        """Objects if a core reads bytes and later writes them, and another core writes them too."""
        for _, (one, other, shared) in zip(range(_MAX_TRIED), self._written_twice()):
            for write, conflicting in ((one, other), (other, one)):
                if not write.rows.atomic and any(map(shared.meets, self.reads[write.core][: write.order])):
                    where = f" (line {conflicting.loc.line})" if conflicting.loc else ""
                    message = (
                        f"core {write.core} reads and writes back bytes that core {conflicting.core} writes too{where}"
                    )
                    raise BevelError("lost-update", message, write.loc, _HINT)

    def _written_twice(self) -> Iterator[tuple[_Access, _Access, HostRows]]:
        if len(self.reads) < 2 or all(x.rows.atomic for x in self.writes):
            return
        addresses, counts, pitches, widths = np.array([x.rows[1:5] for x in self.writes]).T
        owners = np.repeat(np.arange(len(self.writes)), counts)
        starts = addresses[owners] + pitches[owners] * (np.arange(len(owners)) - (counts.cumsum() - counts)[owners])
        order = np.argsort(starts, kind="stable")
        owners, starts = owners[order], starts[order]
        ends = starts + widths[owners]
        reach = np.maximum.accumulate(ends)
        farthest = np.maximum.accumulate(np.where(ends == reach, np.arange(len(ends)), 0))
        for k in np.flatnonzero(starts[1:] < reach[:-1]) + 1:
            one, other = self.writes[owners[k]], self.writes[owners[farthest[k - 1]]]
            if one.core != other.core:
                width = int(min(ends[k], reach[k - 1]) - starts[k])
                yield one, other, one.rows._replace(address=int(starts[k]), rows=1, width=width)
