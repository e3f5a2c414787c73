"""Autotuners under `check`, and launches that a GPU would refuse."""

import ctypes
import signal

import pytest
import torch
import triton
import triton.language as tl
from test_findings import found
from triton.runtime.autotuner import Autotuner

import bevel


@triton.jit
def step(x, out, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(out + i, tl.load(x + i) + 1)


def tuned(kernel=step, **options):
    return triton.autotune([triton.Config({"B": size}) for size in (4, 8)], key=[], **options)(kernel)


def launch(kernel, x, out):
    kernel[lambda meta: (triton.cdiv(len(x), meta["B"]),)](x, out)


def kinds(work, **options):
    return {x.kind for x in found(work, **options)}


def test_every_config_is_tried_at_each_new_shape():
    def work():
        for size in (16, 16, 12):
            launch(kernel, torch.ones(size), torch.ones(size))

    kernel = tuned()
    with bevel.checking(raises=False) as checker:
        work()
    assert (checker.launches, checker.tally.trials) == (3, 4)
    assert {x.notes[-1] for x in checker.findings} == {"with the autotune config {'B': 8}"}
    with bevel.checking(all_configs=False) as checker:
        work()
    assert "not checked: the autotune configs after the first, in `step`" in str(checker)
    assert (len(kernel.configs), kernel.cache) == (2, {})


def test_a_librarys_own_tuner_is_followed():
    class Own(Autotuner):
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())

    kernel = Own(step, step.arg_names, tuned().configs, [], None, None)
    assert kinds(lambda: launch(kernel, torch.ones(12), torch.ones(12))) == {"out-of-bounds"}


@pytest.mark.parametrize("options", [{}, {"restore_value": ["out"]}, {"reset_to_zero": ["out"]}])
def test_timing_runs_must_not_change_the_result(options):
    x = torch.zeros(8)
    assert kinds(lambda: launch(tuned(**options), x, x)) == (set() if options else {"tuning-side-effect"})
    assert x.tolist() == [1] * 8


def test_the_config_that_writes_least_is_the_one_that_runs():
    def work():
        kernel = triton.autotune([triton.Config({"B": size}) for size in (8, 4)], key=[])(step)
        kernel[(1,)](torch.ones(8), out := torch.empty(8))
        out.sum()

    assert kinds(work) == {"unwritten-memory"}


@triton.jit
def matmul(a, b, out, n, M: tl.constexpr, K: tl.constexpr):
    i, k, total = tl.arange(0, M), tl.arange(0, K), tl.zeros((M, M), tl.float32)
    for first in range(0, n, K):
        left = tl.load(a + i[:, None] * n + first + k[None, :])
        total = tl.dot(left, tl.load(b + (first + k)[:, None] * M + i[None, :]), total)
    tl.store(out + i[:, None] * M + i[None, :], total)


def refusals(kernel, *sizes, dtype=torch.float16, gpu=None, **options):
    a, out = torch.zeros(64 * 256).to(dtype), torch.zeros(64 * 64)
    return [x.message for x in found(lambda: kernel[(1,)](a, a, out, 256, *sizes, **options), gpu=gpu)]


def test_shared_memory_is_what_triton_would_need_on_the_card():
    (message,) = refusals(matmul, 64, 256, num_stages=4)
    assert message.startswith("on sm_89, Triton would refuse this launch: it needs 196,608 bytes of shared memory")
    assert refusals(matmul, 64, 256, num_stages=4, gpu="none") == []
    for stages, count in (((4, 2), 0), ((4, 3), 1)):
        kernel = triton.autotune([triton.Config({}, num_stages=n) for n in stages], key=[])(matmul)
        assert len(refusals(kernel, 64, 256)) == count


def test_tritons_compiler_leaves_signal_handlers_alone():
    def handler():
        ctypes.CDLL(None).sigaction(signal.SIGINT, None, action := (ctypes.c_void_p * 32)())
        return action[0]

    refusals(matmul, 64, 256, num_stages=3)
    left = handler()
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    assert left == handler()


def test_tritons_own_refusals_are_passed_on():
    assert "power of 2" in refusals(matmul, 16, 16, num_warps=3)[0]
    assert "2,048 threads" in refusals(matmul, 16, 16, num_warps=64)[0]
    assert refusals(matmul, 16, 4)
    (message,) = refusals(matmul, 16, 32, dtype=torch.float8_e4m3fn, gpu="sm_80,sm_90")
    assert message.startswith("on sm_80") and "fp8e4nv" in message


def test_a_grid_past_a_gpus_limits():
    @triton.jit
    def nothing(x):
        tl.load(x + tl.program_id(1) * 0)

    (finding,) = found(lambda: nothing[(1, 70_000)](torch.ones(1)))
    assert finding.message == "axis 1 of the grid has 70,000 programs, and a GPU takes 65,535"
    assert finding.location.line == finding.related[-1].location.line + 2
