"""`pl.vector_function`: a piece of work for the vector pipe, whose registers die with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from bevel.frontends.pypto.calls import outside_functions
from bevel.frontends.pypto.structure import Struct, make_tuple
from bevel.frontends.pypto.tensors import GlobalTensor
from bevel.frontends.pypto.tiles import Tile, TileGroup, holding
from bevel.frontends.pypto.tracer.statements import Function, traceable
from bevel.frontends.pypto.tracer.tracing import TRACE, fault, unsupported
from bevel.ir.nodes import OpDef, Region, Value
from bevel.ir.types import I32, Type
from bevel.targets.ascend.ops import SERIAL_FUNCTION
from bevel.targets.ascend.scripting.arguments import refusal


def run_on_vector_pipe(
    label: str, tiles: Sequence[Tile], body: Callable[[], object], kind_of: Callable[[Region], OpDef] | None = None
) -> None:
    trace = outside_functions(label)
    if trace.core != "vector":
        raise fault("wrong-core", f"`{label}` belongs in `pl.section_vector`", "a cube core has no vector pipe")
    outer, loc = trace.iterations, trace.loc

    def inside(unit: Value) -> None:
        trace.unit, trace.iterations = unit, []
        body()
        trace.unit, trace.iterations = None, outer

    with holding("V", *tiles):
        before, region = dict(trace.state), trace.b.region([Type(I32)], inside, is_loop=True)
        trace.at(loc)
        trace.state = before
        trace.b.emit(kind_of(region) if kind_of else SERIAL_FUNCTION, (), {"label": label}, regions=[region])


class VectorFunction:
    def __init__(self, function: object) -> None:
        self.function: Function = traceable("pl.vector_function", function)
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __call__(self, *args: Any, **named: Any) -> Any:
        name, tiles = self.function.__name__, list[Tile]()
        if (trace := TRACE.get()) and trace.unit:
            return self.function(*args, **named)
        outside_functions(name)

        def passed(value: Any) -> object:
            if isinstance(value, GlobalTensor | TileGroup):
                raise refusal(f"`{name}` takes tiles and scalars", "a vector function reaches only UB")
            if isinstance(value, Tile):
                tiles.append(value)
                return value.pointer()
            if isinstance(value, Struct):
                return make_tuple(**dict(zip(value._names, map(passed, value))))
            if isinstance(value, dict):
                return {key: passed(x) for key, x in value.items()}
            return getattr(value, "_make", tuple)(map(passed, value)) if isinstance(value, list | tuple) else value

        def body() -> None:
            if self.function.run(arguments) is not None:
                raise fault("wrong-place", f"`{name}` returns a value, but its registers die with it")

        arguments = {key: passed(value) for key, value in self.function.bound(args, named).items()}
        return run_on_vector_pipe(name, tiles, body)


def vector_function(fn: object = None, *, mode: str | None = None, max_threads: int | None = None) -> Any:
    if mode not in (None, "simd") or max_threads is not None:
        raise unsupported("a SIMT vector function is not supported")
    return VectorFunction if fn is None else VectorFunction(fn)
