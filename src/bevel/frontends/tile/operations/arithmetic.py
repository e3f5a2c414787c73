"""The language's functions on numbers."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bevel.frontends import libdevice
from bevel.frontends.tile.operations.atomics import element_at
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.scalars import (
    Number,
    Scalar,
    apply,
    as_float,
    binary,
    cast,
    ceildiv,
    constant,
    matched,
    plain,
    power,
    scalar,
    select,
)
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir import ops
from bevel.ir.nodes import OpDef
from bevel.ir.types import F32

Function = Callable[..., Any]


def _on_floats(kind: OpDef) -> Function:
    return lambda *args: apply(kind, *map(as_float, matched(*args)))


def _from_libdevice(symbol: str, *args: Scalar) -> Scalar:
    f, type = current().floating, args[0].dtype
    values = [f.cast(x.value, F32) if x.value.dtype.is_narrow_float else x.value for x in args]
    if (result := libdevice.call(f, f"__nv_{symbol}", values, values[0].dtype)) is None:
        raise fault("unsupported-op", f"Bevel has no `{symbol}` for {type}", "round to nearest, or use float32")
    return Scalar(f.cast(result, type.ir), type)


def _library(symbol: str) -> Function:
    return lambda *args: _from_libdevice(symbol, *map(as_float, matched(*args)))


def _rounded(symbol: str, arity: int) -> Function:
    def function(*args: Any, rounding_mode: str = "rn") -> Scalar:
        return _library(f"{symbol}_{(*args[arity:], rounding_mode)[0]}")(*args[:arity])  # type: ignore[no-any-return]

    return function


def _extreme(kind: OpDef, of_constants: Function) -> Function:
    def function(*args: Any) -> Any:
        if not any(isinstance(arg, Number) for arg in args):
            return of_constants(args)
        return plain(functools.reduce(lambda x, y: binary(kind, x, y), args))

    return function


minimum, maximum = _extreme(ops.MIN, min), _extreme(ops.MAX, max)


def lazy_select(cond: Any, *arms: Callable[[], Any]) -> Any:
    """`T.if_then_else` works out only the chosen argument, so the other may stray or hold an atomic."""
    kernel, flag, values = current().device, cast(cond, "bool"), []
    for taken, arm in zip((flag, ~flag), arms):
        with kernel.wanted_if(taken.value) if kernel else contextlib.nullcontext():
            values.append(value.read() if isinstance(value := arm(), Number) else value)
    return plain(select(flag, *values))


def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    return lazy_select(cond, lambda: t, lambda: f)


def _cast(value: Any, dtype: Any, round: str | None = "", sat: bool = True, rbits: Any = None) -> Scalar:
    if round not in (None, "", "rn") or rbits is not None:
        raise fault("unsupported-op", "`T.cast` rounds to nearest only")
    if not sat and scalars.dtype(dtype).ir.is_float and scalars.dtype(dtype).bits == 8:
        raise fault("unsupported-op", "`T.cast` to an 8-bit float always saturates", "leave `sat` out")
    return cast(value, dtype)


def _reinterpret(value: Any, dtype: Any) -> Scalar:
    """Takes its arguments in either order, as TileLang does."""
    if isinstance(value, str):
        value, dtype = dtype, value
    source, type = scalar(value), scalars.dtype(dtype)
    if source.dtype.ir.bits != type.ir.bits:
        raise fault("bad-type", f"`T.reinterpret` keeps the bits, but {source.dtype} and {type} differ in width")
    return Scalar(current().floating.bitcast(source.value, type.ir), type)


def _limit(end: str, dtype: Any) -> Scalar:
    type = scalars.dtype(dtype)
    if type is scalars.BOOL:
        return constant(end == "max", type)
    limits = ml_dtypes.finfo(type.numpy) if type.ir.is_float else np.iinfo(type.numpy)
    return constant((float if type.ir.is_float else int)(getattr(limits, end)), type)


def _infinity(dtype: Any) -> Scalar:
    if not scalars.dtype(dtype).ir.is_float:
        raise fault("bad-type", f"{scalars.dtype(dtype)} has no infinity", "use `T.max_value`")
    return constant(math.inf, scalars.dtype(dtype))


def _round(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise fault(
            "bad-argument", f"`T.round` has no mode `{rounding_mode}`", "use ties-to-even or ties-away-from-zero"
        )
    return _whole(_on_floats(ops.MATH["rint"]) if rounding_mode == "ties-to-even" else _library("round"))(x)


def _whole(function: Function) -> Function:
    return lambda x: scalar(x) if scalar(x).dtype.ir.is_int else function(x)


def _sigmoid(x: Any) -> Scalar:
    read = as_float(x)
    wide = cast(read, "float32") if read.dtype.ir.is_narrow_float else read
    return cast(1 / (1 + apply(ops.MATH["exp"], -wide)), read.dtype)


def _dp4a(A: Any, B: Any, C: Any) -> None:
    products = (cast(element_at(A, k), "int32") * cast(element_at(B, k), "int32") for k in range(4))
    element_at(C).write(sum(products, scalar(element_at(C))))


_PLAIN = "exp exp2 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf"
FUNCTIONS: dict[str, Function] = {
    **{name: _on_floats(ops.MATH[name]) for name in (*_PLAIN.split(), "atan2", "hypot")},
    **{name: _whole(_on_floats(ops.MATH[name])) for name in ("floor", "ceil", "trunc")},
    **{name: _library(name) for name in ("exp10", "copysign", "nextafter")},
    **{f"ieee_{name}": _rounded(f"f{name}", 2) for name in ("add", "sub", "mul")},
    "ieee_fdiv": _rounded("fdiv", 2),
    "ieee_fmaf": _rounded("fmaf", 3),
    "ieee_frcp": _rounded("frcp", 1),
    "ieee_fsqrt": _rounded("fsqrt", 1),
    "ieee_frsqrt": _on_floats(ops.MATH["rsqrt"]),
    "fast_rcp": lambda x: 1 / as_float(x),
    "fmod": _on_floats(ops.REM),
    "ldexp": lambda x, n: _from_libdevice("ldexp", as_float(x), cast(n, "int32")),
    "nearbyint": _round,
    "round": _round,
    "sigmoid": _sigmoid,
    "pow": power,
    "abs": abs,
    "min": minimum,
    "max": maximum,
    "clamp": lambda dst, min_val, max_val: minimum(maximum(dst, min_val), max_val),
    "isnan": lambda x: (read := scalar(x)) != read,
    "isinf": lambda x: abs(as_float(x)) == math.inf,
    "isfinite": lambda x: abs(as_float(x)) < math.inf,
    "popcount": lambda x: apply(ops.POPCOUNT, scalar(x)),
    "clz": lambda x: cast(_from_libdevice("clz", scalar(x)), "int32"),
    "dp4a": _dp4a,
    "ceildiv": ceildiv,
    "cdiv": ceildiv,
    "align_up": lambda x, multiple: ceildiv(x, multiple) * multiple,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "truncdiv": lambda x, y: plain(binary(ops.DIV, x, y)),
    "truncmod": lambda x, y: plain(binary(ops.REM, x, y)),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "And": lambda x, y: cast(x, "bool") & cast(y, "bool"),
    "Or": lambda x, y: cast(x, "bool") | cast(y, "bool"),
    "Not": lambda x: ~cast(x, "bool"),
    "if_then_else": if_then_else,
    "Select": if_then_else,
    "likely": lambda cond: cond,
    "cast": _cast,
    "Cast": lambda dtype, value: cast(value, dtype),
    "IntImm": lambda dtype, value: cast(value, dtype),
    "FloatImm": lambda dtype, value: cast(value, dtype),
    "reinterpret": _reinterpret,
    "infinity": _infinity,
    "min_value": functools.partial(_limit, "min"),
    "max_value": functools.partial(_limit, "max"),
}
# The fast forms may be less exact than the plain ones, so the plain ones serve.
FUNCTIONS |= {f"__{name}": FUNCTIONS[name] for name in ("exp10", "log", "log2", "log10", "sin", "cos", "tan")}
FUNCTIONS["__exp"] = lambda x: apply(ops.MATH["exp"], as_float(x), approximate=True)
