"""A pass is a pure function and a pipeline is a list. This runs one, and verifies what it makes."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.errors import BevelError, OutOfRoom, internal_error
from bevel.ir.diff import Diff, Listing
from bevel.ir.levels import Level
from bevel.ir.nodes import Kernel
from bevel.ir.printer import to_text
from bevel.ir.verifier import Checked, verify
from bevel.progress import Task

_MAX_UNCOLLECTED = 2_000_000  # objects; a long kernel leaves this many behind in a few passes


@dataclass(frozen=True)
class Options:
    """Everything but the kernel that decides what a pipeline makes. All of it goes into the cache key."""

    disabled: frozenset[str] = frozenset()  # optional passes that are turned off
    refuted: frozenset[str] = frozenset()  # assumptions that this variant may not make about its launches
    fuses_floats: bool = True
    arch: str = "native"
    # What this variant's launches share: for each argument, a power of two that divides it, and a ceiling or 0.
    specialised: tuple[tuple[int, int], ...] = ()
    resident_blocks: int = 1  # that must fit on one of a GPU's multiprocessors together

    def describe(self) -> str:
        return repr([sorted(value) if isinstance(value, frozenset) else value for value in vars(self).values()])


@dataclass(frozen=True)
class Pass:
    run: Callable[[Kernel, Options], Kernel]
    group: str
    is_optional: bool
    gives: Level | None  # the level of IR from here on, where that changes

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").partition("\n")[0]


def compiler_pass(
    group: str, optional: bool = False, gives: Level | None = None
) -> Callable[[Callable[[Kernel, Options], Kernel]], Pass]:
    return lambda function: Pass(function, group, optional, gives)


@dataclass(frozen=True)
class PassRecord:
    """What one pass did. Fields can be read as attributes or as keys."""

    name: str
    group: str
    seconds: float
    before: Kernel
    after: Kernel

    @functools.cached_property
    def before_script(self) -> str:
        return to_text(self.before)

    @functools.cached_property
    def after_script(self) -> str:
        return to_text(self.after)

    @functools.cached_property
    def _diff(self) -> Diff:
        return Diff(Listing(self.before), self.after)

    @property
    def kernel(self) -> str:
        return self.before.name

    @property
    def diff_lines(self) -> list[str]:
        """A unified diff, in which a value keeps its name even if the pass renumbered it."""
        return self._diff.unified()

    @property
    def insertions(self) -> int:
        return self._diff.insertions

    @property
    def deletions(self) -> int:
        return self._diff.deletions

    @property
    def changed(self) -> bool:
        return self.before is not self.after and self.before_script != self.after_script

    def __getitem__(self, field: str) -> Any:
        try:
            return getattr(self, field)
        except AttributeError:
            raise KeyError(field) from None


class Retry(OutOfRoom):
    """An earlier pass spent room that a later one needs. It would spend less if the kernel started with `attrs`."""

    attrs: Mapping[str, Any]

    def applied_to(self, first: Kernel) -> Kernel | None:
        """None if that has been tried."""
        return None if self.attrs.items() <= first.attrs.items() else first.with_attrs(**self.attrs)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For work whose many objects would set off collections of the whole heap: 0.1 s each with PyTorch loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_if_many() -> None:
    if gc.get_count()[0] > _MAX_UNCOLLECTED:
        gc.collect()


@without_collections()
def lower(
    kernel: Kernel, passes: Sequence[Pass], options: Options, trace: Callable[[PassRecord], None] | None = None
) -> Kernel:
    """After a `Retry`, the passes start again, and `trace` hears only of the last attempt."""
    records: list[PassRecord] = []
    try:
        return _run_all(kernel, passes, options, records.append if trace else None)
    except Retry as error:
        if (thriftier := error.applied_to(kernel)) is None:
            raise
        records.clear()
    finally:
        while trace and records:
            trace(records.pop(0))
    return lower(thriftier, passes, options, trace)


def _run_all(
    first: Kernel,
    passes: Sequence[Pass],
    options: Options,
    trace: Callable[[PassRecord], None] | None,
    verifies_each: bool = False,
) -> Kernel:
    """Verifying after each pass takes a tenth of the time, so it is done for a trace, or to find the pass at fault."""
    kernel, verified, level, checked = first, first, None, Checked()
    verifies_each = verifies_each or trace is not None or len(passes) == 1
    try:
        with Task(f"compiling {kernel.name}", len(passes), "passes") as task:
            for step in passes:
                level = step.gives or level
                if not (step.is_optional and step.name in options.disabled):
                    kernel = _run(step, kernel, options, trace)
                task.done += 1
                is_due = verifies_each or task.done == len(passes)
                if is_due and (step.gives or kernel.body is not verified.body or kernel.host is not verified.host):
                    verify(verified := kernel, f"the pass `{step.name}`", level, checked)
                collect_if_many()
    except BevelError as error:
        if error.name == "internal" and not verifies_each:
            _run_all(first, passes, options, None, verifies_each=True)
        raise
    return kernel


def _run(step: Pass, before: Kernel, options: Options, trace: Callable[[PassRecord], None] | None) -> Kernel:
    start = time.perf_counter()
    try:
        kernel = step.run(before, options)
    except BevelError:
        raise
    except Exception as fault:
        raise internal_error(f"the pass `{step.name}` failed on `{before.name}`: {fault!r}", before.loc) from fault
    if trace:  # before the verifier, so that broken IR can be read
        trace(PassRecord(step.name, step.group, time.perf_counter() - start, before, kernel))
    return kernel
