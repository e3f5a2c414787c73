"""What gives a kernel its shape: its sections, its block, its loops, its scalars and its structs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.calls import in_kernel, integers
from bevel.frontends.pypto.dtypes import DataType
from bevel.frontends.pypto.tiles import tile_type
from bevel.frontends.pypto.tracer import scalars
from bevel.frontends.pypto.tracer.expressions import BUILTINS
from bevel.frontends.pypto.tracer.merging import Cells, Traced, item_at, selected
from bevel.frontends.pypto.tracer.scalars import Int, Known, Real, Scalar, as_run_time, converted, expect, scalar
from bevel.frontends.pypto.tracer.statements import Range, Section
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, Trace, fault
from bevel.ir import ops
from bevel.ir.types import F32, I1, I64
from bevel.targets.ascend.ops import SUB_BLOCK
from bevel.targets.ascend.scripting.arguments import Form, overloaded, refusal


def range_(start: Int, stop: Int | None = None, step: Int = 1) -> Range:
    expect(step != 0, "bad-argument", "the step of `pl.range` cannot be 0")
    return Range(*integers("the bounds of a range", [0, start, step] if stop is None else [start, stop, step], None))


def min_(lhs: Real, rhs: Real) -> Any:
    return scalars.minimum(lhs, rhs)


def max_(lhs: Real, rhs: Real) -> Any:
    return scalars.maximum(lhs, rhs)


def constexpr(value: object) -> object:
    return operator.index(value) if isinstance(value, Scalar) else value


def const(value: float, dtype: DataType) -> float:
    return dtype.number(value)


@dataclass(frozen=True, eq=False, repr=False)
class Struct(Traced):
    """Its own attributes start with `_`, which leaves all other names to its fields."""

    _names: tuple[str, ...]
    _cells: Cells
    _stands_in: bool = False  # for a tiling, whose class may have more than fields

    def _field(self, name: str) -> str:
        if name.startswith("__") or "_names" not in vars(self):
            raise AttributeError(name)
        if name not in self._names:
            kind = NOT_A_CONSTANT if self._stands_in else "bad-kernel"
            raise fault(kind, f"this struct has no field `{name}`", f"it has {', '.join(self._names)}")
        return name

    def __getattr__(self, name: str) -> Any:
        name = self._field(name)  # first, since a copy that is being made has no cells
        value = self._cells[name]
        is_array = isinstance(value, tuple) and all(map(scalars.is_number, value))
        return _ArrayField(self._cells, name) if is_array else value

    def __getitem__(self, index: Any) -> Any:
        return item_at([*self], index, "a tuple")

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)


def _set_field(self: Struct, name: str, value: Any) -> None:
    self._cells[self._field(name)] = as_run_time(_frozen(value))


setattr(Struct, "__setattr__", _set_field)  # noqa: B010  # a frozen dataclass may not declare it


class _ArrayField(tuple[Any, ...]):
    """The numbers that a field holds now. Assigning to one changes the field."""

    place: tuple[Cells, str]

    def __new__(cls, cells: Cells, name: str) -> Any:
        new = super().__new__(cls, cells[name])
        new.place = cells, name
        return new

    def __setitem__(self, index: Any, value: Any) -> None:
        cells, name = self.place
        item_at(self, index, "an array")
        cells[name] = tuple(selected(index == k, as_run_time(value), old) for k, old in enumerate(cells[name]))


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list | _ArrayField) else value


def make_tuple(*name: str, **fields: Any) -> Struct:
    return Struct(tuple(fields), Cells.new(**{key: _frozen(x) for key, x in fields.items()}))


def struct(*name: str, **fields: Any) -> Struct:
    return make_tuple(**{key: as_run_time(x) for key, x in fields.items()})


def struct_array(size: int, /, *name: str, **fields: Any) -> tuple[Struct, ...]:
    if size < 1:
        raise refusal(f"`pl.struct_array` needs a positive size, not {size}")
    return tuple(struct(**fields) for _ in range(size))


def _section(trace: Trace, core: str) -> Section:
    if core == "cube" and not trace.is_mixed:
        raise NeedsCube
    trace.sections.add(core)
    return Section(core)


class NeedsCube(Exception):
    """The kernel was being traced as one for vector cores alone."""


def get_subblock_num(trace: Trace) -> int:
    return 2 if trace.is_mixed and trace.core == "vector" else 1


def get_subblock_idx(trace: Trace) -> Any:
    return converted(scalar(trace.b(SUB_BLOCK)), I64) if get_subblock_num(trace) > 1 else Known(0)


def get_block_idx(trace: Trace) -> Any:
    """The vector cores of a mixed kernel are numbered through."""
    return converted(scalar(trace.b(ops.BLOCK_ID, axis=0)), I64) * get_subblock_num(trace) + get_subblock_idx(trace)


def get_block_num(trace: Trace) -> Any:
    return converted(scalar(trace.b(ops.BLOCK_COUNT)), I64)


def _extreme(pick: Callable[[Any, Any], Any], builtin: Callable[..., Any], *args: Any, **named: Any) -> Any:
    items = list(args[0] if len(args) == 1 else args)
    return functools.reduce(pick, items) if Scalar in map(type, items) and not named else builtin(items, **named)


class _Conversion(type):
    """`int`, `float` and `bool` convert run-time numbers too, and still serve in `isinstance`."""

    builtin: type
    convert: Callable[[Scalar], Any]

    def __call__(cls, *args: Any) -> Any:
        return cls.convert(args[0]) if args and isinstance(args[0], Scalar) else cls.builtin(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        if isinstance(instance, Scalar):
            instance = 0.0 if scalars.is_float(instance) else False if instance.value.dtype is I1 else 0
        return isinstance(instance, cls.builtin)


_CONVERSIONS = {int: lambda x: converted(x, I64), float: lambda x: converted(x, F32), bool: scalars.truth}
BUILTINS.update(
    {x.__name__: _Conversion(x.__name__, (), {"builtin": x, "convert": y}) for x, y in _CONVERSIONS.items()}
)
BUILTINS["min"] = functools.partial(_extreme, scalars.minimum, min)
BUILTINS["max"] = functools.partial(_extreme, scalars.maximum, max)
BUILTINS["range"] = range_

CALLS = in_kernel(
    "pl",
    get_block_idx,
    get_block_num,
    get_subblock_idx,
    get_subblock_num,
    section_vector=lambda trace: _section(trace, "vector"),
    section_cube=lambda trace: _section(trace, "cube"),
)
_ANYWHERE: dict[str, Any] = {"range": range_, "min": min_, "max": max_, "const": const, "TileType": tile_type}
CALLS |= {name: overloaded(f"pl.{name}", Form.of(x, 0), doc=x.__doc__) for name, x in _ANYWHERE.items()}
CALLS |= {"struct": struct, "make_tuple": make_tuple, "struct_array": struct_array, "constexpr": constexpr}
