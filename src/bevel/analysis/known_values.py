"""What a tile holds where a mask is false, and which ops that makes redundant.

A mask is false wherever any one of its literals is, so facts are kept per literal: "where L is false, this tile equals
C". C is a constant, a run-time scalar, or a tile that does not vary along L's axis (such as a row's maximum). Facts
flow forward by building each op on its operands' Cs, so they follow the op table's own arithmetic, bit for bit.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bevel.analysis.absorbing import Absorbed, AbsorbingValues
from bevel.analysis.masks import Edge, Literal, Masks, forward_axes, in_order, moved, negated
from bevel.analysis.ranges import FloatRanges, Ranges
from bevel.analysis.scopes import Scopes
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.folding import is_identity, unbroadcast
from bevel.ir.nodes import FALSE, NOTHING, TRUE, Const, Kernel, Op, OpDef, Region, Value, const
from bevel.ir.types import I1

Facts = Mapping[Literal, Value]
_MAX_FACTS = 24  # per value, which keeps long chains of masked loads linear
_DEEPEST_GUESS = 4  # loops inside a loop whose carried tiles keep their facts
_ABSORBING = (ops.SELECT, ops.AND, ops.OR, ops.MUL)  # may be known though an operand is not


class KnownValues:
    def __init__(self, kernel: Kernel) -> None:
        self.b = Builder()
        self.ranges, self.floats, self.scopes = Ranges(kernel), FloatRanges(), Scopes(kernel)
        self.masks = Masks(self.b, self.ranges)
        self.facts: dict[Value, Facts] = {}
        self._everywhere: dict[Value, Value] = {}  # first guesses: a carried tile stays as uniform as it starts
        self.absorbing: dict[Literal, AbsorbingValues] = {}  # filled on demand
        self._visit(kernel.body)

    def where_false(self, value: Value, literal: Literal) -> Value:
        """What the value is where the literal is false. With nothing known, that is just the value."""
        return self.facts.get(value, {}).get(literal) or self._uniform(value)

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            if op.kind is ops.FOR or op.kind is ops.WHILE:
                self._loop(op)
                continue
            for inner in op.regions:
                self._visit(inner)
            if op.kind is ops.IF:
                for result, *arms in zip(op.results, *(arm.yields for arm in op.regions)):
                    self.facts[result] = self._agreed(arms, op)
            elif len(op.results) == 1 and op.result.shape and "live" not in op.named:
                self.facts[op.result] = self._transfer(op)
                if self._everywhere and op.kind.elementwise:
                    self._guess(op)

    def _guess(self, op: Op) -> None:
        """What is made from guesses alone has no literals yet, as in `acc * 0.5 + x`, and so needs a guess too."""
        args = [self._uniform(arg) for arg in op.args]
        if not any(arg.shape for arg in args):
            self._everywhere[op.result] = self.apply(op.kind, args, op.attrs)

    def _uniform(self, value: Value) -> Value:
        return self._everywhere.get(value) or unbroadcast(value)

    def _literals(self, values: Iterable[Value]) -> list[Literal]:
        return list({literal: None for value in values for literal in self.facts.get(value, ())})[:_MAX_FACTS]

    def _transfer(self, op: Op) -> Facts:
        facts: dict[Literal, Value] = {}
        if op.kind is ops.LOAD and "unfilled" not in op.attrs:
            fill = op.one("fill") or const(0, op.result.dtype)
            facts = {literal: self.where_false(fill, literal) for literal in in_order(self.masks.of_access(op))}
        elif op.kind.elementwise:
            for mask in op.args:
                if mask.dtype is I1 and not mask.shape:
                    self.facts[mask] = self._own_facts(mask)
            for literal in self._literals(op.args):
                args = [self.where_false(arg, literal) for arg in op.args]
                if op.kind in _ABSORBING or all(_is_flat(arg, literal) for arg in args):
                    facts[literal] = self.apply(op.kind, args, op.attrs)
        elif op.args and not op.regions and (axes := forward_axes(op)) is not None:
            for literal, known in self._agreed(op.args, None).items():
                if (new := moved(literal, axes)) and (passed := self._through(op, known)):
                    facts[new] = passed
        if op.result.dtype is I1:
            facts |= self._own_facts(op.result)
        return {literal: known for literal, known in facts.items() if _is_flat(known, literal)}

    def _own_facts(self, mask: Value) -> dict[Literal, Value]:
        true, false, _ = self.masks[mask]
        return dict.fromkeys(in_order(true), FALSE) | dict.fromkeys(in_order(false), TRUE)

    def _through(self, op: Op, known: Value) -> Value | None:
        """A known value on the far side of an op that moves or combines elements."""
        if op.kind in (ops.REDUCE, ops.SCAN):
            is_zero = isinstance(known, Const) and known.number == 0
            survives = is_idempotent(op.attrs["combine"]) or (is_zero and op.attrs["combine"] in ("add", "xor"))
            if known.dtype.is_open:  # another compiler may start a sum from 0.0
                survives = survives and isinstance(known, Const) and (known.bits == 0 or not is_zero)
            return known if survives and not known.shape and not op.named and known.dtype.bits != 8 else None
        if not known.shape or op.kind is ops.BROADCAST:
            return known
        return self.b(ops.TRANSPOSE, known, **op.attrs) if op.kind is ops.TRANSPOSE else None

    def _agreed(self, values: Sequence[Value], before: Op | None) -> Facts:
        """The facts that all these values share, and that can be stated before that op."""
        agreed = {}
        for literal in self._literals(values):
            known, *others = (self.where_false(value, literal) for value in values)
            outlives = before is None or all(self.scopes.is_available(x, before) for x in (literal.value, known))
            if outlives and _is_flat(known, literal) and all(same(known, other) for other in others):
                agreed[literal] = known
        return agreed

    def _loop(self, op: Op) -> None:
        """Assume that carried tiles keep their first facts, and withdraw what an iteration does not keep."""
        first, last = op.regions[0], op.body
        is_for = op.kind is ops.FOR
        slots = [slot for slot in zip(op.carried, op.inits, last.yields) if slot[0].shape]
        if _loops_nest(op, _DEEPEST_GUESS):  # each round would work out the loops inside afresh
            slots = []
        guessed = {param: self._uniform(init) for param, init, _ in slots if not self._uniform(init).shape}
        outside = self._everywhere
        self._everywhere = outside | guessed
        self.facts.update({param: self._agreed([init], op) for param, init, _ in slots})
        settled = False
        while not settled:
            self._visit(first)
            if not is_for:
                for param, result, passed in zip(last.params, op.results, first.yields[1:]):
                    self.facts[param] = self.facts[result] = self._agreed([passed], op)
                self._visit(last)
            kept = {param: self._agreed([init, param, following], op) for param, init, following in slots}
            settled = not guessed and all(kept[param].keys() == self.facts[param].keys() for param in kept)
            self.facts.update(kept)
            self._everywhere, guessed = dict(outside), {}
        if is_for:
            self.facts.update({result: self.facts.get(param, {}) for result, param in zip(op.results, op.carried)})

    def redundant(self, op: Op) -> Value | None:
        """A value that has the same bits as the op's result already, though perhaps on fewer axes."""
        if not op.kind.elementwise or op.named:
            return None
        if (answer := self.ranges.decide(op)) is not None:
            return TRUE if answer else FALSE
        if op.kind is ops.SELECT:
            mask, x, y = op.args
            true, false, _ = self.masks[mask]

            def agree(literal: Literal) -> bool:
                return same(self.where_false(x, literal), self.where_false(y, literal))

            # The other side is taken only where one of `taken` is false, and only where all of `spurned` are true.
            for kept, taken, spurned in ((x, true, false), (y, false, true)):
                if all(map(agree, taken)) or any(agree(negated(literal)) for literal in spurned):
                    return kept
        orders = [op.args, op.args[::-1]] if op.kind.commutative else [op.args]
        for x, *rest in orders if len(op.args) <= 2 else ():
            if self._has_no_effect(op, x, *rest):
                return x
            if rest and (self.is_identity(op.kind, rest[0]) or self._only_resets_dead_lanes(op, x, rest[0])):
                return x
        return None

    def is_identity(self, kind: OpDef, operand: Value) -> bool:
        return is_identity(kind, operand)

    def may_be_nan(self, value: Value) -> bool:
        return self.floats[value].may_be_nan

    def apply(self, kind: OpDef, args: Sequence[Value], attrs: Mapping[str, Any] = NOTHING) -> Value:
        """An elementwise op on known values."""
        return unbroadcast(self.b.emit(kind, args, attrs)[0])

    def _has_no_effect(self, op: Op, x: Value, bound: Value | None = None) -> bool:
        is_max, is_min = op.kind in (ops.MAX, ops.MAXIMUM), op.kind in (ops.MIN, ops.MINIMUM)
        if x.dtype is I1 or x.dtype.kind == "unknown" or not (is_max or is_min or op.kind is ops.ABS):
            return False
        if bound is None:
            return self.floats[x].is_positive if x.dtype.is_float else self.ranges[x].lo >= 0
        high, low = (x, bound) if is_max else (bound, x)
        if x.dtype.is_int:
            return self.ranges[high].lo >= self.ranges[low].hi
        loser = [x if op.kind in (ops.MAX, ops.MIN) else bound]
        nan_matters = any(map(self.may_be_nan, op.args if x.dtype.is_open else loser))
        return not nan_matters and self.floats[high].is_at_least(self.floats[low])

    def _only_resets_dead_lanes(self, op: Op, x: Value, switch: Value) -> bool:
        """As `x * mask` does, or `x + where(mask, 0, c)`: nothing where the mask is true, and nothing new elsewhere."""
        return op.result.dtype is x.dtype and any(
            self.is_identity(op.kind, on) and all(self._stays(op.kind, x, off, literal) for literal in literals)
            for literals, on, off in self.masks.switched(switch)
        )

    def _stays(self, kind: OpDef, x: Value, operand: Value, literal: Literal) -> bool:
        """Whether `x kind operand` is x where the literal is false."""
        known = self.where_false(x, literal)
        if same(self.apply(kind, [known, operand]), known):
            return True
        if kind is not ops.MUL or not x.dtype.is_float or operand is not const(0, x.dtype):
            return False
        if literal not in self.absorbing:
            self.absorbing[literal] = AbsorbingValues(lambda value: self.facts.get(value, {}).get(literal), self.floats)
        return self.absorbing[literal][x] is Absorbed.ZERO


def _loops_nest(top: Op, depth: int) -> bool:
    """Whether more than this many loops stand one inside another, within the op."""
    inside = (op for region in top.regions for op in region.ops if op.regions)
    return depth < 0 or any(_loops_nest(op, depth - (op.kind in (ops.FOR, ops.WHILE))) for op in inside)


def is_idempotent(combine: str) -> bool:
    return combine not in ("add", "mul", "xor")


def _is_flat(known: Value, literal: Literal) -> bool:
    return not known.shape or (isinstance(literal, Edge) and known.shape[literal.axis] == 1)


def same(x: Value, y: Value, depth: int = 6) -> bool:
    """Whether two values are the same expression. One may be floating, and the other part of the kernel."""
    if x is y or x.op is None or y.op is None or depth == 0:
        return x is y
    alike = x.op.kind is y.op.kind and x.op.attrs == y.op.attrs and x.op.is_pure and not (x.op.named or y.op.named)
    return alike and len(x.op.results) == 1 and all(same(a, b, depth - 1) for a, b in zip(x.op.args, y.op.args))
