"""The heuristic: best-first search from the source order, by moves that shorten the critical path.

A task on that path that waits for a buffer asks for another stage of it. One that only queues behind others is hoisted
over them, into an earlier iteration if need be, and takes along what it depends on. That is retiming, as in rotation
scheduling, so a loop has no more stages than it gains from.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence

from bevel.targets.ascend.machine import Pipe
from bevel.targets.ascend.schedule.modulo import Cause, Problem, Schedule, Timing

WORTHWHILE = 0.99  # a schedule must take less than this share of the time of a simpler one
_MAX_TRIES, _MAX_TASKS_PLAYED = 80, 1500
_TARGETS = 3  # that one task is hoisted to


def cost(problem: Problem, schedule: Schedule, timing: Timing | None = None) -> float:
    """A loop may turn out to be short, and then its prologue costs more than it gains."""
    return (timing or problem.timing(schedule)).cycles / WORTHWHILE ** (schedule.depth - 1)


def with_usual_counts(problem: Problem) -> Schedule:
    """The source order. Each buffer gets room of its own and then a second stage, as far as those fit."""
    schedule = problem.in_source_order()
    for count in (1, 2):
        for k, buffer in enumerate(problem.buffers):
            if count <= buffer.usual and problem.fits((more := schedule.with_count(k, count)).counts):
                schedule = more
    return schedule


def searched(problem: Problem) -> Schedule:
    best = with_usual_counts(problem)
    timing, bound = problem.timing(best), problem.bound
    floor = max(problem.recurrence[1], *problem.work.values()) + (problem.iterations - 1) * bound
    least, frontier, seen = timing.cycles, [(timing.cycles, best, timing)], {best}
    tries = min(_MAX_TRIES, _MAX_TASKS_PLAYED // len(problem.tasks))
    while frontier and len(seen) < tries and least * WORTHWHILE > floor:
        _, schedule, timing = heapq.heappop(frontier)
        if schedule is best and problem.iterations > 2 and timing.interval * WORTHWHILE <= bound:
            break
        for other in _neighbours(problem, schedule, timing):
            if other not in seen and len(seen) < tries and problem.allows(other):
                seen.add(other)
                found = problem.timing(other)
                heapq.heappush(frontier, (cycles := cost(problem, other, found), other, found))
                if cycles < least * WORTHWHILE:
                    best, least = other, cycles
    return best


def trimmed(problem: Problem, schedule: Schedule, keeps_usual: bool) -> Schedule:
    """Without the stages of buffers that gain nothing."""
    most = cost(problem, schedule) / WORTHWHILE**0.25
    plain = schedule._replace(counts=tuple(min(count, x.usual) for count, x in zip(schedule.counts, problem.buffers)))
    if plain != schedule and problem.allows(plain) and cost(problem, plain) <= most:
        schedule = plain
    for k in sorted(range(len(problem.buffers)), key=lambda k: -problem.buffers[k].size):
        while schedule.counts[k] > problem.buffers[k].usual * keeps_usual:
            fewer = schedule.with_count(k, schedule.counts[k] - 1)
            if not problem.allows(fewer) or cost(problem, fewer) > most:
                break
            schedule = fewer
    return schedule


def _critical_path(timing: Timing) -> list[Cause]:
    """Backwards from the end, through two iterations."""
    path, fields = list[Cause](), timing.last
    while fields and (step := Cause(*fields)).iteration >= (path[0] if path else step).iteration - 2:
        path.append(step)
        fields = timing.causes[step.task][step.iteration]
    return path


def _neighbours(problem: Problem, schedule: Schedule, timing: Timing) -> Iterator[Schedule]:
    path, tasks = _critical_path(timing), problem.tasks
    for k in dict.fromkeys(step.buffer for step in path if step.buffer is not None):
        more = schedule.with_count(k, schedule.counts[k] + 1)
        yield more
        if not problem.fits(more.counts):
            yield from (more.with_count(x, count - 1) for x, count in enumerate(more.counts) if count and x != k)
    moves: dict[tuple[int, int, int], None] = {}
    for place, (step, ahead) in enumerate(itertools.pairwise(path)):
        if ahead.is_queued:
            # Only where the scalar unit stalls, or the task's pipe has had to wait, is there time to gain.
            gaps = [
                x
                for x, before in zip(path[place + 1 :], path[place + 2 :])
                if Pipe.S in tasks[x.task].spans
                or (tasks[x.task].spans.keys() & tasks[step.task].spans.keys() - tasks[before.task].spans.keys())
            ]
            moves |= {(step.task, x.task, step.iteration - x.iteration): None for x in gaps[:_TARGETS] or [ahead]}
    for move in moves:
        if moved := hoisted(problem, schedule, *move, [buffer.most for buffer in problem.buffers]):
            yield moved
            if moved.counts != schedule.counts and (thrifty := hoisted(problem, schedule, *move, schedule.counts)):
                yield thrifty


def hoisted(
    problem: Problem, schedule: Schedule, task: int, over: int, distance: int, most: Sequence[int]
) -> Schedule | None:
    """With `task` issued just before `over` of `distance` iterations ago. Buffers may grow to `most` stages."""
    gap = len(problem.tasks) + 1  # between two tasks, there is a place for all the others
    period, places = gap * (gap - 1), [0] * len(problem.tasks)
    for rank, k in enumerate(schedule.order):
        places[k] = schedule.stages[k] * period + rank * gap + gap - 1
    awaited: list[list[tuple[int, int]]] = [[] for _ in places]
    for edge, _ in problem.edges_with(most):
        awaited[edge.second].append((edge.first, edge.distance))
    pending = [(task, places[over] - distance * period - 1)]
    while pending:
        k, latest = pending.pop()
        if places[k] > latest:
            if k == over:
                return None
            places[k] = latest
            pending += [(first, latest + back * period - 1) for first, back in awaited[k]]
    first = min(places)
    origin = first if max(places) - first < period else first - first % period
    stages, ranks = zip(*(divmod(place - origin, period) for place in places))
    counts = list(schedule.counts)
    for k, buffer in enumerate(problem.buffers):
        needed = max(((places[x.first] - places[x.second]) // period + 1 for x in buffer.reuses), default=1)
        is_shareable = len({stages[x] for x in buffer.users}) == 1 and all(
            places[x.first] < places[x.second] + x.distance * period for x in buffer.if_shared
        )
        counts[k] = max(counts[k], 0 if is_shareable else max(needed, 1))
    return Schedule(tuple(sorted(range(len(places)), key=ranks.__getitem__)), stages, tuple(counts))
