"""The targets `ascend-a2` and `ascend-950`: kernels run on the simulator."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.passes.runner import Options, Pass, lower
from bevel.runtime import estimates
from bevel.runtime.arguments import Packer
from bevel.runtime.files import write_output
from bevel.runtime.program import Launch, Source, Target
from bevel.targets.ascend.describe import describe
from bevel.targets.ascend.emit.emitter import emit, emit_library
from bevel.targets.ascend.emit.project import emit_project
from bevel.targets.ascend.pipeline import EXPLICIT_PIPELINE, PIPELINES
from bevel.targets.ascend.simulator.explicit import simulate_explicit
from bevel.targets.ascend.simulator.programs import MAX_PROGRAMS, simulate, storages_of
from bevel.targets.ascend.simulator.stages import emulate
from bevel.targets.ascend.simulator.timeline import Estimate, as_perfetto

_MAX_RECORDED = 64  # launches
_recorded: dict[Path, list[tuple[str, Estimate]]] = {}


def _prepare(steps: Sequence[Pass], source: Source, names: Sequence[str], options: Options) -> Launch:
    is_explicit = "explicit" in source.kernel.attrs
    kernel = lower(source.kernel, EXPLICIT_PIPELINE if is_explicit else steps, options)
    packer = Packer(kernel.attrs["signature"], names)

    def launch(x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> str | None:
        if x * y * z > MAX_PROGRAMS:
            raise BevelError(
                "bad-grid", f"the grid {(x, y, z)} is too large for an NPU", kernel.loc, "use larger tiles"
            )
        block, launches = packer.pack(x, y, z, args), _perfetto_launches()
        try:
            if is_explicit:
                estimate = simulate_explicit(kernel, x, block)
            else:
                estimate = simulate(kernel, (x, y, z), block, storages_of(kernel, packer.slots(block)))
        except ops.AssumptionFailed as failure:
            return failure.assumption
        estimates.report(estimate.timing)
        launches += [(kernel.name, estimate)] * (len(launches) < _MAX_RECORDED)
        return None

    return launch


def _perfetto_launches() -> list[tuple[str, Estimate]]:
    """The list that goes into the file BEVEL_PERFETTO when the program ends."""
    if not (name := os.environ.get("BEVEL_PERFETTO", "").strip()):
        return []
    if (path := Path(name).absolute()) not in _recorded:
        write_output(path, as_perfetto([]))
        _recorded[path] = []
        atexit.register(_write_perfetto, path)
    return _recorded[path]


def _write_perfetto(path: Path) -> None:
    try:
        if path.parent.is_dir():
            write_output(path, as_perfetto(_recorded[path]))
    except BevelError as error:
        print(error, file=sys.stderr)


FOR_A2, FOR_950 = (
    Target(
        name,
        steps,
        functools.partial(_prepare, steps),
        emit,
        describe,
        emulate=emulate,
        emit_library=emit_library,
        emit_project=emit_project,
        explicit_pipeline=EXPLICIT_PIPELINE,
    )
    for name, steps in PIPELINES.items()
)
