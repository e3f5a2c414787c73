"""The dialect's host side: `libentry`, and the keywords that its autotuner and its launches take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime import KernelInterface

from bevel.errors import BevelError, calling_line
from bevel.frontends.triton.ascend.tiling import SelfTiling
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.options import is_option


class LibEntry(KernelInterface):  # type: ignore[misc]
    """Triton-Ascend's is a shortcut past the search for a compiled kernel. This has its interface."""

    def __init__(self, fn: Any) -> None:
        self.fn, self.arg_names = fn, fn.arg_names

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        kernel, tuned = self.fn.run(*args, **kwargs), getattr(self.fn, "best_config", None)
        return kernel, tuned.all_kwargs() if tuned else {}


def libentry() -> type[LibEntry]:
    return LibEntry


def autotune(
    own: Callable[..., Any],
    configs: Any,
    key: Any,
    *args: Any,
    hints: Any = None,
    auto_profile_dir: Any = None,
    **kwargs: Any,
) -> Any:
    """`hints` and the names of the key's axes only guide Triton-Ascend's search for block sizes."""
    if not configs and MODE.uses_npu:
        return SelfTiling
    return own(configs, list(key.values()) if isinstance(key, dict) else key, *args, **kwargs)


def libtuner(configs: Any, key: Any, warmup: object = None, rep: object = None, **kwargs: Any) -> Any:
    return triton.autotune(configs, key, **kwargs)


def make_config(own: Callable[..., None], config: Any, kwargs: dict[str, Any], *args: Any, **options: Any) -> None:
    """Its releases take launch options as keywords too."""
    moved = {name: options.pop(name) for name in list(options) if is_option(name) and name not in _keywords(own)}
    own(config, {**kwargs, **moved}, *args, **options)


@functools.cache
def _keywords(function: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = function.__code__.co_varnames
    return names


def pack_arguments(own: Callable[..., Any], kernel: Any, backend: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
    """A launch has finished when it returns, so its `stream` changes nothing."""
    kwargs = {name: value for name, value in kwargs.items() if name != "stream"}
    for name in kwargs:
        if name not in kernel.arg_names and not is_option(name):
            message = f"`{name}` is neither a parameter of `{kernel.__name__}` nor a launch option that Bevel knows"
            raise BevelError("unsupported-option", message, calling_line(), "docs/triton-ascend.md lists the options")
    return own(kernel, backend, kwargs, *rest)


def do_bench_npu(funcs: Any, warmup: int = 5, active: int = 30, *profiling: object, **more: object) -> Any:
    """Milliseconds on this machine, for one function or for each of a list."""
    times = [triton.runtime.driver.active.get_benchmarker()(x) for x in (funcs if isinstance(funcs, list) else [funcs])]
    return times[0] if len(times) == 1 else times
