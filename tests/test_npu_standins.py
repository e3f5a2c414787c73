"""Scripts written for an NPU. The stand-ins change PyTorch and Triton for good, so the checks run in one child.

They run in order: the script starts as a GPU's, and then names the NPU.
"""

import importlib
import importlib.util
import io
import json
import pickle
import subprocess
import sys
import traceback

import pytest
import torch
import triton
import triton.language as tl

import bevel

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


@triton.jit
def total(x, out, N: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, N))))


def total_of_hundreds(count, device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    total[(1,)](torch.full((count,), 100, dtype=torch.int8, device=device), out, count)
    return out.item()


@check
def a_script_for_a_gpu_meets_tritons_own_rules():
    try:  # as portable libraries do
        from triton.language.extra.cann.extension import insert_slice
    except ImportError:
        insert_slice = None
    assert insert_slice and triton.runtime.driver.active.get_current_target().backend == "cuda"
    assert total_of_hundreds(4, 0) == 400 and not torch.ones(1, device=0).is_npu and not hasattr(tl, "extract_slice")
    with pytest.raises(triton.CompilationError, match="power of 2"):
        total_of_hundreds(3, 0)
    assert importlib.util.find_spec("torch_npu") is None


@check
def its_tensors_outweigh_its_imports():
    from bevel.tools.standins import marks

    importlib.import_module("triton.language.extra.kernels")
    x = torch.ones(1).cuda()
    assert total_of_hundreds(8, "cuda") == 800 and x.device == triton.runtime.driver.active.get_active_torch_device()
    marks._named.clear()  # what follows is another script


@check
def tensors_and_modules_go_there_with_no_import():
    x = torch.ones(2, 3).npu()
    layers = torch.nn.Linear(3, 2).to("npu"), torch.nn.Linear(3, 2).npu()
    torch.save(x, saved := io.BytesIO())
    for y in (x, x + 1, *(layer(x) for layer in layers), torch.load(io.BytesIO(saved.getvalue()))):
        assert (y.device.type, y.device.index, y.is_npu, y.cpu().is_npu) == ("npu", 0, True, False)
    assert pickle.loads(pickle.dumps(x.device)).type == "npu" and x.device == torch.device(type="npu", index=0)
    assert x.cpu().npu(dtype=torch.half).dtype == torch.half and "torch_npu" not in sys.modules
    with torch.npu.amp.autocast(True, torch.bfloat16):
        assert (x @ x.T).dtype == torch.bfloat16


@check
def the_dialect_is_then_on():
    assert total_of_hundreds(3, "npu") == 300 - 256
    assert triton.runtime.driver.active.get_current_target().backend == "npu"


@check
def the_cores_are_counted():
    counts, chip = triton.runtime.driver.active.utils.get_device_properties(0), torch.npu.get_device_properties(0)
    assert (counts["num_aicore"], counts["num_vectorcore"]) == (chip.cube_core_num, chip.vector_core_num) == (24, 48)


@check
def libentry_launches_under_the_profilers_shell():
    from torch_npu import profiler
    from triton.runtime.libentry import libentry

    out, activities = torch.zeros(1).npu(), [profiler.ProfilerActivity.NPU]
    with pytest.warns(match="records nothing"), profiler.profile(activities=activities) as session:
        libentry()(total)[(1,)](torch.arange(6.0).npu(), out, 6, multibuffer=False)
        session.step()
    assert out.item() == 15


@check
def the_operators_follow_their_formulas():
    import torch_npu

    torch.manual_seed(0)
    x, y, z = torch.randn(3, 1, 2, 5, 4).npu()
    gamma, close = z[0, 0, 0], torch.testing.assert_close
    scale = 1 / (((x + y) ** 2).sum(-1, keepdim=True) / 4 + 1e-3).sqrt()
    close(torch_npu.npu_add_rms_norm(x, y, gamma, 1e-3), ((x + y) * scale * gamma, scale, x + y))
    close(torch_npu.npu_swiglu(x), x[..., :2] / (1 + (-x[..., :2]).exp()) * x[..., 2:])
    for mode, order, signs in (("half", [2, 3, 0, 1], [-1, -1, 1, 1]), ("interleave", [1, 0, 3, 2], [-1, 1, -1, 1])):
        close(torch_npu.npu_rotary_mul(x, y, z, mode), x * y + x[..., order] * torch.tensor(signs).npu() * z)
    levels, step = torch_npu.npu_dynamic_quant(x)
    assert levels.abs().amax(-1).eq(127).all() and ((levels * step[..., None] - x).abs() <= step[..., None] / 2).all()
    hidden = torch.ones(5, 5).triu(1).bool().npu()
    wanted = (x @ y.mT / 2).masked_fill(hidden, -torch.inf).softmax(-1) @ z
    for mode in range(4):
        out, *rest = torch_npu.npu_fusion_attention(x, y, z, 2, "BNSD", atten_mask=hidden, scale=0.5, sparse_mode=mode)
        close(out, wanted)
    with pytest.raises(bevel.BevelError, match="npu_fusion_attention"):
        rest[0].cpu()
    with pytest.raises(bevel.BevelError, match="does not take `keep_prob`"):
        torch_npu.npu_fusion_attention(x, y, z, 2, "BNSD", keep_prob=0.5)
    with pytest.raises(bevel.BevelError, match=r"withdrawn `Tensor\.npu_format_cast`"):
        x.npu_format_cast(2)


@check
def its_modules_can_be_imported():
    for module, member in {
        "triton.language.extra.cann.extension": "insert_slice",
        "triton.language.extra.ascend.libdevice": "tanh",
        "triton.language.extra.kernels": "gather_2d_simd",
        "triton.extension.buffer.language": "alloc",
        "triton.backends.ascend.runtime": "autotune",
        "triton.backends.ascend.testing": "do_bench_npu",
        "torch_npu.npu.utils": "get_device_name",
        "torch_npu.npu.amp": "autocast",
        "torch.npu.memory": "memory_allocated",
    }.items():
        assert callable(getattr(importlib.import_module(module), member))


@check
def what_is_missing_is_named():
    import torch_npu
    from triton.language.extra.cann import extension, libdevice

    for owner in (torch_npu, torch.npu, torch.npu.config, torch_npu.profiler, extension, libdevice):
        with pytest.raises(bevel.BevelError, match="unheard_of"):
            _ = owner.unheard_of
        assert not hasattr(owner, "unheard_of")
    for package in ("torch_npu", "torch_npu.npu", "torch.npu", "torch_npu.profiler", "triton.backends.ascend"):
        with pytest.raises(bevel.BevelError, match=f"{package}.unheard_of") as caught:
            importlib.import_module(f"{package}.unheard_of")
        assert isinstance(caught.value, ImportError)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("npu") / "failures.json"
    subprocess.run([sys.executable, "-m", "bevel", "run", __file__, report], check=True, timeout=600)
    return json.loads(report.read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_under_bevel_run(failures, name):
    assert failures[name] is None, failures[name]


if __name__ == "__main__":
    outcomes = dict.fromkeys(CHECKS)
    for name, function in CHECKS.items():
        try:
            function()
        except BaseException:
            outcomes[name] = traceback.format_exc()
    with open(sys.argv[1], "w") as file:
        json.dump(outcomes, file)
