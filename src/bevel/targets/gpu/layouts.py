"""Where a tile's elements live: in the registers of a block's threads, or in shared memory.

A register layout is a linear map over GF(2) that sends each bit of a thread's id to one bit of one index, or to none,
in which case threads that differ in that bit hold copies. The bits of an index that are left over, closed up, are its
*local* index in the thread's own array. With 128 threads on the bits 2 to 8, element 1037 = 0b10_0000011_01 lies in
thread 3, at the local index 0b10_01. The top of a local index simply counts on, so 384 = 3 x 128 needs no padding, and
other extents are padded to the next repeat.

Two tiles can meet in registers exactly when their threads' bits agree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from bevel.ir import ops
from bevel.ir.nodes import Op, Value
from bevel.ir.types import Shape
from bevel.targets.gpu.machine import VECTOR_BYTES, WARP

Bit = tuple[int, ...]  # (axis, bit), or () for a copy
LANE_BITS = WARP.bit_length() - 1
_BANK = 4  # bytes
LINE = 128  # bytes: a cache line, and one pass over the banks of shared memory


def bits_for(extent: int) -> int:
    return (extent - 1).bit_length()


class Layout(NamedTuple):
    threads: tuple[Bit, ...]

    @classmethod
    def of(cls, op: Op | None) -> Layout:
        assert op is not None
        return cls(op.attrs["layout"])

    def on(self, axis: int) -> dict[int, int]:
        """For each bit of this index that threads hold, the bit of their id."""
        return {bit[1]: position for position, bit in enumerate(self.threads) if bit and bit[0] == axis}

    @property
    def copies(self) -> int:
        """The bits of a thread's id that select nothing."""
        return sum(1 << position for position, bit in enumerate(self.threads) if not bit)

    def run(self, axis: int, extent: int) -> int:
        """How many neighbours along an axis one thread holds."""
        return 1 << min(self.on(axis)) if self.on(axis) else extent & -extent

    def rank(self, axis: int, bit: int) -> int:
        """The place in the local index of a bit that threads do not hold."""
        return bit - sum(held < bit for held in self.on(axis))

    def repeat(self, axis: int) -> int:
        return 2 << max(self.on(axis)) if self.on(axis) else 1

    def local_extent(self, axis: int, extent: int) -> int:
        return -(-extent // self.repeat(axis)) * (self.repeat(axis) >> len(self.on(axis)))

    def local_shape(self, shape: Shape) -> Shape:
        return tuple(self.local_extent(axis, extent) for axis, extent in enumerate(shape))

    def is_padded(self, axis: int, extent: int) -> bool:
        return extent % self.repeat(axis) != 0

    @property
    def pairs_axis(self) -> int | None:
        """The axis along which each thread holds a pair, and four lanes a row of eight, as in a matmul's operand."""
        lanes = self.threads[:LANE_BITS]
        axis = lanes[0][0] if all(lanes) else None
        return axis if axis is not None and lanes[:2] == ((axis, 1), (axis, 2)) and 0 not in self.on(axis) else None

    def projected(self, axes: Sequence[int | None]) -> Layout:
        """For a tile whose axis k follows this layout's axis `axes[k]`."""
        return Layout(tuple((axes.index(bit[0]), bit[1]) if bit and bit[0] in axes else () for bit in self.threads))

    def thread_part(self, axis: int, thread: Any) -> Any:
        """This and the next add up to an index. They take integers, arrays or IR expressions."""
        return moved(thread, {position: bit for bit, position in self.on(axis).items()})

    def local_part(self, axis: int, local: Any) -> Any:
        free = [bit for bit in range(bits_for(self.repeat(axis))) if bit not in self.on(axis)]
        return moved(local, dict(enumerate(free))) + (local >> len(free)) * self.repeat(axis)


def moved(number: Any, places: dict[int, int]) -> Any:
    """Each bit `source` of the number, at the bit `places[source]`."""
    masks: dict[int, int] = {}
    for source, place in places.items():
        masks[place - source] = masks.get(place - source, 0) | 1 << source
    return sum(
        ((number & mask) << shift if shift >= 0 else (number & mask) >> -shift for shift, mask in masks.items()),
        number & 0,
    )


def blocked(shape: Shape, threads: int, inner: int = -1, vector: int = 1, in_line: int = 0) -> Layout:
    """Neighbouring threads hold neighbouring vectors along `inner`. Bits that need no padding are used first.

    In a small tile, vectors are cut short so that each thread has work. An asynchronous copy says how many elements lie
    `in_line`: it keeps its vectors, and after one line takes the next row, so a thread has few rows to find.
    """
    if not shape:
        return Layout(((),) * bits_for(threads))
    inner %= len(shape)
    vector = min(vector, 1 << bits_for((shape[inner] if in_line else max(math.prod(shape) // threads, 1)) + 1) - 1)
    order = [inner, *(axis for axis in reversed(range(len(shape))) if axis != inner)]
    bits = [(axis, bit) for axis in order for bit in range(bits_for(vector) * (axis == inner), bits_for(shape[axis]))]
    coalesced = bits[:3]
    bits.sort(key=lambda bit: bit not in coalesced and shape[bit[0]] % (2 << bit[1]) != 0)
    if in_line:
        bits.sort(key=lambda bit: bit[0] == inner and bit[1] >= bits_for(in_line))
    return Layout(tuple([*bits, *[()] * bits_for(threads)][: bits_for(threads)]))


def for_fma(shape: Shape, threads: int) -> Layout:
    """Each thread gets a block that is about square, so that it loads few operands for its multiply-adds."""
    rows, columns = len(shape) - 2, len(shape) - 1
    vector = bits_for(min(4, max(math.prod(shape) // threads, 1)))
    bits = [(columns, bit) for bit in range(vector, bits_for(shape[columns]))][:4]
    bits += [(axis, bit) for axis in range(rows, -1, -1) for bit in range(bits_for(shape[axis]))]
    return Layout(tuple([*bits, *[()] * bits_for(threads)][: bits_for(threads)]))


def shared_offset(indices: Sequence[Any], shape: Shape, size: int, by_sectors: bool = False) -> Any:
    """In elements. Rows are cut into panels of up to 128 bytes, whose 16-byte chunks are swizzled by the row.

    Then eight rows of one column of chunks fall in different banks, and so do the chunks of one row. That is the
    hardware's order, for wgmma and TMA. `by_sectors`, four rows of 32 bytes do too, be they neighbours or every second
    one, which is how a warp meets a matmul's tiles of 32-bit elements.
    """
    *outer, column = indices
    row = column & 0
    for index, extent in zip(outer, shape):
        row = row * extent + index
    panel = math.gcd(shape[-1] * size, LINE)
    if panel <= VECTOR_BYTES or math.prod(shape[:-1]) % 8:
        return row * shape[-1] + column
    width = panel // size
    twist = (row >> bits_for(LINE // panel) & panel // VECTOR_BYTES - 1) * (VECTOR_BYTES // size)
    if by_sectors and panel >= LINE // 2:
        chunks = moved(row, {0: 2, 1: 1, 2: 0} if panel == LINE else {1: 1, 2: 0}) ^ row & 4
        twist = chunks * (VECTOR_BYTES // size)
    start = (column >> bits_for(width)) * (width * math.prod(shape[:-1]))
    if by_sectors and panel == LINE // 2:  # a line holds two rows, which may change places
        return start + (row * width + (column & width - 1) ^ twist)
    return start + row * width + (column & width - 1 ^ twist)


def offset_in(buffer: Value, indices: Sequence[Any]) -> Any:
    home, shape = ops.allocation_of(buffer).op, buffer.shape or (1,)
    return shared_offset(indices, shape, buffer.dtype.size, home is not None and "by_sectors" in home.attrs)


def bank_passes(layout: Layout, shape: Sequence[int], size: int, as_matrices: bool) -> float:
    """The passes over the banks of shared memory that a warp takes for each element of a thread."""
    if as_matrices and size == 2 and layout.pairs_axis is not None:
        return WARP * size / LINE
    last = len(shape) - 1
    width = min(layout.run(last, shape[last]), max(VECTOR_BYTES // size, 1))
    places = ([layout.thread_part(axis, lane) for axis in range(len(shape))] for lane in range(WARP))
    starts = {shared_offset(at, tuple(shape), size) * size // _BANK for at in places}
    banks = Counter((start + k) * _BANK % LINE for start in starts for k in range(-(-width * size // _BANK)))
    return max(banks.values()) / width
