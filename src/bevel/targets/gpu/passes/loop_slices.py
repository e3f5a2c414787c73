"""What a loop's loads depend on, and whether they may run before their iteration."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bevel.analysis.footprints import (
    Footprints,
    holds_loads_back,
    values_used,
    with_nested,
)
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Effect, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter, flows_into
from bevel.ir.types import I64
from bevel.passes.runner import Options
from bevel.targets.gpu.ops import COMMIT, WAIT
from bevel.targets.gpu.passes.aliasing import SHARES_ALLOCATION, Aliasing


@dataclass
class Slice:
    """A backward slice of a loop's body. With its own copies of `carried` and `state`, it can run by itself."""

    statements: set[Op] = field(default_factory=set)
    carried: set[Value] = field(default_factory=set)
    state: set[Value] = field(default_factory=set)  # the buffers that it writes, and that outlive an iteration

    @property
    def work(self) -> list[Op]:
        """Its ops at any depth. A branch stands in it only for the statements that it has chosen."""
        return [x for op in self.statements if op.kind is not ops.IF for x in with_nested(op)]


class LoopBody:
    """`paths` has the loop's statements, those under its branches too, each with the branches and arms round it."""

    def __init__(self, kernel: Kernel, loop: Op, options: Options) -> None:
        self.loop, self.footprints, self.aliasing = loop, Footprints(kernel), Aliasing(kernel, options)
        self.paths, self.writers = dict[Op, dict[Op, Region]](), defaultdict[Value, list[Op]](list)
        self._enter(loop.body, {})
        self.stores = self.footprints.of(loop).stores
        self.is_ordered = any(holds_loads_back(op) for op in loop.body.walk() if op.kind not in (COMMIT, WAIT))

    def _enter(self, region: Region, path: dict[Op, Region]) -> None:
        for op in region.ops:
            self.paths[op] = path
            if op.kind is ops.IF:
                for arm in op.regions:
                    self._enter(arm, {**path, op: arm})
            elif not op.is_pure:
                for buffer in {x for inner in with_nested(op) for x in ops.buffers_written(inner)}:
                    self.writers[buffer].append(op)

    def slice_of(self, wanted: Iterable[Op | Value], without: Iterable[Op] = ()) -> Slice:
        found, pending, seen = Slice(), list(wanted), set[Op | Value](without)
        filled = {x: x.buffer for x in pending if isinstance(x, Op) and x.kind in ops.COPIES_IN}
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            if isinstance(item, Op):
                found.statements.add(item)
                used = item.args if item.kind is ops.IF else values_used(item)
                pending += [*self.paths[item], *(x for x in used if x is not filled.get(item))]
                continue
            pending += self.writers.get(item, ())
            if item.op in self.paths:
                pending += [item.op, *((flows_into(item) or ()) if item.op.kind is ops.IF else ())]
            elif item in self.loop.carried:
                found.carried.add(item)
                pending.append(self.loop.body.yields[self.loop.carried.index(item)])
            elif self.writers.get(item):
                found.state.add(item)
        return found

    def obstacle(self, part: Slice) -> str | None:
        """Why it cannot run ahead of the rest."""
        inside = part.work
        if self.is_ordered:
            return "an atomic, an assertion or a volatile access in the loop must come first"
        if any(op.kind is ops.GEMM or op.effect & (Effect.WRITES | Effect.ORDERS) for op in inside) or any(
            op.kind in (ops.FOR, ops.WHILE) and op.effect & (Effect.READS_BUFFER | Effect.WRITES_BUFFER)
            for op in inside
        ):
            return "its address or its mask depends on a matmul, an atomic or an inner loop"
        roots = self.roots(part)
        if self.stores and (None in roots | self.stores or roots & self.stores):
            return "the loop may write to what it reads"
        return None if self.aliasing.are_apart(roots, self.stores) else SHARES_ALLOCATION

    def roots(self, part: Slice) -> set[Value | None]:
        return {x for op in part.statements if op.kind is not ops.IF for x in self.footprints.of(op).loads}

    def requirements(self, part: Slice) -> dict[Value, str]:
        return self.aliasing.requirements(self.roots(part), self.stores)

    def are_exclusive(self, one: Op, other: Op) -> bool:
        return any(self.paths[other].get(branch, arm) is not arm for branch, arm in self.paths[one].items())


class Slicer(Rewriter):
    """Copies a slice, at the point and with the values that another rewriter has before the loop."""

    def __init__(self, outer: Rewriter, body: LoopBody, part: Slice) -> None:
        super().__init__(outer.kernel, outer.b)
        self.body, self.part, self.outside = body, part, dict(outer.env)

    def iteration(self, values: Mapping[Value, Value]) -> list[Value]:
        """`values` has its counter, its carried values and the buffers that it loads. This gives what it carries on."""
        loop = self.body.loop
        self.env = {**self.outside, **{x: const(0, x.dtype) for x in loop.carried}, **values}
        self.visit_all(loop.body.ops)
        return [self[new] for old, new in zip(loop.carried, loop.body.yields) if old in self.part.carried]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC and op.result in self.env:
            return [self.env[op.result]]
        if op in self.part.statements or op not in self.body.paths:
            return self.copy(op, None, given(**{**op.attrs, "bulk": False}) if "bulk" in op.attrs else None)
        return [const(0, x.dtype) for x in op.results if not x.type.scope]


def has_iteration(counter: Expr, stop: Expr, step: Expr, later: Expr | int) -> Expr:
    """Whether the loop makes the iteration that comes so many after this one. Nothing here can wrap."""
    room, runs = stop - counter, (counter < stop) & (step > 0)
    if isinstance(later, int) and isinstance(step.value, Const) and 0 <= later * step.value.number < 1 << 31:
        return runs & (step * later).below(room)
    count = step.like(later) if isinstance(later, int) else later
    return runs & (count.to(I64) * step.to(I64)).below(room.to(I64, unsigned=True))
