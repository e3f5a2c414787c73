"""Interprets a marked kernel on private memory, and follows the first program that meets a breakpoint."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from bevel import progress
from bevel.analysis.footprints import Footprints
from bevel.driver.debug import settings
from bevel.driver.debug.frames import Mirror
from bevel.driver.debug.marks import MARK, ORIGINS, Shown, Site
from bevel.driver.debug.memory import Pointers, PrivateMemory
from bevel.errors import BevelError, call_chain
from bevel.ir import ops
from bevel.ir.interpreter import Launch, Program, interpret
from bevel.ir.nodes import Kernel, Op, Region
from bevel.ir.types import Array, DType


class _Over(Exception):
    """There is nothing more to show."""


class DryRun:
    def __init__(self, kernel: Kernel, names: Sequence[str], launch: Launch, args: object, chosen: int | None) -> None:
        self.kernel, self.names, self.launch, self.chosen = kernel, names, launch, chosen
        self.memory = PrivateMemory(launch.storage.values(), args)
        self.mirror, self.footprints = Mirror(), Footprints(kernel)
        self.followed: Program | None = None
        self.is_over = False
        self.lines = defaultdict[FunctionType, set[int]](set)
        for site in (op.attrs["site"] for op in kernel.body.walk() if op.kind is MARK):
            self.lines[site.function].update([site.line] if site.line else [])

    def run(self) -> BevelError | None:
        """Returns the fault that ended it early, if any."""
        failures: list[BaseException] = []
        count, first = math.prod(self.launch.grid), self.chosen or 0

        def work() -> None:
            try:
                interpret(self.kernel, self.launch, range(first, first + count), functools.partial(_Program, self))
            except BaseException as failure:
                failures.append(failure)
            self.mirror.close()

        thread = threading.Thread(target=work, name="bevel-dry-run", daemon=True)
        display, progress.display = progress.display, None  # it would draw over the debugger's prompt
        thread.start()
        try:
            self.mirror.serve()
        finally:
            self.is_over = True
            self.mirror.abandon(_Over())
            thread.join()
            progress.display = display
        if failures and not isinstance(failures[0], _Over | BevelError):
            raise failures[0]
        return next((x for x in failures if isinstance(x, BevelError)), None)


@dataclass
class _Moment:
    run: DryRun
    mark: Op
    operands: Sequence[Array]

    def argument(self, origin: Hashable) -> Array:
        return dict(zip(self.run.kernel.attrs[ORIGINS], self.run.launch.args))[origin]

    def tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array:
        return self.run.memory.tensor(address, shape, [dtype.itemsize * x for x in strides], dtype)

    def pointers(self, addresses: Array, dtype: np.dtype[Any], operand: int | None = None) -> Pointers:
        """From the argument that they derive from. If that is unknown, from the nearest one that holds the first."""
        run, first = self.run, int(addresses.flat[0])
        roots = {None} if operand is None else run.footprints.roots(self.mark.args[operand])
        starts = {
            run.names[k]: int(run.launch.args[k])
            for k, (start, end) in run.launch.storage.items()
            if (start <= first < end if None in roots else run.kernel.params[k] in roots)
        }
        name = min(starts, key=lambda name: (starts[name] > first, abs(first - starts[name])), default=None)
        return Pointers(addresses, dtype, name, starts[name] if name else 0, run.memory)


@dataclass
class _Call:
    """As in Python, a name keeps its value after the block that gave it one."""

    function: FunctionType
    depth: int
    line: int = 0
    known: dict[str, tuple[Shown, _Moment]] = field(default_factory=dict)
    shown: dict[str, Any] = field(default_factory=dict)

    def refresh(self) -> None:
        for name, (show, moment) in self.known.items():
            with contextlib.suppress(KeyError):
                self.shown[name] = show(moment)


class _Program(Program):
    def __init__(self, run: DryRun, kernel: Kernel, launch: Launch, number: int, spin: Callable[[], None]) -> None:
        super().__init__(kernel, launch, number % math.prod(launch.grid), spin)
        self.dry_run, self.calls = run, list[_Call]()
        self.may_stop = run.chosen in (None, self.number)
        # Of a parallel loop, one iteration is followed: the first, until one meets a breakpoint.
        self.iteration: object = None
        self.followed_iteration: object = None
        self.has_stopped_in_loop = False

    def read(self, addresses: Array, dtype: DType) -> Array:
        values = self.dry_run.memory.read(addresses, np.dtype(np.uint8) if dtype.numpy.kind == "b" else dtype.numpy)
        return values.astype(dtype.numpy, copy=False)

    def write(self, addresses: Array, values: Array) -> None:
        self.dry_run.memory.write(addresses, values)

    def run(self, region: Region, args: Sequence[Array]) -> list[Array]:
        run = self.dry_run
        if run.is_over:
            raise _Over
        if region.params and (owner := region.params[0].owner) and owner.kind is ops.PARALLEL:
            self.iteration = object()
        results = super().run(region, args)
        if region is self.kernel.body and (run.followed is self or run.chosen == self.number):
            raise _Over
        return results

    def step(self, op: Op) -> Sequence[Array]:
        if op.kind is MARK:
            if self.may_stop and self.dry_run.followed in (None, self) and self.is_in_view(op.attrs["site"]):
                self.arrive(op, op.attrs["site"])
            return ()
        results = () if op.kind is ops.PRINT else super().step(op)  # the launch itself prints
        if op.kind is ops.PARALLEL:
            self.iteration, self.followed_iteration, self.has_stopped_in_loop = None, None, False
        return results

    def is_in_view(self, site: Site) -> bool:
        if self.iteration and not self.has_stopped_in_loop and (site.stops or not self.followed_iteration):
            self.followed_iteration, self.has_stopped_in_loop = self.iteration, site.stops
        return self.iteration is self.followed_iteration

    def arrive(self, mark: Op, site: Site) -> None:
        run, calls, depth = self.dry_run, self.calls, len(list(call_chain(mark.loc)))
        while calls and calls[-1].depth + (site.is_entry or calls[-1].function is not site.function) > depth:
            if run.mirror.depth == len(calls):
                run.mirror.leave()
            calls.pop()
        if not calls or calls[-1].depth < depth:
            if not site.line:
                return
            calls.append(_Call(site.function, depth))
        call, moment = calls[-1], _Moment(run, mark, [self[x] for x in mark.args])
        call.known.update({name: (show, moment) for name, show in site.names.items()})
        call.line = site.line or call.line
        if site.stops and not run.followed:
            run.followed = self
            ids = tuple(map(int, np.unravel_index(self.number, self.launch.grid, order="F")))
            settings.say(f"stopping in program {ids} of `{self.kernel.name}`, whose grid is {self.launch.grid}")
        if run.followed:
            self.show(site)

    def show(self, site: Site) -> None:
        run, calls = self.dry_run, self.calls
        for call in calls:
            call.refresh()
        for call in calls[run.mirror.depth :]:
            run.mirror.call(call.function, tuple(sorted(run.lines[call.function])), call.shown)
            if call is not calls[-1]:
                run.mirror.go_to(call.line)
        for line in site.asked:
            line.has_stopped = True
        if site.line:
            run.mirror.go_to(site.line, site.calls_breakpoint, bool(site.asked))
