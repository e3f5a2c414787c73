"""Tensor maps for tiles that have a box, whatever tensor they lie in.

A map describes one tile, not the tensor: its first two extents are the tile's own. To keep `n` of 128 rows, a copy
starts at row `128 - n`, so that the other rows fall off the end, and the hardware fills them with zeros or skips them.
To drop the first `n` instead, a load starts at row `-n`.
A third axis, with a stride of 16 bytes, then slides that window to the tile's address. So a map needs only the start of
the allocation and the stride of a row, and any pointer arithmetic or run-time bound will do.

The window may have to start before the allocation, yet the map's own address must be valid: a map that starts in
unmapped memory faults on edge tiles. So a fourth axis, always at one coordinate, takes 16 GiB off by wrapping round.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from bevel.ir.types import Shape
from bevel.targets.gpu.layouts import LINE
from bevel.targets.gpu.machine import VECTOR_BYTES

_SLIDES = 1 << 31  # a coordinate is an i32
BACK = _SLIDES // 2  # the fourth coordinate, and the number of slides that it takes off
_BACK_STRIDE = (1 << 64) // BACK - VECTOR_BYTES
MAX_BYTES = BACK * VECTOR_BYTES - LINE  # of an allocation, and of a tile's rows together
_MAX_ROWS = 256  # of one copy


def piece_of(tile: Shape, size: int) -> Shape:
    """What one copy moves: up to 256 rows of one panel of the swizzled buffer."""
    return math.gcd(tile[0], _MAX_ROWS) if tile[0] > _MAX_ROWS else tile[0], math.gcd(tile[1] * size, LINE) // size


class TensorMap(NamedTuple):
    """In the driver's terms: the contiguous axis comes first, and strides are in bytes."""

    address: int
    size: int
    extents: Shape
    strides: Shape
    box: Shape

    @classmethod
    def of(cls, start: int, stride: int, tile: Shape, size: int) -> TensorMap:
        extents, strides = (*tile[::-1], _SLIDES, BACK + 1), (stride * size, VECTOR_BYTES, _BACK_STRIDE)
        return cls(start & -VECTOR_BYTES, size, extents, strides, (*piece_of(tile, size)[::-1], 1, 1))

    @property
    def swizzle(self) -> int:
        return self.box[0] * self.size
