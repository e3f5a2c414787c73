"""`bevel.checking()`: while it is open, every launch in the process is checked."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Literal

from bevel.driver import launch, tuning
from bevel.errors import BevelError, calling_line, counted
from bevel.runtime.program import Source
from bevel.tools.check.findings import Finding
from bevel.tools.check.launching import CheckedKernel, CheckedLaunch
from bevel.tools.check.shadow import Shadow

_kernels: weakref.WeakKeyDictionary[Source, CheckedKernel] = weakref.WeakKeyDictionary()
_open: list[Checker] = []
_one_at_a_time = threading.RLock()
_KINDS_OF_FAULTS = {"out-of-range": "out-of-bounds", "hazard": "race", "shared-cache-line": "race"}
_KINDS_OF_FAULTS |= dict.fromkeys(("poison-reaches-gm", "poison-reaches-mmad", "poison-read"), "undefined-lane")


class Checker:
    """`findings` has one entry for each kind of fault at each place, in the order in which they were first met."""

    def __init__(self, bounds: str) -> None:
        self._by_place: dict[tuple[object, ...], Finding] = {}
        self._whole_storage, self._shadow = bounds == "storage", Shadow()
        self.launches = 0

    @property
    def findings(self) -> list[Finding]:
        return list(self._by_place.values())

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def shadow_bytes(self) -> int:
        return len(self._shadow.block)

    def __str__(self) -> str:
        errors, warnings = counted(len(self.errors), "error"), counted(len(self.findings) - len(self.errors), "warning")
        summary = f"bevel check: {errors}, {warnings} in {counted(self.launches, 'launch', 'launches')}"
        return "\n\n".join([*map(str, self.findings), summary])

    def _record(self, finding: Finding) -> None:
        known = self._by_place.setdefault((finding.kind, *finding.location[:3]), finding)
        if known is not finding:
            known.count += finding.count
            places = {other.location[:3] for other in known.related}
            known.related += [other for other in finding.related if other.location[:3] not in places]


def _simulate(checker: Checker, attempt: launch.Attempt, proceed: launch.Proceed) -> str | None:
    """A kernel in a target's own instructions is checked by that target's simulator, which stops at the first fault."""
    checker.launches += 1
    try:
        return proceed()
    except BevelError as fault:
        if fault.location is None or fault.name == "internal" or fault.name.startswith("unsupported"):
            raise
        kind, name = _KINDS_OF_FAULTS.get(fault.name, fault.name), attempt.source.kernel.name
        notes = ["the launch stopped here, so its outputs are incomplete"]
        checker._record(
            Finding(kind, fault.location, name, fault.message, fault.hint or "mend it, and check again", notes)
        )
        return None


@launch.checks_accesses
def _watch(attempt: launch.Attempt, proceed: launch.Proceed) -> str | None:
    with _one_at_a_time:
        if not _open:
            return proceed()
        if "explicit" in attempt.source.kernel.attrs:
            return _simulate(_open[-1], attempt, proceed)
        if attempt.source not in _kernels:
            _kernels[attempt.source] = CheckedKernel(attempt.source, attempt.names)
        checker = _open[-1]
        checker.launches += 1
        CheckedLaunch(_kernels[attempt.source], attempt, checker._shadow, checker._whole_storage, checker._record).run()
    return None


@contextlib.contextmanager
def checking(
    *, raises: bool = True, bounds: Literal["view", "storage"] = "view", all_configs: bool = False
) -> Iterator[Checker]:
    """Check each launch on the CPU. At the end, unless `raises` is false, errors are raised as one BevelError."""
    if bounds not in ("view", "storage"):
        raise BevelError("bad-argument", f"`bounds` is {bounds!r}", calling_line(), 'it is "view" or "storage"')
    checker = Checker(bounds)
    with _one_at_a_time:
        _open.append(checker)
        launch.watchers.append(_watch)
    try:
        with tuning.trying("all" if all_configs else "first"):
            yield checker
    finally:
        with _one_at_a_time:
            _open.remove(checker)
            launch.watchers.remove(_watch)
            checker._shadow = Shadow()
    if raises and checker.errors:
        raise CheckFailed(checker)


class CheckFailed(BevelError):
    def __init__(self, checker: Checker) -> None:
        first = checker.errors[0]
        super().__init__(first.kind, first.message, first.location, first.hint)
        self.text = str(checker)

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[object, ...]:
        return BevelError, self.args
