"""On the A2 each step of a formula takes a buffer, so one on a large tile may have to go strip by strip."""

from __future__ import annotations

from bevel.ir.nodes import Op
from bevel.ir.types import I32
from bevel.targets.ascend.broadcasts import Strip
from bevel.targets.ascend.loops import as_copy, as_fill
from bevel.targets.ascend.lower_vectors import VectorLoop
from bevel.targets.ascend.machine import FRACTAL_ROWS
from bevel.targets.ascend.tiles import WIDE_LANES, NotForVectors, Tiles, Trial

_STRIP_LANES = 2048


def is_large(t: Tiles, loop: Op) -> bool:
    return t.extent(loop.shape) > 2 * _STRIP_LANES and not (as_fill(loop) or as_copy(loop))


def strip_height(t: Tiles, loop: Op) -> int:
    if "in_strips" not in t.kernel.attrs or not is_large(t, loop):
        return loop.shape[0]
    height = 1 << (_STRIP_LANES // t.strides(loop.shape)[0] | 1).bit_length() - 1
    # Strips start on whole repeats, and on a block of a column. The last must not run past a column's padding.
    least, most = (FRACTAL_ROWS, WIDE_LANES) if len(loop.shape) == 2 else (WIDE_LANES // t.quantum, height)
    return min(loop.shape[0], max(min(height, most), least))


def tried(t: Tiles, loop: Op) -> VectorLoop | str:
    """Lowers it where nothing is kept, or says why the vector unit cannot do it."""
    trial = Trial(t)
    strip = Strip(trial.e(0), trial.e(loop.box()[0].hi), strip_height(t, loop))
    try:
        (vectors := VectorLoop(trial, loop, strip, trial.array(I32, 1))).lower()
    except NotForVectors as refusal:
        return str(refusal)
    return vectors
