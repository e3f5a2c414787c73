"""What Triton's functions mean. Whatever is not listed here is opaque."""

from __future__ import annotations

import ast
import inspect
from functools import cache, partialmethod

from bevel.frontends.source import dtypes
from bevel.frontends.source.dtypes import ANYTHING, FLOATS, Number
from bevel.frontends.source.memory import Memory
from bevel.frontends.source.names import LIBDEVICE
from bevel.frontends.source.operators import Assumption, Removable
from bevel.frontends.source.tiles import Global, Operand, Thing, Tile, hidden_in
from bevel.ir import ops
from bevel.ir.nodes import Const, Op, OpDef, Value, const
from bevel.ir.types import I1, I32, DType

_WITH_EXACT_POINTS = ("exp", "exp2", "log", "log2", "sqrt", "floor", "ceil")  # exact at some arguments, such as 0
_OTHER_FLOAT_FUNCTIONS = ("rsqrt", "sqrt_rn", "sigmoid", "sin", "cos", "erf", "fma", "div_rn", "fdiv")
_ATOMICS = tuple(f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg"))
_CACHE_HINTS = dict.fromkeys(("load", "store"), ("cache_modifier", "eviction_policy"))  # which change no value
_NEVER_ROUNDS_TO_ZERO = 2.0**-6  # in any float type
_MODULES = ("triton.language", "triton.language.math", "triton.language.core", "triton.language.standard")


class Language(Memory):
    """A method `tl_f` takes the arguments of `tl.f`. It returns NotImplemented for a use that it does not know."""

    def call(self, name: str, args: list[Thing], keywords: dict[str, Thing]) -> Thing:
        module, _, function = name.rpartition(".")
        result: Thing = NotImplemented
        if module in _MODULES and (method := getattr(self, f"tl_{function}", None)):
            named = {key: x for key, x in keywords.items() if key not in _CACHE_HINTS.get(function, ())}
            if _accepts(function, len(args), tuple(named)):
                result = method(*args, **named)
        elif module in _MODULES and function in _ATOMICS and len(args) in (2, 3) and keywords.keys() <= {"mask", "sem"}:
            self.tl_store(args[0], args[1], args[2] if args[2:] else keywords.get("mask"))
            result = self.unknown(function)
        elif args and not keywords:
            result = self._elementwise_call(module, function, args)
        if result is NotImplemented:
            self.effects += 1
            return self.unknown(name, [*args, *keywords.values()])
        return result

    def _elementwise_call(self, module: str, function: str, args: list[Thing]) -> Thing:
        if module in _MODULES and function in _WITH_EXACT_POINTS + _OTHER_FLOAT_FUNCTIONS:
            x = self.tensor(args[0])
            dtype = self.typing.result(dtypes.summed, x.dtype, x.dtype, of=function)
            names = dtypes.names_of(x.dtype)
            if Assumption.WIDE_MATH in self.assumes and x.dtype.is_float and {"float32", "bfloat16"} <= names:
                dtype = self.typing.derived((function, x.dtype), names - {"bfloat16", "float8"})
            if function in _WITH_EXACT_POINTS and x.dtype.is_float and len(args) == 1:
                return x._replace(value=self.b(ops.MATH[function], self.convert(x, dtype)))
            is_plain = len(args) == 1 and x.dtype.is_float
            key = (function, *(self.tensor(arg).dtype for arg in args))
            return self.elementwise(function, args, dtype if is_plain else self.typing.derived(key, FLOATS))
        if module in LIBDEVICE:
            return self.elementwise(f"{module}.{function}", args)
        if module == "builtins" and function in ("min", "max") and len(args) > 1:
            return self.elementwise(function, args)
        if (module, function) == ("builtins", "float") and isinstance(args[0], str | Number):
            try:
                return float(args[0])
            except (ValueError, OverflowError):
                pass
        return NotImplemented

    def _launch_fact(self, kind: OpDef, axis: Thing) -> Thing:
        return Tile(self.b(kind, axis=axis)) if type(axis) is int and 0 <= axis < 3 else NotImplemented

    tl_program_id = partialmethod(_launch_fact, ops.PROGRAM_ID)
    tl_num_programs = partialmethod(_launch_fact, ops.NUM_PROGRAMS)

    def tl_cdiv(self, x: Thing, div: Thing) -> Tile:
        x, div = self.operand(x), self.operand(div)
        self.consume("may trap", [x, div])
        return self.elementwise("cdiv", [x, div])

    def tl_arange(self, start: Thing, end: Thing) -> Thing:
        from_zero = type(start) is int and start == 0
        extent = self.extent(end if from_zero else self.binary(ast.Sub, end, start))
        if extent is None:
            return NotImplemented
        indices = self.b(ops.IOTA, shape=(extent,))
        return Tile(indices if from_zero else self.b(ops.ADD, indices, self.convert(self.operand(start), I32)))

    def tl_full(self, shape: Thing, value: Thing, dtype: Thing) -> Thing:
        extents, fill, element = self.shape(shape), self.operand(value), self.dtype(dtype)
        if extents is None or (isinstance(fill, Tile) and (fill.shape or not fill.hidden <= self.likely_scalars)):
            return self.unknown("full", [shape, value], element)
        return Tile(self.b.broadcast(self.convert(fill, element), extents))

    def tl_zeros(self, shape: Thing, dtype: Thing) -> Thing:
        return self.tl_full(shape, 0, dtype)

    def tl_zeros_like(self, input: Thing) -> Tile:
        x = self.tensor(input)
        return x._replace(value=self.b.broadcast(const(0, x.dtype), x.shape))

    def tl_cast(self, input: Thing, dtype: Thing) -> Tile:
        x, element = self.tensor(input), self.dtype(dtype)
        self.uses.note_conversion(x, element)
        return x._replace(value=self.convert(x, element))

    def tl_where(self, condition: Thing, x: Thing, y: Thing) -> Tile:
        mask, x, y = self.truth(condition), self.operand(x), self.operand(y)
        return self._removable(ops.SELECT, [mask.value, *self.common(dtypes.arithmetic, x, y)], mask, x, y)

    def _extreme(self, kind: OpDef, x: Thing, y: Thing, propagate_nan: Thing = None) -> Tile:
        x, y = self.operand(x), self.operand(y)
        values = self.common(dtypes.extreme, x, y)
        if values[0].dtype is I1 or propagate_nan is not None:
            return self.elementwise(kind.name, [x, y, propagate_nan], values[0].dtype)
        result = self._removable(kind, values, x, y)
        if (limited := self._sparing_zero(kind, values[0], y, result.value)) is not result.value:
            result = result._replace(value=limited)
            self.last = self.last and self.last._replace(result=result)
        return result

    def _sparing_zero(self, kind: OpDef, x: Value, bound: Operand, result: Value) -> Value:
        """A literal that its type may round is opaque. But it keeps its sign, which may show that it lets 0 pass."""
        if isinstance(bound, Tile) or isinstance(self.convert(bound, x.dtype), Const):
            return result
        is_clear = (-bound if kind is ops.MAX else bound) >= _NEVER_ROUNDS_TO_ZERO
        is_signed = x.dtype.is_float or isinstance(bound, float)
        return self.b(ops.SELECT, self.b(ops.EQ, x, 0), x, result) if is_clear and is_signed else result

    tl_maximum, tl_minimum = partialmethod(_extreme, ops.MAX), partialmethod(_extreme, ops.MIN)

    def tl_clamp(self, x: Thing, min: Thing, max: Thing, propagate_nan: Thing = None) -> Tile:
        """A `maximum` and then a `minimum`, except for a NaN and for crossed bounds, on which compilers differ."""
        x, low, high = self.tensor(x), self.operand(min), self.operand(max)
        are_literals = all(not isinstance(y, Tile) and dtypes.literal_name(y) in ("int", "float") for y in (low, high))
        if isinstance(low, Tile) or isinstance(high, Tile) or not (are_literals and x.shape and low < high):
            return self.elementwise("clamp", [x, low, high, propagate_nan])
        dtype = x.dtype
        for bound in (low, high):
            dtype = self.typing.result(dtypes.extreme, dtype, bound, of="clamp")
        result = self.elementwise("clamp", [x, low, high, propagate_nan], dtype)
        if dtype.is_float or all(isinstance(bound, float) for bound in (low, high)):
            limited = given = self.convert(x, dtype)
            for kind, bound in ((ops.MAX, low), (ops.MIN, high)):
                limited = self._sparing_zero(kind, limited, bound, self.b(kind, limited, self.convert(bound, dtype)))
            result = result._replace(value=self.b(ops.SELECT, self.b(ops.EQ, given, given), limited, result.value))
        if x.dtype is dtypes.FLOAT32 and propagate_nan is None:
            raised = Op(ops.MAX, [x.value, self.convert(low, dtype)])
            self.last = Removable(Op(ops.MIN, [raised.result, self.convert(high, dtype)]), (x, low, high), result)
        return result

    def tl_abs(self, x: Thing) -> Tile:
        x = self.tensor(x)
        return self.elementwise("abs", [x], I1) if x.dtype is I1 else self._removable(ops.ABS, [x.value], x)

    def tl_sum(self, input: Thing, axis: Thing = None, keep_dims: Thing = False) -> Thing:
        return self._reduce("add", input, axis, keep_dims=keep_dims)

    def _reduce(self, combine: str, input: Thing, axis: Thing = None, *, keep_dims: Thing = False) -> Tile:
        x = self.tensor(input)
        dtype, rank = self.typing.result(dtypes.summed, x.dtype, x.dtype, of=combine), len(x.shape)
        if axis is None and keep_dims is False:
            return Tile(self.consume(combine, x, dtype))
        if not (self.shows_its_axes(x) and _is_axis(axis, rank) and isinstance(keep_dims, bool)):
            return self.unknown(combine, [x, axis], dtype)
        value = self.b(ops.REDUCE, self.convert(x, dtype), axis=axis % rank, combine=combine)
        kept = tuple(1 if at == axis % rank else extent for at, extent in enumerate(x.shape))
        return x._replace(value=self.b.reshape(value, kept) if keep_dims else value)

    tl_max, tl_min = partialmethod(_reduce, "max"), partialmethod(_reduce, "min")

    def tl_cumsum(self, input: Thing, axis: Thing = 0, reverse: Thing = False) -> Tile:
        """Compilers may scan by a matmul with a triangle of ones, so any element may affect any other."""
        x = self.tensor(input)
        dtype = self.typing.result(dtypes.summed, x.dtype, x.dtype, of="cumsum")
        value = self.consume("cumsum", [x, axis, reverse], dtype, x.shape)
        return x._replace(value=value)

    def tl_trans(self, input: Thing) -> Tile:
        x = self.tensor(input)
        if not self.shows_its_axes(x) or len(x.shape) != 2:
            return self.unknown("trans", x, x.dtype)
        return x._replace(value=self.b(ops.TRANSPOSE, x.value, order=(1, 0)))

    def tl_expand_dims(self, input: Thing, axis: Thing) -> Thing:
        rank = len(input.shape) + 1 if isinstance(input, Tile) else 0
        return self.index(input, [at != axis % rank for at in range(rank)]) if _is_axis(axis, rank) else NotImplemented

    def tl_broadcast_to(self, input: Thing, shape: Thing) -> Tile:
        x, extents = self.tensor(input), self.shape(shape)
        fits = extents and len(extents) == len(x.shape) and all(a in (1, b) for a, b in zip(x.shape, extents))
        if not extents or not fits or not self.shows_its_axes(x):
            return self.unknown("broadcast_to", [x, shape], x.dtype)
        return x._replace(value=self.b.broadcast(x.value, extents))

    def tl_dot(
        self, input: Thing, other: Thing, acc: Thing = None, input_precision: Thing = None, allow_tf32: Thing = None
    ) -> Tile:
        a, b = self.tensor(input), self.tensor(other)
        addend = None if acc is None else self.tensor(acc)
        dtype = self.typing.result(dtypes.accumulator, a.dtype, a.dtype)
        if addend and addend.dtype is not dtype:
            dtype = dtypes.one_of(dtypes.names_of(dtype) | dtypes.names_of(addend.dtype))
        tiles = [a, b, *([addend] if addend else [])]
        if not all(self.shows_its_axes(x) and len(x.shape) == 2 for x in tiles):
            return self.unknown("dot", tiles, dtype)
        shape = (a.shape[0], b.shape[1])
        if a.shape[1] != b.shape[0] or (addend and addend.shape != shape):
            return Tile(self.consume("dot", tiles, dtype, shape), hidden_in(tiles))
        start = self.b.broadcast(self.convert(addend or 0, dtype), shape)
        return Tile(self.b(ops.DOT, self.convert(a, dtype), self.convert(b, dtype), start), hidden_in(tiles))

    def attribute(self, owner: Thing, name: str) -> Thing:
        if isinstance(owner, Global):
            dotted = f"{owner.name}.{name}"
            return float("inf") if dotted == "math.inf" else Global(dotted)
        if isinstance(owner, Tile) and name in ("dtype", "T"):
            return owner.dtype if name == "dtype" else self.tl_trans(owner)
        if isinstance(owner, DType) and name == "element_ty":
            return self.typing.derived((name, owner), ANYTHING)
        return self.unknown(name, owner)


def _is_axis(axis: Thing, rank: int) -> bool:
    return type(axis) is int and -rank <= axis < rank


@cache
def _accepts(function: str, count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(getattr(Language, f"tl_{function}")).bind(None, *[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
