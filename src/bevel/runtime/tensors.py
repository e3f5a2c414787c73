"""One description of a tensor, whether it comes from NumPy, from PyTorch or through DLPack."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow floats)
import numpy as np

from bevel.errors import BevelError, calling_line
from bevel.ir.types import Array, row_major_strides

# The attribute of a tensor whose view was made to be indexed beyond, so that only its allocation bounds it.
IS_A_BASE = "_bevel_is_a_base"


class View(NamedTuple):
    dtype: str  # as NumPy names it
    shape: tuple[int, ...]
    strides: tuple[float, ...]  # in elements; NumPy allows fractions of one


@functools.cache
def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_torch_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def view_of(value: Any) -> View | None:
    """None for what is not a dense NumPy array or PyTorch tensor."""
    if isinstance(value, np.ndarray):
        size = value.itemsize or 1
        return View(
            name_of(value.dtype), value.shape, tuple([x / size if x % size else x // size for x in value.strides])
        )
    try:
        return View(name_of(value.dtype), tuple(value.shape), value.stride())
    except (AttributeError, RuntimeError, TypeError):
        return None


def address_of(tensor: Any) -> int:
    return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr())


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_SIZED_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMED_CODES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)
_EXPORT_ERRORS = BufferError, RuntimeError, TypeError, ValueError


class Borrowed:
    """A DLPack tensor, with the methods of PyTorch's that a launch asks for. NumPy's importer has no bfloat16."""

    def __init__(self, producer: Any) -> None:
        self.capsule = producer.__dlpack__()  # left unconsumed, so that its own destructor frees the tensor
        open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        raw = _DLTensor.from_address(
            open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(self.capsule, b"dltensor")
        )
        name = _NAMED_CODES.get(raw.code) or f"{_SIZED_CODES.get(raw.code, 'opaque')}{raw.bits}"
        self.dtype = name if raw.lanes == 1 else f"{name}x{raw.lanes}"
        self.shape = tuple(raw.shape[: raw.rank])
        self._strides = tuple(raw.strides[: raw.rank]) if raw.strides else row_major_strides(self.shape)
        self._address = (raw.data or 0) + raw.byte_offset
        self.is_cpu, self.is_cuda = raw.device_type in _HOST_DEVICES, raw.device_type in _CUDA_DEVICES
        self.device = (
            "cpu" if self.is_cpu else f"{'cuda' if self.is_cuda else f'dlpack-{raw.device_type}'}:{raw.device_id}"
        )

    def data_ptr(self) -> int:
        return int(self._address)

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def as_array(self) -> Array:
        """Of one on the host. The array keeps it alive."""
        size = np.dtype(self.dtype).itemsize
        layout = {"shape": self.shape, "strides": tuple(size * x for x in self._strides), "typestr": f"|V{size}"}
        self.__array_interface__ = {**layout, "data": (self._address, False), "version": 3}
        return np.asarray(self).view(self.dtype)


def adopted(value: Any) -> Any:
    """The value as a launch takes it. Nothing is copied."""
    if isinstance(value, np.ndarray) or hasattr(value, "data_ptr") or not hasattr(value, "__dlpack__"):
        return value
    # Only the protocol's second form can say that a tensor is read-only, so NumPy assumes that of the first.
    with contextlib.suppress(*_EXPORT_ERRORS):
        array = np.from_dlpack(value)
        if array.flags.writeable or "versioned" in repr(array.base):
            return array
    try:
        borrowed = Borrowed(value)
    except _EXPORT_ERRORS as error:
        message = f"a {type(value).__name__} cannot be passed through DLPack: {error}"
        raise BevelError("bad-argument", message, calling_line(), "pass a dense tensor, or a copy") from None
    return borrowed.as_array() if borrowed.is_cpu and borrowed.dtype in np.sctypeDict else borrowed


def allocate_like(example: Any, shape: tuple[int, ...], dtype: str, default_device: str | None = None) -> Any:
    """A PyTorch tensor on the example's device, or a NumPy array. With no example, PyTorch's if it is loaded."""
    is_foreign_device = example is not None and not getattr(example, "is_cpu", True)
    if is_torch_tensor(example) or ("torch" in sys.modules and (example is None or is_foreign_device)):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=getattr(example, "device", default_device))
    return np.empty(shape, dtype)
