"""How tiles move between global memory, shared memory and registers: in what order, and by which instructions."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda_harness import numbers, stages
from harness import ops_named

from bevel.targets.gpu import layouts
from bevel.targets.gpu.nvidia.sm80.mma import accumulator_layout


@pytest.fixture
def ran(cuda_target, monkeypatch):
    """Runs a launch, and gives the IR after each pass."""

    def run(call, arch="sm_90"):
        monkeypatch.setenv("BEVEL_GPU", arch)
        call()
        with monkeypatch.context() as patch:
            return stages(call, patch, arch)

    return run


def widths(kernel):
    return {op.shape[0] * op.pointer.dtype.target.size for op in ops_named(kernel, "load", "store") if op.shape}


@triton.jit
def weighted(x, out, totals, n, picked, BLOCK: tl.constexpr):
    start, total = tl.program_id(0) * n, 0
    for first in range(0, n, BLOCK):
        i = first + tl.arange(0, BLOCK)
        row = tl.load(x + start + i, i < n, 1).to(tl.int32)
        total += tl.sum(row * (i % 5))
        tl.store(out + start + i, tl.where(i == picked, -7, row + i % 3).to(out.dtype.element_ty), i < n)
    tl.store(totals + tl.program_id(0), total)


@pytest.mark.parametrize(
    ("n", "source", "result"), [(4101, torch.bfloat16, torch.float32), (2049, torch.int8, torch.float16)]
)
def test_rows_that_start_anywhere_move_in_vectors(ran, n, source, result):
    x, out, totals = numbers(9, n, source), torch.zeros(9, n, dtype=result), torch.zeros(9, dtype=torch.int32)
    after = ran(lambda: weighted[(9,)](x, out, totals, n, 3, 2048))
    i, padded = torch.arange(-(-n // 2048) * 2048), torch.nn.functional.pad(x.int(), (0, -n % 2048), value=1)
    assert torch.equal(totals.long(), (padded * (i % 5)).sum(1))
    assert torch.equal(out, torch.where(i == 3, -7, padded + i % 3)[:, :n].to(result))
    assert widths(after["lower_loops"]) == {16}


@pytest.mark.parametrize("how", ["scan", "argmax", "weights", "carried"])
def test_a_row_keeps_its_order_where_that_matters(ran, how):
    @triton.jit
    def kernel(x, w, out, n, HOW: tl.constexpr):
        i, held = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
        for k in range(3):
            row = tl.load(x + k * n + i).to(tl.float32)
            if HOW == "scan":
                row = tl.cumsum(row)
            if HOW == "weights":
                row *= tl.load(w + i)
            if HOW == "carried":
                held = tl.maximum(held, row)
                row = held
            tl.store(out + k, tl.argmax(row, 0) if HOW == "argmax" else tl.sum(row))

    x, w, out = numbers(3, 1027), numbers(1, 1024), torch.zeros(3)
    after, rows = ran(lambda: kernel[(1,)](x, w, out, 1027, how)), x[:, :1024].float()
    changed = {"scan": rows.cumsum(1), "weights": rows * w, "carried": rows.clamp(min=0).cummax(0).values}
    assert torch.equal(out, rows.argmax(1).float() if how == "argmax" else changed[how].sum(1))
    assert after["realign_rows"] is after["choose_threads"]


@pytest.mark.parametrize("turns", [False, True])
def test_programs_start_along_the_rows_if_all_tiles_lie_that_way(ran, turns):
    @triton.jit
    def kernel(x, out, rows, columns, TURNS: tl.constexpr):
        i, j = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None], tl.program_id(2) * 16 + tl.arange(0, 16)
        first, inside = tl.program_id(1) * rows * columns, (i < rows) & (j < columns)
        tile = tl.load(x + first + i * columns + j, inside)
        tl.store(out + first + (j * rows + i if TURNS else i * columns + j), tile + 1, inside)

    x = numbers(2 * 37, 40).view(2, 37, 40)
    out = torch.zeros_like(x.mT if turns else x, memory_format=torch.contiguous_format)
    after = ran(lambda: kernel[(5, 2, 3)](x, out, 37, 40, turns))
    assert torch.equal(out, (x.mT if turns else x) + 1)
    assert ("renumbered" in after["start_programs_along_rows"].attrs) != turns


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_tiles_in_a_matmuls_layout_move_as_matrices(ran, arch, by_columns):
    @triton.jit
    def kernel(a, b, c, BY_COLUMNS: tl.constexpr):
        i, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for k in range(0, 192, 64):
            acc += tl.dot(tl.abs(tl.load(a + i[:, None] * 192 + k + i)), tl.load(b + (k + i)[:, None] * 64 + i))
        tl.store(c + (i[:, None] + i * 64 if BY_COLUMNS else i[:, None] * 64 + i), acc.to(tl.float16))

    a, b, c = numbers(64, 192), numbers(192, 64), torch.zeros(64, 64, dtype=torch.float16)
    lowered = ran(lambda: kernel[(1,)](a, b, c, by_columns), arch)["lower_loops"]
    assert torch.equal((c.T if by_columns else c).float(), a.abs().float() @ b.float())
    assert ops_named(lowered, "ldmatrix")
    assert {"transposed" in op.attrs for op in ops_named(lowered, "stmatrix")} == (
        {by_columns} if arch == "sm_90" else set()
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("rows", "depth"), [(64, 64), (128, 32)])
def test_an_operand_that_is_made_from_pairs_is_read_as_matrices(ran, arch, rows, depth):
    @triton.jit
    def kernel(a, b, c, M: tl.constexpr, K: tl.constexpr):
        i, j, step, acc = tl.arange(0, M), tl.arange(0, 64), tl.arange(0, K), tl.zeros((M, 64), tl.float32)
        for k in range(0, 192, K):
            even, odd = tl.split(tl.load(a + i[:, None] * 192 + k + step).reshape(M, K // 2, 2))
            acc += tl.dot(tl.join(even + odd, even - odd).reshape(M, K), tl.load(b + (k + step)[:, None] * 64 + j))
        tl.store(c + i[:, None] * 64 + j, acc)

    a, b, c = numbers(rows, 192), numbers(192, 64), torch.zeros(rows, 64)
    lowered = ran(lambda: kernel[(1,)](a, b, c, rows, depth), arch)["lower_loops"]
    even, odd = a[:, ::2].float(), a[:, 1::2].float()
    assert torch.equal(c, torch.stack([even + odd, even - odd], -1).flatten(1) @ b.float())
    assert any("transposed" not in op.attrs for op in ops_named(lowered, "ldmatrix"))


@pytest.mark.parametrize(("size", "warps", "turned"), [(16, 1, False), (16, 1, True), (32, 2, False)])
def test_a_tf32_product_feeds_the_next_from_registers(ran, size, warps, turned):
    @triton.jit
    def kernel(x, y, out, N: tl.constexpr, TURNED: tl.constexpr):
        at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
        a, b = tl.load(x + at), tl.load(y + at)
        tl.store(out + at, tl.dot(tl.dot(a, b), b.T if TURNED else b))

    x, y, out = numbers(size, size, torch.float32), numbers(size + 1, size, torch.float32)[1:], torch.zeros(size, size)
    after = ran(lambda: kernel[(1,)](x, y, out, size, turned, num_warps=warps))
    assert torch.equal(out, x @ y @ (y.T if turned else y))
    assert ops_named(after["infer_layouts"], "gemm")[-1].lhs.type.scope.startswith("registers")


@pytest.mark.parametrize("columns", [16, 32, 64])
def test_the_swizzle_by_sectors_spreads_all_that_a_warp_reads_of_tf32(columns):
    offsets = layouts.shared_offset(np.indices((16, columns)), (16, columns), 4, by_sectors=True)
    assert sorted(offsets.ravel()) == list(range(16 * columns))
    for words in (offsets[:4, :8], offsets[:8:2, 8:16], offsets[1:8:2, :8], offsets[8:, 4:8]):
        assert len(set(words.ravel() % 32)) == 32


def test_columns_of_a_buffer_in_rows_meet_in_the_banks():
    along, down = (layouts.blocked((128, 128), 128, inner, 8) for inner in (1, 0))
    assert layouts.bank_passes(along, (128, 128), 2, False) == 0.5
    assert layouts.bank_passes(down, (128, 128), 2, False) == 16
    assert layouts.bank_passes(accumulator_layout((128, 128), 128, True), (128, 128), 2, True) == 0.5


def test_a_recurrence_loads_its_next_row_early(ran):
    @triton.jit
    def kernel(x, out, steps):
        i, state = tl.arange(0, 32), tl.zeros((32,), tl.float32)
        for step in range(steps):
            state = tl.load(x + step * 32 + i) - tl.max(state)
        tl.store(out + i, state)

    x, out, state = numbers(5, 32, torch.float32), torch.zeros(32), torch.zeros(32)
    after = ran(lambda: kernel[(1,)](x, out, 5))
    for row in x:
        state = row - state.max()
    assert torch.equal(out, state)
    assert any("prefetched" in op.attrs for op in ops_named(after["prefetch_loads"], "copy_in"))
