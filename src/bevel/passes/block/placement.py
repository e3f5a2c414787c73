"""Decides, for `bufferize`, which tiles get a buffer and which carried tiles can be updated in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bevel.analysis.footprints import values_used
from bevel.analysis.masks import walked_axes
from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value

_VIEWS = (ops.IOTA, ops.INSIDE, ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.TAKE, ops.CONCAT, ops.SLICE)
_COSTLY = (ops.DIV, ops.REM, ops.DIVU, ops.REMU, ops.MULHIU, ops.POPCOUNT)
_MAX_RECOMPUTED = 48  # ops in the expression of one element


def swaps_last_axes(op: Op) -> bool:
    return op.kind is ops.TRANSPOSE and op.attrs["order"] == ops.swapped(tuple(range(len(op.shape))))


def moves_inner_axis(op: Op) -> bool:
    """Whether neighbours in a transpose's result are far apart in its operand."""
    return (
        op.kind is ops.TRANSPOSE and op.attrs["order"][walked_axes(op.shape)[-1]] != walked_axes(op.args[0].shape)[-1]
    )


class Placement:
    """A *lazy* tile has no buffer: each user recomputes its elements. Views and cheap index arithmetic are lazy."""

    def __init__(self, kernel: Kernel) -> None:
        self.users: dict[Value, list[Op | None]] = defaultdict(list)  # None is a yield
        self.lazy: dict[Value, int] = {}
        self._sources: dict[Value, frozenset[Value]] = {}
        self._ranges = Ranges(kernel)
        self._regions: dict[Op | None, Region] = {op: x for x in kernel.body.walk_regions() for op in x.ops}
        everything = list(kernel.body.walk())
        for op in everything:
            for operand in op.operands:
                self.users[operand].append(op)
            for value in (value for region in op.regions for value in region.yields):
                self.users[value].append(None)
        for op in everything:
            if len(op.results) == 1 and op.result.shape and self._may_be_lazy(op):
                cost = 1 + sum(self.lazy.get(arg, 0) for arg in op.args)
                if cost <= _MAX_RECOMPUTED and not any(
                    self._needs_buffer(user, op.result) for user in self.users[op.result]
                ):
                    self.lazy[op.result] = cost
                    self._sources[op.result] = frozenset().union(*map(self.sources, op.args))

    def sources(self, value: Value) -> frozenset[Value]:
        """The tiles with buffers that reading this value reads."""
        return self._sources[value] if value in self.lazy else frozenset([value] if value.shape else [])

    def unsure_axes(self, op: Op) -> list[int]:
        """Those along which the part of a slice or an insert may reach outside the whole."""
        found = []
        for axis, (n, first, stride) in enumerate(zip(*ops.window_of(op), op.attrs["strides"])):
            reach, last = (n - 1) * stride, op.args[0].shape[axis] - 1
            found += [] if self._ranges[first].within(max(-reach, 0), last - max(reach, 0)) else [axis]
        return found

    def may_be_cut(self, op: Op) -> bool:
        """Whether an edge of the whole may run through that part."""
        return any(ops.window_of(op)[0][axis] > 1 for axis in self.unsure_axes(op))

    def _may_be_lazy(self, op: Op) -> bool:
        if op.kind is ops.SLICE and self.may_be_cut(op):  # one test for the tile keeps its indices affine
            return False
        if moves_inner_axis(op) and self.sources(op.args[0]):
            users = self.users[op.result]
            return swaps_last_axes(op) and all(x and x.kind is ops.DOT and x.addend is not op.result for x in users)
        is_index_arithmetic = not any(value.dtype.is_float for value in (*op.args, op.result))
        return op.kind in _VIEWS or (op.kind.elementwise and is_index_arithmetic and op.kind not in _COSTLY)

    def _needs_buffer(self, user: Op | None, value: Value) -> bool:
        if user is None:
            return False
        if user.kind is ops.DOT:
            op = value.op
            if value in user.factors:  # a gemm reads a transposed buffer as it lies
                return not (op and moves_inner_axis(op) and swaps_last_axes(op) and op.args[0] not in self.lazy)
            return not (op and op.kind is ops.BROADCAST and not op.args[0].shape)
        if user.kind is ops.RESHAPE:
            return ops.source_axes(user) is None
        if user.kind is ops.TRANSPOSE:
            return moves_inner_axis(user) and value.op is not None and any(map(self.sources, value.op.args))
        return user.kind in (ops.REDUCE, ops.SCAN) or (user.kind is ops.GATHER and value is user.args[0])

    def is_spent(self, insert: Op) -> bool:
        """Whether nothing else reads the tile that it inserts into. In a loop, the next iteration may."""
        return self.users[insert.args[0]] == [insert] and self._regions.get(insert.args[0].op) is self._regions[insert]

    def updated_in_place(self, body: Region, params: Sequence[Value], yields: Sequence[Value]) -> dict[Value, Value]:
        """Maps a yielded tile to its parameter, where it can be written straight over that parameter's buffer."""
        position = {op: index for index, op in enumerate(body.ops)}
        reads: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
        for top, index in position.items():
            if not (top.results and top.results[0] in self.lazy):
                for value in values_used(top):
                    for source in self.sources(value):
                        reads[source].append((index, value))
        kept = {source for value in body.yields for source in self.sources(value)}
        homes: dict[Value, Value] = {}
        for param, value in zip(params, yields):
            op = value.op
            if op is None or op not in position or not param.shape:
                continue
            if value in self.lazy or value in homes or param in kept:
                continue
            chain = [value]  # of inserts, each into the one before
            while op.kind is ops.INSERT and (inner := op.args[0].defined_by(ops.INSERT)) in position:
                if inner is None or not self.is_spent(op):
                    break
                op = inner
                chain.append(op.result)
            late = [(index, read) for index, read in reads[param] if index >= position[op]]
            is_last_reader = all(index == position[op] and read is param for index, read in late)
            if is_last_reader and len(late) <= _reads_in_step(op, param, value):
                homes |= dict.fromkeys(chain, param)
        return homes


def _reads_in_step(op: Op, param: Value, result: Value) -> int:
    """How many of the op's uses of `param` read each element only before that of `result` is written."""
    if op.kind.elementwise:
        return op.args.count(param)
    if op.kind is ops.INSERT:
        return int(op.args[0] is param)
    if op.kind is ops.FOR:
        return int(op.inits[op.results.index(result)] is param and op.args.count(param) == 1)
    return int(op.kind is ops.DOT and op.addend is param)
