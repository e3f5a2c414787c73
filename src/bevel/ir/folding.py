"""Local, exact rules that the builder applies to each new op. They keep IR in a canonical form:

- constants are folded by the op's own meaning, and stand on the right of a commutative op;
- broadcasts and inserted axes sink below elementwise ops, so each op runs on as few elements as it can;
- `not` is pushed into integer comparisons.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bevel.ir import ops
from bevel.ir.nodes import FALSE, TRUE, Const, Op, OpDef, Value, const, is_const
from bevel.ir.open_constants import fold_open
from bevel.ir.types import I1, Shape

if TYPE_CHECKING:
    from bevel.ir.builder import Builder

Rule = Callable[["Builder", Op], Value | None]
_RULES: dict[OpDef, Rule] = {}
HAVE_RULES = set(ops.ACCESSES)  # besides the elementwise ops


def fold(b: Builder, op: Op) -> tuple[Value, ...] | None:
    """Results of the same types and values as those of `op`, made in a simpler way; or None."""
    kind = op.kind
    if kind in ops.ACCESSES:
        return _fold_access(b, op)
    simpler = _fold_elementwise(b, op) if kind.elementwise else None
    if simpler is None and kind in _RULES:
        simpler = _RULES[kind](b, op)
    return None if simpler is None else (b.broadcast(simpler, op.results[0].shape),)


def unbroadcast(value: Value) -> Value:
    return value.op.args[0] if value.op is not None and value.op.kind is ops.BROADCAST else value


def _fold_elementwise(b: Builder, op: Op) -> Value | None:
    args = op.args
    if (not args or isinstance(args[0], Const)) and all(isinstance(arg, Const) for arg in args):
        if op.kind.meaning is None or any(x.dtype.is_open for x in (op.result, *args)):
            return fold_open(op, [arg for arg in args if isinstance(arg, Const)])
        with np.errstate(all="ignore"):
            arrays = [arg.array for arg in args if isinstance(arg, Const)]
            return Const.from_array(op.result.dtype, op.kind.meaning(op, *arrays))
    if op.kind.commutative and isinstance(args[0], Const):
        return b.emit(op.kind, args[::-1], op.attrs, op.named)[0]
    if not op.results[0].shape or op.named:
        return None
    narrow = tuple(map(unbroadcast, args))
    if narrow != args:
        return b.emit(op.kind, narrow, op.attrs)[0]
    views = [arg.defined_by(ops.RESHAPE) for arg in args if arg.shape]
    first = views[0]
    if first is None or ops.source_axes(first) is None:
        return None
    if not all(view and view.args[0].shape == first.args[0].shape and view.shape == first.shape for view in views):
        return None
    sources = [arg.op.args[0] if arg.shape and arg.op else arg for arg in args]
    return b.reshape(b.emit(op.kind, sources, op.attrs)[0], first.shape)


def _fold_access(b: Builder, op: Op) -> tuple[Value, ...] | None:
    args = tuple(map(unbroadcast, op.args))
    named = {name: tuple(map(unbroadcast, values)) for name, values in op.named.items()}
    masks = tuple(dict.fromkeys(mask for mask in named.get("mask", ()) if mask is not TRUE))
    if FALSE in masks:
        fill = op.one("fill")
        return tuple(b.broadcast(fill or const(0, result.dtype), result.shape) for result in op.results)
    if "mask" in named:
        named["mask"] = masks
    if "unless" in named and named["unless"][0] is FALSE:
        del named["unless"]
    if not masks and "box" not in named:
        named.pop("fill", None)
    return b.emit(op.kind, args, op.attrs, named) if args != op.args or named != op.named else None


def _rule(*kinds: OpDef) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        HAVE_RULES.update(kinds)
        return rule

    return register


def is_identity(kind: OpDef, operand: Value) -> bool:
    """Whether `x kind operand` has the bits of x, for every x."""
    if not isinstance(operand, Const):
        return False
    if operand.dtype.kind == "unknown":
        return (kind, operand.number) in ((ops.MUL, 1), (ops.SUB, 0))
    if kind.name in ops.COMBINERS:
        return operand is ops.identity(kind.name, operand.dtype)
    if kind in (ops.DIV, ops.DIVU):
        return operand.number == 1 and operand.dtype is not I1
    return kind in (ops.SUB, ops.SHL, ops.SHR, ops.SHRU, ops.ADDPTR) and operand.bits == 0


@_rule(ops.DIV, ops.DIVU, ops.SHL, ops.SHR, ops.SHRU, ops.ADDPTR)
def _identity(b: Builder, op: Op) -> Value | None:
    return op.args[0] if is_identity(op.kind, op.args[1]) else None


@_rule(ops.MIN, ops.MAX, ops.MINU, ops.MAXU, ops.MINIMUM, ops.MAXIMUM, ops.AND, ops.OR)
def _idempotent(b: Builder, op: Op) -> Value | None:
    x, y = op.args
    if x is y or ((inner := x.defined_by(op.kind)) and y in inner.args):
        return x
    if (inner := y.defined_by(op.kind)) and x in inner.args:
        return y
    if (op.kind is ops.AND and y is const(0, y.dtype)) or (op.kind is ops.OR and y is const(-1, y.dtype)):
        return y
    return _identity(b, op)


@_rule(ops.ADD, ops.MUL)
def _add_or_multiply(b: Builder, op: Op) -> Value | None:
    x, y = op.args
    if x.dtype.is_int and isinstance(y, Const):
        if op.kind is ops.MUL and y.number == 0:
            return y
        if (inner := x.defined_by(op.kind)) and isinstance(inner.args[1], Const):
            return b(op.kind, inner.args[0], b(op.kind, inner.args[1], y))
    return _identity(b, op)


@_rule(ops.SUB)
def _difference(b: Builder, op: Op) -> Value | None:
    x, y = op.args
    return const(0, x.dtype) if x is y and x.dtype.is_int else _identity(b, op)


@_rule(ops.REM, ops.REMU)
def _remainder(b: Builder, op: Op) -> Value | None:
    return const(0, op.result.dtype) if op.result.dtype.is_int and is_const(op.args[1], 1) else None


@_rule(ops.XOR)
def _exclusive_or(b: Builder, op: Op) -> Value | None:
    x, y = op.args
    if x is y:
        return const(0, x.dtype)
    if y is TRUE and x.op is not None:
        if x.op.kind is ops.XOR and x.op.args[1] is TRUE:
            return x.op.args[0]
        if x.op.kind in ops.OPPOSITE and (x.op.args[0].dtype.is_int or x.op.kind.commutative):
            return b.emit(ops.OPPOSITE[x.op.kind], x.op.args[::-1], named=op.named)[0]
    return _identity(b, op)


@_rule(*ops.OPPOSITE)
def _comparison(b: Builder, op: Op) -> Value | None:
    x, y = op.args
    if not x.dtype.is_int:
        return None
    if x is y:
        return TRUE if op.kind in (ops.EQ, ops.LE, ops.LEU) else FALSE
    if op.kind.commutative and is_const(y, 0):
        widened = x.defined_by(ops.CAST)
        flag = widened.args[0] if widened and widened.args[0].dtype is I1 else x
        if flag.dtype is I1:
            return flag if op.kind is ops.NE else b.negate(flag)
    return None


@_rule(ops.SELECT)
def _select(b: Builder, op: Op) -> Value | None:
    condition, x, y = op.args
    if isinstance(condition, Const) or x is y:
        return y if condition is FALSE else x
    if y is FALSE:
        return b(ops.AND, condition, x)
    return b(ops.OR, condition, y) if x is TRUE else None


@_rule(ops.CAST)
def _cast(b: Builder, op: Op) -> Value | None:
    (x,), to = op.args, op.result.dtype
    if x.dtype is to:
        return x
    if to.is_int and to is not I1 and (whole := x.defined_by(ops.MATH["trunc"])) and not whole.named:
        return b.emit(op.kind, whole.args, op.attrs, op.named)[0]
    inner = x.defined_by(ops.CAST)
    # An eight-bit float saturates, so its infinities do not come back.
    is_lossless = x.dtype.kind == to.kind and x.dtype.bits > to.bits and (to.is_int or to.bits > 8)
    return inner.args[0] if inner and inner.args[0].dtype is to and is_lossless else None


@_rule(ops.BITCAST)
def _bitcast(b: Builder, op: Op) -> Value | None:
    (x,), to = op.args, op.result.dtype
    inner = x.defined_by(ops.BITCAST)
    if x.dtype is to or inner:
        return b.bitcast(inner.args[0] if inner else x, to)
    moved = x.defined_by(ops.ADDPTR)
    if moved and to.is_pointer and to.target.size == x.dtype.target.size:
        return b(ops.ADDPTR, b.bitcast(moved.args[0], to), moved.args[1])
    return None


@_rule(ops.BROADCAST)
def _broadcast(b: Builder, op: Op) -> Value | None:
    (x,) = op.args
    if x.shape == op.shape or x.defined_by(ops.BROADCAST):
        return unbroadcast(x)
    return b.reshape(x, ()) if x.shape and all(extent == 1 for extent in x.shape) else None


@_rule(ops.IOTA)
def _iota(b: Builder, op: Op) -> Value | None:
    return const(0) if op.shape == (1,) else None


@_rule(ops.INSIDE)
def _inside(b: Builder, op: Op) -> Value | None:
    spans = [(lo.number, hi.number) for lo, hi in op.box() if isinstance(lo, Const) and isinstance(hi, Const)]
    if any(lo >= hi for lo, hi in spans):
        return FALSE
    return TRUE if spans == [(0, extent) for extent in op.shape] else None


@_rule(ops.RESHAPE, ops.TRANSPOSE)
def _relabel(b: Builder, op: Op) -> Value | None:
    (x,), axes = op.args, ops.source_axes(op)
    source = unbroadcast(x)
    if not source.shape or (op.kind is ops.RESHAPE and x.shape == op.shape):
        return source
    if inner := x.defined_by(op.kind):
        if op.kind is ops.RESHAPE:
            return b.reshape(inner.args[0], op.shape)
        return b(ops.TRANSPOSE, inner.args[0], order=tuple(inner.attrs["order"][axis] for axis in op.attrs["order"]))
    if axes is None:
        return None
    walked = [axis for axis in axes if axis is not None and source.shape[axis] != 1]
    narrow: Shape = tuple(1 if axis is None else source.shape[axis] for axis in axes)
    if walked == sorted(walked) and (source is not x or op.kind is ops.TRANSPOSE):
        return b.reshape(source, narrow)
    return b(ops.TRANSPOSE, source, order=op.attrs["order"]) if source is not x else None


@_rule(ops.TAKE)
def _take(b: Builder, op: Op) -> Value | None:
    (x,), axis = op.args, op.attrs["axis"]
    joined = x.defined_by(ops.CONCAT)
    if joined and joined.attrs["axis"] == axis and x.shape[axis] == 2:
        return b.reshape(joined.args[op.attrs["index"]], op.result.shape)
    return None


@_rule(ops.SLICE)
def _slice(b: Builder, op: Op) -> Value | None:
    """Only the axes along which the operand varies are cut."""
    source, uncut = unbroadcast(op.args[0]), ops.uncut_axes(op)
    if all(extent == 1 or axis in uncut for axis, extent in enumerate(source.shape)):
        return b.broadcast(source, op.shape)
    if source is op.args[0]:
        return None
    shape = tuple(1 if extent == 1 else n for n, extent in zip(op.shape, source.shape))
    offsets = [const(0) if extent == 1 else first for first, extent in zip(op.args[1:], source.shape)]
    return b.broadcast(b(ops.SLICE, source, *offsets, shape=shape, strides=op.attrs["strides"]), op.shape)


@_rule(ops.INSERT)
def _insert(b: Builder, op: Op) -> Value | None:
    return op.args[1] if len(ops.uncut_axes(op)) == len(op.shape) else None


@_rule(ops.REDUCE)
def _reduce(b: Builder, op: Op) -> Value | None:
    if len(op.args) == 1 and op.args[0].shape[op.attrs["axis"]] == 1 and "box" not in op.named:
        return b.reshape(op.args[0], op.result.shape)
    return None


@_rule(ops.ITERATION)
def _iteration(b: Builder, op: Op) -> Value | None:
    return const(0, op.result.dtype) if op.args[0] is op.args[1] else None
