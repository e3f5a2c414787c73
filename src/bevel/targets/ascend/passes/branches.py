"""If-conversion and unswitching, since the lanes of a vector cannot branch apart."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from bevel.analysis.accesses import Accesses
from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import TRUE, Effect, Kernel, Op, Span, Value, is_const
from bevel.ir.rewrite import Rewriter, leaves, rewrite
from bevel.ir.types import I32
from bevel.passes.if_conversion import IfConverter
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.loops import is_in_step
from bevel.targets.ascend.machine import chip_of


@compiler_pass("vectorise", optional=True)
def if_convert(kernel: Kernel, options: Options) -> Kernel:
    """Run both arms of a branch that only reads tiles and writes its own element, and select between them.

    On the 950, a write to any other element keeps a branch of its own, which becomes the mask of a store.
    """
    return _Predicator(kernel).run()


def _can_convert(loop: Op, has_masks: bool = False) -> bool:
    inside = list(loop.body.walk())
    return any(op.kind is ops.IF for op in inside) and all(
        (op.is_pure and not op.regions)
        or (op.kind in (ops.IF, ops.GET) and not any(x.shape for x in op.results))
        or (op.kind is ops.PUT and (has_masks or op in loop.body.ops or is_in_step(op, loop)))
        for op in inside
    )


class _Predicator(IfConverter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.ranges = Ranges(kernel)
        self.loop: Op | None = None  # that is being converted

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.PARALLEL and _can_convert(op, chip_of(self.kernel).has_registers):
            self.loop = op
            self.copy(op)
            self.loop = None
        elif self.loop and op.kind is ops.IF:
            return self.if_convert(op)
        elif op.is_pure or not self.taken:
            return self.copy(op)
        elif op.kind is ops.GET:
            return [b.get(self[op.buffer], self.indices_in_range(op))]
        elif self.loop and not is_in_step(op, self.loop):
            b.branch(b.all(self.taken), lambda: self.copy(op))
        else:
            buffer, at = self[op.buffer], self.each(op.indices)
            b.put(buffer, at, b(ops.SELECT, b.all(self.taken), self[op.value], b.get(buffer, at)))
        return []

    def indices_in_range(self, get: Op) -> list[Value]:
        """The branch may have been all that kept them so."""
        extents = get.buffer.shape if len(get.indices) == len(get.buffer.shape) else (get.buffer.type.elements,)
        return [
            self[x] if self.ranges[x].within(0, n - 1) else Expr(self.b, self[x]).to(I32).max(0).min(n - 1).value
            for x, n in zip(get.indices, extents)
        ]


@compiler_pass("vectorise", optional=True)
def unswitch_loops(kernel: Kernel, options: Options) -> Kernel:
    """Take a loop's one guard out of it: as a branch round the loop, or as a bound on its first axis."""
    accesses = Accesses(kernel)

    def upper_bound(loop: Op, test: Value) -> Value | None:
        found = test.op and accesses.forms(loop, (0,)).span(test.op, ~0, loop.shape[0])
        is_bound = found and found[1] is TRUE and is_const(found[0].lo, 0) and is_invariant(loop, found[0].hi)
        return found[0].hi if found and is_bound else None

    def is_invariant(loop: Op, value: Value) -> bool:
        return all(x.op not in loop.body.ops and x.owner is not loop for x in leaves(value, lambda op: op.is_pure))

    def hoist(r: Rewriter, loop: Op) -> Sequence[Value] | None:
        body = loop.body.ops if loop.kind is ops.PARALLEL else ()
        effects = [op for op in body if op.effect not in Effect.READS | Effect.READS_BUFFER]
        if len(effects) != 1 or (branch := effects[0]).kind is not ops.IF or branch.regions[1].ops or branch.results:
            return None
        b, tests, (first, *box) = r.b, leaves(branch.condition, lambda op: op.kind is ops.AND), loop.box()
        outside = [x for x in tests if is_invariant(loop, x)]
        # A bound would leave the rest of a tile undefined. And if-conversion, where it applies, takes any type.
        writes_tile = any(x.type.scope == "local" for op in loop.body.walk() for x in ops.buffers_written(op))
        may_bound = not (writes_tile or _can_convert(loop))
        bounds = {x: hi for x in tests if may_bound and x not in outside and (hi := upper_bound(loop, x))}
        if not (outside or bounds):
            return None
        extent = max(min([loop.shape[0], *(accesses.ranges[x].hi for x in bounds.values())]), 2)
        hi = functools.reduce(functools.partial(b, ops.MIN), r.each([first.hi, *bounds.values()]))
        lo = b(ops.MIN, r[first.lo], extent) if bounds else r[first.lo]

        def element(at: tuple[Value, ...]) -> None:
            r.env.update(zip(loop.body.params, at))
            r.visit_all(body[: body.index(branch)])
            rest = b.all(r.each(x for x in tests if x not in outside and x not in bounds))
            b.branch(rest, lambda: r.inline(branch.regions[0], ()))

        shape, spans = (extent, *loop.shape[1:]), (Span(lo, hi), *r.box(tuple(box)))
        return b.branch(b.all(r.each(outside)), lambda: b.parallel(shape, spans, element))

    return rewrite(kernel, hoist)
