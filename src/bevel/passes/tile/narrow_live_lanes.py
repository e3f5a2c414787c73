"""Confines each op to the elements that someone needs."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.analysis.known_values import KnownValues, is_idempotent, same
from bevel.analysis.live_lanes import LiveLanes
from bevel.analysis.masks import Edge, Literal, edges_of
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value, box_operands, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.passes.runner import Options, compiler_pass

_NARROWED = (ops.DOT, ops.REDUCE, ops.SCAN, ops.MAP, ops.TRANSPOSE, ops.GATHER, ops.SLICE)


@compiler_pass("masks", optional=True)
def narrow_live_lanes(kernel: Kernel, options: Options) -> Kernel:
    """Give each op the box of elements that are needed; count the dead lanes of a reduction in closed form.

    A softmax over 4,100 of 8,192 elements then loads, exponentiates and stores 4,100 values, and adds
    `4092 * exp(-inf - peak)` to the sum once. A `where` or a fill that only dead lanes would see is dropped.
    """
    if kernel.body.holds(ops.REDUCE, ops.DOT):
        kernel = _ClosedForms(kernel, "whole_dots" not in kernel.attrs).run()
    live = LiveLanes(kernel)
    masks = live.masks

    def narrow(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if len(op.results) != 1 or not op.result.shape or "live" in op.named:
            return None
        demand = live[op.result]
        if op.kind is ops.SELECT and (chosen := live.chosen(op)) is not None:
            return [r.b.broadcast(r[chosen], op.shape)]
        needed = masks.box(demand, op.shape)
        if op.kind is ops.LOAD and "volatile" not in op.attrs:
            own, all_filled = masks.of_access(op), masks.of_access(op) <= demand
            unmet = {axis for edge in edges_of(own) - demand for axis in edge.axes}
            box = tuple(span if axis in unmet else needed[axis] for axis, span in enumerate(op.box()))
            attrs = {**op.attrs, **given(unfilled=all_filled and bool(own))}
            bounds = {"box": box_operands(box, op.shape), "live": box_operands(needed, op.shape)}
            return r.copy(op, None, attrs, fill=() if all_filled else op.many("fill"), **bounds)
        if (op.kind.elementwise or op.kind in _NARROWED) and op.effect is op.kind.effect:
            return r.copy(op, live=box_operands(needed, op.shape))
        return None

    return rewrite(kernel, narrow, once=True)


class _ClosedForms(Rewriter):
    """Takes elements with a known value out of reductions and dots, which would otherwise need them all."""

    maps_once = True

    def __init__(self, kernel: Kernel, shortens_dots: bool) -> None:
        super().__init__(kernel)
        self.known, self.shortens_dots = KnownValues(kernel), shortens_dots

    def beyond_edges(self, value: Value, axis: int) -> dict[Literal, Value]:
        facts = self.known.facts.get(value, {})
        return {edge: known for edge, known in facts.items() if isinstance(edge, Edge) and edge.axis == axis}

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.DOT and not op.named and self.shortens_dots:
            return self.dot(op)
        return (op.kind is ops.REDUCE and not op.regions and not op.named and self.reduce(op)) or self.copy(op)

    def dot(self, op: Op) -> Sequence[Value]:
        """Both sides must be zero: a zero times the other side's infinity is NaN."""
        (a, b, _), rank = op.args, len(op.shape)
        left, right = (
            {edge.on((0,)) for edge, known in self.beyond_edges(x, axis).items() if known is const(0, x.dtype)}
            for x, axis in ((a, rank - 1), (b, rank - 2))
        )
        return self.copy(op, depth=box_operands(self.known.masks.box(left & right, a.shape[-1:]), a.shape[-1:]))

    def reduce(self, op: Op) -> Sequence[Value] | None:
        (x,), axis, combine, f = op.args, op.attrs["axis"], op.attrs["combine"], self.known.b
        facts = self.beyond_edges(x, axis)
        if not facts or x.dtype.is_narrow_float:
            return None
        known = next(iter(facts.values()))
        box = self.known.masks.box([edge for edge, other in facts.items() if same(other, known)], x.shape)
        dead = x.shape[axis] - (Expr(f, box[axis].hi) - Expr(f, box[axis].lo)).max(0)
        each, nothing = Expr(f, f.reshape(known, ops.without_axis(known.shape, axis))), ops.identity(combine, x.dtype)
        if combine == "add":
            together = each * dead.to(x.dtype)
        elif combine == "xor":
            together = each * (dead & 1).to(x.dtype)
        elif is_idempotent(combine) or known is nothing:
            together = each
        else:
            return None
        (partial,) = self.copy(op, box=box_operands(box, x.shape))
        return [self.b(ops.COMBINERS[combine], partial, self[(dead > 0).choose(together, Expr(f, nothing)).value])]
