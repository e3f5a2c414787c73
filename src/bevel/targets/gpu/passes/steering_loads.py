"""Scalars that a loop of matmuls picks out of a loaded tile, as it does from a table of pages or a mask of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.analysis.footprints import Footprints, holds_loads_back, whole_footprint
from bevel.analysis.uses import buffer_statements, users_of_buffers
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value, whole_box
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I32
from bevel.passes.indexing import edge_tests, element_address
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.passes.aliasing import Aliasing


@compiler_pass("pipeline", optional=True)
def forward_steering_loads(kernel: Kernel, options: Options) -> Kernel:
    """Read such a scalar from global memory again. Then a producer that holds no tile can follow the loop."""
    picks = [op for op in buffer_statements(kernel.body.ops) if op.kind is ops.GET]
    if not picks or not kernel.body.holds(ops.GEMM) or any(map(holds_loads_back, kernel.body.walk())):
        return kernel
    users, footprints, stores = users_of_buffers(kernel), Footprints(kernel), whole_footprint(kernel).stores
    aliasing = Aliasing(kernel, options)
    homes = {op: region for region in kernel.body.walk_regions() for op in region.ops}

    def source_of(pick: Op) -> Op | None:
        buffer, (load, *others) = pick.buffer, users[pick.buffer]
        if load.kind is not ops.COPY_IN or ops.refetches(load) or len(pick.indices) != len(buffer.shape):
            return None
        is_only_writer = buffer.op and homes[buffer.op] is homes[load]
        is_only_writer = is_only_writer and not any(buffer in ops.buffers_written(op) for op in others)
        roots = footprints.roots(load.pointer)
        return load if is_only_writer and aliasing.are_apart(roots, stores) else None

    sources = {op: load for op in picks if (load := source_of(op))}

    def forward(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if (load := sources.get(op)) is None:
            return None
        b, at = r.b, tuple(r.b.cast(x, I32) for x in r.each(op.indices))
        r.requirements.update(aliasing.requirements(footprints.roots(load.pointer), stores))
        masks = [b(ops.LTU, index, extent) for index, extent in zip(at, load.shape)] + r.each(load.many("mask"))
        for name in ("box", "live"):
            masks += edge_tests(b, r.box(load.box(name)), whole_box(load.shape), at)
        address = element_address(b, r[load.pointer], r.each(load.many("strides")), at)
        return b.emit(ops.LOAD, [address], {"shape": ()}, {"mask": masks, "fill": r.each(load.many("fill"))})

    return rewrite(kernel, forward) if sources else kernel
