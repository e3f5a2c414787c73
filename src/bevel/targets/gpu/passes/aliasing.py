"""Which arguments a variant takes to lie in separate allocations.

Each pair is an assumption of its own, so an output that is written over one input leaves the others their fast paths.
"""

from __future__ import annotations

from collections.abc import Iterable

from bevel.analysis.footprints import NO_OVERLAP, Root, do_not_overlap
from bevel.ir.builder import Builder
from bevel.ir.nodes import Kernel, Value
from bevel.passes.runner import Options

SHARES_ALLOCATION = "in this launch, it shares an allocation with an output"
_MOST_REFUTED = 3  # each costs a compile, so from then on any two may overlap


class Aliasing:
    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.params, self.refuted = kernel.params, {x for x in options.refuted if x.startswith(NO_OVERLAP)}
        self.assumes = len(self.refuted) < _MOST_REFUTED and NO_OVERLAP not in self.refuted

    def _assumption(self, *pair: Value) -> str:
        return "{}-{}-{}".format(NO_OVERLAP, *sorted(map(self.params.index, pair)))

    def _are_apart(self, one: Root, other: Root) -> bool:
        if one is None or other is None or one is other:
            return False
        return self.assumes and self._assumption(one, other) not in self.refuted

    def are_apart(self, ones: Iterable[Root], others: Iterable[Root]) -> bool:
        return all(self._are_apart(one, other) for one in ones for other in others)

    def requirements(self, ones: Iterable[Root], others: Iterable[Root]) -> dict[Value, str]:
        """For the pairs that are taken to be apart."""
        b, (firsts, seconds) = Builder(), ([x for x in self.params if x in xs] for xs in (set(ones), set(others)))
        pairs = ((x, y) for x in firsts for y in seconds if self._are_apart(x, y))
        return {do_not_overlap(b, *pair): self._assumption(*pair) for pair in pairs}
