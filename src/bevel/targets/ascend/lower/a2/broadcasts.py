"""Tiles made from other elements: slices, broadcasts, every second or fourth element, indices, and gathers."""

from __future__ import annotations

from typing import NamedTuple

from bevel.ir.expr import Expr
from bevel.ir.nodes import Op, Value, const, whole_box
from bevel.ir.types import I32, INT_OF_WIDTH, DType
from bevel.targets.ascend.instructions import Mask, Number, Place, issue
from bevel.targets.ascend.isa.selections import STRIDED_PATTERNS
from bevel.targets.ascend.loops import starts_at_zero
from bevel.targets.ascend.lower.a2 import moves
from bevel.targets.ascend.lower.a2.moves import Axis
from bevel.targets.ascend.lower.tiles import WIDE_LANES, Tiles
from bevel.targets.ascend.lower.walks import Walk
from bevel.targets.ascend.machine import BLOCK, BLOCKS, rounded_up

_LONGEST_SEED = 512  # offsets of a row that are made from the table of indices; the rest are made from those
_MAX_REPEATS_OF_PATTERN = 65_535


class Strip(NamedTuple):
    """The steps along a loop's first axis that are done at once."""

    first: Expr
    live: Expr
    most: int


def table_length(indices: int) -> int:
    return indices and max(1 << (indices - 1).bit_length(), BLOCKS)


def count_up(t: Tiles, length: int) -> Value:
    """0, 1, 2... CreateVecIndex cannot be used beside static tensors."""
    table = moves.progression(t, range(BLOCKS), BLOCKS, table_length(length))
    table.name = "indices"
    return table


class Broadcasts:
    """A walk may have fewer steps than the loop has axes. It then gives a tile of the first axes alone."""

    def __init__(self, t: Tiles, loop: Op, strip: Strip, counting: Value | None) -> None:
        self.t, self.loop, self.strip, self.counting = t, loop, strip, counting
        self.first, self.strides = strip.first, t.strides(loop.shape)
        self.count, self.extent = self.size_of(len(loop.shape))
        # Then every element that the instructions cover, padding aside, is one that the loop itself visits.
        self.is_exact = starts_at_zero(loop) and loop.box()[1:] == whole_box(loop.shape)[1:]
        self.is_whole = strip.most == loop.shape[0]
        self.indices = 0  # how many of the table's it has used

    def size_of(self, rank: int) -> tuple[Expr, int]:
        """The live and the most elements, with padding."""
        pitch = self.t.strides(self.loop.shape[:rank])[0]
        return self.strip.live * pitch, self.strip.most * pitch

    def new(self, dtype: DType) -> Place:
        return Place.of(self.t.array(dtype, self.extent))

    def like(self, source: Place, elements: int) -> Place:
        return Place(self.t.array(INT_OF_WIDTH[8 * source.size], elements), source.element)

    def table(self, length: int) -> Place:
        assert self.counting is not None
        self.indices = max(self.indices, length)
        return Place.of(self.counting)

    def index(self, axis: int) -> Place:
        """The first axis counts from the start of the strip."""
        shape = self.strip.most, *self.loop.shape[1:]
        whole = Broadcasts(self.t, self.loop, self.strip._replace(first=self.t.e(0)), self.counting)
        whole.is_exact, whole.is_whole, steps = True, True, tuple(int(k == axis) for k in range(len(shape)))
        table = self.table(length := rounded_up(shape[axis], BLOCK))
        return whole.fetch(table, Walk(self.t.e(0), 0, steps, 0, 0, 0, rounded_up(length, WIDE_LANES)))

    def origin(self, source: Place, walk: Walk) -> Place:
        return source.moved(walk.start + self.first * walk.steps[0])

    def is_aligned(self, walk: Walk, elements: int) -> bool:
        return walk.is_aligned(elements) and (self.is_whole or self.strip.most * walk.steps[0] % elements == 0)

    def in_place(self, source: Place, walk: Walk, lanes: int = WIDE_LANES) -> Place | None:
        """Where the tile lies already, if it does. Instructions may cover a multiple of `lanes` from there."""
        shape, quantum = self.loop.shape[: len(walk.steps)], self.t.quantum if len(walk.steps) > 1 else 1
        if walk.steps != self.t.strides(shape) or not self.is_aligned(walk, max(BLOCK // source.size, 1)):
            return None
        is_inside = walk.lo >= 0 and walk.hi + rounded_up(shape[0] * walk.steps[0], lanes) <= walk.size
        ends_with_storage = self.is_exact and not any(x % max(lanes, quantum) for x in (walk.unit, walk.constant))
        return self.origin(source, walk) if is_inside or ends_with_storage else None

    def has_rows(self, walk: Walk, size: int) -> bool:
        """Whether they are runs that a Copy can reach."""
        is_inside = self.is_exact or walk.stays_inside(self.loop.shape)
        are_blocks = self.is_aligned(walk, BLOCK // size) and (len(walk.steps) == 1 or self.t.quantum * size >= BLOCK)
        return walk.steps[-1] == 1 and min(walk.steps) >= 0 and are_blocks and is_inside

    def copy_rows(self, target: Place, source: Place, steps: list[tuple[int, int]], spreads: bool = False) -> Place:
        """With the target's and the source's step along each axis but the last. Other elements go as 16-bit words."""
        shape, (_, live, most) = self.loop.shape[: len(steps) + 1], self.strip
        element, size = target.element if target.size in (2, 4) else "uint16_t", target.size
        to, origin = target.viewed(element), source.viewed(element)
        if not steps:
            count = live if size == to.size else (live * size + 1) >> 1
            issue(self.t.b, "Copy", to, origin, 1, 1, 1, BLOCKS, BLOCKS, mask=Mask("count", count))
            return target
        extents: list[tuple[Number, int]] = [(live, most), *((x, x) for x in shape[1:])]
        axes = [Axis(*extent, *(x * size // to.size for x in pair)) for extent, pair in zip(extents, steps)]
        moves.copy_rows(self.t, to, origin, axes, -(-shape[-1] * size // to.size), spreads)
        return target

    def without_gather(self, source: Place, walk: Walk, out: Place | None) -> Place | None:
        """For elements of any size."""
        strides = self.t.strides(self.loop.shape[: len(walk.steps)])
        if not self.has_rows(walk, source.size):
            return None
        out = out or self.like(source, self.size_of(len(strides))[1])
        return self.copy_rows(out, self.origin(source, walk), list(zip(strides, walk.steps))[:-1])

    def fetch(self, source: Place, walk: Walk, lanes: int = WIDE_LANES, out: Place | None = None) -> Place:
        """Of elements of 2 or 4 bytes, in the quickest way. If they have to move, it is to `out`."""
        if found := self.in_place(source, walk, lanes) or self.without_gather(source, walk, out):
            return found
        out = out or self.like(source, self.size_of(len(walk.steps))[1])
        if (rank := len(walk.steps)) > 1 and walk.steps[-1] == 0:
            return self.across_rows(out, self.fetch(source, walk._replace(steps=walk.steps[:-1]), BLOCKS), rank)
        return self.by_pattern(out, source, walk) or self.by_offsets(out, source, walk)

    def across_rows(self, out: Place, column: Place, rank: int) -> Place:
        """Each row is a block of one value, read again and again."""
        (count, most), each, shape = self.size_of(rank - 1), BLOCK // column.size, self.loop.shape[:rank]
        blocks = moves.to_blocks(self.t, self.like(column, rounded_up(most, BLOCKS) * each), column, count, most)
        steps = list(zip(self.t.strides(shape), (x * each for x in self.t.strides(shape[:-1]))))
        return self.copy_rows(out, blocks, steps, spreads=True)

    def by_pattern(self, out: Place, source: Place, walk: Walk) -> Place | None:
        """Every second or fourth element of each row, by GatherMask."""
        shape, each, step = self.loop.shape[: len(walk.steps)], BLOCK // source.size, walk.steps[-1]
        pattern, rows = STRIDED_PATTERNS.get((step, walk.constant % each)), walk.shifted(-(walk.constant % each))
        strides, (count, most) = self.t.strides(shape), self.size_of(len(shape))
        pitch, row_step = (strides[-2], walk.steps[-2]) if len(shape) > 1 else (shape[0], step * shape[0])
        are_even = row_step >= 0 and all(x * pitch == y * row_step for x, y in zip(walk.steps, strides[:-1]))
        is_inside = rows.stays_inside((*shape[:-1], pitch), step - 1) and most <= _MAX_REPEATS_OF_PATTERN * pitch
        if not (pattern and are_even and is_inside and self.is_aligned(rows, each)):
            return None
        repeats: tuple[Number, ...] = (pitch * step, count / pitch, row_step // each)
        if row_step == step * pitch:
            repeats = count.max(1) * step, 1, 0
        issue(self.t.b, "GatherMask", out, self.origin(source, rows), pattern, *repeats, mask=Mask())
        return out

    def by_offsets(self, out: Place, source: Place, walk: Walk) -> Place:
        """Makes the offsets of one row, and from those the offsets of the others."""
        t, size, (count, most) = self.t, source.size, self.size_of(len(walk.steps))
        shape = self.strip.most, *self.loop.shape[1 : len(walk.steps)]
        strides = t.strides(self.loop.shape[: len(shape)])  # a strip of one row keeps its first axis
        start = (walk.start + self.first * walk.steps[0]) * size
        pitch, is_inside = strides[-2] if len(shape) > 1 else most, self.is_exact or walk.stays_inside(self.loop.shape)
        seed = min(pitch, _LONGEST_SEED)
        offsets = Place.of(t.array(I32, max(most, -(-pitch // seed) * seed)))
        moves.with_scalar(t, "Muls", offsets, self.table(seed), const(walk.steps[-1] * size), seed)
        moves.replicate(t, offsets, seed, -(-pitch // seed), seed * walk.steps[-1] * size)
        if pitch > shape[-1]:  # the padding repeats the last element
            last = (shape[-1] - 1) * walk.steps[-1] * size
            moves.with_scalar(t, "Mins" if last >= 0 else "Maxs", offsets, offsets, const(last), pitch)
        if not is_inside or min(walk.steps) < 0:  # an offset has no sign
            moves.with_scalar(t, "Adds", offsets, offsets, start.value, pitch)
            start = t.e(0)
        for axis in reversed(range(len(shape) - 1)):
            moves.replicate(t, offsets, strides[axis], shape[axis], walk.steps[axis] * size)
        for name, limit in () if is_inside else (("Maxs", 0), ("Mins", (walk.size - 1) * size)):
            moves.with_scalar(t, name, offsets, offsets, const(limit), count)
        return moves.gather(t, out, source, offsets, start.max(0), count, most)
