"""Matrix products with `out_dtype`, for which PyTorch has only GPU kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch

_HALVES = (torch.float16, torch.bfloat16)


def _product(name: str, *args: Any, **kwargs: Any) -> Any:
    *addend, left, right, dtype = args
    is_widened = left.dtype in _HALVES and dtype == torch.float32
    if left.dtype != right.dtype or not (is_widened or dtype == left.dtype):
        raise RuntimeError(f"{name} cannot make {dtype} from {left.dtype} and {right.dtype}")
    with torch.autocast("cpu", enabled=False):
        return getattr(torch, name)(*(x.to(dtype) for x in (*addend, left, right)), **kwargs)


@functools.cache  # which also keeps the library, and so its kernels, alive
def install() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in {"dtype", "dtype_out"} & {*getattr(torch.ops.aten, name).overloads()}:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}.{overload}", "CPU"):
                library.impl(f"{name}.{overload}", functools.partial(_product, name), "CPU")
    return library
