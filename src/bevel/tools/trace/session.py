"""Watches a program's launches, traces each variant of each kernel that runs, and shows what it finds."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from bevel.driver import launch, settings
from bevel.driver.launch import Attempt, Proceed
from bevel.driver.targets import target_named
from bevel.errors import BevelError, printable
from bevel.runtime import cache
from bevel.tools.trace import terminal
from bevel.tools.trace.kernel_trace import Failure, Trace
from bevel.tools.trace.replay import Replay
from bevel.tools.trace.report import Report
from bevel.tools.trace.verify import Verdict, Verifier

MAX_LAUNCHES = 4  # that are verified for each variant
_WRITING_SHARE = 0.1  # of the time, at most, goes on writing the report again as it grows


class Session:
    """`show` is called once for each trace. `verify` also checks later launches, if their sizes differ."""

    def __init__(
        self, show: Callable[[Trace], None], html: Path | None = None, explain: bool = False, verify: bool = False
    ) -> None:
        self.show, self.report, self.explain, self.verify = show, html and Report(html), explain, verify
        self.traces: list[Trace] = []  # those of variants that ran, or failed
        self._lowered: dict[object, tuple[Trace, set[object]]] = {}
        self._lock, self._next_write = threading.RLock(), 0.0

    def __call__(self, attempt: Attempt, proceed: Proceed) -> str | None:
        with self._lock, cache.bypassed():
            key = attempt.source.text, attempt.target, attempt.options
            if key not in self._lowered:
                self._lowered[key] = Trace(attempt.source.kernel, target_named(attempt.target), attempt.options), set()
            trace, seen = self._lowered[key]
            is_wanted = not seen or (self.verify and len(seen) < MAX_LAUNCHES and not trace.wrong)
            if is_wanted:
                return self._examine(trace, seen, attempt, proceed)
        with cache.bypassed():
            return proceed()

    def _examine(self, trace: Trace, seen: set[object], attempt: Attempt, proceed: Proceed) -> str | None:
        replay, is_first = self._replay_of(trace, attempt), not seen
        pattern = replay and replay.pattern()
        if pattern in seen or (replay and not replay.meets_assumptions(trace.last)):
            return proceed()  # in the second case, the launcher goes on to another variant
        seen.add(pattern)
        if replay and (self.verify or self.explain or self.report):
            replay.keep_arguments()
        if is_first:
            self.traces.append(trace)
            trace.launch = _describe_launch(attempt)
            if self.explain or self.report:
                trace.explain(replay, attempt.grid, attempt.args)
        verifier = Verifier(replay, trace.lowering, trace.target) if replay and self.verify else None
        if verifier:
            trace.verdicts.append(verifier.verdict)
            verifier.check_passes()
        if not verifier or trace.wrong or trace.failure:  # told first, as the launch may now crash
            self._publish(trace)
            if trace.failure and getattr(trace.failure.error, "name", None) == "internal":
                raise trace.failure.error  # a launch verifies only the last IR, in which this may not show
            return self._proceed(trace, proceed)
        try:
            if not (failed := self._proceed(trace, proceed)):
                verifier.check_compiled_code()
            return failed
        finally:
            self._publish(trace, is_shown=is_first or bool(trace.wrong))

    def _replay_of(self, trace: Trace, attempt: Attempt) -> Replay | None:
        try:
            return Replay(attempt)
        except BevelError as error:  # a wrong argument, which the launch will refuse; or one in a device's memory
            trace.verdicts += [Verdict(0, excuse=error.message)] * (self.verify and not trace.verdicts)
            return None

    def _proceed(self, trace: Trace, proceed: Proceed) -> str | None:
        try:
            return proceed()
        except Exception as error:
            trace.failure = trace.failure or Failure(None, error)
            self._publish(trace, is_shown=False)
            raise

    def _publish(self, trace: Trace, is_shown: bool = True) -> None:
        if self.report:
            self.report.add(trace)
            if trace.failure or trace.wrong or time.monotonic() >= self._next_write:
                start = time.monotonic()
                self.report.write()
                self._next_write = start + (time.monotonic() - start) / _WRITING_SHARE
        if is_shown:
            self.show(trace)

    def close(self) -> None:
        with self._lock:
            if self.report and self.traces:
                self.report.write()
                print(printable(f"bevel: the report is in {self.report.path}"), file=sys.stderr)


def _describe_launch(attempt: Attempt) -> str:
    grid = list(attempt.grid)
    while grid[1:] and grid[-1] == 1:
        grid.pop()
    numbers = [f"{name}={x}" for name, x in zip(attempt.names, attempt.args) if isinstance(x, int | float)]
    refuted = [f"without the assumption {name}" for name in sorted(attempt.options.refuted)]
    return ", ".join([f"grid {' x '.join(map(str, grid))}", *numbers, *refuted])


@functools.cache
def follow_environment() -> None:
    """Trace whichever launches are made while BEVEL_TRACE is set."""

    @functools.cache
    def session_for(mode: str, file: str) -> Session:
        def show(trace: Trace) -> None:
            if mode != "html":
                terminal.show_passes(trace, sys.stderr)

        session = Session(show, None if mode == "terminal" else Path(file))
        atexit.register(session.close)
        return session

    def watch(attempt: Attempt, proceed: Proceed) -> str | None:
        mode, file = settings.trace_mode(), os.environ.get("BEVEL_TRACE_FILE") or "bevel-trace.html"
        return session_for(mode, file)(attempt, proceed) if mode else proceed()

    launch.watchers.append(watch)
