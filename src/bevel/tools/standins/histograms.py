"""`histc` of integers, for which PyTorch has only a GPU's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bevel.tools.standins import dispatcher, marks


def _histc(operator: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    named = dispatcher.by_name(operator, args, kwargs)
    values, bins = named["self"], named.get("bins", 100)
    is_integer = not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)
    if not is_integer or not marks.runs_on_gpu([values]):
        return kernel(*args, **kwargs)
    low, high, wide = int(named.get("min", 0)), int(named.get("max", 0)), values.long().flatten()
    if low == high and wide.numel():
        low, high = int(wide.min()), int(wide.max())
    if low == high:
        low, high = low - 1, high + 1
    if bins <= 0 or high < low:
        raise RuntimeError("bins must be > 0" if bins <= 0 else "max must be larger than min")
    places = (wide[(low <= wide) & (wide <= high)] - low) * bins // (high - low)
    counts = places.clamp(max=bins - 1).bincount(minlength=bins).to(values.dtype)
    return named["out"].resize_(bins).copy_(counts) if "out" in named else counts


def install() -> None:
    for operator in dispatcher.overloads("histc"):
        dispatcher.before_cpu_kernel(operator, functools.partial(_histc, operator))
