"""Finds two blocks of an explicit kernel that touch the same bytes of GM, one of them writing, with nothing between."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bevel.errors import BevelError
from bevel.ir.types import Array
from bevel.targets.ascend.simulator.core import Group, Record
from bevel.targets.ascend.simulator.memory import HostLog, HostRows

_READ, _WRITTEN, _UPDATED = 1, 2, 4  # atomic updates may meet one another
_CLASHES = {_READ: _WRITTEN | _UPDATED, _WRITTEN: _READ | _WRITTEN | _UPDATED, _UPDATED: _READ | _WRITTEN}


class Races:
    """For each byte of the storages that may be written, it keeps marks, and what the last block left there."""

    def __init__(self, storages: Sequence[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, end in sorted(storages):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            else:
                merged.append([start, end])
        self.marks = {start: np.zeros((2, end - start), np.uint8) for start, end in merged}
        self.earlier: list[tuple[int, HostRows, int, Record]] = []

    def _marks_of(self, rows: HostRows) -> Array | None:
        for start, marks in self.marks.items():
            if start <= rows.address and rows.end <= start + marks.shape[1]:
                strides = marks.shape[1], rows.pitch, 1
                return np.ndarray((2, rows.rows, rows.width), np.uint8, marks, rows.address - start, strides)
        return None

    def add(self, block: int, group: Group, log: HostLog) -> None:
        own = []
        for rows, (pipe, place, is_write) in log.whole if self.marks else ():
            if (marks := self._marks_of(rows)) is not None:
                kind = _UPDATED if rows.atomic else _WRITTEN if is_write else _READ
                own.append((marks, (block, rows, kind, group.queues[pipe].log[place - 1])))
                clashes = marks[0] & _CLASHES[kind]
                if kind == _WRITTEN and clashes.any():  # writes of the same bytes may land in any order
                    clashes = clashes[(clashes != _WRITTEN) | (marks[1] != rows.read())]
                if clashes.any():
                    raise self._race(*own[-1][1])
        for marks, access in own:
            marks[0] |= access[2]
            if access[2] == _WRITTEN:
                marks[1] = access[1].read()
            self.earlier.append(access)

    def _race(self, block: int, rows: HostRows, kind: int, record: Record) -> BevelError:
        other, _, its_kind, its = next(x for x in self.earlier if x[2] & _CLASHES[kind] and rows.meets(x[1]))
        verbs = ["reads" if x == _READ else "writes" for x in (kind, its_kind)]
        message = f"`{record.name}` in block {block} {verbs[0]} {rows.where}, which `{its.name}` in block {other}"
        message += f"{f' (line {its.loc.line})' if its.loc else ''} {verbs[1]} too"
        return BevelError("hazard", message, record.loc, "blocks run at the same time; give each its own part")
