"""The gamma function, its logarithm and that one's derivative, in float32.

Up to 10.5 in size, gamma(n + f) is a product of exact factors and of gamma(1 + f). Beyond, it is Stirling's series.
Both are worked out in pairs of floats, since the logarithm of the one cancels and the other is exponentiated.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bevel.ir.expr import Expr
from bevel.targets.ascend.math import trigonometry
from bevel.targets.ascend.math.exact import Pair, long_log2, two_sum
from bevel.targets.ascend.math.fitting import at_most, fit

_FACTORS = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B2, B4...
_OUT_OF_RANGE, _TOO_LARGE_FOR_PAIRS = 50, 2.0**20  # gamma(x) is infinite and gamma(-x) is 0; and for the logarithm
_HEADROOM = 32  # bits, so that an exponential is not subnormal before its division by a small number
_DIGAMMA_ROOT = 1.4616321449683623
_HARDEST_ROOT = -2.4570247382208006  # of lgamma; so flat that floats beside it need more bits than a pair has


@functools.cache
def _reciprocal_series() -> list[float]:
    """Taylor's, of 1 / gamma(1 + f), whose logarithm has the terms -zeta(k) (-f)**k / k. An interpolant of 48 bits
    would need more than float64 to fit."""

    def zeta(k: int, n: int = 20) -> float:
        tail = (
            b / math.factorial(2 * j) * math.prod(range(k, k + 2 * j - 1)) * n ** (1 - k - 2 * j)
            for j, b in enumerate(_BERNOULLI, 1)
        )
        return math.fsum([*(m**-k for m in range(1, n)), n ** (1 - k) / (k - 1), n**-k / 2, *tail])

    slopes, series = [-_true_digamma(1), *(-((-1) ** k) * zeta(k) for k in range(2, 18))], [1.0]
    for n in range(1, len(slopes) + 1):
        series.append(math.fsum(x * y for x, y in zip(slopes, reversed(series))) / n)
    return series


def _true_digamma(x: float) -> float:
    far = x + 20
    series = (-b / (2 * j * far ** (2 * j)) for j, b in enumerate(_BERNOULLI, 1))
    return math.fsum([math.log(far), -0.5 / far, *series, *(-1 / (x + k) for k in range(20))])


def _as_product(x: Expr, terms: int, in_pairs: int) -> Pair:
    """gamma(x) from 0.5 on, and its reciprocal below. So many terms of the series are taken, the first in pairs."""
    n, series = x.math("rint"), _reciprocal_series()[:terms]
    f, is_positive = x - n, n > 0
    reciprocal = Pair(f.polynomial(series[in_pairs:]), None)
    for coefficient in reversed(series[:in_pairs]):
        reciprocal = reciprocal.times(f).plus(Pair.of(f, coefficient))
    product, step, count = (
        Pair(is_positive.choose(1, f), None),
        is_positive.choose(f.like(1), -1),
        is_positive.choose(n - 1, -n),
    )
    for k in range(1, _FACTORS + 1):
        product = product.times((count >= k).choose(f + step * k, 1))
    quotient, whole = product.over(reciprocal), product.times_pair(reciprocal)
    return Pair(*(is_positive.choose(one, other) for one, other in zip(quotient.both, whole.both)))


def _stirling(x: Expr) -> tuple[Pair, Expr]:
    """L and f, where the size of gamma(x) is exp(L) for a positive x, and exp(L) / |f| for a negative one."""
    size, f, is_negative = abs(x), x - x.math("rint"), x < 0
    logarithm = Pair(*two_sum(*long_log2(size))).times_pair(Pair.of(x, math.log(2)))
    half = is_negative.choose(x.like(0.5), -0.5)  # the reflection takes gamma(1 + size)
    series = (1 / (size * size)).polynomial([b / (2 * j * (2 * j - 1)) for j, b in enumerate(_BERNOULLI[:3], 1)]) / size
    log_sinc = f * f * fit(f * f, lambda s: math.log(math.sin(math.pi * s**0.5) / (math.pi * s**0.5)) / s, 0, 0.25, 6)
    total = logarithm.times_pair(Pair(*two_sum(size, half))).plus(Pair(-size, series))
    total = total.plus(Pair.of(x, math.log(2 * math.pi) / 2)).plus(Pair(is_negative.choose(log_sinc, 0), None))
    return Pair(*(part * (half * -2) for part in total.both)), f


def _tgamma(x: Expr) -> Expr:
    high, low = _as_product(x, 12, 2).both
    near = (x.math("rint") > 0).choose(high + low, 1 / (high + low))
    exponent, f = _stirling(at_most(abs(x), _OUT_OF_RANGE + 0.5).with_sign_of(x))
    offset = (x < 0).choose(x.like(_HEADROOM), -1)
    high, low = two_sum(*exponent.plus(Pair.of(x, math.log(2)).times(offset)).both)
    grown = high.math("exp")
    grown, sign = grown + grown * low, (x * 0.5 - (x * 0.5).math("rint"))  # of sin(pi x)
    far = (x < 0).choose((grown / f * 2.0**-_HEADROOM).with_sign_of(sign), (x > 35.1).choose(math.inf, grown * 2))
    result = (abs(x) < _FACTORS + 0.5).choose(near, far)
    return x.eq(0).choose(1 / x, ((x < 0) & x.eq(x.math("rint"))).choose(math.nan, result))


def _lgamma(x: Expr) -> Expr:
    high, low = two_sum(*_as_product(x, 17, 8).both)
    near = abs(high).math("log") + low / high
    exponent, f = _stirling(x)
    high, low = exponent.both
    far = (x < 0).choose(high - abs(f).math("log") + low, high + low)
    far = (x > _TOO_LARGE_FOR_PAIRS).choose((x - 0.5) * (x.math("log") - 1) + 0.4189385, far)
    result = (abs(x) < _FACTORS + 0.5).choose((x.math("rint") > 0).choose(near, 0 - near), far)
    distance = x - (root := Pair.of(x, _HARDEST_ROOT).both)[0] - root[1]
    slope = fit(distance, lambda d: _true_digamma(_HARDEST_ROOT + d / 2), -(2.0**-15), 2.0**-15, 1)
    result = (abs(distance) < 2.0**-15).choose(distance * slope, result)
    return ((x <= 0) & x.eq(x.math("rint"))).choose(math.inf, result)


def _digamma(x: Expr) -> Expr:
    """Below 0, by reflection."""
    z = (x < 0).choose(1 - x, x)
    root, root_rest = Pair.of(x, _DIGAMMA_ROOT).both
    slope = fit(z, lambda x: _true_digamma(x) / (x - _DIGAMMA_ROOT), 1, 2, 10, 1.5)
    pieces = {
        4: fit(z, _true_digamma, 2, 4, 10, 3),
        2: (z - root - root_rest) * slope,
        1: (z * fit(z, lambda x: _true_digamma(x + 1), 0, 1, 10, 0.5) - 1) / z,
    }
    result = z.math("log") + fit(1 / z, lambda u: (_true_digamma(1 / u) + math.log(u)) / u, 0, 0.25, 5) / z
    for end, piece in pieces.items():
        result = (z < end).choose(piece, result)
    sine, cosine = (trigonometry.half_turns(name, x) for name in ("sinpi", "cospi"))
    return (x < 0).choose(sine.eq(0).choose(math.nan, result - cosine / sine * math.pi), result)


FORMULAS: dict[str, Callable[..., Expr]] = {"tgamma": _tgamma, "lgamma": _lgamma, "digamma": _digamma}
