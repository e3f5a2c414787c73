"""Writes out the ops that the scalar unit lacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Kernel, Op, OpDef, Region, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import F32, F64, I32, I64, Type
from bevel.passes.math import polynomials
from bevel.passes.math.expansion import Expander
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.math.arithmetic import ROUNDINGS
from bevel.targets.ascend.math.exact import fused_multiply_add
from bevel.targets.ascend.math.formulas import MATH
from bevel.targets.ascend.math.words import HIGH_WORD, JOIN_WORDS

_WHOLE = 2.0**23  # from here on, every float32 is a whole number
_SATURATED = 1 << 61
_ON_INTEGERS = {
    ops.ADD,
    ops.SUB,
    ops.MUL,
    ops.AND,
    ops.MIN,
    ops.MAX,
    ops.LT,
    ops.SELECT,
    ops.ADDPTR,
}  # stay as they are


@compiler_pass("lower")
def expand_scalars(kernel: Kernel, options: Options) -> Kernel:
    """Leave the scalar unit only integers and plain float32. The host keeps float64 for its tests."""
    device = dataclasses.replace(kernel, host=None)
    if any(x.dtype is F64 for op in device.body.walk() for x in (*op.args, *op.results)):
        device = _WithoutDoubles(device).run()
    device = _ForScalars(device).run()
    if any(op.kind.name in ROUNDINGS for op in device.body.walk()):  # the polynomials round to whole numbers
        device = _ForScalars(device).run()
    host_only = dataclasses.replace(kernel, body=Region(kernel.body.params, []))
    return dataclasses.replace(device, host=Expander(host_only).run().host)


class _WithoutDoubles(Rewriter):
    """The only float64 is the compiler's own, in tests that an offset is small. Integers that saturate do as well."""

    def __getitem__(self, value: Value) -> Value:
        if isinstance(value, Const) and value.dtype is F64:
            return const(int(max(min(value.number, _SATURATED), -_SATURATED)), I64)
        return super().__getitem__(value)

    def region(self, region: Region, is_loop: bool = True) -> Region:
        params = [Value(Type(I64) if x.dtype is F64 else x.type, x.name) for x in region.params]
        return self.b.region(params, lambda *args: self.inline(region, args), is_loop)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.attrs.get("dtype") is F64 and op.kind is ops.ALLOC:
            return self.copy(op, None, {**op.attrs, "dtype": I64})
        if not any(value.dtype is F64 for value in (*op.args, *op.results)) or not op.kind.elementwise:
            return self.copy(op)
        args = [Expr(self.b, x) for x in self.each(op.args)]
        x, y = args[0], args[-1]
        result = x.to(I64) if op.kind is ops.CAST else x.apply(op.kind, *args)
        if op.kind is ops.MUL:
            rough = x.to(F32) * y.to(F32)
            result = (abs(rough) < _SATURATED).choose(result, (rough < 0).choose(x.like(-_SATURATED), _SATURATED))
        return [(result.max(-_SATURATED).min(_SATURATED) if op.kind in (ops.CAST, ops.ADD, ops.SUB) else result).value]


class _ForScalars(Expander):
    def visit(self, op: Op) -> Sequence[Value]:
        is_plain = op.kind in _ON_INTEGERS and op.args[-1].dtype.is_int
        return self.copy(op) if is_plain or not op.results else super().visit(op)

    def apply(self, kind: OpDef, args: list[Expr], **attrs: object) -> Expr:
        return args[0].apply(kind, *args) if kind is ops.SELECT else super().apply(kind, args, **attrs)

    def apply_wide(self, kind: OpDef, args: list[Expr], **attrs: object) -> Expr:
        x, y = args[0], args[-1]
        if kind.name in ("exp", "log"):
            return polynomials.INLINE[kind.name](MATH, x)
        if kind.name in ROUNDINGS:
            return _rounded(x, kind.name)
        if kind in (ops.MAXIMUM, ops.MINIMUM):
            low, high = (x, y) if kind is ops.MAXIMUM else (y, x)
            tie = (x.bits & y.bits if kind is ops.MAXIMUM else x.bits | y.bits).as_float
            return x.eq(y).choose(tie, (x < y).choose(high, (y < x).choose(low, x + y)))
        if kind is HIGH_WORD:
            return (x >> 32).to(I32)
        if kind is JOIN_WORDS:
            return y.to(I64) << 32 | x.to(I64, unsigned=True)
        if kind is ops.FMA:
            return fused_multiply_add(*args)
        return x.apply(kind, *args, **attrs)


def _rounded(x: Expr, name: str) -> Expr:
    nearest = (abs(x) < _WHOLE).choose(
        x.apply(ops.SUB, x.apply(ops.ADD, abs(x), _WHOLE, exact=True), _WHOLE, exact=True), abs(x)
    )
    signed = nearest.with_sign_of(x)
    if name == "floor":
        signed = (signed > x).choose(signed - 1, signed)
    elif name == "ceil":
        signed = (signed < x).choose(signed + 1, signed)
    elif name == "trunc":
        signed = (nearest > abs(x)).choose(nearest - 1, nearest)
    return signed.with_sign_of(x)
