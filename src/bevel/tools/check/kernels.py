"""What `check` keeps for each kernel: its instrumented variants."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from bevel.analysis.footprints import whole_footprint
from bevel.passes.ptx.expansion import without_ptx
from bevel.runtime.arguments import Packer
from bevel.runtime.program import Source
from bevel.tools.check import strides, unwritten
from bevel.tools.check.engines import Engine
from bevel.tools.check.instrument import instrument


class Variant:
    def __init__(self, of: CheckedKernel, poisoned: frozenset[int]) -> None:
        self.kernel, self.sites, self.sync, self._numbers = instrument(of.kernel, poisoned)
        self.elements = max(math.prod(site.shape) for site in self.sites)
        self.engine = Engine(self.kernel, of.names, of.fuses_floats, self.sync.waits)

    @functools.cached_property
    def paired_sites(self) -> set[strides.Pair]:
        return strides.paired_sites(self._numbers)


class CheckedKernel:
    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self.kernel = without_ptx(source.origin.read_for_checks() if source.origin else source.kernel)
        self.names, self.fuses_floats = names, source.fuses_floats
        self.packer, footprint = Packer([x.dtype for x in self.kernel.params], names), whole_footprint(self.kernel)
        self.read, self.written = (
            {k for k, param in enumerate(self.kernel.params) if param in roots}
            for roots in (footprint.loads, footprint.stores)
        )
        self._variants: dict[frozenset[int], Variant] = {}

    def variant_for(self, args: Sequence[Any]) -> Variant:
        """Few launches read unwritten memory, and to follow it costs time."""
        poisoned = frozenset(k for k in self.read if unwritten.may_hold_poison(args[k]))
        poisoned |= self.read & self.written if poisoned else set()
        if poisoned not in self._variants:
            self._variants[poisoned] = Variant(self, poisoned)
        return self._variants[poisoned]
