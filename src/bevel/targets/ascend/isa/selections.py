"""Vector instructions that make or use a tensor of bits, or that move elements between lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa import control
from bevel.targets.ascend.isa.lanes import COUNTER_PENALTY, Active, check_strides, counted
from bevel.targets.ascend.isa.numbers import COMPARISONS, blended
from bevel.targets.ascend.isa.table import (
    BYTE,
    constant,
    declare,
    elements,
    lanes_at,
    of_type,
    placed,
    types_on,
    within,
)
from bevel.targets.ascend.isa.vector import ADD_COST, FILL_COST, FLOATS, MOVED, SELECT_COST, on_chip
from bevel.targets.ascend.machine import BLOCK, BLOCKS, MAX_REPEATS, REPEAT, Pipe
from bevel.targets.ascend.simulator.core import ALL_LANES, Core
from bevel.targets.ascend.simulator.memory import Lanes, Tensor, alike

DENSE = (1, 1, 1, BLOCKS, BLOCKS, BLOCKS)
_GATHERED_PER_CYCLE = 5  # elements, of either size
_GATHER_COST = SELECT_COST._replace(cycles=REPEAT / 4 / _GATHERED_PER_CYCLE)


def _in_normal_mode(core: Core, name: str) -> None:
    if core.counts_lanes:
        raise core.fault("wrong-mask-mode", f"`{name}` needs Normal mode", "call SetMaskNorm first")


def _scalar_side(core: Core, name: str, operand: Tensor | float, like: Tensor) -> list[tuple[Array, Array]]:
    """Its value and its poison, if it is a scalar."""
    if isinstance(operand, Tensor):
        return []
    return [(constant(core, name, operand, like.dtype), np.zeros((), f"u{like.dtype.itemsize}"))]


def compare(
    core: Core,
    bits: Tensor,
    a: Tensor,
    b: Tensor | float,
    repeat: int,
    strides: Sequence[int],
    test: str,
    mask: int = ALL_LANES,
) -> None:
    """It compares whole repeats. A lane that `mask` leaves out gives 0."""
    tensors = [a, b] if isinstance(b, Tensor) else [a]
    of_type(
        core, f"Compare {test}", types_on(core.chip, "Compare", FLOATS + elements("int32") * (test == "EQ")), *tensors
    )
    placed(core, "Compare", bits, "ub")
    check_strides(core, "Compare", strides)
    width, scalar = REPEAT // a.dtype.itemsize, _scalar_side(core, "Compare", b, a)
    active = Active(core, "Compare", width, repeat, repeat * width)
    if not repeat:
        return
    sources = [active.lanes(x, strides[1 + k], strides[4 + k]) for k, x in enumerate(tensors)]
    target = lanes_at(core, "Compare", bits._replace(dtype=BYTE), active.count // 8)
    is_ordered = test == "NE" and not core.chip.has_registers  # an A2 gives 0 if a side is NaN
    holds = (lambda x, y: (x < y) | (x > y)) if is_ordered else COMPARISONS[test]
    enabled = np.tile(np.frombuffer((mask.to_bytes(16, "little") * 2)[: width // 8], np.uint8), repeat)

    def effect() -> None:
        sides = [(x.read(), x.poison()) for x in sources] + scalar
        answers = [holds(sides[0][0], sides[1][0])]
        answers += [] if all(map(Lanes.is_defined, sources)) else [(sides[0][1] | sides[1][1]) != 0]
        target.write(*[np.packbits(x, -1, "little") & enabled for x in answers])

    active.issue(sources, target, effect)


@declare("Compare", Pipe.V, "wrri", "Compare({0}, {1}, {2}, CMPMODE::{mode[0]}, {3})", ADD_COST)
def compare_counted(core: Core, bits: Tensor, a: Tensor, b: Tensor | float, count: int, test: str) -> None:
    """What is left over after whole repeats is not compared."""
    within(core, "Compare", 2**32 - 1, count=count)
    compare(core, bits, a, b, count * a.dtype.itemsize // REPEAT, DENSE, test)


@declare("Compares", Pipe.V, "rwei", "Compares({1}, {0}, {2}, CMPMODE::{mode[0]}, {3})", ADD_COST)
def compare_with_scalar(core: Core, a: Tensor, bits: Tensor, scalar: float, count: int, test: str) -> None:
    """Its source comes first, since that gives the scalar its type."""
    compare_counted(core, bits, a, scalar, count, test)


def select(
    core: Core, dst: Tensor, bits: Tensor, a: Tensor, b: Tensor | float, repeat: int, strides: Sequence[int], mode: int
) -> None:
    """In mode 0, every repeat reads the first repeat's bits."""
    tensors = [dst, a, b] if isinstance(b, Tensor) else [dst, a]
    of_type(core, "Select", types_on(core.chip, "Select", FLOATS), *tensors)
    placed(core, "Select", bits, "ub")
    if isinstance(b, Tensor) == (mode == 1):
        raise core.fault("bad-argument", "`Select` takes a scalar in VSEL_TENSOR_SCALAR_MODE, and a tensor otherwise")
    check_strides(core, "Select", strides)
    scalar = _scalar_side(core, "Select", b, a)
    active = Active.of(core, "Select", REPEAT // dst.dtype.itemsize, repeat)
    if not active.count:
        return
    target, *sources = (active.lanes(x, strides[k], strides[3 + k]) for k, x in enumerate(tensors))
    for source in sources:
        active.check_overlap(target, source)
    numbers = active.numbered() if mode else active.numbered() % active.width
    chooser = lanes_at(core, "Select", bits._replace(dtype=BYTE), int(numbers.max()) // 8 + 1)

    picked = slice(active.count) if mode and active.numbers is None else numbers

    def effect() -> None:
        is_first = np.unpackbits(chooser.read(), -1, bitorder="little")[..., picked]
        values = blended(is_first, *[x.read() for x in sources], *[x for x, _ in scalar])
        if chooser.is_defined() and all(map(Lanes.is_defined, sources)):
            return target.write(values)
        poison = blended(is_first, *[x.poison() for x in sources], *[x for _, x in scalar])
        return target.write(values, (poison | np.unpackbits(chooser.poison(), -1, bitorder="little")[..., picked]) != 0)

    active.issue([chooser, *sources], target, effect, COUNTER_PENALTY * core.counts_lanes)


@declare("Select", Pipe.V, "wrrri", "Select({0}, {1}, {2}, {3}, SELMODE::VSEL_TENSOR_TENSOR_MODE, {4})", SELECT_COST)
def select_counted(core: Core, dst: Tensor, bits: Tensor, a: Tensor, b: Tensor, count: int) -> None:
    counted(core, count, lambda: select(core, dst, bits, a, b, 1, DENSE, 2))


@declare("Brcb", Pipe.V, "wriii", "Brcb({0}, {1}, {2}, BrcbRepeatParams({3}, {4}))", FILL_COST)
def brcb(core: Core, dst: Tensor, src: Tensor, repeat: int, block_stride: int, repeat_stride: int) -> None:
    """Each repeat fills eight blocks, each with one element. It has no mask."""
    of_type(core, "Brcb", types_on(core.chip, "Brcb", MOVED), dst, src)
    placed(core, "Brcb", src, "ub")
    within(core, "Brcb", MAX_REPEATS, repeat_count=repeat)
    within(core, "Brcb", 4095, 1, block_stride=block_stride)
    within(core, "Brcb", 4095, repeat_stride=repeat_stride)
    _in_normal_mode(core, "Brcb")
    control.reset_mask(core)
    each = BLOCK // dst.dtype.itemsize
    active = Active(core, "Brcb", BLOCKS * each, repeat, repeat * BLOCKS * each)
    if repeat:
        target = active.lanes(dst, block_stride, repeat_stride)
        source = lanes_at(core, "Brcb", src, active.numbered() // each)
        active.check_overlap(target, source)
        active.issue(
            [source], target, lambda: target.write(source.read(), None if source.is_defined() else source.poison())
        )


def gather(
    core: Core,
    dst: Tensor,
    src: Tensor,
    src_offset: Tensor,
    src_base_addr: int,
    repeat_times: int,
    dst_rep_stride: int = BLOCKS,
) -> None:
    """The offsets are in bytes. Which elements it reads is known only when it runs, so it claims all of `src`."""
    of_type(core, "Gather", types_on(core.chip, "Gather", MOVED), dst, src)
    of_type(core, "Gather", elements("uint32"), src_offset)
    for tensor in (src, src_offset):
        placed(core, "Gather", tensor, "ub")
    within(core, "Gather", 2**32 - 1, base_address=src_base_addr)
    within(core, "Gather", 65_535, repeat_stride=dst_rep_stride)
    size, loc = dst.dtype.itemsize, core.loc
    active = Active.of(core, "Gather", REPEAT // size, repeat_times)
    if not active.count:
        return
    target, indices = active.lanes(dst, 1, dst_rep_stride), lanes_at(core, "Gather", src_offset, active.numbered())
    whole = lanes_at(core, "Gather", src, max((src.bounds[1] - src.address) // size, 1))

    def effect() -> None:
        unknown, known = indices.poison(), indices.read() & ~indices.poison()
        core.loc, at = loc, (alike(known) if indices.lead else known).astype(np.int64) + src_base_addr
        if (unknown % size).any() or (unknown >> src.bounds[1].bit_length()).any():  # an And may have bounded it
            raise core.fault("out-of-range", "nothing has defined an offset of `Gather`, so it may point anywhere")
        if (at % size).any():
            raise core.fault("misaligned", f"an offset of `Gather` is not a multiple of {size}")
        source = lanes_at(core, "Gather", src, at // size)
        active.check_overlap(target, source)
        target.write(source.read(), np.where(unknown != 0, ~source.poison().dtype.type(0), source.poison()))

    active.issue([whole, indices], target, effect, active.repeats * _GATHER_COST.cycles * (size == 2))


@declare("Gather", Pipe.V, "wrrii", "Gather({0}, {1}, {2}, {3}, {4})", _GATHER_COST)
def gather_counted(core: Core, dst: Tensor, src: Tensor, src_offset: Tensor, src_base_addr: int, count: int) -> None:
    """Unlike other count forms, it works in Normal mode, and leaves its last mask behind."""
    width = REPEAT // dst.dtype.itemsize
    within(core, "Gather", MAX_REPEATS * width, count=count)
    _in_normal_mode(core, "Gather")
    counted(core, count, lambda: gather(core, dst, src, src_offset, src_base_addr, 1, BLOCKS))
    control.set_vector_mask(core, count % width or width, "NORMAL")


STRIDED_PATTERNS = {(2, 0): 1, (2, 1): 2, (4, 0): 3, (4, 1): 4, (4, 2): 5, (4, 3): 6}  # by a step and the first element


def _gather_mask_text(pattern: str, repeats: str, stride: str) -> str:
    """The call leaves its count in the mask register, so this puts the default back."""
    call = f"GatherMask({{0}}, {{1}}, {pattern}, true, {{3}}, GatherMaskParams(1, {repeats}, {stride}, 0), kept)"
    return "{{ uint64_t kept; " + call + "; ResetMask(); }}"


def _gather_mask_lanes(core: Core, dst: Tensor, src: Tensor, count: int, repeat: int) -> Active:
    """Each repeat reads `count` elements, and those that a pattern picks follow one another in `dst`."""
    of_type(core, "GatherMask", MOVED, dst, src)
    placed(core, "GatherMask", dst, "ub")
    within(core, "GatherMask", 2**32 - 1, 1, count=count)
    control.set_mask_norm(core)
    control.reset_mask(core)
    core.scalar_cycles += 5
    return Active(core, "GatherMask", count, repeat, repeat * count)


def _issue_gather_mask(active: Active, reads: Sequence[Lanes], target: Lanes, effect: Callable[[], None]) -> None:
    active.check_overlap(target, reads[0])
    repeats = active.repeats * -(-active.width * target.dtype.itemsize // REPEAT)
    active._replace(repeats=repeats).issue(reads, target, effect)


@declare("GatherMask", Pipe.V, "wriiii", _gather_mask_text("(uint8_t){2}", "{4}", "{5}"), SELECT_COST)
def gather_mask(core: Core, dst: Tensor, src: Tensor, pattern: int, count: int, repeat: int, stride: int) -> None:
    active = _gather_mask_lanes(core, dst, src, count, repeat)
    within(core, "GatherMask", max(STRIDED_PATTERNS.values()), 1, pattern=pattern)
    within(core, "GatherMask", 65_535, repeat_count=repeat, repeat_stride=stride)
    if repeat:
        (step, first), source = list(STRIDED_PATTERNS)[pattern - 1], active.lanes(src, 1, stride)
        picked = (np.arange(repeat)[:, None] * count + np.arange(first, count, step)).ravel()
        target = lanes_at(core, "GatherMask", dst, len(picked))
        _issue_gather_mask(
            active, [source], target, lambda: target.write(source.read()[..., picked], source.poison()[..., picked])
        )


@declare("GatherMaskBy", Pipe.V, "wrri", _gather_mask_text("{2}", "1", "0"), SELECT_COST)
def gather_mask_by_bits(core: Core, dst: Tensor, src: Tensor, bits: Tensor, count: int) -> None:
    """How many it writes is known only when it runs, so it claims room for all, and leaves the rest undefined."""
    active = _gather_mask_lanes(core, dst, src, count, 1)
    of_type(core, "GatherMask", [np.dtype(f"u{src.dtype.itemsize}")], bits)
    placed(core, "GatherMask", bits, "ub")
    source, target = active.lanes(src, 1, 0), lanes_at(core, "GatherMask", dst, count)
    pattern = lanes_at(core, "GatherMask", bits._replace(dtype=BYTE), -(-count // 8))

    def effect() -> None:
        is_kept, is_unknown = (
            np.unpackbits(x, count=count, bitorder="little") != 0 for x in (pattern.read(), pattern.poison())
        )
        order = np.argsort(~is_kept, kind="stable")
        target.write(source.read()[order], (source.poison()[order] != 0) | ~is_kept[order] | is_unknown.any())

    _issue_gather_mask(active, [source, pattern], target, effect)


@declare("CreateVecIndex", Pipe.V, "wei", "CreateVecIndex({0}, {1}, {2})", FILL_COST)
def create_vec_index(core: Core, dst: Tensor, first_value: float, count: int) -> None:
    of_type(core, "CreateVecIndex", types_on(core.chip, "CreateVecIndex", elements("int16 int32 half float")), dst)
    within(core, "CreateVecIndex", 2**32 - 1, count=count)
    width, start = REPEAT // dst.dtype.itemsize, constant(core, "CreateVecIndex", first_value, dst.dtype)
    active = Active(core, "CreateVecIndex", width, -(-count // width), count)
    if count:
        target = active.lanes(dst, 1, BLOCKS)
        values = on_chip(core, "Adds", lambda x: x + np.arange(count), dst.dtype)(start).astype(dst.dtype)
        active.issue((), target, lambda: target.write(values))
