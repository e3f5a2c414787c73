"""Timing a kernel, and comparing it with a reference, on inputs that are made up or given."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bevel.driver.targets import uses_gpu
from bevel.errors import BevelError, calling_line
from bevel.frontends.tile.calling.signature import Sizes
from bevel.frontends.tile.operations.keywords import checked
from bevel.frontends.tile.operations.options import TensorSupplyType
from bevel.frontends.tile.values.buffers import Buffer
from bevel.frontends.tile.values.scalars import Scalar
from bevel.runtime import estimates, tensors
from bevel.runtime.arguments import is_host_only

_TRIAL_CALLS = 4  # that tell how many fit in a budget
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
}


def _share_of(core: str, pipe: str) -> property:
    return property(lambda self: sum(x.busy.get((core, pipe), 0) for x in self.timings) / (self.cycles_of(core) or 1))


@dataclasses.dataclass(frozen=True)
class Profile:
    """The time of a call. Its cycles, and the share of them for which each pipe works, are 0 if not simulated."""

    dur_ns: float
    timings: tuple[estimates.Timing, ...] = ()

    aic_total_cycles = property(lambda self: self.cycles_of("cube"))
    aiv_total_cycles = property(lambda self: self.cycles_of("vector"))
    aic_mad, aic_scalar, aic_fixpipe = (_share_of("cube", x) for x in ("M", "S", "FIX"))
    aic_mte1, aic_mte2, aic_mte3 = (_share_of("cube", x) for x in ("MTE1", "MTE2", "MTE3"))
    aiv_vec, aiv_scalar, aiv_mte2, aiv_mte3 = (_share_of("vector", x) for x in ("V", "S", "MTE2", "MTE3"))

    def cycles_of(self, core: str) -> int:
        return round(sum(x.cycles for x in self.timings if any(kind == core for kind, _ in x.busy)))

    @property
    def dur_us(self) -> float:
        return self.dur_ns / 1e3

    def tflops(self, flops: float) -> float:
        return flops / self.dur_ns / 1e3

    def gbps(self, bytes: float) -> float:
        return bytes / self.dur_ns

    def __add__(self, other: Profile) -> Profile:
        return Profile(self.dur_ns + other.dur_ns, self.timings + other.timings)


@checked("`do_bench`", ["fast_flush", "early_stop_baseline"])
def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    backend: str = "event",
) -> Any:
    """Milliseconds a call. `warmup` and `rep` are milliseconds to spend, unless numbers of calls are given.

    On a GPU, `cache_size` MiB are written before each call, to flush L2. The backends msprof and msprof_detail ask
    for an NPU's time, which one simulated call gives, and the latter returns a `Profile`.
    """
    with estimates.collected() as timings:
        fn()  # it may compile, and start CUDA
    torch = sys.modules.get("torch")
    if timings and backend.startswith("msprof"):
        times = [sum(x.cycles / x.megahertz for x in timings) / 1e3]
    elif torch and uses_gpu() and torch.cuda.is_initialized() and str(device) != "cpu":
        with torch.cuda.device(device):
            flushed = torch.empty(cache_size << 20, dtype=torch.uint8, device="cuda")
            timed = functools.partial(_by_events, torch.cuda, flushed.zero_, fn)
            timed(warmup, _n_warmup)
            times = timed(rep, _n_repeat)
    else:
        _by_clock(fn, warmup, _n_warmup)
        times = _by_clock(fn, rep, _n_repeat)
    if backend == "msprof_detail":
        return Profile(statistics.fmean(times) * 1e6, tuple(timings))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


def _by_clock(fn: Callable[[], object], budget: float, count: int) -> list[float]:
    times, spent = list[float](), 0.0
    while len(times) < count if count else not times or spent < budget:
        start = time.perf_counter()
        fn()
        times.append((time.perf_counter() - start) * 1e3)
        spent += times[-1]
    return times


def _by_events(
    cuda: Any, flush: Callable[[], object], fn: Callable[[], object], budget: float, count: int
) -> list[float]:
    """Nothing waits between calls, so the host queues each during its flush, and the host's time is not seen."""

    def queued(count: int) -> list[tuple[Any, Any]]:
        events = [(cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            flush()
            start.record()
            fn()
            end.record()
        cuda.synchronize()
        return events

    if not count:
        trial = queued(_TRIAL_CALLS)
        count = max(1, int(budget * _TRIAL_CALLS / trial[0][0].elapsed_time(trial[-1][1])))
    return [start.elapsed_time(end) for start, end in queued(count)]


def _as_array(x: Any) -> Any:
    return x.detach().cpu().double().numpy() if tensors.is_torch_tensor(x) else np.asarray(x).astype(np.float64)


# Values are compared wherever they lie, and in float64.
@checked(
    "`assert_close`",
    ["verbose", "check_device", "check_dtype", "check_layout", "check_stride", "base_name", "ref_name"],
)
def assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 1e-3,
    *,
    equal_nan: bool = True,
) -> None:
    got, wanted = _as_array(tensor_a), _as_array(tensor_b)
    if got.shape != wanted.shape:
        raise AssertionError(f"the shapes {got.shape} and {wanted.shape} differ")
    wrong = np.argwhere(~np.isclose(got, wanted, rtol, atol, equal_nan=equal_nan))
    if len(wrong) > max_mismatched_ratio * got.size:
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {got.size} elements differ; at {first}, {got[first]} and {wanted[first]}"
        )


def _listed(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, list | tuple) else [results]


class Profiler:
    """Of a `JITKernel`."""

    def __init__(self, kernel: Any, supply_type: TensorSupplyType | None = None) -> None:
        self.func, self.supply_type = kernel, supply_type or TensorSupplyType.Auto
        self._random = np.random.default_rng(0)

    def supply(self, shape: tuple[int, ...], type: Any) -> Any:
        """A PyTorch tensor if PyTorch is installed, since references are usually written in it."""
        kind, random = self.supply_type, self._random
        if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
            values = np.full(shape, float(kind is TensorSupplyType.One))
        elif kind is TensorSupplyType.Integer or type.ir.is_int:
            values = random.integers(0 if type.is_unsigned else -2, 2 if type == "bool" else 3, shape).astype(float)
        elif kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
            values = random.standard_normal(shape)
        else:
            values = random.uniform(-1, 1, shape)
        if sys.modules.get("torch") is None and ("torch" in sys.modules or not importlib.util.find_spec("torch")):
            return np.asarray(values).astype(type.numpy)
        return importlib.import_module("torch").as_tensor(values).to("cuda" if uses_gpu() else "cpu", type.as_torch())

    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        given, inputs = dynamic_symbolic_constraints or {}, []
        sizes = _Named(given)
        for name, param in (self.func.prim_func.params if with_output else self.func.inputs).items():
            if isinstance(param, Scalar) and name not in given:
                raise _needs_inputs(name)
            inputs.append(
                self.supply(tuple(map(sizes.of, param.shape)), param.dtype)
                if isinstance(param, Buffer)
                else given[name]
            )
        return inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        inputs = self._get_inputs(False, dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        if any(map(is_host_only, inputs)):
            options.setdefault("device", "cpu")
        return do_bench(lambda: (func or self.func)(*inputs), warmup, rep, n_warmup, n_repeat, **options)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Any = None,
    ) -> None:
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        expected = _listed(reference_program(*inputs))
        manual_check_prog(_listed(self.func(*inputs)), expected)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        def check(actual: list[Any], expected: list[Any]) -> None:
            if len(actual) != len(expected):
                raise AssertionError(f"the kernel gives {len(actual)} tensors, and the reference {len(expected)}")
            for got, wanted in zip(actual, expected):
                if wanted is not None:
                    assert_close(got, wanted, rtol, atol, max_mismatched_ratio)

        self.manual_assert_close(reference_program, input_tensors, check)

    def assert_consistent(self, repeat: int = 10) -> None:
        inputs = self._get_inputs()
        for _ in range(repeat):
            self.assert_allclose(self.func, inputs, atol=1e-8, rtol=1e-5, max_mismatched_ratio=0)


def _needs_inputs(name: str | None) -> BevelError:
    hint = "pass `input_tensors`, or its value in `dynamic_symbolic_constraints`"
    return BevelError("unbound-size", f"inputs cannot be made up without a value for `{name}`", calling_line(), hint)


class _Named(Sizes):
    def __init__(self, values: Mapping[str, int]) -> None:
        super().__init__()
        self.values = values

    def compute(self, value: Any) -> Any:
        if value.op is not None or value.name is None:
            return super().compute(value)
        if value.name not in self.values:
            raise _needs_inputs(value.name)
        return np.array(self.values[value.name], value.dtype.numpy)
