"""AutoSchedule: any schedule that it may choose is right, the ones that it does choose pay, and settings are obeyed."""

import random

import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, instructions, lowered, simulated
from ascend_loops import LoopCase, at_random
from harness import compiled, expect_reference_result
from shrinking import for_each
from test_stages import wrong_stages

import bevel
import bevel.language as T
from bevel.ir import ops
from bevel.passes.runner import lower
from bevel.runtime.insight import Lowering
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.machine import Pipe
from bevel.targets.ascend.pipeline import PIPELINES
from bevel.targets.ascend.schedule import auto_schedule, search, smt
from bevel.targets.ascend.schedule.costs import Costs
from bevel.targets.ascend.schedule.dependences import Dependences, Order
from bevel.targets.ascend.schedule.modulo import Buffer, Edge, Limit, Problem, Task
from bevel.targets.ascend.schedule.notes import schedule_notes
from bevel.targets.ascend.schedule.scheduled_ir import tasks_in
from bevel.targets.ascend.schedule.tasks import TaskGraph
from bevel.targets.ascend.simulator import programs


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(programs, "core_count", lambda *args: 1)


def lowering_of(attempt):
    records = []
    lower(attempt.source.kernel, PIPELINES[attempt.target], attempt.options, records.append)
    return Lowering(attempt.source.kernel, records, attempt.options)


def most_stages(attempt):
    return max(op.attrs.get("versions", 1) for op in lowering_of(attempt).record("insert_sync").after.body.walk())


def cycles(attempt, without=None):
    return simulated(lowered(attempt, without), attempt).cycles


def test_any_allowed_schedule_gives_the_interpreters_result(seeds, ascend_target, monkeypatch):
    monkeypatch.setattr(search, "trimmed", lambda problem, schedule, keeps_usual: schedule)
    monkeypatch.setattr(smt, "may_gain", lambda *args: False)

    @for_each(LoopCase, seeds[::8])
    def check(case):
        monkeypatch.setattr(search, "searched", at_random(case.seed))
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), ascend_target)


@triton.jit
def rescaled_sum(x, out, n, BLOCK: tl.constexpr, STAGES: tl.constexpr = None):
    total = 1.0
    for start in tl.range(0, n * BLOCK, BLOCK, num_stages=STAGES):
        total = tl.sum(tl.abs(tl.load(x + start + tl.arange(0, BLOCK))) / total)
    tl.store(out, total)


def summed(n=12, block=4096, **options):
    x, out, wanted = torch.randn(max(n, 1), block), torch.zeros(1), torch.ones(1)
    for row in x[:n]:
        wanted = row.abs().sum() / wanted
    attempt = attempt_of(lambda: rescaled_sum[(1,)](x, out, n, block, **options))
    torch.testing.assert_close(out, wanted, rtol=1e-4, atol=0)
    return attempt, out, wanted


def test_loads_start_ahead_of_a_scalar_read(ascend_target):
    attempt, *_ = summed()
    loops = [op for op in lowering_of(attempt).record("auto_schedule").after.body.walk() if "interval" in op.attrs]
    stages = {op.attrs.get("name", op.kind.name): x.stage for x in tasks_in(loops[-1].body) for op in x.statements}
    assert stages["DataCopyIn"] < stages["get"]
    assert cycles(attempt) < 0.75 * cycles(attempt, without="auto_schedule")


@pytest.mark.parametrize("n", [0, 2, 3])
def test_a_pipeline_may_be_longer_than_its_loop(n):
    summed(n)


def test_a_pipelined_loop_runs_after_every_pass():
    assert not wrong_stages(*summed(5))


def test_explain_gives_the_interval_its_bound_and_the_stages():
    notes = [note.text for note in schedule_notes(lowering_of(summed()[0]))]
    assert any("one iteration starts every" in x and "the bound is" in x and "pipeline of 2 stages" in x for x in notes)
    assert {"issued 1 iteration ahead", "3 in UB"} <= set(notes)


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_triton_s_num_stages_is_obeyed_and_a_loop_s_own_comes_first(stages):
    assert most_stages(summed(2, num_stages=stages)[0]) == stages
    assert most_stages(summed(2, STAGES=stages, num_stages=2)[0]) == max(stages, 1)


def test_num_stages_is_only_an_upper_bound():
    assert most_stages(summed(2, 16384, num_stages=7)[0]) <= 2


def test_multibuffer_false_turns_scheduling_off():
    assert lowering_of(summed(2, multibuffer=False)[0]).record("auto_schedule") is None


def doubled_rows(stages, **configs):
    @T.prim_func
    def main(x: T.Tensor((6, 1024), "float32"), out: T.Tensor((6, 1024), "float32")):
        with T.Kernel(1):
            for k in T.Pipelined(6, num_stages=stages):
                row = T.alloc_shared((1024,), "float32")
                T.copy(x[k, :], row)
                for i in T.Parallel(1024):
                    row[i] = row[i] * 2
                T.copy(row, out[k, :])

    x, out = torch.randn(2, 6, 1024)
    attempt = attempt_of(lambda: bevel.compile(main, pass_configs=configs)(x, out))
    assert torch.equal(out, 2 * x)
    return attempt


def test_the_tile_language_s_settings_are_obeyed():
    assert [most_stages(doubled_rows(stages)) for stages in (1, 2, 3, 4)] == [1, 2, 3, 4]
    assert most_stages(doubled_rows(3, **{"tl.enable_auto_schedule": False})) == 1


@triton.jit
def doubled_if_wanted(x, out, count, BLOCK: tl.constexpr):
    if tl.program_id(0) < count:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.exp(tl.load(x + at)))


def test_programs_overlap_inside_a_branch(ascend_target):
    x, out = torch.randn(2, 12, 4096)
    attempt = attempt_of(lambda: doubled_if_wanted[(13,)](x, out, 12, 4096))
    torch.testing.assert_close(out, x.exp())
    assert simulated(as_launched(attempt), attempt).busiest[1] > 0.85


@triton.jit
def five_loops(x, out, n):
    for k in tl.static_range(5):
        for row in range(n):
            at = (k * n + row) * 1024 + tl.arange(0, 1024)
            tl.store(out + at, tl.load(x + at) + k + 1)


def test_flags_that_run_short_share_an_id_and_no_loop_drains_the_pipes():
    x, out = torch.randn(2, 5, 3, 1024)
    kernel = as_launched(attempt_of(lambda: five_loops[(1,)](x, out, 3, num_stages=4)))
    assert torch.equal(out, x + torch.arange(5)[:, None, None] + 1)
    loops = [op for op in kernel.body.walk() if op.kind is ops.FOR and not op.body.holds(ops.FOR)]
    drains = [op for op in instructions(kernel, "PipeBarrier") if op.attrs["mode"] == ("ALL",)]
    assert not {op for loop in loops for op in loop.body.walk()}.intersection(drains)


@triton.jit
def scale_in_place(x, n, STEP: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, n * STEP, STEP):
        at = x + start + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) * 2)


def test_a_loop_in_place_loads_ahead_of_its_stores_unless_its_tiles_overlap(ascend_target):
    shares = []
    for step in (4096, 4088):
        x = torch.randn(12 * 4096)
        wanted = x.clone()
        for start in range(0, 12 * step, step):
            wanted[start : start + 4096] *= 2
        attempt = attempt_of(lambda: scale_in_place[(1,)](x, 12, step, 4096))
        assert torch.equal(x, wanted)
        shares.append(simulated(as_launched(attempt), attempt).busiest[1])
    assert shares[0] > 0.85 > 0.6 > shares[1]


@triton.jit
def chained(a, b, out, n):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(a + at)
    for k in range(n):
        x = tl.maximum(tl.dot(x, tl.load(b + k * 1024 + at)), 0).to(tl.float16)
    tl.store(out + at, x)


def test_a_load_of_an_input_is_free_of_the_flags_between_cores(ascend_target):
    a, b, out = torch.eye(32).half(), torch.eye(32).half().repeat(3, 1, 1), torch.zeros(32, 32).half()
    kernel = lowering_of(attempt_of(lambda: chained[(1,)](a, b, out, 3))).record("auto_schedule").before
    assert torch.equal(out, a)
    loops = [op for op in core_regions(kernel)[0].walk() if op.kind is ops.FOR and "independent" not in op.attrs]
    body, costs = loops[-1].body, Costs(kernel)
    graph = TaskGraph(body, {op: costs.of(op) for op in body.ops}, Dependences(kernel), True, True)
    crossing = {k for k, order in enumerate(graph.orders) if Order.CROSS_CORE in order}
    loads = {k for k, task in enumerate(graph.tasks) if Pipe.MTE2 in task.spans}
    held = {edge.second for edge in graph.edges if edge.first in crossing}
    assert crossing <= held
    assert loads & crossing and loads - crossing and held.isdisjoint(loads - crossing)


def random_problem(rng):
    """Chains of tasks on alternating pipes, each of which hands a buffer to the next."""
    pipes = [rng.choice([Pipe.MTE2, Pipe.V, Pipe.V, Pipe.S, Pipe.S, Pipe.MTE3]) for _ in range(10)]
    tasks = [Task(1, 4, {pipe: (0, 4 if pipe is Pipe.S else rng.randint(50, 400))}) for pipe in pipes]
    edges = [Edge(first := rng.randrange(max(k - 2, 0), k), k, 0, tasks[first].length) for k in range(1, 10)]
    buffers = [
        Buffer(rng.randint(1, 4), 3, 2, edge[:2], [Edge(edge.second, edge.first, 1, tasks[edge.second].length)], ())
        for edge in edges
    ]
    return Problem(tasks, edges, buffers, [Limit(8, range(9), frozenset(range(9)))], (), 16, 3)


def test_the_heuristic_and_z3_each_come_near_the_bound():
    rng, z3, ratios = random.Random(0), auto_schedule.solver(), []
    for _ in range(6):
        problem = random_problem(rng)
        plain = search.with_usual_counts(problem)
        schedules = plain, search.searched(problem), smt.Improver(z3)(problem, plain)
        assert all(map(problem.allows, schedules))
        assert schedules[2] == smt.Improver(z3)(problem, plain)
        ratios.append([problem.timing(x).interval / problem.bound for x in schedules])
    in_source_order, searched, solved = (sum(column) / len(column) for column in zip(*ratios))
    assert max(searched, solved) < 1.1 < 1.2 < in_source_order
