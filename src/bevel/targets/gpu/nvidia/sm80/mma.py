"""Gemms by ldmatrix and mma.sync."""

from __future__ import annotations

import itertools

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import FALSE, Const, Op, Value
from bevel.ir.types import BF16, F16, F32, F64, I8, I32, Shape
from bevel.targets.gpu.instructions import LDMATRIX
from bevel.targets.gpu.layouts import LANE_BITS, Bit, Layout, bits_for
from bevel.targets.gpu.lower.threads import Threads
from bevel.targets.gpu.machine import MMA_DEPTH_BYTES, VECTOR_BYTES, WARP
from bevel.targets.gpu.nvidia.sm80.ops import MMA
from bevel.targets.gpu.ops import PACK, is_shared

# An operand of mma.sync is a few matrices of 8 rows by 16 bytes along k. Each pair is (block of rows, block along k).
_LEFT, _RIGHT = ((0, 0), (1, 0), (0, 1), (1, 1)), ((0, 0), (0, 1), (1, 0), (1, 1))


def uses_mma(gemm: Op) -> bool:
    out, a, b, _ = gemm.args
    types = {(F16, F32), (BF16, F32), (I8, I32), (F64, F64)} | ({(F32, F32)} if "tf32" in gemm.attrs else set())
    depth = ops.inner_extent(gemm) * a.dtype.size
    fits = len(out.shape) == 2 and not (out.shape[0] % 16 or out.shape[1] % 8 or depth % MMA_DEPTH_BYTES)
    is_aligned = all(
        isinstance(x, Const) and x.number * a.dtype.size % MMA_DEPTH_BYTES == 0 for x in gemm.many("depth")
    )
    return fits and a.dtype is b.dtype and (a.dtype, out.dtype) in types and is_aligned


def accumulator_layout(shape: Shape, threads: int, whole_rows: bool) -> Layout:
    """With `whole_rows`, warps share out the rows first, so that a row stays in one."""
    bits: list[Bit] = [(1, 1), (1, 2), (0, 0), (0, 1), (0, 2)]
    used = [4, 4]  # each warp takes every so-manieth block of 16
    for _ in range(bits_for(threads) - LANE_BITS):
        left = [extent >> bit if extent % (2 << bit) == 0 else 0 for extent, bit in zip(shape, used)]
        axis = 0 if left[0] and (whole_rows or left[0] >= left[1]) else 1
        bits.append((axis, used[axis]) if left[axis] else ())
        used[axis] += bool(left[axis])
    return Layout(tuple(bits))


def lhs_layout(gemm: Op, accumulator: Layout) -> tuple[Bit, ...] | None:
    """In which the left operand can come straight from registers: each warp has whole rows."""
    sizes = (2,) if "wgmma" in gemm.attrs else (2, 4)
    if not uses_mma(gemm) or gemm.lhs.dtype.size not in sizes or "transpose_a" in gemm.attrs or gemm.lhs is gemm.rhs:
        return None
    return tuple(() if k >= LANE_BITS and bit[:1] == (1,) else bit for k, bit in enumerate(accumulator.threads))


def lower_mma(t: Threads, op: Op) -> None:
    b, (out, left, right, _), layout = t.b, op.args, Layout.of(op.args[0].op)
    rows, columns = layout.local_shape(out.shape)
    chunk = VECTOR_BYTES // left.dtype.size
    blocks = _RIGHT if out.shape[1] % 16 == 0 else _RIGHT[:2]

    fetch = _fragment if is_shared(left) or left.dtype.size == 2 else _fragment_by_pairs

    def first(axis: int, local: int) -> Expr:
        """The warp's first row or column for this local index."""
        start: Expr = layout.thread_part(axis, t.thread & -WARP) + layout.local_part(axis, local)
        return start

    def left_operand(row: int, k: Expr) -> Value:
        if is_shared(left):
            return _fragment(t, left, "transpose_a" not in op.attrs, first(0, row), k, _LEFT)
        each = 4 // left.dtype.size
        places = ([t.e(row + down), (k >> 2) + (each * along + x)] for down, along in _LEFT for x in range(each))
        return b(PACK, *(b.get(t.view(left), [t.register(left, place)]) for place in places))

    def multiply(rows: int, columns: int) -> None:
        def step(k: Expr) -> None:
            lefts = {row: left_operand(row, k) for row in range(0, rows, 2)}
            for column in range(0, columns, len(blocks)):
                pair = fetch(t, right, "transpose_b" in op.attrs, first(1, column), k, blocks)
                for (row, fragment), part in itertools.product(lefts.items(), range(len(blocks) // 2)):
                    upper, lower = (t.register(out, [t.e(row + down), t.e(column + 2 * part)]) for down in (0, 1))
                    b.emit(MMA, [t.view(out), upper, lower, fragment, pair], {"part": part})

        t.nest([stop - start], lambda local: step(local[0] + start), [2 * chunk])

    # An edge tile whose live rows or columns all lie in the warps' first blocks skips the rest.
    start, stop = (bound.number for bound in ops.depth_of(op)[0] if isinstance(bound, Const))
    is_thin = [
        (t.e(hi) <= layout.local_part(axis, least)).value if whole >= 4 * least else FALSE
        for axis, ((_, hi), least, whole) in enumerate(zip(t.box(op.box("live")), (2, len(blocks)), (rows, columns)))
    ]
    b.branch(
        b(ops.OR, *is_thin),
        lambda: b.branch(is_thin[0], lambda: multiply(2, columns), lambda: multiply(rows, len(blocks))),
        lambda: multiply(rows, columns),
    )


def _fragment(
    t: Threads, buffer: Value, k_is_last: bool, outer: Expr, k: Expr, blocks: tuple[tuple[int, int], ...]
) -> Value:
    b, size, thread = t.b, buffer.dtype.size, t.thread & WARP - 1
    chunk = VECTOR_BYTES // size
    if size == 8:  # an element for each matrix, and all of the depth in one
        corners = ([k + (thread & 3), outer + down * 8 + (thread >> 2)] for down, along in blocks if not along)
        return b(PACK, *(b.get(t.view(buffer), [t.offset(buffer, at[:: -1 if k_is_last else 1])]) for at in corners))
    if k_is_last or size == 2:  # each thread names one row of one matrix; only 16-bit elements can be transposed
        low, high = thread >> 3 & 1, thread >> 4 & len(blocks) // 4
        down, along = (low, high) if blocks is _LEFT else (high, low)
        at = (
            [outer + down * 8 + (thread & 7), k + along * chunk]
            if k_is_last
            else [k + along * 8 + (thread & 7), outer + down * 8]
        )
        return b(LDMATRIX, t.view(buffer), t.offset(buffer, at), count=len(blocks), transposed=not k_is_last)
    places = (
        [k + (along * chunk + element) + (thread & 3) * (4 // size), outer + down * 8 + (thread >> 2)]
        for down, along in blocks
        for element in range(4 // size)
    )
    return b(PACK, *(b.get(t.view(buffer), [t.offset(buffer, place)]) for place in places))


def _fragment_by_pairs(
    t: Threads, buffer: Value, k_is_last: bool, outer: Expr, k: Expr, blocks: tuple[tuple[int, int], ...]
) -> Value:
    """In tf32, thread c multiplies at the depths c and c + 4, but of an accumulator it holds the columns 2c and 2c + 1.

    The order of a sum is free, so the left operand stays where it is, and the right one is read to match.
    """
    b, depth, words = t.b, k + (t.thread & 3) * 2, []
    for column in (outer + down * 8 + (t.thread >> 2 & 7) for down, along in blocks if not along):
        if k_is_last:
            pair = b.get(t.view(buffer), [t.offset(buffer, [column, depth])], (2,))
            words += [b(ops.TAKE, pair, axis=0, index=index) for index in (0, 1)]
        else:
            words += [b.get(t.view(buffer), [t.offset(buffer, [depth + step, column])]) for step in (0, 1)]
    return b(PACK, *words)
