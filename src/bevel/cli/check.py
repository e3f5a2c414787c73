"""`bevel check`."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from bevel.cli.options import BreakOption, ModuleOption, ProgramOption, ScriptArgument, output_option, use_breakpoints


class Bounds(enum.StrEnum):
    view = "view"
    storage = "storage"


def check(
    context: typer.Context,
    script: ScriptArgument,
    module: ModuleOption = False,
    break_: BreakOption = None,
    program: ProgramOption = None,
    report: Annotated[Path | None, output_option("Write the findings to this file, as JSON.")] = None,
    sarif: Annotated[Path | None, output_option("Write the findings to this file, as SARIF.")] = None,
    all_configs: Annotated[bool, typer.Option("--all-configs", help="Check every autotune config.")] = False,
    bounds: Annotated[Bounds, typer.Option(help="What an access must stay in.")] = Bounds.view,
) -> None:
    """Run a program on the CPU with every access checked. Its real outputs are still written."""
    from bevel.runtime.files import write_output
    from bevel.tools.check import reports
    from bevel.tools.check.checker import checking
    from bevel.tools.run import run_program

    use_breakpoints(break_, program)
    # The program may change its working folder.
    files = [(path.absolute(), form) for path, form in ((report, reports.as_json), (sarif, reports.as_sarif)) if path]
    for path, _ in files:
        write_output(path, "")  # fails now, not after the run; and a crash must not leave an old report
    os.environ["BEVEL_TARGET"], folder = "cpu", os.getcwd()
    with checking(raises=False, bounds=bounds.value, all_configs=all_configs) as checker:
        try:
            run_program(script, context.args, module)
        finally:
            os.chdir(folder)
            sys.stdout.flush()
            print(checker, file=sys.stderr)
            for path, form in files:
                reports.write(path, form(checker.findings))
    raise typer.Exit(1 if checker.errors else 0)
