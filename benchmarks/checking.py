"""The jobs under `bevel check`, beside Triton's interpreter, which runs in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time

from jobs import JOBS, Setting
from timing import burst, table

import bevel


def interpreted() -> dict[str, float]:
    times = {}
    for name, make in JOBS.items():
        job, start = make(Setting("cpu", "cpu")), time.perf_counter()
        job.launch()
        times[name] = (time.perf_counter() - start) * 1e3
    return times


def checking() -> None:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_DEFAULT_BACKEND"}
    peer = subprocess.run(
        [sys.executable, __file__], env={**environment, "TRITON_INTERPRET": "1"}, capture_output=True, check=True
    )
    theirs, rows, speedups = json.loads(peer.stdout), [], []
    for name, make in JOBS.items():
        job = make(Setting("cpu", "cpu"))
        with bevel.checking(gpu="none") as checker:  # the tiles are sized for a CPU
            start = time.perf_counter()
            job.launch()
            first, mine = time.perf_counter() - start, burst(job.launch, 3)
            shadow = checker.shadow_bytes / sum(x.numel() for x in (*job.inputs, job.out))
        speedups.append(theirs[name] / mine)
        figures = f"{first:.1f}", f"{mine:.0f}", f"{theirs[name]:.0f}", f"{speedups[-1]:.1f}", f"{shadow:.1f}"
        rows.append([name, str(len(checker.findings)), *figures])
    header = [
        "job",
        "findings",
        "first launch, s",
        "checked, ms",
        "interpreter, ms",
        "speed-up",
        "shadow bytes per element",
    ]
    table("Checking", header, rows, f"Speed-up: geomean {statistics.geometric_mean(speedups):.1f}.")


if __name__ == "__main__":
    print(json.dumps(interpreted()))
