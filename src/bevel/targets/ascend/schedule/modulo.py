"""A loop as a scheduling problem: tasks on in-order pipes, and how long a modulo schedule of them takes.

The scalar unit issues the tasks in the schedule's order and runs ahead of the pipes, until a task makes it wait. So
iterations overlap even in source order, as far as their buffers allow. A task must move to another stage only if
something that it does not depend on stands before it: a stall of the scalar unit, or a waiting task on its own pipe.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bevel.targets.ascend.machine import Pipe

ORDER_ONLY = -(1 << 40)  # the delay of an edge that asks only that one task be issued before the other
GUARD_CYCLES = 3  # each time that the loop's body passes from one stage to another
_PLAYED = 6  # iterations; later ones are taken to be like the last two
_PIPE_NUMBERS = {pipe: number for number, pipe in enumerate(Pipe)}


class Task(NamedTuple):
    """A reservation table. The scalar unit has a span only if it waits for the task to start."""

    lead: int  # the scalar unit's cycles before the first instruction
    issue: int  # and all of them
    spans: Mapping[Pipe, tuple[int, int]]  # from the task's start

    @property
    def length(self) -> int:
        return max((end for _, end in self.spans.values()), default=0)


class Edge(NamedTuple):
    """`second` starts at least `delay` cycles after `first` did, `distance` iterations ago."""

    first: int
    second: int
    distance: int
    delay: int


class Buffer(NamedTuple):
    """One of the loop's own. With a count of 0 stages it has no room of its own, and may share with any other."""

    size: int
    most: int  # stages
    usual: int  # the count that the search starts from
    users: Sequence[int]
    reuses: Sequence[Edge]  # their distance is the count
    if_shared: Sequence[Edge]

    def edges(self, count: int) -> list[Edge]:
        if count > 1:
            return [Edge(x.first, x.second, count, x.delay) for x in self.reuses]
        return [*self.reuses, *(() if count else self.if_shared)]


class Limit(NamedTuple):
    """The bytes that one memory has free at one moment. Buffers that are live then have one stage in it already."""

    free: int
    buffers: Sequence[int]
    live: frozenset[int]


class Schedule(NamedTuple):
    """In its run r, the loop's body issues the tasks in `order`, each for the iteration r - its stage."""

    order: tuple[int, ...]
    stages: tuple[int, ...]  # of each task
    counts: tuple[int, ...]  # of each buffer's stages

    @property
    def depth(self) -> int:
        return max(self.stages, default=0) + 1

    def with_count(self, buffer: int, count: int) -> Schedule:
        return self._replace(counts=(*self.counts[:buffer], count, *self.counts[buffer + 1 :]))


class Cause(NamedTuple):
    """What a task waited for last: a `buffer`'s stage, a task that it depends on, or one that is only ahead of it."""

    task: int
    iteration: int
    is_queued: bool
    buffer: int | None


_Cause = tuple[int, int, bool, int | None]  # its fields, which are several times quicker to make


class Timing(NamedTuple):
    cycles: float  # of all iterations
    interval: float  # between two, once the pipes are full
    starts: Sequence[Sequence[int]]  # by task and iteration
    causes: Sequence[Sequence[_Cause | None]]
    last: _Cause | None  # the task that ends last


@dataclass(frozen=True)
class Problem:
    tasks: Sequence[Task]  # in source order
    edges: Sequence[Edge]
    buffers: Sequence[Buffer] = ()
    limits: Sequence[Limit] = ()
    carried: Sequence[tuple[int, int]] = ()  # a maker of a carried value, and a user, whose stage cannot be earlier
    iterations: int = 1
    deepest: int = 1

    def in_source_order(self) -> Schedule:
        return Schedule(tuple(range(len(self.tasks))), (0,) * len(self.tasks), (0,) * len(self.buffers))

    def fits(self, counts: Sequence[int]) -> bool:
        return all(self.taken(limit, counts) <= limit.free for limit in self.limits)

    def taken(self, limit: Limit, counts: Sequence[int]) -> int:
        return sum((counts[k] - (k in limit.live)) * self.buffers[k].size for k in limit.buffers if counts[k])

    @cached_property
    def _edges_by_count(self) -> list[list[list[tuple[Edge, int | None]]]]:
        return [
            [[(edge, k) for edge in buffer.edges(count)] for count in range(buffer.most + 1)]
            for k, buffer in enumerate(self.buffers)
        ]

    def edges_with(self, counts: Sequence[int]) -> list[tuple[Edge, int | None]]:
        """Each with the buffer whose count it comes from."""
        found: list[tuple[Edge, int | None]] = [(edge, None) for edge in self.edges]
        for choices, count in zip(self._edges_by_count, counts):
            found += choices[count]
        return found

    def allows(self, schedule: Schedule) -> bool:
        """Whether it computes what the source order does, within the limits."""
        stages, ranks = schedule.stages, {task: rank for rank, task in enumerate(schedule.order)}
        return (
            schedule.depth <= self.deepest
            and all(
                count <= buffer.most and (count or len({stages[k] for k in buffer.users}) == 1)
                for buffer, count in zip(self.buffers, schedule.counts)
            )
            and all(stages[maker] <= stages[user] for maker, user in self.carried)
            and all(
                (stages[first], ranks[first]) < (stages[second] + distance, ranks[second])
                for (first, second, distance, _), _ in self.edges_with(schedule.counts)
            )
            and self.fits(schedule.counts)
        )

    @cached_property
    def _reservations(self) -> tuple[list[list[tuple[int, int, int]]], list[int]]:
        """Each task's spans, by the numbers of their pipes; and its length."""
        spans = [[(_PIPE_NUMBERS[pipe], *span) for pipe, span in task.spans.items()] for task in self.tasks]
        return spans, [task.length for task in self.tasks]

    def timing(self, schedule: Schedule) -> Timing:
        """Plays the first few iterations."""
        tasks, stages, depth, (spans, lengths) = self.tasks, schedule.stages, schedule.depth, self._reservations
        awaited: list[list[tuple[int, int, int, int | None]]] = [[] for _ in tasks]
        for (first, second, distance, delay), buffer in self.edges_with(schedule.counts):
            if delay != ORDER_ONLY:
                awaited[second].append((first, distance, delay, buffer))
        switches = sum(stages[x] != stages[y] for x, y in zip(schedule.order, schedule.order[1:]))
        played = min(self.iterations, _PLAYED)
        starts: list[list[int]] = [[] for _ in tasks]
        causes: list[list[_Cause | None]] = [[] for _ in tasks]
        free, holders = [0] * len(_PIPE_NUMBERS), list[_Cause | None]([None] * len(_PIPE_NUMBERS))
        clock, scalar = 0, _PIPE_NUMBERS[Pipe.S]
        for run in range(played + depth - 1):
            clock += GUARD_CYCLES * (switches + 1) * (depth > 1)
            for k in schedule.order:
                if not 0 <= (iteration := run - stages[k]) < self.iterations:
                    continue
                start, cause = clock + tasks[k].lead, holders[scalar]
                for pipe, low, _ in spans[k]:
                    if free[pipe] - low > start:
                        start, cause = free[pipe] - low, holders[pipe]
                for first, distance, delay, buffer in awaited[k]:
                    if iteration >= distance and (ready := starts[first][iteration - distance] + delay) >= start:
                        start, cause = ready, (first, iteration - distance, False, buffer)
                starts[k].append(start)
                causes[k].append(cause)
                holder = k, iteration, True, None
                for pipe, _, high in spans[k]:
                    free[pipe], holders[pipe] = start + high, holder
                clock = max(clock + tasks[k].issue, free[scalar])
        if not tasks:
            return Timing(0, 0, starts, causes, None)
        ends = [max((x[i] + lengths[k], k) for k, x in enumerate(starts)) for i in range(played)]
        (end, last), back = ends[-1], min(played - 1, 2)
        interval = max((end - ends[-1 - back][0]) / back, self.bound) if back else end
        return Timing(
            end + (self.iterations - played) * interval, interval, starts, causes, (last, played - 1, False, None)
        )

    def as_task(self, timing: Timing) -> Task:
        """The first iteration, for the loop outside."""
        firsts = [(starts[0], task) for starts, task in zip(timing.starts, self.tasks)]
        lead, spans = min((start for start, task in firsts if task.spans), default=0), dict[Pipe, tuple[int, int]]()
        for start, task in firsts:
            for pipe, span in task.spans.items():
                times = [*spans.get(pipe, ()), *(start - lead + x for x in span)]
                spans[pipe] = min(times), max(times)
        return Task(lead, sum(task.issue for task in self.tasks), spans)

    @cached_property
    def work(self) -> Counter[Pipe]:
        """Of one iteration."""
        work = Counter({Pipe.S: 0})
        for task in self.tasks:
            work.update({pipe: high - low for pipe, (low, high) in task.spans.items() if pipe is not Pipe.S})
            work[Pipe.S] += max(task.issue, task.lead + task.spans.get(Pipe.S, (0, 0))[1])
        return work

    @cached_property
    def recurrence(self) -> tuple[float, int]:
        """If no task had to queue: the cycles between iterations, and those of the first."""
        edges = sorted((x for x, _ in self.edges_with([x.most for x in self.buffers])), key=lambda x: x.second)
        starts = [[0] * len(self.tasks) for _ in range(_PLAYED)]
        for iteration, row in enumerate(starts):
            for first, second, distance, delay in edges:
                if iteration >= distance:
                    row[second] = max(row[second], starts[iteration - distance][first] + delay)
        ends = [max((x + task.length for x, task in zip(row, self.tasks)), default=0) for row in starts]
        return (ends[-1] - ends[1]) / (_PLAYED - 2), ends[0]

    @cached_property
    def bound(self) -> float:
        """No schedule has a shorter interval than the busiest pipe's work, or than a cycle of dependences."""
        return max(*self.work.values(), self.recurrence[0])
