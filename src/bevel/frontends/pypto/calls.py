"""How the language's functions are declared, and how they write instructions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from bevel.errors import MissingName, calling_line
from bevel.frontends.pypto.dtypes import DTYPES_BY_C_NAME
from bevel.frontends.pypto.tracer.scalars import Scalar, expect, is_float, value_of
from bevel.frontends.pypto.tracer.tracing import Trace, current, fault
from bevel.ir.builder import given
from bevel.ir.nodes import Value
from bevel.ir.types import I1, I64
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.ops import INSTRUCTION
from bevel.targets.ascend.scripting.arguments import Call, Form, overloaded, refusal

_MISSING = {
    "simt": "the simulator has no SIMT mode",
    "pipeline": "Bevel does not rearrange stages; write their order and their cross-core flags by hand",
    "matmul_mx": "the simulator has no MX scales",
    "matmul_mx_acc": "the simulator has no MX scales",
    "ssbuf_load": "pass the numbers through GM",
    "ssbuf_store": "pass the numbers through GM",
}


class Operand(NamedTuple):
    """A tensor or a register, read as elements of this type. A tensor on the chip has an offset."""

    value: Value
    element: str
    offset: Any = 0

    def moved(self, elements: Any) -> Operand:
        return self._replace(offset=self.offset + elements)


def encoded(name: str, operands: Sequence[Any], mode: Sequence[object], element: str = "") -> tuple[list[Value], Any]:
    """An instruction's operands and attributes. A scalar element is of the first operand's type, or of `element`."""
    types, args = [x.element for x in operands if isinstance(x, Operand)] or [element] * bool(element), list[Value]()
    for letter, x in zip(TABLE[name].operands, operands, strict=True):
        if letter == "i":
            args.append(value_of(x, I64 if isinstance(x, Scalar) and x.value.dtype is I1 else None))
        elif letter == "e":
            args.append(DTYPES_BY_C_NAME[types[0]].element_value(x))
        else:
            args += [x.value, value_of(x.offset)] if letter in "rwx" else [x.value]
    return args, given(name=name, types=tuple(types) or None, mode=tuple(map(str, mode)) or None)


def issue(name: str, *operands: Any, mode: Sequence[object] = ()) -> None:
    current().b.emit(INSTRUCTION, *encoded(name, [int(x) if isinstance(x, bool) else x for x in operands], mode))


@contextlib.contextmanager
def atomically(element: str | None) -> Iterator[None]:
    if element:
        issue("SetAtomic", mode=["Add", element])
    yield
    if element:
        issue("DisableDmaAtomic")


def integers(what: str, values: Any, least: int | None = 0) -> tuple[Any, ...]:
    found = tuple(values if isinstance(values, list | tuple) else [values])
    try:
        found = tuple(x if isinstance(x, Scalar) and not is_float(x) else _whole(x) for x in found)
    except TypeError:
        raise refusal(f"{what} must be a list of integers, not {values!r}") from None
    for x in found if least is not None else ():
        expect(x >= least, "bad-argument", f"{what} must be {least} or more, not {{}}", x)
    return found


def _whole(x: Any) -> int:
    return operator.index(0.0 if isinstance(x, Scalar) else x)  # type: ignore[arg-type]


def constants(what: str, values: Any, least: int = 0) -> tuple[int, ...]:
    return tuple(map(operator.index, integers(what, values, least)))


def outside_functions(name: str) -> Trace:
    if (trace := current(f"`{name}`")).unit:
        raise fault("wrong-place", f"`{name}` belongs in a `pl.jit` kernel, outside vector functions")
    return trace


def in_kernel(owner: str, *functions: Call, **named: Call | Form) -> dict[str, Call]:
    """The members of `owner` that only a kernel may call. Each takes the trace first, which a kernel does not pass."""

    def member(name: str, x: Call | Form) -> Call:
        form = x if isinstance(x, Form) else Form.of(x)
        return overloaded(name, form, context=lambda *_: outside_functions(name), doc=None if x is form else x.__doc__)

    return {name: member(f"{owner}.{name}", x) for name, x in ({x.__name__: x for x in functions} | named).items()}


def family(function: Call, names: Iterable[str]) -> dict[str, Form]:
    """Functions that differ only in the parameter `name`."""
    return {name: Form.of(function).fixing(name=name) for name in names}


class Namespace:
    """A name that it lacks is refused."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        vars(self).update(members, __name__=name)

    def __getattr__(self, name: str) -> Any:
        refuse_name(vars(self)["__name__"], name)


def refuse_name(owner: str, name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    hint = _MISSING.get(name, "docs/pypto.md lists what there is")
    raise MissingName("unsupported-op", f"`{owner}.{name}` is not supported", calling_line(), hint)
