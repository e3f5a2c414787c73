"""What several commands take."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from bevel.driver import targets
from bevel.errors import BevelError

ScriptArgument = Annotated[str, typer.Argument(help="The program. What follows it is passed on to it.")]
ModuleOption = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for `python -m`.")]
_TARGETS = f"{', '.join(targets.NAMES[:-1])} or {targets.NAMES[-1]}"
TargetOption = Annotated[str | None, typer.Option(help=f"{_TARGETS}. Default: BEVEL_TARGET, or where the tensors are.")]

BreakOption = Annotated[
    list[str] | None,
    typer.Option("--break", metavar="FILE:LINE", help="Stop in pdb at this line of a kernel."),
]
ProgramOption = Annotated[
    str | None, typer.Option(metavar="X[,Y[,Z]]", help="The program to stop in. Default: the first that gets there.")
]


def use_breakpoints(lines: list[str] | None, program: str | None) -> None:
    from bevel.driver.debug import settings

    given = {"BEVEL_BREAK": ",".join(lines or ()), "BEVEL_BREAK_PROGRAM": program}
    os.environ.update({name: setting for name, setting in given.items() if setting})
    settings.program()  # these refuse a bad one now
    settings.lines()


def _unless_source(path: Path | None) -> Path | None:
    """`bevel check --report train.py data` must not empty the script."""
    if path and path.suffix == ".py":
        hint = "name the file to write first, and the program after it"
        raise BevelError("bad-file", f"`{path}` looks like a program, so it is not written over", hint=hint)
    return path


def output_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, callback=_unless_source)


def chosen_target(name: str | None) -> str:
    return targets.check_name(name or targets.asked_for() or targets.DEFAULT)


def use_target(name: str | None) -> None:
    """With none named, launches follow their tensors."""
    if name or targets.asked_for():
        os.environ["BEVEL_TARGET"] = chosen_target(name)
