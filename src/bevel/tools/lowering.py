"""Lowering without launching: the work behind `lower_trace`, `bevel opt` and `bevel compile`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bevel.driver import settings, targets
from bevel.errors import BevelError, calling_line
from bevel.frontends.triton.reader import read_ttir
from bevel.ir import ops
from bevel.ir.interpreter import Program
from bevel.ir.levels import check_entry
from bevel.ir.nodes import Kernel, Region
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.passes.runner import Options, Pass, PassRecord, lower
from bevel.runtime.arguments import Packer, packed_launch
from bevel.runtime.program import Grid

_STARTS_AS_IR = re.compile(r"\ufeff?(?:\s|//[^\n]*\n)*bevel-ir\b")


def read_text(text: str, file: str) -> Kernel:
    """IR text or TTIR, whichever it is."""
    is_ttir = not _STARTS_AS_IR.match(text) and (file.endswith(".ttir") or "tt.func" in text)
    targets.declare_ops()
    return read_ttir(text, file) if is_ttir else parse(text, file)


def read_file(path: Path) -> Kernel:
    return read_bytes(path.read_bytes, str(path))


def read_bytes(read: Callable[[], bytes], file: str) -> Kernel:
    try:
        data = read()
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise BevelError("bad-file", f"cannot read `{file}`: {reason}") from None
    return read_text(text, file)


def lower_trace(
    kernel: Any, /, *args: Any, target: str | None = None, passes: Sequence[str] | None = None, **kwargs: Any
) -> list[PassRecord]:
    """Run a target's pipeline, or the named passes, and return one record per pass. Nothing is launched or cached.

    `kernel` is a `@triton.jit` or `@bevel.jit` function, followed by the arguments that a launch would give it; or a
    compiled kernel; or IR text or TTIR, as a string or a path. If a call makes several launches, their records follow
    one another.
    """
    records: list[PassRecord] = []
    steps = steps_of(target, passes)
    for first, options in kernels_of(kernel, args, kwargs, target):
        lower(first, steps, options, records.append)
    return records


def steps_of(target: str | None, passes: Sequence[str] | None) -> Sequence[Pass]:
    if passes is None:
        return targets.target_named(settings.current(target=target).target).pipeline
    return [targets.pass_named(name, target) for name in targets.pass_names(passes)]


def kernels_of(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], target: str | None = None
) -> list[tuple[Kernel, Options]]:
    """What a call would launch, and the options that each would be compiled with."""
    options = settings.current(target=target).options
    if isinstance(kernel, str | os.PathLike):
        if args or kwargs:
            raise BevelError("bad-argument", "IR text takes no arguments", calling_line(), "name passes with `passes=`")
        is_text = isinstance(kernel, str) and "{" in kernel
        return [(read_text(str(kernel), "<text>") if is_text else read_file(Path(kernel)), options)]
    if hasattr(kernel, "with_attr"):
        from bevel.frontends.tile.calling.kernel import JITKernel

        sources = JITKernel(kernel).sources()
    elif hasattr(kernel, "sources"):
        sources = kernel.sources(*args, **kwargs)
    elif hasattr(kernel, "warmup") or hasattr(kernel, "packed_metadata"):
        from bevel.frontends.triton.launcher import source_without_launch

        sources = [source_without_launch(kernel, args, kwargs)]
    else:
        hint = "pass a `@triton.jit` or `@bevel.jit` function and its arguments, a compiled kernel, or IR text"
        raise BevelError("bad-argument", f"Bevel cannot lower a {type(kernel).__name__}", calling_line(), hint)
    return [(source.kernel, source.adjust(options)) for source in sources]


def check_stage(target: str, stage: str) -> None:
    chosen = targets.target_named(target)
    if stage == "project" and chosen.emit_project is None:
        hint = "name an Ascend target, such as `--target ascend-a2`"
        raise BevelError("bad-stage", f"the target `{target}` has no stage `{stage}`", hint=hint)
    if stage != "ir" and chosen.emit is None:
        raise BevelError("bad-stage", f"the target `{target}` has no stage `{stage}`", hint="use `--emit ir`")


def lower_for(kernel: Kernel, target: str, options: Options) -> Kernel:
    pipeline = targets.target_named(target).pipeline_for(kernel)
    if pipeline and "explicit" not in kernel.attrs:
        check_entry(kernel)
    return lower(kernel, pipeline, options)


def emit_lowered(lowered: Kernel, target: str, stage: str, options: Options, locations: bool = False) -> str:
    emit = targets.target_named(target).emit
    return to_text(lowered, locations) if stage == "ir" or emit is None else emit(lowered, stage, options)


def emit_stage(kernel: Kernel, target: str, stage: str, options: Options) -> str:
    return emit_lowered(lower_for(kernel, target, options), target, stage, options)


def failed_assumption(lowered: Kernel, names: Sequence[str], grid: Grid, args: Sequence[Any]) -> str | None:
    """The first of a variant's assumptions that this launch breaks."""
    if not lowered.host:
        return None
    packer = Packer(lowered.attrs["signature"], names, "any")
    block = packer.checked(*grid, args)
    memory = np.frombuffer(block, np.uint8)
    launch = packed_launch(lowered, grid, memory, packer.slots(block))
    tests = [op for op in lowered.host.ops if op.kind is ops.REQUIRE or not op.kind.is_for_host]
    try:
        with np.errstate(all="ignore"):
            Program(lowered, launch, 0, lambda: None).run(Region(lowered.host.params, tests), launch.args)
    except ops.AssumptionFailed as failure:
        return failure.assumption
    return None
