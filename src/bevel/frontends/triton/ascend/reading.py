"""What each call of the dialect is in tile IR."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import FALSE, Value
from bevel.ir.types import I32, I64, Type

PREFIX = "ascend:"


def read_call(b: Builder, symbol: str, args: Sequence[Value], result: Type) -> Value:
    name, attrs = json.loads(symbol.removeprefix(PREFIX))
    return _RULES[name](b, result, *args, **attrs) or FALSE


def _slice(b: Builder, result: Type, source: Value, *offsets: Value, strides: list[int]) -> Value:
    shape = result.shape or (1,) * len(offsets)
    return b.reshape(b(ops.SLICE, source, *offsets, shape=shape, strides=tuple(strides)), result.shape)


def _sort(b: Builder, result: Type, x: Value, *, descending: bool, unsigned: bool) -> Value:
    """A bitonic network whose comparators all point one way, so that those past the end can be left out."""
    axis, length = len(x.shape) - 1, x.shape[-1]
    lane = Expr(b, b.axis_index(x.shape, axis))

    def goes_before(one: Expr, other: Expr) -> Expr:
        one, other = (other, one) if descending else (one, other)
        if one.dtype.is_float:
            return (one < other) | (one.eq(one) & other.ne(other))
        return one.below(other) if unsigned else one < other

    def merge(level: Value, tile: Value) -> Sequence[Value]:
        def exchange(step: Value, tile: Value) -> list[Value]:
            half = lane.like(1) << Expr(b, level) - Expr(b, step)
            partner = lane ^ Expr(b, step).eq(0).choose(half * 2 - 1, half)
            partner = (partner < length).choose(partner, lane)
            own, other = Expr(b, tile), Expr(b, b(ops.GATHER, tile, b.broadcast(partner.value, x.shape), axis=axis))
            is_first = lane < partner
            swaps = (is_first & goes_before(other, own)) | (~is_first & goes_before(own, other))
            return [swaps.choose(other, own).value]

        return b.loop(0, b(ops.ADD, level, 1), 1, exchange, [tile])

    return b.loop(0, (length - 1).bit_length(), 1, merge, [x])[0]


def _indexed(
    b: Builder,
    result: Type,
    base: Value,
    *rest: Value,
    shape: list[int],
    axis: int | None,
    checked: list[int],
    use: str,
) -> Value | None:
    """An access to a window of a strided tensor. Each axis has a stride, a start and an end, which the `checked` obey.

    Along `axis`, a tile of indices takes the place of the positions. It is followed by their origin and their bound.
    """
    extents, address, masks = tuple(shape), base, []
    scalars = [Expr(b, b.cast(x, I64)) for x in rest[: 3 * len(shape)]]
    rest = rest[len(scalars) :]
    for k, (stride, start, end) in enumerate(zip(scalars[::3], scalars[1::3], scalars[2::3])):
        position = Expr(b, b.axis_index(extents, k)).to(I64) + start
        masks += [(position >= 0).value, (position < end).value] * (k in checked)
        if k == axis:
            (index, origin, bound), rest = (Expr(b, b.cast(x, I64)) for x in rest[:3]), rest[3:]
            masks += [(index >= 0).value, (index < bound).value]
            position = index + origin
        address = b(ops.ADDPTR, address, (position * stride).value)
    kind, values, fill = (ops.STORE, rest, ()) if use == "store" else (ops.LOAD, (), rest)
    results = b.emit(kind, [address, *values], {"shape": extents}, {"mask": masks, "fill": fill})
    return results[0] if results else None


def _refuse(b: Builder, result: Type, *args: Value, what: str, hint: str) -> None:
    raise BevelError("unsupported-op", f"Bevel cannot compile {what}", b.loc, hint)


def _write(b: Builder, result: Type, buffer: Value, tile: Value) -> None:
    b.emit(ops.PUT_ALL, [buffer, tile])


_RULES: dict[str, Callable[..., Value | None]] = {
    "slice": _slice,
    "insert": lambda b, result, *args, strides: b(ops.INSERT, *args, strides=tuple(strides)),
    "item": lambda b, result, x: b.reshape(x, ()),
    "sort": _sort,
    "indexed": _indexed,
    "alloc": lambda b, result: b.alloc(result.dtype, result.shape, "shared"),
    "read": lambda b, result, buffer: b(ops.GET_ALL, buffer),
    "write": _write,
    "refuse": _refuse,
    "mark": lambda b, result, text: b(ops.OPAQUE, text=text, dtype=I32, shape=()),  # for `cores`
}
