"""Runs a user's program in this process, as `python` would, with its kernels going to Bevel."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from bevel.errors import BevelError
from bevel.tools import children, standins


def take_over() -> None:
    """From here on, the kernels of this process and of its children go to Bevel, and the stand-ins apply."""
    os.environ["TRITON_DEFAULT_BACKEND"] = "bevel"
    os.environ.pop("TRITON_INTERPRET", None)
    standins.install()
    children.hand_down(stand_ins=True)


def run_program(name: str, args: Sequence[str], is_module: bool = False) -> None:
    """A BevelError and a failing exit pass through. Any other exception is shown as Python shows it, and exits."""
    take_over()
    sys.argv = [name, *args]
    try:
        (_run_module if is_module else _run_script)(name)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    except BevelError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None


def launched_nothing(name: str) -> BevelError:
    """For a tool that looks at kernels, when the program has shown it none."""
    if "bevel.ascend.asc" in sys.modules:
        hint = "`asc` programs have no IR; `bevel run` runs them on the simulator, which checks them"
    else:
        hint = "a kernel is compiled for its launch's arguments, and only launches in this process are seen"
    return BevelError("no-kernel", f"`{name}` launched no kernel that Bevel compiles", hint=hint)


def _run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    try:
        exists = importlib.util.find_spec(name) is not None
    except (ModuleNotFoundError, ValueError):
        exists = False
    if not exists:
        raise BevelError("bad-file", f"there is no module `{name}`", hint="check its name, and that it is installed")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(name: str) -> None:
    path = os.path.abspath(name)
    if Path(path, "__main__.py").is_file():
        runpy.run_path(path, run_name="__main__")
        return
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise BevelError("bad-file", f"cannot read `{name}`: {error.strerror}") from None
    # Unlike `runpy`, this leaves the module in place for threads and exit handlers that outlive the script's last line.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))
