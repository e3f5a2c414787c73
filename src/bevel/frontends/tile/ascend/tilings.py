"""The fractal layouts of a buffer in UB.

Its storage stays row-major, so that copies and matmuls take it whole. Only `T.simd` and DMA see where elements would
lie, so each of their addresses is mapped back to the element that it stands for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from bevel.frontends.tile.values.buffers import Buffer
from bevel.frontends.tile.values.tracing import fault
from bevel.ir import ops
from bevel.ir.expr import Expr

BLOCK_BYTES = 32
_FRACTAL_ROWS = 16
_KINDS = [f"ascend_{x}" for x in ("nz", "compact_nz", "major_k", "major_mn", "l0c")]


def _divided(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    if divisor.bit_count() == 1:
        return x >> divisor.bit_length() - 1, x & divisor - 1
    return x.apply(ops.DIVU, x, divisor), x.apply(ops.REMU, x, divisor)


class Tiling(NamedTuple):
    """Rows of `columns` elements are cut into tiles, which lie one after the other. Each is row-major."""

    height: int
    width: int
    columns: int

    def address_of(self, element: Expr) -> Expr:
        row, column = _divided(element, self.columns)
        (band, down), (panel, across) = _divided(row, self.height), _divided(column, self.width)
        return (band * self.columns + panel * self.width) * self.height + down * self.width + across

    def element_at(self, address: Expr) -> Expr:
        line, across = _divided(address, self.width)
        tile, down = _divided(line, self.height)
        band, panel = _divided(tile, self.columns // self.width)
        return (band * self.height + down) * self.columns + panel * self.width + across


def is_fractal(layout: Any) -> bool:
    return getattr(layout, "kind", None) in _KINDS


def tiling_of(buffer: Buffer, layout: Any) -> Tiling | None:
    """None if it is row-major."""
    if (kind := getattr(layout, "kind", None)) == "linear":
        return None
    *_, rows, columns = 1, *map(int, buffer.shape)
    width = _FRACTAL_ROWS if kind == "ascend_l0c" else BLOCK_BYTES // buffer.dtype.bytes
    is_whole = columns % width == 0 and (rows % _FRACTAL_ROWS == 0 or kind == "ascend_compact_nz")
    if not is_fractal(layout) or not is_whole:
        hint = "it takes the `make_ascend_*_layout` of a buffer that holds whole fractals"
        raise fault("unsupported-op", f"Bevel cannot tell which element of {buffer} lies at an address", hint)
    return Tiling(_FRACTAL_ROWS if kind == "ascend_nz" else rows, width, columns)
