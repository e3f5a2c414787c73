"""The ops of thread IR that stand for one instruction: exchanges within a warp, its matrices, fences and prefetches."""

from __future__ import annotations

from typing import Literal

from bevel.ir import ops
from bevel.ir.nodes import Effect, Op
from bevel.ir.ops.rules import Flag, annotate, declare_fence, declare_lowered, expect, expect_fit, operands
from bevel.ir.types import I1, I32, Type

# What one instruction does to two 16-bit floats. In float32, and then rounded, they would give the same bits.
ON_PAIRS = ops.ADD, ops.SUB, ops.MUL, ops.MIN, ops.MAX, ops.MINIMUM, ops.MAXIMUM


def _infer_shuffle(op: Op) -> list[Type]:
    value, lane = operands(op, 2)
    expect(not value.shape, "it moves a scalar")
    expect_fit([lane], I32, (), "lane")
    return [value.type]


def _infer_warp_reduce(op: Op) -> list[Type]:
    expect_fit(operands(op, 1), I32, (), "value")
    return [Type(I32)]


def _infer_ldmatrix(op: Op) -> list[Type]:
    buffer, offset = operands(op, 2)
    expect(op.attrs["count"] in (2, 4) and offset.dtype is I32, "it loads two or four matrices")
    return [Type(buffer.dtype, (4 * op.attrs["count"] // buffer.dtype.size,))]


def _infer_stmatrix(op: Op) -> list[Type]:
    buffer, words, offset = operands(op, 3)
    expect(op.attrs["count"] in (2, 4) and offset.dtype is I32, "it stores two or four matrices")
    expect(words.dtype is buffer.dtype and words.type.size == 4 * op.attrs["count"], "it takes a word of each matrix")
    return []


def _infer_prefetch(op: Op) -> list[Type]:
    pointer, is_active = operands(op, 2)
    expect(pointer.dtype.is_pointer and not pointer.shape, "it takes one address")
    expect_fit([is_active], I1, (), "mask")
    return []


# The value that one thread of the warp has. Its effect keeps it from being moved under a branch.
SHUFFLE_FROM = declare_lowered("shuffle_from", _infer_shuffle, Effect.READS_BUFFER)
# The values of all of a warp's threads, combined.
WARP_REDUCE = declare_lowered("warp_reduce", _infer_warp_reduce, Effect.READS_BUFFER, attrs={"combine": ops.Combiner})
# A warp moves matrices between its registers and shared memory: see `lower.matrices`.
_MATRICES = {"count": int, "transposed": Flag}
LDMATRIX = declare_lowered("ldmatrix", _infer_ldmatrix, Effect.READS_BUFFER, attrs=_MATRICES, operands="buffer")
STMATRIX = declare_lowered("stmatrix", _infer_stmatrix, Effect.WRITES_BUFFER, attrs=_MATRICES, operands="buffer")
# With a relaxed atomic after it, it releases, and with one before it, it acquires.
FENCE = declare_fence("fence", scope=Literal["cta", "gpu", "sys"])
annotate(ops.ATOMIC, fenced=Flag)  # fences round its loop give it its order
# Starts to bring the memory round an address into L2. It orders nothing: its effect only keeps it in its place.
PREFETCH = declare_lowered("prefetch_l2", _infer_prefetch, Effect.ORDERS)
