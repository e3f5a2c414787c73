"""PyPTO's cube side, its cross-core flags, and what the tools make of its kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy import float16, float32, int8
from numpy.testing import assert_array_equal

from bevel.errors import BevelError
from bevel.frontends.pypto import language as pl

Space, Pipe = pl.MemorySpace, pl.PipeType
Halves, Floats = (pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], x] for x in (pl.DT_FP16, pl.DT_FP32))
M, N, K = 32, 48, 64
HERE = Path(__file__).parent


def data(*shape, dtype=float16):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def group(shape, dtype, space, address, *mutexes, **more):
    return pl.make_tile_group(type=pl.TileType(shape, dtype, space, **more), addrs=address, mutex_ids=list(mutexes))


def product(a, b, row=0, is_transposed=False, bias=None):
    """Of M rows of `a`, in steps of K."""
    lefts = group([M, K], pl.DT_FP16, Space.Mat, 0, 0, 1)
    rights = group([K, N], pl.DT_FP16, Space.Mat, 65536, 2, 3, layout=pl.ZN if is_transposed else pl.NZ)
    x, y = group([M, K], pl.DT_FP16, Space.Left, 0, 4, 5), group([K, N], pl.DT_FP16, Space.Right, 0, 6, 7)
    total = group([M, N], pl.DT_FP32, Space.Acc, 0, 8).current()
    for k in pl.range(0, a.shape[1], K):
        pl.load(lefts.next(), a, [row, k])
        pl.load(rights.next(), b, [0, k] if is_transposed else [k, 0], order=[1, 0] if is_transposed else [0, 1])
        pl.move(x.next(), lefts.current())
        pl.move(y.next(), rights.current())
        if k == 0:
            pl.matmul(total, x.current(), y.current(), bias)
        else:
            pl.matmul_acc(total, total, x.current(), y.current())
    return total


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_deep_product_on_several_blocks(is_transposed):
    @pl.jit
    def kernel(a: Halves, b: Halves, out: Floats):
        with pl.section_cube():
            row = M * pl.get_block_idx()
            pl.store(out, product(a, b, row, is_transposed), [row, 0])

    a, b, out = data(3 * M, 3 * K), data(3 * K, N), np.zeros((3 * M, N), float32)
    kernel[None, 3](a, b.T.copy() if is_transposed else b, out)
    assert_array_equal(out, a.astype(float32) @ b)


def test_a_bias_a_relu_and_a_scale():
    @pl.jit
    def kernel(a: Halves, b: Halves, c: Floats, out: pl.Tensor[[M, N], pl.DT_INT8]):
        with pl.section_cube():
            staged = group([1, N], pl.DT_FP32, Space.Mat, 131072, 9, layout=pl.ND).current()
            bias = group([1, N], pl.DT_FP32, Space.Bias, 0, 10).current()
            pl.load(staged, c, [0, 0])
            pl.move(bias, staged)
            pl.store(out, product(a, b, bias=bias), [0, 0], scale=1.5, relu_pre_mode=pl.ReluPreMode.NormalRelu)

    kernel(a := data(M, K), b := data(K, N), c := data(1, N, dtype=float32), out := np.zeros((M, N), int8))
    assert_array_equal(out, np.clip(np.rint(1.5 * (a.astype(float32) @ b + c)), 0, 127))


def negated_product(a: Halves, b: Halves, out: Floats, flag: pl.DT_INT32, waits: pl.DT_INT32):
    half = group([M // 2, N], pl.DT_FP32, Space.Vec, 0, 11).current()
    with pl.section_cube():
        pl.move(half, product(a, b), acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
        pl.system.set_cross_core(pipe=Pipe.FIX, event_id=0)
    with pl.section_vector():
        if waits:
            pl.system.wait_cross_core(pipe=Pipe.V, event_id=flag)
        pl.neg(half, half)
        pl.store(out, half, [M // 2 * pl.get_subblock_idx(), 0])


def test_a_cross_core_flag_hands_a_product_to_two_vector_cores():
    kernel, a, b, out = pl.jit(negated_product), data(M, K), data(K, N), np.zeros((M, N), float32)
    kernel(a, b, out, 0, 1)
    assert_array_equal(out, -(a.astype(float32) @ b))
    for flag, waits, name in [(0, 0, "hazard"), (1, 1, "deadlock")]:
        with pytest.raises(BevelError) as caught:
            kernel(a, b, out, flag, waits)
        assert caught.value.name == name and caught.value.location.file == __file__


def test_two_vector_cores_may_store_only_equal_values_in_one_place():
    @pl.jit
    def kernel(out: Floats, step: pl.DT_FP32):
        with pl.section_cube():
            pass
        with pl.section_vector():
            pl.expands(row := group([1, 64], pl.DT_FP32, Space.Vec, 0, 0).current(), 1 + step * pl.get_subblock_idx())
            pl.store(out, row, [0, 0])

    kernel(out := np.zeros((1, 64), float32), 0)
    assert (out == 1).all()
    with pytest.raises(BevelError, match="hazard"):
        kernel(out, 1)


def test_all_blocks_meet():
    @pl.jit
    def rotate(rows: Floats):
        row, block = group([1, 64], pl.DT_FP32, Space.Vec, 0, 0).current(), pl.get_block_idx()
        pl.load(row, rows, [block, 0])
        pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)
        pl.store(rows, row, [(block + 1) % pl.get_block_num(), 0])

    rotate[None, 4](rows := data(4, 64, dtype=float32))
    assert_array_equal(rows, np.roll(data(4, 64), 1, 0))


def bevel(tmp_path, *words, waits=1):
    lines = ["from test_pypto_cube import *", "out = np.zeros((M, N), float32)"]
    lines += [f"pl.jit(negated_product)(data(M, K), data(K, N), out, 0, {waits})"]
    (tmp_path / "script.py").write_text("\n".join([f"import sys; sys.path.append({str(HERE)!r})", *lines]))
    command = [sys.executable, "-m", "bevel", *words, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_check_reports_a_missing_flag(tmp_path):
    status, text = bevel(tmp_path, "check", waits=0)
    assert status == 1 and "error[race]" in text and "pl.neg(half, half)" in text


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["explain"], ["a cube core and two vector cores for each block", "a vector function", "cycles"]),
        (["trace", "--verify", "--html", "report.html"], ["restore_state", "report.html"]),
        (["compile", "--emit", "source"], ["__mix__(1, 2)", "Mmad(", "CrossCoreSetFlag<2, PIPE_FIX>(0)", "Reg::Mul("]),
    ],
)
def test_the_tools_take_a_mixed_kernel(tmp_path, command, words):
    status, text = bevel(tmp_path, *command, "--target", "ascend-950")
    assert status == 0 and [x for x in words if x not in text] == [], text
