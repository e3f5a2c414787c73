"""Math functions in float32, built from the few that the chip has: exp, log, sqrt and the roundings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const
from bevel.ir.types import F32, I32, I64
from bevel.passes.math import formulas, polynomials
from bevel.targets.ascend.math import bessel, error_functions, gamma, trigonometry
from bevel.targets.ascend.math.exact import ROUNDER, head, long_log2
from bevel.targets.ascend.math.integers import ABOVE
from bevel.targets.ascend.math.words import sign_of

LARGEST_SMALL_QUOTIENT = 1_000_003.0  # below 2**20, so that an estimate of it is at most 1 too large
_LN2 = math.log(2)
_FAR_OUT_OF_RANGE = 110  # a logarithm from which the power is 0 or infinite
_SHIFT_STEP, _WIDEST_GAP = 39, 253  # bits that a mantissa can move in an int64; between two exponents


class _WithInstructions(polynomials.VectorMath):
    def exp(self, x: Expr) -> Expr:
        return x.math("exp")

    def log(self, x: Expr) -> Expr:
        return x.math("log")


MATH = _WithInstructions(has_ldexp=False)


def _exp2(x: Expr, tail: Expr | None = None) -> Expr:
    """Of x + tail. Exp gets only the fraction, since the error of its argument would grow with the exponent."""
    biased = (x if tail is None else x + tail) + (ROUNDER + 127)
    biased = x.apply(ops.MINIMUM, x.apply(ops.MAXIMUM, biased, ROUNDER + 1), ROUNDER + 254)  # of a normal number
    fraction = x - (biased - (ROUNDER + 127))
    return ((fraction if tail is None else fraction + tail) * _LN2).math("exp") * (biased.bits << 23).as_float


def _log2(x: Expr) -> Expr:
    """Exact for a power of two."""
    exponent, mantissa = polynomials.exponent_and_mantissa(x)
    return ((x > 0) & (x < math.inf)).choose(mantissa.math("log") * (1 / _LN2) + exponent, x.math("log"))


def _power(x: Expr, y: Expr) -> Expr:
    if isinstance(y.value, Const) and y.value.number in (1, 2, 3):
        return math.prod([x] * int(y.value.number - 1), start=x)
    (high, low), rough = long_log2(abs(x)), abs(x).math("log") * y
    size = _exp2(head(y) * high, (y - head(y)) * high + y * low)
    return formulas.power(x, y, (abs(rough) < _FAR_OUT_OF_RANGE).choose(size, rough.math("exp")))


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
    """Exact, by division of the mantissas: in one step if the quotient is small, or else by long division."""
    (dividend, high), (divisor, low) = _fields(x), _fields(y)
    divisor, gap, is_defined = divisor.max(1), (high - low).max(0), (abs(x) < math.inf) & (abs(y) > 0)
    scale = (gap.min(30) + 127 << 23).as_float
    quotient = is_defined.choose(dividend.to(F32) * scale / divisor.to(F32), 0)
    near = dividend * scale.to(I32) - (quotient * ABOVE).to(I32) * divisor  # both products wrap alike
    rest, wide = dividend.to(I64), divisor.to(I64)
    for done in range(0, _WIDEST_GAP, _SHIFT_STEP):
        shifted = rest << (gap - done).max(0).min(_SHIFT_STEP).to(I64)
        rest = shifted.apply(ops.REM, shifted, wide)
    rest = (quotient <= LARGEST_SMALL_QUOTIENT).choose(near + (sign_of(near) & divisor), rest.to(I32))
    reduced = MATH.scaled(rest.to(F32), (low - 150).to(F32)).with_sign_of(x)
    return is_defined.choose((abs(x) < abs(y)).choose(x, reduced), math.nan)


def _remainder(x: Expr, y: Expr) -> Expr:
    """To the nearest multiple, or on a tie to the even one."""
    rest = _fmod(abs(x), abs(y) * 2)
    is_past_half, once = rest * 2 > abs(y), rest - abs(y)
    return is_past_half.choose((once * 2 >= abs(y)).choose(once - abs(y), once), rest) * x.like(1).with_sign_of(x)


def _norm(is_reciprocal: bool, *xs: Expr) -> Expr:
    """Scaled by a power of two where squares would leave the range. An infinity outweighs a NaN."""
    x = xs[0]
    largest = functools.reduce(lambda a, b: x.apply(ops.MAXIMUM, a, b), map(abs, xs))
    scale = (largest > 2.0**60).choose(x.like(2.0**-70), (largest < 2.0**-50).choose(x.like(2.0**100), 1))
    root: Expr = functools.reduce(operator.add, (y * scale * (y * scale) for y in xs)).math("sqrt")
    is_infinite: Expr = functools.reduce(operator.or_, (abs(y).eq(math.inf) for y in xs))
    return is_infinite.choose(0, scale / root) if is_reciprocal else is_infinite.choose(math.inf, root / scale)


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(formula, MATH) for name, formula in formulas.COMPOSED.items()},
    "exp2": _exp2,
    "exp10": lambda x: _power(x.like(10), x),
    "log2": _log2,
    "log10": lambda x: x.math("log") * (1 / math.log(10)),
    "hypot": formulas.hypot,
    "logb": _logb,
    "pow": _power,
    **{name: functools.partial(trigonometry.evaluate, name) for name in ("sin", "cos", "tan")},
    **{name: functools.partial(trigonometry.half_turns, name) for name in ("sinpi", "cospi")},
    **{name: functools.partial(_norm, name[0] == "r") for name in ("norm3d", "norm4d", "rhypot", "rnorm3d", "rnorm4d")},
    "rcbrt": lambda x: 1 / formulas.COMPOSED["cbrt"](MATH, x),
    "remainder": _remainder,
    **error_functions.FORMULAS,
    **gamma.FORMULAS,
    **bessel.FORMULAS,
    "ldexp": MATH.scaled,
    ops.REM.name: _fmod,
    **{name: functools.partial(polynomials.INLINE[name], MATH) for name in ("expm1", "tanh", "erf", "log1p")},
}
