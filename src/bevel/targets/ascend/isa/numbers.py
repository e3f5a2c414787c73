"""How the chips treat NaN, infinities, zeros, subnormals and overflow, as the vendor's tables give it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bevel.ir import numerics
from bevel.ir.types import Array
from bevel.targets.ascend.machine import Element

Function = Callable[..., Any]
COMPARISONS = {name: getattr(operator, name.lower()) for name in ("LT", "GT", "EQ", "LE", "GE", "NE")}
_ROUNDINGS: dict[str, Function] = {
    "RINT": np.rint,
    "ROUND": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "TRUNC": np.trunc,
    "ODD": lambda x: np.where((x != np.trunc(x)) & (np.trunc(x) % 2 == 0), np.trunc(x) + np.sign(x), np.trunc(x)),
}


def _ordering_zeros(function: Function, on_ties: Function) -> Function:
    """NaN wins, and -0.0 is below 0.0."""

    def extreme(a: Array, b: Array) -> Any:
        result = np.asarray(function(a, b))
        if result.dtype.kind in "iu" or not np.count_nonzero(result == 0):
            return result
        bits, tied = numerics.unsigned(result), on_ties(numerics.unsigned(a), numerics.unsigned(b))
        return (bits ^ (bits ^ tied) * (a == b)).view(result.dtype)

    return extreme


maximum, minimum = _ordering_zeros(np.maximum, np.bitwise_and), _ordering_zeros(np.minimum, np.bitwise_or)


_FOLDS = {"Add": (np.add, np.add), "Max": (np.maximum, maximum), "Min": (np.minimum, minimum)}


def neutral(name: str, dtype: Element) -> Array:
    """What `Add`, `Max` or `Min` can take, and leave the other operand as it is."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return np.array({"Add": -0.0, "Max": low, "Min": high}[name], dtype)


def folded(name: str, terms: Array, axis: int) -> Array:
    """`Add`, `Max` or `Min` of one term after another. The axis stays. It must not be the last, which NumPy pairs."""
    whole, function = _FOLDS[name]
    result: Array = whole.reduce(terms, axis, terms.dtype, keepdims=True, initial=neutral(name, terms.dtype))
    if function is not whole and not result.all():  # NumPy does not order zeros
        is_negative = (
            np.signbit(terms).all(axis, keepdims=True) if name == "Max" else np.signbit(terms).any(axis, keepdims=True)
        )
        return np.where(result == 0, np.where(is_negative, -0.0, 0.0).astype(terms.dtype), result)
    return result


def blended(is_first: Array, x: Array, y: Array) -> Array:
    """As `np.where`, which is several times slower when the choices follow no pattern."""
    first, second = numerics.unsigned(x), numerics.unsigned(y)
    return np.asarray(second ^ (first ^ second) * is_first).view(x.dtype)


def divide(x: Array, y: Array) -> Any:
    """Integers truncate."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def relu(x: Array) -> Any:
    return maximum(x, np.zeros(1, x.dtype))


def leaky(x: Array, slope: Array) -> Any:
    """-0.0 counts as negative."""
    return np.where(np.signbit(x), x * slope, x)


def in_float64(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(np.float64) for x in xs))


def multiply_add(x: Array, y: Array, addend: Array) -> Any:
    """With one rounding, once the result is narrowed to the type of the operands."""
    if x.dtype.kind in "iu":
        return x * y + addend
    product, other = x.astype(np.float64) * y.astype(np.float64), addend.astype(np.float64)
    total = product + other
    part = total - product
    lost = (product - (total - part)) + (other - part)
    is_even = total.view(np.int64) & 1 == 0  # rounding to odd makes the later rounding the only one that counts
    return np.where(is_even & (np.abs(lost) > 0), np.nextafter(total, np.copysign(np.inf, lost)), total)


def clamped(values: Array) -> Array:
    """A float result in saturating mode."""
    largest = ml_dtypes.finfo(values.dtype).max
    return np.where(np.isnan(values), 0, np.clip(values, -largest, largest)).astype(values.dtype)


def saturating(function: Function, dtype: Element) -> Function:
    """Integer arithmetic that stops at the limits of its type."""
    limits = np.iinfo(dtype)
    return lambda *xs: np.clip(function(*(x.astype(np.int64) for x in xs)), limits.min, limits.max).astype(dtype)


def flushed(values: Array) -> Array:
    """Subnormals become zeros of their sign."""
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)


def flushing(function: Function, dtype: Element) -> Function:
    """The 950's Exp, Ln, Sqrt and Div have no subnormals, in or out, unless a call asks for precision."""
    return lambda *xs: flushed(np.asarray(function(*map(flushed, xs))).astype(dtype))


@functools.cache
def _halves_widened() -> Array:
    return np.arange(1 << 16).astype(np.uint16).view(np.float16).astype(np.float64).astype(np.float32)


def widened(x: Array) -> Array:
    """To float32. NumPy converts half in software, and a table is quicker."""
    return _halves_widened().take(x.view(np.uint16)) if x.dtype == np.float16 else x.astype(np.float32, copy=False)


def _plainly_converted(x: Array, dtype: Element, rounding: Function) -> Array | None:
    """In the common cases, where one of NumPy's own conversions gives the same."""
    if x.dtype.kind in "iu":
        is_whole = dtype.kind in "iu" and (np.can_cast(x.dtype, dtype) or _is_within(x, dtype))
        is_rounded_once = rounding is np.rint and (dtype == np.float32 or (dtype.kind == "f" and x.itemsize <= 2))
        return x.astype(dtype) if is_whole or is_rounded_once else None
    if not isinstance(rounding, np.ufunc) or (x.itemsize > 4 and dtype.kind not in "iu"):
        return None
    if dtype.kind in "iu":
        whole = rounding(x if x.itemsize > 4 else widened(x))
        return np.asarray(whole, dtype) if _is_within(whole, dtype) else None
    if dtype == x.dtype:
        return np.asarray(rounding(widened(x)) + np.float32(0), dtype)
    return np.asarray(widened(x), dtype) if rounding is np.rint else None


def _is_within(x: Array, dtype: Element) -> bool:
    limits = np.iinfo(dtype)
    return bool(x.size and limits.min <= x.min().item() and x.max().item() <= limits.max)


def converted(x: Array, dtype: Element, mode: str) -> Array:
    """Integers saturate, and NaN becomes 0. A float that is rounded to a whole number is never -0.0."""
    rounding = _ROUNDINGS.get(mode, np.rint)
    if (plain := _plainly_converted(x, dtype, rounding)) is not None:
        return plain
    wide: Array = x.astype(np.longdouble if x.dtype.itemsize == 8 else np.float64)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(np.nan_to_num(rounding(wide)).astype(np.longdouble), limits.min, limits.max), dtype)
    if dtype == x.dtype:
        return np.asarray(rounding(wide) + 0.0, dtype)
    form = ml_dtypes.finfo(dtype)
    last_bit = np.maximum(np.frexp(wide)[1] - 1, form.minexp) - form.nmant
    nearest = np.ldexp(rounding(np.ldexp(wide, -last_bit)), last_bit).astype(np.float64)
    turns_back = {"TRUNC": True, "ODD": True, "FLOOR": wide > 0, "CEIL": wide < 0}.get(mode, False)
    finite = np.clip(nearest, -float(form.max), float(form.max))
    return np.asarray(np.where(turns_back & np.isfinite(wide), finite, nearest), dtype)
