"""`torch.compile`, whose tensors carry no marks. A graph is on the device if an input is, or if it names the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bevel.tools.standins import internals, marks
from bevel.tools.standins.internals import is_part_of_torch, wrap
from bevel.tools.standins.marks import GPU, names_gpu, tensors_in

_PLACE = "_is_on_stand_in_gpu"  # a property of tensors, for guards to read
_NAMES_GPU = "_names_stand_in_gpu"  # set on a graph that makes a tensor on the device, or moves one there


def _tracer() -> Any:
    return getattr(internals.tls, "current_tx", None)


def _note_gpu() -> bool:
    """This is run during the trace, and is not traced itself."""
    setattr(_tracer().output, _NAMES_GPU, True)
    return True


def traced(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of one of PyTorch's functions, as the graph gets it: with everything on the CPU."""
    if func is torch.Tensor.cuda:
        _note_gpu()
        return args[0].clone()
    if func is torch.Tensor.unflatten:  # the method calls `super()`, which cannot be traced from inside a mode
        return torch.unflatten(*args, **kwargs)
    if func is torch.Tensor.to and len(args) > 1 and names_gpu(args[1]):
        _note_gpu()
        args = (args[0], "cpu", *args[2:])
    if names_gpu(kwargs.get("device")):
        _note_gpu()
        kwargs = {**kwargs, "device": "cpu"}
    return func(*args, **kwargs)


def _compile_graph(original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Autocast makes different graphs for the host and the device, and PyTorch's caches must not mix them up.
    is_named = hasattr(graph, _NAMES_GPU)
    on_gpu = is_named or marks.any_on_gpu([each.example for each in graph.graphargs if each.is_tensor])
    with torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + " stand-in GPU" * on_gpu):
        compiled = original(graph, *args, **kwargs)

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        tensors = tensors_in(*inputs)
        if on_gpu := is_named or marks.any_on_gpu(tensors):  # there a move may give back the tensor itself
            marks.doubt(tensors)
        with marks.on_device(on_gpu):
            return marks.inherit(compiled(*inputs), tensors, is_named)

    return run


def _guarded_place(graph_inputs: list[Any]) -> bool:
    """Whether one of these is on the device. The function is traced again if that changes."""
    tensors = [each for each in graph_inputs if each.is_tensor and each.source]
    for each in tensors:
        place = internals.AttrSource(each.source, _PLACE)
        internals.install_guard(place.make_guard(internals.GuardBuilder.CONSTANT_MATCH))
    return marks.any_on_gpu([each.example for each in tensors])


def _is_on_gpu(graph: Any) -> bool:
    return hasattr(graph, _NAMES_GPU) or _guarded_place(graph.graphargs)


def traces_gpu_graph() -> bool:
    if internals.TracingContext.try_get() is None:
        return False
    return (tracer := _tracer()) is None or _is_on_gpu(tracer.output)


def _answer(on_gpu: object, original: Callable[..., Any], variable: Any, tracer: Any) -> Any:
    """What a traced script learns about a tensor's place."""
    own = variable.as_proxy().node.meta.get("grapharg")
    if not is_part_of_torch(tracer.f_globals) and (_guarded_place([own]) if own else _is_on_gpu(tracer.output)):
        return internals.ConstantVariable.create(on_gpu)
    return original(variable, tracer)


def install() -> None:
    internals.wrap_private("call_user_compiler", _compile_graph)
    torch.compiler.assume_constant_result(_note_gpu)
    setattr(torch.Tensor, _PLACE, property(marks.is_marked))
    internals.TensorVariable.method_attr_is_cpu = lambda variable, tracer: None  # which leaves it to the general lookup
    for name, on_gpu in (("device", GPU), ("is_cuda", True), ("is_cpu", False)):
        wrap(internals.TensorVariable, f"method_attr_{name}", functools.partial(_answer, on_gpu))
