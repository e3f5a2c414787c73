"""What an expression can stand for, and Triton's conversions and broadcasts on that, built as tile IR."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bevel.frontends.source import dtypes
from bevel.frontends.source.dtypes import ANYTHING, FLOAT32, NAMED, Number, Rule, Typing
from bevel.frontends.source.uses import Uses
from bevel.ir import numerics, ops
from bevel.ir.builder import Builder
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Const, OpDef, Value, const
from bevel.ir.open_constants import holds
from bevel.ir.types import F32, I1, I32, DType, Shape, Type, broadcast_shapes


class NotUnderstood(Exception):
    """The function is beyond the lifter, and must be left alone. The message says why."""

    line: int | None = None


class Tile(NamedTuple):
    """A tensor, or a constexpr of unknown value.

    Its true shape is that of `value`, broadcast with those of the `hidden` values: arguments and opaque results, whose
    shape the source does not show. The IR has those as scalars, which is sound for elementwise ops.
    """

    value: Value
    hidden: frozenset[Value] = frozenset()

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape


@dataclass(frozen=True)
class Global:
    """Something imported, by its dotted name."""

    name: str


@dataclass(frozen=True)
class Window:
    """A block pointer, or with no offsets a tensor descriptor."""

    bounds: list[Thing]
    extents: list[Thing]
    offsets: list[Thing] | None


# A Tile, a DType, a Global, a Window, a jit function, a Python constant, or a list of these.
Thing = Any
Operand = Tile | Number


def tiles_in(thing: Thing) -> Iterator[Tile]:
    if isinstance(thing, Tile):
        yield thing
    elif isinstance(thing, list):
        for item in thing:
            yield from tiles_in(item)


class TileBuilder:
    def __init__(self) -> None:
        self.b, self.typing, self.uses = Builder(), Typing(), Uses()
        self.params: list[Value] = []
        self.likely_scalars: set[Value] = set()  # hidden values that are taken to add no axes
        self._constants: dict[str, Tile] = {}

    def param(self, name: str, dtype: DType | None = None) -> Value:
        self.params.append(Value(Type(dtype or dtypes.one_of(ANYTHING)), name))
        return self.params[-1]

    def constant(self, name: str, dtype: DType | None = None) -> Tile:
        """A constexpr whose value is unknown, but the same wherever it has this name."""
        if name not in self._constants:
            self._constants[name] = Tile(self.param(name, dtype))
        return self._constants[name]

    def shows_its_axes(self, tile: Tile) -> bool:
        return bool(tile.shape) and tile.hidden <= self.likely_scalars

    def consume(self, text: str, inputs: Thing, dtype: DType = I1, shape: Shape = ()) -> Value:
        """An opaque op, which needs every element of its inputs."""
        values = [tile.value for tile in tiles_in(inputs)]
        return self.b.emit(ops.OPAQUE, values, {"text": text, "dtype": dtype, "shape": shape})[0]

    def unknown(self, text: str, inputs: Thing = None, dtype: DType | None = None) -> Tile:
        """An opaque result, of any shape."""
        value = self.consume(text, inputs, dtype or dtypes.one_of(ANYTHING))
        return Tile(value, frozenset([value]))

    def operand(self, thing: Thing) -> Operand:
        if isinstance(thing, Tile | Number):
            return thing
        if thing is None or isinstance(thing, str | Global):
            return self.constant(repr(thing))
        return self.unknown("object", thing)

    def tensor(self, thing: Thing) -> Tile:
        """What a literal becomes when it stands alone."""
        x = self.operand(thing)
        return x if isinstance(x, Tile) else Tile(self.convert(x, self.typing.result(dtypes.arithmetic, x, x)))

    def convert(self, x: Operand, dtype: DType) -> Value:
        if not isinstance(x, Tile):
            return self._literal(x, dtype)
        value = x.value
        if value.dtype is dtype:
            return value
        if dtype is I1:
            return self.b(ops.NE, value, 0)
        inner = value.defined_by(ops.CAST)
        if inner and inner.args[0].dtype is I1:  # every type holds 0 and 1
            value = inner.args[0]
        return self.b.cast(value, dtype, unsigned=value.dtype is I1)

    def _literal(self, number: Number, dtype: DType) -> Value:
        is_negative_zero = number == 0 and math.copysign(1, number) < 0  # which some releases turn into 0.0
        if not is_negative_zero and not (isinstance(number, int) and abs(number) >= 2**63):
            if dtype is FLOAT32 and 1e-30 < abs(number) < 1e38:
                return const(float(numerics.from_number(number, F32)), dtype)
            if holds(dtype, number):
                return const(number, dtype)
        return self.b(ops.OPAQUE_LANEWISE, const(0), text=repr(number), dtype=dtype)

    def aligned(self, values: Sequence[Value]) -> list[Value] | None:
        """The values at one rank. None if their extents have different names, as then either may be 1."""
        rank = max(len(value.shape) for value in values)
        shapes = [(1,) * (rank - len(value.shape)) + value.shape if value.shape else () for value in values]
        try:
            broadcast_shapes(shapes)
        except TypeError:
            return None
        return [self.b.reshape(value, shape) for value, shape in zip(values, shapes)]

    def combine(self, kind: OpDef, values: Sequence[Value], sources: Thing, gives: DType, **attrs: Any) -> Tile:
        """An elementwise op on values that were converted from `sources`."""
        args = self.aligned(values)
        if args is None:
            return self.unknown(kind.name, [*map(Tile, values)], gives)
        return Tile(self.b(kind, *args, **attrs), hidden_in(sources))

    def common(self, rule: Rule, x: Operand, y: Operand) -> list[Value]:
        dtype = self.typing.result(rule, *(z.dtype if isinstance(z, Tile) else z for z in (x, y)))
        return [self.convert(x, dtype), self.convert(y, dtype)]

    def elementwise(self, text: str, things: Sequence[Thing], dtype: DType | None = None) -> Tile:
        """A function of each element's operands, about which nothing else is known."""
        operands = [self.operand(thing) for thing in things]
        text += "".join(" _" if isinstance(x, Tile) else f" {x!r}" for x in operands)
        values = [x.value for x in operands if isinstance(x, Tile)] or [const(0)]
        dtype = dtype or self.typing.derived((text, *(value.dtype for value in values)), ANYTHING)
        return self.combine(ops.OPAQUE_LANEWISE, values, operands, dtype, text=text, dtype=dtype)

    def truth(self, thing: Thing) -> Tile:
        tile = self.tensor(thing)
        value = self.convert(tile, I1)
        # A constant condition is a switch that its author may flip.
        if isinstance(unbroadcast(value), Const):
            value = self.consume("flag", None, I1, value.shape)
        return Tile(value, tile.hidden)

    def extent(self, thing: Thing) -> int | None:
        """A symbolic extent is named after the value that gives it."""
        if isinstance(thing, Tile) and not thing.shape:
            symbol: Any = f"{thing.value.name or 'n'}_{thing.value.serial}"
            return symbol  # type: ignore[no-any-return]
        return thing if type(thing) is int and 0 < thing < I32.limits[1] else None

    def shape(self, thing: Thing) -> Shape | None:
        extents = [self.extent(item) for item in thing] if isinstance(thing, list) else [None]
        return None if None in extents else tuple(extent for extent in extents if extent)

    def dtype(self, thing: Thing) -> DType:
        if isinstance(thing, DType):
            return thing
        if isinstance(thing, Global) and thing.name.startswith("triton.language."):
            return NAMED.get(thing.name.rpartition(".")[2]) or self.typing.derived(thing, ANYTHING)
        return self.typing.derived(thing.value, ANYTHING) if isinstance(thing, Tile) else dtypes.one_of(ANYTHING)


def hidden_in(things: Thing) -> frozenset[Value]:
    return frozenset[Value]().union(*(tile.hidden for tile in tiles_in(things)))
