"""Thread IR, in which a kernel is what one thread of a block does; and a GPU's annotations on block IR."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from bevel.ir import ops
from bevel.ir.levels import WHOLE_OPS, Level
from bevel.ir.nodes import Effect, Op, Value
from bevel.ir.ops.rules import (
    Flag,
    Integers,
    annotate,
    common_dtype,
    declare_fence,
    declare_lowered,
    expect,
    expect_fit,
    operands,
)
from bevel.ir.types import I32, Type
from bevel.targets.gpu.machine import MAX_THREADS, WARP

_READS, _WRITES = Effect.READS_BUFFER, Effect.WRITES_BUFFER
LOOPS = (ops.PARALLEL, *ops.GLOBAL_COPIES)  # threads share out the axes of these that have more than one element

annotate(ops.ALLOC, ops.GEMM, *LOOPS, layout=tuple[Integers, ...])
# The left operand may stay in registers if it has `lhs_layout`. An `asynchronous` gemm goes on after its statement.
annotate(ops.GEMM, lhs_layout=tuple[Integers, ...], asynchronous=Flag)
annotate(ops.ALLOC, by_sectors=Flag)  # its swizzle: see `layouts.shared_offset`
annotate(ops.PARALLEL, keeps_rest=Flag)  # it works on a few elements of a tile, and the others are not dead
annotate(ops.LOAD, ops.STORE, owners=int)  # see `lower.owners`
annotate(ops.COPY_IN, ops.COPY_OUT, bulk=Flag)  # a copy engine does it, and no thread
annotate(ops.INLINE_PTX, sees_threads=Flag, reads_thread_id=Flag, is_collective=Flag, touches_memory=Flag)
annotate(ops.INLINE_PTX, inert=Flag)  # it is only arithmetic, so it has none of its kind's effects
annotate(ops.PARALLEL, *ops.COPIES_IN, runs_ahead=Flag)  # in a software pipeline, into shared memory
# From planning a pipeline to injecting it, a statement has a stage and an order for each time that an iteration issues
# it. A gemm with `split_depth` is issued in two parts, which meet at that depth.
annotate(*(x for x in ops.TABLE.values() if not x.is_lowered), pipeline_stage=Integers, pipeline_order=Integers)
annotate(ops.GEMM, split_depth=int)
annotate(*ops.COPIES_IN, prefetched=Flag)  # into registers, an iteration early
annotate(ops.PARALLEL, stages_operand=Flag)  # from those registers to shared memory


def is_shared(buffer: Value) -> bool:
    return (buffer.type.scope or "").startswith("shared")


def combines_rows(sequence: Iterable[Op]) -> bool:
    """Whether they reduce or scan a matrix, as a softmax between matmuls does."""
    return any(op.kind in (ops.REDUCE_INTO, ops.SCAN_INTO) and len(op.args[-1].shape) > 1 for op in sequence)


def sees_threads(sequence: Iterable[Op]) -> bool:
    return any("sees_threads" in op.attrs for op in sequence)


def _lacks_layout(op: Op) -> str | None:
    needs_one = (op.kind in LOOPS and "bulk" not in op.attrs) or (
        op.kind is ops.ALLOC and len(op.shape) > 1 and not is_shared(op.result)
    )
    return "it has no layout" if needs_one and "layout" not in op.attrs else None


LAID_OUT_IR = Level("block IR with layouts", 1, lowered=(ops.FILL, ops.COPY, ops.TRANSPOSE_INTO), rule=_lacks_layout)
THREAD_IR = Level("thread IR", 1, 1, (*WHOLE_OPS, ops.PARALLEL, ops.STAGE))


def _infer_pack(op: Op) -> list[Type]:
    expect_fit(op.args, common_dtype(op.args), (), "lane")
    return [Type(op.args[0].dtype, (len(op.args),))]


def _infer_shuffle(op: Op) -> list[Type]:
    expect(0 < op.attrs["lanes"] < WARP and not operands(op, 1)[0].shape, "it swaps a scalar within a warp")
    return [op.args[0].type]


def _infer_copy(op: Op) -> list[Type]:
    buffer, offset, pointer, count = operands(op, 4)
    expect(pointer.dtype.target is buffer.dtype, "its buffer and pointer differ in type")
    expect(op.attrs["lanes"] * buffer.dtype.size in (4, 8, 16), "it moves 4, 8 or 16 bytes")
    expect_fit([offset, count], I32, (), "offset")
    return []


def _infer_view(op: Op) -> list[Type]:
    return [Type(op.buffer.dtype, op.attrs["shape"], "shared" if is_shared(op.buffer) else "registers")]


THREAD_ID = declare_lowered("thread_id", lambda op: [Type(I32)], bounds=(0, MAX_THREADS - 1))
# One statement of the block, which needs no barrier inside it. Threads may diverge there, and nowhere else.
EACH_THREAD = declare_lowered(
    "each_thread", lambda op: [y.type for y in op.body.yields], regions=(1,), is_indivisible=True
)
annotate(EACH_THREAD, runs_ahead=Flag)  # it fills a stage that nobody reads before a `wait`
# A buffer as it is stored: a thread's own registers, or swizzled shared memory. So statements can be lowered apart.
THREAD_VIEW = declare_lowered("thread_view", _infer_view, _READS, attrs={"shape": Integers}, operands="buffer")
PACK = declare_lowered("pack", _infer_pack, meaning=lambda op, *lanes: np.stack(np.broadcast_arrays(*lanes), -1))
# The value that the thread `thread_id ^ lanes` has. Its effect keeps it from being moved under a branch.
SHUFFLE_XOR = declare_lowered("shuffle_xor", _infer_shuffle, _READS, attrs={"lanes": int})
# `count` of `lanes` elements come from the pointer, and the rest are zero. They land by a later `wait`.
COPY_ASYNC = declare_lowered(
    "copy_async", _infer_copy, Effect.READS | _WRITES, attrs={"lanes": int}, operands="buffer offset pointer count"
)
COMMIT = declare_fence("commit")
# Until at most `pending` of this thread's committed groups of copies are still in flight.
WAIT = declare_fence("wait", pending=int)

# Outside a parallel loop, one thread does these for the block. A vendor adds its own.
BY_ONE_THREAD = {ops.STORE, ops.ATOMIC, ops.PUT, ops.FETCH_UPDATE, ops.PRINT, ops.CLOCK}
