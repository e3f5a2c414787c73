"""What the CUDA target tells `explain` and `trace`: vector widths, conversions, pipelines, resources and layouts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bevel.analysis.accesses import Accesses
from bevel.analysis.source_terms import variable_name
from bevel.errors import BevelError, Location
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op
from bevel.ir.types import Array, Shape
from bevel.runtime.insight import Cells, Insight, Lowering, Note, Panel, memory_timeline
from bevel.targets.gpu.instructions import PREFETCH
from bevel.targets.gpu.layouts import Layout
from bevel.targets.gpu.machine import VECTOR_BYTES, WARP
from bevel.targets.gpu.nvidia.driver import driver_api
from bevel.targets.gpu.nvidia.emit import emitter
from bevel.targets.gpu.nvidia.machine import gpu_named
from bevel.targets.gpu.nvidia.sm80.mma import uses_mma
from bevel.targets.gpu.nvidia.sm90 import wgmma
from bevel.targets.gpu.nvidia.sm90.bulk_copies import BulkPlan
from bevel.targets.gpu.nvidia.sm90.ops import BULK_LOAD
from bevel.targets.gpu.ops import COPY_ASYNC, is_shared
from bevel.targets.gpu.passes.block_size import departure
from bevel.targets.gpu.passes.pipelining import plans
from bevel.targets.gpu.passes.shared_memory import shared_plan, shared_resources

_LARGEST_PICTURE = 1 << 15  # elements


def describe(lowering: Lowering) -> Iterator[Insight]:
    if (marked := lowering.record("plan_bulk_copies")) and any("wgmma" in op.attrs for op in marked.before.body.walk()):
        refusals = BulkPlan(marked.before, lowering.options).refusals
        yield from (Note(op.loc, "no TMA", why, True) for op, why in refusals.items())
        yield from (
            Note(op.loc, "TMA", "one bulk copy, whose tensor map does the mask")
            for op in marked.after.body.walk()
            if "bulk" in op.attrs
        )
    if (specialised := lowering.record("specialise_warps")) and "producers" in specialised.after.attrs:
        rings = {op.args[0].op for op in specialised.after.body.walk() if op.kind is BULK_LOAD}
        yield from (Note(op.loc, "pipeline", f"{op.shape[0]} stages, filled by a producer warp") for op in rings if op)
        if "persistent" in specialised.after.attrs:
            yield Note(
                None, "grid", "persistent" + ", in pairs that share loads" * ("paired" in specialised.after.attrs)
            )
    if planned := lowering.record("plan_pipelines"):
        yield from _pipelines(planned.before, lowering)
    if inferred := lowering.record("infer_layouts"):
        yield from _layouts(inferred.after, gpu_named(lowering.options.arch).has_wgmma)
        yield from _narrow_copies(inferred.before)
    if (sized := lowering.record("choose_threads")) and (why := departure(sized.before, sized.after)):
        yield Note(None, "block", why)
    if (cut := lowering.record("cut_warps")) and cut.changed:
        threads, asked = (kernel.attrs["threads"] for kernel in (cut.after, cut.before))
        yield Note(
            None, "block", f"{threads} threads, not {asked}: more would repeat each other's work, or meet at barriers"
        )
    if lowered := lowering.record("lower_loops"):
        yield from _widths(lowered.after)
        ahead = dict.fromkeys(op.loc for op in lowered.after.body.walk() if op.kind is PREFETCH)
        yield from (Note(loc, "prefetch", "an iteration ahead, into L2", subject="load") for loc in ahead)
        yield memory_timeline("Shared memory of each block", shared_plan(shared_resources(lowered.after)))
    if last := lowering.record("expand_arithmetic"):
        yield _resources(last.after, lowering)


def _pipelines(kernel: Kernel, lowering: Lowering) -> Iterator[Note]:
    record = lowering.record("prefetch_loads")
    prefetched = {op.loc for op in record.after.body.walk() if "prefetched" in op.attrs} if record else set()
    for loop, plan in plans(kernel, lowering.options).items():
        if plan.rings:
            why = ", so that more blocks are resident" * plan.is_cut + ", which cost no resident block" * plan.is_raised
            yield Note(loop.loc, "pipeline", f"{plan.stages} stages{why}")
        for op, why in plan.refusals.items():
            if op.loc in prefetched:
                yield Note(op.loc, "prefetch", f"an iteration ahead, in registers: {why}")
            else:
                yield Note(op.loc, "not pipelined", why, True)


def owners(layout: Layout, shape: Shape) -> tuple[Array, Array]:
    """The first thread that holds each element, and the register that it is in."""
    threads, registers = np.zeros((2, *shape), int)
    for axis, index in enumerate(np.indices(shape, sparse=True)):
        thread = sum(((index >> bit & 1) << position for bit, position in layout.on(axis).items()), 0 * index)
        count = layout.local_extent(axis, shape[axis])
        local = np.searchsorted(layout.local_part(axis, np.arange(count)), index - layout.thread_part(axis, thread))
        threads, registers = threads + thread, registers * count + local
    return threads, registers


def _layouts(kernel: Kernel, has_wgmma: bool) -> Iterator[Insight]:
    seen = set()
    for op in kernel.body.walk():
        if op.kind is ops.GEMM:
            yield _matmul_note(op, has_wgmma)
        elif op.kind is ops.ALLOC and is_shared(op.result) and (op.result.name or "").endswith("_converted"):
            tile = op.result.type._replace(scope=None)
            yield Note(op.loc, "conversion", f"{tile} changes layout through shared memory", True)
        elif op.kind is ops.ALLOC and "layout" in op.attrs and (key := (op.shape, op.attrs["layout"])) not in seen:
            seen.add(key)
            if 1 < op.result.type.elements <= _LARGEST_PICTURE:
                yield _layout_picture(op, kernel.attrs["threads"] // WARP)


def _matmul_note(gemm: Op, has_wgmma: bool) -> Note:
    if "wgmma" not in gemm.attrs and not uses_mma(gemm):
        return Note(gemm.loc, "matmul", "multiply-adds: the matrix units do not take these types or shapes", True)
    unit, left = "wgmma" if "wgmma" in gemm.attrs else "mma.sync", gemm.args[1]
    source = "shared memory" if is_shared(left) else "registers"
    text = f"{unit} on {left.dtype}, with the left operand from {source}"
    if "wgmma" in gemm.attrs or not has_wgmma:
        return Note(gemm.loc, "matmul", text)
    why = wgmma.obstacle(gemm) or "wgmma needs whole warp groups, and registers for all of its accumulators"
    return Note(gemm.loc, "matmul", f"{text}; {why}", True)


def _layout_picture(alloc: Op, warps: int) -> Cells:
    threads, registers = owners(Layout.of(alloc), alloc.shape)
    labels = np.char.add(np.char.add("T", threads.astype(str)), np.char.add(":r", registers.astype(str)))
    caption = "Each cell gives a thread and its register."
    if (copies := 1 << Layout.of(alloc).copies.bit_count()) > 1:
        caption += f" {copies} threads hold each element; the first is shown."
    title = f"{variable_name(alloc.result) or 'a tile'}: {alloc.result.type._replace(scope=None)}"
    panel = Panel("threads and registers", threads // WARP, labels)
    return Cells("Layouts", title, alloc.loc, [panel], [f"warp {number}" for number in range(warps)], caption)


def _narrow_copies(kernel: Kernel) -> Iterator[Note]:
    """Why a copy cannot use the widest vectors, whatever its layout."""
    accesses, guarded = (
        Accesses(kernel),
        {x for op in kernel.body.walk() if op.kind is ops.IF for x in op.regions[0].ops},
    )
    for op in kernel.body.walk():
        if op.kind not in (*ops.COPIES_IN, ops.COPY_OUT, ops.SCATTER_OUT) or (op.regions and op in guarded):
            continue  # an arm may be only the fallback for offsets that wrap
        access = accesses.of(op)
        axis = max(access.axes, key=lambda k: (access.vector_width(k, VECTOR_BYTES), access.contiguity(k), op.shape[k]))
        if access.vector_width(axis, VECTOR_BYTES) < min(VECTOR_BYTES // access.size, op.shape[axis]):
            why = f"its rows are known to start only at multiples of {access.alignment(axis)} bytes"
            if access.contiguity(axis) * access.size <= access.alignment(axis):
                why = f"its elements are known to be neighbours in memory only {access.contiguity(axis)} at a time"
            yield Note(op.loc, "narrow", why, True, subject="load" if op.kind in ops.COPIES_IN else "store")


def _bytes_moved(access: Op) -> int:
    if access.kind is COPY_ASYNC:
        return int(access.attrs["lanes"]) * access.args[0].dtype.size
    return (access.shape or (1,))[0] * access.args[0].dtype.target.size


def _widths(kernel: Kernel) -> Iterator[Note]:
    sites: dict[tuple[Location | None, str], list[Op]] = defaultdict(list)
    for op in kernel.body.walk():
        if op.kind in (ops.LOAD, ops.STORE, COPY_ASYNC):
            sites[op.loc, "store" if op.kind is ops.STORE else "load"].append(op)
    for (loc, subject), accesses in sites.items():
        widest = max(map(_bytes_moved, accesses))
        how = ", by cp.async" * any(x.kind is COPY_ASYNC for x in accesses)
        yield Note(loc, "vectors", f"{widest} bytes a thread{how}", subject=subject)


def _resources(kernel: Kernel, lowering: Lowering) -> Note:
    arch = gpu_named(lowering.options.arch).arch
    text = f"{arch}; {emitter.block_size(kernel)} threads; {kernel.attrs['shared']:,} bytes of shared memory"
    try:
        used = driver_api.resources_in(emitter.build(kernel, lowering.options).log)
    except BevelError as error:
        return Note(None, "machine", f"{text}; registers are not known, since {error.message}")
    text += f"; {used['registers']} registers a thread, {used['spilled']:,} bytes spilled"
    return Note(None, "machine", text, used["spilled"] > 0)
