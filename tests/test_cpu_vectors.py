"""The CPU's quick paths, each beside NumPy or PyTorch, on inputs that take them and on inputs that must not."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from fences import fenced
from harness import assert_same_bits, ops_named

import bevel
from bevel.targets.cpu.machine import cpu_named, runs_here


@pytest.fixture(params=["native", "x86-64-v3", "x86-64-v2"])
def arch(request, monkeypatch):
    if not runs_here(cpu_named(request.param)):
        pytest.skip(f"this machine cannot run {request.param}")
    monkeypatch.setenv("BEVEL_CPU", request.param)


@triton.jit(do_not_specialize=["read", "written"])
def strided_copy(x, out, n, read, written, STEP: tl.constexpr):
    i = tl.arange(0, 64)
    if STEP is not None:
        read, written = STEP, STEP
    values = tl.load(x + tl.maximum(-read, 0) * (n - 1) + i * read, (i < n) & (i != 3), -1)
    tl.store(out + tl.maximum(-written, 0) * (n - 1) + i * written, values, (i < n) & (i != 5))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32], ids=str)
def test_strides_touch_only_their_own_elements(arch, dtype):
    at_run_time = [(read, written, None) for read in (0, 1, -1, 3) for written in (1, 2)]
    for (read, written, step), n in itertools.product([*at_run_time, *((k, k, k) for k in (-1, 2, 4))], (37, 64)):
        x, out = (fenced((n - 1) * abs(stride) + 1, dtype, at_end=stride > 0) for stride in (read, written))
        x.copy_(torch.arange(len(x)) + 1)
        strided_copy[(1,)](x, out, n, read, written, step)
        want = torch.zeros_like(out)
        for i in set(range(n)) - {5}:
            want[i * written - (written < 0)] = -1 if i == 3 else x[i * read - (read < 0)]
        assert torch.equal(out, want), (read, written, step, n)


@triton.jit
def indexed_copy(x, out, sources, targets, live):
    i = tl.arange(0, 64)
    is_live = tl.load(live + i)
    values = tl.load(x + (tl.load(sources + i) >> 1), is_live, -1)
    tl.store(out + tl.load(targets + i), values, is_live)
    tl.store(out + 64 + i, values)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_that_are_runs_or_nearly(arch, dtype):
    rng, x, lanes = np.random.default_rng(0), np.arange(100, 164, dtype=np.float32), np.arange(64)
    for _ in range(60):
        sources = [lanes, lanes // 16, lanes // 24, rng.permutation(64)][rng.integers(4)].astype(dtype)
        targets, live = lanes.astype(dtype), rng.random(64) < rng.choice([0, 0.2, 0.9, 1])
        for indices in (sources, targets):
            pair = rng.integers(64, size=2)
            indices[pair] = indices[pair[::-1]]
        out, want = np.zeros((2, 128), np.float32)
        want[64:] = np.where(live, x[sources], -1)
        want[targets[live]] = x[sources[live]]
        for indices in (sources, targets):
            indices[~live] += rng.choice([0, 1 << 28])
        indexed_copy[(1,)](*map(torch.from_numpy, (x, out, sources * 2, targets, live)))
        assert_same_bits(out, want)


@triton.jit
def divide(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = a // b, a % b, a // tl.load(y), a % tl.full((), 100, a.dtype)
    for k in tl.static_range(4):
        tl.store(out + k * N + i, results[k])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_division_is_exact(arch, dtype):
    rng, bits = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    for most_bits in {min(bits, 32), bits}:
        x, y = (
            rng.integers(2**64, size=(2, 4096), dtype=np.uint64)
            >> rng.integers(64 - most_bits, 64, (2, 4096), np.uint64)
        ).astype(dtype)
        y[y == 0] = 3
        x[::2] = x[::2] // y[::2] * y[::2] - (np.arange(2048) % 2).astype(dtype)  # on a multiple, and just below
        if np.iinfo(dtype).min:
            x, y = (values * rng.choice([1, -1], 4096).astype(dtype) for values in (x, y))
            x[(x == np.iinfo(dtype).min) & ((y == -1) | (y[0] == -1))] = 0
        out = np.zeros((4, 4096), dtype)
        divide[(1,)](*map(torch.from_numpy, (x, y, out)), 4096)
        assert_same_bits(
            out, np.stack([(x - np.fmod(x, y)) // y, np.fmod(x, y), (x - np.fmod(x, y[0])) // y[0], np.fmod(x, 100)])
        )


@triton.jit
def compose(scale, shift, later_scale, later_shift):
    return scale * later_scale, shift * later_scale + later_shift


@triton.jit
def recurrence(scales, shifts, out, n, WIDTH: tl.constexpr, REVERSE: tl.constexpr):
    i = tl.arange(0, WIDTH)[None, :]
    at = tl.arange(0, 2)[:, None] * n + i
    pair = tl.load(scales + at, i < n, 1), tl.load(shifts + at, i < n, 0)
    tl.store(out + at, tl.associative_scan(pair, 1, compose, reverse=REVERSE)[1], i < n)


@pytest.mark.parametrize(("width", "reverse"), [(4, False), (64, False), (64, True)])
def test_a_scan_keeps_the_order_of_its_operands(arch, width, reverse):
    for n in (2, width - 1, width):
        scales, shifts, out = torch.randint(-9, 9, (3, 2, n), dtype=torch.int32).unbind()
        recurrence[(1,)](scales | 1, shifts, out, n, width, reverse)
        state = torch.zeros(2, dtype=torch.int32)
        for i in range(n)[:: -1 if reverse else 1]:
            state = state * (scales[:, i] | 1) + shifts[:, i]
            assert torch.equal(out[:, i], state)


@triton.jit
def product(a, b, c, m, n, first, k, TURNED: tl.constexpr):
    i, j, d = tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 32)
    deep = (first <= d) & (d < k)
    if TURNED:
        left = tl.load(a + d[:, None] * m + i.T, deep[:, None] & (m > i.T), 0).T
        right = tl.load(b + j.T * k + d, (n > j.T) & deep, 0).T
    else:
        left = tl.load(a + i * k + d, (i < m) & deep, 0)
        right = tl.load(b + d[:, None] * n + j, deep[:, None] & (j < n), 0)
    at, live = c + i * n + j, (i < m) & (j < n)
    tl.store(at, tl.dot(left, right, tl.load(at, live, 0), out_dtype=c.dtype.element_ty), live)


def multiplied(a, b, c, first=0, turned=False):
    (m, k), n, out = a.shape, b.shape[1], c.clone()
    left, right = (fenced(x.numel(), x.dtype).copy_((x.T if turned else x).flatten()) for x in (a, b))
    compiled = product[(1,)](left, right, out, m, n, first, k, turned)
    assert torch.equal(out, (a[:, first:].double() @ b[first:].double() + c).to(c.dtype))
    return compiled


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_products_of_every_depth(arch, dtype, turned):
    for first, k in [(0, 2), (0, 7), (3, 8), (1, 31), (2, 31), (9, 9)]:
        a, b, c = (torch.randint(-128, 128, shape) for shape in ((29, k), (k, 50), (29, 50)))
        multiplied(a.to(dtype), b.to(dtype), c.int() if dtype is torch.int8 else c.float(), first, turned)


def test_products_of_every_height(arch):
    for m in range(1, 33):
        multiplied(*(torch.randint(-128, 128, shape).float() for shape in ((m, 7), (7, 50), (m, 50))))


@pytest.mark.parametrize(("left", "right", "addend"), [(-130, 20, 0), (20, -130, 0), (-70, -70, 0), (-56, -56, -140)])
def test_bfloat16_products_keep_denormals(left, right, addend):
    a, b, c = torch.zeros(29, 7), torch.zeros(7, 50), torch.full((29, 50), 2.0**addend if addend else 0.0)
    a[17, 6], b[6, 41], a[3, 2], b[2, 5] = 2.0**left, 2.0**right, 1, 1
    multiplied(a.bfloat16(), b.bfloat16(), c)


def test_int8_is_multiplied_in_pairs():
    if not cpu_named("native").is_x86:
        pytest.skip("needs an x86 processor")
    a, b, c = torch.ones(29, 7, dtype=torch.int8), torch.ones(7, 50, dtype=torch.int8), torch.ones(29, 50).int()
    assert ops_named(bevel.lower_trace(multiplied(a, b, c))[-1].after, "dot_pairs")


@triton.jit
def product_over_its_input(a, b):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    left, right = tl.load(a + at), tl.load(b + at)
    tl.store(a + at, 0.0)
    tl.store(b + at, tl.dot(left, right))


def test_an_operand_is_read_before_it_is_overwritten():
    a, b = torch.randint(9, (2, 16, 16)).float()
    want = a @ b
    product_over_its_input[(1,)](a, b)
    assert torch.equal(b, want)
