"""Moving values between the lanes of a vector."""

from __future__ import annotations

from collections.abc import Iterable

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Value


def shuffled(b: Builder, vector: Value, lanes: Iterable[int], beyond: Value | None = None) -> Value:
    """Lanes past the vector's end come from `beyond`."""
    return b(ops.SHUFFLE, vector, b.broadcast(beyond or vector, vector.shape), order=tuple(lanes))


def lane_of(b: Builder, vector: Value, lane: int) -> Value:
    return b.reshape(shuffled(b, vector, [lane]), ())


def in_any_lane(b: Builder, mask: Value) -> Value:
    return b(ops.REDUCE, mask, axis=0, combine="or") if mask.shape else mask
