"""`pl.move` and `pl.insert`: from tile to tile, on the chip."""

from __future__ import annotations

from typing import Any

from bevel.frontends.pypto import cube
from bevel.frontends.pypto.calls import in_kernel, integers, issue
from bevel.frontends.pypto.enums import AccToVecMode, ReluPreMode
from bevel.frontends.pypto.tiles import Tile, holding
from bevel.frontends.pypto.tracer.scalars import ceil_divide, expect, minimum
from bevel.frontends.pypto.tracer.tracing import Trace, fault, unsupported
from bevel.frontends.pypto.whole_tiles.sweeps import copy_part, repeat
from bevel.targets.ascend.machine import BLOCK, FRACTAL_ROWS, rounded_up
from bevel.targets.ascend.scripting.arguments import refusal

Offset = tuple[Any, Any]


def _offset(offset: object) -> Offset:
    if len(at := integers("an offset", (0, 0) if offset is None else offset)) != 2:
        raise refusal("an offset into a tile is `[row, column]`")
    return at[0], at[1]


def _as_nz(tile: Tile, pair: Any) -> Any:
    """A ZN tile lies as the NZ tile of its transpose does."""
    return tuple(pair[::-1] if tile.layout == "ZN" else pair)


def _same_width(name: str, dst: Tile, src: Tile) -> None:
    if not (dst.dtype.passes_for(src.dtype) or dst.dtype.size == src.dtype.size == 1):
        raise fault("unsupported-dtype", f"`pl.{name}` cannot convert {src.dtype} to {dst.dtype}", "use `pl.cast`")


def _to_l0(dst: Tile, src: Tile, offset: Offset) -> None:
    """A compact tile holds just the fractals of its valid part. Transposing goes by squares."""
    _same_width("move", dst, src)
    if src.layout == "ND":
        raise unsupported("`pl.move` from an ND tile in L1 to L0 is not supported")
    turns, c0, (first_row, first_column) = src.layout != dst.layout, src.c0, _as_nz(src, offset)
    is_compact = dst.type.compact == 1 or (turns and src.dtype.size == 1)
    extent, (height, width) = dst.valid_shape if is_compact else dst.shape, _as_nz(src, src.shape)
    down, across = (max(FRACTAL_ROWS, c0),) * 2 if turns else (FRACTAL_ROWS, c0)
    text = (
        f"`pl.move` into L0 needs an offset that is a multiple of {_as_nz(src, (FRACTAL_ROWS, c0))}, not [{{}}, {{}}]"
    )
    expect((first_row % FRACTAL_ROWS == 0) & (first_column % c0 == 0), "misaligned", text, *offset)
    text = f"`pl.move` from [{{}}, {{}}] starts outside a tile of {list(src.shape)}"
    expect((first_row < height) & (first_column < width), "out-of-range", text, *offset)
    rows, columns = _as_nz(src, extent)
    rows, columns = minimum(rows, height - first_row), minimum(columns, width - first_column)
    steps = rounded_up(rows, down) // FRACTAL_ROWS, rounded_up(columns, across) // c0
    strides = ceil_divide(height, FRACTAL_ROWS), ceil_divide(_as_nz(dst, extent)[0], FRACTAL_ROWS)
    starts = first_row // FRACTAL_ROWS, first_column // c0
    with holding("MTE1", dst, src):
        issue("LoadDataV2", cube.factor(dst), cube.factor(src), *starts, *steps, *strides, turns)


def _to_table(dst: Tile, src: Tile, offset: Offset) -> None:
    is_bias = dst.space == "Bias"
    expect(offset[0] == 0, "out-of-range", f"a tile for `{dst.space}` has one row")
    ends = [x.operand(None if is_bias else "uint64_t") for x in (dst, src)]
    length = ceil_divide(min(dst.shape[1], src.shape[1]) * src.dtype.size, BLOCK if is_bias else 2 * BLOCK)

    def fence() -> None:
        """Scales are written and read by one pipe, so no flag or mutex can order them."""
        if not is_bias:
            issue("PipeBarrier", mode=["FIX"])

    with holding("MTE1" if is_bias else "FIX", dst, src):
        fence()
        issue("DataCopyToTable", ends[0], ends[1].moved(offset[1]), length)
        fence()


def _to_ub(dst: Tile, src: Tile, offset: Offset, mode: AccToVecMode, relu: ReluPreMode | None, scale: object) -> None:
    """A tile that two vector cores share is rounded up, so that it can be halved."""
    if dst.layout != "ND":
        raise unsupported(f"`pl.move` from `Acc` to a tile whose layout is {dst.layout} is not supported")
    (rows, columns), sharing = src.valid_shape, max(mode.value - 1, 0)
    is_whole = src.type.valid_shape[0] < src.shape[0]
    stride = rounded_up(src.shape[0] if is_whole else rows, FRACTAL_ROWS)
    expect((offset[0] == 0) & (offset[1] == 0), "unsupported-op", "`pl.move` from a part of `Acc` is not supported")
    rows, columns = rounded_up(rows, 2) if sharing == 1 else rows, rounded_up(columns, 32) if sharing == 2 else columns
    shape, more = (columns, rows, stride, dst.shape[1]), [sharing, int(mode is AccToVecMode.SingleModeVec1)]
    cube.drain("FixpipeToUbV2", dst.operand(), dst.dtype, src, shape, relu, scale, None, more)


def _nd_to_nz(dst: Tile, src: Tile) -> None:
    """One copy for each column of blocks. They lie as far apart as the valid rows need, in whole fractals."""
    (rows, columns), c0, target, source = dst.valid_shape, src.c0, dst.operand(), src.operand(dst.dtype.held_as)
    stride, count = rounded_up(rows, FRACTAL_ROWS) + (dst.type.compact == 2), src.valid_shape[0]

    def column(k: Any) -> None:
        issue("DataCopy", target.moved(k * stride * c0), source.moved(k * c0), count, 1, src.shape[1] // c0 - 1, 0)

    with holding("V", dst, src):
        repeat(ceil_divide(columns, c0), column)


def _within_ub(dst: Tile, src: Tile, offset: Offset) -> None:
    _same_width("move", dst, src)
    if (src.layout, dst.layout) == ("ND", "NZ"):
        expect((offset[0] == 0) & (offset[1] == 0), "unsupported-op", "`pl.move` of a part into NZ is not supported")
        _nd_to_nz(dst, src)
    else:
        copy_part("move", dst, src[offset[0] :, offset[1] :])


def insert(trace: Trace, dst_tile: Tile, src_tile: Tile, offset: object) -> None:
    """Blocks are copied as they lie, so an NZ tile that goes into a ZN one is transposed."""
    dst, src, (row, column) = dst_tile, src_tile, _offset(offset)
    src.require("insert", "Vec")
    src.require_core("insert")
    dst.require("insert", "Mat", "Vec")
    _same_width("insert", dst, src)
    if dst.space == "Vec":
        return copy_part("insert", dst[row:, column:], src)
    (rows, columns), c0 = _as_nz(src, src.valid_shape), src.c0
    row, column = _as_nz(src, (row, column))
    height, width = _as_nz(dst, dst.shape)
    text = f"`pl.insert` of [{{}}, {{}}] at [{{}}, {{}}] does not fit a tile of {list(dst.shape)}"
    expect((row + rows <= height) & (column + columns <= width), "out-of-range", text, rows, columns, row, column)
    target, source, blocks = dst.operand(), src.operand(dst.dtype.held_as), ceil_divide(columns, c0)
    if src.layout == dst.layout == "ND":
        fields = rows, blocks, src.shape[1] // c0 - blocks, width // c0 - blocks
        target = target.moved(row * width + column)
    elif src.layout in ("NZ", "ZN") and dst.layout != "ND":
        stride = (
            _as_nz(src, src.shape)[0] if not src.type.compact else rounded_up(rows, FRACTAL_ROWS) + src.type.compact - 1
        )
        fields = blocks, rows, stride - rows, height - rows
        target = target.moved((column // c0 * height + row) * c0 + column % c0)
    else:
        hint = "`pl.move` it to an NZ tile in UB first"
        raise unsupported(f"`pl.insert` from the layout {src.layout} to {dst.layout} is not supported", hint)
    with holding("MTE3", src):  # the mutexes of L1 are the cube core's
        return issue("DataCopyUbToL1", target, source, *fields)


def move(
    trace: Trace,
    dst_tile: Tile,
    src_tile: Tile,
    offset: object = None,
    *,
    acc_to_vec_mode: AccToVecMode | None = None,
    relu_pre_mode: ReluPreMode | None = None,
    scale: object = None,
) -> None:
    """The offset is into the larger of the two."""
    dst, src, at = dst_tile, src_tile, _offset(offset)
    src.require_core("move")
    if (path := (src.space, dst.space)) == ("Acc", "Vec"):
        return _to_ub(dst, src, at, acc_to_vec_mode or AccToVecMode.SingleModeVec0, relu_pre_mode, scale)
    if acc_to_vec_mode or relu_pre_mode or scale is not None:
        raise refusal("`acc_to_vec_mode`, `relu_pre_mode` and `scale` of `pl.move` are for a move from `Acc` to `Vec`")
    grows = offset is not None and dst.shape != src.shape and all(x >= y for x, y in zip(dst.shape, src.shape))
    if path == ("Vec", "Mat") or (path == ("Vec", "Vec") and grows):
        return insert(trace, dst, src, at)
    routes = {"Left": _to_l0, "Right": _to_l0, "Bias": _to_table, "Scaling": _to_table}
    if (
        route := _within_ub if path == ("Vec", "Vec") else routes.get(dst.space) if src.space == "Mat" else None
    ) is None:
        raise fault("wrong-memory", f"`pl.move` has no path from `{src.space}` to `{dst.space}`")
    return route(dst, src, at)


CALLS = in_kernel("pl", move, insert)
