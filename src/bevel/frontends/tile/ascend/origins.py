"""Where the contents of the cube's buffers came from, so that a matmul can take its operands from there.

A target stages operands through L1 and L0 in its own way, and does best when a matmul reads a buffer that was copied
whole from a tensor. Reading the origin is right only while nothing has overwritten it. In a loop that depends on
statements that are not yet traced, so each use stays open to refutation until its loop ends.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from bevel.frontends.tile.values.buffers import GLOBAL, Slice
from bevel.frontends.tile.values.tracing import current, temporarily
from bevel.ir.nodes import Value


@dataclass(frozen=True)
class Origin:
    """`target` holds a copy of the matrix `source`."""

    source: Slice
    target: Slice
    is_transposed: bool
    depth: int
    stages: tuple[int, ...]  # of the `T.Stage` that the copy is in, at each depth

    def is_lost_by(self, written: Value | None) -> bool:
        """None stands for any tensor, since arguments may overlap."""
        source = self.source.buffer
        return written is self.target.buffer.storage or written is (None if source.space == GLOBAL else source.storage)

    def part(self, window: Slice) -> Slice | None:
        """What `window` is a copy of, if it is sure to lie within the target."""
        bounds, offsets = current().bounds, []
        for start, extent, first, most in zip(window.starts, window.extents, self.target.starts, self.target.extents):
            gap = bounds.difference(start.value, first.value)
            lo, hi = bounds[(start - first).value] if gap is None else (gap, gap)
            if not (isinstance(extent, int) and isinstance(most, int) and lo >= 0 and hi + extent <= most):
                return None
            offsets.append(start - first if gap is None else gap)
        starts, extents = list(self.source.starts), list(self.source.extents)
        for mine, theirs in zip(self.target.axes, self.source.axes[:: -1 if self.is_transposed else 1]):
            starts[theirs], extents[theirs] = starts[theirs] + offsets[mine], window.extents[mine]
        return Slice(self.source.buffer, tuple(starts), tuple(extents))


class Origins:
    def __init__(self) -> None:
        self.known: dict[Value, Origin] = {}
        self._relied_on: dict[Value, Origin] = {}  # by the condition that says whether that was right
        self._depth = 0
        self._stages = (0,)
        self._used_in: dict[Value, tuple[Origin, tuple[int, ...]]] = {}  # the stages of each use, by its condition

    def record(self, source: Slice, target: Slice, is_transposed: bool) -> None:
        if len(source.shape) == 2 and all(isinstance(extent, int) for extent in (*source.shape, *target.shape)):
            self.known[target.buffer.storage] = Origin(source, target, is_transposed, self._depth, self._stages)

    def rely_on(self, origin: Origin, condition: Value, answers: dict[Value, bool]) -> None:
        answers[condition] = origin.stages[: origin.depth + 1] <= self._stages
        self._used_in[condition] = origin, self._stages
        if origin.depth < self._depth:
            self._relied_on[condition] = origin

    def overwrite(self, written: Value | None, answers: dict[Value, bool]) -> None:
        self.known = {buffer: origin for buffer, origin in self.known.items() if not origin.is_lost_by(written)}
        answers.update({flag: False for flag, origin in self._relied_on.items() if origin.is_lost_by(written)})
        for flag, (origin, stages) in self._used_in.items():
            answers[flag] &= not (origin.is_lost_by(written) and any(map(operator.lt, self._stages, stages)))

    def in_stage(self, stage: int) -> contextlib.AbstractContextManager[None]:
        """A write in a lower stage comes before a use, wherever it stands."""
        return temporarily(self, _stages=(*self._stages[:-1], stage))

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        self._depth += 1
        try:
            with temporarily(self, _stages=(*self._stages, 0)):
                yield
        finally:
            self._depth -= 1
            self.known = {buffer: origin for buffer, origin in self.known.items() if origin.depth <= self._depth}
            self._relied_on = {flag: x for flag, x in self._relied_on.items() if x.depth < self._depth}

    def forget(self) -> None:
        self.known.clear()
