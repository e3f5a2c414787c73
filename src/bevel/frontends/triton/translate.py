"""What each TTIR op without control flow is in tile IR."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, Protocol

from bevel.errors import BevelError, Location
from bevel.frontends import libdevice
from bevel.frontends.triton import compat, promises
from bevel.frontends.triton.ascend import reading
from bevel.frontends.triton.hints import assumptions
from bevel.frontends.triton.syntax import Module, RawBlock, RawOp, parse_type
from bevel.frontends.triton.windows import Item, Window, flatten
from bevel.ir import ops
from bevel.ir.builder import BoundedBuilder, Builder, given
from bevel.ir.nodes import FALSE, TRUE, Const, OpDef, Region, Value, const
from bevel.ir.types import F16, F32, I1, I64, Shape, Type

Rule = Callable[..., Item | Sequence[Item] | None]  # (reader, op, *operands)
_RULES: dict[str, Rule] = {}

_DIRECT = {
    **{f"arith.{name}{kind}": ops.TABLE[name] for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}si": ops.TABLE[name] for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}ui": ops.TABLE[f"{name}u"] for name in ("div", "rem", "min", "max", "shr")},
    **{f"arith.{name}i": ops.TABLE[name] for name in ("and", "or", "xor", "shl")},
    **{f"arith.{name}f": ops.TABLE[name] for name in ("div", "rem", "neg", "minimum", "maximum")},
    **{f"math.{name}": kind for name, kind in ops.MATH.items() if "approximate" not in kind.attrs},
    "arith.minnumf": ops.MIN,
    "arith.maxnumf": ops.MAX,
    "arith.select": ops.SELECT,
    "math.absf": ops.ABS,
    "math.absi": ops.ABS,
    "math.fma": ops.FMA,
    "tt.addptr": ops.ADDPTR,
    "tt.mulhiui": ops.MULHIU,
    "tt.approx_divf": ops.DIV,
    "tt.precise_sqrt": ops.MATH["sqrt"],
}
_REFUSED = {
    "tt.dot_scaled": ("`tl.dot_scaled`", "apply the scales yourself, then call `tl.dot`"),
}


class Reading(Protocol):
    """What the rules use of the reader."""

    b: BoundedBuilder
    module: Module
    polled: Container[Location | None]
    assumed: dict[Value, Value]

    def region(self, blocks: list[RawBlock], like: Sequence[Item]) -> Region: ...
    def refuse(self, what: str, hint: str) -> BevelError: ...


def translate(reader: Reading, op: RawOp, operands: Sequence[Item]) -> Sequence[Item]:
    if kind := _DIRECT.get(op.name):
        return reader.b.emit(kind, flatten(operands))
    if rule := _RULES.get(op.name):
        results = rule(reader, op, *operands)
        return [results] if isinstance(results, Value | Window) else results or []
    unknown = f"the op `{op.name}`", "it may be newer than this Bevel, or belong to one vendor's dialect"
    raise reader.refuse(*_REFUSED.get(op.name, unknown))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _keywords(op: RawOp) -> list[str]:
    return op.text.partition("%")[0].replace(",", " ").split()


@_rule("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
def _hint(reader: Reading, op: RawOp, *operands: Item) -> None:
    """A launch starts when the one before it has ended."""


@_rule("llvm.intr.assume")
def _assume(reader: Reading, op: RawOp, condition: Value) -> None:
    reader.assumed.update(assumptions(reader.b, condition))


@_rule("tt.precise_divf")
def _rounded_quotient(reader: Reading, op: RawOp, x: Value, y: Value) -> Value:
    return reader.b(ops.DIV, x, y, exact=True)


@_rule("math.exp", "math.exp2")
def _exponential(reader: Reading, op: RawOp, x: Value) -> Value:
    return reader.b(ops.MATH[op.name.removeprefix("math.")], x, approximate=True)


@_rule(*compat.BARRIERS)
def _barrier(reader: Reading, op: RawOp) -> None:
    reader.b.emit(ops.BARRIER)


@_rule("arith.constant")
def _constant(reader: Reading, op: RawOp) -> Value:
    digits = re.findall(r"(?:dense<)?([\w.+-]+)", op.text)[0]
    type = parse_type(op.result_type) if " : " in op.text else Type(I1)
    if digits in ("true", "false"):
        scalar = const(digits == "true", type.dtype)
    elif digits.startswith("0x") and type.dtype.is_float:
        scalar = Const.from_bits(type.dtype, int(digits, 16))
    else:
        scalar = const(float(digits) if type.dtype.is_float else int(digits, 0), type.dtype)
    return reader.b.broadcast(scalar, type.shape)


@_rule("ub.poison")
def _poison(reader: Reading, op: RawOp) -> Item:
    if window := Window.of_type(op.result_type):
        return window
    type = parse_type(op.result_type)
    return reader.b.broadcast(const(0, type.dtype), type.shape)


@_rule("tt.get_program_id", "tt.get_num_programs")
def _grid(reader: Reading, op: RawOp) -> Value:
    kind = ops.PROGRAM_ID if op.name == "tt.get_program_id" else ops.NUM_PROGRAMS
    return reader.b(kind, axis="xyz".index(_keywords(op)[0]))


@_rule("tt.make_range")
def _range(reader: Reading, op: RawOp) -> Value:
    start = op.integer("start")
    elements = reader.b(ops.IOTA, shape=(op.integer("end") - start,))
    return reader.b(ops.ADD, elements, start) if start else elements


def _compare(b: Builder, relation: str, x: Value, y: Value, unsigned: bool = False) -> Value:
    if relation in ("gt", "ge"):
        relation, x, y = relation.replace("g", "l"), y, x
    return b(ops.TABLE[relation + "u" * (unsigned and relation[0] == "l")], x, y)


@_rule("arith.cmpi")
def _compare_integers(reader: Reading, op: RawOp, x: Value, y: Value) -> Value:
    predicate = _keywords(op)[0]
    return _compare(reader.b, predicate[-2:], x, y, predicate[0] == "u")


@_rule("arith.cmpf")
def _compare_floats(reader: Reading, op: RawOp, x: Value, y: Value) -> Value:
    b, predicate = reader.b, _keywords(op)[0]

    def ordered(predicate: str) -> Value:
        if predicate == "ord":
            return b(ops.AND, b(ops.EQ, x, x), b(ops.EQ, y, y))
        return b(ops.OR, b(ops.LT, x, y), b(ops.LT, y, x)) if predicate == "one" else _compare(b, predicate[1:], x, y)

    if predicate == "une":
        return b(ops.NE, x, y)
    opposite = {"uno": "ord", "ueq": "one", "ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt"}
    return b.negate(ordered(opposite[predicate])) if predicate in opposite else ordered(predicate)


_CASTS = "extsi extui trunci extf truncf sitofp uitofp fptosi fptoui index_cast index_castui"


@_rule("tt.fp_to_fp", *(f"arith.{name}" for name in _CASTS.split()))
def _cast(reader: Reading, op: RawOp, x: Value) -> Value:
    dtype = parse_type(op.result_type).dtype
    return reader.b(ops.CAST, x, dtype=dtype, unsigned="ui" in op.name, toward_zero=op.attr("rounding") == "rtz")


@_rule("arith.bitcast", "tt.bitcast", "tt.ptr_to_int", "tt.int_to_ptr")
def _bitcast(reader: Reading, op: RawOp, x: Item) -> Item:
    if isinstance(x, Window):
        window = Window.of_type(op.result_type)
        assert window is not None
        return replace(x, base=reader.b.bitcast(x.base, window.base.dtype))
    return reader.b.bitcast(x, parse_type(op.result_type).dtype)


@_rule("tt.clampf")
def _clamp(reader: Reading, op: RawOp, x: Value, low: Value, high: Value) -> Value:
    at_least, at_most = (ops.MAXIMUM, ops.MINIMUM) if op.attr("propagateNan") == "all" else (ops.MAX, ops.MIN)
    return reader.b(at_most, reader.b(at_least, x, low), high)


@_rule("tt.extern_elementwise")
def _extern(reader: Reading, op: RawOp, *args: Value) -> Value:
    symbol = reader.module.string(op.attr("symbol") or "")
    if symbol.startswith(reading.PREFIX):
        return reading.read_call(reader.b, symbol, args, parse_type(op.result_type))
    result = libdevice.call(reader.b, symbol, args, parse_type(op.result_type).dtype)
    if result is None:
        raise reader.refuse(f"a call of the external function `{symbol}`", "docs/triton.md lists what libdevice offers")
    return result


@_rule("tt.splat", "tt.broadcast")
def _broadcast(reader: Reading, op: RawOp, x: Value) -> Value:
    return reader.b.broadcast(x, parse_type(op.result_type).shape)


@_rule("tt.expand_dims", "tt.reshape", "tt.unsplat")
def _reshape(reader: Reading, op: RawOp, x: Value) -> Value:
    return reader.b.reshape(x, () if op.name == "tt.unsplat" else parse_type(op.result_type).shape)


@_rule("tt.trans")
def _transpose(reader: Reading, op: RawOp, x: Value) -> Value:
    return reader.b(ops.TRANSPOSE, x, order=op.integers("order"))


@_rule("tt.dot")
def _dot(reader: Reading, op: RawOp, x: Value, y: Value, addend: Value) -> Value:
    b = reader.b
    if x.dtype.is_float and x.dtype.bits == 8 and op.integer("maxNumImpreciseAcc", 0) < x.shape[-1]:
        x, y = b.cast(x, F16), b.cast(y, F16)  # exact, and summed in full float32, which wgmma's fp8 is not
    precision = op.attr("inputPrecision") if x.dtype is F32 else None
    return b(ops.DOT, x, y, addend, tf32=precision == "tf32", tf32x3=precision in ("tf32x3", "bf16x3"))


@_rule("tt.elementwise_inline_asm")
def _inline_ptx(reader: Reading, op: RawOp, *sources: Value) -> Sequence[Value]:
    b, pack = reader.b, op.integer("packed_element")
    results = op.text.rpartition("->")[2].partition(" loc(")[0]
    types = [parse_type(text) for text in re.findall(r"tensor<.*?>+|!tt\.ptr<.*?>|\w+", results)]
    text, constraints = (reader.module.string(x) for x in (op.text.split()[0], op.attr("constraints") or ""))
    if compat.GRID_DEPENDENCY_PTX.fullmatch(text):
        return [b.broadcast(const(0, type.dtype), type.shape) for type in types]
    dtypes, is_pure = tuple(type.dtype for type in types), op.attr("pure") == "true"
    attrs = given(text=text, constraints=constraints, pack=pack, results=dtypes, pure=is_pure)
    if not types[0].shape:
        return b.emit(ops.INLINE_PTX, [x for x in sources for _ in range(pack)], attrs)[::pack]

    def body(elements: Sequence[Value]) -> Region:
        return b.region(
            [Type(x.dtype) for x in elements], lambda *xs: b.emit(ops.INLINE_PTX, xs if sources else (), attrs)
        )

    return _mapped(b, sources or [b.broadcast(FALSE, types[0].shape)], pack, body)


@_rule("tt.cat")
def _concat(reader: Reading, op: RawOp, x: Value, y: Value) -> Value:
    if x.shape == y.shape:
        return reader.b(ops.CONCAT, x, y, axis=0)
    whole = reader.b.broadcast(const(0, x.dtype), parse_type(op.result_type).shape)
    for part, offset in ((x, 0), (y, x.shape[0])):
        whole = reader.b(ops.INSERT, whole, part, const(offset), strides=(1,))
    return whole


@_rule("tt.join")
def _join(reader: Reading, op: RawOp, *pair: Value) -> Value:
    return _stack(reader.b, pair)


def _stack(b: Builder, tiles: Sequence[Value]) -> Value:
    """A power of two of like tiles, along a new last axis."""
    shape = tiles[0].shape
    parts = [b.reshape(tile, (*shape, 1)) for tile in tiles]
    while len(parts) > 1:
        parts = [b(ops.CONCAT, x, y, axis=len(shape)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@_rule("tt.split")
def _split(reader: Reading, op: RawOp, x: Value) -> list[Value]:
    return [reader.b(ops.TAKE, x, axis=len(x.shape) - 1, index=index) for index in (0, 1)]


@_rule("tt.gather")
def _gather(reader: Reading, op: RawOp, source: Value, index: Value) -> Value:
    return reader.b(ops.GATHER, source, index, axis=op.integer("axis"))


@_rule("tt.histogram")
def _histogram(reader: Reading, op: RawOp, x: Value, mask: Value = TRUE) -> Value:
    return reader.b(ops.HISTOGRAM, x, mask, shape=parse_type(op.result_type).shape)


def _named_combiner(region: Region) -> str | None:
    if len(region.ops) == 1 and len(region.params) == 2:
        (step,) = region.ops
        if step.kind.name in ops.COMBINERS and set(step.args) == set(region.params) and region.yields == step.results:
            return step.kind.name
    return None


@_rule("tt.reduce", "tt.scan")
def _combine(reader: Reading, op: RawOp, *sources: Value) -> Sequence[Value]:
    region = reader.region(op.regions[0], [Value(Type(x.dtype)) for x in sources] * 2)
    name = _named_combiner(region)
    attrs = given(axis=op.integer("axis"), combine=name, reverse=op.attr("reverse") == "true")
    return reader.b.emit(ops.TABLE[op.name[3:]], sources, attrs, regions=[] if name else [region])


@_rule("tt.map_elementwise")
def _map(reader: Reading, op: RawOp, *sources: Value) -> Sequence[Value]:
    def body(elements: Sequence[Value]) -> Region:
        return reader.region(op.regions[0], [Value(Type(x.dtype)) for x in elements])

    return _mapped(reader.b, sources, op.integer("pack"), body)


def _mapped(
    b: Builder, sources: Sequence[Value], pack: int, body: Callable[[Sequence[Value]], Region]
) -> Sequence[Value]:
    """A scalar function of `pack` neighbouring elements of each source."""
    shape = sources[0].shape
    if pack > 1:
        # Rows stay rows if they can, so that a tile keeps its layout and its indices need no division.
        *rows, columns = shape if shape[-1] % pack == 0 else (math.prod(shape),)
        groups = [b.reshape(x, (*rows, columns // pack, pack)) for x in sources]
        sources = tuple(b(ops.TAKE, x, axis=len(rows) + 1, index=index) for x in groups for index in range(pack))
    results = b.emit(ops.MAP, sources, regions=[body(sources)])
    if pack > 1:
        return [b.reshape(_stack(b, results[at : at + pack]), shape) for at in range(0, len(results), pack)]
    return results


def _access(
    b: Builder,
    kind: OpDef,
    shape: Shape,
    args: Sequence[Value],
    masks: Sequence[Value],
    fill: Sequence[Value] = (),
    **attrs: Any,
) -> Sequence[Value]:
    return b.emit(kind, args, given(shape=shape, **attrs), {"mask": masks, "fill": fill})


def _cache_operator(op: RawOp) -> str | None:
    """None for the defaults."""
    name = op.attr("cacheModifier") or op.attr("cache_modifier")
    return None if name in ("none", "ca", "wb") else name


@_rule("tt.load")
def _load(reader: Reading, op: RawOp, source: Item, *rest: Value) -> Sequence[Value]:
    b, is_volatile = reader.b, op.attr("isVolatile") == "true" or reader.b.loc in reader.polled
    attrs = given(volatile=is_volatile, cache=_cache_operator(op))
    if isinstance(source, Value):
        return _access(b, ops.LOAD, source.shape, [source], rest[:1], rest[1:], **attrs)
    shape, pointers, masks = source.access(b, op.integers("boundaryCheck"))
    padding = op.integer("padding", 0)
    fill = [replace(source, pads_with_nan=const(padding == compat.PAD_NAN, I1)).padding(b)] if padding else []
    return _access(b, ops.LOAD, shape, [pointers], masks, fill, **attrs)


@_rule("tt.store")
def _store(reader: Reading, op: RawOp, target: Item, value: Value, *masks: Value) -> None:
    if isinstance(target, Value):
        _access(reader.b, ops.STORE, target.shape, [target, value], masks, cache=_cache_operator(op))
    else:
        shape, pointers, edges = target.access(reader.b, op.integers("boundaryCheck"))
        _access(reader.b, ops.STORE, shape, [pointers, value], edges, cache=_cache_operator(op))


_UPDATES = {"fadd": "add", "exch": "swap", "umax": "maxu", "umin": "minu"}
_ATOMIC_FORMS = {"tt.atomic_cas": ("compare_swap", 2), "tt.atomic_load": ("read", 0), "tt.atomic_store": ("swap", 1)}


@_rule("tt.atomic_rmw", *_ATOMIC_FORMS)
def _atomic(reader: Reading, op: RawOp, pointers: Value, *rest: Value) -> Sequence[Value]:
    *update, order, scope = _keywords(op)
    combine, count = _ATOMIC_FORMS.get(op.name) or (_UPDATES.get(update[0], update[0]), 1)
    args, masks = [pointers, *rest[:count]], rest[count:]
    return _access(reader.b, ops.ATOMIC, pointers.shape, args, masks, combine=combine, order=order, scope=scope)


@_rule("tt.atomic_poll")
def _poll(reader: Reading, op: RawOp, pointers: Value, expected: Value, timeout: Value | None = None) -> Value:
    b, (order, scope), shape = reader.b, _keywords(op), pointers.shape
    start = b(ops.CLOCK) if timeout else None

    def test(done: Value) -> list[Value]:
        (seen,) = _access(b, ops.ATOMIC, shape, [pointers], [b.negate(done)], combine="read", order=order, scope=scope)
        done = b(ops.OR, done, b(ops.EQ, seen, expected))
        waiting = b.negate(b(ops.REDUCE, b.reshape(done, (math.prod(shape),)), axis=0, combine="and"))
        if timeout and start:
            waiting = b(ops.AND, waiting, b(ops.LTU, b(ops.SUB, b(ops.CLOCK), start), timeout))
        return [waiting, done]

    return b.loop_while(test, lambda done: [done], [b.broadcast(FALSE, shape)])[0]


@_rule("tt.make_tensor_ptr", "tt.make_tensor_descriptor")
def _make_window(reader: Reading, op: RawOp, base: Value, *sizes: Value) -> Window:
    window = Window.of_type(re.findall(r"(?:!tt\.\w+)?<(?:tensor<)?\d+x.*", op.result_type)[0])
    assert window is not None
    scalars = [base, const(op.integer("padding", 0) == compat.PAD_NAN, I1), *(reader.b.cast(x, I64) for x in sizes)]
    return window.with_scalars(iter([*scalars, *window.offsets]))


@_rule("tt.advance")
def _advance(reader: Reading, op: RawOp, window: Window, *by: Value) -> Window:
    return window.moved(reader.b, by)


@_rule(*(f"tt.descriptor_{verb}" for verb in ("load", "gather", "store", "scatter", "reduce")))
def _through_descriptor(reader: Reading, op: RawOp, window: Window, *rest: Value) -> Sequence[Value]:
    b, rank = reader.b, len(window.block)
    offsets, rows = list(rest[:rank]), None
    if op.name.endswith(("gather", "scatter")):
        rows, offsets[0] = offsets[0], const(0)
    shape, pointers, masks = window.moved(b, offsets).access(b, range(rank), rows)
    if len(rest) == rank:
        (loaded,) = _access(b, ops.LOAD, shape, [pointers], masks, [window.padding(b)], cache=_cache_operator(op))
        return [b.reshape(loaded, parse_type(op.result_type).shape)]
    args = [pointers, b.reshape(rest[rank], shape)]
    if not op.name.endswith("reduce"):
        return _access(b, ops.STORE, shape, args, masks)
    combine = _keywords(op)[0]
    combine += "u" * (window.is_unsigned and combine in ("min", "max"))
    return _access(b, ops.ATOMIC, shape, args, masks, combine=combine, order="relaxed", scope="gpu")


def _program(b: Builder) -> dict[str, list[Value]]:
    return {"program": [b(ops.PROGRAM_ID, axis=axis) for axis in range(3)]}


@_rule("tt.print")
def _print(reader: Reading, op: RawOp, *values: Value) -> None:
    b, text = reader.b, reader.module.first_string(op.text)
    if text.startswith(promises.MARK):
        _, claim, *numbers = text.split()
        b.emit(ops.PROMISE, values, {"claim": claim, "numbers": tuple(map(int, numbers))})
        return
    if not values:
        b.emit(ops.PRINT, (), {"text": text}, _program(b))
    for position, (value, is_signed) in enumerate(zip(values, op.integers("isSigned"), strict=True)):
        label = f"{text}(operand {position}) " if len(values) > 1 else text
        in_hex = op.attr("hex") == "true" or value.dtype.is_pointer
        b.emit(
            ops.PRINT, [value], given(text=label, hex=in_hex, unsigned=not is_signed, extents=value.shape), _program(b)
        )


@_rule("tt.assert")
def _assert(reader: Reading, op: RawOp, condition: Value) -> None:
    reader.b.emit(ops.ASSERT, [condition], {"text": reader.module.first_string(op.text)}, _program(reader.b))
