"""Loads and stores of a tile's valid part."""

from __future__ import annotations

from typing import Any, NamedTuple

from bevel.frontends.pypto import cube
from bevel.frontends.pypto.calls import Operand, atomically, constants, family, in_kernel, integers, issue
from bevel.frontends.pypto.enums import AtomicType, ReluPreMode, STPhase
from bevel.frontends.pypto.tensors import GlobalTensor
from bevel.frontends.pypto.tiles import Tile, holding
from bevel.frontends.pypto.tracer.scalars import ceil_divide, choose, expect, maximum, minimum, value_of
from bevel.frontends.pypto.tracer.tracing import Trace, current, fault, unsupported
from bevel.frontends.pypto.whole_tiles.sweeps import pad_value
from bevel.ir import ops
from bevel.ir.types import I64
from bevel.targets.ascend.machine import BLOCK, FRACTAL_ROWS, MAX_ROWS, rounded_up
from bevel.targets.ascend.scripting.arguments import refusal


class _Window(NamedTuple):
    """The part of a tensor under a tile's valid part, by lines: runs of neighbouring elements in GM."""

    start: Operand
    lines: Any
    length: Any
    pitch: Any
    is_by_columns: bool  # whether a line is a column of the tile

    def from_line(self, line: int) -> Operand:
        return self.start._replace(value=current().b(ops.ADDPTR, self.start.value, value_of(line * self.pitch, I64)))


def _axes(tensor: GlobalTensor, order: object) -> tuple[int, ...]:
    """Those of the tensor along which the tile's rows and columns lie."""
    rank = len(tensor.shape)
    axes = tuple(range(rank))[-2:] if order is None else constants("`order`", order)
    if not axes or len(axes) != min(rank, 2) or len(set(axes)) != len(axes) or max(axes) >= rank:
        raise refusal(f"a tile cannot lie along the axes {list(axes)} of a tensor that has {rank}")
    return axes


def _window(name: str, tile: Tile, tensor: GlobalTensor, offsets: object, order: object) -> _Window:
    axes, starts, (rows, columns) = _axes(tensor, order), list(integers("an offset", offsets)), tile.valid_shape
    if len(starts) != len(tensor.shape):
        raise refusal(f"a tensor of {len(tensor.shape)} axes takes as many offsets, not {len(starts)}")
    for axis, extent in zip(axes[::-1], tile.shape[::-1]) if name.endswith("_tile") else ():
        starts[axis] *= extent
    start, steps = Operand(tensor.element(starts), tensor.dtype.held_as), [tensor.cells["steps"][axis] for axis in axes]
    if len(axes) == 1 and tile.shape[1] == 1:
        return _Window(start, columns, rows, rows, True)
    if len(axes) == 1:
        expect(rows <= 1, "bad-argument", "a tensor of one axis has no room for a tile of {} rows", rows)
        steps.insert(0, columns)
    is_by_columns = axes[0] > axes[-1] or (tile.layout == "DN" and tile.shape[1] == 1)
    (lines, length), (pitch, step) = (x[:: -1 if is_by_columns else 1] for x in ([rows, columns], steps))
    text = f"`pl.{name}` that transposes, or steps over elements (by {{}}), is not supported"
    expect((step == 1) | (length <= 1), "unsupported-op", text, step)
    return _Window(start, lines, length, choose(lines > 1, pitch, length), is_by_columns)


def _check_types(name: str, tile: Tile, tensor: GlobalTensor) -> None:
    if not (tile.dtype.passes_for(tensor.dtype) or tile.dtype.size == tensor.dtype.size == 1):
        raise fault("unsupported-dtype", f"`pl.{name}` cannot copy between {tensor.dtype} and a tile of {tile.dtype}")


def _copy_lines(name: str, tile: Tile, window: _Window) -> None:
    if tile.layout != ("DN" if window.is_by_columns else "ND"):
        hint = "use `pl.transpose` or `pl.move` in UB"
        raise unsupported(f"`pl.{name}` that transposes or changes the layout of a tile in UB is not supported", hint)
    size, (most, pitch) = tile.dtype.size, tile.shape[:: -1 if window.is_by_columns else 1]
    if pitch * size % BLOCK:
        message = f"`pl.{name}` needs a tile's row to be a multiple of {BLOCK} bytes, not {pitch * size:,}"
        raise fault("misaligned", message)
    length, place = window.length * size, tile.operand(window.start.element)
    gm_gap, ub_gap = window.pitch * size - length, pitch * size // BLOCK - ceil_divide(length, BLOCK)
    is_padded = tile.type.pad.value > 0 and tile.dtype.is_number
    padding = (True, 0, -window.length % tile.c0, pad_value(tile)) if is_padded else (False, 0, 0, 0)
    for line in range(0, most, MAX_ROWS):
        count = window.lines if most <= MAX_ROWS else minimum(maximum(window.lines - line, 0), MAX_ROWS)
        ub, gm = place.moved(line * pitch), window.from_line(line)
        if name.startswith("load"):
            issue("DataCopyIn", ub, gm, count, length, gm_gap, ub_gap, *padding)
        else:
            issue("DataCopyOut", gm, ub, count, length, ub_gap, gm_gap)


def _load_l1(tile: Tile, window: _Window) -> None:
    """ZN is the NZ of the transposed tile. One row of biases or scales lies as it is."""
    place, is_turned = tile.operand(window.start.element), tile.layout == "ZN"
    stride = tile.shape[is_turned]
    if tile.layout == "ND":
        expect(window.lines <= 1, "unsupported-op", "a load of several rows into an ND tile in L1 is not supported")
        words = tile.dtype.size // min(tile.dtype.size, 4)
        ends = [x._replace(element="int32_t") if words > 1 else x for x in (place, window.start)]
        issue("DataCopyNd2Nz", *ends, window.lines, window.length * words, 1, 1, 1)
    elif window.is_by_columns == is_turned:
        issue("DataCopyNd2Nz", place, window.start, window.lines, window.length, maximum(window.pitch, 1), stride, 1)
    else:
        issue("DataCopyDn2Nz", place, window.start, window.length, window.lines, window.pitch, stride)


def _load(
    trace: Trace, name: str, dst_tile: Tile, src_tensor: GlobalTensor, offsets: object, *, order: object = None
) -> None:
    dst_tile.require(name, "Vec", "Mat")
    dst_tile.require_core(name)
    _check_types(name, dst_tile, src_tensor)
    window = _window(name, dst_tile, src_tensor, offsets, order)
    with holding("MTE2", dst_tile):
        _copy_lines(name, dst_tile, window) if dst_tile.space == "Vec" else _load_l1(dst_tile, window)


def _store(
    trace: Trace,
    name: str,
    dst_tensor: GlobalTensor,
    src_tile: Tile,
    offsets: object,
    *,
    relu_pre_mode: ReluPreMode | None = None,
    scale: object = None,
    order: object = None,
    atomic: AtomicType = AtomicType.AtomicNone,
    phase: STPhase | None = None,
) -> None:
    src_tile.require(name, "Vec", "Acc")
    src_tile.require_core(name)
    window, summed = _window(name, src_tile, dst_tensor, offsets, order), atomic is AtomicType.AtomicAdd
    with atomically(dst_tensor.dtype.c_name if summed else None):
        if src_tile.space == "Vec":
            if relu_pre_mode or scale is not None or phase:
                raise refusal(f"`relu_pre_mode`, `scale` and `phase` of `pl.{name}` are for a tile in `Acc`")
            _check_types(name, src_tile, dst_tensor)
            with holding("MTE3", src_tile):
                return _copy_lines(name, src_tile, window)
        if window.is_by_columns:
            raise refusal(f"the `order` of `pl.{name}` must rise")
        stride = rounded_up(window.lines if src_tile.type.compact == 1 else src_tile.shape[0], FRACTAL_ROWS)
        shape = window.length, window.lines, stride, window.pitch
        return cube.drain("FixpipeV2", window.start, dst_tensor.dtype, src_tile, shape, relu_pre_mode, scale, phase)


_FORMS = family(_load, ["load", "load_tile"]) | family(_store, ["store", "store_tile"])
CALLS = in_kernel("pl", **{x: y.renaming("offsets", "tile_offsets") if "_" in x else y for x, y in _FORMS.items()})
