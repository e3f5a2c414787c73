"""Everyday spellings that must become vector or cube code, and fit, on either chip."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, instructions

import bevel
import bevel.language as T
from bevel.ir import ops

pytestmark = pytest.mark.usefixtures("ascend_target")


def scalar_loops(call):
    return [op.attrs["reason"] for op in as_launched(attempt_of(call)).body.walk() if "reason" in op.attrs]


@bevel.jit
def branching():
    @T.prim_func
    def main(X: T.Tensor((3, 40), "float32"), row: T.int32):
        with T.Kernel(1):
            x, y = T.alloc_shared((3, 40), "float32"), T.alloc_shared((3, 40), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(3, 40):
                if j < 30 and row < 3:
                    y[i, j] = x[row, j + 10] * 2
                elif x[i, j] > 50:
                    y[i, j] = -x[i, j]
                else:
                    y[i, j] = 1
            T.copy(y, X)

    return main


@pytest.mark.parametrize("row", [1, 1000])
def test_lanes_that_branch_are_selected(row):
    x = np.arange(120, dtype=np.float32).reshape(3, 40)
    want = np.where(x > 50, -x, 1)
    if row < 3:
        want[:, :30] = x[row, 10:] * 2
    assert not scalar_loops(lambda: branching()(x, row))
    np.testing.assert_array_equal(x, want)


@triton.jit
def summed_products(a, b, c, steps, rows, N: tl.constexpr):
    i, j, k = tl.arange(0, 128)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 16)
    total = tl.zeros((128, N), tl.float32)
    for step in range(steps):
        total += tl.dot(tl.load(a + i * 32 + step * 16 + k[None, :]), tl.load(b + (step * 16 + k[:, None]) * N + j))
    tl.store(c + i * N + j, total, i < rows)


def test_a_total_of_products_stays_in_l0c(ascend_target):
    n = 256
    a, b, c = torch.randint(4, (128, 32)).half(), torch.randint(4, (32, n)).half(), torch.ones(100, n).half()
    kernel = as_launched(attempt_of(lambda: summed_products[(1,)](a, b, c, 2, 100, n)))
    assert torch.equal(c.float(), a[:100].float() @ b.float())
    (fetch,) = instructions(kernel, "Fixpipe", "FixpipeCast", "FixpipeToUb")
    product = instructions(kernel, "Mmad")[-1]
    loops = [list(op.regions[0].walk()) for op in kernel.body.walk() if op.kind is ops.FOR]
    assert any(product in body and fetch not in body for body in loops)


@triton.jit
def unrolled_products(a, c):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for step in tl.static_range(2):
        total += tl.dot(tl.load(a + step * 256 + square), tl.load(a + square))
    tl.store(c + square, total)


def test_a_total_may_start_outside_any_loop(ascend_target):
    a, c = torch.randint(4, (2, 16, 16)).half(), torch.ones(16, 16)
    unrolled_products[(1,)](a, c)
    assert torch.equal(c, (a.float() @ a[0].float()).sum(0))


@triton.jit
def on_narrow_integers(x, y, out):
    i = tl.arange(0, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, tl.where(a < b, (a >> 3) & 15, (a ^ b) + a + 7).to(tl.int32) * 257 + i // 12 + a.to(tl.int32) % 8)


@pytest.mark.parametrize(("dtype", "to"), [(torch.uint8, torch.int16), (torch.int16, torch.int8)])
def test_narrow_integers_and_constant_divisors_are_vector_code(dtype, to):
    (a, b), out = torch.randint(1 << 16, (2, 256)).to(dtype), torch.zeros(256, dtype=to)
    assert not scalar_loops(lambda: on_narrow_integers[(1,)](a, b, out))
    chosen = torch.where(a < b, (a >> 3) & 15, (a ^ b) + a + 7).int()
    assert torch.equal(out, (chosen * 257 + torch.arange(256) // 12 + a.int().fmod(8)).to(to))


@triton.jit
def picked(x, index, out):
    at = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out + at, tl.gather(tl.load(x + at), tl.load(index + at), 1))


def test_a_gather_may_have_undefined_indices_in_the_padding_of_its_rows():
    x, index, out = torch.randn(4, 8), torch.randint(8, (4, 8)), torch.zeros(4, 8)
    picked[(1,)](x, index.int(), out)
    assert torch.equal(out, x.gather(1, index))


@triton.jit
def long_formula(x, scales, rows):
    i, j = tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    value, scale = tl.load(x + i * 128 + j, i < rows), tl.load(scales + i)
    tl.store(x + i * 128 + j, tl.where(i * 2 > j, tl.sigmoid(value) * scale, value + tl.load(scales + j)), i < rows)


def test_the_steps_of_a_formula_on_a_large_tile_fit():
    x, scales, i = torch.randn(128, 128), torch.randn(128), torch.arange(128)
    want = torch.where(i[:, None] * 2 > i, x.sigmoid() * scales[:, None], x + scales).where(i[:, None] < 100, x)
    assert not scalar_loops(lambda: long_formula[(1,)](x, scales, 100))
    torch.testing.assert_close(x, want)


@triton.jit
def quantised(x, out):
    i = tl.arange(0, 128)
    tl.store(out + i, (tl.load(x + i) * 2).to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_floats_are_quantised_by_vector_code(dtype):
    x, out = torch.linspace(torch.iinfo(dtype).min, torch.iinfo(dtype).max, 128), torch.zeros(128, dtype=dtype)
    assert not scalar_loops(lambda: quantised[(1,)](x / 2, out))
    assert torch.equal(out, x.to(dtype))


@triton.jit
def running_sums(x, rows, AXIS: tl.constexpr):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    at, live = x + i * 7 + j, (i < rows) & (j < 7)
    tl.store(at, tl.cumsum(tl.load(at, live, 0), AXIS, reverse=AXIS == 1), live)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_scan_of_floats_is_vector_code(axis):
    x = torch.randint(9, (5, 7)).float()
    want = x.flip(1).cumsum(1).flip(1) if axis else x.cumsum(0)
    assert not scalar_loops(lambda: running_sums[(1,)](x, 5, axis))
    assert torch.equal(x, want)
