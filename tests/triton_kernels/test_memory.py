"""Masked lanes, overlapping arguments, wrapping offsets, descriptors and block pointers."""

import math

import pytest
import torch
import triton
import triton.language as tl
from fences import fenced
from triton.tools.tensor_descriptor import TensorDescriptor

from bevel.targets.cpu.machine import cpu_named, runs_here


@triton.jit
def copy_rows(src, dst, rows, cols, shift, KIND: tl.constexpr):
    r, c = tl.arange(0, 8)[:, None] - shift, tl.arange(0, 64)[None, :] - shift
    at = r * cols + c
    live = (r >= 0) & (r < rows) & (c >= 0) & (c < cols)
    if KIND == "discrete":
        live = (at >= 0) & (at < rows * cols) & (c * c < cols * cols) & (c // 64 == 0)
    if KIND == "column-major":
        at = c * rows + r
    if KIND == "gather":
        at = (at * 7 + rows * cols) % (rows * cols) + tl.where(live, 0, rows * cols)
    x = tl.load(src + at, mask=live, other=0)
    tl.store(dst + at, x + (tl.sum(x) * 0).to(x.dtype), mask=live)


@pytest.mark.parametrize("setting", ["native", "x86-64-v3", "x86-64-v2", "reference"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
def test_a_masked_lane_never_touches_memory(setting, dtype, monkeypatch):
    if setting == "reference" or runs_here(cpu_named(setting)):
        monkeypatch.setenv("BEVEL_TARGET" if setting == "reference" else "BEVEL_CPU", setting)
    for kind in ("box", "discrete", "column-major", "gather"):
        for at_end, shift in ((True, 0), (False, 2)):
            src, dst = fenced(5 * 37, dtype, at_end), fenced(5 * 37, dtype, at_end)
            src.copy_(torch.arange(5 * 37) % 100)
            copy_rows[(1,)](src, dst, 5, 37, shift, kind)
            assert torch.equal(dst, src), kind


@triton.jit
def scaled(src, dst, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(dst + i, tl.load(src + i, mask=i < n) * 2, mask=i < n)


@pytest.mark.parametrize("shift", [0, 1, 17, -1])
def test_one_kernel_serves_separate_and_overlapping_arguments(target, shift):
    for shares in (False, True, False):
        data = torch.arange(300.0)
        # Two tensors, and two storages, over one allocation.
        other = torch.from_numpy(data.numpy()[10:]) if shares else data[10:].clone()
        want = data[20:220] * 2
        scaled[(1,)](data[20:], other[10 + shift :], 200, 256)
        assert torch.equal(other[10 + shift : 210 + shift], want)


@triton.jit
def wrapping(src, starts, masks, values, start, bound, LOADED: tl.constexpr):
    i = tl.arange(0, 32)
    at = (tl.load(starts) if LOADED else start) + i
    tl.store(masks + i, 1, mask=at < bound)
    tl.store(values + i, tl.load(src + 2**31 + at, mask=at < 0, other=-1))


@pytest.mark.parametrize("loaded", [False, True])
def test_offsets_that_wrap_inside_a_tile(target, loaded):
    src = torch.arange(32, dtype=torch.int8)
    for start, bound in ((0, 9), (2**31 - 10, 2**31 - 5), (2**31 - 10, 7), (3, 9)):
        masks, values = torch.zeros(2, 32, dtype=torch.int8)
        wrapping[(1,)](src, torch.tensor([start], dtype=torch.int32), masks, values, start, bound, loaded)
        at = (start + torch.arange(32)).to(torch.int32)
        assert masks.bool().tolist() == (at < bound).tolist()
        assert values.tolist() == [offset + 2**31 if offset < 0 else -1 for offset in at.tolist()]


@triton.jit
def normalise(src, dst, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(src + tl.program_id(0) * n + i, mask=i < n, other=0.0)
    tl.store(dst + tl.program_id(0) * n + i, x / tl.max(x), mask=i < n)


@pytest.mark.not_on_ascend("it does not fit in UB")
def test_a_million_element_tile(target):
    x = torch.rand(3, 2**20 - 5)
    out = torch.empty_like(x)
    normalise[(3,)](x, out, x.shape[1], 2**20)
    assert torch.equal(out, x / x.amax(1, keepdim=True))


@triton.jit
def sum_through_table(table, out, count):
    total = tl.zeros((8,), tl.float32)
    for k in range(count):
        total += tl.load(tl.load(table + k).to(tl.pointer_type(tl.float32)) + tl.arange(0, 8))
    rows = tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 8), total + tl.sum(tl.load(rows[:, None] + tl.arange(0, 8)[None, :]), 0))


@pytest.mark.host_only
def test_pointer_tables(target):
    parts, out = [torch.randn(8) for _ in range(3)], torch.empty(8)
    sum_through_table[(1,)](torch.tensor([part.data_ptr() for part in parts]), out, 3)
    torch.testing.assert_close(out, 2 * parts[0] + 2 * parts[1] + parts[2])


@triton.jit
def transposed_by_descriptors(src, dst, rows, cols, ON_HOST: tl.constexpr, PADDING: tl.constexpr):
    if ON_HOST:
        source = src
    else:
        source = tl.make_tensor_descriptor(src, [rows, cols], [cols, 1], [8, 16], padding_option=PADDING)
    sink = tl.make_tensor_descriptor(dst, [48, 16], [16, 1], [16, 8])
    for column in range(0, source.shape[1], 16):
        sink.store([column, tl.program_id(0) * 8], source.load([tl.program_id(0) * 8 - 1, column]).T)


@pytest.mark.parametrize("padding", ["zero", "nan"])
@pytest.mark.parametrize("on_host", [False, True])
def test_tensor_descriptors(target, on_host, padding):
    x, out = torch.randn(11, 36), torch.ones(48, 16)
    source = TensorDescriptor.from_tensor(x, [8, 16], padding) if on_host else x
    transposed_by_descriptors[(2,)](source, out, 11, 36, on_host, padding)
    want = torch.nn.functional.pad(x, (0, 12, 1, 4), value=math.nan if padding == "nan" else 0).T
    torch.testing.assert_close(out, want, rtol=0, atol=0, equal_nan=True)


@triton.jit
def rows_by_descriptor(src, picks, dst, totals):
    rows = tl.load(picks + tl.arange(0, 8))
    picked = tl.make_tensor_descriptor(src, [10, 24], [24, 1], [1, 16]).gather(rows, 16)
    tl.make_tensor_descriptor(dst, [10, 24], [24, 1], [1, 16]).scatter(picked, rows, 0)
    tl.make_tensor_descriptor(totals, [8, 4], [4, 1], [8, 16]).atomic_add([0, 0], picked)


def test_descriptor_gather_scatter_and_reduce(target):
    x, out, totals = torch.randn(10, 24), torch.zeros(10, 24), torch.ones(8, 4)
    picks = torch.tensor([9, 2, 0, 5, 7, 1, 3, 12], dtype=torch.int32)
    rows_by_descriptor[(1,)](x, picks, out, totals)
    want = torch.zeros(10, 24)
    want[picks[:7], :8] = x[picks[:7], 16:]
    assert torch.equal(out, want)
    assert torch.equal(totals, torch.cat([x[picks[:7], 16:20] + 1, torch.ones(1, 4)]))


@triton.jit
def resample(src, dst, step, start):
    i = tl.arange(0, 64)
    tl.store(dst + i, tl.load(src + (i * step).to(tl.int32) + (start * step).to(tl.int32)))


@pytest.mark.parametrize("step", [0.25, 2.0])
def test_addresses_that_come_of_floats(target, step):
    x, out = torch.randn(200), torch.empty(64)
    resample[(1,)](x, out, step, 20)
    assert torch.equal(out, x[(torch.arange(64) * step).int() + int(20 * step)])


@triton.jit
def row_sums_by_block_pointer(src, dst, rows, cols):
    block = tl.make_block_ptr(src, (rows, cols), (cols, 1), (tl.program_id(0) * 4, 0), (4, 16), (1, 0))
    total = tl.zeros((4,), tl.float32)
    for _ in range(0, cols, 16):
        total += tl.sum(tl.load(block, boundary_check=(0, 1), padding_option="zero"), 1)
        block = tl.advance(block, (0, 16))
    tl.store(tl.make_block_ptr(dst, (rows,), (1,), (tl.program_id(0) * 4,), (4,), (0,)), total, boundary_check=(0,))


@pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="Triton 3.9 removed block pointers"
)
def test_block_pointers(target):
    x, out = fenced(7 * 45, torch.float32).view(7, 45).normal_(), fenced(7, torch.float32)
    row_sums_by_block_pointer[(2,)](x, out, 7, 45)
    torch.testing.assert_close(out, x.sum(1))
