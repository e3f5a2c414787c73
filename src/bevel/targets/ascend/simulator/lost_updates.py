"""The one race between cores that running them in turn would hide with a right-looking result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bevel.errors import BevelError, Location
from bevel.ir.types import Array
from bevel.targets.ascend.simulator.core import Group
from bevel.targets.ascend.simulator.memory import HostRows

_MAX_TRIED = 1000  # places that two cores write; they may all be stores of equal values
_NO_SHIFT = np.zeros(1, np.int64)
_HINT = (
    "on an NPU the cores run at once, and one update would be lost; use an atomic, or give each program its own part"
)


class _Access(NamedTuple):
    rows: HostRows
    core: int
    order: int
    loc: Location | None


class _Runs(NamedTuple):
    """Each row of some accesses, on each of their cores, by rising address."""

    starts: Array
    ends: Array
    cores: Array
    owners: Array  # among the accesses

    @classmethod
    def of(cls, accesses: Sequence[_Access]) -> _Runs:
        shifts = [x.rows.shifts.each if x.rows.shifts else _NO_SHIFT for x in accesses]
        owners, lanes = _numbered(np.array([len(x) for x in shifts]))
        addresses, counts, pitches, widths, firsts = np.array([(*x.rows[1:5], x.core) for x in accesses])[owners].T
        which, rows = _numbered(counts)
        starts = (addresses + np.concatenate(shifts))[which] + pitches[which] * rows
        order = np.lexsort((cores := (firsts + lanes)[which], starts))
        return cls(starts[order], (starts + widths[which])[order], cores[order], owners[which][order])

    def meetings(self) -> Iterator[tuple[int, int]]:
        """Each run that starts inside another core's, with the one before it that reaches farthest."""
        reach = np.maximum.accumulate(self.ends)
        farthest = np.maximum.accumulate(np.where(self.ends == reach, np.arange(len(reach)), 0))[:-1]
        found = np.flatnonzero((self.starts[1:] < reach[:-1]) & (self.cores[1:] != self.cores[farthest]))
        return zip(found + 1, farthest[found])


def _numbered(counts: Array) -> tuple[Array, Array]:
    """For each of so many items of each owner, the owner and the item's number."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def keep_apart(group: Group) -> bool:
    """Whether no group of the cores in lockstep has touched a byte that another has written."""
    whole = [x for core in group.cores for x in core.host_log.whole]
    reads, writes = ([_Access(rows, 0, 0, None) for rows, stamp in whole if stamp[2] == x] for x in (False, True))
    if not writes:
        return True
    written = _Runs.of(writes)
    if next(written.meetings(), None):
        return False
    reach = np.maximum.accumulate(written.ends)
    if not (reads := [x for x in reads if x.rows.address < reach[-1] and written.starts[0] < x.rows.end]):
        return True
    read, turns = _Runs.of(reads), np.r_[0, np.cumsum(written.cores[1:] != written.cores[:-1])]
    first, last = np.searchsorted(reach, read.starts, "right"), np.searchsorted(written.starts, read.ends) - 1
    first, last, cores = (x[first <= last] for x in (first, last, read.cores))
    return bool(((turns[first] == turns[last]) & (written.cores[first] == cores)).all())


class Traffic:
    """Each core's accesses to the user's tensors over one launch. Cores in lockstep go by the first one's number."""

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
        if len(self.reads) < 2 or all(x.rows.atomic for x in self.writes):
            return
        runs = _Runs.of(self.writes)
        for later, earlier in itertools.islice(runs.meetings(), _MAX_TRIED):
            start, end = int(runs.starts[later]), int(min(runs.ends[later], runs.ends[earlier]))
            for one, other in ((later, earlier), (earlier, later)):
                write, conflicting = (self.writes[runs.owners[k]] for k in (one, other))
                shared = write.rows._replace(address=start, rows=1, width=end - start, shifts=None)
                reads = (x.of_core(runs.cores[one] - write.core) for x in self.reads[write.core][: write.order])
                if not write.rows.atomic and any(map(shared.meets, reads)):
                    where = f" (line {conflicting.loc.line})" if conflicting.loc else ""
                    mine, theirs = runs.cores[[one, other]]
                    message = f"core {mine} reads and writes back bytes that core {theirs} writes too"
                    raise BevelError("lost-update", message + where, write.loc, _HINT)
