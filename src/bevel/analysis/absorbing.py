"""Where a mask is false, a float may be zero or -inf whatever it was combined with, unless it has become NaN.

That is less than a known value: `0 * s` has either sign, and `exp(-inf - peak)` is NaN if the peak is -inf. But it is
enough to show that a further `* 0.0` changes nothing, since that keeps each zero, and each NaN.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable

from bevel.analysis.ranges import FloatRanges
from bevel.ir import ops
from bevel.ir.nodes import Const, Value
from bevel.ir.rewrite import OnDemand

_EXPONENTIALS = (ops.MATH["exp"], ops.MATH["exp2"])


class Absorbed(enum.Enum):
    """Each includes NaN."""

    ZERO = enum.auto()  # of either sign
    MINUS_INFINITY = enum.auto()


class AbsorbingValues(OnDemand[Absorbed | None]):
    """`known` gives a value's known value where one literal is false, if it has one."""

    def __init__(self, known: Callable[[Value], Value | None], floats: FloatRanges) -> None:
        super().__init__()
        self.known, self.floats = known, floats

    def inputs(self, value: Value) -> Iterable[Value]:
        if known := self.known(value):
            return [known]
        op = value.op
        keeps_axes = op and op.is_pure and not op.named and (op.kind.elementwise or op.kind is ops.BROADCAST)
        return op.args if op and keeps_axes and value.dtype.is_float else ()

    def compute(self, value: Value) -> Absorbed | None:
        if isinstance(value, Const):
            return {0: Absorbed.ZERO, -math.inf: Absorbed.MINUS_INFINITY}.get(value.number)
        if known := self.known(value):
            return self.memo[known]
        operands, op = [self.memo[x] for x in self.inputs(value)], value.op
        if op is None or not any(operands) or value.dtype.bits == 8:  # an eight-bit float saturates
            return None
        kind, x, y = op.kind, operands[op.kind is ops.SELECT], operands[-1]
        if kind in (ops.CAST, ops.BROADCAST):
            return x
        if kind in _EXPONENTIALS:
            return Absorbed.ZERO if x is Absorbed.MINUS_INFINITY else None
        if kind is ops.MUL:
            return self._scaled(x, op.args[1]) or self._scaled(y, op.args[0])
        if kind is ops.DIV:
            return self._scaled(x, op.args[1])
        if kind in (ops.ADD, ops.SUB):
            if x is Absorbed.MINUS_INFINITY or (kind is ops.ADD and y is Absorbed.MINUS_INFINITY):
                return Absorbed.MINUS_INFINITY
            return x if x is y else None
        return x if kind is ops.SELECT and x is y else None

    def _scaled(self, x: Absorbed | None, factor: Value) -> Absorbed | None:
        return x if x is Absorbed.ZERO or self.floats[factor].is_positive else None
