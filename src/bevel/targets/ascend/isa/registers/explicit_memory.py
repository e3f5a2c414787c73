"""The loads and stores that only explicit kernels use, as entries of the table. Each has one offset, in elements."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers import memory, shuffles, transfers
from bevel.targets.ascend.isa.registers.serial import SerialUnit
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, Register, either
from bevel.targets.ascend.isa.table import within
from bevel.targets.ascend.machine import BLOCK, BLOCKS, REPEAT
from bevel.targets.ascend.simulator.memory import Tensor

_LOAD, _BY_BLOCKS = (
    "Reg::LoadAlign<{T[0]}, Reg::LoadDist::DIST_{mode[0]}>",
    "<{T[0]}, Reg::DataCopyMode::DATA_BLOCK_COPY>",
)


@instruction("LoadResampled", "r", _LOAD + "({out}, {0})")
@instruction("LoadPair", "r", _LOAD + "({out}, {second}, {0})")
def load_resampled(unit: VectorUnit, tensor: Tensor, offset: int, dist: str) -> Register | list[Register]:
    form, _, bits = dist.partition("_B")
    loaded = transfers.load_resampled(unit, tensor.moved(offset), form, int(bits or 8) // 8)
    return loaded if len(loaded) > 1 else loaded[0]


@instruction("StorePair", "wvvm", "Reg::StoreAlign<{T[0]}, Reg::StoreDist::DIST_{mode[0]}>({0}, {1}, {2}, {3})")
def store_pair(unit: VectorUnit, tensor: Tensor, offset: int, x: Register, y: Register, mask: Mask, dist: str) -> None:
    """It ignores the mask."""
    transfers.store_run(unit, "StoreAlign", tensor.moved(offset), shuffles.moved(shuffles.woven, x, y), BLOCK)


@instruction("LoadMask", "r", "Reg::LoadAlign<{T[0]}, Reg::MaskDist::DIST_{mode[0]}>({out}, {0})")
def load_mask(unit: VectorUnit, tensor: Tensor, offset: int, dist: str) -> Mask:
    return transfers.load_mask(unit, tensor.moved(offset), dist)


@instruction("StoreMask", "wm", "Reg::StoreAlign<{T[0]}, Reg::MaskDist::DIST_{mode[0]}>({0}, {1})")
def store_mask(unit: VectorUnit, tensor: Tensor, offset: int, mask: Mask, dist: str) -> None:
    data = shuffles.packed_mask(mask, 2 if dist == "PACK" else 1)
    transfers.store_run(unit, "StoreAlign", tensor.moved(offset), data, len(data.lanes))


@instruction("LoadBlocks", "rim", "Reg::LoadAlign" + _BY_BLOCKS + "({out}, {0}, {1}, {2})")
def load_blocks(unit: VectorUnit, tensor: Tensor, offset: int, stride: int, mask: Mask) -> Register:
    return transfers.load_blocks(unit, "LoadAlign", tensor.moved(offset), _starts(stride), mask)


@instruction("StoreBlocks", "wvim", "Reg::StoreAlign" + _BY_BLOCKS + "({0}, {1}, {2}, {3})")
def store_blocks(unit: VectorUnit, tensor: Tensor, offset: int, x: Register, stride: int, mask: Mask) -> None:
    transfers.store_blocks(unit, tensor.moved(offset), _starts(stride), x, mask)


def _starts(stride: int) -> Array:
    return np.arange(BLOCKS) * BLOCK * stride


@instruction("GatherB", "rvm", "Reg::GatherB({out}, {0}, {1}, {2})")
def gather_blocks(unit: VectorUnit, tensor: Tensor, offset: int, starts: Register, mask: Mask) -> Register:
    return transfers.gather_blocks(unit, tensor.moved(offset), starts, mask)


@instruction("GatherMixed", "rvm", "Reg::Gather({out}, {0}, {1}, {2})")
def gather(unit: VectorUnit, tensor: Tensor, offset: int, indices: Register, mask: Mask) -> Register:
    """The indices need not be as wide as the elements, and must all be defined."""
    return transfers.gather(unit, tensor.moved(offset), indices, mask)


@instruction("ScatterMixed", "wvvm", "Reg::Scatter({0}, {1}, {2}, {3})")
def scatter(unit: VectorUnit, tensor: Tensor, offset: int, x: Register, indices: Register, mask: Mask) -> None:
    transfers.scatter(unit, tensor.moved(offset), x, indices, mask)


@instruction("MemBar", "", "Reg::LocalMemBar<Reg::MemType::{mode[0]}, Reg::MemType::{mode[1]}>()")
def mem_bar(unit: SerialUnit, earlier: str, later: str) -> None:
    unit.spend()
    unit.barrier(earlier, later)


@instruction("Load", "ri", "Reg::Load({out}, {0})")
def load(unit: VectorUnit, tensor: Tensor, offset: int, count: int = REPEAT) -> Register:
    """From any element on. The lanes from `count` on were not asked for, so they are poison."""
    size = tensor.dtype.itemsize
    lanes, poison = memory.load_run(unit, "LoadUnAlign", tensor, size, REPEAT // size, size, offset)
    return Register(lanes, either(poison, np.arange(len(lanes)) >= count if count < len(lanes) else None))


def _first(unit: VectorUnit, source: Register, count: int) -> Register:
    most = REPEAT // min(source.size, 4)  # 64-bit elements move as pairs of words
    if not 0 <= count <= most:
        raise unit.fault("bad-argument", f"a register has {len(source.lanes)} lanes, so {count} cannot be stored")
    return shuffles.moved(lambda lanes: lanes[:count], source)


@instruction("Store", "wvi", "Reg::Store({0}, {1}, {2})")
def store(unit: VectorUnit, tensor: Tensor, offset: int, source: Register, count: int) -> None:
    within(unit.core, "Store", len(source.lanes), count=count)
    transfers.store_run(unit, "StoreUnAlign", tensor.moved(offset), _first(unit, source, count), source.size)


@dataclass(eq=False)
class Unaligned:
    """A register that holds the odd bytes of a stream of unaligned accesses."""

    address: int | None = None  # whose block it holds, for loads


instruction("Unaligned", "", "")(lambda unit: Unaligned())


@instruction("LoadUnAlignPre", "rm", "Reg::LoadUnAlignPre({1}, {0})")
def load_unalign_pre(unit: VectorUnit, tensor: Tensor, offset: int, held: Unaligned) -> None:
    unit.spend()
    held.address = tensor.moved(offset).address


@instruction("LoadUnAlign", "rmi", "auto {out}_at = {0}; Reg::LoadUnAlign({out}, {1}, {out}_at, {2})")
def load_unalign(unit: VectorUnit, tensor: Tensor, offset: int, held: Unaligned, stride: int) -> Register:
    address = tensor.moved(offset).address
    if address % BLOCK and (held.address is None or held.address // BLOCK != address // BLOCK):
        message = "`LoadUnAlign` starts inside a block that its unaligned register does not hold"
        raise unit.fault("misaligned", message, "call `vf.load_unalign_pre` on that address first")
    held.address = tensor.moved(offset + stride).address
    return load(unit, tensor, offset)


def _append(unit: SerialUnit, held: Unaligned, place: Tensor, data: Register) -> None:
    """An NPU holds back the bytes after the last whole block, and joins them to the next store."""
    tail = unit.unflushed.pop(held, None)
    if tail and tail[0] != place.address:
        message = "`StoreUnAlign` does not go on from the end of the last store, whose tail is still held back"
        raise unit.fault("unfinished-store", message, "pass `post_update=True`, or call `vf.store_unalign_post`")
    transfers.store_run(unit, "StoreUnAlign", place, data, data.size)
    if (end := place.address + data.lanes.nbytes) % BLOCK and (tail or data.lanes.size):
        unit.unflushed[held] = end, unit.loc


@instruction("StoreUnAlign", "wvmi", "{{ auto at = {0}; Reg::StoreUnAlign(at, {1}, {2}, {3}); }}")
def store_unalign(unit: SerialUnit, tensor: Tensor, offset: int, x: Register, held: Unaligned, count: int) -> None:
    _append(unit, held, tensor.moved(offset), _first(unit, x, count))


@instruction("StoreMaskUnAlign", "wmm", "{{ auto at = {0}; Reg::StoreUnAlign(at, {1}, {2}); }}")
def store_mask_unalign(unit: SerialUnit, tensor: Tensor, offset: int, mask: Mask, held: Unaligned) -> None:
    _append(unit, held, tensor.moved(offset), shuffles.packed_mask(mask, tensor.dtype.itemsize))


@instruction("StoreSqueezed", "wvm", "Reg::StoreUnAlign({0}, {1}, {2})")
def store_squeezed(unit: SerialUnit, tensor: Tensor, offset: int, x: Register, held: Unaligned) -> None:
    """The lanes that the last `Squeeze` kept, after those that the register AR had counted before it."""
    if (kept := unit.last_squeeze) is None:
        raise unit.fault("bad-argument", "an unaligned store with no count must follow a `Squeeze` with `STORE_REG`")
    unit.last_squeeze, address = None, tensor.moved(offset).address + unit.core.squeezed - kept
    _append(unit, held, tensor._replace(address=address), _first(unit, x, kept // x.size))


@instruction("StoreUnAlignPost", "wm", "{{ auto at = {0}; Reg::StoreUnAlignPost(at, {1}, 0); }}")
@instruction("StoreSqueezedPost", "wm", "Reg::StoreUnAlignPost({0}, {1})")
def store_unalign_post(unit: SerialUnit, tensor: Tensor, offset: int, held: Unaligned) -> None:
    unit.spend()
    unit.unflushed.pop(held, None)
