"""Run-time numbers and their types, with Python's operators and TileLang's rules for mixing types."""

from __future__ import annotations

import importlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bevel.frontends.tile.values.bounds import Parameter
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir import ops, types
from bevel.ir.nodes import Const, OpDef, Value, const
from bevel.ir.types import I32, I64


class dtype(str):
    """An element type, equal to its TileLang name. Unlike the IR's, it has a sign. Calling it converts a value."""

    ir: types.DType
    is_unsigned: bool
    lanes = 1
    is_opaque = False  # a register or a pointer of `T.simd`, which no operator or conversion takes

    def __new__(cls, spelling: Any) -> dtype:
        if isinstance(spelling, dtype) and spelling.is_opaque:
            return spelling
        name = _name_of(spelling)
        if name not in DTYPES:
            raise fault("unsupported-dtype", f"Bevel has no dtype `{name}`", f"it has: {', '.join(_IR_TYPES)}")
        return DTYPES[name]

    @property
    def bits(self) -> int:
        return 8 * self.ir.size

    @property
    def bytes(self) -> int:
        return self.ir.size

    itemsize = bytes

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(str(self)) if self.ir.is_int else self.ir.numpy

    def as_torch(self) -> Any:
        return getattr(importlib.import_module("torch"), self)

    def __call__(self, value: Any = None) -> Any:
        return symbol(None, self, is_size=False) if value is None else cast(value, self)

    def __repr__(self) -> str:
        return f"T.{self}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)


def _name_of(spelling: Any) -> str:
    if isinstance(spelling, type):
        return _PYTHON_TYPES.get(spelling) or spelling.__name__
    return str(spelling).removeprefix("torch.")


def _declare(name: str, ir: types.DType) -> dtype:
    made = str.__new__(dtype, name)
    made.ir, made.is_unsigned = ir, name.startswith(("uint", "bool"))
    return made


_PYTHON_TYPES: dict[type, str] = {int: "int32", float: "float32", bool: "bool"}
_IR_TYPES = {
    "bool": types.I1,
    **{f"{sign}int{bits}": types.INT_OF_WIDTH[bits] for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": types.F16,
    "bfloat16": types.BF16,
    "float32": types.F32,
    "float64": types.F64,
    "float8_e4m3fn": types.F8E4M3,
    "float8_e5m2": types.F8E5M2,
    "float8_e4m3fnuz": types.F8E4M3FNUZ,
    "float8_e5m2fnuz": types.F8E5M2FNUZ,
}
_ALIASES = {
    "short": "int16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "tfloat32": "float32",
    "double": "float64",
    "float8_e4m3": "float8_e4m3fn",
}
DTYPES = {name: _declare(name, ir) for name, ir in _IR_TYPES.items()}
DTYPES |= {alias: DTYPES[name] for alias, name in _ALIASES.items()}
BOOL, INT32, INT64, FLOAT32 = (DTYPES[name] for name in ("bool", "int32", "int64", "float32"))
HANDLE = _declare("handle", types.pointer_to(types.I8))  # an address whose element type comes later

_UNSIGNED = {
    ops.LT: ops.LTU,
    ops.LE: ops.LEU,
    ops.MIN: ops.MINU,
    ops.MAX: ops.MAXU,
    ops.DIV: ops.DIVU,
    ops.REM: ops.REMU,
    ops.SHR: ops.SHRU,
}
_SHIFTS = (ops.SHL, ops.SHR)
_ONLY_FOR_SIMD = "only the functions of `T.simd` load, convert, compute with and store registers"
_SIGNS = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*", ops.DIV: "//", ops.REM: "%", ops.SHR: ">>", ops.AND: "&"}


def scalar(x: Any) -> Scalar:
    """A Python integer is an int32 if it fits, and a Python float is a float32."""
    if isinstance(x, Number):
        return x.read()
    if isinstance(x, bool | np.bool_):
        return constant(int(x), BOOL)
    if isinstance(x, numbers.Integral):
        if not -(2**63) <= (whole := int(x)) < 2**64:
            raise fault("bad-type", f"{whole:,} does not fit 64 bits", "write it as a float")
        return constant(whole, INT32 if -(2**31) <= whole < 2**31 else INT64 if whole < 2**63 else dtype("uint64"))
    if isinstance(x, numbers.Real):
        return constant(float(x), FLOAT32)
    raise fault("not-a-number", f"a number is needed here, not {_kind_of(x)}", "index a buffer to read an element")


def _kind_of(x: Any) -> str:
    return repr(x) if type(x).__module__.startswith("bevel.") or x is None else f"a {type(x).__name__}"


def constant(number: float, type: dtype) -> Scalar:
    return Scalar(const(number, type.ir), type)


def holds_exactly(type: dtype, number: Any) -> bool:
    """Whether a Python number is one of the type's values. A float is never an integer's."""
    if type.ir.is_float:
        rounded = const(number, type.ir).number
        return bool(rounded == number or (rounded != rounded and number != number))
    least = 0 if type.is_unsigned else -(1 << type.ir.bits - 1)
    return isinstance(number, numbers.Integral | np.bool_) and least <= int(number) < least + (1 << type.ir.bits)


def symbol(name: str | None, type: dtype, is_size: bool = True) -> Scalar:
    return Scalar(Parameter(type.ir, name, is_size), type)


def cast(x: Any, to: Any) -> Scalar:
    type, f = dtype(to), current().floating
    if isinstance(x, int | float) and type.ir.is_float:  # a literal is rounded once, to the type that it meets
        return constant(float(x), type)
    source = scalar(x)
    if source.dtype is type:
        return source
    if source.dtype.is_opaque:
        raise fault("bad-type", f"{type} is needed here, not {source.dtype}", _ONLY_FOR_SIMD)
    if type is BOOL:
        return binary(ops.NE, source, constant(0, source.dtype))
    value = f.bitcast(source.value, I64) if source.dtype is HANDLE else source.value
    is_unsigned = type.is_unsigned if value.dtype.is_float else source.dtype.is_unsigned
    return Scalar(f.cast(value, type.ir, is_unsigned), type)


def condition(x: Any) -> Value:
    return cast(x, BOOL).value


def matched(*operands: Any) -> list[Scalar]:
    """A float wins over an integer, the wider type over the narrower, and unsigned over signed."""
    read = [x.read() if isinstance(x, Number) else x for x in operands]
    types = {scalar(x).dtype for x in read}
    common = max(sorted(types), key=lambda type: (type.ir.is_float, type.ir.bits, type.is_unsigned))
    if sum(type.ir.is_float and type.bits == common.bits for type in types) > 1:
        common = FLOAT32
    return [cast(x, INT64 if common is HANDLE else common) for x in read]


def apply(kind: OpDef, *operands: Scalar, **attrs: Any) -> Scalar:
    """An op on operands of one type."""
    type = operands[-1].dtype
    if type.is_opaque and kind is not ops.SELECT:
        raise fault("bad-type", f"`{kind}` cannot take {type}", _ONLY_FOR_SIMD)
    try:
        chosen = _UNSIGNED.get(kind, kind) if type.is_unsigned else kind
        result = current().floating(chosen, *(x.value for x in operands), **attrs)
    except TypeError:
        raise fault("bad-type", f"`{kind}` cannot take {type}", "convert the operands with `T.cast`") from None
    return Scalar(result, BOOL if kind in ops.OPPOSITE else type)


def _with_signs(x: Any, y: Any) -> list[Scalar]:
    """As `matched`, but a negative literal stays negative beside an unsigned number."""
    operands = matched(x, y)
    if operands[0].dtype.is_unsigned and any(isinstance(side, numbers.Integral) and int(side) < 0 for side in (x, y)):
        if operands[0].dtype.bits == 64:
            raise fault("bad-type", "no type holds both a uint64 and a negative number", "convert with `T.cast`")
        return [cast(x, INT64), cast(y, INT64)]
    return operands


def _for_bits(kind: OpDef, literal: Any, other: Any) -> Any:
    """In a bitwise op a literal takes the other side's type, if it has no bits beyond that."""
    if not (isinstance(literal, numbers.Integral) and isinstance(other, Number) and other.dtype.ir.is_int):
        return literal
    type, number = other.dtype, int(literal)
    least = 0 if type is BOOL else -(1 << type.bits - 1)
    is_fit = holds_exactly(type, number) or (least <= number < 0 and kind not in _SHIFTS)
    return constant(number, type) if is_fit and not (type is BOOL and kind in _SHIFTS) else literal


def binary(kind: OpDef, x: Any, y: Any) -> Scalar:
    if kind in (ops.AND, ops.OR, ops.XOR, *_SHIFTS):
        x, y = _for_bits(kind, x, y), _for_bits(kind, y, x)
    operands = _with_signs(x, y) if kind in (*_UNSIGNED, ops.EQ, ops.NE) else matched(x, y)
    if operands[0].dtype is BOOL and kind in (ops.ADD, ops.SUB, ops.MUL, *_SHIFTS):
        operands = [cast(operand, INT32) for operand in operands]
    type, count = operands[0].dtype, operands[1].known
    if kind in _SHIFTS and count is not None and not 0 <= count < type.bits:
        raise fault("bad-type", f"{type} cannot be shifted by {count} bits", "widen it first, with `T.cast`")
    return apply(kind, *operands)


def select(test: Any, if_true: Any, if_false: Any) -> Scalar:
    return apply(ops.SELECT, cast(test, BOOL), *matched(if_true, if_false))


def _divide(x: Any, y: Any) -> Scalar:
    x, y = matched(x, y)
    if x.dtype.ir.is_int:
        raise fault("bad-type", "`/` between two integers is ambiguous", "use `//`, or convert one side to a float")
    return apply(ops.DIV, x, y)


def _floored(x: Any, y: Any) -> tuple[Scalar, Scalar]:
    """The quotient and the remainder, as Python's `divmod` rounds them."""
    (x, y), bounds = _with_signs(x, y), current().bounds
    if x.dtype is BOOL:
        x, y = cast(x, INT32), cast(y, INT32)
    if x.dtype.ir.is_float:
        whole = apply(ops.MATH["floor"], x / y)
        return whole, x - whole * y
    if x.dtype.is_unsigned or min(bounds[x.value].lo, bounds[y.value].lo) >= 0:
        return apply(ops.DIV, x, y), apply(ops.REM, x, y)
    if (divisor := y.known) is not None and divisor > 0 and int(divisor).bit_count() == 1:
        return x >> constant(int(divisor).bit_length() - 1, x.dtype), x & constant(divisor - 1, x.dtype)
    whole, rest = apply(ops.DIV, x, y), apply(ops.REM, x, y)
    went_up = (rest != 0) & ((rest ^ y) < 0)
    return whole - cast(went_up, x.dtype), select(went_up, rest + y, rest)


def power(x: Any, y: Any) -> Scalar:
    if isinstance(y, int) and 0 <= y <= 8:
        base = scalar(x)
        return constant(1, base.dtype) if y == 0 else base if y == 1 else power(base, y - 1) * base
    if isinstance(y, int) and y > 0 and scalar(x).dtype.ir.is_int:  # a float32 would round it
        root = power(x, y // 2)
        return root * root * power(x, y % 2)
    return apply(ops.MATH["pow"], *map(as_float, matched(x, y)))


def as_float(x: Any) -> Scalar:
    read = scalar(x)
    return read if read.dtype.ir.is_float else cast(read, FLOAT32)


def index(x: Any) -> Value:
    """An integer as a signed i32 or i64."""
    read = scalar(x)
    if not read.dtype.ir.is_int:
        raise fault(
            "bad-type", f"an index or an extent must be an integer, not {read.dtype}", "convert it with `T.cast`"
        )
    return cast(read, INT32 if read.dtype.bits + read.dtype.is_unsigned <= 32 else INT64).value


def of_index(value: Value) -> Scalar:
    return Scalar(value, INT32 if value.dtype is I32 else INT64)


def plain(x: Any) -> Any:
    """A constant int32 as a Python integer, so that it can size a buffer or index a list."""
    return x.known if isinstance(x, Scalar) and x.dtype is INT32 and x.known is not None else x


def ceildiv(a: Any, b: Any) -> Any:
    """The quotient rounded up, for operands of either sign and without overflow."""
    if not isinstance(a, Number) and not isinstance(b, Number):
        return a // b + (a % b != 0)
    (x, y), bounds = _with_signs(a, b), current().bounds
    if x.dtype.ir.is_int and x.dtype.bits >= 32 and not x.dtype.is_unsigned and bounds[y.value].lo >= 0:
        padded = x + (y - 1)
        if bounds.cannot_wrap(padded.value) or padded.value is x.value:  # the usual form, which has tight bounds
            return plain(padded // y)
    whole, rest = _floored(x, y)
    return plain(whole + cast(rest != 0, whole.dtype))


def _operator(function: Callable[[Any, Any], Scalar]) -> tuple[Callable[..., Scalar], Callable[..., Scalar]]:
    return lambda self, other: function(self, other), lambda self, other: function(other, self)


def _op(kind: OpDef) -> tuple[Callable[..., Scalar], Callable[..., Scalar]]:
    return _operator(lambda x, y: binary(kind, x, y))


class Number:
    """Anything that stands for a run-time number. An element of a buffer is read when an operator meets it."""

    dtype: dtype
    __array_priority__ = 1.0

    def read(self) -> Scalar:
        raise NotImplementedError

    __add__, __radd__ = _op(ops.ADD)
    __sub__, __rsub__ = _op(ops.SUB)
    __mul__, __rmul__ = _op(ops.MUL)
    __and__, __rand__ = _op(ops.AND)
    __or__, __ror__ = _op(ops.OR)
    __xor__, __rxor__ = _op(ops.XOR)
    __lshift__, __rlshift__ = _op(ops.SHL)
    __rshift__, __rrshift__ = _op(ops.SHR)
    __lt__, __gt__ = _op(ops.LT)
    __le__, __ge__ = _op(ops.LE)
    __truediv__, __rtruediv__ = _operator(_divide)
    __floordiv__, __rfloordiv__ = _operator(lambda x, y: _floored(x, y)[0])
    __mod__, __rmod__ = _operator(lambda x, y: _floored(x, y)[1])
    __pow__, __rpow__ = _operator(power)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return binary(ops.EQ, self, other) if isinstance(other, Number | numbers.Real) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return binary(ops.NE, self, other) if isinstance(other, Number | numbers.Real) else NotImplemented

    def __divmod__(self, other: Any) -> tuple[Scalar, Scalar]:
        return _floored(self, other)

    def __neg__(self) -> Scalar:
        return apply(ops.NEG, self.read()) if self.dtype.ir.is_float else constant(0, self.dtype) - self

    def __pos__(self) -> Scalar:
        return self.read()

    def __invert__(self) -> Scalar:
        return self ^ constant(-1, self.dtype)

    def __abs__(self) -> Scalar:
        return self.read() if self.dtype.is_unsigned else apply(ops.ABS, self.read())

    def astype(self, type: Any) -> Scalar:
        return cast(self, type)

    def _number(self, role: str) -> Any:
        if (known := self.read().known) is None:
            hint = "use `T.if_then_else`, `T.min`, `T.max` or `T.cast`, or mark the function with `@T.macro`"
            raise fault("not-a-constant", f"Python needs {role} here, but this is known only at run time", hint)
        return known

    def __bool__(self) -> bool:
        return bool(self._number("a truth value"))

    def __index__(self) -> int:
        return int(self._number("an integer"))

    def __float__(self) -> float:
        return float(self._number("a number"))


class Scalar(Number):
    def __init__(self, value: Value, type: dtype, origin: Number | None = None) -> None:
        self.value, self.dtype = value, type
        self.origin = origin  # the element that it was read from, for `x = A[i, j]` followed by `T.copy(x, ...)`

    def read(self) -> Scalar:
        return self

    @property
    def known(self) -> Any:
        if not isinstance(self.value, Const):
            return None
        return self.value.bits if self.dtype.is_unsigned else self.value.number

    def __iter__(self) -> Iterator[Scalar]:
        """So that the one id of `T.Kernel(n)` can be taken as `bx` or as `(bx,)`."""
        yield self

    def __repr__(self) -> str:
        return spelled(self.value)


def spelled(value: Value, depth: int = 0) -> str:
    """An expression of sizes, for a message."""
    if isinstance(value, Const):
        return str(value.number)
    op = value.op
    if op is None or not op.is_pure or depth > 6 or (value.name and not op.args):
        return value.name or "?"
    parts = [spelled(arg, depth + 1) for arg in op.args]
    if op.kind in _SIGNS:
        return ("({})" if depth else "{}").format(f" {_SIGNS[op.kind]} ".join(parts))
    return parts[0] if op.kind is ops.CAST else f"{op.kind}({', '.join(parts)})"
