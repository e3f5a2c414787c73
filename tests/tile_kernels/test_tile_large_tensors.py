"""Tensors of more than 2**31 elements. They are mapped lazily, and only a few of their pages are touched."""

import mmap

import numpy as np
import pytest

import bevel
import bevel.language as T

BIG, BLOCK = 2**31 + 2**20 + 77, 2**8
NARROW = 2**31 - 3  # fits an int32, though the last block's indices do not


def lazy(shape, dtype=np.int8):
    """With room after it, to catch a store past the edge."""
    count = int(np.prod(shape))
    whole = np.frombuffer(mmap.mmap(-1, (count + 4096) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)
    return whole[:count].reshape(shape), whole[count:]


def expect_bumped(kernel, shape, count, dtype=np.int8):
    """The kernel adds 1 to the last `count` elements."""
    x, beyond = lazy(shape, dtype)
    tail = x.reshape(-1)[-count - 100 :]
    tail[:] = before = np.arange(len(tail)) % 100
    kernel(x)
    np.testing.assert_array_equal(tail - before, [0] * 100 + [1] * count)
    assert not beyond.any() and not x.reshape(-1)[: 2**21].any()


def last_blocks(n, blocks=2):
    return n - (-(-n // BLOCK) - blocks) * BLOCK


@bevel.jit
def by_element(X, declare):
    n = declare()
    X: T.Tensor((n,), T.int8)
    with T.Kernel(2) as b:
        block = T.ceildiv(n, BLOCK) - 2 + b
        for i in T.Parallel(BLOCK):
            X[block * BLOCK + i] += 1


@bevel.jit
def by_copy(X, declare):
    n = declare()
    X: T.Tensor((n,), T.int8)
    with T.Kernel(1):
        tile = T.alloc_fragment((BLOCK,), T.int8)
        for block in T.Pipelined(T.ceildiv(n, BLOCK) - 2, T.ceildiv(n, BLOCK), num_stages=2):
            T.copy(X[block * BLOCK], tile)
            for i in T.Parallel(BLOCK):
                if block * BLOCK + i < n:
                    tile[i] += 1
            T.copy(tile, X[block * BLOCK])


SIZES = {
    "const": (lambda: T.const("n"), BIG),
    "int64": (lambda: T.dynamic("n", "int64"), BIG),
    "int32": (lambda: T.dynamic("n"), NARROW),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kernel", [by_element, by_copy], ids=lambda kernel: kernel.__name__)
def test_indices_widen_by_themselves(target, kernel, size):
    declare, n = SIZES[size]
    expect_bumped(lambda x: kernel(x, declare), n, last_blocks(n))


@bevel.jit
def flattened(X):
    M, N = T.dynamic("M, N")
    X: T.Tensor((M, N), T.int8)
    with T.Kernel(1):
        for k in T.serial(M * N - 5, M * N + 3):
            X[k // N, k % N] += 1


def test_a_product_of_sizes_does_not_wrap(target):
    expect_bumped(flattened, (2**16 + 1, 2**15 + 3), 5)


def test_guards_stay_where_only_wrapping_would_bound_an_index():
    @bevel.jit
    def last_rows(X):
        X: T.Tensor((2**16, 2**15), T.int8)
        with T.Kernel(1) as b:
            for k in T.serial(4):
                at = (b + k + 2**30 - 1) * 2
                X[at >> 15, at & 2**15 - 1] += 1
                X[at + 1 >> 15, at + 1 & 2**15 - 1] += 1

    expect_bumped(last_rows, (2**16, 2**15), 2)


def test_a_loaded_row_finds_its_place_and_a_hash_still_wraps():
    @bevel.jit
    def mark(X, Rows, cols: T.int32):
        n = T.const("n")
        X: T.Tensor((n,), T.int8)
        Rows: T.Tensor((1,), T.int32)
        with T.Kernel(1):
            X[Rows[0] * cols + Rows[0] * 1103515245 % 7] = 1

    (x, _), row, cols = lazy(BIG), 2**16 + 1, 2**15
    mark(x, np.array([row], np.int32), cols)
    assert np.flatnonzero(x[row * cols :]).tolist() == [np.array(row * 1103515245).astype(np.int32) % 7]


def test_grids_and_outputs_are_sized_without_wrapping():
    @bevel.jit
    def ends(X):
        M, N = T.dynamic("M, N")
        X: T.StridedTensor((M, N), (0, 0), T.int8)
        Out = T.empty((M * N,), T.int8)
        with T.Kernel(T.ceildiv(M * N, 2**28)) as b:
            Out[T.min(b * 2**28 + 2**28, M * N) - 1] = b
        return Out

    out = ends(np.broadcast_to(np.int8(0), (2**16, 2**15 + 1)))
    assert (len(out), out[2**31 - 1], out[-1]) == (2**31 + 2**16, 7, 8)


def test_what_cannot_widen_is_refused():
    @bevel.jit
    def clear(X, declare):
        n = declare()
        X: T.Tensor((n,), T.int8)
        with T.Kernel(1):
            for i in T.Parallel(n):
                X[i] = 0

    for size, complaint in (("int32", r'T.dynamic\("n", "int64"\)'), ("int64", "at most"), ("const", "at most")):
        with pytest.raises(bevel.BevelError, match=complaint):
            clear(lazy(BIG)[0], SIZES[size][0])


@pytest.mark.parametrize("size", SIZES)
def test_check_finds_nothing_in_a_widened_kernel(size):
    declare, n = SIZES[size]
    with bevel.checking():
        expect_bumped(lambda x: by_element(x, declare), n, last_blocks(n))
