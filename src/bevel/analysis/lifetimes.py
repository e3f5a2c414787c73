"""When each buffer is alive, from which each target plans its memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bevel.analysis.footprints import with_nested
from bevel.analysis.uses import is_statement
from bevel.errors import Location
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value


@dataclass(eq=False)
class Slot:
    """Room for a buffer, from its first step to its last. A plan fills in the rest."""

    buffer: Value
    size: int
    first: int
    last: int
    offset: int = 0
    heir_of: Slot | None = None  # a buffer that this one may overwrite, element by element

    @property
    def loc(self) -> Location | None:
        return self.buffer.op.loc if self.buffer.op else None


def peak(slots: Iterable[Slot]) -> int:
    return max((slot.offset + slot.size for slot in slots), default=0)


class Lifetimes:
    """A buffer lives from the first to the last statement of its own region that touches it, loops taken whole.

    `size_of` gives the bytes of an allocation, or None for one that is no part of the plan.
    """

    def __init__(self, kernel: Kernel, size_of: Callable[[Op], int | None]) -> None:
        self._size_of = size_of
        self.slots: dict[Value, Slot] = {}
        self.steps: dict[Op | Region, tuple[int, int]] = {}  # the first and the last; a region starts at its owner's
        self._measure(kernel.body, 0)

    def _measure(self, region: Region, entry: int) -> int:
        sizes = {op.result: size for op in region.ops if op.kind is ops.ALLOC and (size := self._size_of(op))}
        clock = entry
        for top in filter(is_statement, region.ops):
            start = clock = clock + 1
            for inner in top.regions if top.kind is not ops.EACH_THREAD else ():
                clock = self._measure(inner, clock)
            self.steps[top] = start, clock
            for buffer in (x for op in with_nested(top) for x in op.args if x in sizes) if sizes else ():
                self.slots.setdefault(buffer, Slot(buffer, sizes[buffer], start, clock)).last = clock
        self.steps[region] = entry, clock
        return clock

    def allocated_in(self, region: Region) -> dict[Value, Slot]:
        return {x: self.slots[x] for op in region.ops if op.kind is ops.ALLOC and (x := op.result) in self.slots}
