"""Products: by ldmatrix and mma.sync where the shapes and types allow, and otherwise by fused multiply-adds."""

from __future__ import annotations

import itertools

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import FALSE, Const, Op, Value
from bevel.targets.cuda.inference import uses_mma
from bevel.targets.cuda.layouts import Layout
from bevel.targets.cuda.machine import VECTOR_BYTES, WARP
from bevel.targets.cuda.threads import Threads, is_shared

# An operand of mma.sync is a few matrices of 8 rows by 16 bytes along k. Each pair is (block of rows, block along k).
_LEFT, _RIGHT = ((0, 0), (1, 0), (0, 1), (1, 1)), ((0, 0), (0, 1), (1, 0), (1, 1))


def lower_gemm(t: Threads, op: Op) -> None:
    (_by_mma if uses_mma(op) else _by_fma)(t, op)


def _by_mma(t: Threads, op: Op) -> None:
    b, (out, left, right, _), layout = t.b, op.args, Layout.of(op.args[0].op)
    rows, columns = layout.local_shape(out.shape)
    chunk = VECTOR_BYTES // left.dtype.size
    blocks = _RIGHT if out.shape[1] % 16 == 0 else _RIGHT[:2]

    def first(axis: int, local: int) -> Expr:
        """The warp's first row or column for this local index."""
        start: Expr = layout.thread_part(axis, t.thread & -WARP) + layout.local_part(axis, local)
        return start

    def left_operand(row: int, k: Expr) -> Value:
        if is_shared(left):
            return _fragment(t, left, "transpose_a" not in op.attrs, first(0, row), k, _LEFT)
        places = ([t.e(row + down), (k >> 2) + (2 * along + pair)] for down, along in _LEFT for pair in (0, 1))
        return b(ops.PACK, *(b.get(t[left], [t.register(left, place)]) for place in places))

    def multiply(rows: int, columns: int) -> None:
        def step(k: Expr) -> None:
            lefts = {row: left_operand(row, k) for row in range(0, rows, 2)}
            for column in range(0, columns, len(blocks)):
                pair = _fragment(t, right, "transpose_b" in op.attrs, first(1, column), k, blocks)
                for (row, fragment), part in itertools.product(lefts.items(), range(len(blocks) // 2)):
                    upper, lower = (t.register(out, [t.e(row + down), t.e(column + 2 * part)]) for down in (0, 1))
                    b.emit(ops.MMA, [t[out], upper, lower, fragment, pair], {"part": part})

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
    b, size, lane = t.b, buffer.dtype.size, t.thread & WARP - 1
    chunk = VECTOR_BYTES // size
    if k_is_last or size == 2:  # each lane names one row of one matrix; only 16-bit elements can be transposed
        low, high = lane >> 3 & 1, lane >> 4 & len(blocks) // 4
        down, along = (low, high) if blocks is _LEFT else (high, low)
        at = (
            [outer + down * 8 + (lane & 7), k + along * chunk]
            if k_is_last
            else [k + along * 8 + (lane & 7), outer + down * 8]
        )
        return b(ops.LDMATRIX, t[buffer], t.offset(buffer, at), count=len(blocks), transposed=not k_is_last)
    places = (
        [k + (along * chunk + element) + (lane & 3) * (4 // size), outer + down * 8 + (lane >> 2)]
        for down, along in blocks
        for element in range(4 // size)
    )
    return b(ops.PACK, *(b.get(t[buffer], [t.offset(buffer, place)]) for place in places))


def _by_fma(t: Threads, op: Op) -> None:
    b, (out, left, right, _), layout = t.b, op.args, Layout.of(op.args[0].op)
    (depth,) = t.box(ops.depth_of(op))

    def update(k: Expr, local: list[Expr]) -> None:
        # Padded lanes repeat the last row or column, which is there to be read.
        *batch, row, column = (
            t.index(layout, axis, local[axis]).min(extent - 1)
            if layout.is_padded(axis, extent)
            else t.index(layout, axis, local[axis])
            for axis, extent in enumerate(out.shape)
        )
        x, y = (
            t.e(b.get(t[side], [t.offset(side, [*batch, *(pair[::-1] if flag in op.attrs else pair)])])).to(out.dtype)
            for side, pair, flag in ((left, [row, k], "transpose_a"), (right, [k, column], "transpose_b"))
        )
        at = [t.register(out, local)]
        total = t.e(b.get(t[out], at))
        b.put(t[out], at, (x.fma(y, total) if out.dtype.is_float else x * y + total).value)

    b.loop(depth.lo, depth.hi, 1, lambda k: t.nest(layout.local_shape(out.shape), lambda local: update(t.e(k), local)))
