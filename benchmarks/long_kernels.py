"""Kernels that unroll to any length, each shape in both languages. All take `x, out, n` and a number of repeats."""

import triton
import triton.language as tl

import bevel
import bevel.language as T

LANES, SIDE = tl.constexpr(128), tl.constexpr(16)


@triton.jit
def chain(x, out, n, REPEATS: tl.constexpr):
    i = tl.arange(0, LANES)
    first = tl.load(x + i, i < n, 0.0)
    y = first
    for _ in tl.static_range(REPEATS):
        y = tl.maximum(y * first + first, first)
    tl.store(out + i, y, i < n)


@triton.jit
def accesses(x, out, n, REPEATS: tl.constexpr):
    for k in tl.static_range(REPEATS):
        i = k * LANES + tl.arange(0, LANES)
        tl.store(out + i, tl.load(x + i, i < n, 0.0) * 2, i < n)


@triton.jit
def reductions(x, out, n, REPEATS: tl.constexpr):
    i = tl.arange(0, LANES)
    y = tl.load(x + i, i < n, 0.0)
    for _ in tl.static_range(REPEATS):
        y = y - tl.sum(y, 0)
    tl.store(out + i, y, i < n)


@triton.jit
def control(x, out, n, REPEATS: tl.constexpr):
    i = tl.arange(0, LANES)
    y = tl.load(x + i)
    for k in tl.static_range(REPEATS):
        for j in range(n // 64):
            y += tl.load(x + j + i)
        if n > k:
            y *= tl.load(x + k)
    tl.store(out + i, y)


@triton.jit
def live(x, out, n, REPEATS: tl.constexpr):
    i, rows = tl.arange(0, SIDE), ()
    for k in tl.static_range(REPEATS):
        rows += (tl.load(x + k + i),)
    y = rows[0]
    for k in tl.static_range(REPEATS):
        y = y * rows[REPEATS - 1 - k] + rows[k]
    tl.store(out + i, y)


@triton.jit
def dots(x, out, n, REPEATS: tl.constexpr):
    i = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    y = tl.zeros((SIDE, SIDE), tl.float32)
    for k in tl.static_range(REPEATS):
        a = tl.load(x + k * SIDE + i).to(tl.float16)
        y = tl.dot(a, a, y)
    tl.store(out + i, y)


@triton.jit
def masks(x, out, n, REPEATS: tl.constexpr):
    i = tl.arange(0, LANES)
    mask, pointers = i < n, x + i
    for k in tl.static_range(REPEATS):
        mask &= i != n + k
        pointers += n % 2
    tl.store(out + i, tl.load(pointers, mask), mask)


def in_tile_language(body):
    def make(repeats):
        size = T.dynamic("size")

        @T.prim_func
        def kernel(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32"), n: T.int32):
            with T.Kernel(1):
                body(x, out, n, list(range(repeats)))

        return bevel.compile(kernel)

    return make


@T.macro
def tile_chain(x, out, n, repeats):
    for i in T.Parallel(128):
        y = first = x[i]
        for _ in repeats:
            y = T.max(y * first + first, first)
        out[i] = y


@T.macro
def tile_accesses(x, out, n, repeats):
    row = T.alloc_fragment((128,), "float32")
    for k in repeats:
        T.copy(x[k * 128], row)
        T.copy(row, out[k * 128])


@T.macro
def tile_reductions(x, out, n, repeats):
    row, total = T.alloc_fragment((128,), "float32"), T.alloc_fragment((1,), "float32")
    T.copy(x[0], row)
    for _ in repeats:
        T.reduce_sum(row, total)
        for i in T.Parallel(128):
            row[i] -= total[0]
    T.copy(row, out[0])


@T.macro
def tile_control(x, out, n, repeats):
    row = T.alloc_fragment((128,), "float32")
    T.clear(row)
    for k in repeats:
        for j in T.serial(n // 64):
            for i in T.Parallel(128):
                row[i] += x[j + i]
        if n > k:
            for i in T.Parallel(128):
                row[i] *= x[k]
    T.copy(row, out[0])


@T.macro
def tile_live(x, out, n, repeats):
    rows, y = [T.alloc_fragment((16,), "float32") for _ in repeats], T.alloc_fragment((16,), "float32")
    T.clear(y)
    for k in repeats:
        T.copy(x[k], rows[k])
    for k in repeats:
        for i in T.Parallel(16):
            y[i] = y[i] * rows[-1 - k][i] + rows[k][i]
    T.copy(y, out[0])


@T.macro
def tile_dots(x, out, n, repeats):
    a, y = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
    T.clear(y)
    for k in repeats:
        for i, j in T.Parallel(16, 16):
            a[i, j] = x[k * 16 + i * 16 + j]
        T.gemm(a, a, y)
    for i, j in T.Parallel(16, 16):
        out[i * 16 + j] = y[i, j]


@T.macro
def tile_masks(x, out, n, repeats):
    for i in T.Parallel(128):
        mask, at = i < n, i
        for k in repeats:
            mask, at = mask & (i != n + k), at + n % 2
        if mask:
            out[i] = x[at]


TRITON = {kernel.__name__: kernel for kernel in (chain, accesses, reductions, control, live, dots, masks)}
TILE = {name: in_tile_language(globals()[f"tile_{name}"]) for name in TRITON}
