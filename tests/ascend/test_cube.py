"""The cube path: right at any size, with the work where it should be."""

import pytest
import torch
import triton
import triton.language as tl
from ascend_harness import as_launched, attempt_of, instructions, simulated
from cuda.matmul_generator import Case
from harness import use_target
from shrinking import for_each

from bevel.driver import launch
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.machine import CHIPS
from bevel.targets.ascend.ops import INSTRUCTION


def whole_numbers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def matmul(
    a, b, c, M, N, K, B: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, LOOPS: tl.constexpr
):
    z = tl.arange(0, B)[:, None, None]
    i, j = tl.arange(0, BM)[None, :, None], tl.arange(0, BN)[None, None, :]
    total = tl.zeros((B, BM, BN), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, K if LOOPS else BK, BK):
        k = first + tl.arange(0, BK)
        left = tl.load(a + z * M * K + i * K + k[None, None, :], (i < M) & (k[None, None, :] < K), 0)
        right = tl.load(b + z * K * N + k[None, :, None] * N + j, (k[None, :, None] < K) & (j < N), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + z * M * N + i * N + j, total, (i < M) & (j < N))


@triton.jit
def flat_matmul(
    a, b, c, M, N, K, a0, a1, b0, b1, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, LOOPS: tl.constexpr
):
    i, j = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, K if LOOPS else BK, BK):
        k = first + tl.arange(0, BK)
        left = tl.load(a + i * a0 + k[None, :] * a1, (i < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * b0 + j * b1, (k[:, None] < K) & (j < N), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + i * N + j, total, (i < M) & (j < N))


def multiplied(sizes, blocks, dtype=torch.float16, out=None, turned=""):
    (m, n, k), wide = sizes, torch.int32 if dtype is torch.int8 else torch.float32
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    a, b = (x.T.contiguous().T if name in turned else x for name, x in zip("ab", (a, b)))
    c = torch.full((m, n), 7, dtype=out or wide)
    attempt = attempt_of(lambda: flat_matmul[(1,)](a, b, c, m, n, k, *a.stride(), *b.stride(), *blocks, k > blocks[2]))
    assert torch.equal(c, (a.double() @ b.double()).to(c.dtype))
    return attempt


def vector_work(kernel):
    names = (op.attrs["name"] for op in core_regions(kernel)[-1].walk() if op.kind is INSTRUCTION)
    return [name for name in names if name.startswith("DataCopy")]


@pytest.mark.parametrize(
    ("sizes", "blocks", "dtype", "out", "turned"),
    [
        ((100, 240, 150), (128, 256, 64), torch.float16, torch.float16, ""),
        ((300, 256, 100), (512, 256, 32), torch.bfloat16, torch.bfloat16, "b"),  # more than L0C holds, in a loop
        ((500, 208, 32), (512, 256, 32), torch.float16, None, "a"),  # and outside one
        ((60, 64, 2000), (64, 64, 2048), torch.float16, None, ""),  # more than L1 holds
        ((16, 16, 4096), (16, 16, 4096), torch.int8, None, "b"),  # more than Mmad's field for k holds
        ((40, 48, 72), (64, 64, 32), torch.float32, None, ""),
        ((40, 48, 72), (64, 64, 32), torch.float32, None, "a"),
        ((120, 112, 200), (128, 128, 256), torch.float32, None, "a"),
        ((40, 48, 100), (64, 64, 64), torch.int8, None, "a"),
    ],
)
def test_the_cube_core_does_a_plain_matmul_alone(ascend_target, sizes, blocks, dtype, out, turned):
    assert not vector_work(as_launched(multiplied(sizes, blocks, dtype, out, turned)))


@pytest.mark.parametrize(("dtype", "turned"), [(torch.float32, "a"), (torch.int8, "a")])
def test_so_it_does_on_the_model(ascend_target, models, monkeypatch, dtype, turned):
    a, b = whole_numbers(72, 40, dtype=dtype).T, whole_numbers(72, 48, dtype=dtype)
    a, c = a if turned else a.contiguous(), torch.zeros(40, 48, dtype=torch.int32 if dtype is torch.int8 else dtype)
    monkeypatch.setattr(launch, "watchers", [models(ascend_target).run])
    flat_matmul[(1,)](a, b, c, 40, 48, 72, *a.stride(), *b.stride(), 64, 64, 32, True)
    assert torch.equal(c, (a.double() @ b.double()).to(c.dtype))


def test_columns_that_fixpipe_cannot_write_go_by_way_of_the_vector_cores(ascend_target):
    kernel = as_launched(multiplied((250, 250, 100), (256, 256, 64), out=torch.float16))
    assert vector_work(kernel)
    assert kernel.attrs["vector_cores"] == 2


@pytest.mark.parametrize("k", [0, 20, 70])
def test_batches_are_on_the_cube(ascend_target, k):
    a, b, c = whole_numbers(4, 30, k), whole_numbers(4, k, 16), torch.ones(4, 30, 16)
    kernel = as_launched(attempt_of(lambda: matmul[(1,)](a, b, c, 30, 16, k, 4, 32, 16, 32, k != 20)))
    assert torch.equal(c, a.float() @ b.float())
    assert instructions(kernel, "Mmad")
    assert not k or not vector_work(kernel)


def test_a_sum_of_negative_zeros_that_starts_from_zero_is_zero(ascend_target):
    a, b, c = -torch.zeros(16, 16).half(), torch.ones(16, 16).half(), torch.ones(16, 16)
    flat_matmul[(1,)](a, b, c, 16, 16, 16, 16, 1, 16, 1, 16, 16, 16, False)
    assert not c.view(torch.int32).any()


@pytest.mark.parametrize("block", [64, 512])
def test_the_result_may_overwrite_an_operand(ascend_target, block):
    a, b = whole_numbers(block, 32, dtype=torch.float32), whole_numbers(32, 256, dtype=torch.float32)
    memory = torch.zeros(block * 256)
    (left := memory[-block * 32 :].view(block, 32)).copy_(a)
    flat_matmul[(1,)](left, b, memory, block, 256, 32, 32, 1, 256, 1, block, 256, 32, False)
    assert torch.equal(memory.view(block, 256), a @ b)


@triton.jit
def attention(q, k, v, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SCALES_KEYS: tl.constexpr):
    i, d = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + i * D + d, i < length, 0)
    peak, total, acc = (
        tl.full((BM,), -float("inf"), tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.zeros((BM, D), tl.float32),
    )
    for first in range(0, length, BN):
        j = first + tl.arange(0, BN)
        keys = tl.load(k + j[:, None] * D + d, j[:, None] < length, 0)
        scores = tl.dot(queries, (keys * 0.125).to(keys.dtype).T) if SCALES_KEYS else tl.dot(queries, keys.T) * 0.125
        scores = tl.where(j[None, :] < length, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + j[:, None] * D + d, j[:, None] < length, 0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(out + i * D + d, acc / total[:, None], i < length)


def attended(length, blocks=(64, 64, 64), scales_keys=False, in_place=False, **options):
    q, k, v = (torch.randn(length, blocks[0], generator=torch.Generator().manual_seed(x)).half() for x in range(3))
    want = ((q.float() @ k.float().T * 0.125).softmax(1) @ v.float())[: blocks[1]]
    out = q if in_place else torch.zeros_like(q)
    attempt = attempt_of(lambda: attention[(1,)](q, k, v, out, length, *blocks, scales_keys, **options))
    torch.testing.assert_close(out[: blocks[1]].float(), want, atol=5e-3, rtol=5e-3)
    return attempt


@pytest.mark.parametrize(("chip", "scales_keys"), [("ascend-a2", True), ("ascend-950", False)])
def test_skewed_stages_are_right_for_any_count_of_iterations(monkeypatch, chip, scales_keys):
    use_target(chip, monkeypatch)
    for length in (5, 33, 70, 101, 150):
        attended(length, (32, 32, 32), scales_keys)


def test_attention_keeps_the_vector_cores_busy_even_in_place():
    attempt = attended(400, in_place=True)
    estimate = simulated(kernel := as_launched(attempt), attempt)
    assert kernel.attrs["vector_cores"] == 2
    assert estimate.busiest[0] == "V"
    assert estimate.busiest[1] > 0.75


@triton.jit
def ragged_batch(a, b, c, ends):
    i, first = tl.arange(0, 16), tl.load(ends + tl.program_id(0))
    at, total = i[:, None] * 16 + i[None, :], tl.zeros((16, 16), tl.float32)
    for k in range(first, tl.load(ends + tl.program_id(0) + 1)):
        total += tl.dot(tl.load(a + k * 256 + at), tl.load(b + tl.load(ends + k % 2) * 256 + at))
    tl.store(c + first * 256 + at, total)


def test_the_cube_core_follows_loaded_bounds_where_arguments_overlap(ascend_target):
    a, b, ends = whole_numbers(5, 16, 16), whole_numbers(3, 16, 16), torch.tensor([0, 2, 5], dtype=torch.int32)
    products = a.float() @ b[[0, 2, 0, 2, 0]].float()
    kernel = as_launched(attempt_of(lambda: ragged_batch[(2,)](a, b, a, ends)))
    assert torch.equal(a[[0, 2]].float(), torch.stack([products[:2].sum(0), products[2:].sum(0)]))
    assert len(instructions(kernel, "DataCopyNd2Nz")) >= 2
    assert vector_work(kernel).count("DataCopyOut") == 1


def test_attention_on_tiles_that_need_strips():
    attended(300, (256, 256, 128))


@triton.jit
def overlapping_stores(a, out, COUNT: tl.constexpr):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    x = tl.load(a + at)
    total = tl.zeros((128, 128), tl.float32)
    for k in tl.static_range(COUNT):
        total += tl.abs(tl.dot(x + k, (x - k).T))
    tl.store(out + at, total)
    tl.store(out + 64 + at, total, at < 128 * 127)


def test_stores_that_overlap_keep_their_order_between_the_vector_cores(ascend_target):
    a, out = whole_numbers(128, 128), torch.zeros(128 * 128)
    overlapping_stores[(1,)](a, out, 2)
    want = sum(((a.float() + k) @ (a.float() - k).T).abs() for k in range(2)).flatten()
    want[64:-64] = want[:-128].clone()
    assert torch.equal(out, want)


def test_generated_matmuls_agree_with_numpy(seeds, monkeypatch):
    use_target([*CHIPS][seeds.start // len(seeds) % 2], monkeypatch)

    @for_each(Case, seeds[2:3])  # each takes seconds
    def check(case):
        for got, want in zip(case.by_triton(), case.by_numpy()):
            assert torch.equal(got, want)
