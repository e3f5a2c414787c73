"""Real Python frames that mirror a kernel's calls, with its file, its lines and its names.

So whatever `breakpoint()` starts, pdb or another, lists, steps and breaks by its own means. The frames live on the
thread that launched, and take orders from the interpreter's thread. They call only C functions, which no debugger steps
into, and the instructions that wait for the next line have no line themselves.
"""

from __future__ import annotations

import bdb
import contextlib
import functools
import inspect
import operator
import queue
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

_MIRROR = "__bevel_mirror__"
_HEAD = """def mirror():
    global __bevel_line__, __bevel_next__
    while True:
        __bevel_line__, __bevel_frame__().f_trace_lines = __bevel_next__
"""
# A debugger may stop at the instruction after `breakpoint()`, so a line's first order stands apart from the rest.
_LINE = """        if __bevel_line__ == {}:
            __bevel_order__()()
            [*__bevel_map__(__bevel_call__, __bevel_iter__(__bevel_order__, None))]
            if not (__bevel_next__ := __bevel_order__()): return
"""
_NO_COLUMNS, _NO_LINE = 0x80 | 13 << 3, 0x80 | 15 << 3  # kinds of entry in `co_linetable`
_STOPS_AT_ONCE = sys.version_info >= (3, 13)  # before that, pdb stops at the next line


@functools.lru_cache(64)
def _mirror_of(original: CodeType, lines: tuple[int, ...]) -> CodeType:
    module = compile(_HEAD + "".join(map(_LINE.format, lines)), original.co_filename, "exec", dont_inherit=True)
    code, head = next(x for x in module.co_consts if isinstance(x, CodeType)), _HEAD.count("\n")

    def users_line(own: int | None) -> int | None:
        if own == 1:
            return original.co_firstlineno
        index, part = divmod((own or 0) - head - 1, _LINE.count("\n"))
        return lines[index] if index >= 0 and part else None

    spans = [((end - start) // 2, users_line(line)) for start, end, line in code.co_lines()]
    return code.replace(
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=original.co_firstlineno,
        co_linetable=bytes(_line_table(original.co_firstlineno, spans)),
        co_flags=code.co_flags & ~(inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS),  # its locals are a dictionary
    )


def _line_table(previous: int, spans: Iterable[tuple[int, int | None]]) -> Iterator[int]:
    for length, line in spans:
        for done in range(0, length, 8):
            yield (_NO_LINE if line is None else _NO_COLUMNS) | min(length - done, 8) - 1
            if line is not None:
                number, previous = abs(line - previous) << 1 | (line < previous), line
                while number >= 64:
                    yield 64 | number & 63
                    number >>= 6
                yield number


class Mirror:
    """`serve` is for the thread that launched, and the rest for the interpreter's."""

    def __init__(self) -> None:
        self._orders, self._answers = queue.SimpleQueue[Any](), queue.SimpleQueue[BaseException | None]()
        self._is_new = False  # whether the innermost frame has yet to start its first line
        self.depth = 0

    def serve(self) -> None:
        """Returns after `close`. What the debugger raises, such as `BdbQuit`, passes through."""
        with _tidy_debuggers(sys._getframe()):
            list(map(operator.call, iter(self._orders.get, None)))

    def abandon(self, reason: BaseException) -> None:
        self._answers.put(reason)

    def call(self, function: FunctionType, lines: tuple[int, ...], names: dict[str, Any]) -> None:
        """`go_to` must follow. The caller keeps `names` up to date."""
        self._scope = {
            "np": np,
            **function.__globals__,
            **inspect.getclosurevars(function).nonlocals,
            "__bevel_frame__": sys._getframe,
            "__bevel_map__": map,
            "__bevel_iter__": iter,
            "__bevel_call__": operator.call,
            "__bevel_order__": self._orders.get,
            _MIRROR: True,
        }
        self._start = functools.partial(exec, _mirror_of(function.__code__, lines), self._scope, names)
        self._is_new, self.depth = True, self.depth + 1

    def go_to(self, line: int, calls_breakpoint: bool = False, stops_before: bool = False) -> None:
        """Returns when the debugger lets the line run."""
        if stops_before:
            self._enter(line, False, breakpoint)
        if not (stops_before and _STOPS_AT_ONCE):
            self._enter(line, True, breakpoint if calls_breakpoint and not stops_before else int)
        self._wait()

    def leave(self) -> None:
        self._give(None, None)
        self.depth -= 1
        self._wait()

    def close(self) -> None:
        self._give(*[None] * (2 * self.depth + 1))

    def _enter(self, line: int, is_traced: bool, first: Callable[[], object]) -> None:
        if self._is_new:
            self._scope["__bevel_next__"], self._is_new = (line, is_traced), False
            self._give(self._start, first)
        else:
            self._give(None, (line, is_traced), first)

    def _give(self, *orders: object) -> None:
        for order in orders:
            self._orders.put(order)

    def _wait(self) -> None:
        self._give(functools.partial(self._answers.put, None))
        if reason := self._answers.get():
            self._answers.put(reason)
            raise reason


def _is_machinery(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("bevel", "triton") and _MIRROR not in frame.f_globals


@contextlib.contextmanager
def _tidy_debuggers(launch: FrameType) -> Iterator[None]:
    """Keep the frames of Bevel and Triton out of `where`, `up` and `next`, for any debugger that is built on `bdb`."""
    while launch.f_back and _is_machinery(launch.f_back):
        launch = launch.f_back
    own_reset = bdb.Bdb.reset

    def reset(debugger: bdb.Bdb) -> None:
        own_reset(debugger)
        stop_here, get_stack = type(debugger).stop_here, type(debugger).get_stack

        def stops(frame: FrameType) -> bool:
            is_inside = _MIRROR not in frame.f_globals and any(x is launch for x, _ in traceback.walk_stack(frame))
            return not is_inside and stop_here(debugger, frame)

        def stack(*args: Any) -> tuple[list[tuple[FrameType, int]], int]:
            entries, current = get_stack(debugger, *args)
            main = max((k for k, (x, _) in enumerate(entries[: current + 1]) if _is_main(x)), default=0)
            kept = [k for k in range(main, len(entries)) if k == current or not _is_machinery(entries[k][0])]
            return [entries[k] for k in kept], kept.index(current) if kept else 0

        vars(debugger).update(stop_here=stops, get_stack=stack)

    bdb.Bdb.reset = reset  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        bdb.Bdb.reset = own_reset  # type: ignore[method-assign]


def _is_main(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
