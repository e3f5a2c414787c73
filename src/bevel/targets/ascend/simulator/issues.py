"""An instruction that a core issues again, with the same operands in the same modes, is the same work.

So its limits are checked, and its lanes and cost worked out, once. A transfer is also the same work wherever it lies
in the user's tensor. Hazards, poison and timing are found when the work runs, each time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from bevel.ir.nodes import Const, Op, Value
from bevel.targets.ascend.instructions import operands_of
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.machine import Pipe
from bevel.targets.ascend.simulator.core import Core, Work
from bevel.targets.ascend.simulator.memory import HostRows, Lanes

# All that an instruction may depend on.
MODES = "counts_lanes", "mask", "atomic", "saturates", "deq_scale", "pad_value", "scales"
modes_of = operator.attrgetter(*MODES)
_SIGNALS = ("SetFlag", "WaitFlag", "PipeBarrier", "CrossCoreSetFlag", "CrossCoreWaitFlag", "CrossCoreWaitFlagOn")
_MAX_WEIGHT, _OWN_WEIGHT = 1 << 23, 256  # in places of lanes, which take 8 bytes


class Site(NamedTuple):
    """What tells one issue of an instruction from another."""

    operands: Callable[[dict[Value, Any]], Hashable]
    pointer: Value | None  # to GM, which is left out of those
    has_modes: bool


def site_of(instruction: Op) -> Site | None:
    """None if the instruction only sets a mode, or does more than queue work."""
    name, fields = instruction.attrs["name"], list(operands_of(instruction))
    pointers = [value for letter, value, _ in fields if letter in "RW"]
    if (TABLE[name].pipe is Pipe.S and name not in _SIGNALS) or len(pointers) > 1:
        return None
    varying = [x for x in dict.fromkeys(instruction.args) if not isinstance(x, Const) and x not in pointers]
    floats = [x for x in varying if x.dtype.is_float and not x.type.scope]
    others = [x for x in varying if x not in floats]
    exact = operator.itemgetter(*others) if others else _nothing

    def with_floats(values: dict[Value, Any]) -> Hashable:
        return exact(values), *[values[x].tobytes() for x in floats]  # 0.0 equals -0.0, and a NaN equals nothing

    return Site(with_floats if floats else exact, pointers[0] if pointers else None, name not in _SIGNALS)


def _nothing(values: dict[Value, Any]) -> None:
    return None


class Issue(NamedTuple):
    """What an instruction did to its core."""

    work: Work | None
    before: int  # cycles of the scalar unit, before the work and after it
    after: int
    modes: tuple[Any, ...] | None  # if it changed them
    address: int = 0  # in the user's tensor
    addresses: range = range(0)  # at which it would have stayed inside that


class Issues(dict[Hashable, Issue]):
    weight = 0

    def record(self, key: Hashable, core: Core, issue: Callable[[], None], bounds: tuple[int, int] | None) -> None:
        """`bounds` are those of the user's tensor that it names, if any."""
        modes, earlier, core.issued = modes_of(core), core.scalar_cycles, (issued := list[tuple[Work, int]]())
        try:
            issue()
        finally:
            core.issued = None
        work, delay = issued[0] if issued else (None, 1 + earlier)
        if len(issued) > 1 or (bounds and work and not work.carry):
            return
        now, spans = modes_of(core), [*work.reads, *work.writes] if work else []
        made = Issue(
            work, delay - 1 - earlier, core.scalar_cycles - earlier * (not work), None if now == modes else now
        )
        if bounds and (rows := next((x for x in spans if isinstance(x, HostRows)), None)):
            made = made._replace(
                address=rows.address, addresses=range(bounds[0], bounds[1] - rows.moved(0).end + rows.address + 1)
            )
        self.weight += _OWN_WEIGHT + sum(x.weight for x in spans if isinstance(x, Lanes))
        if self.weight > _MAX_WEIGHT:
            self.clear()
            self.weight = 0
        self[key] = made
