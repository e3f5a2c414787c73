"""Faults that leave Bevel's own result right, or nearly. A kernel's `# fault:` marks say what is expected where."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from test_findings import found, marks, verdict

import bevel
import bevel.language as T
from bevel.tools.check import engines, promises


def origins(kernel, grid, *args, **options):
    """The lines at which the faults begin."""
    return {(x.kind, x.related[0].location.line) for x in found(lambda: kernel[grid](*args, **options))}


@triton.jit
def divisions(x, d, out, n):
    i = tl.arange(0, 8)
    v, by = tl.load(x + i), tl.load(d + i, mask=i < n, other=0)
    tl.store(out + i, v // by, mask=i < n)
    tl.store(out + i, tl.where(by != 0, v % by, 0) + v // tl.maximum(by, 1))
    tl.store(out + i, v // by)  # fault: division-by-zero
    tl.load(x + i % (n - 5))  # fault: division-by-zero


def test_a_division_by_zero_counts_where_it_matters(engine):
    args = *torch.ones(3, 8, dtype=torch.int32), 5
    assert verdict(divisions, (1,), *args) == marks(divisions)


@triton.jit
def overflows(x, given, out, half):
    i = tl.arange(0, 4)
    v, causal = tl.load(x + i), i < 2
    tl.store(out + i, tl.sigmoid(-v) + tl.where(causal, 0.0, -float("inf")))
    tl.store(out + i, tl.where(v < 1, tl.exp(v), 0.0) + tl.load(given + i) * 0)
    big = tl.exp(v)  # fault: non-finite
    tl.store(out, tl.sum(big * causal))
    hidden = tl.where(i > 9, v, -float("inf"))
    weights = hidden - tl.max(hidden)  # fault: non-finite
    tl.debug_barrier()
    tl.store(out + i, tl.exp(weights))
    narrow = (v * v).to(tl.float16)  # fault: non-finite
    tl.store(half + i, narrow)


def test_the_first_op_to_leave_the_finite_numbers_is_named(engine):
    x, given = torch.tensor([0, 1, 2, 300.0]), torch.tensor([1, torch.inf, torch.nan, 0])
    assert origins(overflows, (1,), x, given, torch.ones(4), torch.ones(4).half()) == marks(overflows)


@triton.jit
def hints(x, n, first):
    i = first + tl.arange(0, 16)
    tl.assume(n > 0)
    rows = x + 8 * tl.arange(0, 2)[:, None] + tl.arange(0, 4)[None, :]
    tl.load(tl.multiple_of(rows, [16, 16]))
    tl.load(x + tl.max_constancy(i // 4, 4) + tl.multiple_of(first, 8))
    tl.assume(n % 16 == 0)  # fault: false-hint
    tl.load(x + tl.max_contiguous(i % n, 16))  # fault: false-hint
    tl.load(x + tl.multiple_of(n, 8))  # fault: false-hint
    tl.load(tl.multiple_of(rows + n % 4, [16, 16]))  # fault: false-hint


def test_hints_are_tested(engine):
    assert verdict(hints, (1,), torch.ones(64), 21, 8) == marks(hints)
    assert verdict(hints, (1,), torch.ones(64), 32, 8) == set()


def test_runs_are_judged_as_by_enumeration():
    for tile in np.random.default_rng(0).choice([0, 1, 1, 1, 5], (200, 8)).cumsum(1):
        for claim, step in (("max_contiguous", 1), ("max_constancy", 0)):
            holds = all(list(part) == [part[0] + step * k for k in range(2)] for part in tile.reshape(4, 2))
            assert promises.broken_at(claim, [2], tile, 1).any() != holds


def test_assertions_are_on():
    @triton.jit
    def positive(x):
        tl.device_assert(tl.load(x) > 0, "not positive")

    positive[(1,)](torch.zeros(1))
    with pytest.raises(bevel.BevelError, match="not positive"), bevel.checking():
        positive[(1,)](torch.zeros(1))


@triton.jit
def meetings(a, b, c, d, out):
    i = tl.arange(0, 64)
    tl.store(a + i, tl.load(a + i) + 1)
    tl.store(out + i, tl.load(a + 63 - i))  # fault: missing-barrier
    tl.store(b + i, i)
    tl.debug_barrier()
    turned = tl.load(b + 63 - i)
    tl.store(b + i, turned)  # fault: missing-barrier
    tl.store(c + i, tl.sum(tl.load(c + 63 - i)) + 1)
    tl.store(d + i, 1)
    tl.store(d + 9, 2)  # fault: missing-barrier


def test_lanes_that_meet_in_memory_need_a_barrier(engine):
    assert verdict(meetings, (1,), *torch.zeros(5, 64, dtype=torch.int32)) == marks(meetings)
    assert found(lambda: meetings[(1,)](*torch.zeros(5, 64, dtype=torch.int32), num_warps=1)) == []


@triton.jit
def hand_over(parts, counter, out, SEM: tl.constexpr, SCOPE: tl.constexpr, BARRIER: tl.constexpr):
    i = tl.arange(0, 4)
    tl.store(parts + 4 * tl.program_id(0) + i, 1)
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=SEM, scope=SCOPE) == 1:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))


@pytest.mark.parametrize(
    ("sem", "scope", "barrier", "kinds"),
    [
        ("acq_rel", "gpu", True, set()),
        ("acq_rel", "sys", False, {"missing-barrier"}),
        ("release", "gpu", True, {"race"}),
        ("acquire", "gpu", True, {"race"}),
        ("acq_rel", "cta", True, {"race"}),
    ],
)
def test_only_strong_enough_atomics_order_programs(sem, scope, barrier, kinds):
    args = *torch.zeros(3, 8, dtype=torch.int32), sem, scope, barrier
    assert {kind for kind, _ in verdict(hand_over, (2,), *args)} == kinds


@triton.jit
def counts(keys, bins, flags, total):
    key = tl.load(keys + tl.arange(0, 8))
    tl.store(flags + key, 1)
    tl.atomic_add(total + key, 1, scope="cta")
    tl.store(bins + key, tl.load(bins + key) + 1)  # fault: race


def test_lanes_that_add_to_one_element_lose_counts():
    keys, rest = torch.arange(8) // 2, torch.zeros(3, 4, dtype=torch.int32)
    assert {x for x in verdict(counts, (1,), keys, *rest) if x[0] == "race"} == marks(counts)
    assert len(verdict(counts, (2,), torch.arange(8), *torch.zeros(3, 8, dtype=torch.int32))) == 2


def threads(Keys, Scratch, Out):
    Keys: T.Tensor((64,), "int32")
    Scratch: T.Tensor((2, 64), "int32")
    Out: T.Tensor((2, 64), "int32")
    with T.Kernel(1, threads=64):
        bins, tx = T.alloc_shared((64,), "int32"), T.get_thread_binding()
        T.clear(bins)
        bins[Keys[tx]] += 1  # fault: race
        T.sync_threads()
        T.assume(Keys[0] == 0)
        T.assume(Keys[1] == 1)  # fault: false-hint
        Scratch[0, tx] = bins[tx]
        T.sync_threads()
        for i in T.Parallel(64):
            Scratch[1, i] = Scratch[0, 63 - i] + 1
        for i in T.Parallel(64):
            Out[1, i] = Scratch[1, 63 - i]  # fault: missing-barrier


def test_threads_of_the_tile_language():
    findings = found(lambda: bevel.jit(threads)(np.arange(64, dtype=np.int32) // 2, *np.zeros((2, 2, 64), np.int32)))
    assert {(x.kind, x.location.line) for x in findings} == marks(threads)


@triton.jit
def through_table(table, out, n, STEPS: tl.constexpr):
    i = tl.arange(0, 8)
    at = (tl.load(table + tl.arange(0, 2)) + 4).to(out.dtype)[:, None] + i[None, :]
    for _ in range(STEPS):
        tl.store(out + i, tl.sum(tl.load(at, mask=i[None, :] < n, other=0), 0))  # fault: out-of-bounds
        at += 8


def test_a_pointer_from_a_table_keeps_to_its_allocation(engine):
    rows, out, foreign = [torch.ones(17), torch.ones(14)], torch.zeros(8), np.ones(64, np.float32)

    def launch(n, other):
        through_table[(1,)](torch.tensor([rows[0].data_ptr(), other()]), out, n, 2)

    assert found(lambda: launch(5, rows[1].data_ptr)) == []
    assert [x.count for x in found(lambda: launch(7, rows[1].data_ptr))] == [2]
    with bevel.checking() as checker:
        launch(8, lambda: foreign.ctypes.data)
    assert "not checked: pointers from tables into allocations that are not known, in `through_table`" in str(checker)


@triton.jit
def scale(x, out, row, column, W: tl.constexpr):
    i, j = tl.program_id(0), tl.arange(0, W)
    tl.store(out + i * W + j, 2 * tl.load(x + i * row + j * column))


@pytest.mark.parametrize("shape", [(4, 4), (3, 8)])
def test_strides_that_are_ignored(shape):
    turned, plain, grid, width = torch.randn(shape[::-1]).T, torch.zeros(shape), shape[:1], shape[1]
    assert verdict(scale, grid, turned, plain, *turned.stride(), width) == set()
    assert verdict(scale, grid, turned, torch.zeros_like(turned), width, 1, width) == set()
    for x, out in ((turned, plain), (plain, turned)):
        (finding,) = found(lambda: scale[grid](x, out, width, 1, width))
        assert (finding.kind, f"`{'x' if x is turned else 'out'}` as if" in finding.message) == (
            "ignored-strides",
            True,
        )


@triton.jit
def embed(ids, table, out, row, column):
    i, j = tl.program_id(0), tl.arange(0, 4)
    tl.store(out + 4 * i + j, tl.load(table + tl.load(ids + i) * row + j * column))


def test_strides_that_a_gather_ignores():
    ids, table, out = torch.tensor([[4, 0, 2], [1, 1, 3]]), torch.randn(4, 5).T, torch.zeros(2, 3, 4)
    assert found(lambda: embed[(6,)](ids, table, out, *table.stride())) == []
    for args, name in (((ids, table), "table"), ((ids.T.contiguous().T, table.contiguous()), "ids")):
        (finding,) = found(lambda: embed[(6,)](*args, out, 4, 1))
        assert finding.message == f"this load indexes `{name}` as if it were contiguous"


def test_a_launch_that_outgrows_the_interpreter_is_undone_and_run_natively(monkeypatch):
    @triton.jit
    def count(x, n):
        for _ in range(n):
            tl.store(x + tl.program_id(0), tl.load(x + tl.program_id(0)) + 1)
        tl.load(x - 1)

    built, own, x = [], engines.build, torch.zeros(3)
    monkeypatch.setattr(engines, "build", lambda *args, **kwargs: built.append(1) or own(*args, **kwargs))
    assert [(y.kind, y.count) for y in found(lambda: count[(3,)](x, 2))] == [("out-of-bounds", 3)] and not built
    assert [(y.kind, y.count) for y in found(lambda: count[(3,)](x, 5000))] == [("out-of-bounds", 3)] and built
    assert x.tolist() == [5002] * 3
