"""Runs as a child of `bevel run` or `bevel check` starts. It loads Bevel only once the child turns to kernels."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_LIBRARIES = ("torch", "triton", "tilelang", "torch_npu", "pypto_pro", "pynvml")


def _join() -> None:
    importlib.import_module("bevel.tools.check.joining").join_parent()


class _Trigger:
    def find_spec(self, name: str, *search: object) -> importlib.machinery.ModuleSpec | None:
        if name != "bevel" and name not in _LIBRARIES:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # the old list is being walked
        if (bevel := importlib.util.find_spec("bevel")) is None or bevel.loader is None:  # another environment's Python
            return None
        if name != "bevel":
            _join()
            return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
        execute = bevel.loader.exec_module

        def execute_then_join(module: ModuleType) -> None:
            execute(module)
            _join()

        bevel.loader.exec_module = execute_then_join  # type: ignore[method-assign]
        return bevel


def _is_the_command() -> bool:
    """It sets itself up, once it has read its options."""
    words = sys.orig_argv[1:3]
    return words == ["-m", "bevel"] or any(os.path.basename(word) == "bevel" for word in words[:1])


if os.environ.get("BEVEL_PARENT") and not _is_the_command():
    sys.meta_path.insert(0, _Trigger())
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):  # the one that this has hidden
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
