"""Stand-ins that let a script written for a GPU run on the CPU. Each waits until the script imports its library."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from bevel.driver.targets import uses_gpu


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                self.action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    if sys.modules.get(name) is not None:  # None there marks a module that must not be imported
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


@functools.cache
def install() -> None:
    from bevel.tools.standins import npu, tilelang

    tilelang.install()
    npu.install()
    if not uses_gpu():
        after_import("torch", _install_for_torch)


def _install_for_torch() -> None:
    from bevel.tools.standins import cuda_api, generators, operators, products, tensors

    tensors.install()
    cuda_api.install()
    generators.install()
    operators.install()
    products.install()
    after_import("torch._dynamo.output_graph", tensors.follow_compiled_graphs)
    after_import("triton.testing", cuda_api.time_without_graphs)
    after_import("triton.runtime.jit", tensors.step_aside_for_triton)
