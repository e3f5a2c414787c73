"""What Triton programs expect of a backend: arguments, autotuning, relaunching, and clear refusals."""

import collections
import importlib.util
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import bevel
from bevel.driver import launch
from bevel.frontends.triton.autotune import MAX_CONFIGS


@triton.jit
def fill(out, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, i * step, mask=i < n)


def test_the_driver_says_cpu():
    driver = triton.runtime.driver.active
    assert driver.get_current_target().backend == "cpu"
    assert driver.get_active_torch_device() == torch.device("cpu")
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] >= 1
    assert triton.testing.do_bench(lambda: fill[(1,)](torch.empty(8), 8, 2, 8), warmup=1, rep=1) > 0


def test_a_program_can_work_out_its_occupancy():
    kernel = fill.warmup(torch.empty(8), 8, 2, 8, grid=(1,))
    kernel._init_handles()
    limits = triton.runtime.driver.active.utils.get_device_properties(0)
    assert limits["max_num_regs"] // (kernel.n_regs * limits["warpSize"] * 32) >= 1
    assert limits["max_shared_mem"] // kernel.metadata.shared >= 1


def test_gpu_options_are_accepted():
    out = torch.zeros(8)
    fill[(1,)](out, 8, 3, 8, num_warps=16, num_stages=5, num_ctas=1, maxnreg=128, waves_per_eu=2)
    assert out.tolist() == list(range(0, 24, 3))


def test_a_compiled_kernel_relaunches_with_or_without_its_constants(target):
    kernel = fill[(1,)](torch.zeros(8), 7, 1, 8)  # Triton makes a constant of the 1 too
    for rest in ((1, 8), (1,), ()):
        out = torch.zeros(8)
        kernel[(1, 1, 1)](out, 5, *rest)
        assert out.tolist() == [0, 1, 2, 3, 4, 0, 0, 0]
    with pytest.raises(bevel.BevelError, match="takes 4 arguments, but the launch gave 1"):
        kernel[(1, 1, 1)](out)


Scaled = collections.namedtuple("Scaled", "data scale")


@triton.jit
def weighted_sum(out, terms, bias, missing):
    total = 0.0 if missing is None else 100.0
    for k in tl.static_range(len(terms)):
        total += tl.load(terms[k].data) * terms[k].scale
    tl.store(out, total + bias[0][1])


def test_tuple_arguments(target):
    out, x = torch.zeros(1), torch.tensor([2.0, 5.0])
    weighted_sum[(1,)](out, (Scaled(x, 1), Scaled(x[1:], 0.5)), ((None, 10),), None)
    assert out.item() == 14.5


def test_a_new_length_is_not_a_new_compile(monkeypatch):
    variants = []
    monkeypatch.setattr(launch, "observers", [lambda attempt: variants.append(attempt.options)])
    for n in (3, 101, 5001, 77):
        fill[(triton.cdiv(n, 512),)](torch.empty(n), n, 7, 512)
    assert len(variants) == 1


def test_autotuning_merges_gpu_configs_and_keeps_its_hooks():
    tried = []
    configs = [
        triton.Config({"BLOCK": 2**k}, num_warps=w, num_stages=s) for k in range(3, 13) for w in (2, 4) for s in (2, 3)
    ]

    def prune(configs, named_args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] != 8]

    @triton.autotune(configs, ["n"], {"early_config_prune": prune}, reset_to_zero=["total"], restore_value=["x"])
    @triton.heuristics({"EVEN": lambda args: tried.append(args["BLOCK"]) or args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def drain(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total, tl.sum(tl.load(x + i, mask=EVEN | (i < n), other=0)))
        tl.store(x + i, 0, mask=i < n)

    x, total = torch.ones(1000), torch.zeros(1)
    drain[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, total, 1000)
    assert total.item() == 1000
    assert not x.any()
    assert len(set(tried)) == len(drain.configs_timings) == MAX_CONFIGS
    assert 8 not in tried


@triton.jit
def uses_ptx(x):
    tl.store(x, 1.0)
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, %tid.x;", "=r,r", [tl.load(x)], tl.float32, True, 1))


@pytest.mark.host_only
def test_an_unsupported_op_is_refused_at_its_line_before_anything_is_written(target):
    x = torch.zeros(1)
    with pytest.raises(bevel.BevelError, match="inline PTX") as refusal:
        uses_ptx[(1,)](x)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.name, error.location.file) == ("unsupported-op", __file__)
    assert "inline_asm_elementwise" in Path(__file__).read_text().splitlines()[error.location.line - 1]
    assert x.item() == 0


def test_an_identical_kernel_in_another_file_gets_its_own_lines(tmp_path):
    source = "import triton, triton.language as tl\n@triton.jit\ndef fail():\n    tl.device_assert(False)\n"
    for name in ("first.py", "sécond file.py"):
        (tmp_path / name).write_text(source)
        spec = importlib.util.spec_from_file_location("twin", tmp_path / name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        with pytest.raises(bevel.BevelError) as failure:
            module.fail[(1,)](debug=True)
        assert failure.value.location[:2] == (str(tmp_path / name), 4)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((torch.empty(8, device="meta"), 8, 2), "`out` is on the device `meta`"),
        ((torch.eye(3).to_sparse(), 8, 2), "`out` has no memory"),
        (("text", 8, 2), "`out` must be a tensor, not str"),
        ((torch.empty(8), 2.5, 2), "`n` must be a number of type i32, not float"),
        ((torch.empty(8), 8, 2**40), "`step` is 1099511627776, which does not fit i32"),
    ],
)
@pytest.mark.host_only
def test_a_bad_argument_is_named(target, args, complaint):
    kernel = fill[(1,)](torch.empty(8), 8, 2, 8)
    with pytest.raises(bevel.BevelError, match=complaint) as refusal:
        kernel[(1, 1, 1)](*args)
    assert refusal.value.location.file == __file__


@pytest.mark.parametrize("grid", [(-1,), (2.0,), (1, 2**31), (None,)])
def test_a_bad_grid_is_refused(grid):
    with pytest.raises(bevel.BevelError, match="bad-grid"):
        fill[grid](torch.empty(8), 8, 2, 8)


def test_grids_may_be_empty_or_of_other_integer_types(target):
    out = torch.zeros(16)
    for grid in ((0,), (2, 0), (2, 1, 0)):
        fill[grid](out, 16, 2, 8)
    assert not out.any()
    fill[(np.int64(2), torch.tensor(1))](out, 16, 2, 8)
    assert out.tolist() == list(range(0, 32, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BEVEL_TARGET", "tpu"),
        ("BEVEL_CPU", "z80"),
        ("BEVEL_DISABLE_PASSES", "nothing"),
        ("BEVEL_DISABLE_PASSES", "bufferize"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(bevel.BevelError, match=f"`{value}`"):
        fill[(1,)](torch.empty(8), 8, 2, 8)


def test_lower_trace_records_each_pass():
    records = bevel.lower_trace(fill, torch.empty(8), 7, 2, BLOCK=8)
    by_name = {record.name: record for record in records}
    split = by_name["split_masks"]
    assert (split.group, split.changed, split["changed"]) == ("masks", True, True)
    assert "count_below" in split.after_script
    assert "count_below" not in split.before_script
    assert split.insertions > 0 < split.deletions
    assert not by_name["split_loops"].changed
    assert all(one.after_script == other.before_script for one, other in itertools.pairwise(records))
    again = bevel.lower_trace(by_name["simplify"].before_script, passes=["simplify"])
    assert [record.after_script for record in again] == [by_name["simplify"].after_script]
