"""Values with Python's operators, for writing formulas that read as formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import OpDef, Value, const
from bevel.ir.types import F32, F64, INT_OF_WIDTH, DType


def _operator(kind: OpDef, swap: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda self, other: self.apply(kind, *((other, self) if swap else (self, other)))


class Expr:
    """`>>` shifts zeros in, and comparisons are signed."""

    __slots__ = ("b", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.b, self.value = builder, value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def apply(self, kind: OpDef, *args: Expr | float, **attrs: Any) -> Expr:
        return Expr(self.b, self.b(kind, *(arg.value if isinstance(arg, Expr) else arg for arg in args), **attrs))

    def like(self, number: float) -> Expr:
        return Expr(self.b, const(number, self.dtype))

    def math(self, name: str, *others: Expr | float) -> Expr:
        return self.apply(ops.MATH[name], self, *others)

    def to(self, dtype: DType, unsigned: bool = False) -> Expr:
        return Expr(self.b, self.b.cast(self.value, dtype, unsigned))

    def view(self, dtype: DType) -> Expr:
        return Expr(self.b, self.b.bitcast(self.value, dtype))

    @property
    def bits(self) -> Expr:
        return self.view(INT_OF_WIDTH[self.dtype.bits])

    @property
    def as_float(self) -> Expr:
        return self.view(F32 if self.dtype.bits == 32 else F64)

    def choose(self, if_true: Expr | float, if_false: Expr | float) -> Expr:
        return self.apply(ops.SELECT, self, if_true, if_false)

    def seldom(self, if_true: Callable[[], Expr], if_false: Expr) -> Expr:
        """As `choose`, but `if_true` is worked out only if a lane needs it."""
        b, shape = self.b, self.value.shape
        anywhere = b(ops.REDUCE, self.value, axis=0, combine="or") if shape else self.value

        def rarely() -> list[Value]:
            return [(self.choose(if_true(), if_false) if shape else if_true()).value]

        return Expr(b, b.branch(anywhere, rarely, lambda: [b.broadcast(if_false.value, shape)])[0])

    def eq(self, other: Expr | float) -> Expr:
        return self.apply(ops.EQ, self, other)

    def ne(self, other: Expr | float) -> Expr:
        return self.apply(ops.NE, self, other)

    def below(self, other: Expr | float) -> Expr:
        """An unsigned `<`."""
        return self.apply(ops.LTU, self, other)

    def min(self, other: Expr | float) -> Expr:
        return self.apply(ops.MIN, self, other)

    def max(self, other: Expr | float) -> Expr:
        return self.apply(ops.MAX, self, other)

    def fma(self, factor: Expr | float, addend: Expr | float) -> Expr:
        return self.apply(ops.FMA, self, factor, addend)

    def with_sign_of(self, other: Expr) -> Expr:
        sign = 1 << self.dtype.bits - 1
        return (self.bits & sign - 1 | other.bits & sign).view(self.dtype)

    def polynomial(self, coefficients: Sequence[float]) -> Expr:
        """By Horner's rule. The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total * self + coefficient
        return total

    def __abs__(self) -> Expr:
        return self.apply(ops.ABS, self)

    def __neg__(self) -> Expr:
        return self.apply(ops.NEG, self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    __add__, __radd__ = _operator(ops.ADD), _operator(ops.ADD, True)
    __sub__, __rsub__ = _operator(ops.SUB), _operator(ops.SUB, True)
    __mul__, __rmul__ = _operator(ops.MUL), _operator(ops.MUL, True)
    __truediv__, __rtruediv__ = _operator(ops.DIV), _operator(ops.DIV, True)
    __and__, __or__, __xor__ = _operator(ops.AND), _operator(ops.OR), _operator(ops.XOR)
    __lshift__, __rshift__ = _operator(ops.SHL), _operator(ops.SHRU)
    __lt__, __gt__ = _operator(ops.LT), _operator(ops.LT, True)
    __le__, __ge__ = _operator(ops.LE), _operator(ops.LE, True)
