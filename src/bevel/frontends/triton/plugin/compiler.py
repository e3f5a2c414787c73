"""Triton's side of compilation: run its front end and keep the TTIR. Bevel compiles that at the first launch."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from types import ModuleType
from typing import Any

from triton.backends import compiler

ARCH = "bevel"
_FORMAT = "bevel-ttir-2"  # change this when the stages or the hooks below change what Triton caches


def takes_the_gpu() -> bool:
    """NVIDIA's own backend keeps the GPU, unless Bevel is asked for."""
    if os.environ.get("TRITON_DEFAULT_BACKEND") != "bevel":
        return False
    from bevel.driver.targets import uses_gpu

    return uses_gpu()


@dataclasses.dataclass(frozen=True)
class Options:
    """Triton refuses a launch keyword that has no field here. Most mean nothing off a GPU."""

    debug: bool = False
    sanitize_overflow: bool = True
    enable_fp_fusion: bool = True
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    warp_size: int = 32
    maxnreg: int | None = None
    min_shared_mem: int | None = None
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    ptx_version: int | None = None
    ptx_options: str | None = None
    ir_override: str | None = None
    extern_libs: Any = None
    enable_reflect_ftz: bool = True
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    sched4reg: bool = False
    clc: bool = False
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16", "fp8e4b15")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple[str, ...] = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0
    backend_name: str = "cpu"
    arch: str = ARCH

    def hash(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


class BevelBackend(compiler.BaseBackend):  # type: ignore[misc]
    binary_ext = "bevel"

    def __init__(self, target: Any) -> None:
        from bevel.frontends.triton import guarded_cache

        super().__init__(target)
        guarded_cache.install()

    @staticmethod
    def supports_target(target: Any) -> bool:
        """Inductor makes up a target of its own for the CPU. It is Bevel's unless a real `cpu` backend is there."""
        from triton.backends import backends

        has_rival = "cpu" in backends and backends["cpu"].compiler.supports_target(target)
        if target.backend == "cuda":
            return takes_the_gpu()
        return bool(target.arch == ARCH or (target.backend == "cpu" and not has_rival))

    def hash(self) -> str:
        return _FORMAT

    def parse_options(self, options: dict[str, Any]) -> Options:
        chosen = {name: options[name] for name in Options.__dataclass_fields__ if options.get(name) is not None}
        # Without `debug` Triton drops the overflow checks, but not the arithmetic that feeds them.
        chosen["sanitize_overflow"] = bool(chosen.get("debug") and chosen.get("sanitize_overflow", True))
        return Options(**chosen)

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any = None) -> None:
        from bevel.frontends.triton import launcher

        stages["ttir"] = lambda module, metadata: module
        stages[self.binary_ext] = launcher.seal

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def load_dialects(self, context: Any) -> None:
        """TTIR needs none beyond Triton's own."""

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        from bevel.frontends.triton.fp8e4b15 import convert

        return {"min_dot_size": lambda lhs, rhs: (1, 1, 1), "convert_custom_types": convert}

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton.language.extra.cuda import libdevice

        return {"triton.language.extra.libdevice": libdevice}
