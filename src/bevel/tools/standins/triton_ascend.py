"""The modules that Triton-Ascend adds to Triton, and the moment at which its dialect goes on."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from bevel.driver.targets import asked_for
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.device import Utilities
from bevel.tools.standins.importing import Contents, StandInFinder, after_import, is_only_tried, lacking

_HOME = "bevel.frontends.triton.ascend"
_EXTRA = "triton.language.extra"


def _of(module: str) -> Any:
    return importlib.import_module(f"{_HOME}.{module}")


def _named(module: str, names: str) -> Callable[[], dict[str, Any]]:
    return lambda: {name: getattr(_of(module), name) for name in names.split()}


def _with_children(package: str, *names: str) -> Callable[[], dict[str, Any]]:
    return lambda: {name: importlib.import_module(f"{package}.{name}") for name in names}


def _chip() -> dict[str, Any]:
    return {"is_compile_on_910_95": MODE.is_950}


def _libdevice() -> dict[str, Any]:
    return {
        "__getattr__": lambda name: lacking("libdevice")(name) if name[0] == "_" else getattr(_of("libdevice"), name)
    }


def _no_dialects() -> dict[str, Any]:
    """The dialect's ops are calls in Triton's own."""
    return {"load_dialects": lambda context: None}


_MEMBERS: dict[str, Callable[[], dict[str, Any]]] = {
    f"{_EXTRA}.cann": _with_children(f"{_EXTRA}.cann", "extension", "libdevice"),
    f"{_EXTRA}.cann.extension": lambda: _of("dialect").EXTENSION | _chip(),
    f"{_EXTRA}.ascend": _with_children(f"{_EXTRA}.ascend", "libdevice"),
    **dict.fromkeys((f"{_EXTRA}.cann.libdevice", f"{_EXTRA}.ascend.libdevice"), _libdevice),
    f"{_EXTRA}.kernels": _named("kernels", "gather_2d_simd"),
    "triton.extension": _with_children("triton.extension", "buffer"),
    "triton.extension.buffer": _with_children("triton.extension.buffer", "language"),
    "triton.extension.buffer.language": lambda: _of("dialect").BUFFER_LANGUAGE,
    "triton.runtime.libentry": _named("launching", "libentry libtuner LibEntry"),
    **dict.fromkeys(("triton.runtime.code_cache", "triton.runtime.ascend_interpreter"), dict),
    "triton.tools.get_ascend_devices": _chip,
    "triton.backends.ascend": _named("launching", "do_bench_npu"),
    "triton.backends.ascend.testing": _named("launching", "do_bench_npu"),
    "triton.backends.ascend.runtime": lambda: {"autotune": sys.modules["triton"].autotune},
    "triton.backends.ascend.driver": lambda: {"NPUUtils": Utilities},
    **dict.fromkeys(("triton.backends.ascend.utils", "triton.backends.ascend.compiler"), dict),
    "triton._C.libtriton.ascend": _with_children("triton._C.libtriton.ascend", "ir"),
    **dict.fromkeys(("triton._C.libtriton.ascend.ir", "triton._C.libtriton.buffer_ir"), _no_dialects),
}


def _module(name: str) -> dict[str, Any]:
    if not is_only_tried():
        use_npu()
    return {"__getattr__": lacking(name), **_MEMBERS[name]()}


_CONTENTS: Contents = {name: functools.partial(_module, name) for name in _MEMBERS}


def _in_extra(name: str) -> Any:
    """To ask for one of these, as `hasattr` does, says nothing of the script's device."""
    if f"{_EXTRA}.{name}" not in _MEMBERS:
        return lacking(_EXTRA)(name)
    uses_npu = MODE.uses_npu
    module = importlib.import_module(f"{_EXTRA}.{name}")
    MODE.uses_npu = uses_npu
    return module


@functools.cache
def _turn_on() -> None:
    def with_triton() -> None:
        _of("dialect").turn_on()
        vars(sys.modules[_EXTRA])["__getattr__"] = _in_extra

    after_import("triton", with_triton)


def use_npu() -> None:
    """The script has shown that it is written for an NPU, unless its tensors say otherwise."""
    MODE.uses_npu = not MODE.keeps_to_cuda
    _turn_on()


def install(target: str | None) -> None:
    """`target` is the one that the script is compiled for, if it runs on another."""
    MODE.is_offered, MODE.target = True, target or asked_for() or ""
    sys.meta_path.insert(0, StandInFinder(_CONTENTS, hides=_CONTENTS))
    # An extension module is no package, so Python would not look for modules in it.
    after_import("triton", lambda: vars(sys.modules["triton._C.libtriton"]).setdefault("__path__", []))
    if MODE.is_for_ascend:
        _turn_on()
