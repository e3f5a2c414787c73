"""Accesses to shared memory that a warp makes together, as matrices of 8 x 8 elements of 16 bits.

Thread `4g + c` holds the elements `2c` and `2c + 1` of row g of each matrix, or of column g if it is transposed. Those
are the layouts of the tensor cores. Each row is 16 bytes anywhere in the buffer, and one thread gives its address.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from bevel.analysis.contiguity import Contiguity
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Op, Value
from bevel.ir.types import Shape
from bevel.targets.gpu.instructions import LDMATRIX, STMATRIX
from bevel.targets.gpu.layouts import LANE_BITS, Layout
from bevel.targets.gpu.lower.threads import Threads
from bevel.targets.gpu.machine import WARP
from bevel.targets.gpu.ops import PACK, is_shared

_SIDE, _ROW_BYTES = 8, 16


class Matrices(NamedTuple):
    axis: int  # of the loop, along which the rows lie
    number: int
    is_transposed: bool
    word: Sequence[Op] = ()  # the reads by which one iteration takes a whole word, if it does

    @property
    def iterations(self) -> int:
        """That share a word."""
        return 1 if self.word else 2

    def first_of_row(self, t: Threads, access: Op, loop: Op, local: Sequence[Expr]) -> Value:
        """The offset that this thread gives: that of another's element, which starts the row."""
        layout, row, matrix = Layout.of(loop), t.thread & _SIDE - 1, t.thread >> 3 & self.number - 1
        holder = (t.thread & -WARP) + (row >> 1 if self.is_transposed else row << 2)
        own, t.env = t.env, ChainMap({}, t.env)  # type: ignore[assignment]
        for axis, index in enumerate(loop.body.params):
            start = layout.thread_part(axis, holder) + layout.local_part(axis, local[axis])
            further = layout.local_part(axis, self.iterations * matrix + (row & 1 if self.is_transposed else 0))
            t.env[index] = (start + further if axis == self.axis else start).value
        t.visit_all(_working_out(access, loop))
        offset, t.env = t.offset(access.buffer, [t.e(t[index]) for index in access.indices]), own
        return offset

    def move(self, t: Threads, access: Op, offset: Value, values: Sequence[Value]) -> Sequence[Value]:
        attrs = {"count": self.number} | ({"transposed": True} if self.is_transposed else {})
        if access.kind is ops.GET:
            return t.b.emit(LDMATRIX, [t.view(access.buffer), offset], attrs)
        return t.b.emit(STMATRIX, [t.view(access.buffer), t.b(PACK, *values), offset], attrs)


def _working_out(access: Op, loop: Op) -> list[Op]:
    """The loop's ops that its indices need."""
    needed, found = set(access.indices), []
    for op in reversed(loop.body.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


def as_matrices(
    t: Threads, facts: Contiguity, loop: Op, shape: Shape, guards: Sequence[Value], neighbours: Sequence[Sequence[Op]]
) -> dict[Op, Matrices]:
    """For a loop that runs over this shape. Whole warps must pass or fail the `guards`."""
    layout, params = Layout.of(loop), loop.body.params
    lanes, axis = layout.threads[:LANE_BITS], layout.pairs_axis
    words = [group for group in neighbours if len(group) * group[0].buffer.dtype.size == 4]
    if by_words := bool(words) and all(lanes) and lanes[:2] == ((lanes[0][0], 0), (lanes[0][0], 1)):
        axis = lanes[0][0]
    iterations = 1 if by_words else 2
    if axis is None or (extent := layout.local_extent(axis, shape[axis])) % (2 * iterations):
        return {}
    count = 2 if extent % (4 * iterations) else 4
    spans = [max((2 << bit for k, bit in lanes if k == at), default=1) for at in range(len(params))]
    spans[axis] = max(spans[axis], 1 << layout.local_part(axis, iterations * count - 1).bit_length())
    if any(facts.along(guard, index).constancy < span for guard in guards for index, span in zip(params, spans)):
        return {}
    elements = [op for op in loop.body.walk() if op.kind in ops.ELEMENT_OPS]
    written = [op for op in elements if op.kind is not ops.GET]

    def is_row(access: Op, index: Value, step: int = 1) -> bool:
        *rows, column = (facts.along(x, index) for x in access.indices)
        side = _ROW_BYTES // access.buffer.dtype.size
        is_run = column.step == step and min(column.length * step, column.multiple) >= side
        return is_run and access.buffer.shape[-1] % side == 0 and all(row.constancy * step >= side for row in rows)

    def suits(op: Op) -> bool:
        home = ops.allocation_of(op.buffer)
        return (
            {ops.GET: "loads_matrices", ops.PUT: "stores_matrices"}.get(op.kind) in t.kernel.attrs
            and is_shared(op.buffer)
            and (by_words or op.buffer.dtype.size == 2)
            and 0 < len(op.indices) == len(op.buffer.shape)
            and all(x.is_pure for x in _working_out(op, loop))
            and all(
                x is op or ops.allocation_of(x.buffer) is not home for x in (elements if op in written else written)
            )
        )

    other = lanes[2][0]
    has_columns = lanes[2:] == tuple((other, bit) for bit in range(3))
    if by_words:
        words = [word for word in words if all(map(suits, word)) and is_row(word[0], params[axis], len(word))]
        # The word is read where the loop first wants any of it, so its address must be known by then.
        words = [word for word in words if min(word, key=loop.body.ops.index) is word[0]]
        found = {op: Matrices(axis, count, False, word) for word in words for op in word}
    else:
        found = {
            op: Matrices(axis, count, not is_row(op, params[axis]))
            for op in loop.body.ops
            if op in elements and suits(op)
            if is_row(op, params[axis]) or (has_columns and is_row(op, params[other]))
        }
    # Iterations that go together must not overwrite each other's temporaries.
    return found if all(op in found or params[axis] in op.indices for op in written) else {}
