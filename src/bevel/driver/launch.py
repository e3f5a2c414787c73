"""Launches one kernel: compiles a variant when it is first needed, and moves on from those whose assumptions fail."""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bevel.driver import settings, trace_starters
from bevel.driver.targets import target_named
from bevel.errors import BevelError, calling_line
from bevel.ir.nodes import Kernel
from bevel.passes.runner import Options
from bevel.runtime.arguments import is_host_only
from bevel.runtime.gpu import has_gpu
from bevel.runtime.program import Launch, Shortcut, Source

if TYPE_CHECKING:
    from bevel.runtime.workers import Job


class Attempt(NamedTuple):
    """One launch, about to be tried on one variant of its kernel."""

    source: Source
    names: Sequence[str]
    target: str
    options: Options
    grid: tuple[int, int, int]
    args: Sequence[Any]

    def specialised(self) -> Attempt:
        """With the options that the target itself reads off the arguments."""
        if specialise := target_named(self.target).specialise:
            return self._replace(options=specialise(self.source, self.names, self.options, self.args))
        return self


# Compiles the variant if need be, and runs it. Returns None, or, having run nothing, an assumption that failed.
Proceed = Callable[[], str | None]
Watcher = Callable[[Attempt, Proceed], str | None]

# The tools hook in here. An observer is told of every variant that runs, once. A watcher wraps every attempt:
# it calls `Proceed` once and returns what that does, or runs the launch in its own way and returns None.
observers: list[Callable[[Attempt], None]] = []
watchers: list[Watcher] = []
_checkers: set[Watcher] = set()

_LARGEST_AXIS, _LARGEST_GRID = 2**31 - 1, 2**62


def checks_accesses(watcher: Watcher) -> Watcher:
    """Marks a watcher for which front ends must keep the accesses that only a checker needs."""
    _checkers.add(watcher)
    return watcher


def is_checking() -> bool:
    return not _checkers.isdisjoint(watchers)


class _Variant:
    def __init__(self, launcher: Launcher, target: str, options: Options) -> None:
        self.source, self.names, self.target, self.options = launcher.source, launcher.names, target, options
        self.without: dict[str, _Variant] = {}
        self.has_run = False

    @functools.cached_property
    def launch(self) -> Launch:
        return target_named(self.target).prepare(self.source, self.names, self.options)

    def launch_watched(self, x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> str | None:
        attempt = Attempt(self.source, self.names, self.target, self.options, (x, y, z), args).specialised()
        proceed: Proceed = lambda: self.launch(x, y, z, args, stream)  # noqa: E731
        for watcher in watchers:
            proceed = functools.partial(watcher, attempt, proceed)
        return proceed()


class Launcher:
    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self.source, self.names = source, names
        self._variants: dict[object, _Variant] = {}  # for each setting, the one that assumes the most

    def launch(self, x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> None:
        if not (type(x) is type(y) is type(z) is int and x > 0 and y > 0 and z > 0 and x * y * z <= _LARGEST_AXIS):
            x, y, z = _checked_grid((x, y, z))
            if not x * y * z:
                return
        variant = self._first_variant(args)
        # PyTorch has no public way to ask. A GPU's kernels reach its profiler through NVIDIA's driver.
        profiler = sys.modules.get("torch.autograd.profiler")
        if profiler and getattr(profiler, "_is_profiler_enabled", False) and variant.target != "cuda":
            with profiler.record_function(self.source.name or self.source.kernel.name):
                return self._run(variant, x, y, z, args, stream)
        return self._run(variant, x, y, z, args, stream)

    def _run(self, variant: _Variant, x: int, y: int, z: int, args: Sequence[Any], stream: int | None) -> None:
        while failed := (variant.launch_watched if watchers else variant.launch)(x, y, z, args, stream):
            if failed not in variant.without:
                options = dataclasses.replace(variant.options, refuted=variant.options.refuted | {failed})
                variant.without[failed] = _Variant(self, variant.target, options)
            variant = variant.without[failed]
        if not variant.has_run:
            variant.has_run = True
            for observer in observers:
                observer(Attempt(self.source, self.names, variant.target, variant.options, (x, y, z), args))

    def _first_variant(self, args: Sequence[Any]) -> _Variant:
        setting = settings.fingerprint()
        is_on_gpu = not setting[0] and has_gpu() and is_for_gpu(args)
        variant = self._variants.get(key := (setting, is_on_gpu))
        if variant is None:
            target, options = settings.current(is_on_gpu, self.source.target)
            for start in trace_starters if settings.trace_mode() else ():
                start()
            variant = self._variants[key] = _Variant(self, target, self.source.adjust(options))
        return variant

    def shortcut(self, x: int, y: int, z: int, args: Sequence[Any]) -> Shortcut | None:
        """For launches like this one, which has just run."""

        def without(failures: Sequence[str]) -> Launch:
            return functools.reduce(lambda variant, failed: variant.without[failed], failures, first).launch

        grid, first = _checked_grid((x, y, z)), self._first_variant(args)
        make = None if watchers or not all(grid) else target_named(first.target).shortcut
        if not make or not (found := make(without, grid, args)):
            return None
        is_usual = f"type(x) is type(y) is type(z) is int and x > 0 and y > 0 and 0 < x * y * z <= {_LARGEST_AXIS}"
        test = f"{is_usual} and not driver.watchers and fingerprint() == {settings.fingerprint()} and {found.test}"
        scope = {**found.scope, "driver": sys.modules[__name__], "fingerprint": settings.fingerprint}
        return Shortcut(test, found.action, scope)

    def precompile(self, x: int, y: int, z: int, args: Sequence[Any], read: Callable[[], Kernel]) -> list[Job]:
        """Have a worker compile what this launch would run. `read` stands for the source's own, and is picklable."""
        from bevel.runtime import workers

        grid, variant = _checked_grid((x, y, z)), self._first_variant(args)
        precompile = target_named(variant.target).precompile
        if watchers or not all(grid) or not precompile or not workers.are_available():
            return []
        source = dataclasses.replace(self.source, read=read, on_load=None, origin=None)
        return [workers.submit(precompile(source, self.names, variant.options, grid, args))]


def is_for_gpu(args: Collection[Any]) -> bool:
    for argument in args:
        if getattr(argument, "is_cuda", None) or getattr(getattr(argument, "base", None), "is_cuda", False):
            return True
    return not any(map(is_host_only, args))


def _checked_grid(grid: tuple[Any, Any, Any]) -> tuple[int, int, int]:
    hint = f"a grid is one to three whole numbers, each from 0 to {_LARGEST_AXIS:,}"
    try:
        x, y, z = map(operator.index, grid)
    except TypeError:
        raise BevelError("bad-grid", f"the grid {grid} is not made of integers", calling_line(), hint) from None
    if min(x, y, z) < 0 or max(x, y, z) > _LARGEST_AXIS or x * y * z > _LARGEST_GRID:
        raise BevelError("bad-grid", f"the grid {(x, y, z)} is out of range", calling_line(), hint)
    return x, y, z
