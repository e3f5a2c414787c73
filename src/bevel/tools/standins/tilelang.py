"""`import tilelang` gives Bevel's tile language, under the module names that TileLang programs use."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

import bevel
from bevel.tools.standins.importing import Contents, StandInFinder, lacking

_VERSION = "0.1.16"  # the release whose spellings these are
_TILE = "bevel.frontends.tile.calling"


def _from(module: str, names: str) -> dict[str, Any]:
    loaded = importlib.import_module(module)
    return {name: getattr(loaded, name) for name in names.split()}


def _math() -> dict[str, Any]:
    return {"cdiv": lambda a, b: -(-a // b), "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length()}


def _layouts() -> dict[str, Any]:
    from bevel.frontends.tile.operations import layouts

    return _from("bevel.language", "Layout Fragment") | {name: layouts.maker(name) for name in layouts.MAKERS}


def _tensor_utilities() -> dict[str, Any]:
    from bevel.frontends.tile.calling import profiler
    from bevel.frontends.tile.operations import options
    from bevel.frontends.tile.values import scalars

    return {
        "TensorSupplyType": options.TensorSupplyType,
        "torch_assert_close": profiler.assert_close,
        "map_torch_type": lambda type: scalars.dtype(type).as_torch(),
    }


def _device_utilities() -> dict[str, Any]:
    cuda = importlib.import_module("torch").cuda

    def get_max_dynamic_shared_memory(device: Any = None) -> int:
        return int(cuda.get_device_properties(device).shared_memory_per_block_optin)

    return {
        "get_current_device": cuda.current_device,
        "get_max_dynamic_shared_memory": get_max_dynamic_shared_memory,
        "device_synchronize": cuda.synchronize,
    }


def _testing() -> dict[str, Any]:
    def main() -> None:
        sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))

    def set_random_seed(seed: int = 42) -> None:
        for module, function in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
            getattr(importlib.import_module(module), function)(seed)

    def requirement(name: str) -> Any:
        """A test that asks for CUDA or Ascend runs; one that asks for another vendor is skipped."""
        if not name.startswith("requires_"):
            return lacking("tilelang.testing")(name)
        is_met = name.startswith(("requires_cuda", "requires_ascend", "requires_llvm", "requires_package"))
        mark = importlib.import_module("pytest").mark.skipif(not is_met, reason=f"Bevel does not meet `{name}`")
        return lambda *args, **kwargs: mark(args[0]) if args and callable(args[0]) else mark

    own = {"main": main, "set_random_seed": set_random_seed, "ascend_backend_compiled": lambda: True}
    return {**_tensor_utilities(), **own, "__getattr__": requirement}


def _of_tvm(owner: str, names: str) -> dict[str, Any]:
    """Programs import these beside their kernels, so each is refused only when it is called."""
    from bevel.frontends.tile.ascend.refusals import Refused

    hint = "Bevel has an IR of its own: see `bevel trace`, and a kernel's `get_kernel_source()`"
    return {name: Refused(f"{owner}.{name}", hint, "Bevel's stand-in for TileLang") for name in names.split()}


def _tvm() -> dict[str, Any]:
    from bevel.frontends.tile.values.registers import or_register_type
    from bevel.frontends.tile.values.scalars import dtype

    refused = _of_tvm("tvm", "tirx tir ir arith target transform IRModule")
    return {**refused, "DataType": lambda name: dtype(or_register_type(name))}


def _package() -> dict[str, Any]:
    def submodule(name: str) -> Any:
        is_offered = f"tilelang.{name}" in _CONTENTS
        return importlib.import_module(f"tilelang.{name}") if is_offered else lacking("tilelang")(name)

    if "tvm" not in sys.modules and importlib.util.find_spec("tvm") is None:  # TileLang brings its own
        sys.meta_path.insert(0, StandInFinder({"tvm": _tvm}, hides={"tvm"}))
    return {
        **_of_tvm("tilelang", "lower"),
        "__file__": bevel.__file__,
        **_from("bevel", "jit compile autotune lower_trace PassConfigKey TensorSupplyType"),
        **_from(f"{_TILE}.jit", "par_compile JITKernel"),
        **_from(f"{_TILE}.profiler", "Profiler"),
        **_from("bevel.language", "Layout Fragment"),
        **_math(),
        "set_log_level": lambda level: None,
        "__version__": _VERSION,
        "__getattr__": submodule,
    }


_CONTENTS: Contents = {
    "tilelang": _package,
    "tilelang.language": "bevel.language",
    "tilelang.cuda": dict,
    "tilelang.cuda.language": "bevel.language",
    "tilelang.ascend": lambda: {"language": importlib.import_module("bevel.ascend.language")},
    "tilelang.ascend.language.simd": "bevel.ascend.simd",
    "tilelang.tvm": _tvm,
    "tilelang.engine": dict,
    "tilelang.engine.lower": lambda: _of_tvm("tilelang", "lower"),
    "tilelang.ascend.language": "bevel.ascend.language",
    "tilelang.cpu": dict,
    "tilelang.cpu.language": "bevel.language",
    "tilelang.autotuner": lambda: _from(f"{_TILE}.autotune", "autotune AutoTuner set_autotune_inputs"),
    "tilelang.profiler": lambda: _from(f"{_TILE}.profiler", "Profiler do_bench") | _tensor_utilities(),
    "tilelang.transform": lambda: _from("bevel", "PassConfigKey"),
    "tilelang.layout": _layouts,
    "tilelang.intrinsics": _layouts,
    "tilelang.math": _math,
    "tilelang.utils": _tensor_utilities,
    "tilelang.utils.tensor": _tensor_utilities,
    "tilelang.utils.device": _device_utilities,
    "tilelang.testing": _testing,
}


def install() -> None:
    sys.meta_path.insert(0, StandInFinder(_CONTENTS, f"Bevel {bevel.__version__} stands in for TileLang"))
