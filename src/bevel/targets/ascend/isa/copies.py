"""Copies of rows between GM and the chip, and the scalar unit's own accesses."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.lanes import Active
from bevel.targets.ascend.isa.numbers import Function, clamped, maximum, minimum
from bevel.targets.ascend.isa.table import constant, declare, lanes_at, of_type, placed, rows_at, within
from bevel.targets.ascend.machine import BLOCK, C_NAMES, ELEMENTS, MAX_ROWS, REPEAT, Pipe, rounded_up
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import HostRows, Lanes, Span, Tensor

_LONGEST_ROW, MAX_GAP = 2**21 - 1, 2**32 - 1  # bytes
_COMBINERS: dict[str, Function] = {"Add": np.add, "Max": maximum, "Min": minimum}
_ROUTES = {
    ("gm", "ub"): Pipe.MTE2,
    ("gm", "l1"): Pipe.MTE2,
    ("ub", "gm"): Pipe.MTE3,
    ("l1", "gm"): Pipe.MTE3,
    ("ub", "ub"): Pipe.V,
}
_ROWS = "DataCopyExtParams({2}, {3}, {4}, {5}, 0)"


def transfer_cost(core: Core, source: str, target: str, size: int) -> Cost:
    return Cost(size / core.chip.bytes_per_cycle[source, target])


def _check_rows(
    core: Core, ub: Tensor, gm: Tensor, rows: int, length: int, gaps: tuple[int, int], is_load: bool
) -> None:
    """The gaps are the source's and the destination's. A load on the 950 may step back, and so reread a row."""
    of_type(core, "DataCopyPad", C_NAMES, ub, gm)
    placed(core, "DataCopyPad", ub, "ub")
    placed(core, "DataCopyPad", gm, "gm", 1)
    within(core, "DataCopyPad", MAX_ROWS, block_count=rows)
    within(core, "DataCopyPad", _LONGEST_ROW, block_length=length)
    in_ub, in_gm = ((65_535, 0), (2**40 - 1, -length * is_load)) if core.chip.has_registers else ((MAX_GAP, 0),) * 2
    within(core, "DataCopyPad", *(in_gm if is_load else in_ub), source_stride=gaps[0])
    within(core, "DataCopyPad", *(in_ub if is_load else in_gm), destination_stride=gaps[1])
    if length % ub.dtype.itemsize:
        raise core.fault("misaligned", f"`DataCopyPad` cannot move {length} bytes of {ub.dtype} a row")


_PADDING = "DataCopyPadExtParams<{T[0]}>({6}, {7}, {8}, {9})"


@declare("DataCopyIn", Pipe.MTE2, "wRiiiiiiie", f"DataCopyPad({{0}}, {{1}}, {_ROWS}, {_PADDING})")
def copy_in(
    core: Core, dst: Tensor, src: Tensor, rows: int, length: int, src_gap: int, dst_gap: int, *padding: float
) -> None:
    """`padding` is whether the value counts, the elements on the left and on the right, and the value."""
    size, (is_padded, left, right) = dst.dtype.itemsize, map(int, padding[:3])
    _check_rows(core, dst, src, rows, length, (src_gap, dst_gap), is_load=True)
    within(core, "DataCopyPad", BLOCK // size, left_padding=left, right_padding=right)
    value = constant(core, "DataCopyPad", padding[3], dst.dtype).view(np.uint8)
    if not is_padded and len(core.pad_value) == size:
        is_padded, value = True, np.frombuffer(core.pad_value, np.uint8)
    if size == 8 and value.any():
        raise core.fault("unsupported-dtype", "`DataCopyPad` pads 64-bit elements with 0 only")
    if not rows or not length:
        return
    width, data = rounded_up((left + right) * size + length, BLOCK), slice(left * size, left * size + length)
    source = rows_at(core, "DataCopyPad", src, rows, length + src_gap, length)
    target = rows_at(core, "DataCopyPad", dst, rows, width + BLOCK * dst_gap, width)

    def padded(given: Array, filler: Array) -> Array:
        """With no padding asked for, the filler is the row's first element, whatever the padding value is."""
        given = given.reshape(-1, length)
        whole = np.empty((len(given), width // size, size), np.uint8)
        whole[:, left + length // size :] = filler if left or right else given[:, None, :size]
        if left:
            whole[:, :left] = filler
        whole.reshape(-1, width)[:, data] = given
        return whole.reshape(target.shape)

    def carry(source: Span, target: Span) -> None:
        if width == length:
            return _carry(source, target)
        filler, unknown = (value, np.zeros(size, np.uint8)) if is_padded else np.full((2, size), 0xFF, np.uint8)
        is_defined = (is_padded or not (left or right)) and source.is_defined()
        return target.write(padded(source.read(), filler), None if is_defined else padded(source.poison(), unknown))

    cost = transfer_cost(core, "gm", "ub", rows * width)
    core.issue(Work.transfer("DataCopyPad", Pipe.MTE2, source, target, carry, cost))


def _carry(source: Span, target: Span) -> None:
    shape = *source.lead, -1
    target.write(source.read().reshape(shape), None if source.is_defined() else source.poison().reshape(shape))


def to_global(core: Core, name: str, target: Span) -> tuple[Span, Callable[..., None]]:
    """The span under the atomic mode of this moment, and how to write bytes and their poison to it, or to its like."""
    atomic, loc = core.atomic.split(), core.loc
    saturates = core.saturates and not {"half", "bfloat16_t"}.isdisjoint(atomic)
    if atomic and isinstance(target, HostRows):
        target = target._replace(atomic=core.atomic)
        if target.width % ELEMENTS[atomic[1]].itemsize:
            raise core.fault("misaligned", f"`{name}` cannot update {target.width} bytes a row as atomic {atomic[1]}")

    def write(values: Array, poison: Array | None, target: Span = target) -> None:
        if poison is not None and isinstance(target, HostRows) and np.count_nonzero(poison):
            core.loc = loc
            message = (
                f"`{name}` writes to GM what nothing has defined, from byte {np.flatnonzero(poison)[0]:,} of it on"
            )
            raise core.fault("poison-reaches-gm", message, "buffers hold garbage until they are written")
        if atomic:
            sides = (np.ascontiguousarray(x).reshape(-1).view(ELEMENTS[atomic[1]]) for x in (target.read(), values))
            values = _COMBINERS[atomic[0]](*sides)
            values = (clamped(values) if saturates else values).view(np.uint8)
        target.write(values.reshape(target.shape), None if poison is None else poison.reshape(target.shape))

    return target, write


def move(core: Core, name: str, pipe: Pipe, source: Span, target: Span, cost: Cost) -> None:
    """Issue a transfer that converts nothing. Only MTE3's go to GM."""
    if pipe is not Pipe.MTE3:
        return core.issue(Work.transfer(name, pipe, source, target, _carry, cost))
    target, write = to_global(core, name, target)

    def carry(source: Span, target: Span) -> None:
        write(source.read(), None if source.is_defined() else source.poison(), target)

    return core.issue(Work.transfer(name, pipe, source, target, carry, cost))


@declare("DataCopyOut", Pipe.MTE3, "Wriiii", f"DataCopyPad({{0}}, {{1}}, {_ROWS})")
def copy_out(core: Core, dst: Tensor, src: Tensor, rows: int, length: int, src_gap: int, dst_gap: int) -> None:
    _check_rows(core, src, dst, rows, length, (src_gap, dst_gap), is_load=False)
    if not rows or not length:
        return
    source = rows_at(core, "DataCopyPad", src, rows, rounded_up(length, BLOCK) + BLOCK * src_gap, length)
    target = rows_at(core, "DataCopyPad", dst, rows, length + dst_gap, length)
    move(
        core,
        "DataCopyPad",
        Pipe.MTE3,
        source,
        target,
        transfer_cost(core, "ub", "gm", rows * rounded_up(length, BLOCK)),
    )


def copy_compact(core: Core, dst: Tensor, src: Tensor, rows: int, length: int, src_gap: int, dst_gap: int) -> None:
    """`PaddingMode::Compact`: rows follow one another in UB, whatever its gap. A load pads only after the last."""
    if not core.chip.has_registers:
        raise core.fault("unsupported-op", f"{core.chip.name} has no `PaddingMode::Compact`")
    is_load = src.space == "gm"
    ub, gm, gap = (dst, src, src_gap) if is_load else (src, dst, dst_gap)
    _check_rows(core, ub, gm, rows, length, (src_gap, dst_gap), is_load)
    if not (size := rows * length):
        return
    far, width = rows_at(core, "DataCopyPad", gm, rows, length + gap, length), rounded_up(size, BLOCK)
    near = rows_at(core, "DataCopyPad", ub, 1, 0, width if is_load else size)
    cost = transfer_cost(core, src.space, dst.space, width)

    def load() -> None:
        near.write(*(np.pad(x.ravel(), (0, width - size), constant_values=0xFF) for x in (far.read(), far.poison())))

    if is_load:
        core.issue(Work("DataCopyPad", Pipe.MTE2, [far], [near], load, cost))
    else:
        move(core, "DataCopyPad", Pipe.MTE3, near, far, cost)


def copy_blocks(core: Core, dst: Tensor, src: Tensor, rows: int, blocks: int, src_gap: int, dst_gap: int) -> None:
    """`DataCopy`, which counts everything in blocks."""
    if (route := (src.space, dst.space)) not in _ROUTES or (route == ("l1", "gm") and core.chip.has_registers):
        raise core.fault("wrong-memory", f"`DataCopy` has no path from {src.space.upper()} to {dst.space.upper()}")
    of_type(core, "DataCopy", C_NAMES, dst, src)
    for tensor in (dst, src):
        placed(core, "DataCopy", tensor, tensor.space, 1 if tensor.space == "gm" else BLOCK)
    within(core, "DataCopy", MAX_ROWS, block_count=rows)
    within(core, "DataCopy", 65_535, block_length=blocks, source_gap=src_gap, destination_gap=dst_gap)
    if not rows or not blocks:
        return
    source = rows_at(core, "DataCopy", src, rows, (blocks + src_gap) * BLOCK, blocks * BLOCK)
    target = rows_at(core, "DataCopy", dst, rows, (blocks + dst_gap) * BLOCK, blocks * BLOCK)
    size = rows * blocks * BLOCK
    rated = ("ub", "gm") if dst.space == "gm" else route  # no rate is published from L1 to GM
    cost = transfer_cost(core, *rated, size) if "gm" in route else Cost(size / REPEAT)
    if isinstance(target, Lanes) and isinstance(source, Lanes):
        Active(core, "DataCopy", REPEAT, -(-size // REPEAT), size).check_overlap(target, source)
    move(core, "DataCopy", _ROUTES[route], source, target, cost)


def _element(core: Core, name: str, tensor: Tensor) -> Span:
    (first, rest), memory = divmod(tensor.address, size := tensor.dtype.itemsize), tensor.memory
    is_inside = tensor.bounds[0] <= tensor.address <= tensor.bounds[1] - size
    if is_inside and not rest and memory and memory is core.memories.get("ub") and tensor.dtype in C_NAMES:
        return Lanes(memory, tensor.dtype, slice(first, first + 1))
    of_type(core, name, C_NAMES, tensor)
    placed(core, name, tensor, "gm" if tensor.space == "gm" else "ub", size)
    return lanes_at(core, name, tensor, 1) if tensor.memory else rows_at(core, name, tensor, 1, 0, size)


def get_value(core: Core, tensor: Tensor) -> Array:
    span = _element(core, "GetValue", tensor)
    work = Work("GetValue", Pipe.S, [span], (), lambda: None)
    if core.kind == "cube" and core.stream:  # it never stores, so its reads need not wait their turn
        core.scalar_cycles += 1
    else:
        core.do_now(work)
    return span.read().copy().view(tensor.dtype).reshape(span.lead)


def is_defined(core: Core, tensor: Tensor) -> bool:
    return _element(core, "GetValue", tensor).is_defined()


@declare("SetValue", Pipe.S, "We", "{0}.SetValue(0, {1})")
def set_value(core: Core, tensor: Tensor, value: float | Array) -> None:
    span, data = _element(core, "SetValue", tensor), constant(core, "SetValue", value, tensor.dtype)
    work = Work("SetValue", Pipe.S, (), [span], lambda: span.write(data))
    if isinstance(span, HostRows):
        work.gate = functools.partial(core.group.store_through_cache, line=tensor.cache_line)
        data = data.view(np.uint8)
    core.issue(work)


def flush_cache(core: Core, tensor: Tensor, is_entire: bool) -> None:
    placed(core, "DataCacheCleanAndInvalid", tensor, "gm", 1)
    line = None if is_entire else tensor.cache_line
    core.issue(Work("DataCacheCleanAndInvalid", Pipe.S, gate=lambda scalar, _: core.group.flush_cache(scalar, line)))


@declare("FlushCache", Pipe.S, "R", "DataCacheCleanAndInvalid<{T[0]}, CacheLine::{mode[0]}, DcciDst::{mode[1]}>({0})")
def flush_lines(core: Core, tensor: Tensor, lines: str, level: str) -> None:
    flush_cache(core, tensor, lines == "ENTIRE_DATA_CACHE")


@declare("DumpTensor", Pipe.S, "ri", "DumpTensor({0}, 0, {1})")
@declare("DumpGlobal", Pipe.S, "Ri", "DumpTensor({0}, 0, {1})")
def dump(core: Core, tensor: Tensor, count: int) -> None:
    """An element that nothing has defined shows as `?`."""
    core.catch_up()
    span = rows_at(core, "DumpTensor", tensor, 1, 0, count * tensor.dtype.itemsize)
    values, poison = span.read().ravel().view(tensor.dtype), span.poison().reshape(count, -1).max(1)
    print(*("?" if is_poison else x for x, is_poison in zip(values, poison)))
