"""NVIDIA's libdevice, by its `__nv_*` symbols. What is not an op of the IR is written in terms of those that are."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, OpDef, Value
from bevel.ir.special_functions import SPECIAL
from bevel.ir.types import F32, F64, I32, I64, DType

_ARITHMETIC = re.compile(r"(?:[fd](add|sub|mul|div|rcp|sqrt|rsqrt)|(fma)f?)_(r[nzud])")
_CONVERSION = re.compile(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzud])")
_WHOLE_NUMBER = {"rn": "rint", "rz": "trunc", "ru": "ceil", "rd": "floor"}


def call(b: Builder, symbol: str, operands: Sequence[Value], dtype: DType) -> Value | None:
    """The result of the function, or None if Bevel does not have it."""
    if not symbol.startswith("__nv_"):
        return None
    name, args = symbol.removeprefix("__nv_").removeprefix("fast_"), [Expr(b, value) for value in operands]
    result: Expr | None = None
    if found := _ARITHMETIC.fullmatch(name):
        result = _arithmetic(found[1] or found[2], found[3], args)
    elif found := _CONVERSION.fullmatch(name):
        result = _convert(args[0], dtype, found[3], "u" in (found[1][0], found[2][0]))
    elif "_as_" in name:
        result = args[0].view(dtype)
    else:
        for stem in (name, name.removesuffix("f"), name.removesuffix("d"), name.removesuffix("ll")):
            if stem in _FUNCTIONS:
                result = _FUNCTIONS[stem](*args)
            elif stem in ops.MATH:
                kind = ops.MATH[stem]
                result = args[0].apply(kind, *args, approximate="approximate" in kind.attrs and "fast_" in symbol)
            if result:
                break
    return None if result is None else result.to(dtype, unsigned=result.dtype.bits == 1).value


def _next_toward(x: Expr, goes_up: Expr) -> Expr:
    from_zero = goes_up.choose(x.bits.like(1), (1 << x.dtype.bits - 1) + 1)
    return x.eq(0).choose(from_zero, (x > 0).eq(goes_up).choose(x.bits + 1, x.bits - 1)).view(x.dtype)


def _next_after(x: Expr, y: Expr) -> Expr:
    return (x.ne(x) | y.ne(y)).choose(x + y, x.eq(y).choose(y, _next_toward(x, y > x)))


def _directed(nearest: Expr, too_low: Expr, too_high: Expr, mode: str) -> Expr:
    """Move a result that was rounded to nearest, if that went the wrong way."""
    up = {"ru": too_low, "rd": too_low.like(0), "rz": too_low & (nearest < 0)}[mode]
    down = {"rd": too_high, "ru": too_low.like(0), "rz": too_high & (nearest > 0)}[mode]
    return (up | down).choose(_next_toward(nearest, up), nearest)


def _residue(x: Expr, y: Expr, quotient: Expr) -> Expr:
    """With the sign of x - quotient * y, in float32 alone. A small one is scaled, so that it cannot underflow."""
    scale, is_first = (abs(x) < 2.0**-60).choose(x.like(2.0**64), 1), abs(quotient) < abs(y)
    return (is_first.choose(quotient, y) * -scale).fma(is_first.choose(y, quotient), x * scale)


def _arithmetic(name: str, mode: str, args: list[Expr]) -> Expr | None:
    x = args[0]
    if name == "rcp":
        name, args = "div", [x.like(1), x]
    if name == "rsqrt":
        return x.to(F64).math("rsqrt")
    kind = ops.TABLE[name]
    nearest = x.apply(kind, *args, exact="exact" in kind.attrs)
    if mode == "rn":
        return nearest
    if x.dtype is not F32:
        return None
    if name == "div":
        error = _residue(x, args[1], nearest) * x.like(1).with_sign_of(args[1])
        return _directed(nearest, error > 0, error < 0, mode)
    wide, result = [arg.to(F64) for arg in args], nearest.to(F64)  # products of two float32 are exact in float64
    if name == "sqrt":
        error = wide[0] - result * result
    elif name == "mul":
        error = wide[0] * wide[1] - result
    else:
        a, b = (wide[0] * wide[1], wide[2]) if name == "fma" else (wide[0], wide[1] if name == "add" else -wide[1])
        total = a + b
        part = total - a
        error = (total - result) + ((a - (total - part)) + (b - part))
        if mode == "rd":  # an exact zero is negative, unless both terms are 0.0
            nearest = (total.eq(0) & (a.bits | b.bits).ne(0)).choose(-0.0, nearest)
    return _directed(nearest, error > 0, error < 0, mode)


def _convert(x: Expr, to: DType, mode: str, unsigned: bool) -> Expr:
    if to.is_int:
        return x.math(_WHOLE_NUMBER[mode]).to(to, unsigned)
    nearest = x.to(to, unsigned)
    if mode == "rn":
        return nearest
    back = nearest.to(x.dtype, unsigned)
    if x.dtype.is_float:
        return _directed(nearest, back < x, back > x, mode)
    less = ops.LTU if unsigned else ops.LT
    saturated = nearest >= 2.0 ** (x.dtype.bits - (not unsigned))
    return _directed(nearest, x.apply(less, back, x), x.apply(less, x, back) | saturated, mode)


def _round_half_away(x: Expr) -> Expr:
    """With a whole half, the number just below 0.5 would be rounded up by the sum."""
    almost_half = x.like(0.5 - 2.0 ** (-25 if x.dtype is F32 else -54))
    return x.apply(ops.ADD, x, almost_half.with_sign_of(x), exact=True).math("trunc")


def _scale(x: Expr, exponent: Expr) -> Expr:
    """In steps that cannot overflow by themselves, with the step that may round last."""
    stride, most, fraction_bits = (969, 2200, 52) if x.dtype is F64 else (102, 300, 23)
    left, one = exponent.max(-most).min(most), x.like(1).bits
    step = (left / stride).min(2).max(-2)
    for part in (left - step * stride, (step / 2) * stride, (step - step / 2) * stride):
        x = x * ((part.to(one.dtype) << fraction_bits) + one).as_float
    return x


def _whole_power(x: Expr, n: Expr) -> Expr:
    """float32 cannot hold every int32, so a large exponent is applied in two parts that it can."""
    if x.dtype is F64 or (isinstance(n.value, Const) and abs(n.value.number) <= 2**24):
        return x.math("pow", n.to(x.dtype))
    rest = ((n > 2**24) | (n < -(2**24))).choose(n.apply(ops.REM, n, 128), 0)
    return x.math("pow", (n - rest).to(F32)) * x.math("pow", rest.to(F32))


def _exponent(x: Expr) -> Expr:
    return (x.eq(0) | x.ne(x)).choose(-(2**31), x.math("logb").to(I32))


def _popcount(x: Expr) -> Expr:
    return x.apply(ops.POPCOUNT, x)


def _leading_zeros(x: Expr) -> Expr:
    for shift in (1 << k for k in range(x.dtype.bits.bit_length() - 1)):
        x = x | x >> shift
    return _popcount(~x)


def _reverse_bits(x: Expr) -> Expr:
    for width in (1 << k for k in range(x.dtype.bits.bit_length() - 1)):
        low_halves = ((1 << x.dtype.bits) - 1) // ((1 << width) + 1)
        x = (x >> width & low_halves) | (x & low_halves) << width
    return x


def _permute_bytes(x: Expr, y: Expr, selectors: Expr) -> Expr:
    pool, result = y.to(I64, True) << 32 | x.to(I64, True), x.like(0)
    for byte in range(4):
        result = result | ((pool >> ((selectors >> 4 * byte & 7) * 8).to(I64)).to(I32) & 0xFF) << 8 * byte
    return result


def _signed_multiply_high(x: Expr, y: Expr) -> Expr:
    return x.apply(ops.MULHIU, x, y) - (x < 0).choose(y, 0) - (y < 0).choose(x, 0)


def _low_24(x: Expr) -> Expr:
    return x.apply(ops.SHR, x << 8, 8)


def _half_sum(unsigned: bool, carry: int) -> Callable[[Expr, Expr], Expr]:
    return lambda x, y: (x.to(I64, unsigned) + y.to(I64, unsigned) + carry) >> 1


def _op(kind: OpDef) -> Callable[..., Expr]:
    return lambda *args: args[0].apply(kind, *args)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("abs", "llabs", "fabs"), _op(ops.ABS)),
    **dict.fromkeys(("umulhi", "umul64hi"), _op(ops.MULHIU)),
    **dict.fromkeys(("mulhi", "mul64hi"), _signed_multiply_high),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("nearbyint", "llrint"), lambda x: x.math("rint")),
    **dict.fromkeys(("finite", "isfinite"), lambda x: abs(x) < math.inf),
    **dict.fromkeys(("ldexp", "scalbn"), _scale),
    **{name: _op(kind) for name, kind in SPECIAL.items()},
    "jn": lambda n, x: n.to(F64).math("jn", x.to(F64)),
    "yn": lambda n, x: n.to(F64).math("yn", x.to(F64)),
    "fdivide": _op(ops.DIV),
    "fma": _op(ops.FMA),
    "fmod": _op(ops.REM),
    "powi": _whole_power,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf),
    "signbit": lambda x: x.bits < 0,
    "copysign": Expr.with_sign_of,
    "nextafter": _next_after,
    "fdim": lambda x, y: (x <= y).choose(0, x - y),
    "saturate": lambda x: (x > 0).choose(x.min(1), 0),
    "ilogb": _exponent,
    "rcp64h": lambda x: ((1 / (x.bits & -(2**32)).as_float).bits & -(2**32)).as_float,
    "double2hiint": lambda x: x.bits >> 32,
    "double2loint": lambda x: x.bits,
    "hiloint2double": lambda high, low: (high.to(I64) << 32 | low.to(I64, True)).as_float,
    "popc": _popcount,
    "clz": _leading_zeros,
    "ffs": lambda x: x.eq(0).choose(0, _popcount(x ^ x - 1)),
    "brev": _reverse_bits,
    "byte_perm": _permute_bytes,
    "mul24": lambda x, y: _low_24(x) * _low_24(y),
    "umul24": lambda x, y: (x & 0xFFFFFF) * (y & 0xFFFFFF),
    "sad": lambda x, y, z: (x < y).choose(y - x, x - y) + z,
    "usad": lambda x, y, z: x.below(y).choose(y - x, x - y) + z,
    "hadd": _half_sum(False, 0),
    "rhadd": _half_sum(False, 1),
    "uhadd": _half_sum(True, 0),
    "urhadd": _half_sum(True, 1),
}
