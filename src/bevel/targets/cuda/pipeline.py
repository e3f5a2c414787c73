"""The CUDA passes, in order."""

from __future__ import annotations

from bevel.passes.bufferize import bufferize
from bevel.passes.host import make_packed_api, split_host_device
from bevel.passes.narrow_live_lanes import narrow_live_lanes
from bevel.passes.operands import orient_operands
from bevel.passes.pipeline import FRONT
from bevel.passes.runner import Pass
from bevel.targets.cuda.arithmetic import expand_arithmetic, fuse_logistics
from bevel.targets.cuda.barriers import insert_barriers
from bevel.targets.cuda.conversions import infer_layouts
from bevel.targets.cuda.grid import bind_grid, start_long_programs_first
from bevel.targets.cuda.hopper.bulk_copies import plan_bulk_copies
from bevel.targets.cuda.hopper.pairs import pair_blocks
from bevel.targets.cuda.hopper.persistence import persist_programs
from bevel.targets.cuda.hopper.roles import specialise_warps
from bevel.targets.cuda.hopper.turns import take_turns
from bevel.targets.cuda.hopper.waits import delay_waits
from bevel.targets.cuda.hopper.wgmma import choose_wgmma
from bevel.targets.cuda.lower_tile_ops import lower_tile_ops
from bevel.targets.cuda.pipelining import inject_pipelines, plan_pipelines
from bevel.targets.cuda.prepare import choose_threads, open_copies
from bevel.targets.cuda.shared_memory import plan_shared_memory, reuse_shared_memory
from bevel.targets.cuda.unrolling import unroll_long_kernels
from bevel.targets.cuda.variants import specialise

PIPELINE: tuple[Pass, ...] = (
    specialise,
    *FRONT,
    fuse_logistics,
    narrow_live_lanes,
    bufferize,
    orient_operands,
    choose_threads,
    choose_wgmma,
    plan_bulk_copies,
    open_copies,
    start_long_programs_first,
    plan_pipelines,
    inject_pipelines,  # before layouts, which must see the versioned buffers
    infer_layouts,
    persist_programs,
    pair_blocks,
    specialise_warps,  # after layouts, whose conversions take room from the stages
    delay_waits,
    bind_grid,
    lower_tile_ops,
    plan_shared_memory,
    reuse_shared_memory,
    insert_barriers,  # after the plan: reusing memory makes new hazards
    take_turns,
    split_host_device,
    make_packed_api,
    expand_arithmetic,
    unroll_long_kernels,
)
