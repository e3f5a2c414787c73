"""The choices that come from the environment. They are read at each launch, so a program can change them as it runs."""

from __future__ import annotations

import os
from typing import NamedTuple

from bevel.driver import targets
from bevel.errors import BevelError
from bevel.passes.runner import Options
from bevel.runtime.gpu import has_gpu

_NAMES = ("BEVEL_TARGET", "BEVEL_DISABLE_PASSES", "BEVEL_CPU")
# Five misses in `os.environ` would cost as much as the rest of a launch; its underlying dictionary costs nothing.
_RAW = getattr(os.environ, "_data", os.environ)
_TARGET, _DISABLED, _CPU, _TRACE, _GPU = map(
    getattr(os.environ, "encodekey", str), (*_NAMES, "BEVEL_TRACE", "BEVEL_GPU")
)
TRACE_MODES = ("terminal", "html", "both")


def fingerprint() -> object:
    """Differs whenever `current()` or `trace_mode()` might."""
    return _RAW.get(_TARGET), _RAW.get(_DISABLED), _RAW.get(_CPU), _RAW.get(_TRACE), _RAW.get(_GPU)


def trace_mode() -> str | None:
    setting = os.environ.get("BEVEL_TRACE", "").strip()
    if setting.lower() not in ("", "0", *TRACE_MODES):
        raise BevelError("bad-setting", f"BEVEL_TRACE is `{setting}`", hint="set it to terminal, html or both")
    return setting.lower() if setting.lower() in TRACE_MODES else None


class Settings(NamedTuple):
    target: str
    options: Options


def follows_tensors() -> bool:
    return not _RAW.get(_TARGET) and has_gpu()


def current(is_on_gpu: bool = False) -> Settings:
    target, disabled, arch = (os.environ.get(name, "").strip() for name in _NAMES)
    names = targets.passes_to_disable(disabled)
    name = targets.check_name(target or ("cuda" if is_on_gpu else targets.DEFAULT))
    arch = os.environ.get("BEVEL_GPU", "").strip() if name.startswith("cuda") else arch
    return Settings(name, Options(names, arch=arch or "native"))
