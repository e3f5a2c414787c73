"""Records launches for a test program: their inputs, and what the CPU target makes of those."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from bevel.analysis.footprints import Footprint, whole_footprint
from bevel.driver.launch import Attempt, Proceed
from bevel.driver.targets import target_named
from bevel.ir import ops
from bevel.ir.nodes import Kernel
from bevel.ir.types import BF16, Array, DType
from bevel.runtime.arguments import ANYWHERE, Packer, Placed
from bevel.runtime.exports import Buffer, Pointer, Recording, Span
from bevel.targets.cpu.target import build

MAX_LAUNCHES = 8  # for each variant
MAX_LAUNCH_BYTES, MAX_BYTES = 128 << 20, 512 << 20
_FILLER = 0x7B  # a large, finite number in every type
_ALIGNMENT = 4096
_FLOAT32_TOLERANCE = 1e-4  # a long sum may be added up in any order


class Recorder:
    """Launches with the same grid, numbers and layout of storage count as one."""

    def __init__(self) -> None:
        self._launches: dict[object, dict[object, dict[object, Recording | str]]] = defaultdict(dict)
        self._bytes = 0

    def launches_of(self, kernel: object) -> list[Recording | str]:
        return [launch for launches in self._launches[kernel].values() for launch in launches.values()]

    def watch(self, kernel: object, variant: object, attempt: Attempt, proceed: Proceed) -> str | None:
        launches, layout = self._launches[kernel].setdefault(variant, {}), _Layout(attempt)
        pattern = attempt.grid, repr(layout.args)
        if pattern in launches or len(launches) > MAX_LAUNCHES:
            return proceed()
        obstacle = self._obstacle(layout, len(launches))
        inputs = [] if obstacle else layout.inputs()
        if not (failed := proceed()):
            launches[pattern] = obstacle or layout.record(inputs)
            self._bytes += sum(map(len, inputs))
        return failed

    def _obstacle(self, layout: _Layout, earlier: int) -> str | None:
        if earlier == MAX_LAUNCHES:
            return f"it and any later ones come after the first {MAX_LAUNCHES} of their variant"
        if None in layout.footprint.loads | layout.footprint.stores:
            return "it follows pointers that it loads, or makes from integers"
        if layout.has_bare_address:
            return "an argument is a bare address, whose storage is unknown"
        size = sum(end - start for start, end in layout.bounds)
        if size > MAX_LAUNCH_BYTES:
            return f"its arguments hold more than {MAX_LAUNCH_BYTES >> 20} MiB"
        return (
            f"the inputs of all launches would pass {MAX_BYTES >> 20} MiB" if self._bytes + size > MAX_BYTES else None
        )


class _Layout:
    """A launch's storages, merged where they overlap, and its arguments as places in those."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.kernel = attempt, attempt.source.kernel
        packer = Packer([x.dtype for x in self.kernel.params], attempt.names)
        launch = packer.for_interpreter(*attempt.grid, attempt.args)
        storages = {k: bounds for k, bounds in launch.storage.items() if launch.args[k] != 0 or bounds[0]}
        self.has_bare_address = ANYWHERE in storages.values()
        self.bounds: list[tuple[int, int]] = []
        self.args: list[Pointer | float | None] = [
            None if k in launch.storage else float(given) if x.dtype.is_float else launch.args[k].item()
            for k, (x, given) in enumerate(zip(self.kernel.params, attempt.args))
        ]
        merged = dict[int, int]()
        for position, (start, end) in sorted(storages.items(), key=lambda item: item[1]):
            if self.bounds and start < self.bounds[-1][1]:
                self.bounds[-1] = self.bounds[-1][0], max(end, self.bounds[-1][1])
            else:
                self.bounds.append((start, end))
            merged[position] = len(self.bounds) - 1
        order = list(dict.fromkeys(merged[k] for k in storages))  # by argument, so that it is the same in every run
        self.bounds = [self.bounds[k] for k in order]
        for position, bounds in storages.items():
            number = order.index(merged[position])
            offsets = (x - self.bounds[number][0] for x in (int(launch.args[position]), *bounds))
            self.args[position] = Pointer(number, *offsets)

    @functools.cached_property
    def footprint(self) -> Footprint:
        return whole_footprint(self.kernel)

    def _pointers(self, roots: set[Any], buffer: int) -> list[tuple[int, DType]]:
        found = [(x, param) for x, param in zip(self.args, self.kernel.params) if isinstance(x, Pointer)]
        return [(x.address, param.dtype.target) for x, param in found if x.buffer == buffer and param in roots]

    def inputs(self) -> list[bytes]:
        """A buffer that is only written may hold the result already, which would pass a kernel that does nothing."""
        loads, stores = self.footprint.loads, self.footprint.stores
        return [
            bytes([_FILLER]) * (end - start)
            if self._pointers(stores, k) and not self._pointers(loads, k)
            else ctypes.string_at(start, end - start)
            for k, (start, end) in enumerate(self.bounds)
        ]

    def record(self, inputs: Sequence[bytes]) -> Recording:
        copies = [_aligned_copy(data, start) for data, (start, _) in zip(inputs, self.bounds)]
        self._run([copy.ctypes.data for copy in copies])
        buffers = []
        for k, (before, copy) in enumerate(zip(inputs, copies)):
            after, written = copy.tobytes(), self._pointers(self.footprint.stores, k)
            spans = list(_spans(before, after, written, self.kernel))
            buffers.append(Buffer(self.bounds[k][0], before, before if after == before else after, spans))
        return Recording(self.attempt.grid, self.args, buffers)

    def _run(self, starts: Sequence[int]) -> None:
        """What atomics give can depend on the order of the programs. Where it does, Ascend runs them in turn."""
        args = [Placed(*(starts[x.buffer] + y for y in x[1:])) if isinstance(x, Pointer) else x for x in self.args]
        source, names, target, options, grid, _ = self.attempt
        if "explicit" in self.kernel.attrs:  # no other target can run it
            target_named(target).prepare(source, names, options)(*grid, args)
            return
        options = dataclasses.replace(options, arch="native", specialised=())
        in_order = self.kernel.body.holds(ops.ATOMIC)
        while failed := build(source, names, options, in_order).launch(*grid, args):
            options = dataclasses.replace(options, refuted=options.refuted | {failed})


def _aligned_copy(data: bytes, like: int) -> Array:
    room = np.zeros(len(data) + 3 * _ALIGNMENT, np.uint8)
    copy = room[_ALIGNMENT + (like - room.ctypes.data) % _ALIGNMENT :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


def _spans(before: bytes, after: bytes, written: list[tuple[int, DType]], kernel: Kernel) -> Iterator[Span]:
    """Each argument that is written gives its type to the bytes up to the next one."""
    starts = sorted(dict(written).items())
    for k, (address, dtype) in enumerate(starts):
        offset = address if k and address > 0 else address % dtype.size
        end = min(starts[k + 1][0], len(after)) if k + 1 < len(starts) else len(after)
        if (count := (end - offset) // dtype.size) <= 0:
            continue
        relative = absolute = 0.0
        if dtype.is_float:
            old, new = (np.frombuffer(x, f"u{dtype.size}", count, offset) for x in (before, after))
            relative = _tolerance(dtype, kernel)
            typical = _typical(np.unique(new[old != new]).view(dtype.numpy))
            # The last term lets a subnormal number round the other way.
            absolute = min(relative, _ulps(BF16)) * typical + float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
        yield Span(offset, count, dtype, relative, absolute)


def _ulps(dtype: DType) -> float:
    eps = float(ml_dtypes.finfo(dtype.numpy).eps)
    return eps if dtype.bits == 8 else max(2 * eps, _FLOAT32_TOLERANCE)


def _tolerance(dtype: DType, kernel: Kernel) -> float:
    """A 16-bit intermediate that rounds the other way moves a wider result by as much."""
    rounded = {op.result.dtype for op in kernel.body.walk() if op.kind is ops.CAST}
    return max(map(_ulps, {dtype, *(x for x in rounded if x.is_float and x.bits == 16)}))


def _typical(distinct: Array) -> float:
    """A sum that cancels errs by a share of its terms, not of itself. A median ignores fills such as -1e30."""
    with np.errstate(invalid="ignore"):
        sizes = np.sort(np.abs(distinct.astype(np.float64)))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0
