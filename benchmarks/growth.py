"""How compiling grows from a kernel of 300 ops to one of 3,000: python growth.py [all | SHAPE | TARGET]...

Each cell is a first launch of one program, in a process of its own, from TTIR or from the tile language's Python.
For `cuda` it is a compile through NVRTC with no launch. Time is CPU time; memory is the rise in the resident peak,
less the pages of libraries.
With no shape named it takes four kernels, in about five minutes; `all` takes every shape in both languages.
"""

import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

os.environ |= {"TRITON_DEFAULT_BACKEND": "bevel", "BEVEL_NUM_THREADS": "1"}

import torch
from long_kernels import TILE, TRITON
from timing import table

import bevel
from bevel.passes.runner import Options
from bevel.targets.gpu.nvidia.driver import driver_api
from bevel.tools.check import engines
from bevel.tools.lowering import emit_stage, kernels_of

TARGETS = ("reference", "cpu", "check", "cuda", "cuda-sim", "ascend-a2", "ascend-950")
SAMPLE = (("chain", "Triton"), ("accesses", "tile"), ("live", "Triton"), ("control", "tile"))
SMALL, LARGE = 300, 3000
ARGS = (torch.zeros(1 << 18), torch.zeros(1 << 18), 100)
MIB = 1 << 20


def front_end(language: str, shape: str, repeats: int):
    """What gives the kernel, ready to be called. Triton's own front end runs now, and so is not counted."""
    if language == "tile":
        return lambda: TILE[shape](repeats)
    compiled = TRITON[shape].warmup(*ARGS, repeats, grid=(1,))
    return lambda: compiled


def ir_of(kernel):
    return kernels_of(kernel, ARGS, {})[0][0]


def repeats_for(language: str, shape: str, ops: int) -> int:
    two, four = (len(list(ir_of(front_end(language, shape, n)()).body.walk())) for n in (2, 4))
    return round(2 + 2 * (ops - two) / (four - two))


def first_launch(kernel, target: str) -> None:
    os.environ["BEVEL_TARGET"] = "cpu" if target == "check" else target
    launch = kernel[1, 1, 1] if hasattr(kernel, "packed_metadata") else kernel
    if target == "cuda":
        driver_api.compile_source(emit_stage(ir_of(kernel), target, "source", Options(arch="sm_90a")), "sm_90a")
    elif target == "check":
        engines._COMPILING_AN_OP = 0  # or so small a launch would be interpreted
        with bevel.checking(raises=False, gpu="none"):
            launch(*ARGS)
    else:
        launch(*ARGS)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(make, target: str, results) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    start, before = time.process_time(), resident("VmRSS") - resident("RssFile")
    first_launch(make(), target)
    results.put((time.process_time() - start, resident("VmHWM") - resident("RssFile") - before))


def in_a_process(make, target: str) -> tuple[float, int]:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=measure, args=(make, target, results))
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"the compile for `{target}` failed")
    return results.get()


def growth(kernels: Sequence[tuple[str, str]], targets: list[str]) -> None:
    bevel.disable_cache()
    for target in targets:  # imports, and what a process sets up once
        first_launch(TILE["dots"](1), target)
    rows, times, peaks = [], {target: [] for target in targets}, []
    for shape, language in kernels:
        makers = [front_end(language, shape, repeats_for(language, shape, ops)) for ops in (SMALL, LARGE)]
        rows.append([f"{shape}, {language}"])
        for target in targets:
            (short, low), (long, high) = (in_a_process(make, target) for make in makers)
            rows[-1].append(f"{long / short:.0f} / {high / max(low, MIB):.0f}")
            times[target].append(long)
            peaks.append(high)
    rows.append(["median seconds", *(f"{statistics.median(seconds):.1f}" for seconds in times.values())])
    rows.append(["most seconds", *(f"{max(seconds):.1f}" for seconds in times.values())])
    footer = f"Time / memory at {LARGE:,} ops, over that at {SMALL}: linear is 10. Seconds are at {LARGE:,} ops."
    table("Growth", ["kernel", *targets], rows, f"{footer} The most memory: {max(peaks) / MIB:.0f} MiB.")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {"all", *TRITON, *TARGETS}:
        sys.exit(f"no such shape or target: {', '.join(sorted(unknown))}; choose from {', '.join([*TRITON, *TARGETS])}")
    shapes = [shape for shape in TRITON if {shape, "all"} & set(sys.argv)]
    kernels = [(shape, language) for shape in shapes for language in ("Triton", "tile")]
    growth(kernels or SAMPLE, [target for target in TARGETS if target in sys.argv] or list(TARGETS))
