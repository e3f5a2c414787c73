"""Turns parallel loops into serial loops over explicit vectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bevel.ir import ops
from bevel.ir.nodes import FALSE, TRUE, Const, Kernel, Op, Region, Value, const, is_const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, I64
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.cpu.indexing import blocks
from bevel.targets.cpu.machine import CACHE_LINE, Cpu, cpu_named
from bevel.targets.cpu.vectors import in_any_lane

_ACCESSES = (ops.LOAD, ops.STORE, ops.UPDATE)
_UNROLLED_SIZE = 48  # ops that an unrolled body may grow to
_LARGEST_UNSWITCHED = 96
_WORTH_SKIPPING = 12  # ops in the arm of a branch
_LIGHT_LOOP = 20  # ops
_DIVISIONS = (ops.DIV, ops.REM, ops.DIVU, ops.REMU)
_COSTLY = {*ops.MATH, ops.REM.name}


@compiler_pass("vectorise")
def vectorize(kernel: Kernel, options: Options) -> Kernel:
    """Run the last axis of each parallel loop in vectors of the host's width: a plain body, then masked vectors.

    The box gives the loop's bounds, and reductions keep their sums in registers. What is the same along a row is
    worked out once per row, and a mask of that kind is one branch per row.
    """
    return _Serializer(kernel, cpu_named(options.arch)).run()


def _is_vectorisable(op: Op) -> bool:
    is_plain = op.is_pure or op.kind in (ops.IF, ops.PREFETCH) or (op.kind in _ACCESSES and "volatile" not in op.attrs)
    return is_plain and not any(value.shape for value in (*op.operands, *op.results))


class _Serializer(Rewriter):
    def __init__(self, kernel: Kernel, cpu: Cpu) -> None:
        super().__init__(kernel)
        self.cpu = cpu

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.UPDATE:
            pointer, value = self.each(op.args)
            _update(self, op, pointer, value, {})
            return []
        if op.kind is not ops.PARALLEL:
            return self.copy(op)
        (body,), box = op.regions, self.box(op.box())
        if not all(map(_is_vectorisable, body.walk())):
            blocks(b, box, [1] * len(box), lambda at: self.inline(body, [b.cast(index, I32) for index in at]))
            return []
        width = min(_lanes_for(body, self.cpu), 1 << (op.shape[-1] - 1).bit_length())
        lo, hi = (b.cast(bound, I64) for bound in box[-1])
        blocks(b, box[:-1], [1] * (len(box) - 1), lambda at: _Row(self, op, width, at).emit(lo, hi))
        return []


def _lanes_for(body: Region, cpu: Cpu) -> int:
    """A light loop over global memory may stream better in narrower vectors."""
    sizes = [op.args[0].dtype.target.size for op in body.ops if op.kind in _ACCESSES and "private" not in op.attrs]
    is_streaming = sizes and len(body.ops) <= _LIGHT_LOOP and not any(op.kind in _DIVISIONS for op in body.ops)
    return min(cpu.vector_bytes // 4, cpu.streaming_bytes // min(*sizes, 4) if is_streaming else cpu.vector_bytes)


def _update(r: Rewriter, op: Op, pointer: Value, value: Value, named: Mapping[str, Sequence[Value]]) -> None:
    attrs = {"shape": value.shape, "private": True}
    combined = r.b(ops.COMBINERS[op.attrs["combine"]], r.b.emit(ops.LOAD, [pointer], attrs, named)[0], value)
    r.b.emit(ops.STORE, [pointer, combined], attrs, named)


def _buffer_of(pointer: Value) -> Value:
    """Where in scratch the buffer that a private pointer points into starts."""
    while (step := pointer.defined_by(ops.ADDPTR)) and not step.args[0].defined_by(ops.SCRATCH):
        pointer = step.args[0]
    return pointer


class _Linear(NamedTuple):
    """Lane k holds `first + k * stride`."""

    first: Value
    stride: Value


class _Row(Rewriter):
    """One run of the last axis. Values that vary along it become vectors, and the rest stay scalars."""

    def __init__(self, outer: Rewriter, loop: Op, width: int, indices: Sequence[Value]) -> None:
        super().__init__(outer.kernel, outer.b)
        self.env, self.shape, self.extent = outer.env, (width,), loop.shape[-1]
        (self.body,) = loop.regions
        *outer_params, self.index = self.body.params
        self.linear: dict[Value, _Linear] = {}
        self.in_range: list[Value] = []  # the mask of the loop's tail
        self.lanes_unrolled = 0  # before this vector, in the same trip
        self.taken: list[Value] = []  # the conditions of the branches that we are in
        self.sums: dict[Op, Value] = {}
        self.settled: dict[Value, Const] = {}
        self.env.update((param, self.b.cast(index, I32)) for param, index in zip(outer_params, indices))
        self.wide_indices = dict(zip(outer_params, indices))
        self.varying, self.per_vector = {self.index}, list[Op]()
        written = {_buffer_of(op.args[0]) for op in self.body.walk() if op.kind is ops.STORE}
        for op in self.body.ops:
            reads_scratch = op.kind is ops.LOAD and "private" in op.attrs and _buffer_of(op.args[0]) not in written
            is_invariant = op.is_pure or reads_scratch
            if is_invariant and self.varying.isdisjoint(op.operands):
                self.visit_all([op])
            else:
                self.varying.update(op.results)
                self.per_vector.append(op)
        self.size = sum(1 for _ in Region((), self.per_vector).walk())

    def emit(self, lo: Value, hi: Value) -> None:
        accesses = [op for op in self.per_vector if op.kind in _ACCESSES]
        row_masks = list(dict.fromkeys(m for op in accesses for m in op.many("mask") if m not in self.varying))
        if not row_masks or self.size > _LARGEST_UNSWITCHED:
            return self.loops(lo, hi)

        def version(settled: dict[Value, Const]) -> None:
            self.settled = settled
            self.loops(lo, hi)

        off = {row_masks[0]: FALSE} if len(row_masks) == 1 else {}
        self.b.branch(
            self.b.all(self.each(row_masks)), lambda: version(dict.fromkeys(row_masks, TRUE)), lambda: version(off)
        )
        return None

    def loops(self, lo: Value, hi: Value) -> None:
        b, (width,) = self.b, self.shape
        reductions = [op for op in self.per_vector if op.kind is ops.UPDATE and op.args[0] not in self.varying]
        unroll = 4 if reductions else 2  # enough independent work to cover the latency of an add
        while unroll > 1 and (unroll * self.size > _UNROLLED_SIZE or unroll * width > self.extent):
            unroll //= 2
        start = [b.broadcast(ops.identity(op.attrs["combine"], op.args[1].dtype), self.shape) for op in reductions]

        def vector(first: Value, sums: Sequence[Value], in_range: list[Value]) -> list[Value]:
            self.sums, self.in_range = dict(zip(reductions, sums)), in_range
            self.wide_indices[self.index] = first
            self.define(self.index, _Linear(b.cast(first, I32), const(1)))
            self.visit_all(self.per_vector)
            return list(self.sums.values())

        def plain(first: Value, *sums: Value) -> list[Value]:
            totals = []
            for k in range(unroll):
                self.lanes_unrolled = k * width
                totals += vector(b(ops.ADD, first, k * width), sums[k * len(start) : (k + 1) * len(start)], [])
            return totals

        def tail(first: Value, *sums: Value) -> list[Value]:
            return vector(first, sums, [b(ops.LT, b(ops.IOTA, shape=self.shape), b.cast(b(ops.SUB, hi, first), I32))])

        count = b(ops.MAX, b(ops.SUB, hi, lo), 0)
        middle = b(ops.ADD, lo, b(ops.AND, count, -unroll * width))
        partial = b.loop(lo, middle, unroll * width, plain, start * unroll)
        sums = [self.combined(op, partial[k :: len(start)]) for k, op in enumerate(reductions)]
        for op, total in zip(reductions, b.loop(middle, hi, width, tail, sums)):
            _update(self, op, self[op.args[0]], b(ops.REDUCE, total, axis=0, combine=op.attrs["combine"]), {})

    def combined(self, op: Op, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.b(ops.COMBINERS[op.attrs["combine"]], self.combined(op, parts[::2]), self.combined(op, parts[1::2]))

    def define(self, value: Value, linear: _Linear) -> Value:
        b, self.linear[value] = self.b, linear
        steps = b(ops.MUL, b.cast(b(ops.IOTA, shape=self.shape), linear.stride.dtype), linear.stride)
        self.env[value] = b(ops.ADDPTR if value.dtype.is_pointer else ops.ADD, linear.first, steps)
        return self.env[value]

    def as_linear(self, value: Value) -> _Linear | None:
        if value in self.linear:
            return self.linear[value]
        new = self[value]
        return None if new.shape else _Linear(new, const(0, I64 if new.dtype.is_pointer else new.dtype))

    def derive(self, op: Op) -> _Linear | None:
        """Only i64 arithmetic counts: it wraps as addresses do."""
        b = self.b
        if op.kind is ops.CAST and op.args[0] is self.index and op.result.dtype is I64:
            return _Linear(self.wide_indices[self.index], const(1, I64))
        if op.kind not in (ops.ADD, ops.SUB, ops.MUL, ops.ADDPTR) or op.args[1].dtype is not I64:
            return None
        x, y = map(self.as_linear, op.args)
        if x is None or y is None or (is_const(x.stride, 0) and is_const(y.stride, 0)):
            return None
        if op.kind is not ops.MUL:
            return _Linear(
                b(op.kind, x.first, y.first), b(ops.SUB if op.kind is ops.SUB else ops.ADD, x.stride, y.stride)
            )
        x, y = (x, y) if is_const(y.stride, 0) else (y, x)
        return _Linear(b(ops.MUL, x.first, y.first), b(ops.MUL, x.stride, y.first)) if is_const(y.stride, 0) else None

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind in _ACCESSES:
            return self.access(op)
        if op.kind is ops.IF:
            return self.branch(op)
        if op.kind is ops.PREFETCH:
            run = self.as_linear(op.args[0])
            starts_a_line = self.lanes_unrolled * op.args[0].dtype.target.size % CACHE_LINE == 0
            return self.b.emit(op.kind, [run.first], op.attrs) if run and starts_a_line and not self.in_range else []
        if linear := self.derive(op):
            return [self.define(op.result, linear)]
        if op.kind is ops.CAST and op.args[0] in self.wide_indices and op.result.dtype is I64:
            return [self.wide_indices[op.args[0]]]
        return self.copy(op)

    def access(self, op: Op) -> Sequence[Value]:
        b, values, linear = self.b, self.each(op.args[1:]), self.as_linear(op.args[0])
        own = [self.settled.get(mask) or self[mask] for mask in op.many("mask")] + self.taken
        if op in self.sums:
            updated = b(ops.COMBINERS[op.attrs["combine"]], self.sums[op], values[0])
            self.sums[op] = b(ops.SELECT, b.all(own + self.in_range), updated, self.sums[op])
            return []
        fill = self.each(op.many("fill"))
        if linear and is_const(linear.stride, 0) and op.kind is ops.LOAD and not any(x.shape for x in own + fill):
            return b.emit(ops.LOAD, [linear.first], op.attrs, {"mask": own, "fill": fill})
        # Scratch has room after each buffer, so a run of it can be read past its end.
        is_padded = op.kind is ops.LOAD and "private" in op.attrs and linear and is_const(linear.stride, 1)
        pointer = linear.first if linear else self[op.args[0]]
        named = {
            "strides": [linear.stride] if linear else [],
            "mask": own + self.in_range * (not is_padded),
            "fill": fill,
        }
        if op.kind is ops.UPDATE:
            _update(self, op, pointer, b.broadcast(values[0], self.shape), named)
            return []
        return b.emit(op.kind, [pointer, *values], {**op.attrs, "shape": self.shape}, named)

    def branch(self, op: Op) -> Sequence[Value]:
        """Both arms run, each under its condition. A costly arm is skipped when no lane takes it."""
        b, condition, arms = self.b, self[op.args[0]], []
        for arm, taken in zip(op.regions, (condition, b.negate(condition))):
            self.taken.append(taken)

            def run() -> list[Value]:
                return [b.broadcast(value, self.shape) for value in self.inline(arm, ())]

            if sum(_WORTH_SKIPPING if x.kind.name in _COSTLY else 1 for x in arm.walk()) < _WORTH_SKIPPING:
                arms.append(run())
            else:
                somewhere = in_any_lane(b, b.broadcast(b.all(self.taken + self.in_range), self.shape))
                skipped = [b.broadcast(const(0, result.dtype), self.shape) for result in op.results]
                arms.append(list(b.branch(somewhere, run, lambda: skipped)))
            self.taken.pop()
        return [b(ops.SELECT, condition, *pair) for pair in zip(*arms)]
