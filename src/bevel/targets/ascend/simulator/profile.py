"""A run that also counts the scalar unit's work, which no pipe's log shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from bevel.ir.nodes import Kernel, Region
from bevel.targets.ascend.simulator.core import Core
from bevel.targets.ascend.simulator.programs import simulate
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit
from bevel.targets.ascend.simulator.timeline import Estimate
from bevel.targets.ascend.simulator.translation import Scalar


class Profile(NamedTuple):
    estimate: Estimate
    runs: Counter[Region]  # on all the cores together


def profile(kernel: Kernel, grid: Sequence[int], block: bytes, storages: Sequence[tuple[int, int]]) -> Profile:
    runs, steps, busy = Counter[Region](), Counter[Core](), dict[float, int]()

    class Counting(CachingUnit):
        def enter(self, region: Region, args: Sequence[Scalar]) -> Sequence[Scalar]:
            runs[region] += 1
            steps[self.core] += len(region.ops)
            return super().enter(region, args)

        def run_kernel(self) -> None:
            """Each op takes a cycle, and so does the issue of each instruction."""
            super().run_kernel()
            totals = (steps.pop(core, 0) + sum(len(x.log) for x in core.queues.values()) for core in self.group.cores)
            busy.setdefault(self.group.cycles, max(totals))

    estimate = simulate(kernel, grid, block, storages, Counting)
    return Profile(estimate._replace(scalar_cycles=busy[estimate.cycles]), runs)
