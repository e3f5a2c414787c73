"""The marks that a debugger needs, in a function that may have a breakpoint. All other kernels get none."""

from __future__ import annotations

import ast
import contextlib
import math
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from bevel.driver.debug import marks, settings
from bevel.driver.debug.marks import MARK, Moment, Shown, Site
from bevel.errors import BevelError
from bevel.frontends.tile.tracer.scope import UNBOUND, Lost, Maybe, Scope, mentions_of
from bevel.frontends.tile.values.bounds import Parameter
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer, Element, Slice, Variable
from bevel.frontends.tile.values.scalars import Scalar
from bevel.frontends.tile.values.tracing import Device, Trace
from bevel.ir.nodes import Const, Value
from bevel.ir.rewrite import OnDemand, leaves
from bevel.ir.types import Array

# A kernel's earlier statements need marks before it is known to call one of these.
_macros_that_stop: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def _may_stop(function: FunctionType) -> bool:
    return "breakpoint" in mentions_of(function.__code__).names


def note_macro(function: FunctionType) -> None:
    if _may_stop(function):
        _macros_that_stop.add(function)


class Marker:
    """For one call of a kernel function or a macro."""

    def __init__(self, function: FunctionType, scope: Scope, trace: Trace) -> None:
        self.function, self.scope, self.trace, self.is_entry = function, scope, trace, True
        self.outside: dict[str, Any] = {}  # the names before the parallel loop that is open
        self.settled: dict[str, Any] = {}
        trace.is_marked |= bool(_macros_that_stop or _may_stop(function) or settings.lines())

    def before(self, node: ast.stmt) -> bool:
        """Returns whether the statement is `breakpoint()`, and so has been dealt with."""
        if not (kernel := self.trace.device):
            return False
        stops = marks.is_breakpoint(node) and self.scope.peek("breakpoint") is UNBOUND
        self.emit(kernel, lambda names: marks.site_before(node, self.function, 0, names, stops))
        return stops

    def after(self, loop: ast.stmt | None = None) -> None:
        """A block has ended. If it is the body of a loop, that goes back to its first line."""
        if self.trace.is_marked and (kernel := self.trace.device):
            self.emit(kernel, lambda names: Site(self.function, loop.lineno if loop else None, names))

    def settle(self) -> None:
        """After a `with`, whose values may belong to another core. They were marked at its end."""
        self.settled = dict(self.scope)

    def emit(self, kernel: Device, make_site: Callable[[dict[str, Shown]], Site | None]) -> None:
        self.settled = {name: x for name, x in self.settled.items() if self.scope.get(name, UNBOUND) is x}
        held = {name: x for name, x in self.scope.items() if name in self.scope.locals and name not in self.settled}
        if kernel.parallel_depth:  # the loop must not come to depend on a thread's values because of its marks
            held = {name: x for name, x in held.items() if self.outside.get(name, UNBOUND) is not x}
        else:
            self.outside = held
        operands, names = _Operands(kernel), {}
        for name, value in held.items():
            with contextlib.suppress(BevelError):  # it is out of scope
                names[name] = operands.shown(value)
        if site := make_site(names):
            site.is_entry, self.is_entry = self.is_entry, False
            kernel.b.emit(MARK, operands.placed, {"site": site})


class _Evaluation(OnDemand[Array]):
    def __init__(self, positions: dict[Value, int], moment: Moment) -> None:
        super().__init__()
        self.memo, self.moment = {value: moment.operands[k] for value, k in positions.items()}, moment

    def compute(self, value: Value) -> Array:
        if value.op and value.op.kind.meaning:
            return np.asarray(value.op.kind.meaning(value.op, *(self.memo[x] for x in value.op.args)))
        return value.array if isinstance(value, Const) else self.moment.argument(value)


class _Operands:
    """Of one mark. A floating expression is worked out when it is shown, so the kernel gains no op and no parameter."""

    def __init__(self, kernel: Device) -> None:
        self.kernel, self.placed, self.positions = kernel, list[Value](), dict[Value, int]()

    def array(self, value: Value) -> Callable[[Moment], Array]:
        visible = self.kernel.visible
        for leaf in leaves(value, lambda op: op.is_pure and op.kind.meaning and op.args and op.result not in visible):
            if not isinstance(leaf, Const | Parameter) and leaf not in self.positions:
                self.placed.append(self.kernel[leaf])
                self.positions[leaf] = len(self.placed) - 1
        positions = self.positions
        return lambda moment: _Evaluation(positions, moment)[value]

    def shown(self, value: Any, depth: int = 3) -> Shown:
        if isinstance(value, Lost):
            value.read()
        if isinstance(value, Maybe):
            return self.shown(value.value, depth)
        if isinstance(value, Scalar) and not value.dtype.is_opaque:
            array = self.array(value.value)
            if value.dtype.ir.is_pointer:
                return lambda moment: moment.pointers(array(moment), np.dtype(np.uint8))
            return lambda moment: marks.numbers(array(moment), value.dtype.is_unsigned)
        if isinstance(value, Buffer):
            return self.buffer(value)
        if isinstance(value, Element | Slice):
            return self.part(value)
        if depth and type(value) in (list, tuple):
            items, make = [self.shown(x, depth - 1) for x in value], type(value)
            return lambda moment: make(item(moment) for item in items)
        if depth and type(value) is dict:
            entries = {key: self.shown(x, depth - 1) for key, x in value.items()}
            return lambda moment: {key: entry(moment) for key, entry in entries.items()}
        return lambda moment: value

    def buffer(self, buffer: Buffer) -> Shown:
        storage, type, own_shape = self.array(buffer.storage), buffer.dtype, buffer.storage.shape
        shape, strides = self.shown(tuple(buffer.limits)), self.shown(tuple(buffer.strides))

        def tensor(moment: Moment) -> object:
            try:
                extents, steps = shape(moment), strides(moment)
            except KeyError:  # the launch is given only the sizes that it uses
                return moment.pointers(storage(moment), type.numpy)
            return marks.numbers(moment.tensor(int(storage(moment)), extents, steps, type.numpy))

        def on_chip(moment: Moment) -> object:
            """Where each thread has its own, they lie along one more axis."""
            array, extents = storage(moment), shape(moment)
            if array.shape == own_shape and array.nbytes == math.prod(extents) * type.bytes:
                array = array.reshape(-1).view(type.numpy).reshape(extents)
            return marks.numbers(array, type.is_unsigned)

        return tensor if buffer.space == GLOBAL else on_chip

    def part(self, place: Element | Slice) -> Shown:
        whole = self.buffer(place.buffer)
        starts = self.shown(place.starts if isinstance(place, Slice) else place.indices)
        extents, axes = (self.shown(place.extents), place.axes) if isinstance(place, Slice) else (starts, [])

        def show(moment: Moment) -> object:
            array, spans = whole(moment), enumerate(zip(starts(moment), extents(moment)))
            try:
                return marks.numbers(array[(*(slice(at, at + n) if k in axes else at for k, (at, n) in spans), ...)])
            except (IndexError, TypeError, AttributeError):  # it is past the edge, or there is only one element
                return array if isinstance(place, Variable) else place

        return show
