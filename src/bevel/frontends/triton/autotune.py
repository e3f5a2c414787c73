"""Triton's autotuner. On a CPU most of a GPU's configs are the same kernel, and each of the rest costs a compile, so
few are tried. On a GPU all are, and workers compile them while the first are timed.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Heuristics, JITFunction, driver

from bevel.driver import tuning
from bevel.frontends.triton.launcher import TritonLauncher
from bevel.frontends.triton.options import is_host, is_option
from bevel.progress import Task
from bevel.runtime import workers

MAX_CONFIGS = 6
_SECONDS_PER_CONFIG, _MAX_RUNS = 0.02, 9


def benchmark(call: Callable[[], object], quantiles: Sequence[float] | None = None, **_: object) -> Any:
    """Milliseconds, as `triton.testing.do_bench` gives them, from a few runs after the one that compiles."""
    call()
    times: list[float] = [] if tuning.policy == "fastest" else [_SECONDS_PER_CONFIG * 1e3]
    while len(times) < _MAX_RUNS and sum(times) < _SECONDS_PER_CONFIG * 1e3:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    if quantiles is None:
        return statistics.fmean(times)
    results = np.quantile(times, quantiles).tolist()
    return results[0] if len(results) == 1 else results


def alike(configs: Sequence[Any], arg_names: Sequence[str]) -> list[list[Any]]:
    """The configs, grouped by the values that the kernel can see."""
    groups: dict[str, list[Any]] = {}
    for config in configs:
        settings = sorted(config.all_kwargs().items())
        visible = [(name, value) for name, value in settings if name in arg_names or not is_option(name)]
        groups.setdefault(repr((visible, id(config.pre_hook))), []).append(config)
    return list(groups.values())


def prune(tuner: Any, own_prune: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Trim what an autotuner tries, after its own pruning, whenever Bevel's driver is the active one."""
    configs, is_active = own_prune(tuner, kwargs), is_host(driver.active.get_current_target())
    tuner.kept_by_bevel = _trimmed(tuner, configs, kwargs) if is_active else configs
    tuner.jobs_of_bevel = None
    return tuner.kept_by_bevel


def bench_if_kept(tuner: Any, own_bench: Callable[..., Any], /, *args: Any, config: Any, **kwargs: Any) -> Any:
    """The search that first creates the driver has done its pruning already."""
    kept = getattr(tuner, "kept_by_bevel", None) or tuner.prune_configs(kwargs)
    if config not in kept:
        return [math.inf] * 3
    with Task(f"tuning {tuner.base_fn.__name__}", len(kept), "configs", lambda: kept.index(config)):
        if getattr(tuner, "jobs_of_bevel", None) is None:  # no sooner, since the tuner may find its timings on disk
            tuner.jobs_of_bevel = {}
            for each in kept if len(kept) > 1 and not kwargs.get("warmup") and _has_workers(tuner) else ():
                with contextlib.suppress(Exception):  # timing this config will raise it again
                    tuner.jobs_of_bevel[id(each)] = _precompile(tuner, each, args, kwargs)
        workers.finish(tuner.jobs_of_bevel.pop(id(config), []))
        return own_bench(tuner, *args, config=config, **kwargs)


def _has_workers(tuner: Any) -> bool:
    inner = tuner.fn
    while isinstance(inner, Heuristics):
        inner = inner.fn
    if not isinstance(inner, JITFunction):  # another wrapper may do more than launch, as an autotuner does
        return False
    is_bevels = getattr(driver.active, "launcher_cls", None) is TritonLauncher
    return is_bevels and not is_host(driver.active.get_current_target()) and workers.are_available()


class _Unlaunched(Exception):
    """Stops a launch as it asks for its grid, and holds all its arguments by name."""


def _precompile(tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[workers.Job]:
    def stop(named: dict[str, Any]) -> None:
        raise _Unlaunched(named)

    grid, kwargs = kwargs["grid"], {**kwargs, **config.all_kwargs()}
    if config.pre_hook:  # it may change the arguments' types
        config.pre_hook({**tuner.nargs, **kwargs})
    try:
        tuner.fn.run(*args, **{**kwargs, "grid": stop})
    except _Unlaunched as unlaunched:
        (named,), launcher = unlaunched.args, tuner.fn.run(*args, **{**kwargs, "warmup": True}).run
        return list(launcher.precompile(grid(named) if callable(grid) else grid, list(named.values())))
    return []


def _trimmed(tuner: Any, configs: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if tuning.policy == "all":
        return list(configs)
    configs = [group[0] for group in alike(configs, tuner.arg_names)]
    if tuning.policy == "first":
        return [next((config for config in configs if _compiles(tuner, config, kwargs)), configs[0])]
    if len(configs) <= MAX_CONFIGS:
        return configs
    spread = [configs[k * (len(configs) - 1) // (MAX_CONFIGS - 1)] for k in range(MAX_CONFIGS)]
    return spread if any(_compiles(tuner, config, kwargs) for config in spread) else configs


def _compiles(tuner: Any, config: Any, kwargs: dict[str, Any]) -> bool:
    """Kernels rule configs out with `static_assert`, and a sample must not hold only those."""
    if config.pre_hook:  # it may change the arguments' types, and only a real launch calls it
        return True
    try:
        tuner.fn.run(*tuner.nargs.values(), **{"grid": None, **kwargs, **config.all_kwargs(), "warmup": True})
    except CompileTimeAssertionFailure:
        return False
    return True
