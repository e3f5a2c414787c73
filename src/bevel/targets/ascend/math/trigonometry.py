"""sin, cos and tan in float32 and int32, within 4 ulp at every finite angle."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from bevel.ir.expr import Expr
from bevel.ir.types import F32, I32
from bevel.passes.math.polynomials import fit
from bevel.targets.ascend.math import fitting
from bevel.targets.ascend.math.exact import ROUNDER, head, parts

LARGEST_SMALL_ANGLE = 12_800  # under 2**13 quarter turns
_DIGIT, _COLUMNS = 15, 5  # bits, so that a sum of products fits 32; digits of the fraction of a turn
_DIGIT_MASK, _SIGN = (1 << _DIGIT) - 1, -(1 << 31)


@functools.cache
def _pi() -> Fraction:
    """To 256 bits, by Machin's formula."""

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** k * ((1 << 272) // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(64))

    return Fraction(16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239), 1 << 272)


def _reduce_small(size: Expr) -> tuple[Expr, Expr]:
    """Cody and Waite's reduction: pi / 2 is taken off in parts so short that their multiples are exact."""
    rounded = size * (2 / math.pi) + ROUNDER
    quarters, rest = rounded - ROUNDER, _pi() / 2
    for bits in (10, 22, 34, 46, 100):
        part = Fraction(round(rest * 2**bits), 2**bits)
        size, rest = size - quarters * float(part), rest - part
    return size, rounded.bits


def _digits_of_turn(first: Expr) -> list[Expr]:
    """Those of 1 / (2 pi), from the one with this index, which is under 8. Digit 0 is before the point."""
    digits = [int(2 ** (_DIGIT * k) / (2 * _pi())) & _DIGIT_MASK for k in range(_COLUMNS + 2 + 7)]
    window = [(first >> 2) * (later - digit) + digit for digit, later in zip(digits, digits[4:])]
    for step in (2, 1):
        stays = (first & step).eq(0)
        window = [stays.choose(digit, later) for digit, later in zip(window, window[step:])]
    return window


def _reduce_large(size: Expr) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction: only those digits of 1 / (2 pi) are used that bear on the fraction of a turn."""
    place = (size.bits >> 23) - (150 - _DIGIT)  # of the mantissa's last bit, from that of 2**-15
    first = place * 274 >> 12  # place // 15
    shifter, mantissa = (place - first * _DIGIT + 127 << 23).as_float.to(I32), size.bits & 0x7FFFFF | 0x800000
    low = (mantissa & _DIGIT_MASK) * shifter
    high = (mantissa >> _DIGIT) * shifter + (low >> _DIGIT)
    own, window = (low & _DIGIT_MASK, high & _DIGIT_MASK, high >> _DIGIT), _digits_of_turn(first)

    # The biases round to the nearest quarter turn, and make the lower half of the fraction signed.
    fraction, carry = list[Expr](), low.like(0)
    for column, bias in reversed(list(enumerate((1 << 12, 0, 1 << 14, 0, 0)))):
        total = sum((x * y for x, y in zip(own, window[column:])), carry + bias)
        fraction, carry = [total & _DIGIT_MASK, *fraction], total >> _DIGIT
    upper, lower = ((fraction[k] << _DIGIT) + fraction[k + 1] for k in (0, 2))
    whole = (upper & (1 << 28) - 1) - (1 << 27)
    rough = whole.to(F32)
    fine = (whole - rough.to(I32)).to(F32) + (lower - (1 << 29)).to(F32) * 2.0**-30
    leading, unit = head(rough + fine), 2 * math.pi * 2.0**-30
    unit_head, unit_tail = parts(unit)
    angle = leading * unit_head + (leading * unit_tail + (rough - leading + fine) * unit)
    return angle + size * 0, upper >> 28  # NaN, if the size is not finite


def evaluate(name: str, x: Expr) -> Expr:
    """Both reductions are written out. `skip_large_angles` drops the long one for tiles that can do without."""
    large, small = _reduce_large(size := abs(x)), _reduce_small(size)
    angle, quadrant = ((size <= LARGEST_SMALL_ANGLE).choose(*pair) for pair in zip(small, large))
    square, is_even = angle * angle, (quadrant & 1).eq(0)
    if name == "tan":
        tangent = angle + angle * square * fit(square, "tan")
        return (is_even.choose(tangent, -1 / tangent).bits + (x.bits & _SIGN)).as_float
    sine, cosine = angle + angle * square * fit(square, "short sin"), square * fit(square, "short cos") + 1
    if name == "cos":
        return (is_even.choose(cosine, sine).bits + (quadrant + 1 >> 1 << 31)).as_float
    return (is_even.choose(sine, cosine).bits + (quadrant >> 1 << 31) + (x.bits & _SIGN)).as_float


def half_turns(name: str, x: Expr) -> Expr:
    """`sinpi` or `cospi`, whose reduction is exact."""
    turn = x - (x * 0.5).math("rint") * 2
    rounded = turn * 2 + ROUNDER
    angle, quadrant = turn - (rounded - ROUNDER) * 0.5, rounded.bits + (name == "cospi")
    square = angle * angle
    first, rest = fitting.split_fit(square, lambda s: math.sin(math.pi * s**0.5) * s**-0.5, 0, 1 / 16, 4)
    cosine = square * fitting.fit(square, lambda s: (math.cos(math.pi * s**0.5) - 1) / s, 0, 1 / 16, 3) + 1
    result = ((quadrant & 1).eq(0).choose(angle * first + angle * rest, cosine).bits + (quadrant >> 1 << 31)).as_float
    return result.eq(0).choose(x * 0 if name == "sinpi" else 0, result)
