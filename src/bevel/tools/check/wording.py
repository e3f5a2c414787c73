"""What each kind of finding says."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import sys

import numpy as np

from bevel.errors import Location
from bevel.ir import ops
from bevel.ir.types import Array
from bevel.tools.check.records import Action
from bevel.tools.check.sites import Site
from bevel.tools.check.taint import DIVISIONS, Kind

_KIND_OF_TAINT = {Kind.WRAPPED: "offset-overflow", Kind.SPOILED: "wrong-padding", Kind.NON_FINITE: "non-finite"}
UNWRITTEN_HINT = "write every element that is read, with `T.clear` or `T.fill` if need be"
WEAK_ATOMIC_HINT = "only atomics that acquire and release, with a scope wider than `cta`, order programs"
_OPS = {"add": "addition", "sub": "subtraction", "mul": "multiplication", "shl": "shift", "cast": "conversion"}
_OPS |= {"div": "division", "divu": "division", "rem": "remainder", "remu": "remainder", "reduce": "reduction"}


def noun(site: Site) -> str:
    if site.action is None:
        return "branch" if site.op == "if" else "loop"
    return {Action.WRITE: "store", Action.ATOMIC: "atomic"}.get(site.action, "load")


def op_name(site: Site) -> str:
    return _OPS.get(site.op, f"`{site.op}`")


def kind_of(kind: Kind, origin: Site, is_from_memory: bool) -> str:
    is_division = ops.TABLE.get(origin.op) in DIVISIONS
    undefined = "unwritten-memory" if is_from_memory else "division-by-zero" if is_division else "undefined-lane"
    return _KIND_OF_TAINT.get(kind, undefined)


def taint_message(kind: str, use: str, site: Site, target: str) -> str:
    if kind == "offset-overflow":
        return f"an offset of this {noun(site)} has wrapped"
    if kind == "wrong-padding":
        return f"padding has changed a value that is written to {target}"
    if kind == "non-finite":
        return f"a NaN or an infinity is written to {target}"
    if use == "value" and kind == "unwritten-memory":
        return f"this {noun(site)} adds up unwritten memory in {target}"
    if use == "value":
        return f"an undefined value is written to {target}"
    return f"the {use} of this {noun(site)} " + ("comes from unwritten memory" if "memory" in kind else "is undefined")


def origin_message(kind: str, origin: Site) -> str:
    if kind == "offset-overflow":
        return f"this {origin.note} {op_name(origin)} wraps"
    if kind == "wrong-padding":
        return "the padding comes from this load; it changed a reduction, or made a NaN"
    if kind == "non-finite":
        return f"this {op_name(origin)} is the first to give one"
    if kind == "division-by-zero":
        return f"it comes from this {op_name(origin)}, whose divisor is zero"
    if kind == "unwritten-memory":
        return "this load reads elements that nothing had written"
    if origin.op in ("slice", "insert"):
        return f"it comes from this {origin.op}, which reaches outside its tile"
    if origin.op == "alloc":
        return f"it comes from an element of `{origin.note}` that nothing had written"
    return f"it comes from a dead lane of this {noun(origin)}" + ", which has no `other`" * (origin.op == "load")


def promise_message(site: Site) -> str:
    numbers = site.numbers[0] if len(site.numbers) == 1 else list(site.numbers)
    return "this assumption is false" if site.note == "assume" else f"`{site.note}` with {numbers} is false"


def promise_note(site: Site, tile: Array, element: int) -> list[str]:
    if site.note == "multiple_of":
        return [f"the value is {int(tile[element]):,}"]
    before = [f"{int(tile[element]):,} follows {int(tile[element - 1]):,}"] * (len(site.shape) == 1)
    return [] if site.note == "assume" else before


def missing_masks(site: Site, outside: Array) -> list[str]:
    """A note for each unmasked axis along which a tile goes from inside its view to outside."""
    is_outside = np.isin(np.arange(math.prod(site.shape)), outside).reshape(site.shape)
    axes = [axis for axis in site.unmasked if len(site.shape) > 1 and np.diff(is_outside, axis=axis).any()]
    return [f"the tile crosses the edge along its axis {axis}, which no mask covers" for axis in axes]


@functools.cache
def _triton_folder() -> str | None:
    spec = importlib.util.find_spec("triton") if sys.modules.get("triton") else None
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else None


def users_place(loc: Location | None) -> Location:
    """The innermost line that is not in Triton's own library."""
    place, folder = loc or Location("<unknown>", 0), _triton_folder()
    while place.caller and folder and place.file.startswith(folder):
        place = place.caller
    return place
