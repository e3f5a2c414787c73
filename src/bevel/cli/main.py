"""The table of commands. Each imports what it needs when it runs, so `bevel --help` loads no compiler."""

import contextlib
import sys
from typing import Annotated

import typer

import bevel
from bevel.cli import cache, check, doctor, fix, programs, stages
from bevel.cli.output import reporting_a_full_disk
from bevel.errors import BevelError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_PASSES_ON_THE_REST = {"allow_extra_args": True, "allow_interspersed_args": False}
app.command(context_settings=_PASSES_ON_THE_REST)(programs.run)
app.command(context_settings=_PASSES_ON_THE_REST)(check.check)
app.command(context_settings=_PASSES_ON_THE_REST)(programs.explain)
app.command(context_settings=_PASSES_ON_THE_REST)(programs.trace)
app.command(name="compile", context_settings={"allow_extra_args": True})(stages.compile_)
app.command()(fix.fix)
app.command()(stages.opt)
app.command(name="passes")(stages.list_passes)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bevel {bevel.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A tile-kernel compiler that runs Triton and TileLang kernels on CPUs, GPUs and a simulated Ascend NPU."""
    from bevel.tools.check.joining import join_check

    join_check()  # a program that is being checked may have started this command
    if sys.stderr and sys.stderr.isatty():
        from bevel.cli import status_line

        status_line.install()


def _run_command() -> None:
    with reporting_a_full_disk(sys.stdout):
        try:
            app(prog_name="bevel")
        finally:
            with contextlib.suppress(BrokenPipeError, ValueError, AttributeError):  # the program may have closed it
                sys.stdout.flush()


def main() -> None:
    try:
        _run_command()
    except BevelError as error:
        if error.name == "internal":
            raise
        print(error, file=sys.stderr)
        sys.exit(1 if error.name in ("device-assert", "wild-address") else 2)
