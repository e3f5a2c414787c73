"""erfc, the normal distribution and their inverses, in float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist

from bevel.ir.expr import Expr
from bevel.targets.ascend.math.exact import head
from bevel.targets.ascend.math.fitting import Split, at_most, fit, piecewise, split_fit

_ROOT_2 = math.sqrt(2)
_VANISHES, _OVERFLOWS = 11, 9.4  # from here on erfc(x) is 0, and erfcx(-x) infinite


def _true_erfcx(x: float) -> float:
    if x < 20:
        return math.exp(x * x) * math.erfc(x)
    return sum((-0.5 / x**2) ** k * math.prod(range(1, 2 * k, 2)) for k in range(8)) / (x * math.sqrt(math.pi))


def _scaled(size: Expr, width: float) -> tuple[Split, Expr]:
    """erfcx(size / width), as a sum and its divisor."""

    def curve(x: float) -> float:
        return _true_erfcx(x / width)

    near, far = round(8 * width) / 8, round(20 * width) / 8
    pieces = [(high, split_fit(size, curve, low, high, 9, (low + high) / 2)) for low, high in ((0, near), (near, far))]
    beyond = split_fit(1 / (size * size), lambda u: curve(u**-0.5) * u**-0.5, 0, far**-2, 7)
    return piecewise(size, pieces, beyond), (size < far).choose(1, size)


def _gaussian(size: Expr, factor: float) -> tuple[Expr, Expr]:
    """g and e, with exp(factor * size**2) = g * (1 + e). Exp would magnify the rounding of the whole square."""
    short = head(size)
    rest = (size - short) * (size + short) * factor
    return (short * short * factor).math("exp"), rest * rest.polynomial([1 / math.factorial(k) for k in range(1, 6)])


def _tail(x: Expr, squared_width: int) -> Expr:
    """erfc(x / width)."""
    size = at_most(abs(x), _VANISHES * math.sqrt(squared_width))
    (first, rest), divisor = _scaled(size, math.sqrt(squared_width))
    gaussian, excess = _gaussian(size, -1 / squared_width)
    tail = (rest + (rest + first) * excess + first) / divisor * gaussian
    return (x < 0).choose(2 - tail, tail)


def _erfcx(x: Expr) -> Expr:
    ((first, rest), divisor), (gaussian, excess) = _scaled(abs(x), 1), _gaussian(x, 1)
    scaled = (rest + first) / divisor
    return (x < 0).choose(
        (x < -_OVERFLOWS).choose(math.inf, (gaussian + (gaussian * excess - scaled * 0.5)) * 2), scaled
    )


def _inverse(y: Expr, rest: Expr, width: float, deepest: float) -> Expr:
    """The x >= 0 with erf(x / width) = y, where `rest` is 1 - y. The root of -log(rest) is at most `deepest`."""

    def of_rest(rest: float) -> float:
        return -NormalDist().inv_cdf(rest / 2) * width / _ROOT_2

    def slope(w: float) -> float:
        y = math.sqrt(-math.expm1(-w))
        return of_rest(1 - y) / y

    def of_root(root: float) -> float:
        return of_rest(math.exp(-root * root))

    middle = fit(-(rest * (y + 1)).math("log"), slope, 0, 3.3, 8, 1) * y  # as Giles does
    root = (-rest.math("log")).math("sqrt")
    tail = split_fit(root, of_root, 1.9, 4.1, 9, 2.5)
    if deepest > 4.1:
        tail = piecewise(root, [(4.1, tail)], split_fit(root, of_root, 4.1, deepest, 10, 6))
    return (rest > 0.02).choose(middle, rest.eq(0).choose(math.inf, tail[1] + tail[0]))


def _inverse_of_tail(y: Expr, width: float) -> Expr:
    return _inverse(abs(1 - y), (y > 1).choose(2 - y, y), width, 10.2).with_sign_of(1 - y)


FORMULAS: dict[str, Callable[..., Expr]] = {
    "erfc": lambda x: _tail(x, 1),
    "normcdf": lambda x: _tail(-x, 2) * 0.5,
    "erfcx": _erfcx,
    "erfinv": lambda y: _inverse(abs(y), 1 - abs(y), 1, 4.1).with_sign_of(y),
    "erfcinv": lambda y: _inverse_of_tail(y, 1),
    "normcdfinv": lambda p: 0 - _inverse_of_tail(p * 2, _ROOT_2),
}
