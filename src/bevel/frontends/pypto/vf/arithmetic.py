"""Arithmetic, logic, comparisons, reductions and conversions."""

from __future__ import annotations

from typing import Any

from bevel.frontends.pypto.dtypes import DTYPES, FP32, DataType, signed, unsigned
from bevel.frontends.pypto.enums import BinType, CastLayout, HistType, MergeMode, SaturateMode, VFRoundMode
from bevel.frontends.pypto.system import cast_saturates
from bevel.frontends.pypto.tracer.scalars import Int, Real, Scalar, expect, minimum
from bevel.frontends.pypto.tracer.tracing import current
from bevel.frontends.pypto.vf.calls import accumulator, form_of
from bevel.frontends.pypto.vf.operands import AnyReg, MaskOf, MaskReg, RegTensor, both_masks, lacking, make
from bevel.targets.ascend.isa.registers.casts import explicit_traits
from bevel.targets.ascend.scripting.arguments import refusal


def _instruction(name: str) -> str:
    return "Ln" if name == "log" else name.title().replace("_", "")


def lanewise(instruction: str, preg: MaskReg, first: RegTensor, *others: RegTensor | Real) -> RegTensor:
    """Later operands take the type of the first."""
    rest = (x.like(first) if isinstance(x, RegTensor) else x for x in others)
    result: RegTensor = make(instruction, first.numbers, *rest, preg, gives=first.dtype)
    return result


@form_of("add", "sub", "mul", "max", "min", "abs_sub", "prelu", merge_mode=True)
def _binary(name: str, src0: RegTensor, src1: RegTensor, preg: MaskReg) -> Any:
    return lanewise(_instruction(name), preg, src0, src1)


@form_of("div", merge_mode=True)
def _div(name: str, src0: RegTensor, src1: RegTensor, preg: MaskReg, precision: bool | None = None) -> Any:
    return lanewise("Div" if precision else "DivFlushing", preg, src0, src1)


@form_of("adds", "muls", "maxs", "mins", "leaky_relu", "axpy", merge_mode=True)
def _with_scalar(name: str, src: RegTensor, scalar: Real, preg: MaskReg) -> Any:
    return lanewise(_instruction(name), preg, src, scalar, *([accumulator(name)] if name == "axpy" else []))


@form_of("subs", merge_mode=True)
def subtract_scalar(name: str, src: RegTensor, scalar: Real, preg: MaskReg) -> Any:
    """The chip adds the opposite."""
    if isinstance(scalar, Scalar):
        return lanewise("Adds", preg, src, -scalar)
    number = src.numbers.dtype.number(scalar)
    return lanewise("Adds", preg, src, -number % 256**src.dtype.size if src.dtype.is_integer else -number)


@form_of("abs", "neg", "relu", merge_mode=True)
def _unary(name: str, src: RegTensor, preg: MaskReg) -> Any:
    return lanewise(_instruction(name), preg, src)


@form_of("truncate", merge_mode=True)
def _truncate(name: str, src: RegTensor, preg: MaskReg) -> Any:
    return make("Truncate", src.numbers, preg, gives=src.dtype, mode=["TRUNC"])


@form_of("exp", "ln", "log", "sqrt", "log2", "log10", merge_mode=True)
def _transcendental(name: str, src: RegTensor, preg: MaskReg, precision: bool | None = None) -> Any:
    return lanewise(_instruction(name) + "Flushing" * (not precision), preg, src)


@form_of("mul_add_dst", "mul_dst_add", merge_mode=True)
def _multiply_add(name: str, src0: RegTensor, src1: RegTensor, preg: MaskReg) -> Any:
    return lanewise(_instruction(name), preg, src0, src1, accumulator(name))


@form_of("mull", merge_mode=True)
def _mull(name: str, src0: RegTensor, src1: RegTensor, preg: MaskReg) -> Any:
    return make("MullBoth", src0.numbers, src1.like(src0), preg, gives=[src0.dtype] * 2)


@form_of("addc", "subc", merge_mode=True)
def _with_carry(name: str, src0: RegTensor, src1: RegTensor, carry_src: MaskReg, preg: MaskReg) -> Any:
    operands, gives = (src0.numbers, src1.like(src0), carry_src, preg), [MaskOf(src0.dtype), src0.dtype]
    return make("WithCarry", *operands, gives=gives, mode=[f"{name[:3].title()}C"])


def _logic(name: str, preg: MaskReg, dtype: DataType, *sources: Any) -> Any:
    """Registers of any type are taken as bits."""
    if all(isinstance(x, RegTensor) for x in sources):
        return lanewise(_instruction(name), preg, *(x.viewed(unsigned(dtype.size)) for x in sources)).viewed(dtype)
    return make(f"Mask{_instruction(name)}", *both_masks(name, *sources), preg, gives=MaskOf(dtype))


@form_of("and_", "or_", "xor", merge_mode=True)
def _bitwise(name: str, src0: AnyReg, src1: AnyReg, preg: MaskReg, dtype: DataType | None = None) -> Any:
    return _logic(name, preg, dtype or src0.dtype, src0, src1)


@form_of("not_", merge_mode=True)
def _not(name: str, src: AnyReg, preg: MaskReg) -> Any:
    return _logic(name, preg, src.dtype, src)


@form_of("shift_left", "shift_right", merge_mode=True)
def shift(name: str, src: RegTensor, shift: RegTensor | Int, preg: MaskReg, dtype: DataType | None = None) -> Any:
    src = src.viewed(dtype).numbers
    if name == "shift_left" and src.dtype.element.kind == "i":  # Ascend C's would keep the sign, and PyPTO's does not
        return _shifted(name, src.viewed(unsigned(src.dtype.size)), shift, preg).viewed(src.dtype)
    return _shifted(name, src, shift, preg)


def _shifted(name: str, src: RegTensor, shift: RegTensor | Int, preg: MaskReg) -> Any:
    if isinstance(shift, RegTensor):
        return make(_instruction(name), src, shift.like(src).viewed(signed(src.dtype.size)), preg, gives=src.dtype)
    expect(shift >= 0, "bad-argument", f"`vf.{name}` by a negative amount is not defined")
    return make(f"{_instruction(name)}s", src, minimum(shift, 8 * src.dtype.size), preg, gives=src.dtype)


@form_of("eq", "ne", "lt", "le", "gt", "ge")
def compare(
    name: str, src0: RegTensor, src1: RegTensor | Real, preg: MaskReg, cmp_dtype: DataType | None = None
) -> Any:
    x = src0.viewed(cmp_dtype).numbers
    y = src1.viewed(cmp_dtype).like(x) if isinstance(src1, RegTensor) else src1
    return make("Compare" + "s" * (y is src1), x, y, preg, gives=MaskOf(x.dtype), mode=[name.upper()])


@form_of("reduce_sum", "reduce_max", "reduce_min")
def _reduce(
    name: str, src: RegTensor, preg: MaskReg, datablock: bool = False, merge_mode: MergeMode | None = None
) -> Any:
    return make("Reduce" + "DataBlock" * datablock, src.numbers, preg, gives=src.dtype, mode=[name[-3:].upper()])


@form_of("pair_reduce_sum", merge_mode=True)
def _pair_reduce_sum(name: str, src: RegTensor, preg: MaskReg) -> Any:
    return lanewise("PairReduceElem", preg, src)


@form_of("histograms")
def _histograms(
    name: str,
    src: RegTensor,
    preg: MaskReg,
    bin_type: BinType = BinType.BIN0,
    hist_type: HistType = HistType.ACCUMULATE,
) -> Any:
    old = accumulator(name)
    counts = old.viewed(unsigned(2)) if old.dtype.passes_for(unsigned(2)) else old
    mode = [bin_type.name, hist_type.name]
    return make("Histograms", counts.numbers, src.numbers, preg, gives=counts.dtype, mode=mode).viewed(old.dtype)


def convert(
    src: RegTensor,
    preg: MaskReg,
    dtype: DataType,
    rounding: str | None = None,
    layout: str = "ZERO",
    saturates: bool | None = None,
) -> RegTensor:
    saturates = cast_saturates(current(), dtype.is_integer or dtype.name == "DT_INT4", saturates)
    types = str(src.dtype.c_name), dtype.c_name or dtype.name
    result: RegTensor = make(
        "Convert", src, preg, gives=dtype, mode=[*types, *explicit_traits(*types, layout, saturates, rounding)]
    )
    return result


@form_of("astype")
def _astype(
    name: str,
    src: RegTensor,
    preg: MaskReg,
    dtype: DataType,
    layout: CastLayout = CastLayout.ZERO,
    round_mode: VFRoundMode | None = None,
    saturate: SaturateMode | None = None,
    mode: MergeMode | None = None,
) -> Any:
    saturates = None if saturate is None else saturate is SaturateMode.ON
    return convert(src, preg, dtype, round_mode.name[5:] if round_mode else None, layout.name, saturates)


@form_of("muls_cast")
def _muls_cast(
    name: str,
    src: RegTensor,
    scalar: Real,
    preg: MaskReg,
    dtype: DataType = DTYPES["DT_FP16"],
    layout: CastLayout = CastLayout.ZERO,
) -> Any:
    if (src.dtype, dtype.name) != (FP32, "DT_FP16"):
        raise lacking(f"it goes from DT_FP32 to DT_FP16, not from {src.dtype} to {dtype}")
    return convert(lanewise("Muls", preg, src, scalar), preg, dtype, "ROUND", layout.name)


@form_of("exp_sub")
def _exp_sub(name: str, src0: RegTensor, src1: RegTensor, preg: MaskReg, layout: CastLayout = CastLayout.ZERO) -> Any:
    if layout.value > 1:
        raise refusal("`vf.exp_sub` has only the layouts ZERO and ONE")
    return make("ExpSub", src0.numbers, src1.like(src0), preg, gives=FP32, mode=[layout.name])
