"""What Triton and its libraries ask about the device. This module is also the driver's `get_device_interface()`."""

from __future__ import annotations

import functools
import os
import time

from bevel.frontends.triton.ascend_mode import MODE
from bevel.runtime.cards import Card, stand_in_card
from bevel.runtime.threads import thread_count

stands_in = False  # for a GPU, as under `bevel run`
NAME, UUID = "Bevel CPU", "be7e1000-0000-4000-8000-000000000000"
_SHARED_BYTES = 101_376  # what a consumer card reports: libraries then choose their modest, portable tiles


@functools.cache  # libraries keep what they have been told
def card() -> Card:
    return stand_in_card()


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.seconds = 0.0

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end.seconds - self.seconds) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """A launch has finished when it returns."""

    synchronize = wait


def synchronize(device: object = None) -> None:
    """A launch has finished when it returns."""


def current_device() -> int:
    return 0


class Utilities:
    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {
            "multiprocessor_count": thread_count(),
            "max_shared_mem": card().shared_bytes() if stands_in else _SHARED_BYTES,
            "max_num_regs": 65_536,
            "warpSize": 32,
            "sm_clock_rate": 1_000_000,
            "mem_clock_rate": 1_000_000,
            "mem_bus_width": 128,
            **(MODE.cores if MODE.is_offered else {}),
        }

    def get_aicore_num(self) -> int:
        return MODE.cores["num_aicore"]

    def get_aivector_core_num(self) -> int:
        return MODE.cores["num_vectorcore"]

    def get_arch(self) -> str:
        return MODE.chip_name

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[bytes, bytes, int, int, int]:
        """The module, the function, registers, spills, and the most threads. Only a GPU has true figures for these."""
        return binary, binary, 32, 0, 1 << 20

    @staticmethod
    def unload_module(module: bytes) -> None:
        """The launcher owns the compiled code."""
