"""Puts the statements of a software pipeline in the order in which they work on one iteration.

With `T.Stage`, the source gives the order in which a pipe starts its work on several iterations at once. So a
consumer may stand above its producer, which has a lower stage.
"""

from __future__ import annotations

from collections.abc import Iterable

from bevel.analysis.footprints import values_used
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op
from bevel.ir.rewrite import Rewriter


def order_by_stages(kernel: Kernel) -> Kernel:
    return _Sorter(kernel).run() if any(map(_is_mark, kernel.body.walk())) else kernel


def _is_mark(op: Op) -> bool:
    return op.kind is ops.BARRIER and "stage" in op.attrs


class _Sorter(Rewriter):
    def visit_all(self, sequence: Iterable[Op]) -> None:
        """Nothing leaves its `T.Cube` or `T.Vector` block, or passes what gives it a value."""
        keys, block, stages = dict[Op | None, tuple[int, int]](), 0, [0]
        for op in sequence:
            if _is_mark(op):
                stages = stages[:-1] if op.attrs["stage"] is None else [*stages, op.attrs["stage"]]
                continue
            block += "enters" in op.attrs
            own = (block, 0 if op.is_pure or op.kind is ops.ALLOC or "enters" in op.attrs else stages[-1])
            keys[op] = max([own, *(keys[x.op] for x in values_used(op) if x.op in keys)])
        super().visit_all(sorted(filter(None, keys), key=keys.__getitem__))
