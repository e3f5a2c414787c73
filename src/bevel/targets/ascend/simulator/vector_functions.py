"""Runs a compiled vector function. A loop's iterations run all at once, except for what the loop carries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.ir import ops
from bevel.ir.nodes import Op, Region, Value
from bevel.ir.types import I32
from bevel.targets.ascend.instructions import Decoded, decoded
from bevel.targets.ascend.isa.registers.compute import accumulated
from bevel.targets.ascend.isa.registers.unit import PREFIX, VectorUnit
from bevel.targets.ascend.isa.registers.values import Mask, Register
from bevel.targets.ascend.isa.vector import HALVES
from bevel.targets.ascend.machine import ELEMENTS, Element

_ON_INTEGERS = {ops.ADD: np.add, ops.SUB: np.subtract, ops.MUL: np.multiply}  # quicker than their meanings


def _depth(region: Region) -> int:
    return max((1 + _depth(op.body) for op in region.ops if op.regions), default=0)


def _at_iteration(x: Any, iteration: int, depth: int) -> Any:
    """Of the loop whose axis has those of `depth` loops and the lanes after it."""
    if not isinstance(x, Register | Mask):
        return x
    parts: list[Any] = list(x)
    axis = -2 - depth
    return type(x)(*(y.take([iteration], axis) if np.ndim(y) >= -axis and y.shape[axis] > 1 else y for y in parts))


class _Accumulation(NamedTuple):
    """All that a loop does in turn: `total = name(total, term, mask)`, and perhaps a `Select` by `kept`."""

    name: str
    element: Element
    term: Value
    mask: Value
    kept: Value | None


def _accumulation(loop: Op, in_turn: Sequence[Op]) -> _Accumulation | None:
    names = [op.attrs.get("name", "").removeprefix(PREFIX) for op in in_turn]
    if names[:1] not in (["Add"], ["Max"], ["Min"]) or names[1:] not in ([], ["Select"]) or len(loop.carried) > 1:
        return None
    (total,), step, last = loop.carried, in_turn[0], in_turn[-1]
    element, terms = ELEMENTS[step.attrs["types"][0]], [x for x in step.args if x is not total]
    if len(terms) != 2 or total is step.args[2] or loop.body.yields != last.results or element in HALVES:
        return None
    if last is not step and (last.args[:2] != (step.result, total) or last.attrs["types"] != step.attrs["types"]):
        return None
    return _Accumulation(names[0], element, terms[0], terms[1], None if last is step else last.args[2])


class Compiled:
    def __init__(self, function: Op) -> None:
        (self.body,) = function.regions
        everything = list(self.body.walk())
        inside = {x for op in everything for x in (*op.results, *(y for region in op.regions for y in region.params))}
        self.arguments = list(dict.fromkeys(x for op in everything for x in op.args if x not in inside))
        self.instructions: dict[Op, Decoded] = {op: decoded(op) for op in everything if "name" in op.attrs}
        self.depth, self.stages = _depth(self.body), {op: self._stages(op) for op in everything if op.regions}
        self.accumulations = {loop: _accumulation(loop, in_turn) for loop, (_, in_turn) in self.stages.items()}

    @staticmethod
    def _stages(loop: Op) -> tuple[list[Op], list[Op]]:
        """Its ops that can run at once, and those that must go one iteration at a time."""
        (body,), later = loop.regions, set(loop.carried)
        for op in body.ops:
            later.update(() if later.isdisjoint(op.args) else op.results)
        return [op for op in body.ops if later.isdisjoint(op.args)], [op for op in body.ops if later & set(op.args)]

    def run(self, unit: VectorUnit, values: dict[Value, Any]) -> None:
        """`values` has a tensor for each buffer among the arguments."""
        unit.axes = self.depth
        self._run(unit, values, self.body.ops, self.depth)

    def _run(self, unit: VectorUnit, values: dict[Value, Any], work: Sequence[Op], depth: int) -> None:
        for op in work:
            if op in self.instructions:
                unit.loc = op.loc or unit.work.loc
                values.update(zip(op.results, [self._issue(unit, values, op)]))
            elif op.kind in _ON_INTEGERS and op.args[0].dtype is I32:
                values[op.results[0]] = np.asarray(_ON_INTEGERS[op.kind](values[op.args[0]], values[op.args[1]]))
            elif op.kind.meaning:
                values[op.results[0]] = np.asarray(op.kind.meaning(op, *[values[x] for x in op.args]))
            else:
                self._loop(unit, values, op, depth - 1)

    def _issue(self, unit: VectorUnit, values: dict[Value, Any], op: Op) -> Any:
        (issue, fields, mode), operands = self.instructions[op], list[Any]()
        for letter, value, offset, element in fields:
            x = values[value]
            if offset is not None:
                operands += [x if x.dtype == element else x._replace(dtype=element), values[offset]]
            else:
                operands.append(x.viewed(element) if letter == "v" else x.view(element) if letter == "e" else x)
        return issue(unit, *operands, *mode)

    def _loop(self, unit: VectorUnit, values: dict[Value, Any], loop: Op, depth: int) -> None:
        count, outer = int(values[loop.stop]), unit.trips
        carried, (at_once, in_turn) = [values[x] for x in loop.inits], self.stages[loop]
        if count > 0:
            values[loop.counter] = np.arange(count, dtype=np.int32).reshape(-1, *[1] * depth)
            unit.trips *= count
            self._run(unit, values, at_once, depth)
            unit.trips = outer
        if count > 1 and (total := self._accumulated(unit, values, loop, count, depth)):
            values[loop.result] = total
            return
        needed = {x: values[x] for op in in_turn if count > 0 for x in op.args if x in values and x.op not in in_turn}
        for iteration in range(count if in_turn else 0):
            own = {x: _at_iteration(y, iteration, depth) for x, y in needed.items()} | dict(zip(loop.carried, carried))
            self._run(unit, own, in_turn, depth)
            carried = [own[x] for x in loop.body.yields]
        values.update(zip(loop.results, carried))

    def _accumulated(
        self, unit: VectorUnit, values: dict[Value, Any], loop: Op, count: int, depth: int
    ) -> Register | None:
        """The loop of a reduction, in one step."""
        if (found := self.accumulations[loop]) is None:
            return None
        total, term = (values[x].viewed(found.element) for x in (loop.inits[0], found.term))
        kept = values[found.kept] if found.kept else None
        if values[found.mask].is_full_at != term.size or (kept and kept.poison is not None):
            return None
        return accumulated(unit, found.name, total, term, kept, count, -2 - depth)
