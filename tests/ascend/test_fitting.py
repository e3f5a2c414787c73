"""Tiles of any size run on Ascend: trimmed to their live lanes, in strips, or spilled."""

import dataclasses

import kernels
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of
from generator import Case
from harness import compiled, expect_reference_result, interpreted_after, use_target
from hypothesis import assume
from shrinking import for_each

import bevel
import bevel.language as T
from bevel.ir.types import F64
from bevel.passes.runner import lower
from bevel.targets.ascend.cube.share_rows import share_rows
from bevel.targets.ascend.fit.spill import spill_buffers
from bevel.targets.ascend.fit.strip_mine import rounds, strip_mine
from bevel.targets.ascend.fit.trim import trim_buffers
from bevel.targets.ascend.machine import CHIPS
from bevel.targets.ascend.pipeline import PIPELINES
from bevel.targets.ascend.simulator import programs


class LargeCase(Case):
    shapes = (1024,), (600,), (32, 32), (48, 24), (4, 256), (200, 4), (2, 16, 32), (48, 48), (33, 16)
    slab, margin = 12288, 4096

    def __init__(self, seed, choices=None):
        super().__init__(seed, choices)
        assume(self.dtype is not F64)


def with_small_ub(monkeypatch, target, size):
    spaces = CHIPS[target].spaces
    monkeypatch.setitem(spaces, "ub", dataclasses.replace(spaces["ub"], bytes=size))


def test_generated_kernels_agree_with_the_interpreter_in_a_small_ub(seeds, monkeypatch):
    @for_each(LargeCase, seeds[3::11])
    def check(case):
        target = use_target([*CHIPS][case.seed % 2], monkeypatch)
        with_small_ub(monkeypatch, target, (12 + case.seed % 3 * 6) * 1024)
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), target)


def test_each_pass_keeps_the_result(seeds, monkeypatch):
    steps = PIPELINES["ascend-a2"]

    @for_each(LargeCase, seeds[1::10])
    def check(case):
        with_small_ub(monkeypatch, "ascend-a2", 8192)
        last = steps.index((trim_buffers, strip_mine, spill_buffers)[case.seed // 10 % 3])
        own = [x for x in steps[: last + 1] if x is not share_rows]  # the interpreter has one core
        expect_reference_result(case, lambda args: interpreted_after(case.kernel, own, case.grid, args), own[-1].name)


def homes_of(attempt):
    """What became of the tiles that pass from loop to loop."""
    steps = PIPELINES[attempt.target]
    before = lower(attempt.source.kernel, steps[: steps.index(strip_mine)], attempt.options)
    homes = [x.homes for x in rounds(before, attempt.options)]
    return {choice.home for x in homes for choice in x.choices.values()} | {"spilled" for x in homes if x.spilled}


def softmax(columns, in_place=False):
    x = torch.randn(2, columns, generator=torch.Generator().manual_seed(0))
    want, out = x.softmax(1), x if in_place else torch.zeros_like(x)
    attempt = attempt_of(lambda: kernels.softmax[(2,)](x, out, columns, triton.next_power_of_2(columns)))
    torch.testing.assert_close(out, want)
    return attempt


def test_a_row_takes_the_room_of_its_live_lanes():
    assert "strip" not in as_launched(short := softmax(17_000)).attrs
    assert not short.options.refuted
    assert softmax(32_000).options.refuted == {"short-rows"}


def test_a_long_row_is_loaded_again_unless_the_kernel_writes_it():
    assert "loaded again" in homes_of(softmax(70_001))
    assert homes_of(softmax(70_001, in_place=True)) == {"spilled"}


@pytest.mark.parametrize("shift", [0, 5, -5, 40_000])
def test_a_tile_is_read_whole_before_it_is_written(shift):
    memory, y = torch.arange(140_000.0), torch.ones(60_000)
    x, out, want = memory[10:60_010], memory[10 + shift : 60_010 + shift], memory[10:60_010] + 1
    attempt = attempt_of(lambda: kernels.add[(1,)](x, y, out, len(x), 65_536))
    assert torch.equal(out, want)
    assert ("tiles-apart" in attempt.options.refuted) == bool(shift)


@triton.jit
def carried(x, scans, peaks, R: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr):
    at = tl.arange(0, R)[:, None] * C + tl.arange(0, C)[None, :]
    tile = tl.load(x + at)
    tl.store(scans + at, tl.cumsum(tile, AXIS) - tl.cumsum(tile, AXIS, reverse=True))
    tl.store(peaks + tl.arange(0, R if AXIS else C), tl.argmax(tile, AXIS))


@pytest.mark.parametrize(("shape", "axis"), [((1, 4096), 1), ((256, 16), 0)])
def test_scans_and_custom_reductions_carry_from_strip_to_strip(ascend_target, monkeypatch, shape, axis):
    with_small_ub(monkeypatch, ascend_target, 24 * 1024)
    x = torch.randint(-50, 50, shape, generator=torch.Generator().manual_seed(0)).float()
    scans, peaks = torch.zeros(shape), torch.zeros(shape[1 - axis], dtype=torch.int32)
    carried[(1,)](x, scans, peaks, *shape, axis)
    assert torch.equal(scans, x.cumsum(axis) - x.flip(axis).cumsum(axis).flip(axis))
    assert torch.equal(peaks.long(), x.argmax(axis))


@triton.jit
def column_sums(x, out, rows, columns, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.load(x + row * columns + j, j < columns, 0)
        total, squares = total + values, squares + values * values
    tl.store(out + tl.program_id(0) * columns + j, total * squares, j < columns)


def test_spilled_accumulators_are_safe_from_the_next_program(ascend_target, monkeypatch):
    monkeypatch.setattr(programs, "core_count", lambda *args: 1)
    x, out = torch.randint(3, (4, 50_001)).float(), torch.zeros(2, 50_001)
    assert as_launched(attempt_of(lambda: column_sums[(2,)](x, out, 4, 50_001, 65_536))).attrs["scratch"]
    assert torch.equal(out, x.view(2, 2, -1).sum(0) * x.square().view(2, 2, -1).sum(0))


def test_a_tile_language_buffer_with_any_indices_is_spilled(ascend_target, monkeypatch):
    with_small_ub(monkeypatch, ascend_target, 12 * 1024)

    @T.prim_func
    def main(x: T.Tensor((5000,), "int32"), out: T.Tensor((100,), "int32")):
        with T.Kernel(1):
            table = T.alloc_shared((5000,), "int32")
            T.copy(x, table)
            for i in T.Parallel(100):
                table[i * 50] += 1
            for i in T.Parallel(100):
                out[i] = table[table[i]]

    x = np.random.default_rng(0).integers(0, 100, 5000, np.int32) * 49
    want = x + (np.arange(5000) % 50 == 0)
    np.testing.assert_array_equal(bevel.compile(main, out_idx=-1)(x), want[want[:100]])


def test_without_strip_mining_the_buffers_are_listed(monkeypatch):
    monkeypatch.setenv("BEVEL_DISABLE_PASSES", "strip_mine")
    with pytest.raises(bevel.BevelError, match=r"(?s)out-of-ub-memory.*524,288 +1 +\d+"):
        softmax(70_001)
