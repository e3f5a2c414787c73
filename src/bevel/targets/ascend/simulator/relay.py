"""Runs the programs of a group's cores by turns. One runs until it needs something from another."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

import numpy as np


class _Abandoned(BaseException):
    """Unwinds a program once another has failed."""


class Relay:
    """A program gets a thread only if it has to start before the one ahead of it has ended."""

    def __init__(self, *programs: Callable[[], object]) -> None:
        self.waiting = deque[Callable[[], object] | threading.Event](programs)  # an event resumes one that has started
        self.threads: list[threading.Thread] = []
        self.ended = threading.Event()
        self.failure: BaseException | None = None

    def run(self) -> None:
        try:
            self._work()
            self.ended.wait()
        except BaseException as failure:  # Ctrl-C, while another thread has the turn
            self._fail(failure)
        for thread in self.threads:
            thread.join()
        if self.failure:
            raise self.failure

    def switch(self) -> bool:
        """Gives each of the others a turn. False if they have all ended."""
        if not self.waiting:
            return False
        self.waiting.append(turn := threading.Event())
        if self.failure:
            raise _Abandoned
        if isinstance(following := self.waiting[0], threading.Event):
            self.waiting.popleft()
            following.set()
        else:
            self.threads.append(thread := threading.Thread(target=self._work, daemon=True))
            thread.start()
        turn.wait()
        if self.failure:
            raise _Abandoned
        return True

    def _work(self) -> None:
        try:
            with np.errstate(all="ignore"):
                while self.waiting and not self.failure:
                    if isinstance(following := self.waiting.popleft(), threading.Event):
                        return following.set()
                    following()
        except BaseException as failure:
            self._fail(failure)
        return self.ended.set()

    def _fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        for turn in list(self.waiting):
            if isinstance(turn, threading.Event):
                turn.set()
