"""The loops. Each is a description, which the statement that holds it runs with its body."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.analysis.footprints import values_used
from bevel.frontends.tile.operations.declarations import alloc_var
from bevel.frontends.tile.values.bounds import Interval, Parameter
from bevel.frontends.tile.values.buffers import Size, sizes
from bevel.frontends.tile.values.scalars import (
    INT32,
    INT64,
    Scalar,
    binary,
    cast,
    ceildiv,
    condition,
    index,
    matched,
    of_index,
    plain,
    select,
)
from bevel.frontends.tile.values.tracing import current, device, fault, temporarily
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Const, Span, Value, const
from bevel.ir.rewrite import leaves, reachable
from bevel.ir.types import I32

Body = Callable[[list[Scalar]], Any]


def counter_of(value: Value, start: Value, stop: Value) -> Scalar:
    """Notes that the value runs from `start` to below `stop`."""
    if not isinstance(value, Const) and value not in (bounds := current().bounds).memo:
        bounds.memo[value] = Interval(bounds[start].lo, max(bounds[stop].hi - 1, bounds[start].lo))
        bounds.stops[value] = stop
        bounds.counters.add(value)
        if not bounds.unbounded.isdisjoint((start, stop)):
            bounds.unbounded.add(value)
    return of_index(value)


def _own_counter(value: Scalar, start: Scalar) -> Scalar:
    """A counter that the builder will not fold into an index. Its range follows the sizes, so it must not make
    `k - 1` look like an index from the end. With a run-time start there is no such risk."""
    if start.known is None:
        return value
    bounds, counter = current().bounds, Value(value.value.type)
    device().visible[counter] = device()[value.value]
    bounds.memo[counter] = bounds[value.value]
    bounds.counters.add(counter)
    return of_index(counter)


class Loop:
    is_ordered = True

    def surely_runs(self) -> bool:
        return False

    def values(self, most: int) -> Sequence[Any] | None:
        """The values of its induction variable, if those are constants and few enough to unroll."""
        return None

    def run(self, body: Body, goes_on: Callable[[], Any] | None = None) -> None:
        """`goes_on` is asked before each iteration, if the body has a `break`."""
        raise NotImplementedError

    def __iter__(self) -> Any:
        raise fault(
            "unsupported-syntax", "this loop needs a `for` statement of its own", "mark the function with `@T.macro`"
        )


@dataclass
class Serial(Loop):
    start: Any
    stop: Any
    step: Any = 1
    stages: int = 0

    def run(self, body: Body, goes_on: Callable[[], Any] | None = None) -> None:
        start, stop = matched(of_index(index(self.start)), of_index(index(self.stop)))
        step = plain(of_index(index(self.step)))
        if isinstance(step, int) and step == 0:
            raise fault("bad-loop", "the step of a loop cannot be 0")
        if isinstance(step, int) and step < 0:
            counted = Serial(0, ceildiv(start - stop, -step), 1, self.stages)
            return counted.run(lambda at: body([_own_counter(start + at[0] * step, start)]), goes_on)
        if not isinstance(step, int) and current().bounds[step.value].lo < 0:
            return self._either_way(matched(start, stop, step), body, goes_on)
        first, last, stride = (x.value for x in matched(start, stop, step))
        if goes_on is not None:
            return _until_break(first, last, stride, body, goes_on)
        kernel = device("a loop over run-time values")
        iteration = kernel.scoped(lambda counter: body([counter_of(counter, first, last)]))
        bounds = [kernel[bound] for bound in (first, last, stride)]
        region = kernel.b.region([first.type], iteration, is_loop=True)
        kernel.b.emit(ops.FOR, bounds, given(stages=self.stages or None), regions=[region])
        return None

    def _either_way(self, bounds: Sequence[Scalar], body: Body, goes_on: Any) -> None:
        """The IR's loops go up, so this counts the iterations. A step of 0 makes none."""
        first, last, stride = (cast(x, INT64) for x in bounds)
        count = select(stride == 0, 0, ceildiv(last - first, select(stride == 0, 1, stride)))
        Serial(0, count, 1, self.stages).run(lambda at: body([cast(first + at[0] * stride, bounds[0].dtype)]), goes_on)

    def surely_runs(self) -> bool:
        start, stop, step = (current().bounds[index(x)] for x in (self.start, self.stop, self.step))
        return (step.lo > 0 and start.hi < stop.lo) or (step.hi < 0 and start.lo > stop.hi)

    def values(self, most: int) -> range | None:
        is_constant = all(isinstance(index(x), Const) for x in (self.start, self.stop, self.step))
        return self.constants() if is_constant and len(self.constants()) <= most else None

    def constants(self) -> range:
        return range(*map(int, (self.start, self.stop, self.step)))


def _until_break(first: Value, last: Value, stride: Value, body: Body, goes_on: Callable[[], Any]) -> None:
    counter = alloc_var(of_index(first).dtype, of_index(first))

    def iteration() -> None:
        now = counter_of(counter.read().value, first, last)
        body([now])
        counter.write(now + binary(ops.MIN, of_index(stride), of_index(last) - now))

    repeat_while(lambda: (counter < of_index(last)) & (of_index(stride) > 0) & goes_on(), iteration)


def repeat_while(test: Callable[[], Any], body: Callable[[], None]) -> None:
    kernel = device("a `while` loop on run-time values")
    kernel.b.loop_while(kernel.scoped(lambda: [condition(test())]), kernel.scoped(body), [])


@dataclass
class Nest(Loop):
    """Serial loops, one in the other."""

    extents: Sequence[Size]

    def surely_runs(self) -> bool:
        return all(Serial(0, extent).surely_runs() for extent in self.extents)

    def run(self, body: Body, goes_on: Callable[[], Any] | None = None) -> None:
        def nest(outer: list[Scalar]) -> None:
            if len(outer) == len(self.extents):
                body(outer)
            else:
                Serial(0, self.extents[len(outer)]).run(lambda at: nest(outer + at), goes_on)

        nest([])


class Parallel(Loop):
    """Iterations that are independent of each other, and that the target spreads over its vector lanes or threads."""

    is_ordered = False

    def __init__(self, *extents: Any, loop_layout: Any = None) -> None:
        self.extents, self.has_layout = sizes(extents), loop_layout is not None

    def around(self, inner: Parallel) -> Parallel:
        return Parallel(*self.extents, *inner.extents, loop_layout=self.has_layout or inner.has_layout or None)

    def run(self, body: Body, goes_on: Callable[[], Any] | None = None) -> None:
        kernel, bounds = device("`T.Parallel`"), current().bounds
        if goes_on is not None:
            raise fault(
                "bad-loop",
                "a `T.Parallel` loop has no order, so it cannot `break` or `return`",
                "use `continue`, or `T.serial`",
            )
        if kernel.parallel_depth:
            return Nest(self.extents).run(body)
        stops = [index(extent) for extent in self.extents]
        for stop in stops:
            _limit_extent(stop)
        shape = tuple(int(min(max(bounds[stop].hi, 0), I32.limits[1])) for stop in stops)
        if 0 in shape:
            return None
        # An axis of one element gets no loop, so one that may be empty is declared to have two.
        shape = tuple(most if isinstance(stop, Const) else max(most, 2) for most, stop in zip(shape, stops))
        ends = [cast(binary(ops.MIN, binary(ops.MAX, of_index(x), 0), most), INT32) for x, most in zip(stops, shape)]
        box = tuple(Span(const(0), kernel[end.value]) for end in ends)

        def visit(at: tuple[Value, ...]) -> None:
            kernel.parallel_scope = kernel.b.depth
            kernel.parallel_extents = {x: stop.number for x, stop in zip(at, stops) if isinstance(stop, Const)}
            counters = [counter_of(value, const(0), stop) for value, stop in zip(at, stops)]
            body([x if x.known is None else _own_counter(x, x) for x in counters])

        with temporarily(kernel, parallel_depth=kernel.parallel_depth + 1):
            if math.prod(shape) == 1:  # still a loop, and not a statement that each thread runs
                once = (Span(const(0), const(1)),)
                kernel.b.parallel((2,), once, kernel.scoped(lambda _: visit((const(0),) * len(shape))))
            else:
                kernel.b.parallel(shape, box, kernel.scoped(visit))
        used = values_used(kernel.b.last) if self.has_layout else ()
        if used and kernel[kernel.thread] in reachable(used, lambda value: value.op.operands if value.op else ()):
            message = (
                "this loop reads the thread's index, and Bevel does not give iterations to threads by `loop_layout`"
            )
            raise fault("unsupported-op", message, "work the indices out from the thread's, in a `T.serial` loop")
        return None


def _limit_extent(stop: Value) -> None:
    trace, most = current(), I32.limits[1]
    text = f"an axis of `T.Parallel` can have {most:,} iterations at most"
    if isinstance(stop, Const) and stop.number > most:
        raise fault("bad-loop", text, "share them among the programs of `T.Kernel`")
    parts = leaves(stop, lambda op: op.is_pure and op.args)
    if trace.bounds[stop].hi > most and all(isinstance(part, Const | Parameter) for part in parts):
        trace.assert_before_launch((of_index(stop) <= most).value, text)


class Persistent(Loop):
    """Each `wave_size`th tile of `domain` from `index` on, in groups of `group_size` along the last axis."""

    def __init__(self, domain: Any, wave_size: Any, index: Any, group_size: Any = 8, num_stages: int = 0) -> None:
        self.domain, self.wave_size, self.index, self.group_size = sizes(domain), wave_size, index, group_size or 1

    def run(self, body: Body, goes_on: Callable[[], Any] | None = None) -> None:
        *others, last = self.domain
        group = plain(binary(ops.MAX, binary(ops.MIN, self.group_size, last), 1))
        grouped = [ceildiv(last, group), *others, group]

        def visit(at: list[Scalar]) -> None:
            panel, *middle, within = index_to_coordinates(at[0], grouped)
            column = panel * group + within
            device().branch(condition(column < last), lambda: body([*middle, column]))

        Serial(self.index, math.prod(grouped), self.wave_size).run(visit, goes_on)


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    coordinates = []
    for extent in reversed(shape):
        index, rest = divmod(index, extent) if isinstance(index, Scalar) else (index // extent, index % extent)
        coordinates.append(rest)
    return coordinates[::-1]


def serial(start: Any, stop: Any = None, step: Any = None) -> Serial:
    first, last = (0, start) if stop is None else (start, stop)
    return Serial(first, last, 1 if step is None else step)


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
) -> Serial:
    """A serial loop whose copies a target may start up to `num_stages` iterations early. The rest are hints."""
    loop = serial(start, stop)
    loop.stages = max(int(num_stages), 1)
    return loop


def grid(*extents: Any) -> Nest:
    return Nest(sizes(extents))


def for_each(shape: Sequence[Size], body: Body, is_per_thread: bool = False) -> None:
    """A loop that the language makes for a copy or a fill."""
    if not shape:
        body([])
    else:
        (Nest(shape) if is_per_thread else Parallel(*shape)).run(body)
