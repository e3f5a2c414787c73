"""The scalar ops that CUDA C++ spells in its own way."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.ir import ops
from bevel.ir.nodes import Op, OpDef
from bevel.ir.numerics import MAX_ORDER, TAKE_AN_ORDER
from bevel.ir.types import F32, F64, DType, Type
from bevel.targets.cpp import scalars
from bevel.targets.cpp.scalars import extended, type_name


def declared(type: Type) -> str:
    return f"Vector<{type.size}>" if type.shape else type_name(type.dtype)


def expression(op: Op, args: Sequence[str], never_wraps: bool, fuses: bool) -> str:
    kind, dtype = op.kind, op.args[0].dtype
    if kind is ops.CAST and (dtype.is_float or op.result.dtype.is_float):
        return _cast(args[0], dtype, op.result.dtype, "unsigned" in op.attrs)
    if dtype is F32 and ("approximate" in op.attrs or kind is ops.LOGISTIC):  # by the instructions that Triton uses
        return f"fast_{kind}({args[0]})"
    if dtype.is_float and kind is not ops.BITCAST:
        return on_floats(kind, dtype, args, fuses and "exact" not in op.attrs)
    return scalars.expression(op, args, never_wraps, type_name(op.result.dtype))


def on_floats(kind: OpDef, dtype: DType, args: Sequence[str], fuses: bool = True) -> str:
    suffix = "f" * (dtype is F32)
    if kind in (ops.ADD, ops.SUB, ops.MUL) and not fuses:
        return f"__{suffix or 'd'}{kind}_rn({', '.join(args)})"
    if kind.name in TAKE_AN_ORDER:
        return f"{kind}{suffix}(max(min((i32){args[0]}, {MAX_ORDER}), -{MAX_ORDER}), {args[1]})"
    return scalars.on_floats(kind, dtype, args)


def _cast(x: str, source: DType, to: DType, is_unsigned: bool) -> str:
    if source.is_narrow_float:
        return f"from_{source}({x})"
    if to.is_float:
        return f"({type_name(to)}){extended(x, source, is_unsigned) if source.is_int else x}"
    if source is F32 and to.bits in (8, 16):
        return f"({type_name(to)})saturated_{'u' if is_unsigned else 's'}{to.bits}({x})"
    wide = f"__{type_name(source)}2{'u' * is_unsigned}{'ll' if to.bits == 64 else 'int'}_rz({x})"
    if to.bits < 32:
        wide = (
            f"min({wide}, {(1 << to.bits) - 1}u)" if is_unsigned else "max(min({0}, {2}), {1})".format(wide, *to.limits)
        )
    return f"{x} == {x} ? {wide} : 0" if source is F64 or to.bits == 64 else wide
