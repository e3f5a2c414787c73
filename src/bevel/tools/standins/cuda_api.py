"""`torch.cuda` and `torch.accelerator`, for a card that is really the CPU."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from bevel.frontends.triton import device as triton_device
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.device import NAME, UUID, card, memory_bytes
from bevel.runtime.threads import thread_count
from bevel.tools.standins import capture, internals
from bevel.tools.standins.internals import asked_by_torch, wrap
from bevel.tools.standins.marks import GPU, names_gpu


def _synchronize(*args: object, **kwargs: object) -> None:
    capture.refuse("`synchronize`")


def _is_capturing(*args: object) -> bool:
    return capture.state.recorder is not None


class Event(triton_device.Event):
    __class__ = torch.cuda.Event  # for `isinstance`
    cuda_event, device, synchronize = 0, GPU, _synchronize


class Stream:
    """Work is done by the time it is queued, so there is nothing to wait for, and all streams have one handle."""

    __class__ = torch.cuda.Stream
    cuda_stream, npu_stream, native_handle, stream_id, priority, device, device_index = 0, 0, 0, 0, 0, GPU, 0
    synchronize, is_capturing = _synchronize, _is_capturing

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Stream:
        _streams.entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _streams.entered.pop()

    def wait_stream(self, other: object) -> None:
        pass

    wait_event = wait_stream

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event


_DEFAULT_STREAM = Stream()


class _Streams(threading.local):
    def __init__(self) -> None:
        self.entered = [_DEFAULT_STREAM]


_streams = _Streams()


def _set_stream(stream: Stream | None) -> None:
    _streams.entered[-1] = stream or _streams.entered[-1]


class _SameDevice(contextlib.nullcontext[None]):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()


def _properties(device: object = None) -> SimpleNamespace:
    major, minor = divmod(card().capability, 10)
    return SimpleNamespace(
        name=NAME,
        uuid=UUID,
        major=major,
        minor=minor,
        multi_processor_count=thread_count(),
        total_memory=memory_bytes(),
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=card().resident_threads,
        regs_per_multiprocessor=65_536,
        shared_memory_per_block=49_152,
        shared_memory_per_block_optin=card().shared_bytes(),
        shared_memory_per_multiprocessor=card().shared_bytes() + 1024,
        L2_cache_size=1 << 20,
        is_integrated=False,
        gcnArchName=NAME,
    )


def _always(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


_NO_OPS = """init _sleep set_device set_device_index empty_cache empty_host_cache ipc_collect reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction"""
_COUNTERS = """current_device current_device_index memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved"""
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_NO_OPS.split(), _always(None)),
    **dict.fromkeys(_COUNTERS.split(), _always(0)),
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported", "_is_compiled"), _always(True)),
    **dict.fromkeys(("device_count", "_device_count_nvml"), _always(1)),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (memory_bytes(), memory_bytes())),
    "synchronize": _synchronize,
    "default_stream": _always(_DEFAULT_STREAM),
    "current_stream": lambda device=None: _streams.entered[-1],
    "set_stream": _set_stream,
    "stream": lambda stream: stream or contextlib.nullcontext(),
    "device_index": _SameDevice,
    "current_accelerator": _always(torch.device("cuda")),
    "memory_stats": lambda device=None: collections.defaultdict(int),
    "memory_summary": _always(""),
    "is_current_stream_capturing": _is_capturing,
    "get_device_name": _always(NAME),
    "get_device_capability": lambda device=None: divmod(card().capability, 10),
    "get_arch_list": lambda: [str(card())],
    "get_device_properties": _properties,
}


def _for_scripts(stand_in: Callable[..., object], real: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """PyTorch keeps calling the real function."""
    return (real if asked_by_torch() else stand_in)(*args, **kwargs)


def _by_default_on_gpu(stand_in: Callable[[], object], real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a function whose first argument is a device, or None for the accelerator."""
    device = args[0] if args else kwargs.get("device")
    is_ours = not asked_by_torch() and (device is None or names_gpu(device))
    return stand_in() if is_ours else real(*args, **kwargs)


def install() -> None:
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
        for name, stand_in in _FUNCTIONS.items():
            if hasattr(module, name):
                wrap(module, name, functools.partial(_for_scripts, stand_in))
    wrap(
        torch,
        "get_device_module",
        functools.partial(_by_default_on_gpu, lambda: torch.npu if MODE.uses_npu else torch.cuda),
    )
    internals.add_private("_cuda_getCurrentRawStream", _always(Stream.cuda_stream))
    internals.add_private("_host_emptyCache", _always(None))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _always(None))
    for name in ("device", "device_of"):
        setattr(torch.cuda, name, type(name, (_SameDevice,), {}))
    # `torch._dynamo` insists that these derive from PyTorch's own classes, so only their instances are ours.
    for real, fake in ((torch.cuda.Stream, Stream), (torch.cuda.Event, Event)):
        real.__new__ = staticmethod(lambda cls, *args, fake=fake, **kwargs: fake())
        internals.wrap_class(torch, fake.__name__, functools.partial(_by_default_on_gpu, fake), fake)
