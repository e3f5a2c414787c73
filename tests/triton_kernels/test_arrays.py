import collections
import ctypes
import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

import bevel


class Foreign:
    """Knows only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OldForeign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = lambda stream=None: tensor.__dlpack__(), tensor.__dlpack_device__


@triton.jit
def add_to(out, x, by, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at).to(tl.float32) + tl.load(x + at).to(tl.float32) * by)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_numpy_arrays_are_used_in_place(dtype):
    whole, x = np.ones(32, dtype), read_only(np.arange(8).astype(dtype))
    add_to[lambda named: (named["x"].size // 4,)](whole[16:], x=x, by=np.float32(2), BLOCK=4)
    assert whole.astype(int).tolist() == [1] * 16 + [*range(1, 16, 2)] + [1] * 8


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dlpack_tensors_are_used_in_place(wrap, dtype):
    out, x = torch.ones(8, dtype=dtype), torch.arange(8, dtype=dtype)
    compiled = add_to[(2,)](wrap(out), wrap(x), 2.0, 4)
    compiled[(2, 1, 1)](wrap(out), x, 1.0, 4)
    assert torch.equal(out, 1 + 3 * x)


@triton.jit
def copy_pair(pair):
    tl.store(pair.out, tl.load(pair.x))


def test_a_tuple_may_hold_them():
    pair = collections.namedtuple("Pair", "out x")(np.zeros(1), Foreign(np.ones(1)))
    copy_pair[(1,)](pair)
    assert pair.out[0] == 1


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign])
@pytest.mark.parametrize("option, start", [("restore_value", 5), ("reset_to_zero", 0)])
def test_an_autotuner_puts_them_back(wrap, option, start):
    configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
    tuned, out = triton.autotune(configs, [], **{option: ["out"]})(add_to), np.full(8, 5, np.float32)
    tuned[lambda named: (8 // named["BLOCK"],)](wrap(out), np.ones(8, np.float32), 2.0)
    assert out.tolist() == [start + 2] * 8


class OnAnotherDevice(OldForeign):
    def __init__(self, tensor):
        def export(stream=None):
            opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule := tensor.__dlpack__(), b"dltensor")
            ctypes.c_int32.from_address(address + 8).value = 2
            return capsule

        self.__dlpack__, self.__dlpack_device__ = export, lambda: (2, 0)


@pytest.mark.parametrize(
    "out, problem",
    [
        (read_only(np.zeros(4, np.float32)), "`out` is read-only, but the kernel writes it"),
        (Foreign(read_only(np.zeros(4, np.float32))), "`out` is read-only, but the kernel writes it"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "`out` is not aligned"),
        (np.zeros(4, np.complex64), "`out` has the dtype complex64"),
        (np.zeros(4, ">f4"), "`out` has the dtype >f4"),
        (OnAnotherDevice(np.zeros(4, np.float32)), "`out` is on the device `cuda:0`"),
        (Foreign(torch.zeros(4, requires_grad=True)), "cannot be passed through DLPack"),
    ],
)
def test_what_cannot_be_used_is_refused_at_the_launch(out, problem):
    with pytest.raises(bevel.BevelError, match=problem) as refusal:
        add_to[(1,)](out, np.ones(4, np.float32), 2.0, 4)
    assert refusal.value.location.file == __file__


def test_tritons_private_parts_are_where_they_were():
    assert triton.runtime.driver.active
    assert "create_function_from_signature(self.signature, self.params, backend)" in inspect.getsource(
        triton.JITFunction.create_binder
    )
    writer = inspect.getsource(triton.runtime.jit.create_function_from_signature.args[0])
    assert "\n    specialization = [{" in writer and "exec(func_body, func_namespace)" in writer, "see `_binder`"
    for hook in ("pre_hook", "post_hook"):
        assert f"self.{hook} = _{hook}" in inspect.getsource(Autotuner), "see `_own_hook`"
