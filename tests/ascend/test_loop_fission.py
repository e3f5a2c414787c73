"""A contiguous access in a parallel loop is DMA, whatever else the loop does."""

import numpy as np
import pytest
from ascend_harness import as_launched, attempt_of, simulated

import bevel
import bevel.language as T
from bevel.ir import ops
from bevel.ir.interpreter import Launch, interpret
from bevel.passes.block.bufferize import bufferize
from bevel.passes.block.loop_fission import with_accesses_as_copies
from bevel.passes.pipeline import FRONT
from bevel.passes.runner import Options, lower


def kernel_of(form, N):
    H, R, C = N // 2, 4, N // 4

    @T.prim_func
    def main(
        A: T.Tensor((2 * N,), "float32"), B: T.Tensor((2 * N,), "float32"), Ids: T.Tensor((8,), "int32"), n: T.int32
    ):
        with T.Kernel(2) as p:
            s, m = T.alloc_shared((N,), "float32"), T.alloc_shared((R, C), "float32")
            if form == "copy":
                T.copy(A[p * N], s)
                T.copy(s, B[p * N])
            elif form == "computes":
                for i in T.Parallel(N):
                    s[i] = A[p * N + i] * 2
                for i in T.Parallel(H):
                    B[p * N + i] = s[i] + s[i + H]
            elif form == "guarded":
                s[N - 1] = 0
                for i in T.Parallel(N):
                    if i < n:
                        s[i] = A[p * N + i]
                for i in T.Parallel(N):
                    if i < n:
                        B[p * N + i] = s[i]
            elif form == "two arms":
                T.fill(s, 1)
                for i in T.Parallel(H):
                    if i + H < n:
                        B[p * N + i] = A[(Ids[p] & 7) * 8 + i] + s[i + H]
                    else:
                        B[p * N + i] = 0
            elif form == "halves":
                for i in T.Parallel(H):
                    s[i + H] = A[p * N + i]
                for i in T.Parallel(H):
                    s[i] = A[p * N + H + i]
                T.copy(s, B[p * N])
            elif form == "rows":
                for k in T.serial(R):
                    for i in T.Parallel(C):
                        m[k, i] = A[p * N + k * C + i]
                for k, i in T.Parallel(R, C):
                    B[p * N + k * C + i] = m[k, i] - 1
            elif form == "gathered":
                for k, i in T.Parallel(R, C):
                    B[p * N + k * C + i] = A[Ids[k] * C + i] * 3
            elif form == "dynamic":
                T.fill(s, 5)
                for i in T.Parallel(n):
                    s[i] = A[p * N + i]
                T.copy(s, B[p * N])
            elif form == "in place":
                for i in T.Parallel(H):
                    x, y = B[p * N + i], B[p * N + H + i]
                    B[p * N + i] = x + y
                    B[p * N + H + i] = x - y
            elif form == "read after write":
                for i in T.Parallel(N):
                    B[p * N + i] = A[p * N + i] * 2
                    s[i] = B[p * N + i] + A[p * N + i]
                for i in T.Parallel(H):
                    s[i] = s[i] + 0
                T.copy(s, B[p * N])
            elif form == "dynamic, two axes":
                for k, i in T.Parallel(R, n // R):
                    B[p * N + k * C + i] = A[p * N + k * C + i] + 1
            elif form == "atomic":
                for i in T.Parallel(N):
                    T.atomic_add(B[i], A[p * N + i] * 2)

    return main


def arguments(N):
    rng = np.random.default_rng(0)
    return *rng.integers(-99, 99, (2, 2 * N)).astype(np.float32), rng.permutation(8).astype(np.int32), N - 7


def expected(form, a, b, index, n):
    N = len(a) // 2
    H, x, y = N // 2, a.reshape(2, N), b.reshape(2, N).copy()
    if form == "computes":
        y[:, :H] = 2 * (x[:, :H] + x[:, H:])
    elif form == "guarded":
        y[:, :n] = x[:, :n]
    elif form == "two arms":
        y[:, :H] = [np.where(np.arange(H) + H < n, a[8 * k : 8 * k + H] + 1, 0) for k in index[:2]]
    elif form == "atomic":
        y[0] += 2 * x.sum(0)
    else:
        y[:] = {
            "copy": x,
            "halves": np.roll(x, H, 1),
            "rows": x - 1,
            "gathered": 3 * a.reshape(8, -1)[index[:4]].ravel(),
            "dynamic, two axes": np.where(np.arange(N) % (N // 4) < n // 4, x + 1, y),
            "dynamic": np.where(np.arange(N) < n, x, 5),
            "in place": np.hstack([y[:, :H] + y[:, H:], y[:, :H] - y[:, H:]]),
            "read after write": 3 * x,
        }[form]
    return y.ravel()


def cycles_of(form, N=2048):
    args = arguments(N)
    wanted = expected(form, *args)
    attempt = attempt_of(lambda: bevel.compile(kernel_of(form, N))(*args))
    np.testing.assert_array_equal(args[1], wanted)
    return simulated(as_launched(attempt), attempt).cycles


FORMS = ["computes", "guarded", "halves", "rows", "gathered", "dynamic", "dynamic, two axes", "in place", "atomic"]


def test_a_contiguous_access_costs_at_most_twice_a_copy(ascend_target):
    most = 2 * cycles_of("copy")
    assert not {form: cycles for form in FORMS if (cycles := cycles_of(form)) > most}
    assert cycles_of("two arms") < 3 * most  # it has three copies, and waits for an address


@pytest.mark.parametrize("form", [*FORMS, "two arms", "read after write"])
@pytest.mark.parametrize("most", [64, 3], ids=["whole", "in strips"])
def test_fission_keeps_what_the_interpreter_gives(form, most):
    (source,), args = bevel.compile(kernel_of(form, 64)).sources(), arguments(64)
    wanted = expected(form, *args)
    kernel = lower(source.kernel, [*FRONT, bufferize], Options())
    kernel = with_accesses_as_copies(kernel, Options(), lambda k, x, _: tuple(min(n, most) for n in x.shape), False)
    loops = [op for op in kernel.body.walk() if op.kind is ops.PARALLEL]
    assert any(loop.body.holds(*ops.ACCESSES) for loop in loops) == (form == "read after write")
    values = [args[["A", "B", "Ids", "n"].index(x.name)] for x in kernel.params]
    bounds = {k: np.lib.array_utils.byte_bounds(x) for k, x in enumerate(values) if np.ndim(x)}
    interpret(
        kernel, Launch([np.array(x.ctypes.data if np.ndim(x) else np.int32(x)) for x in values], (2, 1, 1), bounds)
    )
    np.testing.assert_array_equal(args[1], wanted)


@pytest.mark.parametrize(("form", "size"), [("computes", 40_960), ("dynamic, two axes", 100_000), ("gathered", 16_384)])
def test_a_loop_that_leaves_no_room_runs_in_strips(form, size, ascend_target):
    assert cycles_of(form, size) < size
