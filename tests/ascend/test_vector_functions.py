"""What the compiler makes of loops on the 950: values that stay in registers, tails, and flags that do not fit."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, instructions, lowered, simulated
from jobs import JOBS, Setting

import bevel
import bevel.language as T
from bevel.ir import ops
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.ir.rewrite import rewrite
from bevel.targets.ascend.ops import VECTOR_FUNCTION
from bevel.targets.ascend.schedule import flag_ids

TINY = Setting("cpu", "tiny")


@pytest.fixture(autouse=True)
def on_a_950(monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", "ascend-950")


def functions_of(call):
    """For each vector function, the names of its instructions. A mask's has its pattern."""
    kernel = as_launched(attempt_of(call))
    assert not [op for op in kernel.body.walk() if "reason" in op.attrs]
    return [
        [
            x.attrs["mode"][1] if x.attrs["name"] == "Reg::CreateMask" else x.attrs["name"].removeprefix("Reg::")
            for x in op.regions[0].walk()
            if "name" in x.attrs
        ]
        for op in kernel.body.walk()
        if op.kind is VECTOR_FUNCTION
    ]


def test_swiglu_stores_only_its_result():
    (names,) = functions_of(JOBS["swiglu"](TINY).launch)
    assert (names.count("LoadAlign"), names.count("StoreAlign")) == (2, 1)


def test_what_is_only_reduced_is_not_stored_and_its_tail_is_merged():
    first, _ = functions_of(JOBS["residual_rms_norm"](TINY).launch)
    assert first[-5:] == ["StoreAlign", "Add", "Select", "Reduce", "StoreAlign"]
    assert first.count("StoreAlign") == 2


@bevel.jit(out_idx=[1])
def doubled(n):
    @T.prim_func
    def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((n,), "float32")
            T.copy(X, tile)
            for i in T.Parallel(n):
                tile[i] *= 2
            T.copy(tile, Y)

    return main


@pytest.mark.parametrize(("length", "tail"), [(128, []), (16, ["VL16"]), (131, ["VL3"]), (100, ["UpdateMask"])])
def test_a_known_tail_gets_a_fixed_pattern_if_one_fits(length, tail):
    x = np.arange(length, dtype=np.float32)
    np.testing.assert_array_equal(doubled(length)(x), 2 * x)
    (names,) = functions_of(lambda: doubled(length)(x))
    assert [name for name in names if name.startswith(("VL", "Update"))] == tail


@triton.jit
def roots(x, out, OTHER: tl.constexpr, FLIPPED: tl.constexpr):
    i = tl.arange(0, 128)
    value = tl.load(x + i)
    root = tl.sqrt_rn(value)
    tl.store(out + i, tl.where(value < 0, OTHER, root) if FLIPPED else tl.where(value >= 0, root, OTHER))


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(("other", "selects"), [(0.0, 0), (-1.0, 1)])
def test_a_where_with_zero_is_free(other, selects, flipped):
    x, out = torch.randn(2, 128)
    (names,) = functions_of(lambda: roots[(1,)](x, out, other, flipped))
    assert names.count("Select") == selects
    assert torch.equal(out, x.double().sqrt().float().where(x >= 0, other))


@bevel.jit
def with_a_stripe():
    @T.prim_func
    def main(X: T.Tensor((3, 80), "float16"), S: T.Tensor((3,), "float32"), row: T.int32):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((3, 80), "float16"), T.alloc_shared((3,), "float16")
            T.copy(X, tile)
            for j in T.Parallel(70):
                tile[row, j] = j
            T.reduce_max(tile, sums, dim=1)
            T.copy(tile, X)
            T.copy(sums, S)

    return main


def test_part_of_a_buffer_is_written_and_narrow_floats_are_reduced_in_registers():
    x, peaks = np.ones((3, 80), np.float16), np.zeros(3, np.float32)
    assert functions_of(lambda: with_a_stripe()(x, peaks, 1))
    assert x[1].tolist() == [*range(70), *[1] * 10]
    assert peaks.tolist() == [1, 69, 1]


def test_sums_go_straight_from_l0c_to_ub():
    kernel = as_launched(attempt_of(JOBS["matmul_ragged"](TINY).launch))
    assert instructions(kernel, "FixpipeToUb")
    assert not instructions(kernel, "Fixpipe", "LoadData")
    assert not kernel.body.holds(ops.SCRATCH)


@pytest.mark.parametrize("name", ["softmax", "matmul_ragged", "causal_attention"])
def test_flags_that_do_not_fit_become_mutexes(name, monkeypatch):
    attempt = attempt_of((job := JOBS[name](TINY)).launch)
    want = job.out.clone()
    monkeypatch.setattr(flag_ids, "USABLE_FLAG_IDS", 1)
    monkeypatch.setattr("bevel.targets.ascend.simulator.programs.core_count", lambda *args: 1)
    kernel = lowered(attempt)
    job.out.zero_()
    simulated(kernel, attempt)
    assert torch.equal(job.out, want)
    mutexes = instructions(kernel, "Lock", "Unlock")
    with pytest.raises(bevel.BevelError, match=r"hazard|flag-set-twice"):
        simulated(rewrite(kernel, lambda r, op: [] if op in mutexes else None), attempt)


def test_the_last_ir_prints_and_parses_back():
    text = to_text(as_launched(attempt_of(JOBS["causal_attention"](TINY).launch)))
    assert to_text(parse(text)) == text


@triton.jit
def column_sums(x, out):
    j = tl.arange(0, 128)
    tl.store(out + j, tl.sum(tl.load(x + tl.arange(0, 4)[:, None] * 67 + j[None, :], j[None, :] < 67), 0), j < 67)


def test_columns_past_the_last_whole_register_are_reduced():
    x, out = torch.arange(4 * 67.0).reshape(4, 67), torch.zeros(67)
    assert "VL3" in functions_of(lambda: column_sums[(1,)](x, out))[-1]
    assert torch.equal(out, x.sum(0))
