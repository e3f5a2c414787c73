"""What a trace has read from outside the kernel. It serves another launch only while all of that is unchanged."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Set
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from bevel.frontends.pypto.tracer.sources import LIBRARIES

# Their results follow from their arguments.
_PURE = {"bevel", "builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "collections"}
_PURE |= {"dataclasses", "copy", "numpy", "ml_dtypes"}
_ATOMS = (int, float, str, bytes, enum.Enum, np.generic, np.dtype, range, type(None))
_DEEPEST = 8


def _module_of(x: Any) -> str:
    owner = getattr(x, "__self__", None)
    holder = type(x if owner is None else owner) if getattr(x, "__module__", None) is None else x
    return str(holder.__module__)


def _contents(x: Any, depth: int = 0) -> object:
    """Equal for two moments only if the object is the same at both. What cannot be seen into is never equal."""

    def each(items: Any) -> list[object]:
        return [_contents(item, depth + 1) for item in items]

    if isinstance(x, _ATOMS):
        return type(x), repr(x)
    if isinstance(x, ModuleType | BuiltinFunctionType) or type(x) is object:
        return x  # a module's attributes are noted as they are read
    if type(x).__module__.startswith("bevel."):
        return [x]
    if depth > _DEEPEST:
        return object()
    if isinstance(x, FunctionType):
        return x, each([x.__defaults__, x.__kwdefaults__, vars(x)])
    if isinstance(x, MethodType):
        return each([x.__func__, x.__self__])
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, Mapping):
        return each(x), each(x.values())
    if isinstance(x, tuple | list | deque | Set):
        return type(x), each(x)
    if isinstance(x, type):
        own = (y for y in x.__mro__ if y.__module__.partition(".")[0] not in LIBRARIES)
        return x, each({name: z for name, z in vars(y).items() if not name.startswith("_")} for y in own)
    if isinstance(x, staticmethod | classmethod):
        return each([x.__func__])
    return each([type(x), vars(x)]) if hasattr(x, "__dict__") and not callable(x) else object()


def _is_plain(x: Any) -> bool:
    return isinstance(x, type) and (dataclasses.is_dataclass(x) or issubclass(x, tuple | enum.Enum))


class Outside:
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], object], object]] = {}
        self._is_opaque = False

    def read(self, key: Hashable, fetch: Callable[[], object]) -> Any:
        found = fetch()
        if key not in self._reads:
            self._reads[key] = fetch, _contents(found)
        return found

    def call(self, function: object) -> None:
        """Of one that is not traced, and so could read anything."""
        module = _module_of(function)
        is_pure = module.partition(".")[0] in _PURE and not module.startswith("numpy.random")
        self._is_opaque |= not (is_pure or _is_plain(function) or type(function).__module__.startswith("bevel."))

    @property
    def is_unchanged(self) -> bool:
        return not self._is_opaque and all(_contents(fetch()) == seen for fetch, seen in self._reads.values())
