"""`T.simd` of the tile language's Ascend dialect. `docs/simd.md` describes it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from bevel.errors import MissingName
from bevel.frontends.tile.ascend.simd import arithmetic, conversions, crossing, memory, pointers, predicates
from bevel.frontends.tile.operations import keywords

_HOMES: dict[ModuleType, str] = {
    memory: "alloc_var alloc_local mem_bar vld vld2 vsts vst2 vsstb vgatherb vgather2 vscatter pld pst",
    pointers: "make_ubuf_ptr",
    predicates: "pset pge update_mask pand por pxor pnot psel ppack punpack pintlv pdintlv",
    arithmetic: "vlrelu vnot vmula vmadd vaxpy vaddc vsubc vaddcs vsubcs vmull vcmp vcmps vsel vdup vci",
    crossing: """vcadd vcmax vcmin vcgadd vcgmax vcgmin vcpadd vdupv vintlv vdintlv pair_get vpack vunpack vselr
        vsqz vusqz dhistv2 chistv2""",
    conversions: "vcvt",
}
_NAMES = {name: getattr(home, name) for home, names in _HOMES.items() for name in names.split()}
_NAMES = {name: keywords.checked(f"`T.simd.{name}`")(x) for name, x in (_NAMES | arithmetic.INSTRUCTIONS).items()}

__all__ = sorted(_NAMES)
__dir__ = __all__.copy


def __getattr__(name: str) -> Any:
    if name in _NAMES:
        return _NAMES[name]
    if name.startswith("__"):
        raise AttributeError(name)
    raise MissingName(*keywords.unknown("`T.simd`", "instruction", name, _NAMES, "unsupported-op").args)
