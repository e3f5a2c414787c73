"""Which loops over registers can run all their iterations at once, and which registers must be kept in buffers."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bevel.analysis.footprints import with_nested
from bevel.analysis.ranges import Ranges
from bevel.frontends.tile.ascend.lowering.tables import Sum, Tables, grid
from bevel.frontends.tile.values.registers import LOAD_LANES, PICK, STORE_LANES
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.ir.rewrite import leaves
from bevel.ir.types import Array

_MAX_LOOPS = 3  # with that over the lanes, as many as a vector function has
_MAX_ITERATIONS = 1 << 10
_WORTH_KEEPING = 4  # ops
_SLOW = (ops.DIV, *ops.MATH.values())


class Axis(NamedTuple):
    """A loop as an axis of a parallel one."""

    loop: Op
    first: int
    step: int
    most: int  # iterations


Nest = tuple[Axis, ...]


class Footprint(NamedTuple):
    """The index of each lane in each iteration of a nest, to which `terms` add the same for all."""

    table: Array
    terms: dict[Value, int]


class Plan:
    """A *statement* is a store, or a value that is `kept`. All else is worked out again in each that uses it."""

    def __init__(self, kernel: Kernel) -> None:
        self.ranges = Ranges(kernel)
        self.order = list(kernel.body.walk())
        self.position = {op: k for k, op in enumerate(self.order)}
        self.parent = {inner: op for op in self.order for region in op.regions for inner in region.ops}
        self.of_registers = set[Value]()
        for op in self.order:
            if op.kind in (LOAD_LANES, ops.IOTA, ops.BROADCAST) or (op.is_pure and self.of_registers & {*op.args}):
                self.of_registers.add(op.result)
        self.nests: dict[Op, Nest] = {}  # of each op inside a loop that becomes an axis
        self.footprint = functools.cache(self._footprint)
        self._choose_loops(kernel.body)
        self.kept: set[Value] = set()
        self._choose_kept()

    def _choose_loops(self, region: Region) -> None:
        for op in region.ops:
            nests = dict(self._nested(op, ())) if op.kind is ops.FOR and op.body.holds(STORE_LANES) else {}
            if nests and all(nests.values()) and self._has_no_backward_dependence(nests):
                self.nests.update(nests)
            else:
                for inner in op.regions:
                    self._choose_loops(inner)

    def _nested(self, loop: Op, outer: Nest) -> Iterator[tuple[Op, Nest]]:
        """Each op in it with its axes, or with none if it cannot have any."""
        start, stop, step = loop.bounds
        is_fixed = not outer or all(self._is_outside(x, outer[0].loop) for x in leaves(stop, lambda op: op.is_pure))
        if loop.results or not (is_fixed and isinstance(start, Const) and isinstance(step, Const) and step.number > 0):
            yield loop, ()
            return
        most = max(len(range(start.number, self.ranges[stop].hi, step.number)), 1 + (not isinstance(stop, Const)))
        nest = (*outer, Axis(loop, start.number, step.number, most))
        fits = len(nest) <= _MAX_LOOPS and math.prod(x.most for x in nest) <= _MAX_ITERATIONS
        runs = not isinstance(stop, Const) or stop.number > start.number
        yield loop, nest if fits and runs else ()
        written = {x for inner in with_nested(nest[0].loop) for x in ops.buffers_written(inner)}
        for op in loop.body.ops:
            if op.kind is ops.FOR:
                yield from self._nested(op, nest)
            else:
                is_read = op.kind is ops.GET and op.buffer not in written
                yield op, nest if op.is_pure or is_read or op.kind in (LOAD_LANES, STORE_LANES) else ()

    def _is_outside(self, value: Value, loop: Op) -> bool:
        return (definition := value.op or value.owner) is None or loop not in self._enclosing(definition)

    def _enclosing(self, op: Op) -> list[Op]:
        """Itself, and the ops that it is in."""
        return [op, *self._enclosing(self.parent[op])] if op in self.parent else [op]

    def _footprint(self, access: Op, nest: Nest) -> Footprint | None:
        index, extents = access.args[1], [x.most for x in nest]
        counters = {x.loop.counter: x.first + x.step * at for x, at in zip(nest, grid([*extents, 1]))}
        table, terms = Sum.of(index, Tables(counters))
        if any(x.shape or (nest and not self._is_outside(x, nest[0].loop)) for x in terms):
            return None
        return Footprint(np.broadcast_to(table, (*extents, *(index.shape or [1]))), terms)

    def _has_no_backward_dependence(self, nests: dict[Op, Nest]) -> bool:
        """Each statement is to run for all iterations before the next. So no access may come after a later one
        of an earlier iteration, and no two iterations may store to one element."""
        accesses = [op for op in nests if op.kind in (LOAD_LANES, STORE_LANES)]
        for one, other in itertools.combinations_with_replacement(accesses, 2):
            if one.buffer is other.buffer and STORE_LANES in (one.kind, other.kind):
                shared = sum(x is y for x, y in zip(nests[one], nests[other]))
                first, second = (self.footprint(op, nests[op]) for op in (one, other))
                if first is None or second is None or first.terms != second.terms:
                    return False
                if _comes_later(first.table, second.table, shared):
                    return False
        return True

    def _choose_kept(self) -> None:
        """`users` has, for each value, the statements that need it, and whether any takes its lanes out of order."""
        users, costs = defaultdict[Value, dict[Op, bool]](dict), self._costs()
        writers = defaultdict[Value, list[Op]](list)
        for op in self.order:
            for buffer in ops.buffers_written(op):
                writers[buffer].append(op)
        for op in reversed(self.order):
            if op.kind is STORE_LANES:
                needs = {op: False}
            elif op.results and op.results[0] in self.of_registers:
                needs = users[value := op.result]
                if op.kind is LOAD_LANES:
                    is_kept = any(self._spoils(x, op, *need) for x in writers[op.buffer] for need in needs.items())
                else:
                    is_repeated = len(needs) > 1 or any(self._is_in_a_further_loop(user, op) for user in needs)
                    is_kept = op.kind is ops.REDUCE or (costs[value] > 0 and any(needs.values()))
                    is_kept |= is_repeated and costs[value] >= _WORTH_KEEPING
                if is_kept:
                    self.kept.add(value)
                    needs = {op: False}
            else:
                continue
            for place, x in enumerate(op.args):
                for user, is_moved in needs.items():
                    users[x][user] = users[x].get(user, False) or is_moved or (op.kind is PICK and place == 0)

    def _costs(self) -> dict[Value, int]:
        """The arithmetic on data that lies behind each value, up to a limit."""
        costs, data = defaultdict[Value, int](int), set[Value]()
        for op in self.order:
            if op.kind in (LOAD_LANES, ops.REDUCE):
                data.add(op.result)
            elif op.is_pure and not data.isdisjoint(op.args):
                data.add(op.result)
                own = _WORTH_KEEPING if op.kind in _SLOW else op.kind not in (PICK, ops.BITCAST)
                costs[op.result] = min(own + sum(costs[x] for x in op.args), _WORTH_KEEPING)
        return costs

    def _is_in_a_further_loop(self, user: Op, definition: Op) -> bool:
        around = self._enclosing(definition)
        return any(op.kind in (ops.FOR, ops.WHILE) and op not in around for op in self._enclosing(user))

    def _spoils(self, write: Op, load: Op, user: Op, is_moved: bool) -> bool:
        """Whether it may change what was loaded before `user` has read all of that."""
        around = self._enclosing(load)
        outermost = next(op for op in reversed(self._enclosing(user)) if op not in around or op is user)
        last = max(self.position[op] for op in with_nested(outermost))
        if not self.position[load] < self.position[write] <= last:
            return False
        if write.kind is not STORE_LANES:
            return True
        read, written = (self.footprint(op, self.nests.get(op, ())) for op in (load, write))
        if read is None or written is None or read.terms != written.terms:
            return True
        if write is user and outermost is user and not is_moved and np.array_equal(read.table, written.table):
            return False
        return bool(np.isin(read.table, written.table).any())


def _comes_later(one: Array, other: Array, shared: int) -> bool:
    """Whether `one` has an index that `other` has in an earlier iteration of the first so many axes."""
    rows: Sequence[Array] = [x.reshape(math.prod(x.shape[:shared]), -1) for x in (one, other)]
    indices, first = np.unique(rows[1], return_index=True)
    found = np.searchsorted(indices, rows[0]).clip(max=len(indices) - 1)
    earliest = first[found] // rows[1].shape[1]
    return bool(((indices[found] == rows[0]) & (earliest < np.arange(len(rows[0]))[:, None])).any())
