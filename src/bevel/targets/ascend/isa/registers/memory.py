"""Loads and stores between UB and registers. An offset is in elements; it is an array if iterations are run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers.shuffles import moved
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, Poison, Register, either, only
from bevel.targets.ascend.machine import BLOCK, REPEAT, Element
from bevel.targets.ascend.simulator.memory import Diverged, Lanes, Tensor

Offset = int | Array
# For each way to load or store: the bytes of an element in UB, and those of its lane in the register.
_UNPACKED = {"UNPACK_B8": (1, 2), "UNPACK_B16": (2, 4), "UNPACK_B32": (4, 8), "UNPACK4_B8": (1, 4)}
_PACKED = {"PACK_B16": (1, 2), "PACK_B32": (2, 4), "PACK_B64": (4, 8), "PACK4_B32": (1, 4)}
_MAX_REMEMBERED = 256
T = TypeVar("T")


@functools.cache
def _whole(size: int) -> Element:
    return np.dtype(f"u{size}")


def places_of(
    unit: VectorUnit, name: str, tensor: Tensor, offset: Offset, size: int, count: int, aligned: int
) -> Array:
    """Of `count` elements of this size in a row, counted from the start of UB."""
    start = np.asarray(offset, np.int64) * tensor.dtype.itemsize + tensor.address
    if tensor.memory is not unit.core.memories.get("ub"):
        raise unit.fault("wrong-memory", f"`{name}` needs a tensor in this core's UB")
    if (start % aligned).any():
        found = start.flat[np.flatnonzero(start % aligned)[0]]
        raise unit.fault("misaligned", f"`{name}` needs its UB address to be a multiple of {aligned}, not {found:,}")
    places: Array = (start // size)[..., None] + np.arange(count)
    return places


def _span(unit: VectorUnit, name: str, tensor: Tensor, places: Array, size: int) -> Lanes:
    assert tensor.memory is not None
    first, end, (low, high) = int(places.min()), int(places.max()) + 1, tensor.bounds
    if first * size < low or end * size > high:
        message = f"`{name}` touches bytes {first * size - low:,} to {end * size - low:,} of a tensor in UB"
        raise unit.fault("out-of-range", f"{message} that has {high - low:,}")
    is_run = places.ndim == 1 and end - first == places.size and (places.size < 3 or (np.diff(places) == 1).all())
    memory, dtype = tensor.memory, _whole(size)
    return Lanes(memory, dtype, slice(first, end)) if is_run else Lanes.in_runs(memory, dtype, places)


def _remembered(unit: VectorUnit, tensor: Tensor, offset: Offset, rest: Hashable, find: Callable[[], T]) -> T:
    """What `find` gave when it last had these operands."""
    known, offsets = unit.core.memories["ub"].remembered, np.asarray(offset, np.int64)
    if (found := known.get(key := (tensor, offsets.shape, offsets.tobytes(), rest))) is None:
        if len(known) == _MAX_REMEMBERED:
            known.clear()
        found = known[key] = find()
    return found


def _run(unit: VectorUnit, tensor: Tensor, offset: Offset, size: int, count: int) -> Lanes | None:
    """The common case: aligned, in range, and each iteration goes on where the last ended. Offsets are affine."""
    offsets, scale, memory = np.ravel(offset), tensor.dtype.itemsize, unit.core.memories.get("ub")
    first, second, last = offsets.item(0) * scale, offsets.item(1 % len(offsets)) * scale, offsets.item(-1) * scale
    start, end, length = tensor.address + first, tensor.address + last + count * size, count * size
    if end - start != len(offsets) * length or (len(offsets) > 1 and second - first != length) or start % BLOCK:
        return None
    is_inside = memory is not None and tensor.memory is memory and tensor.bounds[0] <= start and end <= tensor.bounds[1]
    return Lanes(memory, _whole(size), slice(start // size, end // size)) if is_inside and memory else None


def _shape(unit: VectorUnit, span: Lanes, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of what a load gives. An axis of cores stands before those of all the loops."""
    return (*span.lead, *[1] * (unit.axes + 1 - len(shape)), *shape) if span.lead else shape


def _has_cores(unit: VectorUnit, tensor: Tensor, lanes: Array) -> bool:
    return bool(tensor.memory and tensor.memory.lead) and lanes.ndim > unit.axes + 1


def read(unit: VectorUnit, name: str, tensor: Tensor, places: Array, size: int, wanted: Array) -> tuple[Array, Poison]:
    """The other lanes are not touched, and hold any value."""
    unit.spend()
    is_whole = wanted.all()
    chosen = places.ravel() if is_whole else np.broadcast_to(places, wanted.shape)[wanted]
    if not chosen.size:
        return np.zeros(wanted.shape, _whole(size)), None
    unit.access(name, span := _span(unit, name, tensor, chosen, size), False)
    if not (is_whole and span.is_dense):
        span = Lanes(span.memory, span.dtype, places if is_whole else np.where(wanted, places, chosen[0]))
    shape = _shape(unit, span, places.shape if is_whole else np.broadcast_shapes(places.shape, wanted.shape))
    return span.read().reshape(shape).copy(), None if span.is_defined() else span.poison().reshape(shape) != 0


def write(unit: VectorUnit, name: str, tensor: Tensor, places: Array, source: Register, enabled: Array) -> None:
    unit.spend()
    places, values, enabled = np.broadcast_arrays(places, source.lanes.view(_whole(source.size)), enabled)
    if (chosen := places[enabled]).size:
        unit.access(name, span := _span(unit, name, tensor, chosen, source.size), True, stored := values[enabled])
        poison = None if source.poison is None else np.broadcast_to(source.poison, enabled.shape)[enabled]
        span.write(stored, poison)


def load_run(
    unit: VectorUnit, name: str, tensor: Tensor, size: int, count: int, aligned: int, offset: Offset = 0
) -> Register:
    """What lies past the end of the tensor is poison."""

    def find() -> tuple[Lanes, Lanes, Poison]:
        places = places_of(unit, name, tensor, offset, size, count, aligned)
        inside = places < tensor.bounds[1] // size
        inside[..., 0] = True
        span = _span(unit, name, tensor, chosen := places[inside], size)
        whole = Lanes.in_runs(span.memory, span.dtype, np.where(inside, places, chosen[0]))
        return span, whole, None if inside.all() else ~inside

    span, whole, outside = _remembered(unit, tensor, offset, (size, count, aligned), find)
    unit.spend()
    unit.access(name, span, False)
    shape = _shape(unit, span, (*np.shape(offset), count))
    poison = None if span.is_defined() else whole.poison().reshape(shape) != 0
    return Register(whole.read().reshape(shape), either(poison, outside))


@instruction("LoadAlign", "r", "Reg::LoadAlign<{T[0]}, Reg::LoadDist::DIST_{mode[0]}>({out}, {0})")
def load_align(unit: VectorUnit, tensor: Tensor, offset: Offset, form: str) -> Register:
    """It has no mask, so it may run past the end of its tensor."""
    if form.startswith("BRC_B"):
        size = int(form.removeprefix("BRC_B")) // 8
        element = load_run(unit, "LoadAlign", tensor, size, 1, size, offset)
        return moved(lambda lanes: lanes.repeat(REPEAT // size, -1), element).viewed(tensor.dtype)
    size, wide = _UNPACKED.get(form, (tensor.dtype.itemsize,) * 2)
    if run := _run(unit, tensor, offset, size, REPEAT // wide):
        unit.spend()
        unit.access("LoadAlign", run, False)
        lanes = run.read().reshape(_shape(unit, run, (*np.shape(offset), -1)))
        poison = None if run.is_defined() else run.poison().reshape(lanes.shape) != 0
    else:
        lanes, poison = load_run(unit, "LoadAlign", tensor, size, REPEAT // wide, BLOCK, offset)
    return Register(lanes.astype(_whole(wide)), poison).viewed(tensor.dtype)


@instruction("StoreAlign", "wvm", "Reg::StoreAlign<{T[0]}, Reg::StoreDist::DIST_{mode[0]}>({0}, {1}, {2})")
def store_align(unit: VectorUnit, tensor: Tensor, offset: Offset, source: Register, mask: Mask, form: str) -> None:
    if is_first := form.startswith("FIRST_ELEMENT_B"):
        size, wide, doubtful = int(form.removeprefix("FIRST_ELEMENT_B")) // 8, REPEAT, None
    else:
        size, wide = _PACKED.get(form, (source.size, source.size))
        doubtful = mask.poisoned(wide)
    lanes, poison = source.viewed(_whole(size))
    lanes, poison = (
        lanes[..., :: wide // size],
        either(None if poison is None else poison[..., :: wide // size], doubtful),
    )

    own = lanes.shape[_has_cores(unit, tensor, lanes) :]  # on each core
    if not is_first and any(x is not None and _has_cores(unit, tensor, x) for x in (mask.bits, mask.poison)):
        raise Diverged

    def find() -> tuple[Lanes | None, tuple[int, ...], slice | Array, Mask]:
        """Where the enabled lanes go, and which of all they are. The mask is kept, so that its `id` stays its own."""
        places = places_of(unit, "StoreAlign", tensor, offset, size, REPEAT // wide, size if is_first else BLOCK)
        enabled = True if is_first else mask.lanes(wide) if doubtful is None else mask.lanes(wide) | doubtful
        places, enabled, _ = np.broadcast_arrays(places, enabled, np.empty(own, bool))
        if not (picked := np.flatnonzero(enabled)).size:
            return None, (), picked, mask
        span = _span(unit, "StoreAlign", tensor, places[enabled], size)
        return span, places.shape, slice(len(picked)) if picked[-1] < len(picked) else picked, mask

    is_plain = mask.is_full_at == wide and own[:-1] == (1,) * (len(own) - 1 - np.ndim(offset)) + np.shape(offset)
    picked: slice | Array
    span, shape, picked = is_plain and _run(unit, tensor, offset, size, REPEAT // wide), own, slice(None)
    if not span:
        span, shape, picked, _ = _remembered(unit, tensor, offset, (size, wide, own, id(mask)), find)
    unit.spend()
    if span:
        shape, flat = _shape(unit, span, shape), (*span.lead, -1)
        stored = (lanes if lanes.shape == shape else np.broadcast_to(lanes, shape)).reshape(flat)[..., picked]
        unit.access("StoreAlign", span, True, stored)
        span.write(stored, None if poison is None else np.broadcast_to(poison, shape).reshape(flat)[..., picked])


def _indexed(unit: VectorUnit, name: str, tensor: Tensor, offset: Offset, indices: Register) -> Array:
    """The places. Bytes have indices, and lanes, of 16 bits."""
    size = tensor.dtype.itemsize
    unit.of_type(name, [_whole(max(size, 2))], indices.dtype)
    unit.spend()  # it takes twice as long as a load or a store
    places: Array = places_of(unit, name, tensor, offset, size, 1, size) + indices.lanes.astype(np.int64)
    return places


@instruction("Gather", "rvm", "Reg::Gather({out}, {0}, {1}, {2})")
def gather(unit: VectorUnit, tensor: Tensor, offset: Offset, indices: Register, mask: Mask) -> Register:
    """A byte is extended with zeros."""
    size, wide = tensor.dtype.itemsize, indices.size
    doubtful = either(indices.poison, mask.poisoned(wide))
    places, enabled = np.broadcast_arrays(_indexed(unit, "Gather", tensor, offset, indices), mask.lanes(wide))
    if _has_cores(unit, tensor, places) or (doubtful is not None and _has_cores(unit, tensor, doubtful)):
        raise Diverged
    values, poison = read(unit, "Gather", tensor, places, size, enabled if doubtful is None else enabled & ~doubtful)
    lanes = (values * enabled).astype(_whole(wide), copy=False)
    return Register(lanes.view(tensor.dtype) if size == wide else lanes, only(either(poison, doubtful), enabled))


@instruction("Scatter", "wvvm", "Reg::Scatter({0}, {1}, {2}, {3})")
def scatter(unit: VectorUnit, tensor: Tensor, offset: Offset, source: Register, indices: Register, mask: Mask) -> None:
    """Of bytes, the even lanes go."""
    places, enabled = np.broadcast_arrays(_indexed(unit, "Scatter", tensor, offset, indices), mask.lanes(indices.size))
    if (doubtful := mask.poison_of(indices.poison, indices.size)) is not None and doubtful.any():
        raise unit.fault("out-of-range", "nothing has defined an index or the mask of `Scatter`, so it may go anywhere")
    if len(np.unique(chosen := places[enabled])) < len(chosen):
        raise unit.fault("hazard", "two lanes of `Scatter` have one index", "which of them stays is not defined")
    write(unit, "Scatter", tensor, places, moved(lambda x: x[..., :: indices.size // source.size], source), enabled)


@instruction("LocalMemBar", "", "Reg::LocalMemBar<Reg::MemType::VEC_{mode[0]}, Reg::MemType::VEC_{mode[1]}>()")
def local_mem_bar(unit: VectorUnit, earlier: str, later: str) -> None:
    unit.spend()
    if earlier != "LOAD":
        unit.unordered.clear()
