"""Runs a launch's programs on all its cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.ir import ops
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Kernel
from bevel.passes.host import argument_slot, pointer_slots
from bevel.passes.runner import collect_if_many, without_collections
from bevel.progress import Task
from bevel.runtime.arguments import ANYWHERE
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.machine import chip_of
from bevel.targets.ascend.simulator.core import Group
from bevel.targets.ascend.simulator.lockstep import Lockstep
from bevel.targets.ascend.simulator.lost_updates import Traffic
from bevel.targets.ascend.simulator.plan import Plan
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit, ScalarUnit
from bevel.targets.ascend.simulator.timeline import Estimate

MAX_PROGRAMS = 2**31 - 128  # so that the counter of no core wraps


def core_count(kernel: Kernel, programs: int) -> int:
    chip, is_mixed = chip_of(kernel), len(core_regions(kernel)) > 1
    return 1 if "one_core" in kernel.attrs else min(programs, chip.cube_cores if is_mixed else chip.vector_cores)


@without_collections()
def simulate(
    kernel: Kernel,
    grid: Sequence[int],
    block: bytes,
    storages: Sequence[tuple[int, int]],
    unit: type[ScalarUnit] | None = None,
) -> Estimate:
    """Raises `AssumptionFailed` before anything is written. All is as if groups of cores ran one after another,
    and with a `unit` given they do."""
    arguments = np.frombuffer(block, np.uint8)
    launch = Launch([np.array(arguments.ctypes.data)], (core_count(kernel, math.prod(grid)), 1, 1))
    kinds = ["cube"] * (len(core_regions(kernel)) > 1) + ["vector"] * kernel.attrs.get("vector_cores", 1)
    group, traffic, plan = Group(chip_of(kernel), kinds), Traffic(), Plan(kernel, unit or CachingUnit)
    program, slowest = (unit or CachingUnit)(plan, launch, 0, group, storages), Estimate(-1, 0, ())
    lockstep = Lockstep(program, math.prod(grid)) if unit is None else None
    own = [(x.ctypes.data, x.ctypes.data + x.size) for x in (arguments, program.workspace.bytes)]
    launch.memory.add([*own, *storages])
    with np.errstate(all="ignore"), Task(f"simulating {kernel.name}", launch.grid[0], "cores") as task:
        if kernel.host:
            Program(kernel, launch, 0, lambda: None).run(kernel.host, launch.args)
        while (number := task.done) < launch.grid[0]:
            if (ran := lockstep.run(number) if lockstep else None) is None:
                (ran := program).run_as(number)
            traffic.record(number, ran.group)
            task.done += ran.cores
            collect_if_many()
            slowest = Estimate.of(ran.group) if ran.group.cycles > slowest.cycles else slowest
    for memory in (x for core in group.cores for x in core.memories.values()):
        memory.release()
    if lockstep:
        lockstep.release()
    traffic.check()
    return slowest


def storages_of(kernel: Kernel, slots: Sequence[Any]) -> list[tuple[int, int]]:
    """Where the kernel may go in GM. Anywhere, if it makes pointers of its own."""
    makes_pointers = any(
        op.kind in (ops.LOAD, ops.GET, ops.BITCAST)
        and op.result.dtype.is_pointer
        and argument_slot(op.args[0], kernel) is None
        and not (op.kind is ops.BITCAST and op.args[0].dtype.is_pointer)
        for op in kernel.body.walk()
    )
    return [(slots[k + 1], slots[k + 2]) for k in pointer_slots(kernel)] + [ANYWHERE] * makes_pointers
