"""The commands that run a user's program: `run`, `explain` and `trace`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bevel.cli.options import (
    BreakOption,
    ModuleOption,
    ProgramOption,
    ScriptArgument,
    TargetOption,
    output_option,
    use_breakpoints,
    use_target,
)
from bevel.cli.output import standard_output

if TYPE_CHECKING:
    from bevel.tools.trace.session import Session


def run(
    context: typer.Context,
    script: ScriptArgument,
    module: ModuleOption = False,
    target: TargetOption = None,
    break_: BreakOption = None,
    program: ProgramOption = None,
) -> None:
    """Run a program with its kernels compiled by Bevel. Without a GPU, `cuda` means the CPU."""
    from bevel.tools.run import run_program

    use_target(target)
    use_breakpoints(break_, program)
    run_program(script, context.args, module)


def explain(
    context: typer.Context, script: ScriptArgument, module: ModuleOption = False, target: TargetOption = None
) -> None:
    """Run a program, and annotate its kernels' source: masks, live lanes, what was removed, and what is slow."""
    from bevel.tools.trace import terminal
    from bevel.tools.trace.session import Session

    use_target(target)
    show = functools.partial(terminal.show_explanation, file=standard_output())
    _watch(Session(show, explain=True), script, context.args, module)


def trace(
    context: typer.Context,
    script: ScriptArgument,
    module: ModuleOption = False,
    target: TargetOption = None,
    html: Annotated[Path | None, output_option("Write one HTML report to this file, and print no diffs.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Name the first pass that changes a result.")] = False,
) -> None:
    """Run a program, and show what each pass does to each of its kernels."""
    from bevel.tools.trace import terminal
    from bevel.tools.trace.session import Session

    use_target(target)
    show = functools.partial(terminal.show_verdict if verify else terminal.show_passes, file=standard_output())
    session = Session(show if verify or not html else lambda trace: None, html, verify=verify)
    _watch(session, script, context.args, module)
    if any(trace.wrong for trace in session.traces):
        raise typer.Exit(1)


def _watch(session: "Session", script: str, args: Sequence[str], is_module: bool) -> None:
    from bevel.driver import launch
    from bevel.tools.run import launched_nothing, run_program

    os.environ.pop("BEVEL_TRACE", None)
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"  # its cache may hold the same kernel with another file's lines
    launch.watchers.append(session)
    try:
        run_program(script, args, is_module)
    finally:
        session.close()
    if not session.traces:
        raise launched_nothing(script)
