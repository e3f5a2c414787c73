"""Triton's hints and assertions, as `bevel check` needs them.

TTIR has a hint only as an attribute of another line's op, and an assertion only in debug mode. So for a kernel that has
either, the front end is run once more.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from bevel.frontends.triton import internals

MARK = "\x01promise"  # starts the text of a `tt.print` that stands for a hint


class _State(threading.local):
    has_met_one, spells_them_out = False, False


_state = _State()


def _hint(claim: str, semantic: Any, own: Callable[..., Any], x: Any, numbers: Any = ()) -> Any:
    _state.has_met_one = True
    result = own(semantic, x) if claim == "assume" else own(semantic, x, numbers)
    if _state.spells_them_out and (x.dtype.is_int() or x.dtype.is_ptr()):
        semantic.builder.create_print(" ".join(map(str, [MARK, claim, *numbers])), False, [x.handle], [True])
    return result


def _assertion(semantic: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _state.has_met_one = True
    return own(semantic, *args, **kwargs)


@functools.cache
def install() -> None:
    for claim in ("multiple_of", "max_contiguous", "max_constancy", "assume"):
        internals.wrap_semantic(claim, functools.partial(_hint, claim))
    internals.wrap_semantic("device_assert", _assertion)


def were_met() -> bool:
    """By this thread, since it last asked."""
    answer, _state.has_met_one = _state.has_met_one, False
    return answer


@contextlib.contextmanager
def spelled_out() -> Iterator[None]:
    _state.spells_them_out = True
    try:
        yield
    finally:
        _state.spells_them_out = _state.has_met_one = False
