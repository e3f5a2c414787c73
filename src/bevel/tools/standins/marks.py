"""Where a script believes a tensor to be. Every tensor lives on the CPU, and one "on the GPU" has a marked storage.

A tensor with no mark may yet belong to the device, if PyTorch made it out of sight. So those that are surely on the
host have a mark of their own.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bevel.frontends.triton.ascend_mode import MODE
from bevel.tools.standins.internals import DisableTorchFunction
from bevel.tools.standins.triton_ascend import use_npu

GPU = torch.device("cuda", 0)
# True answers to `tensor.device`, which are known again by their identity when they come back as `device=`.
GPU_IN_TRUTH, PERHAPS_HOST = torch.device("cpu"), torch.device("cpu")
_MARK, _PINNED, _ON_HOST = "_stands_in_for_gpu", "_stands_in_for_pinned", "_is_surely_on_host"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _State(threading.local):
    """Where tensors are made that the stand-ins never see, and so cannot mark."""

    in_gpu_backward = False  # autograd's gradients; there a tensor with no mark counts as on the device
    in_gpu_call = False  # the temporaries of one of PyTorch's functions
    in_gpu_graph = False  # the tensors inside a compiled graph, or a CUDA graph


state = _State()
any_marked = False


class NpuDevice(str):
    """PyTorch has no such device without `torch_npu`, but it takes a string wherever it takes a device."""

    __class__ = torch.device  # for `isinstance`
    type = "npu"
    index = property(lambda self: int(self[4:]) if self[4:] else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return NpuDevice, (str(self),)

    def __enter__(self) -> NpuDevice:
        GPU.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        GPU.__exit__(*error)


NPU = NpuDevice("npu:0")
_named: set[str] = set()


def device_of_marked() -> Any:
    """A script that names both kinds of device is taken to be a GPU's."""
    return NPU if _named == {"npu"} else GPU


def names_gpu(device: object) -> bool:
    if isinstance(device, str):
        if (kind := device.partition(":")[0]) in ("cuda", "npu") and kind not in _named:
            _named.add(kind)
            if kind == "npu":
                MODE.keeps_to_cuda = False
                use_npu()
        return kind in _named
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def tensors_in(*values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], float):
            found += tensors_in(*value)
    return found


def unwatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with the stand-ins off."""
    with DisableTorchFunction():
        return function(*args, **kwargs)


def _holder(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # sparse and wrapped tensors have no storage
        inner = torch.func.debug_unwrap(tensor, recurse=False)
        return tensor if inner is tensor else _holder(inner)


def is_marked(tensor: Any) -> bool:
    with DisableTorchFunction():
        return getattr(_holder(tensor), _MARK, state.in_gpu_backward)


def is_surely_on_host(tensor: Any) -> bool:
    """Whether a GPU could not reach it: the script made it on the host, or from such tensors, and did not pin it."""
    with DisableTorchFunction():
        holder = _holder(tensor)
    return getattr(holder, _ON_HOST, False) and not hasattr(holder, _PINNED)


def true_device(tensor: Any) -> Any:
    with DisableTorchFunction():
        if type(tensor) not in _PLAIN or not tensor.is_cpu or getattr(_holder(tensor), _ON_HOST, False):
            return tensor.device
    return GPU_IN_TRUTH if is_marked(tensor) else PERHAPS_HOST


def any_on_gpu(tensors: list[Any]) -> bool:
    with DisableTorchFunction():
        return True in [getattr(_holder(tensor), _MARK, state.in_gpu_backward) for tensor in tensors]


def runs_on_gpu(tensors: list[Any]) -> bool:
    """Whether an operator with these arguments belongs to the device."""
    return state.in_gpu_call or state.in_gpu_graph or any_on_gpu(tensors)


@contextlib.contextmanager
def on_device(on_gpu: bool = True) -> Iterator[None]:
    """For a graph, all of whose operators belong to one place."""
    outer, state.in_gpu_graph = state.in_gpu_graph, on_gpu
    try:
        yield
    finally:
        state.in_gpu_graph = outer


def is_pinned(tensor: Any) -> bool:
    with DisableTorchFunction():
        return hasattr(_holder(tensor), _PINNED)


def pin(tensor: Any) -> Any:
    with DisableTorchFunction():
        setattr(_holder(tensor), _PINNED, True)
    return tensor


def tag_of_storage(storage: Any) -> str | None:
    """For `torch.save`."""
    return str(device_of_marked()) if getattr(storage, _MARK, False) else None


def restore_storage(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    global any_marked
    if not names_gpu(location):
        return None
    any_marked = True
    setattr(storage, _MARK, True)
    return storage


def mark(result: Any, on_gpu: bool = True, is_sure: bool = False) -> Any:
    global any_marked
    any_marked |= on_gpu
    if on_gpu and _named == {"cuda"}:
        MODE.keeps_to_cuda, MODE.uses_npu = True, False
    with DisableTorchFunction():
        for tensor in tensors_in(result):
            if tensor.is_cpu:
                is_on_host = is_sure and not (on_gpu or state.in_gpu_graph) and type(tensor) in _PLAIN
                vars(_holder(tensor)).update({_MARK: on_gpu, _ON_HOST: is_on_host})
    return result


def mark_on_host(result: Any, inputs: list[Any]) -> Any:
    """What is computed on the host is surely there, if all its inputs are."""
    if outputs := tensors_in(result):
        with DisableTorchFunction():
            if False not in [getattr(_holder(tensor), _ON_HOST, False) for tensor in inputs]:
                mark([tensor for tensor in outputs if not hasattr(_holder(tensor), _MARK)], False, is_sure=True)
    return result


def doubt(tensors: list[Any]) -> None:
    """These may have gone to the device unseen."""
    with DisableTorchFunction():
        for tensor in tensors:
            vars(_holder(tensor)).pop(_ON_HOST, None)


def inherit(result: Any, inputs: list[Any], on_gpu: bool = False) -> Any:
    """What is computed from a marked tensor is marked. A view of an input stays where that input is."""
    global any_marked
    any_marked |= on_gpu
    if outputs := tensors_in(result):
        with DisableTorchFunction():
            sources, by_default = [*map(_holder, inputs)], state.in_gpu_backward
            on_gpu |= True in [getattr(source, _MARK, by_default) for source in sources]
            for tensor in outputs if on_gpu or by_default else ():
                is_new = id(holder := _holder(tensor)) not in map(id, sources)
                if is_new and tensor.is_cpu and not getattr(holder, _ON_HOST, False):
                    setattr(holder, _MARK, on_gpu)
    return result
