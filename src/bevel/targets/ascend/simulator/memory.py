"""Memories that know which bits are poison, and which instruction of each pipe last touched each byte.

While cores run in lockstep, a memory has a copy for each, and all that is read or written has a leading axis of cores.
`lead` is the shape of that axis, or else `()`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from bevel.ir.address_space import array_at
from bevel.ir.types import Array
from bevel.targets.ascend.machine import BLOCK, CACHE_LINE, Element

Stamp = tuple[int, int, bool]  # a pipe's number, an instruction's place on it, and whether that wrote
_MAX_SEARCHED, _MAX_LISTED = 48, 4096  # accesses of one pipe, before they are stamped on their bytes
_SHORTEST_RUN = 4  # elements; shorter runs are moved no faster than their elements are
_BYTE = np.dtype(np.uint8)
_MAX_SPARE = 6  # as many memories as a group of cores has
_spare_blocks: list[Array] = []
_spare: dict[int, tuple[Array, bytearray]] = {}


@functools.cache
def _zeros(bits: int) -> memoryview:
    return memoryview(bytes(1 << bits))


class Diverged(Exception):
    """Cores that ran in lockstep cannot go on so. The first so many of them could have."""

    def __init__(self, agreeing: int = 0) -> None:
        self.agreeing = agreeing


def alike(values: Array) -> Array:
    """What all cores have, given each one's along the leading axis."""
    differs = (values != values[0]).reshape(len(values), -1).any(1)
    if differs.any():
        raise Diverged(int(differs.argmax()))
    return np.asarray(values[0])


class Memory:
    """On a chip, or a kernel's workspace in GM. It starts as poison, which is NaN or -1 if it is read."""

    bytes: Array
    lead: tuple[int, ...] = ()

    def __init__(self, space: str, size: int) -> None:
        self.space, self.size = space, size
        self.bytes, self._poison = _spare.pop(size, None) or (np.empty(size, np.uint8), bytearray(size))
        self.poison: Array = np.frombuffer(self._poison, np.uint8)
        self._zeros = _zeros(size.bit_length())
        self._start()

    def _start(self) -> None:
        self._views: dict[tuple[Element, int], tuple[Array, Array]] = {}
        self.remembered: dict[Any, Any] = {}  # for instructions, to keep spans that are slow to work out
        self.reset()

    def reset(self) -> None:
        self.bytes.fill(0xFF)
        self.poison.fill(0xFF)
        self.stamps: dict[tuple[int, bool], _Stamps] = {}  # by a pipe's number, and whether it wrote

    def release(self) -> None:
        """For the next core to use, since fresh pages cost more than a short program does."""
        _spare[self.size] = self.bytes, self._poison

    def is_defined(self, start: int, end: int) -> bool:
        return self._poison.startswith(self._zeros[: end - start], start)  # a memcmp, far quicker than NumPy's `any`

    def views(self, dtype: Element, run: int) -> tuple[Array, Array]:
        """The values and their poison. Item `k` of each is the run of this many elements from element `k` on."""
        if (found := self._views.get((dtype, run))) is None:
            size = dtype.itemsize
            kinds: Sequence[Element | str] = (dtype, f"u{size}") if run == 1 else (f"V{size * run}",) * 2
            values, poison = (_runs(x, np.dtype(kind), size) for x, kind in zip((self.bytes, self.poison), kinds))
            found = self._views[dtype, run] = values, poison
        return found


class Memories(Memory):
    """Those of several cores. Only the part that buffers have claimed is ever touched."""

    def __init__(self, space: str, size: int, cores: int) -> None:
        self.space, self.size, self.lead, self._claimed = space, size, (cores,), 0
        fits = [k for k, x in enumerate(_spare_blocks) if cores * size <= x.shape[1] <= 64 * size]
        self._block = _spare_blocks.pop(fits[-1]) if fits else np.empty((2, cores * size), np.uint8)
        self.bytes, self.poison = (x[: cores * size].reshape(cores, size) for x in self._block)
        self._start()

    def release(self) -> None:
        _spare_blocks[:] = [*_spare_blocks[1 - _MAX_SPARE :], self._block]

    def reset(self) -> None:
        self._claimed, self.stamps = 0, {}

    def claim(self, end: int) -> None:
        if end > self._claimed:
            self.bytes[:, self._claimed : end] = self.poison[:, self._claimed : end] = 0xFF
            self._claimed = end

    def is_defined(self, start: int, end: int) -> bool:
        return not np.count_nonzero(self.poison[:, start:end])


def _runs(array: Array, kind: Element, step: int) -> Array:
    """Items of this kind, one every `step` bytes of the last axis. They may overlap."""
    count = max((array.shape[-1] - kind.itemsize) // step + 1, 0)
    return np.ndarray((*array.shape[:-1], count), kind, array.data, 0, (*array.strides[:-1], step))


class _Stamps:
    """For each byte, the place of one pipe's last read, or of its last write. The latest accesses are only listed."""

    __slots__ = ("end", "latest", "listed", "of_bytes", "settled", "size", "start")

    def __init__(self, size: int) -> None:
        self.size, self.latest, self.settled = size, 0, 0
        self.listed: list[tuple[int, Lanes]] = []
        self.start, self.end = size, 0  # of all that are listed
        self.of_bytes: Array | None = None

    def settle(self) -> None:
        self.of_bytes = np.zeros(self.size, np.int32) if self.of_bytes is None else self.of_bytes
        for span, place in sorted({span: place for place, span in self.listed}.items(), key=lambda item: item[1]):
            places, at = span.among(self.of_bytes)
            places[at] = place
        self.settled, self.listed, self.start, self.end = self.latest, [], self.size, 0

    def last(self, span: Lanes, known: int) -> int:
        """The place of the last access that meets `span`, if that is after `known`."""
        start, end, left = span.start, span.end, _MAX_SEARCHED
        for place, other in reversed(self.listed) if self.start < end and start < self.end else ():
            if place <= known:
                return 0
            meets, left = other.start < end and start < other.end, left - 1
            if meets and span.is_dense and other.is_dense and start < end:
                return place
            if meets or not left:
                self.settle()
                break
        if self.of_bytes is None or self.settled <= known:
            return 0
        places, at = span.among(self.of_bytes)
        return int(
            max(places[at].tolist()) if span.is_dense and 0 < end - start <= BLOCK else places[at].max(initial=0)
        )


class Lanes:
    """Elements of a `Memory`: a slice of them, or a `run` from each of some places. They are read in this `shape`."""

    __slots__ = ("_at", "_poison", "_values", "dtype", "end", "is_dense", "lead", "memory", "run", "shape", "start")

    def __init__(
        self, memory: Memory, dtype: Element, at: slice | Array, run: int = 1, shape: Sequence[int] = ()
    ) -> None:
        self.memory, self.dtype, self._at, self.run, self.lead = memory, dtype, at, run, memory.lead
        self._values, self._poison = memory.views(dtype, run)
        if isinstance(at, slice):
            first, end, self.is_dense, shape = at.start, at.stop, True, (at.stop - at.start,)
            self._values, self._poison = self._values[..., at], self._poison[..., at]
        else:
            first, end = (int(at.min()), int(at.max()) + run) if at.size else (0, 0)
            self.is_dense, shape = False, shape or at.shape
        self.shape = (*self.lead, *shape)
        self.start: int = first * dtype.itemsize
        self.end: int = end * dtype.itemsize

    @classmethod
    def in_runs(cls, memory: Memory, dtype: Element, at: Array) -> Lanes:
        """The elements at these places. Rows, blocks and fractals are found again, since they move much faster."""
        flat = at.ravel()
        if len(flat) > 16 * _SHORTEST_RUN and flat[1] == flat[0] + 1:
            run = int(np.gcd.reduce(np.flatnonzero(flat[1:] - flat[:-1] != 1) + 1, initial=len(flat)))
            if run >= _SHORTEST_RUN:
                return cls(memory, dtype, flat[::run].copy(), run, at.shape)
        return cls(memory, dtype, at)

    @property
    def at(self) -> slice | Array:
        if isinstance(self._at, slice) or self.run == 1:
            return self._at
        return np.add.outer(self._at, np.arange(self.run)).reshape(self.shape[len(self.lead) :])

    @property
    def weight(self) -> int:
        """The places that it keeps."""
        return 0 if isinstance(self._at, slice) else self._at.size

    def read(self) -> Array:
        """A view, if it is a slice."""
        return self._values if self.is_dense else self._taken(self._values, self.dtype)

    def poison(self) -> Array:
        """For each element, its bits that nothing has defined."""
        return self._poison if self.is_dense else self._taken(self._poison, f"u{self.dtype.itemsize}")

    def is_defined(self) -> bool:
        return self.memory.is_defined(self.start, self.end) or not (self.is_dense or np.count_nonzero(self.poison()))

    def _taken(self, items: Array, kind: Element | str) -> Array:
        taken = np.ascontiguousarray(items[:, self._at]) if self.lead else items[self._at]
        return taken if self.run == 1 else taken.view(kind).reshape(self.shape)

    def write(self, values: Array, poison: Array | None = None) -> None:
        """`poison` has a bit for each bit, or a boolean for each element."""
        if poison is not None:
            bits = np.dtype(f"u{self.dtype.itemsize}")
            self._put(self._poison, -poison.astype(bits) if poison.dtype == bool else poison, bits)
        elif self.is_dense:
            self._poison.fill(0)
        elif not self.memory.is_defined(self.start, self.end):
            self._poison[..., self._at] = np.zeros((), self._poison.dtype)
        self._put(self._values, values, self.dtype)

    def _put(self, items: Array, values: Array, kind: Element) -> None:
        if self.is_dense:
            items[...] = values
        elif self.run == 1:
            items[..., self._at] = values
        else:
            (whole := np.empty(self.shape, kind))[...] = values
            items[..., self._at] = whole.reshape(*self.lead, -1).view(items.dtype)

    def among(self, of_bytes: Array) -> tuple[Array, slice | Array]:
        """A view of an array with an item for each byte of the memory, and the index of this span's in that view."""
        if self.is_dense:
            return of_bytes, slice(self.start, self.end)
        size, item = self.dtype.itemsize, of_bytes.itemsize
        shape = len(of_bytes) // size - self.run + 1, self.run * size
        return np.ndarray(shape, of_bytes.dtype, of_bytes.data, 0, (size * item, item)), self._at

    def conflict(self, is_write: bool, known: Sequence[int]) -> Stamp | None:
        """An earlier access that is in conflict with this one, and is not known to have ended."""
        for (pipe, wrote), stamps in self.memory.stamps.items():
            if (wrote or is_write) and stamps.latest > known[pipe]:
                place = stamps.last(self, known[pipe])
                if place > known[pipe]:
                    return pipe, place, wrote
        return None

    def stamp(self, pipe: int, place: int, is_write: bool) -> None:
        if (stamps := self.memory.stamps.get((pipe, is_write))) is None:
            stamps = self.memory.stamps[pipe, is_write] = _Stamps(self.memory.size)
        if self.start < self.end:
            stamps.latest = place
            stamps.listed.append((place, self))
            if self.start < stamps.start:
                stamps.start = self.start
            if self.end > stamps.end:
                stamps.end = self.end
            if len(stamps.listed) == _MAX_LISTED:
                stamps.settle()

    @property
    def hull(self) -> tuple[int, int]:
        """In bytes."""
        return self.start, self.end

    @property
    def bytes(self) -> Array:
        at = np.arange(self._at.start, self._at.stop) if isinstance(self._at, slice) else np.asarray(self.at)
        places: Array = at[..., None] * self.dtype.itemsize + np.arange(self.dtype.itemsize)
        return places

    @property
    def where(self) -> str:
        first = self._at.start if isinstance(self._at, slice) else self._at.flat[0]
        return f"{self.memory.space.upper()} from byte {first * self.dtype.itemsize:,}"


class _Recent(list[tuple["HostRows", int]]):
    """One pipe's reads or writes, each with its place, and the bytes within which they all lie."""

    start, end = 1 << 64, 0


class HostLog:
    """A core's accesses to the user's tensors."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.recent: dict[tuple[int, bool], _Recent] = {}  # that a new one may be in conflict with
        self.whole: list[tuple[HostRows, Stamp]] = []  # for the search for lost updates
        self.may_hold_lock = False  # after an atomic that gave a value; what it reads from then on is left out
        self.overwritten: list[tuple[HostRows, Array]] = []  # by cores in lockstep, who may have to take it back

    def clear(self) -> None:
        self.recent.clear()


class Shifts(NamedTuple):
    """For each of the cores in lockstep, how far its address lies above the lowest."""

    each: Array
    most: int
    step: int | None  # from core to core, if that is steady


class HostRows(NamedTuple):
    """Rows of bytes in the user's tensors, which are this process's memory."""

    log: HostLog
    address: int
    rows: int
    pitch: int
    width: int
    atomic: str = ""  # updates of one kind may land in any order
    shifts: Shifts | None = None

    @property
    def end(self) -> int:
        return self.address + (self.rows - 1) * self.pitch + self.width + (self.shifts.most if self.shifts else 0)

    @property
    def lead(self) -> tuple[int, ...]:
        return self.shifts.each.shape if self.shifts else ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lead, self.rows, self.width) if self.shifts else (self.rows, self.width)

    def moved(self, distance: int, shifts: Shifts | None = None) -> HostRows:
        return tuple.__new__(HostRows, (self.log, self.address + distance, *self[2:6], shifts))

    def of_core(self, number: int) -> HostRows:
        return self.moved(int(self.shifts.each[number])) if self.shifts else self

    def _view(self) -> tuple[Array, Array | EllipsisType]:
        """Of the process's memory, and the index of these rows in that."""
        strides, shifts = (self.pitch, 1), self.shifts
        if shifts is None:
            return array_at(self.address, (self.rows, self.width), _BYTE, strides), ...
        if shifts.step is not None:
            return array_at(self.address, self.shape, _BYTE, (shifts.step, *strides)), ...
        return array_at(self.address, (shifts.most + 1, self.rows, self.width), _BYTE, (1, *strides)), shifts.each

    def read(self) -> Array:
        view, at = self._view()
        return view if at is ... else view[at]

    def poison(self) -> Array:
        return np.zeros(self.shape, np.uint8)

    def is_defined(self) -> bool:
        return True

    def write(self, values: Array, poison: Array | None = None) -> None:
        view, at = self._view()
        if self.shifts:
            self.log.overwritten.append((self, view[at].copy()))
        view[at] = values

    def meets(self, other: HostRows) -> bool:
        if self.end <= other.address or other.end <= self.address:
            return False
        if self.shifts and other.shifts:
            cores = np.unique(self.shifts.each - other.shifts.each, return_index=True)[1]
            return any(self.of_core(k).meets(other.of_core(k)) for k in cores)
        if self.pitch == other.pitch > 0:  # as two tiles of one matrix are
            distance = other.address - self.address
            first, last = (distance - self.width) // self.pitch + 1, (distance + other.width - 1) // self.pitch
            return max(first, 1 - other.rows) <= min(last, self.rows - 1)  # a row of this, less one of the other
        mine, theirs = (x.address + x.pitch * np.arange(x.rows) for x in (self, other))
        return bool(((mine[:, None] < theirs + other.width) & (theirs < mine[:, None] + self.width)).any())

    def conflict(self, is_write: bool, known: Sequence[int]) -> Stamp | None:
        start, end = self.address, self.end
        for (pipe, wrote), accesses in self.log.recent.items():
            if (wrote or is_write) and accesses.start < end and start < accesses.end:
                for other, place in reversed(accesses):
                    if place <= known[pipe]:
                        break
                    if other.address < end and not (self.atomic and self.atomic == other.atomic) and self.meets(other):
                        return pipe, place, wrote
        return None

    def stamp(self, pipe: int, place: int, is_write: bool) -> None:
        if (accesses := self.log.recent.get((pipe, is_write))) is None:
            accesses = self.log.recent[pipe, is_write] = _Recent()
        accesses.append((self, place))
        accesses.start, accesses.end = min(accesses.start, self.address), max(accesses.end, self.end)
        if is_write or not self.log.may_hold_lock:
            self.log.whole.append((self, (pipe, place, is_write)))

    @property
    def where(self) -> str:
        return f"GM from address {self.address:#x}"


Span = Lanes | HostRows


class Tensor(NamedTuple):
    """A start in bytes, and the bounds that an access from it must keep to. The user's tensors have no `memory`."""

    memory: Memory | None
    dtype: Element
    address: int
    bounds: tuple[int, int]
    origin: int = 0  # of its allocation, which on an NPU would start a cache line
    shifts: Shifts | None = None

    @property
    def space(self) -> str:
        return self.memory.space if self.memory else "gm"

    def moved(self, elements: int) -> Tensor:
        return Tensor(self.memory, self.dtype, self.address + elements * self.dtype.itemsize, *self[3:])

    @property
    def cache_line(self) -> int:
        """The address at which it starts."""
        return self.address - (self.address - self.origin) % CACHE_LINE
