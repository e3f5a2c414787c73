"""Shows long work on a terminal, and takes it away before anything else is written.

Rich's own live display owns the cursor's line, which here may hold half a line of the program's. So rich only renders
the status. It is put after the cursor, which goes back to where it was.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from bevel import progress
from bevel.errors import printable
from bevel.progress import Task

DELAY = 1.0  # seconds of work, with nothing written, before the status appears
_TICK, _LONGEST_BREAK, _BAR_WIDTH = 0.1, 0.5, 16
_ERASE = "\x1b[K"
_IN_PLACE = "\x1b7\x1b[?7l" + _ERASE + "{}\x1b[?7h\x1b8"  # save the cursor, and wrap no lines


class StatusLine:
    def __init__(self, console: Console) -> None:
        self.console, self.tasks, self.lock = console, list[Task](), threading.RLock()
        self.is_shown = self.is_ticking = False
        self.busy_since = self.idle_since = self.written_at = -_LONGEST_BREAK

    def begin(self, task: Task) -> None:
        with self.lock:
            if not self.tasks and time.monotonic() - self.idle_since > _LONGEST_BREAK:
                self.busy_since = time.monotonic()
            if not self.is_ticking:
                self.is_ticking = True
                with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                    threading.Thread(target=self._tick, name="bevel-status", daemon=True).start()
            self.tasks.append(task)

    def end(self, task: Task) -> None:
        with self.lock:
            self.tasks = [other for other in self.tasks if other is not task]
            if not self.tasks:
                self.idle_since = time.monotonic()
                self._erase()

    def make_way_for(self, stream: Any) -> None:
        """The stream stays the object that it is, since the program may hold it already."""

        def write(original: Callable[[Any], int], text: Any) -> int:
            if progress.display is self:
                with self.lock:
                    self.written_at = time.monotonic()
                    self._erase()
            return original(text)

        with contextlib.suppress(AttributeError):
            stream.write = functools.partial(write, stream.write)

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            with self.lock:
                now = time.monotonic()
                if not self.tasks and now - self.idle_since > _LONGEST_BREAK:
                    self.is_ticking = False
                    return
                if self.tasks and now - max(self.busy_since, self.written_at) >= DELAY and self._is_in_front():
                    self.is_shown = True
                    self._send(_IN_PLACE.format(self._rendered(now - self.busy_since)))

    def _rendered(self, seconds: float) -> str:
        first, last = self.tasks[0], self.tasks[-1]
        with self.console.capture() as capture:
            self.console.print(Text(f" {int(seconds) // 60}:{int(seconds) % 60:02} ", "dim"), end="")
            if first.total > 1:
                self.console.print(ProgressBar(first.total, _done(first), width=_BAR_WIDTH), end=" ")
            words = ", ".join(dict.fromkeys(map(_described, (first, last))))
            self.console.print(Text(f" {printable(words)}", "dim"), end="")
        return capture.get()

    def _is_in_front(self) -> bool:
        try:
            return os.tcgetpgrp(self.console.file.fileno()) == os.getpgrp()
        except OSError:  # it is not this process's own terminal, so no job can be behind another
            return True

    def _erase(self) -> None:
        if self.is_shown:
            self.is_shown = False
            self._send(_ERASE)

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self.console.file.fileno(), text.encode(self.console.encoding, "backslashreplace"))


def _done(task: Task) -> int:
    return task.count() if task.count else task.done


def _described(task: Task) -> str:
    return task.text + f" ({_done(task):,}/{task.total:,} {task.unit})" * (task.total > 1)


def install() -> None:
    # The program may redirect its own standard error, as pytest does.
    terminal = open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding)  # noqa: SIM115
    console = Console(file=terminal, soft_wrap=True)
    if console.is_interactive:
        line = progress.display = StatusLine(console)
        for stream in (sys.stdout, sys.stderr):
            line.make_way_for(stream)
            line.make_way_for(getattr(stream, "buffer", None))
        os.register_at_fork(after_in_child=lambda: setattr(progress, "display", None))
