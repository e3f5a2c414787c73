"""Turns the work on registers into parallel loops over their lanes, which every target can run.

A loop whose iterations do not depend on each other becomes one more axis of those, so that a target sees whole tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from bevel.frontends.tile.ascend.lowering.dependences import Nest, Plan
from bevel.frontends.tile.ascend.lowering.shuffles import cancel_shuffles
from bevel.frontends.tile.ascend.lowering.tables import Line, Sum, Tables, grid
from bevel.frontends.tile.finishing.threads import TEMPORARY
from bevel.frontends.tile.values.registers import LOAD_LANES, PICK, REGISTER_SCOPE, STORE_LANES
from bevel.ir import ops
from bevel.ir.nodes import Box, Const, Kernel, Op, Span, Value, box_operands, const, whole_box
from bevel.ir.rewrite import OnDemand, Rewriter, reachable
from bevel.ir.types import Shape, row_major_strides
from bevel.passes.runner import Options
from bevel.passes.tile.induction_variables import substitute_induction_variables
from bevel.passes.tile.ssa import promote_variables

IN_SIMD = "in_simd"  # on the `alloc` of a variable inside `T.SimdVF`, such as one that carries a pointer


def lower_registers(kernel: Kernel) -> Kernel:
    if kernel.body.holds(LOAD_LANES, STORE_LANES):
        kernel = promote_variables(kernel, lambda alloc: IN_SIMD in alloc.attrs)
        kernel = cancel_shuffles(substitute_induction_variables.run(kernel, Options()))
    return _Lowering(kernel).run()


def _rows(nest: Nest) -> Shape:
    """One axis for all the loops, unless one may end early. The targets reduce matrices best."""
    extents = tuple(x.most for x in nest)
    return (math.prod(extents),) if nest and all(isinstance(x.loop.stop, Const) for x in nest) else extents


class _Iteration:
    """The body of one parallel loop. Its last index is the lane, or counts through the lanes of the last loop."""

    def __init__(self, owner: _Lowering, nest: Nest, shape: Shape, at: Sequence[Value]) -> None:
        self.owner, self.b, self.shape, self.params, self.at = owner, owner.b, shape, at, at
        self.has_rows = True  # whether each access has a subscript for each axis
        if len(shape) == len(nest):
            self.at = *at[:-1], *(self.b(kind, at[-1], shape[-1] // nest[-1].most) for kind in (ops.DIVU, ops.REMU))
        self.tables = Tables({x: table for x, table in zip(at, grid(shape)) if not isinstance(x, Const)})
        self.counters = {x.loop.counter: Line(x.first, (x.step,)).at(self.b, [k]) for x, k in zip(nest, self.at)}
        self.lanes: dict[Value, _Lane] = {}

    def of(self, value: Value, lane: Value | None = None) -> Value:
        lane = self.at[-1] if lane is None else lane
        return self.lanes.setdefault(lane, _Lane(self, lane))[value]

    def place(self, value: Value, nest: Nest, lane: Value) -> list[Value]:
        """In the buffer that keeps it."""
        outer = list(self.at[: len(nest)])
        if len(_rows(nest)) < len(nest):
            outer = [Line(0, row_major_strides(tuple(x.most for x in nest))).at(self.b, outer)]
        return outer + [lane] * len(value.shape)

    def subscripts(self, buffer: Value, index: Value) -> list[Value]:
        """One for each axis if those are linear, since the targets then see rows."""
        table, terms = Sum.of(index, self.tables)
        for shape in (buffer.shape, (buffer.type.elements,)):
            strides = row_major_strides(shape)
            along = (table // step % n if axis else table // step for axis, (n, step) in enumerate(zip(shape, strides)))
            lines = [line for part in along if (line := Line.through(part, self.shape))]
            if len(lines) == len(shape) and not any(factor % strides[0] for factor in terms.values()):
                first, *rest = (line.at(self.b, self.params) for line in lines)
                for term, factor in terms.items():
                    first = self.b(ops.ADD, self.b(ops.MUL, term, factor // strides[0]), first)
                return [first, *rest]
            self.has_rows = False
        return [index]


class _Lane(OnDemand[Value]):
    """One lane of each tile, in one iteration."""

    def __init__(self, iteration: _Iteration, lane: Value) -> None:
        super().__init__()
        self.iteration, self.owner, self.lane = iteration, iteration.owner, lane
        self.memo.update(iteration.counters)

    def inputs(self, value: Value) -> Iterable[Value]:
        if value.op is None or value in self.owner.env or value in self.owner.buffers:
            return ()
        return value.op.args[value.op.kind in (PICK, LOAD_LANES, ops.GET) :]

    def compute(self, value: Value) -> Value:
        owner, iteration, op = self.owner, self.iteration, value.op
        if op is None or value in owner.env:
            return owner[value]
        b, args = owner.b, [self.memo[x] for x in self.inputs(value)]
        b.loc = op.loc
        if value in owner.buffers:
            return b.get(owner.buffers[value], iteration.place(value, owner.plan.nests.get(op, ()), self.lane))
        if op.kind is ops.IOTA or op.kind is ops.BROADCAST:
            return args[0] if args else self.lane
        if op.kind is PICK:
            return iteration.of(op.args[0], args[0])
        if op.kind is LOAD_LANES or op.kind is ops.GET:
            buffer = owner[op.buffer]
            return b.get(buffer, args if op.kind is ops.GET else iteration.subscripts(buffer, args[0]))
        made = b.emit(op.kind, args, op.attrs)[0]
        return iteration.tables.uniform(made) or made


class _Lowering(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.plan, self.buffers = Plan(kernel), dict[Value, Value]()

    def visit(self, op: Op) -> Sequence[Value]:
        nest, value = self.plan.nests.get(op, ()), op.results[0] if op.results else None
        if op.kind is ops.FOR and nest:
            self.visit_all(op.body.ops)
        elif op.kind is STORE_LANES:
            self.store(op, nest)
        elif op.kind is ops.ALLOC:
            attrs = {name: x for name, x in op.attrs.items() if name != IN_SIMD}
            return self.copy(op, None, attrs | {"scope": "fragment"} if attrs["scope"] == REGISTER_SCOPE else attrs)
        elif op.kind is ops.REDUCE:
            self.reduce(op, nest)
        elif value is not None and value in self.plan.kept:
            self.buffers[value] = self.kept(value, nest)
        elif not nest and value not in self.plan.of_registers:
            return self.copy(op)
        return []

    def box_of(self, nest: Nest, lanes: Shape) -> Box:
        def trips(first: int, stop: Value, step: int, most: int) -> Value:
            return self.b(ops.COUNT_BELOW, const(first, stop.dtype), stop, lanes=most, step=step)

        return *(Span(const(0), trips(x.first, self[x.loop.stop], x.step, x.most)) for x in nest), *whole_box(lanes)

    def parallel(self, nest: Nest, lanes: Shape, body: Callable[[_Iteration], object]) -> None:
        shape = (*(x.most for x in nest), *(lanes or (1,)))
        self.b.parallel(shape, self.box_of(nest, shape[-1:]), lambda at: body(_Iteration(self, nest, shape, at)))

    def store(self, op: Op, nest: Nest) -> None:
        """A loop that goes along a row, a register at a time, is one axis with the lanes."""
        b, lanes, tried = self.b, op.args[1].shape, list[_Iteration]()
        if nest and lanes and isinstance(nest[-1].loop.stop, Const):
            shape = (*(x.most for x in nest[:-1]), nest[-1].most * lanes[0])

            def along_rows(at: Sequence[Value]) -> None:
                tried.append(_Iteration(self, nest, shape, at))
                self.put(op, tried[-1])

            box = self.box_of(nest[:-1], shape[-1:])
            trial = b.region([], lambda: b.parallel(shape, box, along_rows))
            operands = (x for inner in trial.walk() if not inner.is_pure for x in inner.operands)
            used = reachable(operands, lambda x: x.op.args if x.op and x.op.is_pure else ())
            if tried[0].has_rows and used.isdisjoint(tried[0].at[-2:]):
                return b.parallel(shape, box, along_rows)
        return self.parallel(nest, lanes, lambda iteration: self.put(op, iteration))

    def put(self, op: Op, iteration: _Iteration) -> None:
        buffer, (index, value, enabled) = self[op.buffer], map(iteration.of, op.args[1:])
        self.b.loc, at = op.loc, iteration.subscripts(buffer, index)
        self.b.branch(enabled, lambda: self.b.put(buffer, at, value))

    def kept(self, value: Value, nest: Nest) -> Value:
        """A buffer with each lane of each iteration."""
        buffer = self.b.alloc(value.dtype, (*_rows(nest), *value.shape), TEMPORARY)
        buffer.name = value.name
        self.parallel(nest, value.shape, lambda x: self.b.put(buffer, x.place(value, nest, x.at[-1]), x.of(value)))
        return buffer

    def reduce(self, op: Op, nest: Nest) -> None:
        b, (tile,), shape = self.b, op.args, _rows(nest)
        source = self.buffers.get(tile) if self.plan.nests.get(tile.op or op, ()) == nest else None
        source, totals = source or self.kept(tile, nest), b.alloc(tile.dtype, shape, TEMPORARY)
        b.loc, attrs = op.loc, {**op.attrs, "axis": len(shape), "shape": shape}
        live = box_operands(self.box_of(nest, ()), shape) if len(shape) == len(nest) else ()
        b.emit(ops.REDUCE_INTO, [totals, source], attrs, {"live": live})
        self.buffers[op.result] = totals
