"""Arithmetic that keeps the bits that float32 would round away, for cores with no float64 and no fused multiply-add."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from bevel.ir.expr import Expr
from bevel.passes.math import polynomials

ROUNDER = 1.5 * 2.0**23  # adding it rounds to a whole number, which is then in the low bits
_UP, _DOWN = 2.0**64, 0.25  # scales, for a product whose error would underflow and for one that might overflow


def head(x: Expr) -> Expr:
    """Its first 12 bits. The product of two such numbers is exact."""
    return (x.bits & -(1 << 12)).as_float


def parts(number: float) -> tuple[float, float]:
    """A constant's first 12 bits, and the rest."""
    mantissa, exponent = math.frexp(number)
    first = math.ldexp(round(mantissa * 2**12), exponent - 12)
    return first, number - first


def two_sum(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its error."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def two_product(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The rounded product and its error, by Dekker's method."""
    product, x_head, y_head = x * y, head(x), head(y)
    x_tail, y_tail = x - x_head, y - y_head
    return product, (x_head * y_head - product) + x_head * y_tail + x_tail * y_head + x_tail * y_tail


class Pair(NamedTuple):
    """A number as the sum of two floats, which hold about 46 bits. `low` is None where it is known to be 0."""

    high: Expr
    low: Expr | None

    @classmethod
    def of(cls, like: Expr, number: float) -> Pair:
        high = float(np.float32(number))
        return cls(like.like(high), like.like(number - high) if number != high else None)

    @property
    def both(self) -> tuple[Expr, Expr]:
        return self.high, self.high.like(0) if self.low is None else self.low

    def plus(self, other: Pair) -> Pair:
        total, error = two_sum(self.high, other.high)
        return Pair(total, sum((x.low for x in (self, other) if x.low is not None), error))

    def times(self, factor: Expr) -> Pair:
        product, error = two_product(self.high, factor)
        return Pair(product, error if self.low is None else self.low * factor + error)

    def times_pair(self, other: Pair) -> Pair:
        product, error = self.times(other.high).both
        return Pair(product, error if other.low is None else self.high * other.low + error)

    def over(self, other: Pair) -> Pair:
        quotient = self.high / other.high
        product, error = other.times(quotient).both
        return Pair(quotient, (self.high - product - error + self.both[1]) / other.high)


def long_log2(x: Expr) -> tuple[Expr, Expr]:
    """As 12 bits and a tail, good to about 31 in all.

    log(m) is 2 atanh(s), with s = (m - 1) / (m + 1). That is split into the atanh of 8 bits of s, whose cube is exact,
    and the atanh of a small rest.
    """
    exponent, mantissa = polynomials.exponent_and_mantissa(x)
    f = mantissa - 1
    short = ((f / (f + 2)).bits + (1 << 15) & -(1 << 16)).as_float
    rest = (f - short * 2 - short * head(f) - short * (f - head(f))) / (f + 2 - f * short)
    linear, square = short * 3, short * short
    cube = square * short
    small = rest * (rest * rest + 3) + cube * square * polynomials.fit(square, "atanh tail")
    high = head(linear + cube + small)  # of three times the atanh
    low, factor = linear - high + cube + small, 2 / (3 * math.log(2))
    factor_head, factor_tail = parts(factor)
    high, low = high * factor_head, high * factor_tail + low * factor
    total = head(exponent + high + low)
    return total, exponent - total + high + low


def _sum_rounded_to_odd(x: Expr, y: Expr) -> Expr:
    total, error = two_sum(x, y)
    signs = total.bits + (error.bits & -(1 << 31))  # negative if they differ, and so if the sum is too far from zero
    return error.eq(0).choose(total, (total.bits - (signs >> 31) | 1).as_float)


def fused_multiply_add(x: Expr, y: Expr, z: Expr) -> Expr:
    """x * y + z with one rounding, by Boldo and Melquiond's method, scaled to keep clear of the ends of the range."""
    plain = x * y
    is_large, is_tiny = abs(plain) > 2.0**100, (abs(plain) < 2.0**-100) & (abs(z) < 2.0**-70)
    scale = is_large.choose(x.like(_DOWN), is_tiny.choose(x.like(_UP), 1))
    addend = (is_large & (abs(z) < 1)).choose(z, z * scale)  # such a z only breaks a tie, and must not vanish
    product, error = two_product(x * scale, y)
    total, lost = two_sum(addend, product)
    correction = _sum_rounded_to_odd(lost, error)
    scaled = total + correction
    result = scaled / scale

    # A subnormal result is rounded again by that division, which may have met a tie that the exact sum is not on.
    excess, residue = scaled - result * scale, (total - scaled) + correction
    is_false_tie = is_tiny & abs(excess).eq(_UP * 2.0**-150) & (excess * 2.0**120 * residue > 0)
    result = is_false_tie.choose((scaled + excess) / scale, result)

    # What is left: zeros, whose sign that arithmetic loses, and results that are not finite.
    is_product = z.eq(0) & (abs(x) > 0) & (abs(y) > 0)
    is_addend = (abs(x) < math.inf) & (abs(y) < math.inf) & abs(z).eq(math.inf)
    special = is_product.choose(plain, is_addend.choose(z, plain + z))
    return ((abs(scaled) > 0) & (abs(scaled) < math.inf)).choose(result, special)
