"""The arguments' views as the scan reads them, and the shadow memory in which it stamps each access."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bevel.errors import BevelError, calling_line
from bevel.ir.types import Array, row_major_strides
from bevel.runtime import tensors
from bevel.runtime.arguments import ANYWHERE, storage_of
from bevel.tools.check.records import CELL_BYTES, LATE, MAX_AXES, VIEW_SIZE, Action, SiteField, Trait, ViewField
from bevel.tools.check.sites import Site

# Only the pages that are touched need memory. Python names Linux's MAP_NORESERVE from 3.13 on.
_LAZY = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


@dataclass(eq=False)
class Region:
    """The bytes of a view: `axes` are its (stride, extent) pairs, longest stride first, outside a contiguous `run`."""

    start: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()
    unit: int = 1  # the smallest element that anything touches here
    is_written: bool = False
    first_cell: int | None = None
    cell_strides: Sequence[int] = ()

    @property
    def span(self) -> int:
        return self.run + sum(stride * (extent - 1) for stride, extent in self.axes)

    def distance_to(self, address: int) -> int:
        """Negative for an address inside."""
        return max(self.start - address, address - self.start - self.span)

    def row(self, cells: int, is_on_chip: bool = False) -> list[int]:
        shadow = 0 if self.first_cell is None else cells + self.first_cell * CELL_BYTES
        row = [self.start, self.span, self.run, shadow, self.unit.bit_length() - 1, is_on_chip, len(self.axes)]
        row += [x for k, axis in enumerate(self.axes) for x in (*axis, self.cell_strides[k] if shadow else 0)]
        return row + [0] * (VIEW_SIZE - len(row))


@dataclass(frozen=True)
class Argument:
    name: str
    address: int
    view: tensors.View | None
    size: int

    @classmethod
    def of(cls, name: str, value: Any) -> Argument:
        while tensors.view_of(value) is None and hasattr(getattr(value, "base", None), "data_ptr"):
            value = value.base
        view = tensors.view_of(value)
        if view is None:
            return cls(name, 0, None, 1)
        size = value.element_size() if hasattr(value, "element_size") else np.dtype(view.dtype).itemsize
        return cls(name, tensors.address_of(value), view, size)

    def region(self, value: Any, whole_storage: bool) -> Region:
        if self.view is None:
            return Region(0, 0 if value is None else ANYWHERE[1])
        if whole_storage and (storage := storage_of(self.name, value)) != ANYWHERE:
            return Region(storage[0], storage[1] - storage[0], unit=self.size)
        if 0 in self.view.shape:
            return Region(self.address, 0)
        walks = [
            (round(stride * self.size), extent)
            for stride, extent in zip(self.view.strides, self.view.shape)
            if extent > 1
        ]
        start = self.address + sum(min(stride, 0) * (extent - 1) for stride, extent in walks)
        run, axes = self.size, list[tuple[int, int]]()
        for stride, extent in sorted((abs(stride), extent) for stride, extent in walks):
            if not axes and stride <= run:
                run += stride * (extent - 1)
            elif axes and stride % axes[0][0] == 0 and stride <= math.prod(axes[0]):
                axes[0] = axes[0][0], axes[0][1] + stride // axes[0][0] * (extent - 1)
            else:
                axes.insert(0, (stride, extent))
        region = Region(start, run, tuple(axes), self.size)
        is_interleaved = any(stride < Region(0, run, tuple(axes[k + 1 :])).span for k, (stride, _) in enumerate(axes))
        return Region(start, region.span, unit=self.size) if is_interleaved or len(axes) > MAX_AXES else region

    @property
    def layout(self) -> str:
        assert self.view is not None
        return f"whose shape is {list(self.view.shape)} and strides are {list(self.view.strides)}"

    def element(self, address: int) -> str:
        """Where an address lies, in the view's own indices as far as they can tell."""
        offset = rest = (address - self.address) // self.size
        if self.view is None or not self.view.shape:
            return f"offset {offset}"
        indices, shape, strides = [0] * len(self.view.shape), self.view.shape, self.view.strides
        for axis in sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)):
            if strides[axis] and (shape[axis] > 1 or abs(strides[axis]) >= max(map(abs, strides))):
                indices[axis] = int(rest // strides[axis])
                rest -= indices[axis] * int(strides[axis])
        return f"offset {offset}" if rest else f"element {indices}" + f" (offset {offset})" * (indices != [offset])


class Shadow:
    """One block for all launches. Its clock never goes back, so old stamps need no clearing."""

    def __init__(self) -> None:
        self.block: Array = np.zeros(0, np.uint8)
        self.clock = 1

    def reserve(self, count: int) -> int:
        if self.clock > LATE:
            self.block, self.clock = np.zeros(0, np.uint8), 1
        if count * CELL_BYTES > len(self.block):
            try:
                self.block = np.frombuffer(mmap.mmap(-1, count * CELL_BYTES, flags=_LAZY), np.uint8)
            except OSError:
                message = f"there is no room for the {count * CELL_BYTES:,} bytes that watch this launch for races"
                raise BevelError("out-of-memory", message, calling_line(), "check it on smaller tensors") from None
        return int(self.block.ctypes.data)


def _assign_cells(regions: Sequence[Region]) -> int:
    """Arguments that overlap share cells, by address. Those that nothing writes cannot race, and get none."""
    groups: list[list[Region]] = []
    for region in sorted((x for x in regions if 0 < x.span < ANYWHERE[1]), key=lambda region: region.start):
        if groups and region.start < max(other.start + other.span for other in groups[-1]):
            groups[-1].append(region)
        else:
            groups.append([region])
    used = 0
    for group in (group for group in groups if any(region.is_written for region in group)):
        unit, first = min(region.unit for region in group), group[0]
        is_one_view = len({(region.start, region.run, region.axes) for region in group}) == 1
        packed = (*(extent for _, extent in first.axes), -(-first.run // unit))
        for region in group:
            region.unit, region.first_cell = unit, used + (region.start - first.start) // unit
            region.cell_strides = (
                row_major_strides(packed) if is_one_view else [stride // unit for stride, _ in region.axes]
            )
        used += math.prod(packed) if is_one_view else -(-(max(x.start + x.span for x in group) - first.start) // unit)
    return used


class Tables:
    """The rows of one launch's sites and views, and for each site the range that needs no scan."""

    def __init__(self, sites: Sequence[Site], regions: dict[int, Region], shadow: Shadow) -> None:
        accesses = {number: site for number, site in enumerate(sites) if site.action is not None}
        for site in accesses.values():
            for region in (regions[k] for k in site.arguments or ()):
                region.unit = min(region.unit, site.size)
                region.is_written |= site.action in (Action.WRITE, Action.ATOMIC)
        cell_count = _assign_cells(list(regions.values()))
        on_chip = {site.buffer: Region(0, math.prod(site.buffer[1])) for site in accesses.values() if site.buffer}
        for region in on_chip.values():
            region.first_cell, cell_count = cell_count, cell_count + region.run
        cells, anywhere = shadow.reserve(cell_count), Region(*ANYWHERE)
        rows: dict[object, list[list[int]]] = {}
        for site in accesses.values():
            if (key := site.buffer or site.arguments) not in rows:
                chosen = [on_chip[site.buffer]] if site.buffer else [regions[k] for k in site.arguments or ()]
                rows[key] = [region.row(cells, bool(site.buffer)) for region in chosen or [anywhere]]
        self.views = {key: np.array(table, np.int64) for key, table in rows.items()}
        self.sites, self.quick = np.zeros((len(sites), len(SiteField)), np.int64), np.zeros((len(sites), 2), np.int64)
        for number, site in accesses.items():
            views = self.views[key := site.buffer or site.arguments]
            elements = math.prod(site.shape)
            self.sites[number] = elements, site.action or 0, site.size, site.traits, views.ctypes.data, len(views)
            first = rows[key][0]
            if not first[ViewField.CELLS] and not first[ViewField.RANK]:
                self.quick[number] = first[ViewField.START], max(first[ViewField.SPAN] - site.size + 1, 0)

    def sample(self, number: int, does: bool) -> None:
        self.sites[number, SiteField.TRAITS] &= ~int(Trait.SAMPLED)
        if does:
            self.sites[number, SiteField.TRAITS] |= Trait.SAMPLED
            self.quick[number] = 0
