"""PyPTO's enums."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from bevel.errors import BevelError, calling_line


class _Members(enum.EnumType):
    def __getattr__(cls, name: str) -> Any:
        members = vars(cls).get("_member_map_", {})
        if name in members:
            return members[name]
        if name.startswith("_") or not vars(cls).get("is_complete"):  # `enum` probes a class as it builds it
            raise AttributeError(name)
        hint = f"choose from {', '.join(members)}"
        raise BevelError("bad-argument", f"`{cls.__name__}` has no `{name}`", calling_line(), hint)


if TYPE_CHECKING:  # mypy knows the functional form only of `Enum` itself
    from enum import Enum as Choice
else:

    class Choice(enum.Enum, metaclass=_Members):
        """Members count from 0. Asking for one that does not exist is a BevelError."""

        _generate_next_value_ = staticmethod(lambda name, start, count, last_values: count)


MemorySpace = Choice("MemorySpace", "DDR Vec Mat Left Right Scaling Acc Bias ScaleLeft ScaleRight")
PipeType = Choice("PipeType", "MTE1 MTE2 MTE3 M V S FIX ALL")
TensorLayout = Choice("TensorLayout", "ND DN NZ ZN NN ZZ")
TilePad = Choice("TilePad", "null zero max min")
AtomicType = Choice("AtomicType", "AtomicNone AtomicAdd")
SaturationFlagMode = Choice("SaturationFlagMode", "FLOAT FLOAT8 INT CAST")
ReluPreMode = Choice("ReluPreMode", "NormalRelu")
STPhase = Choice("STPhase", "Unspecified Partial Final")
AccPhase = Choice("AccPhase", "Unspecified Partial Final")
AccToVecMode = Choice("AccToVecMode", "SingleModeVec0 SingleModeVec1 DualModeSplitM DualModeSplitN")
RoundMode = Choice("RoundMode", "CAST_NONE CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD")
QuantMode = Choice("QuantMode", "SYM ASYM")
FillPadMode = Choice("FillPadMode", "NORMAL EXPAND INPLACE")
CrossCoreSyncMode = Choice("CrossCoreSyncMode", "INTER_BLOCK INTER_SUBBLOCK INTRA_BLOCK UNICAST_BLOCK")
SyncCoreType = Choice("SyncCoreType", "AIV_ONLY AIC_ONLY MIX")
SyncAllMode = Choice("SyncAllMode", "HARD SOFT")
CacheLine = Choice("CacheLine", "SINGLE_CACHE_LINE ENTIRE_DATA_CACHE")
DcciDst = Choice("DcciDst", "AUTO CACHELINE_OUT CACHELINE_UB CACHELINE_ALL CACHELINE_ATOMIC")
MaskPattern = Choice("MaskPattern", "ALL ALLF VL1 VL2 VL3 VL4 VL8 VL16 VL32 VL64 VL128 H Q M3 M4")
MergeMode = Choice("MergeMode", "ZEROING MERGING")
ReduceMode = Choice("ReduceMode", "SUM MAX MIN")
CompareMode = Choice("CompareMode", "EQ NE LT GT LE GE")
DuplicatePos = Choice("DuplicatePos", "LOWEST HIGHEST")
CastLayout = Choice("CastLayout", "ZERO ONE TWO THREE")
VFRoundMode = Choice("VFRoundMode", "CAST_RINT CAST_ROUND CAST_FLOOR CAST_CEIL CAST_TRUNC CAST_ODD CAST_HYBRID")
SaturateMode = Choice("SaturateMode", "OFF ON")
BinType = Choice("BinType", "BIN0 BIN1")
HistType = Choice("HistType", "ACCUMULATE FREQUENCY")
SqueezeMode = Choice("SqueezeMode", "STORE_REG NO_STORE_REG")
PackPart = Choice("PackPart", "LOWER UPPER")
MaskWidth = Choice("MaskWidth", "B32 B16")
IndexOrder = Choice("IndexOrder", "INCREASE_ORDER DECREASE_ORDER")
DataCopyMode = Choice("DataCopyMode", "NORM DATA_BLOCK_COPY DATA_BLOCK_LOAD")
MemBarMode = Choice(
    "MemBarMode", "VST_VLD VLD_VST VST_VST VST_LD VST_ST VLD_ST ST_VLD ST_VST LD_VST VV_ALL VS_ALL SV_ALL"
)
LoadDist = Choice(
    "LoadDist",
    """NORM BLK UNPK4 BRC BRC_B8 BRC_B16 BRC_B32 US US_B8 US_B16 DS DS_B8 DS_B16 UNPK UNPK_B8 UNPK_B16 UNPK_B32 E2B
    E2B_B16 E2B_B32 DINTLV DINTLV_B8 DINTLV_B16 DINTLV_B32""",
)
StoreDist = Choice(
    "StoreDist",
    """NORM NORM_B8 NORM_B16 NORM_B32 FIRST_ELEMENT FIRST_ELEMENT_B8 FIRST_ELEMENT_B16 FIRST_ELEMENT_B32 PACK
    PACK_B16 PACK_B32 PACK_B64 PACK4 PACK4_B32 INTLV INTLV_B8 INTLV_B16 INTLV_B32""",
)

ENUMS = {kind.__name__: kind for kind in Choice.__subclasses__()}
for _kind in ENUMS.values():
    setattr(_kind, "is_complete", True)  # noqa: B010
