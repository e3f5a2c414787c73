"""Math functions in float32, built from the few that the chip has: exp, log, sqrt and the roundings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const
from bevel.ir.types import F32, I32, I64
from bevel.passes import formulas, polynomials

_LN2 = math.log(2)
_SHIFT_STEP, _WIDEST_GAP = 39, 253  # bits that a mantissa can move in an int64; between two exponents


class _WithInstructions(polynomials.VectorMath):
    def exp(self, x: Expr) -> Expr:
        return x.math("exp")

    def log(self, x: Expr) -> Expr:
        return x.math("log")


MATH = _WithInstructions(has_ldexp=False)


def _power(x: Expr, y: Expr) -> Expr:
    if isinstance(y.value, Const) and y.value.number in (1, 2, 3):
        return math.prod([x] * int(y.value.number - 1), start=x)
    return formulas.power(x, y, (abs(x).math("log") * y).math("exp"))


def _fields(x: Expr) -> tuple[Expr, Expr]:
    """m and e, with abs(x) = m * 2**(e - 150)."""
    bits = abs(x).bits
    exponent = bits.apply(ops.SHR, bits, 23).max(1)
    return bits - (exponent - 1 << 23), exponent


def _logb(x: Expr) -> Expr:
    mantissa, exponent = _fields(x)
    whole = (_fields(mantissa.to(F32))[1] + exponent - (127 + 150)).to(F32)
    return x.eq(0).choose(-math.inf, (abs(x) < math.inf).choose(whole, abs(x)))


def _fmod(x: Expr, y: Expr) -> Expr:
    """Exact, by long division of the mantissas."""
    (rest, high), (divisor, low) = _fields(x), _fields(y)
    rest, divisor, gap = rest.to(I64), divisor.max(1).to(I64), (high - low).max(0)
    for done in range(0, _WIDEST_GAP, _SHIFT_STEP):
        shifted = rest << (gap - done).max(0).min(_SHIFT_STEP).to(I64)
        rest = shifted.apply(ops.REM, shifted, divisor)
    reduced = MATH.scaled(rest.to(I32).to(F32), (low - 150).to(F32)).with_sign_of(x)
    return ((abs(x) < math.inf) & (abs(y) > 0)).choose((abs(x) < abs(y)).choose(x, reduced), math.nan)


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(formula, MATH) for name, formula in formulas.COMPOSED.items()},
    "exp2": lambda x: (x * _LN2).math("exp"),
    "log2": lambda x: x.math("log") * (1 / _LN2),
    "log10": lambda x: x.math("log") * (1 / math.log(10)),
    "hypot": formulas.hypot,
    "logb": _logb,
    "pow": _power,
    "sin": lambda x: polynomials.sine_in_float32(x, "sin"),
    "cos": lambda x: polynomials.sine_in_float32(x, "cos"),
    "tan": lambda x: polynomials.sine_in_float32(x, "sin") / polynomials.sine_in_float32(x, "cos"),
    "ldexp": MATH.scaled,
    ops.REM.name: _fmod,
    **{name: functools.partial(polynomials.INLINE[name], MATH) for name in ("expm1", "tanh", "erf", "log1p")},
}
