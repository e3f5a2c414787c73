"""What scheduling gains on Ascend, in the simulator's estimated cycles, and how long it takes to compile.

Name sections to run only those: `jobs`, `stages`, `libraries`. The last is run only if named, and may be followed by
the names of layers. It needs what layers.py does, and `bevel run --target ascend-a2` for its stand-ins.
"""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable
from unittest import mock

os.environ["TRITON_DEFAULT_BACKEND"] = "bevel"

import numpy as np
import torch
from jobs import JOBS, Setting
from timing import table
from triton.runtime.autotuner import Autotuner, Config

from bevel.driver import launch
from bevel.ir.interpreter import Program
from bevel.ir.nodes import Kernel
from bevel.ir.ops import AssumptionFailed
from bevel.passes.runner import lower
from bevel.runtime.arguments import Packer, packed_launch
from bevel.targets.ascend.machine import CHIPS
from bevel.targets.ascend.pipeline import PIPELINES
from bevel.targets.ascend.schedule import auto_schedule
from bevel.targets.ascend.simulator.programs import simulate, storages_of
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit

NPU = Setting("cpu", "npu")
DEFAULT_LAYERS = (
    "liger_rms_norm",
    "liger_layer_norm",
    "fla_delta_rule",
    "fla_gated_delta_prefill",
    "fla_short_convolution",
)
PASSES = ("auto_schedule", "lower_schedule")


class FirstCoreOnly(CachingUnit):
    def run_kernel(self) -> None:
        if self.number == 0:
            super().run_kernel()


@dataclasses.dataclass
class Compiled:
    attempt: launch.Attempt
    kernel: Kernel
    seconds: float  # of scheduling
    is_by_z3: bool

    def packed(self) -> tuple[bytes, tuple]:
        packer = Packer(self.kernel.attrs["signature"], self.attempt.names)
        return (block := packer.pack(*self.attempt.grid, self.attempt.args)), packer.slots(block)

    def cycles(self, unit: type[CachingUnit] = CachingUnit) -> float:
        block, slots = self.packed()
        return simulate(self.kernel, self.attempt.grid, block, storages_of(self.kernel, slots), unit).cycles

    def failed_assumption(self) -> str | None:
        block, slots = self.packed()
        host = packed_launch(self.kernel, self.attempt.grid, np.frombuffer(block, np.uint8), slots)
        try:
            if self.kernel.host:
                Program(self.kernel, host, 0, lambda: None).run(self.kernel.host, host.args)
        except AssumptionFailed as failure:
            return failure.assumption
        return None


def compiled_for(call: Callable[[], object], chip: str) -> Compiled:
    """The variant that the launch would run."""
    variants = []

    def watch(attempt: launch.Attempt, proceed: object) -> str | None:
        variants.append(compiled(attempt))
        return variants[-1].failed_assumption()

    with mock.patch.object(launch, "watchers", [watch]), mock.patch.dict(os.environ, BEVEL_TARGET=chip):
        call()
    return variants[-1]


def compiled(attempt: launch.Attempt, scheduler: str = "Z3", **attrs: int) -> Compiled:
    """`scheduler` is `none`, `heuristic` or `Z3`."""
    records, disabled = [], frozenset(PASSES[:1] * (scheduler == "none"))
    options, z3 = dataclasses.replace(attempt.options, disabled=disabled), auto_schedule.solver()
    with mock.patch.object(auto_schedule, "solver", lambda: z3 if scheduler == "Z3" else None):
        kernel = lower(attempt.source.kernel.with_attrs(**attrs), PIPELINES[attempt.target], options, records.append)
    own = [record for record in records if record.name in PASSES]
    is_by_z3 = any("by_z3" in op.attrs for op in kernel.body.walk())
    return Compiled(attempt, kernel, sum(record.seconds for record in own), is_by_z3)


def z3_gain(best: Compiled, unit: type[CachingUnit] = CachingUnit) -> tuple[float, float]:
    """The cycles with the heuristic alone, and with Z3."""
    cycles = best.cycles(unit)
    return compiled(best.attempt, "heuristic").cycles(unit) if best.is_by_z3 else cycles, cycles


def jobs() -> None:
    rows = []
    for name, make in JOBS.items():
        rows.append([name])
        for chip in CHIPS:
            attempt = (best := compiled_for(make(NPU).launch, chip)).attempt
            (alone, cycles), plain = z3_gain(best), compiled(attempt, "none").cycles()
            rows[-1] += [
                f"{cycles:,.0f}",
                f"{plain / cycles:.2f}",
                f"{alone / cycles:.2f}",
                f"{best.seconds * 1e3:.0f}",
            ]
    columns = ["unscheduled, ratio", "without Z3, ratio", "ms to schedule"]
    table("Estimated cycles", ["job", "A2", *columns, "950", *columns], rows)


def stages() -> None:
    rows = []
    for name in ("add", "cross_entropy", "matmul_square"):
        attempt = compiled_for(JOBS[name](NPU).launch, "ascend-a2").attempt
        rows.append([name, *(f"{compiled(attempt, stages=count).cycles():,.0f}" for count in range(1, 5))])
    table("Estimated cycles on an A2, by num_stages", ["job", *"1234"], rows)


def libraries() -> None:
    """No launch is run, so later ones see zeros. An autotuner takes its first config of the smallest blocks."""
    os.environ.setdefault("SHRINK", "32")
    from layers import LAYERS

    def smallest(tuner: Autotuner, *args: object, config: Config, **meta: object) -> list[int]:
        return [sum(x for x in config.kwargs.values() if isinstance(x, int)) + abs(config.num_stages - 3)] * 3

    rows, seen = [], set()
    for layer, chip in itertools.product([x for x in LAYERS if x in sys.argv] or DEFAULT_LAYERS, CHIPS):

        def watch(attempt: launch.Attempt, proceed: object, layer: str = layer, chip: str = chip) -> str | None:
            if (attempt.source.text, chip) in seen:
                return None
            if failed := (best := compiled(attempt)).failed_assumption():
                return failed
            seen.add((attempt.source.text, chip))
            if best.is_by_z3:
                alone, cycles = z3_gain(best, FirstCoreOnly)
                name = f"{layer}: {best.kernel.name}"
                rows.append([name, chip, f"{alone:,.0f}", f"{cycles:,.0f}", f"{alone / cycles:.3f}"])
            return None

        with (
            mock.patch.object(launch, "watchers", [watch]),
            mock.patch.object(Autotuner, "_bench", smallest),
            mock.patch.dict(os.environ, BEVEL_TARGET=chip),
            mock.patch.multiple(torch, empty=torch.zeros, empty_like=torch.zeros_like),
        ):
            LAYERS[layer]()()
    footer = f"Of {len(seen)} kernels compiled, counting each chip apart, Z3 changes these."
    table(
        "Estimated cycles of the first core, with and without Z3",
        ["kernel", "chip", "heuristic", "Z3", "ratio"],
        rows,
        footer,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for section in (jobs, stages, libraries):
        if section.__name__ in (sys.argv[1:] or ("jobs", "stages")):
            section()
