"""The tile language: `import bevel.language as T`. `docs/language.md` describes it."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from bevel.frontends.tile.operations import (
    arithmetic,
    atomics,
    collectives,
    copies,
    declarations,
    hints,
    keywords,
    launches,
    layouts,
    loops,
    reporting,
    warps,
)
from bevel.frontends.tile.tracer import control_flow, functions
from bevel.frontends.tile.values import scalars

_HOMES: dict[ModuleType, str] = {
    functions: "prim_func PrimFunc macro",
    declarations: """Tensor StridedTensor ptr make_tensor Ref const dynamic empty view reshape
        alloc_shared alloc_fragment alloc_local alloc_var alloc_reducer alloc_global""",
    loops: "Parallel Pipelined Persistent serial grid index_to_coordinates",
    launches: """Kernel get_thread_binding get_thread_bindings get_thread_extent get_thread_extents
        get_block_binding get_block_bindings get_block_extent get_block_extents""",
    control_flow: "loop_break",
    copies: "copy fill clear transpose im2col",
    collectives: """gemm GemmWarpPolicy cumsum cummax any_of all_of reducer_init reducer_update finalize_reducer
        reduce reduce_sum reduce_max reduce_min reduce_abssum reduce_absmax reduce_bitand reduce_bitor reduce_bitxor""",
    atomics: "atomic_add atomic_max atomic_min atomic_or atomic_addx2 atomic_addx4 atomic_load atomic_store",
    warps: """sync_threads sync_warp get_lane_idx get_warp_idx shfl_sync shfl_xor shfl_up shfl_down
        warp_reduce_sum warp_reduce_max warp_reduce_min warp_reduce_bitand warp_reduce_bitor
        ballot_sync any_sync all_sync syncthreads_count syncthreads_and syncthreads_or""",
    layouts: "Layout Fragment annotate_layout",
    hints: "annotate_safe_value annotate_pass_configs annotate_compile_flags func_attr",
    reporting: "device_assert",
    scalars: "dtype",
}
_OTHER_SPELLINGS = {
    "Tensor": "Buffer SharedBuffer FragmentBuffer LocalBuffer",
    "serial": "Serial unroll Unroll vectorized Vectorized",  # how to unroll and vectorise is each target's choice
    "make_tensor": "match_buffer make_tensor_from_addr",
    "dynamic": "symbolic",
    "ptr": "handle",
    "macro": "inline",
    "Ref": "Var",
    "im2col": "c2d_im2col",
    "ballot_sync": "ballot",
    "get_warp_idx": "get_warp_idx_sync",
    "dtype": "DType",
}
_NAMES: dict[str, Any] = {name: getattr(home, name) for home, names in _HOMES.items() for name in names.split()}
_NAMES |= {other: _NAMES[name] for name, others in _OTHER_SPELLINGS.items() for other in others.split()}
_NAMES |= {**arithmetic.FUNCTIONS, **dict.fromkeys(hints.ADVICE.split(), hints.advice), "print": reporting.print_}
_NAMES["assume"] = hints.assume
_AS_THEY_ARE = ("prim_func", "PrimFunc", "macro", "inline", "Ref", "Var", "GemmWarpPolicy", "Layout", "dtype", "DType")
_NAMES |= {
    name: keywords.checked(f"`T.{name}`", keywords.HINTS.get(name, ()))(function)
    for name, function in _NAMES.items()
    if name not in _AS_THEY_ARE and function not in (declarations.Tensor, declarations.StridedTensor)
}
_NAMES |= {**scalars.DTYPES, "PrimExpr": scalars.Scalar}

__all__ = sorted(_NAMES)
__getattr__, __dir__ = functools.partial(hints.look_up, _NAMES), __all__.copy
