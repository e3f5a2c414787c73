"""The targets by name. Each is imported when it is first used."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from bevel.errors import BevelError
from bevel.runtime.gpu import has_gpu

if TYPE_CHECKING:
    from bevel.passes.runner import Pass
    from bevel.runtime.program import Target

DEFAULT = "cpu"
_HOMES = {
    "cpu": ("bevel.targets.cpu.target", "TARGET"),
    "cuda": ("bevel.targets.gpu.nvidia.target", "TARGET"),
    "cuda-sim": ("bevel.targets.gpu.nvidia.target", "EMULATED"),
    "ascend-a2": ("bevel.targets.ascend.target", "FOR_A2"),
    "ascend-950": ("bevel.targets.ascend.target", "FOR_950"),
    "reference": ("bevel.targets.reference", "TARGET"),
}
NAMES = tuple(_HOMES)


def asked_for() -> str | None:
    return os.environ.get("BEVEL_TARGET", "").strip() or None


def uses_gpu() -> bool:
    """Whether `cuda` means a real GPU. With no target asked for, each launch follows its tensors."""
    return asked_for() == "cuda" or (asked_for() is None and has_gpu())


def check_name(name: str) -> str:
    if name not in _HOMES:
        raise BevelError(
            "unknown-target", f"this Bevel has no target `{name}`", hint=f"choose among {', '.join(NAMES)}"
        )
    return name


def target_named(name: str) -> Target:
    module, attribute = _HOMES[check_name(name)]
    target: Target = getattr(importlib.import_module(module), attribute)
    return target


def declare_ops() -> None:
    """Let the parser read every target's own ops."""
    for module in ("gpu.nvidia.sm80", "gpu.nvidia.sm90", "ascend"):
        importlib.import_module(f"bevel.targets.{module}.ops")


def passes_of(target: str) -> dict[str, Pass]:
    return {step.name: step for step in (*target_named(target).pipeline, *target_named(target).explicit_pipeline)}


def _candidates(name: str, *preferred: str | None) -> list[Pass]:
    """The pass of the first preferred target that has this name, or else those of all targets."""
    for target in filter(None, preferred):
        if name in passes_of(target):
            return [passes_of(target)[name]]
    from bevel.passes.tile.load_select_store import load_select_store  # which is in no pipeline

    steps = dict.fromkeys([*(step for target in NAMES for step in target_named(target).pipeline), load_select_store])
    if found := [step for step in steps if step.name == name]:
        return found
    names = ", ".join(dict.fromkeys(step.name for step in steps))
    raise BevelError("unknown-pass", f"there is no pass `{name}`", hint=f"the passes are: {names}")


def pass_named(name: str, target: str | None = None) -> Pass:
    """With no target, BEVEL_TARGET's pass, or the CPU's, or the only one that has this name."""
    step, *others = _candidates(name, target or asked_for(), DEFAULT)
    is_foreign = target and passes_of(target) and name not in passes_of(target)
    if (others or is_foreign) and (owners := ", ".join(each for each in NAMES if name in passes_of(each))):
        problem = f"the target `{target}` has no pass" if target else "several targets have a pass"
        raise BevelError("unknown-pass", f"{problem} `{name}`", hint=f"name one of the targets that have it: {owners}")
    return step


def pass_names(names: str | Iterable[str]) -> list[str]:
    """One string may hold several, with commas or spaces between them."""
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


def passes_to_disable(names: str | Iterable[str], target: str | None) -> frozenset[str]:
    """Another target's pass is accepted, so that one setting can serve them all."""
    disabled = frozenset(pass_names(names))
    for name in sorted(disabled):
        if not any(step.is_optional for step in _candidates(name, target)):
            hint = "`bevel passes` marks those that can be"
            raise BevelError("bad-setting", f"the pass `{name}` cannot be turned off", hint=hint)
    return disabled
