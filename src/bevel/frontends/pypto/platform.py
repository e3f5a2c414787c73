"""What `import pypto_pro.runtime.platform` gives."""

from __future__ import annotations

from typing import NamedTuple

from bevel.targets.ascend.machine import A950


class PlatformInfo(NamedTuple):
    soc_version: str = "DAV_3510"
    core_num: int = A950.cube_cores
    cube_core_num: int = A950.cube_cores
    vector_core_num: int = A950.vector_cores
    arch: str = "a5"


def get_platform_info() -> PlatformInfo:
    return PlatformInfo()
