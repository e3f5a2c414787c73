"""What each statement of instruction-level IR reads and writes, and on which pipe."""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from bevel.analysis.footprints import Footprints, Root
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value
from bevel.targets.ascend.instructions import core_regions, operands_of, stages_of
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.machine import Pipe
from bevel.targets.ascend.ops import INSTRUCTION, VECTOR_FUNCTION

_PAGE = 1024  # bytes
_PLAIN = (ops.GET, ops.PUT, ops.LOAD, ops.ALLOC, VECTOR_FUNCTION, *ops.CONTROL)


class Order(enum.Flag):
    """What holds a statement in its place, besides its accesses."""

    CROSS_CORE = enum.auto()  # it is a flag between cores, or an access that those flags look after
    WAITS = enum.auto()  # for the other core
    SENDS = enum.auto()  # a tile to it
    ATOMIC = enum.auto()  # it changes what stores do
    FENCE = enum.auto()  # nothing may pass it


class Apart(enum.Enum):
    """Of which loop it is known that no two iterations make an access to the same bytes."""

    NONE = enum.auto()
    ROUND_IT = enum.auto()  # the innermost loop round the statement
    ITSELF = enum.auto()  # the statement, which is a loop

    __hash__ = object.__hash__  # the default hashes the name, in Python


class Access(NamedTuple):
    pipe: Pipe
    place: Root  # a buffer, a part of the workspace, or the argument that a pointer derives from
    is_write: bool
    is_in_order: bool = False
    apart: Apart = Apart.NONE

    @property
    def is_global(self) -> bool:
        return self.place is None or not self.place.type.scope


_Likes = tuple[Access, list[int]]  # and the positions at which its like is made
_FROM_OUTSIDE = {Apart.ROUND_IT: Apart.ITSELF, Apart.ITSELF: Apart.NONE}


class Dependences:
    def __init__(self, kernel: Kernel, apart: Container[Op] = ()) -> None:
        """`apart` has the copies that are yet to get that attribute."""
        self.apart = apart
        self.footprints, self.is_separate = Footprints(kernel), "separate" in kernel.attrs
        self.kernel, self.arguments = kernel, frozenset(kernel.params)
        self._accesses: dict[Op, tuple[Access, ...]] = {}
        self._orders: dict[Op, Order] = {}
        self._span = functools.cache(_span)

    def __getitem__(self, op: Op) -> tuple[Access, ...]:
        if op not in self._accesses:
            inside = (x for region in op.regions for inner in region.ops if not inner.is_pure for x in self[inner])
            if op.kind in (ops.FOR, ops.WHILE):
                inside = (x if x.apart is Apart.NONE else x._replace(apart=_FROM_OUTSIDE[x.apart]) for x in inside)
            self._accesses[op] = tuple(dict.fromkeys([*self._own(op), *inside]))
        return self._accesses[op]

    def _own(self, op: Op) -> Iterator[Access]:
        if op.kind in (ops.GET, ops.PUT):
            yield Access(Pipe.S, op.buffer, op.kind is ops.PUT, True)
        for letter, value, _ in operands_of(op) if op.kind is INSTRUCTION else ():
            pipe = TABLE[op.attrs["name"]].pipe
            if pipe is Pipe.FIX and value.type.scope == "ub":  # another core's, which cross-core flags look after
                continue
            if letter in "rwx":
                yield Access(pipe, value, letter != "r", "in_order" in op.attrs)
            elif letter in "RW" and "private" not in op.attrs:
                apart = Apart.ROUND_IT if "apart" in op.attrs or op in self.apart else Apart.NONE
                yield from (Access(pipe, root, letter == "W", False, apart) for root in self.footprints.roots(value))

    @functools.cached_property
    def _written(self) -> set[Root]:
        return {x.place for op in self.kernel.body.ops for x in self[op] if x.is_global and x.is_write}

    def is_read_only(self, root: Root) -> bool:
        return self.is_separate and root in self.arguments and self._written.isdisjoint([root, None])

    @functools.cached_property
    def _on_both_cores(self) -> set[Value]:
        if len(cores := core_regions(self.kernel)) == 1:
            return set()
        one, *others = ({x for op in core.walk() for x in op.args if x.type.scope} for core in cores)
        return one.intersection(*others)

    def order(self, op: Op) -> Order:
        if op not in self._orders:
            inside = {self.order(x) for region in op.regions for x in region.ops if not x.is_pure}
            self._orders[op] = functools.reduce(Order.__or__, inside, self._own_order(op))
        return self._orders[op]

    def _own_order(self, op: Op) -> Order:
        if "private" in op.attrs and TABLE[op.attrs["name"]].pipe is not Pipe.MTE2:
            return Order.CROSS_CORE | Order.SENDS
        if "private" in op.attrs or not self._on_both_cores.isdisjoint(op.args):
            return Order.CROSS_CORE
        if op.kind is not INSTRUCTION:
            return Order(0) if op.kind in _PLAIN and "volatile" not in op.attrs else Order.FENCE
        if (name := op.attrs["name"]).startswith("CrossCore"):
            return Order.CROSS_CORE | Order.WAITS if "Wait" in name else Order.CROSS_CORE
        if name in ("SetAtomic", "DisableDmaAtomic"):
            return Order.ATOMIC
        return Order.FENCE if TABLE[name].pipe is Pipe.S else Order(0)

    def conflict(self, x: Access, y: Access) -> bool:
        mine, theirs = x.place, y.place
        if not (x.is_write or y.is_write):
            return False
        scope, other_scope = mine and mine.type.scope, theirs and theirs.type.scope
        if scope != other_scope:
            return False
        if mine is theirs or mine is None or theirs is None:
            return True
        if not scope:
            return not self.is_separate
        one, other = self._span(mine), self._span(theirs)
        return one.start < other.stop and other.start < one.stop and bool(one and other)


class AccessIndex:
    """The statements that make each access, so that an access meets only those that it might conflict with."""

    def __init__(self) -> None:
        self._likes: dict[Hashable, _Likes] = {}
        self._in_room: dict[Hashable, list[_Likes]] = {}  # by a buffer's bytes, or else by its place
        self._on_page = defaultdict[Hashable, list[Hashable]](list)
        self._room, self._near = functools.cache(_room), dict[Hashable, list[_Likes]]()

    def add(self, position: int, access: Access, tag: Hashable = None) -> None:
        """Positions must rise. Accesses with one tag that differ only in which buffer has the bytes are kept as one."""
        room, pages = self._room(access.place)
        key = access.pipe, access[2:], room or access.place, tag
        if key not in self._likes:
            if room not in self._in_room:
                self._in_room[room] = []
                for page in pages:
                    self._on_page[page].append(room)
            self._in_room[room].append(self._likes.setdefault(key, (access, [])))
        self._likes[key][1].append(position)

    def near(self, access: Access) -> list[_Likes]:
        """Only once all have been added."""
        room, pages = self._room(access.place)
        if room not in self._near:
            rooms = dict.fromkeys(x for page in pages for x in self._on_page.get(page, ()))
            self._near[room] = [x for other in rooms for x in self._in_room[other]]
        return self._near[room]


def _room(place: Root) -> tuple[Hashable, Sequence[Hashable]]:
    """And the pages that it lies on. All of GM is None."""
    if place is None or not (scope := place.type.scope):
        return None, [None]
    if not (span := _span(place)):
        return place, [place]
    return (scope, span), [(scope, page) for page in range(span.start // _PAGE, (span.stop - 1) // _PAGE + 1)]


def _span(buffer: Value) -> range:
    start = buffer.op.attrs.get("offset") if buffer.op else None
    return range(0) if start is None else range(start, start + buffer.type.size * stages_of(buffer))
