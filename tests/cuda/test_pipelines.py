"""Each load and each matmul chooses its own fast path, in the forms that serving kernels have."""

import pytest
import torch
import triton
import triton.language as tl
from cuda_harness import numbers, stages
from harness import interpreted_after, kernel_of, ops_named
from triton.tools.tensor_descriptor import TensorDescriptor

import bevel
import bevel.language as T
from bevel.driver import launch
from bevel.errors import OutOfRoom
from bevel.passes.runner import lower
from bevel.targets.gpu.nvidia.machine import Gpu
from bevel.targets.gpu.nvidia.sm90.bulk_copies import BulkPlan, plan_bulk_copies
from bevel.targets.gpu.nvidia.target import TARGET
from bevel.targets.gpu.passes.pipelining import isolate_loads
from bevel.tools.trace.kernel_trace import Trace

ARCHS = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])


@pytest.fixture
def ran(cuda_target, monkeypatch):
    """Runs a launch as if its grid filled the GPU, and gives the IR after each pass."""
    monkeypatch.setattr(Gpu, "multiprocessors", 0)

    def run(call, arch="sm_90"):
        monkeypatch.setenv("BEVEL_GPU", arch)
        call()
        return stages(call, monkeypatch, arch)

    return run


def in_loops(kernel, *names):
    loops = [op for op in ops_named(kernel, "for") if "unrolled" not in op.attrs]
    return {op for loop in loops for op in loop.body.walk() if op.kind.name in names}


def marked(kernel, flag):
    return {op.buffer.name for op in kernel.body.walk() if flag in op.attrs}


@triton.jit
def paged(q, keys, table, out, length, PAGE: tl.constexpr):
    rows, d = tl.arange(0, 16), tl.arange(0, 64)
    query, acc = tl.load(q + rows[:, None] * 64 + d), tl.zeros((16, 64), tl.float32)
    for tile in range(tl.cdiv(length, 32)):
        at = tile * 32 + tl.arange(0, 32)
        page = tl.load(table + at // PAGE, at < length, 0)
        key = tl.load(keys + (page * PAGE + at % PAGE)[None, :] * 64 + d[:, None], (at < length)[None, :], 0.0)
        scores = tl.dot(query, key)
        acc = tl.dot((scores == tl.max(scores, 1)[:, None]).to(tl.float16), key.T, acc)
    tl.store(out + rows[:, None] * 64 + d, acc)


@pytest.mark.parametrize(("page", "length"), [(16, 150), (8, 33), (1, 64)])
def test_pages_are_looked_up_ahead_of_their_keys(ran, page, length):
    q, keys, out = numbers(16, 64), numbers(160, 64), torch.zeros(16, 64)
    table = torch.randperm(160 // page, generator=torch.Generator().manual_seed(page)).int()
    after = ran(lambda: paged[(1,)](q, keys, table, out, length, page))
    ordered = torch.nn.functional.pad(keys.view(-1, page, 64)[table].view(-1, 64)[:length], (0, 0, 0, -length % 32))
    scores = [(q.float() @ part.T, part) for part in ordered.float().split(32)]
    assert torch.equal(out, sum((x == x.amax(1, keepdim=True)).float() @ part for x, part in scores))
    assert after["cut_warps"].attrs["threads"] == 64
    lookups = [op for op in ops_named(after["prefetch_loads"], "gather_in", "copy_in") if "prefetched" in op.attrs]
    assert {op.shape for op in lookups} == {(32 // page,)}
    assert {op.attrs["lanes"] for op in ops_named(after["lower_loops"], "copy_async")} == {8}


def test_a_small_grid_keeps_the_warps_that_it_asked_for(monkeypatch):
    args = numbers(16, 64), numbers(160, 64), torch.arange(10).int(), torch.zeros(16, 64), 150, 16
    monkeypatch.setenv("BEVEL_TARGET", "cuda-sim")
    monkeypatch.setattr("bevel.driver.launch.observers", [(attempts := []).append])
    paged.device_caches.clear()
    paged[(1,)](*args)
    assert "many-programs" in attempts[-1].options.refuted


@triton.jit
def product(a, b, c, log, order, K, group, HOW: tl.constexpr, M: tl.constexpr = 64):
    i, j, k = tl.arange(0, M), tl.arange(0, 64), tl.arange(0, 64)
    rows = tl.load(order + i) % M if HOW == "gathered" else i
    acc, at, step = tl.zeros((M, 64), tl.float32), 0, 0
    while step < K:
        if HOW != "branch" or tl.load(order + step // 64) % 2 == 0:
            x = tl.load(a + rows[:, None] * K + at + k)
            y = tl.load(b + (at + k)[:, None] * 64 + j)
            if HOW == "scaled":
                y *= (tl.load(order + (step + k)[:, None] // group * 64 + j) % 2).to(tl.float16)
            acc = tl.dot(x, y, acc)
        if HOW == "atomic":
            tl.atomic_add(log + i[:, None] * 64 + j, acc)
        at = (at // 64 * 3 + 1) % 5 * 64 if HOW == "wandering" else step + 64
        step += 64
    tl.store(c + i[:, None] * 64 + j, acc)


def run_product(ran, arch, how, m=64):
    a, b, c, log = numbers(m, 320), numbers(320, 64), torch.zeros(m, 64), torch.zeros(m, 64)
    order = torch.randint(9, (640,), generator=torch.Generator().manual_seed(0)).int()
    after = ran(lambda: product[(1,)](a, b, c, log, order, 320, 32, how, m), arch)
    a, b = a[order[:m]] if how == "gathered" else a, b.float()
    b *= order.view(10, 64).repeat_interleave(32, 0) % 2 if how == "scaled" else 1
    tiles = {"wandering": [0, 1, 4, 3, 0], "branch": [t for t in range(5) if order[t] % 2 == 0]}.get(how, range(5))
    sums = torch.stack([a[:, 64 * t :][:, :64].float() @ b[64 * t :][:64] for t in tiles]).cumsum(0)
    assert torch.equal(c, sums[-1]) and torch.equal(log, sums.sum(0) * (how == "atomic"))
    return after


@ARCHS
@pytest.mark.parametrize("how", ["plain", "gathered", "branch", "scaled", "atomic", "wandering"])
def test_no_operand_waits_for_global_memory(ran, arch, how):
    after = run_product(ran, arch, how)
    loads = in_loops(after["prefetch_loads"], "copy_in", "gather_in")
    assert all(op.attrs.keys() & {"bulk", "runs_ahead", "prefetched"} for op in loads)
    in_bulk = sum("bulk" in op.attrs and op.shape == (64, 64) for op in loads)
    assert in_bulk == (arch == "sm_90") * 2 * (how != "gathered")


def test_a_group_size_is_compiled_in_and_each_scale_is_loaded_once(ran):
    after = run_product(ran, "sm_80", "scaled")
    assert (2, 64) in [op.shape for op in ops_named(after["load_runs_once"], "gather_in")]


@pytest.mark.parametrize("how", ["plain", "gathered", "scaled"])
def test_a_product_of_few_rows_is_swapped_onto_wgmma(ran, how):
    assert {op.attrs["columns"] for op in ops_named(run_product(ran, "sm_90", how, 16)["lower_loops"], "wgmma")} == {16}


@triton.jit
def in_place(a, b, c, STEPS: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    for step in range(STEPS):
        tile = tl.dot(tl.load(a + step * 1024 + at), tl.load(b + at))
        tl.store(c + (step + 1) * 1024 + at, (tile % 3).to(tl.float16))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_load_does_not_overtake_a_store_that_it_may_see(cuda_target, overlaps):
    a, b = numbers(5 * 32, 32), numbers(32, 32)
    c, want = a if overlaps else torch.zeros_like(a), a.clone()
    for step in range(4):
        want[32 * step + 32 :][:32] = ((want if overlaps else a)[32 * step :][:32].float() @ b.float()).fmod(3)
    in_place[(1,)](a, b, c, 4)
    assert torch.equal(c[32:], want[32:])


@triton.jit
def shallow(a, b, c, K, step):
    i, k, acc = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    a, b = a + i[:, None] * K + k, b + k[:, None] * 64 + i
    for done in range(0, K, 32):
        acc = tl.dot(tl.load(a, (k < K - done)[None, :], 0.0), tl.load(b, (k < K - done)[:, None], 0.0), acc)
        a, b = a + 32, b + step * 64
    tl.store(c + i[:, None] * 64 + i, acc)


@pytest.mark.parametrize(("depth", "step"), [(16, 32), (80, 32), (128, 32), (96, 16)])
def test_shallow_tiles_are_joined_only_if_they_adjoin(ran, depth, step):
    a, b, c = numbers(64, depth), numbers(depth, 64), torch.zeros(64, 64)
    after = ran(lambda: shallow[(1,)](a, b, c, depth, step))
    assert torch.equal(c, a.float() @ b[[k // 32 * step + k % 32 for k in range(depth)]].float())
    assert [op.shape for op in ops_named(after["deepen_tiles"], "copy_in")] == [(64, 64)] * 2


def test_a_mask_of_blocks_does_not_hold_back_the_producer(ran):
    @bevel.jit
    def sparse(A, B, Keep, C):
        A: T.Tensor((64, 256), "float16")
        B: T.Tensor((256, 64), "float16")
        Keep: T.Tensor((4,), "int32")
        C: T.Tensor((64, 64), "float32")
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            keep, acc = T.alloc_fragment((4,), "int32"), T.alloc_fragment((64, 64), "float32")
            T.copy(Keep, keep)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                if keep[k] != 0:
                    T.copy(A[0, k * 64], left)
                    T.copy(B[k * 64, 0], right)
                    T.gemm(left, right, acc)
            T.copy(acc, C)

    a, b, keep, c = numbers(64, 256), numbers(256, 64), torch.tensor([1, 0, 0, 1]).int(), torch.zeros(64, 64)
    after = ran(lambda: sparse(a, b, keep, c))
    assert torch.equal(c, (a * keep.repeat_interleave(64)).float() @ b.float())
    assert marked(after["plan_bulk_copies"], "bulk") >= {"left", "right"}


@triton.jit
def halves_of_bytes(x, out, start):
    at = start * 64 + tl.arange(0, 1024)
    packed = tl.load(x + at // 2)
    pairs = tl.join(packed & 15, packed >> 4).reshape(512, 2, 2)
    tl.store(out + tl.arange(0, 2048), pairs.reshape(2048) + tl.join(at % 16, at // 16).reshape(2048))


@pytest.mark.parametrize("start", [-2, 0, 3])
def test_reshapes_and_quotients_of_indices(cuda_target, start):
    x, out = torch.arange(2048).int() % 251, torch.zeros(2048).int()
    halves_of_bytes[(1,)](x[512:], out, start)
    at = start * 64 + torch.arange(1024)
    packed = x[512 + at.div(2, rounding_mode="trunc")]
    want = torch.stack([(packed & 15) + at.fmod(16), (packed >> 4) + at.div(16, rounding_mode="trunc")], 1)
    assert torch.equal(out, want.flatten().int())


@triton.jit
def rows_from(x, out, starts, stride):
    i, j = tl.arange(0, 4)[:, None], tl.arange(0, 8)
    tl.store(out + i * 8 + j, tl.load(x + ((tl.load(starts) + i) * stride + j)))


def test_rows_from_a_loaded_start_are_a_strided_block(cuda_target):
    x, out = torch.arange(64.0), torch.zeros(4, 8)
    rows_from[(1,)](x, out, torch.tensor([2]).int(), 8)
    assert torch.equal(out, x.view(8, 8)[2:6])
    rows_from[(1,)](x, out, torch.tensor([2**29 + 1]).int(), 8)  # every row wraps alike
    assert torch.equal(out, x.view(8, 8)[1:5])
    rows_from[(1,)](x[48:], out, torch.tensor([0]).int(), -16)
    assert torch.equal(out, x.view(8, 8)[[6, 4, 2, 0]])


@triton.jit
def transposed(x, out):
    i = tl.arange(0, 64)
    tl.store(out + i[:, None] * 64 + i, tl.load(x + i[:, None] * 64 + i).T)


def test_a_transpose_moves_whole_vectors_both_ways(ran):
    x, out = numbers(64, 64), torch.zeros(64, 64).half()
    after = ran(lambda: transposed[(1,)](x, out, num_warps=8))
    assert torch.equal(out, x.T)
    assert {op.shape for op in ops_named(after["lower_loops"], "load", "store")} == {(8,)}


@triton.jit
def described(a, b, c, K, back, MAKES: tl.constexpr):
    if MAKES:
        a = tl.make_tensor_descriptor(a, (200, K), (K, 1), (128, 64))
    row, acc, b_tile = tl.program_id(0) * 128 + back, tl.zeros((128, 64), tl.float32), b.load((0, 0))
    for k in range(0, K, 64):
        following = b.load((k + 64, 0))
        acc = tl.dot(tl.abs(a.load((row, k))), b.load((k, 0)) if MAKES else b_tile, acc)
        b_tile = following
    tl.store(c + (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None] * 64 + tl.arange(0, 64), acc)


@pytest.mark.parametrize(("makes", "back", "padding"), [(True, 0, "zero"), (False, -8, "zero"), (False, 0, "nan")])
def test_descriptors_get_bulk_copies_unless_the_launch_needs_their_edges(ran, monkeypatch, makes, back, padding):
    monkeypatch.setattr(BulkPlan, "_wants_more_blocks", lambda plan: False)
    a, b, c = numbers(200, 208), numbers(208, 64), torch.zeros(256, 64)
    left = a if makes else TensorDescriptor(a, a.shape, a.stride(), [128, 64], padding)
    after = ran(lambda: described[(2,)](left, TensorDescriptor.from_tensor(b, [64, 64]), c, 208, back, makes))
    want = torch.nn.functional.pad(a.abs().float() @ b.float(), (0, 0, -back, 56 + back))
    assert c.isnan().all() if padding == "nan" else torch.equal(c, want)
    assert all("bulk" in op.attrs for op in in_loops(after["plan_bulk_copies"], "copy_in"))


@triton.jit
def scale_rows(x, columns, SHIFT: tl.constexpr):
    for start in range(0, columns, 1024):
        at = start + tl.arange(0, 1024)
        tl.store(x + at, tl.load(x + at + SHIFT, at + SHIFT < columns, 0.0) * 2, at < columns)


@pytest.mark.parametrize("shift", [0, 4, 1024])
def test_an_update_in_place_needs_a_barrier_only_if_addresses_change_threads(ran, shift):
    x = torch.arange(2600.0)
    want = torch.nn.functional.pad(x[shift:] * 2, (0, shift))
    after = ran(lambda: scale_rows[(1,)](x, 2600, shift))
    assert torch.equal(x, want)
    assert bool(ops_named(after["insert_barriers"], "barrier")) == (shift == 4)


@triton.jit
def expert(a, b, c, tokens, count):
    token, j, acc = tl.load(tokens + tl.arange(0, 128))[:, None], tl.arange(0, 64), tl.zeros((128, 64), tl.float32)
    for k in range(0, 192, 64):
        acc = tl.dot(tl.load(a + token * 192 + k + j, token < count, 0.0), tl.load(b + (k + j[:, None]) * 64 + j), acc)
    tl.store(c + token * 64 + j, acc, token < count)


@ARCHS
@pytest.mark.parametrize("places", [[], [0, 5], [63], [2, 64], [127]])
def test_the_padding_after_an_experts_last_token_is_not_multiplied(ran, arch, places):
    a, b, c, tokens = numbers(2, 192), numbers(192, 64), torch.zeros(2, 64), torch.full((128,), 2).int()
    tokens[places] = torch.arange(len(places)).int()
    after = ran(lambda: expert[(1,)](a, b, c, tokens, 2), arch)
    assert torch.equal(c, a.float() @ b.float() * (torch.arange(2) < len(places))[:, None])
    assert all("live" in op.named for op in ops_named(after["infer_layouts"], "gemm"))


def test_a_gather_with_a_buffer_of_its_own_takes_its_addresses_from_the_old_tile():
    body = """
      %rows = alloc : i32[8] in local
      copy_in %rows, %links strides[i64(1)] <shape=[8]>
      for 0, 3, 1 <stages=2> do (%k: i32) {
        gather_in %rows <shape=[8]> do (%i: i32) {
          %row = get %rows, %i : i32
          %at = addptr %links, %row : *i32
          yield %at
        }
      }
      copy_out %rows, %out strides[i64(1)] <shape=[8]>"""
    links, out = torch.arange(8).roll(1).int(), torch.zeros(8).int()
    kernel = interpreted_after(kernel_of("%links: *i32, %out: *i32", body), [isolate_loads], (1, 1, 1), [links, out])
    assert len(ops_named(kernel, "alloc")) == 2 and torch.equal(out, links.roll(3))


@triton.jit
def slide(x, count, READS: tl.constexpr):
    if count > 1:
        for k in range(count):
            at = x + k + tl.arange(0, 1024)
            tl.store(at, tl.load(at) + 1 if READS else k + 1)


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_under_a_branch_keeps_the_barrier_between_its_iterations(ran, reads):
    x = torch.zeros(1026)
    after = ran(lambda: slide[(1,)](x, 3, reads))
    assert x.tolist() == [1, 2, *[3] * 1022, *([2, 1] if reads else [3, 3])]
    assert in_loops(after["insert_barriers"], "barrier")


@triton.jit
def chase(links, b, c, steps):
    j = tl.arange(0, 32)
    tile = j[:, None] * 32 + j
    at, acc = tile, tl.zeros((32, 32), tl.float32)
    for k in range(steps):
        at = tl.load(links + at)
        acc = tl.dot((at % 3).to(tl.float16), tl.load(b + k * 1024 + tile), acc)
    tl.store(c + tile, acc)


def test_a_load_that_gives_its_own_next_address_is_not_asynchronous(ran):
    links = torch.randperm(1024, generator=torch.Generator().manual_seed(0)).int()
    b, c, places = numbers(96, 32), torch.zeros(32, 32), [links, links[links], links[links[links]]]
    ran(lambda: chase[(1,)](links, b, c, 3))
    assert torch.equal(c, torch.cat([x.view(32, 32) % 3 for x in places], 1).float() @ b.float())


@triton.jit
def padded(x, out, pads):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    other = tl.where(pads > 0, tl.load(x + 256 + at), 0.0)
    tl.store(out + at, tl.load(x + at, at < 128, other) + tl.sum(other, 0))


@pytest.mark.parametrize("pads", [0, 2])
def test_the_padding_that_a_launch_chooses_may_be_a_tile(cuda_target, pads):
    x, out = numbers(32, 16, torch.float32), torch.zeros(16, 16)
    padded[(1,)](x, out, pads)
    other = x[16:] * (pads > 0)
    assert torch.equal(out, torch.cat([x[:8], other[8:]]) + other.sum(0))


@triton.jit
def nested(a, b, c, count):
    i, j = tl.arange(0, 128), tl.arange(0, 64)
    acc, square, tall = tl.zeros((128, 64), tl.float32), i[:, None] * 128 + i, i[:, None] * 64 + j
    for outer in range(count):
        acc = tl.dot(tl.load(a + outer * 128 * 128 + square), tl.load(b + outer * 128 * 64 + tall), acc)
        for inner in range(outer):
            acc = tl.dot(tl.load(a + inner * 128 * 128 + square), tl.load(b + inner * 128 * 64 + tall), acc)
    tl.store(c + tall, acc)


def test_rings_that_leave_too_little_room_give_up_stages(ran, monkeypatch):
    a, b, c, attempts = numbers(256, 128), numbers(256, 64), torch.zeros(128, 64), []
    after = ran(lambda: nested[(1,)](a, b, c, 2), "sm_80")
    assert torch.equal(c, 2 * a[:128].float() @ b[:128].float() + a[128:].float() @ b[128:].float())
    assert "ring_room" in after["plan_pipelines"].attrs
    monkeypatch.setattr(launch, "watchers", [lambda attempt, proceed: attempts.append(attempt)])
    nested[(1,)](a, b, c, 2)
    trace = Trace(attempts[0].source.kernel, TARGET, attempts[0].options)
    assert trace.failure is None and [record.name for record in trace.records] == list(after)


def beside_a_kept_tile(depth):
    @T.prim_func
    def main(
        A: T.Tensor((64, 256), "float16"),
        B: T.Tensor((256, 256), "float16"),
        Kept: T.Tensor((64, depth), "float16"),
        C: T.Tensor((320,), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 256), "float16")
            acc, tops = T.alloc_fragment((64, 256), "float32"), T.alloc_fragment((256,), "float32")
            square, sums = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            kept = T.alloc_shared((64, depth), "float16")
            T.copy(Kept, kept)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[0, k * 64], left)
                T.copy(B[k * 64, 0], right)
                T.gemm(left, right, acc)
            T.reduce_max(acc, tops, dim=0)
            T.copy(tops, C[:256])
            T.gemm(kept, kept, square, transpose_B=True, clear_accum=True)
            T.reduce_sum(square, sums, dim=1)
            T.copy(sums, C[256:])

    return bevel.compile(main)


@pytest.mark.parametrize(("arch", "depths"), [("sm_80", set()), ("sm_90", {1, 2})])
def test_rings_leave_room_for_the_other_buffers(ran, arch, depths):
    """On sm_90, three stages would fit but for the reduction's scratch."""
    a, b, kept, c = numbers(64, 256), numbers(256, 256), numbers(64, 832), torch.zeros(320)
    after = ran(lambda: beside_a_kept_tile(832)(a, b, kept, c), arch)
    assert torch.equal(c, torch.cat([(a.float() @ b.float()).amax(0), (kept.float() @ kept.float().T).sum(1)]))
    assert {op.shape[0] for op in ops_named(after["specialise_warps"], "alloc") if len(op.shape) == 3} == depths


def test_an_overflow_reports_what_one_stage_needs(monkeypatch):
    args = numbers(64, 256), numbers(256, 256), numbers(64, 1024), torch.zeros(320)
    with pytest.raises(OutOfRoom, match="needs 172,032 bytes") as caught:
        stages(lambda: beside_a_kept_tile(1024)(*args), monkeypatch, "sm_80")
    assert type(caught.value) is OutOfRoom  # the kernel cache stores its fields


@triton.jit
def from_a_table(a, b, c, starts):
    i, row, acc = tl.arange(0, 64), tl.load(starts + tl.program_id(0)), tl.zeros((64, 64), tl.float32)
    for k in range(0, 192, 64):
        acc = tl.dot(a.load((row, k)), tl.load(b + (k + i)[:, None] * 64 + i), acc)
    tl.store(c + (tl.program_id(0) * 64 + i)[:, None] * 64 + i, acc)


@pytest.mark.parametrize("rows", [100, 24])
def test_a_loaded_offset_may_reach_past_either_end_of_a_descriptor(ran, rows):
    a, b, starts, c = numbers(rows, 192), numbers(192, 64), [-70, -9, 0, 5, rows - 3], torch.ones(5, 64, 64)
    after = ran(lambda: from_a_table[(5,)](TensorDescriptor.from_tensor(a, [64, 64]), b, c, torch.tensor(starts).int()))
    padded = torch.nn.functional.pad(a.float() @ b.float(), (0, 0, 70, 64))
    assert torch.equal(c, torch.stack([padded[70 + start :][:64] for start in starts]))
    assert all("bulk" in op.attrs for op in in_loops(after["plan_bulk_copies"], "copy_in"))


def test_an_output_over_one_input_leaves_the_others_their_bulk_copies(cuda_target, monkeypatch):
    @triton.jit
    def kernel(q, keys, out):
        at, acc = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        query = tl.load(q + at)
        for k in range(3):
            acc = tl.dot(query, tl.load(keys + k * 4096 + at), acc)
        tl.store(out + at, acc.to(tl.float16))

    monkeypatch.setattr(launch, "observers", [(attempts := []).append])
    q, keys = numbers(64, 64), numbers(192, 64)
    want = q.float() @ keys.view(3, 64, 64).sum(0).float()
    kernel[(1,)](q, keys, q)
    assert torch.equal(q, want.half())
    (attempt,), passes = attempts, TARGET.pipeline[: TARGET.pipeline.index(plan_bulk_copies) + 1]
    planned = lower(attempt.source.kernel, passes, attempt.specialised().options)
    assert {op for op in planned.body.walk() if "bulk" in op.attrs} == in_loops(planned, "copy_in")


def test_a_second_counter_of_tiles_is_the_loops_own(ran):
    @triton.jit
    def kernel(a, b, c, M, tiles):
        i, behind = tl.arange(0, 64), tl.program_id(0) - 2
        for tile in range(tl.program_id(0), tiles, 2):
            rows, acc = tile * 64 + i, tl.zeros((64, 64), tl.float32)
            for k in range(0, 128, 64):
                left = tl.load(a + tl.where(rows < M, rows, 0)[:, None] * 128 + k + i)
                acc = tl.dot(left, tl.load(b + (k + i)[:, None] * 64 + i), acc)
            behind += 2
            tl.store(c + (behind * 64 + i)[:, None] * 64 + i, acc, (behind * 64 + i)[:, None] < M)

    a, b, c = numbers(150, 128), numbers(128, 64), torch.zeros(150, 64)
    after = ran(lambda: kernel[(2,)](a, b, c, 150, 3))
    assert torch.equal(c, a.float() @ b.float())
    assert not ops_named(after["plan_bulk_copies"], "gather_in")


@pytest.mark.parametrize(("size", "warps", "stages"), [(128, 8, 2), (64, 4, 1)])
def test_a_loop_of_one_stage_gets_a_second_if_no_block_must_go(ran, size, warps, stages):
    @triton.jit
    def kernel(a, b, c, N: tl.constexpr):
        i, k, acc = tl.arange(0, N), tl.arange(0, 4096 // N * 2), tl.zeros((N, N), tl.float32)
        for first in range(0, 256, k.shape[0]):
            acc = tl.dot(tl.load(a + i[:, None] * 256 + first + k), tl.load(b + (first + k)[:, None] * N + i), acc)
        tl.store(c + i[:, None] * N + i, acc)

    a, b, c = numbers(size, 256), numbers(256, size), torch.zeros(size, size)
    after = ran(lambda: kernel[(1,)](a, b, c, size, num_warps=warps, num_stages=1), "sm_80")
    assert torch.equal(c, a.float() @ b.float())
    assert [op.attrs.get("stages", 1) for op in ops_named(after["plan_pipelines"], "for")] == [stages]
