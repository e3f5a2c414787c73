"""Updates of a reducer, which the iterations of a loop share, as a reduction of a tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.analysis.uses import use_counts
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value
from bevel.ir.rewrite import Rewriter
from bevel.passes.block.copies import fill
from bevel.passes.runner import Options, compiler_pass

_MAX_ELEMENTS = 1 << 20


@compiler_pass("vectorise", optional=True)
def reduce_updates(kernel: Kernel, options: Options) -> Kernel:
    """`parallel (i, j) { total[i] += x }` puts each `x` in a tile, whose rows are then summed."""
    return _Reducer(kernel).run() if kernel.body.holds(ops.FETCH_UPDATE) else kernel


class _Reducer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.uses, self.terms = use_counts(kernel.body), dict[Op, tuple[Value, Op]]()

    def is_reduction(self, update: Op, loop: Op) -> bool:
        inside, params = list(loop.body.walk()), loop.body.params
        if self.uses[update.result] or update.attrs["combine"] not in ops.COMBINERS or "box" in loop.named:
            return False
        is_alone = not any(op.kind in (ops.FOR, ops.WHILE) or update.buffer in op.args for op in set(inside) - {update})
        walked = [x for x in update.indices if not isinstance(x, Const)]
        is_kept = walked == [x for x in params if x in walked] and len(walked) < len(params)
        extents = [loop.shape[params.index(x)] if x in params else 1 for x in update.indices]
        return is_alone and is_kept and tuple(extents) == update.buffer.shape

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op in self.terms:
            terms, loop = self.terms[op]
            b.put(terms, self.each(loop.body.params), self[op.value])
            return []
        if op.kind is not ops.PARALLEL or math.prod(op.shape) > _MAX_ELEMENTS:
            return self.copy(op)
        updates = [x for x in op.body.walk() if x.kind is ops.FETCH_UPDATE and self.is_reduction(x, op)]
        for update in updates:
            nothing, terms = (
                ops.identity(update.attrs["combine"], update.buffer.dtype),
                b.alloc(update.buffer.dtype, op.shape, "fragment"),
            )
            b.emit(ops.FILL, [terms, nothing], {"shape": op.shape})
            self.terms[update] = terms, op
        self.copy(op)
        for update in updates:
            self.combine(update, *self.terms[update])
        return []

    def combine(self, update: Op, total: Value, loop: Op) -> None:
        b, combine, buffer = self.b, update.attrs["combine"], self[update.buffer]
        for axis in reversed([k for k, x in enumerate(loop.body.params) if x not in update.indices]):
            source, total = total, b.alloc(total.dtype, ops.without_axis(total.shape, axis))
            b.emit(ops.REDUCE_INTO, [total, source], {"shape": total.shape, "axis": axis, "combine": combine})

        def combined(at: Sequence[Value]) -> Value:
            walked = [x for x, index in zip(at, update.indices) if not isinstance(index, Const)]
            return b(ops.COMBINERS[combine], b.get(buffer, at), b.get(total, walked))

        fill(b, buffer, combined)
