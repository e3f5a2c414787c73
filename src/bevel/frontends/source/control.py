"""Branches and loops. A branch on a constexpr is lifted as any other, so a fact holds for both its arms."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from bevel.frontends.source import dtypes
from bevel.frontends.source.tiles import Thing, Tile, TileBuilder
from bevel.ir import ops
from bevel.ir.nodes import Region, Value, const
from bevel.ir.types import I32, Type

Variables = dict[str, Thing]


class Carry(enum.Enum):
    """What is known of a variable from one iteration to the next, if that is less than its type and its axes."""

    TYPE = enum.auto()  # an iteration broadcasts it with an argument that may be a tile
    NOTHING = enum.auto()


def branch(t: TileBuilder, test: Thing, arms: Sequence[Callable[[], Variables]]) -> Variables:
    """Lift two arms, each of which gives its variables, and join those."""
    condition, ends = t.consume("condition", test), list[Variables]()
    bodies = [t.b.region([], lambda: ends.append(arm())) for arm in arms]
    joined = {**ends[0], **ends[1]}
    changed = [name for name in joined if not all(name in end and end[name] is joined[name] for end in ends)]
    types = {name: _joined_type([end[name] for end in ends if name in end]) for name in changed}
    regions = []
    for body, end in zip(bodies, ends):
        exit = t.b.region([], lambda: [_as(t, end.get(name), types[name]) for name in changed])
        regions.append(Region((), body.ops + exit.ops, exit.yields))
    for name, value in zip(changed, t.b.emit(ops.IF, [condition], regions=regions)):
        things = [end[name] for end in ends if name in end]
        hidden = frozenset([value])
        if all(isinstance(thing, Tile) and thing.shape == value.shape for thing in things):
            shared, uneven = things[0].hidden & things[-1].hidden, things[0].hidden ^ things[-1].hidden
            hidden = shared | hidden if uneven else shared
            if uneven and uneven <= t.likely_scalars:
                t.likely_scalars.add(value)
        elif all(
            isinstance(thing, int | float) or (isinstance(thing, Tile) and not thing.shape and not thing.hidden)
            for thing in things
        ):
            hidden = frozenset()
        joined[name] = Tile(value, hidden)
    return joined


def _joined_type(things: list[Thing]) -> Type:
    if not all(isinstance(thing, Tile) for thing in things):
        return Type(dtypes.one_of(dtypes.ANYTHING))
    a, b = things[0], things[-1]
    dtype = a.dtype if a.dtype is b.dtype else dtypes.one_of(dtypes.names_of(a.dtype) | dtypes.names_of(b.dtype))
    return Type(dtype, a.shape if a.shape == b.shape else ())


def _as(t: TileBuilder, thing: Thing, type: Type) -> Value:
    """The thing under another name for its type. What does not fit is opaque."""
    t.uses.note(thing)
    if isinstance(thing, Tile) and thing.shape == type.shape and (thing.dtype is type.dtype or not type.dtype.is_int):
        return t.convert(thing, type.dtype)
    return t.consume("join", thing, type.dtype, type.shape)


def loop(
    t: TileBuilder,
    bounds: Thing,
    carried: dict[str, Tile],
    carries: dict[str, Carry],
    is_unrolled: bool,
    body: Callable[[Value, Variables], Variables],
) -> Variables:
    """A loop of any number of iterations. Unless it is unrolled, Triton demands that variables keep type and shape.

    `carries` is a guess. What an iteration refutes is corrected in it, and the function must then be lifted again.
    """
    hidden = {name: first.hidden for name, first in carried.items()}

    def iteration(counter: Value, *params: Value) -> list[Value]:
        for name, param in zip(carried, params):
            hidden[name] |= {param} if name in carries else set()
        end = body(counter, {name: Tile(param, hidden[name]) for name, param in zip(carried, params)})
        return [next_value(name, first, end.get(name)) for name, first in carried.items()]

    def next_value(name: str, first: Tile, last: Thing) -> Value:
        if isinstance(last, Tile) and (not is_unrolled or last.value.type == first.value.type):
            # The analyses must not meet a hidden tile behind a variable that is taken to show its axes.
            added = last.hidden - first.hidden - t.likely_scalars
            if added and first.shape and added.issubset(t.params):
                carries.setdefault(name, Carry.TYPE)
            if not added or name in carries:
                if not is_unrolled:  # it has the shape of `last` even after no iteration
                    hidden[name] |= last.hidden
                return _as(t, last, first.value.type)
        if is_unrolled:
            carries[name] = Carry.NOTHING
        return t.consume("carry", last, first.dtype, first.shape)

    results = t.b.loop(
        const(0), t.consume("bounds", bounds, I32), const(1), iteration, [x.value for x in carried.values()]
    )
    return {name: Tile(value, hidden[name]) for name, value in zip(carried, results)}
