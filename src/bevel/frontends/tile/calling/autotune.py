"""`autotune`: compile a kernel for each config, time it, and keep the fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bevel.driver import tuning
from bevel.driver.debug.launcher import trials
from bevel.driver.targets import uses_gpu
from bevel.errors import BevelError, calling_line
from bevel.frontends.tile.calling.jit import JITFunction, frozen
from bevel.frontends.tile.calling.kernel import JITKernel, described
from bevel.frontends.tile.operations.keywords import check_names
from bevel.frontends.tile.operations.options import TensorSupplyType, check_keywords
from bevel.frontends.tile.tracer.state import Watch
from bevel.progress import Task
from bevel.runtime import tensors, workers

# These only make TileLang's search quicker.
_HINTS = """timeout backend cache_input_tensors do_not_specialize early_stop early_stop_factor use_pipeline
    enable_grouped_compile group_compile_size benchmark_devices benchmark_multi_gpu"""
_given_inputs: list[Sequence[Any]] = []
trials.add((__name__, "_time"))


@contextlib.contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Tune on these inputs, for kernels that made-up data would not do for."""
    _given_inputs.append(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        _given_inputs.pop()


@dataclass
class _Trial:
    """How each config is checked and timed."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None

    def update(self, options: Mapping[str, Any]) -> _Trial:
        own = [field.name for field in dataclasses.fields(self)]
        check_names("the autotuner", options, [*own, *_HINTS.split()], "option")
        vars(self).update({name: value for name, value in options.items() if name in own})
        return self

    def fastest(
        self, configs: Sequence[Mapping[str, Any]], build: Callable[..., JITKernel], inputs: Sequence[Any] | None = None
    ) -> JITKernel:
        """A config that does not compile, or whose result is wrong, is passed over."""
        timed: list[tuple[float, int, JITKernel, Mapping[str, Any]]] = []
        failure = "there are none"
        task = Task("tuning", len(configs), "configs")
        started = self._precompiled(configs, build, inputs)
        for number, config in enumerate(configs):
            try:
                with task:
                    task.done, (kernel, jobs) = number, started.get(number) or (build(**config), [])
                    workers.finish(jobs)
                    timed.append((self._time(kernel, inputs), len(timed), kernel, config))
                if tuning.policy == "first":
                    break
            except (BevelError, AssertionError) as error:
                if getattr(error, "name", "") == "internal":
                    raise
                failure = f"the last, {dict(config)}, gave: {getattr(error, 'message', error)}"
        if not timed:
            raise BevelError("no-config", f"no config works; {failure}", calling_line())
        latency, _, best, config = min(timed)
        best.latency, best.config = latency, dict(config)
        if self.ref_prog:
            best.ref_latency = best.get_profiler().do_bench(
                self.ref_prog, self.warmup, self.rep, input_tensors=self._inputs(best, inputs)
            )
        return best

    def _precompiled(
        self, configs: Sequence[Mapping[str, Any]], build: Callable[..., JITKernel], inputs: Sequence[Any] | None
    ) -> dict[int, tuple[JITKernel, list[workers.Job]]]:
        """On a GPU, workers compile the configs while the first are timed."""
        started, values = {}, None
        is_worthwhile = len(configs) > 1 and tuning.policy != "first" and uses_gpu() and workers.are_available()
        for number, config in enumerate(configs if is_worthwhile else ()):
            with contextlib.suppress(BevelError, AssertionError):  # timing this config will raise it again
                kernel = build(**config)
                values = self._inputs(kernel, inputs) if values is None else values
                started[number] = kernel, kernel.precompile(values)
        return started

    def _inputs(self, kernel: JITKernel, inputs: Sequence[Any] | None) -> Sequence[Any]:
        """Copies, so that a kernel that updates a tensor in place is not tried out on the caller's."""
        if _given_inputs or inputs is not None:
            chosen = _given_inputs[-1] if _given_inputs else inputs or ()
            return [
                x.clone() if tensors.is_torch_tensor(x) else x.copy("K") if hasattr(x, "flags") else x for x in chosen
            ]
        if self.supply_prog:
            return list(self.supply_prog(list(kernel.inputs.values())))
        return kernel.get_profiler(self.supply_type)._get_inputs()

    def _time(self, kernel: JITKernel, inputs: Sequence[Any] | None) -> float:
        profiler, values = kernel.get_profiler(), self._inputs(kernel, inputs)
        if self.ref_prog and not self.skip_check:
            if self.manual_check_prog:
                profiler.manual_assert_close(self.ref_prog, values, self.manual_check_prog)
            else:
                profiler.assert_allclose(self.ref_prog, values, self.atol, self.rtol, self.max_mismatched_ratio)
        if tuning.policy != "fastest":
            kernel(*values)
            return 0.0
        return float(profiler.do_bench(None, self.warmup, self.rep, input_tensors=values, return_mode="median"))


def autotune(func: Any = None, *, configs: Any, **options: Any) -> Any:
    """Goes above `@jit`. `configs` lists dictionaries of arguments, or is a function of the call that lists them."""

    def decorate(function: Any) -> Tuned:
        if not isinstance(function, JITFunction):
            raise BevelError("bad-argument", "`autotune` must stand above `@jit`", calling_line())
        return Tuned(function, configs, _Trial().update(options))

    return decorate if func is None else decorate(func)


class Tuned:
    def __init__(self, function: JITFunction, configs: Any, trial: _Trial) -> None:
        self.function, self.configs, self.trial = function, configs, trial
        self._best: dict[Hashable, tuple[JITKernel, Watch]] = {}
        functools.update_wrapper(self, function.source.function)

    def _given(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        signature = self.function.signature
        declared = {name: value for name, value in kwargs.items() if name in signature.parameters}
        return {**kwargs, **signature.bind_partial(*args, **declared).arguments}

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """An argument that the call gives is not tuned."""
        given, run_time = self._given(args, kwargs), self.function.run_time
        inputs = [tensors.adopted(given[name]) for name in run_time if name in given]
        fixed, source = {name: value for name, value in given.items() if name not in run_time}, self.function.source
        if (key := (frozen(fixed), described(inputs))) not in self._best or self._best[key][1].has_changed():
            configs = self.configs(*args, **kwargs) if callable(self.configs) else self.configs
            left = {frozen(rest := {k: v for k, v in config.items() if k not in given}): rest for config in configs}
            if list(left.values()) == [{}]:
                best = self.function.compile(**given)
            else:
                build = functools.partial(self.function.compile, **given)
                best = self.trial.fastest(
                    list(left.values()), build, inputs if inputs and len(inputs) == len(run_time) else None
                )
            self._best[key] = best, Watch(source.function, source.node, [fixed, best.config])
        return self._best[key][0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kernel = self.compile(*args, **kwargs)
        return self.function(*args, **kwargs, **kernel.config or {}) if self.function.is_eager else kernel

    def sources(self, *args: Any, **kwargs: Any) -> Any:
        return self.compile(*args, **kwargs).sources()


class AutotuneResult(NamedTuple):
    kernel: JITKernel
    config: dict[str, Any] | None
    latency: float | None
    ref_latency: float | None


@dataclass
class AutoTuner:
    """The same search, for a plain function that returns a `T.prim_func`."""

    fn: Callable[..., Any]
    configs: Sequence[Mapping[str, Any]]
    options: dict[str, Any] = field(default_factory=dict)
    trial: _Trial = field(default_factory=_Trial)

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Sequence[Mapping[str, Any]]) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> AutoTuner:
        check_keywords(options)
        self.options = options
        return self

    def set_profile_args(self, **options: Any) -> AutoTuner:
        self.trial.update(options)
        return self

    def run(self, **options: Any) -> AutotuneResult:
        best = self.trial.update(options).fastest(
            self.configs, lambda **config: JITKernel(self.fn(**config), **self.options)
        )
        return AutotuneResult(best, best.config, best.latency, best.ref_latency)
