"""Which flags and barriers one region needs. A region may run many times, so its statements are taken as periodic.

This follows the simulator's vector clocks at compile time: what each pipe knows to have ended on each other.
A position counts statements through several runs of the region. A need that is already known gets nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bevel.targets.ascend.machine import Pipe

_NEVER, _WORTH_PRUNING = -(1 << 30), 4000
_PIPES, _ALL, _SCALAR = tuple(Pipe), Pipe.ALL, Pipe.S
Clock = dict[Pipe, int]


class Sync(NamedTuple):
    """`target` waits, before statement `before`, for what `source` did up to statement `after`, `distance` runs ago.

    With one pipe as both, it is a barrier.
    """

    source: Pipe
    target: Pipe
    after: int
    before: int
    distance: int

    @property
    def is_flag(self) -> bool:
        return self.source is not self.target

    def as_full_barrier(self) -> Sync:
        return Sync(Pipe.ALL, Pipe.ALL, self.before - 1, self.before, 0)


def _merged(one: Clock, other: Clock) -> Clock:
    merged = one
    for pipe, position in other.items():
        if position > one.get(pipe, _NEVER):
            merged = one.copy() if merged is one else merged
            merged[pipe] = position
    return merged


class Replay:
    """Goes through the runs, and yields each need of the last run that `syncs` leave unmet. They may grow meanwhile."""

    def __init__(self, count: int, needs: Sequence[Sync], syncs: list[Sync], runs: int) -> None:
        self.count, self.syncs, self.runs = count, syncs, runs
        self.needs = defaultdict[int, list[Sync]](list)
        for need in sorted(needs, key=lambda x: (x.distance, not x.is_flag, -x.after)):
            self.needs[need.before].append(need)
        self.known = defaultdict[Pipe, Clock](dict)
        self.history: list[dict[Pipe, Clock]] = []  # after each position

    def signal(self, sync: Sync, run: int) -> Clock:
        position = (run - sync.distance) * self.count + sync.after
        return {**self.history[position].get(sync.source, {}), sync.source: position} if position >= 0 else {}

    def apply(self, sync: Sync, run: int) -> None:
        last = run * self.count + sync.before - 1
        source, target, known = sync.source, sync.target, self.known
        if source is not target:
            learnt = self.signal(sync, run)
        elif source is _ALL:  # nothing is known of any later position
            return known.update(dict.fromkeys(_PIPES, dict.fromkeys(_PIPES, last)))
        else:
            learnt = {source: last}
        for pipe in (
            _PIPES if target is _SCALAR else (target,)
        ):  # all that the scalar unit issues inherits what it knows
            known[pipe] = _merged(known[pipe], learnt)
        return None

    def __iter__(self) -> Iterator[Sync]:
        waits = defaultdict[int, list[Sync]](list)
        for sync in sorted(self.syncs, key=lambda x: x.is_flag):
            waits[sync.before].append(sync)
        for run in range(self.runs):
            for statement in range(self.count):
                for sync in waits.get(statement, ()):
                    self.apply(sync, run)
                for need in self.needs.get(statement, ()) if run == self.runs - 1 else ():
                    position = (run - need.distance) * self.count + need.after
                    if self.known[need.target].get(need.source, _NEVER) < position:
                        yield need
                        if self.syncs and self.syncs[-1] is need:
                            self.apply(need, run)
                self.history.append({**self.known})

    def passed_at_set(self, sync: Sync) -> int:
        """The last statement before which the waiting pipe is known to have waited, when the flag is set."""
        base = (self.runs - 1) * self.count
        if sync.target is Pipe.S:
            return sync.after
        return self.history[base + sync.after].get(sync.source, {}).get(sync.target, _NEVER) - base


def fewest_syncs(count: int, needs: Sequence[Sync]) -> list[Sync]:
    syncs, runs = list[Sync](), 2 + max((x.distance for x in needs), default=0)
    for wanted, played in (([x for x in needs if not x.distance], 1), (needs, runs)):
        for need in Replay(count, wanted, syncs, played):
            syncs.append(need)
    # With one stage, a flag that serves for several would cost the overlap of one run with the next.
    syncs = joined(syncs, lambda sync: sync.distance > 1)
    for sync in sorted(syncs, key=lambda x: (x.is_flag, -x.distance)) if len(syncs) * count <= _WORTH_PRUNING else ():
        rest = [x for x in syncs if x is not sync]
        syncs = syncs if next(iter(Replay(count, needs, rest, runs)), None) else rest
    return syncs


def joined(syncs: Sequence[Sync], may_join: Callable[[Sync], bool]) -> list[Sync]:
    """One flag can serve for several whose sets all come before their waits."""
    found: list[Sync] = []
    for sync in sorted(syncs, key=lambda x: (x.source.name, x.target.name, x.distance, x.before)):
        last = found[-1] if found else None
        is_alike = last and sync.is_flag and (last.source, last.target, last.distance) == (*sync[:2], sync.distance)
        if last and is_alike and may_join(sync) and (sync.distance or sync.after < last.before):
            found[-1] = last._replace(after=max(last.after, sync.after))
        else:
            found.append(sync)
    return found
