"""NVML, which libraries ask so as not to start CUDA. Every copy of its bindings loads it with ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from bevel.frontends.triton import device
from bevel.frontends.triton.ascend_mode import MODE
from bevel.tools.standins.internals import asked_by_torch, wrap

_SUCCESS, _INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE = 0, 2, 3, 6, 7
_HANDLE, _UUID = 1, f"GPU-{device.UUID}"
_ERROR_TEXT = ctypes.create_string_buffer(b"the stand-in GPU does not answer this")


def _callback(function: Callable[..., int], *types: Any) -> Any:
    return ctypes.CFUNCTYPE(c_int, *types)(function)


def _numbers(*values: int, leading: tuple[Any, ...] = (c_void_p,)) -> Any:
    """A function that writes each value through a pointer of its own."""

    def answer(*args: Any) -> int:
        for pointer, value in zip(args[len(leading) :], values):
            pointer[0] = value
        return _SUCCESS

    return _callback(answer, *leading, *[POINTER(c_uint)] * len(values))


def _text(text: str, leading: tuple[Any, ...] = (c_void_p,)) -> Any:
    def answer(*args: Any) -> int:
        *_, buffer, size = args
        if size <= len(text):
            return _INSUFFICIENT_SIZE
        ctypes.memmove(buffer, text.encode(), len(text) + 1)
        return _SUCCESS

    return _callback(answer, *leading, c_void_p, c_uint)


def _fields(*values: int | None) -> Any:
    """A function that fills a structure, in words of 64 bits. None is the caller's own."""

    def answer(handle: int, words: Any) -> int:
        for k, value in enumerate(values):
            words[k] = words[k] if value is None else value
        return _SUCCESS

    return _callback(answer, c_void_p, POINTER(c_uint64))


def _finder(kind: Any, own: object, failure: int) -> Any:
    def answer(key: object, handle: Any) -> int:
        if key != own:
            return failure
        handle[0] = _HANDLE
        return _SUCCESS

    return _callback(answer, kind, POINTER(c_void_p))


def _no_processes(handle: int, count: Any) -> int:
    count[0] = 0
    return _SUCCESS


@functools.cache  # which keeps the callbacks alive
def _functions() -> dict[str, Any]:
    """By name, without `nvml`. A name with no version serves all versions."""
    memory = device.memory_bytes()
    return {
        **dict.fromkeys(("Init", "InitWithFlags", "Shutdown"), _callback(lambda: _SUCCESS)),
        "ErrorString": ctypes.CFUNCTYPE(c_void_p)(lambda: ctypes.addressof(_ERROR_TEXT)),
        "SystemGetDriverVersion": _text("580.0.0", leading=()),
        "SystemGetCudaDriverVersion": _numbers(13_000, leading=()),
        "DeviceGetCount": _numbers(1, leading=()),
        "DeviceGetHandleByIndex": _finder(c_uint, 0, _INVALID_ARGUMENT),
        "DeviceGetHandleByUUID": _finder(c_char_p, _UUID.encode(), _NOT_FOUND),
        "DeviceGetIndex": _numbers(0),
        "DeviceGetName": _text(device.NAME),
        "DeviceGetUUID": _text(_UUID),
        "DeviceGetCudaComputeCapability": _numbers(*divmod(device.card().capability, 10)),
        "DeviceGetMemoryInfo": _fields(memory, memory, 0),  # total, free, used
        "DeviceGetMemoryInfo_v2": _fields(None, memory, 0, memory, 0),  # version, total, reserved, free, used
        "DeviceGetUtilizationRates": _fields(0),
        "DeviceGetComputeRunningProcesses": _callback(_no_processes, c_void_p, POINTER(c_uint)),
        "": _callback(lambda: _NOT_SUPPORTED),
    }


class _Library(ctypes.CDLL):
    def __getitem__(self, name: str) -> Any:
        if not name.startswith("nvml"):
            raise AttributeError(name)
        known, stem = _functions(), name.removeprefix("nvml")
        callback = known.get(stem) or known.get(stem.partition("_v")[0]) or known[""]
        return self._FuncPtr(ctypes.cast(callback, c_void_p).value or 0)  # untyped, as a library's functions are


def _load(original: Callable[..., None], library: Any, /, name: Any, *args: Any, **kwargs: Any) -> None:
    is_nvml = isinstance(name, str | bytes | os.PathLike) and "libnvidia-ml.so" in os.fsdecode(name)
    if is_nvml and not (asked_by_torch() or MODE.uses_npu):
        library.__class__, name = _Library, None
    original(library, name, *args, **kwargs)


def install() -> None:
    wrap(ctypes.CDLL, "__init__", _load)
