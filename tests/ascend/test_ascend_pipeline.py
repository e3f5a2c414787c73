"""What the Ascend passes promise: no needless flag, busy pipes, vector code, and clear refusals."""

import dataclasses
from collections import defaultdict, deque

import kernels
import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, instructions, lowered, simulated
from jobs import JOBS, Setting

import bevel
from bevel.ir import ops
from bevel.ir.rewrite import rewrite
from bevel.targets.ascend.emit.emitter import emit
from bevel.targets.ascend.ops import INSTRUCTION, REGISTER
from bevel.targets.ascend.schedule.masks import STATE_CHANGES
from bevel.targets.ascend.simulator import programs
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit

TINY = Setting("cpu", "tiny")
MOVES = ops.SELECT, ops.BITCAST


@pytest.fixture
def one_core(monkeypatch):
    """So that a few programs make a long run."""
    monkeypatch.setattr(programs, "core_count", lambda *args: 1)


def add(count=6, block=1024):
    x, y, out = (torch.randn(count * block - 5) for _ in range(3))
    return attempt_of(lambda: kernels.add[(count,)](x, y, out, len(x), block))


def softmax(rows=6, columns=300, has_nan=True, **options):
    x, out = torch.randn(rows, columns), torch.empty(rows, columns)
    x[1:4] = torch.nan if has_nan else 0  # a maximum skips NaN, which takes instructions of its own
    return attempt_of(lambda: kernels.softmax[(rows,)](x, out, columns, triton.next_power_of_2(columns), **options))


def gemm():
    a, b, c = torch.randn(70, 100).half(), torch.randn(100, 40).half(), torch.empty(70, 40).half()
    return attempt_of(lambda: kernels.matmul[(6,)](a, b, c, 70, 40, 100, 32, 32, 32))


def launches_of(attempt):
    """Between them, they take every path through the kernel."""
    if "K" not in attempt.names:
        return [attempt]
    return [attempt._replace(args=[*attempt.args[:5], k]) for k in (100, 64, 4, 0)]


def flag_pairs(kernel, launches):
    """Each holds the sets and the waits that meet when the kernel runs."""
    pending, groups, issue = defaultdict(deque), {}, CachingUnit.on_instruction

    def watch(unit, op):
        name = op.attrs["name"]
        if "Flag" in name and unit.core not in unit.group.cores[2:]:  # the second vector core does as the first
            place = () if "CrossCore" in name else (unit.core.kind, *op.attrs["mode"])
            pending[*place, int(unit[op.args[0]]), "Set" in name].append(op)
        issue(unit, op)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CachingUnit, "on_instruction", watch)
        for attempt in launches:
            simulated(kernel, attempt, CachingUnit)
    for (*flag, is_set), sets in list(pending.items()):
        for pair in zip(sets, pending[*flag, False], strict=True) if is_set else ():
            joined = frozenset(pair).union(*(groups.get(op, ()) for op in pair))
            groups |= dict.fromkeys(joined, joined)
    assert groups.keys() == {op for op in kernel.body.walk() if "Flag" in op.attrs.get("name", "")}
    return set(groups.values())


def is_objected_to(kernel, launches):
    try:
        for attempt in launches:
            simulated(kernel, attempt)
    except bevel.BevelError as error:
        return error.name in ("hazard", "deadlock", "flag-set-twice", "unfinished-work", "poison-reaches-gm")
    return False


def unpipelined_softmax():
    """A skipped stage repeats its flags, and those count as pairs of their own."""
    return softmax(num_stages=1)


@pytest.mark.parametrize("make", [add, unpipelined_softmax, gemm])
def test_every_flag_pair_and_barrier_is_needed(make, ascend_target, one_core):
    attempt = make()
    kernel, launches = dataclasses.replace(lowered(attempt), host=None), launches_of(attempt)  # it would refuse K = 0
    candidates = [*flag_pairs(kernel, launches), *({op} for op in instructions(kernel, "PipeBarrier"))]
    assert len(candidates) >= 5
    needless = [
        [(op.attrs["name"], op.attrs.get("mode"), op.loc and op.loc.line) for op in doomed]
        for doomed in candidates
        if not is_objected_to(rewrite(kernel, lambda r, op: [] if op in doomed else None), launches)
    ]
    assert not needless


def test_a_two_stage_add_has_few_flags():
    attempt = add()
    source = emit(lowered(attempt), "source", attempt.options)
    assert "parity" in source
    assert 0 < source.count("SetFlag<") <= 6
    assert 0 < source.count("WaitFlag<") <= 6


@pytest.mark.parametrize("make", [lambda: add(24, 4096), lambda: softmax(24, 4100, has_nan=False)])
def test_a_long_run_keeps_a_pipe_busy(make, ascend_target, one_core):
    attempt = make()
    assert simulated(as_launched(attempt), attempt).busiest[1] >= 0.85


def is_scalar_loop(op):
    kinds = {inner.kind for region in op.regions for inner in region.walk()}
    return op.kind is ops.FOR and ("reason" in op.attrs or kinds.isdisjoint([INSTRUCTION, REGISTER]))


@pytest.mark.parametrize("name", JOBS)
def test_the_jobs_have_no_scalar_float_loops(name, ascend_target):
    attempt = attempt_of(JOBS[name](TINY).launch)
    kernel = as_launched(attempt)
    on_lanes = [op for loop in kernel.body.walk() if is_scalar_loop(loop) for op in loop.regions[0].walk()]
    assert not [op for op in on_lanes if op.kind.elementwise and op.args[-1].dtype.is_float and op.kind not in MOVES]


def test_hoisting_shares_masks():
    attempt = attempt_of(JOBS["swiglu"](TINY).launch)
    unhoisted = lowered(attempt, without="hoist_masks")
    assert 3 * len(instructions(lowered(attempt), *STATE_CHANGES)) < len(instructions(unhoisted, *STATE_CHANGES))


@triton.jit
def wait_for_all(arrived):
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass


@triton.jit
def count_up(counter, limit):
    while tl.atomic_add(counter, 1) < limit:
        pass


def test_waiting_for_a_later_program_is_a_deadlock_and_a_long_loop_is_not():
    with pytest.raises(bevel.BevelError, match=r"(?s)deadlock.*while tl.atomic_add"):
        attempt_of(lambda: wait_for_all[(2,)](torch.zeros(1, dtype=torch.int32)))
    counter = torch.zeros(1, dtype=torch.int32)
    attempt_of(lambda: count_up[(1,)](counter, 300))
    assert counter.item() == 301
