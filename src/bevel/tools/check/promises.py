"""Whether a hint is true of a tile."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bevel.ir.types import Array


def broken_at(claim: str, numbers: Sequence[int], tile: Array, step: int) -> Array:
    """The elements that contradict it. Neighbours in a contiguous run differ by `step`."""
    if claim == "assume":
        return np.asarray(tile == 0)
    tile = np.atleast_1d(tile)
    rises = [np.diff(tile, axis=axis, prepend=tile.take([0], axis)) for axis in range(tile.ndim)]
    if claim == "multiple_of":
        # It speaks only of the first element of each run. `[16, 16]` is the usual spelling for aligned rows.
        runs = [rise == step for rise in rises]
        of_runs = [number for number, run in zip(numbers, runs) if run.any()]
        longer = [number for number, extent in zip(numbers, tile.shape) if extent > 1]
        return np.asarray(~np.any(runs, 0) & (tile % max(min(of_runs or longer or numbers), 1) != 0))
    broken, rise_wanted = np.zeros(tile.shape, bool), step if claim == "max_contiguous" else 0
    indices: Sequence[Array] = np.indices(tile.shape, sparse=True)
    for index, rise, length in zip(indices, rises, numbers):
        broken |= (index % max(length, 1) != 0) & (rise != rise_wanted)
    return broken
