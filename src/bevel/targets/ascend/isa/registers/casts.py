"""Conversions between registers. They do not pack: a narrow element has a slot inside each wide lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.numbers import clamped, converted
from bevel.targets.ascend.isa.registers.minifloats import FORMATS
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, Register
from bevel.targets.ascend.isa.table import BYTE, elements
from bevel.targets.ascend.isa.vector import HALVES, USUAL_MODES
from bevel.targets.ascend.machine import C_NAMES, ELEMENTS, REPEAT, Element

SLOTS = ("ZERO", "ONE", "TWO", "THREE")
_PAIRS = {
    (C_NAMES[source], C_NAMES[target])
    for sources, targets in (
        ("float", "half bfloat16 int16 int32 int64"),
        ("half", "float bfloat16 int8 uint8 int16 int32"),
        ("bfloat16", "float half int32"),
        ("int8", "half int16 int32"),
        ("uint8", "half uint16 uint32"),
        ("int16", "half float uint8 int32 uint32"),
        ("uint16", "uint8 uint32"),
        ("int32", "float uint8 int16 uint16 int64"),
        ("uint32", "uint8 int16 uint16"),
        ("int64", "float int32"),
    )
    for source in elements(sources)
    for target in elements(targets)
}
_INT4 = "int4x2_t"
_NIBBLES = ("fp4x2_e2m1_t", "fp4x2_e1m2_t", _INT4)  # two to a byte, the first in the low bits
_PARTNERS = {  # of the types that exist only to be stored
    "fp8_e4m3fn_t": "float",
    "fp8_e5m2_t": "float",
    "fp8_e8m0_t": "bfloat16_t",
    "hifloat8_t": "half float",
    "fp4x2_e2m1_t": "bfloat16_t",
    "fp4x2_e1m2_t": "bfloat16_t",
    _INT4: "half int16_t",
}
_STORAGE_PAIRS = {pair for x, others in _PARTNERS.items() for y in others.split() for pair in ((x, y), (y, x))}
_STORAGE_PAIRS.add((_INT4, "bfloat16_t"))
_ROUNDINGS = {"hifloat8_t": ("ROUND",)} | dict.fromkeys(("fp8_e4m3fn_t", "fp8_e5m2_t"), USUAL_MODES[:2])
_TRAIT = "Reg::RegLayout::{mode[1]}, Reg::SatMode::{mode[2]}, Reg::MaskMergeMode::ZEROING, RoundMode::{mode[3]}"
_TEXT = "static constexpr Reg::CastTrait {out}_as{{%s}}; Reg::Cast<{mode[0]}, {T[0]}, {out}_as>({out}, {0}, {1})"


def traits(source: str, target: str, rounding: str) -> tuple[str, str, str]:
    """The layout, saturation and rounding for elements in the low bytes of their lanes. Some pairs take none."""
    x, y = ELEMENTS[source], ELEMENTS[target]
    is_exact = x.itemsize < y.itemsize and (x.kind in "iu") == (y.kind in "iu")
    saturation = "UNKNOWN" if is_exact or x.kind in "iu" else "SAT" if y.kind in "iu" else "NO_SAT"
    return "UNKNOWN" if x.itemsize == y.itemsize else "ZERO", saturation, "UNKNOWN" if is_exact else f"CAST_{rounding}"


def explicit_traits(source: str, target: str, layout: str, saturates: bool, rounding: str | None) -> tuple[str, ...]:
    """As Ascend C wants them: one that has no bearing on the pair is UNKNOWN."""
    x, y = (0.5 if name in _NIBBLES else ELEMENTS.get(name, BYTE).itemsize for name in (source, target))
    from_integer, to_integer = "int" in source, "int" in target
    is_exact = x < y and (from_integer or not to_integer)
    may_overflow = (to_integer and not is_exact) or (y < x and not from_integer)
    may_overflow = {("bfloat16_t", "half"): True, ("half", "int32_t"): False}.get((source, target), may_overflow)
    rounds = not is_exact and not (from_integer and to_integer)
    return (
        "UNKNOWN" if x == y else layout,
        "UNKNOWN" if not may_overflow else "SAT" if saturates else "NO_SAT",
        f"CAST_{rounding or _ROUNDINGS.get(target, USUAL_MODES)[0]}" if rounds else "UNKNOWN",
    )


def _check_pair(unit: VectorUnit, source: str, target: str, pairs: set[tuple[str, str]]) -> None:
    if (source, target) not in pairs:
        message = f"{unit.core.chip.name} has no `Cast` from {source} to {target} on registers"
        raise unit.fault("unsupported-dtype", message, "go by way of a third type")


@instruction("Cast", "vm", _TEXT % _TRAIT)
def cast(unit: VectorUnit, x: Register, mask: Mask, to: str, layout: str, saturation: str, rounding: str) -> Register:
    """The mask is read at the source's width."""
    dtype = ELEMENTS[to]
    _check_pair(unit, C_NAMES.get(x.dtype) or str(x.dtype), to, _PAIRS)
    unit.spend()

    def each(lanes: Array) -> Array:
        values = converted(lanes, dtype, rounding.removeprefix("CAST_"))
        return clamped(values) if unit.saturates and dtype in HALVES else values

    return _in_slots(x, mask, dtype, SLOTS.index(layout) if layout in SLOTS else 0, each)


def _in_slots(x: Register, mask: Mask, dtype: Element, slot: int, convert: Callable[[Array], Array]) -> Register:
    wide = max(x.size, dtype.itemsize)
    taken = np.s_[..., slot if x.size < wide else 0 :: wide // x.size]
    values, poison = convert(x.lanes[taken]), mask.poison_of(x.poison, x.size)
    placed = np.s_[..., slot if dtype.itemsize < wide else 0 :: wide // dtype.itemsize]
    if slot or not 0 < mask.is_full_at <= wide:
        values = np.where(mask.lanes(x.size)[taken], values, np.zeros((), dtype))
    lanes = np.zeros((*values.shape[:-1], REPEAT // dtype.itemsize), dtype)
    lanes[placed] = values
    if poison is None:
        return Register(lanes)
    spread = np.zeros((*poison.shape[:-1], lanes.shape[-1]), bool)
    spread[placed] = poison[taken]
    return Register(lanes, spread)


def convert(
    unit: VectorUnit, x: Register, mask: Mask, types: tuple[str, str], slot: int, rounding: str | None, saturates: bool
) -> Register:
    """A cast that chooses its own saturation. `types` are the source's and the result's, as Ascend C names them."""
    source, target = types
    _check_pair(unit, source, target, _PAIRS | _STORAGE_PAIRS)
    modes = _ROUNDINGS.get(target, USUAL_MODES + ("ODD",) * (types == ("float", "half")))  # the default is first
    if (mode := rounding or modes[0]) not in modes:
        message = f"there is no `Cast` from {source} to {target} with CAST_{mode}"
        raise unit.fault("unsupported-op", message, f"choose from {', '.join(f'CAST_{x}' for x in modes)}")
    dtype, pair = ELEMENTS.get(target, BYTE), ELEMENTS["uint32_t"]
    ratio = 4 if source in _NIBBLES or target in _NIBBLES else max(x.size // dtype.itemsize, dtype.itemsize // x.size)
    if slot >= ratio > 1:
        raise unit.fault("bad-argument", f"a `Cast` from {source} to {target} has no layout {SLOTS[slot]}")
    unit.spend()

    def each(lanes: Array) -> Array:
        if source in _PARTNERS:
            return np.asarray(_decoded(lanes, source).astype(np.float32), dtype)
        if target in FORMATS:
            return FORMATS[target].encode(lanes, mode, saturates)
        if target == _INT4:
            whole = _plain(lanes, ELEMENTS["int8_t"], mode, saturates)
            return np.asarray((np.clip(whole, -8, 7) if saturates else whole).astype(BYTE) & 15)
        return _plain(lanes, dtype, mode, saturates)

    def joined(pairs: Array) -> Array:
        codes = each(np.ascontiguousarray(pairs).view(x.dtype))
        return np.asarray(codes[::2] | codes[1::2] << 4)

    if target in _NIBBLES:
        return _in_slots(x.viewed(pair), mask, BYTE, slot, joined)
    if source in _NIBBLES:
        split = _in_slots(x, mask, pair, slot, lambda y: each(np.c_[y & 15, y >> 4].ravel()).view(pair))
        return split.viewed(dtype)
    return _in_slots(x, mask, dtype, slot, each)


def _decoded(codes: Array, source: str) -> Array:
    return (codes.astype(np.int8) ^ 8) - 8 if source == _INT4 else FORMATS[source].decode(codes)


def _plain(lanes: Array, dtype: Element, rounding: str, saturates: bool) -> Array:
    nearest = converted(lanes, dtype, rounding)
    if dtype.kind not in "iu":
        may_overflow = dtype.itemsize == 2 and lanes.dtype != np.float16
        return clamped(nearest) if saturates and may_overflow else nearest
    if saturates or (lanes.dtype.kind in "iu" and dtype.itemsize > lanes.itemsize):
        return nearest
    if lanes.dtype.kind in "iu":
        return lanes.astype(dtype)
    whole = converted(lanes.astype(np.float32), ELEMENTS["float"], rounding)
    low_bits = np.array([int(x) % 2**64 for x in np.nan_to_num(whole).ravel().tolist()], np.uint64).astype(dtype)
    return np.where(np.isfinite(whole), low_bits.reshape(whole.shape), nearest)
