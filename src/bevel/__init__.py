"""Bevel: a tile-kernel compiler that understands masks.

Every `import triton` imports this package, so it loads nothing more until it is asked to. pytest would warn that it
was imported before its asserts could be rewritten, but for this word: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from bevel.driver import trace_starters
from bevel.errors import BevelError

if TYPE_CHECKING:
    from bevel.frontends.tile.calling.autotune import autotune as autotune
    from bevel.frontends.tile.calling.jit import compile as compile
    from bevel.frontends.tile.calling.jit import jit as jit
    from bevel.frontends.tile.operations.options import PassConfigKey as PassConfigKey
    from bevel.frontends.tile.operations.options import TensorSupplyType as TensorSupplyType
    from bevel.runtime.cache import disable_cache as disable_cache
    from bevel.runtime.cache import enable_cache as enable_cache
    from bevel.tools.check.checker import checking as checking
    from bevel.tools.lowering import lower_trace as lower_trace
    from bevel.tools.trace.pass_diff import pass_diff as pass_diff
    from bevel.tools.trace.pass_diff import plot_layout as plot_layout

# Each public name, and the module that is imported when the name is first used.
_HOMES = {
    "PassConfigKey": "bevel.frontends.tile.operations.options",
    "TensorSupplyType": "bevel.frontends.tile.operations.options",
    "autotune": "bevel.frontends.tile.calling.autotune",
    "checking": "bevel.tools.check.checker",
    "compile": "bevel.frontends.tile.calling.jit",
    "jit": "bevel.frontends.tile.calling.jit",
    "disable_cache": "bevel.runtime.cache",
    "enable_cache": "bevel.runtime.cache",
    "lower_trace": "bevel.tools.lowering",
    "pass_diff": "bevel.tools.trace.pass_diff",
    "plot_layout": "bevel.tools.trace.pass_diff",
}

__all__ = ["BevelError"]
__all__ += _HOMES
__version__ = "0.1.0"


@trace_starters.append
def _start_tracing() -> None:
    from bevel.tools.trace.session import follow_environment

    follow_environment()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bevel' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
