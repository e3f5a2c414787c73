"""The other loads and stores: those that resample, go by blocks, scatter, carry masks, or need no alignment."""

from __future__ import annotations

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers import memory, shuffles
from bevel.targets.ascend.isa.registers.shuffles import moved
from bevel.targets.ascend.isa.registers.unit import VectorUnit
from bevel.targets.ascend.isa.registers.values import Mask, Register, only
from bevel.targets.ascend.isa.table import BYTE
from bevel.targets.ascend.machine import BLOCK, BLOCKS, REPEAT
from bevel.targets.ascend.simulator.memory import Tensor

_EVERY = np.ones(1, bool)


def store_run(unit: VectorUnit, name: str, tensor: Tensor, source: Register, aligned: int) -> None:
    places = memory.places_of(unit, name, tensor, 0, source.size, len(source.lanes), aligned)
    memory.write(unit, name, tensor, places, source, _EVERY)


def load_resampled(unit: VectorUnit, tensor: Tensor, form: str, size: int) -> list[Register]:
    lanes = REPEAT // size
    count, aligned, pickers = {
        "US": (lanes // 2, BLOCK, [lambda x: x.repeat(2)]),
        "DS": (2 * lanes, BLOCK, [lambda x: x[::2]]),
        "DINTLV": (2 * lanes, BLOCK, [lambda x: x[::2], lambda x: x[1::2]]),
        "BLK": (lanes // BLOCKS, BLOCK, [lambda x: np.tile(x, BLOCKS)]),
        "E2B": (BLOCKS, min(BLOCKS * size, BLOCK), [lambda x: x.repeat(lanes // BLOCKS)]),
    }[form]
    run = memory.load_run(unit, "LoadAlign", tensor, size, count, aligned)
    return [moved(pick, run) for pick in pickers]


def load_mask(unit: VectorUnit, tensor: Tensor, form: str) -> Mask:
    count = {"NORM": BLOCK, "US": BLOCK // 2, "DS": 2 * BLOCK}[form]
    bits = shuffles.bits_of(memory.load_run(unit, "LoadAlign", tensor, 1, count, min(count, BLOCK)))
    return Mask(*moved(lambda x: x.repeat(2) if form == "US" else x[:: count // BLOCK], bits))


def _must_be_defined(unit: VectorUnit, name: str, doubtful: Array | None) -> None:
    if doubtful is not None and doubtful.any():
        raise unit.fault("out-of-range", f"nothing has defined an index or the mask of `{name}`, so it may go anywhere")


def _blocks(unit: VectorUnit, name: str, tensor: Tensor, starts: Array, mask: Mask) -> tuple[Array, Array]:
    """The places of their bytes, and which are wanted: all of a block that has any bit of the mask."""
    _must_be_defined(unit, name, mask.poison)
    wanted = np.asarray(mask.bits.reshape(BLOCKS, -1).any(1))
    places = memory.places_of(unit, name, tensor._replace(dtype=BYTE), starts * wanted, 1, BLOCK, BLOCK)
    return places.ravel(), wanted.repeat(BLOCK)


def load_blocks(unit: VectorUnit, name: str, tensor: Tensor, starts: Array, mask: Mask) -> Register:
    """`starts` are in bytes."""
    places, wanted = _blocks(unit, name, tensor, starts, mask)
    values, poison = memory.read(unit, name, tensor, places, 1, wanted)
    return Register(values * wanted, only(poison, wanted))


def gather_blocks(unit: VectorUnit, tensor: Tensor, starts: Register, mask: Mask) -> Register:
    unit.of_type("GatherB", [np.dtype(np.uint32)], starts.dtype)
    wanted = mask.bits.reshape(BLOCKS, -1).any(1)
    _must_be_defined(unit, "GatherB", None if starts.poison is None else starts.poison[:BLOCKS] & wanted)
    return load_blocks(unit, "GatherB", tensor, starts.lanes[:BLOCKS].astype(np.int64), mask)


def store_blocks(unit: VectorUnit, tensor: Tensor, starts: Array, source: Register, mask: Mask) -> None:
    places, wanted = _blocks(unit, "StoreAlign", tensor, starts, mask)
    memory.write(unit, "StoreAlign", tensor, places, source.viewed(BYTE), wanted)


def _indexed(unit: VectorUnit, name: str, tensor: Tensor, indices: Register, mask: Mask) -> tuple[Array, Array]:
    """The places, and which are enabled. A lane is as wide as the wider of an element and an index."""
    size = tensor.dtype.itemsize
    sizes = {1: (2,), 2: (2, 4) if name == "Gather" else (2,), 4: (4,), 8: (4, 8)}[size]
    unit.of_type(name, [np.dtype(f"u{x}") for x in sizes], indices.dtype)
    wide = max(size, indices.size)
    (used, poison), enabled = moved(lambda x: x[: REPEAT // wide], indices), mask.lanes(wide)
    _must_be_defined(unit, name, mask.poison_of(poison, wide))
    return memory.places_of(unit, name, tensor, 0, size, 1, BLOCK) + used.astype(np.int64), enabled


def gather(unit: VectorUnit, tensor: Tensor, indices: Register, mask: Mask) -> Register:
    """An element that is narrower than its index is extended with zeros."""
    places, enabled = _indexed(unit, "Gather", tensor, indices, mask)
    values, poison = memory.read(unit, "Gather", tensor, places, tensor.dtype.itemsize, enabled)
    return Register((values * enabled).astype(f"u{REPEAT // len(places)}"), only(poison, enabled))


def scatter(unit: VectorUnit, tensor: Tensor, source: Register, indices: Register, mask: Mask) -> None:
    """Of bytes, the even lanes go. Where different values share an index, which one stays is not defined."""
    places, enabled = _indexed(unit, "Scatter", tensor, indices, mask)
    lanes, poison = moved(lambda x: x[:: len(x) // len(places)], source.viewed(np.dtype(f"u{source.size}")))
    is_spoilt = lanes[:, None] != lanes if poison is None else (lanes[:, None] != lanes) | poison
    clashes = np.asarray(((places[:, None] == places) & enabled & is_spoilt).any(1))
    memory.write(unit, "Scatter", tensor, places, Register(lanes, clashes), enabled)
