"""Memory as a dry run sees it, and pointers into it as the debugger shows them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bevel.ir.address_space import AddressSpace, Unmapped, array_at, wild_address
from bevel.ir.interpreter import read_memory, write_memory
from bevel.ir.types import Array
from bevel.runtime.arguments import ANYWHERE


class PrivateMemory:
    """Copy on write: an argument's allocation is copied whole, and any other write is kept byte by byte."""

    def __init__(self, allocations: Iterable[tuple[int, int]], owners: object) -> None:
        self.owners = owners  # a debugger may keep what it was shown for longer than the launch
        self.spans: list[tuple[int, int]] = []
        for start, end in sorted(set(allocations) - {ANYWHERE}):
            if self.spans and start < self.spans[-1][1]:
                self.spans[-1] = self.spans[-1][0], max(self.spans[-1][1], end)
            else:
                self.spans.append((start, end))
        self.space = AddressSpace(self.spans)
        self.copies, self.strays = dict[tuple[int, int], Array](), dict[int, int]()

    def moved(self, addresses: Array, size: int) -> Array:
        """Into the copies that there are."""
        result = addresses
        for (start, end), copy in self.copies.items():
            inside = (start <= addresses) & (addresses <= end - size)
            result = np.where(inside, addresses + (copy.ctypes.data - start), result)
        return result

    def read(self, addresses: Array, dtype: np.dtype[Any]) -> Array:
        values = np.empty(len(addresses), dtype)
        for part, lanes in self._parts(addresses, dtype.itemsize):
            values[lanes] = read_memory(part, dtype, self.space)
        if self.strays:
            raw = values.view(np.uint8)
            raw[:] = [self.strays.get(at, old) for at, old in zip(_bytes(addresses, dtype.itemsize), raw.tolist())]
        return values

    def write(self, addresses: Array, values: Array) -> None:
        size, is_stray = values.itemsize, np.ones(len(addresses), bool)
        for start, end in self.spans:
            if (inside := (start <= addresses) & (addresses <= end - size)).any():
                if (start, end) not in self.copies:
                    copy = self.copies[start, end] = array_at(start, [end - start], np.dtype(np.uint8), [1]).copy()
                    self.space.add([(copy.ctypes.data, copy.ctypes.data + len(copy))])
                write_memory(self.moved(addresses[inside], size), values[inside], self.space)
                is_stray &= ~inside
        self.strays.update(zip(_bytes(addresses[is_stray], size), values[is_stray].tobytes()))

    def _parts(self, addresses: Array, size: int) -> list[tuple[Array, Array]]:
        """A copy lies far from its original, and the interpreter reads addresses that are far apart one by one."""
        moved = self.moved(addresses, size)
        return [(moved[lanes], lanes) for lanes in (moved == addresses, moved != addresses)]

    def tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Strides are in bytes."""
        for start, end in self.spans:
            if start <= address < end:
                original: Any = (ctypes.c_uint8 * (end - start)).from_address(start)
                original.owners = self.owners
                return np.ndarray(shape, dtype, self.copies.get((start, end), original), address - start, strides)
        return array_at(address, shape, dtype, strides)


def _bytes(addresses: Array, size: int) -> list[int]:
    return list((addresses[:, None] + np.arange(size)).ravel().tolist())


@dataclass(frozen=True, eq=False, repr=False)
class Pointers:
    """A pointer or a tile of them, as an argument and offsets from it."""

    addresses: Array
    dtype: np.dtype[Any]
    base: str | None  # the name of the argument, unless they point into none
    start: int
    memory: PrivateMemory

    __array_ufunc__ = None  # so that `offsets + pointer` comes here

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.addresses.shape)

    @property
    def offsets(self) -> Array:
        """In elements."""
        return np.asarray((self.addresses - self.start) // self.dtype.itemsize)

    def __add__(self, offsets: Any) -> Pointers:
        return replace(self, addresses=np.asarray(self.addresses + np.asarray(offsets, np.int64) * self.dtype.itemsize))

    __radd__ = __add__

    def __sub__(self, offsets: Any) -> Pointers:
        return self + -np.asarray(offsets, np.int64)

    def __getitem__(self, key: Any) -> Pointers:
        return replace(self, addresses=np.asarray(self.addresses[key]))

    def load(self, mask: Any = True, other: Any = 0) -> Any:
        addresses, live = np.broadcast_arrays(self.addresses, np.asarray(mask, bool))
        values = np.full(addresses.shape, other, self.dtype)
        try:
            values[live] = self.memory.read(addresses[live], self.dtype)
        except Unmapped as fault:
            raise wild_address("load", fault.address, None) from None
        return values[()]

    def __repr__(self) -> str:
        if self.base is None:
            digits = np.array2string(self.addresses, separator=", ", formatter={"int": lambda x: hex(x % 2**64)})
            return f"<{self.dtype} at {digits}>"
        head = f"<{self.dtype} at {self.base} + "
        return f"{head}{np.array2string(self.offsets, separator=', ', prefix=head)}>"
