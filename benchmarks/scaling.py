"""How the CPU jobs speed up with threads, beside eager PyTorch. Each count of threads gets a process of its own."""

import json
import os
import statistics
import subprocess
import sys

from timing import in_turns, table

from bevel.runtime.threads import thread_count


def measure() -> dict[str, dict[str, float]]:
    import torch
    from jobs import JOBS, Setting

    torch.set_num_threads(thread_count())
    jobs = {name: make(Setting("cpu", "cpu")) for name, make in JOBS.items()}
    return {
        name: in_turns({"bevel": job.launch, "eager": lambda: job.in_torch(*job.inputs)}, rounds=5, runs=5)
        for name, job in jobs.items()
    }


def scaling() -> None:
    counts = sorted({*(1 << k for k in range(thread_count().bit_length())), thread_count()})
    runs = []
    for count in counts:
        environment = {**os.environ, "BEVEL_NUM_THREADS": str(count), "TRITON_DEFAULT_BACKEND": "bevel"}
        runs.append(json.loads(subprocess.check_output([sys.executable, __file__, "measure"], env=environment)))
    gains = {
        name: [[runs[0][name][who] / run[name][who] for who in ("bevel", "eager")] for run in runs[1:]]
        for name in runs[0]
    }
    gains["geomean"] = [list(map(statistics.geometric_mean, zip(*column))) for column in zip(*gains.values())]
    rows = [[name, *("{:.2f} / {:.2f}".format(*pair) for pair in row)] for name, row in gains.items()]
    footer = "Each cell is Bevel's speed-up over its own time on one thread / the same for eager PyTorch."
    table("Threads", ["job", *(f"{count} threads" for count in counts[1:])], rows, footer)


if __name__ == "__main__":
    print(json.dumps(measure())) if sys.argv[1:] == ["measure"] else scaling()
