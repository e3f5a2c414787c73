"""What a run-time block does to Python's state, and the value that each changed place has once paths join."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from bevel.errors import BevelError, Location
from bevel.frontends.tile.operations.declarations import alloc_var
from bevel.frontends.tile.tracer.scope import UNBOUND, Lost, Maybe, Mentions, Scope
from bevel.frontends.tile.tracer.state import Contents, Holder, Locals, Reach, changed_keys, is_same
from bevel.frontends.tile.values.buffers import Buffer, Slice, Variable
from bevel.frontends.tile.values.scalars import (
    BOOL,
    FLOAT32,
    HANDLE,
    Number,
    Scalar,
    cast,
    dtype,
    holds_exactly,
    plain,
    scalar,
    select,
)
from bevel.frontends.tile.values.tracing import Outside, current

Place = tuple[Holder, Any]
Snapshot = dict[Holder, Contents]
RESULT = "<result>"  # what a function returns; nothing reads it on a path that has not set it


class Unmergeable(Exception):
    pass


def is_number(value: Any) -> bool:
    return isinstance(value, Number | numbers.Real | np.bool_) and not isinstance(value, Lost)


def joined_type(x: Any, y: Any) -> dtype:
    """The type that keeps the values of both numbers. A literal takes the other's type if it fits."""
    one, other = (number.dtype if isinstance(number, Number) else scalar(number).dtype for number in (x, y))
    if one is other:
        return one
    for number, own, type in ((x, one, other), (y, other, one)):
        if not isinstance(number, Number) and (type is not BOOL or own is BOOL) and holds_exactly(type, number):
            return type
    if HANDLE in (one, other) or one.is_opaque or other.is_opaque:
        raise Unmergeable
    (narrow, number), (wide, _) = sorted(
        ((one, x), (other, y)), key=lambda pair: (pair[0].ir.is_float, pair[0].ir.bits, pair[0].is_unsigned)
    )
    if wide.ir.is_float:
        return wide if wide.bits >= 32 or narrow is BOOL else FLOAT32
    if narrow.is_unsigned or not wide.is_unsigned:
        return wide
    if isinstance(number, Scalar) and current().bounds[number.value].lo >= 0:
        return wide
    if wide.bits == 64:
        raise Unmergeable
    return dtype(f"int{2 * wide.bits}")


def _parts(value: Any) -> Contents | None:
    if isinstance(value, tuple) or type(value) is list:
        return dict(enumerate(value))
    if type(value) is dict:
        return value
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))
    is_users = not type(value).__module__.startswith("bevel.")
    return getattr(value, "__dict__", None) if is_record and is_users else None


def _with_parts(value: Any, parts: Contents) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    if isinstance(value, list | dict):
        return list(parts.values()) if isinstance(value, list) else parts
    vars(made := copy.copy(value)).update(parts)
    return made


class Trees:
    """Takes tuples, lists, dicts and records apart. One that two places share keeps its identity, so it is a leaf."""

    def __init__(self, *snapshots: Snapshot) -> None:
        self.snapshots = snapshots

    @functools.cached_property
    def _shared(self) -> set[int]:
        shared = set()
        for snapshot in self.snapshots:
            counts, owners = Counter[int](), {id(getattr(holder, "of", holder.owner)) for holder in snapshot}
            pending = [value for contents in snapshot.values() for value in contents.values()]
            while pending:
                if (parts := _parts(value := pending.pop())) is not None:
                    counts[id(value)] += 1
                    if isinstance(value, tuple) or (counts[id(value)] == 1 and id(value) not in owners):
                        pending += parts.values()
            shared |= {key for key, count in counts.items() if count > 1}
        return shared

    def map(self, leaf: Callable[..., Any], *trees: Any) -> Any:
        """Apply `leaf` to the leaves at each position of trees that have one structure."""
        parts = [found for tree in trees if (found := _parts(tree)) is not None]
        are_alike = len(parts) == len(trees) and all(
            type(tree) is type(trees[0]) and list(found) == list(parts[0]) for tree, found in zip(trees, parts)
        )
        if not are_alike or any(not isinstance(tree, tuple) and id(tree) in self._shared for tree in trees):
            return leaf(*trees)
        return _with_parts(trees[0], {key: self.map(leaf, *(found[key] for found in parts)) for key in parts[0]})

    def leaves(self, tree: Any) -> list[Any]:
        found: list[Any] = []
        self.map(found.append, tree)
        return found


class Block:
    """The state that a run-time block can reach, as it was before the block."""

    def __init__(self, scope: Scope, mentions: Mentions, *roots: Any) -> None:
        reach = Reach()
        reach.at_home_in(scope)
        reach.add_code(mentions, scope)
        reach.add(roots, "")
        self.holders, self.scope, self.loc = reach.finished(), scope, current().loc
        self.calls_macros = any(type(value).__name__ == "Macro" for value in reach.seen.values())
        self.before = self.snapshot()
        self.locs: dict[Place, Location | None] = {}  # of the statement that first changed each place

    def snapshot(self) -> Snapshot:
        return {holder: holder.read() for holder in self.holders}

    def changes(self, before: Snapshot, after: Snapshot) -> list[Place]:
        """The changed places. Those inside a container come before the place that holds it."""
        return [(x, key) for x in reversed(self.holders) for key in changed_keys(before[x], after[x])]

    @contextlib.contextmanager
    def noting_lines(self) -> Iterator[None]:
        trace, began = current(), self.snapshot()

        def note() -> None:
            for holder in self.holders:
                if not isinstance(holder, Locals):
                    for key in changed_keys(began[holder], holder.read()):
                        self.locs.setdefault((holder, key), trace.loc)

        outer, trace.after_statement = trace.after_statement, note
        try:
            yield
        finally:
            trace.after_statement = outer
            trace.at(self.loc)

    @property
    def can_restore(self) -> bool:
        return not any(holder.is_opaque for holder, _ in self.changes(self.before, self.snapshot()))

    def restore(self, snapshot: Snapshot | None = None) -> None:
        for holder, contents in (self.before if snapshot is None else snapshot).items():
            now = holder.read()
            # Restore the same objects, not equal ones: a loop detects a read of a carried value by its identity.
            is_intact = list(contents) == list(now) and all(map(operator.is_, contents.values(), now.values()))
            if not holder.is_opaque and not is_intact:
                holder.write(contents)

    def update(self, values: Mapping[Place, Any]) -> None:
        by_holder: dict[Holder, Contents] = {}
        for (holder, key), value in values.items():
            by_holder.setdefault(holder, {})[key] = value
        for holder, new in by_holder.items():
            holder.write(
                {key: value for key, value in (holder.read() | new).items() if value is not UNBOUND or key is None}
            )

    def loc_of(self, place: Place) -> Location | None:
        holder, key = place
        return (holder.owner.locs.get(key) if isinstance(holder, Locals) else self.locs.get(place)) or self.loc

    def refusal(self, place: Place) -> BevelError:
        holder, key = place
        is_resized = key not in self.before[holder] or key not in holder.read()
        name = holder.label if is_resized and holder.label else holder.spelled(key)
        message = f"`{name}` is changed in a run-time branch or loop, in a way that only Python could carry out"
        hint = "numbers may change there; keep anything else fixed, or unroll the loop with `tuple(range(n))`"
        return BevelError("run-time-state", message, self.loc_of(place), hint)

    def lost(self, place: Place, why: str, hint: str, *values: Any) -> Lost:
        """What a place holds if its values cannot be merged. An item or an attribute may be lost only if it is a
        number, since Python could test its type without the tracer seeing that."""
        holder, key = place
        if not isinstance(holder, Locals) and not all(isinstance(x, Lost) or is_number(x) for x in values):
            raise self.refusal(place)
        name, loc = "the result" if key == RESULT else f"`{holder.spelled(key)}`", self.loc_of(place)
        return Lost(f"{name} was assigned on line {loc.line if loc else '?'}, {why}", hint)


class Inside:
    """Marks a buffer that ends with the block that allocated it."""


def exported(value: Any, outside: Outside) -> Any:
    """A leaf as the code after the block can use it: itself, or a variable that it has been written to."""
    if isinstance(value, Variable) and is_visible(value, outside):
        return value
    if isinstance(value, Number) and not isinstance(value, Lost):
        read = value.read()
        if outside.sees(read.value):
            return read
        variable = variable_for(read.dtype, 0, outside)
        variable.write(read)
        return variable
    return value if is_visible(value, outside) else Inside()


def is_visible(value: Any, outside: Outside) -> bool:
    parts: Iterable[Any] = ()
    if isinstance(value, Scalar):
        return outside.sees(value.value)
    if isinstance(value, Buffer):
        return outside.sees(value.storage) and all(is_visible(x, outside) for x in (*value.shape, *value.strides))
    if isinstance(value, Slice):
        parts = (value.buffer, *value.starts, *value.extents)
    elif isinstance(value, Variable):
        parts = (value.buffer, *value.indices)
    return all(is_visible(part, outside) for part in parts)


class Carried(Variable):
    """A variable that stands in for a Python value."""


def variable_for(type: dtype, first: Any, outside: Outside) -> Carried:
    with outside.building():
        return Carried(alloc_var("int64" if type is HANDLE else type, first).buffer, ())


def imported(value: Any) -> Any:
    if isinstance(value, Inside):
        raise Unmergeable
    return plain(value.read()) if isinstance(value, Carried | Scalar) else value


def chosen(flag: Scalar, x: Any, y: Any) -> Any:
    if is_same(x, y):
        return imported(x)
    if not (is_number(x) and is_number(y)):
        raise Unmergeable
    x, y = imported(x), imported(y)
    type = joined_type(x, y)
    return plain(select(flag, cast(x, type), cast(y, type)))


def partly_bound(value: Any, trees: Trees) -> Maybe:
    """Where a name is unbound Python would raise, so a compile-time value can stand on every path."""
    inner = value.value if isinstance(value, Maybe) else value
    if any(isinstance(leaf, Number | Inside) for leaf in trees.leaves(inner)):
        raise Unmergeable
    return Maybe(inner)


def _merged(block: Block, place: Place, flag: Scalar, x: Any, y: Any, trees: Trees) -> Any:
    holder, key = place
    if holder.is_opaque or (not isinstance(holder, Locals) and (x is UNBOUND or y is UNBOUND)):
        raise block.refusal(place)
    is_partial = any(side is UNBOUND or isinstance(side, Maybe) for side in (x, y))
    try:
        if x is UNBOUND and y is UNBOUND:
            return UNBOUND
        if key == RESULT and is_partial:
            return trees.map(imported, y if x is UNBOUND else x)
        if not is_partial:
            return trees.map(functools.partial(chosen, flag), x, y)
        first, *rest = (partly_bound(side, trees) for side in (x, y) if side is not UNBOUND)
        if all(is_same(first, other) for other in rest):
            return first
    except Unmergeable:
        pass
    if is_partial:
        return block.lost(place, "on only some paths of a run-time branch", "give it a value before the branch")
    earlier = next((side for side in (x, y) if isinstance(side, Lost)), None)
    why, hint = "in a run-time branch whose paths give it different objects", "only numbers can be chosen at run time"
    lost = block.lost(place, why, hint, x, y)
    return lost if earlier is None else earlier


def branch(
    block: Block, flag: Scalar, then: Callable[[], None], otherwise: Callable[[], None], masks: bool = False
) -> None:
    """Trace both arms from the same state, and merge what they changed. If it `masks`, no IR branch is made: the
    arms' accesses are masked instead."""
    trace, kernel = current(), current().device
    outside = Outside(kernel, is_open=masks or kernel is None)
    ends: list[tuple[Snapshot, dict[Place, Any]]] = []

    def arm(body: Callable[[], None]) -> None:
        with block.noting_lines():
            body()
        after = block.snapshot()
        trees, changed = Trees(after), block.changes(block.before, after)
        for holder, key in changed:
            if holder.is_opaque:
                raise block.refusal((holder, key))
        keep = functools.partial(exported, outside=outside)
        ends.append((after, {(x, key): trees.map(keep, after[x].get(key, UNBOUND)) for x, key in changed}))
        block.restore()

    if kernel and not masks:
        kernel.branch(flag.value, lambda: arm(then), lambda: arm(otherwise))
    else:
        for taken, body in ((flag, then), (~flag, otherwise)):
            with kernel.under(taken.value) if kernel else trace.under(taken.value):
                arm(body)
    first, second = ends[0][1], ends[-1][1]  # the same, if the builder found the condition to be constant
    trees = Trees(*(after for after, _ in ends))
    for holder in reversed(block.holders):
        merged = {}
        for place in (place for place in first | second if place[0] is holder):
            old = block.before[holder].get(place[1], UNBOUND)
            if isinstance(holder, Locals) and not (place in first and place in second):
                holder.owner.note_read(place[1], old)
            merged[place] = _merged(block, place, flag, first.get(place, old), second.get(place, old), trees)
        block.update(merged)


def leave_kernel(block: Block) -> None:
    """After `T.Kernel`, what was worked out on the device is gone."""
    after, host = block.snapshot(), Outside(None)
    trees, why, hint = Trees(after), "in a `T.Kernel` that has ended", "pass it on in a tensor"
    changed = [(x, key, after[x].get(key)) for x, key in block.changes(block.before, after)]
    block.update(
        {
            (holder, key): block.lost((holder, key), why, hint)
            for holder, key, value in changed
            if not holder.is_opaque and not all(is_visible(leaf, host) for leaf in trees.leaves(value))
        }
    )
