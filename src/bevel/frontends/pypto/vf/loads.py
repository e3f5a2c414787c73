"""Loads from tiles into registers, and the address registers that loads and stores share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.calls import integers
from bevel.frontends.pypto.dtypes import DTYPES, FP32, DataType, unsigned
from bevel.frontends.pypto.enums import DataCopyMode, LoadDist
from bevel.frontends.pypto.tiles import Pointer
from bevel.frontends.pypto.tracer.scalars import Int, Scalar
from bevel.frontends.pypto.tracer.tracing import current
from bevel.frontends.pypto.vf.calls import form_of
from bevel.frontends.pypto.vf.operands import AddrReg, MaskOf, MaskReg, RegTensor, block_place, lacking, make, place_of
from bevel.ir.nodes import Value
from bevel.targets.ascend.machine import REPEAT
from bevel.targets.ascend.ops import INSTRUCTION
from bevel.targets.ascend.scripting.arguments import refusal

_SIZES = {"US": (1, 2), "DS": (1, 2), "UNPK": (1, 2, 4), "E2B": (2, 4)}  # where not every size has the form
Stride = AddrReg | Int | None


@dataclass(eq=False)
class UnalignRegForLoad:
    value: Value


def unaligned_register(purpose: str) -> Value:
    return current().b.emit(INSTRUCTION, (), {"name": "Reg::Unaligned", "result": purpose})[0]


def form_and_size(name: str, dtype: DataType) -> tuple[str, int]:
    """A `dist` with no width in its name takes the type's."""
    form, _, bits = name.partition("_B")
    return form, int(bits) // 8 if bits else dtype.size


def given_stride(block_stride: Any) -> Any:
    if block_stride is None:
        raise refusal("`DATA_BLOCK_COPY` needs a `block_stride`")
    return block_stride


def load_aligned(place: Pointer, dist: str = "NORM") -> RegTensor:
    loaded: RegTensor = make("LoadAlign", place.operand(), gives=place.dtype, mode=[dist])
    return loaded


@form_of("load_align")
def _load_align(
    name: str,
    tile: Pointer,
    offset: object = None,
    *,
    dtype: DataType | None = None,
    dist: LoadDist | None = None,
    data_copy_mode: DataCopyMode | None = None,
    block_stride: Int | None = None,
    repeat_stride: Int | None = None,
    post_update: bool = False,
) -> Any:
    kind, own = dtype or tile.dtype, tile.dtype
    if (data_copy_mode not in (None, DataCopyMode.NORM)) != isinstance(offset, MaskReg):
        raise refusal("`vf.load_align` takes a mask in place of the offset with `DATA_BLOCK_COPY`, and only then")
    if isinstance(offset, MaskReg):
        place = block_place(tile, repeat_stride, True) if post_update else tile  # PyPTO drops a load's stride
        return make("LoadBlocks", place.operand(), given_stride(block_stride), offset, gives=own).viewed(kind)
    place, wanted = place_of(tile, offset, post_update), dist.name if dist else "NORM"
    if isinstance(old := current().destination, MaskReg):
        if wanted not in ("NORM", "US", "DS"):
            raise refusal(f"a mask is loaded with NORM, US or DS, not `LoadDist.{wanted}`")
        return make("LoadMask", place.operand(unsigned(4)), gives=MaskOf(old.dtype), mode=[wanted])
    form, size = form_and_size(wanted, kind)
    if size not in _SIZES.get(form, (size,)):
        raise lacking(f"there is no `LoadDist.{form}` of {kind}")
    native = {"NORM": "NORM", "BRC": f"BRC_B{8 * size}", "UNPK": f"UNPACK_B{8 * size}", "UNPK4": "UNPACK4_B8"}
    if form in native:
        return load_aligned(place, native[form]).viewed(kind)
    mode = [form if form == "BLK" else f"{form}_B{8 * size}"]
    if form == "DINTLV":
        return tuple(x.viewed(kind) for x in make("LoadPair", place.operand(), gives=[own] * 2, mode=mode))
    return make("LoadResampled", place.operand(), gives=own, mode=mode).viewed(kind)


@form_of("load")
def _load(
    name: str,
    tile: Pointer,
    stride: Int | None = None,
    post_update: bool = False,
    repeat_stride: Int | None = None,
    count: Int | None = None,
) -> Any:
    step = repeat_stride if stride is None else stride
    place = place_of(tile, step, post_update or step is not None)
    return make("Load", place.operand(), REPEAT if count is None else count, gives=tile.dtype)


form_of("load_unalign_init")(lambda name: UnalignRegForLoad(unaligned_register("for_load")))


@form_of("load_unalign_pre")
def _load_unalign_pre(name: str, align_reg: UnalignRegForLoad, tile: Pointer, offset: AddrReg | None = None) -> None:
    make("LoadUnAlignPre", place_of(tile, offset).operand(), align_reg)


@form_of("load_unalign", or_first=("tile",))
def _load_unalign(
    name: str, align_reg: UnalignRegForLoad, tile: Pointer, stride: Stride = None, post_update: bool | None = None
) -> Any:
    place = place_of(tile, stride, bool(post_update) or stride is not None)
    step = stride if isinstance(stride, int | Scalar) else REPEAT // tile.dtype.size
    return make("LoadUnAlign", place.operand(), align_reg, step, gives=tile.dtype)


def as_indices(index: RegTensor) -> RegTensor:
    return index.viewed(unsigned(index.dtype.size)) if index.dtype.is_integer else index.numbers


@form_of("gather")
def _gather(
    name: str,
    src: Pointer | RegTensor,
    index: RegTensor,
    preg: MaskReg | None = None,
    data_copy_mode: DataCopyMode | None = None,
) -> Any:
    is_by_blocks = data_copy_mode not in (None, DataCopyMode.NORM)
    if isinstance(src, RegTensor) and preg is None and not is_by_blocks:
        return make("GatherLanes", src, as_indices(index), gives=src.dtype)
    if isinstance(src, RegTensor) or preg is None:
        raise refusal("`vf.gather` from a tile needs a mask; from a register it takes only the indices")
    if is_by_blocks:
        return make("GatherB", src.operand(), as_indices(index), preg, gives=src.dtype)
    widened = {"int8_t": DTYPES["DT_INT16"], "uint8_t": unsigned(2)}.get(src.dtype.held_as, src.dtype)
    found = make("GatherMixed", src.operand(), as_indices(index), preg, gives=widened)
    return found if src.dtype.is_number else found.viewed(src.dtype)


@form_of("create_addr_reg")
def _create_addr_reg(
    name: str,
    index0: object,
    stride0: Int | None = None,
    index1: Int | None = None,
    stride1: Int | None = None,
    index2: Int | None = None,
    stride2: Int | None = None,
    index3: Int | None = None,
    stride3: Int | None = None,
    dtype: DataType | None = None,
) -> Any:
    """It takes pairs of an index and a stride, or else one stride for each of the loops round it."""
    listed = [x for x in (index0, stride0, index1, stride1, index2, stride2, index3, stride3) if x is not None]
    given, loops = integers("the indices and strides", listed, None), current().iterations
    is_index = any(index0 is item for _, item in loops)
    if len(given) % 2 == 0 and (is_index or len(given) > len(loops)):
        pairs = zip(given[::2], given[1::2])
    elif len(given) <= len(loops):
        pairs = zip((number for number, _ in loops[-len(given) :]), given)
    else:
        raise refusal(f"`vf.create_addr_reg` has {len(given)} strides, but is inside {len(loops)} `pl.range` loops")
    return AddrReg(sum(index * stride for index, stride in pairs), dtype or FP32)
