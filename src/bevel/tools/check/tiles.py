"""Rewrites block IR's whole-buffer ops as tile ops, so that one set of rules checks both languages."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.rewrite import Rewriter
from bevel.passes.indexing import element_address


def with_tile_ops(kernel: Kernel) -> Kernel:
    """Nothing is dropped: a load whose value nobody uses can still be out of bounds."""
    if not kernel.body.holds(ops.HINT, ops.GEMM, ops.REDUCE_INTO, ops.SCAN_INTO, *ops.COPIES):
        return kernel
    rewriter = _ToTileOps(kernel, Builder(optimise=False))
    params = [Value(param.type, param.name) for param in kernel.params]
    body: Region = rewriter.b.region(params, lambda *args: rewriter.inline(kernel.body, args))
    return Kernel(kernel.name, body, kernel.attrs, loc=kernel.loc)


class _ToTileOps(Rewriter):
    def read(self, buffer: Value) -> Value:
        return self.b(ops.GET_ALL, self[buffer]) if buffer.shape else self.b.get(self[buffer], ())

    def write(self, buffer: Value, tile: Value) -> list[Value]:
        self.b.emit(ops.PUT_ALL if buffer.shape else ops.PUT, [self[buffer], tile])
        return []

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.HINT:  # a check believes no promise
            return [b.broadcast(self[op.value], op.shape)]
        if op.kind in (ops.COPY_IN, ops.COPY_OUT):
            indices = [b.axis_index(op.shape, axis) for axis in range(len(op.shape))]
            pointers = element_address(b, self[op.pointer], self.each(op.many("strides")), indices)
            masks = self.each(op.many("mask")) + [b.inside(op.shape, self.box(op.box())) for _ in op.many("box")[:1]]
            if op.kind is ops.COPY_OUT:
                return b.emit(ops.STORE, [pointers, self.read(op.buffer)], op.attrs, {"mask": masks})
            named = {"mask": masks, "fill": self.each(op.many("fill"))}
            return self.write(op.buffer, b.emit(ops.LOAD, [pointers], op.attrs, named)[0])
        if op.kind in ops.COPIES:
            hint = "check the kernel as its front end gives it, before any pass has run"
            raise BevelError("unsupported-op", f"`check` cannot follow a `{op.kind.name}` op", op.loc, hint)
        if op.kind is ops.GEMM:
            left, right = (
                b(ops.TRANSPOSE, self.read(side), order=(1, 0)) if flag in op.attrs else self.read(side)
                for side, flag in zip(op.factors, ("transpose_a", "transpose_b"))
            )
            start = self.read(op.addend) if op.addend.type.scope else b.broadcast(self[op.addend], op.out.shape)
            return self.write(op.out, b(ops.DOT, left, right, start))
        if op.kind in (ops.REDUCE_INTO, ops.SCAN_INTO):
            kind = ops.REDUCE if op.kind is ops.REDUCE_INTO else ops.SCAN
            return self.write(op.out, b(kind, self.read(op.source), **{**op.attrs, "shape": None}))
        return self.copy(op)
