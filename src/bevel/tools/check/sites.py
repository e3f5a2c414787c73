"""The places in a kernel that `check` watches, and which of its atomics may order programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bevel.analysis.footprints import Footprints, with_nested
from bevel.errors import Location
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import flows_into, reachable
from bevel.ir.types import Shape
from bevel.tools.check.records import Action, Trait


@dataclass(frozen=True)
class Site:
    """An access, a branch, a promise, or an op where a taint may begin."""

    op: str
    loc: Location | None
    shape: Shape = ()
    action: Action | None = None
    size: int = 0  # of an element, in bytes
    arguments: tuple[int, ...] | None = None  # that its pointer may derive from; None if it may be any address
    buffer: tuple[str, Shape] | None = None  # the name and the shape, for an on-chip buffer
    unmasked: tuple[int, ...] = ()  # the axes of a tile along which no mask changes
    loop_rank: int = 0  # of the parallel loop that it is in
    traits: Trait = Trait(0)  # noqa: RUF009
    note: str = ""
    numbers: tuple[int, ...] = ()  # of a promise


def action_of(op: Op) -> Action:
    if op.kind in (ops.STORE, ops.PUT):
        return Action.WRITE
    if "volatile" in op.attrs or op.attrs.get("combine") == "read":
        return Action.POLL
    return Action.READ if op.kind in (ops.LOAD, ops.GET) else Action.ATOMIC


def waits(op: Op) -> bool:
    """Whether this is a loop that looks for another program's write. Barriers and promises alone make no such loop."""
    accesses = (x for x in with_nested(op) if x.kind in ops.ACCESSES)
    return ops.may_wait(op) and any(action_of(x) in (Action.ATOMIC, Action.POLL) for x in accesses)


def _does(op: Op, order: str) -> bool:
    """Whether other programs see this access as an `acquire` or a `release`. A volatile load is taken to acquire."""
    return op.attrs.get("order", order) in (order, "acq_rel") and op.attrs.get("scope") != "cta"


class Synchronisation:
    """An atomic *acquires* if its `sem` and `scope` say so, and its result steers the program."""

    def __init__(self, kernel: Kernel, footprints: Footprints) -> None:
        everything, steering = list(kernel.body.walk()), _steering(kernel)
        accesses = [op for op in everything if op.kind in ops.ACCESSES]
        atomics = [op for op in accesses if action_of(op) in (Action.ATOMIC, Action.POLL)]
        self.steers = {op for op in atomics if op.result in steering}
        self.acquires = {op for op in self.steers if _does(op, "acquire")}
        self.has_weak_atomics = self.steers != self.acquires or any(op.attrs.get("scope") == "cta" for op in atomics)
        self.waits = any(map(waits, everything))
        flags = {root for op in self.acquires for root in footprints.roots(op.pointer)}
        spun_on = (op for loop in everything if waits(loop) for op in with_nested(loop) if op in self.acquires)
        locks = {root for op in spun_on for root in footprints.roots(op.pointer)}
        self.releases = {
            op
            for op in accesses
            if (action_of(op) is Action.ATOMIC and _does(op, "release") and flags & footprints.roots(op.pointer))
            or (op.kind is ops.STORE and not op.shape and locks & footprints.roots(op.pointer))  # a plain unlock
        }

    def __bool__(self) -> bool:
        return bool(self.acquires or self.waits)


def _steering(kernel: Kernel) -> set[Value]:
    """The values that some branch, loop or mask depends on."""
    deciding: list[Value] = []
    written: dict[Value, list[Value]] = {}
    for op in kernel.body.walk():
        deciding += op.many("mask")
        if op.kind is ops.WHILE:
            deciding.append(op.regions[0].yields[0])
        elif op.kind in ops.CONTROL:
            deciding += op.bounds if op.kind is ops.FOR else [op.condition]
        for buffer in ops.buffers_written(op):
            written.setdefault(buffer, []).extend(op.operands)

    def sources_of(value: Value) -> Sequence[Value]:
        operands = value.op.operands if value.op and value.op.kind not in ops.ACCESSES else ()
        return flows_into(value) or written.get(value) or operands

    return reachable(deciding, sources_of)


def contested_buffers(loop: Op) -> set[Value]:
    """The buffers for which one iteration of a parallel loop might write what another touches."""
    inside = [op for op in with_nested(loop) if op.kind in ops.ELEMENT_OPS]
    places: dict[Value, set[tuple[Value, ...]]] = {}
    for op in inside:
        places.setdefault(op.buffer, set()).add(op.indices)
    written = {op.buffer for op in inside if op.kind is ops.PUT and op.buffer.type.scope != "thread"}
    own = set(loop.body.params)
    return {buffer for buffer in written if len(places[buffer]) > 1 or not all(map(own.issubset, places[buffer]))}
