"""A gemm's operands keep on the chip the order that they have in global memory."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Kernel, Op, Value, is_const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I32, Type
from bevel.passes.runner import Options, compiler_pass


def _runs_down_columns(op: Op) -> bool:
    strides = op.many("strides")
    return op.kind is ops.COPY_IN and len(strides) == 2 and is_const(strides[0], 1) and not is_const(strides[1], 1)


@compiler_pass("layout", optional=True)
def orient_operands(kernel: Kernel, options: Options) -> Kernel:
    """Load a transposed view as it lies, and let the gemm transpose it, which costs nothing."""
    turned = {
        buffer
        for buffer, (first, *rest) in users_of_buffers(kernel).items()
        if _runs_down_columns(first) and all(x.kind is ops.GEMM and buffer not in (x.out, x.addend) for x in rest)
    }

    return stored_transposed(kernel, turned)


def stored_transposed(kernel: Kernel, turned: set[Value]) -> Kernel:
    """These buffers have two axes, and only loads, fills, `get`, `put` and a gemm's factors use them."""

    def turn(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op.kind is ops.GEMM:
            sides = zip(("transpose_a", "transpose_b"), op.factors)
            return r.copy(op, None, given(**{**op.attrs, **{x: (x in op.attrs) != (y in turned) for x, y in sides}}))
        if turned.isdisjoint(op.results + op.args):
            return None
        if op.kind in ops.ELEMENT_OPS:
            return r.copy(op, [*op.args[:-2], *op.indices[::-1]])
        named = {**r.named(op), "strides": r.each(op.many("strides")[::-1])}
        named |= {name: r.each(op.many(name)[2:] + op.many(name)[:2]) for name in ("box", "live")}
        regions = [r.b.region([Type(I32)] * 2, lambda j, i: r.inline(x, [i, j]), is_loop=True) for x in op.regions]
        return r.b.emit(op.kind, r.each(op.args), {**op.attrs, "shape": op.shape[::-1]}, named, regions)

    return rewrite(kernel, turn) if turned else kernel
