"""Prints the figures of docs/benchmarks.md. Name sections to run only those: `python benchmarks/run.py tails`."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_caches = tempfile.TemporaryDirectory(prefix="bevel-bench-")  # so that every first compile is cold
os.environ.update(BEVEL_CACHE_DIR=_caches.name, TRITON_CACHE_DIR=_caches.name, TRITON_DEFAULT_BACKEND="bevel")

import kernels  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402
from checking import checking  # noqa: E402
from jobs import JOBS, Job, Setting  # noqa: E402
from scaling import scaling  # noqa: E402
from timing import in_turns, table  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from twins import TWINS  # noqa: E402

import bevel  # noqa: E402
from bevel.runtime.threads import thread_count  # noqa: E402

CPU = Setting("cpu", "cpu")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
MASK_PASSES = ("split_masks", "fold_known_values", "narrow_live_lanes", "split_loops", "structure_addresses")
OTHER_PASSES = ("fuse_loops", "prefetch_streams", "prefetch_tiles")


def checked(name: str, dtype: torch.dtype = torch.float32) -> Job:
    job = JOBS[name](Setting("cpu", "cpu", dtype))
    job.launch()
    want = job.in_torch(*(x.double() if x.is_floating_point() else x for x in job.inputs))
    error = float((job.out.double() - want).norm() / want.norm())
    if not error <= TOLERANCES[dtype]:
        sys.exit(f"{name} is wrong: relative error {error:.1e}")
    return job


def compile_time() -> None:
    """Both sides start from Python source, with Triton's one-off start-up and LLVM's paid beforehand."""
    sm_90, rows, ours, theirs = GPUTarget("cuda", 90, 32), [], [], []

    def both(job: Job) -> tuple[float, float]:
        start = time.perf_counter()
        kernel: Any = job.launch()
        first = time.perf_counter()
        job.launch()
        second = time.perf_counter()
        options = {"num_warps": kernel.metadata.num_warps, "num_stages": kernel.metadata.num_stages}
        with warnings.catch_warnings(action="ignore"):
            triton.compile(kernel.src, target=sm_90, options=options)
        return (first - start) - (second - first), time.perf_counter() - second

    both(JOBS["add"](Setting("cpu", "tiny")))
    for name, make in JOBS.items():
        for function in vars(kernels).values():  # two jobs share a kernel
            getattr(function, "device_caches", {}).clear()
        with tempfile.TemporaryDirectory() as cold, setting(BEVEL_CACHE_DIR=cold, TRITON_CACHE_DIR=cold):
            mine, stock = both(make(CPU))
        ours.append(mine)
        theirs.append(stock)
        rows.append([name, f"{mine * 1e3:.0f}", f"{stock * 1e3:.0f}"])
    medians = [f"{statistics.median(times) * 1e3:.0f} ms" for times in (ours, theirs)]
    table("Cold compile", ["job", "Bevel, ms", "Triton for sm_90, ms"], rows, "Median: {} against {}.".format(*medians))


@contextlib.contextmanager
def setting(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def speed(dtype: torch.dtype = torch.float32) -> None:
    rows, speedups = [], []
    torch.compiler.reset()
    for name in JOBS:
        job = checked(name, dtype)
        compiled = torch.compile(job.in_torch, dynamic=False)
        peers = {"eager": lambda: job.in_torch(*job.inputs), "compile": lambda: compiled(*job.inputs)}
        ms = in_turns({"bevel": job.launch, **peers})
        speedups.append(min(ms["eager"], ms["compile"]) / ms["bevel"])
        rows.append([name, *(f"{value:.2f}" for value in ms.values()), f"{speedups[-1]:.2f}"])
    footer = (
        f"Speed-up over the faster peer: geomean {statistics.geometric_mean(speedups):.2f}, worst {min(speedups):.2f}."
    )
    table(f"Speed in {dtype}", ["job", "Bevel, ms", "eager, ms", "torch.compile, ms", "speed-up"], rows, footer)


def bfloat16() -> None:
    speed(torch.bfloat16)


def float16() -> None:
    speed(torch.float16)


def tails() -> None:
    def softmax(cols: int) -> Callable[[], object]:
        x, out = torch.randn(2, 1024, cols)
        return lambda: kernels.softmax[(1024,)](x, out, cols, triton.next_power_of_2(cols))

    ms = in_turns({str(cols): softmax(cols) for cols in (4096, 4100)}, rounds=31)
    each = {cols: value * 1e6 / (1024 * int(cols)) for cols, value in ms.items()}
    rows = [[cols, f"{value:.3f}"] for cols, value in each.items()]
    table("Tails", ["softmax columns", "ns per element"], rows, f"Ratio: {each['4100'] / each['4096']:.2f}.")


def launch() -> None:
    """The same launch with and without Bevel's launcher behind Triton's dispatch, on work too small to matter."""
    rows, shares = [], []
    for name, make in JOBS.items():
        job = make(Setting("cpu", "tiny"))
        kernel: Any = job.launch()
        real = kernel._run

        def many(launcher: Callable[..., object]) -> None:
            kernel._run = launcher
            for _ in range(200):
                job.launch()

        def one_program(x: int, y: int, z: int, *rest: object) -> None:
            real(1, 1, 1, *rest)

        ms = in_turns({"whole": lambda: many(one_program), "triton": lambda: many(lambda *args: None)})
        kernel._run = real
        stock, mine = ms["triton"] * 5, (ms["whole"] - ms["triton"]) * 5
        shares.append(mine / stock)
        rows.append([name, f"{mine:.1f}", f"{stock:.1f}"])
    footer = f"Bevel's share over Triton's: median {statistics.median(shares):.2f}, worst {max(shares):.2f}."
    table("Warm launch", ["job", "Bevel and one tiny program, us", "Triton's dispatch, us"], rows, footer)


def passes() -> None:
    def without(job: Job, name: str) -> Callable[[], object]:
        def call() -> None:
            os.environ["BEVEL_DISABLE_PASSES"] = name
            job.launch()

        return call

    rows = []
    with setting(BEVEL_DISABLE_PASSES=""):
        for name in JOBS:
            os.environ["BEVEL_DISABLE_PASSES"] = ""
            job = checked(name)
            changed = {record.name for record in bevel.lower_trace(job.launch()) if record.changed}
            ms = in_turns(
                {off: without(job, off) for off in ("", *MASK_PASSES, *OTHER_PASSES) if off in changed | {""}}, 5, 5
            )
            rows.append(
                [name, *(f"{ms[off] / ms['']:.2f}" if off in ms else "-" for off in MASK_PASSES + OTHER_PASSES)]
            )
    footer = "Time with the pass off, over time with all on. A dash: the pass does not change that kernel."
    table("What each pass buys", ["job", *MASK_PASSES, *OTHER_PASSES], rows, footer)


def languages() -> None:
    rows = []
    for name, make in TWINS.items():
        job = checked(name)
        want, twin = job.out.clone(), make(job, CPU)
        job.out.zero_()
        twin()
        torch.testing.assert_close(job.out, want, rtol=1e-4, atol=1e-4)
        ms = in_turns({"tile": twin, "triton": job.launch}, rounds=21, runs=5)
        rows.append([name, f"{ms['tile']:.2f}", f"{ms['triton']:.2f}", f"{ms['tile'] / ms['triton']:.2f}"])
    table("The two languages", ["job", "tile language, ms", "Triton, ms", "ratio"], rows)


def scratch() -> None:
    rows = [
        [name, f"{bevel.lower_trace(make(CPU).launch())[-1].after.attrs['scratch'] / 1024:.1f}"]
        for name, make in JOBS.items()
    ]
    table("Scratch", ["job", "KiB per thread"], rows, "It is fixed at compile time, so the grid cannot change it.")


SECTIONS = {
    section.__name__: section
    for section in (
        compile_time,
        speed,
        bfloat16,
        float16,
        scaling,
        tails,
        launch,
        passes,
        languages,
        scratch,
        checking,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        sys.exit(f"no such section: {', '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}")
    print(
        f"Bevel {bevel.__version__}, Triton {triton.__version__}, PyTorch {torch.__version__}, {thread_count()} threads"
    )
    torch.manual_seed(0)
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
