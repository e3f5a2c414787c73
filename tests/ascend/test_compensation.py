"""Compiled kernels make up for the chips' ways with numbers. Only odd cores start with control bit 48 set."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from numpy import inf, nan

import bevel
import bevel.language as T
from bevel.targets.ascend import target
from bevel.targets.ascend.simulator.programs import simulate

pytestmark = pytest.mark.usefixtures("ascend_target")


def assert_same(found, want):
    torch.testing.assert_close(found, want.to(found.dtype), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit()[want == 0], want.signbit()[want == 0])


@triton.jit
def awkward(x, y, n, out, integers, halves):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    a, b, k = tl.load(x + i), tl.load(y + i), tl.load(n + i)
    results = a != b, a == b, a < b, a >= b, a.to(tl.int1), tl.where((a > b) | (a != a), a, b), tl.ceil(a), tl.floor(a)
    for row in tl.static_range(8):
        tl.store(out + row * 64 + i, results[row])
    tl.store(integers + i, k * k + k - 2147483647)
    tl.atomic_add(halves + i, a.to(tl.float16))


def check_awkward_values():
    corners = torch.tensor([nan, inf, -inf, -0.0, -0.3, 1e-40, 60_000, 2.5])
    a, b, k = corners.repeat_interleave(8), corners.repeat(8), torch.arange(-32, 32, dtype=torch.int32) * 40_000_003
    out, integers, halves = torch.empty(8, 64), torch.empty_like(k), b.half()
    awkward[(2,)](a, b, k, out, integers, halves)
    want = a != b, a == b, a < b, a >= b, a.bool(), a.where((a > b) | (a != a), b), a.ceil(), a.floor()
    assert_same(out, torch.stack([x.float() for x in want]))
    assert torch.equal(integers, k * k + k - 2147483647)
    assert_same(halves, a.half() + b.half())


def test_awkward_values():
    check_awkward_values()


@triton.jit
def multiply_add(x, y, z, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) if BLOCK == 1 else tl.arange(0, BLOCK)
    tl.store(out + i, tl.fma(tl.load(x + i), tl.load(y + i), tl.load(z + i)))


def rounded_once(x, y, z):
    if not (all(map(math.isfinite, (x, y, z))) and (exact := Fraction(x) * Fraction(y) + Fraction(z))):
        return x * y + z
    unit = Fraction(2) ** max(math.frexp(exact)[1] - 24, -149)
    return math.copysign(round(exact / unit) * unit, exact)


@pytest.mark.parametrize("block", [1, 1024])
def test_fma_rounds_once(block):
    rng, count = np.random.default_rng(0), 1024 if block > 1 else 48
    exponent = rng.choice([0, 127, -126, -140], count)
    x, y = (rng.integers(-(2**13), 2**13, count) * 2.0 ** (exponent // 2 - 12) for _ in range(2))
    z = np.choose(rng.integers(0, 4, count), [-x * y, x * y * 2.0**-40, 2.0**-149, -0.0])
    x[:3], y[:3], z[:3] = [3e38, 0.0, -1e-30], [3e38, inf, 1e-30], [-inf, 1, 0.0]
    x, y, z, out = (torch.tensor(v).float() for v in (x, y, z, z))
    multiply_add[(count // block,)](x, y, z, out, block)
    assert_same(
        out, torch.tensor([*map(rounded_once, x.tolist(), y.tolist(), z.tolist())], dtype=torch.float64).float()
    )


@triton.jit
def extremes(x, out, n, LEFT: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, 8)
    tl.store(out + 2 * row, tl.argmax(tl.load(x + row * n + i, i < n, -float("inf")), 0, tie_break_left=LEFT))
    tl.store(out + 2 * row + 1, tl.argmin(-tl.load(x + row * n + i, i < n, -float("inf")), 0, tie_break_left=LEFT))


@pytest.mark.parametrize("left", [True, False])
def test_argmax_passes_over_nan_and_never_names_padding(left):
    x = torch.tensor([[1, 7, 2, nan], [nan, 1, 7, 7], [7, nan, 1, 2], [nan] * 4, [-inf] * 4, [-inf, nan, -inf, -inf]])
    out = torch.empty(6, 2, dtype=torch.int32)
    extremes[(6,)](x, out, 4, left)
    assert out.T.tolist() == [[1, 2, 0, 0, 0, 1]] * 2


@triton.jit
def rotary(positions, rates, out, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    angle = tl.load(positions + i, i < n) * tl.load(rates + j)
    tl.store(out + i * COLUMNS + j, tl.sin(angle) - tl.cos(angle), i < n)


def test_only_a_tile_with_a_large_angle_pays_for_it(monkeypatch):
    estimates, rows, columns = [], 8, 1024  # on an A2, this needs strips of single rows
    monkeypatch.setattr(target, "simulate", lambda *args: estimates.append(simulate(*args)) or estimates[-1])
    positions, rates, out = torch.arange(rows - 1.0), torch.rand(columns), torch.empty(rows - 1, columns)
    for positions[-1] in (1000, 1e20):
        rotary[(1,)](positions, rates, out, rows - 1, rows, columns)
        angle = (positions[:, None] * rates).double()
        torch.testing.assert_close(out.double(), angle.sin() - angle.cos(), rtol=0, atol=3e-7)
    assert estimates[0].cycles < estimates[1].cycles / 2


@triton.jit
def matmul(a, b, out, keep, m, n, k, HOW: tl.constexpr, DEPTH: tl.constexpr):
    i, j, d = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, DEPTH)
    rows = (i < m) & (tl.load(keep + i) != 0) if HOW == "chosen" else (i >= 3) & (i < m) if HOW == "window" else i < m
    total = tl.zeros((32, 32), out.dtype.element_ty)
    for first in range(0, k, DEPTH):
        x = tl.load(a + i * k + first + d[None, :], rows & (first + d[None, :] < k), 0)
        y = tl.load(b + (first + d[:, None]) * n + j, (j < n) & (first + d[:, None] < k), 0)
        total += tl.dot(x + x - x if HOW == "computed" else x, y)
    tl.store(out + i * n + j, total, rows & (j < n))


def check_ragged_matmul(how):
    a, b, keep = torch.randint(-3, 4, (19, 40)).half(), torch.randint(1, 4, (40, 7)).half(), torch.arange(32) % 3
    a[4, 0], a[5, 1], out = nan, nan if how == "computed" else inf, torch.zeros(19, 7)
    matmul[(1,)](a, b, out, keep.int(), 19, 7, 40, how, 32)
    rows = {"chosen": keep[:19] != 0, "window": torch.arange(19) >= 3}.get(how, torch.ones(19, dtype=torch.bool))
    torch.testing.assert_close(out, (a.float() @ b.float()).where(rows[:, None], 0), equal_nan=True)


@pytest.mark.parametrize("how", ["direct", "computed", "chosen", "window"])
def test_a_ragged_matmul_feeds_the_cube_nothing_stale_and_keeps_nan(how):
    check_ragged_matmul(how)


@triton.jit
def gram(a, out, k):
    i, total = tl.arange(0, 16), tl.zeros((16, 16), tl.int32)
    for _ in range(k):
        x = tl.load(a + i[:, None] * 2048 + tl.arange(0, 2048))
        total = tl.dot(x, x.T, total, out_dtype=tl.int32)
    tl.store(out + i[:, None] * 16 + i, total)


@pytest.mark.parametrize(("k", "want"), [(2, 2**26), (65, 2**25 - 2**31)])
def test_an_integer_matmul_wraps(k, want):
    out = torch.empty(256, dtype=torch.int32)
    gram[(1,)](torch.full((16, 2048), -128, dtype=torch.int8), out, k)
    assert (out == want).all()


@bevel.jit
def partly_filled():
    @T.prim_func
    def main(A: T.Tensor((5, 16), "float16"), B: T.Tensor((16, 16), "float16"), C: T.Tensor((5, 16), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            total = T.alloc_fragment((16, 16), "float32")
            T.copy(A, a[:5, :])
            T.copy(B, b)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(total[:5, :], C)

    return main


def test_rows_that_a_kernel_never_writes_do_not_reach_the_cube():
    a, b, c = np.ones((5, 16), np.float16), np.ones((16, 16), np.float16), np.zeros((5, 16), np.float32)
    partly_filled()(a, b, c)
    assert (c == 16).all()
