"""A traced kernel gives what its Python gives when it simply runs, at every launch."""

import collections
import functools
import itertools
import os
import types
from dataclasses import dataclass

import numpy as np
import pytest

from bevel.errors import BevelError
from bevel.frontends.pypto import language as pl

Out = pl.Tensor[[4], pl.DT_INT64]
previous = 99  # a local name must not fall back to this


def launched(kernel, *args):
    kernel(out := np.zeros(4, np.int64), *args)
    return out.tolist()


def record(**fields):
    return pl.struct("Record", **fields)


def leaves_two_loops(out, n):
    for i in range(n):
        for j in range(n):
            if i * j == 6:
                break
        else:
            continue
        out[0] += 10 * i + j
        break


def breaks_in_else(out, n):
    for i in range(n):
        for j in range(i):
            out[1] += j
        else:
            if i == 2:
                break
        out[0] += 1


def keeps_earlier_structs(out, n):
    last = before_last = best = record(x=-1)
    for i in range(n):
        new = record(x=10 * i)
        out[0] += last.x
        out[1] += before_last.x
        before_last, last = last, new
        if i == 1:
            best = new
    out[2], out[3] = best.x, last.x


def keeps_structs_across_two_loops(out, n):
    last = record(inner=record(x=1))
    for i in range(n):
        outer = last
        for j in range(n):
            last = record(inner=record(x=last.inner.x + i + j))
        out[0] += outer.inner.x
    out[1] = last.inner.x


def reads_the_last_iteration(out, n):
    for i in range(n):
        if i > 0:
            out[0] += previous  # noqa: F823
        previous = i  # noqa: F841


def advances_an_iterator(out, n):
    numbers = itertools.count(5)
    for _ in range(n):
        out[0] += next(numbers)


def changes_containers(out, n):
    queue, array, items = collections.deque([1, 2, 3]), np.zeros(1, np.int64), []
    push = items.append
    for _ in range(n):
        queue.rotate(1)
    if n > 2:
        array[0] = 7
    for _ in range(n):
        push(1)
    out[0], out[1], out[2] = queue[0], array[0], len(items)


def extend(items):
    items += [4]


def extends_in_place(out, n):
    extend(items := [n])
    out[0] = sum(items)


def pops_in_a_test(out, n):
    stack = [0, 1, 2, 3]
    while top := stack.pop():
        out[0] += top * n


def step(state):
    state.k += 1
    return state.k


def finds_a_target_once(out, n):
    state = record(k=0)
    out[step(state)] += n


def stops_an_endless_loop(out, n):
    for k in itertools.count():
        if k == 3:
            break
        out[k] = n


def asks_for_types(out, n):
    out[0], out[1], out[2] = isinstance(n, int), (n > 2) is True, isinstance(n, float)


def needs_constants(out, n):
    out[0], out[1], out[2] = 2**n, divmod(n, 2)[1], round(n / 3)


PROGRAMS = [leaves_two_loops, breaks_in_else, keeps_earlier_structs, keeps_structs_across_two_loops]
PROGRAMS += [reads_the_last_iteration, advances_an_iterator, changes_containers, extends_in_place, pops_in_a_test]
PROGRAMS += [finds_a_target_once, stops_an_endless_loop, asks_for_types, needs_constants]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_kernel_does_what_python_does(program, monkeypatch):
    @pl.jit
    def kernel(out: Out, n: pl.DT_INT32):
        program(out, n)

    found = [launched(kernel, n) for n in (0, 2, 5)]
    monkeypatch.setitem(globals(), "record", types.SimpleNamespace)
    assert found == [launched(program, n) for n in (0, 2, 5)]


def test_a_list_may_change_only_in_the_run_time_loop_that_made_it():
    @pl.jit
    def kernel(out: Out, is_shared):
        shared = []
        for i in pl.range(pl.get_block_idx(), 4):
            items = shared if is_shared else []
            for k in pl.range(3):
                items.append(i * k)
            out[i] = sum(x for x in items)

    assert launched(kernel, False) == [0, 3, 6, 9]
    with pytest.raises(BevelError, match="list cannot be changed in a run-time loop"):
        launched(kernel, True)


def test_a_function_cannot_return_a_number_on_only_some_paths():
    def find(n):
        if n > 2:
            return n

    @pl.jit
    def kernel(out: Out):
        out[0] = find(pl.get_block_idx()) is None

    with pytest.raises(BevelError, match="returns no single type"):
        launched(kernel)


def test_a_slice_from_an_earlier_iteration_keeps_its_shape():
    @pl.jit
    def kernel(out: Out):
        whole = pl.make_tile(pl.TileType([8, 8], pl.DT_FP32), addr=0)
        last = whole[:7, :]
        for i in pl.range(pl.get_block_idx(), 4):
            part = whole[:i, :]
            out[i], last = last.valid_shape[0], part

    assert launched(kernel) == [7, 0, 1, 2]


@dataclass
class Pair:
    x: int
    y: int


@pytest.mark.parametrize("is_fixed", [False, True])
def test_run_time_integers_divide_as_in_c(is_fixed):
    def rest(x, y):
        return x % y

    @pl.jit
    def kernel(out: Out, pair: Pair, n: pl.DT_INT32):
        if is_fixed:
            pl.constexpr(n)
        out[0], out[1] = pair.x // pair.y, functools.partial(rest, pair.x)(pair.y)
        out[2], out[3] = pl.max(-n, -99) // 4, -7 // 4  # PyPTO folds constants as Python does

    for x, y in [(7, 2), (-7, 2), (7, -2), (-7, -2)]:
        assert launched(kernel, Pair(x, y), 7) == [int(x / y), np.fmod(x, y), -1, -2]
    with pytest.raises(BevelError, match="division-by-zero"):
        launched(kernel, Pair(1, 0), 7)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_constant_that_a_run_time_condition_chooses_divides_as_in_c(is_fixed):
    def pick(flag):
        if flag:
            return -5
        return -9

    @pl.jit
    def kernel(out: Out, n: pl.DT_INT32):
        if is_fixed:
            pl.constexpr(n)
        x, y, is_small = -7, -7, not 3 < n < 99
        if is_small:
            x = -3
        else:
            y = -1
        out[0], out[1], out[2], out[3] = x // 2, y // 2, pick(is_small) // 2, (-11 if n > 3 else -13) // 2

    assert launched(kernel, 7) == [-3, 0, -4, -5]
    assert launched(kernel, 1) == [-1, -3, -2, -6]


def test_run_time_floats_divide_as_in_c():
    @pl.jit
    def kernel(out: pl.Tensor[[2], pl.DT_FP32], x: pl.DT_FP32):
        out[0], out[1] = x // 2, -7.0 // 2

    kernel(out := np.zeros(2, np.float32), -7.0)
    assert out.tolist() == [-3.5, -4]


def test_an_unrolled_loop_divides_as_a_rolled_one():
    @pl.jit
    def kernel(out: Out, unrolls):
        x = -9
        for i in pl.range(2):
            if unrolls:
                pl.constexpr(i)
            x //= 2
            out[i], out[2 + i] = (i - 1) % 2, x

    assert launched(kernel, False) == launched(kernel, True) == [-1, 0, -4, -2]


def test_a_launch_sees_what_has_changed_outside_the_kernel(monkeypatch):
    class Settings:
        size = 1

    table, pair, module = {"sizes": [1]}, Pair(1, 1), types.ModuleType("settings")
    module.size, traces = 1, []

    @pl.jit
    def kernel(out: Out):
        out[0], out[1], out[2], out[3] = sum(table["sizes"]), pair.x, Settings.size, module.size

    changes = [lambda: table["sizes"].append(1), lambda: setattr(pair, "x", 2), lambda: setattr(Settings, "size", 2)]
    for done, change in enumerate([lambda: None, *changes, lambda: setattr(module, "size", 2), lambda: None]):
        change()
        assert launched(kernel) == [1 + (k < done) for k in range(4)]
        traces += kernel.compiled.values()
    assert traces[-1] is traces[-2]

    @pl.jit
    def from_environment(out: Out):
        out[0] = int(os.getenv("SIZE"))

    for size in (1, 2):
        monkeypatch.setenv("SIZE", str(size))
        assert launched(from_environment)[0] == size


def test_shapes_of_other_ranks_get_another_trace():
    @pl.jit
    def kernel(out: Out, a: pl.Tensor[[...], pl.DT_FP32], b: pl.Tensor[[...], pl.DT_FP32]):
        out[0] = a.shape[-1]

    for first, second in [((2, 3), (4,)), ((2,), (3, 4))]:
        assert launched(kernel, np.zeros(first, np.float32), np.zeros(second, np.float32))[0] == first[-1]
