"""The CUDA passes, in order."""

from __future__ import annotations

from bevel.passes.block.bufferize import bufferize
from bevel.passes.block.raise_copies import raise_copies
from bevel.passes.host import make_packed_api, split_host_device
from bevel.passes.pipeline import FRONT
from bevel.passes.runner import Pass
from bevel.passes.tile.accumulators import fold_addends
from bevel.passes.tile.divisions import make_divisions_unsigned, split_divisions
from bevel.passes.tile.masked_rows import skip_masked_rows
from bevel.passes.tile.narrow_live_lanes import narrow_live_lanes
from bevel.passes.tile.plain_edges import assume_plain_edges
from bevel.targets.gpu.lower.cache_prefetch import prefetch_into_l2
from bevel.targets.gpu.lower.copies import lower_copies, lower_moves
from bevel.targets.gpu.lower.loops import lower_loops
from bevel.targets.gpu.lower.reductions import lower_reductions
from bevel.targets.gpu.lower.scalars import lower_scalars
from bevel.targets.gpu.nvidia.arithmetic import bind_atomics, expand_arithmetic, fuse_logistics, split_products
from bevel.targets.gpu.nvidia.passes import bind_gpu, bind_matrix_moves, fix_gemm_layouts, legalise_gemms, lower_gemms
from bevel.targets.gpu.nvidia.sm90.barriers import insert_barriers
from bevel.targets.gpu.nvidia.sm90.bulk_copies import plan_bulk_copies
from bevel.targets.gpu.nvidia.sm90.clusters import multicast_in_clusters
from bevel.targets.gpu.nvidia.sm90.persistence import persist_programs
from bevel.targets.gpu.nvidia.sm90.ping_pong import schedule_ping_pong
from bevel.targets.gpu.nvidia.sm90.waits import delay_waits
from bevel.targets.gpu.nvidia.sm90.warp_specialisation import fit_rings, specialise_warps
from bevel.targets.gpu.nvidia.sm90.wgmma import choose_wgmma, swap_operands
from bevel.targets.gpu.nvidia.unrolling import unroll_long_kernels
from bevel.targets.gpu.passes.block_size import choose_threads, cut_warps
from bevel.targets.gpu.passes.conversions import infer_layouts
from bevel.targets.gpu.passes.deep_tiles import deepen_tiles
from bevel.targets.gpu.passes.grid import bind_grid, start_long_programs_first
from bevel.targets.gpu.passes.orientation import orient_tiles
from bevel.targets.gpu.passes.pipeline_injection import inject_pipelines
from bevel.targets.gpu.passes.pipelining import isolate_loads, plan_pipelines
from bevel.targets.gpu.passes.prefetching import prefetch_loads
from bevel.targets.gpu.passes.program_order import start_programs_along_rows
from bevel.targets.gpu.passes.realignment import realign_rows
from bevel.targets.gpu.passes.repeated_loads import load_runs_once
from bevel.targets.gpu.passes.shared_memory import plan_shared_memory, reuse_shared_memory
from bevel.targets.gpu.passes.steering_loads import forward_steering_loads
from bevel.targets.gpu.passes.variants import specialise

PIPELINE: tuple[Pass, ...] = (
    specialise,
    split_products,
    *FRONT,
    assume_plain_edges,
    fold_addends,
    make_divisions_unsigned,
    split_divisions,
    fuse_logistics,
    narrow_live_lanes,
    skip_masked_rows,
    start_programs_along_rows,
    bufferize,
    raise_copies,
    load_runs_once,
    orient_tiles,
    bind_gpu,
    bind_atomics,
    bind_matrix_moves,
    choose_threads,
    realign_rows,
    swap_operands,
    choose_wgmma,
    cut_warps,
    isolate_loads,
    deepen_tiles,
    forward_steering_loads,
    plan_bulk_copies,
    legalise_gemms,
    start_long_programs_first,
    plan_pipelines,
    inject_pipelines,  # before layouts, which must see the staged buffers
    prefetch_loads,
    lower_moves,
    fix_gemm_layouts,
    infer_layouts,
    fit_rings,
    persist_programs,
    multicast_in_clusters,
    specialise_warps,  # after layouts, whose conversions take room from the stages
    delay_waits,
    bind_grid,
    lower_scalars,
    prefetch_into_l2,
    lower_copies,
    lower_gemms,
    lower_reductions,
    lower_loops,
    plan_shared_memory,
    reuse_shared_memory,
    insert_barriers,  # after the plan: reusing memory makes new hazards
    schedule_ping_pong,
    split_host_device,
    make_packed_api,
    expand_arithmetic,
    unroll_long_kernels,
)
