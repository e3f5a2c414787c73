"""A gemm by fused multiply-adds, for the types and shapes that no matrix instruction takes."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Op, Value
from bevel.targets.gpu.layouts import Layout
from bevel.targets.gpu.lower.threads import Threads
from bevel.targets.gpu.machine import VECTOR_BYTES

_MOST_UNROLLED = 2048  # multiply-adds
_DEEPEST = 4  # steps along k whose operands a thread holds at once


def lower_by_fma(t: Threads, op: Op) -> None:
    b, (out, left, right, _), local_shape = t.b, op.args, Layout.of(op.args[0].op).local_shape(op.args[0].shape)
    (span,), whole, last = ops.depth_of(op), ops.inner_extent(op), len(out.shape) - 1
    steps = min(_DEEPEST, whole & -whole, *(t.ranges[bound].multiple for bound in span))

    def multiply(k: Value) -> None:
        rows = _fetched(t, out, left, last - 1, "transpose_a" not in op.attrs, t.e(k), steps)
        columns = _fetched(t, out, right, last, "transpose_b" in op.attrs, t.e(k), steps)

        def update(indices: list[Expr]) -> None:
            step, *local = indices
            x, y, at = rows(local, step), columns(local, step), [t.register(out, local)]
            total = t.e(b.get(t.view(out), at))
            b.put(t.view(out), at, (x.fma(y, total) if out.dtype.is_float else x * y + total).value)

        t.nest((steps, *local_shape), update)

    lo, hi = (t.ranges[bound] for bound in span)
    if lo.lo == lo.hi and hi.lo == hi.hi and 0 < (hi.lo - lo.lo) * math.prod(local_shape) <= _MOST_UNROLLED:
        t.nest([hi.lo - lo.lo], lambda at: multiply((at[0] + lo.lo).value), [steps])
    else:
        b.loop(t[span.lo], t[span.hi], steps, multiply)


def _fetched(
    t: Threads, out: Value, side: Value, axis: int, k_is_last: bool, k: Expr, steps: int
) -> Callable[[list[Expr], Expr], Expr]:
    """Reads an operand's elements for these steps, in vectors. `axis` is the result's that it shares."""
    b, layout, axes = t.b, Layout.of(out.op), [*range(len(out.shape) - 2), axis]
    shape = (*(layout.local_extent(x, out.shape[x]) for x in axes), steps)
    run = steps if k_is_last else min(layout.run(axis, shape[-2]), shape[-2] & -shape[-2])
    width = min(run, VECTOR_BYTES // side.dtype.size, side.shape[-1] & -side.shape[-1])
    strides, held = [*[1] * (len(axes) - 1), *((1, width) if k_is_last else (width, 1))], t.array(out.dtype, shape)

    def fetch(local: list[Expr]) -> None:
        at = [t.index(layout, x, index) for x, index in zip(axes, local)]
        # Padded elements repeat the last rows or columns, which are there to be read.
        at = [i.min(out.shape[x] - n) if layout.is_padded(x, out.shape[x]) else i for x, i, n in zip(axes, at, strides)]
        at.insert(len(at) - (not k_is_last), k + local[-1])
        vector = b.get(t.view(side), [t.offset(side, at)], (width,) if width > 1 else ())
        for lane in range(width):
            place = t.flat(local, shape) + lane * (1 if k_is_last else steps)
            b.put(
                held, [place.value], b.cast(b(ops.TAKE, vector, axis=0, index=lane) if width > 1 else vector, out.dtype)
            )

    t.nest(shape, fetch, strides)
    return lambda local, step: t.e(b.get(held, [t.flat([*(local[x] for x in axes), step], shape).value]))
