"""The CUDA passes, in order."""

from __future__ import annotations

from bevel.ir.nodes import Kernel
from bevel.ir.types import BF16, F16
from bevel.passes.bufferize import bufferize
from bevel.passes.expansion import Expander
from bevel.passes.host import make_packed_api, split_host_device
from bevel.passes.narrow_live_lanes import narrow_live_lanes
from bevel.passes.operands import orient_operands
from bevel.passes.pipeline import FRONT
from bevel.passes.runner import Options, Pass, compiler_pass
from bevel.targets.cuda.barriers import insert_barriers
from bevel.targets.cuda.grid import bind_grid, start_long_programs_first
from bevel.targets.cuda.hopper.bulk_copies import plan_bulk_copies
from bevel.targets.cuda.hopper.pairs import pair_blocks
from bevel.targets.cuda.hopper.persistence import persist_programs
from bevel.targets.cuda.hopper.roles import specialise_warps
from bevel.targets.cuda.hopper.turns import take_turns
from bevel.targets.cuda.hopper.waits import delay_waits
from bevel.targets.cuda.hopper.wgmma import choose_wgmma
from bevel.targets.cuda.inference import infer_layouts
from bevel.targets.cuda.lower_tile_ops import lower_tile_ops
from bevel.targets.cuda.pipelining import inject_pipelines, plan_pipelines
from bevel.targets.cuda.prepare import choose_threads, fuse_logistics, open_copies, specialise
from bevel.targets.cuda.shared_memory import plan_shared_memory, reuse_shared_memory
from bevel.targets.cuda.unrolling import unroll_long_kernels


@compiler_pass("lower")
def expand_arithmetic(kernel: Kernel, options: Options) -> Kernel:
    """Do arithmetic on narrow floats in float32, and convert eight-bit floats by their bits."""
    expander = Expander(kernel)
    expander.native_casts = F16, BF16
    return expander.run()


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
