"""A parallel loop as one thread's share of it, with neighbouring accesses joined into vectors."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from bevel.analysis.accesses import Accesses
from bevel.ir import ops
from bevel.ir.builder import Builder, given
from bevel.ir.expr import Expr
from bevel.ir.nodes import TRUE, Const, Effect, Kernel, Op, Value, const, whole_box
from bevel.ir.types import BF16, F16, F32, I64
from bevel.passes.indexing import edge_tests
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.instructions import FENCE, ON_PAIRS
from bevel.targets.gpu.layouts import Layout
from bevel.targets.gpu.lower.matrices import as_matrices
from bevel.targets.gpu.lower.neighbours import delinearised, neighbouring_reads
from bevel.targets.gpu.lower.owners import Owners
from bevel.targets.gpu.lower.threads import MAX_UNROLLED, Threads, stored_shape
from bevel.targets.gpu.machine import VECTOR_BYTES
from bevel.targets.gpu.ops import PACK, THREAD_IR, THREAD_VIEW, is_shared
from bevel.targets.gpu.passes.block_size import live_shape

_QUOTIENTS = 8  # that share one test for the numbers that a reciprocal cannot divide


@compiler_pass("lower", gives=THREAD_IR)
def lower_loops(kernel: Kernel, options: Options) -> Kernel:
    """Give each thread its share of each parallel loop, in vector accesses. Buffers become flat arrays."""
    return _Lowerer(delinearised(kernel)).run()


class _Lowerer(Threads):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.accesses = Accesses(kernel)
        self.owners = Owners(kernel, self.accesses)
        self.loop: _Loop | None = None

    def view(self, buffer: Value) -> Value:
        return self[buffer]

    def stage(self, op: Op) -> Sequence[Value]:
        return [self[op.buffer]]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC:
            return [
                self.array(op.result.dtype, stored_shape(op.result), "shared" if is_shared(op.result) else "registers")
            ]
        if op.kind is THREAD_VIEW:
            return [self[op.buffer]]
        if op.kind is ops.PARALLEL:
            self.loop = _Loop(self, op)
            self.statement(self.loop.lower, "runs_ahead" in op.attrs)
            self.loop = None
            return []
        return self.loop.scalar(op) if self.loop and op.kind in ops.ACCESSES else super().visit(op)


class _Iteration(NamedTuple):
    env: dict[Value, Value]
    local: dict[Value, Expr]  # for each of the loop's indices


class _Loop:
    """`guards` are branched on round each vector. `masks` only keep its elements from global memory."""

    def __init__(self, t: _Lowerer, loop: Op) -> None:
        self.t, self.loop, self.body, self.layout, f = t, loop, loop.body, Layout.of(loop), Builder()
        inside = list(self.body.walk())
        elements = [op for op in inside if op.kind in ops.ELEMENT_OPS]
        self.writes_shared = any(op.kind is not ops.GET and is_shared(op.buffer) for op in elements)
        # Dead elements of a tile hold anything, so a loop that fills one need not branch. In shared memory it must not.
        only_tiles = all(
            op.buffer.defined_by(ops.STAGE) or (op.buffer.type.scope or "").endswith("_tile") for op in elements
        )
        is_simple = all(op.is_pure or op.kind in (*ops.ELEMENT_OPS, ops.LOAD, ops.STORE) for op in inside)
        self.by_reciprocal = {op for op in self.body.ops if self._reuses_divisor(op)}
        # A plain division is slow if an element is 0.
        divides = any(op.kind is ops.DIV and op.result.dtype.is_float for op in set(inside) - self.by_reciprocal)
        ignores_box = (
            only_tiles and is_simple and (self.writes_shared or not divides) and "keeps_rest" not in loop.attrs
        )
        self.shape = loop.shape if ignores_box and self.writes_shared else live_shape(t.ranges, loop)
        box = edge_tests(f, loop.box(), whole_box(loop.shape), self.body.params)
        padding = [
            f(ops.LT, index, extent)
            for axis, (index, extent) in enumerate(zip(self.body.params, loop.shape))
            if self.layout.local_extent(axis, self.shape[axis]) << len(self.layout.on(axis)) > extent
        ]
        touches_shared = any(is_shared(op.buffer) for op in elements)
        written = [op for op in elements if op.kind is not ops.GET]
        writes_part = any(op.buffer.type.elements > math.prod(loop.shape) for op in written)  # the rest is live
        self.guards = box * (not ignores_box) + padding * (touches_shared or writes_part or not ignores_box)
        self.masks = [test for test in box + padding if test not in self.guards]
        plans = {axis: (self._widths(axis), self._groups(axis, written)) for axis in reversed(range(len(self.shape)))}
        groups = neighbouring_reads(self.body, t.ranges)
        self.matrices = as_matrices(t, t.accesses.contiguity, loop, self.shape, self.guards, groups)
        for op, matrices in self.matrices.items():
            plans[matrices.axis][0][op] = matrices.iterations * matrices.number
        self.axis = max(plans, key=lambda k: (sum(plans[k][0].values()), self.held(k) > 1, sum(plans[k][1].values())))
        self.widths = plans[self.axis][0] | plans[self.axis][1]
        self.matrices = {op: x for op, x in self.matrices.items() if x.axis == self.axis}
        self.fenced = self._fenced(inside)
        self.neighbours = {op: group for group in groups if self.matrices.keys().isdisjoint(group) for op in group}

    def _reuses_divisor(self, op: Op) -> bool:
        """Whether a thread divides so many elements by each divisor that its reciprocal pays."""
        if op.kind is not ops.DIV or op.result.dtype is not F32:
            return False
        divisor, local = op.args[1], self.layout.local_shape(self.loop.shape)
        varies = self.t.accesses.variance(self.loop)[divisor]
        is_scaling = isinstance(divisor, Const) and (divisor.number < 0 or math.frexp(divisor.number)[0] == 0.5)
        return not is_scaling and math.prod(n for axis, n in enumerate(local) if axis not in varies) >= 2

    def _fenced(self, inside: list[Op]) -> Op | None:
        """An atomic that orders has fences of its own. A thread that does several needs only the first and the last."""
        acting = [op for op in inside if op.kind.effect & (Effect.READS | Effect.WRITES | Effect.ORDERS)]
        if len(acting) != 1 or acting[0].kind is not ops.ATOMIC or acting[0] not in self.body.ops:
            return None
        is_repeated = math.prod(self.layout.local_shape(self.shape)) > self.widths[acting[0]]
        return acting[0] if is_repeated and acting[0].attrs.get("order") != "relaxed" else None

    def held(self, axis: int) -> int:
        return self.layout.run(axis, self.layout.local_extent(axis, self.shape[axis]))

    def constancy(self, value: Value, axis: int) -> int:
        return self.t.accesses.contiguity.along(value, self.body.params[axis]).constancy

    def _widths(self, axis: int) -> dict[Op, int]:
        """How many neighbouring iterations along an axis can share each access to global or shared memory."""
        accesses, widths = self.t.accesses, {}
        for op in self.body.ops:
            if op.kind in ops.ACCESSES:
                widths[op] = accesses.of(op, self.loop).vector_width(axis, VECTOR_BYTES)
            elif op.kind in (ops.GET, ops.PUT) and is_shared(op.buffer) and 0 < len(op.indices) == len(op.buffer.shape):
                (*rows, column), extent = op.indices, op.buffer.shape[-1]
                length, step, multiple = accesses.contiguity.along(column, self.body.params[axis])
                limits = length, multiple, extent & -extent, *(self.constancy(row, axis) for row in rows)
                widths[op] = min(VECTOR_BYTES // op.buffer.dtype.size, *limits) if step == 1 else 1
        return {op: min(width, self.held(axis), *self.guarded(axis)) for op, width in widths.items()}

    def guarded(self, axis: int) -> list[int]:
        """Limits on the iterations that can share the test of the guards."""
        return [min(self.constancy(x, axis), self.held(axis)) for x in self.guards]

    def _groups(self, axis: int, written: list[Op]) -> dict[Op, int]:
        """How many of a thread's iterations along an axis do each op together. They need not be neighbours."""
        if any(self.body.params[axis] not in op.indices for op in written):
            return {}  # they would overwrite each other's temporaries
        extent, groups = self.layout.local_extent(axis, self.shape[axis]), dict.fromkeys(self.by_reciprocal, _QUOTIENTS)
        groups |= {op: 2 for op in self.body.ops if self._is_paired(op, axis)}
        return {op: min(size, extent & -extent, *self.guarded(axis)) for op, size in groups.items()}

    def _is_paired(self, op: Op, axis: int) -> bool:
        """Whether one instruction does it for two iterations."""
        if op.kind is ops.CAST:
            return op.result.dtype.is_narrow_float or (op.args[0].dtype.is_float and op.args[0].dtype.size == 1)
        if op.kind is ops.SELECT and min(self.constancy(op.condition, axis), self.held(axis)) == 1:
            return False
        return op.kind in (*ON_PAIRS, ops.NEG, ops.ABS, ops.SELECT) and op.result.dtype in (F16, BF16)

    def lower(self) -> None:
        t, width = self.t, max(self.widths.values(), default=1)
        if "keeps_rest" in self.loop.attrs:  # few threads have work, so the others should take few branches
            width = max(width, min(self.guarded(self.axis), default=1))
        extents: list[int | Value] = list(self.layout.local_shape(self.shape))
        for axis, (_, hi) in enumerate(self.loop.box()):
            is_long = self.layout.local_extent(axis, self.shape[axis]) > MAX_UNROLLED
            if is_long and (self.guards or not self.writes_shared):  # it stays a loop, so it may stop at the box
                repeat, end = self.layout.repeat(axis), t.e(t[hi])
                repeats = (end > 0).choose((end - 1) / repeat + 1, 0)
                extents[axis] = (repeats * self.layout.local_extent(axis, repeat)).value
        acts = self.writes_shared or self.loop.effect & (Effect.WRITES | Effect.ORDERS)
        steps = [width if axis == self.axis else 1 for axis in range(len(extents))]

        def share() -> None:
            self.fence("release")
            t.nest(extents, lambda local: self.vector(local, width), steps)
            self.fence("acquire")

        t.b.branch(t.is_first_copy(self.layout) if acts else TRUE, share)

    def fence(self, order: str) -> None:
        if self.fenced and self.fenced.attrs.get("order", "acq_rel") in (order, "acq_rel"):
            self.t.b.emit(FENCE, (), {"scope": self.fenced.attrs.get("scope", "gpu")})

    def attrs(self, op: Op, **more: object) -> dict[str, object]:
        owners = self.t.owners.of(op, self.loop) if op.kind in (ops.LOAD, ops.STORE) else None
        return {**op.attrs, **more, **given(fenced=op is self.fenced, owners=owners)}

    def vector(self, local: list[Expr], width: int) -> None:
        t, outer, lanes = self.t, self.t.env, []
        firsts = [t.index(self.layout, axis, index) for axis, index in enumerate(local)]
        for step in range(width):
            lanes.append(lane := _Iteration(ChainMap({}, outer), {}))  # type: ignore[arg-type]
            for axis, index in enumerate(self.body.params):
                by = step * (axis == self.axis)
                at, own = firsts[axis], local[axis]
                at, own = (at + self.layout.local_part(axis, by), own + by) if by else (at, own)
                lane.env[index], lane.local[index] = at.value, own

        def run() -> None:
            for op in self.body.ops:
                size = self.widths.get(op, 1)
                for first in range(0, width, size):
                    self.enter(lanes[first])
                    t.b.loc = op.loc
                    if op in self.matrices:
                        self.move_matrices(op, lanes[first : first + size])
                    elif op in self.neighbours:
                        self.read_together(op, lanes[first : first + size])
                    elif size == 1:
                        t.visit_all([op])
                    elif op.kind in ops.ACCESSES:
                        self.global_vector(op, lanes[first : first + size])
                    elif op.kind.elementwise:
                        self.arithmetic(op, lanes[first : first + size])
                    else:
                        self.shared_vector(op, lanes[first : first + size])

        self.enter(lanes[0])
        t.b.branch(t.b.all(t.each(self.guards)), run)
        t.env, t.local = outer, {}

    def enter(self, lane: _Iteration) -> _Loop:
        self.t.env, self.t.local = lane
        return self

    def across(self, value: Value, lanes: Sequence[_Iteration]) -> list[Value]:
        values = [self.enter(lane).t[value] for lane in lanes]
        self.enter(lanes[0])
        return values

    def address(self, op: Op) -> Value:
        t, (base, strides) = self.t, self.t.accesses.of(op, self.loop).form
        return t.address(t[base], t.each(strides), self.layout, [t.local[index] for index in self.body.params])

    def scalar(self, op: Op) -> Sequence[Value]:
        t = self.t
        named = {**t.named(op), "mask": t.each([*op.many("mask"), *self.masks])}
        return t.b.emit(op.kind, [self.address(op), *t.each(op.values)], self.attrs(op), named)

    def deal(self, op: Op, vectors: Sequence[Value], lanes: Sequence[_Iteration]) -> None:
        for result, vector in zip(op.results, vectors):
            for step, lane in enumerate(lanes):
                lane.env[result] = self.t.b(ops.TAKE, vector, axis=0, index=step)

    def arithmetic(self, op: Op, lanes: Sequence[_Iteration]) -> None:
        b = self.t.b
        self.deal(op, b.emit(op.kind, [b(PACK, *self.across(x, lanes)) for x in op.args], op.attrs), lanes)

    def read_together(self, op: Op, lanes: Sequence[_Iteration]) -> None:
        group = self.neighbours[op]
        for lane in (lane for lane in lanes if op.result not in lane.env):
            (vector,) = self.enter(lane).t.element(group[0], [x.result for x in group])
            lane.env.update({x.result: self.t.b(ops.TAKE, vector, axis=0, index=k) for k, x in enumerate(group)})

    def move_matrices(self, op: Op, lanes: Sequence[_Iteration]) -> None:
        t, matrices, values = self.t, self.matrices[op], self.across(op.value, lanes) if op.kind is ops.PUT else ()
        local = [t.local[index] for index in self.body.params]
        if not matrices.word:
            self.deal(op, matrices.move(t, op, matrices.first_of_row(t, op, self.loop, local), values), lanes)
        elif op.result not in lanes[0].env:
            (words,) = matrices.move(t, op, matrices.first_of_row(t, matrices.word[0], self.loop, local), values)
            for at, (lane, read) in enumerate(itertools.product(lanes, matrices.word)):
                lane.env[read.result] = t.b(ops.TAKE, words, axis=0, index=at)

    def shared_vector(self, op: Op, lanes: Sequence[_Iteration]) -> None:
        self.deal(op, self.t.element(op, self.across(op.value if op.kind is ops.PUT else op.indices[-1], lanes)), lanes)

    def global_vector(self, op: Op, lanes: Sequence[_Iteration]) -> None:
        t, b, masks = self.t, self.t.b, [*self.t.accesses.of(op, self.loop).masks, *self.masks]
        partial = [mask for mask in masks if self.constancy(mask, self.axis) < len(lanes)]

        def together() -> Sequence[Value]:
            values, fills = ([b(PACK, *self.across(x, lanes)) for x in xs] for xs in (op.values, op.many("fill")))
            whole = t.each(mask for mask in masks if mask not in partial)
            named: dict[str, list[Value]] = {"strides": [const(1, I64)], "mask": whole, "fill": fills}
            return b.emit(op.kind, [self.address(op), *values], self.attrs(op, shape=(len(lanes),)), named)

        def one_by_one() -> list[Value]:
            results = [result for lane in lanes for result in self.enter(lane).scalar(op)]
            return [b(PACK, *results)] if results else []

        is_full = b.all([flag for mask in partial for flag in self.across(mask, lanes)])
        self.deal(op, b.branch(is_full, together, one_by_one), lanes)
