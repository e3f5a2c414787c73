"""Elementwise ops. Operands broadcast: each is a scalar, or a tile with 1 on the axes it does not vary on.

Nothing traps. Where the language leaves a result open, these meanings pick one, and the CPU target picks the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bevel.ir import numerics
from bevel.ir.nodes import Op, OpDef
from bevel.ir.numerics import unsigned
from bevel.ir.ops.rules import common_dtype, declare, expect, expect_kind, flags, operands
from bevel.ir.types import F32, I1, I32, Array, DType, Type, broadcast_shapes

INT, FLOAT, NUMBER, ANY = ("int",), ("float",), ("int", "float"), ("int", "float", "pointer")


@functools.lru_cache(256)
def _scalar(dtype: DType) -> tuple[Type]:
    return (Type(dtype),)


def _tile_of(dtype: DType, op: Op) -> tuple[Type]:
    for arg in op.args:
        if arg.shape:
            return (Type(dtype, broadcast_shapes([arg.shape for arg in op.args])),)
    return _scalar(dtype)


def _arithmetic(
    name: str, arity: int, kinds: tuple[str, ...], function: Callable[..., Any], *, compares: bool = False, **more: Any
) -> OpDef:
    def infer(op: Op) -> tuple[Type]:
        dtype = common_dtype(operands(op, arity))
        expect_kind(dtype, *kinds)
        return _tile_of(I1 if compares else dtype, op)

    def meaning(op: Op, *args: Array) -> Array:
        dtype = op.args[0].dtype
        if dtype is I1 and name in ("and", "or", "xor"):
            return np.asarray(function(*args))
        if dtype is I1:  # one signed bit: true is -1
            return np.asarray(function(*(np.asarray(-arg.astype(np.int8)) for arg in args)) & 1, bool)
        if dtype.bits < 32 and dtype.is_float and name not in ("neg", "abs"):
            wide = np.asarray(function(*(arg.astype(np.float32) for arg in args)))
            return wide if compares else numerics.narrow(wide.astype(np.float64), dtype, is_float32=True)
        return np.asarray(function(*args)).astype(op.results[0].dtype.numpy, copy=False)

    return declare(OpDef(name, infer, meaning, elementwise=True, **more))


def _as_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_unsigned(*args: Array) -> Any:
        result = np.asarray(function(*map(unsigned, args)))
        return result.view(args[0].dtype) if result.itemsize == args[0].itemsize and result.dtype != bool else result

    return on_unsigned


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b if a.dtype.kind == "f" else np.where((b == 0) | (b == -1), 1, b))


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // np.where(b == 0, 1, b)


def _signed_zeros(function: Callable[..., Any], on_ties: Callable[..., Any]) -> Callable[..., Any]:
    """A minimum or maximum that puts -0.0 below 0.0."""

    def extreme(a: Array, b: Array) -> Any:
        if a.dtype.kind == "i":
            return function(a, b)
        return np.where(a == b, np.asarray(on_ties(unsigned(a), unsigned(b))).view(a.dtype), function(a, b))

    return extreme


_EXACT = flags("exact")  # an exact product, quotient or sum is never fused with its neighbour
ADD = _arithmetic("add", 2, NUMBER, np.add, commutative=True, attrs=_EXACT)
SUB = _arithmetic("sub", 2, NUMBER, np.subtract, attrs=_EXACT)
MUL = _arithmetic("mul", 2, NUMBER, np.multiply, commutative=True, attrs=_EXACT)
DIV = _arithmetic("div", 2, NUMBER, _divide, attrs=_EXACT)  # integers truncate
REM = _arithmetic("rem", 2, NUMBER, _remainder)  # takes the sign of the dividend
DIVU = _arithmetic("divu", 2, INT, _as_unsigned(lambda a, b: a // np.maximum(b, 1)))
REMU = _arithmetic("remu", 2, INT, _as_unsigned(lambda a, b: a % np.maximum(b, 1)))
MULHIU = _arithmetic("mulhiu", 2, INT, numerics.multiply_high, commutative=True)
NEG = _arithmetic("neg", 1, FLOAT, np.negative)
ABS = _arithmetic("abs", 1, NUMBER, np.abs)
FMA = _arithmetic("fma", 3, FLOAT, numerics.fused_multiply_add)
MIN = _arithmetic("min", 2, NUMBER, _signed_zeros(np.fmin, np.bitwise_or), commutative=True)  # a NaN operand loses
MAX = _arithmetic("max", 2, NUMBER, _signed_zeros(np.fmax, np.bitwise_and), commutative=True)
MINIMUM = _arithmetic("minimum", 2, FLOAT, _signed_zeros(np.minimum, np.bitwise_or), commutative=True)  # a NaN wins
MAXIMUM = _arithmetic("maximum", 2, FLOAT, _signed_zeros(np.maximum, np.bitwise_and), commutative=True)
MINU = _arithmetic("minu", 2, INT, _as_unsigned(np.minimum), commutative=True)
MAXU = _arithmetic("maxu", 2, INT, _as_unsigned(np.maximum), commutative=True)
AND = _arithmetic("and", 2, INT, np.bitwise_and, commutative=True)
OR = _arithmetic("or", 2, INT, np.bitwise_or, commutative=True)
XOR = _arithmetic("xor", 2, INT, np.bitwise_xor, commutative=True)
SHL = _arithmetic("shl", 2, INT, _as_unsigned(np.left_shift))  # an oversized shift moves every bit out
SHR = _arithmetic("shr", 2, INT, np.right_shift)
SHRU = _arithmetic("shru", 2, INT, _as_unsigned(np.right_shift))
POPCOUNT = _arithmetic("popcount", 1, INT, _as_unsigned(np.bitwise_count))
LT = _arithmetic("lt", 2, ANY, np.less, compares=True)
LE = _arithmetic("le", 2, ANY, np.less_equal, compares=True)
LTU = _arithmetic("ltu", 2, ANY, _as_unsigned(np.less), compares=True)
LEU = _arithmetic("leu", 2, ANY, _as_unsigned(np.less_equal), compares=True)
EQ = _arithmetic("eq", 2, ANY, np.equal, compares=True, commutative=True)
NE = _arithmetic("ne", 2, ANY, np.not_equal, compares=True, commutative=True)  # the only one that a NaN satisfies

# `not (a < b)` is `b <= a`, for integers.
OPPOSITE = {LT: LE, LE: LT, LTU: LEU, LEU: LTU, EQ: NE, NE: EQ}


def _math(name: str, function: Callable[..., Any] | None = None, arity: int = 1) -> OpDef:
    """A function of the C library, worked out in float64 and then rounded."""

    def in_float64(*args: Array) -> Array:
        wide = (function or numerics.libm(name, arity))(*(arg.astype(np.float64) for arg in args))
        return np.asarray(wide).astype(args[0].dtype)

    # An `approximate` exponential may be as coarse as Triton's `tl.exp` and `tl.exp2` are on a GPU.
    return _arithmetic(name, arity, FLOAT, in_float64, attrs=flags("approximate") if name in ("exp", "exp2") else {})


_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil trunc rint sin cos tan sinh cosh tanh"
MATH = {
    **{name: _math(name, getattr(np, name)) for name in _IN_NUMPY.split()},
    **{name: _math(name, getattr(np, f"arc{name[1:]}")) for name in ("asin", "acos", "atan")},
    **{name: _math(name, getattr(np, f"arc{name[1:]}")) for name in ("asinh", "acosh", "atanh")},
    **{name: _math(name) for name in ("erf", "erfc", "lgamma", "tgamma", "logb", "j0", "j1", "y0", "y1")},
    **{name: _math(name, None, 2) for name in ("pow", "atan2", "hypot", "remainder", *numerics.TAKE_AN_ORDER)},
    "rsqrt": _math("rsqrt", lambda x: 1 / np.sqrt(x)),
}
LOGISTIC = _math("logistic", lambda x: 1 / (1 + np.exp(-x)))  # no front end makes it


def _infer_select(op: Op) -> tuple[Type]:
    condition, *choices = operands(op, 3)
    expect(condition.dtype is I1 or condition.dtype.kind == "unknown", f"its condition is {condition.dtype}, not i1")
    return _tile_of(common_dtype(choices), op)


def _infer_cast(op: Op) -> tuple[Type]:
    expect_kind(operands(op, 1)[0].dtype, *NUMBER)
    expect_kind(op.attrs["dtype"], *NUMBER)
    return _tile_of(op.attrs["dtype"], op)


def _cast(op: Op, x: Array) -> Array:
    return numerics.convert(x, op.args[0].dtype, op.result.dtype, "unsigned" in op.attrs, "toward_zero" in op.attrs)


def _infer_bitcast(op: Op) -> tuple[Type]:
    source, to = operands(op, 1)[0].dtype, op.attrs["dtype"]
    expect(source.bits == to.bits or not source.bits, f"{source} and {to} differ in width")
    return _tile_of(to, op)


def _infer_addptr(op: Op) -> tuple[Type]:
    pointer, offset = operands(op, 2)
    expect_kind(pointer.dtype, "pointer")
    expect_kind(offset.dtype, "int")
    return _tile_of(pointer.dtype, op)


def _addptr(op: Op, pointer: Array, offset: Array) -> Any:
    return pointer + numerics.convert(offset, op.args[1].dtype, op.result.dtype) * op.result.dtype.target.size


def _infer_ldexp(op: Op) -> tuple[Type]:
    expect_kind(common_dtype(operands(op, 2)), "float")
    return _tile_of(op.args[0].dtype, op)


def unpaired(words: Array, total: DType) -> tuple[Array, Array]:
    """The low and the high half of each word: bfloat16 for a sum of floats, and otherwise int16."""
    low, high = np.asarray(words << 16), np.asarray(words & -0x10000)
    return (low.view(np.float32), high.view(np.float32)) if total.is_float else (low >> 16, high >> 16)


def _infer_dot_pairs(op: Op) -> tuple[Type]:
    *words, total = operands(op, 3)
    expect(common_dtype(words) is I32 and total.dtype in (F32, I32), "it adds words of i32 to f32 or i32")
    return _tile_of(total.dtype, op)


def _dot_pairs(op: Op, x: Array, y: Array, total: Array) -> Array:
    for left, right in zip(unpaired(x, op.result.dtype)[::-1], unpaired(y, op.result.dtype)[::-1]):
        total = total + left * right
    return total


def _infer_count_below(op: Op) -> tuple[Type]:
    expect_kind(common_dtype(operands(op, 2)), "int")
    expect(op.attrs["step"] > 0 and op.attrs["lanes"] > 0, "its step and lanes must be positive")
    return _tile_of(I32, op)


def _count_below(op: Op, start: Array, bound: Array) -> Array:
    room = bound.astype(object) - start.astype(object) + ("inclusive" in op.attrs)
    return np.asarray(np.clip(np.asarray(-(-room // op.attrs["step"]), object), 0, op.attrs["lanes"]), np.int32)


def _infer_hint(op: Op) -> tuple[Type]:
    expect_kind(op.value.dtype, "int", "pointer")
    expect(len(op.indices) == ("length" in op.attrs), "it takes an index if and only if it has a length")
    expect(all(op.attrs.get(name, 1).bit_count() == 1 for name in ("multiple", "length")), "it takes powers of two")
    return _tile_of(op.value.dtype, op)


# The value itself, with the user's promise: it is at `least` so much, and a `multiple` of so much (in bytes, for a
# pointer). With an index, the latter holds where the index is a multiple of `length`, and the value rises by `step`.
_HINT_ATTRS = dict.fromkeys(("least", "multiple", "length", "step"), int)
HINT = declare(
    OpDef(
        "hint",
        _infer_hint,
        lambda op, *xs: np.broadcast_arrays(*xs)[0],
        attrs=_HINT_ATTRS,
        elementwise=True,
        operands="value *indices",
    )
)
SELECT = declare(
    OpDef("select", _infer_select, lambda op, *args: np.where(*args), elementwise=True, operands="condition *choices")
)
_CAST_ATTRS = {"dtype": DType} | flags("unsigned", "toward_zero")
CAST = declare(OpDef("cast", _infer_cast, _cast, attrs=_CAST_ATTRS, elementwise=True))
BITCAST = declare(
    OpDef("bitcast", _infer_bitcast, lambda op, x: x.view(op.result.dtype.numpy), attrs=_CAST_ATTRS, elementwise=True)
)
# The offset is signed, in elements.
ADDPTR = declare(OpDef("addptr", _infer_addptr, _addptr, elementwise=True, operands="pointer"))
# x * 2**n, for a float n that is a whole number of at most 250 in size.
LDEXP = declare(OpDef("ldexp", _infer_ldexp, lambda op, x, n: np.ldexp(x, n.astype(np.int32)), elementwise=True))
# Adds the products of two words' halves to a total. It may take a denormal, or leave one, as zero.
DOT_PAIRS = declare(OpDef("dot_pairs", _infer_dot_pairs, _dot_pairs, elementwise=True))
# How many i in 0..lanes have `start + step * i < bound` (or <=) in exact arithmetic: where a mask's box ends.
_COUNT_ATTRS = {"lanes": int, "step": int} | flags("inclusive")
COUNT_BELOW = declare(OpDef("count_below", _infer_count_below, _count_below, attrs=_COUNT_ATTRS, elementwise=True))
