"""What a simulator estimates that its launches would take on the device, for those who time a kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple


class Timing(NamedTuple):
    cycles: float
    megahertz: int
    busy: Mapping[tuple[str, str], float]  # in cycles, by the kind of core and the pipe


_LISTENING: ContextVar[list[Timing] | None] = ContextVar("timings", default=None)


@contextlib.contextmanager
def collected() -> Iterator[list[Timing]]:
    token = _LISTENING.set(timings := list[Timing]())
    try:
        yield timings
    finally:
        _LISTENING.reset(token)


def report(timing: Callable[[], Timing]) -> None:
    if (timings := _LISTENING.get()) is not None:
        timings.append(timing())
