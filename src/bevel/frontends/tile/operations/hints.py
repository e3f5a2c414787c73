"""What TileLang kernels say to steer its compiler. Hints are accepted; the rest is obeyed or refused."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from bevel.errors import MissingName
from bevel.frontends.tile.operations import options
from bevel.frontends.tile.operations.keywords import check_names
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer
from bevel.frontends.tile.values.scalars import condition
from bevel.frontends.tile.values.tracing import current, fault, require_trace
from bevel.ir import ops

# Each is accepted and changes nothing. `keywords.HINTS` has the keywords that they take.
ADVICE = """use_swizzle annotate_l2_hit_ratio annotate_min_blocks_per_sm annotate_restrict_buffers reads writes
    annotate_producer_reg_dealloc annotate_consumer_reg_alloc disable_warp_group_reg_alloc no_set_max_nreg evaluate"""
_HINT_ATTRIBUTES = ("tir.noalias", "tirx.noalias", "tl.non_restrict_params", "tir.is_entry_func", "tirx.is_entry_func")
_HAND_SCHEDULING = re.compile(
    r"barrier|wgmma|tcgen05|tmem|tma_|^ptx_|^tvm_|^ws$|^WS|^ws_|cluster|warpgroup|max_nreg|fence|^mma_|ldmatrix|_desc|async|"
    r"sync_grid|sync_global|Scheduler|activemask|WarpSpecialize"
)
_FOREIGN_CODE = re.compile(r"^call_|import_source|access_ptr|address_of|SourceCode")


def advice(*args: Any, **kwargs: Any) -> None:
    """Accepted, so that the kernel need not change."""


def assume(cond: Any) -> None:
    """Only `bevel check` looks at it."""
    if kernel := require_trace("`T.assume`").device:
        kernel.emit(ops.PROMISE, [condition(cond)], {"claim": "assume", "numbers": ()})


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """From here to the end of the kernel, a read past the edge of each tensor gives its value, not 0."""
    for tensor, value in safe_value_map.items():
        if not isinstance(tensor, Buffer) or tensor.space != GLOBAL:
            raise fault("not-a-buffer", f"`T.annotate_safe_value` takes tensors as its keys, not {tensor!r}")
        if kernel := current().device:
            kernel.at_exit.callback(setattr, tensor, "safe_value", tensor.safe_value)
        tensor.safe_value = value


def annotate_pass_configs(configs: Mapping[str, Any]) -> None:
    require_trace("`T.annotate_pass_configs`").pass_configs.update(options.checked(configs))


def annotate_compile_flags(flags: Any) -> None:
    annotate_pass_configs(options.configs_of_flags(flags))


def func_attr(attrs: Mapping[str, Any]) -> None:
    obeyed = ("global_symbol", "tilelang_out_idx", "tilelang_pass_configs", "tilelang_compile_flags")
    check_names("a kernel function", attrs, (*obeyed, *_HINT_ATTRIBUTES), "attribute")
    trace = require_trace("`T.func_attr`")
    trace.name, trace.out_idx = attrs.get("global_symbol", trace.name), attrs.get("tilelang_out_idx", trace.out_idx)
    annotate_compile_flags(attrs.get("tilelang_compile_flags"))
    annotate_pass_configs(attrs.get("tilelang_pass_configs", {}))


def look_up(names: Mapping[str, Any], name: str) -> Any:
    """`T.name`. The error for one that the language lacks is an AttributeError too, so that `hasattr` works."""
    if name in names:
        return names[name]
    if name.startswith("__"):
        raise AttributeError(name)
    if _HAND_SCHEDULING.search(name):
        message = f"`T.{name}` is for scheduling a GPU by hand"
        hint = "Bevel schedules for itself: use `T.copy`, `T.gemm` and `T.Pipelined`"
    elif _FOREIGN_CODE.search(name):
        message, hint = f"`T.{name}` is for calling C++, which Bevel's targets do not share", None
    else:
        message, hint = f"Bevel's tile language has no `T.{name}`", "docs/language.md lists what it has"
    raise MissingName(*fault("unsupported-op", message, hint).args)
