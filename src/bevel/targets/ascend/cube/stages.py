"""Software pipelining between the cores, so that the cube core and the vector cores do not take turns.

In attention the cube core makes the scores, the vector core their softmax, the cube core its product with the values,
and the vector core adds that up. The last two are a second stage. While it runs for one iteration, the first stage runs
for the next, so each core has work whose inputs are there already.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

from bevel.analysis.footprints import Footprint, Footprints, is_scratch, values_used, with_nested
from bevel.analysis.run_ahead import RunAhead
from bevel.analysis.uses import is_statement
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import Rewriter, reachable, rewrite
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.loops import is_on_cube
from bevel.targets.ascend.machine import chip_of
from bevel.targets.ascend.ops import CORE_STAGE
from bevel.targets.ascend.passes.legalise import ReadOnly
from bevel.targets.ascend.workspace import CHANNELS, SLOTS

_LAST_STAGE, _MOST_STATEMENTS = 2, 400
_HANDED_SHARE = 4  # at most a part of UB in this many passes from stage to stage


@compiler_pass("pipeline", optional=True)
def overlap_cores(kernel: Kernel, options: Options) -> Kernel:
    """Cut a loop into stages wherever the vector core hands the cube core a tile, unless a recurrence ties the two.

    A tile that a later stage reads is copied to a buffer of that stage's own. `split_cores` runs the stages skewed.
    """
    plans = {loop: x for loop, x in stage_plans(kernel, options).items() if isinstance(x, Stages)}
    return rewrite(kernel, lambda r, op: plans[op].emit(r) if op in plans else None) if plans else kernel


def _cores_of(top: Op) -> set[bool]:
    """True for the cube core, and False for the vector core."""
    return {is_on_cube(op) for op in with_nested(top) if any(x.type.scope for x in op.args)}


def stage_plans(kernel: Kernel, options: Options) -> dict[Op, Stages | str]:
    """For each innermost loop that has work for both cores: its stages, or why it has none."""
    loops = [op for op in kernel.body.walk() if op.kind is ops.FOR and len(_cores_of(op)) == 2]
    found: dict[Op, Stages | str] = {}
    for loop in (x for x in loops if set(loops).isdisjoint(x.body.walk())):
        if (loop.attrs.get("stages") or kernel.attrs.get("stages")) == 1 or "auto_schedule" in options.disabled:
            found[loop] = "the settings ask for one stage"
        elif loop.inits or any(len(_cores_of(x)) == 2 for x in loop.body.ops) or len(loop.body.ops) > _MOST_STATEMENTS:
            found[loop] = "it carries scalars, has matmuls under a branch, or is very long"
        elif (stages := Stages(kernel, loop)).is_needed:
            found[loop] = stages.obstacle() or stages
    return found


class Stages:
    def __init__(self, kernel: Kernel, loop: Op) -> None:
        self.kernel, self.loop, ahead, is_read_only = kernel, loop, RunAhead(kernel), ReadOnly(kernel)
        footprints = Footprints(kernel)
        whole = footprints.of(loop)

        def is_unchanged(load: Op) -> bool:
            return is_read_only(load.pointer) or (all(map(is_scratch, whole.stores)) and not whole.is_ordered)

        self.lookups: list[Op] = []  # each stage repeats these for itself, as it does the pure ops
        self.work: list[Op] = []
        for op in filter(is_statement, loop.body.ops):
            loads = ahead.loads_needed(op, op.results) if op.kind is ops.LOAD else None
            is_free = (
                loads and all(map(is_unchanged, loads)) and all(x.op not in self.work for x in self.scalars_for(op))
            )
            (self.lookups if is_free else self.work).append(op)
        self.footprints = {op: footprints.of(op) for op in self.work}
        self.on_cube = {op for op in self.work if True in _cores_of(op)}
        self.own = {op.result for op in loop.body.ops if op.kind is ops.ALLOC}
        self.later = defaultdict[Op, set[Op]](set)  # the statements whose stage is no earlier
        self.sent: list[tuple[Op, Op]] = []  # from the vector core to the cube core
        inputs = {op: self.scalars_for(op) for op in self.work}
        for one, other in itertools.combinations(self.work, 2):
            self.order(one, other, not inputs[other].isdisjoint(one.results))
        self.stage = self.assigned()

    def scalars_for(self, top: Op) -> set[Value]:
        inside = set(self.loop.body.ops)
        return reachable(values_used(top), lambda x: x.op.operands if x.op in inside and x.op and x.op.is_pure else ())

    def order(self, one: Op, other: Op, uses_result: bool) -> None:
        """What outlives an iteration, or cannot be copied, ties two statements to one stage."""
        x, y = self.footprints[one], self.footprints[other]
        buffers, roots = x.shared_buffers(y), x.conflicting_roots(y)
        is_tied = uses_result or any(z not in self.own or z.type.scope in ("l1", "l0c") for z in buffers)
        is_tied |= any(not is_scratch(p) and (p is q or "separate" not in self.kernel.attrs) for p, q in roots)
        is_tied |= self.fences(one, y, other) or self.fences(other, x, one)
        if is_sent := any(is_scratch(p) for p, _ in roots):
            self.sent += [(one, other)] * (other in self.on_cube)
        if is_tied or buffers or is_sent:
            self.later[one].add(other)
        if is_tied:
            self.later[other].add(one)

    def fences(self, op: Op, theirs: Footprint, other: Op) -> bool:
        """No load waits for atomics whose old values nobody sees. The cube core loads only what nothing writes."""
        touched = theirs.stores | (set() if op.kind is ops.ATOMIC_OUT else theirs.loads)
        is_seen = theirs.is_ordered or (other not in self.on_cube and not all(map(is_scratch, touched)))
        return self.footprints[op].is_ordered and is_seen

    def after(self, op: Op) -> set[Op]:
        found, pending = {op}, [op]
        while pending:
            pending += (new := self.later[pending.pop()] - found)
            found |= new
        return found

    def assigned(self) -> dict[Op, int]:
        stage, steps = (
            dict.fromkeys(self.work, 0),
            [(x, after) for x, y in self.sent if x not in (after := self.after(y))],
        )
        for _, (sender, followers) in itertools.product(range(_LAST_STAGE), steps):
            stage |= {x: max(stage[x], min(stage[sender] + 1, _LAST_STAGE)) for x in followers}
        for sender, receiver in self.sent:  # any earlier, and it would wait for a slot that this step has yet to free
            stage |= {x: max(stage[x], stage[receiver] - (SLOTS - 1)) for x in self.after(sender)}
        for op in reversed(self.work):  # what makes more than it takes, as a load does, waits until it is needed
            own = self.footprints[op]
            if self.later[op] and self.size(own.writes) > self.size(own.reads) and not any(map(is_scratch, own.loads)):
                stage[op] = min(stage[x] for x in self.later[op])
        return stage

    def size(self, buffers: set[Value]) -> int:
        return sum(x.type.size for x in buffers & self.own)

    def spans(self) -> dict[Value, range]:
        """The stages through which each of the loop's own buffers lives."""
        stages = defaultdict[Value, list[int]](list)
        for op, own in self.footprints.items():
            for buffer in (own.reads | own.writes) & self.own:
                stages[buffer].append(self.stage[op])
        return {x: range(min(stages[x]), max(stages[x]) + 1) for x in sorted(stages, key=lambda x: x.serial)}

    @property
    def is_needed(self) -> bool:
        """Whether a core waits for the other, and later gives it something to do."""
        return any(
            (x in self.on_cube) != (y in self.on_cube) and self.cycles_through(x, y)
            for x in self.work
            for y in self.later[x]
        )

    def cycles_through(self, sender: Op, receiver: Op) -> bool:
        return any((x in self.on_cube) == (sender in self.on_cube) for x in self.after(receiver))

    def obstacle(self) -> str | None:
        crossing = {x for x, y in self.sent if self.stage[x] != self.stage[y]}
        if not crossing:
            return "each iteration's matmuls need what the one before made"
        handed = sum(x.type.size * (len(span) - 1) for x, span in self.spans().items())
        if len(crossing) > CHANNELS or handed * _HANDED_SHARE > chip_of(self.kernel).spaces["ub"].bytes:
            return "too much would pass from stage to stage"
        return None

    def emit(self, r: Rewriter) -> Sequence[Value]:
        b, loop, spans = r.b, self.loop, self.spans()
        copies = {(x, k): b.alloc_like(x) for x, span in spans.items() if span[1:] for k in span}

        def run(stage: int) -> None:
            r.env.update({x: copy for (x, k), copy in copies.items() if k == stage})
            own = {x.op for x, span in spans.items() if span == range(stage, stage + 1)}
            r.visit_all(x for x in loop.body.ops if x in own or x in self.lookups or self.stage.get(x) == stage)

        def hand_over(stage: int) -> None:
            for buffer in (x for x, k in copies if k == stage and (x, k + 1) in copies):
                b.loc = buffer.op.loc if buffer.op else None
                b.emit(ops.COPY, [copies[buffer, stage + 1], copies[buffer, stage]], {"shape": buffer.shape})

        def iteration(counter: Value) -> None:
            r.env[loop.counter] = counter
            for stage, body in itertools.product(range(max(self.stage.values()) + 1), (run, hand_over)):
                region = b.region([], functools.partial(body, stage), is_loop=True)
                b.emit(CORE_STAGE, (), given(stage=stage, hands_over=body is hand_over), regions=[region])

        return b.emit(ops.FOR, r.each(loop.args), loop.attrs, regions=[b.region([loop.counter.type], iteration, True)])
