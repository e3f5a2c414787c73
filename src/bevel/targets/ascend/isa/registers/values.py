"""What the registers hold. Leading axes, if any, are the iterations of loops that are being run all at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.numbers import blended
from bevel.targets.ascend.machine import REPEAT, Element

Poison = Array | None  # a boolean for each lane; None if all are defined


def either(*poisons: Poison) -> Poison:
    found = None
    for poison in poisons:
        found = found if poison is None else poison if found is None else found | poison
    return found


def only(poison: Poison, lanes: Array) -> Poison:
    return None if poison is None else poison & lanes


class Register(NamedTuple):
    """256 bytes, as lanes of one type."""

    lanes: Array
    poison: Poison = None

    @property
    def dtype(self) -> Element:
        dtype: Element = self.lanes.dtype
        return dtype

    @property
    def size(self) -> int:
        return int(self.lanes.itemsize)

    def viewed(self, dtype: Element) -> Register:
        if dtype == self.lanes.dtype:
            return self
        lanes, poison = np.ascontiguousarray(self.lanes).view(dtype), self.poison
        if poison is not None and dtype.itemsize != self.size:
            of_bytes = poison.repeat(self.size, -1)
            poison = np.asarray(of_bytes.reshape(*poison.shape[:-1], -1, dtype.itemsize).any(-1))
        return Register(lanes, poison)


class Mask(NamedTuple):
    """256 bits, one for each byte of a register. A lane obeys the bit of its first byte."""

    bits: Array
    poison: Poison = None
    is_full_at: int = 0  # a lane size at which it is known to enable every lane

    @classmethod
    def of_lanes(cls, enabled: Array, poison: Poison = None) -> Mask:
        def spread(flags: Array) -> Array:
            bits = np.zeros((*flags.shape[:-1], REPEAT), bool)
            bits[..., :: REPEAT // flags.shape[-1]] = flags
            return bits

        size = REPEAT // enabled.shape[-1] if poison is None and enabled.all() else 0
        return cls(spread(enabled), None if poison is None else spread(poison), size)

    def lanes(self, size: int) -> Array:
        return self.bits[..., ::size]

    def poisoned(self, size: int) -> Poison:
        return None if self.poison is None else self.poison[..., ::size]

    def poison_of(self, poison: Poison, size: int) -> Poison:
        """The poison of a masked result: its own in the enabled lanes, and the mask's."""
        return either(only(poison, self.lanes(size)), self.poisoned(size))


def selected(first: Mask, x: Register, y: Register) -> Register:
    chosen, sides = first.lanes(x.size), [False if side.poison is None else side.poison for side in (x, y)]
    poison = None if x.poison is None and y.poison is None else np.where(chosen, *sides)
    return Register(blended(chosen, x.lanes, y.lanes), either(poison, first.poisoned(x.size)))


def zeroing(result: Array, poison: Poison, mask: Mask) -> Register:
    """A disabled lane becomes a defined 0."""
    if mask.is_full_at == (size := result.dtype.itemsize):
        return Register(result, poison)
    lanes = (result.view(f"u{size}") * mask.lanes(size)).view(result.dtype)
    return Register(lanes, mask.poison_of(poison, size))
