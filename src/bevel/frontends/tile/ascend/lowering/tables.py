"""Indices and masks that depend only on lanes and counters. There are few of those, so each case is worked out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bevel.frontends.tile.values.registers import PICK
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Const, Value, const
from bevel.ir.rewrite import OnDemand
from bevel.ir.types import Array


class Tables(OnDemand[Array | None]):
    """Every value of an integer, or None. The last axis is that of the lanes, and each given counter has one more."""

    def __init__(self, counters: Mapping[Value, Array] | None = None) -> None:
        super().__init__()
        self.memo.update(counters or {})

    def inputs(self, value: Value) -> Iterable[Value]:
        return super().inputs(value) if value.dtype.is_int else ()

    def compute(self, value: Value) -> Array | None:
        if isinstance(value, Const) and value.dtype.is_int:
            return value.array
        op = value.op
        args = [found for x in self.inputs(value) if (found := self.memo[x]) is not None]
        if op is None or not op.is_pure or not value.dtype.is_int or len(args) < len(op.args):
            return None
        if op.kind is ops.IOTA:
            return np.arange(value.shape[0], dtype=np.int32)
        if op.kind is ops.BROADCAST:
            return args[0]
        if op.kind is PICK:
            return _picked(args[0], args[1])
        if op.kind is ops.ITERATION:
            return np.asarray((args[0] - args[1]) // args[2])
        with np.errstate(all="ignore"):
            return np.asarray(op.kind.meaning(op, *args)) if op.kind.elementwise and op.kind.meaning else None

    def of_lanes(self, value: Value, lanes: int) -> Array | None:
        return None if (table := self[value]) is None else np.broadcast_to(table, (*table.shape[:-1], lanes))

    def uniform(self, value: Value) -> Const | None:
        table = self[value]
        return const(int(table.flat[0]), value.dtype) if table is not None and (table == table.flat[0]).all() else None


def _picked(tile: Array, index: Array) -> Array:
    if tile.shape[-1:] in ((), (1,)):
        return tile
    rank = max(tile.ndim, index.ndim)
    return np.take_along_axis(np.array(tile, ndmin=rank), np.array(index, ndmin=rank), -1)


def grid(extents: Sequence[int]) -> list[Array]:
    return list(np.meshgrid(*(np.arange(n, dtype=np.int32) for n in extents), indexing="ij", sparse=True))


class Line(NamedTuple):
    """`first + sum(steps * indices)`."""

    first: int
    steps: tuple[int, ...]

    @classmethod
    def through(cls, table: Array, shape: Sequence[int]) -> Line | None:
        table = np.broadcast_to(table, shape).astype(np.int64)
        first = int(table.flat[0])
        steps = tuple(int(table.take(min(n - 1, 1), axis).flat[0]) - first for axis, n in enumerate(shape))
        return cls(first, steps) if (table == first + sum(x * k for x, k in zip(grid(shape), steps))).all() else None

    def at(self, b: Builder, indices: Sequence[Value]) -> Value:
        total: Value = const(0)
        for index, step in zip(indices, self.steps):
            total = b(ops.ADD, total, b(ops.MUL, index, step))
        return b(ops.ADD, total, self.first)


class Sum(NamedTuple):
    """An index as `table + sum(factor * term)`, where nothing is known of the terms."""

    table: Array
    terms: dict[Value, int]

    @classmethod
    def of(cls, index: Value, tables: Tables) -> Sum:
        table, terms, pending = np.zeros((), np.int64), Counter[Value](), Counter({index: 1})
        while pending:
            factor = pending.pop(value := max(pending, key=lambda x: x.serial))
            op = value.defined_by(ops.ADD, ops.SUB, ops.MUL, ops.BROADCAST)
            if (known := tables[value]) is not None:
                table = table + known.astype(np.int64) * factor
            elif op is None or (op.kind is ops.MUL and not isinstance(op.args[1], Const)):
                terms[value] += factor
            elif isinstance(scale := op.args[-1], Const) and op.kind is ops.MUL:
                pending[op.args[0]] += factor * scale.number
            else:
                for part, sign in zip(op.args, (1, -1 if op.kind is ops.SUB else 1)):
                    pending[part] += factor * sign
        return cls(table, {term: factor for term, factor in terms.items() if factor})
