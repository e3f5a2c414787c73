"""NumPy arrays and DLPack tensors as the arguments of a Triton kernel. Nothing is copied.

Triton knows only what has `data_ptr`. tests/triton_kernels/test_arrays.py tests what these patches of it rely on.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from bevel.analysis.footprints import whole_footprint
from bevel.runtime import tensors
from bevel.runtime.arguments import check_array, refuse
from bevel.runtime.program import Source

PLAIN: set[type] = set()  # the types of argument that have been seen to need nothing from here
_GUARDED = r"""    try: \1
    except _bevel_error: specialization = None
    if specialization is None: return _bevel_arrays(params, options)"""


def _is_foreign(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "__dlpack__") and not hasattr(value, "data_ptr"))


class _Described:
    """All that Triton asks of a tensor, to choose a kernel."""

    def __init__(self, name: str, value: Any) -> None:
        self.given, self.tensor = value, tensors.adopted(value)
        self.dtype = tensors.name_of(self.tensor.dtype)
        if self.dtype not in importlib.import_module("triton._utils").type_canonicalisation_dict:
            raise refuse(name, f"has the dtype {self.dtype}, which Triton lacks", "convert it with `astype`")

    def data_ptr(self) -> int:
        return tensors.address_of(self.tensor)


def _described(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_described(name, item) for item in value])
    if isinstance(value, np.generic):
        return value.item()
    return _Described(name, value) if _is_foreign(value) else value


def _given(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_given, value))
    return value.given if isinstance(value, _Described) else value


def _binder(own: Callable[..., Any], signature: Any, params: Sequence[Any], backend: Any) -> Any:
    """Triton writes a function that binds a launch's arguments. It gets a `try`: a wrapper would cost 0.5 us."""
    if not type(backend).__module__.startswith("bevel."):
        return own(signature, params, backend)
    unchanged = functools.cache(lambda: own(signature, params, backend))

    def bind_arrays(named: dict[str, Any], options: dict[str, Any]) -> Any:
        """The grid's function, the hooks and the launcher are still given the caller's own objects."""
        call = signature.bind_partial()
        call.arguments = {name: _described(name, x) for name, x in named.items()}
        bound, *rest = unchanged()(*call.args, **call.kwargs, **options)
        return {name: _given(x) for name, x in bound.items()}, *rest

    def define(text: str, scope: dict[str, Any]) -> None:
        scope.update(__name__=__name__, _bevel_arrays=bind_arrays, _bevel_error=TypeError)
        exec(re.sub(r"(?m)^    (specialization = .*)", _GUARDED, text), scope)

    return FunctionType(own.__code__, {**own.__globals__, "exec": define})(signature, params, backend)


class _Resettable(NamedTuple):
    """An array, with the methods that `reset_to_zero` and `restore_value` call."""

    name: str
    array: Any

    def zero_(self) -> None:
        self.copy_(0)

    def clone(self) -> Any:
        return self.array.copy()

    def copy_(self, values: Any) -> None:
        if not self.array.flags.writeable:
            raise refuse(self.name, "is read-only, but the autotuner resets it", "pass a copy")
        self.array[...] = values


def _resettable(name: str, value: Any) -> Any:
    if not _is_foreign(value):
        return value
    if isinstance(array := tensors.adopted(value), np.ndarray):
        return _Resettable(name, array)
    if not array.is_cuda:
        raise refuse(name, f"is on the device `{array.device}`, which Bevel cannot reach", "move it to the CPU")
    return importlib.import_module("torch").from_dlpack(value)


def _own_hook(kind: str) -> property:
    """A property of the class, since an autotuner may be running already when Bevel's driver is made."""

    def get(tuner: Any) -> Any:
        hook = vars(tuner)[kind]
        if getattr(hook, "__name__", "") != f"_{kind}" or getattr(tuner, f"user_defined_{kind}"):
            return hook
        changed = {*tuner.reset_to_zero, *tuner.restore_value}
        return lambda named, *args, **kwargs: hook(
            {name: _resettable(name, x) if name in changed else x for name, x in named.items()}, *args, **kwargs
        )

    return property(get, lambda tuner, hook: vars(tuner).update({kind: hook}))


@functools.cache
def install() -> None:
    jit: Any = importlib.import_module("triton.runtime.jit")
    jit.create_function_from_signature = functools.partial(_binder, jit.create_function_from_signature)
    for kind in ("pre_hook", "post_hook"):
        setattr(importlib.import_module("triton.runtime.autotuner").Autotuner, kind, _own_hook(kind))


def for_launch(source: Source, names: Sequence[str], args: Sequence[Any]) -> list[Any]:
    """The run-time arguments as the driver takes them."""
    taken = list(args)
    for position, value in enumerate(args):
        if not _is_foreign(value):
            PLAIN.add(type(value))
        else:
            taken[position] = array = tensors.adopted(value)
            if isinstance(array, np.ndarray):
                check_array(names[position], array, not array.flags.writeable and position in _written(source))
    return taken


@functools.lru_cache(256)
def _written(source: Source) -> set[int]:
    stores = whole_footprint(source.kernel).stores
    return {position for position, param in enumerate(source.kernel.params) if param in stores}
