"""Interval arithmetic on integers. `transfer` states each op's rule once, for bounds that are numbers or expressions.

It is exact arithmetic. Each analysis that uses it brings its own leaves, and says what an overflow means.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Op, OpDef, Value
from bevel.ir.types import I1

Ends = Sequence[Any]  # the least and the greatest value, read as signed
VIEWS = (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.TAKE, ops.SLICE)
_SIGNED = {ops.DIVU: ops.DIV, ops.REMU: ops.REM, ops.SHRU: ops.SHR, ops.MINU: ops.MIN, ops.MAXU: ops.MAX}


class Domain(NamedTuple):
    """The arithmetic on bounds that Python's operators do not give. These defaults are for expressions."""

    holds: Callable[[Any], bool]  # decides a condition on bounds, or else assumes it
    min: Callable[[Any, Any], Any] = Expr.min
    max: Callable[[Any, Any], Any] = Expr.max
    multiply: Callable[[Any, Any], Any] = Expr.__mul__
    divide: Callable[[Any, Any], Any] = Expr.__truediv__  # toward zero, by a positive bound


def _divide(x: float, y: float) -> float:
    return x if math.isinf(x) else 0 if math.isinf(y) else x // y if x >= 0 else -(-x // y)


NUMBERS = Domain(bool, min, max, lambda x, y: x * y if x and y else 0, _divide)  # a bound may be infinite


def sources(value: Value) -> Sequence[Value]:
    """The integers whose intervals bound this one."""
    op, loop = value.op, value.owner
    if loop is not None and loop.kind is ops.FOR and loop.counter is value:
        return loop.start, loop.stop
    if op is None or not op.is_pure or not value.dtype.is_int or value.dtype is I1:
        return ()
    operands = op.choices if op.kind is ops.SELECT else [op.value] if op.kind is ops.HINT else op.args
    return operands if all(x.dtype.is_int for x in operands) else ()


def transfer(kind: OpDef, x: Ends, y: Ends, on: Domain) -> Ends | None:
    """The interval of a signed op's result, from those of its first and last sources. `for` gives its counter's."""
    (x_lo, x_hi), (y_lo, y_hi) = x, y
    if kind in (*VIEWS, ops.HINT, ops.CAST):
        return x
    if kind in (ops.ADD, ops.SUB):
        return (x_lo + y_lo, x_hi + y_hi) if kind is ops.ADD else (x_lo - y_hi, x_hi - y_lo)
    if kind in (ops.MIN, ops.MAX, ops.SELECT):
        return (on.max if kind is ops.MAX else on.min)(x_lo, y_lo), (on.min if kind is ops.MIN else on.max)(x_hi, y_hi)
    if kind is ops.FOR:
        return x_lo, on.max(x_lo, y_hi - 1)
    if kind not in (ops.MUL, ops.DIV, ops.REM):
        return None
    if on.holds((x_lo >= 0) & (y_lo >= int(kind is not ops.MUL))):
        if kind is ops.MUL:
            return on.multiply(x_lo, y_lo), on.multiply(x_hi, y_hi)
        if kind is ops.DIV:
            return on.divide(x_lo, y_hi), on.divide(x_hi, y_lo)
        return on.multiply(x_lo, 0), on.min(x_hi, y_hi - 1)
    # Only numbers get here, since a condition on expressions is assumed.
    if kind is ops.MUL:
        corners = [on.multiply(one, other) for one in x for other in y]
        return min(corners), max(corners)
    if kind is ops.DIV:  # a divisor of 0 acts as 1
        return [on.divide(end, max(y_lo, 1)) for end in (min(x_lo, 0), max(x_hi, 0))] if y_lo >= 0 else None
    largest = max(-y_lo, y_hi, 1) - 1
    return min(0, max(x_lo, -largest)), max(0, min(x_hi, largest))


def transfer_numbers(op: Op, x: Ends, y: Ends) -> Ends | None:
    """As `transfer`, and also for the ops whose rules must look at their operands' signs or bits."""
    kind, bits, unsigned = op.kind, op.args[0].dtype.bits, [hi for lo, hi in (x, y) if lo >= 0]
    kind = _SIGNED.get(kind, kind) if len(unsigned) == 2 else kind
    if kind is ops.CAST and "unsigned" in op.attrs and x[0] < 0:
        return 0, (1 << bits) - 1
    if kind is ops.HINT:
        return max(x[0], op.attrs.get("least", x[0])), x[1]
    if kind in (ops.SHL, ops.SHR) and y[0] == y[1] and 0 <= y[0] < bits:
        return [end if math.isinf(end) else end << y[0] if kind is ops.SHL else end >> y[0] for end in x]
    if kind in (ops.AND, ops.MINU) and unsigned:
        return 0, min(unsigned)
    if kind in (ops.OR, ops.XOR) and len(unsigned) == 2 and math.isfinite(max(unsigned)):
        return 0, (1 << max(unsigned).bit_length()) - 1
    if kind in (ops.DIVU, ops.REMU) and y[0] > 0 and math.isfinite(x[0]):
        return 0, y[1] - 1 if kind is ops.REMU else ((1 << bits) - 1) // y[0]
    if kind is ops.ABS and math.isfinite(x[0]):
        return 0, max(-x[0], x[1])
    return transfer(kind, x, y, NUMBERS)
