"""Lays buffers out in one block of scratch memory, and reuses the room of those that are dead."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.analysis.footprints import with_nested
from bevel.analysis.lifetimes import Lifetimes, Slot, peak
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I64, Shape, pointer_to, row_major_strides
from bevel.passes.lanes import lane_address
from bevel.passes.runner import Options, compiler_pass

ALIGNMENT = 64
# After each buffer: room for a whole vector to be read at its last element. It also keeps buffers whose sizes are
# powers of two from competing for the same cache sets.
_SLACK = 128


@compiler_pass("plan memory")
def plan_memory(kernel: Kernel, options: Options) -> Kernel:
    """Place buffers in scratch by their live ranges, and turn their elements into private loads and stores."""
    slots = memory_plan(kernel)

    return _Flattener(kernel, {slot.buffer: slot.offset for slot in slots}).run(scratch=peak(slots))


def _strides(buffer: Value) -> Shape:
    return row_major_strides(buffer.shape, buffer.op.attrs.get("pitch") if buffer.op else None)


def _padded_size(alloc: Op) -> int:
    buffer = alloc.result
    elements = buffer.shape[0] * _strides(buffer)[0] if len(buffer.shape) > 1 else buffer.type.lanes
    return math.ceil(elements * buffer.dtype.size / ALIGNMENT) * ALIGNMENT + _SLACK


def memory_plan(kernel: Kernel) -> list[Slot]:
    lifetimes = Lifetimes(kernel, _padded_size)
    for region in kernel.body.walk_regions():
        own = lifetimes.allocated_in(region)
        for loop in (op for op in region.ops if op.kind is ops.PARALLEL):
            _find_heirs(loop, own, *lifetimes.steps[loop])
    placed: list[Slot] = []
    active: list[Slot] = []
    for slot in sorted(lifetimes.slots.values(), key=lambda slot: (slot.first, slot.heir_of is None, -slot.size)):
        active = sorted((other for other in active if other.last >= slot.first), key=lambda other: other.offset)
        if slot.heir_of in active and slot.heir_of is not None:
            slot.offset = slot.heir_of.offset
            active.remove(slot.heir_of)
        else:
            for other in active:
                if slot.offset + slot.size > other.offset:
                    slot.offset = max(slot.offset, other.offset + other.size)
        active.append(slot)
        placed.append(slot)
    return placed


def _find_heirs(loop: Op, slots: dict[Value, Slot], start: int, end: int) -> None:
    """A buffer born in a loop can take the place of one that dies there, if each lane reads before it writes."""
    (body,), lane_by_lane = loop.regions, dict[Value, list[int]]()
    strays = {arg for op in body.ops for inner in list(with_nested(op))[1:] for arg in inner.args}
    for position, op in enumerate(body.ops):
        if op.args and op.args[0] in slots:
            indices = tuple(x for x in ops.element_indices(op) if not isinstance(x, Const))
            lane_by_lane.setdefault(op.args[0], []).append(position)
            if (
                op.kind not in (ops.GET, ops.PUT)
                or indices != body.params
                or op.args[0].type.lanes != math.prod(loop.shape)
            ):
                strays.add(op.args[0])
    usable = [slots[buffer] for buffer in lane_by_lane if buffer not in strays]
    dying = [slot for slot in usable if slot.last == end and slot.first < start]
    for heir in (slot for slot in usable if slot.first == start):
        for old in dying:
            is_read_first = lane_by_lane[old.buffer][-1] < lane_by_lane[heir.buffer][0]
            if is_read_first and _form(old) == _form(heir):
                heir.heir_of = old
                dying.remove(old)
                break


def _form(slot: Slot) -> tuple[int, int, Shape]:
    return slot.size, slot.buffer.dtype.size, _strides(slot.buffer)


class _Flattener(Rewriter):
    def __init__(self, kernel: Kernel, offsets: dict[Value, int]) -> None:
        super().__init__(kernel)
        self.offsets = offsets

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.ALLOC:
            start = b(ops.ADDPTR, b(ops.SCRATCH), self.offsets.get(op.result, 0))
            return [b.bitcast(start, pointer_to(op.result.dtype))]
        if op.kind not in _ON_POINTERS and op.kind is not ops.FETCH_UPDATE:
            return self.copy(op)
        buffer, values = op.args[0], self.each(op.args[1 : 1 if op.kind is ops.GET else 2])
        indices = self.each(op.args[1 + len(values) :])
        strides = _strides(buffer) if len(indices) == len(buffer.shape) else (1,)
        pointer = lane_address(b, self[buffer], [const(stride, I64) for stride in strides], indices)
        if op.kind is ops.FETCH_UPDATE:  # volatile, so that the iterations take their turns
            (old,) = b.emit(ops.LOAD, [pointer], {"shape": (), "private": True, "volatile": True})
            new = values[0] if op.attrs["combine"] == "swap" else b(ops.COMBINERS[op.attrs["combine"]], old, values[0])
            b.emit(ops.STORE, [pointer, new], {"shape": (), "private": True})
            return [old]
        shape = values[0].shape if values else op.shape
        attrs, named = {**op.attrs, "shape": shape, "private": True}, {"strides": [const(1, I64)] * len(shape)}
        return b.emit(_ON_POINTERS[op.kind], [pointer, *values], attrs, named)


_ON_POINTERS = {ops.GET: ops.LOAD, ops.PUT: ops.STORE, ops.ACCUMULATE: ops.UPDATE}
