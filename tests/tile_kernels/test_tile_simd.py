"""`T.simd` gives what NumPy gives for each lane, and vector code on the 950."""

import runpy

import ml_dtypes
import numpy as np
import pytest
import simd_programs

import bevel
import bevel.ascend.language as T
from bevel.frontends.tile.operations.layouts import maker

S = T.simd
RANDOM = np.random.default_rng(0)


def run_generated(seed, target, folder):
    (path := folder / f"program{seed}.py").write_text(simd_programs.program(seed))
    program, words = runpy.run_path(str(path))["program"], simd_programs.WORDS
    macro = T.macro(program)

    @T.prim_func
    def main(A: T.Tensor(words, "int32"), B: T.Tensor(2 * words, "int16"), n: T.int32):
        with T.Kernel(1):
            a, b = T.alloc_shared(words, "int32"), T.alloc_shared(2 * words, "int16")
            T.copy(A, a)
            T.copy(B, b)
            with T.SimdVF():
                macro(S, T, a, T.view(a, 2 * words, "int16"), T.view(b, words, "int32"), b, n)
            T.copy(a, A)
            T.copy(b, B)

    got = np.random.default_rng(seed).integers(-(2**31), 2**31, (2, words), np.int32)
    expected, model = got.copy(), simd_programs.Model
    program(model, model, *(simd_programs.Memory(x, type) for x in expected for type in ("int32", "int16")), 2)
    bevel.compile(main, target=target)(got[0], got[1].view(np.int16), 2)
    np.testing.assert_array_equal(got, expected, path.read_text())


@pytest.mark.parametrize("seed", range(16))
def test_generated_programs(seed, tmp_path):
    run_generated(seed, "cpu" if seed % 4 else "ascend-950", tmp_path)


def results_of(instructions, x, y, out_dtype=None, target="reference"):
    """What each register holds that `instructions(x, y)` gives."""
    macro, dtype = T.macro(instructions), np.dtype(out_dtype or x.dtype)

    @T.prim_func
    def main(
        X: T.Tensor(len(x), x.dtype), Y: T.Tensor(len(y), y.dtype), Out: T.Tensor((8, 256 // dtype.itemsize), dtype)
    ):
        with T.Kernel(1):
            a, b, out = (T.alloc_shared(tensor.shape, tensor.dtype) for tensor in (X, Y, Out))
            T.copy(X, a)
            T.copy(Y, b)
            with T.SimdVF():
                T.clear(out)
                for row, register in enumerate(macro(S.vld(a[0]), S.vld(b[0]))):
                    S.vsts(out[row, 0], register)
            T.copy(out, Out)

    return bevel.compile(main, out_idx=-1, target=target)(x, y)


def check(got, *expected, **tolerance):
    rows = [np.pad(np.asarray(row, float), (0, got.shape[1] - len(row))) for row in expected]
    np.testing.assert_allclose(got[: len(rows)].astype(float), rows, **{"rtol": 0, **tolerance})


def test_arithmetic_on_floats():
    def instructions(x, y):
        some, total, scaled = S.vcmps(y, 1, op="ge"), S.alloc_var("float32"), S.alloc_local(2, "float32")
        total = x
        total = S.vsqrt(y, some, mode="MODE_MERGING")
        scaled[1] = x
        S.vaxpy(scaled[1], y, 3)
        S.vmadd(scaled[1], x, y, some)
        own = S.vexpdif(x, y), S.vdiv(x, y, precision="exact"), S.vln(y), S.vlrelu(x, 0.5), S.vabsdif(x, y)
        return total, scaled[1], *own, S.vmins(S.vrelu(S.vneg(x)), 1)

    x, y = RANDOM.standard_normal(64, np.float32), RANDOM.uniform(0.5, 2, 64).astype(np.float32)
    updated = np.where(y >= 1, np.sqrt(y), x), np.where(y >= 1, (x + 3 * y) * x + y, 0)
    own = np.exp(x - y), x / y, np.log(y), np.maximum(x, x / 2), abs(x - y), (-x).clip(0, 1)
    check(results_of(instructions, x, y, target="cpu"), *updated, *own, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_carries_and_wide_products(dtype):
    def instructions(x, y):
        (carry, low), (unborrowed, difference) = S.vaddc(x, y), S.vsubc(x, y)
        zero = S.vxor(x, x)
        chained = S.vaddcs(zero, zero, carry)[1], S.vsubcs(zero, zero, unborrowed)[1]
        return low, difference, *chained, *S.vmull(x, y), S.vshrs(x, 5), S.vmax(x, y)

    x, y = RANDOM.integers(0, 2**32, (2, 64), np.uint32)
    chained, (x, y) = (x + y < x, -(x < y).astype(dtype)), (x.view(dtype), y.view(dtype))
    high = x.astype(f"{x.dtype.kind}8") * y >> 32
    check(results_of(instructions, x, y), x + y, x - y, *chained, x * y, high, x >> 5, np.maximum(x, y))


def test_moves_between_lanes():
    def instructions(x, y):
        some = S.vcmp(x, y, op="gt")
        wide = S.vunpack(S.vpack(x, "HIGHER"), 1)
        groups = S.vcgadd(x), S.vcgmax(x, some), S.vcmin(x)
        return (
            *groups,
            S.vsqz(x, some),
            S.vusqz(some),
            wide,
            S.vci(5, "int32", "DEC_ORDER"),
            S.vdupv(x, some, "POS_HIGHEST"),
        )

    x, y = RANDOM.integers(-(2**20), 2**20, (2, 64), np.int32)
    peaks = np.where(x > y, x, -(2**31)).reshape(8, 8).max(1)
    groups, moved = (x.reshape(8, 8).sum(1), peaks, [x.min(), x.argmin()]), (x[x > y], np.cumsum(x > y) - (x > y))
    rest = x.astype(np.int16), 68 - np.arange(64), (x > y) * x[-1]
    check(results_of(instructions, x, y, target="cpu"), *groups, *moved, *rest)


def test_predicates():
    def instructions(x, y):
        p, q, every = S.vcmps(x, 0, op="ne"), S.vcmps(y, 0, op="ne"), S.pge(8)
        logic = S.pand(p, S.pnot(q, every), every), S.psel(p, q, S.pset(8, "PAT_H")), S.ppack(p, 1), S.punpack(p)
        return [S.vdup(1, "uint8", mask) for mask in (*logic, *S.pintlv(p, q, 16), *S.pdintlv(p, q, 32))]

    p, q = RANDOM.integers(0, 2, (2, 256), np.uint8)
    logic = p & ~q, np.r_[p[:128], q[128:]], np.r_[0 * p[::2], p[::2]], np.kron(p[:128], [1, 0])
    woven, dealt = np.stack([p.reshape(-1, 2), q.reshape(-1, 2)], 1), np.r_[p, q].reshape(-1, 2, 4)
    check(results_of(instructions, p, q), *logic, *woven.reshape(2, -1), dealt[:, 0].ravel(), dealt[:, 1].ravel())


def test_histograms():
    def instructions(x, y):
        counts = S.alloc_local(2, "uint16")
        counts[0] = counts[1] = S.vdup(1, "uint16")
        S.dhistv2(counts[0], x, S.vcmp(x, y, op="lt"), bin=1)
        S.chistv2(counts[1], x)
        return counts[0], counts[1]

    x, y = RANDOM.integers(0, 256, (2, 256), np.uint8)
    expected = np.bincount(x[x < y], minlength=256)[128:], np.bincount(x, minlength=256).cumsum()[:128]
    check(results_of(instructions, x, y, np.uint16, "cpu") - 1, *expected)


@pytest.mark.parametrize("to", ["float16", "int16"])
def test_each_rounding_of_a_conversion(to):
    def instructions(x, y):
        return [S.vcvt(x, to, round=f"ROUND_{letter}", part=1) for letter in "RAFCZ"]

    unit = 2.0**-10 if to == "float16" else 1
    x = np.r_[RANDOM.choice([-1, 1], 62) * (1024 + RANDOM.integers(0, 64, 62) / 4) * unit, 1e6, -1e6]
    away, (least, most) = lambda x: np.trunc(x + np.sign(x) / 2), (-65504, 65504) if unit < 1 else (-32768, 32767)
    expected = [(f(x / unit) * unit).clip(least, most) for f in (np.rint, away, np.floor, np.ceil, np.trunc)]
    x = x.astype(np.float32)
    check(results_of(instructions, x, x, to, "cpu"), *(np.kron(row, [0, 1]) for row in expected))


def test_gathers_pointers_and_predicates_in_memory():
    @T.prim_func
    def main(A: T.Tensor((3, 64), "int32"), Order: T.Tensor(64, "uint32"), Out: T.Tensor((7, 64), "int32")):
        with T.Kernel(1):
            a, order, out = (T.alloc_shared(x.shape, x.dtype) for x in (A, Order, Out))
            T.copy(A, a)
            T.copy(Order, order)
            with T.SimdVF():
                at, pointer = S.vld(order[0]), S.make_ubuf_ptr(T.access_ptr(a[2, 0], "r", extent=64), "int32")
                for row in range(3):
                    x, pointer = S.vld(pointer, post_inc=-64)
                    S.vsts(out[row, 0], x)
                S.vsts(out[3, 0], S.vgather2(a[1, 0], at))
                S.vscatter(x, out[4, 0], at)
                S.vsts(out[5, 0], S.vgatherb(a[0, 0], S.vshls(S.vshrs(at, 2), 5)))
                S.pst(order[8], S.vcmps(x, 0), "PK")
                S.mem_bar("VST_VLD")
                S.vsts(out[6, 0], S.vdup(1, "int32", S.pld(order[8], "US")))
            T.copy(out, Out)

    a, order = RANDOM.integers(-99, 99, (3, 64), np.int32), RANDOM.permutation(64).astype(np.uint32)
    blocks = a.reshape(-1, 8)[order[:8] >> 2].ravel()
    got = bevel.compile(main, out_idx=-1, target="cpu")(a, order)
    check(got, *a[::-1], a[1][order], a[0][order.argsort()], blocks, a[0] < 0)


def weighted_rows(rows=16):
    """`softmax(X) @ I`, with the weights written in fractal order, and the result narrowed in place."""

    @T.prim_func
    def main(
        X: T.Tensor((rows, 128), "float32"), Eye: T.Tensor((128, 128), "bfloat16"), Y: T.Tensor((rows, 128), "bfloat16")
    ):
        with T.Kernel(1):
            x, weights = T.alloc_shared((rows, 128), "float32"), T.alloc_shared((rows + 1, 128), "bfloat16")
            sums, narrow = T.alloc_shared(rows, "float32"), T.view(x, (2 * rows, 128), "bfloat16")
            left, right = T.alloc_l1((rows, 128), "bfloat16"), T.alloc_l1((128, 128), "bfloat16")
            acc = T.alloc_l0c((rows, 128), "float32")
            T.annotate_layout({weights: maker("make_ascend_compact_nz_layout")(weights)})
            T.copy(X, x)
            with T.SimdVF():
                pointer = S.make_ubuf_ptr(weights[0, 0], "bfloat16")
                for row in range(rows):
                    even, odd = S.vld2(x[row, 0], "DINTLV_B32")
                    peak = S.vdupv(S.vcmax(S.vmax(even, odd)))
                    halves = [S.vexpdif(half, peak) for half in (even, odd)]
                    S.vsts(sums[row], S.vcadd(S.vadd(*halves)), dist="ONEPT_B32")
                    both = S.vor(*(S.vcvt(half, "bfloat16", part=k) for k, half in enumerate(halves)))
                    pointer = S.vsstb(both, pointer, (rows + 1) << 16 | 1, update=True)
            T.copy(weights[:rows, :], left)
            T.copy(Eye, right)
            T.gemm(left, right, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, x)
            with T.SimdVF():
                for row in range(rows):
                    for column in range(0, 128, 64):
                        share = S.vdiv(S.vld(x[row, column]), S.vld(sums[row], "BRC_B32"))
                        S.vsts(narrow[row, column], S.vcvt(share, "bfloat16"), dist="PK_B32")
            T.copy(narrow[:rows, :], Y)

    return bevel.compile(main, out_idx=-1)


def check_softmax(kernel):
    x = RANDOM.standard_normal((16, 128), np.float32)
    got = kernel(x, np.eye(128, dtype=ml_dtypes.bfloat16)).astype(np.float32)
    np.testing.assert_allclose(got, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=0.01)


def test_softmax_through_a_fractal_layout(target):
    check_softmax(kernel := weighted_rows())
    if target == "ascend-950":
        assert "GetValue" not in (source := kernel.get_kernel_source())
        assert source.count("Reg::Exp<") == 1


def test_check_finds_nothing_in_the_softmax_and_reports_a_stray_store():
    @T.prim_func
    def stray(A: T.Tensor(128, "float32"), first: T.int32):
        with T.Kernel(1):
            ub = T.alloc_shared(128, "float32")
            T.copy(A, ub)
            with T.SimdVF():
                S.vsts(ub[first], S.vdup(1, "float32"))
            T.copy(ub, A)

    with bevel.checking(raises=False) as checker:
        check_softmax(weighted_rows())
        assert not checker.findings
        bevel.compile(stray)(a := np.zeros(128, np.float32), 96)
    assert [x.kind for x in checker.findings] == ["out-of-bounds"]
    np.testing.assert_array_equal(a, np.arange(128) >= 96)


def test_a_register_cannot_be_printed():
    def main(A: T.Tensor(64, "float32")):
        with T.Kernel(1), T.SimdVF():
            T.print(S.vdup(1, "float32"))

    with pytest.raises(bevel.BevelError, match="cannot show float32x64"):
        bevel.compile(T.prim_func(main))
