"""The options of `jit` and `compile`. TileLang's are accepted; those that only steer its own passes change nothing."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from bevel.driver import targets
from bevel.errors import BevelError, calling_line
from bevel.ir.nodes import Kernel
from bevel.ir.printer import to_text
from bevel.runtime.program import Source

DISABLE_PASSES, FUSE_FLOATS = "bevel.disable_passes", "bevel.fuse_floats"
_TILELANG_PREFIXES = ("tl.", "tir.", "tirx.", "cuda.")
_TILELANG_KEYWORDS = ("execution_backend", "target_host", "verbose", "compile_flags", "debug_root_path", "num_workers")
_FOLLOWS_THE_TENSORS = ("auto", "cuda", "c", "llvm", "ascend", "asc")  # as TileLang names its targets
_RENAMED = {"TL_DISABLE_SAFE_MEMORY_ACCESS": "tl.disable_safe_memory_legalize"}


class _Keys(type):
    def __getattr__(cls, name: str) -> str:
        prefix, _, rest = name.partition("_")
        if f"{prefix.lower()}." not in _TILELANG_PREFIXES or not name.isupper():
            raise AttributeError(name)
        return _RENAMED.get(name, f"{prefix}.{rest}".lower())


class PassConfigKey(metaclass=_Keys):
    """`PassConfigKey.TL_ENABLE_FAST_MATH` is the key "tl.enable_fast_math", and so on for all of TileLang's."""


class TensorSupplyType(enum.Enum):
    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def check_keywords(keywords: Mapping[str, Any]) -> None:
    for name in keywords:
        if name not in _TILELANG_KEYWORDS:
            hint = "the options are `out_idx`, `target` and `pass_configs`"
            raise BevelError("bad-argument", f"there is no option `{name}`", calling_line(), hint)


def checked(pass_configs: Mapping[str, Any]) -> dict[str, Any]:
    for key in pass_configs:
        if key not in (DISABLE_PASSES, FUSE_FLOATS) and not str(key).startswith(_TILELANG_PREFIXES):
            hint = f"Bevel's own are `{DISABLE_PASSES}` and `{FUSE_FLOATS}`; TileLang's start with `tl.` or `tir.`"
            raise BevelError("bad-setting", f"`pass_configs` has no key `{key}`", calling_line(), hint)
    return dict(pass_configs)


def source_of(kernel: Kernel, pass_configs: Mapping[str, Any], target: Any) -> Source:
    disabled = targets.passes_to_disable(pass_configs.get(DISABLE_PASSES, ()))
    name = str(target.get("kind", "auto") if isinstance(target, Mapping) else target or "auto").partition(" ")[0]
    pinned = None if name in _FOLLOWS_THE_TENSORS else targets.check_name(name)
    text = to_text(kernel, locations=True)
    return Source(text, lambda: kernel, bool(pass_configs.get(FUSE_FLOATS, True)), disabled, pinned)
