"""Long work says what it is doing here. Nothing is shown unless a command has set a display."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol


class Display(Protocol):
    def begin(self, task: Task) -> None: ...
    def end(self, task: Task) -> None: ...


display: Display | None = None


class Task:
    """`with Task(...) as task`, counting in `task.done`; or `count` is asked, from another thread."""

    def __init__(self, text: str, total: int = 0, unit: str = "", count: Callable[[], int] | None = None) -> None:
        self.text, self.total, self.unit, self.count, self.done = text, total, unit, count, 0

    def __enter__(self) -> Task:
        if display:
            display.begin(self)
        return self

    def __exit__(self, *details: object) -> None:
        if display:
            display.end(self)
