"""The warp-wide matmul of sm_80."""

from __future__ import annotations

from bevel.ir.nodes import Effect, Op
from bevel.ir.ops.rules import declare_lowered, expect, expect_fit, operands
from bevel.ir.types import I32, Type


def _infer_mma(op: Op) -> list[Type]:
    _, upper, lower, a, b = operands(op, 5)
    expect_fit([upper, lower], I32, (), "index")
    expect(a.type.elements * a.dtype.size == 16 and b.dtype is a.dtype, "its operands are four words and two")
    expect(b.type.elements * b.dtype.size >= 8 * (op.attrs["part"] + 1), "its right operand has no such part")
    return []


# mma.sync on 16 rows and 8 columns. It adds to two registers from each index of the buffer on.
MMA = declare_lowered(
    "mma",
    _infer_mma,
    Effect.READS_BUFFER | Effect.WRITES_BUFFER,
    attrs={"part": int},
    operands="buffer upper lower lhs rhs",
)
