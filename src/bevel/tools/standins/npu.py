"""`import pypto_pro` and `import torch_npu` give Bevel's own. `torch.npu` is the stand-in for `torch.cuda`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from bevel.driver.targets import uses_gpu
from bevel.errors import calling_line
from bevel.frontends.triton.ascend_mode import MODE
from bevel.tools.standins.importing import Contents, MissingModule, StandInFinder, lacking
from bevel.tools.standins.triton_ascend import use_npu

_LANGUAGE = "bevel.frontends.pypto.language"


def _do_nothing(*args: object, **kwargs: object) -> None:
    """It sets up the vendor's runtime, or chooses how its operators are compiled."""


def _is_available() -> bool:
    """An installed library that looks for an NPU first would leave its Triton kernels for the vendor's operators."""
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(sys._getframe(1).f_code.co_filename).parts)
    return MODE.uses_npu or not is_library


def add_device() -> None:
    """Beside an NPU, PyTorch loads `torch_npu` by itself, so a program need not import it."""
    import torch

    def to_npu(tensor: Any, *args: object, **kwargs: object) -> Any:
        return tensor.to("npu")

    def forward(name: str) -> Any:
        return getattr(torch.cuda, name) if hasattr(torch.cuda, name) and name[0] != "_" else lacking("torch.npu")(name)

    def properties(device: object = None) -> SimpleNamespace:
        cube, vector = MODE.cores.values()
        own = {"name": MODE.chip_name, "cube_core_num": cube, "vector_core_num": vector}
        return SimpleNamespace(**vars(torch.cuda.get_device_properties()) | own)

    npu = torch.npu = sys.modules["torch.npu"] = ModuleType("torch.npu")
    casting = ("autocast", "custom_fwd", "custom_bwd")
    vars(npu).update(
        __getattr__=forward,
        is_available=_is_available,
        get_device_name=lambda device=None: MODE.chip_name,
        get_device_properties=properties,
        get_soc_version=lambda: 260 if MODE.is_950 else 220,
        set_compile_mode=_do_nothing,
        set_option=_do_nothing,
        set_op_timeout_ms=_do_nothing,
        utils=npu,
        amp=SimpleNamespace(**{x: functools.partial(getattr(torch.amp, x), device_type="cuda") for x in casting}),
        config=SimpleNamespace(allow_internal_format=False),
        matmul=SimpleNamespace(allow_hf32=False),
        conv=SimpleNamespace(allow_hf32=False),
        ExternalEvent=torch.cuda.Event,
        NPUGraph=torch.cuda.CUDAGraph,
    )
    torch.Tensor.npu = torch.nn.Module.npu = to_npu
    torch.Tensor.is_npu = property(lambda tensor: tensor.is_cuda)


def _pypto() -> dict[str, Any]:
    return {"language": importlib.import_module(_LANGUAGE), "__getattr__": lacking("pypto_pro")}


def _torch_npu() -> dict[str, Any]:
    if uses_gpu():
        hint = "name a target that runs on the CPU, such as `--target ascend-950`"
        raise MissingModule("unsupported-op", "`torch_npu` has no stand-in beside a real GPU", calling_line(), hint)
    import torch

    from bevel.tools.standins import npu_operators

    use_npu()
    profiler = importlib.import_module("bevel.tools.standins.npu_profiler")
    sys.modules.update({"torch_npu.npu": torch.npu, "torch_npu.profiler": profiler})
    private = SimpleNamespace(_NPUTaskGroupHandle=object)  # libraries name it in annotations, though only graphs use it
    return {
        **npu_operators.MEMBERS,
        "_C": private,
        "npu": torch.npu,
        "profiler": profiler,
        "__getattr__": lacking("torch_npu"),
    }


def _empty(name: str) -> Callable[[], dict[str, Any]]:
    return lambda: {"__getattr__": lacking(name)}


_CONTENTS: Contents = {
    "torch_npu": _torch_npu,
    # Importing these makes Inductor, and code that names `cuda`, use the NPU. Here that is so already.
    **{x: _empty(x) for x in ("torch_npu._inductor", "torch_npu.contrib", "torch_npu.contrib.transfer_to_npu")},
    "pypto_pro": _pypto,
    "pypto_pro.language": _LANGUAGE,
    "pypto_pro.runtime": _empty("pypto_pro.runtime"),
    "pypto_pro.runtime.tilingkey": "bevel.frontends.pypto.tiling_keys",
    "pypto_pro.runtime.platform": "bevel.frontends.pypto.platform",
    # Its options are for its other language, whose kernels Bevel does not take.
    "pypto": lambda: {"options": lambda **options: lambda function: function, "__getattr__": lacking("pypto")},
}


def install() -> None:
    sys.meta_path.insert(0, StandInFinder(_CONTENTS, hides=["torch_npu"]))
