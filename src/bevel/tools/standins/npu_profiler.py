"""The shell of `torch_npu.profiler`. The code under it runs, and nothing is recorded."""

from __future__ import annotations

import enum
import warnings

from bevel.tools.standins.importing import lacking

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio "
    "L2Cache MemoryAccess",
)


class profile:
    def __init__(self, *args: object, **settings: object) -> None:
        message = "`torch_npu.profiler` records nothing under Bevel; BEVEL_PERFETTO=FILE writes an estimated timeline"
        warnings.warn(message, stacklevel=2)

    def __enter__(self) -> profile:
        return self

    def step(self, *args: object) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        return lacking("torch_npu.profiler.profile")(name)

    __exit__ = start = stop = export_chrome_trace = step


def _settings(*args: object, **kwargs: object) -> None:
    """Only `profile` would read them."""


schedule = tensorboard_trace_handler = _ExperimentalConfig = _settings
__getattr__ = lacking("torch_npu.profiler")
__path__: list[str] = []  # so that what is imported from below it is refused by name
