"""What is the same each time that an op of a kernel runs, worked out when it is first needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.targets.ascend.instructions import decoded
from bevel.targets.ascend.simulator.translation import Function, as_function, native, translated, values_shared
from bevel.targets.ascend.simulator.vector_functions import Compiled

K = TypeVar("K")
V = TypeVar("V")


class Lazy(dict[K, V]):
    def __init__(self, make: Callable[[K], V]) -> None:
        self.make = make

    def __missing__(self, key: K) -> V:
        return self.setdefault(key, self.make(key))


class _Lasting:
    """What all the launches of a kernel share."""

    def __init__(self, kernel: Kernel) -> None:
        shared = values_shared(kernel)
        used = shared.union(*(op.operands for op in kernel.body.walk()))
        self.constants: dict[Value, Any] = {x: native(x, x.array) for x in used if isinstance(x, Const)}
        self.instructions, self.functions, self.arithmetic = Lazy(decoded), Lazy(Compiled), Lazy(as_function)
        self.regions = Lazy[type, Lazy[Region, Function]](lambda unit: Lazy(lambda x: translated(x, unit, shared)))


_lasting = weakref.WeakKeyDictionary[Kernel, _Lasting]()


class Plan:
    """For one launch, on this class of scalar unit."""

    def __init__(self, kernel: Kernel, unit: type) -> None:
        lasting = _lasting.get(kernel) or _lasting.setdefault(kernel, _Lasting(kernel))
        self.kernel, self.regions = kernel, lasting.regions[unit]
        self.instructions, self.functions, self.arithmetic = lasting.instructions, lasting.functions, lasting.arithmetic
        self.constants = lasting.constants
        self.arguments: dict[Op, Sequence[Any]] = {}  # what the loads of them give
