"""Scripts written for a GPU. The stand-ins change PyTorch for good, so the checks run in a child: `bevel run`."""

import concurrent.futures
import copy
import io
import json
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
import triton.testing

import bevel

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


@triton.jit
def double_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def double(x):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), 64)
    return y


def on_gpu():
    return torch.randn(4, 4, device="cuda")


@check
def every_spelling_of_the_device():
    host, active = torch.ones(3), triton.runtime.driver.active.get_active_torch_device()
    for device in ("cuda", "cuda:0", "npu:0", 0, torch.device(0), torch.device("npu"), active):
        for x in (torch.ones(3, device=device), host.to(device), host.to(device=device), host.to(device, torch.half)):
            assert (x.is_cuda, x.is_cpu, x.device, x.get_device()) == (True, False, torch.device("cuda:0"), 0)
            assert double(x).tolist() == [2, 2, 2]
    assert host.device == torch.device("cpu")


@check
def results_are_where_their_inputs_are():
    x, host = on_gpu(), torch.ones(4, 4)
    derived = [x.T, x.half(), x.to(None), x.new_zeros(1), x.max(0).values, torch.cat([x, x]), x.to_sparse().to_dense()]
    assert all(y.is_cuda for y in [*derived, copy.deepcopy(x), host.to(x), host.type_as(x), host.pin_memory().cuda()])
    stayed = [host.view_as(x), host.copy_(x), torch.broadcast_tensors(host[0], x)[0], host]
    assert not any(y.is_cuda for y in [*stayed, x.cpu(), x.to(host), torch.zeros_like(x, device="cpu")])


@check
def a_move_copies_and_staying_does_not():
    array, host, x = np.zeros(2), torch.zeros(2), torch.zeros(2, device="cuda")
    for moved in (torch.as_tensor(array, device="cuda"), host.cuda(), host.to("cuda"), x.cpu()):
        moved += 1
    assert array.tolist() == host.tolist() == x.tolist() == [0, 0]
    assert x.cuda() is x.to("cuda") is x
    assert host.cpu() is host


@check
def modules_train():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).cuda()
    before, optimiser = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    model(on_gpu()).exp().sum().backward()
    optimiser.step()
    assert all(x.is_cuda for x in [*model.state_dict().values(), *before.parameters(), model[0].weight.grad])
    assert not torch.equal(model[0].weight, before[0].weight)
    assert not model.cpu()[0].weight.is_cuda


@check
def backward_sees_the_device():
    places = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, gradient):
            places.append([x.is_cuda for x in (gradient, torch.ones(1, device=gradient.device), gradient.cpu())])
            return double(gradient.contiguous())

    leaf = torch.ones(3, requires_grad=True)
    Double.apply(leaf.cuda()).sum().backward()
    Double.apply(leaf.cuda()).cpu().sum().backward()
    Double.apply(leaf).sum().backward()
    assert places == [[True, True, False], [True, True, False], [False, False, False]]
    assert (leaf.grad.tolist(), leaf.grad.is_cuda) == ([6, 6, 6], False)


@check
def default_devices_threads_and_files():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.device == torch.get_default_device() == torch.device("cuda:0")
        assert not torch.ones(1, device="cpu").is_cuda
    assert torch.get_default_device() == torch.device("cpu")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: double(on_gpu()).is_cuda).result()
    torch.save({"x": on_gpu()}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cuda")["x"].is_cuda


@check
def the_cuda_module():
    x, stream, start, end = on_gpu(), torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event()
    with torch.cuda.device(x.device), torch.cuda.stream(stream), torch.autocast("cuda"):
        start.record()
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.float16
        end.record()
    x.record_stream(stream)
    torch.cuda.memory.reset_peak_memory_stats()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert isinstance(stream, torch.cuda.Stream)
    assert isinstance(start, torch.cuda.Event)
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.get_device_capability()) == (1, 1, (8, 9))
    assert triton.testing.do_bench_cudagraph(lambda: double(x), rep=1) > 0
    with pytest.raises(bevel.BevelError, match="CUDA graph") as refusal:
        torch.cuda.CUDAGraph()
    assert refusal.value.location.file == __file__


@check
def generators_have_a_seed_and_an_offset():
    for generator in (torch.Generator("cuda"), torch.cuda.default_generators[0]):
        state = generator.manual_seed(7).get_state()
        seed, offset = state.view(torch.int64).tolist()
        first, second = (torch.rand(5, device="cuda", generator=generator) for _ in range(2))
        assert (seed, offset % 4, generator.device.type) == (7, 0, "cuda")
        assert generator.get_offset() != offset
        assert not torch.equal(first, second)
        assert torch.equal(first, torch.rand(5, device="cuda", generator=generator.set_state(state)))
        state.view(torch.int64)[1] += 8  # as a library does after its own kernel has drawn
        assert generator.set_state(state).get_offset() == offset + 8
        assert generator.manual_seed(7).get_offset() == offset
    torch.cuda.manual_seed(3)
    with torch.random.fork_rng(devices=[0]):
        inside = on_gpu()
    assert torch.equal(inside, on_gpu())


@check
def operators_registered_for_cuda_get_its_tensors():
    x, host = torch.ones(2, device="cuda"), torch.ones(2)

    @torch.library.custom_op("checks::scale", mutates_args=(), device_types="cuda")
    def scale(x: torch.Tensor) -> torch.Tensor:
        return double(x) + torch.ones(2, device="cuda") * x.is_cuda

    assert scale(x).tolist() == [3, 3]
    scale.register_kernel("cpu")(lambda x: x * 5)
    assert (scale(x).tolist(), scale(host).tolist()) == ([3, 3], [5, 5])
    library = torch.library.Library("aten", "IMPL")
    library.impl("neg", double, "CUDA")
    library.impl("mul.Tensor", lambda a, b: double(a), "CUDA")
    assert [y.tolist() for y in (-x, x * 7, -host, host * 7)] == [[2, 2], [2, 2], [-1, -1], [7, 7]]
    library._destroy()
    assert (-x).tolist() == [-1, -1]


@check
def products_may_come_out_wider():
    x, total = on_gpu().bfloat16(), on_gpu()
    exact = x.float() @ x.float()
    with torch.autocast("cuda"):
        products = torch.mm(x, x, out_dtype=torch.float32), torch.bmm(x[None], x[None], out_dtype=torch.float32)[0]
    for product in products:
        assert product.is_cuda
        torch.testing.assert_close(product, exact)
    expected = total + 2 * exact
    torch.addmm(total, x, x, out_dtype=torch.float32, alpha=2, out=total)
    torch.testing.assert_close(total, expected)
    with pytest.raises(RuntimeError, match="cannot make"):
        torch.mm(x, x, out_dtype=torch.float16)


@check
def operators_with_no_cpu_kernel_of_their_own_can_be_replaced():
    x, host = torch.ones(2, device="cuda"), torch.ones(2, requires_grad=True)
    library = torch.library.Library("aten", "IMPL")
    library.impl("absolute", double, "CUDA")  # autograd makes it `abs`
    library.impl("repeat", lambda a, times: double(a), "CUDA")  # one kernel serves every device
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            found = x.absolute(), x.repeat(1), host.absolute(), host.repeat(1)
        assert [y.tolist() for y in found] == [[2, 2], [2, 2], [1, 1], [1, 1]]
    assert torch.autograd.grad(host.absolute().sum(), host)[0].tolist() == [1, 1]
    library._destroy()
    assert x.absolute().tolist() == [1, 1]
    torch.library.define("checks::twice", "(Tensor x) -> Tensor")
    torch.library.impl("checks::twice", "cuda", double)
    with pytest.raises(NotImplementedError, match="checks::twice"):
        torch.ops.checks.twice(host)


@check
def a_stride_set_to_zero_by_hand_makes_a_base_for_check():
    x, y = torch.arange(8.0, device="cuda"), torch.zeros(9, device="cuda")
    for view, n, strays in ((x[:1].expand(8), 8, 7), (x.as_strided([8], [0]), 9, 1), (x.as_strided([4], [2]), 8, 4)):
        with bevel.checking(raises=False) as checker:
            double_kernel[(1,)](view, y, n, 64)
        assert view.is_cuda
        assert [finding.count for finding in checker.findings] == [strays]


@check
def compiled_functions():
    def function(x):
        return double(x + torch.ones(4, device="cuda") + torch.ones(4).cuda()).unflatten(1, (2, 2))

    y = torch.compile(function, backend="aot_eager", fullgraph=True)(x := on_gpu())
    assert y.is_cuda
    torch.testing.assert_close(y, 2 * (x.view(4, 2, 2) + 2))


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("standins") / "failures.json"
    subprocess.run([sys.executable, "-m", "bevel", "run", __file__, report], check=True, timeout=600)
    return json.loads(report.read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_under_bevel_run(failures, name):
    assert failures[name] is None, failures[name]


def test_importing_bevel_brings_no_stand_ins():
    assert double(torch.ones(2)).tolist() == [2, 2]
    assert not torch.overrides.has_torch_function_unary(torch.ones(1))


if __name__ == "__main__":
    outcomes = dict.fromkeys(CHECKS)
    for name, function in CHECKS.items():
        try:
            function()
        except BaseException:
            outcomes[name] = traceback.format_exc()
    with open(sys.argv[1], "w") as file:
        json.dump(outcomes, file)
