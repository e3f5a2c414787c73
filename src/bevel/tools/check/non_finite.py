"""Which op made each NaN or infinity. An element has this taint just when it is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable

from bevel.ir import ops
from bevel.ir.nodes import Const, Op, Value, const
from bevel.ir.types import F32, I16
from bevel.tools.check.taint import CLEAN, Rules

# Origins that are no fault. An infinity that the kernel spells out is meant, but a NaN that comes of it is not.
OWN_INFINITY, GIVEN = const(1, I16), const(2, I16)
FIRST_SITE = 3
_KEEP_CLASS = (ops.SELECT, ops.NEG, ops.ABS)
_ONLY_CHOOSE = (ops.MIN, ops.MAX, ops.MINIMUM, ops.MAXIMUM)


def of_constant(value: Const) -> Value:
    return CLEAN if math.isfinite(value.number) else GIVEN if math.isnan(value.number) else OWN_INFINITY


def _unless_finite(rules: Rules, value: Value, taint: Value) -> Value:
    x = rules.e(value).to(F32) if value.dtype.bits == 8 else rules.e(value)  # most of those have no infinity
    return rules.b(ops.SELECT, (abs(x) < math.inf).value, CLEAN, taint)


def of_input(rules: Rules, value: Value) -> Value:
    return _unless_finite(rules, value, GIVEN) if value.dtype.is_float else CLEAN


def of_result(rules: Rules, op: Op, result: Value, inherited: Value, site: Callable[[], Value]) -> Value:
    """`inherited` is the greatest taint among the elements that went into each one of the result."""
    if op.kind is ops.BITCAST:
        return of_input(rules, result)
    if op.kind in _KEEP_CLASS or not (op.kind.elementwise or op.kind in (ops.DOT, ops.REDUCE, ops.SCAN)):
        return inherited
    if op.kind is ops.CAST and op.args[0].dtype.bits < result.dtype.bits:
        return inherited
    if op.kind in _ONLY_CHOOSE or ops.COMBINERS.get(op.attrs.get("combine", "")) in _ONLY_CHOOSE:
        return _unless_finite(rules, result, inherited)
    x = rules.e(result)
    is_new = rules.e(inherited) <= x.ne(x).to(I16, unsigned=True)
    return _unless_finite(rules, result, is_new.choose(rules.e(site()), rules.e(inherited)).value)
