"""The driver that Triton launches through, and the rules for when it is the active one."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from triton.backends import compiler, driver

from bevel.frontends.triton import internals
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.options import ARCH
from bevel.frontends.triton.plugin.compiler import takes_the_gpu


def _asked_for() -> str | None:
    return os.environ.get("TRITON_DEFAULT_BACKEND")  # Triton 3.6 ignores this, so Bevel reads it too


class BevelDriver(driver.DriverBase):  # type: ignore[misc]
    _asking_others = False

    def __init__(self) -> None:
        from bevel.frontends.triton import arrays, autotune, breakpoints, device, launcher

        self.utils, self.launcher_cls = device.Utilities(), launcher.TritonLauncher
        self._device, self._autotune = device, autotune
        self._target = compiler.GPUTarget("cpu", ARCH, 32)
        if takes_the_gpu():
            from bevel.frontends.triton import gpu_device

            gpu_device.take_over(self)
        internals.wrap_autotuner(autotune.prune, autotune.bench_if_kept)
        arrays.install()
        breakpoints.install()

    @classmethod
    def is_active(cls) -> bool:
        if name := _asked_for():
            return name == "bevel"
        if cls._asking_others:  # another plug-in that also waits for a machine with no driver
            return False
        from triton.backends import backends

        cls._asking_others = True
        try:
            return not any(other.driver.is_active() for other in backends.values() if other.driver is not cls)
        finally:
            cls._asking_others = False

    def get_current_target(self) -> Any:
        if MODE.uses_npu:
            return compiler.GPUTarget("npu", MODE.chip_name, 0)
        return (
            compiler.GPUTarget("cuda", self._device.card().capability, 32) if self._device.stands_in else self._target
        )

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: object) -> None:
        """There is only one."""

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        name = "npu:0" if MODE.uses_npu else "cuda:0" if self._device.stands_in else "cpu"
        return importlib.import_module("torch").device(name)

    def get_device_interface(self) -> Any:
        return self._device

    def get_benchmarker(self) -> Callable[..., Any]:
        return self._autotune.benchmark

    def get_empty_cache_for_benchmark(self) -> None:
        """A CPU's caches are part of what a user wants timed, so nothing is flushed."""

    def clear_cache(self, cache: None) -> None:
        """See `get_empty_cache_for_benchmark`."""

    def map_python_to_cpp_type(self, ty: str) -> str:
        if ty.startswith("*"):
            return "void*"
        if ty[0] in "iu":
            return f"{'u' * (ty[0] == 'u')}int{max(int(ty[1:]), 8)}_t"
        return "double"


def _answer_to_cpu() -> None:
    """`torch.compile` looks for a backend under the name `cpu`, and activates its driver. Triton must not pick it."""

    class Alias(BevelDriver):
        @classmethod
        def is_active(cls) -> bool:
            return False

        @staticmethod
        def supports_target(target: Any) -> bool:
            return False

    internals.add_backend("cpu", Alias)


if _asked_for() in (None, "", "bevel"):
    _answer_to_cpu()
if _asked_for() == "bevel":
    internals.silence_vendors(BevelDriver, lambda: _asked_for() == "bevel", takes_the_gpu)
