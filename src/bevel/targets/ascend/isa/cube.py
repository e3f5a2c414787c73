"""The cube core's path: GM to L1 as Nz, L1 to L0A and L0B by fractals, Mmad, and L0C to GM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.copies import move, to_global, transfer_cost
from bevel.targets.ascend.isa.numbers import clamped, converted, widened
from bevel.targets.ascend.isa.table import (
    BYTE,
    constant,
    declare,
    elements,
    lanes_at,
    of_type,
    placed,
    rows_at,
    runs_at,
    within,
)
from bevel.targets.ascend.machine import BLOCK, ELEMENTS, FRACTAL, FRACTAL_ROWS, KIB, MAX_REPEATS, Pipe, rounded_up
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import Lanes, Span, Tensor

OPERANDS = elements("half bfloat16 float int8")
MAX_ROW_PITCH = 65_535  # elements
_FEWEST_UNORDERED = 10  # fractals of a result, from which matmuls into it need no barrier between them
_SQUARES = {1: (2, 1), 2: (1, 1), 4: (1, 2)}  # by the size of an element, the fractals down and across a square
_NARROWED = {"NoQuant": None, "F322F16": ELEMENTS["half"], "F322BF16": ELEMENTS["bfloat16_t"]}


@declare("DataCopyNd2Nz", Pipe.MTE2, "wRiiiii", "DataCopy({0}, {1}, Nd2NzParams(1, {2}, {3}, 0, {4}, {5}, {6}, 0))")
def copy_nd_to_nz(core: Core, dst: Tensor, src: Tensor, rows: int, columns: int, pitch: int, *strides: int) -> None:
    """Columns are filled with zeros to the end of their block. The other rows of a fractal keep what they had."""
    of_type(core, "DataCopy", (*OPERANDS, *elements("uint8 int16 uint16 int32 uint32")), dst, src)
    placed(core, "DataCopy", dst, "l1")
    placed(core, "DataCopy", src, "gm", 1)
    within(core, "DataCopy", 16_384, row_count=rows)
    within(core, "DataCopy", 65_535, column_count=columns)
    within(core, "DataCopy", MAX_ROW_PITCH, 1, row_pitch=pitch)
    within(core, "DataCopy", 16_384, 1, stride_between_blocks=strides[0], stride_between_rows=strides[1])
    if not rows or not columns:
        return
    length = columns * src.dtype.itemsize
    source = rows_at(core, "DataCopy", src, rows, pitch * src.dtype.itemsize, length)
    (row, block), width = np.ogrid[:rows, : -(-length // BLOCK)], rounded_up(length, BLOCK)
    target = runs_at(core, "DataCopy", dst, BLOCK * (block * strides[0] + row * strides[1]), BLOCK, (rows, width))

    def filled(given: Array) -> Array:
        whole = np.zeros(target.shape, np.uint8)
        whole[..., :length] = given.reshape(*target.lead, rows, length)
        return whole

    def carry(source: Span, target: Span) -> None:
        target.write(filled(source.read()), None if source.is_defined() else filled(source.poison()))

    cost = transfer_cost(core, "gm", "l1", rows * width)
    core.issue(Work.transfer("DataCopy", Pipe.MTE2, source, target, carry, cost))


@declare("Fill", Pipe.MTE2, "weiii", "Fill({0}, InitConstValueParams<{T[0]}>({2}, {3}, {4}, {1}))")
def fill(core: Core, dst: Tensor, scalar: float, repeat: int, blocks: int, gap: int) -> None:
    """Runs of blocks in L1. No rate is published, so it is given the rate at which L1 is read."""
    of_type(core, "Fill", elements("int16 uint16 half bfloat16 int32 uint32 float"), dst)
    placed(core, "Fill", dst, "l1")
    within(core, "Fill", 32_767, repeat_count=repeat, block_count=blocks, destination_gap=gap)
    if not repeat * blocks:
        return
    size, value = repeat * blocks * BLOCK, constant(core, "Fill", scalar, dst.dtype)
    target = rows_at(core, "Fill", dst, repeat, (blocks + gap) * BLOCK, blocks * BLOCK)
    data, cost = value.repeat(size // value.itemsize).view(np.uint8), transfer_cost(core, "l1", "l0a", size)
    core.issue(Work("Fill", Pipe.MTE2, (), [target], lambda: target.write(data), cost))


@declare("LoadData", Pipe.MTE1, "wriiiii", "LoadData({0}, {1}, LoadData2DParams({2}, {3}, {4}, 0, {5}, {6}, 0))")
def load_data(core: Core, dst: Tensor, src: Tensor, start: int, repeat: int, stride: int, gap: int, turns: int) -> None:
    of_type(core, "LoadData with ifTranspose" if turns else "LoadData", OPERANDS[: 2 if turns else None], dst, src)
    within(core, "LoadData", MAX_REPEATS, repeat_count=repeat)
    within(core, "LoadData", 65_535, start_index=start, source_stride=stride, destination_gap=gap)
    _load_fractals(core, dst, src, np.arange(repeat) * (1 + gap), start + np.arange(repeat) * stride, turns)


_V2 = "LoadData({0}, {1}, LoadData2DParamsV2({2}, {3}, {4}, {5}, {6}, {7}, {8}, 0))"


@declare("LoadDataV2", Pipe.MTE1, "wriiiiiii", _V2)
def load_data_v2(core: Core, dst: Tensor, src: Tensor, *fields: int) -> None:
    """A block of fractals, by columns on both sides. Transposing turns the block as well as each fractal."""
    first_row, first_column, rows, columns, src_stride, dst_stride, turns = fields
    if not core.chip.l0a_is_nz:
        raise core.fault("unsupported-op", f"{core.chip.name} has no `LoadData` with LoadData2DParamsV2")
    within(core, "LoadData", MAX_REPEATS, m_step=rows, k_step=columns)
    within(
        core, "LoadData", 65_535, m_start=first_row, k_start=first_column, src_stride=src_stride, dst_stride=dst_stride
    )
    down, across = _SQUARES[src.dtype.itemsize] if turns else (1, 1)
    if rows % down or columns % across:
        raise core.fault("misaligned", f"`LoadData` transposes {down} by {across} fractals of this type at a time")
    row, column, second = np.indices((rows // down, columns // across, down * across)).reshape(3, -1)
    sources = (first_column + column * across + second % across) * src_stride + first_row + row * down + second % down
    turned = (row * across + second % across) * dst_stride + column * down + second % down
    _load_fractals(core, dst, src, turned if turns else column * dst_stride + row, sources, turns)


_TRANSPOSING = "LoadDataWithTranspose({0}, {1}, LoadData2dTransposeParams({2}, {3}, {4}, {5}, {6}))"


@declare("LoadDataWithTranspose", Pipe.MTE1, "wriiiii", _TRANSPOSING)
def load_data_with_transpose(core: Core, dst: Tensor, src: Tensor, *fields: int) -> None:
    """Each repeat takes a square of two consecutive fractals, and the source is counted in those."""
    start, repeat, stride, gap, fractal_gap = fields
    of_type(core, "LoadDataWithTranspose", elements("float int8"), dst, src)
    within(core, "LoadDataWithTranspose", MAX_REPEATS, repeat_count=repeat)
    within(
        core, "LoadDataWithTranspose", 65_535, start_index=start, source_stride=stride, gap=gap, fractal_gap=fractal_gap
    )
    square, second = np.indices((repeat, 2)).reshape(2, -1)
    _load_fractals(
        core, dst, src, square * (1 + gap) + second * (1 + fractal_gap), 2 * (start + square * stride) + second, 1
    )


def _load_fractals(core: Core, dst: Tensor, src: Tensor, targets: Array, sources: Array, turns: int) -> None:
    """If it transposes, the fractals of each square follow one another in both lists."""
    of_type(core, "LoadData", OPERANDS, dst, src)
    placed(core, "LoadData", dst, "l0b" if dst.space == "l0b" else "l0a", FRACTAL)
    placed(core, "LoadData", src, "l1")
    if not len(sources):
        return
    each = FRACTAL // src.dtype.itemsize
    order = np.add.outer(sources * each, np.arange(each))
    if turns:
        down, across = _SQUARES[src.dtype.itemsize]
        side = FRACTAL_ROWS * down
        squares = order.reshape(-1, across, side, side // across).transpose(0, 1, 3, 2).reshape(-1, side, side)
        order = squares.reshape(-1, side, across, side // across).transpose(0, 2, 1, 3)
    source = lanes_at(core, "LoadData", src, order.ravel())
    target = lanes_at(core, "LoadData", dst, np.add.outer(targets * each, np.arange(each)).ravel())
    move(core, "LoadData", Pipe.MTE1, source, target, transfer_cost(core, "l1", dst.space, len(sources) * FRACTAL))


def follows_in_order(m: int, n: int) -> bool:
    return (m // FRACTAL_ROWS) * (n // FRACTAL_ROWS) >= _FEWEST_UNORDERED


def _in_l0c(rows: int, columns: int, padded_rows: int) -> Array:
    row, column = np.ogrid[:rows, :columns]
    places: Array = (column // FRACTAL_ROWS * padded_rows + row) * FRACTAL_ROWS + column % FRACTAL_ROWS
    return places


@declare("Mmad", Pipe.M, "xrriiii", "Mmad({0}, {1}, {2}, MmadParams({3}, {4}, {5}, 0, false, {6}))")
def mmad(
    core: Core,
    c: Tensor,
    a: Tensor,
    b: Tensor,
    m: int,
    n: int,
    k: int,
    overwrites: int,
    decoders: Sequence[Callable[[Array], Array]] = (),
    has_gemv: bool = True,
    bias: Lanes | None = None,
) -> None:
    """B lies as Zn, and A as Zz on an A2 and as Nz on a 950. With one row, A is read as a plain row.

    Integer results always saturate, and floats do while control bit 48 is clear.
    With `decoders`, A and B are the codes of floats.
    """
    of_type(core, "Mmad", OPERANDS, a, b)
    of_type(core, "Mmad into", elements("int32" if a.dtype.kind == "i" and not decoders else "float"), c)
    for tensor, space, alignment in ((c, "l0c", KIB), (a, "l0a", FRACTAL), (b, "l0b", FRACTAL)):
        placed(core, "Mmad", tensor, space, alignment)
    within(core, "Mmad", 4095, m=m, n=n, k=k)
    if not m * n * k:
        return
    c0, (across, down) = BLOCK // a.dtype.itemsize, (-(-x // FRACTAL_ROWS) for x in (n, m))
    deep, inner = -(-k // c0), np.arange(k)
    row, column = np.arange(m)[:, None], np.arange(n)[:, None]
    left = ((row // FRACTAL_ROWS * deep + inner // c0) * FRACTAL_ROWS + row % FRACTAL_ROWS) * c0 + inner % c0
    left = (inner // c0 * down * FRACTAL_ROWS + row) * c0 + inner % c0 if core.chip.l0a_is_nz else left
    right = (inner // c0 * across * FRACTAL_ROWS + column) * c0 + inner % c0
    sides = [lanes_at(core, "Mmad", a, inner[None] if m == 1 and has_gemv else left), lanes_at(core, "Mmad", b, right)]
    target = lanes_at(core, "Mmad", c, _in_l0c(m, n, down * FRACTAL_ROWS))
    saturates, loc = core.saturates, core.loc

    def effect() -> None:
        x, y = (widened(side.read()).astype(np.float64) for side in sides)  # which holds any sum of int8 exactly
        if decoders:
            x, y = (decode(side.read().view(BYTE)) for decode, side in zip(decoders, sides))
        total, poison = x @ y.mT, np.zeros(1, bool)
        if not all(side.is_defined() for side in sides):
            poison = np.asarray(sides[0].poison().any(-1, keepdims=True) | sides[1].poison().mT.any(-2, keepdims=True))
        if c.dtype.kind == "f" and poison.any():
            core.loc, message = loc, "`Mmad` reads elements that nothing has defined, and a NaN there may fault an NPU"
            raise core.fault("poison-reaches-mmad", message, "fill them in L1, or leave them out of m, n and k")
        if c.dtype.kind == "f" and not total.all():  # NumPy starts from 0.0, which loses a sum of negative zeros
            x, y = (np.copysign(1, side, dtype=np.float32) for side in (x, y))
            total[(total == 0) & (x @ y.mT == -k)] = -0.0
        if start := bias or (None if overwrites else target):
            total, poison = total + start.read(), poison if start.is_defined() else poison | (start.poison() != 0)
        result = converted(total, c.dtype, "NONE") if c.dtype.kind == "i" else total.astype(c.dtype)
        target.write(clamped(result) if saturates and c.dtype.kind == "f" else result, poison if poison.any() else None)

    steps = across * down * -(-k // (core.chip.float_depth if a.dtype.itemsize == 4 else c0))
    reads = [*sides, bias] if bias else sides
    core.issue(Work("Mmad", Pipe.M, reads, [target], effect, Cost(steps), is_in_order=follows_in_order(m, n)))


@declare("Fixpipe", Pipe.FIX, "Wriiii", "Fixpipe({0}, {1}, FixpipeParamsV220({2}, {3}, {4}, {5}, false))")
def fixpipe(
    core: Core, dst: Tensor, src: Tensor, n: int, m: int, rows: int, pitch: int, relu: int = 0, quant: str = "NoQuant"
) -> None:
    of_type(core, "Fixpipe", elements("float int32" if quant == "NoQuant" else "float"), src)
    of_type(core, f"Fixpipe with {quant} into", [_NARROWED[quant] or src.dtype], dst)
    placed(core, "Fixpipe", src, "l0c", 64)
    placed(core, "Fixpipe", dst, "gm", 1)
    within(core, "Fixpipe", 4095, column_count=n)
    within(core, "Fixpipe", 8192, row_count=m)
    within(core, "Fixpipe", 65_535, source_stride=rows)
    within(core, "Fixpipe", 2**32 - 1, int(m * n > 0), destination_stride=pitch)
    if n % FRACTAL_ROWS:
        raise core.fault("misaligned", f"`Fixpipe` is documented only for multiples of 16 columns, not {n}")
    if not m * n:
        return
    source, size = lanes_at(core, "Fixpipe", src, _in_l0c(m, n, rows)), dst.dtype.itemsize
    target, write = to_global(core, "Fixpipe", rows_at(core, "Fixpipe", dst, m, pitch * size, n * size))
    saturates = core.saturates and quant != "NoQuant"

    def carry(source: Span, target: Span) -> None:
        values = np.maximum(source.read(), 0) if relu else source.read()
        values = values if quant == "NoQuant" else converted(values, dst.dtype, "RINT")
        poison = None if source.is_defined() else -(source.poison() != 0).astype(np.uint8).repeat(size, -1)
        write((clamped(values) if saturates else values).view(np.uint8), poison, target)

    cost = transfer_cost(core, "l0c", "gm", m * n * size)
    core.issue(Work.transfer("Fixpipe", Pipe.FIX, source, target, carry, cost))


_CAST = "Fixpipe({0}, {1}, FixpipeParamsV220({2}, {3}, {4}, {5}, false, QuantMode_t::{mode[0]}, 0, 1, 0, 0, 0))"


@declare("FixpipeCast", Pipe.FIX, "Wriiii", _CAST)
def fixpipe_cast(core: Core, dst: Tensor, src: Tensor, n: int, m: int, rows: int, pitch: int, quant: str) -> None:
    fixpipe(core, dst, src, n, m, rows, pitch, 0, quant)


_TO_UB = (
    "{{ FixpipeParamsArch3510<CO2Layout::ROW_MAJOR> shape({2}, {3}, {4}, {5}); shape.subBlockId = {6}; "
    "Fixpipe<{T[0]}, {T[1]}, TO_UB>({0}, {1}, shape); }}"
)


@declare("FixpipeToUb", Pipe.FIX, "wriiiii", _TO_UB)
def fixpipe_to_ub(core: Core, dst: Tensor, src: Tensor, n: int, m: int, rows: int, pitch: int, sub_block: int) -> None:
    if ("l0c", "ub") not in core.chip.bytes_per_cycle:
        raise core.fault("wrong-memory", f"{core.chip.name} has no path from L0C to UB", "go through GM")
    of_type(core, "Fixpipe", elements("float int32"), dst, src)
    placed(core, "Fixpipe", src, "l0c", 64)
    receiver = [x for x in core.group.cores if x.kind == "vector"][sub_block]
    placed(receiver, "Fixpipe", dst := dst._replace(memory=receiver.memories[dst.space]), "ub")
    within(core, "Fixpipe", 4095, column_count=n)
    within(core, "Fixpipe", 65_535, row_count=m, source_stride=rows)
    if (n | pitch) * dst.dtype.itemsize % BLOCK:
        raise core.fault("misaligned", "the rows of a `Fixpipe` to UB must be whole blocks")
    if not m * n:
        return
    source = lanes_at(core, "Fixpipe", src, _in_l0c(m, n, rows).ravel())
    places = m * n if n == pitch else np.add.outer(np.arange(m) * pitch, np.arange(n)).ravel()
    cost = transfer_cost(core, "l0c", "ub", m * n * dst.dtype.itemsize)
    move(core, "Fixpipe", Pipe.FIX, source, lanes_at(core, "Fixpipe", dst, places), cost)
