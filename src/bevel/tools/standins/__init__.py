"""Stand-ins that let a script written for a GPU run on the CPU. Each waits until the script imports its library."""

from __future__ import annotations

from bevel.driver.targets import uses_gpu
from bevel.frontends.triton.ascend_mode import MODE
from bevel.runtime.cards import stand_in_card
from bevel.tools.standins.importing import after_import


def install(target: str | None = None) -> None:
    """`target` is the one that the script is compiled for, if it runs on another."""
    from bevel.tools.standins import npu, nvml, tilelang, triton_api, triton_ascend

    if MODE.is_offered:  # they are installed already
        return
    tilelang.install()
    npu.install()
    triton_ascend.install(target)
    if not uses_gpu():
        stand_in_card()  # a bad name is refused before the script starts
        triton_api.install()
        nvml.install()
        after_import("torch", _install_for_torch)


def _install_for_torch() -> None:
    from bevel.tools.standins import (
        accumulation,
        autocast,
        compiling,
        cuda_api,
        generators,
        graphs,
        histograms,
        npu,
        operators,
        tensors,
    )

    tensors.install()
    cuda_api.install()
    graphs.install()
    npu.add_device()
    generators.install()
    autocast.install()
    accumulation.install()
    histograms.install()
    operators.install()
    after_import("torch.utils.checkpoint", generators.replay_in_checkpoints)
    after_import("torch._dynamo", compiling.install)
    after_import("triton.runtime.jit", lambda: tensors.step_aside("triton.runtime.jit:JITFunction", "run"))
    after_import(pypto := "bevel.frontends.pypto.binding", lambda: tensors.step_aside(f"{pypto}:", "_placed"))
