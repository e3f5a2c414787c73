"""What each kind of finding says."""

from __future__ import annotations

import functools
import importlib.util
import math
import os
import sys

import numpy as np

from bevel.errors import Location
from bevel.ir.types import Array
from bevel.tools.check.records import Action
from bevel.tools.check.sites import Site
from bevel.tools.check.taint import Kind

KIND_OF_TAINT = {Kind.UNDEFINED: "undefined-lane", Kind.WRAPPED: "offset-overflow", Kind.SPOILED: "wrong-padding"}
HINTS = {
    "out-of-bounds": "mask these lanes off, or if this is on purpose, add `# bevel: ignore[out-of-bounds]`",
    "undefined-lane": "give the load an `other`, or drop its dead lanes with `where` before they are used",
    "offset-overflow": "convert an operand to int64 before the arithmetic",
    "race": "give each writer its own elements, or use an atomic",
    "wrong-padding": "pad with the reduction's identity, or reset the dead lanes with `where` just before it",
}
UNWRITTEN_HINT = "write every element that is read, with `T.clear` or `T.fill` if need be"
_OPS = {"add": "addition", "sub": "subtraction", "mul": "multiplication", "shl": "shift", "cast": "conversion"}


def noun(site: Site) -> str:
    if site.action is None:
        return "branch" if site.op == "if" else "loop"
    return {Action.WRITE: "store", Action.ATOMIC: "atomic"}.get(site.action, "load")


def taint_message(kind: Kind, use: str, site: Site, target: str) -> str:
    if kind is Kind.WRAPPED:
        return f"an offset of this {noun(site)} has wrapped"
    if kind is Kind.SPOILED:
        return f"padding has changed a value that is written to {target}"
    if use == "value":
        return f"an undefined value is written to {target}"
    return f"the {use} of this {noun(site)} is undefined"


def origin_message(kind: Kind, origin: Site) -> str:
    if kind is Kind.WRAPPED:
        return f"this {origin.note} {_OPS[origin.op]} wraps"
    if kind is Kind.SPOILED:
        return "the padding comes from this load; it changed a reduction, or made a NaN"
    if origin.op in ("slice", "insert"):
        return f"it comes from this {origin.op}, which reaches outside its tile"
    if origin.op == "alloc":
        return f"it comes from an element of `{origin.note}` that nothing had written"
    return f"it comes from a dead lane of this {noun(origin)}" + ", which has no `other`" * (origin.op == "load")


def missing_masks(site: Site, outside: Array) -> list[str]:
    """A note for each unmasked axis along which a tile goes from inside its view to outside."""
    is_outside = np.isin(np.arange(math.prod(site.shape)), outside).reshape(site.shape)
    axes = [axis for axis in site.unmasked if len(site.shape) > 1 and np.diff(is_outside, axis=axis).any()]
    return [f"the tile crosses the edge along its axis {axis}, which no mask covers" for axis in axes]


@functools.cache
def _triton_folder() -> str | None:
    spec = importlib.util.find_spec("triton") if sys.modules.get("triton") else None
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else None


def users_place(site: Site, fallback: Location | None) -> Location:
    """The innermost line that is not in Triton's own library."""
    place, folder = site.loc or fallback or Location("<unknown>", 0), _triton_folder()
    while place.caller and folder and place.file.startswith(folder):
        place = place.caller
    return place
