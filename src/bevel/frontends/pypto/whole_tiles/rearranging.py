"""Ops that move, pad, sort or count elements."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bevel.frontends.pypto.calls import in_kernel, issue, outside_functions
from bevel.frontends.pypto.dtypes import unsigned
from bevel.frontends.pypto.enums import FillPadMode
from bevel.frontends.pypto.tiles import Tile, holding
from bevel.frontends.pypto.tracer.scalars import ceil_divide, choose, expect, maximum, minimum
from bevel.frontends.pypto.tracer.tracing import Trace, unsupported
from bevel.frontends.pypto.vf import lanes
from bevel.frontends.pypto.vf.arithmetic import compare, lanewise, shift
from bevel.frontends.pypto.vf.calls import chosen
from bevel.frontends.pypto.vf.loads import load_aligned
from bevel.frontends.pypto.vf.operands import MaskOf, RegTensor, lacking, make
from bevel.frontends.pypto.vf.stores import store_aligned
from bevel.frontends.pypto.whole_tiles.elementwise import splat
from bevel.frontends.pypto.whole_tiles.sweeps import (
    Lines,
    Step,
    along,
    on_tiles,
    pad_value,
    repeat,
    require_alike,
    require_type,
    sweep,
)
from bevel.targets.ascend.isa.sorting import GROUP, RECORD
from bevel.targets.ascend.machine import BLOCK, REPEAT
from bevel.targets.ascend.scripting.arguments import refusal

_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}  # the first, and the step


def _strided(name: str, out: Tile, src: Tile, step_of: Any, start_of: Any, extent_of: Any) -> None:
    """Each line of `out` is elements of `src` that lie a fixed step apart."""
    width = max(out.dtype.size, 2)
    if out.dtype.size != src.dtype.size:
        raise lacking(f"`pl.{name}` cannot convert {src.dtype} to {out.dtype}")

    def body(target: Lines, source: Lines) -> None:
        step_size = step_of(source)
        if width == 2 and min(REPEAT // 2, target.pitch) * step_size > 1 << 16:
            raise unsupported(f"`pl.{name}` of rows as long as {source.pitch:,} is not supported")

        def one(step: Step) -> None:
            step.store(
                target, step.gather(start_of(source, step.line) + step.first * step_size, step.indices(step_size))
            )

        sweep(replace(target, **extent_of(source)), width, one)

    on_tiles(name, [out, src], body)


def transpose(trace: Trace, out: Tile, src: Tile) -> None:
    """Of the source's valid part."""
    require_alike("transpose", out, src)
    _strided(
        "transpose",
        out,
        src,
        lambda x: x.pitch,
        lambda x, line: x.at(0, line),
        lambda x: {"count": x.length, "length": x.count},
    )


def gathermask(trace: Trace, out: Tile, src: Tile, *, pattern_mode: int) -> None:
    if pattern_mode not in _PATTERNS:
        raise refusal(f"the `pattern_mode` of `pl.gathermask` goes from 1 to 7, not {pattern_mode}")
    first, step = _PATTERNS[pattern_mode]
    _strided(
        "gathermask",
        out,
        src,
        lambda x: step,
        lambda x, line: x.at(line, first),
        lambda x: {"count": x.count, "length": ceil_divide(x.length - first, step)},
    )


def _indices(name: str, step: Step, lines: Lines) -> RegTensor:
    if not lines.dtype.is_integer:
        raise lacking(f"its indices must be integers, not {lines.dtype}")
    return step.load(lines).viewed(unsigned(step.width))


def gather(
    trace: Trace, out: Tile, src: Tile, idx: Tile, tmp: Tile | None = None, *, cmp_mode: int = 0, offset: int = 0
) -> None:
    """An index counts elements from the start of `src`."""
    if cmp_mode or offset:
        raise unsupported("`pl.gather` with a `cmp_mode` or an `offset` is not supported")
    require_type("gather", out.dtype, src)
    width = max(out.dtype.size, idx.dtype.size, 2)

    def body(target: Lines, source: Lines, indices: Lines) -> None:
        def one(step: Step) -> None:
            at = _indices("gather", step, indices)
            if width == max(out.dtype.size, 2):
                return step.store(target, step.gather(source.start, at))
            return step.store(target, make("GatherMixed", source.start.operand(), at, step.mask, gives=out.dtype))

        sweep(target, width, one)

    on_tiles("gather", [out, src, idx], body, tmp)


def gatherb(trace: Trace, out: Tile, src: Tile, offsets: Tile) -> None:
    """Each offset, in bytes, picks a block."""
    require_type("gatherb", out.dtype, src)
    require_type("gatherb", unsigned(4), offsets)

    def body(target: Lines, source: Lines, starts: Lines) -> None:
        def one(step: Step) -> None:
            at = load_aligned(starts.at(step.line, step.first // out.c0)).viewed(unsigned(4))
            step.store(target, make("GatherB", source.start.operand(), at, step.mask, gives=out.dtype))

        sweep(target, out.dtype.size, one)

    on_tiles("gatherb", [out, src, offsets], body)


def scatter(trace: Trace, out: Tile, src: Tile, idx: Tile) -> None:
    require_type("scatter", out.dtype, src)

    def body(target: Lines, source: Lines, indices: Lines) -> None:
        def one(step: Step) -> None:
            values = step.load(source).viewed(out.dtype)
            make("ScatterMixed", target.start.operand(), values, _indices("scatter", step, indices), step.mask)

        sweep(indices, max(out.dtype.size, 2), one)

    on_tiles("scatter", [out, src, idx], body)


def fillpad(trace: Trace, out: Tile, src: Tile, *, mode: FillPadMode = FillPadMode.NORMAL) -> None:
    """All of `out` is written: what is valid in `src`, and elsewhere the value that its type's `pad` names."""
    if not out.type.pad.value:
        raise refusal("`pl.fillpad` needs a `pad` in the type of its result")
    if out.shape != src.shape and (mode is not FillPadMode.EXPAND or min(map(int.__sub__, out.shape, src.shape)) < 0):
        raise refusal(f"`pl.fillpad` with {mode.name} cannot make {list(out.shape)} from {list(src.shape)}")
    if mode is FillPadMode.INPLACE:
        expect(out.address == src.address, "bad-argument", "`pl.fillpad` with INPLACE needs tiles at one address")
    require_alike("fillpad", out, src)
    each = REPEAT // out.dtype.size

    def body(target: Lines, source: Lines) -> None:
        def one(step: Step) -> None:
            live = lanes.first(choose(step.line < source.count, maximum(source.length - step.first, 0), 0), out.dtype)
            inside = replace(
                step,
                line=minimum(step.line, source.room - 1),
                first=minimum(step.first, (source.pitch - 1) // each * each),
            )
            step.store(target, chosen(live, inside.load(source).viewed(out.dtype), splat(pad_value(out), out.dtype)))

        sweep(replace(target, count=target.room, length=target.pitch), out.dtype.size, one)

    on_tiles("fillpad", [out, src], body)


def histogram(trace: Trace, dst: Tile, src: Tile, idx: Tile, *, is_msb: bool) -> None:
    """For each row, how many elements have each byte or a lower one. A low byte counts if `idx` is its high byte."""
    size, byte, word = src.dtype.size, unsigned(1), unsigned(2)
    require_type("histogram", unsigned(4), dst)
    if not src.dtype.is_integer or size not in ((2, 4) if is_msb else (2,)):
        raise lacking(f"`pl.histogram` of {src.dtype} with `is_msb={is_msb}` is not supported")

    def body(target: Lines, source: Lines, *filters: Lines) -> None:
        def count(step: Step, *halves: RegTensor) -> list[RegTensor]:
            x, live = step.load(source).viewed(unsigned(size)), step.mask
            high = shift("shift_right", x, 8 * size - 8, live)
            if filters:
                wanted = load_aligned(filters[0].at(0, step.line), "BRC_B8").viewed(word)
                live = compare("eq", high, lanewise("And", live, wanted, splat(255, word)), live)
            live = make("MaskAnd", live, lanes.every(unsigned(size)), lanes.every(byte), gives=MaskOf(byte))
            digits = (high if is_msb else x).viewed(byte)
            return [
                make("Histograms", y, digits, live, gives=word, mode=[f"BIN{k}", "ACCUMULATE"])
                for k, y in enumerate(halves)
            ]

        def row(line: Any) -> None:
            for k, half in enumerate(along(line, source.length, size, count, splat(0, word), splat(0, word))):
                for j, part in enumerate(("LOWEST", "HIGHEST")):
                    counts = make("UnPack", half, gives=unsigned(4), mode=[part, "uint32_t"])
                    store_aligned(target.at(line, 128 * k + 64 * j), counts, lanes.every(unsigned(4)))

        repeat(source.count, row)

    on_tiles("histogram", [dst, src, *[idx] * (not is_msb)], body, idx)


def _for_sorting(name: str, *tiles: Tile) -> None:
    for tile in tiles:
        tile.require(name, "Vec")
        tile.require_core(name)


def sort32(trace: Trace, dst: Tile, src: Tile, idx: Tile, tmp: Tile | None = None) -> None:
    _for_sorting("sort32", dst, src, idx)
    rows, columns = src.valid_shape
    target, source, indices = dst.operand(), src.operand(), idx.operand("uint32_t")
    pitches = dst.shape[1], src.shape[1], choose(idx.valid_shape[0] > 1, idx.shape[1], 0)
    if tmp is None:
        expect(columns % GROUP == 0, "bad-argument", "`pl.sort32` of {} columns needs a `tmp`", columns)

    def row(k: Any) -> None:
        issue("Sort32", *(x.moved(k * y) for x, y in zip((target, source, indices), pitches)), columns // GROUP)

    with holding("V", dst, src, idx, tmp):
        repeat(rows, row)
    if tmp is not None:
        on_tiles("sort32", [dst, src, idx], _sort_tails, tmp)


def _sort_tails(target: Lines, source: Lines, indices: Lines) -> None:
    """`Sort32` would overrun the tiles. So each value's record is put after those of the values that precede it."""
    word, dtype, length = unsigned(4), source.dtype, source.length % GROUP
    first = source.length - length

    def row(line: Any) -> None:
        step = Step(line, first, live := lanes.first(length, word), 4)
        values, places = step.load(source).viewed(dtype), step.indices()

        def count(k: Any, at: RegTensor) -> list[RegTensor]:
            other = load_aligned(source.at(line, first + k), f"BRC_B{8 * dtype.size}")
            later = make("Adds", at, 2, live, gives=word)
            with_ties, without = (chosen(compare(x, other, values, live), later, at) for x in ("ge", "gt"))
            return [chosen(compare("gt", places, splat(k, word), live), with_ties, without)]

        (at,) = repeat(length, count, splat(0, word))
        records = target.at(line, first * RECORD // dtype.size).operand(word)
        numbers = step.load(indices, minimum(line, indices.count - 1))
        for k, part in enumerate((values, numbers)):
            make("ScatterMixed", records, part.viewed(word), make("Adds", at, k, live, gives=word), live)

    repeat(choose(length > 0, source.count, 0), row)


def mrgsort(trace: Trace, dst: Tile, src: Tile, *, block_len: int) -> None:
    """It merges each four sorted runs of `block_len` elements."""
    _for_sorting("mrgsort", dst, src)
    target, source, records = dst.operand(), src.operand(), block_len * src.dtype.size // RECORD
    if block_len < 1 or block_len * src.dtype.size % BLOCK:
        raise refusal(f"the `block_len` of `pl.mrgsort` must fill whole blocks of {BLOCK} bytes")

    def merge(k: Any) -> None:
        runs = (source.moved((4 * k + j) * block_len) for j in range(4))
        issue("MrgSort", target.moved(4 * k * block_len), *runs, *[records] * 4, mode=[15])

    with holding("V", dst, src):
        repeat(src.valid_shape[1] // (4 * block_len), merge)


def mrgsort2(src0: Tile, src1: Tile, dst: Tile, tmp: Tile, *more: Tile, exhausted: bool = False) -> None:
    """The lists are merged in `tmp`, and `dst` takes as many of the first records as it has room for."""
    outside_functions("pl.mrgsort2")
    lists = [src0, src1, *more]
    if len(lists) > 4 or not all(isinstance(x, Tile) for x in (*lists, dst, tmp)):
        raise refusal("`pl.mrgsort2` takes two to four sorted tiles, a result and a scratch tile")
    if exhausted:
        raise unsupported("`pl.mrgsort2` with `exhausted=True` is not supported")
    _for_sorting("mrgsort2", *lists, dst, tmp)
    lengths = [x.valid_shape[1] * x.dtype.size // RECORD for x in lists]
    unused = 4 - len(lists)
    with holding("V", *lists, dst, tmp):
        operands = [x.operand() for x in (tmp, *lists, *[src0] * unused)]
        issue("MrgSort", *operands, *lengths, *[0] * unused, mode=[2 ** len(lists) - 1])
        issue("DataCopy", dst.operand(), tmp.operand(), 1, ceil_divide(dst.valid_shape[1], dst.c0), 0, 0)


CALLS = in_kernel("pl", transpose, gathermask, gather, gatherb, scatter, fillpad, histogram, sort32, mrgsort)
CALLS |= {"mrgsort2": mrgsort2}
