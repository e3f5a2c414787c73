"""The mask model: which lanes of which repeats a vector instruction covers, and where each operand has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bevel.errors import BevelError
from bevel.ir.types import Array
from bevel.targets.ascend.isa import control
from bevel.targets.ascend.isa.table import TABLE, lanes_at, placed, within
from bevel.targets.ascend.machine import BLOCK, MAX_REPEATS, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import Lanes, Tensor

COUNTER_PENALTY = 16  # cycles, for an op on two tensors


class Active(NamedTuple):
    """Lanes are numbered on through the repeats. `numbers` is None if they are simply the first `count`."""

    core: Core
    name: str
    width: int
    repeats: int
    count: int  # type: ignore[assignment]
    numbers: Array | None = None

    @classmethod
    def of(cls, core: Core, name: str, width: int, repeat: int) -> Active:
        within(core, name, MAX_REPEATS, repeat_count=repeat)
        if core.counts_lanes:
            count = core.mask & (1 << 64) - 1
            within(core, name, 2**32 - 1, count_in_the_mask_register=count)
            if count // width > core.chip.spaces["ub"].bytes // BLOCK:  # too many even at one block a repeat
                raise core.fault("out-of-range", f"`{name}` covers {count:,} elements, which UB cannot hold")
            return cls(core, name, width, -(-count // width), count)
        bits = core.mask & (1 << width) - 1
        if bits.bit_count() == width or (repeat == 1 and not bits & bits + 1):
            return cls(core, name, width, repeat, repeat * bits.bit_count())
        lanes = np.flatnonzero(np.unpackbits(np.frombuffer(bits.to_bytes(16, "little"), np.uint8), bitorder="little"))
        numbers = (np.arange(repeat)[:, None] * width + lanes).ravel()
        return cls(core, name, width, repeat, len(numbers), numbers)

    @classmethod
    def of_copy(cls, core: Core, name: str, width: int, repeat: int) -> Active:
        """In Counter mode, Copy alone keeps its repeats, and the count is the length of each."""
        active = cls.of(core, name, width, repeat)
        if not core.counts_lanes or not active.count:
            return active
        length = active.repeats * width
        numbers = (np.arange(repeat)[:, None] * length + np.arange(active.count)).ravel() if repeat != 1 else None
        return cls(core, name, length, repeat, repeat * active.count, numbers)

    def numbered(self) -> Array:
        return np.arange(self.count) if self.numbers is None else self.numbers

    def lanes(self, tensor: Tensor, block_stride: int, repeat_stride: int) -> Lanes:
        """Strides are in blocks, from start to start."""
        placed(self.core, self.name, tensor, "ub")
        each = BLOCK // tensor.dtype.itemsize
        if self.numbers is None and block_stride == 1 and (self.repeats == 1 or repeat_stride * each == self.width):
            return lanes_at(self.core, self.name, tensor, self.count)
        repeat, lane = np.divmod(self.numbered(), self.width)
        offsets = (repeat * repeat_stride + lane // each * block_stride) * each + lane % each
        return lanes_at(self.core, self.name, tensor, offsets)

    def check_overlap(self, target: Lanes, source: Lanes) -> None:
        """A lane may overwrite its own operand, or what an earlier repeat has read."""
        if _lie_apart(target, source) or _narrows_or_coincides(target, source):
            return
        numbers = self.numbered()[:, None]
        found = _first_writers(target, numbers, source)
        is_own = (found == numbers) & (target.dtype.itemsize == source.dtype.itemsize)
        if not (is_own | (found // self.width > numbers // self.width)).all():
            raise self._overlap(source)

    def check_later_repeats(self, target: Lanes, repeats: Array, source: Lanes) -> None:
        """For a reduction, which writes each element of `target` at the end of one of these repeats."""
        if not _lie_apart(target, source):
            found = _first_writers(target, repeats[:, None], source)
            if (found < self.numbered()[:, None] // self.width).any():
                raise self._overlap(source)

    def _overlap(self, source: Lanes) -> BevelError:
        message = f"`{self.name}` reads {source.where}, which another of its own lanes may have overwritten"
        return self.core.fault("hazard", message, "a source must be the destination exactly, or lie apart from it")

    def issue(self, reads: Sequence[Lanes], target: Lanes, effect: Callable[[], None], extra: float = 0) -> None:
        each = TABLE[self.name].cost
        cost = Cost(each.cycles * self.repeats + extra, each.head, each.tail)
        self.core.issue(Work(self.name, Pipe.V, reads, [target], effect, cost))


def check_strides(core: Core, name: str, strides: Sequence[int], most_repeat_stride: int = 255) -> None:
    """All the block strides and then all the repeat strides, the destination's first."""
    count = len(strides) // 2
    most_block_stride = 255 if count == 3 else 65_535
    within(core, name, most_block_stride, 1, destination_block_stride=strides[0])
    within(core, name, most_repeat_stride, destination_repeat_stride=strides[count])
    for k in range(1, count):
        within(core, name, most_block_stride, source_block_stride=strides[k])
        within(core, name, most_repeat_stride, source_repeat_stride=strides[count + k])


def _lie_apart(target: Lanes, source: Lanes) -> bool:
    return target.end <= source.start or source.end <= target.start


def _narrows_or_coincides(target: Lanes, source: Lanes) -> bool:
    """Two runs from one address, so that no lane is written before it is read."""
    return target.is_dense and source.is_dense and target.start == source.start and target.end <= source.end


def _first_writers(target: Lanes, writers: Array, source: Lanes) -> Array:
    """For each byte of `source`, the least of the `writers` of the elements that hold it."""
    start = min(target.start, source.start)
    first, written = np.full(max(target.end, source.end) - start, np.iinfo(np.int64).max), target.bytes - start
    np.minimum.at(first, written.ravel(), np.broadcast_to(writers, written.shape).ravel())
    found: Array = first[source.bytes - start]
    return found


def counted(core: Core, count: int, issue: Callable[[], None]) -> None:
    """The count form of a call. It destroys a mask that was set before."""
    control.set_mask_count(core)
    control.set_vector_mask(core, count, "COUNTER")
    issue()
    control.reset_mask(core)
    control.set_mask_norm(core)
    core.scalar_cycles += 4
