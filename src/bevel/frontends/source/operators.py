"""What Python's operators mean on Triton's tensors."""

from __future__ import annotations

import ast
import enum
import operator
from typing import NamedTuple

from bevel.frontends.source import dtypes
from bevel.frontends.source.dtypes import FLOAT32
from bevel.frontends.source.tiles import Operand, Thing, Tile, TileBuilder
from bevel.ir import ops
from bevel.ir.nodes import Const, Op, OpDef, Value, const
from bevel.ir.types import I1, I32

_ARITHMETIC = {ast.Add: ops.ADD, ast.Sub: ops.SUB, ast.Mult: ops.MUL}
_LOGIC = {ast.BitAnd: ops.AND, ast.BitOr: ops.OR, ast.BitXor: ops.XOR}
_IN_PYTHON = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Assumption(enum.Flag):
    """What may be taken for granted though the source does not show it."""

    NONE = 0
    FLOATS = enum.auto()  # a load with a float `other` gives float32 or a narrower float
    LAUNCHED = enum.auto()  # a function that returns nothing, and that its file does not call, gets no tiles
    WIDE_MATH = enum.auto()  # `exp` and its kin get no bfloat16 or float8: Triton refuses those, but a fork may not
    UNSIGNED_ZERO = enum.auto()


class Removable(NamedTuple):
    """An op that may turn out to be redundant. `operands` are as written, and `op` has them converted."""

    op: Op
    operands: tuple[Thing, ...]
    result: Tile


class Operators(TileBuilder):
    def __init__(self, assumes: Assumption) -> None:
        super().__init__()
        self.assumes = assumes
        self._indexed: dict[tuple[Tile, tuple[bool, ...]], Tile] = {}
        self.last: Removable | None = None
        self.effects = 0  # how many calls may have done more than give a value

    def _removable(self, kind: OpDef, values: list[Value], *operands: Thing) -> Tile:
        # Each `where` keeps an op of its own, so that it has its own live lanes.
        args, self.b.optimise = self.aligned(values), kind is not ops.SELECT
        result = self.combine(kind, args or values, [*operands], values[-1].dtype)
        self.b.optimise = True
        if args and result.shape:
            op = result.value.op if kind is ops.SELECT else Op(kind, args)
            assert op is not None
            self.last = Removable(op, operands, result)
        return result

    def binary(self, symbol: type[ast.AST], left: Thing, right: Thing) -> Thing:
        x, y = self.operand(left), self.operand(right)
        if not isinstance(x, Tile) and not isinstance(y, Tile):
            try:
                return _IN_PYTHON[symbol](x, y)  # type: ignore[index]
            except (KeyError, ArithmeticError):
                return self.constant(f"{x!r} {symbol.__name__} {y!r}")
        if symbol in _ARITHMETIC or symbol is ast.Div:
            for one, other in ((x, y), (y, x)):
                if isinstance(one, Tile) and isinstance(other, Tile) and other.dtype is FLOAT32 is not one.dtype:
                    self.uses.note_conversion(one, dtypes.AT_LEAST_FLOAT32)
        if symbol in _ARITHMETIC:
            if isinstance(x, Tile) and isinstance(y, Tile) and (result := self._address_arithmetic(symbol, x, y)):
                return result
            values = self.common(dtypes.arithmetic, x, y)
            if values[0].dtype is not I1:
                return self._removable(_ARITHMETIC[symbol], values, x, y)
        elif symbol is ast.Div:
            if not any(isinstance(z, Tile) and (z.shape or z.dtype.is_float) for z in (x, y)):
                return self.elementwise("/", [x, y])  # perhaps a Python float, which takes the type of its neighbours
            if isinstance(y, Tile) and y.shape:
                self.consume("divisor", y)  # a guard against dividing by zero stays
            values = self.common(dtypes.division, x, y)
            return self.combine(ops.DIV, values, [x, y], values[0].dtype)
        elif symbol in _LOGIC:
            values = self.common(dtypes.arithmetic, x, y)
            if values[0].dtype.is_int:
                return self.combine(_LOGIC[symbol], values, [x, y], values[0].dtype)
        elif symbol in (ast.FloorDiv, ast.Mod):
            return self._divide(symbol.__name__, x, y)
        elif symbol is ast.MatMult:
            return self.unknown("@", [x, y])
        return self.elementwise(symbol.__name__, [x, y])

    def _address_arithmetic(self, symbol: type[ast.AST], x: Tile, y: Tile) -> Tile | None:
        """Half of a kernel adds and multiplies arguments of any type. No value is known there, so one op will do."""
        if not any(z.dtype.kind == "unknown" and not z.shape and not isinstance(z.value, Const) for z in (x, y)):
            return None
        dtype = self.typing.result(dtypes.arithmetic, x.dtype, y.dtype)
        if dtype.kind != "unknown":
            return None
        values = [y.value, x.value] if symbol is not ast.Sub and x.value.serial > y.value.serial else [x.value, y.value]
        return Tile(self.b(ops.OPAQUE_LANEWISE, *values, text=symbol.__name__, dtype=dtype), x.hidden | y.hidden)

    def _divide(self, text: str, x: Operand, y: Operand) -> Tile:
        """Another compiler may trap on an integer division in any element, so every element is needed."""
        if any(isinstance(z, Tile) and z.shape for z in (x, y)):
            self.consume("may trap", [x, y])
        dtype = self.typing.result(dtypes.remainder, *(z.dtype if isinstance(z, Tile) else z for z in (x, y)))
        return self.elementwise(text, [x, y], dtype)

    def unary(self, symbol: type[ast.AST], thing: Thing) -> Thing:
        x = self.operand(thing)
        if not isinstance(x, Tile):
            return -x if symbol is ast.USub else self.constant(f"{symbol.__name__} {x!r}")
        if symbol is ast.Invert and x.dtype is I1 and x.shape:  # of a Python bool, `~` is never false
            return x._replace(value=self.b.negate(x.value))
        if symbol is ast.USub and x.dtype is not I1:
            # Releases differ on the sign of `-x` where x is 0.0.
            if x.dtype.is_int or Assumption.UNSIGNED_ZERO in self.assumes:
                return x._replace(value=self.b(ops.SUB, const(0, x.dtype), x.value))
            return self.elementwise("-", [x], x.dtype)
        return self.elementwise(symbol.__name__, [x])

    def compare(self, symbol: type[ast.AST], left: Thing, right: Thing) -> Tile:
        x, y = self.operand(left), self.operand(right)
        if symbol in (ast.Gt, ast.GtE):
            x, y = y, x
        if symbol in (ast.Is, ast.IsNot, ast.In, ast.NotIn):
            return Tile(self.consume(symbol.__name__, [x, y], I1))
        values = self.common(dtypes.extreme, x, y)
        if values[0].dtype is I1:  # true is 1 in Triton, and -1 in the IR
            values = [self.convert(Tile(value), I32) for value in values]
        if symbol in (ast.Eq, ast.NotEq, ast.Lt, ast.Gt):
            kind = ops.EQ if symbol is ast.Eq else ops.NE if symbol is ast.NotEq else ops.LT
            return self.combine(kind, values, [x, y], I1)
        result, args = self.combine(ops.LE, values, [x, y], I1), self.aligned(values)
        if args is None or values[0].dtype.is_int:
            return result
        # `x <= y` implies `not y < x`. The converse fails for a NaN, so both are stated.
        return result._replace(value=self.b(ops.AND, result.value, self.b.negate(self.b(ops.LT, *args[::-1]))))

    def index(self, thing: Thing, keeps: list[bool]) -> Tile:
        """`x[:, None]`, where `keeps` is true for each colon."""
        x = self.tensor(thing)
        if not self.shows_its_axes(x) or sum(keeps) != len(x.shape):
            # Where its axes end up is unknown, but it is the same tile each time.
            if (key := (x, tuple(keeps))) not in self._indexed or not self.b.can_use(self._indexed[key].value):
                self._indexed[key] = self.unknown("index", x, x.dtype)
            return self._indexed[key]
        extents = iter(x.shape)
        return x._replace(value=self.b.reshape(x.value, tuple(next(extents) if keep else 1 for keep in keeps)))
