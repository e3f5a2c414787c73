"""What each pipe did when, in estimated cycles."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from bevel.runtime.estimates import Timing
from bevel.runtime.insight import Bar, Timeline
from bevel.targets.ascend.simulator.core import Group, Record

_MAX_BARS = 3000


class Track(NamedTuple):
    core: str
    pipe: str
    records: Sequence[Record]

    @property
    def busy(self) -> float:
        ends = [0.0, *(record.end for record in self.records)]
        return sum(record.end - max(record.start, before) for record, before in zip(self.records, ends))


class Estimate(NamedTuple):
    """Of the group of cores that takes longest."""

    cycles: float
    megahertz: int
    tracks: Sequence[Track]
    scalar_cycles: int = 0  # of the busiest scalar unit, if they were counted

    @classmethod
    def of(cls, group: Group) -> Estimate:
        tracks = [Track(x.core.kind, x.pipe.name, [y for y in x.log if y.end > y.start]) for x in group.queues]
        return cls(group.cycles, group.chip.megahertz, [track for track in tracks if track.records])

    @property
    def busiest(self) -> tuple[str, float]:
        """A pipe, and the share of the time for which it works."""
        pipe, busy = max([("S", self.scalar_cycles), *((x.pipe, x.busy) for x in self.tracks)], key=lambda x: x[1])
        return pipe, min(busy / self.cycles, 1.0) if busy else 1.0

    def timing(self) -> Timing:
        tracks = sorted(self.tracks, key=lambda track: track.busy)  # of two vector cores, the busier counts
        return Timing(self.cycles, self.megahertz, {(x.core, x.pipe): x.busy for x in tracks})

    def summary(self) -> str:
        pipe, share = self.busiest
        time = f"{self.cycles:,.0f} cycles ({self.cycles / self.megahertz:,.1f} us)"
        return (
            f"an estimated {time}; the busiest pipe is {'the scalar pipe S' if pipe == 'S' else pipe}, at {share:.0%}"
        )

    def picture(self) -> Timeline:
        ends = sorted(record.end for track in self.tracks for record in track.records)[:_MAX_BARS]
        bars = [
            Bar(x.name, round(x.start), round(x.end), row, row + 1, x.loc, f"{x.end - x.start:,.0f} cycles")
            for row, track in enumerate(self.tracks)
            for x in track.records
            if x.end <= ends[-1]
        ]
        rows = [f"{track.core} {track.pipe}" for track in self.tracks]
        caption = f"It takes {self.summary()}." + " Only the start is drawn." * (len(ends) == _MAX_BARS)
        return Timeline("Pipes", "The core that takes longest", bars, "estimated cycles", rows=rows, caption=caption)


def as_perfetto(launches: Sequence[tuple[str, Estimate]]) -> str:
    """In the JSON trace format: a process for each launch, and a thread for each pipe."""
    events = []
    for process, (kernel, estimate) in enumerate(launches, 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"{kernel} (estimated)"}})
        for thread, track in enumerate(estimate.tracks, 1):
            place, free = {"pid": process, "tid": thread}, 0.0
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": f"{track.core} {track.pipe}"}})
            for record in track.records:  # slices of one thread must not overlap
                start, free = max(record.start, free), record.end
                times = {"ts": start / estimate.megahertz, "dur": (free - start) / estimate.megahertz}
                events.append({"ph": "X", "name": record.name, **place, **times, "args": {"at": str(record.loc or "")}})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})
