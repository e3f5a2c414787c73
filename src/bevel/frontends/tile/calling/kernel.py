"""A compiled function: calling it checks the arguments, allocates the outputs and runs its launches in order."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bevel.analysis.footprints import Footprints
from bevel.driver import settings, targets
from bevel.driver.debug.launcher import launcher_for
from bevel.driver.launch import Launcher, is_checking
from bevel.errors import BevelError, calling_line
from bevel.frontends.tile.calling.profiler import Profiler
from bevel.frontends.tile.calling.signature import Sizes, check_float
from bevel.frontends.tile.finishing.prim_func import PrimFunc, kernels_of, marked_kernel, parameters_of, probed_axes
from bevel.frontends.tile.finishing.widening import LARGE, widened
from bevel.frontends.tile.operations import options
from bevel.frontends.tile.values.bounds import InOneCall, Parameter
from bevel.frontends.tile.values.buffers import Buffer, value_of
from bevel.frontends.tile.values.scalars import HANDLE, Scalar
from bevel.frontends.tile.values.tracing import Trace
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Value, const
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.ir.rewrite import reachable
from bevel.ir.types import Array
from bevel.passes.runner import lower
from bevel.runtime import tensors
from bevel.runtime.arguments import check_array, refuse
from bevel.runtime.program import Source

if TYPE_CHECKING:
    from bevel.runtime.workers import Job

_MAX_PLANS = 256


class _Step(NamedTuple):
    number: int  # of its `T.Kernel`
    launcher: Launcher
    grid: tuple[int, int, int]
    sizes: list[Any]  # its arguments, with None for each that the call gives or allocates
    picks: list[tuple[int, int]]  # for each of those, its position here and its slot in the call


@dataclass(frozen=True)
class _Plan:
    """All that depends on the shapes and the scalars of a call, and on nothing else."""

    shapes: list[tuple[int, ...]]  # of the tensors that the call allocates
    launches: list[_Step]
    is_large: bool


def described(args: Sequence[Any]) -> tuple[Any, ...]:
    """A key for a call. Floats are left out, since a new one each call must not cost a new plan."""
    return tuple(
        [tensors.view_of(arg) or (arg if isinstance(arg, int | np.integer | np.bool_) else type(arg)) for arg in args]
    )


class JITKernel:
    config: dict[str, Any] | None = None  # these three are set by `autotune`
    latency: float | None = None
    ref_latency: float | None = None

    def __init__(
        self,
        func: PrimFunc,
        out_idx: int | Sequence[int] | None = None,
        target: str | None = None,
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
        **hints: Any,
    ) -> None:
        if not isinstance(func, PrimFunc):
            hint = "a factory must return the function that it decorated with `@T.prim_func`"
            raise BevelError(
                "bad-argument", f"a `T.prim_func` is needed, not {type(func).__name__}", calling_line(), hint
            )
        options.check_keywords(hints)
        self.prim_func, self._target = func, target
        given = {**options.configs_of_flags(compile_flags), **(pass_configs or {})}
        self.pass_configs = options.checked({**func.trace.pass_configs, **given})
        self.out_idx = _positions(func.trace.out_idx if out_idx is None else out_idx, func)
        names = list(func.params)
        self.inputs = {name: func.params[name] for k, name in enumerate(names) if k not in self.out_idx}
        self.outputs: list[Buffer] = [func.params[names[k]] for k in self.out_idx]  # type: ignore[misc]
        self._allocated = [*self.outputs, *func.trace.allocated]
        self._slots = [value_of(x) for x in (*self.inputs.values(), *self._allocated)]
        self._launchers, self._written, self._used = list[Launcher](), set[Value | None](), set[Value]()
        self._marked: list[Kernel | None] = []
        for kernel, launch in zip(kernels_of(func, self.pass_configs), func.trace.launches):
            source = options.source_of(kernel, self.pass_configs, target)
            self._marked.append(marked_kernel(func, launch, kernel.name))
            self._launchers.append(launcher_for(source, [x.name or "" for x in kernel.params], self._marked[-1]))
            original, footprints = dict(zip(kernel.params, parameters_of(func, launch))), Footprints(kernel)
            self._written |= {original[x] for op in kernel.body.ops for x in footprints.of(op).stores if x}
            self._used.update(original.values())
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._depends_on_floats = any(x.dtype.is_float for x in _planned_from(func.trace))
        self._assumed_not_to_wrap = func.trace.bounds.assumed_not_to_wrap()
        self._narrow_floats = [
            (position, name, param.dtype)
            for position, (name, param) in enumerate(self.inputs.items())
            if isinstance(param, Scalar) and param.dtype.ir.is_float and param.dtype.bits < 64
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self.inputs):
            args = self._in_order(args, kwargs)
        values = list(map(tensors.adopted, args))
        plan = self._plans.get(key := described(values))
        if plan is None or self._depends_on_floats:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(values)
        for position, name, type in self._narrow_floats:
            check_float(name, values[position], type)
        values += self._allocate(plan, self._check_memory(values))
        steps = self._probed(plan) if is_checking() else plan.launches
        for _, launcher, grid, sizes, picks in steps:
            operands = sizes.copy()
            for position, slot in picks:
                operands[position] = values[slot]
            launcher.launch(*grid, operands)
        return self._results(values[len(args) :])

    def precompile(self, args: Sequence[Any]) -> list[Job]:
        """Have workers compile what a call with these arguments would run."""
        values, jobs = list(map(tensors.adopted, args)), []
        plan = self._plan(values)
        values += self._allocate(plan, self._check_memory(values))
        for _, launcher, grid, sizes, picks in plan.launches:
            operands = {**dict(enumerate(sizes)), **{position: values[slot] for position, slot in picks}}
            read = functools.partial(parse, to_text(launcher.source.kernel, locations=True), "<kernel>")
            jobs += launcher.precompile(*grid, list(operands.values()), read)
        return jobs

    def _allocate(self, plan: _Plan, example: Any) -> list[Any]:
        device = "cuda" if example is None and targets.uses_gpu() else None
        return [
            tensors.allocate_like(example, shape, x.dtype, device) for x, shape in zip(self._allocated, plan.shapes)
        ]

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = list(self.inputs)[len(args) :]
        if len(args) > len(self.inputs) or sorted(rest) != sorted(kwargs):
            count = len(args) + len(kwargs)
            message = f"`{self.prim_func.name}` takes {len(self.inputs)} arguments, but the call gave {count}"
            raise BevelError("bad-argument", message, calling_line(), f"it takes: {', '.join(self.inputs)}")
        return (*args, *(kwargs[name] for name in rest))

    def _sizes_for(self, values: Sequence[Any]) -> Sizes:
        sizes = Sizes()
        sizes.bind(self.inputs, {name: tensors.view_of(value) or value for name, value in zip(self.inputs, values)})
        return sizes

    def _plan(self, values: Sequence[Any]) -> _Plan:
        for name, slot, value in zip(self.inputs, self._slots, values):
            if value is None and slot in self._used and self.inputs[name].dtype is not HANDLE:
                raise refuse(name, "is None, but the kernel uses it")
        sizes, trace, launches = self._sizes_for(values), self.prim_func.trace, []
        for holds, text, loc in trace.assertions:
            if not sizes[holds]:
                raise BevelError("bad-argument", f"the arguments fail an assertion{': ' * bool(text)}{text}", loc)
        shapes = [tuple(max(sizes.of(extent), 0) for extent in x.shape) for x in self._allocated]
        is_large = max([0, *map(math.prod, shapes), *map(_reach, values)]) >= LARGE
        is_large |= self.pass_configs.get(options.INDEX_BITS) == 64 or self._might_wrap(sizes)
        launchers = self._wide_launchers if is_large else self._launchers
        for number, (launcher, launch) in enumerate(zip(launchers, trace.launches)):
            params = parameters_of(self.prim_func, launch)
            x, y, z = (*(max(int(sizes[extent]), 0) for extent in launch.grid), 1, 1)[:3]
            picks = [(k, self._slots.index(param)) for k, param in enumerate(params) if param in self._slots]
            counter, rounds = launch.rounds or (None, const(1))
            for now in range(int(sizes[rounds])):
                known = [None if p in self._slots else now if p is counter else int(sizes[p]) for p in params]
                launches.append(_Step(number, launcher, (x, y, z), known, picks))
        return _Plan(shapes, launches, is_large)

    def _might_wrap(self, sizes: Sizes) -> bool:
        """Guards were left out on the strength of this not happening. An end that stays unknown proves nothing."""
        ranges = InOneCall(self.prim_func.trace.bounds, sizes.memo)
        return any(2**31 <= abs(end) < math.inf for value in self._assumed_not_to_wrap for end in ranges[value])

    @functools.cached_property
    def _wide_launchers(self) -> list[Launcher]:
        return list(map(_wide, self._launchers, self._marked))

    @functools.cached_property
    def _probing_launchers(self) -> dict[bool, list[Launcher]]:
        """By whether the call is large."""
        kernels = kernels_of(self.prim_func, self.pass_configs, with_probes=True)
        sources = [options.source_of(kernel, self.pass_configs, self._target) for kernel in kernels]
        narrow = list(
            map(launcher_for, sources, ([x.name or "" for x in each.params] for each in kernels), self._marked)
        )
        return {False: narrow, True: list(map(_wide, narrow, self._marked))}

    @functools.cached_property
    def _probed_tensors(self) -> list[list[Array]]:
        return [[np.zeros(x.extent, np.int8) for x in probed_axes(launch)] for launch in self.prim_func.trace.launches]

    def _probed(self, plan: _Plan) -> list[_Step]:
        """The launches as `check` needs them, with their barriers and promises, and a probe for each on-chip index."""
        has_more = any(launch.body.holds(ops.BARRIER, ops.PROMISE) for launch in self.prim_func.trace.launches)
        if not (has_more or any(self._probed_tensors)):
            return plan.launches
        launchers, more = self._probing_launchers[plan.is_large], self._probed_tensors
        return [x._replace(launcher=launchers[x.number], sizes=x.sizes + more[x.number]) for x in plan.launches]

    def _check_memory(self, values: Sequence[Any]) -> Any:
        """Returns the tensor that outputs should be like."""
        example = None
        for (name, param), value in zip(self.inputs.items(), values):
            if isinstance(value, np.ndarray):
                check_array(name, value, getattr(param, "storage", None) in self._written)
                example = value if example is None else example
            elif hasattr(value, "data_ptr") and not tensors.is_torch_tensor(example):
                example = value
        return example

    def _results(self, made: Sequence[Any]) -> Any:
        returned = self.prim_func.returned
        if returned is None:
            outputs = list(made[: len(self.outputs)])
            return outputs[0] if len(outputs) == 1 else outputs or None
        if isinstance(returned, Buffer):
            return made[self._allocated.index(returned)]
        return tuple(made[self._allocated.index(output)] for output in returned)

    def sources(self, *args: Any, **kwargs: Any) -> list[Source]:
        return [launcher.source for launcher in self._launchers]

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """What the current target compiles: LLVM IR, CUDA C++, or for the reference Bevel's own IR."""
        texts = []
        for source in self.sources():
            chosen = settings.current(targets.uses_gpu(), source.target)
            target, adjusted = targets.target_named(chosen.target), source.adjust(chosen.options)
            lowered = lower(source.kernel, target.pipeline, adjusted)
            texts.append(target.emit(lowered, "source", adjusted) if target.emit else to_text(lowered))
        return "\n".join(texts)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    def show_source(self, which: str = "kernel") -> None:
        print(self.get_kernel_source())

    def get_profiler(self, tensor_supply_type: Any = None) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def get_tuner_result(self) -> dict[str, Any]:
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}


def _wide(launcher: Launcher, marked: Kernel | None) -> Launcher:
    source = launcher.source
    wide = dataclasses.replace(source, text=f"{source.text}// widened", read=lambda: widened(source.kernel))
    return launcher_for(wide, launcher.names, marked and widened(marked))


def _reach(value: Any) -> float:
    """The largest index or offset in a tensor."""
    _, shape, strides = tensors.view_of(value) or ("", (), ())
    return max(math.prod(shape), sum(abs(stride) * (extent - 1) for extent, stride in zip(shape, strides)))


def _planned_from(trace: Trace) -> list[Parameter]:
    """The parameters that grids and assertions are worked out from."""
    grids, conditions = (x for launch in trace.launches for x in launch.grid), (x for x, _, _ in trace.assertions)
    behind = reachable([*grids, *conditions], lambda value: value.op.args if value.op else ())
    return [value for value in behind if isinstance(value, Parameter)]


def _positions(out_idx: int | Sequence[int] | None, func: PrimFunc) -> list[int]:
    params = list(func.params.values())
    positions = [] if out_idx is None else [out_idx] if isinstance(out_idx, int) else list(out_idx)
    for position in positions:
        is_in_range = isinstance(position, int) and -len(params) <= position < len(params)
        if not is_in_range or not isinstance(params[position], Buffer):
            among = f"the {len(params)} parameters of `{func.name}`"
            message = f"`out_idx` holds {position!r}, which is no tensor among {among}"
            raise BevelError("bad-argument", message, calling_line(), f"they are: {', '.join(func.params)}")
    return list(dict.fromkeys(position % len(params) for position in positions))
