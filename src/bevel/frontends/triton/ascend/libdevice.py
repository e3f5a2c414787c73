"""Triton-Ascend's libdevice: NVIDIA's functions, which here take narrow floats too, and a few more."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.extra.cuda import libdevice as nvidia

from bevel.errors import MissingName, calling_line
from bevel.frontends.triton.ascend import tiles
from bevel.frontends.triton.ascend.calls import builtin
from bevel.frontends.triton.ascend_mode import MODE

_OF_TRITON = "umulhi exp exp2 log log2 cos sin sqrt sqrt_rn rsqrt div_rn erf floor ceil fdiv fma abs"


def is_narrow_float(x: Any) -> bool:
    return isinstance(x, tl.tensor) and x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Narrow floats go through float32, and the result is rounded once."""

    @functools.wraps(function, assigned=["__name__"], updated=[])
    def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        def wide(x: Any) -> Any:
            return _semantic.cast(x, tl.float32) if is_narrow_float(x) else x

        given = [x for x in (*args, *kwargs.values()) if isinstance(x, tl.tensor) and x.dtype.is_floating()]
        result = function(*map(wide, args), **{name: wide(x) for name, x in kwargs.items()}, _semantic=_semantic)
        is_narrow = given and all(x.dtype == given[0].dtype for x in given) and is_narrow_float(given[0])
        return _semantic.cast(result, given[0].dtype) if is_narrow and result.dtype.is_floating() else result

    return builtin(call)


@builtin
def relu(arg0: Any, _semantic: Any = None) -> Any:
    x = _semantic.to_tensor(arg0)
    return tl.maximum(x, _semantic.full([], 0, x.dtype), tl.PropagateNan.ALL, _semantic=_semantic)


@widened
def signbit(arg0: Any, _semantic: Any = None) -> Any:
    """Triton-Ascend's gives a bool, and NVIDIA's an integer."""
    sign = nvidia.signbit(arg0, _semantic=_semantic)
    return _semantic.not_equal(sign, 0) if MODE.uses_npu else sign


@widened
def ilogb(arg0: Any, _semantic: Any = None) -> Any:
    """Triton-Ascend's gives a float, and NVIDIA's an integer."""
    exponent = nvidia.ilogb(arg0, _semantic=_semantic)
    return _semantic.cast(exponent, _semantic.to_tensor(arg0).dtype) if MODE.uses_npu else exponent


@widened
def reciprocal(arg0: Any, _semantic: Any = None) -> Any:
    return _semantic.truediv(1.0, arg0)


@builtin
def isfinited(arg0: Any, _semantic: Any = None) -> Any:
    x = _semantic.cast(arg0, tl.float32) if is_narrow_float(arg0) else _semantic.to_tensor(arg0)
    if not x.dtype.is_floating():
        raise ValueError(f"Expected dtype fp16/fp32/bf16, but got {x.dtype}")  # as `tl.math` words it
    return _semantic.less_than(tl.abs(x, _semantic=_semantic), math.inf)


@builtin
def nextafter(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    """A narrow float's neighbour is not that of its float32."""
    if not is_narrow_float(arg0):
        return nvidia.nextafter(arg0, arg1, _semantic=_semantic)
    s, (x, y) = _semantic, _semantic.binary_op_type_checking_impl(arg0, arg1)
    bits, sign = (
        s.bitcast(x, tl.core.get_int_dtype(x.dtype.primitive_bitwidth, True)),
        -(1 << x.dtype.primitive_bitwidth - 1),
    )
    goes_up, one = s.greater_than(y, x), s.full([], 1, bits.dtype)
    stepped = s.where(s.equal(goes_up, s.greater_than(x, 0.0)), s.add(bits, one, False), s.sub(bits, one, False))
    from_zero = s.where(goes_up, one, s.full([], sign + 1, bits.dtype))
    moved = s.bitcast(s.where(s.equal(x, 0.0), from_zero, stepped), x.dtype)
    return s.where(s.or_(goes_up, s.less_than(y, x)), moved, s.where(s.equal(x, y), y, s.add(x, y, False)))


@widened
def digamma(arg0: Any, _semantic: Any = None) -> Any:
    """Ascend C has it, and NVIDIA's libdevice does not. The symbols are those that it would have."""
    symbols = {(tl.float32,): ("__nv_digammaf", tl.float32), (tl.float64,): ("__nv_digamma", tl.float64)}
    return tl.core.extern_elementwise("", "", [arg0], symbols, is_pure=True, _semantic=_semantic)


finitef, flip, gamma = isfinited, tiles.flip, widened(nvidia.tgamma)


def __getattr__(name: str) -> Any:
    function: Any = getattr(tl.math if name in _OF_TRITON.split() else nvidia, name, None)
    if not tl.core.is_builtin(function):
        message = f"libdevice has no function `{name}`"
        raise MissingName("unsupported-op", message, calling_line(), "docs/triton.md lists what it offers")
    return globals().setdefault(name, function if name in ("abs", "umulhi") else widened(function))
