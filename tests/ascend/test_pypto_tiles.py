"""PyPTO's ops on whole tiles, against NumPy. The tiles' rows end inside a register."""

import numpy as np
import pytest
from numpy import float16, float32, int8, int16, int32, uint8, uint16, uint32
from numpy.testing import assert_allclose, assert_array_equal

from bevel.frontends.pypto import language as pl
from bevel.frontends.pypto.dtypes import NUMBERS

ROWS, COLUMNS = 5, 150


def data(dtype, seed=0, shape=(ROWS, COLUMNS), least=-20):
    values = np.random.default_rng(seed).integers(least, 21, shape)
    values[values == 0] = 1
    return (values if np.dtype(dtype).kind in "iu" else values / 4).astype(dtype)


def computed(body, shape, dtype, *arrays):
    """`body` takes a tile for the result and one for each array. A tile has room to spare, unless it is a column."""
    arrays = [np.zeros(shape, dtype), *arrays]
    memory = np.zeros((len(arrays), 16384), uint8)
    for row, array in zip(memory, arrays):
        row[: array.nbytes] = array.ravel().view(uint8)

    @pl.jit
    def kernel(raw: pl.Ptr[pl.DT_UINT8]):
        pairs = []
        for k, array in enumerate(arrays):
            (rows, columns), element = array.shape, NUMBERS[array.dtype]
            room, layout = ([32, 1], pl.DN) if columns == 1 else ([rows + 1, columns + -columns % 32], pl.ND)
            kind = pl.TileType(room, element, valid_shape=[-1, -1], layout=layout)
            tile = pl.make_tile_group(type=kind, addrs=32768 * k, mutex_ids=[k]).current()
            pl.set_validshape(tile, [rows, columns])
            pairs.append((tile, pl.make_tensor(pl.make_ptr(pl.addptr(raw, 16384 * k), element), [rows, columns])))
            pl.load(*pairs[-1], [0, 0])
        body(*[tile for tile, _ in pairs])
        pl.store(pairs[0][1], pairs[0][0], [0, 0])

    kernel(memory)
    return memory[0, : arrays[0].nbytes].view(dtype).reshape(shape)


def scratch(dtype=pl.DT_FP32):
    return pl.make_tile_group(type=pl.TileType([8, 160], dtype), addrs=200_000, mutex_ids=[20]).current()


def check(body, expected, *arrays):
    found = computed(body, expected.shape, expected.dtype, *arrays)
    assert_allclose(found, expected, rtol={"e": 2e-3, "f": 1e-6}.get(expected.dtype.char, 0))


BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
UNARY = {"abs": np.abs, "neg": np.negative, "relu": lambda x: np.maximum(x, 0), "exp": np.exp, "recip": np.reciprocal}
POSITIVE = {"log": np.log, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}


@pytest.mark.parametrize(
    ("name", "dtype"), [*zip([*BINARY, "div"], [float32, float16, int16, int32, float16, float32])]
)
def test_binary(name, dtype):
    x, y, reference = data(dtype), data(dtype, 1), BINARY.get(name, np.divide)
    check(getattr(pl, name), reference(x, y), x, y)
    check(lambda out, a: getattr(pl, name)(out, a, 3), reference(x, dtype(3)), x)


@pytest.mark.parametrize("name", [*UNARY, *POSITIVE])
def test_unary(name):
    x = data(float32, least=1 if name in POSITIVE else -20)
    check(getattr(pl, name), (UNARY | POSITIVE)[name](x), x)


def test_combined():
    x, y, z = (data(float32, seed) for seed in range(3))
    check(pl.addc, x + y + z, x, y, z)
    check(pl.sub_relu, np.maximum(x - y, 0), x, y)
    check(lambda out, a, b: pl.mul_cast(out, a, b, target_type=pl.DT_FP16), (x * y).astype(float16), x, y)
    check(lambda out, a, b, c: (pl.move(out, c), pl.fused_mul_add(out, a, b)), x * z + y, x, y, z)
    check(lambda out, a: (pl.expands(out, 2), pl.axpy(out, a, 0.5)), 2 + x / 2, x.astype(float16))


@pytest.mark.parametrize(
    ("source", "target", "mode", "reference"),
    [(float32, int32, "FLOOR", np.floor), (float16, int8, "RINT", np.rint), (int8, float16, "NONE", np.copy)],
)
def test_cast(source, target, mode, reference):
    x = data(source)
    check(lambda out, a: pl.cast(out, a, mode=getattr(pl.RoundMode, f"CAST_{mode}")), reference(x).astype(target), x)


@pytest.mark.parametrize("dtype", [float16, float32])
def test_compare_and_select(dtype):
    def body(out, a, b, bits):
        pl.lt(bits, a, b)
        pl.select(out, bits, a, 9.0, scratch())

    x, y = data(dtype), data(dtype, 1)
    check(body, np.where(x < y, x, dtype(9)), x, y, np.zeros((ROWS, 32), uint8))
    check(pl.ge, np.packbits(x[:, :128] >= y[:, :128], 1, bitorder="little"), x[:, :128], y[:, :128])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["sum", "maximum", "minimum", "argmax", "argmin"])
def test_reductions(name, dim):
    x = data(float32)
    expected = getattr(np, name.removesuffix("imum"))(x, 1 - dim, keepdims=True)
    expected = expected.astype(int32 if name.startswith("arg") else float32)
    check(lambda out, a: getattr(pl, name)(out, a, scratch(), dim=dim), expected, x)


@pytest.mark.parametrize(("dim", "shape"), [(0, (ROWS, 1)), (1, (1, COLUMNS))])
def test_expanding(dim, shape):
    x, line = data(float32), data(float32, 1, shape)
    check(lambda out, a, b: pl.expand_div(out, a, b, dim=dim), x / line, x, line)


def test_quantising():
    x, scale = data(float32), 9 * data(float32, 1, (ROWS, 1))
    check(pl.quant, np.clip(np.rint(x * scale), -128, 127).astype(int8), x, scale)


def test_rearranging():
    x, order = data(float32, shape=(8, 32)), np.random.default_rng(0).permutation(256).reshape(8, 32).astype(int32)
    check(pl.transpose, x[:ROWS, :20].T, x[:ROWS, :20])
    check(pl.gather, x.ravel()[order], x, order)
    check(pl.scatter, x.ravel()[np.argsort(order, None)].reshape(8, 32), x, order)
    check(lambda out, a: pl.gathermask(out, a, pattern_mode=2), x[:, 1::2], x)


@pytest.mark.parametrize(("dtype", "columns"), [(float32, 64), (float32, 43), (float16, 20)])
def test_sorting_in_groups(dtype, columns):
    x, numbers = data(dtype, shape=(2, columns)), np.arange(columns, dtype=uint32)[None]
    shape = 2, columns * 8 // x.itemsize
    found = computed(lambda out, a, b: pl.sort32(out, a, b, scratch()), shape, dtype, x, numbers)
    order = np.hstack([k + np.argsort(-x[:, k : k + 32], 1, kind="stable") for k in range(0, columns, 32)])
    assert_array_equal(found.view(uint32)[:, 1::2], order)
    assert_array_equal(found[:, :: 8 // x.itemsize], np.take_along_axis(x, order, 1))


def test_histogram():
    x = np.random.default_rng(0).integers(0, 2**16, (3, COLUMNS), uint16)
    expected = np.array([np.bincount(row >> 8, minlength=256).cumsum() for row in x], uint32)
    check(lambda out, a: pl.histogram(out, a, scratch(pl.DT_UINT8), is_msb=True), expected, x)
