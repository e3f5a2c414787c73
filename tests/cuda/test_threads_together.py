"""What threads do together or in vectors, on the emulator and as printed: reductions, atomics, prefetches."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda_harness import numbers
from harness import use_target

import bevel
import bevel.language as T

pytest_plugins = ["model.fixtures"]


@pytest.fixture(params=["emulated", "printed", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    """The model, if the printed text is what runs."""
    model = request.getfixturevalue("printed") if request.param == "printed" else None
    use_target("cuda" if request.param == "cuda" else "cuda-sim", monkeypatch)
    monkeypatch.setenv("BEVEL_GPU", "sm_90")
    return model


@triton.jit
def then(scale, shift, next_scale, next_shift):
    """Composes two affine maps, so the order matters."""
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def along(x, totals, scans, n, R: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr):
    row, column = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    at, kept = row * C + column, tl.arange(0, R if AXIS else C)
    tile, inside = tl.load(x + at), (column if AXIS else row) < n
    tl.store(totals + kept, tl.sum(tl.where(inside, tile, 0), AXIS))
    tl.store(totals + kept.numel + kept, tl.max(tile.to(tl.float32), AXIS))
    tl.store(totals + 2 * kept.numel + kept, tl.argmin(tile, AXIS))
    tl.store(scans + at, tl.cumsum(tile, AXIS, reverse=True))
    tl.store(scans + R * C + at, tl.associative_scan((tile | 1, tile), AXIS, then)[1])


def check_along(rows, columns, axis):
    x, length = (
        torch.randint(-999, 999, (rows, columns), generator=torch.Generator().manual_seed(0)).int(),
        (rows, columns)[axis],
    )
    totals, scans, n = torch.ones(3, x.numel() // length).int(), torch.ones(2, rows, columns).int(), length * 3 // 4 + 1
    along[(1,)](x, totals, scans, n, rows, columns, axis)
    assert totals.tolist() == [y.tolist() for y in (x.narrow(axis, 0, n).sum(axis), x.amax(axis), x.argmin(axis))]
    assert torch.equal(scans[0], x.flip(axis).cumsum(axis).flip(axis).int())
    shift = 0
    for step, got in zip(x.unbind(axis), scans[1].unbind(axis)):
        assert torch.equal(got, shift := shift * (step | 1) + step)


@pytest.mark.parametrize(("rows", "columns", "axis"), [(16, 128, 1), (64, 64, 0)])
def test_reductions_and_scans(machine, rows, columns, axis):
    check_along(rows, columns, axis)


@pytest.mark.parametrize(
    ("rows", "columns", "axis"),
    [(1, 8, 1), (1, 16384, 1), (1, 32768, 1), (8, 1024, 1), (512, 4, 0), (256, 8, 1), (4, 512, 0)],
)
def test_reductions_and_scans_of_other_shapes(cuda_target, rows, columns, axis):
    check_along(rows, columns, axis)


@triton.jit
def accumulate(x, totals, olds, n, SEM: tl.constexpr):
    i = tl.arange(0, 2048)
    values = tl.load(x + i)
    tl.atomic_add(totals + i, values, mask=i < n, sem=SEM)
    tl.store(olds + i, tl.atomic_add(totals + i, values, mask=i < n, sem=SEM), mask=i < n)


@pytest.mark.parametrize(
    ("arch", "dtype", "sem", "n", "form"),
    [
        ("sm_90", torch.bfloat16, "relaxed", 2000, "v4.bf16x2"),
        ("sm_90", torch.float16, "acq_rel", 1995, "v4.f16x2"),
        ("sm_90", torch.float32, "release", 2000, "v4.f32"),
        ("sm_80", torch.float16, "relaxed", 2000, "noftz.f16x2"),
    ],
)
def test_atomic_additions_take_vectors(machine, monkeypatch, arch, dtype, sem, n, form):
    monkeypatch.setenv("BEVEL_GPU", arch)
    x, totals, olds = numbers(1, 2048, dtype)[0], torch.ones(2048, dtype=dtype), torch.ones(2048, dtype=dtype)
    accumulate[(1,)](x, totals, olds, n, sem)
    x[n:] = 0
    assert torch.equal(olds, 1 + x) and torch.equal(totals, 1 + 2 * x)
    if machine:
        assert form in machine.text and "atomic_change" not in machine.text
        # Fences stand round all of a thread's atomics, and each of those is relaxed.
        assert machine.text.count("fence.acq_rel.gpu") == {"relaxed": 0, "release": 2, "acq_rel": 4}[sem]
        assert set(re.findall(r'"(?:atom|red)\.(\w+)', machine.text)) == {"relaxed"}


def test_atomic_additions_of_the_tile_language_take_vectors(machine):
    @bevel.jit
    def gather_up(X, Total):
        X: T.Tensor((3, 20, 64), "float32")
        Total: T.Tensor((20, 64), "float32")
        with T.Kernel(3, threads=64) as block:
            part = T.alloc_fragment((32, 64), "float32")
            T.copy(X[block, 0, 0], part)
            for i, j in T.Parallel(32, 64):
                T.atomic_add(Total[i, j], part[i, j])

    gather_up(x := numbers(60, 64, torch.float32).view(3, 20, 64), total := torch.ones(20, 64))
    assert torch.equal(total, 1 + x.sum(0))
    assert not machine or "v4.f32" in machine.text


@triton.jit
def compare(out, starts, wide):
    i, start = tl.arange(0, 1024), tl.load(starts + tl.program_id(0))
    label = tl.load(wide + tl.program_id(0))
    flags = (start + i == label) + 2 * (start + i < label.to(tl.int32)) + 4 * (i + 3 <= start) + 8 * (i != start)
    tl.store(out + tl.program_id(0) * 1024 + i, flags)


def test_comparisons_of_indices_near_the_ends_of_their_types(machine):
    edges = [0, 5, 700, -5, 2**31 - 500, 2**31 - 1, -(2**31), 9 - 2**31]
    starts, labels = (x.ravel() for x in np.meshgrid(np.int32(edges), [*edges, 2**31, 2**32 + 5, 700 - 2**32]))
    out = torch.zeros(len(starts), 1024, dtype=torch.int32)
    compare[(len(starts),)](out, torch.from_numpy(starts), torch.from_numpy(labels))
    i, start, label = np.arange(1024, dtype=np.int32), starts[:, None], labels[:, None]
    want = (start + i == label) + 2 * (start + i < label.astype(np.int32)) + 4 * (i + 3 <= start) + 8 * (i != start)
    np.testing.assert_array_equal(out, want)


@triton.jit
def running_peaks(x, scales, out, rows, n, stride):
    row, peak = tl.arange(0, 4)[:, None], tl.full((4, 1), -9.0, tl.float32)
    for step in range(tl.cdiv(n, 256)):
        column = step * 256 + tl.arange(0, 256)[None, :]
        inside = (row < rows) & (column < n)
        tile = tl.load(x + row * stride + column, mask=inside, other=-9) * tl.load(scales + step)
        peak = tl.maximum(peak, tl.max(tile, 1, keep_dims=True))
        tl.store(out + row, peak, mask=row < rows)


@pytest.mark.parametrize("n", [16, 512, 784])
def test_prefetches_stay_within_what_the_loop_loads(machine, monkeypatch, n):
    """Both machines fault on a prefetch of memory that is not there."""
    monkeypatch.setenv("BEVEL_DISABLE_PASSES", "prefetch_loads")  # which would take such small tiles into registers
    x, scales, out = numbers(3, n, torch.float32), torch.arange(1.0, 1 + triton.cdiv(n, 256)), torch.zeros(3)
    running_peaks[(1,)](x, scales, out, 3, n, n)
    assert torch.equal(out, (x * scales.repeat_interleave(256)[:n]).amax(1))
    assert not machine or machine.text.count("prefetch.global.L2") >= 2


def test_neighbours_that_one_iteration_reads_are_one_vector(machine):
    @bevel.jit
    def mix(X):
        X: T.Tensor((16, 128), "float16")
        Y = T.empty((16, 31), "float16")
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 128), "float16")
            T.copy(X, tile)
            for i, j in T.Parallel(16, 31):
                pair = tile[i, 4 * j + 3] * tile[i, 4 * j + 2]
                Y[i, j] = pair - tile[i, 4 * j + 1] + 2 * tile[i, 4 * j + 4]
        return Y

    x = numbers(16, 128)
    assert torch.equal(mix(x), (x[:, 3::4] * x[:, 2::4] - x[:, 1::4])[:, :31] + 2 * x[:, 4::4])
    assert not machine or "= *(Vector<4>*)" in machine.text
