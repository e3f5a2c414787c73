"""Lays buffers out in UB, L1 and L0, and reuses the room of those that are dead."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from bevel.analysis.footprints import with_nested
from bevel.analysis.uses import is_statement
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I32
from bevel.passes.plan_memory import Slot
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.dependences import core_regions, operands_of, versions_of
from bevel.targets.ascend.machine import SCOPES, Space, chip_of, rounded_up

_MOST_LISTED = 12


class Lives:
    """A buffer lives from the first to the last op of its own region that touches it. One with two versions lives
    throughout the region, since the next trip is filling it all the while."""

    def __init__(self, kernel: Kernel) -> None:
        self.spaces = chip_of(kernel).spaces
        self.slots: dict[Value, Slot] = {}
        self.whole: dict[Value, tuple[int, int]] = {}  # of its region
        self.heirs: list[tuple[Value, Value]] = []  # a result, and an operand that dies there
        self._measure(kernel.body, 0)

    def _measure(self, region: Region, clock: int) -> int:
        own = {op.result for op in region.ops if op.kind is ops.ALLOC and op.attrs["scope"] in SCOPES}
        first, times = clock, dict[Op, int]()
        for top in (op for op in region.ops if is_statement(op)):
            start = clock = times[top] = clock + 1
            for inner in top.regions:
                clock = self._measure(inner, clock)
            for buffer in (x for op in with_nested(top) for x in op.args if x in own) if own else ():
                self.slots.setdefault(buffer, Slot(buffer, (1,), buffer.type.size, start, clock)).last = clock
        self.whole.update(dict.fromkeys(own, (first, clock)))
        for op, time in times.items():
            result, *sources = [x for x in operands_of(op) if x[2]] if "in_step" in op.attrs else [None]
            if result and result[1] in own and self.slots[result[1]].first == time:
                like = [x for x in sources if x and x[1] in own and x[2] is result[2] is const(0)]
                dying = [x for _, x, _ in like if self.slots[x].last == time and x.type.size == result[1].type.size]
                self.heirs += [
                    (result[1], x) for x in dying if x.dtype.size == result[1].dtype.size and x is not result[1]
                ]
        return clock

    def demands(self, scope: str, doubled: Collection[Value]) -> tuple[list[Slot], dict[Value, Slot]]:
        """The room that is needed, and each buffer's share. A result may take over from an operand."""
        doubled = set(doubled)
        homes = {x: dataclasses.replace(slot) for x, slot in self.slots.items() if x.type.scope == scope}
        for buffer in (x for x in homes if x in doubled):
            homes[buffer].size, (homes[buffer].first, homes[buffer].last) = 2 * buffer.type.size, self.whole[buffer]
        settled = set(doubled)
        for heir, source in sorted(self.heirs, key=lambda pair: self.slots[pair[0]].first):
            if heir in homes and heir not in settled and source not in doubled:
                homes[source].last, homes[heir] = homes[heir].last, homes[source]
                settled.add(heir)
        return list(dict.fromkeys(homes.values())), homes

    def placed(self, scope: str, doubled: Collection[Value]) -> dict[Value, Slot]:
        """Room is reused only if it must be, since reuse makes pipes wait."""
        space, (slots, homes), doubled = self.spaces[scope], self.demands(scope, doubled), set(doubled)
        slots.sort(key=lambda slot: (slot.buffer not in doubled, -slot.size, slot.first))
        rooms = [rounded_up(slot.size, space.alignment) for slot in slots]
        if sum(rooms) > space.bytes:
            _first_fit(slots, rooms)
        else:
            for slot, offset in zip(slots, itertools.accumulate(rooms, initial=0)):
                slot.offset = offset
        return homes

    def fits(self, scope: str, doubled: Collection[Value]) -> bool:
        return peak(self.placed(scope, doubled).values()) <= self.spaces[scope].bytes


def _first_fit(slots: Sequence[Slot], rooms: Sequence[int]) -> None:
    """Give each in turn the lowest offset that is free for all its life. In NumPy, as there may be thousands."""
    firsts, lasts, starts, ends = np.zeros((4, len(slots)), np.int64)
    for k, (slot, room) in enumerate(zip(slots, rooms)):
        rivals = np.flatnonzero((firsts[:k] <= slot.last) & (slot.first <= lasts[:k]))
        rivals = rivals[starts[rivals].argsort()]
        free = np.maximum.accumulate(np.append(0, ends[rivals]))
        slot.offset = int(free[np.append(free[:-1] + slot.size <= starts[rivals], True).argmax()])
        firsts[k], lasts[k], starts[k], ends[k] = slot.first, slot.last, slot.offset, slot.offset + room


def peak(slots: Collection[Slot]) -> int:
    return max((slot.offset + slot.size for slot in slots), default=0)


def memory_plan(kernel: Kernel) -> dict[str, dict[Value, Slot]]:
    lives = Lives(kernel)
    doubled = {buffer for buffer in lives.slots if versions_of(buffer) > 1}
    return {scope: homes for scope in SCOPES if (homes := lives.placed(scope, doubled))}


@compiler_pass("plan memory")
def plan_npu_memory(kernel: Kernel, options: Options) -> Kernel:
    """Give each buffer an offset in its memory, from its live range."""
    offsets: dict[Op | None, int] = {}
    for scope, homes in memory_plan(kernel).items():
        if peak(homes.values()) > (space := chip_of(kernel).spaces[scope]).bytes:
            raise _overflow(kernel, scope, space, list(dict.fromkeys(homes.values())))
        offsets |= {buffer.op: slot.offset for buffer, slot in homes.items()}
    return rewrite(
        kernel, lambda r, op: r.copy(op, None, {**op.attrs, "offset": offsets[op]}) if op in offsets else None
    )


def _name_of(buffer: Value) -> str:
    return buffer.name if buffer.name and buffer.name.isidentifier() else "a tile"


def _overflow(kernel: Kernel, scope: str, space: Space, slots: Sequence[Slot]) -> BevelError:
    firsts, lasts, sizes = np.array([(slot.first, slot.last, slot.size) for slot in slots]).T
    fullest = max(firsts, key=lambda time: sizes[(firsts <= time) & (time <= lasts)].sum())
    worst = sorted((slot for slot in slots if slot.first <= fullest <= slot.last), key=lambda x: -x.size)
    places, needed = [slot.buffer.op.loc if slot.buffer.op else None for slot in worst], peak(slots)
    rows = [("buffer", "bytes", "versions", "line")] + [
        (_name_of(slot.buffer), f"{slot.size:,}", str(versions_of(slot.buffer)), str(at.line) if at else "")
        for slot, at in zip(worst[:_MOST_LISTED], places)
    ]
    width = max(len(row[0]) for row in rows)
    table = [f"{name:{width}}  {size:>9}  {versions:>8}  {line:>4}" for name, size, versions, line in rows]
    factor, lanes = 2, worst[0].buffer.type.lanes
    while (
        sum(x.size // factor if x.size > space.alignment * factor * 8 else x.size for x in worst) * needed
        > space.bytes * sum(x.size for x in worst)
        and factor < lanes
    ):
        factor *= 2
    message = (
        f"`{kernel.name}` needs {needed:,} bytes of {scope.upper()}, and {chip_of(kernel).name} has {space.bytes:,}"
    )
    hint = f"a block of {lanes // factor:,} lanes in place of {lanes:,} would fit"
    return BevelError(f"out-of-{scope}-memory", message, places[0], hint, table)


@compiler_pass("pipeline")
def materialise_versions(kernel: Kernel, options: Options) -> Kernel:
    """Turn versions into addresses, by a counter for each region that has them."""
    return _Materialiser(kernel).run()


class _Materialiser(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.cores = core_regions(kernel)

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        if region in self.cores:
            self.counters = {op: self.b.alloc(I32, (1,), "registers") for op in region.walk() if op.kind is ops.PARITY}
            for counter in self.counters.values():
                counter.name = "parity"
                self.b.put(counter, [const(0)], const(0))
        return super().inline(region, args)

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.PARITY:
            parity = b.get(self.counters[op], [const(0)])
            b.put(self.counters[op], [const(0)], b(ops.XOR, parity, 1))
            return [parity]
        if op.kind is not ops.ALLOC or "offset" not in op.attrs:
            return self.copy(op)
        address = Expr(b, self[op.one("version") or const(0)]) * op.result.type.size + op.attrs["offset"]
        return b.emit(
            ops.ALLOC, (), {x: op.attrs[x] for x in ("dtype", "shape", "scope")}, {"address": [address.value]}
        )
