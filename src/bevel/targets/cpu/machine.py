"""The processor that code is made for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from bevel.errors import BevelError

CACHE_LINE = 64
_V2 = ("sse4.2", "popcnt")
_V3 = (*_V2, "avx2", "fma", "f16c", "bmi2")
_V4 = (*_V3, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: tuple[str, ...]
    absent: tuple[str, ...] = ()  # what the named model has but this machine, or its hypervisor, turns off

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return set(_V4) <= set(self.features)

    @property
    def has_float16_casts(self) -> bool:
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    def has_lane_masks(self, element_bytes: int) -> bool:
        return self.has_avx512 or ("avx2" in self.features and element_bytes >= 4)

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def streaming_bytes(self) -> int:
        """Zen 4 runs a 512-bit op as two halves anyway, and reads from its last cache a fifth faster by halves."""
        return 32 if self.name == "znver4" else self.vector_bytes

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def llvm_features(self) -> str:
        return ",".join([*(f"+{name}" for name in self.features), *(f"-{name}" for name in self.absent)])


@functools.cache
def cpu_named(arch: str) -> Cpu:
    from llvmlite import binding as llvm

    if arch == "native":
        has = sorted(llvm.get_host_cpu_features().items())
        present, absent = (tuple(name for name, on in has if on == wanted) for wanted in (True, False))
        return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), present, absent)
    if arch in _LEVELS:
        host = cpu_named("native")
        return Cpu(host.triple if host.is_x86 else "x86_64-linux-gnu", arch, _LEVELS[arch])
    if arch == "aarch64":
        return Cpu("aarch64-unknown-linux-gnu", "generic", ("neon",))
    raise BevelError("bad-setting", f"there is no CPU `{arch}`", hint=f"choose native, {', '.join(_LEVELS)} or aarch64")


def runs_here(cpu: Cpu) -> bool:
    host = cpu_named("native")
    return cpu.triple == host.triple and set(cpu.features) <= set(host.features)
