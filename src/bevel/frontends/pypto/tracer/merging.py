"""One value from several: after a branch, round a loop, or by a run-time index.

`joined` gives the *form* that values share, with a `Hole` wherever they differ. `parts` takes what a value has in those
holes, and `filled` makes a value from a form and parts. So a tuple of tiles merges as its scalars do.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.tracer.scalars import Known, Scalar, dtype_of, expect, is_number, scalar, value_of, widest
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, current, fault
from bevel.ir import ops
from bevel.ir.nodes import Value, const
from bevel.ir.types import I1, I32, I64, Type
from bevel.targets.ascend.ops import REGISTER

UNDEFINED = object()


class Traced:
    """A frozen dataclass that merges field by field."""

    def reconciled(self, other: Any) -> tuple[Any, Any]:
        """The two, without the differences that do not matter."""
        return self, other


@dataclass(frozen=True)
class Hole:
    type: Type
    is_number: bool


@dataclass(frozen=True)
class Lost:
    """What could not be merged. Only reading it is a fault."""

    reason: str


class _Mismatch(Exception):
    pass


def _fields(x: Any) -> Sequence[Any] | None:
    if isinstance(x, Traced):
        return [vars(x)[field.name] for field in dataclasses.fields(x)]  # type: ignore[arg-type]
    return x if isinstance(x, tuple | list) else None


def _rebuilt(x: Any, fields: Sequence[Any]) -> Any:
    if not isinstance(x, Traced):
        return x._make(fields) if hasattr(x, "_make") else list(fields) if isinstance(x, list) else tuple(fields)
    new = copy.copy(x)
    vars(new).update(zip((field.name for field in dataclasses.fields(x)), fields))  # type: ignore[arg-type]
    return new


def hole_for(x: Any) -> Hole | None:
    if isinstance(x, Value) and not x.type.scope:
        return Hole(x.type, False)
    if is_number(x):
        return Hole(Type(I64 if dtype_of(x) is I32 else dtype_of(x)), True)
    return x if isinstance(x, Hole) else None


def _is_the_same(x: Any, y: Any) -> bool:
    """And still at hand, where the two meet."""
    values = [z.value if isinstance(z, Scalar) else z for z in (x, y)]
    if any(isinstance(z, Value) for z in values):
        return values[0] is values[1] and current().b.can_use(values[0])
    if Known in (type(x), type(y)):
        return {type(x), type(y)} <= {Known, int} and x == y
    return x is y or (type(x) is type(y) and (repr(x) == repr(y) if is_number(x) else (x == y) is True))


def _join(x: Any, y: Any) -> Any:
    if isinstance(x, Traced) and type(x) is type(y):
        x, y = x.reconciled(y)
    if (ours := _fields(x)) is not None and (theirs := _fields(y)) is not None:
        if len(ours) != len(theirs) or (type(x) is not type(y) and Traced in (*type(x).__mro__, *type(y).__mro__)):
            raise _Mismatch
        fields = [*map(_join, ours, theirs)]
        return x if all(new is old for new, old in zip(fields, ours)) else _rebuilt(x, fields)
    if _is_the_same(x, y):
        return x
    if isinstance(x, frozenset) and isinstance(y, frozenset):
        return x if y <= x else x | y
    one, other = hole_for(x), hole_for(y)
    if one and other and one.is_number and other.is_number:
        one = other = Hole(Type(widest(one.type.dtype, other.type.dtype)), True)
    if one is None or one != other:
        raise _Mismatch
    return x if isinstance(x, Hole) and x == one else one


def joined(x: Any, y: Any) -> Any:
    """`x` itself, if it covers `y` already. Call it where the two meet."""
    x, y = y if x is UNDEFINED else x, x if y is UNDEFINED else y
    if isinstance(x, Lost) or isinstance(y, Lost):
        return x if isinstance(x, Lost) else y
    try:
        return _join(x, y)
    except _Mismatch:
        kinds = " or a ".join(dict.fromkeys("number" if hole_for(z) else type(z).__name__ for z in (x, y)))
        return Lost(f"which {kinds} it is, and of what type, is known only at run time")


def holes(form: Any) -> Iterator[Hole]:
    if isinstance(form, Hole):
        yield form
    for field in _fields(form) or ():
        yield from holes(field)


def parts(form: Any, x: Any) -> Iterator[Value]:
    if isinstance(form, Hole):
        yield _any_value(form.type) if x is UNDEFINED else value_of(x, form.type.dtype) if form.is_number else x
    elif (fields := _fields(form)) is not None:
        x = form.reconciled(x)[1] if isinstance(form, Traced) and x is not UNDEFINED else x
        for field, own in zip(fields, _fields(x) or [UNDEFINED] * len(fields)):
            yield from parts(field, own)


def _any_value(type: Type) -> Value:
    if not type.shape:
        return const(0, type.dtype)
    trace, mask = current(), {"name": "Reg::CreateMask", "mode": ("uint8_t", "ALLF"), "result": "mask"}
    assert trace.unit is not None
    attrs = mask if type.dtype is I1 else {"name": "Reg::Undefined", "result": "uint8_t"}
    return trace.b.emit(REGISTER, (), attrs, {"unit": [trace.unit]})[0]


def filled(form: Any, values: Iterator[Value]) -> Any:
    if isinstance(form, Hole):
        return scalar(next(values)) if form.is_number else next(values)
    if (fields := _fields(form)) is None or not any(holes(form)):
        return form
    return _rebuilt(form, [filled(field, values) for field in fields])


def selected(condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Scalar):
        return x if condition else y
    if isinstance(form := joined(x, y), Lost) or any(hole.type.shape for hole in holes(form)):
        reason = form.reason if isinstance(form, Lost) else "registers cannot be chosen by a number"
        raise fault(NOT_A_CONSTANT, f"these values cannot be merged: {reason}")
    pairs = zip(parts(form, x), parts(form, y))
    return filled(form, (current().b(ops.SELECT, condition.value, *pair) for pair in pairs))


def item_at(items: Sequence[Any], index: Any, what: str | None = "a sequence") -> Any:
    """With no `what`, the index is known to be in range."""
    if not isinstance(index, Scalar) and 0 <= index < len(items):
        return items[index]
    if what:
        expect((index >= 0) & (index < len(items)), "out-of-range", f"{what} of {len(items)} has no item {{}}", index)
    return functools.reduce(lambda rest, k: selected(index == k, items[k], rest), range(len(items) - 1), items[-1])


@dataclass(frozen=True, eq=False)
class Cells(Traced):
    """The fields of an object that a kernel can change. Which object it is may be known only at run time."""

    number: Any
    candidates: frozenset[int]

    @classmethod
    def new(cls, /, **fields: Any) -> Cells:
        trace = current()
        trace.state.update({(number, name): x for number in [trace.number()] for name, x in fields.items()})
        return cls(trace.serial, frozenset([trace.serial]))

    def _tests(self) -> list[tuple[int, Any]]:
        if not isinstance(self.number, Scalar):
            return [(self.number, True)]
        return [(k, self.number == k) for k in sorted(self.candidates)]

    def held(self, name: Hashable) -> Any:
        state = current().state
        *others, (last, _) = ((_given(test, state[k, name]), test) for k, test in self._tests())
        return functools.reduce(lambda rest, x: selected(x[1], x[0], rest), others, last)

    def __getitem__(self, name: str) -> Any:
        if isinstance(found := self.held(name), Lost):
            raise fault(NOT_A_CONSTANT, f"the field `{name}` cannot be read here: {found.reason}")
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        state = current().state
        for k, test in self._tests():
            state[k, name] = selected(test, value, state.get((k, name), value))


def with_cells(x: Any, change: Callable[[Cells], Cells]) -> Any:
    if isinstance(x, Cells):
        return change(x)
    fields = _fields(x) or ()
    changed = [with_cells(field, change) for field in fields]
    return x if all(new is old for new, old in zip(changed, fields)) else _rebuilt(x, changed)


def _given(test: Any, x: Any) -> Any:
    """What was last written under this very test."""
    if isinstance(test, Scalar) and isinstance(x, Scalar) and (op := x.value.defined_by(ops.SELECT)):
        return scalar(op.args[1]) if op.condition is test.value else x
    return x
