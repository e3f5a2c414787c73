"""Bulk copies, the producer warp, late waits and persistent grids: when they are chosen, and that they are right."""

import pytest
import torch
import triton
import triton.language as tl
from cuda_harness import gemm, halves, numbers, stages
from gpu_sweep import full_attention, strided_matmul
from harness import ops_named

import bevel
from bevel.driver import launch
from bevel.ir.rewrite import rewrite
from bevel.runtime.arguments import Packer
from bevel.targets.gpu.layouts import Layout
from bevel.targets.gpu.nvidia.target import emulate
from bevel.targets.gpu.passes.occupancy import MANY_PROGRAMS


def run_matmul(a, b, tiles, wraps=False, c=None):
    (m, k), n = a.shape, b.shape[1]
    c = torch.ones(m, n, dtype=torch.float16) if c is None else c
    grid = (triton.cdiv(m, tiles[0]) * triton.cdiv(n, tiles[1]),)
    strided_matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tiles, wraps)
    return c


@pytest.fixture
def refuted(monkeypatch):
    """The assumptions that the launches so far did not meet."""
    found = set()
    monkeypatch.setattr(launch, "observers", [lambda attempt: found.update(attempt.options.refuted - {MANY_PROGRAMS})])
    strided_matmul.device_caches.clear()
    return found


@pytest.mark.parametrize("without", ["", "multicast_in_clusters", "persist_programs,delay_waits"])
@pytest.mark.parametrize(
    ("dtype", "sizes", "tiles", "transposed", "wraps"),
    [
        (torch.float16, (136, 264, 200), (128, 256, 64), "", False),
        (torch.float16, (328, 72, 136), (64, 64, 32), "a", True),
        (torch.bfloat16, (131, 48, 24), (64, 16, 64), "b", True),
        (torch.bfloat16, (264, 32, 48), (512, 32, 16), "ab", False),
        (torch.float8_e4m3fn, (130, 264, 208), (128, 256, 128), "b", False),
        (torch.float8_e5m2, (64, 40, 80), (64, 32, 32), "b", True),
        (torch.float32, (70, 40, 44), (64, 32, 32), "b", False),
    ],
)
def test_products_fed_by_bulk_copies(
    cuda_target, refuted, monkeypatch, without, dtype, sizes, tiles, transposed, wraps
):
    monkeypatch.setenv("BEVEL_DISABLE_PASSES", without)
    m, n, k = sizes
    a = numbers(k, m, dtype).T if "a" in transposed else numbers(m, k, dtype)
    b = numbers(n, k, dtype).T if "b" in transposed else numbers(k, n, dtype)
    assert torch.equal(run_matmul(a, b, tiles, wraps).double(), a.double() @ b.double())
    assert not refuted


def test_eight_bit_floats_that_are_not_contiguous_along_k(cuda_target, refuted):
    a, b = numbers(64, 80, torch.float8_e4m3fn), numbers(80, 48, torch.float8_e4m3fn)
    assert torch.equal(run_matmul(a, b, (64, 32, 32)).double(), a.double() @ b.double())
    assert not refuted


def test_integers_on_wgmma(cuda_target):
    from test_matmuls import matmul

    a, b, c = numbers(72, 208, torch.int8), numbers(48, 208, torch.int8).T, torch.ones(72, 48, dtype=torch.int32)
    matmul[(2, 2)](a, b, c, 72, 48, 208, *a.stride(), *b.stride(), 64, 32, 64, False)
    assert torch.equal(c, a.int() @ b.int())


@pytest.mark.parametrize(("d", "rows"), [(32, 128), (64, 64)])
def test_attention_with_transposed_keys(cuda_target, d, rows):
    q, k, v, out = (x.clone() for x in torch.randn(4, 1, 3, 150, d, generator=torch.Generator().manual_seed(d)).half())
    full_attention[(triton.cdiv(150, rows), 3)](q, k, v, out, 150, d**-0.5, d, rows, 32)
    want = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(out.float(), want, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    ("make", "assumption"),
    [
        (lambda: (numbers(64, 80)[:, :76], numbers(76, 64), None), "fits-tensor-maps"),
        (lambda: (numbers(1, 80).expand(64, 80), numbers(80, 64), None), "fits-tensor-maps"),
        (lambda: tuple(numbers(192, 64).view(3, 64, 64)), "no-overlap-0-2"),
    ],
)
def test_a_launch_that_does_not_fit_gets_the_other_variant(cuda_target, refuted, make, assumption):
    a, b, c = make()
    assert torch.equal(run_matmul(a, b, (64, 64, 32), c=c).double(), a.double() @ b.double())
    assert assumption in refuted


@triton.jit
def grouped(a, b, c, ends, K, OTHER: tl.constexpr):
    """Each program's rows, and so its number of tiles, come from memory."""
    first, end, i = tl.load(ends + tl.program_id(0)), tl.load(ends + tl.program_id(0) + 1), tl.arange(0, 64)
    while first < end:
        is_row, acc = (i < end - first)[:, None], tl.zeros((64, 64), tl.float32)
        for done in range(0, K, 64):
            k = done + i
            x = tl.load(a + first * K + i[:, None] * K + k, is_row & (k < K), OTHER)
            acc += tl.dot(x, tl.load(b + tl.program_id(0) * K * 64 + k[:, None] * 64 + i, (k < K)[:, None], 0))
        tl.store(c + first * 64 + i[:, None] * 64 + i, acc, is_row)
        first += 64


@pytest.mark.parametrize("other", [0, 1])
def test_bounds_and_addresses_that_only_the_program_knows(cuda_target, monkeypatch, other):
    a, b, c, ends = numbers(210, 144), numbers(3 * 144, 64), torch.zeros(210, 64).half(), [0, 133, 133, 203]
    call = lambda: grouped[(3,)](a, b, c, torch.tensor(ends, dtype=torch.int32), 144, other)  # noqa: E731
    call()
    want = [a[x:y].double() @ right.double() for x, y, right in zip(ends, ends[1:], b.view(3, 144, 64))]
    assert torch.equal(c.double(), torch.cat([*want, torch.zeros(7, 64)]))
    assert bool(ops_named(stages(call, monkeypatch)["lower_loops"], "bulk_load")) == (other == 0)


def test_each_pass_does_its_part(monkeypatch):
    after = stages(lambda: run_matmul(numbers(72, 136).T, numbers(72, 64), (64, 64, 32), wraps=True), monkeypatch)
    assert not any("unless" in op.named for op in ops_named(after["structure_addresses"], "load"))
    shapes = [ops_named(after[x], "copy_in")[0].shape for x in ("bufferize", "orient_tiles")]
    assert shapes == [(64, 32), (32, 64)]
    assert all("bulk" in op.attrs for op in ops_named(after["plan_bulk_copies"], "copy_in", "copy_out"))
    assert not ops_named(after["persist_programs"], "program_id")
    producer, consumers = (
        {op.kind.name for op in x.walk()} for x in ops_named(after["specialise_warps"], "roles")[0].regions
    )
    assert {"bulk_load", "gemm", "bulk_store"} & producer == {"bulk_load"} != {"bulk_load"} & consumers
    # One loop does the edge too, and leaves one matmul in flight.
    assert len({op.args[0] for op in ops_named(after["specialise_warps"], "bulk_load")}) == 2
    assert [op.attrs["pending"] for op in ops_named(after["delay_waits"], "wgmma_wait")] == [1, 0]
    assert sum(op.kind.name == "tensor_map" for op in after["split_host_device"].host.ops) == 3


def test_uneven_programs_are_not_persistent(monkeypatch):
    from kernels import causal_attention

    tensors = [torch.zeros(70, 32).half() for _ in range(4)]
    after = stages(lambda: causal_attention[(2, 1)](*tensors, 70, 1.0, 32, 64, 32), monkeypatch)
    assert "producers" in after["specialise_warps"].attrs and "persistent" not in after["specialise_warps"].attrs


def test_the_emulator_objects_to_the_loss_of_any_synchronisation(monkeypatch):
    monkeypatch.setenv("BEVEL_DISABLE_PASSES", "multicast_in_clusters")  # only the last of a pair's final waits matters
    a, b, c = halves(192, 288), halves(288, 64), halves(192, 64)
    kernel = stages(lambda: gemm(192, 64, 288, 64, 64, 32, "float16")(a, b, c), monkeypatch)["expand_arithmetic"]
    block = Packer(kernel.attrs["signature"], "abc").pack(3, 1, 1, [a, b, c])
    emulate(kernel, (3, 1, 1), block)
    assert (c == a.astype(int) @ b.astype(int)).all()
    kinds = [
        "barrier",
        "proxy_fence",
        "wgmma_commit",
        "wgmma_wait",
        "mbarrier_wait",
        "mbarrier_arrive",
        "mbarrier_expect",
        "bulk_wait",
    ]
    assert all(ops_named(kernel, kind) for kind in kinds)
    for lost in ops_named(kernel, *kinds):
        damaged = rewrite(kernel, lambda r, op: () if op is lost else None)
        with pytest.raises(bevel.BevelError, match=r"shared-race|unwritten-shared|unfinished|deadlock"):
            emulate(damaged, (3, 1, 1), block)
            pytest.fail(f"nothing missed the {lost.kind} of line {lost.loc.line}")


@pytest.mark.parametrize(("columns", "depth", "is_paired"), [(256, 128, True), (128, 128, False), (128, 136, True)])
def test_blocks_pair_up_for_long_iterations_and_for_rows_across_sectors(monkeypatch, columns, depth, is_paired):
    monkeypatch.undo()
    after = stages(lambda: run_matmul(numbers(256, depth), numbers(depth, 256), (128, columns, 64)), monkeypatch)
    assert ("paired" in after["multicast_in_clusters"].attrs) == is_paired


@pytest.mark.parametrize(("depth", "copies"), [(512, 0), (64, 128)])
def test_two_groups_share_out_the_columns_only_of_a_deep_product(cuda_target, monkeypatch, depth, copies):
    @triton.jit
    def kernel(q, k, v, out, D: tl.constexpr):
        i, d, n = tl.arange(0, 64)[:, None], tl.arange(0, D), tl.arange(0, 512)
        scores = tl.dot(tl.load(q + i * D + d), tl.load(k + i * D + d).T)
        best = (scores == tl.max(scores, 1)[:, None]).to(tl.float16)
        tl.store(out + i * 512 + n, tl.dot(best, tl.load(v + i * 512 + n)).to(tl.float16))

    (q, k), v, out = numbers(128, depth).split(64), numbers(64, 512), torch.zeros(64, 512, dtype=torch.float16)
    kernel[(1,)](q, k, v, out, depth)
    scores = q.float() @ k.float().T
    assert torch.equal(out.float(), (scores == scores.amax(1, keepdim=True)).float() @ v.float())
    first, _ = ops_named(stages(lambda: kernel[(1,)](q, k, v, out, depth), monkeypatch)["fix_gemm_layouts"], "gemm")
    assert Layout.of(first).copies == copies
