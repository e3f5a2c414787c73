"""What is wrong with each element of a value, as IR that is built beside the value's own.

A taint is a tile of site numbers: 0 for a clean element, and otherwise the site where the trouble began.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Kernel, Op, Value, const
from bevel.ir.rewrite import flows_into
from bevel.ir.types import F32, F64, I1, I16, I32, I64


class Kind(enum.IntEnum):
    UNDEFINED = 0
    WRAPPED = 1
    PADDING = 2  # derives from `other`, which is no fault yet
    SPOILED = 3  # padding has changed a reduction, or made a NaN
    NON_FINITE = 4


Taints = dict[Kind, Value]  # a kind that is missing is clean
CLEAN = const(0, I16)
# Is set in the origin of an undefined element that comes from unwritten memory, and so outranks the other origins.
FROM_MEMORY = 1 << 15
DIVISIONS = (ops.DIV, ops.DIVU, ops.REM, ops.REMU)
_MAY_WRAP = (ops.ADD, ops.SUB, ops.MUL, ops.SHL)
# The other ops scramble or cut bits, as hashes and random numbers do with what they wrap on purpose.
_PASSES_WRAPS = (*_MAY_WRAP, ops.DIV, ops.MIN, ops.MAX, ops.ABS, ops.SELECT, ops.ADDPTR, ops.CAST, ops.BITCAST)
_EXTREMES = (ops.MIN, ops.MAX, ops.MINIMUM, ops.MAXIMUM, ops.MINU, ops.MAXU)
_MAKE_NO_NAN = (ops.SELECT, ops.CAST, ops.BITCAST, ops.NEG, ops.ABS, *_EXTREMES)


def possible_kinds(kernel: Kernel, starts_undefined: Callable[[Op], bool]) -> dict[Value, set[Kind]]:
    """For control flow and buffers, which need their taints declared before they are known."""
    kinds: dict[Value, set[Kind]] = {}
    everything, size = list(kernel.body.walk()), -1

    def flow(sources: Iterable[Value], target: Value, born: Iterable[Kind] = ()) -> None:
        found = kinds.setdefault(target, set())
        found.update(born, *(kinds.get(source, ()) for source in sources))
        if target.dtype.is_float or target.dtype is I1:
            found.discard(Kind.WRAPPED)
        (found.add if target.dtype.is_float else found.discard)(Kind.NON_FINITE)

    while size != (size := sum(map(len, kinds.values()))):
        for op in everything:
            sources, born = [*op.operands, *(y for region in op.regions for y in region.yields)], list[Kind]()
            if op.kind in (ops.LOAD, ops.ATOMIC):
                sources, is_masked = list(op.many("fill")), "mask" in op.named or "box" in op.named
                born = [Kind.PADDING, Kind.SPOILED] * bool(sources) or [Kind.UNDEFINED] * is_masked
            elif op.kind in (ops.ALLOC, ops.SLICE, ops.INSERT, *_MAY_WRAP, ops.CAST):
                born = [Kind.WRAPPED if op.kind.elementwise else Kind.UNDEFINED]
            born += [Kind.UNDEFINED] * starts_undefined(op)
            for value in (*op.results, *ops.buffers_written(op), *(x for region in op.regions for x in region.params)):
                flow(sources if (carried := flows_into(value)) is None else carried, value, born)
    return kinds


class Step(NamedTuple):
    """An old elementwise op, with its new operands and result."""

    op: Op
    args: Sequence[Value]
    result: Value
    covers: Callable[[int, int], bool]  # whether one operand has a value of its own for each element of another


class Rules:
    """Each rule takes an old op, its new operands and results, and the operands' taints."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b, self.ranges = b, Ranges(kernel)

    def e(self, value: Value) -> Expr:
        return Expr(self.b, value)

    def merged(self, tiles: Iterable[Value]) -> Value:
        return functools.reduce(lambda x, y: self.b(ops.MAXU, x, y), tiles, CLEAN)  # type: ignore[arg-type,return-value]

    def only(self, where: Expr, taint: Value) -> Value:
        return self.b(ops.SELECT, where.value, taint, CLEAN)

    def along(self, tile: Value, axis: int, combine: str = "maxu") -> Value:
        """Reduced along an axis that it may only be broadcast on."""
        tile = unbroadcast(tile)
        return self.b(ops.REDUCE, tile, axis=axis, combine=combine) if tile.shape else tile

    def exchanged(self, tile: Value, axis: int) -> Value:
        """With its two halves along an axis swapped."""
        both = self.b(ops.REDUCE, tile, axis=axis, combine="xor")
        return self.b(ops.XOR, tile, self.b.reshape(both, (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])))

    def anywhere(self, mask: Value) -> Value:
        flags = self.b.cast(unbroadcast(mask), I16, unsigned=True)
        while flags.shape:
            flags = self.b(ops.REDUCE, flags, axis=len(flags.shape) - 1, combine="maxu")
        return self.b(ops.NE, flags, 0)

    def elementwise(self, step: Step, taints: Sequence[Taints], site: Callable[[], Value]) -> Taints:
        op, args, result, covers = step
        found: Taints = {}
        for kind in Kind:
            parts = [taint.get(kind, CLEAN) for taint in taints]
            if kind is Kind.WRAPPED:
                found[kind] = self._wrapped(step, parts, site)
            elif all(part is CLEAN for part in parts) or (kind is Kind.NON_FINITE and not result.dtype.is_float):
                continue
            elif op.kind is ops.SELECT:
                # Data that padding merely chose, as in a running maximum, is still data.
                arms = [[parts[k], CLEAN if kind is Kind.PADDING and covers(k, 0) else parts[0]] for k in (1, 2)]
                found[kind] = self.b(ops.SELECT, args[0], *map(self.merged, arms))
            else:
                found[kind] = self.merged(self._unless_ignored(step, kind, parts, k) for k in range(len(args)))
        if self.may_divide_by_zero(op):
            inherited, by_zero = self.e(found.get(Kind.UNDEFINED, CLEAN)), self.only(self.e(args[1]).eq(0), site())
            found[Kind.UNDEFINED] = inherited.ne(0).choose(inherited, self.e(by_zero)).value
        padding = self.merged(taint.get(Kind.PADDING, CLEAN) for taint in taints)
        if padding is not CLEAN and result.dtype.is_float and op.kind not in _MAKE_NO_NAN:
            is_new_nan = self.e(self.b.all([self.b(ops.NE, result, result), *(self.b(ops.EQ, x, x) for x in args)]))
            found[Kind.SPOILED] = self.merged([found.get(Kind.SPOILED, CLEAN), self.only(is_new_nan, padding)])
        return found

    def may_divide_by_zero(self, op: Op) -> bool:
        if op.kind not in DIVISIONS or not op.result.dtype.is_int:
            return False
        divisor = self.ranges[op.args[1]]
        return divisor.lo <= 0 <= divisor.hi

    def _unless_ignored(self, step: Step, kind: Kind, parts: list[Value], k: int) -> Value:
        """Operand k's taint, less the elements where the other operand is clean and settles the result alone."""
        op, args, result, covers = step
        if len(args) != 2 or parts[k] is CLEAN or op.kind is ops.ADDPTR:
            return parts[k]
        mine, other, ignored = self.e(args[k]), self.e(args[1 - k]), None
        if op.kind in (ops.AND, ops.OR) and (kind is not Kind.PADDING or mine.dtype is I1):
            ignored = other.eq(0 if op.kind is ops.AND else -1)
        elif op.kind is ops.MUL and (kind is Kind.SPOILED or (kind is Kind.UNDEFINED and mine.dtype.is_int)):
            ignored = other.eq(0) & self.e(result).eq(0)
        elif kind is Kind.PADDING and op.kind in _EXTREMES:
            ignored = self.e(result).eq(other)
        elif kind is Kind.PADDING and op.kind.name in (*ops.COMBINERS, "sub") and covers(1 - k, k):
            # An accumulator that takes in the identity still holds data, not padding.
            ignored = mine.eq(0 if op.kind is ops.SUB else self.e(ops.identity(op.kind.name, mine.dtype)))
        return parts[k] if ignored is None else self.only(~(ignored & self.e(parts[1 - k]).eq(0)), parts[k])

    def _wrapped(self, step: Step, parts: list[Value], site: Callable[[], Value]) -> Value:
        op, args, result, _ = step
        dtypes = [x.dtype for x in (*args[op.kind is ops.SELECT :], result)]
        if op.kind not in _PASSES_WRAPS or "unsigned" in op.attrs or any(x.is_float or x is I1 for x in dtypes):
            return CLEAN
        if op.kind is ops.SELECT:
            return self.b(ops.SELECT, args[0], *parts[1:])
        inherited, wraps = self.merged(parts), self._wraps(op, [self.e(x) for x in args], self.e(result))
        if wraps is None:
            return inherited
        return self.b(ops.SELECT, self.b(ops.NE, inherited, 0), inherited, self.only(wraps, site()))

    def _wraps(self, op: Op, args: list[Expr], result: Expr) -> Expr | None:
        if op.kind not in (*_MAY_WRAP, ops.CAST) or self.ranges.is_exact(op.result):
            return None
        if op.kind is ops.CAST:
            return result.to(args[0].dtype).ne(args[0])
        if result.dtype is not I64:
            return result.apply(op.kind, *(x.to(I64) for x in args)).ne(result.to(I64))
        return abs(args[0].to(F64) * args[1].to(F64)) > 2.0**63 if op.kind is ops.MUL else None

    def combined(self, op: Op, x: Value, result: Value, taints: Taints) -> Taints:
        """A reduction or a scan with a named combiner."""
        b, axis, combine = self.b, op.attrs["axis"], op.attrs["combine"]

        def spread(taint: Value) -> Value:
            if op.kind is ops.REDUCE:
                return self.along(taint, axis)
            return b(ops.SCAN, b.broadcast(taint, x.shape), **{**op.attrs, "combine": "maxu"})

        found: Taints = {kind: spread(taint) for kind, taint in taints.items() if kind is not Kind.PADDING}
        if combine != "add":
            found.pop(Kind.WRAPPED, None)
        if (padding := taints.get(Kind.PADDING)) is None:
            return found
        nothing, value = self.e(ops.identity(combine, x.dtype)), self.e(x)
        data = b.broadcast(self.e(padding).eq(0).choose(value, nothing).value, x.shape)
        without = self.e(b(op.kind, data, **op.attrs))
        differs = without.ne(self.e(result)) & without.eq(without)
        found[Kind.PADDING] = self.along(padding, axis, "minu") if op.kind is ops.REDUCE else padding
        spoiled = self.only(differs & self.e(found[Kind.PADDING]).eq(0), spread(self.only(value.ne(nothing), padding)))
        return found | {Kind.SPOILED: self.merged([found.get(Kind.SPOILED, CLEAN), spoiled])}

    def histogram(self, args: Sequence[Value], bins: int, taint_of: Callable[[Kind], Value]) -> Taints:
        """Padding does no harm in an element that falls in no bin."""
        x, mask = map(self.e, args)
        counted = mask & x.below(bins) if x.dtype.bits > 16 else mask
        undefined = self.along(self.only(mask, taint_of(Kind.UNDEFINED)), 0)
        padded = self.merged([taint_of(Kind.PADDING), taint_of(Kind.SPOILED)])
        return {Kind.UNDEFINED: undefined, Kind.SPOILED: self.along(self.only(counted, padded), 0)}

    def dot(self, args: Sequence[Value], result: Value, taints: Sequence[Taints]) -> Taints:
        b, rank = self.b, len(result.shape)
        inner = rank - 1, rank - 2

        def across(taint: Value, side: int, combine: str = "maxu") -> Value:
            """From an operand's rows or columns to the result's."""
            reduced, axis = self.along(taint, inner[side], combine), inner[side]
            return b.reshape(reduced, (*reduced.shape[:axis], 1, *reduced.shape[axis:])) if reduced.shape else reduced

        def across_both(kind: Kind, combine: str = "maxu") -> Value:
            return self.merged(across(taints[side].get(kind, CLEAN), side, combine) for side in (0, 1))

        spreading = Kind.UNDEFINED, Kind.SPOILED, Kind.NON_FINITE
        found = {x: self.merged([across_both(x), taints[2].get(x, CLEAN)]) for x in spreading}
        padding = [taint.get(Kind.PADDING, CLEAN) for taint in taints]
        dead = all_padding = across_both(Kind.PADDING, "minu")
        if unbroadcast(args[2]).shape == result.shape:
            dead = self.only(self.e(result).ne(self.e(args[2])) | self.e(padding[2]).ne(0), dead)
        found[Kind.PADDING] = self.merged([dead, padding[2]])
        if padding[0] is CLEAN and padding[1] is CLEAN:
            return found
        sides = [self.e(x).to(F32 if x.dtype.is_float else I32) for x in args[:2]]
        live = [self.only(side.ne(0), taint) for side, taint in zip(sides, padding)]

        def contribution() -> list[Value]:
            def part(side: int, is_padded: bool) -> Value:
                mask = self.e(padding[side]).ne(0) if is_padded else self.e(padding[side]).eq(0)
                return b.broadcast(mask.choose(sides[side], 0).value, args[side].shape)

            total = b(ops.DOT, part(0, True), sides[1].value, b.broadcast(const(0, sides[0].dtype), result.shape))
            total = b(ops.DOT, part(0, False), part(1, True), total)
            origin = self.merged(across(live[side], side) for side in (0, 1))
            return [b.broadcast(self.only(self.e(total).ne(0) & self.e(all_padding).eq(0), origin), result.shape)]

        suspect = b(ops.OR, *(self.anywhere(b(ops.NE, taint, 0)) for taint in live))
        (spoiled,) = b.branch(suspect, contribution, lambda: [b.broadcast(CLEAN, result.shape)])
        return found | {Kind.SPOILED: self.merged([found[Kind.SPOILED], spoiled])}
