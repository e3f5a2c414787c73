"""The commands that work on stages of the pipeline: `compile`, `opt` and `passes`."""

import contextlib
import dataclasses
import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from bevel.cli.options import TargetOption, chosen_target, output_option
from bevel.cli.output import standard_output
from bevel.driver import targets
from bevel.errors import BevelError, printable

OutputOption = Annotated[Path | None, output_option("Write to this file, not standard output.", "--output", "-o")]
LocationsOption = Annotated[bool, typer.Option("--locations", help="Give each op of the IR its source line.")]


class Stage(enum.StrEnum):
    ir = "ir"
    source = "source"
    asm = "asm"
    project = "project"


def _write(text: str, output: Path | None) -> None:
    from bevel.runtime.files import write_output

    if output:
        write_output(output, text)
    elif sys.stdout.isatty():
        print(text, end="", file=standard_output())
    else:  # as in a file, whatever the locale, so that it can be read again
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def compile_(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A script, a .ttir file or IR text. A script's arguments follow `--`.")],
    emit: Annotated[Stage, typer.Option(help="The stage to write.")] = Stage.source,
    target: TargetOption = None,
    output: Annotated[
        Path | None, output_option("Write to this file, not standard output; or a project's folder.", "--output", "-o")
    ] = None,
    locations: LocationsOption = False,
) -> None:
    """Write one stage of each kernel. A script is run on this CPU, to find what it launches."""
    from bevel.driver import launch, settings
    from bevel.driver.debug import launcher as debugging
    from bevel.runtime.files import write_folder
    from bevel.tools import standins
    from bevel.tools.compile.session import Session
    from bevel.tools.lowering import check_stage, read_file
    from bevel.tools.run import launched_nothing, run_program

    name = os.environ["BEVEL_TARGET"] = chosen_target(target)
    check_stage(name, emit)
    output = output and output.absolute()  # the script may change directory
    if emit is Stage.project and (output is None or (output.exists() and not output.is_dir())):
        raise BevelError("bad-file", "a project is written to a folder", hint="name one with `-o`")
    session = Session(name, emit, settings.current().options, locations)

    def finish() -> None:
        if emit is Stage.project and output:
            write_folder(output, session.project(file.stem))
        else:
            _write(session.text(), output)
        for warning in session.warnings():
            print(f"warning: {printable(warning)}", file=sys.stderr)

    if file.suffix != ".py":
        session.add(read_file(file))
        return finish()
    launch.watchers.append(session.watch)
    debugging.refuser = "`bevel compile`"
    os.environ.update(BEVEL_TARGET=targets.DEFAULT, BEVEL_CPU="native")
    standins.install(name)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            run_program(str(file), context.args)
    finally:
        if session.has_kernels:
            finish()
    if not session.has_kernels:
        raise launched_nothing(str(file))
    return None


def opt(
    file: Annotated[Path, typer.Argument(help="IR text or TTIR; `-` reads standard input.")],
    passes: Annotated[str, typer.Option(help="Names, with commas between. With none, the IR is only checked.")] = "",
    target: Annotated[str | None, typer.Option(help="The target whose passes these are.")] = None,
    output: OutputOption = None,
    locations: LocationsOption = False,
) -> None:
    """Run passes on IR text, and print the result."""
    from bevel.driver import settings
    from bevel.ir.printer import to_text
    from bevel.passes.runner import lower
    from bevel.tools.lowering import read_bytes, read_file, steps_of

    options = dataclasses.replace(settings.current(target=target).options, disabled=frozenset())
    steps = steps_of(target, passes)
    kernel = read_bytes(sys.stdin.buffer.read, "<stdin>") if str(file) == "-" else read_file(file)
    try:
        kernel = lower(kernel, steps, options)
    except BevelError as error:
        if error.name != "internal":
            raise
        hint = "a pass expects the level of IR that those before it in `bevel passes` leave"
        raise BevelError(
            "bad-pipeline", f"these passes cannot take this IR: {error.message}", error.location, hint
        ) from None
    _write(to_text(kernel, locations), output)


def list_passes(target: TargetOption = None) -> None:
    """List a target's pipeline. BEVEL_DISABLE_PASSES can turn off those marked optional."""
    name = chosen_target(target)
    pipeline = targets.target_named(name).pipeline
    for step in pipeline:
        print(f"{step.name:30} {step.group:12} {'optional' if step.is_optional else '':9} {step.summary}")
    if not pipeline:
        print(f"The target `{name}` runs no passes.")
