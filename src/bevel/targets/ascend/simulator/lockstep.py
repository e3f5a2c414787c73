"""Cores that take the same path run together: one scalar unit, one set of pipes, and a memory for each.

They issue the same instructions, so they have the same hazards on the chip and take the same time. Only their data and
their addresses in GM differ, and each instruction works on all of those at once. A scalar that differs is an array. In
a kernel with matmuls, each of these "cores" is a cube core with its vector cores.

That is a bet. If the cores part ways, fault, or touch one another's bytes in GM, their stores are taken back, and they
run again in smaller numbers or one by one. So nothing that a launch gives depends on whether it ran here.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.analysis.footprints import with_nested
from bevel.errors import BevelError
from bevel.ir import numerics, ops
from bevel.ir.nodes import Op, Region, Value
from bevel.ir.ops.control import may_wait
from bevel.ir.rewrite import reachable
from bevel.passes.programs import is_program_loop
from bevel.targets.ascend.instructions import operands_of
from bevel.targets.ascend.isa.registers.compute import TYPES
from bevel.targets.ascend.isa.registers.unit import PREFIX, call
from bevel.targets.ascend.ops import CORES, INSTRUCTION, SUB_BLOCK, VECTOR_FUNCTION
from bevel.targets.ascend.simulator.core import Group
from bevel.targets.ascend.simulator.lost_updates import keep_apart
from bevel.targets.ascend.simulator.memory import Diverged, Memories, Shifts, alike
from bevel.targets.ascend.simulator.plan import Lazy
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit, Results, ScalarUnit, check_exit
from bevel.targets.ascend.simulator.translation import Scalar, as_array

_FEWEST_CORES = 4
_MOST_BYTES, _MOST_WORKSPACE = 1 << 19, 1 << 24  # on all cores; the largest buffer should stay in the host's cache
_SPARE_WASTE, _LEAST_WASTE = 1000, 300  # in instructions, of all the lost bets and of one
_MOST_ITERATIONS = 128  # of a `while`; a longer one may never end, which a single core finds out
_KINDS = {*ops.CONTROL, ops.ALLOC, ops.GET, ops.PUT, ops.LOAD, ops.ASSERT, INSTRUCTION, VECTOR_FUNCTION}
_KINDS |= {ops.BLOCK_ID, ops.BLOCK_COUNT, ops.SCRATCH, CORES, SUB_BLOCK}

# The instructions that take a leading axis of cores. The first kind also takes an element for each.
_WITH_ELEMENTS = "Adds Muls Maxs Mins Duplicate Compares CreateVecIndex"
_ON_TENSORS = """Add Sub Mul Div Max Min And Or Not Exp Ln Sqrt Rsqrt Reciprocal Abs Relu LeakyRelu Copy Cast
    ShiftLeft ShiftRight FusedMulAdd Compare Select Brcb Gather GatherMask DataCopyIn DataCopyOut
    WholeReduceSum WholeReduceMax WholeReduceMin BlockReduceSum BlockReduceMax BlockReduceMin
    DataCopyNd2Nz Fill LoadData LoadDataV2 LoadDataWithTranspose Mmad Fixpipe FixpipeCast FixpipeToUb"""
_CONTROL = """SetFlag WaitFlag PipeBarrier Lock Unlock SetMaskCount SetMaskNorm ResetMask SetVectorMask
    KeepInfinities SaveSaturation RestoreSaturation CrossCoreSetFlag CrossCoreWaitFlag CrossCoreWaitFlagOn"""
_ON_REGISTERS = """LoadAlign StoreAlign Gather Duplicate Arange Compare Compares Select Reduce Cast Truncate Mull
    CreateMask UpdateMask MaskAnd MaskOr MaskXor MaskNot MaskSelect ShiftLeft ShiftRight LocalMemBar"""
_TAKE_ELEMENTS, _MOVE_NO_DATA = set(_WITH_ELEMENTS.split()), set(_CONTROL.split())
_KNOWN = {
    *_TAKE_ELEMENTS,
    *_MOVE_NO_DATA,
    *_ON_TENSORS.split(),
    *(PREFIX + x for x in (*_ON_REGISTERS.split(), *TYPES)),
}


class Lockstep:
    """Places the bets of one launch, until they have lost as much as two runs take."""

    def __init__(self, plain: ScalarUnit, programs: int) -> None:
        self.count, self.units = plain.launch.grid[0], Lazy[int, _Together](lambda cores: _Together(plain, cores))
        self.wasted = self.longest = 0
        # The last program often has a tail. After many others, that would be found out dearly.
        self.odd_one = (programs - 1) % self.count if programs > self.count > 0 else self.count
        buffers = (op.result.type.size for op in plain.kernel.body.walk() if op.kind is ops.ALLOC)
        self.most = min(_MOST_BYTES // max([1, *buffers]), _MOST_WORKSPACE // (plain.workspace.size or 1))

    def run(self, first: int) -> ScalarUnit | None:
        """Runs as many cores from this one on as it can, or none."""
        cores = (self.odd_one if first <= self.odd_one else self.count) - first
        cores = math.ceil(cores / math.ceil(cores / self.most)) if cores > self.most > 0 else min(cores, self.most)
        while cores >= _FEWEST_CORES and self.wasted <= 2 * self.longest + _SPARE_WASTE:
            unit = self.units[cores]
            try:
                unit.run_as(first)
                return unit
            except (Diverged, BevelError) as parting:
                cores = parting.agreeing if isinstance(parting, Diverged) else 0
                self.most *= cores > 0
            self.units.pop(unit.cores).release()
            for rows, old in unit.core.host_log.overwritten[::-1]:
                rows.write(old)
            issued = sum(len(queue.log) for queue in unit.group.queues)
            self.wasted, self.longest = self.wasted + max(issued, _LEAST_WASTE), max(self.longest, issued)
        return None

    def release(self) -> None:
        while self.units:
            self.units.popitem()[1].release()


class _Together(CachingUnit):
    def __init__(self, plain: ScalarUnit, cores: int) -> None:
        group = Group(plain.group.chip, [core.kind for core in plain.group.cores])
        super().__init__(plain.plan, plain.launch, 0, group, plain.storages)
        self.cores, self.ramp, self.per_core = cores, np.arange(cores), Lazy(_may_differ)
        self.workspace, self.workspace_address = Memories("gm", self.workspace.size, cores), plain.workspace_address
        self.by_scope = defaultdict[str, list[Memories]](list, gm=[self.workspace])
        for core in group.cores:
            for scope, single in core.memories.items():
                single.release()
                core.memories[scope] = several = Memories(scope, single.size, cores)
                self.by_scope[scope].append(several)

    def run_kernel(self) -> None:
        for core in self.group.cores:
            # Half of the cores start so. Nothing may depend on that, and only a saved bit may bring it back.
            core.saturates, core.saved_saturates = True, False
            core.host_log.overwritten = self.core.host_log.overwritten
        self.run(self.kernel.body, self.launch.args)
        self.group.finish()
        for core in self.group.cores:
            check_exit(core, saturated_on_entry=True)
        if not keep_apart(self.group):
            raise Diverged

    def release(self) -> None:
        for memory in (x for memories in self.by_scope.values() for x in memories):
            memory.release()

    def on_scratch(self, op: Op) -> Results:
        self.by_scope["gm"][0].claim(self.workspace.size)
        return super().on_scratch(op)

    def enter(self, region: Region, args: Sequence[Scalar]) -> Sequence[Scalar]:
        core, values, arithmetic = self.core, self.values, self.plan.arithmetic
        values.update(zip(region.params, args))
        for op in region.ops:
            core.scalar_cycles += 1
            if not op.kind.meaning:
                if op.kind not in _KINDS:
                    raise Diverged
                core.loc = op.loc
                for result, made in zip(op.results, getattr(self, f"on_{op.kind.name}")(op) or ()):
                    values[result] = self.held(result, made)
            elif np.ndarray not in map(type, given := [values[x] for x in op.args]):
                values[op.results[0]] = arithmetic[op](*given)
            elif op.kind.elementwise:
                values[op.results[0]] = self.held(op.result, op.kind.meaning(op, *map(as_array, op.args, given)))
            else:
                each = np.broadcast_arrays(*map(as_array, op.args, given))
                values[op.results[0]] = self.held(op.result, np.array([op.kind.meaning(op, *xs) for xs in zip(*each)]))
        return [values[x] for x in region.yields]

    def held(self, value: Value, made: Any) -> Scalar:
        """One scalar, if all cores have the same bits."""
        if not isinstance(made, np.ndarray | np.generic):
            return made
        made = np.asarray(made)
        if made.ndim and (bits := made.tobytes()) != bits[: made.itemsize] * self.cores:
            return made
        return made.flat[0] if value.dtype.is_float and not value.type.scope else made.item(0)

    def agree_on(self, *values: Value) -> None:
        for value in values:
            if type(each := self.values[value]) is np.ndarray:
                alike(numerics.unsigned(each))

    def on_block_id(self, op: Op) -> Results:
        return [(self.ramp + self.number).astype(np.int32)]

    def on_if(self, op: Op) -> Sequence[Scalar]:
        self.agree_on(op.condition)
        return super().on_if(op)

    def on_for(self, op: Op) -> Sequence[Scalar]:
        start, stop, step, *inits = (self.values[x] for x in op.args)
        if np.ndarray not in map(type, (start, stop, step)):
            return super().on_for(op)
        carried: Sequence[Scalar] = inits
        bounds = zip(*(x.tolist() for x in np.broadcast_arrays(start, stop, step)))
        for _ in range(int(alike(np.array([len(range(*x)) if x[2] > 0 else 0 for x in bounds])))):
            if is_program_loop(op):
                self.core.host_log.clear()
            carried = self.enter(op.body, (start, *carried))
            start = self.held(op.counter, as_array(op.counter, start) + as_array(op.counter, step))
        return carried

    def on_while(self, op: Op) -> Sequence[Scalar]:
        carried: Sequence[Scalar] = [self.values[x] for x in op.args]
        for _ in range(0 if may_wait(op) else _MOST_ITERATIONS):
            go_on, *results = self.enter(op.regions[0], carried)
            self.agree_on(op.regions[0].yields[0])
            if not go_on:
                return results
            carried = self.enter(op.body, results)
        raise Diverged

    def on_assert(self, op: Op) -> None:
        if not self[op.args[0]].all():
            raise Diverged

    def on_alloc(self, op: Op) -> Sequence[Scalar]:
        """One of the scalar unit's own arrays is a list, since only some of its elements may differ."""
        if (address := op.one("address")) is None:
            return [list(numerics.poison(op.result.dtype, (op.result.type.elements,)))]
        self.agree_on(address)
        for memory in self.by_scope[op.attrs["scope"]]:
            memory.claim(self.values[address] + op.result.type.size)
        return super().on_alloc(op)

    def on_get(self, op: Op) -> Sequence[Scalar]:
        self.agree_on(*op.indices)
        return super().on_get(op) if op.buffer in self.tensors else [self.values[op.buffer][self.index(op)]]

    def on_put(self, op: Op) -> None:
        self.agree_on(*op.indices)
        if op.buffer in self.tensors:
            super().on_put(op)
        else:
            self.values[op.buffer][self.index(op)] = self.values[op.value]

    def index(self, access: Op) -> int:
        if len(access.indices) > 1:
            raise Diverged
        return int(self.values[access.indices[0]])

    def on_load(self, op: Op) -> Results:
        self.agree_on(*op.many("mask"))
        if all(self.values[mask] for mask in op.many("mask")):
            return super().on_load(op)
        return [self[fill] if (fill := op.one("fill")) else np.zeros((), op.result.dtype.numpy)]

    def pointed_at(self, pointer: Value) -> tuple[int, Shifts | None]:
        addresses = self.values[pointer] + 0 * self.ramp
        if 0 <= (lowest := min(addresses.tolist())) - self.workspace_address < self.workspace.size:
            self.agree_on(pointer)
        return lowest, _shifts((addresses - lowest).tobytes())

    def on_instruction(self, op: Op) -> None:
        name, may_differ, is_alike = op.attrs["name"], self.per_core[op], True
        if self.core.saturates and name not in _MOVE_NO_DATA:
            raise Diverged
        if name == "KeepInfinities" and not self[op.args[0]].all():
            raise Diverged
        for value in op.args:
            if type(self.values[value]) is np.ndarray and not value.dtype.is_pointer:
                is_alike = False
                self.agree_on(*{value} - may_differ)
        (CachingUnit if is_alike else ScalarUnit).on_instruction(self, op)

    def on_vector_function(self, op: Op) -> None:
        function, may_differ = self.plan.functions[op], self.per_core[op]
        if self.core.saturates:
            raise Diverged
        self.agree_on(*(x for x in function.arguments if x not in may_differ))
        captured = {x: self.tensors.get(x) or self[x] for x in function.arguments}
        for value, each in captured.items():
            if isinstance(each, np.ndarray) and each.ndim:
                captured[value] = each.reshape(-1, *[1] * function.depth)
        call(self.core, "vector function", lambda unit: function.run(unit, captured))


@functools.lru_cache(64)
def _shifts(distances: bytes) -> Shifts:
    each = np.frombuffer(distances, np.int64)
    is_steady = (each == each[1] * np.arange(len(each))).all()
    return Shifts(each, int(each.max()), int(each[1]) if is_steady else None)


def _may_differ(top: Op) -> set[Value]:
    """Those operands of an instruction or a vector function that need not be the same on all cores."""
    inside, fixed = set(with_nested(top)), list[Value]()
    for op in inside:
        if op.kind is ops.FOR:
            fixed += op.bounds
        elif "name" in op.attrs:
            if (name := op.attrs["name"]) not in _KNOWN:
                raise Diverged
            free = "RWvme" if name in _TAKE_ELEMENTS or op is not top else "RW"
            fixed += [x for letter, *pair in operands_of(op) for x in pair if x and letter not in free]
    needed = reachable(fixed, lambda x: x.op.args if x.op and x.op in inside and x.op.kind.meaning else ())
    return {x for op in inside for x in op.args} - needed
