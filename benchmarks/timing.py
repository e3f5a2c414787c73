"""Timing on a noisy machine: contenders take turns, and only ratios of medians are reported."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

# PyTorch can take seconds over a product of narrow floats, so slow contenders get fewer runs.
_LONGEST_BURST, _LONGEST_CONTEST = 500, 15  # milliseconds, and seconds


def burst(call: Callable[[], object], runs: int) -> float:
    """The median of a few runs in milliseconds, after one that lets caches and thread pools change hands."""
    call()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
        if sum(times) > _LONGEST_BURST:
            break
    return statistics.median(times)


def in_turns(calls: Mapping[str, Callable[[], object]], rounds: int = 9, runs: int = 7) -> dict[str, float]:
    turns, start = [], time.perf_counter()
    while len(turns) < rounds and (len(turns) < 3 or time.perf_counter() - start < _LONGEST_CONTEST):
        turns.append({who: burst(call, runs) for who, call in calls.items()})
    return {who: statistics.median(turn[who] for turn in turns) for who in calls}


def table(title: str, header: list[str], rows: list[list[str]], footer: str = "") -> None:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"\n## {title}\n")
    for first, *rest in lines:
        print("| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |")
    print(f"\n{footer}" if footer else "", flush=True)


def on_gpu(call: Callable[[], object]) -> float:
    """The median milliseconds between CUDA events, over a burst of launches."""
    import torch

    call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for mark in marks:
        call()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(first.elapsed_time(second) for first, second in itertools.pairwise(marks))
