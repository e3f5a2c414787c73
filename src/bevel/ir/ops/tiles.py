"""Ops that make tiles, move elements about, or combine many elements into one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from bevel.ir import numerics
from bevel.ir.nodes import Const, Machine, Op, OpDef, Value, const, is_const
from bevel.ir.ops import elementwise as e
from bevel.ir.ops.rules import (
    Extents,
    Flag,
    Integers,
    box_lanes,
    box_slices,
    common_dtype,
    declare,
    expect,
    expect_axis,
    expect_box,
    expect_fit,
    expect_kind,
    expect_region,
    operands,
)
from bevel.ir.types import F32, I1, I32, Array, DType, Shape, Type

_SHAPE = {"shape": Extents}


def _infer_iota(op: Op) -> list[Type]:
    expect(not op.args and len(op.attrs["shape"]) == 1, "it takes no operands, and has one axis")
    return [Type(I32, op.attrs["shape"])]


def _infer_inside(op: Op) -> list[Type]:
    operands(op, 0)
    expect_box(op, "box", len(op.attrs["shape"]))
    return [Type(I1, op.attrs["shape"])]


def _infer_broadcast(op: Op) -> list[Type]:
    (x,) = operands(op, 1)
    expect_fit([x], x.dtype, op.attrs["shape"], "operand")
    return [Type(x.dtype, op.attrs["shape"])]


def _infer_reshape(op: Op) -> list[Type]:
    (x,), shape = operands(op, 1), op.attrs["shape"]
    only_units_differ = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
    expect(only_units_differ or x.type.elements == math.prod(shape), f"{x.type} cannot take the shape {list(shape)}")
    return [Type(x.dtype, shape)]


def _infer_transpose(op: Op) -> list[Type]:
    (x,), order = operands(op, 1), op.attrs["order"]
    expect(sorted(order) == list(range(len(x.shape))), f"{list(order)} is no order of the axes of {x.type}")
    return [Type(x.dtype, tuple(x.shape[axis] for axis in order))]


def _infer_concat(op: Op) -> list[Type]:
    a, b = operands(op, 2)
    expect(a.type == b.type, f"{a.type} and {b.type} differ")
    axis = expect_axis(op, a.shape)
    return [Type(a.dtype, (*a.shape[:axis], 2 * a.shape[axis], *a.shape[axis + 1 :]))]


def _infer_take(op: Op) -> list[Type]:
    (x,) = operands(op, 1)
    axis = expect_axis(op, x.shape)
    expect(0 <= op.attrs["index"] < x.shape[axis], "its index is out of range")
    return [Type(x.dtype, without_axis(x.shape, axis))]


def _infer_gather(op: Op) -> list[Type]:
    source, index = operands(op, 2)
    axis = expect_axis(op, source.shape)
    expect_kind(index.dtype, "int")
    matches = len(source.shape) == len(index.shape)
    expect(matches and without_axis(source.shape, axis) == without_axis(index.shape, axis), "its other axes differ")
    return [Type(source.dtype, index.shape)]


def _gather(op: Op, source: Array, index: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take_along_axis(
        source, np.minimum(numerics.unsigned(index).astype(np.uint64), source.shape[axis] - 1), axis
    )


def _expect_window(op: Op, whole: Value, shape: Shape, offsets: Sequence[Value]) -> None:
    rank = len(whole.shape)
    expect(0 < rank == len(shape) == len(offsets) == len(op.attrs["strides"]), "it needs one of each for each axis")
    expect_fit(offsets, I32, (), "offset")


def _infer_slice(op: Op) -> list[Type]:
    source, *offsets = op.args
    _expect_window(op, source, op.attrs["shape"], offsets)
    return [Type(source.dtype, op.attrs["shape"])]


def _infer_insert(op: Op) -> list[Type]:
    whole, part, *offsets = op.args
    _expect_window(op, whole, part.shape, offsets)
    expect(whole.dtype is part.dtype, f"{part.type} cannot be a part of {whole.type}")
    expect(min(op.attrs["strides"]) > 0, "its strides must be positive")
    return [whole.type]


def _places(op: Op, shape: Shape, offsets: Sequence[Array]) -> list[Array]:
    return [int(first) + np.arange(n) * stride for first, n, stride in zip(offsets, shape, op.attrs["strides"])]


def _slice(op: Op, source: Array, *offsets: Array) -> Array:
    places = zip(_places(op, op.shape, offsets), source.shape)
    return source[np.ix_(*(np.where((at >= 0) & (at < extent), at, extent - 1) for at, extent in places))]


def _insert(op: Op, whole: Array, part: Array, *offsets: Array) -> Array:
    places, result = _places(op, part.shape, offsets), whole.copy()
    fits = [(at >= 0) & (at < extent) for at, extent in zip(places, whole.shape)]
    result[np.ix_(*(at[fit] for at, fit in zip(places, fits)))] = part[np.ix_(*fits)]
    return result


def window_of(op: Op) -> tuple[Shape, Sequence[Value]]:
    """The shape and the offsets of the part that a slice reads, or that an insert writes."""
    return (op.shape, op.args[1:]) if op.kind is SLICE else (op.args[1].shape, op.args[2:])


def uncut_axes(op: Op) -> list[int]:
    """Those along which the part of a slice or an insert is the whole."""
    axes = enumerate(zip(*window_of(op), op.attrs["strides"], op.args[0].shape))
    return [k for k, (n, first, stride, extent) in axes if is_const(first, 0) and n == extent and 1 in (stride, n)]


def _infer_shuffle(op: Op) -> list[Type]:
    a, b = operands(op, 2)
    expect(a.type == b.type and len(a.shape) == 1, "it takes two like tiles of one axis")
    expect(all(0 <= lane < 2 * a.shape[0] for lane in op.attrs["order"]), "a lane is out of range")
    return [Type(a.dtype, (len(op.attrs["order"]),))]


def _infer_histogram(op: Op) -> list[Type]:
    x, mask = operands(op, 2)
    expect_kind(x.dtype, "int")
    expect(len(x.shape) == len(op.attrs["shape"]) == 1, "it has one axis")
    expect_fit([mask], I1, x.shape, "mask")
    return [Type(I32, op.attrs["shape"])]


def _histogram(op: Op, x: Array, mask: Array) -> Array:
    (bins,), wide = op.shape, numerics.unsigned(x).astype(np.uint64)
    return np.bincount(wide[mask & (wide < bins)].astype(np.int64), minlength=bins).astype(np.int32)


def without_axis(items: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    return (*items[:axis], *items[axis + 1 :])


def _view(name: str, infer: Callable[[Op], list[Type]], meaning: Callable[..., Any], **attrs: Any) -> OpDef:
    return declare(OpDef(name, infer, meaning, attrs=attrs))


IOTA = _view("iota", _infer_iota, lambda op: np.arange(op.shape[0], dtype=np.int32), shape=Extents)
BROADCAST = _view("broadcast", _infer_broadcast, lambda op, x: np.broadcast_to(x, op.shape), shape=Extents)
RESHAPE = _view("reshape", _infer_reshape, lambda op, x: x.reshape(op.shape), shape=Extents)
TRANSPOSE = _view("transpose", _infer_transpose, lambda op, x: x.transpose(op.attrs["order"]), order=Integers)
CONCAT = _view("concat", _infer_concat, lambda op, *xs: np.concatenate(xs, op.attrs["axis"]), axis=int)
TAKE = _view("take", _infer_take, lambda op, x: x.take(op.attrs["index"], op.attrs["axis"]), axis=int, index=int)
GATHER = _view("gather", _infer_gather, _gather, axis=int)  # an index out of range reads the last element
# Along each axis, element i of the part is element `offset + i * stride` of the whole. Out of range, a slice reads the
# last element, and an insert writes nothing.
SLICE = _view("slice", _infer_slice, _slice, shape=Extents, strides=Integers)
INSERT = _view("insert", _infer_insert, _insert, strides=Integers)
SHUFFLE = _view("shuffle", _infer_shuffle, lambda op, *xs: np.concatenate(xs)[list(op.attrs["order"])], order=Integers)
HISTOGRAM = _view("histogram", _infer_histogram, _histogram, shape=Extents)
# The mask that is true inside a box.
INSIDE = declare(
    OpDef("inside", _infer_inside, execute=lambda m, op: [box_lanes(m, op, op.shape)], attrs=_SHAPE, named=("box",))
)


def source_axes(op: Op) -> tuple[int | None, ...] | None:
    """For an op that only relabels axes: the operand's axis that each result axis walks. None for other ops."""
    if op.kind is TRANSPOSE:
        order: Shape = op.attrs["order"]
        return tuple(axis if op.args[0].shape[axis] != 1 else None for axis in order)
    if op.kind is BROADCAST:
        source = op.args[0].shape
        return tuple(axis if source and source[axis] != 1 else None for axis in range(len(op.shape)))
    if op.kind is RESHAPE:
        walked = [axis for axis, extent in enumerate(op.args[0].shape) if extent != 1]
        if [op.args[0].shape[axis] for axis in walked] == [extent for extent in op.shape if extent != 1]:
            return tuple(None if extent == 1 else walked.pop(0) for extent in op.shape)
    return None


COMBINERS = {kind.name: kind for kind in (e.ADD, e.MUL, e.AND, e.OR, e.XOR)}
COMBINERS |= {kind.name: kind for kind in (e.MIN, e.MAX, e.MINU, e.MAXU, e.MINIMUM, e.MAXIMUM)}
Combiner: Any = Literal[tuple(COMBINERS)]


@functools.lru_cache(256)
def identity(combine: str, dtype: DType) -> Const:
    """The value that changes nothing under a combiner, not even the sign of a zero."""
    if dtype.is_float:
        numbers = {"add": -0.0, "mul": 1.0, "min": math.nan, "max": math.nan, "minimum": math.inf, "maximum": -math.inf}
        return const(numbers[combine], dtype)
    low, high = dtype.limits
    return const({"mul": 1, "and": -1, "minu": -1, "min": high, "max": low}.get(combine, 0), dtype)


_ON_INTEGERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_ON_INTEGERS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@functools.lru_cache(256)
def combining(combine: str, dtype: DType) -> Callable[[Array, Array], Array]:
    """What a named combiner does to two arrays."""
    step = Op(COMBINERS[combine], [Value(Type(dtype))] * 2)
    assert step.kind.meaning is not None
    return functools.partial(step.kind.meaning, step)


def check_combiner(op: Op, sources: Sequence[Value]) -> int:
    """A combiner is either named by `combine`, or a region over two scalars of each source."""
    expect(sources and all(x.shape == sources[0].shape for x in sources), "its operands need one shape")
    if op.regions:
        scalars = [Type(x.dtype) for x in sources]
        expect(not op.many("box"), "only a named combiner takes a box")
        expect_region(op.regions[0], scalars * 2, scalars)
    else:
        expect(len(sources) == 1 and op.attrs["combine"] in COMBINERS, "it has no such combiner")
        Op(COMBINERS[op.attrs["combine"]], [sources[0]] * 2)
        expect_box(op, "box", len(sources[0].shape))
    return expect_axis(op, sources[0].shape)


def _combiner(machine: Machine, op: Op, dtype: DType) -> Callable[[list[Array], list[Array]], list[Array]]:
    if op.regions:
        return lambda left, right: machine.run_lanewise(op.body, left + right)
    combine = combining(op.attrs["combine"], dtype)
    return lambda left, right: [combine(*left, *right)]


def combine_lanes(machine: Machine, op: Op, sources: Sequence[Value], scans: bool) -> list[Array]:
    """Reduce or scan, pairing neighbours so that the operands keep their order."""
    arrays, axis, dtype = [machine[x] for x in sources], op.attrs["axis"], sources[0].dtype
    wide = F32 if dtype.is_narrow_float and not op.regions else dtype  # rounded once, at the end
    if wide is not dtype:
        arrays = [numerics.convert(arrays[0], dtype, wide)]
    if op.many("box"):
        inside = box_lanes(machine, op, sources[0].shape)
        arrays = [np.where(inside, arrays[0], identity(op.attrs["combine"], wide).array)]
    if dtype.is_int and dtype is not I1 and not (scans or op.regions):  # exact in any order, so NumPy may choose
        x = numerics.unsigned(arrays[0]) if op.attrs["combine"].endswith("u") else arrays[0]
        return [np.asarray(_ON_INTEGERS[op.attrs["combine"].rstrip("u")].reduce(x, axis, x.dtype)).view(dtype.numpy)]
    combine = _combiner(machine, op, wide)
    direction = -1 if "reverse" in op.attrs else 1
    arrays = [np.moveaxis(x, axis, 0)[::direction] for x in arrays]
    if scans:
        for distance in (1 << k for k in range((len(arrays[0]) - 1).bit_length())):
            merged = combine([x[:-distance] for x in arrays], [x[distance:] for x in arrays])
            arrays = [np.concatenate([x[:distance], y]) for x, y in zip(arrays, merged)]
        arrays = [np.moveaxis(x[::direction], 0, axis) for x in arrays]
    else:
        while (count := len(arrays[0])) > 1:
            merged = combine([x[: count - 1 : 2] for x in arrays], [x[1::2] for x in arrays])
            arrays = [np.concatenate([y, x[count // 2 * 2 :]]) for x, y in zip(arrays, merged)]
        arrays = [np.asarray(x[0]) for x in arrays]
    return arrays if wide is dtype else [numerics.convert(arrays[0], wide, dtype)]


def _infer_reduce(op: Op) -> list[Type]:
    axis = check_combiner(op, op.args)
    return [Type(x.dtype, without_axis(x.shape, axis)) for x in op.args]


def _infer_scan(op: Op) -> list[Type]:
    check_combiner(op, op.args)
    return [x.type for x in op.args]


def _infer_map(op: Op) -> list[Type]:
    (body,), shape = op.regions, op.args[0].shape
    expect(all(x.shape == shape for x in op.args), "its operands need one shape")
    expect_region(body, [Type(x.dtype) for x in op.args], [Type(y.dtype) for y in body.yields])
    return [Type(y.dtype, shape) for y in body.yields]


def _combining(name: str, infer: Callable[[Op], list[Type]], *named: str) -> OpDef:
    def execute(machine: Machine, op: Op) -> list[Array]:
        return combine_lanes(machine, op, op.args, scans=name == "scan")

    attrs = {"axis": int, "combine": Combiner, "reverse": Flag}
    return declare(OpDef(name, infer, None, execute, attrs, named, regions=(0, 1)))


REDUCE = _combining("reduce", _infer_reduce, "box")  # elements outside the box take no part
SCAN = _combining("scan", _infer_scan)
MAP = declare(
    OpDef("map", _infer_map, None, lambda m, op: m.run_lanewise(op.body, [m[x] for x in op.args]), regions=(1,))
)


def check_matmul(op: Op, a: Shape, b: Shape, result: Type) -> None:
    expect(len(a) == len(b) == len(result.shape) >= 2, "its operands need one rank, of 2 or more")
    expect(a[-1] == b[-2], f"the inner dimensions differ: {a[-1]} and {b[-2]}")
    expect(a[:-2] == b[:-2] and result.shape == (*a[:-1], b[-1]), f"the result does not fit {result}")
    expect_box(op, "depth", 1)


def _infer_dot(op: Op) -> list[Type]:
    a, b, addend = operands(op, 3)
    expect_kind(addend.dtype, *e.NUMBER)
    expect(a.dtype.kind == b.dtype.kind == addend.dtype.kind, "it mixes integers and floats")
    check_matmul(op, a.shape, b.shape, addend.type)
    if addend.dtype.is_int:
        common_dtype([a, b])
    return [addend.type]


def multiply_matrices(machine: Machine, op: Op, a: Array, b: Array, addend: Array, dtype: DType) -> Array:
    wide = np.float64 if dtype.is_float else np.int64
    (depth,) = box_slices(machine, op, (a.shape[-1],), "depth")
    left, right = a[..., depth].astype(wide), b[..., depth, :].astype(wide)
    total = np.matmul(left, right) + addend.astype(wide)
    if not dtype.is_float:
        return np.asarray(total, dtype.numpy)
    # NumPy starts its sums from 0.0, which loses a sum of negative zeros.
    if left.shape[-1] == a.shape[-1] and (may_be_lost := (total == 0) & np.signbit(addend.astype(wide))).any():
        any_positive = np.matmul(np.signbit(left), np.signbit(right)) | np.matmul(~np.signbit(left), ~np.signbit(right))
        total = np.where(may_be_lost & ~any_positive, -0.0, total)
    return numerics.narrow(total, dtype)


def _dot(machine: Machine, op: Op) -> list[Array]:
    a, b, addend = (machine[x] for x in op.args)
    return [multiply_matrices(machine, op, a, b, addend, op.result.dtype)]


# a @ b + addend. Outside the span `depth` of the inner dimension, both operands count as 0.0.
# With `tf32`, a target may keep only ten bits of each float32 operand's mantissa; with `tf32x3`, twice that.
DOT = declare(
    OpDef(
        "dot",
        _infer_dot,
        execute=_dot,
        attrs={"tf32": Flag, "tf32x3": Flag},
        named=("depth",),
        operands="lhs rhs addend",
    )
)
