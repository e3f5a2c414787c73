"""The CPU's passes, in order."""

from __future__ import annotations

from bevel.passes.block.bufferize import bufferize
from bevel.passes.block.fuse_loops import fuse_loops
from bevel.passes.block.raise_copies import raise_copies
from bevel.passes.host import make_packed_api, split_host_device
from bevel.passes.math.special_functions import expand_special_functions
from bevel.passes.pipeline import FRONT
from bevel.passes.ptx.expansion import expand_inline_ptx
from bevel.passes.runner import Pass
from bevel.passes.tile.narrow_live_lanes import narrow_live_lanes
from bevel.targets.cpu.lower.tile_ops import lower_tile_ops
from bevel.targets.cpu.passes.collapse_loops import collapse_loops
from bevel.targets.cpu.passes.expand_arithmetic import expand_arithmetic
from bevel.targets.cpu.passes.orient import orient_accesses
from bevel.targets.cpu.passes.pack_operands import pack_dot_operands
from bevel.targets.cpu.passes.plan_memory import plan_memory
from bevel.targets.cpu.passes.prefetch import prefetch_streams, prefetch_tiles
from bevel.targets.cpu.passes.sink_invariants import sink_invariants
from bevel.targets.cpu.passes.spread_grid import spread_grid
from bevel.targets.cpu.vectorize.divide import divide_in_floats
from bevel.targets.cpu.vectorize.find_runs import find_runs
from bevel.targets.cpu.vectorize.loops import vectorize

PIPELINE: tuple[Pass, ...] = (
    expand_inline_ptx,
    expand_special_functions,
    *FRONT,
    orient_accesses,
    narrow_live_lanes,  # last on tile IR, so that it sees every op that the others made
    bufferize,
    raise_copies,
    pack_dot_operands,
    prefetch_tiles,
    lower_tile_ops,
    fuse_loops,  # after the lowering, so that copies and reductions fuse too
    collapse_loops,
    prefetch_streams,
    plan_memory,
    split_host_device,
    spread_grid,
    make_packed_api,
    expand_arithmetic,  # before vectors are unrolled, so that each function is expanded once
    vectorize,
    find_runs,
    divide_in_floats,
    sink_invariants,
)
