"""What the 950's cube core adds: 8-bit floats, a bias, quantisation, unit flags, and paths to and from UB."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa import copies, cube
from bevel.targets.ascend.isa.copies import move, to_global, transfer_cost
from bevel.targets.ascend.isa.numbers import clamped, converted
from bevel.targets.ascend.isa.registers.minifloats import FORMATS
from bevel.targets.ascend.isa.table import BYTE, declare, elements, lanes_at, of_type, placed, rows_at, within
from bevel.targets.ascend.machine import BLOCK, FRACTAL_ROWS, Element, Pipe, rounded_up
from bevel.targets.ascend.simulator.core import Core, Queue, Work
from bevel.targets.ascend.simulator.memory import Lanes, Span, Tensor

# By the types of the accumulator and of the result. With a `V` in front, a mode takes a scale for each column.
PLAIN_MODES = {("float", "float"): "NoQuant", ("int32_t", "int32_t"): "NoQuant"}
PLAIN_MODES |= {("float", "half"): "F322F16", ("float", "bfloat16_t"): "F322BF16"}
SCALING_MODES = {("float", "int8_t"): "QF322B8_PRE", ("float", "half"): "QF322F16_PRE"}
SCALING_MODES |= {("float", "float"): "QF322F32_PRE", ("int32_t", "int8_t"): "REQ8", ("int32_t", "half"): "DEQF16"}
SIGNED_RESULT = 1 << 46  # in a word of quantisation
_BLOCKS = "DataCopy({0}, {1}, DataCopyParams({2}, {3}, {4}, {5}))"

declare("DataCopy", Pipe.V, "wriiii", _BLOCKS)(copies.copy_blocks)
declare("DataCopyToL1", Pipe.MTE2, "wRiiii", _BLOCKS)(copies.copy_blocks)


@declare("DataCopyUbToL1", Pipe.MTE3, "wriiii", _BLOCKS)
def copy_to_cube(core: Core, dst: Tensor, src: Tensor, rows: int, blocks: int, src_gap: int, dst_gap: int) -> None:
    placed(core, "DataCopy", src, "ub")
    placed(_neighbours(core, "cube")[0], "DataCopy", dst, "l1")
    within(core, "DataCopy", 65_535, block_count=rows, block_length=blocks, source_gap=src_gap, destination_gap=dst_gap)
    if rows * blocks:
        source = rows_at(core, "DataCopy", src, rows, (blocks + src_gap) * BLOCK, blocks * BLOCK)
        target = rows_at(core, "DataCopy", dst, rows, (blocks + dst_gap) * BLOCK, blocks * BLOCK)
        move(core, "DataCopy", Pipe.MTE3, source, target, transfer_cost(core, "ub", "l1", rows * blocks * BLOCK))


def _neighbours(core: Core, kind: str) -> list[Core]:
    group = core.group
    if not (found := [x for x in group.cores if x.kind == kind and group.block_of(x) == group.block_of(core)]):
        raise core.fault("wrong-core", f"this needs a mixed kernel, with a {kind} core")
    return found


@declare("DataCopyDn2Nz", Pipe.MTE2, "wRiiii", "DataCopy({0}, {1}, Dn2NzParams(1, {2}, {3}, 0, {4}, {5}, 1, 0))")
def copy_dn_to_nz(core: Core, dst: Tensor, src: Tensor, rows: int, columns: int, pitch: int, stride: int) -> None:
    """As Nd2Nz, from a matrix that lies by columns."""
    placed(core, "DataCopy", dst, "l1")
    within(core, "DataCopy", 16_384, row_count=rows, stride_between_blocks=stride)
    if not rows * columns:
        return
    size = src.dtype.itemsize
    source, c0 = rows_at(core, "DataCopy", src, columns, pitch * size, rows * size), BLOCK // size
    row, column = np.ogrid[:rows, : rounded_up(columns, c0)]
    whole = dst._replace(dtype=np.dtype(f"u{size}"))
    target = lanes_at(core, "DataCopy", whole, (column // c0 * stride + row) * c0 + column % c0)

    def effect() -> None:
        parts = (
            np.ascontiguousarray(x).view(whole.dtype).reshape(columns, rows) for x in (source.read(), source.poison())
        )
        target.write(*(np.pad(x.T, ((0, 0), (0, -columns % c0))) for x in parts))

    cost = transfer_cost(core, "gm", "l1", row.size * column.size * size)
    core.issue(Work("DataCopy", Pipe.MTE2, [source], [target], effect, cost))


@declare("DataCopyToTable", Pipe.MTE1, "wri", "DataCopy({0}, {1}, DataCopyParams(1, {2}, 0, 0))")
def copy_to_table(core: Core, dst: Tensor, src: Tensor, length: int) -> None:
    """A row of biases, which are widened, or of scales. The latter go by FIX, and count in pairs of blocks."""
    is_bias = dst.space == "bt"
    placed(core, "DataCopy", src, "l1")
    placed(core, "DataCopy", dst, "bt" if is_bias else "fb", 2 * BLOCK)
    of_type(core, "DataCopy into a table", elements("float int32" if is_bias else "uint64"), dst)
    of_type(core, "DataCopy", elements("half bfloat16 float") if dst.dtype.kind == "f" else [dst.dtype], src)
    count = length * BLOCK * (1 if is_bias else 2) // src.dtype.itemsize
    source, target = lanes_at(core, "DataCopy", src, count), lanes_at(core, "DataCopy", dst, count)

    def effect() -> None:
        target.write(source.read().astype(dst.dtype), source.poison() != 0)

    cost = transfer_cost(core, "l1", "l0b", count * src.dtype.itemsize)  # no rate is published for the tables
    core.issue(Work("DataCopy", Pipe.MTE1 if is_bias else Pipe.FIX, [source], [target], effect, cost))


@declare("SetFixPipeConfig", Pipe.S, "r", "SetFixPipeConfig({0})")
def set_scales(core: Core, scales: Tensor) -> None:
    placed(core, "SetFixPipeConfig", scales, "fb")
    core.scales = scales


@contextlib.contextmanager
def _unit_flag(core: Core, pipe: Pipe, accumulator: Tensor, mode: str) -> Iterator[None]:
    """Mmad waits until the flag is down, and Fixpipe until it is up. Mode 3 then turns it; 0 does without."""
    address, needs_it_up = accumulator.address, pipe is Pipe.FIX

    def wait(queue: Queue, work: Work) -> bool:
        is_up, signal = core.unit_flags.get(address, (False, None))
        if is_up == needs_it_up and signal:
            queue.learn(*signal)
        return is_up == needs_it_up

    def turn(queue: Queue, work: Work) -> bool:
        core.unit_flags[address] = not needs_it_up, queue.signal()
        return True

    if mode != "0":
        core.issue(Work("the unit flag", pipe, gate=wait, wakes=()))
    yield
    if mode == "3":
        core.issue(Work("the unit flag", pipe, gate=turn, wakes=[core]))


_MMAD = (
    "{{ MmadParams shape(%s, {mode[0]}, %s); shape.disableGemv = true; "
    "Mmad({0}, {1}.ReinterpretCast<{mode[1]}>(), {2}.ReinterpretCast<{mode[2]}>(), %sshape); }}"
)


@declare("MmadV2", Pipe.M, "xrriiii", _MMAD % ("{3}, {4}, {5}", "false, {6}", ""))
def mmad(core: Core, c: Tensor, a: Tensor, b: Tensor, m: int, n: int, k: int, overwrites: int, *modes: str) -> None:
    """The modes are the unit flag and the types of A and B. Floats of 8 bits are passed as bytes."""
    with _unit_flag(core, Pipe.M, c, modes[0]):
        cube.mmad(core, c, a, b, m, n, k, overwrites, _decoders(modes[1:]), has_gemv=False)


@declare("MmadBias", Pipe.M, "xrrriii", _MMAD % ("{4}, {5}, {6}", "true, false", "{3}, "))
def mmad_bias(core: Core, c: Tensor, a: Tensor, b: Tensor, bias: Tensor, m: int, n: int, k: int, *modes: str) -> None:
    placed(core, "Mmad", bias, "bt", 2 * BLOCK)
    of_type(core, "Mmad with a bias", [c.dtype], bias)
    with _unit_flag(core, Pipe.M, c, modes[0]):
        cube.mmad(core, c, a, b, m, n, k, 1, _decoders(modes[1:]), has_gemv=False, bias=lanes_at(core, "Mmad", bias, n))


def _decoders(names: tuple[str, ...]) -> list[Callable[[Array], Array]]:
    return [FORMATS[name].decode for name in names if name in FORMATS]


def _quantised(values: Array, words: Array, dtype: Element) -> Array:
    """A word has the top 19 bits of a float32 scale, and from bit 37 on a signed offset of 9 bits."""
    scaled = values.astype(np.float32) * (words.astype(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    if dtype.kind != "i":
        return converted(scaled, dtype, "RINT") if dtype != scaled.dtype else scaled
    offsets = ((words >> np.uint64(37)).astype(np.int64) & 511 ^ 256) - 256
    return converted(np.clip(np.rint(scaled), -256, 255) + offsets, dtype, "RINT")


def _drain(
    core: Core, src: Tensor, dtype: Element, shape: tuple[int, int, int], word: int, modes: tuple[str, ...]
) -> tuple[list[Lanes], Callable[[], tuple[Array, Array]]]:
    """What a Fixpipe reads, and how it makes its results and their poison."""
    (n, m, stride), (quant, relu) = shape, modes[:2]
    placed(core, "Fixpipe", src, "l0c", 64)
    within(core, "Fixpipe", 4095, column_count=n)
    within(core, "Fixpipe", 65_535, row_count=m, source_stride=stride)
    row, column = np.ogrid[:m, :n]
    reads = [
        lanes_at(core, "Fixpipe", src, (column // FRACTAL_ROWS * stride + row) * FRACTAL_ROWS + column % FRACTAL_ROWS)
    ]
    if quant.startswith("V"):
        if core.scales is None:
            raise core.fault("bad-argument", f"`Fixpipe` with {quant} must follow `SetFixPipeConfig`")
        reads.append(lanes_at(core, "Fixpipe", core.scales, n))
    saturates = core.saturates and dtype.itemsize == 2

    def results() -> tuple[Array, Array]:
        values, poison = reads[0].read(), reads[0].poison() != 0
        values = np.maximum(values, 0) if relu == "true" else values
        if len(reads) > 1:
            values, poison = _quantised(values, reads[1].read(), dtype), poison | (reads[1].poison() != 0)
        elif quant in SCALING_MODES.values():
            values = _quantised(values, np.array([word % 2**64], np.uint64), dtype)
        elif quant != "NoQuant":
            values = converted(values, dtype, "RINT")
        return clamped(values) if saturates else values, poison

    return reads, results


_FIXPIPE = (
    "{{ FixpipeParamsArch3510<CO2Layout::ROW_MAJOR> shape({2}, {3}, {4}, {5}); shape.deqScalar = {6}; "
    "shape.quantPre = QuantMode_t::{mode[0]}; shape.reluEn = {mode[1]}; shape.unitFlag = {mode[2]}; "
    "%sFixpipe<{T[0]}, {T[1]}, %s>({0}, {1}, shape); }}"
)


@declare("FixpipeV2", Pipe.FIX, "Wriiiii", _FIXPIPE % ("", "CFG_ROW_MAJOR"))
def fixpipe(
    core: Core, dst: Tensor, src: Tensor, n: int, m: int, stride: int, pitch: int, word: int, *modes: str
) -> None:
    """The modes are the quantisation, whether negative sums become 0, and the unit flag."""
    if not m * n:
        return
    size = dst.dtype.itemsize
    reads, results = _drain(core, src, dst.dtype, (n, m, stride), word, modes)
    target, write = to_global(core, "Fixpipe", rows_at(core, "Fixpipe", dst, m, pitch * size, n * size))

    def carry(source: Span, target: Span) -> None:
        values, poison = results()
        unknown = -poison.astype(BYTE).repeat(size, 1) if poison.any() else None
        write(np.ascontiguousarray(values).view(BYTE), unknown, target)

    work = Work.transfer("Fixpipe", Pipe.FIX, reads[0], target, carry, transfer_cost(core, "l0c", "gm", m * n * size))
    with _unit_flag(core, Pipe.FIX, src, modes[2]):
        core.issue(work if len(reads) == 1 else dataclasses.replace(work, reads=reads, carry=None))


_SHARING = "shape.dualDstCtl = {mode[3]}; shape.subBlockId = {mode[4]}; "


@declare("FixpipeToUbV2", Pipe.FIX, "wriiiii", _FIXPIPE % (_SHARING, "TO_UB"))
def fixpipe_to_ub(
    core: Core, dst: Tensor, src: Tensor, n: int, m: int, stride: int, pitch: int, word: int, *modes: str
) -> None:
    """Two more modes say how the vector cores share it: 1 by rows, 2 by columns, or 0, and which gets it all."""
    sharing, size, receivers = int(modes[3]), dst.dtype.itemsize, _neighbours(core, "vector")
    if sharing and modes[0] != "NoQuant":
        raise core.fault("unsupported-op", "a `Fixpipe` to both vector cores cannot convert or quantise")
    if pitch * size % BLOCK or (sharing == 1 and m % 2) or (sharing == 2 and n % 32):
        message = "a `Fixpipe` to UB needs rows of whole blocks; to be shared, an even count of rows or 32 columns each"
        raise core.fault("misaligned", message)
    if not m * n:
        return
    reads, results = _drain(core, src, dst.dtype, (n, m, stride), word, modes)
    places = np.add.outer(np.arange(m >> (sharing == 1)) * pitch, np.arange(n >> (sharing == 2)))
    targets: list[Span] = [
        lanes_at(core, "Fixpipe", dst._replace(memory=receiver.memories["ub"]), places)
        for receiver in (receivers if sharing else [receivers[int(modes[4])]])
    ]

    def effect() -> None:
        for target, *parts in zip(targets, *(np.split(x, len(targets), int(sharing == 2)) for x in results())):
            target.write(*parts)

    with _unit_flag(core, Pipe.FIX, src, modes[2]):
        core.issue(Work("Fixpipe", Pipe.FIX, reads, targets, effect, transfer_cost(core, "l0c", "ub", m * n * size)))


# The order in which the cube makes its fractals, which changes no result.
declare("SetMMOrder", Pipe.S, "", "SetMM{mode[0]}()")(lambda core, order: None)
