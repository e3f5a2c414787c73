"""What all instructions share: the checks of their operands, and what becomes of the lanes that a predicate skips."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

from bevel.frontends.tile.ascend.cores import core
from bevel.frontends.tile.ascend.simd.lanes import every, splat, spread
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import Element
from bevel.frontends.tile.values.registers import PREDICATE, REGISTER_BYTES, REGISTER_OF, Merging, RegisterType
from bevel.frontends.tile.values.scalars import Number, Scalar, cast, plain
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir.expr import Expr
from bevel.ir.nodes import TRUE

T = TypeVar("T")
ZEROING, MERGING = "MODE_ZEROING", "MODE_MERGING"
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float16", "bfloat16", "float32")
NUMBERS = (*INTEGERS, *FLOATS)


class Register(NamedTuple):
    lanes: Expr
    element: scalars.dtype

    @property
    def size(self) -> int:
        return self.element.bytes


def register_type(element: Any) -> RegisterType:
    if (found := REGISTER_OF.get(scalars.dtype(element))) is None:
        raise fault("unsupported-dtype", f"no register of `T.simd` holds {element}")
    return found


def result(lanes: Expr, element: scalars.dtype) -> Scalar:
    return Scalar(lanes.value, register_type(element))


def as_predicate(flags: Expr, size: int) -> Scalar:
    """From a flag for each lane of this many bytes."""
    return Scalar(spread(flags, size).value, PREDICATE)


class Call:
    """One call of an instruction."""

    def __init__(self, name: str) -> None:
        self.name, self.f = f"`T.simd.{name}`", current().floating
        self.kernel = core(self.name)
        if self.kernel.function != "SimdVF" or self.kernel.parallel_depth:
            raise fault("bad-scope", f"{self.name} belongs inside `with T.SimdVF():`, and outside `T.Parallel`")

    def choice(self, what: str, value: T, choices: Collection[T]) -> T:
        if isinstance(value := plain(value), Number) or value not in choices:
            hint = f"choose among {', '.join(map(repr, choices))}"
            raise fault("bad-argument", f"`{what}` of {self.name} cannot be {value!r}", hint)
        return value

    def width(self, bits: int) -> int:
        """In bytes."""
        return self.choice("width", bits, (8, 16, 32, 64)) // 8

    def register(self, x: Any, elements: Collection[str] | None = None) -> Register:
        read = x.read() if isinstance(x, Number) else x
        if not isinstance(type := getattr(read, "dtype", None), RegisterType) or not isinstance(read, Scalar):
            hint = "load one with `T.simd.vld`, or make one of a number with `T.simd.vdup`"
            raise fault("bad-type", f"{self.name} needs a register here, not {type or repr(x)}", hint)
        if isinstance(read, Merging):
            hint = "assign it to a register from `T.simd.alloc_var` or `T.simd.alloc_local` first"
            raise fault("bad-argument", f"{self.name} is given a result in {MERGING} that has no destination", hint)
        if type is PREDICATE if elements is None else type.element not in elements:
            hint = f"it takes {', '.join(elements or ['a register of numbers'])}"
            raise fault("bad-type", f"{self.name} cannot take {type} here", hint)
        return Register(splat(Expr(self.f, read.value), type.lanes), type.element)

    def alike(self, *operands: Any, elements: Collection[str] | None = None) -> list[Register]:
        first = self.register(operands[0], elements)
        return [first, *(self.register(x, [first.element]) for x in operands[1:])]

    def destination(self, x: Any) -> Element:
        if not isinstance(x, Element):
            hint = "make it with `T.simd.alloc_var` or `T.simd.alloc_local`"
            raise fault("bad-argument", f"{self.name} updates its first operand, which cannot be assigned", hint)
        return x

    def number(self, x: Any, element: Any) -> Expr:
        return Expr(self.f, cast(x, element).value)

    def bits(self, predicate: Any) -> Expr:
        if predicate is None:
            return splat(Expr(self.f, TRUE), REGISTER_BYTES)
        return self.register(predicate, ["bool"]).lanes

    def enabled(self, mask: Any, size: int) -> Expr:
        """A lane follows the bit of its first byte."""
        return splat(Expr(self.f, TRUE), REGISTER_BYTES // size) if mask is None else every(self.bits(mask), size)

    def under(self, enabled: Expr, lanes: Expr, element: scalars.dtype, mode: str = ZEROING) -> Scalar:
        if self.choice("mode", mode, (ZEROING, MERGING)) == MERGING:
            return Merging(lanes.value, register_type(element), enabled.value)
        return result(enabled.choose(lanes, lanes.like(0)), element)

    def masked(self, lanes: Expr, element: scalars.dtype, mask: Any, mode: str = ZEROING) -> Scalar:
        return self.under(self.enabled(mask, element.bytes), lanes, element, mode)
