"""A core's scalar unit, which runs the last IR before printing and issues to the simulated pipes."""

from __future__ import annotations

import copy
import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from bevel.errors import BevelError
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Const, Op, Region, Value
from bevel.ir.types import I1, Array
from bevel.passes.host import argument_slot
from bevel.passes.programs import is_program_loop
from bevel.runtime.arguments import ANYWHERE
from bevel.targets.ascend.instructions import element_name
from bevel.targets.ascend.isa import copies
from bevel.targets.ascend.isa.registers.unit import call
from bevel.targets.ascend.isa.table import BYTE
from bevel.targets.ascend.machine import ELEMENTS, Element, Pipe
from bevel.targets.ascend.simulator.core import ALL_LANES, Core, Group
from bevel.targets.ascend.simulator.issues import MODES, Issues, modes_of, site_of
from bevel.targets.ascend.simulator.memory import Memory, Shifts, Tensor
from bevel.targets.ascend.simulator.plan import Lazy, Plan
from bevel.targets.ascend.simulator.relay import Relay
from bevel.targets.ascend.simulator.translation import Scalar, as_array, native

Results = Sequence[Array]
_ITERATIONS_UNWATCHED = 128
_NO_WAITING = "on Ascend, a program cannot wait for a later one; end the kernel there, and launch a second"


def check_exit(core: Core, saturated_on_entry: bool) -> None:
    log = core.queues[Pipe.S].log
    if not log or log[-1].name != "PipeBarrier<ALL>":
        raise core.fault("unfinished-work", "the kernel does not end with PipeBarrier<PIPE_ALL>")
    if core.counts_lanes or core.mask != ALL_LANES or core.atomic or core.saturates != saturated_on_entry:
        raise core.fault("state-left-set", "the kernel leaves its mask, atomic mode or saturation changed for the next")


class ScalarUnit(Program):
    values: dict[Value, Scalar]
    cores, has_run = 1, False  # how many groups of cores it runs as at once

    def __init__(
        self, plan: Plan, launch: Launch, number: int, group: Group, storages: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(kernel := plan.kernel, launch, number, lambda: None)
        self.plan, self.values = plan, dict(plan.constants)
        self.group, self.core, self.storages = group, group.cores[-1], sorted(storages, key=lambda x: -x[1])
        self.workspace, self.tensors = Memory("gm", kernel.attrs.get("scratch", 0)), dict[Value, Tensor]()
        self.workspace_address: int = self.workspace.bytes.ctypes.data

    def run_as(self, number: int) -> None:
        """As this group of cores, whatever it has run as before."""
        if self.has_run:
            self.group.reset()
            self.workspace.reset()
        self.number, self.core, self.values, self.has_run = (
            number,
            self.group.cores[-1],
            dict(self.plan.constants),
            True,
        )
        self.run_kernel()

    def run_kernel(self) -> None:
        saturates = self.number % 2 == 0  # the vendor's pages disagree on how a kernel finds control bit 48
        for core in self.group.cores:
            core.saturates = saturates
        self.run(self.kernel.body, self.launch.args)
        self.group.finish()
        for core in self.group.cores:
            check_exit(core, saturates)

    def run(self, region: Region, args: Sequence[Array]) -> list[Array]:
        return list(map(as_array, region.yields, self.enter(region, list(map(native, region.params, args)))))

    def enter(self, region: Region, args: Sequence[Scalar]) -> Sequence[Scalar]:
        return self.plan.regions[region](self, *args)

    def __getitem__(self, value: Value) -> Array:
        return value.array if isinstance(value, Const) else as_array(value, self.values[value])

    def on_if(self, op: Op) -> Sequence[Scalar]:
        return self.enter(op.regions[not self.values[op.args[0]]], ())

    def on_for(self, op: Op) -> Sequence[Scalar]:
        start, stop, step, *inits = map(self.values.__getitem__, op.args)
        carried: Sequence[Scalar] = inits
        body, is_unordered = op.regions[0], is_program_loop(op) and "one_core" not in self.kernel.attrs
        for counter in range(start, stop, step) if step > 0 else ():
            if is_unordered:  # the races of programs are for `bevel check` to find
                self.core.host_log.clear()
            carried = self.enter(body, (counter, *carried))
        return carried

    def on_cores(self, op: Op) -> None:
        """The cube core never reads what the others compute, so all its instructions are queued first."""
        self.core = self.group.cores[0]
        self.run(op.regions[0], ())
        self.on_vector_cores(op.regions[1], ())

    def on_vector_cores(self, region: Region, args: Sequence[Array]) -> None:
        runs = [functools.partial(self.on_core(x).run, region, args) for x in self.group.kin(self.group.cores[-1])]
        if len(runs) == 1:
            runs[0]()
        else:
            self.group.let_others_run = (relay := Relay(*runs)).switch
            relay.run()

    def on_core(self, core: Core) -> Self:
        """A scalar unit that goes on from here."""
        unit = copy.copy(self)
        unit.core, unit.values = core, dict(self.values)
        unit.tensors = {
            x: y._replace(memory=core.memories[y.space]) for x, y in self.tensors.items() if y.space == "ub"
        }
        return unit

    def on_sub_block(self, op: Op) -> Results:
        return [np.array(self.group.kin(self.core).index(self.core), np.int32)]

    def on_while(self, op: Op) -> Sequence[Scalar]:
        """Nothing else runs meanwhile, so a loop that comes back to a state it was in never ends."""
        carried: Sequence[Scalar] = [self.values[value] for value in op.args]
        seen = list[int]()
        for iteration in itertools.count():
            go_on, *results = self.enter(op.regions[0], carried)
            if not go_on:
                break
            carried = self.enter(op.regions[1], results)
            lag = iteration - (1 << iteration.bit_length() >> 1)
            if iteration >= _ITERATIONS_UNWATCHED and lag in (
                0,
                2,
                4,
                6,
            ):  # two apart, as the stages of a buffer alternate
                seen = [*seen[: lag // 2], self.state(with_gm=lag > 2 and seen[0] == seen[1])]
                if lag == 6 and seen[0] == seen[1] and seen[2] == seen[3]:
                    raise BevelError("deadlock", "this loop waits for something that never comes", op.loc, _NO_WAITING)
        return results

    def state(self, with_gm: bool) -> int:
        """A checksum. GM may be large, so it counts only once all else has stood still."""
        parts = [x if isinstance(x, int) else x.tobytes() for x in self.values.values()]
        parts += [x.bytes.tobytes() for x in (*self.core.memories.values(), self.workspace)]
        parts += [ctypes.string_at(x[0], x[1] - x[0]) for x in self.storages if with_gm and x != ANYWHERE]
        return hash(tuple(parts))

    def on_assert(self, op: Op) -> None:
        if not self[op.args[0]].all():
            self.step(op)

    def on_block_id(self, op: Op) -> Results:
        return [np.array(self.number, np.int32)]

    def on_block_count(self, op: Op) -> Results:
        return [np.array(self.launch.grid[0], np.int32)]

    def on_scratch(self, op: Op) -> Results:
        return [np.array(self.workspace_address)]

    def on_alloc(self, op: Op) -> Results:
        return self.place(op, int(self[address])) if (address := op.one("address")) else super().step(op)

    def place(self, alloc: Op, start: int) -> Results:
        memory, buffer = self.core.memories[alloc.attrs["scope"]], alloc.result
        bounds = start, min(start + buffer.type.size, memory.size)
        self.tensors[buffer] = Tensor(memory, ELEMENTS[element_name(buffer.dtype)], start, bounds)
        return [np.array(start, np.int32)]

    def in_global(self, pointer: Value, element: Element) -> Tensor:
        address, shifts = self.pointed_at(pointer)
        if 0 <= address - self.workspace_address < self.workspace.size:
            return Tensor(self.workspace, element, address - self.workspace_address, (0, self.workspace.size))
        for bounds in self.storages:
            if bounds[0] <= address < bounds[1]:
                return Tensor(None, element, address, bounds, 0, shifts)
        return Tensor(None, element, address, (address, address), 0, shifts)

    def pointed_at(self, pointer: Value) -> tuple[int, Shifts | None]:
        return self.values[pointer], None

    def element(self, tensor: Tensor, like: Value) -> Results:
        raw = copies.get_value(self.core, tensor)
        return [np.asarray(raw != 0) if like.dtype is I1 else raw.view(like.dtype.numpy)]

    def on_get(self, op: Op) -> Results:
        if (tensor := self.tensors.get(op.buffer)) is None:
            return super().step(op)
        return self.element(tensor.moved(self.values[op.indices[0]]), op.result)

    def on_put(self, op: Op) -> None:
        if (tensor := self.tensors.get(op.buffer)) is None:
            super().step(op)
        else:
            copies.set_value(self.core, tensor.moved(self.values[op.indices[0]]), self[op.value].view(tensor.dtype))

    def on_load(self, op: Op) -> Results:
        if op not in self.plan.arguments and argument_slot(op.pointer, self.kernel) is not None:
            self.plan.arguments[op] = [x[()] for x in super().step(op)]
        if op in self.plan.arguments:
            return self.plan.arguments[op]
        if not all(self.values[mask] for mask in op.many("mask")):
            return super().step(op)
        return self.element(self.in_global(op.pointer, ELEMENTS[element_name(op.result.dtype)]), op.result)

    def on_vector_function(self, op: Op) -> None:
        function = self.plan.functions[op]
        captured = {x: self.tensors.get(x) or self[x] for x in function.arguments}
        call(self.core, "vector function", lambda unit: function.run(unit, captured))

    def on_instruction(self, op: Op) -> None:
        (issue, fields, mode), values, operands = self.plan.instructions[op], self.values, list[Any]()
        for letter, value, offset, element in fields:
            if letter == "i":
                operands.append(int(values[value]))
            elif offset is not None:
                memory, _, start, bounds, *_ = self.tensors[value]
                operands.append(Tensor(memory, element, start + int(values[offset]) * element.itemsize, bounds))
            else:
                operands.append(self[value].view(element) if letter == "e" else self.in_global(value, element))
        issue(self.core, *operands, *mode)


class CachingUnit(ScalarUnit):
    """For kernels whose instructions depend on no state of a core but its `MODES`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sites, self.issues = Lazy(site_of), Issues()
        self.places: dict[tuple[Op, Core, int], Tensor] = {}

    def on_alloc(self, op: Op) -> Sequence[Scalar]:
        if "address" not in op.named:
            return super().on_alloc(op)
        buffer, start = op.results[0], self.values[op.named["address"][0]]
        if (tensor := self.places.get(key := (op, self.core, start))) is None:
            self.place(op, start)
            tensor = self.places[key] = self.tensors[buffer]
        self.tensors[buffer] = tensor
        return (start,)

    def on_instruction(self, op: Op) -> None:
        if (site := self.sites[op]) is None:
            return super().on_instruction(op)
        core, (operands, pointer, has_modes), address, shifts = self.core, site, None, None
        key: tuple[Any, ...] = op, core, operands(self.values), has_modes and modes_of(core)
        if pointer:
            address, shifts = self.pointed_at(pointer)
            if 0 <= address - self.workspace_address < self.workspace.size:
                key, address = (*key, address), None
        known = self.issues.get(key)
        if known and known.work and address is not None:
            is_inside = address in known.addresses and (not shifts or address + shifts.most in known.addresses)
            known = known if is_inside else None
        if known is None:
            bounds = self.in_global(pointer, BYTE).bounds if pointer and address is not None else None
            return self.issues.record(key, core, functools.partial(ScalarUnit.on_instruction, self, op), bounds)
        work, before, after, modes, first_address, _ = known
        core.scalar_cycles += before
        if work:
            core.issue(work if address is None else work.moved(address - first_address, shifts))
        core.scalar_cycles += after
        for name, mode in zip(MODES, modes) if modes else ():
            setattr(core, name, mode)
        return None
