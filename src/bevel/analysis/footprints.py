"""What memory an op may touch: which buffers, and which arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Const, Effect, Kernel, Op, Value
from bevel.ir.rewrite import flows_into, reachable
from bevel.ir.types import I8, Shape, Type

NO_OVERLAP = "no-overlap"
Root = Value | None  # the argument that a pointer derives from, or None for one that was loaded or made from an integer


@functools.cache
def scratch_root(part: int) -> Value:
    """A part of the scratch memory is as private as a buffer, so its root is one."""
    return Value(Type(I8, (1,), "gm"))


def is_scratch(root: Root) -> bool:
    return root is not None and bool(root.type.scope)


@dataclass
class Footprint:
    reads: set[Value] = field(default_factory=set)  # buffers
    writes: set[Value] = field(default_factory=set)
    loads: set[Root] = field(default_factory=set)
    stores: set[Root] = field(default_factory=set)
    is_ordered: bool = False

    def add(self, other: Footprint) -> None:
        self.reads |= other.reads
        self.writes |= other.writes
        self.loads |= other.loads
        self.stores |= other.stores
        self.is_ordered |= other.is_ordered

    @property
    def is_private(self) -> bool:
        return not (self.loads or self.stores or self.is_ordered)

    def shared_buffers(self, other: Footprint) -> set[Value]:
        """The buffers for which the order of the two matters."""
        return (self.writes & other.reads) | (self.writes & other.writes) | (self.reads & other.writes)

    def conflicting_roots(self, other: Footprint) -> set[tuple[Root, Root]]:
        """The pairs of arguments for which the order of the two matters, if the arguments alias."""
        pairs = {(mine, theirs) for mine in self.stores for theirs in other.loads | other.stores}
        pairs |= {(mine, theirs) for mine in self.loads for theirs in other.stores}
        return {(x, y) for x, y in pairs if x is y or not (is_scratch(x) or is_scratch(y))}

    def may_alias(self, other: Footprint, is_separate: bool) -> bool:
        """Whether the order of their accesses matters. `is_separate` says that no written argument overlaps another."""
        return any(x is y or None in (x, y) or not is_separate for x, y in self.conflicting_roots(other))


class Footprints:
    def __init__(self, kernel: Kernel) -> None:
        self.params = set(kernel.params)
        self._roots: dict[Value, frozenset[Root]] = {}

    def roots(self, pointer: Value) -> frozenset[Root]:
        def sources(value: Value) -> Sequence[Value]:
            operands = value.op.args if value.op and value.op.is_pure else ()
            return () if value in self._roots else flows_into(value) or [x for x in operands if x.dtype.is_pointer]

        ends = [x for x in reachable([pointer], sources) if not sources(x)]
        found = frozenset(root for x in ends for root in self._roots.get(x, [self._root_at(x)]))
        return self._roots.setdefault(pointer, found)

    def _root_at(self, end: Value) -> Root:
        if (scratch := end.defined_by(ops.SCRATCH)) and "part" in scratch.attrs:
            return scratch_root(scratch.attrs["part"])
        return end if end in self.params else None

    def of(self, top: Op) -> Footprint:
        footprint = Footprint(is_ordered=Effect.ORDERS in top.effect)
        for op in with_nested(top):
            if op.is_pure:
                continue
            footprint.reads.update(ops.buffers_read(op))
            footprint.writes.update(ops.buffers_written(op))
            for effect, roots in ((Effect.READS, footprint.loads), (Effect.WRITES, footprint.stores)):
                if effect in op.kind.effect:
                    pointers = [] if op.kind in (ops.OPAQUE, ops.CALL) else [ops.pointer_of(op), *op.many("unless")[1:]]
                    roots.update(*map(self.roots, pointers) if pointers else [[None]])
        return footprint


def whole_footprint(kernel: Kernel) -> Footprint:
    """Of a program. The tests of a launch's assumptions are no part of one."""
    footprints, whole = Footprints(kernel), Footprint()
    for op in kernel.body.ops:
        if op.kind is not ops.REQUIRE:
            whole.add(footprints.of(op))
    if "written" in kernel.attrs:  # its accesses are a target's instructions, so its front end has listed them
        whole.loads |= {x for x in kernel.params if x.dtype.is_pointer}
        whole.stores |= {kernel.params[k] for k in kernel.attrs["written"]}
    return whole


def orders_accesses(sequence: Iterable[Op]) -> bool:
    return any(Effect.ORDERS in op.effect and op.kind is not ops.REQUIRE for op in sequence)


def holds_loads_back(op: Op) -> bool:
    """Whether later loads must wait for this op itself, even those of memory that the program does not write.

    An atomic that does not acquire cannot, and neither can a tile of them whose old values nobody sees.
    """
    if op.kind is ops.ATOMIC:
        return op.attrs.get("order", "acq_rel") in ("acquire", "acq_rel")
    return Effect.ORDERS in op.effect and not op.regions and op.kind not in (ops.REQUIRE, ops.BARRIER)


def with_nested(op: Op) -> Iterable[Op]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


def values_used(top: Op) -> list[Value]:
    """Each use by this op, or anywhere inside it."""
    return [x for op in with_nested(top) for x in (*op.operands, *(y for region in op.regions for y in region.yields))]


def do_not_overlap(b: Builder, one: Value, other: Value) -> Value:
    """A test, for the launch, that two pointer arguments lie in separate allocations."""
    one, other = sorted((one, other), key=lambda value: value.serial)
    (start, end), (other_start, other_end) = b.emit(ops.STORAGE, [one]), b.emit(ops.STORAGE, [other])
    return b(ops.OR, b(ops.LE, end, other_start), b(ops.LE, other_end, start))


def lanes_are_distinct(pointer: Value, strides: Sequence[Value], shape: Shape) -> bool:
    """Whether constant strides show that no two elements of an access share an address."""
    steps = [(stride, extent) for stride, extent in zip(strides, shape) if extent != 1]
    known = sorted((abs(stride.number), extent) for stride, extent in steps if isinstance(stride, Const))
    reach = 0
    for stride, extent in known:
        if stride <= reach:
            return False
        reach += stride * (extent - 1)
    return not pointer.shape and len(strides) == len(shape) and len(known) == len(steps) and reach < 1 << 60
