"""`bevel check`."""

import atexit
import enum
import os
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from bevel.cli.options import BreakOption, ModuleOption, ProgramOption, ScriptArgument, output_option, use_breakpoints


class Bounds(enum.StrEnum):
    view = "view"
    storage = "storage"


_CARDS = "The cards that stock Triton must accept each launch for, such as sm_80,sm_90; or none. Default: BEVEL_GPU."


def check(
    context: typer.Context,
    script: ScriptArgument,
    module: ModuleOption = False,
    break_: BreakOption = None,
    program: ProgramOption = None,
    report: Annotated[Path | None, output_option("Write the findings to this file, as JSON.")] = None,
    sarif: Annotated[Path | None, output_option("Write the findings to this file, as SARIF.")] = None,
    all_configs: Annotated[bool, typer.Option(help="Try every autotune config, or only the first.")] = True,
    bounds: Annotated[Bounds, typer.Option(help="What an access must stay in.")] = Bounds.view,
    gpu: Annotated[str | None, typer.Option(help=_CARDS)] = None,
) -> None:
    """Run a program on the CPU with every access checked. Its real outputs are still written."""
    from bevel.runtime.files import write_output
    from bevel.tools.check import reports
    from bevel.tools.check.checker import checking, nothing_checked
    from bevel.tools.run import run_program, take_over

    use_breakpoints(break_, program)
    # The program may change its working folder.
    files = [(path.absolute(), form) for path, form in ((report, reports.as_json), (sarif, reports.as_sarif)) if path]
    for path, _ in files:
        write_output(path, "")  # fails now, not after the run; and a crash must not leave an old report
    os.environ["BEVEL_TARGET"], folder, process = "cpu", os.getcwd(), os.getpid()
    take_over()
    with checking(raises=False, bounds=bounds.value, all_configs=all_configs, gpu=gpu) as checker:
        try:
            run_program(script, context.args, module)
        finally:
            if os.getpid() == process:  # a fork may come back here too
                _let_the_program_end()
                os.chdir(folder)
                sys.stdout.flush()
                print(checker, file=sys.stderr)
                for path, form in files:
                    reports.write(path, form(checker.findings))
    if os.getpid() == process and not (checker.launches or checker.errors):
        raise nothing_checked()
    raise typer.Exit(1 if os.getpid() == process and checker.errors else 0)


def _let_the_program_end() -> None:
    """As Python does at exit. Threads, children and exit handlers may have launches still to make."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
