"""Interprets all the iterations of a parallel loop at once, which its meaning allows and which is far quicker.

Inside such a loop, a scalar that differs between iterations is held as an array with one element for each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from bevel.ir import numerics, ops
from bevel.ir.interpreter import Program
from bevel.ir.nodes import Op, Region, Value
from bevel.ir.ops.rules import box_slices
from bevel.ir.types import Array, DType


class _Chosen(dict[Value, Array]):
    """The values of the iterations that take one arm of a branch."""

    def __init__(self, outer: dict[Value, Array], chosen: Array) -> None:
        self.outer, self.chosen = outer, chosen

    def __missing__(self, value: Value) -> Array:
        array = self.outer[value]
        return self.setdefault(value, array[self.chosen] if array.ndim and not value.shape else array)


class Lockstep(Program):
    iterations = 0  # how many are running at once; 0 outside such a loop

    def step(self, op: Op) -> Sequence[Array]:
        if self.iterations and op.kind in _AT_ONCE:
            return _AT_ONCE[op.kind](self, op)
        if op.kind is ops.PARALLEL and all(map(can_run_at_once, op.body.walk())):
            axes = [np.arange(span.start, span.stop, dtype=np.int32) for span in box_slices(self, op, op.shape)]
            indices = [index.ravel() for index in np.meshgrid(*axes, indexing="ij")]
            if len(indices[0]):
                self.run_lanewise(op.body, indices)
            return []
        return super().step(op)

    def run_lanewise(self, region: Region, args: Sequence[Array]) -> list[Array]:
        if self.iterations or args[0].ndim != 1 or not all(map(can_run_at_once, region.walk())):
            return super().run_lanewise(region, args)
        self.iterations = len(args[0])
        results = [np.broadcast_to(result, self.iterations) for result in self.run(region, args)]
        self.iterations = 0
        return results

    def each(self, value: Value) -> Array:
        return np.broadcast_to(self[value], self.iterations)

    def active(self, op: Op) -> Array:
        active = np.ones(self.iterations, bool)
        for mask in op.many("mask"):
            active &= self[mask]
        return active


def can_run_at_once(op: Op) -> bool:
    is_known = op.kind in _AT_ONCE or op.kind.elementwise or op.kind is ops.PREFETCH or (op.is_pure and not op.operands)
    has_tiles = any(value.shape and not value.type.scope for value in (*op.operands, *op.results))
    is_plain = not op.attrs.get("shape") and "unless" not in op.named and "volatile" not in op.attrs
    return is_known and is_plain and not has_tiles


def _branch(m: Lockstep, op: Op) -> Sequence[Array]:
    condition, outer, iterations = m.each(op.condition), m.values, m.iterations
    results = [np.empty(iterations, result.dtype.numpy) for result in op.results]
    for arm, chosen in zip(op.regions, (condition, ~condition)):
        if chosen.any():
            m.values, m.iterations = _Chosen(outer, chosen), int(chosen.sum())
            for result, values in zip(results, m.run(arm, ())):
                result[chosen] = values
    m.values, m.iterations = outer, iterations
    return results


def _elements(m: Lockstep, buffer: Value, indices: Sequence[Value]) -> Array:
    extents = buffer.shape if len(indices) == len(buffer.shape) else (buffer.type.elements,)
    if not indices:
        return np.zeros(m.iterations, np.int64)
    try:
        return np.asarray(np.ravel_multi_index([m.each(index) for index in indices], extents))
    except ValueError:
        raise IndexError(f"an index leaves {buffer.type}") from None


def _get(m: Lockstep, op: Op) -> Sequence[Array]:
    return [m[op.buffer].reshape(-1)[_elements(m, op.buffer, op.indices)]]


def _put(m: Lockstep, op: Op) -> Sequence[Array]:
    buffer, value, *indices = op.args
    flat, places, values = m[buffer].reshape(-1), _elements(m, buffer, indices), m.each(value)
    if op.kind is ops.ACCUMULATE:
        places, values = _combined(op.attrs["combine"], value.dtype, places, values, flat.__getitem__)
    flat[places] = values
    return []


def _load(m: Lockstep, op: Op) -> Sequence[Array]:
    active, dtype, fill = m.active(op), op.result.dtype, op.one("fill")
    result = m.each(fill).copy() if fill else np.zeros(m.iterations, dtype.numpy)
    if "unfilled" in op.attrs and not fill:
        result = numerics.poison(dtype, (m.iterations,))
    result[active] = m.read(m.each(op.pointer)[active], dtype)
    return [result]


def _store(m: Lockstep, op: Op) -> Sequence[Array]:
    active, dtype = m.active(op), op.values[0].dtype
    addresses, values = (m.each(arg)[active] for arg in op.args)
    if op.kind is ops.UPDATE and len(addresses):
        addresses, values = _combined(op.attrs["combine"], dtype, addresses, values, lambda at: m.read(at, dtype))
    m.write(addresses, values)
    return []


def _combined(
    combine: str, dtype: DType, places: Array, values: Array, read: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Each place once, with what it holds after all its values are combined into it."""
    order = np.argsort(places, kind="stable")
    places, values = places[order], values[order]
    distinct, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    rank, size = np.arange(len(places)) - np.repeat(firsts, counts), np.repeat(counts, counts)
    for distance in (1 << k for k in range(int(counts.max() - 1).bit_length())):
        left = np.flatnonzero((rank % (2 * distance) == 0) & (rank + distance < size))
        values[left] = ops.updated(combine, dtype, values[left], [values[left + distance]])
    return distinct, ops.updated(combine, dtype, read(distinct), [values[firsts]])


_AT_ONCE = {
    ops.IF: _branch,
    ops.GET: _get,
    ops.PUT: _put,
    ops.ACCUMULATE: _put,
    ops.LOAD: _load,
    ops.STORE: _store,
    ops.UPDATE: _store,
}
