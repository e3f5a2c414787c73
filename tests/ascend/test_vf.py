"""Each `vf` function against NumPy, under a partial mask where it takes one."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float4_e2m1fn, float8_e4m3fn, float8_e5m2
from numpy import float16, float32, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from numpy.testing import assert_allclose, assert_array_equal

from bevel.errors import BevelError
from bevel.frontends.pypto import language as pl
from bevel.frontends.pypto.dtypes import NUMBERS
from bevel.frontends.pypto.vf.calls import FUNCTIONS

vf = pl.Vf
FLOATS, INTEGERS = [float16, float32], [int8, uint8, int16, uint16, int32, uint32, int64, uint64]
SIZES = [uint8, float16, float32, int64]
MERGING, Load, Store, Layout = pl.MergeMode.MERGING, pl.LoadDist, pl.StoreDist, pl.CastLayout


def dt(dtype):
    return NUMBERS[np.dtype(dtype)]


def lanes(dtype):
    return 256 // np.dtype(dtype).itemsize


def data(dtype, seed=0, registers=1, least=-20):
    """Quarters or whole numbers, none of them 0."""
    values = np.random.default_rng(seed).integers(
        1 if np.dtype(dtype).kind == "u" else least, 21, registers * lanes(dtype)
    )
    values[values == 0] = 1
    return (values if np.dtype(dtype).kind in "iu" else values / 4).astype(dtype)


def some(dtype):
    return vf.create_mask(pl.MaskPattern.M3, dt(dtype))


def live(dtype):
    return np.arange(lanes(dtype)) % 3 == 0


def zeroed(values):
    return np.where(live(values.dtype), values, np.zeros((), values.dtype))


def on_tiles(body, *arrays, before=lambda: None):
    """What the last array holds after `body` has worked on tiles of them all."""
    function, memory = pl.vector_function(body), np.zeros((len(arrays), 4096), uint8)
    for row, array in zip(memory, arrays):
        row[: array.nbytes] = array.view(uint8)

    @pl.jit
    def kernel(raw: pl.Ptr[pl.DT_UINT8]):
        tiles = []
        for k, array in enumerate(arrays):
            kind = pl.TileType([1, array.size], dt(array.dtype))
            tiles.append(pl.make_tile_group(type=kind, addrs=4096 * k, mutex_ids=[k]).current())
            tensor = pl.make_tensor(pl.make_ptr(pl.addptr(raw, 4096 * k), dt(array.dtype)), [array.size])
            pl.load(tiles[-1], tensor, [0])
        before()
        function(*tiles)
        pl.store(tensor, tiles[-1], [0])

    kernel(memory)
    return memory[-1, : arrays[-1].nbytes].view(arrays[-1].dtype)


def computed(body, *arrays, to=None, before=lambda: None):
    """`body` takes registers, and gives one register or mask, or several."""
    dtype, counts = to or arrays[0].dtype, []

    def wrapped(*tiles):
        results = body(*(vf.load_align(x, 0) for x in tiles[:-1]))
        for k, result in enumerate(results if isinstance(results, tuple) else [results]):
            if type(result).__name__ == "MaskReg":
                result = vf.select(vf.full(1, dtype=dt(dtype)), vf.full(0, dtype=dt(dtype)), result)
            vf.store_align(tiles[-1], result, vf.create_mask(dtype=pl.DT_UINT8), k * lanes(dtype))
            counts.append(k)

    found = on_tiles(wrapped, *arrays, np.zeros(2 * lanes(dtype), dtype), before=before).reshape(2, -1)
    return found if 1 in counts else found[0]


def same(found, expected):
    assert found.dtype == expected.dtype
    if found.dtype == bfloat16:
        found, expected = found.astype(float32), expected.astype(float32)
    assert_array_equal(found, expected)


def fault(action, *args, **named):
    with pytest.raises(BevelError) as caught:
        action(*args, **named)
    return caught.value


def cases(table):
    return [pytest.param(name, f, x, id=f"{name}-{np.dtype(x)}") for name, (f, types) in table.items() for x in types]


EVERY, WIDE = [*INTEGERS, *FLOATS, bfloat16], [*INTEGERS[2:], *FLOATS]
BINARY = {
    "add": (np.add, EVERY),
    "sub": (np.subtract, EVERY),
    "mul": (np.multiply, [*WIDE, bfloat16]),
    "div": (lambda x, y: x / y, WIDE),
    "max": (np.maximum, EVERY),
    "min": (np.minimum, EVERY),
    "and_": (np.bitwise_and, INTEGERS),
    "or_": (np.bitwise_or, INTEGERS),
    "xor": (np.bitwise_xor, INTEGERS),
    "abs_sub": (lambda x, y: abs(x - y), FLOATS),
    "prelu": (lambda x, y: np.where(x < 0, x * y, x), FLOATS),
}
WITH_SCALAR = {
    "adds": (lambda x: x + 3, EVERY),
    "subs": (lambda x: x - 3, EVERY),
    "muls": (lambda x: x * 3, WIDE),
    "maxs": (lambda x: np.maximum(x, 3), EVERY),
    "mins": (lambda x: np.minimum(x, 3), EVERY),
    "leaky_relu": (lambda x: np.where(x < 0, 3 * x, x), FLOATS),
    "shift_left": (lambda x: x << 3, INTEGERS),
    "shift_right": (lambda x: x >> 3, INTEGERS),
}
UNARY = {
    "abs": (np.abs, [int8, int64, *FLOATS]),
    "neg": (np.negative, [int8, int64, *FLOATS]),
    "not_": (np.invert, INTEGERS),
    "relu": (lambda x: np.maximum(x, 0), [int32, *FLOATS]),
    "truncate": (np.trunc, [bfloat16, *FLOATS]),
}
MATH = {"exp": np.exp, "ln": np.log, "log": np.log, "log2": np.log2, "log10": np.log10, "sqrt": np.sqrt}
TESTS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
REDUCTIONS = {"reduce_sum": np.sum, "reduce_max": np.max, "reduce_min": np.min}


@pytest.mark.parametrize(("name", "expected", "dtype"), cases(BINARY))
def test_binary(name, expected, dtype):
    x, y = data(dtype), data(dtype, 1)
    same(computed(lambda a, b: getattr(vf, name)(a, b, some(dtype)), x, y), zeroed(expected(x, y).astype(dtype)))


@pytest.mark.parametrize(("name", "expected", "dtype"), cases(WITH_SCALAR))
def test_with_a_scalar(name, expected, dtype):
    x = data(dtype)
    same(computed(lambda a: getattr(vf, name)(a, 3, some(dtype)), x), zeroed(expected(x).astype(dtype)))


@pytest.mark.parametrize(("name", "expected", "dtype"), cases(UNARY))
def test_unary(name, expected, dtype):
    x = data(dtype)
    same(computed(lambda a: getattr(vf, name)(a, some(dtype)), x), zeroed(expected(x)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", MATH)
def test_math(name, dtype):
    x = data(dtype, least=1)
    found = computed(lambda a: getattr(vf, name)(a, some(dtype)), x)
    assert_allclose(found, zeroed(MATH[name](x)), rtol=2 * np.finfo(dtype).eps)


def test_exp_keeps_a_subnormal_only_if_asked():
    x = np.full(64, -100, float32)
    flushed, kept = computed(lambda a: tuple(vf.exp(a, some(float32), precision=p) for p in (False, True)), x)
    assert (flushed[0], kept[0]) == (0, float32(np.exp(-100.0)))


@pytest.mark.parametrize("dtype", [*SIZES, bfloat16])
@pytest.mark.parametrize("name", TESTS)
def test_compare(name, dtype):
    x, y, compare = data(dtype), data(dtype, 1), getattr(vf, name)
    found = computed(lambda a, b: (compare(a, b, some(dtype)), compare(a, 2, some(dtype))), x, y)
    assert_array_equal(found != 0, [TESTS[name](x, y) & live(dtype), TESTS[name](x, 2) & live(dtype)])


@pytest.mark.parametrize("dtype", [int8, uint16, int32, uint64])
def test_shifts_by_a_register(dtype):
    x, by = data(dtype), data(dtype, 1, least=1)
    found = computed(lambda a, b: (vf.shift_left(a, b, some(dtype)), vf.shift_right(a, b, some(dtype))), x, by)
    for row, shift in zip(found, (lambda a, b: a << b, lambda a, b: a >> b)):
        same(row, zeroed(np.array([shift(int(a), int(b)) % 2**64 for a, b in zip(x, by)], uint64).astype(dtype)))


def test_logic_takes_floats_as_bits():
    x, y = data(float32), data(float32, 1)
    found = computed(lambda a, b: vf.xor(vf.bit_cast(a, dtype=pl.DT_UINT32), b, some(float32)), x, y, to=uint32)
    same(found, zeroed(x.view(uint32) ^ y.view(uint32)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_calls_that_read_their_destination(dtype):
    x, y, z = (data(dtype, k) for k in range(3))

    def multiply_add(a, b, c):
        d = c
        c = vf.mul_add_dst(a, b, some(dtype))
        d = vf.mul_dst_add(a, b, some(dtype))
        return c, d

    def twice(a, total):
        for _ in pl.range(2):
            total = vf.axpy(a, 1.5, some(dtype))
        return total

    same(computed(multiply_add, x, y, z), np.stack([zeroed(x * y + z), zeroed(z * x + y)]))
    same(computed(twice, x, y), zeroed(3 * x + y))
    assert "holds nothing" in fault(computed, lambda a: vf.axpy(a, 1.5, some(dtype)), x).message


@pytest.mark.parametrize("name", ["add", "max", "min"])
def test_merging(name):
    def body(a, b, old):
        old = getattr(vf, name)(a, b, some(int16), mode=MERGING)
        return old

    x, y, z = (data(int16, k) for k in range(3))
    same(computed(body, x, y, z), np.where(live(int16), BINARY[name][0](x, y), z))


def test_move_and_full_merge():
    def body(a, moved):
        filled = vf.move(moved)
        moved = vf.move(a, some(float32))
        filled = vf.full(7, some(float32), dtype=pl.DT_FP32, mode=MERGING)
        return moved, filled

    x, y = data(float32), data(float32, 1)
    same(computed(body, x, y), np.where(live(float32), np.stack([x, np.full_like(x, 7)]), y))
    assert fault(computed, lambda a: vf.move(a, some(float32)), x).name == "poison-reaches-gm"
    assert fault(computed, lambda a: vf.sub(a, a, some(float32), MERGING), x).name == "unsupported-op"


@pytest.mark.parametrize("dtype", SIZES)
def test_full_select_and_arange(dtype):
    x, y, count = data(dtype), data(dtype, 1), np.arange(lanes(dtype))
    same(computed(lambda a: vf.full(5, some(dtype), dtype=dt(dtype)), x), zeroed(np.full_like(x, 5)))
    ends = computed(lambda a: tuple(vf.full(a, some(dtype), pos=pos) for pos in pl.DuplicatePos), x)
    same(ends, np.stack([zeroed(np.full_like(x, x[k])) for k in (0, -1)]))
    same(computed(lambda a, b: vf.select(a, b, some(dtype)), x, y), np.where(live(dtype), x, y))
    same(computed(lambda a, b: vf.move_acc(a, b, some(dtype)), x, y), np.where(live(dtype), y, x))
    orders = computed(lambda a: tuple(vf.arange(3, dtype=dt(dtype), index_order=k) for k in pl.IndexOrder), x)
    same(orders, np.stack([count + 3, count[::-1] + 3]).astype(dtype))


@pytest.mark.parametrize("dtype", [int32, uint32])
def test_long_arithmetic(dtype):
    x, y = np.random.default_rng(0).integers(0, 2**32, (2, 64)).astype(dtype)
    product = x.astype(f"{x.dtype.kind}8") * y
    low, high = computed(lambda a, b: vf.mull(a, b, some(dtype)), x, y)
    same(low, zeroed(product.astype(dtype)))
    same(high, zeroed((product >> 32).astype(dtype)))
    wide_x, wide_y, flag = x.view(uint32).astype(int64), y.view(uint32).astype(int64), np.arange(64) < 32
    carry, total = computed(lambda a, b: vf.addc(a, b, vf.create_mask(pl.MaskPattern.H), some(dtype)), x, y)
    same(total, zeroed((wide_x + wide_y + flag).astype(dtype)))
    same(carry, zeroed((wide_x + wide_y + flag >= 2**32).astype(dtype)))
    carry, total = computed(lambda a, b: vf.subc(a, b, vf.create_mask(pl.MaskPattern.H), some(dtype)), x, y)
    same(total, zeroed((wide_x - wide_y - ~flag).astype(dtype)))
    same(carry, zeroed((wide_x - wide_y - ~flag >= 0).astype(dtype)))


@pytest.mark.parametrize("dtype", [int16, uint32, *FLOATS])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, dtype):
    x, reduce, on = data(dtype), REDUCTIONS[name], live(dtype)
    whole, blocks = computed(lambda a: tuple(getattr(vf, name)(a, some(dtype), datablock=k) for k in (False, True)), x)
    assert whole[0] == reduce(x[on]) and not whole[2:].any()
    winner = 0 if name == "reduce_sum" else np.flatnonzero(on & (x == whole[0]))[0]
    assert whole.view(f"u{x.itemsize}")[1] == winner
    assert_array_equal(blocks[:8], [reduce(a[b]) for a, b in zip(x.reshape(8, -1), on.reshape(8, -1))])
    assert not blocks[8:].any()


def test_a_sum_of_halves_is_rounded_once():
    x = np.r_[2048, 0, 0, 1, 0, 0, 1, np.zeros(121)].astype(float16)
    assert computed(lambda a: vf.reduce_sum(a, some(float16)), x)[0] == 2050


@pytest.mark.parametrize("dtype", FLOATS)
def test_pair_reduce_sum_and_exp_sub(dtype):
    x, y = data(dtype), data(dtype, 1)
    pairs = zeroed(x).reshape(-1, 2).sum(1)
    same(computed(lambda a: vf.pair_reduce_sum(a, some(dtype)), x), np.r_[pairs, np.zeros_like(pairs)])
    found = computed(lambda a, b: vf.exp_sub(a, b, some(float32), layout=Layout.ONE), x, y, to=float32)
    difference = (x.astype(float32) - y)[slice(1, None, 2) if dtype is float16 else slice(None)]
    assert_allclose(found, zeroed(np.exp(difference)), rtol=1e-6)


@pytest.mark.parametrize("half", pl.BinType)
@pytest.mark.parametrize("kind", pl.HistType)
def test_histograms(half, kind):
    def body(a, counts):
        counts = vf.histograms(a, some(uint8), bin_type=half, hist_type=kind)
        return counts

    x, old = np.random.default_rng(0).integers(0, 256, 256).astype(uint8), data(uint16)
    bins, test = (
        np.arange(128)[:, None] + 128 * (half.name == "BIN1"),
        np.equal if kind.name == "FREQUENCY" else np.less_equal,
    )
    assert_array_equal(computed(body, x, old, to=uint16), old + test(x[live(uint8)], bins).sum(1))


NARROW = [pl.DT_FP8E4M3FN, pl.DT_FP8E5M2, pl.DT_FP8E8M0, pl.DT_HF8, pl.DT_FP4E2M1, pl.DT_FP4E1M2]


@pytest.mark.parametrize(("kind", "dtype"), [*((dt(x), x) for x in SIZES), *((x, uint8) for x in NARROW)], ids=str)
def test_mask_patterns_and_counts(kind, dtype):
    n, x = lanes(dtype), data(dtype)
    lane = np.arange(n)
    counts = {"ALL": n, "ALLF": 0, "H": n // 2, "Q": n // 4}
    for pattern in pl.MaskPattern:
        number = counts[pattern.name] if pattern.name in counts else int(pattern.name.lstrip("VLM"))
        expected = lane % number == 0 if pattern.name[0] == "M" else lane < number
        assert_array_equal(computed(lambda a: vf.create_mask(pattern=pattern, dtype=kind), x), expected)
    assert_array_equal(
        computed(lambda a: (vf.update_mask(5, kind), vf.update_mask(999, kind)), x), [lane < 5, lane < n]
    )


def test_a_mask_governs_other_widths_by_its_first_bits():
    assert_array_equal(computed(lambda a: vf.create_mask(dtype=pl.DT_FP32), data(int16)), np.arange(128) % 2 == 0)


def test_mask_logic():
    x, y, on = data(float32), data(float32, 1), live(float32)

    def masks(body):
        return computed(lambda a, b: body(*(vf.gt(k, 0, vf.create_mask()) for k in (a, b)), some(float32)), x, y) != 0

    p, q = x > 0, y > 0
    for name in ("and_", "or_", "xor"):
        assert_array_equal(masks(getattr(vf, name)), BINARY[name][0](p, q) & on)
    assert_array_equal(masks(lambda a, b, m: (vf.not_(a, m), vf.move(b, m))), [~p & on, q & on])
    assert_array_equal(masks(vf.select), np.where(on, p, q))
    assert_array_equal(masks(lambda a, b, m: vf.interleave(a, b)).ravel(), np.c_[p, q].ravel())
    assert_array_equal(masks(lambda a, b, m: vf.de_interleave(a, b)), np.r_[p, q].reshape(-1, 2).T)


def test_pack_and_unpack_change_a_masks_width():
    packed = computed(lambda a: tuple(vf.pack(some(float32), part=k) for k in pl.PackPart), data(int16))
    assert_array_equal(packed, [np.r_[live(float32), np.zeros(64)], np.r_[np.zeros(64), live(float32)]])
    unpacked = computed(lambda a: tuple(vf.unpack(some(int16), part=k) for k in pl.PackPart), data(int32))
    assert_array_equal(unpacked.ravel(), live(int16))


@pytest.mark.parametrize(("dtype", "width"), [(uint16, pl.MaskWidth.B16), (uint32, pl.MaskWidth.B32)])
def test_masks_from_bits(dtype, width):
    x, n = np.random.default_rng(0).integers(0, 2**32, lanes(dtype)).astype(dtype), lanes(dtype)
    bits, (low, high) = np.unpackbits(x.view(uint8), bitorder="little"), x.view(uint64)[:2].tolist()
    assert_array_equal(computed(lambda a: vf.mask_gen_with_reg_tensor(a, offset=3), x), bits[3 * n : 4 * n])
    assert_array_equal(
        computed(lambda a: vf.get_mask_spr(width), x, before=lambda: pl.set_vec_mask(high, low)), bits[:n]
    )


@pytest.mark.parametrize("dtype", SIZES)
def test_shuffles(dtype):
    x, y, on, whole = data(dtype), data(dtype, 1), live(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    same(computed(vf_call("interleave"), x, y).ravel(), np.c_[x, y].ravel())
    same(computed(vf_call("de_interleave"), x, y), np.r_[x, y].reshape(-1, 2).T)
    same(computed(lambda a: vf.squeeze(a, some(dtype)), x), np.r_[x[on], np.zeros_like(x[~on])])
    assert_array_equal(
        computed(lambda a: vf.unsqueeze(some(dtype)), x, to=whole), [on[:k].sum() for k in range(len(x))]
    )
    index = (np.arange(len(x)) * 7).astype(whole)
    same(computed(vf_call("gather"), x, index), x[index.astype(int) % len(x)])


def vf_call(name):
    return lambda *registers: getattr(vf, name)(*registers)


@pytest.mark.parametrize(("narrow", "wide"), [(int8, int16), (uint16, uint32), (int32, int64)])
def test_pack_and_unpack(narrow, wide):
    x, y = data(narrow), data(wide) * 1001
    same(computed(lambda a: tuple(vf.unpack(a, dt(wide), k) for k in pl.PackPart), x, to=wide).ravel(), x.astype(wide))
    lower, upper = computed(lambda a: tuple(vf.pack(a, dtype=dt(narrow), part=k) for k in pl.PackPart), y, to=narrow)
    same(lower, np.r_[y, 0 * y].astype(narrow))
    same(upper, np.r_[0 * y, y].astype(narrow))


@pytest.mark.parametrize(
    ("narrow", "wide"), [(float16, float32), (bfloat16, float32), (uint8, uint32), (float32, int64)]
)
def test_casts_use_slots_and_the_sources_mask(narrow, wide):
    x, y, ratio = np.floor(data(narrow)).astype(narrow), data(wide), lanes(narrow) // lanes(wide)
    for slot, layout in enumerate([*Layout][:ratio]):
        widened = computed(lambda a: vf.astype(a, some(narrow), dtype=dt(wide), layout=layout), x, to=wide)
        same(widened, zeroed(x)[slot::ratio].astype(wide))
        expected = np.zeros_like(x)
        expected[slot::ratio] = zeroed(y)
        same(computed(lambda a: vf.astype(a, some(wide), dtype=dt(narrow), layout=layout), y, to=narrow), expected)


def cast(values, source, to, view=None, before=lambda: None, **options):
    """Of values that lie in the first slots."""
    wide = min(lanes(source), 256 // to.size)
    x = np.zeros((wide, lanes(source) // wide), source)
    x[: len(values), 0] = values
    view = view or to.element
    found = computed(
        lambda a: vf.astype(a, vf.create_mask(dtype=pl.DT_INT8), to, **options), x.ravel(), to=view, before=before
    )
    return found[:: lanes(view) // wide][: len(values)]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("RINT", [2, -2, 2]), ("ROUND", [3, -3, 2]), ("FLOOR", [2, -3, 1]), ("CEIL", [3, -2, 2]), ("TRUNC", [2, -2, 1])],
)
def test_rounding(mode, expected):
    mode = pl.VFRoundMode[f"CAST_{mode}"]
    assert cast([2.5, -2.5, 1.75], float32, pl.DT_INT32, round_mode=mode).tolist() == expected
    halves = cast([1026.5, -1026.5, 1025.75], float32, pl.DT_FP16, round_mode=mode)
    assert halves.tolist() == [x + 1024 * np.sign(x) for x in expected]


def test_saturation():
    on, off, values = pl.SaturateMode.ON, pl.SaturateMode.OFF, [257, -1, np.inf, np.nan]
    assert cast(values, float16, pl.DT_UINT8).tolist() == [255, 0, 255, 0]
    assert cast(values, float16, pl.DT_UINT8, saturate=off).tolist() == [1, 255, 255, 0]
    assert [cast([256], int32, pl.DT_UINT8, saturate=k)[0] for k in (on, off)] == [255, 0]
    assert cast([1e6, np.nan], float32, pl.DT_FP16, saturate=on).tolist() == [65504, 0]
    assert_array_equal(cast([1e6, np.nan], float32, pl.DT_FP16), [np.inf, np.nan])
    assert (
        cast([256], int32, pl.DT_UINT8, before=lambda: pl.set_saturation_flag(pl.SaturationFlagMode.CAST, False)) == 0
    )
    assert cast([256], int32, pl.DT_UINT8, saturate=off, before=lambda: pl.set_ctrl_spr(60, 60, 1)) == 255


def test_muls_cast():
    x, expected = data(float32), np.zeros(128, float16)
    expected[1::2] = zeroed(x) * 3
    same(computed(lambda a: vf.muls_cast(a, 3, some(float32), pl.DT_FP16, Layout.ONE), x, to=float16), expected)


def decoded(codes, kind, to):
    def body(a):
        return vf.astype(vf.bit_cast(a, dtype=kind), vf.create_mask(dtype=kind), dt(to))

    return computed(body, np.resize(np.array(codes, uint8), 64).repeat(4), to=to).astype(float32)


@pytest.mark.parametrize(("kind", "dtype"), [(pl.DT_FP8E4M3FN, float8_e4m3fn), (pl.DT_FP8E5M2, float8_e5m2)], ids=str)
def test_fp8(kind, dtype):
    for codes in np.arange(256, dtype=uint8).reshape(4, 64):
        assert_array_equal(values := decoded(codes, kind, float32), codes.view(dtype).astype(float32))
        for x in (values, (values + np.roll(values, 1)) / 2, values * float32(1.3)):
            assert_array_equal(cast(x, float32, kind).view(dtype).astype(float32), x.astype(dtype).astype(float32))
    assert cast([-1e9, np.nan], float32, kind, saturate=pl.SaturateMode.ON).view(dtype).tolist() == [
        -finfo(dtype).max,
        0,
    ]


def test_hifloat8_and_scales():
    codes = [0x00, 0x01, 0x08, 0x0C, 0x10, 0x18, 0x20, 0x40, 0x6E, 0x7E, 0x88, 0x6F, 0x80]
    values = [0, 2**-22, 1, 1.5, 2, 0.5, 4, 16, 2**15, 2**-15, -1, np.inf, np.nan]
    assert_array_equal(decoded(codes, pl.DT_HF8, float32)[: len(codes)], values)
    assert cast([*values, 1.0625, -1e-9], float32, pl.DT_HF8).tolist() == [*codes, 0x09, 0]
    assert cast([1, 0.25, np.inf], bfloat16, pl.DT_FP8E8M0).tolist() == [127, 125, 254]
    assert decoded([127, 125], pl.DT_FP8E8M0, bfloat16)[:4].tolist() == [1, 1, 0.25, 0.25]


def test_four_bit_types_go_in_pairs():
    x, every = data(bfloat16) * bfloat16(1.5), lambda: vf.create_mask(dtype=pl.DT_INT8)
    codes = x.astype(float32).astype(float4_e2m1fn).view(uint8).reshape(64, 2)
    packed = computed(lambda a: vf.astype(a, some(float32), pl.DT_FP4E2M1, Layout.TWO), x, to=uint8)
    assert_array_equal(
        packed.reshape(64, 4).T, np.outer([0, 0, 1, 0], (codes[:, 0] | codes[:, 1] << 4) * live(float32))
    )
    assert decoded([0xC7], pl.DT_FP4E2M1, bfloat16)[:2].tolist() == [6, -2]
    assert decoded([0xC7], pl.DT_FP4E1M2, bfloat16)[:2].tolist() == [1.75, -1]
    y = data(int16)
    same(computed(lambda a: vf.astype(vf.astype(a, every(), pl.DT_INT4), every(), pl.DT_INT16), y), y.clip(-8, 7))


def loaded(x, *args, **named):
    def body(src, dst):
        results = vf.load_align(src, *args, **named)
        vf.store(dst, results[1] if isinstance(results, tuple) else results)

    return on_tiles(body, x, np.zeros(lanes(x.dtype), x.dtype))


LOADS = {
    "NORM": lambda x: x[:128],
    "BRC": lambda x: x[:1].repeat(128),
    "BRC_B32": lambda x: np.tile(x[:2], 64),
    "US": lambda x: x[:64].repeat(2),
    "DS": lambda x: x[:256:2],
    "UNPK": lambda x: x[:64].astype(uint32).view(uint16),
    "UNPK4": lambda x: x.view(uint8)[:64].astype(uint32).view(uint16),
    "BLK": lambda x: np.tile(x[:16], 8),
    "E2B": lambda x: x[:8].repeat(16),
    "DINTLV_B16": lambda x: x[1:256:2],
}


@pytest.mark.parametrize("name", LOADS)
def test_load_align(name):
    x = np.arange(512, dtype=uint16) * 3
    same(loaded(x, 16, dist=Load[name]), LOADS[name](x[16:]))


@pytest.mark.parametrize(("name", "kept"), [("NORM", uint32), ("PACK", uint16), ("PACK4", uint8)])
def test_store_align(name, kept):
    x, old = data(uint32) * 100_003, data(kept, 1)
    found = on_tiles(lambda src, dst: vf.store_align(dst, vf.load(src), some(uint32), dist=Store[name]), x, old)
    same(found, np.r_[np.where(live(uint32), x.astype(kept), old[:64]), old[64:]])


def test_stores_that_ignore_the_mask():
    def body(src, dst):
        none, a = vf.create_mask(pl.MaskPattern.ALLF), vf.load(src)
        vf.store_align(dst, a, vf.load(src + 64), none, dist=Store.INTLV)
        vf.store_align(dst + 131, a, none, dist=Store.FIRST_ELEMENT)

    x, expected = data(float32, 0, 2), np.zeros(136, float32)
    expected[:128], expected[131] = x.reshape(2, 64).T.ravel(), x[0]
    same(on_tiles(body, x, np.zeros_like(expected)), expected)


def test_bfloat16_saturates_in_half_only_if_asked():
    def body(src, dst):
        x, every = vf.load_align(src), vf.create_mask(dtype=pl.DT_BF16)
        vf.store_align(dst, vf.astype(x, every, pl.DT_FP16, saturate=pl.SaturateMode.OFF), every)
        vf.store_align(dst, vf.astype(x, every, pl.DT_FP16, saturate=pl.SaturateMode.ON), every, 128)

    found = on_tiles(body, np.full(128, 1e6, bfloat16), np.zeros(256, float16))
    same(found, np.repeat(np.array([np.inf, finfo(float16).max], float16), 128))


def test_a_gather_starts_from_a_whole_block():
    def body(src):
        vf.gather(src + 1, vf.arange(0, pl.DT_UINT32), vf.create_mask())

    with pytest.raises(BevelError, match="misaligned"):
        on_tiles(body, data(float32, 0, 2))


def test_loads_and_stores_by_blocks():
    def body(src, dst):
        blocks = {"data_copy_mode": pl.DataCopyMode.DATA_BLOCK_COPY, "post_update": True, "repeat_stride": 1}
        for _ in pl.range(2):
            a = vf.load_align(src, vf.update_mask(17), block_stride=3, **blocks)
            vf.store_align(dst, a, vf.update_mask(25), block_stride=2, **blocks)

    x, old = data(float32, 0, 2).reshape(16, 8), data(float32, 1, 2).reshape(16, 8)
    found = on_tiles(body, x.ravel(), old.ravel()).reshape(16, 8)
    same(found, np.r_[x[[0, 1, 3, 4, 6, 7]], np.zeros((2, 8), float32), old[8:]])


def test_without_post_update_only_a_store_by_blocks_adds_its_repeat_stride():
    def body(src, dst):
        blocks = {"data_copy_mode": pl.DataCopyMode.DATA_BLOCK_COPY, "block_stride": 1, "repeat_stride": 3}
        vf.store_align(dst, vf.load_align(src, vf.create_mask(), **blocks), vf.create_mask(), **blocks)

    x, old = data(float32, 0, 2), data(float32, 1, 2)
    same(on_tiles(body, x, old), np.r_[old[:24], x[:64], old[88:]])


def test_accesses_of_one_variable_to_one_address_are_in_order():
    def body(src, dst):
        every = vf.create_mask()
        for k in pl.range(3):
            total = vf.load_align(dst, 0)
            x = vf.load_align(src, 64 * k)
            total = vf.add(total, x, every)
            vf.store_align(dst, total, every)
        y = vf.load_align(dst, 64)
        vf.store_align(dst, y, every, 128)
        y = vf.full(7.0)
        vf.store_align(dst, y, every, 64)

    x, old = data(float32, 0, 3), data(float32, 1, 3)
    same(on_tiles(body, x, old), np.r_[old[:64] + x.reshape(3, 64).sum(0), np.full(64, 7, float32), old[64:128]])


@pytest.mark.parametrize(("stored", "reloaded", "step"), [("NORM", "NORM", 1), ("PACK", "US", 1), ("NORM", "DS", 2)])
def test_masks_go_through_memory(stored, reloaded, step):
    def body(src, scratch, dst):
        mask = vf.gt(vf.load(src), 0, vf.create_mask())
        vf.store_align(scratch, mask, dist=Store[stored])
        vf.mem_bar()
        mask = vf.load_align(scratch, dist=Load[reloaded])
        vf.store_align(dst, vf.full(1, dtype=pl.DT_FP32), mask)

    x = data(float32)
    found = on_tiles(body, x, np.zeros(64, uint8), np.zeros(64, float32))
    assert_array_equal(found, np.r_[x[::step] > 0, np.zeros(64 - 64 // step)])


def test_post_updates_and_address_registers():
    def stepping(src, dst):
        for _ in pl.range(3):
            vf.store_align(dst, vf.load_align(src, 128, post_update=True), some(float32), 64, post_update=True)

    def by_pairs(src, dst):
        for i in pl.range(2):
            for j in pl.range(3):
                there, here = vf.create_addr_reg(i, 64, j, 128), vf.create_addr_reg(192, 64)
                vf.store_align(dst, vf.load_align(src, there), vf.create_mask(), here)

    x = data(float32, 0, 6)
    same(on_tiles(stepping, x, np.zeros(192, float32)).reshape(3, 64), zeroed(x.reshape(3, 128)[:, :64]))
    same(on_tiles(by_pairs, x, np.zeros_like(x)), x.reshape(3, 2, 64).transpose(1, 0, 2).ravel())


@pytest.mark.parametrize("dtype", SIZES)
def test_unaligned_streams(dtype):
    def stream(src, dst):
        reader, writer = vf.load_unalign_init(), vf.unalign_reg_for_store()
        vf.load_unalign_pre(reader, src + 1)
        for _ in pl.range(3):
            vf.store_unalign(dst + 3, vf.load_unalign(reader, src + 1, 21), writer, 21, post_update=True)
        vf.store_unalign_post(dst + 3, writer, 0, post_update=True)

    def wrappers(src, dst):
        for _ in pl.range(3):
            vf.store(dst + 3, vf.load(src + 1, 21, post_update=True), 21, post_update=True)

    x, old = data(dtype, 0, 3), data(dtype, 1, 3)
    for body in (stream, wrappers):
        same(on_tiles(body, x, old), np.r_[old[:3], x[1:64], old[66:]])


def test_unaligned_streams_must_be_opened_and_closed():
    x = data(float32, 0, 2)

    def unopened(a):
        vf.load_unalign(vf.load_unalign_init(), a + 1)

    assert fault(on_tiles, unopened, x).name == "misaligned"
    unfinished = fault(on_tiles, lambda a: vf.store_unalign(a, vf.load(a), vf.unalign_reg_for_store(), 5, True), x)
    assert unfinished.name == "unfinished-store"


def test_squeezed_lanes_and_mask_bits_are_appended():
    def body(src, dst):
        vf.squeeze(vf.load(src), some(int32))
        vf.clear_spr()
        writer = vf.unalign_reg_for_store()
        for k in pl.range(2):
            a = vf.load_align(src, 64 * k)
            kept = vf.squeeze(a, vf.gt(a, 0, vf.create_mask()), pl.SqueezeMode.STORE_REG)
            vf.squeeze_store_unalign(dst, kept, writer)
        vf.squeeze_store_unalign_post(dst, writer)
        vf.store_unalign(dst + 126, vf.gt(a, 0, vf.create_mask()), writer)
        vf.store_unalign_post(dst + 126, writer)

    x = data(int32, 0, 2)
    found = on_tiles(body, x, np.zeros_like(x))
    same(np.trim_zeros(found[:126]), x[x > 0])
    assert_array_equal(np.unpackbits(found[126:].view(uint8), bitorder="little"), x[64:] > 0)


@pytest.mark.parametrize(
    ("dtype", "index"), [(uint8, uint16), (float16, uint16), (float32, uint32), (int64, uint32), (int64, uint64)]
)
def test_gather_and_scatter(dtype, index):
    x, old, wide = data(dtype, 0, 2), data(dtype, 1, 2), uint16 if dtype is uint8 else dtype
    at, on = np.resize(np.random.default_rng(0).permutation(len(x)), lanes(index)).astype(index), live(wide)
    used = at[: len(on)]
    found = on_tiles(lambda a, k, dst: vf.store(dst, vf.gather(a, vf.load(k), some(wide))), x, at, data(wide))
    same(found, zeroed(x[used].astype(wide)))
    found = on_tiles(lambda a, k, dst: vf.scatter(dst, vf.load(a), vf.load(k), some(wide)), x, at, old)
    old[used[on]] = x[: lanes(dtype) : lanes(dtype) // len(on)][on]
    same(found, old)


def test_gather_by_blocks_and_bad_indices():
    def blocks(a, k, dst):
        vf.store(dst, vf.gather(a, vf.load(k), vf.update_mask(50), pl.DataCopyMode.DATA_BLOCK_LOAD))

    def scatter(k, dst):
        vf.scatter(dst, vf.arange(0, dtype=pl.DT_FP32), vf.load(k), some(float32))

    x, at = data(float32), np.resize(np.arange(8, dtype=uint32)[::-1] * 32, 64)
    same(on_tiles(blocks, x, at, x), np.r_[x.reshape(8, 8)[:0:-1].ravel(), np.zeros(8, float32)])
    assert fault(on_tiles, scatter, at, x).name == "out-of-range"
    assert fault(on_tiles, scatter, 0 * at, x).name == "poison-reaches-gm"


@pytest.mark.parametrize("mode", [None, *pl.MemBarMode])
def test_mem_bar(mode):
    def body(tile):
        vf.store_align(tile, vf.adds(vf.load_align(tile), 1, some(float32)), some(float32))
        if mode:
            vf.mem_bar(mode=mode)
        vf.store_align(tile, vf.muls(vf.load_align(tile), 2, some(float32)), some(float32))

    x = data(float32)
    if mode and mode.name in ("VST_VLD", "VST_VST", "VV_ALL"):
        same(on_tiles(body, x), np.where(live(float32), 2 * x + 2, x))
    else:
        error = fault(on_tiles, body, x)
        assert (error.name, error.location.line) == ("hazard", body.__code__.co_firstlineno + 4)


def test_two_stores_need_a_barrier_only_if_they_differ():
    def twice(second):
        return lambda tile: [
            vf.store_align(tile, vf.full(k, dtype=pl.DT_FP32), vf.create_mask()) for k in (1, second)
        ].clear()

    assert_array_equal(on_tiles(twice(1), data(float32)), 1)
    assert fault(on_tiles, twice(2), data(float32)).name == "hazard"


@pytest.mark.parametrize(
    ("name", "dtype", "body"),
    [
        ("mul", int8, lambda a, m: vf.mul(a, a, m)),
        ("div", bfloat16, lambda a, m: vf.div(a, a, m)),
        ("exp", int32, lambda a, m: vf.exp(a, m)),
        ("add", uint8, lambda a, m: vf.add(*[vf.bit_cast(a, dtype=pl.DT_HF8)] * 2, m)),
        ("add", float32, lambda a, m: vf.add(a, vf.bit_cast(a, dtype=pl.DT_INT32), m)),
        ("astype", float32, lambda a, m: vf.astype(a, m, dtype=pl.DT_INT8)),
        ("create_mask", float32, lambda a, m: vf.create_mask(dtype=pl.DT_HF4)),
    ],
)
def test_a_type_that_the_chip_lacks_is_refused_by_name(name, dtype, body):
    error = fault(computed, lambda a: body(a, some(dtype)), data(dtype))
    assert error.name == "unsupported-dtype" and f"`vf.{name}`" in error.message


def test_every_function_is_tested_and_documented():
    called = set(re.findall(r"vf\.(\w+)\(", Path(__file__).read_text()))
    assert set(FUNCTIONS) == called | {*BINARY, *WITH_SCALAR, *UNARY, *MATH, *TESTS, *REDUCTIONS}
    assert set(FUNCTIONS) <= set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "pypto.md").read_text()))
