"""`bevel.checking()`: while it is open, every launch in the process and in its children is checked."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bevel.driver import launch, tuning
from bevel.errors import BevelError, calling_line
from bevel.frontends.triton.ascend_mode import MODE
from bevel.runtime.cards import card_named, stand_in_card
from bevel.runtime.program import Source
from bevel.tools import children
from bevel.tools.check import refusals
from bevel.tools.check.engines import TooSlow
from bevel.tools.check.findings import Finding, Tally
from bevel.tools.check.journal import Journal
from bevel.tools.check.kernels import CheckedKernel
from bevel.tools.check.launching import CheckedLaunch, Written
from bevel.tools.check.shadow import Shadow
from bevel.tools.standins.importing import after_import

if TYPE_CHECKING:
    from bevel.tools.check.autotuning import Search

_kernels: weakref.WeakKeyDictionary[Source, CheckedKernel] = weakref.WeakKeyDictionary()
_tuned: weakref.WeakSet[Source] = weakref.WeakSet()  # those that an autotuner has launched
_open: list[Checker] = []
_one_at_a_time = threading.RLock()
os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]
_KINDS_OF_FAULTS = {"out-of-range": "out-of-bounds", "hazard": "race", "shared-cache-line": "race"}
_KINDS_OF_FAULTS |= dict.fromkeys(("poison-reaches-gm", "poison-reaches-mmad", "poison-read"), "undefined-lane")


class Settings(NamedTuple):
    bounds: str
    all_configs: bool
    gpu: str | None

    @property
    def cards(self) -> refusals.Cards:
        if self.gpu is None:
            return refusals.Cards([stand_in_card()], were_named=False)
        names = [] if self.gpu == "none" else self.gpu.replace(",", " ").split()
        return refusals.Cards(list(map(card_named, names)), were_named=True)


class Checker:
    """`findings` has one entry for each kind of fault at each place, in the order in which they were first met."""

    def __init__(self, settings: Settings, journal: Journal, owner: int) -> None:
        self.settings, self._journal, self._owner, self._cards = settings, journal, owner, settings.cards
        self._tally, self._shadow, self._asked = Tally(), Shadow(), weakref.WeakSet[Source]()
        self.searches: list[Search] = []
        self.exits = contextlib.ExitStack()
        self.tuned: dict[Hashable, Any] = {}  # the config for each autotuner and shapes

    @property
    def tally(self) -> Tally:
        for news in self._journal.news() if os.getpid() == self._owner else ():
            self._tally.add(news)
        return self._tally

    @property
    def findings(self) -> list[Finding]:
        return list(self.tally.by_place.values())

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def launches(self) -> int:
        return self.tally.launches

    @property
    def shadow_bytes(self) -> int:
        return len(self._shadow.block)

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.findings), "\n".join(self.tally.summary())])

    def note(self, tally: Tally) -> None:
        tally.by_place = {place: finding for place, finding in tally.by_place.items() if not finding.is_ignored}
        (self._tally.add if os.getpid() == self._owner else self._journal.write)(tally)

    def record(self, findings: Iterable[Finding]) -> None:
        if (tally := Tally.of(*findings)).by_place:
            self.note(tally)

    def skip(self, what: str, kernel: str) -> None:
        self.note(Tally(gaps={what: {kernel}}))

    def ask_triton(self, candidates: Sequence[refusals.Candidate]) -> None:
        """Inductor's kernels are made for the CPU, and so are no GPU's concern."""
        origin: Any = candidates[0].attempt.source.origin if candidates else None
        if origin and origin.has_python and not MODE.uses_npu:  # noqa: SIM102
            if not origin.src.fn.fn.__module__.startswith("torch._inductor"):
                self.record(refusals.by_triton(candidates, self._cards))

    def _before_write(self, memory: Written) -> None:
        for search in self.searches:
            search.save(memory)

    def _ask_the_gpu(self, attempt: launch.Attempt, kernel: CheckedKernel) -> None:
        self.record(refusals.misplaced_arguments(attempt, kernel.kernel))
        if self._cards.cards and not MODE.uses_npu:
            self.record(refusals.past_limits(attempt, kernel.kernel))
        if self.searches:
            self.searches[-1].attempts.append(attempt)
            _tuned.add(attempt.source)
        elif attempt.source in _tuned:
            self.skip("other configs, where a library launches the one that it has tuned", kernel.kernel.name)
        elif attempt.source not in self._asked:
            self._asked.add(attempt.source)
            self.ask_triton([refusals.Candidate(attempt, {})])

    def _run(self, attempt: launch.Attempt, tally: Tally) -> None:
        if attempt.source not in _kernels:
            _kernels[attempt.source] = CheckedKernel(attempt.source, attempt.names)
        (kernel := _kernels[attempt.source]).packer.pack(*attempt.grid, attempt.args)  # refuses a bad argument by name
        self._ask_the_gpu(attempt, kernel)
        variant, whole_storage = kernel.variant_for(attempt.args), self.settings.bounds == "storage"
        while True:
            checked = CheckedLaunch(variant, attempt, self._shadow, whole_storage, self._before_write)
            try:
                return checked.run()
            except TooSlow:
                checked.tally = Tally()
            finally:
                tally.add(checked.tally)

    def check(self, attempt: launch.Attempt, proceed: launch.Proceed) -> str | None:
        kernel, config = attempt.source.kernel, next((x.config for x in self.searches if x.config), None)
        tally = Tally(kernels={(kernel.name, kernel.loc)}, processes={os.getpid()})
        try:
            failed = _simulate(kernel.name, proceed, tally) if "explicit" in kernel.attrs else None
            if "explicit" not in kernel.attrs:
                self._run(attempt, tally)
            tally.launches, tally.trials = config is None, config is not None
            return failed
        except BevelError as error:  # the program may catch it, and go on
            tally.skip(f"a launch that failed with `{error.name}`", kernel.name)
            raise
        except KeyboardInterrupt:
            tally.launches, tally.trials = config is None, config is not None
            tally.skip("the rest of a launch that was interrupted", kernel.name)
            raise
        finally:
            for finding in tally.by_place.values():
                finding.notes += [f"with the autotune config {config.kwargs}"] if config else []
            if not any(search.is_repeat for search in self.searches):
                self.note(tally)


def _simulate(name: str, proceed: launch.Proceed, tally: Tally) -> str | None:
    """A kernel in a target's own instructions is checked by that target's simulator, which stops at the first fault."""
    try:
        return proceed()
    except BevelError as fault:
        if fault.location is None or fault.name == "internal" or fault.name.startswith("unsupported"):
            raise
        kind, hint = _KINDS_OF_FAULTS.get(fault.name, fault.name), fault.hint or "mend it, and check again"
        notes = ["the launch stopped here, so its outputs are incomplete"]
        tally.record(Finding(kind, fault.location, name, fault.message, hint, notes))
        return None


@contextlib.contextmanager
def _current() -> Iterator[Checker | None]:
    with _one_at_a_time if _open else contextlib.nullcontext():
        yield _open[-1] if _open else None


@launch.checks_accesses
def _watch(attempt: launch.Attempt, proceed: launch.Proceed) -> str | None:
    with _current() as checker, _past_pytorchs_modes():
        return checker.check(attempt, proceed) if checker else proceed()


def _past_pytorchs_modes() -> contextlib.AbstractContextManager[object]:
    return sys.modules["torch"]._C.DisableTorchFunction() if "torch" in sys.modules else contextlib.nullcontext()


def _watch_autotuners() -> None:
    from bevel.tools.check import autotuning

    autotuning.install(_current)


def _watch_pytorch(checkers: Iterable[Checker] = _open) -> None:
    from bevel.tools.check import pytorch

    for checker in checkers:
        checker.exits.enter_context(pytorch.watching(checker.note))


@functools.cache
def _await_libraries() -> None:
    after_import("triton", _watch_autotuners)
    after_import("torch", _watch_pytorch)


def _start(checker: Checker) -> None:
    def stop() -> None:
        with _one_at_a_time:
            _open.remove(checker)
            launch.watchers.remove(_watch)
            checker._shadow = Shadow()

    _await_libraries()
    with _one_at_a_time:
        _open.append(checker)
        launch.watchers.append(_watch)
    checker.exits.callback(stop)
    checker.exits.enter_context(tuning.trying("all" if checker.settings.all_configs else "first"))
    if sys.modules.get("torch"):
        _watch_pytorch([checker])


def join(folder: str, owner: int, settings: list[Any]) -> None:
    """Take part in a check that a process further up has opened."""
    if not _open:
        _start(Checker(Settings(*settings), Journal(folder), owner))


@contextlib.contextmanager
def checking(
    *,
    raises: bool = True,
    bounds: Literal["view", "storage"] = "view",
    all_configs: bool = True,
    gpu: str | None = None,
) -> Iterator[Checker]:
    """Check each launch on the CPU. At the end, unless `raises` is false, errors are raised as one BevelError."""
    if bounds not in ("view", "storage"):
        raise BevelError("bad-argument", f"`bounds` is {bounds!r}", calling_line(), 'it is "view" or "storage"')
    settings, owner = Settings(bounds, all_configs, gpu), os.getpid()
    with contextlib.ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="bevel-check-")
        stack.callback(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        checker = Checker(settings, Journal(folder), owner)
        stack.callback(_close, checker)
        stack.enter_context(children.handing_down(check={"folder": folder, "owner": owner, "settings": settings}))
        stack.enter_context(checker.exits)
        _start(checker)
        yield checker
    if raises and checker.errors:
        raise CheckFailed(checker)
    if raises and not checker.launches:
        raise nothing_checked()


def _close(checker: Checker) -> None:
    """Its findings are its own, but a check that is open round it learns that there were launches."""
    tally = checker.tally
    for outer in _open[-1:]:
        outer.note(Tally({}, tally.launches, tally.trials, tally.kernels, tally.processes, tally.gaps))


def nothing_checked() -> BevelError:
    hint = "tests that need a GPU may have been skipped; `asc` programs have no IR, and `bevel run` checks those"
    return BevelError("no-kernel", "no kernel was launched, so nothing was checked", hint=hint)


class CheckFailed(BevelError):
    def __init__(self, checker: Checker) -> None:
        first = checker.errors[0]
        super().__init__(first.kind, first.message, first.location, first.hint)
        self.text = str(checker)

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[object, ...]:
        return BevelError, self.args
