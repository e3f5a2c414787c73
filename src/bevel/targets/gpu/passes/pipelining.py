"""Plans software pipelines: which of a loop's loads run ahead of their uses, into rings of how many stages."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bevel.analysis.accesses import Accesses
from bevel.analysis.footprints import with_nested
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value
from bevel.ir.rewrite import Rewriter, reachable, rewrite
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.async_copies import asynchronous_obstacle
from bevel.targets.gpu.passes.loop_slices import LoopBody, Slice
from bevel.targets.gpu.passes.occupancy import (
    best_stages,
    blocks_to_promise,
    fills_the_gpu,
    may_fill_the_gpu,
    resident_blocks,
)
from bevel.targets.gpu.passes.shared_memory import ring_room
from bevel.targets.gpu.passes.statement_schedule import loaded_buffers, schedule

_DEFAULT_STAGES = 3
_FEW_ELEMENTS = 4  # for each thread
_SPARE_BYTES = 2048


def iterations(loop: Op) -> float:
    bounds = [x.number for x in loop.bounds if isinstance(x, Const)]
    return len(range(*bounds)) if len(bounds) == 3 and bounds[2] > 0 else math.inf


def stages_asked(kernel: Kernel, loop: Op) -> int:
    return int(loop.attrs.get("stages") or kernel.attrs.get("stages", _DEFAULT_STAGES))


def wants_loads_early(loop: Op) -> bool:
    """A loop of matmuls does, and so does any other innermost one whose author gave it stages."""
    inner = [op for op in loop.body.walk() if op.kind in (ops.FOR, ops.WHILE)]
    gemms = {op for op in loop.body.walk() if op.kind is ops.GEMM} - {x for op in inner for x in with_nested(op)}
    return iterations(loop) > 1 and bool(gemms or (loop.attrs.get("stages", 0) > 1 and not inner))


@compiler_pass("pipeline", optional=True)
def isolate_loads(kernel: Kernel, options: Options) -> Kernel:
    """Give a load a buffer of its own if the loop carries its tile, as a pipeline that is written by hand does."""
    loops = [op for op in kernel.body.walk() if op.kind is ops.FOR and wants_loads_early(op)]
    loads = {op: loop for loop in loops for op in loop.body.ops if op.kind in ops.COPIES_IN}
    users = users_of_buffers(kernel) if loads else {}
    carried = {op for op, loop in loads.items() if op.buffer.op not in loop.body.ops and users[op.buffer][0] is not op}

    def rule(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in carried:
            return None
        target, own = r[op.buffer], r.b.alloc(op.buffer.dtype, op.shape)
        own.name, regions = op.buffer.name, [r.region(x) for x in op.regions]  # these may read the old tile
        r.b.emit(op.kind, [own, *r.each(op.args[1:])], op.attrs, r.named(op), regions)
        return r.b.emit(ops.COPY, [target, own], {"shape": op.shape}, {"box": r.each(op.many("live"))})

    return rewrite(kernel, rule) if carried else kernel


class Plan:
    """Which buffers of a loop get a ring, and of how many stages. `refusals` says why each other load has none."""

    def __init__(self, kernel: Kernel, loop: Op, options: Options, accesses: Accesses) -> None:
        self.kernel, self.body, self.users = kernel, LoopBody(kernel, loop, options), users_of_buffers(kernel)
        self.gemms = [op for op in loop.body.walk() if op.kind is ops.GEMM]
        everything = [op for op in self.body.paths if op.kind in ops.COPIES_IN]
        loads = {op: self.body.slice_of([op]) for op in everything if "bulk" not in op.attrs}
        # Where a branch chooses among loads, one that is slow still fills its stage, but the threads wait for it.
        slow = {op: asynchronous_obstacle(accesses, op) for op in loads}
        found = {
            op: (slow[op] if all(map(slow.get, self.body.writers[op.buffer])) else None) or self._obstacle(op, part)
            for op, part in loads.items()
        }
        self.refusals = {op: why for op, why in found.items() if why}
        for op, part in ((op, part) for op, part in loads.items() if not found[op]):
            for index in (x for x in part.statements if x in loads and x is not op):
                self.refusals[index] = "it gives the addresses of a load that does"
            if any(op.buffer in ops.buffers_read(x) for x in part.work):
                self.refusals[op] = "its address or its mask depends on what it loaded before"
        ready = dict.fromkeys(op.buffer for op in loads if self.refusals.keys().isdisjoint(self.users[op.buffer]))
        self.stages, self.rings = int(min(stages_asked(kernel, loop), iterations(loop) + 1)), list[Value]()
        self.is_cut = self.is_raised = False  # against what the loop asks for
        in_bulk = [op.buffer for op in everything if "bulk" in op.attrs]
        why = self._choose(list(ready), in_bulk, may_fill_the_gpu(kernel, options))
        self.refusals = {op: self.refusals.get(op, why) for op in loads if op.buffer not in self.rings}

    def _obstacle(self, load: Op, part: Slice) -> str | None:
        buffer, body = load.buffer, self.body
        writers, users, inside = body.writers[buffer], self.users[buffer], set(body.loop.body.walk())
        is_fresh = buffer.op in body.paths or (not body.paths[load] and inside.issuperset(users))
        are_choices = all(body.are_exclusive(*pair) for pair in itertools.combinations(writers, 2))
        if not (is_fresh and are_choices and users[: len(writers)] == writers) or any(
            op.kind not in ops.COPIES_IN for op in writers
        ):
            return "its buffer has other writers, or is used outside the iteration, so it cannot be multi-buffered"
        return body.obstacle(part)

    def _sources(self, buffer: Value) -> list[Value]:
        writers = (op for op in self.body.writers.get(buffer, ()) if op.kind is not ops.GEMM)
        return [x for op in writers for inner in with_nested(op) for x in ops.buffers_read(inner)]

    def _adds_a_stage(self, ready: list[Value]) -> bool:
        """One stage leaves it to other blocks to hide each load. A second is free if as many stay resident with it."""
        kept = {x for op in self.gemms for x in op.factors}.intersection(loaded_buffers(self.kernel)).difference(ready)
        fixed, each = (sum(x.type.size for x in buffers) for buffers in (kept, ready))
        one, two = (resident_blocks(self.kernel, fixed + count * each) for count in (1, 2))
        self.is_raised = one == two
        self.stages += self.is_raised
        return self.is_raised

    def _choose(self, ready: list[Value], in_bulk: list[Value], may_cut: bool) -> str:
        """The matmuls' operands set the stages, and other loads join while there is room. This says why some do not."""
        few = _FEW_ELEMENTS * self.kernel.attrs["threads"]
        if self.stages < 2 and not self._adds_a_stage(ready):
            return "the loop asks for one stage, and a second would leave fewer blocks resident"
        if in_bulk and all(x.type.elements <= few for x in ready):
            return "beside bulk copies, so small a tile is not worth a barrier"
        loaded, operands = loaded_buffers(self.kernel), {x for op in self.gemms for x in op.factors}
        feeding = reachable(operands, self._sources)
        first = [x for x in ready if x in feeding or not self.gemms]
        # An operand that this loop makes for the left side may stay in registers, and is not counted.
        fixed = {x for op in self.gemms for x in op.factors if x in loaded or x is op.rhs} - {*first, *in_bulk}
        room = self.kernel.attrs["shared_room"] - sum(x.type.size for x in fixed)
        spare = _SPARE_BYTES + max((x.type.size for op in self.gemms for x in (op.out, op.lhs)), default=0)
        stored = max((op.buffer.type.size for op in self.body.paths if op.kind in ops.COPIES_OUT), default=0)
        room -= max(stored, spare * (not operands.issuperset(first) or bool(in_bulk)))  # for changes of layout
        each, room = sum(x.type.size for x in first + in_bulk), min(room, ring_room(self.kernel))
        self.stages = min(self.stages, room // max(each, 1))
        if self.stages > 1:
            self.rings = first
            for buffer in sorted((x for x in ready if x not in first), key=lambda x: x.type.size):
                if (each + buffer.type.size) * self.stages + spare <= room:
                    self.rings, each = [*self.rings, buffer], each + buffer.type.size
            # An asynchronous matmul holds on to one more stage.
            choices = range(min(2 + any("asynchronous" in op.attrs for op in self.gemms), self.stages), self.stages + 1)
            loop, others = self.body.loop, sum(x.type.size for x in fixed)
            best = best_stages(self.kernel, choices, lambda count: others + each * int(min(count, iterations(loop))))
            self.is_cut = may_cut and best < self.stages and not in_bulk
            self.stages = best if self.is_cut else self.stages
        return "shared memory has no room for its stages"


def plans(kernel: Kernel, options: Options) -> dict[Op, Plan]:
    loops = [op for op in kernel.body.walk() if op.kind is ops.FOR and wants_loads_early(op)]
    accesses = Accesses(kernel) if loops else None
    return {loop: Plan(kernel, loop, options, accesses) for loop in loops if accesses}


@compiler_pass("pipeline", optional=True)
def plan_pipelines(kernel: Kernel, options: Options) -> Kernel:
    """Give a loop as many stages as it asks for and as fit, and mark each statement's stage and order."""
    found = {loop: plan for loop, plan in plans(kernel, options).items() if plan.rings}
    marks = defaultdict[Op, dict[str, Any]](dict)
    for loop, plan in found.items():
        marks[loop]["stages"] = plan.stages
        loads = {op for buffer in plan.rings for op in plan.body.writers[buffer]}
        for op, attrs in schedule(kernel, plan.body, loads, plan.stages).items():
            marks[op].update(attrs)

    class Marker(Rewriter):
        def visit(self, op: Op) -> Sequence[Value]:
            return self.copy(op, None, {**op.attrs, **marks[op]} if op in marks else None)

    marker = Marker(kernel)
    largest = max((plan.stages * sum(x.type.size for x in plan.rings) for plan in found.values()), default=0)
    if not any(plan.is_cut for plan in found.values()):
        return marker.run(ring_bytes=largest) if found else kernel
    marker.requirements = fills_the_gpu(kernel)
    return marker.run(ring_bytes=largest, resident_blocks=blocks_to_promise(kernel))
