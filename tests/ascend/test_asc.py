"""`bevel.ascend.asc` against NumPy: each vector instruction in each mask form, the copies, and the cube path."""

import json
import re
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from numpy import float16, float32, int8, int16, int32, int64, uint8, uint16, uint32
from numpy.testing import assert_allclose, assert_array_equal

from bevel.ascend import asc
from bevel.errors import BevelError

SIZE = 2048  # elements in an operand
LOW, HIGH = 0x8421_0000_69A5_F00F, 0x0000_FFFF_0000_8003  # some blocks are wholly off
FLOATS = [float16, float32]
NUMBERS = [*FLOATS, int16, int32]
MOVED = [*NUMBERS, uint16, uint32, bfloat16]


def drain():
    asc.pipe_barrier(asc.Pipe.ALL)


def run(body, *arrays, chip="ascend-a2"):
    """What the first array holds after `body` has worked on copies of all of them in UB."""
    result = arrays[0].copy()
    with asc.Core(chip):
        tensors = [asc.LocalTensor(x.dtype, 32_768 * k, x.size) for k, x in enumerate(arrays)]
        for tensor, array in zip(tensors, arrays):
            asc.data_copy(tensor, asc.GlobalTensor(array), array.size)
        drain()
        body(*tensors)
        drain()
        asc.data_copy(asc.GlobalTensor(result), tensors[0], result.size)
        drain()
    return result


def operands(dtype, count, least=-100):
    """Multiples of 1/4 or whole numbers, none of them 0."""
    values = np.random.default_rng(count).integers(least, 100, (count, SIZE))
    values[values == 0] = 1
    return list((values if np.dtype(dtype).kind in "iu" else values / 4).astype(dtype))


def width_of(*dtypes):
    return 256 // max(np.dtype(dtype).itemsize for dtype in dtypes)


class Extent(NamedTuple):
    """One way to say which lanes a call covers."""

    mask: int | list[int] | None  # None for the count form
    repeats: int = 3
    counter: bool = False
    outside: bool = False

    @property
    def has_strides(self):
        return self.mask is not None

    def lanes(self, width):
        """The repeat and the lane of each element that is on."""
        if self.mask is None or self.counter:
            return np.divmod(np.arange(np.ravel(self.mask or 300)[0]), width)
        bits = self.mask[0] | self.mask[1] << 64 if isinstance(self.mask, list) else 2**self.mask - 1
        on = [(repeat, lane) for repeat in range(self.repeats) for lane in range(width) if bits >> lane & 1]
        return np.array(on, int).reshape(-1, 2).T

    def places(self, dtype, width, block_stride, repeat_stride):
        (repeat, lane), each = self.lanes(width), 32 // np.dtype(dtype).itemsize
        if not self.has_strides:
            return repeat * width + lane
        return (repeat * repeat_stride + lane // each * block_stride) * each + lane % each

    def call(self, function, *args, **strides):
        if self.mask is None:
            return function(*args, count=300)
        if self.counter:
            asc.set_mask_count()
        if not self.outside:
            return function(*args, mask=self.mask, repeat_times=self.repeats, **strides)
        asc.set_vector_mask(*self.mask[::-1] if isinstance(self.mask, list) else [self.mask])
        return function(*args, mask=asc.MASK_PLACEHOLDER, repeat_times=self.repeats, is_set_mask=False, **strides)


MASKS = {
    "continuous": Extent(37),
    "oversized": Extent(200),
    "no_lanes": Extent(0),
    "no_repeats": Extent(37, 0),
    "bits": Extent([LOW, HIGH]),
    "counter": Extent(300, 1, counter=True),
    "counter_words": Extent([300, 0], 9, counter=True),
    "continuous_outside": Extent(37, outside=True),
    "bits_outside": Extent([LOW, HIGH], outside=True),
    "counter_outside": Extent(300, 1, counter=True, outside=True),
}
EXTENTS = {"count": Extent(None), **MASKS}
in_every_form = pytest.mark.parametrize("extent", EXTENTS.values(), ids=EXTENTS)
in_every_mask_form = pytest.mark.parametrize("extent", MASKS.values(), ids=MASKS)

# A block stride and a repeat stride for each operand. They all differ, and the last two broadcast.
STRIDES = [(2, 17), (1, 9), (3, 5)]
LAYOUTS = [STRIDES, [(1, 8)] * 3, [(1, 8), (1, 0), (0, 1)]]


def repeat_params(strides):
    blocks, repeats = zip(*strides)
    return (asc.UnaryRepeatParams if len(strides) == 2 else asc.BinaryRepeatParams)(*blocks, *repeats)


def keeping_the_sign(x, by):
    shifted = x << by
    return np.where(x < 0, shifted | np.iinfo(x.dtype).min, shifted & np.iinfo(x.dtype).max)


class Lanewise(NamedTuple):
    dtypes: list
    meaning: object
    sources: int = 1
    scalar: tuple = ()
    tolerance: float = 0  # relative, beyond one unit in the last place
    least: int = -100


LANEWISE = {
    "add": Lanewise(NUMBERS, np.add, 2),
    "sub": Lanewise(NUMBERS, np.subtract, 2),
    "mul": Lanewise(NUMBERS, np.multiply, 2),
    "div": Lanewise(FLOATS, np.divide, 2),
    "max": Lanewise(NUMBERS, np.maximum, 2),
    "min": Lanewise(NUMBERS, np.minimum, 2),
    "and_": Lanewise([int16, uint16], np.bitwise_and, 2),
    "or_": Lanewise([int16, uint16], np.bitwise_or, 2),
    "fused_mul_add": Lanewise(FLOATS, lambda a, b, old: a * old + b, 2),
    "exp": Lanewise(FLOATS, np.exp, tolerance=1e-6),
    "ln": Lanewise(FLOATS, np.log, tolerance=1e-6, least=1),
    "sqrt": Lanewise(FLOATS, np.sqrt, least=1),
    "rsqrt": Lanewise(FLOATS, lambda x: x.astype(float) ** -0.5, tolerance=1e-3, least=1),
    "reciprocal": Lanewise(FLOATS, np.reciprocal, tolerance=1e-3),
    "abs": Lanewise(FLOATS, np.abs),
    "relu": Lanewise([*FLOATS, int32], lambda x: x * (x > 0)),
    "not_": Lanewise([int16, uint16], np.invert),
    "copy": Lanewise(MOVED, np.copy),
    "adds": Lanewise(NUMBERS, np.add, scalar=(3,)),
    "muls": Lanewise(NUMBERS, np.multiply, scalar=(-3,)),
    "maxs": Lanewise(NUMBERS, np.maximum, scalar=(3,)),
    "mins": Lanewise(NUMBERS, np.minimum, scalar=(3,)),
    "leaky_relu": Lanewise(FLOATS, lambda x, slope: np.maximum(x, x * slope), scalar=(0.25,)),
    "shift_left": Lanewise([int16, uint16, int32, uint32], keeping_the_sign, scalar=(11,)),
    "shift_right": Lanewise([int16, uint16, int32, uint32], np.right_shift, scalar=(3,)),
}


@pytest.mark.parametrize(
    ("name", "form"), [(x, y) for x in LANEWISE for y in EXTENTS if x != "copy" or not EXTENTS[y].counter]
)
def test_lanewise(name, form):
    op, extent = LANEWISE[name], EXTENTS[form]
    for dtype, layout in [*((dtype, STRIDES) for dtype in op.dtypes), *((op.dtypes[0], x) for x in LAYOUTS[1:])]:
        arrays, strides = operands(dtype, 1 + op.sources, op.least), layout[: 1 + op.sources]
        places = [extent.places(dtype, width_of(dtype), *pair) for pair in strides]
        old, *sources = (array[at] for array, at in zip(arrays, places))
        expected = arrays[0].copy()
        with np.errstate(over="ignore"):
            expected[places[0]] = op.meaning(*sources, *op.scalar, *[old] * (name == "fused_mul_add"))
        params = repeat_params(strides)
        found = run(lambda *xs: extent.call(getattr(asc, name), *xs, *op.scalar, repeat_params=params), *arrays)
        tolerance = op.tolerance and op.tolerance + float(finfo(dtype).eps)
        assert_allclose(found.astype(float), expected.astype(float), tolerance, err_msg=f"{dtype} {strides}")


@pytest.mark.parametrize("chip", ["ascend-a2", "ascend-950"])
@pytest.mark.parametrize(("count", "repeats"), [(150, 1), (150, 3), (5, 4)])
def test_copy_in_counter_mode_moves_the_count_in_each_repeat(count, repeats, chip):
    def body(dst, src):
        asc.set_mask_count()
        asc.copy(dst, src, count, repeats, asc.CopyRepeatParams(1, 2, 20, 3))

    old, x = operands(int32, 2)
    found, (repeat, k) = run(body, old, x, chip=chip), np.ogrid[:repeats, :count]
    old[repeat * 160 + k] = x[repeat * 24 + k // 8 * 16 + k % 8]
    assert_array_equal(found, old)


@in_every_form
def test_duplicate(extent):
    for dtype in MOVED:
        (old,) = operands(dtype, 1)
        found = run(lambda dst: extent.call(asc.duplicate, dst, 112, dst_blk_stride=2, dst_rep_stride=17), old)
        old[extent.places(dtype, width_of(dtype), 2, 17)] = 112
        assert_array_equal(found, old)


def test_the_arguments_go_by_position_as_in_ascend_c():
    old, x = operands(float32, 2)
    assert_array_equal(run(lambda dst, src: asc.adds(dst, src, 1, 70), old, x), np.r_[x[:70] + 1, old[70:]])
    found = run(lambda dst, src: asc.adds(dst, src, 1, 64, 2, (1, 1, 8, 0)), old, x)
    assert_array_equal(found, np.r_[x[:64] + 1, x[:64] + 1, old[128:]])


def lanes_that_the_register_enables(setup):
    def body(dst):
        setup(dst[1024])
        asc.duplicate(dst, 1, asc.MASK_PLACEHOLDER, 2, is_set_mask=False)

    return np.flatnonzero(run(body, np.zeros(SIZE, float16))[:1024]).tolist()


def in_turn(*steps):
    return lambda spare: [step(spare) for step in steps]


def three_lanes(spare):
    asc.set_vector_mask(3)


def counting(spare):
    asc.set_mask_count()


@pytest.mark.parametrize(
    ("setup", "lanes"),
    [
        (in_turn(), range(256)),
        (three_lanes, [0, 1, 2, 128, 129, 130]),
        (lambda _: asc.set_vector_mask(2, 8), [3, 65, 131, 193]),
        (lambda _: asc.set_vector_mask(2**64 - 1), range(256)),
        (lambda _: asc.set_vector_mask(5, asc.MaskMode.COUNTER), [0, 2, 128, 130]),  # the mode is still Normal
        (in_turn(three_lanes, counting), range(7)),  # the same bits, read as a count
        (in_turn(three_lanes, lambda _: asc.reset_mask()), range(256)),
        (in_turn(counting, three_lanes, lambda _: asc.init_soc_state()), range(256)),
        (in_turn(counting, lambda _: asc.reset_mask(), three_lanes), range(3)),
        (in_turn(counting, three_lanes, lambda x: asc.abs(x, x, 5)), range(256)),  # the count form destroys both
        (lambda x: asc.abs(x, x, [8, 0], 1), [3, 131]),  # a mask form leaves its mask
        (in_turn(counting, three_lanes, lambda x: asc.adds(x, x, 1, 1, is_set_mask=False)), range(3)),
    ],
)
def test_the_mask_register_persists(setup, lanes):
    assert lanes_that_the_register_enables(setup) == list(lanes)


def test_a_queued_instruction_keeps_the_mask_that_it_was_issued_under():
    def body(dst):
        asc.wait_flag(asc.HardEvent.S_V, 0)
        asc.duplicate(dst, 1, 3, 1)
        asc.reset_mask()
        asc.set_flag(asc.HardEvent.S_V, 0)

    assert run(body, np.zeros(SIZE, float32)).sum() == 3


def test_repeats_may_accumulate_into_the_second_source():
    total, rows = operands(float32, 2)
    found = run(lambda dst, src: asc.add(dst, src, dst, 64, 32, (1, 1, 1, 0, 8, 0)), total, rows)
    assert_array_equal(found[:64], total[:64] + rows.reshape(32, 64).sum(0))


def test_nan_wins_and_half_follows_the_control_bit():
    x = np.resize(float16([np.nan, 60_000, -60_000, 1]), 16)
    assert_array_equal(run(lambda t: asc.maxs(t, t, 2, 4), x)[:4], [np.nan, 60_000, 2, 2])
    assert_array_equal(run(lambda t: asc.add(t, t, t, 4), x)[:4], [np.nan, np.inf, -np.inf, 2])
    saturating = in_turn(lambda _: asc.set_ctrl_spr(48, 48, 0), lambda t: asc.add(t, t, t, 4))
    assert_array_equal(run(saturating, x)[:4], [0, 65_504, -65_504, 2])


TESTS = {"LT": np.less, "GT": np.greater, "EQ": np.equal, "LE": np.less_equal, "GE": np.greater_equal}
TESTS["NE"] = np.not_equal


@in_every_form
@pytest.mark.parametrize("test", TESTS)
def test_compare_covers_whole_repeats_whatever_the_mask(test, extent):
    for dtype in FLOATS + [int32] * (test == "EQ"):
        (a, b), width, old = operands(dtype, 2, 95), width_of(dtype), np.full(64, 0x5A, uint8)
        a[::7] = np.nan if dtype is not int32 else 0
        repeats = 300 // width if extent.counter or extent.mask is None else extent.repeats
        whole = Extent(width, repeats)
        left, right = (whole.places(dtype, width, *(x if extent.has_strides else (1, 8))) for x in STRIDES[1:])
        mode, binary, unary = asc.CMPMODE[test], repeat_params(STRIDES), repeat_params(STRIDES[:2])
        for other, body in (
            (b[right], lambda *xs: extent.call(asc.compare, *xs, mode, repeat_params=binary)),
            (b[0], lambda dst, x, _: extent.call(asc.compares, dst, x, b[0], mode, repeat_params=unary)),
        ):
            bits = np.packbits(TESTS[test](a[left], other) & ~np.isnan(a[left] + other), bitorder="little")
            assert_array_equal(run(body, old, a, b), np.r_[bits, old[len(bits) :]])


@in_every_form
@pytest.mark.parametrize("mode", asc.SELMODE, ids=lambda mode: mode.name)
def test_select(mode, extent):
    takes_scalar, params = mode is asc.SELMODE.VSEL_TENSOR_SCALAR_MODE, repeat_params(STRIDES)

    def body(dst, bits, x, y):
        extent.call(asc.select, dst, bits, x, 0.5 if takes_scalar else y, mode, repeat_params=params)

    for dtype in FLOATS:
        (old, a, b), width = operands(dtype, 3), width_of(dtype)
        bits = np.random.default_rng(0).integers(0, 256, 64, uint8)
        found, (repeat, lane) = run(body, old, bits, a, b), extent.lanes(width)
        chosen = np.unpackbits(bits, bitorder="little")[lane + repeat * width * (mode.name != "VSEL_CMPMASK_SPR")]
        at, left, right = (extent.places(dtype, width, *pair) for pair in STRIDES)
        old[at] = np.where(chosen, a[left], 0.5 if takes_scalar else b[right])
        assert_array_equal(found, old)


USUAL = "RINT ROUND FLOOR CEIL TRUNC"
CASTS = [
    (float32, float16, f"{USUAL} ODD NONE"),
    *((float32, target, USUAL) for target in (bfloat16, int16, int32, int64, float32)),
    *((source, float32, "NONE") for source in (float16, bfloat16, int16)),
    *((float16, target, USUAL) for target in (int16, int32)),
    *((float16, target, f"{USUAL} NONE") for target in (int8, uint8)),
    (bfloat16, int32, USUAL),
    (int32, float32, f"{USUAL} NONE"),
    *((int32, target, "NONE") for target in (int16, int64)),
    (int16, float16, f"{USUAL} NONE"),
    (int64, int32, "NONE"),
    (int64, float32, USUAL),
    *((source, float16, "NONE") for source in (int8, uint8)),
]


def rounded(exact, step, mode):
    below, rest = divmod(exact / step, 1)
    half, is_odd = Fraction(1, 2), below % 2 == 1
    goes_up = {"FLOOR": False, "CEIL": True, "TRUNC": exact < 0, "ODD": not is_odd}
    goes_up["ROUND"] = rest > half or (rest == half and exact > 0)
    return (below + (rest > 0 and goes_up.get(mode, rest > half or (rest == half and is_odd)))) * step


def cast_exactly(number, source, target, mode):
    exact = Fraction(number)
    if np.dtype(target).kind in "iu":
        return np.clip(rounded(exact, 1, mode), np.iinfo(target).min, np.iinfo(target).max)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    return float(rounded(exact, 1 if source is target else Fraction(2) ** (exponent - finfo(target).nmant), mode))


@pytest.mark.parametrize(("source", "target", "modes"), CASTS, ids=lambda x: getattr(x, "__name__", ""))
def test_cast_rounds_and_saturates(source, target, modes):
    random = np.random.default_rng(0)
    if np.dtype(source).kind in "iu":
        limits = np.iinfo(source)
        x = random.integers(limits.min, limits.max, 128, source) >> random.integers(0, limits.bits, 128).astype(source)
    else:
        ties = [0.5, 1.5, 2.5, 257, 259, 2049, 2051, 60_000]
        x = np.r_[ties, np.negative(ties), random.normal(0, 1, 112) * 4.0 ** random.integers(0, 8, 112)].astype(source)
    for mode in modes.split():
        found = run(lambda *xs: asc.cast(*xs, asc.RoundMode[f"CAST_{mode}"], 128), np.zeros(128, target), x)
        assert found.tolist() == [cast_exactly(number, source, target, mode) for number in x.tolist()], mode


@in_every_form
def test_cast_has_the_lanes_of_the_wider_type(extent):
    params, mode = repeat_params(STRIDES[:2]), asc.RoundMode.CAST_NONE
    for source, target in ((float16, float32), (float32, float16), (int8, float16), (int32, int64)):
        (old,), (x, _), width = operands(target, 1), operands(source, 2), width_of(source, target)
        found = run(lambda *xs: extent.call(asc.cast, *xs, mode, repeat_params=params), old, x)
        old[extent.places(target, width, *STRIDES[0])] = x[extent.places(source, width, *STRIDES[1])]
        assert_array_equal(found, old)


def test_cast_narrows_in_place():
    (x,) = operands(float32, 1)
    found = run(lambda t: asc.cast(t.reinterpret_cast(float16), t, asc.RoundMode.CAST_RINT, SIZE), x)
    assert_array_equal(found.view(float16)[:SIZE], x)


def test_cast_from_int32_to_half_is_scaled():
    def body(dst, src):
        asc.set_deq_scale(0.25)
        asc.cast(dst, src, asc.RoundMode.CAST_NONE, SIZE)

    (x,) = operands(int32, 1)
    assert_array_equal(run(body, np.zeros(SIZE, float16), x), x / 4)


@pytest.mark.parametrize("dtype", MOVED)
def test_brcb_fills_a_block_with_each_element(dtype):
    old, x = operands(dtype, 2)
    found = run(lambda dst, src: asc.brcb(dst, src, 3, asc.BrcbRepeatParams(2, 17)), old, x)
    old[Extent(128).places(dtype, width_of(dtype), 2, 17)] = x[:24].repeat(32 // x.itemsize)
    assert_array_equal(found, old)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_create_vec_index(dtype):
    (old,) = operands(dtype, 1)
    assert_array_equal(run(lambda dst: asc.create_vec_index(dst, -5, 300), old), np.r_[-5:295, old[300:]])


@in_every_form
def test_gather_takes_offsets_in_bytes(extent):
    for dtype in MOVED:
        (old, x), width = operands(dtype, 2), width_of(dtype)
        indices, (repeat, lane) = np.random.default_rng(0).integers(0, SIZE - 3, SIZE, uint32), extent.lanes(width)
        base, offsets = 3 * x.itemsize, indices * x.itemsize
        found = run(lambda *xs: extent.call(asc.gather, *xs, base, dst_rep_stride=17), old, x, offsets)
        old[extent.places(dtype, width, 1, 17)] = x[3 + indices[repeat * width + lane]]
        assert_array_equal(found, old)


REDUCERS = {"sum": np.sum, "max": np.max, "min": np.min}
SOURCE_STRIDES = {"src_blk_stride": 2, "src_rep_stride": 17}


@in_every_mask_form
@pytest.mark.parametrize("kind", REDUCERS)
@pytest.mark.parametrize(("scope", "groups"), [("whole", 1), ("block", 8)])
def test_reductions_leave_out_disabled_lanes(scope, groups, kind, extent):
    older, newer = getattr(asc, f"{scope}_reduce_{kind}"), asc.reduce_repeat if groups == 1 else asc.reduce_data_block
    named = {"dst_rep_stride": 3, **SOURCE_STRIDES}
    if groups == 1 and kind != "sum":
        named["order"] = asc.ReduceOrder.ORDER_ONLY_VALUE
    for dtype in FLOATS:
        (old, x), width = operands(dtype, 2), width_of(dtype)
        (repeat, lane), expected = extent.lanes(width), old.copy()
        values, results = x[extent.places(dtype, width, 2, 17)], repeat * 3 * groups + lane * groups // width
        for at in set(results):
            expected[at] = REDUCERS[kind](values[results == at].astype(float))
        assert_array_equal(run(lambda *xs: extent.call(older, *xs, **named), old, x), expected)
        found = run(lambda *xs: extent.call(newer, asc.ReduceType[kind.upper()], *xs, **named), old, x)
        assert_array_equal(found, expected)


def test_block_reduce_takes_the_repeat_count_before_the_mask():
    old, x = operands(float32, 2)
    found = run(lambda dst, src: asc.block_reduce_sum(dst, src, 2, 64, 1, 1, 8), old, x)
    assert_array_equal(found, np.r_[x[:128].reshape(16, 8).sum(1), old[16:]])


@pytest.mark.parametrize("order", asc.ReduceOrder, ids=lambda order: order.name)
@pytest.mark.parametrize(("dtype", "index_type"), [(float16, uint16), (float32, uint32)])
def test_a_maximum_comes_with_its_lowest_lane(dtype, index_type, order):
    old, x = operands(dtype, 2, 90)
    rows = x.reshape(-1, width_of(dtype))[:4, :50]
    fields = {"VALUE": rows.max(1).view(index_type), "INDEX": rows.argmax(1)}
    expected = np.stack([fields[word] for word in order.name.split("_") if word in fields], 1).ravel()
    found = run(lambda dst, src: asc.whole_reduce_max(dst, src, 50, 4, 1, 1, 8, order), old, x)
    assert_array_equal(found.view(index_type), np.r_[expected, old.view(index_type)[len(expected) :]])


def test_sums_add_neighbours_in_a_tree_and_then_repeats_in_turn():
    x = np.zeros(512, float16)
    x[:4] = 2048, 0, 1, 1  # a 1 alone is lost beside 2048
    assert run(lambda t: asc.whole_reduce_sum(t, t, 4, 1), x)[0] == 2050
    x[:4], x[256::128] = (2048, 0, 0, 0), 1
    assert run(lambda dst, src, tmp: asc.reduce_sum(dst, src, tmp, 512), x, x, x)[0] == 2048


@pytest.mark.parametrize("kind", REDUCERS)
@pytest.mark.parametrize("count", [1, 64, 1000])
def test_a_whole_tensor_reduces_to_its_first_element(kind, count):
    old, x, tmp = operands(float32, 3)
    found = run(lambda *xs: getattr(asc, f"reduce_{kind}")(*xs, count), old, x, tmp)
    assert_array_equal(found, np.r_[REDUCERS[kind](x[:count]), old[1:]])
    if kind != "sum":
        found = run(lambda *xs: getattr(asc, f"reduce_{kind}")(*xs, count, cal_index=True), old, x, tmp)
        assert found.view(uint32)[1] == getattr(np, f"arg{kind}")(x[:count])


def copy_between(route, copy, old, x):
    """What `old` holds after `copy(dst, src)` from `x`."""
    if route == "ub_to_gm":
        result = old.copy()
        run(lambda src: copy(asc.GlobalTensor(result), src), x)
        return result
    return run(lambda dst, src: copy(dst, asc.GlobalTensor(x) if route == "gm_to_ub" else src), old, x)


@pytest.mark.parametrize("dtype", [int8, bfloat16, float32, int64])
@pytest.mark.parametrize("route", ["gm_to_ub", "ub_to_gm", "ub_to_ub"])
def test_data_copy_moves_whole_blocks(route, dtype):
    (old, x), each = operands(dtype, 2), 32 // np.dtype(dtype).itemsize
    found = copy_between(route, lambda dst, src: asc.data_copy(dst, src, 3 * each - 1), old, x)
    assert_array_equal(found, np.r_[x[: 2 * each], old[2 * each :]])
    assert_array_equal(copy_between(route, lambda dst, src: asc.data_copy(dst, src, (0, 2, 0, 0)), old, x), old)
    found = copy_between(route, lambda dst, src: asc.data_copy(dst, src, asc.DataCopyParams(3, 2, 1, 4)), old, x)
    old[: 18 * each].reshape(3, -1)[:, : 2 * each] = x[: 9 * each].reshape(3, -1)[:, : 2 * each]
    assert_array_equal(found, old)


@pytest.mark.parametrize(
    ("padding", "row"),
    [
        ((True, 0, 0, 9), lambda data: [*data, *[data[0]] * 3]),
        ((False, 0, 0, 9), lambda data: [*data, *[data[0]] * 3]),
        ((True, 0, 1, 9), lambda data: [*data, 9, 9, 9]),
        ((True, 2, 3, 9), lambda data: [9, 9, *data, *[9] * 9]),
        ((False, 1, 0, 9), lambda data: [4, *data, 4, 4]),
    ],
)
def test_a_padded_load_writes_whole_blocks(padding, row):
    def copy(dst, src):
        asc.set_pad_value(4, float32)
        asc.data_copy_pad(dst, src[1], asc.DataCopyExtParams(3, 20, 8, 1), asc.DataCopyPadExtParams(*padding))

    old, x = operands(float32, 2)
    found, rows = copy_between("gm_to_ub", copy, old, x), np.array([row(data[:5]) for data in x[1:22].reshape(3, 7)])
    old[: rows.size + 24].reshape(3, -1)[:, :-8] = rows
    assert_array_equal(found, old)


def test_a_padded_store_writes_only_its_bytes():
    old, x = operands(float16, 2)
    found = copy_between("ub_to_gm", lambda dst, src: asc.data_copy_pad(dst[1], src, (3, 10, 1, 4, 0)), old, x)
    old[1:22].reshape(3, 7)[:, :5] = x[:96].reshape(3, 32)[:, :5]
    assert_array_equal(found, old)


@pytest.mark.parametrize("dtype", [int8, int16, int32, float16, bfloat16, float32])
@pytest.mark.parametrize(("kind", "combine"), [("add", np.add), ("max", np.maximum), ("min", np.minimum)])
def test_atomic_copies_combine_until_they_are_disabled(kind, combine, dtype):
    def copy(dst, src):
        getattr(asc, f"set_atomic_{kind}")(dtype)
        asc.data_copy(dst, src, 64)
        asc.disable_dma_atomic()
        asc.data_copy(dst[64], src[64], SIZE - 64)

    old, x = operands(dtype, 2)
    assert_array_equal(copy_between("ub_to_gm", copy, old, x), np.r_[combine(old, x)[:64], x[64:]])


def test_cores_know_their_numbers_and_may_add_to_one_place():
    totals, numbers = np.zeros(8, int32), []
    with asc.CoreGroup(kinds=["cube"] * 2 + ["vector"] * 4) as group:
        for k in range(2, 6):
            with group.core(k):
                numbers.append((asc.get_block_idx(), asc.get_sub_block_idx(), asc.get_block_num()))
                share = asc.LocalTensor(int32, 0, 8)
                asc.duplicate(share, k, 8)
                drain()
                asc.set_atomic_add(int32)
                asc.data_copy(asc.GlobalTensor(totals), share, 8)
    assert numbers == [(0, 0, 2), (1, 1, 2), (2, 0, 2), (3, 1, 2)]
    assert totals.tolist() == [14] * 8


def test_the_scalar_unit_reads_and_writes_both_memories():
    out = np.zeros(4, int32)

    def body(t):
        t.set_value(1, t[2].get_value(3) + 1)
        asc.GlobalTensor(out).set_value(2, t.get_value(1))

    assert run(body, np.arange(8, dtype=int32)).tolist() == [0, 6, 2, 3, 4, 5, 6, 7]
    assert out.tolist() == [0, 0, 6, 0]


@pytest.mark.parametrize(("result", "quant"), [(float32, "NoQuant"), (float16, "F322F16"), (bfloat16, "F322BF16")])
def test_a_product_takes_the_cube_path(result, quant):
    m, k, n = 30, 48, 32
    a, b = (x[: rows * columns] for x, (rows, columns) in zip(operands(float16, 2), ((m, k), (k, n))))
    c, position = np.zeros((m, n), result), asc.TPosition
    with asc.Core(kind="cube"):
        a1, b1 = asc.LocalTensor(float16, position.A1, 0, 32 * k), asc.LocalTensor(float16, position.B1, 4096, k * n)
        a2, b2 = asc.LocalTensor(float16, position.A2, 0, 32 * k), asc.LocalTensor(float16, position.B2, 0, k * n)
        total = asc.LocalTensor(float32, position.CO1, 0, 32 * n)
        asc.data_copy(a1, asc.GlobalTensor(a), asc.Nd2NzParams(1, m, k, 0, k, 32, 1, 0))
        asc.data_copy(b1, asc.GlobalTensor(b), asc.Nd2NzParams(1, k, n, 0, n, k, 1, 0))
        drain()
        for row in range(2):
            asc.load_data(a2[row * 3 * 256], a1, asc.LoadData2DParams(row, 3, 2))
        for row in range(3):
            asc.load_data(b2[row * 2 * 256], b1, asc.LoadData2DParams(row, 2, 3, if_transpose=True))
        for overwrites in (True, False):
            drain()
            asc.mmad(total, a2, b2, asc.MmadParams(m, n, k, cmatrix_init_val=overwrites))
        drain()
        params = asc.FixpipeParamsV220(n, m, 32, n, relu_en=True)
        params.quant_pre = asc.QuantMode[quant]
        asc.fixpipe(asc.GlobalTensor(c), total, params)
    assert_array_equal(c, np.maximum(2 * a.reshape(m, k).astype(float32) @ b.reshape(k, n), 0).astype(result))


def test_data_copy_passes_through_l1():
    old, x = operands(float16, 2)
    with asc.Core(kind="cube"):
        staged = asc.LocalTensor(float16, 0, SIZE, asc.TPosition.A1)
        asc.data_copy(staged, asc.GlobalTensor(x), SIZE)
        drain()
        asc.data_copy(asc.GlobalTensor(old), staged, SIZE)
    assert_array_equal(old, x)


def estimate(repeats, overlaps=True):
    with asc.Core() as core:
        asc.data_copy(asc.LocalTensor(float32, 0, 1024), asc.GlobalTensor(np.zeros(1024, float32)), 1024)
        if not overlaps:
            drain()
        tile = asc.LocalTensor(float32, 4096, 64 * repeats)
        asc.exp(tile, tile, 64, repeats)
    return core


def test_estimates_follow_the_published_cost_and_overlap_the_pipes():
    assert estimate(200).cycles - estimate(100).cycles == 2 * 100
    assert estimate(100, overlaps=False).cycles - estimate(100).cycles == pytest.approx(4096 / 59, abs=2)
    slices = [event["name"] for event in json.loads(estimate(1).perfetto())["traceEvents"] if event["ph"] == "X"]
    assert sorted(slices) == ["DataCopy", "Exp"]


PAGE = Path(__file__).parents[2] / "docs" / "asc.md"


def test_the_docs_name_all_that_is_exported():
    words = set(re.findall(r"\w+", PAGE.read_text()))
    assert [name for name in vars(asc) if name[0].isalpha() and name not in words] == []


def fault_on(chip, body):
    with pytest.raises(BevelError) as caught, asc.Core(chip):
        body(asc.LocalTensor(float32, 0, 256))
    return caught.value.name


def test_the_950_keeps_disabled_lanes_and_orders_its_vector_calls():
    def body(dst, src):
        asc.adds(dst, src, 1.0, mask=[LOW, 0], repeat_times=2)
        asc.muls(dst, dst, 2.0, mask=[LOW, 0], repeat_times=2)

    old, x = operands(float32, 2)
    enabled = np.array([k < 128 and LOW >> k % 64 & 1 for k in range(SIZE)], bool)
    assert_array_equal(run(body, old, x, chip="ascend-950"), np.where(enabled, 2 * (x + 1), old))


@pytest.mark.parametrize(("kind", "empty"), [("sum", 0), ("max", -np.inf), ("min", np.inf)])
def test_the_950_writes_the_result_of_a_disabled_block(kind, empty):
    old, x = operands(float32, 2)
    found = run(lambda dst, src: getattr(asc, f"block_reduce_{kind}")(dst, src, 1, 16), old, x, chip="ascend-950")
    assert_array_equal(found[:9], [*getattr(x[:16].reshape(2, 8), kind)(1), *[empty] * 6, old[8]])


def test_the_950_masks_a_comparison():
    (x,) = operands(float32, 1)
    body = lambda bits, src: asc.compares(bits, src, 0.0, asc.CMPMODE.GT, mask=40, repeat_times=2)  # noqa: E731
    found = np.unpackbits(run(body, np.zeros(32, uint8), x, chip="ascend-950"), bitorder="little")
    assert_array_equal(found[:128], (x[:128] > 0) & (np.arange(128) % 64 < 40))


@pytest.mark.parametrize("extent", [{"count": 0}, {"mask": 0, "repeat_times": 1}, {"mask": 8, "repeat_times": 0}])
def test_the_950_reports_a_call_that_covers_nothing(extent):
    assert fault_on("ascend-950", lambda tile: asc.duplicate(tile, 1.0, **extent)) == "empty-call"


def test_the_950_packs_rows_and_rereads_one_under_mutexes():
    x, y = np.arange(5, dtype=float32), np.zeros((3, 7), float32)
    with asc.Core("ascend-950"):
        tile, compact = asc.LocalTensor(float32, 0, 16), asc.PaddingMode.Compact
        asc.mutex_lock(asc.Pipe.MTE2, 3)
        asc.data_copy_pad(tile, asc.GlobalTensor(x), asc.DataCopyExtParams(3, 20, -20, 0), mode=compact)
        asc.mutex_unlock(asc.Pipe.MTE2, 3)
        asc.mutex_lock(asc.Pipe.MTE3, 3)
        asc.data_copy_pad(asc.GlobalTensor(y), tile, asc.DataCopyExtParams(3, 20, 0, 8), mode=compact)
        asc.mutex_unlock(asc.Pipe.MTE3, 3)
    assert_array_equal(y, [[0, 1, 2, 3, 4, 0, 0]] * 3)


def test_what_one_chip_has_is_refused_on_the_other():
    def load(*params, **mode):
        return lambda tile: asc.data_copy_pad(tile, asc.GlobalTensor(np.ones(64, float32)), params, **mode)

    assert fault_on("ascend-a2", lambda tile: asc.mutex_lock(asc.Pipe.V, 0)) == "unsupported-op"
    assert fault_on("ascend-a2", load(1, 32, 0, 0, 0, mode=asc.PaddingMode.Compact)) == "unsupported-op"
    assert fault_on("ascend-a2", load(2, 32, -32, 0, 0)) == "field-too-large"
    assert fault_on("ascend-950", load(1, 32, 0, 65_536, 0)) == "field-too-large"
    assert fault_on("ascend-950", lambda tile: asc.mutex_lock(asc.Pipe.V, 0)) == "mutex-left-locked"
    assert fault_on("ascend-950", lambda tile: asc.mutex_unlock(asc.Pipe.V, 0)) == "mutex-misused"


LONG = [int64, np.uint64]
OF_64_BITS = {
    "continuous": Extent(19),
    "oversized": Extent(40),
    "bits": Extent([0x8421_F00F, 0]),
    "bits_outside": Extent([0x8000_0003, 0], outside=True),
}


def long_operands(dtype, count):
    return list(np.random.default_rng(count).integers(1, 2**62, (count, SIZE)).astype(dtype))


@pytest.mark.parametrize("extent", OF_64_BITS.values(), ids=OF_64_BITS)
@pytest.mark.parametrize("dtype", LONG)
def test_a_mask_has_32_lanes_of_64_bits_on_the_950(dtype, extent):
    (old, x), order = long_operands(dtype, 2), np.random.default_rng(0).permutation(SIZE)
    strides = asc.CopyRepeatParams(2, 1, 17, 9)
    copied = run(lambda *xs: extent.call(asc.copy, *xs, repeat_params=strides), old, x, chip="ascend-950")
    want = old.copy()
    want[extent.places(dtype, 32, 2, 17)] = x[extent.places(dtype, 32, 1, 9)]
    assert_array_equal(copied, want)

    offsets = (8 * order).astype(uint32)
    found = run(lambda *xs: extent.call(asc.gather, *xs, 0, dst_rep_stride=9), old, x, offsets, chip="ascend-950")
    old[extent.places(dtype, 32, 1, 9)] = x[order[extent.places(dtype, 32, 1, 8)]]
    assert_array_equal(found, old)


def test_a_mask_of_64_bits_may_be_one_word():
    old, x = long_operands(int64, 2)
    found = run(lambda dst, src: asc.copy(dst, src, [0b1000], 2), old, x, chip="ascend-950")
    assert np.flatnonzero(found != old).tolist() == [3, 35]


def test_brcb_fills_a_block_with_four_elements_of_64_bits():
    old, x = long_operands(int64, 2)
    found = run(lambda dst, src: asc.brcb(dst, src, 2), old, x, chip="ascend-950")
    assert_array_equal(found, np.r_[x[:16].repeat(4), old[64:]])


IN_64_BITS = {x: LANEWISE[x] for x in ("add", "sub", "mul", "max", "min", "and_", "or_", "not_", "muls", "shift_right")}
IN_64_BITS |= {"div": Lanewise(LONG, np.floor_divide, 2), "adds": Lanewise(LONG, np.add, scalar=(2**61 + 1,))}


@pytest.mark.parametrize("name", IN_64_BITS)
@pytest.mark.parametrize("dtype", LONG)
def test_arithmetic_on_64_bits_has_only_the_count_form_and_only_on_the_950(name, dtype):
    op, function = IN_64_BITS[name], getattr(asc, name)
    old, *sources = long_operands(dtype, 1 + op.sources)
    scalar = [abs(x) for x in op.scalar]
    found = run(lambda *xs: function(*xs, *scalar, 70), old, *sources, chip="ascend-950")
    assert_array_equal(found, np.r_[op.meaning(*sources, *scalar)[:70], old[70:]])
    for chip, extent in (("ascend-950", (32, 1)), ("ascend-a2", (70,))):
        with pytest.raises(BevelError, match=f"{chip} has no .* on u?int64_t"):
            run(lambda *xs: function(*xs, *scalar, *extent), old, *sources, chip=chip)


@pytest.mark.parametrize("dtype", [int8, bfloat16, int64])
def test_the_950_compares_and_selects_more_types(dtype):
    def body(dst, x, y, bits):
        asc.compare(bits, x, y, asc.CMPMODE.GT, 512)
        asc.select(dst, bits, x, y, asc.SELMODE.VSEL_TENSOR_TENSOR_MODE, 512)

    old, x, y = operands(dtype, 3)
    found = run(body, old, x, y, np.zeros(SIZE, uint8), chip="ascend-950")
    assert_array_equal(found, np.r_[np.maximum(x, y)[:512], old[512:]])


@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_the_950_reduces_a_count_of_64_bits(name):
    old, x, tmp = long_operands(int64, 3)
    found = run(lambda *xs: getattr(asc, f"reduce_{name}")(*xs, 70), old, x, tmp, chip="ascend-950")
    assert found[0] == getattr(np, name)(x[:70])
