"""The tile language's Ascend dialect: `import bevel.ascend.language as T`. `docs/language.md` describes it."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from bevel import language as _common
from bevel.ascend import simd
from bevel.frontends.tile.ascend import (
    advice,
    matmul,
    memories,
    refusals,
    scaling,
    schedulers,
    scopes,
    transfers,
    views,
)
from bevel.frontends.tile.ascend.simd import conversions, pointers
from bevel.frontends.tile.operations import hints
from bevel.frontends.tile.values.registers import REGISTER_TYPES

_HOMES: dict[ModuleType, str] = {
    scopes: """Kernel MixedKernel Cube Vector SimdVF SimtVF Parallel unroll Stage
        ascend_sync_inter_arrive ascend_sync_inter_wait ascend_cross_core_set_flag ascend_cross_core_wait_flag""",
    memories: """alloc_shared alloc_l1 alloc_l0a alloc_l0b alloc_l0c alloc_ss
        alloc_var alloc_local""",
    views: "view reshape annotate_layout",
    conversions: "reinterpret",
    pointers: "access_ptr",
    transfers: "copy dual_copy fill clear set_atomic set_atomic_none ascend_set_copy_pad_value",
    matmul: "gemm",
    scaling: "gemm_blockscaled alloc_l0a_sf alloc_l0b_sf",
    schedulers: """AscendBaseTileScheduler AscendTileScheduler AscendBatchedTileScheduler
        AscendMGroupedTileScheduler AscendKGroupedTileScheduler""",
    advice: """annotate_buffer_versions annotate_buffer_addresses annotate_manual_multi_buffer annotate_unlimit_memory
        set_hf32_mode set_mmad_direction Task PerCoreTask""",
}
_OF_THREADS = ("get_thread", "get_lane", "get_warp", "shfl", "ballot", "any_sync", "all_sync", "warp_", "syncthreads")
_NAMES: dict[str, Any] = {name: getattr(_common, name) for name in _common.__all__}
_NAMES |= {name: scopes.for_threads(name, x) for name, x in _NAMES.items() if name.startswith(_OF_THREADS)}
_NAMES |= {name: getattr(home, name) for home, names in _HOMES.items() for name in names.split()}
_NAMES |= {**dict.fromkeys(advice.ACCEPTED.split(), hints.advice), **refusals.REFUSED}
_NAMES |= {"Unroll": scopes.unroll, "simd": simd, **REGISTER_TYPES}

__all__ = sorted(_NAMES)
__getattr__, __dir__ = functools.partial(hints.look_up, _NAMES), __all__.copy
