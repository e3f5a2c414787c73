"""Clusters of two blocks, which fetch a tile once when both need it.

Neighbouring programs of a matmul usually share an operand. Nothing has to prove that: each producer works out its
partner's coordinates beside its own, and where they are equal, each sends half of the tile to both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.analysis.footprints import Footprints, with_nested
from bevel.analysis.ranges import Ranges, counted_loop
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import Rewriter, reachable, rewrite
from bevel.passes.programs import program_loop
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.nvidia.sm90.bulk_copies import has_bulk_load
from bevel.targets.gpu.passes.aliasing import Aliasing

_LONG_ITERATION = 128 * 256 * 128  # rows, columns and bytes of depth: about 1,000 cycles of the tensor cores
_SECTOR = 32  # bytes


@compiler_pass("pipeline", optional=True)
def multicast_in_clusters(kernel: Kernel, options: Options) -> Kernel:
    """Run a persistent grid's blocks in pairs that keep in step, if matmuls are all of their work.

    With an odd number of programs, both blocks run the last one. So the kernel must not read what it writes.
    """
    loop = program_loop(kernel)
    if loop is None or not (_may_pair(loop) and _gains(kernel, loop)):
        return kernel
    touched, aliasing = Footprints(kernel).of(loop), Aliasing(kernel, options)
    if not aliasing.are_apart(touched.loads, touched.stores):
        return kernel

    def pair(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op is not loop:
            return None
        b, (body,), (first, count, step) = r.b, op.regions, r.each(op.args)
        r.requirements.update(aliasing.requirements(touched.loads, touched.stores))
        last = Expr(b, count) - 1
        return b.loop(first, ((last | 1) + 1).value, step, lambda n: r.inline(body, [last.min(Expr(b, n)).value]))

    return rewrite(kernel, pair).with_attrs(paired=True)


def _may_pair(loop: Op) -> bool:
    inside = list(with_nested(loop))
    holders = [op for op in inside if has_bulk_load(op)]
    return not any(op.kind in (ops.REDUCE_INTO, ops.SCAN_INTO) for op in inside) and all(
        op.kind is ops.FOR or (op.kind is ops.COPY_IN and _follow_from_counters(op)) for op in holders
    )


def _gains(kernel: Kernel, loop: Op) -> bool:
    """Working out the partner's coordinates doubles a producer's work, which only a long iteration hides.

    Rows that straddle sectors cost TMA still more, so to halve those always pays.
    """
    inside, ranges = list(loop.body.walk()), Ranges(kernel)
    work = sum(math.prod(op.shape) * ops.inner_extent(op) * op.lhs.dtype.size for op in inside if op.kind is ops.GEMM)
    loads = (op for op in inside if not op.regions and has_bulk_load(op))
    return work >= _LONG_ITERATION or any(_straddles_sectors(ranges, op) for op in loads)


def _straddles_sectors(ranges: Ranges, copy: Op) -> bool:
    """A launch tells multiples only up to 16 elements."""
    return ranges[copy.many("strides")[0]].multiple < min(_SECTOR // copy.buffer.dtype.size, 16)


def _follow_from_counters(copy: Op) -> bool:
    sources = reachable(copy.operands[1:], lambda value: value.op.operands if value.op else ())
    return all(x.op.is_pure if x.op else not x.owner or counted_loop(x) for x in sources)


def as_partner(r: Rewriter) -> Rewriter:
    """A rewriter at the same point that gives values as the other block of the pair has them."""
    partner, loop = Rewriter(r.kernel, r.b), program_loop(r.kernel)
    assert loop is not None
    partner.env = {old: new for old, new in r.env.items() if old.op is None}
    number = loop.counter
    partner.env[number] = r.b(ops.XOR, r[number], 1)
    return partner
