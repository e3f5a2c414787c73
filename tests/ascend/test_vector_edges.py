"""Vector code at its edges: empty boxes, dead elements and oversized operands. The interpreter says what is right."""

import numpy as np
import pytest
from harness import assert_same_bits, compiled, interpreted, kernel_of

import bevel
import bevel.language as T

pytestmark = pytest.mark.usefixtures("ascend_target")


def check(params, body, *args):
    kernel, results = kernel_of(params, body), []
    for run in (interpreted, compiled):
        results.append([x.copy() if isinstance(x, np.ndarray) else x for x in args])
        run(kernel, (1, 1, 1), results[-1])
    for want, got in zip(*results):
        assert_same_bits(np.asarray(got), np.asarray(want))


def test_an_empty_reduction_of_bytes():
    body = """
        %i = iota : i32[4]
        %p = addptr %x, %i : *i8[4]
        %m = lt %i, %n : i1[4]
        %v = load %p fill[i8(127)] mask[%m] : i8[4]
        %least = reduce %v <axis=0, combine="min"> : i8
        store %x, %least <shape=[]>
    """
    check("%x: *i8, %n: i32", body, np.zeros(4, np.int8), 0)


@pytest.mark.parametrize(("name", "dtype"), [("i32", np.int32), ("i64", np.int64)])
def test_an_oversized_shift_moves_every_bit_out(name, dtype):
    body = f"""
        %i = iota : i32[8]
        %p = addptr %x, %i : *{name}[8]
        %v = load %p : {name}[8]
        %left = shl %v, %v : {name}[8]
        %right = shr %v, %v : {name}[8]
        %both = add %left, %right : {name}[8]
        store %p, %both <shape=[8]>
    """
    check(f"%x: *{name}", body, np.array([3, 31, 33, 65, 257, -1, -255, np.iinfo(dtype).min + 1], dtype))


def test_a_gather_ignores_the_indices_of_dead_elements():
    body = """
        %i = iota : i32[128]
        %p = addptr %places, %i : *i32[128]
        %at = load %p : i32[128]
        %q = addptr %x, %at : *f32[128]
        %late = le %first, %i : i1[128]
        %v = load %q mask[%late] : f32[128]
        %r = addptr %out, %i : *f32[128]
        %m = lt %i, %n : i1[128]
        store %r, %v mask[%m] <shape=[128]>
    """
    x, places = np.arange(9, dtype=np.float32), np.arange(128, dtype=np.int32) % 9
    check("%x: *f32, %places: *i32, %out: *f32, %first: i32, %n: i32", body, x, places, x.repeat(15), 1, 100)


def test_a_load_under_an_else_whose_condition_is_loaded():
    @T.prim_func
    def kernel(x: T.Tensor((8,), "int32"), y: T.Tensor((8,), "int32"), out: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                found = 1
                if x[i] % 2:
                    found = 2
                elif i > 0:
                    found = y[i]
                out[i] = found

    x, out = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    bevel.compile(kernel)(x, x + 5, out)
    assert out.tolist() == [1, 2, 7, 2, 9, 2, 11, 2]
