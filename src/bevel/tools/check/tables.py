"""Pointers that a kernel loads from a table. Each is held to the allocation that it pointed into when it was loaded."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bevel.ir import ops
from bevel.ir.nodes import Const, Op, Value, const
from bevel.ir.rewrite import Rewriter, flows_into, reachable
from bevel.ir.types import I64, Array

_VIEWS = (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE)
_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their `id`


def _moved_from(value: Value) -> Sequence[Value]:
    """What may be the address that this one is an offset from."""
    if (op := value.defined_by(ops.ADDPTR, ops.BITCAST, ops.ADD, *_VIEWS)) is None:
        return flows_into(value) or ()
    return op.args if op.kind is ops.ADD else op.args[:1]


def _is_an_entry(value: Value) -> bool:
    is_argument = not (value.op or value.owner or isinstance(value, Const))
    return value.dtype.bits == 64 and bool(value.defined_by(ops.LOAD) or is_argument)


def base_of(pointer: Value, rewriter: Rewriter) -> Value:
    """The entry of the table that each element derives from, as an integer; or 0, if that is not clear."""
    b, views = rewriter.b, list[Op]()

    def entries(value: Value) -> list[Value]:
        return list(filter(_is_an_entry, reachable([value], _moved_from)))

    while not _is_an_entry(pointer):
        sources = [x for x in _moved_from(pointer) if entries(x)]
        if flows_into(pointer) and (pointer.defined_by(ops.IF) or len(entries(pointer)) != 1):
            return const(0, I64)
        if not sources:
            return const(0, I64)
        views += filter(None, [pointer.defined_by(*_VIEWS)])
        pointer = sources[0]  # a loop's first value; of two loaded numbers, the one that is written first
    if pointer not in rewriter.env or not b.can_use(rewriter[pointer]):
        return const(0, I64)
    base = b.bitcast(rewriter[pointer], I64)
    for view in reversed(views) if base.shape else ():
        (base,) = b.emit(view.kind, [b.broadcast(base, view.args[0].shape)], view.attrs)
    return base


def note_allocation(storage: Any) -> None:
    """The program has asked for an address in this storage of PyTorch's."""
    _storages[id(storage)] = storage


class Allocations:
    """Those that are known, at one launch."""

    def __init__(self, of_arguments: Iterable[tuple[int, int]]) -> None:
        noted = ((x.data_ptr(), x.data_ptr() + x.nbytes()) for x in list(_storages.values()))
        bounds = sorted({(0, 0), *of_arguments, *noted})
        self.starts, self.ends = np.array(bounds, np.int64).T

    def around(self, bases: Array) -> tuple[Array, Array, Array]:
        """Whether each address is in one, and that one's start and end."""
        nearest = np.maximum(np.searchsorted(self.starts, bases, "right") - 1, 0)
        starts, ends = self.starts[nearest], self.ends[nearest]
        return (starts <= bases) & (bases < ends), starts, ends
