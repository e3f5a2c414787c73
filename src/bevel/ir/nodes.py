"""The one node structure of every level: SSA values, ops with structured regions, and kernels.

Nodes never change once a kernel is built. A pass makes a new kernel with new values, so a value can point back at
the op that defines it and an analysis can use values as dictionary keys.
"""

from __future__ import annotations

import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from bevel.errors import Location
from bevel.ir import numerics
from bevel.ir.types import I1, I32, Array, DType, Shape, Type

NOTHING: Mapping[str, Any] = MappingProxyType({})
_SERIALS = itertools.count()
T = TypeVar("T")


class Value:
    """A result of `op`, a parameter of a region of `owner`, or (with neither) a parameter of the kernel."""

    __slots__ = ("__weakref__", "dtype", "name", "op", "owner", "serial", "shape", "type")

    def __init__(self, type: Type, name: str | None = None) -> None:
        self.type, self.name = type, name
        self.serial = next(_SERIALS)  # rises from a value to its users, and orders sets alike in every run
        self.dtype: DType = type.dtype
        self.shape: Shape = type.extents  # type: ignore[assignment]
        self.op: Op | None = None
        self.owner: Op | None = None

    def defined_by(self, *kinds: OpDef) -> Op | None:
        return self.op if self.op is not None and self.op.kind in kinds else None

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.kind.name if self.op else 'param')}: {self.type}>"


class Const(Value):
    """A scalar constant. Constants with the same type and bits are one object, so `is` compares them exactly."""

    __slots__ = ("array", "bits", "number")
    _interned: ClassVar[weakref.WeakValueDictionary[tuple[DType, int], Const]] = weakref.WeakValueDictionary()

    def __init__(self, dtype: DType, bits: int) -> None:
        super().__init__(Type(dtype))
        self.bits = bits
        self.array = numerics.from_bits(bits, dtype)
        self.number: Any = float(self.array) if dtype.is_float else int(self.array)

    @classmethod
    @functools.lru_cache(1024)  # weak references are slow
    def from_bits(cls, dtype: DType, bits: int) -> Const:
        return cls._interned.get((dtype, bits)) or cls._interned.setdefault((dtype, bits), cls(dtype, bits))

    @classmethod
    def from_array(cls, dtype: DType, array: Array) -> Const:
        return cls.from_bits(dtype, int(numerics.unsigned(np.asarray(array))))

    def __repr__(self) -> str:
        return f"{self.dtype}({self.number})"


def const(number: float, dtype: DType = I32) -> Const:
    if dtype.kind == "float":
        return Const.from_array(dtype, numerics.from_number(number, dtype))
    return Const.from_bits(dtype, int(number) & (1 << dtype.bits) - 1)


def is_const(value: Value, number: float) -> bool:
    return isinstance(value, Const) and bool(value.number == number)


TRUE, FALSE = const(1, I1), const(0, I1)


class Span(NamedTuple):
    """The elements `lo <= i < hi` of one axis. Both are i32 scalars within the extent; `lo >= hi` is empty."""

    lo: Value
    hi: Value


Box = tuple[Span, ...]


@functools.lru_cache(1024)
def whole_box(shape: Shape) -> Box:
    return tuple(Span(const(0), const(extent)) for extent in shape)


def box_operands(box: Box, shape: Shape) -> tuple[Value, ...]:
    """A box as the operands `lo, hi, lo, hi...`, or as none if it is the whole tile."""
    return () if box == whole_box(shape) else tuple(bound for span in box for bound in span)


class Effect(enum.Flag):
    NONE = 0
    READS = enum.auto()  # memory behind a pointer
    WRITES = enum.auto()
    ORDERS = enum.auto()  # no access moves across it, and it is never dropped
    READS_BUFFER = enum.auto()
    WRITES_BUFFER = enum.auto()
    ALLOCATES = enum.auto()

    if not TYPE_CHECKING:  # the operators of `Flag` take four times as long as a look-up
        __hash__ = object.__hash__
        __or__, __and__ = functools.cache(enum.Flag.__or__), functools.cache(enum.Flag.__and__)


_NO_EFFECT = Effect.NONE


class Machine(Protocol):
    """What an op with effects or regions may ask of the interpreter."""

    def __getitem__(self, value: Value) -> Array: ...
    def run(self, region: Region, args: Sequence[Array]) -> list[Array]: ...
    def run_lanewise(self, region: Region, args: Sequence[Array]) -> list[Array]: ...
    def read(self, addresses: Array, dtype: DType) -> Array: ...
    def write(self, addresses: Array, values: Array) -> None: ...
    def launch_fact(self, op: Op) -> Sequence[Any]: ...
    def let_others_run(self) -> None: ...


@dataclass(frozen=True, eq=False)
class OpDef:
    """An op, declared once: its operands, its type rule, its effects and its meaning."""

    name: str
    infer: Callable[[Op], Sequence[Type]]  # raises TypeError on misuse
    meaning: Callable[..., Any] | None = None  # (op, *arrays) -> results, for an op that is a function of `args`
    execute: Callable[[Machine, Op], Sequence[Array] | None] | None = None  # for the rest
    attrs: Mapping[str, Any] = field(default_factory=dict)  # the type of each, spelled as in an annotation
    named: tuple[str, ...] = ()
    effect: Effect = Effect.NONE
    operands: str = ""  # the names of its `args`, such as "buffer value *indices"
    regions: tuple[int, ...] = (0,)  # how many it may have
    bounds: tuple[int, int] | None = None  # of its result, inclusive
    elementwise: bool = False
    commutative: bool = False
    is_lowered: bool = False  # only a target's passes make it
    is_concurrent: bool = False  # its regions run at the same time, on different units
    is_indivisible: bool = False  # its region counts as one statement
    is_for_host: bool = False  # it runs once for each launch

    @functools.cached_property
    def positions(self) -> dict[str, int | slice]:
        return {x.lstrip("*"): slice(k, None) if "*" in x else k for k, x in enumerate(self.operands.split())}

    @functools.cached_property
    def is_lasting(self) -> bool:
        return bool(self.effect & (Effect.WRITES | Effect.ORDERS))

    @functools.cached_property
    def takes_buffers(self) -> bool:
        return bool(self.effect & (Effect.READS_BUFFER | Effect.WRITES_BUFFER))

    @functools.cached_property
    def writes_buffers(self) -> bool:
        return Effect.WRITES_BUFFER in self.effect

    def __repr__(self) -> str:
        return self.name


class _Operand(Generic[T]):
    """The operand, or the run of operands, to which the op's kind gives this name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op, owner: type) -> T:
        return op.args[op.kind.positions[self.name]]  # type: ignore[return-value]


class Op:
    """`args` are the positional operands. `named` holds the optional ones, each a tuple: `box`, `mask`, `fill`...

    Any op that gives tiles may name a box `live`: its results are then undefined outside that box.
    """

    __slots__ = ("args", "attrs", "is_pure", "kind", "loc", "named", "operands", "regions", "results")

    pointer, buffer, source, value, condition = (_Operand[Value]() for _ in range(5))
    start, stop, step, out, lhs, rhs, addend = (_Operand[Value]() for _ in range(7))
    indices, values, inits, choices = (_Operand[tuple[Value, ...]]() for _ in range(4))

    def __init__(
        self,
        kind: OpDef,
        args: Sequence[Value] = (),
        attrs: Mapping[str, Any] = NOTHING,
        named: Mapping[str, Sequence[Value]] = NOTHING,
        regions: Sequence[Region] = (),
        loc: Location | None = None,
        types: Sequence[Type] | None = None,  # of its results, if an op like it has met the type rule
    ) -> None:
        self.kind, self.args, self.attrs, self.regions, self.loc = kind, tuple(args), attrs, tuple(regions), loc
        self.operands = self.args
        self.named: Mapping[str, tuple[Value, ...]] = NOTHING
        if named:
            self.named = {name: tuple(values) for name, values in sorted(named.items()) if values}
            self.operands = sum(self.named.values(), self.args)
        self.is_pure = kind.effect is _NO_EFFECT and not regions
        self.results = tuple(map(Value, kind.infer(self) if types is None else types))
        for result in self.results:
            result.op = self
        for region in regions:
            for param in region.params:
                param.owner = self

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def factors(self) -> tuple[Value, Value]:
        return self.lhs, self.rhs

    @property
    def bounds(self) -> tuple[Value, ...]:
        """The start, stop and step of a `for`. A `while` has none."""
        return self.args[: len(self.args) - len(self.inits)]

    @property
    def body(self) -> Region:
        return self.regions[-1]

    @property
    def counter(self) -> Value:
        """The induction variable of a `for`."""
        return self.body.params[0]

    @property
    def carried(self) -> tuple[Value, ...]:
        """The parameters that take a loop's `inits`, and then what its body yields."""
        return self.regions[0].params[bool(self.bounds) :]

    @property
    def shape(self) -> Shape:
        """The elements that the op works on, which its boxes index."""
        shape: Shape | None = self.attrs.get("shape")
        return self.results[0].shape if shape is None else shape

    def one(self, name: str) -> Value | None:
        values = self.named.get(name)
        return values[0] if values else None

    def many(self, name: str) -> tuple[Value, ...]:
        return self.named.get(name, ())

    def box(self, name: str = "box", shape: Shape | None = None) -> Box:
        if bounds := self.named.get(name):
            return tuple(map(Span, bounds[::2], bounds[1::2]))
        return whole_box(self.shape if shape is None else shape)

    @property
    def effect(self) -> Effect:
        """The op's own effect and those of everything inside it."""
        effect = _NO_EFFECT if "inert" in self.attrs else self.kind.effect
        if self.attrs.get("volatile"):
            effect |= Effect.ORDERS
        for region in self.regions:
            effect |= region.effect
        return effect

    def __repr__(self) -> str:
        return f"<{self.kind.name} at {self.loc}>"


class Region:
    __slots__ = ("effect", "ops", "params", "yields")

    def __init__(self, params: Sequence[Value], ops: Sequence[Op], yields: Sequence[Value] = ()) -> None:
        self.params, self.ops, self.yields = tuple(params), tuple(ops), tuple(yields)
        self.effect = functools.reduce(Effect.__or__, {op.effect for op in ops if not op.is_pure}, _NO_EFFECT)

    def walk(self) -> Iterator[Op]:
        """Every op inside, each before the ops in its regions."""
        pending = list(self.ops[::-1])
        while pending:
            yield (op := pending.pop())
            if op.regions:
                for region in op.regions[::-1]:
                    pending += region.ops[::-1]

    def walk_regions(self) -> list[Region]:
        """This one, and every region inside it."""
        return [self, *(region for op in self.walk() for region in op.regions)]

    def holds(self, *kinds: OpDef) -> bool:
        return any(op.kind in kinds for op in self.walk())


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once per program. `host`, once it is split off, runs once per launch, before any program."""

    name: str
    body: Region
    attrs: Mapping[str, Any] = field(default_factory=dict)
    host: Region | None = None
    loc: Location | None = None

    @property
    def params(self) -> tuple[Value, ...]:
        return self.body.params

    def with_attrs(self, **attrs: Any) -> Kernel:
        return replace(self, attrs={**self.attrs, **attrs})
