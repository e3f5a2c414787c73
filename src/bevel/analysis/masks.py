"""Masks by meaning. A mask is a conjunction of literals, so one mask implies another when it has all its literals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import FALSE, TRUE, Box, Op, Span, Value, const, is_const
from bevel.ir.rewrite import OnDemand
from bevel.ir.types import I1, Shape


class Edge(NamedTuple):
    """One side of a box: the index along `axis` is below `value`, or (if not `holds`) is not."""

    value: Value
    axis: int
    holds: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def on(self, axes: tuple[int, ...]) -> Edge:
        return self._replace(axis=axes[0])


class Leaf(NamedTuple):
    """Any other predicate: uniform, discrete or coupled. `axes` says where the axes that `value` walks now lie."""

    value: Value
    axes: tuple[int, ...]
    holds: bool

    def on(self, axes: tuple[int, ...]) -> Leaf:
        return self._replace(axes=axes)


Literal = Edge | Leaf
Literals = frozenset[Literal]
ALL_LANES: Literals = frozenset()
MAX_LITERALS = 64  # for one value, which keeps a long chain of masks linear


def moved(literal: Literal, axis_map: Mapping[int, int]) -> Literal | None:
    """The literal on another tile's axes, or None if that tile lacks one that it needs."""
    axes = literal.axes
    return literal.on(tuple(axis_map[axis] for axis in axes)) if all(axis in axis_map for axis in axes) else None


def negated(literal: Literal) -> Literal:
    return literal._replace(holds=not literal.holds)


def all_moved(literals: Iterable[Literal], axis_map: Mapping[int, int]) -> Literals:
    return frozenset(new for literal in literals if (new := moved(literal, axis_map)) is not None)


def in_order(literals: Iterable[Literal]) -> list[Literal]:
    return sorted(literals, key=lambda literal: (literal.value.serial, literal.axes, literal.holds))


def edges_of(literals: Iterable[Literal]) -> Literals:
    return frozenset(literal for literal in literals if isinstance(literal, Edge))


def fewer(literals: Literals) -> Literals:
    """For a set of which any part is still true. The edges are the last to go."""
    if len(literals) <= MAX_LITERALS:
        return literals
    return frozenset(sorted(in_order(literals), key=lambda literal: isinstance(literal, Leaf))[: MAX_LITERALS // 2])


def walked_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(shape) if extent != 1)


def forward_axes(op: Op) -> dict[int, int] | None:
    """From the axes of the operand to those of the result, for an op that keeps elements apart along them."""
    if op.kind in (ops.REDUCE, ops.TAKE, ops.SCAN, ops.CONCAT):
        gone, shift = op.attrs["axis"], op.kind in (ops.REDUCE, ops.TAKE)
        return {axis: axis - (shift and axis > gone) for axis in walked_axes(op.args[0].shape) if axis != gone}
    if op.kind in (ops.SLICE, ops.INSERT):
        return {axis: axis for axis in ops.uncut_axes(op) if op.shape[axis] != 1}
    axes = ops.source_axes(op)
    return None if axes is None else {old: new for new, old in enumerate(axes) if old is not None}


class Meaning(NamedTuple):
    true: Literals  # the mask is exactly their conjunction
    false: Literals  # and its negation, of these
    hull: Literals  # edges that hold wherever the mask does, though they may not make it up


class Masks(OnDemand[Meaning]):
    def __init__(self, b: Builder, ranges: Ranges) -> None:
        super().__init__()
        self.b, self.ranges = b, ranges

    def inputs(self, value: Value) -> Iterable[Value]:
        return [operand for operand in super().inputs(value) if operand.dtype is I1]

    def compute(self, value: Value) -> Meaning:
        op, leaf = value.op, self._leaf(value)
        true: Literals = frozenset([leaf])
        false: Literals = frozenset([leaf._replace(holds=not leaf.holds)])
        if value is TRUE or value is FALSE:
            return Meaning(ALL_LANES, false, ALL_LANES) if value is TRUE else Meaning(true, ALL_LANES, ALL_LANES)
        if op is None or "live" in op.named:
            return Meaning(true, false, ALL_LANES)
        parts, hull = [self.memo[operand] for operand in self.inputs(value)], ALL_LANES
        if op.kind is ops.INSIDE:
            true = self.edges(op.box(), op.shape)
            if len(true) == 1:
                false = frozenset(edge._replace(holds=not edge.holds) for edge in true)
        elif op.kind is ops.AND:
            true, hull = parts[0].true | parts[1].true, parts[0].hull | parts[1].hull
        elif op.kind is ops.XOR and op.args[1] is TRUE:
            true, false = parts[0].false, parts[0].true
        elif op.kind in (ops.OR, ops.XOR):
            false = parts[0].false | parts[1].false if op.kind is ops.OR else false
            hull = self._union(parts[0].hull, parts[1].hull, value.shape)
        elif op.kind in (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE) and (axes := forward_axes(op)) is not None:
            true, false, hull = (all_moved(literals, axes) for literals in parts[0])
        true = true if len(true) <= MAX_LITERALS else frozenset([leaf])
        false = false if len(false) <= MAX_LITERALS else frozenset([negated(leaf)])
        return Meaning(true, false, fewer(hull | edges_of(true)))

    def _leaf(self, value: Value) -> Leaf:
        """Comparisons that are equal or opposite share one value."""
        holds, test = True, value.defined_by(*ops.OPPOSITE)
        if test and not test.named and (test.args[0].dtype.is_int or test.kind.commutative):
            holds = test.kind in (ops.LT, ops.LTU, ops.EQ)
            value = self.b(test.kind, *test.args) if holds else self.b(ops.OPPOSITE[test.kind], *test.args[::-1])
        return Leaf(value, walked_axes(value.shape), holds)

    def _union(self, one: Literals, other: Literals, shape: Shape) -> Literals:
        if not one or not other:
            return ALL_LANES
        pairs = zip(self.box(one, shape), self.box(other, shape))
        box = tuple(Span(self.b(ops.MIN, x.lo, y.lo), self.b(ops.MAX, x.hi, y.hi)) for x, y in pairs)
        sides = {(edge.axes, edge.holds) for edge in one} & {(edge.axes, edge.holds) for edge in other}
        return (one & other) | {edge for edge in self.edges(box, shape) if (edge.axes, edge.holds) in sides}

    def edges(self, box: Box, shape: Shape) -> Literals:
        found: set[Literal] = set()
        for axis, (span, extent) in enumerate(zip(box, shape)):
            for bound, is_upper in ((span.lo, False), (span.hi, True)):
                pending = [bound]
                while pending:
                    part = pending.pop()
                    tighter = part.defined_by(ops.MIN if is_upper else ops.MAX)
                    if tighter and all(self.ranges[arg].within(0, extent) for arg in tighter.args):
                        pending += tighter.args
                    elif not is_const(part, extent if is_upper else 0):
                        found.add(Edge(part, axis, is_upper))
        return frozenset(found)

    def box(self, literals: Iterable[Literal], shape: Shape) -> Box:
        """The box of the edges among these literals."""
        bounds: dict[tuple[int, bool], Value] = {}
        for edge in in_order(edges_of(literals)):
            side = edge.axes[0], edge.holds
            bounds[side] = self.b(ops.MIN if edge.holds else ops.MAX, bounds.get(side, edge.value), edge.value)
        return tuple(
            Span(bounds.get((axis, False), const(0)), bounds.get((axis, True), const(extent)))
            for axis, extent in enumerate(shape)
        )

    def predicate(self, leaf: Leaf, rank: int) -> Value:
        """The leaf as a mask that broadcasts to a tile of this rank."""
        b, value = self.b, leaf.value if leaf.holds else self.b.negate(leaf.value)
        extents = dict(zip(leaf.axes, (extent for extent in value.shape if extent != 1)))
        if list(leaf.axes) != sorted(leaf.axes):
            order = tuple(leaf.axes.index(axis) for axis in sorted(leaf.axes))
            value = b(ops.TRANSPOSE, b.reshape(value, tuple(extents.values())), order=order)
        return b.reshape(value, tuple(extents.get(axis, 1) for axis in range(rank)) if extents else ())

    def switched(self, switch: Value) -> Iterator[tuple[Literals, Value, Value]]:
        """For a mask, its conversion, or a `select` on it: the literals of each side, its value there and elsewhere."""
        b, view = self.b, switch.defined_by(ops.RESHAPE)
        made = (view.args[0] if view else switch).defined_by(ops.CAST, ops.SELECT)
        if view and made and (made.kind is not ops.CAST or switch.dtype is I1):
            made = None
        mask = made.args[0] if made and made.args[0].dtype is I1 else switch
        if view and mask is not switch:
            mask = b.reshape(mask, switch.shape)
        if mask.dtype is I1:
            on, off = (
                unbroadcast(b.emit(made.kind, [x, *made.args[1:]], made.attrs)[0]) if made and mask is not switch else x
                for x in (TRUE, FALSE)
            )
            yield self[mask].true, on, off
            yield self[mask].false, off, on

    def of_access(self, op: Op) -> Literals:
        """What holds on exactly the active elements of a load, a store or an atomic."""
        return self.of_box(op, op.shape).union(*(self[mask].true for mask in op.many("mask")))

    def of_box(self, op: Op, shape: Shape) -> Literals:
        """The edges of the op's box. With no box there are none, even if the extents are symbolic."""
        return self.edges(op.box("box", shape), shape) if "box" in op.named else ALL_LANES
