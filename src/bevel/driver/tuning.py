"""Which configs the autotuners of both languages try."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Literal

# "fastest" times a sample. Timings mean nothing under `check`, which tries all, or only the first that compiles.
Policy = Literal["fastest", "first", "all"]
policy: Policy = "fastest"


@contextlib.contextmanager
def trying(chosen: Policy) -> Iterator[None]:
    global policy
    before, policy = policy, chosen
    try:
        yield
    finally:
        policy = before
