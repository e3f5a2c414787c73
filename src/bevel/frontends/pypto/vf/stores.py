"""Stores from registers into tiles, and the barriers between accesses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.dtypes import unsigned
from bevel.frontends.pypto.enums import DataCopyMode, MemBarMode, StoreDist
from bevel.frontends.pypto.tiles import Pointer
from bevel.frontends.pypto.tracer.merging import Cells
from bevel.frontends.pypto.tracer.scalars import Int, Scalar, expect
from bevel.frontends.pypto.vf.calls import form_of
from bevel.frontends.pypto.vf.loads import Stride, as_indices, form_and_size, given_stride, unaligned_register
from bevel.frontends.pypto.vf.operands import AddrReg, MaskReg, RegTensor, block_place, lacking, make, place_of
from bevel.ir.nodes import Value
from bevel.targets.ascend.machine import BLOCK, REPEAT
from bevel.targets.ascend.scripting.arguments import refusal

_ACCESSES = {"VST": "VEC_STORE", "VLD": "VEC_LOAD", "ST": "SCALAR_STORE", "LD": "SCALAR_LOAD"}
_ALL_ACCESSES = {"V": "VEC_ALL", "S": "SCALAR_ALL"}


@dataclass(eq=False)
class UnalignRegForStore:
    value: Value
    cells: Cells  # the byte of its tile at which its last store ended


def _with_source(tile: Pointer, src: RegTensor) -> tuple[Any, RegTensor]:
    """Ascend C wants one type on both sides."""
    return (
        (tile.operand(), src.viewed(tile.dtype))
        if tile.dtype.size == src.dtype.size
        else (tile.operand(src.dtype), src)
    )


def store_aligned(place: Pointer, src: RegTensor, preg: MaskReg, dist: str = "NORM") -> None:
    operands = _with_source(place, src) if dist == "NORM" else (place.operand(), src.viewed(place.dtype))
    make("StoreAlign", *operands, preg, mode=[dist])


@form_of("store_align")
def _store_align(
    name: str,
    tile: Pointer,
    src: RegTensor,
    preg: MaskReg,
    offset: object = None,
    repeat_stride: Int | None = None,
    *,
    dist: StoreDist | None = None,
    data_copy_mode: DataCopyMode | None = None,
    block_stride: Int | None = None,
    post_update: bool = False,
) -> None:
    """With `DATA_BLOCK_COPY`, the fourth argument is the block stride."""
    if data_copy_mode not in (None, DataCopyMode.NORM):
        if offset is not None and (block_stride is not None or not isinstance(offset, int | Scalar)):
            raise refusal("a store by blocks takes no offset", "add it to the tile: `tile + offset`")
        stride, place = (
            given_stride(block_stride if offset is None else offset),
            block_place(tile, repeat_stride, post_update),
        )
        make("StoreBlocks", place.operand(), src.viewed(tile.dtype), stride, preg)
        return
    form, size = form_and_size(dist.name if dist else "NORM", src.dtype)
    if form == "INTLV":
        raise refusal("`StoreDist.INTLV` stores two registers")
    native = {"PACK": f"PACK_B{8 * max(size, 2)}", "PACK4": "PACK4_B32", "FIRST_ELEMENT": f"FIRST_ELEMENT_B{8 * size}"}
    source = src if size == src.dtype.size else src.viewed(unsigned(size))
    store_aligned(place_of(tile, offset, post_update), source, preg, native.get(form, "NORM"))


@form_of("store_align")
def _store_two(
    name: str,
    tile: Pointer,
    src: RegTensor,
    src1: RegTensor,
    preg: MaskReg,
    offset: object = None,
    *,
    dist: StoreDist,
    post_update: bool = False,
) -> None:
    """It ignores the mask."""
    form, size = form_and_size(dist.name, src.dtype)
    if form != "INTLV":
        raise refusal(f"two registers are stored with `StoreDist.INTLV`, not `{dist.name}`")
    sides, place = (x.viewed(unsigned(size)) for x in (src, src1.like(src))), place_of(tile, offset, post_update)
    make("StorePair", place.operand(unsigned(size)), *sides, preg, mode=[f"INTLV_B{8 * size}"])


@form_of("store_align")
def _store_mask(
    name: str,
    tile: Pointer,
    src: MaskReg,
    offset: object = None,
    *,
    dist: StoreDist | None = None,
    post_update: bool = False,
) -> None:
    if dist not in (None, StoreDist.NORM, StoreDist.PACK) or isinstance(offset, MaskReg):
        raise refusal("a mask is stored whole, with `StoreDist.NORM` or `StoreDist.PACK`")
    make(
        "StoreMask", place_of(tile, offset, post_update).operand(unsigned(4)), src, mode=[dist.name if dist else "NORM"]
    )


@form_of("store")
def _store(
    name: str,
    tile: Pointer,
    src: RegTensor,
    count: Int | None = None,
    post_update: bool = False,
    repeat_stride: Int | None = None,
) -> None:
    lanes = REPEAT // src.dtype.size
    count = lanes if count is None else count
    text = f"a register of {src.dtype} has {lanes} lanes, so `vf.store` cannot store {{}}"
    expect((count >= 0) & (count <= lanes), "bad-argument", text, count)
    step = count if repeat_stride is None or (isinstance(repeat_stride, int) and not repeat_stride) else repeat_stride
    make("Store", *_with_source(place_of(tile, step, True) if post_update else tile, src), count)


form_of("unalign_reg_for_store")(lambda name: UnalignRegForStore(unaligned_register("for_store"), Cells.new(end=0)))


@form_of("store_unalign")
def _store_unalign(
    name: str,
    tile: Pointer,
    src: RegTensor | MaskReg,
    align_reg: UnalignRegForStore,
    stride: Stride = None,
    post_update: bool = False,
) -> None:
    """An integer `stride` is the number of elements."""
    if isinstance(src, MaskReg):
        if (size := tile.dtype.size) not in (2, 4):
            raise lacking(f"a mask goes to a tile of 16 or 32 bits, not {tile.dtype}")
        place, stored = place_of(tile, BLOCK // size // size, True), BLOCK // size
        make("StoreMaskUnAlign", place.operand(unsigned(size)), src, align_reg)
    elif stride is None:
        return _squeeze_store_unalign(name, tile, src, align_reg)
    else:
        count = REPEAT // src.dtype.size if isinstance(stride, AddrReg) else stride
        place = place_of(tile, stride, True) if post_update or isinstance(stride, AddrReg) else tile
        make("StoreUnAlign", *_with_source(place, src), align_reg, count)
        stored = count * src.dtype.size
    align_reg.cells["end"] = place.offset * tile.dtype.size + stored
    return None


@form_of("squeeze_store_unalign")
def _squeeze_store_unalign(name: str, tile: Pointer, src: RegTensor, align_reg: UnalignRegForStore) -> None:
    make("StoreSqueezed", *_with_source(tile, src), align_reg)


@form_of("store_unalign_post", "squeeze_store_unalign_post")
def _store_unalign_post(
    name: str, tile: Pointer, align_reg: UnalignRegForStore, stride: Stride = None, post_update: bool = False
) -> None:
    """The odd bytes go where the last store ended."""
    end = align_reg.cells["end"]
    if name.startswith("squeeze") or (isinstance(end, int) and not end):
        make("StoreSqueezedPost", tile.operand(), align_reg)
    else:
        make("StoreUnAlignPost", tile.operand()._replace(offset=end // tile.dtype.size), align_reg)
    place_of(tile, stride, post_update)


@form_of("scatter")
def _scatter(name: str, tile: Pointer, src: RegTensor, index: RegTensor, preg: MaskReg) -> None:
    make("ScatterMixed", *_with_source(tile, src), as_indices(index), preg)


@form_of("mem_bar")
def _mem_bar(name: str, mode: MemBarMode = MemBarMode.VST_VLD) -> None:
    earlier, later = mode.name.split("_")
    make(
        "MemBar", mode=[_ALL_ACCESSES[x] for x in earlier] if later == "ALL" else [_ACCESSES[earlier], _ACCESSES[later]]
    )
