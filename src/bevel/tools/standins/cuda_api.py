"""`torch.cuda` for a device that is really the CPU. It poses as an Ada card: more would invite Hopper-only code."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from bevel.errors import BevelError, calling_line
from bevel.frontends.triton import device as triton_device
from bevel.frontends.triton.device import SHARED_MEMORY
from bevel.runtime.threads import thread_count
from bevel.tools.standins.internals import asked_by_torch, wrap
from bevel.tools.standins.marks import GPU

_NAME, _CAPABILITY = "Bevel CPU", (8, 9)


class Event(triton_device.Event):
    __class__ = torch.cuda.Event  # for `isinstance`


class Stream:
    """Work is done by the time it is queued, so there is never anything to wait for."""

    __class__ = torch.cuda.Stream
    cuda_stream, npu_stream, stream_id, device, device_index = 0, 0, 0, GPU, 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Stream:
        return self

    def synchronize(self, *args: object) -> None:
        pass

    __exit__ = wait_stream = wait_event = synchronize

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _properties(device: object = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        multi_processor_count=thread_count(),
        total_memory=_memory(),
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65_536,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=SHARED_MEMORY,
        shared_memory_per_multiprocessor=SHARED_MEMORY + 1024,
        L2_cache_size=1 << 20,
        is_integrated=False,
        gcnArchName=_NAME,
    )


def _refuse_graph(*args: object, **kwargs: object) -> None:
    hint = "call the kernels directly: a launch on the CPU has no queue for a graph to save"
    raise BevelError("unsupported-op", "a CUDA graph cannot be captured on the CPU", calling_line(), hint)


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


_NO_OPS = """init synchronize set_device set_device_index set_stream empty_cache ipc_collect reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction"""
_COUNTERS = """current_device current_device_index memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved"""
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_NO_OPS.split(), _always(None)),
    **dict.fromkeys(_COUNTERS.split(), _always(0)),
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _always(True)),
    **dict.fromkeys(("current_stream", "default_stream"), _always(Stream())),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (_memory(), _memory())),
    **dict.fromkeys(("stream", "device_index"), lambda which: contextlib.nullcontext()),
    "current_accelerator": _always(torch.device("cuda")),
    "memory_stats": lambda device=None: collections.defaultdict(int),
    "memory_summary": _always(""),
    "is_current_stream_capturing": _always(False),
    "device_count": _always(1),
    "get_device_name": _always(_NAME),
    "get_device_capability": _always(_CAPABILITY),
    "get_device_properties": _properties,
}


def _for_scripts(stand_in: Callable[..., object], real: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """PyTorch keeps calling the real function."""
    return (real if asked_by_torch() else stand_in)(*args, **kwargs)


def install() -> None:
    for module in (torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)):
        for name, stand_in in _FUNCTIONS.items():
            if hasattr(module, name):
                wrap(module, name, functools.partial(_for_scripts, stand_in))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _always(None))
    for name in ("device", "device_of"):
        setattr(torch.cuda, name, type(name, (Stream,), {}))
    # `torch._dynamo` insists that these derive from PyTorch's own classes, so only their instances are ours.
    for real, fake in ((torch.cuda.Stream, Stream), (torch.cuda.Event, Event)):
        real.__new__ = staticmethod(lambda cls, *args, fake=fake, **kwargs: fake())
    torch.cuda.CUDAGraph.__new__ = staticmethod(_refuse_graph)


def time_without_graphs() -> None:
    testing: Any = sys.modules["triton.testing"]
    testing.do_bench_cudagraph = lambda fn, rep=20, *args, **kwargs: testing.do_bench(fn, 0, rep, *args, **kwargs)
