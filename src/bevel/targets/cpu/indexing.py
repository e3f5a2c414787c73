"""Serial loops over boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Box, Value
from bevel.ir.types import I64


def blocks(b: Builder, box: Box, steps: Sequence[int], body: Callable[[list[Value]], object]) -> None:
    """Serial loops over the aligned blocks that meet the box. Indices are i64."""

    def nest(indices: list[Value]) -> None:
        if len(indices) == len(box):
            body(indices)
            return
        (lo, hi), step = box[len(indices)], steps[len(indices)]
        start = b(ops.SUB, lo, b(ops.REMU, lo, step))
        b.loop(b.cast(start, I64), b.cast(hi, I64), step, lambda index: nest([*indices, index]))

    nest([])
