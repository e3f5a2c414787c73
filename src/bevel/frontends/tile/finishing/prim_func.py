"""A traced function, and its verified block IR, with one kernel for each launch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from bevel.analysis.footprints import values_used
from bevel.driver.debug.marks import MARK, ORIGINS
from bevel.errors import Location
from bevel.frontends.tile.finishing import checks, probes
from bevel.frontends.tile.finishing.threads import expand_threads
from bevel.frontends.tile.operations import hints
from bevel.frontends.tile.values.bounds import Axis, Parameter
from bevel.frontends.tile.values.buffers import Buffer, value_of
from bevel.frontends.tile.values.scalars import Scalar
from bevel.frontends.tile.values.tracing import Launch, Trace, temporarily
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.printer import to_text
from bevel.ir.verifier import verify
from bevel.passes.tile.ssa import promote_variables

Declared = Buffer | Scalar


@dataclasses.dataclass(eq=False)
class PrimFunc:
    """A traced function. `returned` lists the tensors of `trace.allocated` that a call gives back."""

    name: str
    params: dict[str, Declared]
    trace: Trace
    loc: Location
    returned: Buffer | tuple[Buffer, ...] | None = None

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> PrimFunc:
        """A copy with this attribute, or with these."""
        trace = dataclasses.replace(self.trace, pass_configs=dict(self.trace.pass_configs), name=self.name, loc=None)
        with trace.active():
            hints.func_attr(key if isinstance(key, Mapping) else {key: value})
        return dataclasses.replace(self, name=trace.name or self.name, trace=trace)

    def script(self) -> str:
        return "\n".join(map(to_text, kernels_of(self, {})))

    __str__ = script

    def show(self) -> None:
        print(self.script())


def _parameters_used(launch: Launch) -> set[Parameter]:
    return {x for op in launch.body.ops for x in values_used(op) if isinstance(x, Parameter)}


def parameters_of(function: PrimFunc, launch: Launch) -> list[Parameter]:
    """Those that the launch uses: the function's own in their order, then the sizes."""
    own = [value_of(x) for x in (*function.params.values(), *function.trace.allocated)]
    used = (x for x in _parameters_used(launch) if not isinstance(x, Axis))
    return sorted(used, key=lambda x: (own.index(x) if x in own else len(own), x.name or "", x.serial))


def probed_axes(launch: Launch) -> list[Axis]:
    return sorted((x for x in _parameters_used(launch) if isinstance(x, Axis)), key=lambda x: x.serial)


def kernels_of(function: PrimFunc, pass_configs: Mapping[str, Any], with_probes: bool = False) -> list[Kernel]:
    """`with_probes` is for `check`. Each kernel then takes its probed axes after its other parameters."""
    kernels, launches = [], function.trace.launches
    for number, launch in enumerate(launches):
        name = function.name if len(launches) == 1 else f"{function.name}_{number}"
        params = [*parameters_of(function, launch), *(probed_axes(launch) if with_probes else ())]
        kernel = Kernel(name, Region(params, probes.copied_body(launch, with_probes).ops), loc=launch.loc)
        for step in launch.lowering:
            kernel = step(kernel)
        if not with_probes:
            probes.refuse_certain_strays(launch)
            if not pass_configs.get("tl.disable_buffer_init_check"):
                checks.check_reads(kernel)
            if not pass_configs.get("tl.disable_data_race_check"):
                checks.check_races(kernel)
        kernels.append(promote_variables(expand_threads(kernel, launch.thread, math.prod(launch.threads), with_probes)))
        verify(kernels[-1])
    return kernels


def marked_kernel(function: PrimFunc, launch: Launch, name: str) -> Kernel | None:
    """For the debugger, if the launch has a breakpoint."""
    if not function.trace.is_marked or not any(x.kind is MARK and x.attrs["site"].stops for x in launch.body.walk()):
        return None
    params = parameters_of(function, launch)
    kernel = Kernel(name, Region(params, probes.copied_body(launch, False, keeps_marks=True).ops), loc=launch.loc)
    for step in launch.lowering:
        kernel = step(kernel)
    kernel = dataclasses.replace(kernel, body=_InLockstep(kernel).region(kernel.body, is_loop=False))
    kernel = promote_variables(expand_threads(kernel, launch.thread, math.prod(launch.threads), False))
    return kernel.with_attrs(**{ORIGINS: params})


class _InLockstep(probes.Copier):
    """All threads finish a statement before the debugger is shown the next."""

    is_in_parallel = False

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is MARK and not self.is_in_parallel:
            self.b.emit(ops.BARRIER)
            self.copy(op)
            return self.b.emit(ops.BARRIER)
        with temporarily(self, is_in_parallel=self.is_in_parallel or op.kind is ops.PARALLEL):
            return self.copy(op)
