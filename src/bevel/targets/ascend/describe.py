"""What Ascend tells `explain` and `trace`: what is slow and why, the memory plan, and each pipe over time."""

from __future__ import annotations

import ctypes
import struct
from collections import Counter
from collections.abc import Iterator

import numpy as np

from bevel.analysis.resources import peak
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op
from bevel.ir.types import BF16, squeezed
from bevel.passes.host import pointer_slots
from bevel.runtime.arguments import ANYWHERE, Packer
from bevel.runtime.insight import Insight, Lowering, Note, memory_timeline
from bevel.targets.ascend.cube.notes import cube_notes
from bevel.targets.ascend.fit.notes import fitting_notes
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.isa.registers.unit import PREFIX
from bevel.targets.ascend.lower.tiles import BURSTS
from bevel.targets.ascend.machine import chip_of
from bevel.targets.ascend.ops import INSTRUCTION, PRINTF, SERIAL_FUNCTION, VECTOR_FUNCTION
from bevel.targets.ascend.passes.atomics import Atomics
from bevel.targets.ascend.passes.strides import is_strided
from bevel.targets.ascend.schedule.memory import memory_plan
from bevel.targets.ascend.schedule.notes import schedule_notes
from bevel.targets.ascend.simulator.explicit import simulate_explicit
from bevel.targets.ascend.simulator.profile import Profile, profile
from bevel.targets.ascend.simulator.programs import storages_of

_MASKS = {"count": "Counter mode, with one count for the whole tile", "first": "a Normal-mode mask of the first lanes"}


def describe(lowering: Lowering) -> Iterator[Insight]:
    yield from cube_notes(lowering)
    yield from fitting_notes(lowering)
    if legalised := lowering.record("legalise_atomics"):
        why = f"{chip_of(legalised.before).name} has no such atomic, so one core runs every program"
        yield from (Note(op.loc, "one core", why, True) for op in Atomics(legalised.before).beyond_the_chip)
    if widened := lowering.record("widen_arithmetic"):
        yield from _block_notes(widened.before)
    last = lowering.record("make_packed_api")
    run = _profiled(last.after, lowering, lowering.grid) if last and lowering.grid else None
    if lowered := lowering.record("lower_elements"):
        yield from _scalar_loops((last or lowered).after, run)
        for op in lowered.after.body.walk():
            if op.kind is INSTRUCTION and op.attrs.get("lanes") in _MASKS:
                yield Note(op.loc, "vector mask", _MASKS[op.attrs["lanes"]])
            elif op.kind is VECTOR_FUNCTION:
                yield Note(op.loc, "registers", _summary_of(op))
    if explicit := lowering.record("restore_state"):
        yield from _explicit_notes(explicit.before)
    yield from schedule_notes(lowering)
    if planned := lowering.record("plan_npu_memory"):
        yield from _memory(planned.before)
    if run:
        yield Note(None, "time", run.estimate.summary())
        yield run.estimate.picture()


def _explicit_notes(kernel: Kernel) -> Iterator[Note]:
    for op in kernel.body.walk():
        if op.kind in (VECTOR_FUNCTION, SERIAL_FUNCTION):
            yield Note(op.loc, "registers", _summary_of(op))
    vectors = ("", "a vector core", "two vector cores")[kernel.attrs.get("vector_cores", 1)]
    cores = " and ".join(filter(None, ("a cube core" * (len(core_regions(kernel)) > 1), vectors)))
    yield Note(None, "machine", f"{chip_of(kernel).name}, on {cores} for each block")


def _scalar_loops(kernel: Kernel, run: Profile | None) -> Iterator[Note]:
    """Without a run to go by, all of them."""
    for op in kernel.body.walk():
        if "reason" in op.attrs and (run is None or run.runs[op.body]):
            yield Note(op.loc, "scalar loop", op.attrs["reason"], True)


def _summary_of(function: Op) -> str:
    inside = [op for op in function.body.walk() if "name" in op.attrs]
    names = Counter(op.attrs["name"].removeprefix(PREFIX) for op in inside)
    patterns = {op.attrs["mode"][1] for op in inside if op.attrs["name"].endswith("CreateMask")} - {"ALL", "ALLF"}
    tail = " and ".join(sorted(patterns) + ["UpdateMask"] * bool(names["UpdateMask"]))
    counts = f"instructions {len(inside)}, loads {names['LoadAlign'] + names['Gather']}, stores {names['StoreAlign']}"
    return f"a vector function: {counts}; {f'its tail by {tail}' if tail else 'no tail'}"


def _block_notes(kernel: Kernel) -> Iterator[Note]:
    for op in kernel.body.walk():
        if op.kind.elementwise and op.args[0].dtype is BF16 and op.kind not in (ops.CAST, ops.BITCAST):
            yield Note(op.loc, "widened", "bfloat16 arithmetic is done in float32")
        elif op.kind in ops.GLOBAL_COPIES and (op.buffer.type.scope != BURSTS or is_strided(op)):
            rank = len(squeezed(op.shape))
            how = "a DataCopyPad for each matrix" if rank > 2 else "one DataCopyPad"
            how = "a DataCopyPad for each row" if "by_rows" in op.attrs and rank > 1 else how
            how = "DataCopyPad, with a burst for each element" if op.buffer.type.scope == BURSTS else how
            subject = "load" if op.kind in ops.COPIES_IN else "atomic" if op.kind is ops.ATOMIC_OUT else "store"
            yield Note(op.loc, "copy", "one copy to L1, as Nz" if op.buffer.type.scope == "l1" else how, False, subject)


def _memory(kernel: Kernel) -> Iterator[Insight]:
    uses, chip = [], chip_of(kernel)
    for scope, homes in memory_plan(kernel).items():
        yield memory_timeline(f"{scope.upper()} of each core", list(dict.fromkeys(homes.values())))
        uses.append(f"{scope.upper()} {peak(homes.values()):,} of {chip.spaces[scope].bytes:,} bytes")
    cores = "a cube core and " * (len(core_regions(kernel)) > 1)
    cores += "two vector cores" if "vector_cores" in kernel.attrs else "a vector core"
    yield Note(None, "machine", "; ".join([f"{chip.name}, on {cores} for each program", *uses]))


def _prints(kernel: Kernel) -> bool:
    return any(
        op.kind in (ops.PRINT, PRINTF) or op.attrs.get("name", "").startswith("Dump") for op in kernel.body.walk()
    )


def _profiled(kernel: Kernel, lowering: Lowering, grid: tuple[int, int, int]) -> Profile | None:
    """It simulates the launch on copies of the arguments."""
    packer = Packer(kernel.attrs["signature"], [param.name or "" for param in lowering.first.params])
    block = bytearray(packer.checked(*grid, lowering.args))
    slots, copies = packer.slots(block), {}
    if ANYWHERE in storages_of(kernel, slots) or _prints(kernel):
        return None
    for k in pointer_slots(kernel):
        address, start, end = slots[k : k + 3]
        if (start, end) not in copies:
            copies[start, end] = np.frombuffer(bytearray(ctypes.string_at(start, end - start)), np.uint8)
        moved = copies[start, end].ctypes.data - start
        struct.pack_into("<3q", block, 8 * k, address + moved, start + moved, end + moved)
    try:
        if "explicit" in kernel.attrs:
            return Profile(simulate_explicit(kernel, grid[0], bytes(block)), Counter())
        return profile(kernel, grid, bytes(block), storages_of(kernel, packer.slots(block)))
    except (BevelError, ops.AssumptionFailed):  # the launch itself will say so, or move on to another variant
        return None
