"""What makes the simulator fast, each against the plain way of getting the same."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_same_bits

from bevel.ir import numerics, ops
from bevel.ir.builder import Builder
from bevel.ir.types import F32, I1, I8, I32, I64, Type, pointer_to
from bevel.targets.ascend.isa import numbers
from bevel.targets.ascend.isa.vector import CASTS
from bevel.targets.ascend.machine import ELEMENTS
from bevel.targets.ascend.simulator.memory import HostLog, HostRows, Lanes, Memory
from bevel.targets.ascend.simulator.translation import native, translated

FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 127.5, -129.0, 65_520.0, 1e-7, 1e-40, 2.0**31, -(2.0**31), 3e38, np.inf, np.nan]


def corners(dtype):
    low, high = (0, 0) if dtype.is_float else dtype.limits
    given = FLOATS if dtype.is_float else [0, 1, -1, 3, -7, dtype.bits - 1, dtype.bits, low, high, high // 3]
    return [numerics.from_number(x, dtype) for x in given]


def scalar_ops():
    on_two = "add sub mul div rem min max lt le eq ne"
    for dtype in (I1, I8, I32, I64):
        for name in f"{on_two} divu remu mulhiu minu maxu and or xor shl shr shru ltu leu".split():
            yield ops.TABLE[name], [dtype] * 2, {}
        yield ops.ABS, [dtype], {}
        yield ops.ADDPTR, [pointer_to(F32), dtype], {}
        for to, attrs in itertools.product((I1, I8, I32, I64, F32), ({}, {"unsigned": True})):
            yield ops.CAST, [dtype], {"dtype": to, **attrs}
    yield from ((ops.TABLE[name], [F32] * 2, {}) for name in on_two.split())
    yield from ((kind, [F32], {}) for kind in (ops.NEG, ops.ABS))
    yield from ((ops.BITCAST, [x], {"dtype": y}) for x, y in ((F32, I32), (I32, F32)))
    yield ops.SELECT, [I1, I8, I8], {}


@np.errstate(all="ignore")
def test_translated_arithmetic_has_the_meanings_of_the_ops():
    unit = SimpleNamespace(core=SimpleNamespace(scalar_cycles=0), values={})
    for kind, dtypes, attrs in scalar_ops():
        b = Builder(optimise=False)
        region = b.region([Type(x) for x in dtypes], lambda *args: b.emit(kind, args, attrs))
        (op,), function = region.ops, translated(region, object, ())
        for args in itertools.product(*map(corners, dtypes)):
            (got,) = function(unit, *map(native, op.args, args))
            want = native(op.result, np.asarray(kind.meaning(op, *args)))
            assert repr(got) == repr(want), f"{kind} {attrs} of {args}"


@np.errstate(all="ignore")
def test_plain_conversions_give_what_the_general_one_does(monkeypatch):
    rng = np.random.default_rng(0)
    for (source, target), modes in CASTS.items():
        anything = rng.integers(0, 256, 512, np.uint8).view(source)
        cases = [anything, (rng.integers(0, 400, 64) / 4).astype(source), *np.array(FLOATS).astype(source)[:, None]]
        for x, mode in itertools.product(cases, modes):
            got = numbers.converted(x, target, mode)
            with monkeypatch.context() as patch:
                patch.setattr(numbers, "_plainly_converted", lambda *args: None)
                assert_same_bits(got, numbers.converted(x, target, mode), f"{source} to {target} by {mode}")


def test_rows_meet_if_they_share_a_byte():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        pitch = int(rng.integers(0, 9))
        pair = [
            HostRows(HostLog(), *map(int, (rng.integers(30), rng.integers(1, 5), pitch, rng.integers(1, 7))))
            for _ in "ab"
        ]
        one, other = ({x.address + r * x.pitch + k for r in range(x.rows) for k in range(x.width)} for x in pair)
        assert pair[0].meets(pair[1]) == bool(one & other), pair


@pytest.mark.parametrize("seed", range(3))
def test_lanes_hold_values_poison_and_stamps_as_plain_arrays_would(seed):
    rng, memory, dtype = np.random.default_rng(seed), Memory("ub", 8192), ELEMENTS["uint16_t"]
    values, poison, places = np.full(4096, 0xFFFF, dtype), np.ones(4096, bool), np.zeros(4096, int)
    for place in range(1, 300):
        first, run = int(rng.integers(3800)), int(rng.choice([1, 3, 16]))
        at = first + np.add.outer(np.arange(rng.integers(1, 9)) * (run + rng.integers(3)), np.arange(run)).ravel()
        is_slice = at[-1] - first < len(at)
        lanes = Lanes(memory, dtype, slice(first, first + len(at))) if is_slice else Lanes.in_runs(memory, dtype, at)
        assert (lanes.read() == values[at]).all() and ((lanes.poison() != 0) == poison[at]).all()
        assert lanes.is_defined() == (not poison[at].any())
        known = int(rng.integers(place))
        assert lanes.conflict(False, [known]) == ((0, places[at].max(), True) if places[at].max() > known else None)
        values[at], poison[at], places[at] = rng.integers(0, 999, len(at)), place % 3 == 0, place
        lanes.write(values[at], poison[at] if place % 3 == 0 else None)
        lanes.stamp(0, place, True)
