"""Runs an instrumented kernel: in the interpreter, until that has cost as much as compiling, and then natively."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bevel.ir import interpreter, ops
from bevel.ir.address_space import array_at
from bevel.ir.lockstep import Lockstep, can_run_at_once
from bevel.ir.nodes import Const, Kernel, Op, Region
from bevel.ir.printer import to_text
from bevel.ir.types import INT_OF_WIDTH, Array
from bevel.passes.runner import Options
from bevel.runtime.arguments import Packer
from bevel.runtime.program import Grid, Source
from bevel.targets.cpu.target import Executable, build
from bevel.tools.check.records import State
from bevel.tools.check.scan import compiled_scan

# They gain little on instrumented code, and cost compile time.
_SKIPPED_PASSES = frozenset(["mem2reg", "split_loops", "fold_known_values", "prefetch_streams"])
# Costs are counted, not timed, so that a run can be repeated. The unit is the interpreter's time for one small op.
_COMPILING_AN_OP, _ELEMENTS_PER_UNIT, _ACCESS = 700, 2000, 8
Handler = Callable[[int, int, int], bool | None]


class TooSlow(Exception):
    """The launch has been undone, and is to be started again."""


def _own_cost(op: Op) -> float:
    elements = max((x.type.elements for x in (*op.args, *op.results) if not x.type.scope), default=1)
    is_costly = op.kind in (*ops.ACCESSES, ops.REDUCE, ops.SCAN, ops.DOT) and "strides" not in op.named
    return (1 + elements / _ELEMENTS_PER_UNIT) * (_ACCESS if is_costly else 1)


def _least_cost(region: Region) -> float:
    def cost(op: Op) -> float:
        times = 0
        if op.kind is ops.PARALLEL:
            times = 1 if all(map(can_run_at_once, op.body.walk())) else math.prod(op.shape)
        elif op.kind is ops.FOR and len(bounds := [x.number for x in op.bounds if isinstance(x, Const)]) == 3:
            times = len(range(*bounds)) if bounds[2] > 0 else 0
        return _own_cost(op) + (times and times * _least_cost(op.body))

    return sum(map(cost, region.ops))


class Engine:
    def __init__(self, kernel: Kernel, names: Sequence[str], fuses_floats: bool, waits: bool) -> None:
        self.kernel, self.names, self.fuses_floats = kernel, [*names, "state"], fuses_floats
        self.costs = {region: sum(map(_own_cost, region.ops)) for region in kernel.body.walk_regions()}
        self.budget = 0.0 if waits else _COMPILING_AN_OP * sum(len(region.ops) for region in self.costs)
        self.least_cost, self.can_be_undone = _least_cost(kernel.body), not kernel.body.holds(ops.PRINT)
        self._variants: dict[frozenset[str], Executable] = {}

    @functools.cached_property
    def _source(self) -> Source:
        return Source(to_text(self.kernel, locations=True), lambda: self.kernel)

    def run(self, grid: Grid, args: Sequence[Any], state: Array, handler: Handler) -> None:
        """`state` is the start of one block that holds all the records."""
        if self.least_cost * math.prod(grid) < self.budget:
            packer = Packer([param.dtype for param in self.kernel.params], self.names)
            return _Interpretation(self, state, handler).run(packer.for_interpreter(*grid, [*args, state]))
        self.budget, refuted = 0, frozenset[str]()
        while True:
            if refuted not in self._variants:
                options = Options(_SKIPPED_PASSES, refuted, self.fuses_floats)
                self._variants[refuted] = build(self._source, self.names, options, in_order=True)
            if (failed := self._variants[refuted].launch(*grid, [*args, state])) is None:
                return None
            refuted |= {failed}


class _Interpretation:
    def __init__(self, engine: Engine, state: Array, handler: Handler) -> None:
        self.engine, self.state, self.handler, self.spent = engine, state, handler, 0.0
        self.records = range(*np.lib.array_utils.byte_bounds(state if state.base is None else state.base))
        self.overwritten: list[tuple[Array, Array]] = []

    def run(self, launch: interpreter.Launch) -> None:
        engine, count = self.engine, math.prod(launch.grid)

        def make(*args: Any) -> _Program:
            if (done := args[2]) and engine.can_be_undone and self.spent * count / done > engine.budget:
                raise TooSlow
            return _Program(self, *args)

        try:
            interpreter.interpret(engine.kernel, launch, make=make)
            engine.budget -= self.spent
        except TooSlow:
            engine.budget = 0
            writer = interpreter.Program(engine.kernel, launch, 0, lambda: None)
            for addresses, old in reversed(self.overwritten):
                writer.write(addresses, old)
            raise


class _Program(Lockstep):
    def __init__(self, whole: _Interpretation, *args: Any) -> None:
        super().__init__(*args)
        self.whole = whole

    def run(self, region: Region, args: Sequence[Array]) -> list[Array]:
        whole = self.whole
        whole.spent += whole.engine.costs[region]
        if whole.spent > whole.engine.budget and whole.engine.can_be_undone:
            raise TooSlow
        return super().run(region, args)

    def step(self, op: Op) -> Sequence[Array]:
        if meaning := op.kind.meaning:  # most ops, so it is worth going past the base classes
            values = self.values
            return [np.asarray(meaning(op, *[x.array if type(x) is Const else values[x] for x in op.args]))]
        if op.kind is ops.CALL:
            return self.call(*(int(self[x]) for x in op.args))
        is_dense = (op.kind is ops.LOAD or op.kind is ops.STORE) and "mask" not in op.named and not op.args[0].shape
        if is_dense and not self.iterations and (address := int(self[op.pointer])) in self.whole.records:
            dtype = op.pointer.dtype.target.numpy
            record = array_at(address, op.shape, dtype, [int(self[x]) * dtype.itemsize for x in op.many("strides")])
            if op.kind is ops.LOAD:
                return [record.copy()]
            record[...] = self[op.values[0]]
            return []
        return super().step(op)

    def call(self, function: int, _: int, event: int, number: int, program: int, *more: int) -> Sequence[Array]:
        state = self.whole.state
        if function == state[State.SCAN]:
            compiled_scan().launch(1, 1, 1, [self.whole.records.start])
        else:
            self.whole.handler(event, number, program)
        return []

    def write(self, addresses: Array, values: Array) -> None:
        old = self.read(addresses, INT_OF_WIDTH[8 * values.itemsize])
        self.whole.overwritten.append((addresses, old))
        super().write(addresses, values)
