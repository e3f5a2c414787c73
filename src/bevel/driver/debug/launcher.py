"""Launches a kernel that has a breakpoint."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.driver.debug import settings
from bevel.driver.debug.marks import MARK
from bevel.driver.launch import Launcher
from bevel.errors import BevelError, Location
from bevel.ir.nodes import Kernel
from bevel.runtime.arguments import Packer
from bevel.runtime.program import Source

# The module and the name of each function in which an autotuner tries a config. Its launches do not stop.
trials: set[tuple[str, str]] = set()
refuser: str | None = None  # a command that cannot stop, if one is running
_one_prompt = threading.RLock()


def launcher_for(source: Source, names: Sequence[str], marked: Kernel | None) -> Launcher:
    stops = [op for op in marked.body.walk() if op.kind is MARK and op.attrs["site"].stops] if marked else []
    return StoppingLauncher(source, names, marked, stops[0].loc) if marked and stops else Launcher(source, names)


class StoppingLauncher(Launcher):
    def __init__(self, source: Source, names: Sequence[str], marked: Kernel, first_stop: Location | None) -> None:
        super().__init__(source, names)
        self.marked, self.first_stop, self.is_announced = marked, first_stop, False

    def _run(self, variant: Any, x: int, y: int, z: int, args: Sequence[Any], stream: int | None) -> None:
        if not settings.is_off():
            if where := refuser or (variant.target == "cuda" and "a launch on a GPU"):
                message = f"`{self.marked.name}` has a breakpoint, and {where} cannot stop at it"
                hint = "use `bevel run --target cpu`, or pass over it with PYTHONBREAKPOINT=0"
                raise BevelError("unsupported-breakpoint", message, self.first_stop, hint)
            stack = traceback.walk_stack(sys._getframe())
            if trials.isdisjoint((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in stack):
                with _one_prompt:
                    self._dry_run((x, y, z), args)
        super()._run(variant, x, y, z, args, stream)

    def shortcut(self, x: int, y: int, z: int, args: Sequence[Any]) -> None:
        """Every launch must come through `_run`."""

    def _dry_run(self, grid: tuple[int, int, int], args: Sequence[Any]) -> None:
        from bevel.driver.debug.dry_run import DryRun

        kernel, ids, count = self.marked, settings.program(), len(self.marked.params)  # `check` adds arguments
        launch = Packer([x.dtype for x in kernel.params], self.names[:count]).for_interpreter(*grid, args[:count])
        if ids and any(id_ >= extent for id_, extent in zip(ids, grid)):
            return settings.say(f"not stopping in `{kernel.name}`: the grid {grid} has no program {ids}")
        if not self.is_announced:
            self.is_announced = True
            settings.say(f"`{kernel.name}` has a breakpoint, so the interpreter makes a dry run before each launch")
        chosen = int(np.ravel_multi_index(ids, grid, order="F")) if ids else None
        if fault := DryRun(kernel, self.names, launch, args, chosen).run():
            settings.say(f"the interpreter gave up at {fault.location or kernel.loc}: {fault.message}")
        return None
