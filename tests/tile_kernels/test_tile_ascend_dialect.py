"""TileLang's Ascend dialect gives NumPy's results on every target, and refuses the rest at the user's line."""

import linecache
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import bevel
import bevel.ascend.language as T
import bevel.language
from bevel.driver.targets import target_named
from bevel.frontends.tile.calling.profiler import do_bench
from bevel.frontends.tile.operations.layouts import maker
from bevel.ir import ops
from bevel.passes.runner import Options, lower
from bevel.targets.ascend.cube.placement import place_matmuls


def whole_numbers(*shape, dtype=np.float16):
    """Their products and sums are exact, so results can be compared for equality."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32).T


def staged_gemm(route, M=40, N=32, K=96):
    """Ragged along M and K."""
    is_turned = route.startswith("turned")

    @T.prim_func
    def main(
        A: T.Tensor((K, M) if is_turned else (M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, 32)) as core:
            a = T.alloc_l1({"slots": (2, 32, 64), "turned into L0": (64, 32)}.get(route, (32, 64)), "float16")
            b, acc = T.alloc_l1((N, 64), "float16"), T.alloc_l0c((32, N), "float32")
            depth = 64 if route == "whole" else 16
            left, right = T.alloc_l0a((32, depth), "float16"), T.alloc_l0b((N, depth), "float16")
            T.annotate_buffer_versions({a: 2, b: (2, "counter"), left: "auto"})
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(B[0, k * 64], b, l2_cache_ctrl="NOTALLOC_KEEP")
                if route == "slots":
                    T.copy(A[core * 32, k * 64], a[k % 2, :, :])
                    T.gemm(a[k % 2, :, :], b, acc, transpose_B=True, clear_accum=k == 0)
                else:
                    corner = A[k * 64, core * 32] if is_turned else A[core * 32, k * 64]
                    T.copy(corner, a, transpose=route == "turned into L1")
                    for step in T.Pipelined(64 // depth, num_stages=2):
                        if route == "turned into L0":
                            T.copy(a[step * depth : (step + 1) * depth, :], left, transpose=True)
                        else:
                            T.copy(a[:, step * depth : (step + 1) * depth], left)
                        T.copy(b[0, step * depth], right)
                        T.gemm(left, right, acc, transpose_B=True, clear_accum=k == 0 and step == 0)
            T.copy(acc, C[core * 32, 0])

    return bevel.compile(main, out_idx=-1, target="ascend")


ROUTES = ["sliced", "slots", "turned into L1", "turned into L0"]


@pytest.mark.parametrize("route", ROUTES)
def test_gemm_through_the_cubes_memories(route, target):
    a, b = whole_numbers(40, 96), whole_numbers(32, 96)
    given = np.ascontiguousarray(a.T) if route.startswith("turned") else a
    np.testing.assert_array_equal(staged_gemm(route)(given, b), product(a, b))


def direct_loads(kernel):
    """For each product, whether both its operands go from a tensor straight to L1."""
    (source,), steps = kernel.sources(), target_named("ascend-a2").pipeline
    placed = list(lower(source.kernel, steps[: steps.index(place_matmuls) + 1], Options()).body.walk())
    sent = {op.pointer for op in placed if op.kind is ops.COPY_OUT}
    loaded = {op.buffer for op in placed if op.kind is ops.COPY_IN and op.pointer not in sent}
    zeros = {op.buffer for op in placed if op.kind is ops.FILL}
    return [loaded.issuperset(op.factors) for op in placed if op.kind is ops.GEMM and op.lhs not in zeros]


@pytest.mark.parametrize("route", ["whole", *ROUTES])
def test_the_cube_core_loads_its_own_operands(route):
    assert set(direct_loads(staged_gemm(route, M=64, K=128))) == {True}


def test_a_product_sees_what_was_copied_even_if_its_origin_changes(target):
    @T.prim_func
    def main(A: T.Tensor((16, 32), "float32"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, acc = T.alloc_l1((16, 32), "float32"), T.alloc_l0c((16, 16), "float32")
            left, right = T.alloc_l0a((16, 16), "float32"), T.alloc_l0b((16, 16), "float32")
            T.copy(A, a)
            T.copy(a[:, :16], left)
            for k in T.serial(3):
                T.copy(a[:, 16:], right)
                T.gemm(left, right, acc, transpose_B=True, clear_accum=k == 0)
                T.copy(acc, A[:, 16:])
                if k == 1:
                    T.clear(a)
            T.copy(acc, C)

    a = whole_numbers(16, 32, dtype=np.float32)
    expected = 2 * product(a[:, :16], a[:, 16:])
    np.testing.assert_array_equal(bevel.compile(main, out_idx=-1)(a), expected)


def test_extents_of_a_product_at_run_time(target):
    @T.prim_func
    def main(A: T.Tensor((16, 32), "float16"), rows: T.int32, depth: T.int32, C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            a, acc = T.alloc_l1((16, 32), "float16"), T.alloc_l0c((16, 16), "float32")
            left, right = T.alloc_l0a((16, 32), "float16"), T.alloc_l0b((16, 32), "float16")
            T.copy(A, a)
            T.copy(a[:rows, :depth], left[:rows, :depth])
            T.copy(a, right)
            T.gemm(left[:rows, :depth], right[:, :depth], acc[:rows, :], transpose_B=True, clear_accum=True)
            T.copy(acc[:rows, :], C[:rows, :])

    a, c = whole_numbers(16, 32), np.full((16, 16), 99, np.float32)
    bevel.compile(main)(a, 5, 24, c)
    np.testing.assert_array_equal(c, np.vstack([product(a[:5, :24], a[:, :24]), np.full((11, 16), 99)]))


def halved_gemm(half):
    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.MixedKernel(2) as (core, sid):
            a, b = T.alloc_l1((32, 32), "float16"), T.alloc_l1((32, 32), "float16")
            acc, mine = T.alloc_l0c((32, 32), "float32"), T.alloc_shared(half, "float32")
            with T.Cube():
                T.copy(A[core * 32, 0], a)
                T.copy(B, b)
                T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
                T.dual_copy(acc, mine)
            with T.Vector():
                if sid == 1:
                    with T.SimdVF():
                        for i, j in T.Parallel(*half):
                            mine[i, j] += 100
                T.dual_copy(mine, C[core * 32 : core * 32 + 32, :])

    return bevel.compile(main, out_idx=-1)


@pytest.mark.parametrize("half", [(16, 32), (32, 16)])
def test_each_vector_core_has_its_half(half, target):
    a, b = whole_numbers(64, 32), whole_numbers(32, 32)
    rows, columns = np.indices((64, 32))
    expected = product(a, b) + 100 * (rows % 32 // half[0] + columns // half[1])
    np.testing.assert_array_equal(halved_gemm(half)(a, b), expected)


def test_halving_the_result_leaves_the_loads_direct():
    assert direct_loads(halved_gemm((16, 32))) == [True]


def test_flash_attention(target):
    @T.prim_func
    def main(
        Q: T.Tensor((32, 16), "float16"),
        K: T.Tensor((64, 16), "float16"),
        V: T.Tensor((64, 16), "float16"),
        Out: T.Tensor((32, 16), "float32"),
    ):
        with T.Kernel(1):
            q, k, v = (T.alloc_l1(shape, "float16") for shape in ((32, 16), (32, 16), (16, 32)))
            weights, half_weights = T.alloc_l1((32, 32), "float16"), T.alloc_shared((16, 32), "float16")
            scores, update = T.alloc_l0c((32, 32), "float32"), T.alloc_l0c((32, 16), "float32")
            s, step, out = (T.alloc_shared((16, width), "float32") for width in (32, 16, 16))
            peak, scale, total = (T.alloc_shared(16, "float32") for _ in "123")
            T.copy(Q, q)
            with T.SimdVF():
                T.fill(peak, -T.infinity("float32"))
                T.clear(total)
                T.clear(out)
            for block in T.Pipelined(2, num_stages=2):
                with T.Stage(0), T.Task():
                    T.copy(K[block * 32, 0], k)
                    T.copy(V[block * 32, 0], v, transpose=True)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.dual_copy(scores, s)
                with T.SimdVF():
                    T.copy(peak, scale)
                    T.reduce_max(s, peak, dim=1, clear=False)
                    for i in T.Parallel(16):
                        scale[i] = T.exp(scale[i] - peak[i])
                        total[i] *= scale[i]
                    for i in T.Parallel(16):
                        for j in T.Parallel(32):
                            s[i, j] = T.exp(s[i, j] - peak[i])
                    T.reduce_sum(s, total, dim=1, clear=False)
                    T.copy(s, half_weights)
                T.dual_copy(half_weights, weights)
                T.gemm(weights, v, update, transpose_B=True, clear_accum=True)
                T.dual_copy(update, step)
                with T.SimtVF(threads=128):
                    for i, j in T.Parallel(16, 16):
                        out[i, j] = out[i, j] * scale[i] + step[i, j]
            with T.SimdVF():
                for i, j in T.Parallel(16, 16):
                    out[i, j] /= total[i]
            T.dual_copy(out, Out)

    q, k, v = (np.random.default_rng(seed).normal(size=(64, 16)).astype(np.float16) for seed in range(3))
    weights = np.exp(product(q[:32], k))
    expected = weights / weights.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(bevel.compile(main, out_idx=-1)(q[:32], k, v), expected, atol=3e-3)


def test_blocks_that_wait_for_each_others_flags(target):
    @T.prim_func
    def main(A: T.Tensor((96, 16), "float16"), C: T.Tensor((96, 32), "float32")):
        with T.Kernel(1):
            a, acc = T.alloc_l1((32, 16), "float16"), T.alloc_l0c((32, 32), "float32")
            mine = T.alloc_shared((16, 32), "float32")
            with T.Vector() as sid:
                for tile in T.serial(3):
                    T.ascend_cross_core_set_flag(4, "PIPE_MTE3", 1)
                    T.ascend_cross_core_wait_flag(2, "PIPE_MTE3", 2)
                    T.copy(mine, C[tile * 32 + sid * 16, 0])
            with T.Cube():
                for tile in T.serial(3):
                    T.copy(A[tile * 32, 0], a)
                    T.ascend_set_flag("MTE2_MTE1", 0)
                    T.ascend_wait_flag("MTE2_MTE1", 0)
                    T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
                    for flag in (1, 17):
                        T.ascend_cross_core_wait_flag(4, "PIPE_FIX", flag)
                    T.dual_copy(acc, mine)
                    T.ascend_cross_core_set_flag(2, "PIPE_FIX", 2)

    a = whole_numbers(96, 16)
    kernel = bevel.compile(main, out_idx=-1, pass_configs={bevel.PassConfigKey.TL_ENABLE_AUTO_SCHEDULE: False})
    np.testing.assert_array_equal(kernel(a), np.vstack([product(x, x) for x in np.split(a, 3)]))


def test_routed_copies_and_atomic_stores(target):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), C: T.Tensor((3, 16, 16), "float32")):
        with T.MixedKernel(1) as (_, sid):
            a, acc = T.alloc_l1((16, 16), "float16"), T.alloc_l0c((16, 16), "float32")
            mine = T.alloc_shared((16, 16), "float32")
            T.copy(A, a)
            for k in T.serial(2):
                T.gemm(a, a, acc, transpose_B=True, clear_accum=k == 0)
                T.copy(acc, mine, sub_blockid=1 - k)
            T.set_atomic("add", "float32")
            T.copy(mine, C[0, :, :])
            T.copy(acc, C[1, :, :])
            T.set_atomic_none()
            if sid == 1:
                T.copy(mine, C[2, :, :])

    a, c = whole_numbers(16, 16), np.ones((3, 16, 16), np.float32)
    bevel.compile(main)(a, c)
    square = product(a, a)
    np.testing.assert_array_equal(c, [1 + 3 * square, 1 + 2 * square, square])


def test_rows_are_padded_to_whole_blocks(target):
    @T.prim_func
    def main(A: T.Tensor((4, 5), "float32"), B: T.Tensor((80,), "float32"), Peaks: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            rows, peaks = T.alloc_shared((8, 10), "float32"), T.alloc_shared(4, "float32")
            with T.SimdVF():
                T.fill(rows, 7)
            T.copy(A, rows[:4, :5], pad_value=-9)
            T.ascend_set_copy_pad_value(0.5, "float32")
            T.copy(A, rows[4:, :5], data_select=True)
            with T.SimdVF():
                T.reduce_max(rows[:4, :8], peaks)
            T.copy(rows, B)
            T.copy(peaks, Peaks)

    a = whole_numbers(4, 5, dtype=np.float32)
    rows, peaks = bevel.compile(main, out_idx=[1, 2])(a)
    expected = np.block([[a, np.full((4, 3), value), np.full((4, 2), 7)] for value in (-9, 0.5)])
    np.testing.assert_array_equal(rows, expected.ravel())
    np.testing.assert_array_equal(peaks, a.max(1))


@pytest.fixture(params=["cpu", "ascend-950"])
def cpu_or_950(request, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", request.param)


def test_msprof_gives_the_estimate_of_one_simulated_call(cpu_or_950):
    kernel, calls = staged_gemm("whole"), []
    operands = whole_numbers(40, 96), whole_numbers(32, 96)
    profile = do_bench(lambda: calls.append(kernel(*operands)), backend="msprof_detail", _n_warmup=1, _n_repeat=2)
    if os.environ["BEVEL_TARGET"] == "cpu":
        assert (len(calls), profile.aic_total_cycles, profile.aic_mad) == (4, 0, 0)
    else:
        assert len(calls) == 1
        assert profile.aic_total_cycles == pytest.approx(profile.dur_us * 1650, abs=1)
        assert 0 < profile.aic_mad < profile.aic_mte2 < 1


def test_threads_in_vector_functions(target):
    @T.prim_func
    def main(A: T.Tensor(64, "int32"), Out: T.Tensor((3, 64), "int32")):
        with T.Kernel(1):
            ub = T.alloc_shared(64, "int32")
            with T.SimtVF(threads=(16, 4)):
                me = T.get_thread_binding(1) * 16 + T.get_thread_binding(0)
                ub[me] = A[me]
                Out[0, me] = ub[63 - me]
            with T.SimtVF(threads=32):
                Out[1, T.get_thread_binding()] = T.warp_reduce_sum(ub[T.get_thread_binding()])
                T.atomic_add(Out[2, 0], 1)
            T.atomic_add(Out[2, 1], 1)

    a, out = whole_numbers(64, dtype=np.int32), np.zeros((3, 64), np.int32)
    bevel.compile(main)(a, out)
    np.testing.assert_array_equal(out, [a[::-1], [a[:32].sum()] * 32 + [0] * 32, [32, 1] + [0] * 62])


def test_a_copy_between_a_tensor_and_fractals_moves_bytes(cpu_or_950):
    @T.prim_func
    def main(A: T.Tensor((4, 32), "float16"), Packed: T.Tensor((5, 32), "float16"), B: T.Tensor((4, 32), "float16")):
        with T.Kernel(1):
            plain, packed = T.alloc_shared((4, 32), "float16"), T.alloc_shared((5, 32), "float16")
            T.annotate_layout({packed: maker("make_ascend_compact_nz_layout")(packed)})
            T.copy(Packed, packed)
            T.copy(packed[:4, :], plain)
            T.copy(plain, B)
            T.copy(A, plain)
            T.copy(plain, packed[:4, :])
            T.copy(packed, Packed)

    a, packed = whole_numbers(4, 32), whole_numbers(2, 5, 16)
    before = np.hstack(packed[:, :4])
    np.testing.assert_array_equal(bevel.compile(main, out_idx=-1)(a, packed.reshape(5, 32)), before)
    np.testing.assert_array_equal(np.hstack(packed[:, :4]), a)


def test_elements_of_views_of_another_width():
    @T.prim_func
    def main(A: T.Tensor(4, "float32"), B: T.Tensor(2, "uint64")):
        with T.Kernel(1):
            ub = T.alloc_shared(4, "float32")
            narrow, wide = T.view(ub, dtype="uint8"), T.view(ub, dtype="uint64")
            narrow[1] = 7
            T.copy(A, ub)
            narrow[2] = narrow[7]
            wide[1] = wide[0] + 1
            T.copy(wide, B)

    expected = (a := np.float32([1.5, -2.25, 3, 4])).copy().view(np.uint8)
    expected[2] = expected[7]
    first = expected.view(np.uint64)[0]
    np.testing.assert_array_equal(bevel.compile(main, out_idx=-1, target="cpu")(a), [first, first + 1])


def test_barriers_between_all_cores(cpu_or_950):
    """Each core adds its neighbour's row to its own, in each of a run-time number of steps."""

    @T.prim_func
    def main(A: T.Tensor((3, 16), "float32"), Board: T.Tensor((3, 16), "float32"), steps: T.int32):
        with T.Kernel(3) as core:
            mine, theirs = T.alloc_shared(16, "float32"), T.alloc_shared(16, "float32")
            neighbour, bonus = T.alloc_var("int32", core), T.alloc_var("float32")
            T.copy(A[core, :], mine)
            bonus = mine[0]
            for _ in T.serial(steps):
                neighbour = (neighbour + 1) % 3
                T.copy(mine, Board[core, :])
                T.ascend_sync_inter_arrive("PIPE_MTE3", 0)
                T.ascend_sync_inter_wait("PIPE_MTE2", 0)
                T.copy(Board[neighbour, :], theirs)
                T.ascend_sync_inter_arrive("PIPE_MTE2", 1)
                T.ascend_sync_inter_wait("PIPE_MTE3", 1)
                with T.SimdVF():
                    for i in T.Parallel(16):
                        mine[i] += theirs[i] + bonus
            T.copy(mine, Board[core, :])

    expected = a = whole_numbers(3, 16, dtype=np.float32)
    for step in range(2):
        expected = expected + np.roll(expected, -1 - step, 0) + a[:, :1]
    np.testing.assert_array_equal(bevel.compile(main, out_idx=1)(a, 2), expected)


def test_a_producer_of_a_lower_stage_may_stand_below_its_consumer(cpu_or_950):
    @T.prim_func
    def main(A: T.Tensor((3, 16, 16), "float16"), C: T.Tensor((3, 16, 16), "float32")):
        with T.Kernel(1):
            l1, acc = T.alloc_l1((2, 16, 16), "float16"), T.alloc_l0c((16, 16), "float32")
            for k in T.Pipelined(3, annotations={"enable_offset": True}):
                T.copy(A[0, :, :], l1[1, :, :])
                with T.Stage(2):
                    T.gemm(l1[1, :, :], l1[1, :, :], acc, transpose_B=True, clear_accum=True)
                    T.copy(acc, C[k, :, :])
                with T.Stage(1):
                    T.copy(A[k, :, :], l1[1, :, :])

    a = whole_numbers(3, 16, 16)
    np.testing.assert_array_equal(bevel.compile(main, out_idx=-1)(a), [product(x, x) for x in a])


@pytest.mark.parametrize("kind", ["", "Batched", "MGrouped", "KGrouped"])
def test_tile_schedulers_give_each_tile_once(kind):
    ends, extra = np.int32([10, 12, 37]), {"num_groups": 3} if kind else {}

    @T.prim_func
    def main(Ends: T.Tensor(3, "int32"), Counts: T.Tensor((3, 20, 19), "int32")):
        with T.Kernel(5) as core:
            grouped = {"grouped_layout": Ends, "alignment": 4} if "Grouped" in kind else {}
            sizes = dict(block_m=2, block_n=3, shape_m=19, shape_n=56, **({"shape_k": 40} if "K" in kind else {}))
            walk = getattr(T, f"Ascend{kind}TileScheduler")(num_cores=5, **sizes, **grouped, **extra)
            walk.init(core)
            while walk.valid():
                m, n, rows, columns = walk.tile()
                group = walk.get_group_idx() if grouped else walk.batch() if kind else 0
                T.atomic_add(Counts[group, m // 2, n // 3], rows * columns)
                walk.next_block()

    counts, expected = np.zeros((2, 3, 20, 19), np.int32)
    bevel.compile(main, target="cpu")(ends, counts)
    areas = np.outer([2] * 9 + [1], [3] * 18 + [2])
    if kind == "MGrouped":
        expected[0, :5], expected[2, 6:19] = areas[0], areas[0]
    else:
        expected[{"": [0], "Batched": [0, 1, 2], "KGrouped": [0, 2]}[kind], :10] = areas
    np.testing.assert_array_equal(counts, expected)


def test_block_scaled_matmul(cpu_or_950):
    """K ends inside the second pair of scales, where L1 has older data."""

    @T.prim_func
    def main(
        A: T.Tensor((16, 128), "float8_e4m3fn"), Scales: T.Tensor((16, 2), "uint16"), C: T.Tensor((16, 16), "float32")
    ):
        with T.Kernel(1):
            a, scales = T.alloc_l1((16, 128), "float8_e4m3fn"), T.alloc_l1((16, 2), "uint16")
            acc = T.alloc_l0c((16, 16), "float32")
            T.copy(A, a)
            T.copy(A[:, :96], a[:, :96])
            T.copy(Scales, scales)
            T.gemm_blockscaled(a, a, acc, scales, scales, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    a, powers = whole_numbers(16, 128, dtype=ml_dtypes.float8_e4m3fn), whole_numbers(16, 4, dtype=int)
    scaled = (a.astype(np.float32) * 2.0 ** powers.repeat(32, 1))[:, :96]
    got = bevel.compile(main, out_idx=-1)(a, (powers + 127).astype(np.uint8).view(np.uint16))
    np.testing.assert_array_equal(got, scaled @ scaled.T)


def test_reducers_and_guarded_writes_are_vector_code_on_the_950():
    @T.prim_func
    def main(A: T.Tensor(2 * 80, "float32"), B: T.Tensor(2 * 80, "float32")):
        with T.Kernel(1):
            rows, sums = T.alloc_shared(2 * 80, "float32"), T.alloc_reducer(2, "float32")
            out = T.alloc_shared(2 * 80, "float32")
            T.copy(A, rows)
            with T.SimtVF():
                T.reducer_init(sums)
                for r, i in T.Parallel(2, 128):
                    if i < 80:
                        T.reducer_update(sums[r], rows[r * 80 + i])
                for r, i in T.Parallel(2, 128):
                    if i < 80:
                        out[r * 80 + i] = rows[r * 80 + i] - sums[r]
            T.copy(out, B)

    a, kernel = whole_numbers(2, 80, dtype=np.float32), bevel.compile(main, out_idx=-1, target="ascend-950")
    np.testing.assert_array_equal(kernel(a.ravel()), (a - a.sum(1, keepdims=True)).ravel())
    assert "GetValue" not in kernel.get_kernel_source()


@pytest.mark.parametrize("language", [T, bevel.language])
def test_the_fork_is_refused_by_name(language):
    with pytest.raises(bevel.BevelError, match="`is_npu=True` is of the tilelang-ascend fork"):

        @language.prim_func
        def main(A: T.Tensor(8, "float32")):
            with language.Kernel(1, is_npu=True) as (core, _):
                A[core] = 0


def arithmetic_in_l1(A, ub, l1, acc):
    with T.SimdVF():
        for i, j in T.Parallel(16, 16):
            ub[i, j] = l1[i, j] + 1  # bad-scope: `l1` is in L1


def tensor_in_simd(A, ub, l1, acc):
    with T.SimdVF():
        T.copy(A, ub)  # bad-scope: cannot reach global memory


def bare_parallel(A, ub, l1, acc):
    for i in T.Parallel(16):  # bad-scope: needs a vector function
        ub[0, i] = 0


def no_route(A, ub, l1, acc):
    T.copy(l1, A)  # bad-scope: no copy goes from


def converting_copy(A, ub, l1, acc):
    T.copy(A, T.alloc_l1((16, 16), "float16"))  # bad-type: cannot convert float32 to float16


def product_in_ub(A, ub, l1, acc):
    T.gemm(ub, l1, acc)  # bad-scope: must be in L1 or L0A


def product_on_one_vector_core(A, ub, l1, acc):
    with T.Vector() as sid:
        T.gemm(l1, l1, acc, clear_accum=sid == 0)  # bad-scope: is for the cube core


def no_half(A, ub, l1, acc):
    T.dual_copy(acc, ub)  # shape-mismatch: must be half of


def halves_for_one_core(A, ub, l1, acc):
    with T.Vector(vector=1):
        T.dual_copy(ub[:8, :], A)  # bad-scope: needs 2 of the vector cores


def no_versions(A, ub, l1, acc):
    T.annotate_buffer_versions({ub: 0})  # bad-argument: versions of `ub`


def unknown_version_mode(A, ub, l1, acc):
    T.annotate_buffer_versions({ub: (2, "often")})  # bad-argument: cannot be 'often'


def simd_outside_a_function(A, ub, l1, acc):
    T.simd.vld(ub[0, 0])  # bad-scope: `T.simd.vld` belongs inside


def no_such_instruction(A, ub, l1, acc):
    T.simd.vlds(ub[0, 0])  # unsupported-op: has no instruction `vlds`


def misaligned_load(A, ub, l1, acc):
    with T.SimdVF():
        for i in range(4):
            T.simd.vld(ub[i, 3])  # misaligned: 12 past one


def store_past_the_end(A, ub, l1, acc):
    with T.SimdVF():
        T.simd.vsts(ub[14, 0], T.simd.vdup(0, "float32"))  # out-of-bounds: written at the index 287


def operator_on_a_register(A, ub, l1, acc):
    with T.SimdVF():
        ub[0, 0] = T.simd.vdup(0, "float32") + 1  # bad-type: cannot take float32x64


def mixed_registers(A, ub, l1, acc):
    with T.SimdVF():
        T.simd.vadd(T.simd.vdup(0, "float32"), T.simd.vdup(0, "int32"))  # bad-type: cannot take int32x64


def merging_into_nothing(A, ub, l1, acc):
    with T.SimdVF():
        T.simd.vsts(ub[0, 0], T.simd.vdup(0, "float32", mode="MODE_MERGING"))  # bad-argument: has no destination


def threads_outside_a_function(A, ub, l1, acc):
    ub[0, T.get_thread_binding()] = 0  # bad-scope: `T.get_thread_binding` is for threads


def thread_index_kept(A, ub, l1, acc):
    with T.SimtVF(16):
        ub[0, (me := T.get_thread_binding())] = 0
    A[0, me] = 1  # out-of-scope: after the end of its `T.SimtVF`


def view_of_fractals(A, ub, l1, acc):
    T.annotate_layout({ub: maker("make_ascend_nz_layout")(ub)})
    T.reshape(ub, 256)  # unsupported-op: has a layout and a view


def barrier_of_some_cores(A, ub, l1, acc):
    T.ascend_sync_inter_arrive("PIPE_FIX", 0)
    if T.get_block_binding() == 0:
        T.ascend_sync_inter_wait("PIPE_FIX", 0)  # unsupported-op: depends on a value of one core


def lacking(A, ub, l1, acc):
    T.vmi.vadd(ub, ub)  # unsupported-op: has no `T.vmi.vadd`


def endless_wait(A, ub, l1, acc):
    with T.Cube():
        T.ascend_cross_core_wait_flag(2, "PIPE_FIX", 0)  # deadlock: waits here
    with T.Vector():
        T.ascend_cross_core_set_flag(2, "PIPE_V", 1)


def flags_in_a_run_time_loop(A, ub, l1, acc):
    with T.Cube():
        for _ in T.serial(T.get_block_binding()):
            T.ascend_cross_core_wait_flag(2, "PIPE_FIX", 0)  # unsupported-op: depends on a run-time value
    with T.Vector():
        T.ascend_cross_core_set_flag(2, "PIPE_V", 0)


MISTAKES = [x for x in globals().copy().values() if getattr(x, "__code__", None) and "l1" in x.__code__.co_varnames]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_are_refused_at_their_line(mistake):
    macro = T.macro(mistake)
    with pytest.raises(bevel.BevelError) as caught:

        @T.prim_func
        def main(A: T.Tensor((16, 16), "float32")):
            with T.Kernel(2):
                ub, l1 = T.alloc_shared((16, 16), "float32"), T.alloc_l1((16, 16), "float32")
                macro(A, ub, l1, T.alloc_l0c((16, 16), "float32"))

        bevel.compile(main)
    name, _, text = linecache.getline(__file__, caught.value.location.line).partition("# ")[2].partition(": ")
    assert caught.value.name == name
    assert text.strip() in caught.value.message


def test_the_stand_in_has_the_dialect(tmp_path):
    script = tmp_path / "imports.py"
    script.write_text(
        "import tilelang.ascend.language as T\n"
        "import tilelang\n"
        "from tilelang.ascend import language\n"
        "from tilelang.ascend.language import simd, dual_copy\n"
        "from tilelang.ascend.language.simd import vadd\n"
        "from tilelang.layout import make_ascend_compact_nz_layout\n"
        "print(T.__name__, T is language is tilelang.ascend.language)\n"
    )
    done = subprocess.run([sys.executable, "-m", "bevel", "run", script], capture_output=True, text=True)
    assert done.stdout == "bevel.ascend.language True\n", done.stderr
