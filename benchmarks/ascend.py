"""Figures for the Ascend targets. Cycles are the simulator's estimates; only the simulator's own speed is measured.

Name sections to run only those: `speed`, `chips`, `passes`.
"""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

os.environ["TRITON_DEFAULT_BACKEND"] = "bevel"

import kernels
import torch
from ascend_floors import floor
from jobs import JOBS, Job, Setting
from timing import table

from bevel.targets.ascend import target
from bevel.targets.ascend.machine import CHIPS
from bevel.targets.ascend.simulator.scalar_unit import CachingUnit
from bevel.targets.ascend.simulator.timeline import Estimate

NPU = Setting("cpu", "npu")
PASSES = {
    "known values": "fold_known_values",
    "live lanes": "narrow_live_lanes",
    "both": "fold_known_values,narrow_live_lanes",
    "mask hoisting": "hoist_masks",
}


def estimated(job: Job, without: str = "", chip: str = "ascend-a2") -> tuple[Estimate, int]:
    """With the count of instructions that all the cores issue."""
    found, issued, simulate, issue = [], itertools.count(), target.simulate, CachingUnit.on_instruction
    with (
        mock.patch.object(target, "simulate", lambda *args: found.append(simulate(*args, CachingUnit)) or found[-1]),
        mock.patch.object(CachingUnit, "on_instruction", lambda *args: (next(issued), issue(*args))[1]),
        mock.patch.dict(os.environ, BEVEL_DISABLE_PASSES=without, BEVEL_TARGET=chip),
    ):
        job.launch()
    want = job.in_torch(*(x.double() if x.is_floating_point() else x for x in job.inputs))
    assert (job.out.double() - want).norm() <= 2e-3 * want.norm()
    return found[-1], next(issued)


def chips() -> None:
    rows = []
    for name, make in JOBS.items():
        job, cells = make(NPU), [name]
        for chip in CHIPS.values():
            found, (least, pipe) = estimated(job, chip=chip.name)[0], floor(name, job, chip)
            cells += [f"{found.cycles:,.0f}", "{} {:.0%}".format(*found.busiest), f"{least:,.0f} {pipe}"]
        rows.append(cells)
    table("Estimated cycles", ["job", *(x for chip in ("A2", "950") for x in (chip, "busiest pipe", "floor"))], rows)


def passes() -> None:
    rows = []
    for name, make in JOBS.items():
        best, fewest = estimated(job := make(NPU))
        others = [estimated(job, off) for off in PASSES.values()]
        rows.append([name, *(f"{x.cycles / best.cycles:.2f} / {issued / fewest:.2f}" for x, issued in others)])
    footer = "Estimated cycles / instructions without it, over those with everything on."
    table("What each pass saves on an A2", ["job", *PASSES], rows, footer)


def million_adds() -> float:
    x, y, out = torch.randn(3, 2**20)
    times = []
    for _ in range(4):
        start = time.process_time()
        kernels.add[(1024,)](x, y, out, len(x), 1024)
        times.append(time.process_time() - start)
    assert torch.equal(out, x + y)
    return sorted(times[1:])[1]


def compiled_and_simulated(job: Job, chip: str) -> tuple[float, float]:
    """The seconds in Ascend's passes, and those of a second launch."""
    seconds, lower = [], target.lower

    def timed(function, *args):
        start, result = time.process_time(), function(*args)
        seconds.append(time.process_time() - start)
        return result

    with (
        mock.patch.object(target, "lower", functools.partial(timed, lower)),
        mock.patch.dict(os.environ, BEVEL_TARGET=chip),
    ):
        job.launch()
        timed(job.launch)
    return sum(seconds[:-1]), seconds[-1]


def speed() -> None:
    def measured(**variables: str) -> float:
        command = [sys.executable, __file__, "million_adds"]
        return float(subprocess.run(command, env=os.environ | variables, capture_output=True, check=True).stdout)

    settings = {**{chip: {"BEVEL_TARGET": chip} for chip in CHIPS}, "Triton's interpreter": {"TRITON_INTERPRET": "1"}}
    rounds = [{who: measured(**variables) for who, variables in settings.items()} for _ in range(3)]
    rows = [[who, f"{statistics.median(x[who] for x in rounds):.2f}"] for who in settings]
    table("An add over 1,048,576 elements, in blocks of 1,024", ["on", "CPU seconds"], rows)
    rows = []
    for name, make in JOBS.items():
        job = make(NPU)
        rows.append([name, *(f"{x:.2f}" for chip in CHIPS for x in compiled_and_simulated(job, chip))])
    table("CPU seconds", ["job", *(f"{x}, {chip}" for chip in ("A2", "950") for x in ("compile", "simulate"))], rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1:] == ["million_adds"]:
        print(million_adds())
    for section in (speed, chips, passes):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
