"""`import pypto_pro` and `import torch_npu` give Bevel's own. `torch.npu` is the stand-in for `torch.cuda`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from bevel.driver.targets import uses_gpu
from bevel.errors import MissingName, calling_line
from bevel.frontends.triton.ascend_mode import MODE
from bevel.tools.standins.importing import Contents, MissingModule, Namespace, StandInFinder, lacking
from bevel.tools.standins.triton_ascend import use_npu

_LANGUAGE = "bevel.frontends.pypto.language"
_WITHDRAWN_METHODS = "npu_format_cast npu_format_cast_ npu_dtype_cast npu_dtype_cast_ npu_confusion_transpose"


def _do_nothing(*args: object, **kwargs: object) -> None:
    """It sets up the vendor's runtime, or chooses how its operators are compiled."""


def _is_available() -> bool:
    """An installed library that looks for an NPU first would leave its Triton kernels for the vendor's operators."""
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(sys._getframe(1).f_code.co_filename).parts)
    return MODE.uses_npu or not is_library


def _mixed_precision() -> dict[str, Any]:
    import torch

    def autocast(enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> Any:
        return torch.amp.autocast("cuda", dtype, enabled, cache_enabled)

    custom = {x: functools.partial(getattr(torch.amp, x), device_type="cuda") for x in ("custom_fwd", "custom_bwd")}
    return {"autocast": autocast, "GradScaler": functools.partial(torch.amp.GradScaler, "cuda"), **custom}


def _with_stand_ins(namespace: Any) -> type:
    """`torch.ops.npu` has what a script registers there, and else the operators of `torch_npu`."""

    def operator(self: Any, name: str) -> Any:
        from bevel.tools.standins.npu_operators import MEMBERS

        try:
            return namespace.__getattr__(self, name)
        except AttributeError:
            return MEMBERS.get(name) or lacking("torch.ops.npu")(name)

    return type(namespace.__name__, (namespace,), {"__getattr__": operator})


def _refuse_method(name: str, tensor: Any) -> Any:
    message = f"`torch_npu` has withdrawn `Tensor.{name}`"
    raise MissingName("unsupported-op", message, calling_line(), f"it asks for `torch_npu.{name}` instead")


def add_device() -> None:
    """Beside an NPU, PyTorch loads `torch_npu` by itself, so a program need not import it."""
    import torch

    def to_npu(tensor: Any, device: object = None, non_blocking: bool = False, **options: object) -> Any:
        return tensor.to("npu", **options)

    def forward(name: str) -> Any:
        return getattr(torch.cuda, name) if hasattr(torch.cuda, name) and name[0] != "_" else lacking("torch.npu")(name)

    def properties(device: object = None) -> Namespace:
        cube, vector = MODE.cores.values()
        own = {"name": MODE.chip_name, "cube_core_num": cube, "vector_core_num": vector}
        return Namespace("torch.npu.get_device_properties()", **vars(torch.cuda.get_device_properties()) | own)

    npu = torch.npu = sys.modules["torch.npu"] = ModuleType("torch.npu")
    vars(npu).update(
        __getattr__=forward,
        __path__=[],
        is_available=_is_available,
        get_device_name=lambda device=None: MODE.chip_name,
        get_device_properties=properties,
        get_soc_version=lambda: 260 if MODE.is_950 else 220,
        set_compile_mode=_do_nothing,
        set_option=_do_nothing,
        set_op_timeout_ms=_do_nothing,
        utils=npu,
        amp=Namespace("torch.npu.amp", **_mixed_precision()),
        config=Namespace("torch.npu.config", allow_internal_format=False),
        matmul=Namespace("torch.npu.matmul", allow_hf32=False),
        conv=Namespace("torch.npu.conv", allow_hf32=False),
        ExternalEvent=torch.cuda.Event,
        NPUGraph=torch.cuda.CUDAGraph,
    )
    torch.ops.npu.__class__ = _with_stand_ins(type(torch.ops.npu))
    torch.Tensor.npu = torch.nn.Module.npu = to_npu
    for name in _WITHDRAWN_METHODS.split():
        setattr(torch.Tensor, name, property(functools.partial(_refuse_method, name)))
    torch.Tensor.is_npu = property(lambda tensor: tensor.is_cuda and MODE.uses_npu)


def _pypto() -> dict[str, Any]:
    return {"language": importlib.import_module(_LANGUAGE), "__getattr__": lacking("pypto_pro")}


def _beside_a_gpu(module: str) -> MissingModule:
    hint = "name a target that runs on the CPU, such as `--target ascend-950`"
    return MissingModule("unsupported-op", f"`{module}` has no stand-in beside a real GPU", calling_line(), hint)


def _torch_npu() -> dict[str, Any]:
    if uses_gpu():
        raise _beside_a_gpu("torch_npu")
    import torch

    from bevel.tools.standins import npu_operators

    use_npu()
    profiler = importlib.import_module("bevel.tools.standins.npu_profiler")
    sys.modules.update({"torch_npu.npu": torch.npu, "torch_npu.profiler": profiler})
    private = Namespace("torch_npu._C", _NPUTaskGroupHandle=object)  # which libraries name in annotations
    return {
        **npu_operators.MEMBERS,
        "_C": private,
        "npu": torch.npu,
        "profiler": profiler,
        "__getattr__": lacking("torch_npu"),
    }


def _part_of_device() -> dict[str, Any]:
    if "torch.npu" not in sys.modules:
        raise _beside_a_gpu("torch.npu")
    return {"__getattr__": functools.partial(getattr, sys.modules["torch.npu"])}


def _transfer() -> dict[str, Any]:
    """From here on, `cuda` is another name for the NPU."""
    from bevel.tools.standins.marks import names_gpu

    names_gpu("npu")
    return {}


def _empty(name: str) -> Callable[[], dict[str, Any]]:
    return lambda: {"__getattr__": lacking(name)}


_CONTENTS: Contents = {
    "torch_npu": _torch_npu,
    **{f"{x}.npu.amp": _mixed_precision for x in ("torch", "torch_npu")},
    **{f"{x}.npu.{y}": _part_of_device for x in ("torch", "torch_npu") for y in ("utils", "memory", "random")},
    "torch.npu": _part_of_device,  # `add_device` makes it. This entry refuses the other modules in it.
    # Importing `_inductor` makes Inductor use the NPU. Here that is so already.
    **{x: _empty(x) for x in ("torch_npu._inductor", "torch_npu.contrib")},
    "torch_npu.contrib.transfer_to_npu": _transfer,
    "pypto_pro": _pypto,
    "pypto_pro.language": _LANGUAGE,
    "pypto_pro.runtime": _empty("pypto_pro.runtime"),
    "pypto_pro.runtime.tilingkey": "bevel.frontends.pypto.tiling_keys",
    "pypto_pro.runtime.platform": "bevel.frontends.pypto.platform",
    # Its options are for its other language, whose kernels Bevel does not take.
    "pypto": lambda: {"options": lambda **options: lambda function: function, "__getattr__": lacking("pypto")},
}


def install() -> None:
    sys.meta_path.insert(0, StandInFinder(_CONTENTS, hides=["torch_npu", "torch.npu"]))
