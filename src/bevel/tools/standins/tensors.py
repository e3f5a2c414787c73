"""`device="cuda"` without a GPU: PyTorch's functions, as a script sees them.

A marked tensor tells the script that it is on `cuda:0`, and so does whatever is computed from it. Moving a tensor to
or from the device copies it, as it would on a GPU. PyTorch's own code is always told the truth.
"""

from __future__ import annotations

import functools
import pkgutil
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from bevel.driver.launch import Launcher
from bevel.frontends.triton.ascend_mode import MODE
from bevel.runtime.tensors import IS_A_BASE
from bevel.tools.standins import accumulation, autocast, capture, compiling, internals, marks, mixing
from bevel.tools.standins.internals import DisableTorchFunction, asked_by_torch, called_by_script, wrap
from bevel.tools.standins.marks import GPU, is_marked, mark, names_gpu, tensors_in

_Tensor = torch.Tensor
_ANSWERS: dict[object, Callable[[], object]] = {
    _Tensor.device.__get__: marks.device_of_marked,
    _Tensor.is_cuda.__get__: lambda: True,
    _Tensor.is_cpu.__get__: lambda: False,
    _Tensor.get_device: lambda: 0,
}
_is_autocast_enabled = torch.is_autocast_enabled  # before `autocast` wraps it
_MAY_NOT_COPY = (_Tensor.to, torch.as_tensor, torch.asarray)
# A tensor among their arguments stands for a number, unless it is the data.
_FACTORIES = {x for x in internals.device_constructors() if not re.search("sparse|nested", x.__name__)}
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray)
# `bevel check` hooks in here. The last one wraps each call: it gets what makes the call, and then that one's arguments.
watchers: list[Callable[..., Any]] = []


def _is_gpu(device: object) -> bool:
    return device is marks.GPU_IN_TRUTH or names_gpu(device)


def _is_sure(device: object) -> bool:
    return device is not marks.PERHAPS_HOST and called_by_script()


def _placed(result: Any, source: Any, device: object) -> Any:
    """The result of moving `source`. PyTorch saw no move, so it may not have copied."""
    if not isinstance(result, _Tensor) or not result.is_cpu:
        return result
    is_tensor, on_gpu = isinstance(source, _Tensor), _is_gpu(device)
    was_on_gpu = is_tensor and is_marked(source)
    result = _as_the_device_holds(result) if on_gpu else result
    if result is source and was_on_gpu != on_gpu:
        result = _call(_Tensor.clone, (result,), {}, on_gpu)
    elif on_gpu and not is_tensor:  # it may share the memory of an array
        result = result.detach().clone().requires_grad_(result.requires_grad)
    if was_on_gpu != on_gpu and result.grad_fn:
        result.grad_fn.register_prehook(functools.partial(_move_back, was_on_gpu))
    return mark(result, on_gpu, not on_gpu and _is_sure(device))


def _as_the_device_holds(tensor: Any) -> Any:
    """An A2 has no float64, so `torch_npu` gives float32 in its place."""
    is_a2 = marks.device_of_marked() is marks.NPU and not MODE.is_950
    return tensor.float() if is_a2 and tensor.dtype is torch.float64 else tensor


def _cast_unchecked(value: Any, dtype: Any) -> Any:
    """`torch_npu` casts a number that it writes into integers, where PyTorch would refuse one that does not fit."""
    if type(value) not in (int, float) or dtype.is_floating_point or dtype.is_complex:
        return value
    return torch.tensor(value, dtype=torch.float64 if type(value) is float or value >= 2**63 else None).to(dtype)


def _move_back(to_gpu: bool, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    marks.state.in_gpu_backward |= to_gpu
    with DisableTorchFunction():
        return tuple(gradient if gradient is None else mark(gradient.clone(), to_gpu) for gradient in gradients)


def _move(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`to`, `cuda`, `cpu` and `type_as`, which may name the device by position."""
    source, where = args[0], args[1] if len(args) > 1 else None
    if func is _Tensor.cuda or func is _Tensor.cpu:
        on_gpu = func is _Tensor.cuda and (marks.device_of_marked() is marks.NPU or names_gpu("cuda"))
        return _placed(source.to("cpu", memory_format=kwargs.get("memory_format")), source, GPU if on_gpu else "cpu")
    if isinstance(where, _Tensor):
        return _placed(_call(func, args, kwargs, is_marked(where)), source, _device_of(where))
    on_gpu = _is_gpu(where)
    result = _placed(_call(func, (source, "cpu" if on_gpu else where, *args[2:]), kwargs, on_gpu), source, where)
    return marks.pin(result) if kwargs.get("non_blocking") and not on_gpu and is_marked(source) else result


def _device_of(tensor: Any) -> Any:
    return GPU if is_marked(tensor) else marks.true_device(tensor)


def _parse_to(*args: Any, **kwargs: Any) -> Any:
    """For `Module.to`."""
    device, *rest = internals.parse_to(*map(_as_cuda, args), **{name: _as_cuda(x) for name, x in kwargs.items()})
    where = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    if isinstance(where, _Tensor):
        return _device_of(where), *rest
    return where if type(where) is torch.device else device, *rest


def _device(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) is torch.device:
        return args[0]
    if len(args) == 1 and type(args[0]) is int:
        return torch.device("cuda", args[0])
    args = (kwargs.pop("type"), *args) if "type" in kwargs else args
    if not (args and isinstance(args[0], str) and args[0].startswith("npu") and names_gpu(args[0])):
        return torch.device(*args, **kwargs)
    device = torch.device(_as_cuda(args[0]), *args[1:], **kwargs)
    return device if asked_by_torch() else marks.NpuDevice(str(device).replace("cuda", "npu"))


def _as_cuda(device: Any) -> Any:
    return device.replace("npu", "cuda") if isinstance(device, str) and names_gpu(device) else device


def _note_if_a_base(view: Any) -> Any:
    """A stride that is set to 0 by hand leaves that axis for a kernel to index, as gathers and scatters do."""
    if any(stride == 0 and extent > 1 for stride, extent in zip(view.stride(), view.shape)):
        setattr(view, IS_A_BASE, True)
    return view


def _pinned(tensor: Any) -> Any:
    if is_marked(tensor):
        raise RuntimeError("cannot pin a tensor on the device: only dense CPU tensors can be pinned")
    return marks.pin(tensor)


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], on_gpu: bool) -> Any:
    outer, marks.state.in_gpu_call = marks.state.in_gpu_call, on_gpu
    try:
        if on_gpu and _is_autocast_enabled("cpu"):
            with autocast.without_host_autocast():
                return func(*args, **kwargs)
        return func(*args, **kwargs)
    finally:
        marks.state.in_gpu_call = outer


def _dispatch(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.device:
        return _device(*args, **kwargs)
    if func is internals.parse_to:
        return _parse_to(*args, **kwargs)
    if func is _Tensor.as_strided or func is torch.as_strided:
        return _note_if_a_base(marks.inherit(func(*args, **kwargs), tensors_in(*args, *kwargs.values())))
    if func is _Tensor.type and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        return _placed(func(*args, **kwargs), args[0], marks.PERHAPS_HOST)
    if func is _Tensor.is_pinned:
        return marks.is_pinned(args[0])
    if func is _Tensor.pin_memory:
        return args[0] if marks.is_pinned(args[0]) else _pinned(_dispatch(_Tensor.clone, args[:1], {}))
    if kwargs.get("pin_memory"):
        return _pinned(_dispatch(func, args, {**kwargs, "pin_memory": False}))
    device = kwargs.get("device")
    by_position = func in (_Tensor.to, _Tensor.type_as) and len(args) > 1
    if func is _Tensor.cuda or func is _Tensor.cpu or (by_position and not isinstance(args[1], torch.dtype | None)):
        return _move(func, args, kwargs)
    if device is not None:
        on_gpu = _is_gpu(device)
        result = _call(func, args, {**kwargs, "device": "cpu"} if on_gpu else kwargs, on_gpu)
        if func in _MAY_NOT_COPY:
            return _placed(result, args[0] if args else None, device)
        return mark(result, on_gpu, not on_gpu and _is_sure(device))
    return _compute(func, args, kwargs)


def _takes_only_numbers(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    return func in _FACTORIES and kwargs.get("out") is None and not (func in _CONVERSIONS and isinstance(data, _Tensor))


def _stays_on_host(tensors: list[Any]) -> bool:
    """As `host.repeat(count)` does, for a count on the device."""
    first = tensors[0]
    return marks.is_surely_on_host(first) and first.dim() > 0 and not any(x.dim() for x in tensors if is_marked(x))


def _place_exceptions(func: Callable[..., Any], args: tuple[Any, ...], result: Any) -> None:
    """The results of a call on the device that are not on the device."""
    if func is torch.autograd.grad:
        for gradient, tensor in zip(result, args[1]):
            if isinstance(tensor, _Tensor) and not is_marked(tensor):
                mark(gradient, False)
    elif func is internals.pack_padded_sequence or func is internals.pad_packed_sequence:
        mark(result[1], False)


def _compute(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that names no device."""
    tensors = [] if _takes_only_numbers(func, args, kwargs) else tensors_in(*args, *kwargs.values())
    on_gpu = marks.any_marked and marks.any_on_gpu(tensors)
    if on_gpu and len(tensors) > 1:
        mixing.refuse_mixture(func, tensors)
        if _stays_on_host(tensors):
            return func(*args, **kwargs)
    if on_gpu and func is _Tensor.__setitem__ and marks.device_of_marked() is marks.NPU:
        args = *args[:2], _cast_unchecked(args[2], args[0].dtype)
    if on_gpu and func in accumulation.ADDITIONS and accumulation.has_number_to_keep(func, args, kwargs):
        return marks.inherit(accumulation.add_in_float32(func, args, kwargs), tensors)
    result = _call(func, args, kwargs, on_gpu)
    if on_gpu and (func is _Tensor.to or func is _Tensor.double):
        result = _as_the_device_holds(result)
    if on_gpu:
        _place_exceptions(func, args, marks.inherit(result, tensors))
    elif tensors or (func in _FACTORIES and called_by_script()):
        marks.mark_on_host(result, tensors)
    return marks.inherit(result, tensors) if marks.state.in_gpu_backward and not on_gpu else result


class StandInMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiling.traced(func, args, kwargs or {})
        if func in _ANSWERS:
            if is_marked(args[0]) and not asked_by_torch():
                return _ANSWERS[func]()
            return marks.true_device(args[0]) if func == _Tensor.device.__get__ else func(*args)
        if (recorder := capture.state.recorder) and func not in capture.DONE_AT_ONCE:
            return recorder.call(_dispatch, func, args, kwargs or {})
        if watchers:
            return watchers[-1](_dispatch, func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


def _watched_backward(original: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer, marks.state.in_gpu_backward = marks.state.in_gpu_backward, any(map(is_marked, tensors_in(roots)))
    try:
        with StandInMode():
            return original(roots, *args, **kwargs)
    finally:
        marks.state.in_gpu_backward = outer


def _start_watched(start: Callable[[Any], None], thread: Any) -> None:
    run = thread.run

    def run_watched() -> None:
        autocast.enter_thread()
        with StandInMode():
            run()

    thread.run = run_watched
    start(thread)


def _default_device(
    original: Callable[..., Any], context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """`torch.set_default_device` and `with torch.device(...)` fill in the device after our mode has had its turn."""
    kwargs = kwargs or {}
    if _is_gpu(context.device) and func in internals.device_constructors() and kwargs.get("device") is None:
        return _dispatch(func, args, {**kwargs, "device": GPU})
    return original(context, func, types, args, kwargs)


def _get_default_device(original: Callable[[], Any]) -> Any:
    return marks.device_of_marked() if not asked_by_torch() and is_marked(torch.empty(0)) else original()


def install() -> None:
    wrap(Launcher, "launch", marks.unwatched)
    internals.wrap_private("engine_run_backward", _watched_backward)
    wrap(threading.Thread, "start", _start_watched)
    wrap(internals.DeviceContext, "__torch_function__", _default_device)
    torch.serialization.register_package(0, marks.tag_of_storage, marks.restore_storage)  # ahead of the CPU's
    wrap(torch, "get_default_device", _get_default_device)
    _Tensor.record_stream = lambda tensor, stream: None
    StandInMode().__enter__()


def step_aside(owner: str, function: str) -> None:
    """For a function that must see tensors as they are, or that reads many properties and needs no stand-in."""
    wrap(pkgutil.resolve_name(owner), function, marks.unwatched)
