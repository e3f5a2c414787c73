"""Which addresses this process may touch, so that the interpreter can raise where native code would crash."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bevel.errors import BevelError, Location
from bevel.ir.types import Array

_LARGEST_ALLOCATION = 1 << 47  # bytes; the bounds of a bare address are wider, and promise nothing
_FIRST_ADDRESS = 1
_PROCESS = memoryview((ctypes.c_uint8 * (1 << 62)).from_address(_FIRST_ADDRESS))


def array_at(address: int, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int]) -> Array:
    """Laid over this process's memory. Making it touches nothing."""
    return np.ndarray(shape, dtype, _PROCESS, address - _FIRST_ADDRESS, strides)


class Unmapped(Exception):
    def __init__(self, address: int) -> None:
        super().__init__(address)
        self.address = address


def wild_address(kernel: str, address: int | None, at: Location | None) -> BevelError:
    where = "an address" if address is None else f"the address {address % 2**64:#x}"
    message = f"`{kernel}` touched {where}, which is outside its tensors and outside this process's memory"
    notes = ["note: the launch was stopped, so its outputs may be partly written"]
    return BevelError("wild-address", message, at, "`bevel check` finds the first access that leaves a tensor", notes)


class AddressSpace:
    """Accesses inside one of the `known` allocations cost a comparison. For the rest, Linux is asked."""

    def __init__(self, known: Iterable[tuple[int, int]]) -> None:
        self.known: list[tuple[int, int]] = []
        self.mapped: dict[bool, Array] = {}
        self.add(known)

    def add(self, known: Iterable[tuple[int, int]]) -> None:
        self.known += [(start, end) for start, end in known if end - start < _LARGEST_ALLOCATION]

    def check(self, addresses: Array, first: int, last: int, size: int, writes: bool) -> None:
        for start, end in self.known:
            if start <= first and last + size <= end:
                return
        if sys.platform != "linux":
            return
        for is_fresh in (writes not in self.mapped, True):
            if is_fresh:
                self.mapped[writes] = _mapped_edges(writes)
            starts, ends = (np.searchsorted(self.mapped[writes], addresses + x, "right") for x in (0, size - 1))
            if not (outside := (starts % 2 == 0) | (starts != ends)).any():
                return
        raise Unmapped(int(addresses[outside][0]))


def _mapped_edges(writes: bool) -> Array:
    """The start and the end of each run of pages that allow the access."""
    edges: list[int] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _ = line.split(b" ", 2)
        start, end = (int(x, 16) for x in span.split(b"-"))
        if access.startswith(b"rw" if writes else b"r") and end < 2**63:
            edges[-1:] = [end] if edges[-1:] == [start] else [*edges[-1:], start, end]
    return np.array(edges, np.int64)
