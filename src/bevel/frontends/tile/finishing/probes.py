"""Indices past the edge of an on-chip buffer: refused where that is certain, and otherwise left for `bevel check`.

Tracing leaves a *probe* beside each access that may stray: the same access to an imaginary tensor, as long as that axis
of the buffer, and masked to where it does stray. `check` is given those tensors. All other targets get no probes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bevel.driver.debug.marks import MARK
from bevel.errors import BevelError
from bevel.frontends.tile.finishing.checks import selected_values
from bevel.frontends.tile.values.bounds import Axis
from bevel.frontends.tile.values.tracing import Launch
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.ir.rewrite import OnDemand, Rewriter
from bevel.ir.types import Array

_MAX_POINTS = 1 << 16  # how many combinations of the induction variables are tried


def axis_of(op: Op) -> Axis | None:
    """The axis that this op probes, if it is a probe."""
    if op.kind not in (ops.LOAD, ops.STORE):
        return None
    pointer = (op.pointer.defined_by(ops.ADDPTR) or op).pointer
    return pointer if isinstance(pointer, Axis) else None


class Copier(Rewriter):
    """Keeps what is dead, and the values that a later step defines, such as the thread's index."""

    def __getitem__(self, value: Value) -> Value:
        return self.env.get(value, value)


def copied_body(launch: Launch, keeps_probes: bool, keeps_marks: bool = False) -> Region:
    class Filter(Copier):
        def visit(self, op: Op) -> Sequence[Value]:
            if op.kind is MARK:
                return self.copy(op) if keeps_marks else []
            is_addressing = op.kind is ops.ADDPTR and isinstance(op.pointer, Axis)
            is_for_check = is_addressing or axis_of(op) or op.kind is ops.PROMISE
            return [] if is_for_check and not keeps_probes else self.copy(op)

    return Filter(Kernel("", launch.body)).region(launch.body, is_loop=False)


class _Dependence(OnDemand[frozenset[Value]]):
    """The counters that a value may vary with. A value is `exact` if it is a function of those alone."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges: dict[Value, range] = {}  # values that each counter surely takes, if its loop starts at all
        self.exact: set[Value] = set()

    def count(self, counter: Value, start: Value | int, stop: Value | int, step: Value | int = 1) -> bool:
        """Whether the loop's bounds are constants."""
        first, last, stride = (x if isinstance(x, int) else getattr(x, "number", None) for x in (start, stop, step))
        self.memo[counter] = frozenset([counter])
        if first is not None:
            self.exact.add(counter)
            self.ranges[counter] = (
                range(first, last, stride) if last is not None and stride else range(first, first + 1)
            )
        return None not in (first, last, stride)

    def inputs(self, value: Value) -> Iterable[Value]:
        return () if value in self.memo else super().inputs(value)

    def compute(self, value: Value) -> frozenset[Value]:
        op, inputs = value.op, list(self.inputs(value))
        if isinstance(value, Const) or (
            op and op.kind.elementwise and op.kind.meaning and self.exact.issuperset(inputs)
        ):
            self.exact.add(value)
        return frozenset().union(*(self.memo[x] for x in inputs))


class _Values(OnDemand[Array]):
    def compute(self, value: Value) -> Array:
        if isinstance(value, Const):
            return value.array
        assert value.op and value.op.kind.meaning
        return np.asarray(value.op.kind.meaning(value.op, *(self.memo[x] for x in value.op.args)))


def refuse_certain_strays(launch: Launch) -> None:
    """Refuse an access that the counters alone take past the edge, if no other condition depends on them."""
    known, everything = _Dependence(), list(launch.body.walk())
    if not any(map(axis_of, everything)):
        return
    known.count(launch.thread, 0, math.prod(launch.threads))
    outermost = {launch.thread}
    for op in everything:
        if op.kind is ops.PROGRAM_ID:
            known.count(op.result, 0, [*launch.grid, 1, 1][op.attrs["axis"]])
            outermost.add(op.result)
    selected = selected_values(launch.body)

    def visit(region: Region, counters: frozenset[Value], path: list[tuple[Value, bool | None]]) -> None:
        for position, op in enumerate(region.ops):
            if axis := axis_of(op):
                access = next((x for x in region.ops[position:] if not x.is_pure and not axis_of(x)), op)
                if selected.isdisjoint(access.results):
                    _refuse_if_certain(op, axis, known, [*path, *((mask, True) for mask in op.many("mask"))])
            elif op.kind is ops.IF:
                for arm, is_taken in zip(op.regions, (True, False)):
                    visit(arm, counters, [*path, (op.condition, is_taken)])
            elif op.kind in (ops.FOR, ops.PARALLEL):
                params = op.body.params
                spans = [op.bounds] if op.kind is ops.FOR else op.box()
                unknown = [x for counter, span in zip(params, spans) if not known.count(counter, *span) for x in span]
                visit(op.body, counters.union(params), [*path, *((bound, None) for bound in unknown)])
            elif op.kind is ops.WHILE:
                visit(op.regions[0], counters, path)
                visit(op.body, counters, [*path, (op.regions[0].yields[0], True)])
            if not op.is_pure:
                known.memo.update(dict.fromkeys(op.results, counters))

    with np.errstate(all="ignore"):
        visit(launch.body, frozenset(outermost), [])


def _refuse_if_certain(probe: Op, axis: Axis, known: _Dependence, path: list[tuple[Value, bool | None]]) -> None:
    address = probe.pointer.defined_by(ops.ADDPTR)
    if address is None:
        return
    index = address.args[1]
    varying = {value: known[value] for value in (index, *(value for value, _ in path))}
    tests = [(value, holds) for value, holds in path if holds is not None and value in known.exact]
    counters = sorted(varying[index].union(*(varying[value] for value, _ in tests)), key=lambda x: x.serial)
    undecided = (value for value, holds in path if holds is None or value not in known.exact)
    if index not in known.exact or any(not varying[value].isdisjoint(counters) for value in undecided):
        return
    ranges = [np.array([*(x := known.ranges[counter])[:4096], *x[-1:]], counter.dtype.numpy) for counter in counters]
    while math.prod(map(len, ranges)) > _MAX_POINTS and len(longest := max(ranges, key=len)) > 2:
        ranges = [np.append(x[: len(x) // 2], x[-1]) if x is longest else x for x in ranges]
    values = _Values()
    values.memo.update(zip(counters, np.meshgrid(*ranges, sparse=True)))
    reached, *conditions = np.broadcast_arrays(values[index], *(values[value] == holds for value, holds in tests))
    strays = reached[np.logical_and.reduce([(reached < 0) | (reached >= axis.extent), *conditions])]
    if strays.size:
        verb = "read" if probe.kind is ops.LOAD else "written"
        message = f"{axis.description} has {axis.extent:,} elements, but is {verb} at the index {int(strays[0]):,}"
        raise BevelError("out-of-bounds", message, probe.loc, "make the buffer larger, or guard the access with `if`")
