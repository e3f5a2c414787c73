"""Bounds on integers as expressions of a launch's arguments and grid, which the host can test before any program."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from bevel.analysis.interval_rules import Domain, sources, transfer
from bevel.analysis.ranges import Range, Ranges
from bevel.analysis.scopes import Scopes
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import TRUE, Op, Value, const
from bevel.ir.rewrite import OnDemand
from bevel.ir.types import F64, I1, I32, I64

T = TypeVar("T")
_SMALL = 1 << 16  # a static bound up to this is good enough to multiply by
# For each op, another that bounds its result's magnitude when given its operands' magnitudes.
_ON_SIZES = {ops.SUB: ops.ADD, ops.REM: ops.MIN, ops.MIN: ops.MAX, ops.FOR: ops.MAX}
_ON_SIZES |= dict.fromkeys((ops.ABS, ops.SHR), ops.CAST)


class _AtLaunch(OnDemand[T | None]):
    """With `ranges`, a small range stands in where the launch gives no bound."""

    def __init__(self, b: Builder, scopes: Scopes, ranges: Ranges | None = None) -> None:
        super().__init__()
        self.b, self.scopes, self.ranges = b, scopes, ranges

    def inputs(self, value: Value) -> Iterable[Value]:
        return () if self.scopes.is_known_at_launch(value) else sources(value)

    def programs(self, value: Value) -> Expr | None:
        """The count, if this is a program id."""
        op = value.defined_by(ops.PROGRAM_ID)
        return Expr(self.b, self.b(ops.NUM_PROGRAMS, **op.attrs)) if op else None

    def small_range(self, value: Value) -> Range | None:
        found = self.ranges and self.ranges[value]
        return found if found and (found.magnitude <= _SMALL or value.defined_by(ops.IOTA)) else None


class LaunchSizes(_AtLaunch[Expr]):
    """A float64 bound on the magnitude of each integer. It needs no condition: wrapping only makes a size smaller."""

    def compute(self, value: Value) -> Expr | None:
        if not value.dtype.is_int or value.dtype is I1:
            return None
        if self.scopes.is_known_at_launch(value):
            return abs(Expr(self.b, value).to(F64))
        if count := self.programs(value):
            return count.to(F64)
        sizes, op, small = [self.memo[x] for x in sources(value)], value.op or value.owner, self.small_range(value)
        derived = self._derived(op, sizes) if op and sizes and "unsigned" not in op.attrs else None
        return derived or (Expr(self.b, const(small.magnitude, F64)) if small else None)

    def _derived(self, op: Op, sizes: list[Expr | None]) -> Expr | None:
        kind, x, y = op.kind, sizes[0], sizes[-1]
        if kind is ops.ITERATION:
            kind, x = ops.DIV, x and sizes[1] and x + sizes[1]
        if kind is ops.DIV:  # only a divisor that the launch gives is known to be as large as its bound
            y = y.max(1) if y and self.scopes.is_known_at_launch(op.args[-1]) else Expr(self.b, const(1, F64))
        if x is None or y is None:
            return x or y if kind is ops.REM else None
        found = transfer(_ON_SIZES.get(kind, kind), (x, x), (y, y), Domain(lambda condition: True))
        return found[1] if found else None


class LaunchInterval(NamedTuple):
    """In i64. It is right if `holds`: all on the way fits an i32, and what is multiplied or divided is not negative."""

    lo: Expr
    hi: Expr
    holds: Expr


class LaunchIntervals(_AtLaunch[LaunchInterval]):
    """The least and the most that an integer is in any program."""

    def compute(self, value: Value) -> LaunchInterval | None:
        if value.dtype not in (I32, I64):
            return None
        zero, true = Expr(self.b, const(0, I64)), Expr(self.b, TRUE)
        if self.scopes.is_known_at_launch(value):
            wide = Expr(self.b, value).to(I64)
            return LaunchInterval(wide, wide, true if value.dtype is I32 else _fitting(true, wide, wide))
        if count := self.programs(value):
            return LaunchInterval(zero, count.to(I64) - 1, true)
        small = self.small_range(value)
        return self._derived(value) or (LaunchInterval(zero + small.lo, zero + small.hi, true) if small else None)

    def _derived(self, value: Value) -> LaunchInterval | None:
        op, sides = value.op or value.owner, [self.memo[x] for x in sources(value)]
        if op is None or not sides or (x := sides[0]) is None or (y := sides[-1]) is None:
            return None
        conditions = [x.holds & y.holds, *([x.lo >= 0] if "unsigned" in op.attrs else [])]

        def assume(condition: Expr) -> bool:
            conditions.append(condition)
            return True

        if op.kind is ops.ITERATION:
            if (start := sides[1]) is None:
                return None
            lo, hi = x.lo.like(0), (x.hi - start.lo).max(0) / y.lo.max(1)
            return LaunchInterval(lo, hi, _fitting(conditions[0] & start.holds & (y.lo > 0), lo, hi))
        if (found := transfer(op.kind, x[:2], y[:2], Domain(assume))) is None:
            return None
        (lo, hi), holds = found, Expr(self.b, self.b.all([condition.value for condition in conditions]))
        return LaunchInterval(lo, hi, holds if len(sides) == 1 else _fitting(holds, lo, hi))


def _fitting(holds: Expr, lo: Expr, hi: Expr) -> Expr:
    return holds & (lo >= I32.limits[0]) & (hi <= I32.limits[1])
