"""Triton's target is the stand-in card's, though Bevel compiles the kernels. Other cards stay with NVIDIA's backend."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from bevel.frontends.triton import device
from bevel.frontends.triton.options import is_host
from bevel.tools.standins.importing import after_import


class _UnlessStandIn:
    """Triton allows one backend for a target, and asks the classes. One that a program makes asks its instance."""

    def __init__(self, supports_target: Callable[[Any], bool]) -> None:
        self.own = supports_target

    def __get__(self, backend: object, owner: type) -> Callable[[Any], bool]:
        return self.own if backend else lambda target: self.own(target) and not is_host(target)


def _take_the_card() -> None:
    if nvidia := sys.modules["triton.backends"].backends.get("nvidia"):
        nvidia.compiler.supports_target = _UnlessStandIn(nvidia.compiler.supports_target)


def _time_without_graphs() -> None:
    """A graph saves nothing here, and Triton would replay it ten times."""
    testing: Any = sys.modules["triton.testing"]
    testing.do_bench_cudagraph = lambda fn, rep=20, *args, **kwargs: testing.do_bench(fn, 0, rep, *args, **kwargs)


def install() -> None:
    device.stands_in = True
    after_import("triton", _take_the_card)
    after_import("triton.testing", _time_without_graphs)
