"""Neighbours in shared memory that one iteration reads, as for `tl.split` or for inline PTX on packed elements."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import row_major_strides
from bevel.targets.gpu.machine import VECTOR_BYTES
from bevel.targets.gpu.ops import is_shared


def delinearised(kernel: Kernel) -> Kernel:
    """A reshape reads by one index that counts through the buffer. This gives an index for each axis where it can."""
    loops = [op for op in kernel.body.walk() if op.kind is ops.PARALLEL]
    found = {op: axes for loop in loops for op in loop.body.ops if (axes := _terms_by_axis(op, loop))}

    def rule(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op not in found:
            return None
        indices = []
        for terms in found[op]:
            index: Value = const(0)
            for variable, factor in sorted(terms.items(), key=lambda term: term[0] is None):
                index = r.b(ops.ADD, index, factor if variable is None else r.b(ops.MUL, r[variable], factor))
            indices.append(index)
        return [r.b.get(r[op.buffer], indices)]

    return rewrite(kernel, rule) if found else kernel


_Terms = Counter[Value | None]  # the factor of each of a loop's indices, and under None the constant


def _terms(value: Value, loop: Op) -> _Terms | None:
    if isinstance(value, Const):
        return Counter({None: int(value.number)})
    if value in loop.body.params:
        return Counter({value: 1})
    if cast := value.defined_by(ops.CAST):
        return _terms(cast.args[0], loop) if cast.args[0] in loop.body.params and value.dtype.size >= 4 else None
    op = value.defined_by(ops.ADD, ops.MUL)
    left, right = (_terms(x, loop) for x in op.args) if op else (None, None)
    if not (op and left and right) or min(*left.values(), *right.values()) < 0:
        return None
    if op.kind is ops.ADD:
        return left + right
    return Counter({x: factor * right[None] for x, factor in left.items()}) if right.keys() == {None} else None


def _terms_by_axis(read: Op, loop: Op) -> list[_Terms] | None:
    if read.kind is not ops.GET or not is_shared(read.buffer) or not len(read.indices) == 1 < len(read.buffer.shape):
        return None
    if not (left := _terms(read.indices[0], loop)) or min(left.values()) < 0:
        return None
    most: dict[Value | None, int] = {None: 1, **{x: n - 1 for x, n in zip(loop.body.params, loop.shape)}}
    axes = []
    for stride, extent in zip(row_major_strides(read.buffer.shape), read.buffer.shape):
        terms = +Counter({x: factor // stride for x, factor in left.items()})
        left = +Counter({x: factor % stride for x, factor in left.items()})
        if sum(most[x] * factor for x, factor in terms.items()) >= extent:  # it would carry into the axis before
            return None
        axes.append(terms)
    return axes


def neighbouring_reads(body: Region, ranges: Ranges) -> list[list[Op]]:
    """Groups of `get`s, in the order of their addresses, that are one aligned vector each."""
    written = {ops.allocation_of(x) for op in body.walk() for x in ops.buffers_written(op)}
    rows: dict[tuple[Value, ...], dict[int, Op]] = defaultdict(dict)
    for op in body.ops:
        if op.kind is ops.GET and op.indices and is_shared(op.buffer) and ops.allocation_of(op.buffer) not in written:
            add = op.indices[-1].defined_by(ops.ADD)
            start, offset = add.args if add and isinstance(add.args[1], Const) else (op.indices[-1], None)
            rows[op.buffer, *op.indices[:-1], start][getattr(offset, "number", 0)] = op
    groups = []
    for (buffer, *_, start), reads in rows.items():
        size = min(VECTOR_BYTES // buffer.dtype.size, ranges[start].multiple, buffer.shape[-1] & -buffer.shape[-1])
        while size > 1:
            for first in [x for x in reads if x % size == 0 and reads.keys() >= set(range(x, x + size))]:
                groups.append([reads.pop(first + k) for k in range(size)])
            size //= 2
    return groups
