"""Instructions that make masks, and their logic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, either
from bevel.targets.ascend.machine import ELEMENTS, REPEAT

FIXED_LENGTHS = (1, 2, 3, 4, 8, 16, 32, 64, 128)
PATTERNS: dict[str, Callable[[Array, int], Any]] = {
    "ALL": lambda lane, lanes: lane >= 0,
    "ALLF": lambda lane, lanes: lane < 0,
    "H": lambda lane, lanes: lane < lanes // 2,
    "Q": lambda lane, lanes: lane < lanes // 4,
    "M3": lambda lane, lanes: lane % 3 == 0,
    "M4": lambda lane, lanes: lane % 4 == 0,
    **{f"VL{n}": functools.partial(lambda n, lane, lanes: lane < n, n) for n in FIXED_LENGTHS},
}


@functools.cache
def _patterned(size: int, pattern: str) -> Mask:
    return Mask.of_lanes(PATTERNS[pattern](np.arange(REPEAT // size), REPEAT // size))


@instruction("CreateMask", "", "{out} = Reg::CreateMask<{mode[0]}, Reg::MaskPattern::{mode[1]}>()")
def create_mask(unit: VectorUnit, element: str, pattern: str) -> Mask:
    unit.spend()
    return _patterned(ELEMENTS[element].itemsize, pattern)


@instruction("UpdateMask", "i", "uint32_t {out}_left = {0}; {out} = Reg::UpdateMask<{mode[0]}>({out}_left)")
def update_mask(unit: VectorUnit, left: int | Array, element: str) -> Mask:
    """The first `left` lanes. The caller counts down."""
    unit.spend()
    counts = np.asarray(left).astype(np.uint32)
    return _leading(ELEMENTS[element].itemsize, counts.tobytes(), counts.shape)


@functools.lru_cache(256)
def _leading(size: int, counts: bytes, shape: tuple[int, ...]) -> Mask:
    left = np.frombuffer(counts, np.uint32).reshape(*shape, 1)
    return _patterned(size, "ALL") if left.min() >= REPEAT // size else Mask.of_lanes(np.arange(REPEAT // size) < left)


def _logic(name: str, function: Callable[..., Any], sources: int) -> None:
    listed = ", ".join(f"{{{k}}}" for k in range(sources + 1))

    @instruction(f"Mask{name}", "m" * (sources + 1), f"Reg::{name}({{out}}, {listed})")
    def issue(unit: VectorUnit, *operands: Mask) -> Mask:
        """A defined bit may settle the result, so it is poison only if some choice of the others would change it."""
        unit.spend()
        bits = function(*(x.bits for x in operands))
        if either(*(x.poison for x in operands)) is None:
            return Mask(bits)
        choices = itertools.product(*([x.bits] if x.poison is None else [x.bits, x.bits ^ x.poison] for x in operands))
        return Mask(bits, either(*(function(*xs) != bits for xs in choices)))


_logic("And", lambda x, y, enabled: x & y & enabled, 2)
_logic("Or", lambda x, y, enabled: (x | y) & enabled, 2)
_logic("Xor", lambda x, y, enabled: (x ^ y) & enabled, 2)
_logic("Not", lambda x, enabled: ~x & enabled, 1)
_logic("Select", lambda x, y, first: np.where(first, x, y), 2)
