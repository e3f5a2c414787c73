"""The register instructions that only explicit kernels use, as entries of the table. `second` is a second result."""

from __future__ import annotations

from typing import Any

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers import casts, composite, compute, shuffles
from bevel.targets.ascend.isa.registers.serial import SerialUnit
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, Register, zeroing
from bevel.targets.ascend.machine import ELEMENTS

_PART = "Reg::HighLowPart::{mode[0]}"


def _declare_flushing(name: str, letters: str) -> None:
    listed = ", ".join(f"{{{k}}}" for k in range(len(letters)))

    @instruction(f"{name}Flushing", letters, f"Reg::{name}({{out}}, {listed})")
    def issue(unit: VectorUnit, *operands: Any) -> Register:
        """The plain form, which takes subnormal operands and results as zero."""
        sources = [*map(composite.without_subnormals, operands[:-1])]
        return composite.without_subnormals(compute.apply(unit, name, sources, operands[-1]))


_declare_flushing("Div", "vvm")
for _name in ("Exp", "Ln", "Sqrt", "Log2", "Log10"):
    _declare_flushing(_name, "vm")

instruction("Undefined", "", "")(lambda unit: shuffles.undefined(ELEMENTS["uint8_t"]))
instruction("MullBoth", "vvm", "Reg::Mull({out}, {second}, {0}, {1}, {2})")(composite.multiply_long)
instruction("GatherLanes", "vv", "Reg::Gather({out}, {0}, {1})")(shuffles.permute)
instruction("Interleave", "vv", "Reg::Interleave({out}, {second}, {0}, {1})")(shuffles.interleave)
instruction("DeInterleave", "vv", "Reg::DeInterleave({out}, {second}, {0}, {1})")(shuffles.deinterleave)
instruction("Squeeze", "vm", "Reg::Squeeze({out}, {0}, {1})")(shuffles.squeeze)
instruction("ReduceDataBlock", "vm", "Reg::ReduceDataBlock<Reg::ReduceType::{mode[0]}>({out}, {0}, {1})")(
    composite.reduce_groups
)


@instruction("PairReduceElem", "vm", "Reg::PairReduceElem<Reg::PairReduce::SUM>({out}, {0}, {1})")
def reduce_pairs(unit: VectorUnit, x: Register, mask: Mask) -> Register:
    return composite.reduce_groups(unit, x, mask, "SUM", is_by_pairs=True)


@instruction("ExpSub", "vvm", "Reg::ExpSub<float, {T[0]}, Reg::RegLayout::{mode[0]}>({out}, {0}, {1}, {2})")
def exp_sub(unit: VectorUnit, x: Register, y: Register, mask: Mask, layout: str) -> Register:
    return composite.exp_of_difference(unit, x, y, mask, casts.SLOTS.index(layout))


@instruction("WithCarry", "vvmm", "Reg::{mode[0]}({out}, {second}, {0}, {1}, {2}, {3})")
def with_carry(unit: VectorUnit, x: Register, y: Register, carry: Mask, mask: Mask, name: str) -> tuple[Mask, Register]:
    return composite.add_with_carry(unit, name, x, y, carry, mask)


_HISTOGRAMS = "Reg::Histograms<{T[1]}, {T[0]}, Reg::HistogramsBinType::{mode[0]}, Reg::HistogramsType::{mode[1]}>"


@instruction("Histograms", "vvm", f"{{out}} = {{0}}; {_HISTOGRAMS}({{out}}, {{1}}, {{2}})")
def histograms(unit: VectorUnit, counts: Register, x: Register, mask: Mask, half: str, kind: str) -> Register:
    return composite.histogram(unit, counts, x, mask, int(half == "BIN1"), kind == "ACCUMULATE")


_CONVERT = (
    "static constexpr Reg::CastTrait {out}_as{{Reg::RegLayout::{mode[2]}, Reg::SatMode::{mode[3]}, "
    "Reg::MaskMergeMode::ZEROING, RoundMode::{mode[4]}}}; Reg::Cast<{mode[1]}, {mode[0]}, {out}_as>("
    "(Reg::RegTensor<{mode[1]}>&){out}, (Reg::RegTensor<{mode[0]}>&){0}, {1})"
)


@instruction("Convert", "vm", _CONVERT)
def convert(unit: VectorUnit, x: Register, mask: Mask, source: str, target: str, *traits: str) -> Register:
    """A cast whose own saturation counts, as it does while control bit 60 is clear. It takes the storage types too."""
    layout, saturation, rounding = traits
    slot, mode = casts.SLOTS.index(layout) if layout in casts.SLOTS else 0, rounding.partition("CAST_")[2]
    return casts.convert(unit, x, mask, (source, target), slot, mode or None, saturation != "NO_SAT")


@instruction("DuplicateMasked", "em", "Reg::Duplicate({out}, {0}, {1})")
def duplicate_masked(unit: VectorUnit, scalar: Array, mask: Mask) -> Register:
    return zeroing(*compute.duplicate(unit, scalar), mask)


@instruction("DuplicateLane", "vm", f"Reg::Duplicate<{{T[0]}}, {_PART}>({{out}}, {{0}}, {{1}})")
def duplicate_lane(unit: VectorUnit, x: Register, mask: Mask, part: str) -> Register:
    return shuffles.broadcast(unit, x, -(part == "HIGHEST"), mask)


@instruction("ArangeDown", "e", "Reg::Arange<{T[0]}, Reg::IndexOrder::DECREASE_ORDER>({out}, {0})")
def arange_down(unit: VectorUnit, least: Array) -> Register:
    return shuffles.moved(np.flip, compute.arange(unit, least))


@instruction("Pack", "v", f"Reg::Pack<{{mode[1]}}, {{T[0]}}, {_PART}>({{out}}, {{0}})")
def pack(unit: VectorUnit, x: Register, part: str, narrow: str) -> Register:
    return shuffles.pack(unit, x.viewed(ELEMENTS[narrow]), part == "HIGHEST")


@instruction("UnPack", "v", f"Reg::UnPack<{{mode[1]}}, {{T[0]}}, {_PART}>({{out}}, {{0}})")
def unpack(unit: VectorUnit, x: Register, part: str, wide: str) -> Register:
    return shuffles.unpack(unit, x, part == "HIGHEST")


@instruction("MaskPack", "m", f"Reg::Pack<{_PART}>({{out}}, {{0}})")
def pack_mask(unit: VectorUnit, mask: Mask, part: str) -> Mask:
    return Mask(*shuffles.pack(unit, shuffles.as_lanes(mask), part == "HIGHEST"))


@instruction("MaskUnPack", "m", f"Reg::UnPack<{_PART}>({{out}}, {{0}})")
def unpack_mask(unit: VectorUnit, mask: Mask, part: str) -> Mask:
    return shuffles.unpack_mask(unit, mask, part == "HIGHEST")


@instruction("MaskWeave", "mm", "Reg::{mode[0]}<{mode[1]}>({out}, {second}, {0}, {1})")
def weave_masks(unit: VectorUnit, x: Mask, y: Mask, name: str, element: str) -> list[Mask]:
    weave = shuffles.interleave if name == "Interleave" else shuffles.deinterleave
    return [Mask(*half) for half in weave(unit, shuffles.as_lanes(x), shuffles.as_lanes(y), ELEMENTS[element].itemsize)]


@instruction("MaskGenWithRegTensor", "v", "Reg::MaskGenWithRegTensor<{T[0]}, {mode[0]}>({out}, {0})")
def mask_from_register(unit: VectorUnit, x: Register, group: str) -> Mask:
    return shuffles.mask_from_bits(unit, x, x.size, int(group))


@instruction("MoveMask", "", "{out} = Reg::MoveMask<{mode[0]}>()")
def move_mask(unit: SerialUnit, element: str) -> Mask:
    data = Register(np.frombuffer(unit.mask.to_bytes(16, "little"), np.uint8))
    return shuffles.mask_from_bits(unit, data, ELEMENTS[element].itemsize, 0)


@instruction("Unsqueeze", "m", "Reg::Unsqueeze({out}, {0})")
def unsqueeze(unit: VectorUnit, mask: Mask, element: str) -> Register:
    return shuffles.unsqueeze(unit, mask, ELEMENTS[element])


@instruction("SqueezeCounting", "vm", "Reg::Squeeze<{T[0]}, Reg::GatherMaskMode::STORE_REG>({out}, {0}, {1})")
def squeeze_counting(unit: SerialUnit, x: Register, mask: Mask, *will_be_stored: str) -> Register:
    """It adds the bytes that it keeps to the register AR."""
    if will_be_stored and shuffles.is_in_doubt(mask, x.size):
        raise unit.fault("poison-read", "`Squeeze` counts the lanes of a mask that nothing has defined")
    if will_be_stored and unit.last_squeeze is not None:
        message = "`Squeeze` with `STORE_REG` follows another whose lanes were not stored"
        raise unit.fault("deadlock", message, "an NPU may hang; store each with `vf.squeeze_store_unalign`")
    unit.last_squeeze = int(mask.lanes(x.size).sum()) * x.size
    unit.core.squeezed += unit.last_squeeze
    return shuffles.squeeze(unit, x, mask)


@instruction("ClearSpr", "", "Reg::ClearSpr<SpecialPurposeReg::AR>()")
def clear_spr(unit: SerialUnit) -> None:
    unit.spend()
    unit.core.squeezed, unit.last_squeeze = 0, None
