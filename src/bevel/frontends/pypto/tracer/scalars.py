"""Numbers that are known only at run time. They are 64-bit integers and float32.

Their operators follow Python's, which is what the language's own functions expect. A kernel's `//` and `%` go through
`truncated` instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, TRACE, current, fault
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Const, OpDef, Value, const
from bevel.ir.types import F32, I1, I32, I64, DType
from bevel.targets.ascend.ops import EXPECT

_BITWISE = (ops.AND, ops.OR, ops.XOR)


def is_number(x: object) -> bool:
    return isinstance(x, int | float | Scalar | np.integer | np.floating | np.bool_)


def is_float(x: object) -> bool:
    return x.value.dtype.is_float if isinstance(x, Scalar) else isinstance(x, float | np.floating)


def dtype_of(x: Any) -> DType:
    if isinstance(x, Scalar):
        return x.value.dtype
    return F32 if is_float(x) else I1 if isinstance(x, bool | np.bool_) else I32 if -(2**31) <= x < 2**31 else I64


def widest(*dtypes: DType) -> DType:
    return max(dtypes, key=(I1, I32, I64, F32).index)


def value_of(x: Any, dtype: DType | None = None) -> Value:
    if not isinstance(x, Scalar):
        return const(x, dtype or dtype_of(x))
    return current().b.cast(x.value, dtype or x.value.dtype, unsigned=x.value.dtype is I1)


def scalar(value: Value) -> Any:
    """A constant becomes a number of Python's."""
    if not isinstance(value, Const):
        return Scalar(value)
    return bool(value.number) if value.dtype is I1 else value.number


def _apply(kind: OpDef, x: Any, y: Any, least: DType | None = None) -> Any:
    if not (is_number(x) and is_number(y)):
        return NotImplemented
    dtypes = dtype_of(x), dtype_of(y)
    dtype = widest(*dtypes, least or (I1 if kind in _BITWISE else I64 if I1 in dtypes else I32))
    if dtype is F32 and kind in (*_BITWISE, ops.SHL, ops.SHR):
        return NotImplemented
    return scalar(current().b(kind, value_of(x, dtype), value_of(y, dtype)))


def truncated(x: Any, y: Any, gives_rest: bool) -> Any:
    """C's `/` or `%`, on integers."""
    expect(y != 0, "division-by-zero", "this divides by zero")
    return _apply(ops.REM if gives_rest else ops.DIV, x, y, I64)


def _floor_divide(x: Any, y: Any) -> Any:
    if not (is_number(x) and is_number(y)):
        return NotImplemented
    if is_float(x) or is_float(y):
        return scalar(current().b(ops.MATH["floor"], value_of(x / y)))
    if isinstance(y, int) and y > 0 and y.bit_count() == 1:
        return _apply(ops.SHR, x, y.bit_length() - 1)
    quotient = _apply(ops.DIV, x, y)
    return choose(_wraps_round(_apply(ops.REM, x, y), y), quotient - 1, quotient)


def _modulo(x: Any, y: Any) -> Any:
    if not (is_number(x) and is_number(y)):
        return NotImplemented
    if is_float(x) or is_float(y):
        return x - _floor_divide(x, y) * y
    if isinstance(y, int) and y > 0 and y.bit_count() == 1:
        return _apply(ops.AND, x, y - 1)
    rest = _apply(ops.REM, x, y)
    return choose(_wraps_round(rest, y), rest + y, rest)


def _wraps_round(rest: Any, divisor: Any) -> Any:
    """Whether a truncating division and a flooring one differ."""
    expect(divisor != 0, "division-by-zero", "this divides by zero")
    return rest < 0 if isinstance(divisor, int) and divisor > 0 else (rest != 0) & (rest ^ divisor < 0)


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda x, y: function(x, y), lambda x, y: function(y, x)


def _operators(kind: OpDef, least: DType | None = None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _both_ways(functools.partial(_apply, kind, least=least))


class Known(int):
    """An integer or a flag that PyPTO has only at run time, though this trace knows its value. It divides as in C."""


def as_run_time(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(as_run_time, x))
    return Known(x) if type(x) in (int, bool) else x


class Scalar:
    __slots__ = ("value",)
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to these

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<{self.value.name or 'a run-time number'}>"

    def __index__(self, *_: object) -> NoReturn:
        name = f"`{self.value.name}`" if self.value.name else "this number"
        raise fault(NOT_A_CONSTANT, f"{name} is known only at run time, but a constant is needed here")

    __bool__ = __int__ = __float__ = __hash__ = __round__ = __rpow__ = __divmod__ = __rdivmod__ = __index__

    def __neg__(self) -> Any:
        return scalar(current().b(ops.NEG, self.value)) if is_float(self) else 0 - self

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self.value.dtype is I1 else scalar(current().b(ops.ABS, self.value))

    def __invert__(self) -> Any:
        return -1 - self

    def __pow__(self, exponent: int) -> Any:
        if not isinstance(exponent, int) or exponent < 0:
            self.__index__()
        return functools.reduce(lambda total, _: total * self, range(exponent), 1)

    def __eq__(self, other: object) -> Any:
        return _apply(ops.EQ, self, other)

    def __ne__(self, other: object) -> Any:
        return _apply(ops.NE, self, other)

    __add__, __radd__ = _operators(ops.ADD)
    __sub__, __rsub__ = _operators(ops.SUB)
    __mul__, __rmul__ = _operators(ops.MUL)
    __truediv__, __rtruediv__ = _operators(ops.DIV, F32)
    __floordiv__, __rfloordiv__ = _both_ways(_floor_divide)
    __mod__, __rmod__ = _both_ways(_modulo)
    __and__, __rand__ = _operators(ops.AND)
    __or__, __ror__ = _operators(ops.OR)
    __xor__, __rxor__ = _operators(ops.XOR)
    __lshift__, __rlshift__ = _operators(ops.SHL)
    __rshift__, __rrshift__ = _operators(ops.SHR)
    __lt__, __gt__ = _operators(ops.LT)
    __le__, __ge__ = _operators(ops.LE)


Int = Scalar | int
Real = Scalar | float


def truth(x: Any) -> Any:
    if isinstance(x, Scalar):
        return x if x.value.dtype is I1 else x != 0
    return bool(x)


def negation(x: Any) -> Any:
    return truth(x) ^ True


def choose(condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Scalar):
        return x if condition else y
    dtype = widest(dtype_of(x), dtype_of(y), *([] if Scalar in (type(x), type(y)) else [_of_constants(x)]))
    return scalar(current().b(ops.SELECT, condition.value, value_of(x, dtype), value_of(y, dtype)))


def _of_constants(x: Any) -> DType:
    return I1 if dtype_of(x) is I1 else I64


def minimum(x: Any, y: Any) -> Any:
    return _apply(ops.MIN, x, y) if Scalar in (type(x), type(y)) else min(x, y)


def maximum(x: Any, y: Any) -> Any:
    return _apply(ops.MAX, x, y) if Scalar in (type(x), type(y)) else max(x, y)


def converted(x: Any, dtype: DType) -> Any:
    return scalar(value_of(x, dtype)) if isinstance(x, Scalar) else x


def ceil_divide(x: Any, divisor: int) -> Any:
    return (x + (divisor - 1)) // divisor


def expect(holds: Any, name: str, text: str, *values: Any, hint: str | None = None) -> None:
    """Each `{}` in the text shows a value. What cannot be decided now, or may never run, is left to the simulator."""
    if not isinstance(holds, Scalar) and holds:
        return
    if (trace := TRACE.get()) is None or not (isinstance(holds, Scalar) or trace.depth):
        raise fault(name, text.format(*values) if values else text, hint)
    attrs = given(fault=name, text=text, hint=hint)
    trace.b.emit(EXPECT, [value_of(truth(holds)), *map(value_of, values)], attrs)
