"""One run of a vector function. To the pipes it is one piece of work on V, but its accesses to UB are not ordered."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from bevel.errors import BevelError, Location
from bevel.ir.types import Array
from bevel.targets.ascend.isa.numbers import clamped
from bevel.targets.ascend.isa.table import BYTE, declare
from bevel.targets.ascend.machine import C_NAMES, Element, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import Lanes

F = TypeVar("F", bound=Callable[..., Any])
PREFIX = "Reg::"


def instruction(name: str, operands: str, text: str) -> Callable[[F], F]:
    """It takes a `VectorUnit` in place of a core, and returns its result, which `text` calls `out`.

    Two more letters are for operands: a register (v), which like a tensor has a type in `T`, and a mask (m).
    """
    return declare(PREFIX + name, Pipe.V, operands, text, Cost(1))


class VectorUnit:
    def __init__(self, core: Core, work: Work) -> None:
        self.core, self.work, self.loc = core, work, work.loc
        self.cycles, self.trips = 0.0, 1  # each instruction is run for `trips` iterations at once
        self.axes = 0  # of iterations, in a register that has an axis of cores before them
        self.saturates = core.saturates
        self.unordered: list[tuple[Lanes, Location | None]] = []  # the stores since the last barrier

    def fault(self, name: str, message: str, hint: str | None = None) -> BevelError:
        return BevelError(name, message, self.loc, hint)

    def spend(self, cycles: float = 1) -> None:
        self.cycles += cycles * self.trips

    def saturated(self, result: Array) -> Array:
        """Of the 950's arithmetic, only that in half follows control bit 48."""
        return clamped(result) if self.saturates and result.dtype == np.float16 else result

    def of_type(self, name: str, allowed: Collection[Element], *dtypes: Element) -> None:
        if dtypes and (dtypes[0] not in allowed or dtypes.count(dtypes[0]) < len(dtypes)):
            found = " and ".join(dict.fromkeys(C_NAMES.get(x, str(x)) for x in dtypes))
            hint = f"it takes {', '.join(C_NAMES.get(x, str(x)) for x in allowed)}"
            message = f"{self.core.chip.name} has no `{name}` on registers of {found}"
            raise self.fault("unsupported-dtype", message, hint)

    def access(self, name: str, span: Lanes, is_write: bool, stored: Array | None = None) -> None:
        """A store of what is there already may land in either order."""
        for earlier, at in self.unordered:
            if _overlap(span, earlier) and (stored is None or not np.array_equal(stored, span.read())):
                kind, where = "STORE" if is_write else "LOAD", f" (line {at.line})" if at else ""
                message = f"`{name}` {'writes' if is_write else 'reads'} {span.where}, which a store{where} of the same"
                hint = f"LocalMemBar<VEC_STORE, VEC_{kind}> would order them"
                raise self.fault("hazard", f"{message} vector function may still be writing", hint)
        step = Work(name, Pipe.V, () if is_write else [span], [span] if is_write else (), loc=self.loc)
        self.core.order(self.core.queues[Pipe.V], step)
        if is_write:
            self._note_store(span)

    def _note_store(self, span: Lanes) -> None:
        """One line's stores in a row are kept as one, so that a long loop does not make a long list."""
        for k, (earlier, at) in enumerate(self.unordered):
            if earlier.end == span.start and earlier.is_dense and span.is_dense and at == self.loc:
                self.unordered[k] = Lanes(span.memory, BYTE, slice(earlier.start, span.end)), at
                return
        self.unordered.append((span, self.loc))


def _overlap(one: Lanes, other: Lanes) -> bool:
    if one.end <= other.start or other.end <= one.start:
        return False
    return (one.is_dense and other.is_dense) or np.isin(one.bytes, other.bytes).any().item()


def call(core: Core, name: str, body: Callable[[Any], object], kind: type[VectorUnit] = VectorUnit) -> None:
    """`body` runs when the pipe reaches it, so it must have captured its scalars."""
    if not core.chip.has_registers:
        raise core.fault("unsupported-op", f"{core.chip.name} has no vector functions", "use the target `ascend-950`")

    def effect() -> None:
        body(unit)
        work.cost, work.effect = Cost(unit.cycles), None  # or only the garbage collector could free them

    work = Work(name, Pipe.V, effect=effect, loc=core.loc)
    unit = kind(core, work)
    core.issue(work)
