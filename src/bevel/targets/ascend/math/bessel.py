"""The Bessel functions of the orders 0 and 1, in float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bevel.ir.expr import Expr
from bevel.ir.numerics import libm
from bevel.targets.ascend.math import trigonometry
from bevel.targets.ascend.math.exact import head
from bevel.targets.ascend.math.fitting import Curve, at_most, fit, piecewise, split_fit

_NEAR, _FAR = 2, 8  # up to here a power series; from here on, the last of two series in 1 / x
_OVERFLOWS, _HEADROOM = 92, 4  # I(x) is finite a little beyond where exp(x) is


def _true_i(order: int, x: float) -> float:
    """Times exp(-x)."""
    logs = ((2 * k + order) * math.log(x / 2) - math.lgamma(k + 1) - math.lgamma(k + 1 + order) for k in range(150))
    return math.fsum(math.exp(term - x) for term in logs)


def _near_zero(x: Expr, curve: Curve, order: int) -> Expr:
    """Of a function that is as even or as odd as the order."""
    series = fit(x * x, lambda s: curve(s**0.5) / s ** (order / 2), 0, _NEAR**2, 5)
    return series * x if order else series


def _modified(order: int, x: Expr) -> Expr:
    def curve(u: float) -> float:
        return _true_i(order, 1 / u) / math.sqrt(u)

    size = at_most(abs(x), _OVERFLOWS)
    middle = split_fit(1 / size, curve, 1 / _FAR, 1 / _NEAR, 9, 0.25)
    far = split_fit(1 / size, lambda u: curve(u) * math.exp(_HEADROOM), 1 / _OVERFLOWS, 1 / _FAR, 6)
    (first, rest), root = piecewise(size, [(_FAR, middle)], far), head(1 / size.math("sqrt"))
    missed = 1 - root * root * size  # by 12 bits of the root, whose product with `first` is exact
    scaled = root * (rest + (rest + first) * (missed * (missed * 0.375 + 0.5))) + root * first
    large = scaled * (size < _FAR).choose(size, size - _HEADROOM).math("exp")
    result = (size < _NEAR).choose(_near_zero(size, lambda x: _true_i(order, x) * math.exp(x), order), large)
    return result.with_sign_of(x) if order else result


def _waves(order: int, is_second_kind: bool, x: Expr) -> Expr:
    """Away from 0, J is (a cos x + b sin x) / sqrt(x) and Y is (a sin x - b cos x) / sqrt(x), with a and b smooth."""

    def j(x: float) -> float:
        return float(libm(f"j{order}", 1)(x))

    def y(x: float) -> float:
        return float(libm(f"y{order}", 1)(x))

    def smooth(of_j: Curve, of_y: Curve) -> Expr:
        return fit(1 / size, lambda u: (j(1 / u) * of_j(1 / u) + y(1 / u) * of_y(1 / u)) * u**-0.5, 0, 1 / _NEAR, 9)

    size = abs(x)
    a, b = smooth(math.cos, math.sin), smooth(math.sin, lambda x: -math.cos(x))
    sine, cosine = (trigonometry.evaluate(name, size) for name in ("sin", "cos"))
    far = (a * sine - b * cosine if is_second_kind else a * cosine + b * sine) / size.math("sqrt")
    near = _near_zero(size, j, order)
    if is_second_kind:
        regular = _near_zero(size, lambda x: y(x) - (math.log(x) * j(x) - order / x) * (2 / math.pi), order)
        near = size.math("log") * near * (2 / math.pi) + regular
        near = size.eq(0).choose(-math.inf, near - (2 / math.pi) / size if order else near)
    result = (size < _NEAR).choose(near, size.eq(math.inf).choose(0, far))
    if is_second_kind:
        return (x < 0).choose(math.nan, result)
    return result * x.like(1).with_sign_of(x) if order else result


FORMULAS: dict[str, Callable[..., Expr]] = {
    **{f"cyl_bessel_i{order}": functools.partial(_modified, order) for order in (0, 1)},
    **{f"{kind}{order}": functools.partial(_waves, order, kind == "y") for kind in "jy" for order in (0, 1)},
}
