"""What TileLang kernels say to steer its optimiser. None of it changes a result, and Bevel chooses for itself."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from bevel.errors import MissingName
from bevel.frontends.tile.buffers import GLOBAL, Buffer
from bevel.frontends.tile.tracing import fault, require_trace

# Each is accepted, with any arguments.
ADVICE = (
    "assume",
    "use_swizzle",
    "annotate_l2_hit_ratio",
    "annotate_min_blocks_per_sm",
    "annotate_restrict_buffers",
    "annotate_compile_flags",
    "annotate_producer_reg_dealloc",
    "annotate_consumer_reg_alloc",
    "disable_warp_group_reg_alloc",
    "no_set_max_nreg",
    "func_attr",
    "reads",
    "writes",
    "evaluate",
)
LAYOUT_MAKERS = tuple(
    f"make_{kind}_layout"
    for kind in (
        "linear",
        "swizzled",
        "wgmma_swizzled",
        "mma_swizzle",
        *(f"{x}_bank_swizzled" for x in ("full", "half", "quarter")),
        *(f"ascend_{x}" for x in ("nz", "compact_nz", "major_k", "major_mn", "l0c", "sf")),
    )
)
_HAND_SCHEDULING = re.compile(
    r"barrier|wgmma|tcgen05|tmem|tma_|^ptx_|^tvm_|^ws$|^WS|^ws_|cluster|warpgroup|max_nreg|fence|^mma_|ldmatrix|_desc|async|"
    r"sync_grid|sync_global|Scheduler|activemask|WarpSpecialize"
)
_FOREIGN_CODE = re.compile(r"^call_|import_source|access_ptr|address_of|SourceCode")


def advice(*args: Any, **kwargs: Any) -> None:
    """Accepted, so that the kernel need not change."""


class Layout:
    """Where the user would place a buffer's elements."""

    def __init__(self, shape: Any = None, *args: Any, **kwargs: Any) -> None:
        self.shape = getattr(shape, "shape", shape)


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    for buffer in layout_map:
        if not isinstance(buffer, Buffer):
            raise fault("not-a-buffer", f"`T.annotate_layout` takes buffers as its keys, not {buffer!r}")


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """From here on, a read past the edge of each tensor gives its value, not 0."""
    for tensor, value in safe_value_map.items():
        if not isinstance(tensor, Buffer) or tensor.space != GLOBAL:
            raise fault("not-a-buffer", f"`T.annotate_safe_value` takes tensors as its keys, not {tensor!r}")
        tensor.safe_value = value


def annotate_pass_configs(configs: Mapping[str, Any]) -> None:
    require_trace("`T.annotate_pass_configs`").pass_configs.update(configs)


def refusal(name: str) -> MissingName:
    """For a name that the language lacks. It is an AttributeError too, so that `hasattr` works."""
    if _HAND_SCHEDULING.search(name):
        message = f"`T.{name}` is for scheduling a GPU by hand"
        hint = "Bevel schedules for itself: use `T.copy`, `T.gemm` and `T.Pipelined`"
    elif _FOREIGN_CODE.search(name):
        message, hint = f"`T.{name}` is for calling C++, which Bevel's targets do not share", None
    else:
        message, hint = f"Bevel's tile language has no `T.{name}`", "docs/language.md lists what it has"
    return MissingName(*fault("unsupported-op", message, hint).args)
