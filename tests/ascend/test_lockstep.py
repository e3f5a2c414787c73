"""Cores that run together give what they give one by one: the same bytes, the same estimate, and the same fault."""

import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, simulated

from bevel.errors import BevelError
from bevel.targets.ascend.simulator import lockstep
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit

PROGRAMS = 23


@triton.jit
def normalise(x, out, lengths, step):
    """Each program has a scalar of its own, and may have its own length."""
    row, i = tl.program_id(0), tl.arange(0, 128)
    inside = i < tl.load(lengths + row)
    y = tl.load(x + row * 128 + i, mask=inside, other=0) + (i + row)
    y = tl.where(y > tl.max(y) / 2, y / tl.sum(y), -y)
    tl.store(out + row * step + i, y, mask=inside)


@triton.jit
def turn_chosen_tiles(x, out, lengths, step):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    tile = tl.load(x + tl.load(lengths + tl.program_id(0)) * 7 % 23 * 128 + i * 16 + j)
    tile = (tile - tl.min(tile, 1)[:, None]).to(tl.float16)
    tl.store(out + tl.program_id(0) * step + j * 8 + i, tile)


@triton.jit
def add_to_earlier_rows(x, out, lengths, step):
    """Each reads what the one before it wrote. With a step of 0, they all update one row."""
    row, i = tl.program_id(0), tl.arange(0, 128)
    tl.store(out + (row + 1) * step + i, tl.load(out + row * step + i) + tl.load(x + row * 128 + i))


@triton.jit
def square_and_scale(x, out, lengths, step):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    tile = tl.load(x + tl.program_id(0) * 128 + i * 8 + j, mask=j < 8, other=0).to(tl.float16)
    tl.store(out + tl.program_id(0) * step + i * 8 + j, tl.dot(tile, tile) * tl.program_id(0), mask=j < 8)


def outcome(kernel, attempt, unit):
    out = attempt.args[1].fill_(1)
    try:
        found = simulated(kernel, attempt, unit)
    except BevelError as error:
        found = str(error)
    return found, out.tolist()


@pytest.fixture
def ran_together(monkeypatch):
    """How many cores did, in each run that was not taken back."""
    counts, run = [], lockstep.Lockstep.run

    def counting(self, first):
        unit = run(self, first)
        counts.extend([unit.cores] if unit else [])
        return unit

    monkeypatch.setattr("bevel.targets.ascend.simulator.programs.core_count", lambda kernel, programs: 12)
    monkeypatch.setattr(lockstep.Lockstep, "run", counting)
    return counts


SAME, EACH_ITS_OWN = [100] * PROGRAMS, list(range(60, 60 + PROGRAMS))
LAUNCHES = {  # the lengths, the step, and the cores that keep together
    normalise: [
        (SAME, 128, [10]),
        ([*SAME[:17], 99, *SAME[18:]], 128, [5, 4]),  # core 5 parts from the others in its second program
        (EACH_ITS_OWN, 128, []),
        (SAME, 64, []),  # their stores overlap
        (SAME, 256, []),  # the later ones leave the tensor
    ],
    turn_chosen_tiles: [(EACH_ITS_OWN, 128, [10])],
    square_and_scale: [(SAME, 128, [10]), (SAME, 64, [])],
    add_to_earlier_rows: [(SAME, 128, []), (SAME, 0, [])],
}


@pytest.mark.parametrize("function", LAUNCHES, ids=lambda x: x.__name__)
def test_it_makes_no_difference(function, ascend_target, ran_together):
    x, out = torch.randn(PROGRAMS, 128, generator=torch.Generator().manual_seed(0)), torch.ones(24 * 128)
    lengths = torch.tensor(SAME, dtype=torch.int32)
    attempt = attempt_of(lambda: function[(PROGRAMS,)](x, out, lengths, 128))
    kernel = as_launched(attempt)
    for given, step, together in LAUNCHES[function]:
        launch = attempt._replace(args=[x, out, torch.tensor(given, dtype=torch.int32), step])
        ran_together.clear()
        assert outcome(kernel, launch, None) == outcome(kernel, launch, CachingUnit)
        assert ran_together == together


def test_a_lost_update_is_found_between_two_runs(ascend_target, ran_together):
    @triton.jit
    def kernel(out):
        place = out + tl.program_id(0) % 6 * 64 + tl.arange(0, 64)
        y = tl.load(place)
        if tl.program_id(0) >= 6:
            y = tl.exp(y)
        tl.store(place, y + 1)

    with pytest.raises(BevelError, match="core 6 reads and writes back bytes that core 0 writes too"):
        kernel[(12,)](torch.zeros(6 * 64))
    assert ran_together == [6, 6]
