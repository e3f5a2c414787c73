"""A run of a vector function that a user wrote. Its instructions run one at a time, so each access can be checked."""

from __future__ import annotations

import numpy as np

from bevel.errors import BevelError, Location
from bevel.ir.types import Array
from bevel.targets.ascend.isa.registers.unit import VectorUnit
from bevel.targets.ascend.machine import Pipe
from bevel.targets.ascend.simulator.core import Core, Work
from bevel.targets.ascend.simulator.memory import Lanes


class SerialUnit(VectorUnit):
    """Accesses are numbered from 1. A set of loads is an integer, with a bit for each."""

    def __init__(self, core: Core, work: Work) -> None:
        super().__init__(core, work)
        self.mask = core.mask  # as of its issue
        self.last_squeeze: int | None = None  # its bytes, until they are stored
        self.unflushed: dict[object, tuple[int, Location | None]] = {}  # where each unaligned store ended
        self.sources = 0  # the loads that the current instruction waits for, through its registers
        self._lines: list[Location | None] = [None]
        self._last: Array | None = None  # for each byte of UB, its last load and its last store
        self._ordered = [0, 0]  # the loads, and the stores, up to these are behind a barrier
        self._feeding_stores = self._retired = 0

    def barrier(self, earlier: str, later: str) -> None:
        """Once a store has ended, so have the loads that it waited for."""
        now = len(self._lines) - 1
        if earlier in ("VEC_LOAD", "VEC_ALL") and later.startswith("VEC"):
            self._ordered[0] = now
        if earlier in ("VEC_STORE", "VEC_ALL") and later.startswith("VEC"):
            self._ordered[1], self._retired = now, self._feeding_stores

    def access(self, name: str, span: Lanes, is_write: bool, stored: Array | None = None) -> None:
        """A store of what is there already may land in either order."""
        self._last = np.zeros((2, span.memory.size), np.int32) if self._last is None else self._last
        (loads, at), (stores, _), number = span.among(self._last[0]), span.among(self._last[1]), len(self._lines)
        if (store := int(stores[at].max())) > self._ordered[1] and not _is_there(span, stored):
            raise self._hazard(name, span, is_write, "STORE", store)
        if is_write and loads[at].max() > self._ordered[0]:
            waited_for = self.sources | self._retired
            for load in np.unique(loads[at]).tolist():
                if load > self._ordered[0] and not waited_for >> load & 1 and not _is_there(span, stored):
                    raise self._hazard(name, span, is_write, "LOAD", load)
        step = Work(name, Pipe.V, () if is_write else [span], [span] if is_write else (), loc=self.loc)
        self.core.order(self.core.queues[Pipe.V], step)
        self._lines.append(self.loc)
        if is_write:
            stores[at], self._feeding_stores = number, self._feeding_stores | self.sources
        else:
            loads[at], self.sources = number, self.sources | 1 << number

    def _hazard(self, name: str, span: Lanes, is_write: bool, earlier: str, number: int) -> BevelError:
        at, later = self._lines[number], "STORE" if is_write else "LOAD"
        other = f"a {earlier.lower()}{f' (line {at.line})' if at else ''} of the same vector function"
        message = f"`{name}` {'writes' if is_write else 'reads'} {span.where}, which {other} may still be "
        mode = "_".join("VST" if x == "STORE" else "VLD" for x in (earlier, later))
        hint = f"`vf.mem_bar(mode=pl.MemBarMode.{mode})` would order them"
        return self.fault("hazard", message + ("writing" if earlier == "STORE" else "reading"), hint)

    def finish(self) -> None:
        for _, where in self.unflushed.values():
            message = "the last bytes of this store never reach UB"
            raise BevelError("unfinished-store", message, where, "end it with `vf.store_unalign_post`")


def _is_there(span: Lanes, stored: Array | None) -> bool:
    return stored is not None and np.array_equal(stored, span.read())
