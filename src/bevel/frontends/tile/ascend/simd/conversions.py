"""`vcvt` and `T.reinterpret`. A conversion does not pack: a narrow element has a slot in each wide lane."""

from __future__ import annotations

from typing import Any

from bevel.frontends.tile.ascend.simd import lanes
from bevel.frontends.tile.ascend.simd.operands import ZEROING, Call, register_type, result
from bevel.frontends.tile.operations.arithmetic import FUNCTIONS
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.registers import PREDICATE, RegisterType, or_register_type
from bevel.frontends.tile.values.scalars import Scalar
from bevel.frontends.tile.values.tracing import fault
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.types import BF16, F16, F32, I32, I64, DType

_BYTES = "float8_e4m3fn float8_e5m2"
_TARGETS = {
    "float32": f"int64 int32 int16 float16 bfloat16 {_BYTES}",
    "float16": f"int32 int16 int8 uint8 bfloat16 float32 {_BYTES}",
    "bfloat16": f"int32 float16 float32 {_BYTES}",
    **dict.fromkeys(_BYTES.split(), "float32"),
    "int8": "float16 int16 int32",
    "uint8": "float16 uint16 uint32",
    "int16": "float16 float32 int32 uint32 uint8",
    "uint16": "uint32 uint8",
    "int32": "float32 int64 int16 uint16 uint8",
    "uint32": "int16 uint16 uint8",
    "int64": "float32 int32",
}
_TO_WHOLE = {"ROUND_R": "rint", "ROUND_F": "floor", "ROUND_C": "ceil", "ROUND_Z": "trunc"}
_ROUNDINGS = (*_TO_WHOLE, "ROUND_A", "ROUND_O")


def vcvt(
    src: Any,
    target_dtype: Any,
    mask: Any = None,
    round: str = "ROUND_R",
    sat: bool = True,
    part: int = 0,
    mode: str = ZEROING,
) -> Scalar:
    """`part` is the slot. The mask is read at the width of the source."""
    x, to = (call := Call("vcvt")).register(src), register_type(target_dtype).element
    if to not in (targets := _TARGETS.get(x.element, "").split()):
        hint = f"from {x.element} it goes to {', '.join(targets)}" if targets else None
        raise fault("unsupported-dtype", f"{call.name} cannot convert {x.element} to {to}", hint)
    widening, narrowing = max(to.bytes // x.size, 1), max(x.size // to.bytes, 1)
    slot = call.choice("part", part, range(widening * narrowing)) if x.size != to.bytes else 0
    source, enabled = (lanes.every(y, widening, slot) for y in (x.lanes, call.enabled(mask, x.size)))
    converted = _converted(source, x.element, to, call.choice("round", round, _ROUNDINGS), bool(sat))
    if narrowing > 1:
        converted, enabled = (lanes.spread(y, narrowing, slot) for y in (converted, enabled))
    return call.under(enabled, converted, to, mode)


def _converted(x: Expr, source: scalars.dtype, to: scalars.dtype, rounding: str, saturates: bool) -> Expr:
    def refuse(what: str) -> Exception:
        return fault("unsupported-op", f"Bevel's `T.simd.vcvt` has no {what} from {source} to {to}")

    if source.ir.is_int and to.ir.is_int:
        if saturates and to.bits < source.bits:
            least, most = to.ir.limits_as(to.is_unsigned)
            x = x.apply(ops.MINU, x, most) if source.is_unsigned else x.max(least).min(most)
        return x.to(to.ir, source.is_unsigned)
    if to.ir.is_int:
        if rounding == "ROUND_O":
            raise refuse(rounding)
        return _to_integer(x.to(F32), to, rounding, saturates)
    if source.ir.is_int and source.bits > 16 and rounding != "ROUND_R":
        raise refuse(rounding)
    wide = x.to(F32, source.is_unsigned)
    if to.bits == 8 and (rounding != "ROUND_R" or not saturates):
        raise refuse(rounding if saturates else "`sat=False`")
    if to.ir not in (F16, BF16):
        return wide.to(to.ir)
    if saturates and source.ir in (F32, BF16):
        largest = FUNCTIONS["max_value"](to).known
        wide = wide.apply(ops.MINIMUM, wide.apply(ops.MAXIMUM, wide, -largest), largest)
    return wide.to(to.ir) if rounding == "ROUND_R" else _narrowed(wide, to.ir, rounding)


def _to_integer(x: Expr, to: scalars.dtype, rounding: str, saturates: bool) -> Expr:
    if rounding == "ROUND_A":
        whole = x.math("trunc")
        whole = (abs(x - whole) >= 0.5).choose(whole + (x < 0).choose(x.like(-1), 1), whole)
    else:
        whole = x.math(_TO_WHOLE[rounding])
    number = x.eq(x).choose(whole, 0)
    return number.to(to.ir, to.is_unsigned) if saturates else number.to(I32 if to.bits < 32 else I64).to(to.ir)


def _narrowed(x: Expr, to: DType, rounding: str) -> Expr:
    """Chooses between the neighbours of `x`. The bits of the one that is further from 0 are 1 more."""
    nearest = x.to(to)
    inner = (abs(nearest.to(F32)) > abs(x)).choose(nearest.bits - 1, nearest.bits)
    below, above = (abs(bits.view(to).to(F32)) for bits in (inner, inner + 1))
    goes_out = {
        "ROUND_Z": x.ne(x),
        "ROUND_F": x < 0,
        "ROUND_C": x > 0,
        "ROUND_A": (abs(x) - below >= above - abs(x)) | nearest.bits.ne(inner),
        "ROUND_O": (inner & 1).eq(0),
    }[rounding]
    return (goes_out & (below < abs(x))).choose(inner + 1, inner).view(to)


def reinterpret(value: Any, dtype: Any) -> Scalar:
    """As the common `T.reinterpret`. A register may also change the width of its lanes."""
    source, type = (dtype, value) if isinstance(value, str) else (value, dtype)
    if not isinstance(type := or_register_type(type), RegisterType):
        if getattr(getattr(source, "dtype", None), "is_opaque", False):
            raise fault("bad-type", f"`T.reinterpret` cannot make {type} of {source.dtype}")
        return FUNCTIONS["reinterpret"](source, type)  # type: ignore[no-any-return]
    if type is PREDICATE:
        raise fault("bad-type", "`T.reinterpret` cannot make a predicate", "compare with `T.simd.vcmps`")
    call = Call("reinterpret")
    call.name = "`T.reinterpret`"
    return result(lanes.viewed(call.register(source).lanes, type.ir), type.element)
