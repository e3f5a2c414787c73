"""Operators written in Python through `torch.library`. A kernel registered for the device gets the marked tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bevel.tools.standins import capture, internals, marks
from bevel.tools.standins.dispatcher import AFTER_SELECT, Key, key_of_kernel, operator_named
from bevel.tools.standins.internals import asked_by_torch, wrap
from bevel.tools.standins.tensors import StandInMode

Kernel = Callable[..., Any]

_DEVICES = "CUDA", "PrivateUse1"  # the second is the NPU's
_MAY_MEET_A_GPU = (*_DEVICES, "AutocastCUDA", "", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _watched(kernel: Kernel) -> Kernel:
    """PyTorch turns the stand-ins off while it runs an operator."""

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        with StandInMode():
            return kernel(*args, **kwargs)

    return run


def _route(library: Any, name: str, on_gpu: Kernel, wants_keys: bool) -> None:
    """Step in at the dispatcher's last stop before the CPU's kernel. Built-in factories need that stop themselves."""
    known = operator_named(library.ns, name)
    if library.ns == "aten" and known and "pin_memory" in str(internals.schema_of(known)):
        return

    def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys & AFTER_SELECT
        backend, tensors = keys.highestPriorityTypeId(), marks.tensors_in(*args, *kwargs.values())
        if not tensors or (backend == Key.CPU and any(map(marks.is_marked, tensors))):
            return marks.inherit(on_gpu(*[keys] * wants_keys, *args, **kwargs), tensors)
        operator = operator_named(library.ns, name)
        if (key := key_of_kernel(operator, backend)) is None:  # on which a keyed call would crash
            return marks.unwatched(operator.redispatch, keys, *args, **kwargs)
        return marks.unwatched(internals.keyed_call_of(operator), key, *args, **kwargs)  # it takes numbers for tensors

    internals.raw_impl_of(library)(name, "BackendSelect", select, True)
    own = (Key.AutogradCPU, Key.Autograd, Key.CPU)
    if known and key_of_kernel(known, *own) == Key.CompositeImplicitAutograd:
        internals.raw_impl_of(library)(name, "AutogradCPU", select, True)  # or autograd would decompose it first


def _register(original: Kernel, library: Any, op_name: Any, fn: Kernel, dispatch_key: str = "", **options: Any) -> None:
    key = dispatch_key or library.dispatch_key
    is_builtin = library.ns in ("aten", "prims") and asked_by_torch()
    if key not in _MAY_MEET_A_GPU or is_builtin or fn is torch.library.fallthrough_kernel or not callable(fn):
        original(library, op_name, fn, dispatch_key, **options)
        return
    original(library, op_name, _watched(fn), dispatch_key, **options)
    name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
    if library.ns != "aten" and key != "AutocastCUDA":
        capture.python_operators.add(f"{library.ns}::{name.partition('.')[0]}")
    if key in _DEVICES:
        _route(library, name, _watched(fn), options.get("with_keyset", False))


def install() -> None:
    wrap(torch.library.Library, "impl", _register)
