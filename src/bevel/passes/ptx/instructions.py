"""The meaning of PTX's arithmetic instructions. An approximate one gets the accurate result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, F64, I1, I32, I64, INT_OF_WIDTH, DType


class Unknown(Exception):
    """An instruction, a modifier or an operand with no meaning here."""


class PtxType(NamedTuple):
    dtype: DType
    elements: int = 1  # in a register
    is_signed: bool = False

    @property
    def bits(self) -> int:
        return self.dtype.bits * self.elements


_FLOATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
TYPES = {
    "pred": PtxType(I1),
    **{f"{sign}{bits}": PtxType(INT_OF_WIDTH[bits], 1, sign == "s") for sign in "bsu" for bits in (8, 16, 32, 64)},
    **{name: PtxType(dtype) for name, dtype in _FLOATS.items()},
    **{f"{name}x2": PtxType(x, 2) for name, x in {"f16": F16, "bf16": BF16, "e4m3": F8E4M3, "e5m2": F8E5M2}.items()},
}
# The op for floats and signed integers, and the one for unsigned integers.
_BINARY = {
    "add": (ops.ADD, ops.ADD),
    "sub": (ops.SUB, ops.SUB),
    "div": (ops.DIV, ops.DIVU),
    "rem": (ops.REM, ops.REMU),
    "min": (ops.MIN, ops.MINU),
    "max": (ops.MAX, ops.MAXU),
    "and": (ops.AND, ops.AND),
    "or": (ops.OR, ops.OR),
    "xor": (ops.XOR, ops.XOR),
}
_MATH = {"ex2": "exp2", "lg2": "log2", **{name: name for name in ("sqrt", "rsqrt", "sin", "cos", "tanh")}}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def resized(x: Expr, dtype: DType) -> Expr:
    """Its low bits, or its bits with zeros above them."""
    if x.dtype.bits != dtype.bits:
        x = x.bits & 1 if dtype is I1 else x.bits
        x = x.ne(0) if dtype is I1 else x.to(INT_OF_WIDTH[dtype.bits], unsigned=True)
    return x if x.dtype is dtype else x.view(dtype)


def joined(items: Sequence[Expr], dtype: DType | None = None) -> Expr:
    """The first is the lowest."""
    if len(items) == 1:
        return resized(items[0], dtype or items[0].dtype)
    step = 8 * items[0].dtype.size
    word = I64 if step * len(items) > 32 else I32
    return resized(
        functools.reduce(operator.or_, (resized(x, word) << step * k for k, x in enumerate(items))), dtype or word
    )


def parts(x: Expr, dtype: DType, count: int) -> list[Expr]:
    return [resized(x.bits >> 8 * dtype.size * k if k else x, dtype) for k in range(count)]


def _flushed(x: Expr) -> Expr:
    if x.dtype not in (F32, F16):
        return x
    is_tiny = abs(x) < float(ml_dtypes.finfo(x.dtype.numpy).smallest_normal)
    return is_tiny.choose(x.like(0).with_sign_of(x), x)


class Instruction:
    """Each rule takes the modifiers that it obeys. One that is left over makes the instruction unknown."""

    def __init__(self, name: str, sources: Sequence[Callable[[DType], Expr]]) -> None:
        self.opcode, *words = name.split(".")
        self.sources, self.modifiers = sources, {word for word in words if word not in TYPES}
        self.types = [TYPES[word] for word in words if word in TYPES]
        if len(self.types) != 1 + (self.opcode == "cvt"):
            raise Unknown
        self.dtype, self.elements, self.is_signed = self.types[0]
        self.flushes = bool(self.takes("ftz"))

    def takes(self, *modifiers: str) -> str | None:
        found = next((each for each in modifiers if each in self.modifiers), None)
        self.modifiers -= {found}
        return found

    def operands(self, *dtypes: DType) -> list[Expr]:
        if len(dtypes) != len(self.sources):
            raise Unknown
        return [self.flushed(read(dtype)) for read, dtype in zip(self.sources, dtypes)]

    def flushed(self, x: Expr) -> Expr:
        return _flushed(x) if self.flushes else x

    def result(self) -> Expr:
        if rule := _RULES.get(self.opcode):
            if self.elements > 1 and self.opcode != "cvt":
                raise Unknown
            result = rule(self)
        elif self.dtype.is_float:
            result = self.of_floats()
        else:
            result = self.of_integers(*self.operands(*[self.dtype] * len(self.sources)))
        if self.modifiers:
            raise Unknown
        return result

    def of_floats(self) -> Expr:
        word = self.dtype if self.elements == 1 else INT_OF_WIDTH[self.types[0].bits]
        columns = [parts(x, self.dtype, self.elements) for x in self.operands(*[word] * len(self.sources))]
        is_exact, keeps_nan, saturates = (
            self.takes("rn", "approx", "full") == "rn",
            self.takes("NaN"),
            self.takes("sat"),
        )
        results = [self.float_op([*map(self.flushed, xs)], is_exact, bool(keeps_nan)) for xs in zip(*columns)]
        if not results:
            raise Unknown
        return joined([self.flushed(x.max(0).min(1) if saturates else x) for x in results], word)

    def float_op(self, xs: list[Expr], is_exact: bool, keeps_nan: bool) -> Expr:
        match self.opcode, xs:
            case "min" | "max", [x, y] if keeps_nan:
                return x.apply(ops.MINIMUM if self.opcode == "min" else ops.MAXIMUM, x, y)
            case "add" | "sub" | "mul" | "div" | "min" | "max", [x, y]:
                kind = ops.MUL if self.opcode == "mul" else _BINARY[self.opcode][0]
                return x.apply(kind, x, y, **{"exact": True} if is_exact and "exact" in kind.attrs else {})
            case "fma" | "mad", [x, y, z]:
                return x.fma(y, z)
            case "copysign", [sign, x]:
                return x.with_sign_of(sign)
            case "neg" | "abs", [x]:
                return x.apply(ops.NEG if self.opcode == "neg" else ops.ABS, x)
            case "rcp", [x]:
                return x.apply(ops.DIV, x.like(1), x, exact=True)
            case name, [x] if name in _MATH:
                return x.math(_MATH[name])
        raise Unknown

    def of_integers(self, *xs: Expr) -> Expr:
        match self.opcode, xs:
            case name, [x, y] if name in _BINARY:
                return x.apply(_BINARY[name][not self.is_signed], x, y)
            case "mul", [x, y] if self.takes("lo"):
                return x * y
            case "mul", [x, y] if x.dtype.bits in (16, 32) and (half := self.takes("hi", "wide")):
                wide = INT_OF_WIDTH[2 * x.dtype.bits]
                product = x.to(wide, not self.is_signed) * y.to(wide, not self.is_signed)
                return parts(product, x.dtype, 2)[1] if half == "hi" else product
            case "mad", [x, y, z] if self.takes("lo"):
                return x * y + z
            case "not", [x]:
                return ~x
            case "neg", [x]:
                return 0 - x
            case "abs", [x]:
                return abs(x)
            case "popc", [x]:
                return x.apply(ops.POPCOUNT, x).to(I32)
        raise Unknown

    def move(self) -> Expr:
        return self.operands(self.dtype)[0]

    def select(self) -> Expr:
        x, y, condition = self.operands(self.dtype, self.dtype, I1)
        return condition.choose(x, y)

    def compare(self) -> Expr:
        x, y = self.operands(self.dtype, self.dtype)
        is_unsigned = self.dtype.is_int and not self.is_signed
        less, at_most = (ops.LTU, ops.LEU) if is_unsigned else (ops.LT, ops.LE)
        tests = {"eq": (ops.EQ, x, y), "lt lo": (less, x, y), "le ls": (at_most, x, y)}
        tests |= {"gt hi": (less, y, x), "ge hs": (at_most, y, x)}
        for names, test in tests.items():
            if self.takes(*names.split()):
                return x.apply(*test)
            if self.dtype.is_float and self.takes(f"{names[:2]}u"):
                return x.apply(*test) | x.ne(x) | y.ne(y)
        if (name := self.takes("ne", "neu")) is None:
            raise Unknown
        return (x < y) | (y < x) if name == "ne" and self.dtype.is_float else x.ne(y)

    def shift(self) -> Expr:
        if not self.dtype.is_int:
            raise Unknown
        (x, count), last = self.operands(self.dtype, I32), self.dtype.bits - 1
        kind = ops.SHL if self.opcode == "shl" else ops.SHR if self.is_signed else ops.SHRU
        shifted = x.apply(kind, x, count.apply(ops.MINU, count, last).to(self.dtype))
        return shifted if kind is ops.SHR else count.below(last + 1).choose(shifted, 0)

    def funnel_shift(self) -> Expr:
        low, high, count = self.operands(I32, I32, I32)
        count = count & 31 if self.takes("wrap", "clamp") == "wrap" else count.apply(ops.MINU, count, 32)
        both, by = joined([low, high]), count.to(I64)
        return ((both << by) >> 32 if self.takes("l", "r") == "l" else both >> by).to(I32)

    def permute(self) -> Expr:
        low, high, choices = self.operands(I32, I32, I32)

        def byte(choice: Expr) -> Expr:
            picked = (choice & 4).eq(0).choose(low, high) >> (choice & 3) * 8
            return (choice & 8).eq(0).choose(picked & 0xFF, (picked >> 7 & 1) * 0xFF)

        return functools.reduce(operator.or_, (byte(choices >> 4 * k) << 8 * k for k in range(4)))

    def look_up(self) -> Expr:
        x, y, z, table = self.operands(I32, I32, I32, I32)
        rows = (
            (x if k & 4 else ~x) & (y if k & 2 else ~y) & (z if k & 1 else ~z) & 0 - (table >> k & 1) for k in range(8)
        )
        return functools.reduce(operator.or_, rows)

    def convert(self) -> Expr:
        to, source = self.types
        if source.elements > 1:
            xs = parts(self.operands(INT_OF_WIDTH[source.bits])[0], source.dtype, source.elements)
        else:
            xs = self.operands(*[source.dtype] * to.elements)[::-1]
        if len(xs) != to.elements:
            raise Unknown
        if whole := self.takes(*_TO_WHOLE):
            xs = [(x.to(F32) if x.dtype.is_narrow_float else x).math(_TO_WHOLE[whole]) for x in xs]
        if to.dtype.is_int:
            return _saturated(xs[0], to) if source.dtype.is_float else xs[0].to(to.dtype, not source.is_signed)
        self.takes("rn")
        if source.dtype.is_float and self.takes("satfinite"):
            most = float(ml_dtypes.finfo(to.dtype.numpy).max)
            xs = [x.apply(ops.MINIMUM, x.apply(ops.MAXIMUM, x, -most), most) for x in xs]
        xs = [x.to(to.dtype, source.dtype.is_int and not source.is_signed) for x in xs]
        saturates = self.takes("sat")
        return joined([self.flushed(x.max(0).min(1) if saturates else x) for x in xs], INT_OF_WIDTH[to.bits])


def _saturated(x: Expr, to: PtxType) -> Expr:
    """A float as an integer. Out of range gives the nearest. NaN gives 0, or the top bit if a type has 64 bits."""
    (least, most), x = to.dtype.limits_as(not to.is_signed), x.to(F32) if x.dtype.is_narrow_float else x
    result = x.max(least).to(to.dtype, not to.is_signed)
    result = (x >= most + 1).choose(result.like(most), result)
    return x.eq(x).choose(result, result.like(1 << to.bits - 1 if F64 is x.dtype or to.bits == 64 else 0))


_RULES: dict[str, Callable[[Instruction], Expr]] = {
    "mov": Instruction.move,
    "selp": Instruction.select,
    "setp": Instruction.compare,
    "shl": Instruction.shift,
    "shr": Instruction.shift,
    "shf": Instruction.funnel_shift,
    "prmt": Instruction.permute,
    "lop3": Instruction.look_up,
    "cvt": Instruction.convert,
}
