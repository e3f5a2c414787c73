"""Keeps two warp groups out of step, so that one multiplies while the other does the arithmetic in between."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, OpDef, Region, Value
from bevel.ir.rewrite import Rewriter
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.nvidia.machine import WARP_GROUP
from bevel.targets.gpu.nvidia.sm90.ops import (
    MBARRIER_WAIT,
    PASS_TURN,
    ROLES,
    TAKE_TURN,
    WARP_GROUP_ID,
    WGMMA,
    WGMMA_WAIT,
)
from bevel.targets.gpu.ops import EACH_THREAD


@compiler_pass("synchronise", optional=True)
def schedule_ping_pong(kernel: Kernel, options: Options) -> Kernel:
    """Let only one group at a time run the stretch from one of a loop's matmuls to the next, such as a softmax."""
    roles = [op for op in kernel.body.ops if op.kind is ROLES and kernel.attrs["threads"] == 2 * WARP_GROUP]
    loops = [op for top in roles for op in top.regions[1].walk() if op.kind is ops.FOR]
    stretches = [stretch for loop in loops if (stretch := _stretch(loop.body.ops))]
    return _Turns(kernel, roles[0].regions[1], stretches).run() if stretches else kernel


def _holds(top: Op, *kinds: OpDef) -> bool:
    return any(op.kind in kinds for op in with_nested(top))


def _stretch(body: Sequence[Op]) -> Sequence[Op]:
    """From the first statement after a wait to the next matmul."""
    waits = [k for k, op in enumerate(body) if op.kind is WGMMA_WAIT]
    waited = waits[0] if waits else len(body)
    statements = [k for k, op in enumerate(body) if k > waited and op.kind is EACH_THREAD]
    matmuls = [k for k in statements if _holds(body[k], WGMMA)]
    if not matmuls or matmuls[0] == statements[0]:
        return ()
    stretch = body[statements[0] : matmuls[0] + 1]
    return () if any(map(_needs_other_group, stretch)) else stretch


def _needs_other_group(op: Op) -> bool:
    """Branches and loops may go round a whole ring, which both groups must empty, or may take turns themselves."""
    return _holds(op, ops.BARRIER) or (op.kind in ops.CONTROL and _holds(op, MBARRIER_WAIT, WGMMA))


class _Turns(Rewriter):
    def __init__(self, kernel: Kernel, consumers: Region, stretches: Sequence[Sequence[Op]]) -> None:
        super().__init__(kernel)
        self.consumers, self.firsts, self.lasts = consumers, {x[0] for x in stretches}, {x[-1] for x in stretches}

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        if region is not self.consumers:
            return super().inline(region, args)
        b = self.b
        b.branch(b(ops.EQ, b(WARP_GROUP_ID), 1), lambda: b.emit(PASS_TURN))
        self.visit_all(region.ops)
        b.branch(b(ops.EQ, b(WARP_GROUP_ID), 0), lambda: b.emit(TAKE_TURN))
        return []

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.firsts:
            self.b.emit(TAKE_TURN)
        results = self.copy(op)
        if op in self.lasts:
            self.b.emit(PASS_TURN)
        return results
