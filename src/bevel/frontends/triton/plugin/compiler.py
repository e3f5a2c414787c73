"""Triton's side of compilation: the hooks that its front end calls."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from triton.backends import compiler

from bevel.frontends.triton import internals
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.options import Options, check, is_host, parse


def takes_the_gpu() -> bool:
    """NVIDIA's own backend keeps the GPU, unless Bevel is asked for."""
    if os.environ.get("TRITON_DEFAULT_BACKEND") != "bevel":
        return False
    from bevel.driver.targets import uses_gpu

    return uses_gpu()


class BevelBackend(compiler.BaseBackend):  # type: ignore[misc]
    def __init__(self, target: Any) -> None:
        from bevel.frontends.triton import deferral, guarded_cache, promises

        super().__init__(target)
        guarded_cache.install()
        internals.identify_triton_quickly()
        promises.install()
        self.is_gpu = target.backend == "cuda" and not is_host(target)
        self.is_deferring = self.is_gpu and deferral.is_deferring.get()

    @property
    def binary_ext(self) -> str:
        """Asked to keep only binaries, Triton keeps two names of stage, and Inductor would launch a `cubin` itself."""
        from triton import knobs

        return "hsaco" if knobs.compilation.store_binary_only else "cubin" if self.is_gpu else "bevel"

    @staticmethod
    def supports_target(target: Any) -> bool:
        """Inductor makes up a target of its own for the CPU. It is Bevel's unless a real `cpu` backend is there."""
        from triton.backends import backends

        has_other = "cpu" in backends and backends["cpu"].compiler.supports_target(target)
        if target.backend == "cuda":
            return is_host(target) or takes_the_gpu()
        return bool(is_host(target) or (target.backend == "cpu" and not has_other))

    def hash(self) -> str:
        """Of all that decides what the stages put into Triton's cache."""
        from bevel.runtime.cache import own_digest

        disabled = os.environ.get("BEVEL_DISABLE_PASSES") if self.is_gpu else None
        parts = self.target.backend, self.target.arch, self.binary_ext, disabled, self.is_deferring, MODE.is_on and MODE
        return f"bevel-{own_digest().hex()}-{'-'.join(map(str, parts))}"

    def parse_options(self, options: dict[str, Any]) -> Options:
        return parse(options)

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any = None) -> None:
        from bevel.frontends.triton.stages import for_gpu, for_host

        check(options, language, self.is_gpu)
        last = self.binary_ext
        stages.update(for_gpu(last, self.target.arch, self.is_deferring) if self.is_gpu else for_host(last))

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def load_dialects(self, context: Any) -> None:
        """TTIR needs none beyond Triton's own."""

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        from bevel.frontends.triton.fp8e4b15 import convert

        return {"min_dot_size": lambda lhs, rhs: (1, 1, 1), "convert_custom_types": convert}

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton.language.extra.cuda import libdevice

        if MODE.is_on:
            from bevel.frontends.triton.ascend import libdevice
        return {"triton.language.extra.libdevice": libdevice}
