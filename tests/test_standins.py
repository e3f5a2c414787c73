"""Scripts written for a GPU. The stand-ins change PyTorch for good, so the checks run in a child: `bevel run`."""

import concurrent.futures
import copy
import ctypes
import io
import itertools
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import triton
import triton.language as tl
import triton.testing
from triton.backends.compiler import GPUTarget

import bevel
from bevel.tools.standins import internals, marks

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


def tuned_double():
    return triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 32)], [])(double_kernel)


def on_gpu():
    return torch.randn(4, 4, device="cuda")


@check
def every_library_sees_the_card_that_was_asked_for():
    """This comes before any check names an NPU."""
    driver, properties = triton.runtime.driver.active, torch.cuda.get_device_properties(0)
    assert driver.get_current_target() == GPUTarget("cuda", 80, 32)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == (8, 0)
    assert (
        properties.shared_memory_per_block_optin == driver.utils.get_device_properties(0)["max_shared_mem"] == 166_912
    )
    nvml, handle, major, minor = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name, memory, byref = ctypes.create_string_buffer(96), (ctypes.c_uint64 * 3)(), ctypes.byref
    statuses = [nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(handle))]
    statuses += [nvml.nvmlDeviceGetCudaComputeCapability(handle, byref(major), byref(minor))]
    statuses += [nvml.nvmlDeviceGetName(handle, name, 96), nvml.nvmlDeviceGetMemoryInfo(handle, memory)]
    assert statuses == [0] * 5
    assert (major.value, minor.value, name.value.decode(), memory[0]) == (
        8,
        0,
        properties.name,
        properties.total_memory,
    )
    failures = nvml.nvmlDeviceGetHandleByIndex_v2(1, byref(handle)), nvml.nvmlDeviceGetFanSpeed(handle, byref(major))
    assert (*failures, nvml.nvmlDeviceGetName(handle, name, 4)) == (2, 3, 7)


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
    derived += [torch.vmap(torch.exp)(x), torch.func.grad(lambda y: y.exp().sum())(x)]
    assert all(y.is_cuda for y in [*derived, copy.deepcopy(x), host.to(x), host.type_as(x), host.pin_memory().cuda()])
    stayed = [host.view_as(x), host.copy_(x), torch.broadcast_tensors(host[0], x)[0], host]
    assert not any(y.is_cuda for y in [*stayed, x.cpu(), x.to(host), torch.zeros_like(x, device="cpu")])


@check
def computing_with_both_places_raises():
    x, host, index = on_gpu(), torch.ones(4, 4), torch.arange(4)
    mixtures = [lambda: x + host, lambda: host.T.exp() @ x, lambda: x.mul_(x.cpu()), lambda: torch.cat([x, host])]
    mixtures += [lambda: torch.nn.Linear(4, 4)(x), lambda: F.cross_entropy(x, index), lambda: x == host]
    mixtures += [lambda: x.index_select(0, index), lambda: torch.exp(x, out=host), lambda: host[index.cuda()]]
    mixtures += [lambda: (x > 0) & (host > 0), lambda: torch.where(host > 0, x, 0), lambda: torch.allclose(x, host)]
    for mixture in mixtures:
        with pytest.raises(RuntimeError, match="same device"):
            mixture()
    allowed = [x * host.sum(), x[index], x.clone().copy_(host), x.view_as(host), x + host.to(x.device)]
    allowed += [torch.nn.Linear(4, 4).to(x)(x), x.tensor_split(index)[-1]]
    assert all(y.is_cuda for y in allowed)
    x[:2] = host[:2]
    torch.testing.assert_close(x[:2], host[:2], check_device=False)


@check
def only_what_the_script_put_on_the_host_is_surely_there():
    x, count, leaf = on_gpu(), torch.tensor(4, device="cuda"), torch.ones(4, requires_grad=True)
    sure = [torch.ones(4), torch.ones(4, device="cpu") * 2, x.cpu()[0], torch.zeros(count), torch.tensor([count] * 4)]
    assert all(map(marks.is_surely_on_host, sure))
    unseen = marks.unwatched(x.exp)  # as PyTorch's own code makes it
    unsure = [x, unseen, unseen + 1, torch.ones(4, device=unseen.device), torch.ones(4).to(unseen), leaf.pin_memory()]
    unsure += [torch.nn.Linear(4, 4).to(unseen.device).bias]
    unsure += [torch.compile(lambda y: y.to("cuda"), backend="eager")(torch.ones(4))]
    assert not any(map(marks.is_surely_on_host, unsure))
    assert all((x + y).is_cuda for y in unsure)
    packed = torch.nn.utils.rnn.pack_sequence([x[0]])
    stayed = [torch.ones(1).repeat(count), torch.autograd.grad(leaf.cuda().sum(), leaf)[0], packed.batch_sizes]
    assert not any((y + sure[0]).is_cuda for y in [*stayed, x.type(torch.FloatTensor)])
    assert torch.nn.utils.get_total_norm([x]).is_cuda  # it moves a tensor to where another is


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
    torch.save([on_gpu(), torch.ones(1)], file := io.BytesIO())
    for where, places in ((None, [1, 0]), ("cuda", [1, 1]), ("cpu", [0, 0]), ({"cuda:0": "cpu"}, [0, 0])):
        assert [x.is_cuda for x in torch.load(io.BytesIO(file.getvalue()), map_location=where)] == places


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
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.get_device_capability()) == (1, 1, (8, 0))
    assert triton.testing.do_bench_cudagraph(lambda: double(x), rep=1) > 0
    with torch.cuda.stream(stream):
        assert torch.get_device_module().current_stream() is stream
        assert torch._C._cuda_getCurrentRawStream(0) == stream.cuda_stream
    assert torch.cuda.current_stream() is torch.cuda.default_stream()
    assert isinstance(torch.Stream(), torch.Stream)
    assert torch.Stream(device="cuda").record_event(torch.Event()).query()


@check
def other_cards_keep_nvidias_backend():
    own, other = (triton.compiler.make_backend(GPUTarget("cuda", arch, 32)) for arch in (80, 90))
    assert (type(own).__name__, type(other).__name__) == ("BevelBackend", "CUDABackend")
    assert type(other)(own.target).target == own.target


@check
def integers_have_histograms():
    values = torch.randint(-3, 20, (200,), device="cuda", dtype=torch.int32)
    for bins, low, high in ((16, 0, 16), (4, -2, 14), (8, 0, 0)):
        counts = torch.histc(values, bins, low, high)
        assert (counts.dtype, counts.is_cuda) == (torch.int32, True)
        assert counts.tolist() == np.histogram(values.cpu().numpy(), bins, (low, high) if high else None)[0].tolist()
    with pytest.raises(RuntimeError, match="not implemented"):
        values.cpu().histc()


@check
def a_graph_records_and_replays():
    x, total, scale = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), torch.tensor(3.0)
    index, pinned, calls = torch.full((4,), 99, device="cuda"), torch.ones(4).pin_memory(), []

    @torch.library.custom_op("checks::counted", mutates_args=(), device_types="cuda")
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(torch.cuda.is_current_stream_capturing())
        return double(x)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = counted(double(x)[index] * scale) + pinned.to("cuda", torch.half, non_blocking=True)
        total[1:] += y[1:] + F.one_hot(index, 4).sum(0)[1:]
        double_kernel[(1,)](total, total, 1 + torch.ones(2).sum().int().item(), 64)
        noise = torch.rand(4, device="cuda")
    assert (total.tolist(), calls, y.is_cuda) == ([0] * 4, [True], True)
    x.copy_(torch.arange(4)), index.copy_(torch.arange(4).flip(0)), scale.fill_(5), pinned.fill_(2)
    x.data = x + 100  # the graph keeps the old address
    graph.replay()
    first = noise.clone()
    assert (y.tolist(), total.tolist()) == ([38, 26, 14, 2], [0, 54, 30, 3])
    graph.replay()
    assert (total.tolist(), calls) == ([0, 162, 90, 6], [True])
    assert not torch.equal(first, noise)


@check
@torch.inference_mode()
def a_graph_holds_inference():
    x, norm = on_gpu(), torch.nn.BatchNorm1d(4).cuda().eval()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = norm(x).T.reshape(-1).half()
    x.normal_(), graph.replay()
    assert torch.equal(y, norm(x).T.reshape(-1).half())


@check
def a_graph_holds_a_step_of_training():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(4), torch.nn.GELU()
    model, x, labels = torch.nn.Sequential(*layers).cuda(), on_gpu(), torch.arange(4, device="cuda")
    twin = copy.deepcopy(model)
    optimisers = {each: torch.optim.Adam(each.parameters(), capturable=True) for each in (model, twin)}

    def step(each):
        optimisers[each].zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(each(x), labels)
        loss.backward()
        optimisers[each].step()

    step(model), step(twin)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model)
    for _ in range(2):
        x.normal_(), graph.replay(), step(twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    lstm, sample = torch.nn.LSTM(4, 4).cuda().requires_grad_(False), on_gpu().requires_grad_()
    graphed = torch.cuda.make_graphed_callables(lambda y: lstm(y)[0], (sample,), num_warmup_iters=1)
    graphed(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(lstm(x)[0].sum(), x)[0])


@check
def nothing_may_wait_during_capture():
    x, host = on_gpu(), torch.ones(4, 4)
    waits = [x.sum().item, x.tolist, x.cpu, x.nonzero, host.cuda, torch.cuda.synchronize, lambda: x[x > 0]]
    waits += [lambda: x.copy_(host), lambda: torch.tensor([1], device="cuda"), lambda: bool(x[0, 0])]
    for wait in waits:
        with pytest.raises(RuntimeError, match="is capturing"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            wait()
        with pytest.raises(RuntimeError, match="successful capture"):
            graph.replay()
    with pytest.raises(RuntimeError, match="autotuning"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tuned_double()[(1,)](x, x, 16)
    with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.optim.Adam([x]).step()


@check
def replayed_launches_are_checked():
    x, y = torch.ones(4, device="cuda"), torch.zeros(8, device="cuda")
    with bevel.checking(raises=False, gpu="none") as checker:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tuned_double()[(1,)](x, x, 4)
            double_kernel[(1,)](double(x).add_(1), y, 8, 64)
        assert not checker.findings
        graph.replay()
    assert [finding.kind for finding in checker.findings] == ["out-of-bounds"]
    assert y[:4].tolist() == [10] * 4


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
    torch.library.register_autocast("checks::scale", "cuda", torch.float64)
    with torch.autocast("cuda"):
        assert scale(x).dtype == torch.float64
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


@check
def compiled_functions_see_the_device_and_its_autocast():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ x
        return exact, x @ x, (x @ x).sum(), x + (1 if (x + 1).is_cuda and not x.is_cpu else 2)

    with torch.autocast("cuda"):
        *results, marker = function(torch.zeros(4, 4, device="cuda"))
        assert ([x.dtype for x in results], marker.max()) == ([torch.float32, torch.float16, torch.float32], 1)
        *results, marker = function(torch.zeros(4, 4))
        assert ([x.dtype for x in results], marker.max()) == ([torch.float32] * 3, 2)
        moved = torch.compile(lambda x: x.cuda() @ x.to("cuda"), backend="aot_eager", fullgraph=True)(torch.ones(4, 4))
        assert (moved.dtype, moved.is_cuda) == (torch.float16, True)


@check
def pinning_copies():
    host = torch.zeros(2)
    pinned = host.pin_memory().add_(1)
    assert (host.tolist(), pinned.tolist(), pinned.is_cuda) == ([0, 0], [1, 1], False)
    assert pinned.pin_memory() is pinned
    made = torch.empty(2, pin_memory=True), torch.tensor([1], pin_memory=True), on_gpu().to("cpu", non_blocking=True)
    assert all(x.is_pinned() for x in (pinned, pinned[1:], *made))
    assert not any(x.is_pinned() for x in (host, pinned + 1, pinned.clone(), pinned.cuda(), on_gpu().cpu()))
    with pytest.raises(RuntimeError, match="only dense CPU tensors"):
        on_gpu().pin_memory()


@check
def the_host_and_the_device_have_their_own_streams():
    def draws(device):
        x = torch.ones(64, device=device)
        made = [torch.randn(64, device=device), torch.randperm(64, device=device), torch.randint_like(x, 99)]
        made += [F.dropout(x), x.multinomial(64), torch.normal(x, 1), torch.poisson(x), F.rrelu(-x, training=True)]
        return [y.tolist() for y in (*made, torch.distributions.Gamma(x, x).sample(), torch.nn.init.uniform_(x))]

    torch.manual_seed(1)
    host, device = draws("cpu"), draws("cuda")
    assert all(map(list.__ne__, host, device))
    assert host[0] == torch.randn(64, generator=torch.Generator().manual_seed(1)).tolist()
    torch.manual_seed(1)
    assert draws("cuda") == device
    torch.cuda.manual_seed(2)
    assert (draws("cpu"), torch.initial_seed(), torch.cuda.initial_seed()) == (host, 1, 2)
    torch.cuda.manual_seed_all(1)
    states = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    with torch.random.fork_rng():
        assert draws("cuda") == device != draws("cuda")
    torch.default_generator.manual_seed(5)
    assert draws("cuda") == device
    torch.cuda.set_rng_state_all(states[1])
    torch.set_rng_state(states[0])
    assert draws("cuda") == device
    assert draws("cpu") != host
    assert torch.seed() == torch.cuda.initial_seed() != 1


@check
def every_random_operator_and_every_autocast_operator_is_covered():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "AutocastCUDA"):
            is_recurrent = re.fullmatch(r"aten::(_cudnn_rnn|(lstm|gru|rnn_\w+)\.\w+)", name)
            assert is_recurrent or "AutocastCUDA (inactive)" in torch._C._dispatch_dump(name), name
        if name.startswith("aten::") and has_kernel(name, "CPU") and "Generator" in torch._C._dispatch_dump(name):
            assert has_kernel(name, "BackendSelect"), name


@check
def checkpoints_repeat_their_dropout_and_their_autocast():
    def gradient(call):
        torch.manual_seed(0)
        y = x = torch.randn(16, 16, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            for _ in range(2):
                y = call(lambda z: F.dropout(z @ z.T).sin(), y)
        y.sum().backward()
        return x.grad

    want = gradient(lambda function, x: function(x))
    for reentrant in (False, True):
        got = gradient(lambda function, x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant))
        assert torch.equal(got, want)


@check
def autocast_follows_cudas_lists():
    for low in (torch.float16, torch.bfloat16):
        wide, labels = on_gpu(), torch.arange(4, device="cuda")
        x, rnn = wide.to(low), torch.nn.GRU(4, 4).cuda()
        with torch.autocast("cuda", dtype=low):
            lowered = [wide @ wide, F.linear(wide, x), F.conv1d(wide, wide[..., None]), torch.einsum("ij,jk", wide, x)]
            lowered += [F.scaled_dot_product_attention(wide, wide, wide), wide.mv(x[0]), F.prelu(wide, wide[0])]
            widened = [x.exp(), x**2, 2**x, 1 / x, x.sum(), x.sum(0), x.cumsum(0), x.softmax(0), x.norm(), x.prod()]
            widened += [F.layer_norm(x, (4,)), F.cross_entropy(x, labels), F.mse_loss(x, x), F.normalize(x)]
            widened += [F.interpolate(x[None], 8), x.addcmul(x, wide), x[0].dot(wide[0]), torch.atan2(x, wide)]
            left = [x.sum(dtype=low), x.softmax(0, low), x.mean(), x.sin(), x.clone().exp_(), x.addcmul(x, x)]
            left += [torch.exp(x, out=torch.empty_like(x)), F.avg_pool1d(x, 2), F.pad(x, (1, 1), "reflect")]
            assert [y.dtype for y in lowered + left] == [low] * len(lowered + left)
            assert [y.dtype for y in widened] == [torch.float32] * len(widened)
            assert all(y.is_cuda for y in lowered + widened + left)
            assert (wide.double() @ wide.double()).dtype == wide.double().sum().dtype == torch.float64
            assert (labels.sum().dtype, rnn(wide)[0].dtype) == (torch.int64, torch.float16)
            assert torch.full((4096,), 20.0, device="cuda", dtype=low).sum().item() == 81920
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(wide.sigmoid(), wide.sigmoid())


@check
def each_autocast_keeps_to_its_device_and_its_region():
    x, host = on_gpu(), torch.rand(4, 4)

    def types():
        return [(x @ x).dtype, (host @ host).dtype]

    with torch.autocast("cuda"):
        assert (torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
        assert (types(), host.half().sum().dtype) == ([torch.float16, torch.float32], torch.float16)
        assert F.binary_cross_entropy(host, host) > 0
        with torch.autocast("cuda", enabled=False):
            assert types() == [torch.float32, torch.float32]
        with torch.autocast("npu", torch.bfloat16), torch.inference_mode():
            assert types() == [torch.bfloat16, torch.float32]
        with torch.autocast("cpu"):
            assert types() == [torch.float16, torch.bfloat16]
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(types).result() == [torch.float32, torch.float32]
            assert pool.submit(torch.autocast("cuda")(types)).result() == types() == [torch.float16, torch.float32]
    with torch.autocast("cpu"):
        assert types() == [torch.float32, torch.bfloat16]


@check
def autocast_trains():
    train_one_step(None)
    train_one_step(torch.float32)


def train_one_step(cast):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast)
        def forward(ctx, x, host):
            seen.append((x.dtype, host.dtype, (x @ x).dtype))
            return x * 1

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            seen.append((gradient.float() @ gradient.float()).dtype)
            return gradient, None

    weight, scaler = on_gpu().requires_grad_(), torch.amp.GradScaler("cuda")
    with torch.autocast("cuda"):
        loss = Square.apply(F.linear(torch.eye(4, device="cuda"), weight), torch.ones(1).half()).sum() * 2.0**-30
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD([weight]))
    assert seen == [(cast or torch.float16, torch.float16, cast or torch.float16), cast or torch.float16]
    assert (weight.grad.dtype, weight.grad.is_cuda) == (torch.float32, True)
    assert weight.grad.unique().tolist() == [2.0**-30]  # which float16 only carries while it is scaled


def positive(*shape):
    return torch.rand(shape) + 0.5


ROWS = torch.arange(3000) % 2
LONG_SUMS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (16,), w, b), (3000, 16), (16,), (16,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (3000, 4), (4,), (4,)),
    "group_norm": (lambda x, w, b: F.group_norm(x - 1, 2, w, b), (300, 4, 10), (4,), (4,)),
    "embedding": (lambda w: F.embedding(ROWS.to(w.device), w), (2, 8)),
    "embedding_bag": (lambda w: F.embedding_bag(ROWS.to(w.device).view(2, -1), w, mode="sum"), (2, 8)),
    "index": (lambda w: w[ROWS], (2, 8)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 24, 1), (1, 40, 40)),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool3d(x, 2), (1, 24, 24, 24)),
    "max_pool": (lambda x: F.max_pool2d(x, 31, 1, 15), (1, 32, 32)),
    "fold": (lambda x: F.fold(x, 32, 16), (256, 289)),
    "nll_loss": (lambda x: F.nll_loss(x, ROWS.to(x.device), reduction="sum"), (3000, 2)),
    "addmm": (torch.addmm, (32,), (32, 3000), (3000, 32)),
    "addbmm": (torch.addbmm, (8, 8), (300, 8, 8), (300, 8, 8)),
    "conv_transpose": (F.conv_transpose2d, (2, 32, 8, 8), (32, 4, 5, 5)),
    "minus a number": (lambda x: x - 1.0004, (64,)),
    "from a number": (lambda x: 1.0004 - x, (64,)),
}


@check
def narrow_floats_accumulate_in_float32():
    """Results and gradients are within about one rounding of those in float64."""
    torch.manual_seed(0)
    for (name, (function, *shapes)), dtype in itertools.product(LONG_SUMS.items(), (torch.float16, torch.bfloat16)):
        inputs, outcomes = [positive(*shape).to(dtype) for shape in shapes], []
        upstream = positive(*function(*(x.double() for x in inputs)).shape).to(dtype)
        for place in (("cuda", dtype), ("cpu", torch.float64)):
            leaves = [x.to(*place).requires_grad_() for x in inputs]
            result = function(*leaves)
            outcomes.append([result, *torch.autograd.grad(result, leaves, upstream.to(*place))])
        for got, want in zip(*outcomes):
            assert got.dtype == dtype, name
            assert (got.cpu() - want).norm() <= want.norm() * torch.finfo(dtype).eps / 2, (name, dtype)
    assert torch.zeros(2, 160_000, device="cuda").half().log_softmax(1).isfinite().all()
    assert torch.tensor([300, 300, 0.01], device="cuda").half().prod().item() == 900
    assert torch.tensor([-60000.0], device="cuda").half().add_(70000).item() == 10000


@check
def operators_that_go_through_float32_keep_their_effects():
    x, out = on_gpu().half(), torch.empty(0, device="cuda", dtype=torch.float16)
    want = (x.float() @ x.float()).half()
    assert torch.mm(x, x, out=out) is out and torch.equal(out, want)
    assert torch.equal(out.fill_(torch.nan).addmm_(x, x, beta=0), want)
    for dtype in (torch.float16, torch.float32):
        norm = torch.nn.BatchNorm1d(4, momentum=1.0).to("cuda", dtype)
        (y := norm(x)).sum().backward()
        torch.testing.assert_close(norm.running_mean, x.float().mean(0).to(dtype))
        assert (y.dtype, norm.bias.grad.dtype, norm.bias.grad.tolist()) == (torch.float16, dtype, [4] * 4)
    assert [y.dtype for y in torch.native_layer_norm(x, (4,), None, None, 1e-5)] == [x.dtype, *[torch.float32] * 2]
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.float()


@check
def the_private_parts_of_pytorch_are_where_they_were():
    for name in " ".join(internals.PRIVATE.values()).split():
        getattr(internals, name.lstrip("_"))  # its error says which one has moved
    add = torch.ops.aten.add.Tensor
    assert [x.name for x in internals.schema_of(add).arguments] == ["self", "other", "alpha"]
    assert internals.keyed_call_of(add)(torch.DispatchKey.CPU, torch.ones(1), 2).item() == 3
    assert isinstance(internals.address_of(torch.Generator()), int)
    assert callable(internals.raw_impl_of(torch.library.Library("aten", "IMPL")))


def test_a_private_part_that_has_moved_is_named(monkeypatch):
    monkeypatch.delitem(vars(internals), "parse_to", raising=False)
    monkeypatch.delattr(torch._C._nn, "_parse_to")
    with pytest.raises(bevel.BevelError, match="`_parse_to`"):
        _ = internals.parse_to


def test_only_one_file_names_private_modules_of_pytorch():
    files = Path(internals.__file__).parent.glob("*.py")
    assert [x.name for x in files if re.search(r"(?<![`\"])torch(\.\w+)*\._[a-zA-Z]|\"torch\._C", x.read_text())] == [
        "internals.py"
    ]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("standins") / "failures.json"
    command = [sys.executable, "-W", "error", "-m", "bevel", "run", __file__, report]
    subprocess.run(command, env=os.environ | {"BEVEL_GPU": "sm_80"}, check=True, timeout=600)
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
