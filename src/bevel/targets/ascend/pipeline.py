"""The Ascend passes, in order."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.passes.block.bufferize import bufferize
from bevel.passes.block.operands import orient_operands
from bevel.passes.block.raise_copies import raise_copies
from bevel.passes.host import make_packed_api, split_host_device
from bevel.passes.pipeline import FRONT
from bevel.passes.ptx.expansion import expand_inline_ptx
from bevel.passes.runner import Pass
from bevel.passes.tile.accumulators import fold_accumulators
from bevel.passes.tile.load_select_store import load_select_store
from bevel.passes.tile.narrow_live_lanes import narrow_live_lanes
from bevel.targets.ascend.cube.placement import place_matmuls
from bevel.targets.ascend.cube.share_rows import share_rows
from bevel.targets.ascend.cube.split_programs import split_programs
from bevel.targets.ascend.cube.stages import overlap_cores
from bevel.targets.ascend.explicit import restore_state
from bevel.targets.ascend.fit.spill import spill_buffers
from bevel.targets.ascend.fit.strip_mine import strip_mine
from bevel.targets.ascend.fit.temporaries import bound_temporaries
from bevel.targets.ascend.fit.trim import trim_buffers
from bevel.targets.ascend.lower.a950.loops import fuse_vector_loops
from bevel.targets.ascend.lower.buffers import flatten_buffers, lower_elements
from bevel.targets.ascend.lower.copies import lower_copies
from bevel.targets.ascend.lower.vector_code import lower_parallel_loops, lower_reductions
from bevel.targets.ascend.lower.vector_core import mark_transfers, split_cores
from bevel.targets.ascend.machine import A2, A950
from bevel.targets.ascend.math.arithmetic import widen_arithmetic
from bevel.targets.ascend.math.expand_scalars import expand_scalars
from bevel.targets.ascend.passes.atomics import legalise_atomics
from bevel.targets.ascend.passes.branches import if_convert, unswitch_loops
from bevel.targets.ascend.passes.coalesce_copies import coalesce_copies
from bevel.targets.ascend.passes.copies import isolate_accesses, legalise_copies
from bevel.targets.ascend.passes.gathers import vectorise_gathers
from bevel.targets.ascend.passes.indices import narrow_indices
from bevel.targets.ascend.passes.integers import expand_integers
from bevel.targets.ascend.passes.large_angles import skip_large_angles
from bevel.targets.ascend.passes.legalise import bind_950, bind_a2, bind_cores, check_types, separate_arguments
from bevel.targets.ascend.passes.narrow_rows import pack_narrow_rows
from bevel.targets.ascend.passes.reducers import reduce_updates
from bevel.targets.ascend.passes.reductions import legalise_reductions
from bevel.targets.ascend.passes.strides import stage_strided_copies
from bevel.targets.ascend.schedule.auto_schedule import auto_schedule
from bevel.targets.ascend.schedule.lower_schedule import lower_schedule
from bevel.targets.ascend.schedule.masks import hoist_masks, set_vector_masks
from bevel.targets.ascend.schedule.memory import plan_npu_memory
from bevel.targets.ascend.schedule.multi_buffering import materialise_multi_buffers
from bevel.targets.ascend.schedule.saturation import disable_saturation
from bevel.targets.ascend.schedule.sync import insert_sync


def _pipeline(bind: Pass, fusing: Sequence[Pass], masking: Sequence[Pass]) -> tuple[Pass, ...]:
    return (
        bind,
        expand_inline_ptx,
        check_types,
        *FRONT,
        fold_accumulators,
        load_select_store,
        narrow_live_lanes,
        bufferize,
        raise_copies,
        reduce_updates,
        separate_arguments,
        coalesce_copies,
        orient_operands,
        split_programs,
        place_matmuls,
        overlap_cores,
        share_rows,
        trim_buffers,
        strip_mine,
        spill_buffers,
        unswitch_loops,
        isolate_accesses,  # after the cube core's buffers have left UB
        if_convert,
        legalise_atomics,
        vectorise_gathers,
        stage_strided_copies,
        legalise_reductions,
        pack_narrow_rows,
        legalise_copies,
        narrow_indices,
        expand_integers,
        bind_cores,  # after the passes that bound a value by the program ids
        widen_arithmetic,
        *fusing,
        skip_large_angles,
        split_host_device,
        flatten_buffers,
        split_cores,
        lower_parallel_loops,
        lower_reductions,
        lower_copies,
        lower_elements,
        mark_transfers,
        auto_schedule,
        plan_npu_memory,  # once a schedule is lowered, only their offsets show which views are of one buffer
        lower_schedule,
        insert_sync,  # after the plan: reusing memory makes new hazards
        materialise_multi_buffers,
        *masking,
        disable_saturation,
        expand_scalars,
        make_packed_api,
    )


PIPELINES = {
    A2.name: _pipeline(bind_a2, (bound_temporaries,), (set_vector_masks, hoist_masks)),
    A950.name: _pipeline(bind_950, (fuse_vector_loops,), ()),
}
# For kernels that enter as instruction IR, with their addresses and their flags in place.
EXPLICIT_PIPELINE = (restore_state, disable_saturation, expand_scalars, make_packed_api)
