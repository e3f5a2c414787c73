"""How many neighbouring iterations of a parallel loop can share one access."""

from __future__ import annotations

from collections.abc import Iterable

from bevel.analysis.ranges import Range, Ranges
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value
from bevel.ir.rewrite import OnDemand, leaves
from bevel.targets.cuda.machine import VECTOR_BYTES


class _Alignments(OnDemand[int]):
    def __init__(self, kernel: Kernel, ranges: Ranges) -> None:
        super().__init__()
        self.ranges, self.multiples = ranges, dict(zip(kernel.params, kernel.attrs.get("multiples", ())))

    def inputs(self, value: Value) -> Iterable[Value]:
        op = value.defined_by(ops.ADDPTR, ops.BITCAST, ops.SELECT)
        return [x for x in op.args if x.dtype.is_pointer] if op else ()

    def compute(self, value: Value) -> int:
        size = value.dtype.target.size
        inherited = min((self.memo[x] for x in self.inputs(value)), default=int(self.multiples.get(value, 1)))
        step = value.defined_by(ops.ADDPTR)
        return min(inherited, self.ranges[step.args[1]].multiple * size) if step else max(inherited, size)


def alignment(kernel: Kernel, ranges: Ranges, pointer: Value) -> int:
    """In bytes. Any pointer is taken to be aligned to its own elements."""
    return _Alignments(kernel, ranges)[pointer]


class Along(OnDemand[int | None]):
    """What each value gains from one iteration to the next along an axis of a loop, if that is a constant.

    A sum may wrap, but not inside a vector whose first element is aligned, which `width` requires too.
    """

    def __init__(self, kernel: Kernel, loop: Op, axis: int) -> None:
        super().__init__()
        (body,) = loop.regions
        self.kernel, self.inside, self.ranges = kernel, set(body.walk()), Ranges(kernel)
        self.memo.update({index: int(k == axis) for k, index in enumerate(body.params)})
        self.ranges.memo[body.params[axis]] = Range(0, 1 << 30, VECTOR_BYTES)  # as the first of a vector is

    def inputs(self, value: Value) -> Iterable[Value]:
        op = value.op
        return op.operands if op is not None and (op.is_pure or op in self.inside) else ()

    def compute(self, value: Value) -> int | None:
        op, steps = value.op, [self.memo[x] for x in self.inputs(value)]
        if op is None or (op not in self.inside and not op.is_pure):
            return None if value.owner in self.inside else 0
        if op.regions or op.kind in (ops.ATOMIC, ops.FETCH_UPDATE, ops.CLOCK) or None in steps:
            return None
        if not any(steps):
            return 0
        x, y = steps[0] or 0, steps[-1] or 0
        if op.kind in (ops.ADD, ops.ADDPTR, ops.SUB) and not value.dtype.is_float:
            return x - y if op.kind is ops.SUB else x + y
        if op.kind is ops.MUL and isinstance(op.args[1], Const) and value.dtype.is_int:
            return int(x * op.args[1].number)
        keeps_step = op.kind is ops.CAST and value.dtype.is_int and op.args[0].dtype.is_int and value.dtype.bits > 8
        return x if keeps_step else None

    def width(self, op: Op) -> int:
        """Of a load, a store, or an element of a buffer in shared memory."""
        if op.kind in (ops.LOAD, ops.STORE):
            pointer, size = op.args[0], op.args[0].dtype.target.size
            is_run = self[pointer] == 1 and "volatile" not in op.attrs
            return min(alignment(self.kernel, self.ranges, pointer), VECTOR_BYTES) // size if is_run else 1
        buffer, indices = op.args[0], ops.element_indices(op)
        if [self[index] for index in indices] != [0] * (len(buffer.shape) - 1) + [1]:
            return 1
        return min(
            VECTOR_BYTES // buffer.dtype.size, self.ranges[indices[-1]].multiple, buffer.shape[-1] & -buffer.shape[-1]
        )

    def constancy(self, mask: Value) -> int:
        """The longest aligned runs over which a mask does not change."""
        parts = leaves(mask, lambda op: op.kind in (ops.AND, ops.OR, ops.XOR) and self[op.result] != 0)
        return min(map(self._constancy_of_part, parts))

    def _constancy_of_part(self, mask: Value) -> int:
        op = mask.op
        if self[mask] == 0:
            return VECTOR_BYTES
        if (
            op is not None
            and op.kind in (ops.LT, ops.LE)
            and [self[x] for x in op.args] == ([1, 0] if op.kind is ops.LT else [0, 1])
        ):
            return min(VECTOR_BYTES, *(self.ranges[x].multiple for x in op.args))
        return 1


def global_accesses(loop: Op) -> list[Op]:
    return [op for op in loop.regions[0].walk() if op.kind in ops.ACCESSES]


def contiguous_axis(kernel: Kernel, loop: Op) -> tuple[int, int] | None:
    """The axis along which the loop's accesses to global memory are neighbours, and the widest vector there."""
    for axis in reversed(range(len(loop.shape))):
        along = Along(kernel, loop, axis)
        if runs := [op for op in global_accesses(loop) if along[op.args[0]] == 1]:
            return axis, max(1 if op.kind is ops.ATOMIC else along.width(op) for op in runs)
    return None
