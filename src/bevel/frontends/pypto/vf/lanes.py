"""Functions that make masks and registers, or move lanes without computing."""

from __future__ import annotations

from typing import Any

from bevel.frontends.pypto.dtypes import FP32, INT32, DataType, signed, unsigned
from bevel.frontends.pypto.enums import (
    DuplicatePos,
    IndexOrder,
    MaskPattern,
    MaskWidth,
    MergeMode,
    PackPart,
    SqueezeMode,
)
from bevel.frontends.pypto.tracer.scalars import Int, Real, is_float
from bevel.frontends.pypto.tracer.tracing import current, unsupported
from bevel.frontends.pypto.vf.calls import chosen, form_of, merged
from bevel.frontends.pypto.vf.operands import AnyReg, MaskOf, MaskReg, RegTensor, both_masks, lacking, make
from bevel.targets.ascend.machine import BLOCKS
from bevel.targets.ascend.scripting.arguments import refusal


def every(dtype: DataType, pattern: str = "ALL") -> MaskReg:
    mask: MaskReg = make("CreateMask", gives=MaskOf(dtype), mode=[dtype.held_as, pattern])
    return mask


def first(count: Any, dtype: DataType) -> MaskReg:
    mask: MaskReg = make("UpdateMask", count, gives=MaskOf(dtype), mode=[dtype.held_as])
    return mask


@form_of("create_mask")
def _create_mask(name: str, pattern: MaskPattern | None = None, dtype: DataType | None = None) -> Any:
    return every(dtype or FP32, pattern.name if pattern else "ALL")


@form_of("update_mask")
def _update_mask(name: str, scalar: Int, dtype: DataType | None = None) -> Any:
    """The count is taken as a uint32, so a negative one enables every lane. The caller's variable does not change."""
    return first(scalar % 2**32 if isinstance(scalar, int) else scalar, dtype or FP32)


@form_of("get_mask_spr")
def _get_mask_spr(name: str, width: MaskWidth = MaskWidth.B32) -> Any:
    dtype = unsigned(4 if width is MaskWidth.B32 else 2)
    return make("MoveMask", gives=MaskOf(dtype), mode=[dtype.held_as])


@form_of("mask_gen_with_reg_tensor")
def _mask_from_register(name: str, src: RegTensor, offset: int = 0) -> Any:
    if (size := src.dtype.size) not in (2, 4):
        raise lacking(f"it takes elements of 16 or 32 bits, not {src.dtype}")
    if not 0 <= offset < BLOCKS * size:
        raise refusal(f"the offset into a register of {src.dtype} must be from 0 to {BLOCKS * size - 1}, not {offset}")
    return make("MaskGenWithRegTensor", src.viewed(unsigned(size)), gives=MaskOf(src.dtype), mode=[offset])


@form_of("full")
def _full(
    name: str,
    src: RegTensor | Real,
    preg: MaskReg | None = None,
    dtype: DataType | None = None,
    mode: MergeMode | None = None,
    pos: DuplicatePos = DuplicatePos.LOWEST,
) -> Any:
    if isinstance(src, RegTensor):
        if preg is None:
            raise refusal("`vf.full` of a register needs a mask")
        src = src.viewed(dtype)
        return merged(make("DuplicateLane", src, preg, gives=src.dtype, mode=[pos.name]), preg, mode)
    dtype = dtype or (preg.dtype if preg is not None else FP32 if is_float(src) else INT32)
    if not dtype.is_number:
        raise lacking(f"a scalar cannot be of {dtype}")
    if preg is None:
        return make("Duplicate", src, gives=dtype)
    return merged(make("DuplicateMasked", src, preg, gives=dtype), preg, mode)


@form_of("arange")
def arange(name: str, start: Real, dtype: DataType, index_order: IndexOrder | None = None) -> Any:
    """In either order, `start` is the least."""
    instruction = "ArangeDown" if index_order is IndexOrder.DECREASE_ORDER else "Arange"
    counted = signed(dtype.size) if dtype.is_integer else dtype
    return make(instruction, dtype.element_value(start), gives=counted).viewed(dtype)


@form_of("move")
def _move(name: str, src: AnyReg, preg: MaskReg | None = None, mode: MergeMode | None = None) -> Any:
    if isinstance(src, MaskReg) and preg is not None:
        return make("MaskAnd", src, src, preg, gives=MaskOf(src.dtype))
    if mode is MergeMode.ZEROING:
        raise unsupported("`vf.move` has no `MergeMode.ZEROING`", "select between the register and zeros")
    return src if preg is None or isinstance(src, MaskReg) else merged(src, preg, MergeMode.MERGING)


@form_of("select", merge_mode=True)
def _select(name: str, src0: AnyReg, src1: AnyReg, preg: MaskReg) -> Any:
    if isinstance(src0, RegTensor) and isinstance(src1, RegTensor):
        return chosen(preg, src0, src1)
    return make("MaskSelect", *both_masks(name, src0, src1), preg, gives=MaskOf(src0.dtype))


@form_of("move_acc")
def _move_acc(name: str, dst: AnyReg, src: AnyReg, preg: MaskReg, mode: MergeMode | None = None) -> Any:
    if mode is MergeMode.ZEROING:
        raise unsupported("`vf.move_acc` has no `MergeMode.ZEROING`", "select between the register and zeros")
    return _select(name, src, dst, preg)


@form_of("bit_cast")
def _bit_cast(name: str, src: RegTensor, dtype: DataType) -> Any:
    return src.viewed(dtype)


@form_of("interleave", "de_interleave")
def _weave(name: str, src0: AnyReg, src1: AnyReg, dtype: DataType | None = None) -> Any:
    instruction, kind = name.title().replace("_", ""), dtype or src0.dtype
    if isinstance(src0, RegTensor) and isinstance(src1, RegTensor):
        return make(instruction, x := src0.viewed(dtype), src1.viewed(dtype).like(x), gives=[kind] * 2)
    return make("MaskWeave", *both_masks(name, src0, src1), gives=[MaskOf(kind)] * 2, mode=[instruction, kind.held_as])


@form_of("pack", "unpack", or_first=("src", "part"))
def _resize(name: str, src: AnyReg, dtype: DataType | None = None, part: PackPart | None = None) -> Any:
    half, packs, size = "HIGHEST" if part is PackPart.UPPER else "LOWEST", name == "pack", src.dtype.size
    if isinstance(src, MaskReg):
        return make("MaskPack" if packs else "MaskUnPack", src, gives=MaskOf(dtype or src.dtype), mode=[half])
    if size == (1 if packs else 8):
        raise lacking(f"nothing is {'narrower' if packs else 'wider'} than {src.dtype}")
    if packs:
        made, src = unsigned(size // 2), src.viewed(unsigned(size))
    else:
        made = (signed if src.numbers.dtype.element.kind == "i" else unsigned)(2 * size)
    if dtype and dtype.size != made.size:
        raise lacking(f"from {src.dtype} it makes elements of {8 * made.size} bits, not {dtype}")
    return make("Pack" if packs else "UnPack", src, gives=made, mode=[half, made.held_as]).viewed(dtype)


@form_of("squeeze")
def _squeeze(
    name: str, src: RegTensor, preg: MaskReg, gather_mode: SqueezeMode | None = None, dtype: DataType | None = None
) -> Any:
    src = src.viewed(dtype)
    if gather_mode is SqueezeMode.NO_STORE_REG:
        return make("Squeeze", src, preg, gives=src.dtype)
    return make("SqueezeCounting", src, preg, gives=src.dtype, mode=["stored"] * (gather_mode is not None))


form_of("clear_spr")(lambda name: make("ClearSpr"))


@form_of("unsqueeze")
def _unsqueeze(name: str, preg: MaskReg, dtype: DataType | None = None) -> Any:
    old = current().destination
    dtype = dtype or (old.dtype if isinstance(old, RegTensor) else None)
    dtype = dtype or (preg.dtype if preg.dtype.is_integer else unsigned(preg.dtype.size))
    return make("Unsqueeze", preg, gives=dtype, mode=[dtype.held_as])
