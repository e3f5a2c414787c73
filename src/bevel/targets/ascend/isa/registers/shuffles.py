"""Instructions that move elements, or a mask's bits, between lanes. Poison goes with what is moved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers.compute import INTEGERS
from bevel.targets.ascend.isa.registers.unit import VectorUnit
from bevel.targets.ascend.isa.registers.values import Mask, Register, either, zeroing
from bevel.targets.ascend.machine import REPEAT, Element


def undefined(dtype: Element) -> Register:
    return Register(np.full(REPEAT, 0xFF, np.uint8), np.ones(REPEAT, bool)).viewed(dtype)


def moved(move: Callable[..., Any], *sources: Register) -> Register:
    """`move` may only rearrange its arrays and fill with zeros."""
    lanes = np.ascontiguousarray(move(*(x.lanes for x in sources)))
    if all(x.poison is None for x in sources):
        return Register(lanes)
    return Register(lanes, move(*(np.zeros(x.lanes.shape, bool) if x.poison is None else x.poison for x in sources)))


def padded(values: Array, length: int, is_upper: bool = False) -> Array:
    zeros = np.zeros(length - len(values), values.dtype)
    return np.concatenate((zeros, values) if is_upper else (values, zeros))


def as_lanes(mask: Mask) -> Register:
    return Register(mask.bits, mask.poison)


def woven(x: Array, y: Array, group: int = 1) -> Array:
    return np.stack([x.reshape(-1, group), y.reshape(-1, group)], 1).ravel()


def interleave(unit: VectorUnit, x: Register, y: Register, group: int = 1) -> list[Register]:
    """`group` lanes move as one: a mask's bits, for one element."""
    unit.spend(2)
    return [moved(lambda a, b: woven(a, b, group).reshape(2, -1)[k], x, y) for k in (0, 1)]


def deinterleave(unit: VectorUnit, x: Register, y: Register, group: int = 1) -> list[Register]:
    unit.spend(2)
    return [moved(lambda a, b: np.concatenate([a, b]).reshape(-1, 2, group)[:, k].ravel(), x, y) for k in (0, 1)]


def pack(unit: VectorUnit, x: Register, is_upper: bool) -> Register:
    """The even lanes, into one half."""
    unit.spend()
    return moved(lambda lanes: padded(lanes[::2], len(lanes), is_upper), x)


def unpack(unit: VectorUnit, x: Register, is_upper: bool) -> Register:
    unit.of_type("UnPack", INTEGERS[:6], x.dtype)
    unit.spend()
    half = moved(lambda lanes: lanes.reshape(2, -1)[int(is_upper)], x)
    return half._replace(lanes=half.lanes.astype(f"{x.dtype.kind}{2 * x.size}"))


def unpack_mask(unit: VectorUnit, mask: Mask, is_upper: bool) -> Mask:
    unit.spend()
    zeros = np.zeros(REPEAT // 2, bool)
    return Mask(*moved(lambda bits: woven(bits.reshape(2, -1)[int(is_upper)], zeros), as_lanes(mask)))


def is_in_doubt(mask: Mask, size: int) -> bool:
    return (poison := mask.poisoned(size)) is not None and bool(poison.any())


def squeeze(unit: VectorUnit, x: Register, mask: Mask) -> Register:
    unit.spend()
    if is_in_doubt(mask, x.size):
        return undefined(x.dtype)
    return moved(lambda lanes: padded(lanes[mask.lanes(x.size)], len(lanes)), x)


def unsqueeze(unit: VectorUnit, mask: Mask, dtype: Element) -> Register:
    """For each lane, how many before it are enabled: its place after a squeeze."""
    unit.of_type("Unsqueeze", INTEGERS, dtype)
    unit.spend()
    enabled, doubtful = mask.lanes(dtype.itemsize), mask.poisoned(dtype.itemsize)
    counts = (np.cumsum(enabled) - enabled).astype(dtype)
    return Register(counts, None if doubtful is None else np.cumsum(doubtful) > doubtful)


def broadcast(unit: VectorUnit, x: Register, lane: int, mask: Mask) -> Register:
    unit.spend()
    return zeroing(*moved(lambda lanes: lanes[..., [lane] * lanes.shape[-1]], x), mask)


def permute(unit: VectorUnit, x: Register, indices: Register) -> Register:
    """An index wraps round the register."""
    unit.of_type("Gather", [np.dtype(f"u{x.size}")], indices.dtype)
    unit.spend()
    lanes, poison = moved(lambda values: values[indices.lanes.astype(np.uint64) % len(values)], x)
    return Register(lanes, either(poison, indices.poison))


def bits_of(data: Register) -> Register:
    """The lowest first."""
    data = data.viewed(np.dtype(np.uint8))
    bits = np.unpackbits(data.lanes, bitorder="little").view(bool)
    return Register(bits, None if data.poison is None else data.poison.repeat(8))


def packed_mask(mask: Mask, step: int) -> Register:
    """Every `step`th bit, as bytes."""
    poison = None if (doubtful := mask.poisoned(step)) is None else np.asarray(doubtful.reshape(-1, 8).any(1))
    return Register(np.packbits(mask.lanes(step), bitorder="little"), poison)


def mask_from_bits(unit: VectorUnit, data: Register, size: int, group: int) -> Mask:
    """From one of the groups of bits in `data`, each with a bit for every lane of this size."""
    unit.spend()
    return Mask(*moved(lambda bits: bits.reshape(-1, REPEAT // size)[group].repeat(size), bits_of(data)))
