"""What Bevel's numbers mean, in NumPy: conversions, and the functions that NumPy lacks."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bevel.ir.types import F32, F64, I1, Array, DType

TAKE_AN_ORDER = ("jn", "yn")  # C functions whose first argument is an int
MAX_ORDER = 1 << 16  # their time grows with it, and a dead lane may hold anything


_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def unsigned(x: Array) -> Array:
    return x.view(_UNSIGNED[x.itemsize])


def from_number(number: float, dtype: DType) -> Array:
    """A Python number as a `dtype` scalar. Integers wrap, floats round to nearest."""
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return narrow(np.array(float(number)), dtype)
    return from_bits(int(number) & (1 << dtype.bits) - 1, dtype)


def from_bits(bits: int, dtype: DType) -> Array:
    return np.array(bits, f"u{dtype.size}").view(dtype.numpy)


def poison(dtype: DType, shape: tuple[int, ...]) -> Array:
    """What the interpreter puts in elements that no one may use: NaN, or an integer that makes a wild address."""
    return np.full(shape, from_number(np.nan if dtype.is_float else 0x5AA5_5AA5_5AA5_5AA5, dtype))


def convert(x: Array, source: DType, to: DType, is_unsigned: bool = False, toward_zero: bool = False) -> Array:
    """`is_unsigned` says how to read the integer side, whichever side that is."""
    if source.is_narrow_float and to is F32:
        return x.astype(np.float32)
    if source.is_float:
        wide = x.astype(np.float64)
        return narrow(wide, to, toward_zero, source is not F64) if to.is_float else _saturate(wide, to, is_unsigned)
    if is_unsigned:
        x = unsigned(x)
    elif source is I1:
        x = -x.astype(np.int8)
    if to.is_narrow_float:
        return narrow(_to_float64_sticky(x), to)
    return np.asarray(x & 1 if to is I1 else x).astype(to.numpy)


def narrow(x: Array, to: DType, toward_zero: bool = False, is_float32: bool = False) -> Array:
    """Round float64 once, to `to`. Eight-bit floats saturate, as they do on a GPU. `is_float32` if that holds x."""
    if to is F64:
        return x
    if to.bits == 8:
        largest = float(ml_dtypes.finfo(to.numpy).max)
        x = np.asarray(np.clip(x, -largest, largest))
    result = (x if to is F32 else x.astype(np.float32) if is_float32 else _to_float32_sticky(x)).astype(to.numpy)
    if toward_zero:
        result = _step_toward_zero(result, np.abs(result.astype(np.float64)) > np.abs(x))
        if not np.signbit(np.array(-0.0).astype(to.numpy).astype(np.float64)):
            # These formats spell NaN as others spell -0.0.
            result = np.where(np.isnan(result) & ~np.isnan(x), np.zeros_like(result), result)
    return result


def _step_toward_zero(x: Array, where: Array) -> Array:
    bits = unsigned(x)
    return np.asarray(bits - where.astype(bits.dtype)).view(x.dtype)


def _to_float32_sticky(x: Array) -> Array:
    """Round to odd: a second rounding then gives what a single one would have."""
    near = x.astype(np.float32)
    truncated = _step_toward_zero(near, np.abs(near) > np.abs(x))
    return np.asarray(unsigned(truncated) | ((near != x) & ~np.isnan(x)).astype(np.uint32)).view(np.float32)


def _to_float64_sticky(x: Array) -> Array:
    if x.itemsize == 8:
        low = x & 0x7FF
        x = np.where(np.abs(x.astype(np.float64)) >= 2.0**53, x - low | (low != 0).astype(x.dtype) << 11, x)
    return np.asarray(x, np.float64)


def _saturate(x: Array, to: DType, is_unsigned: bool) -> Array:
    low, high = (0, (1 << to.bits) - 1) if is_unsigned else to.limits
    wide = np.uint64 if is_unsigned else np.int64
    inside = np.where((x > low) & (x < float(high)), x, 0).astype(wide)
    return np.where(x <= low, wide(low), np.where(x >= float(high), wide(high), inside)).astype(to.numpy)


def multiply_high(a: Array, b: Array) -> Array:
    wide = object if a.itemsize == 8 else np.uint64
    product = unsigned(a).astype(wide) * unsigned(b).astype(wide)
    return np.array(product >> 8 * a.itemsize, f"u{a.itemsize}")


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != np.float32:
        return libm("fma", 3)(a, b, c)
    # The product is exact in float64. The sum is rounded to odd, so that a second rounding does no harm.
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = np.asarray(product + addend)
    error = (product - (total - (taken := total - product))) + (addend - taken)
    is_inexact = np.isfinite(total) & (error != 0)
    truncated = _step_toward_zero(total, is_inexact & (np.signbit(error) != np.signbit(total)))
    return np.asarray(unsigned(truncated) | is_inexact).view(np.float64).astype(np.float32)


@functools.cache
def libm(name: str, arity: int) -> Callable[..., Array]:
    """The C library's function `name`, applied element by element."""
    first = ctypes.c_int if name in TAKE_AN_ORDER else ctypes.c_double
    function = ctypes.CFUNCTYPE(ctypes.c_double, first, *[ctypes.c_double] * (arity - 1))((name, c_math_library()))
    lanewise: Any = np.frompyfunc(function, arity, 1)
    if name in TAKE_AN_ORDER:
        return lambda order, x: np.asarray(
            lanewise(np.nan_to_num(order).clip(-MAX_ORDER, MAX_ORDER).astype(int), x), float
        )
    return lambda *args: np.asarray(lanewise(*args), float)


@functools.cache
def c_math_library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)  # Python links the library in; asking `find_library` would start a process
    return process if hasattr(process, "tgamma") else ctypes.CDLL(ctypes.util.find_library("m"))
