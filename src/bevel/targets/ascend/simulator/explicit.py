"""Runs an explicit kernel. Each of its blocks has cores of its own, and any core may wait for any other."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.analysis.footprints import Footprints
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Kernel, Op, Value
from bevel.passes.host import argument_slot, first_slots
from bevel.progress import Task
from bevel.targets.ascend.explicit import joins_blocks
from bevel.targets.ascend.instructions import core_regions, decoded, element_name
from bevel.targets.ascend.isa import copies
from bevel.targets.ascend.isa.registers.serial import SerialUnit
from bevel.targets.ascend.isa.registers.unit import call
from bevel.targets.ascend.machine import ELEMENTS, Element, Pipe, chip_of
from bevel.targets.ascend.ops import SERIAL_FUNCTION
from bevel.targets.ascend.simulator.core import Core, Group, Work
from bevel.targets.ascend.simulator.memory import HostLog, Tensor
from bevel.targets.ascend.simulator.plan import Plan
from bevel.targets.ascend.simulator.races import Races
from bevel.targets.ascend.simulator.relay import Relay
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit, Results
from bevel.targets.ascend.simulator.timeline import Estimate

_MUTEXES = 32  # an explicit kernel may take the ids that Ascend C's libraries keep for themselves


def simulate_explicit(kernel: Kernel, blocks: int, packed: bytes) -> Estimate:
    """Blocks run one after another, unless they signal one another."""
    arguments, chip = np.frombuffer(packed, np.int64), dataclasses.replace(chip_of(kernel), mutexes=_MUTEXES)
    launch, plan = Launch([np.array(arguments.ctypes.data)], (blocks, 1, 1)), _Plan(kernel, arguments.tolist())
    launch.memory.add([(arguments.ctypes.data, arguments.ctypes.data + arguments.nbytes)])
    cubes, vectors = len(core_regions(kernel)) - 1, kernel.attrs.get("vector_cores", 1)
    together = blocks if joins_blocks(kernel) else 1
    if together > (room := chip.cube_cores if cubes else chip.vector_cores):
        message = f"the blocks of `{kernel.name}` wait for one another, but only {room} of {blocks} can run at once"
        raise BevelError("deadlock", message, kernel.loc, "launch fewer blocks")
    slots = first_slots(x.is_pointer for x in kernel.attrs["signature"])
    races = Races([plan.bounds(slots[k]) for k in kernel.attrs["written"] if blocks > together])
    cached_lines, slowest = dict[int, Core | None](), list[Estimate]()
    with np.errstate(all="ignore"), Task(f"simulating {kernel.name}", blocks, "blocks") as task:
        for first in range(0, blocks, together):
            group = Group(chip, ["cube"] * cubes * together + ["vector"] * vectors * together, cached_lines)
            log, programs = HostLog(), []
            for core in group.cores:
                core.host_log, core.is_explicit = log, True
                unit = _Unit(plan, launch, first + group.block_of(core), group, [])
                unit.core = core
                programs.append(functools.partial(unit.run, kernel.body, launch.args))
            group.let_others_run = (relay := Relay(*programs)).switch
            relay.run()
            group.finish(may_leave_cross_core_flags=True)
            races.add(first, group, log)
            for memory in (x for core in group.cores for x in core.memories.values()):
                memory.release()
            slowest, task.done = [max([*slowest, Estimate.of(group)], key=lambda x: x.cycles)], first + together
    return slowest[0]


class _Plan(Plan):
    def __init__(self, kernel: Kernel, slots: Sequence[int]) -> None:
        super().__init__(kernel, _Unit)
        self.slots, self.footprints = slots, _Arguments(kernel)
        self.serial = {op: _Serial(op) for op in kernel.body.walk() if op.kind is SERIAL_FUNCTION}
        self.storages: dict[Value, list[tuple[int, int]]] = {}

    def bounds(self, slot: int) -> tuple[int, int]:
        return self.slots[slot + 1], self.slots[slot + 2]

    def storages_of(self, pointer: Value) -> list[tuple[int, int]]:
        """Of the arguments that it may come from."""
        if pointer not in self.storages:
            loads = (x.op for x in self.footprints.roots(pointer) if x and x.op)
            slots = (argument_slot(op.pointer, self.kernel) for op in loads)
            self.storages[pointer] = [self.bounds(slot) for slot in slots if slot is not None]
        return self.storages[pointer]


class _Arguments(Footprints):
    """In a packed kernel, a pointer starts from a load of its slot."""

    def _root_at(self, end: Value) -> Value | None:
        return end if end.defined_by(ops.LOAD) else None


class _Unit(CachingUnit):
    plan: _Plan

    def on_cores(self, op: Op) -> None:
        self.run(op.regions[self.core.kind == "vector"], ())

    def on_sub_block(self, op: Op) -> Results:
        return [np.array(self.group.kin(self.core).index(self.core) % 2, np.int32)]

    def place(self, alloc: Op, start: int) -> Results:
        """A tile may lie in the memory of another core of the block."""
        scope, buffer, group = alloc.attrs["scope"], alloc.result, self.group
        if (memory := self.core.memories.get(scope)) is None:
            owners = [x for x in group.cores if scope in x.memories and group.block_of(x) == group.block_of(self.core)]
            if not owners:
                raise self.core.fault("wrong-core", f"no core of this kernel has {scope.upper()}")
            memory = owners[0].memories[scope]
        bounds = start, min(start + buffer.type.size, memory.size)
        self.tensors[buffer] = Tensor(memory, ELEMENTS[element_name(buffer.dtype)], start, bounds)
        return [np.array(start, np.int32)]

    def in_global(self, pointer: Value, element: Element) -> Tensor:
        address, storages = int(self.values[pointer]), self.plan.storages_of(pointer)
        bounds = next((x for x in storages if x[0] <= address < x[1]), storages[0] if storages else (address, address))
        return Tensor(None, element, address, bounds, bounds[0])

    def element(self, tensor: Tensor, like: Value) -> Results:
        self.core.catch_up()
        results = super().element(tensor, like)
        if not copies.is_defined(self.core, tensor):  # once the scalar unit has it, it could reach GM unseen
            raise self.core.fault("poison-read", "this reads an element that nothing has defined")
        return results

    def on_squeezed_bytes(self, op: Op) -> Results:
        vector = self.core.queues[Pipe.V]
        self.core.do_now(Work("GetSpr", Pipe.S, gate=lambda queue, work: not vector.waiting))
        return [np.array(self.core.squeezed, np.int64)]

    def captured(self, arguments: Sequence[Value]) -> dict[Value, Any]:
        return {x: self.tensors.get(x) or np.asarray(self[x]) for x in arguments}

    def on_vector_function(self, op: Op) -> None:
        function = self.plan.functions[op]
        captured = self.captured(function.arguments)
        call(self.core, op.attrs["label"], lambda unit: function.run(unit, captured))

    def on_serial_function(self, op: Op) -> None:
        function = self.plan.serial[op]
        captured = self.captured(function.arguments)

        def body(unit: SerialUnit) -> None:
            _SerialRun(self, function, unit, captured).run(op.body, [np.array(0, np.int32)])
            unit.finish()

        call(self.core, op.attrs["label"], body, SerialUnit)


class _Serial:
    def __init__(self, function: Op) -> None:
        everything, regions = list(function.body.walk()), function.body.walk_regions()
        inside = {x for op in everything for x in op.results} | {x for region in regions for x in region.params}
        used = [x for op in everything for x in op.args] + [x for region in regions for x in region.yields]
        self.arguments = list(dict.fromkeys(x for x in used if x not in inside))
        self.instructions = {op: decoded(op) for op in everything if "name" in op.attrs}


class _Held(NamedTuple):
    """What a register holds, and the loads that it was made from."""

    content: Any
    sources: int


class _SerialRun(Program):
    def __init__(self, caller: Program, function: _Serial, unit: SerialUnit, captured: dict[Value, Any]) -> None:
        super().__init__(caller.kernel, caller.launch, caller.number, lambda: None)
        self.instructions, self.unit, self.values = function.instructions, unit, captured

    def step(self, op: Op) -> Sequence[Any]:
        if op not in self.instructions:
            return super().step(op)
        (issue, fields, mode), unit, operands = self.instructions[op], self.unit, list[Any]()
        unit.loc, unit.sources = op.loc, 0
        for letter, value, offset, element in fields:
            x: Any = self.values[value]
            if offset is not None:
                operands += [x._replace(dtype=element), int(self.values[offset])]
            elif letter in "vm":
                operands.append(x.content.viewed(element) if letter == "v" else x.content)
                unit.sources |= x.sources
            else:
                operands.append(x.view(element) if letter == "e" else int(x))
        made = issue(unit, *operands, *mode)
        return [_Held(x, unit.sources) for x in (made if len(op.results) > 1 else [made][: len(op.results)])]
