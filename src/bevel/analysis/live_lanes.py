"""Which elements of each tile someone needs. Demand flows backward, as literals that hold on every needed element."""

from __future__ import annotations

import heapq

from bevel.analysis.masks import ALL_LANES, Literals, Masks, all_moved, edges_of, fewer, forward_axes, walked_axes
from bevel.analysis.ranges import Ranges
from bevel.analysis.scopes import Scopes
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.folding import is_identity
from bevel.ir.nodes import Effect, Kernel, Op, Value, whole_box
from bevel.ir.rewrite import flows_into


class LiveLanes:
    def __init__(self, kernel: Kernel) -> None:
        self.scopes = Scopes(kernel)
        self.masks = Masks(Builder(), Ranges(kernel))
        self._demand: dict[Value, Literals] = {}
        self._pending: list[tuple[int, Value]] = []  # latest first, so that most values are met once
        for op in kernel.body.walk():
            if op.kind not in ops.CONTROL and (_runs_regardless(op) or not op.results[0].shape):
                self._pass_on(op, ALL_LANES)
        while self._pending:
            value = heapq.heappop(self._pending)[1]
            if (sources := flows_into(value)) is not None:
                for source in sources:
                    self._need(source, self[value])
            elif value.op is not None:
                self._pass_on(value.op, self[value])

    def __getitem__(self, value: Value) -> Literals:
        return self._demand.get(value, ALL_LANES)

    def chosen(self, op: Op) -> Value | None:
        """The only operand of a `select` that a needed element ever takes."""
        true, false, _ = self.masks[op.condition]
        return op.choices[0] if true <= self[op.result] else op.choices[1] if false <= self[op.result] else None

    def unscaled(self, op: Op) -> Value | None:
        """The `x` of `x * mask`, if the mask is true on every needed element."""
        for x, switch in (op.args, op.args[::-1]):
            sides = self.masks.switched(switch)
            if any(is_identity(op.kind, on) and literals <= self[op.result] for literals, on, _ in sides):
                return x
        return None

    def _need(self, value: Value, literals: Literals) -> None:
        definition = value.op or value.owner
        if not value.shape or definition is None:
            return
        if value in self._demand:
            literals &= self._demand[value]
            if literals == self._demand[value]:
                return
        # A literal that cannot be known where the value is made may differ from one use of the value to the next.
        axes = {axis: axis for axis in walked_axes(value.shape)}
        usable = (literal for literal in literals if self.scopes.is_available(literal.value, definition))
        self._demand[value] = fewer(all_moved(usable, axes))
        heapq.heappush(self._pending, (-value.serial, value))

    def _pass_on(self, op: Op, demand: Literals) -> None:
        if op.kind in ops.ACCESSES:
            self._through_access(op, demand)
        elif op.kind is ops.SELECT and op.result.shape:
            true, false, _ = self.masks[op.condition]
            chosen = self.chosen(op)
            for operand, more in zip(op.args, (ALL_LANES, true, false)):
                if chosen is None or operand is chosen:
                    self._need(operand, demand | more)
        elif op.kind is ops.DOT:
            self._through_dot(op, demand)
        else:
            passed = demand if op.kind.elementwise or op.kind is ops.MAP else ALL_LANES
            if op.args and (axes := forward_axes(op)) is not None:
                passed = all_moved(demand, {new: old for old, new in axes.items()})
                passed |= self.masks.of_box(op, op.args[0].shape)
            for operand in op.operands:
                self._need(operand, passed)

    def _through_access(self, op: Op, demand: Literals) -> None:
        """Only a box skips elements. So each one in the box needs its mask, and its address too if it is active."""
        visited = self.masks.of_box(op, op.shape) | (ALL_LANES if _runs_regardless(op) else edges_of(demand))
        for mask in op.many("mask"):
            self._need(mask, visited)
        for operand in op.args + op.many("unless"):
            self._need(operand, visited | self.masks.of_access(op))
        for fill in op.many("fill"):
            self._need(fill, demand)

    def _through_dot(self, op: Op, demand: Literals) -> None:
        a, b, addend = op.args
        rank = len(op.shape)
        for operand, inner in ((a, rank - 1), (b, rank - 2)):
            needed = all_moved(demand, {axis: axis for axis in range(rank) if axis != inner})
            if "depth" in op.named:
                box = list(whole_box(operand.shape))
                (box[inner],) = op.box("depth")
                needed |= self.masks.edges(tuple(box), operand.shape)
            self._need(operand, needed)
        self._need(addend, demand)


def _runs_regardless(op: Op) -> bool:
    return not op.results or Effect.ORDERS in op.effect or Effect.WRITES in op.effect
