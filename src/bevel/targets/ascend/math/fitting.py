"""Polynomials for the special functions. None is tabulated: each is fitted to the function written beside its use."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.targets.ascend.math.exact import parts

Curve = Callable[[float], float]
Split = tuple[Expr, Expr]  # a constant of 12 bits, and a smaller rest, so that their sum is rounded only once


def coefficients(curve: Curve, low: float, high: float, degree: int, centre: float = 0) -> list[float]:
    """Of the Chebyshev interpolant, in powers of the distance from `centre`. The constant term comes first."""
    series = Chebyshev.interpolate(np.vectorize(lambda t: curve(t + centre)), degree, (low - centre, high - centre))
    return [float(x) for x in series.convert(kind=Polynomial).coef]


def split_fit(x: Expr, curve: Curve, low: float, high: float, degree: int, centre: float = 0) -> Split:
    constant, *others = coefficients(curve, low, high, degree, centre)
    first, rest = parts(constant)
    return x.like(first), (x - centre).polynomial([rest, *others])


def fit(x: Expr, curve: Curve, low: float, high: float, degree: int, centre: float = 0) -> Expr:
    first, rest = split_fit(x, curve, low, high, degree, centre)
    return rest + first


def piecewise(x: Expr, pieces: Sequence[tuple[float, Split]], beyond: Split) -> Split:
    """The first piece whose end lies above `x`."""
    for end, piece in reversed(pieces):
        beyond = (x < end).choose(piece[0], beyond[0]), (x < end).choose(piece[1], beyond[1])
    return beyond


def at_most(x: Expr, limit: float) -> Expr:
    """It keeps a NaN."""
    return x.apply(ops.MINIMUM, x, limit)
