"""Takes out the moves between lanes that cancel, so that only what a store needs is worked out.

The hardware keeps a narrow element in a slot of a wide lane, a predicate in every fourth bit and a total in lane 0,
and a kernel spends instructions on packing those. A pick of evenly spaced lanes is pushed up through arithmetic, until
it meets the move that it undoes, or a load. So `vsts(p, vcvt(x, "float16"), dist="PK_B32")` stores `cast(x)`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from bevel.analysis.footprints import with_nested
from bevel.frontends.tile.ascend.lowering.tables import Line, Tables
from bevel.frontends.tile.values.registers import LOAD_LANES, PICK, REGISTER_SCOPE, STORE_LANES
from bevel.ir import ops
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import FALSE, TRUE, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import OnDemand, Rewriter, reachable
from bevel.ir.types import Array

_WAYS = (1, 2, 4)  # in which a store may be dealt out
_MAX_WOVEN = 64  # ops deep


def cancel_shuffles(kernel: Kernel) -> Kernel:
    return _Canceller(kernel).run()


def _length(value: Value) -> int:
    return value.shape[0] if value.shape else 1


def _as_range(table: Array) -> range | None:
    line = Line.through(table, table.shape)
    if line is None or not any(line.steps):
        return None if line is None else range(line.first, line.first + 1)
    return range(line.first, line.first + line.steps[0] * len(table), line.steps[0])


class _Window(OnDemand[Value]):
    """Some of the lanes of each tile. One lane is a scalar."""

    def __init__(self, owner: _Canceller, lanes: range) -> None:
        super().__init__()
        self.owner, self.lanes = owner, lanes
        self.index = owner.counting(lanes)

    def inputs(self, value: Value) -> Iterable[Value]:
        op = value.op if value.shape else None
        if op is None or not (op.kind.elementwise or op.kind in (PICK, ops.BROADCAST)):
            return ()
        return op.args[op.kind is PICK :]

    def compute(self, value: Value) -> Value:
        op, args = value.op, [self.memo[x] for x in self.inputs(value)]
        if op is None or not value.shape:
            return value
        if op.kind is ops.IOTA or op.kind is ops.BROADCAST:
            return args[0] if args else self.index
        self.owner.b.loc = op.loc
        if op.kind is PICK:
            return self.owner.pick(op.args[0], args[0])
        return self.owner.like(op, args) if args else self.owner.b(PICK, value, self.index)


class _Canceller(Rewriter):
    """A tile whose lanes are all alike becomes a scalar."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.tables, self.windows = Tables(), dict[range, _Window]()
        self.held: dict[tuple[Value, Hashable], Value] = {}  # what the variables that hold registers have now

    def counting(self, lanes: range) -> Value:
        if len(lanes) == 1:
            return const(lanes.start)
        return Line(lanes.start, (lanes.step,)).at(self.b, [self.b(ops.IOTA, shape=(len(lanes),))])

    def window(self, value: Value, lanes: range) -> Value:
        if not value.shape or lanes == range(_length(value)):
            return value
        if lanes not in self.windows:
            self.windows[lanes] = _Window(self, lanes)
        loc, found = self.b.loc, self.windows[lanes][value]
        self.b.loc = loc
        return found

    def like(self, op: Op, args: Sequence[Value]) -> Value:
        made = unbroadcast(self.b.emit(op.kind, args, op.attrs)[0])
        return self.tables.uniform(made) or made

    def pick(self, tile: Value, index: Value) -> Value:
        table = self.tables.of_lanes(index, _length(index))
        if (lanes := None if table is None else _as_range(table)) is not None:
            return self.window(tile, lanes)
        if not tile.shape:
            return tile
        return self.tables.uniform(made := self.b(PICK, tile, index)) or made

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        held, self.held = self.held, dict(self.held)
        results = super().inline(region, args)
        self.held, self.windows = held, {}
        return results

    def visit_all(self, sequence: Iterable[Op]) -> None:
        """Arithmetic comes as early as it can, so that it reads what was loaded before a store overwrites that."""
        places = dict[Op | None, int]()
        for place, op in enumerate(sequence := list(sequence)):
            places[op] = max((places.get(x.op, -1) for x in op.args), default=-1) if op.is_pure else place
        super().visit_all(sorted(sequence, key=places.__getitem__))

    def visit(self, op: Op) -> Sequence[Value]:
        if op.regions:
            written = {x for inner in with_nested(op) for x in ops.buffers_written(inner)}
            kept = {key: x for key, x in self.held.items() if key[0] not in written}
            self.held = self.held if op.kind is ops.IF else kept
            results, self.held = self.copy(op), kept
            return results
        if op.kind is LOAD_LANES or op.kind is STORE_LANES:
            return self.access(op)
        if not op.is_pure or not any(x.shape for x in (*op.args, *op.results)):
            return self.copy(op)
        args = self.each(op.args)
        if op.kind is ops.BROADCAST:
            return args
        if op.kind is ops.REDUCE:
            return [self.reduce(op, args[0])]
        return [self.pick(*args) if op.kind is PICK else self.like(op, args)]

    def reduce(self, op: Op, tile: Value) -> Value:
        """If the even lanes are first combined with the odd, it is a reduction of both."""
        pairs = tile.defined_by(ops.COMBINERS[op.attrs["combine"]]) if tile.shape else None
        whole = pairs and self.woven(pairs.args, {})
        return self.b(op.kind, whole or self.b.broadcast(tile, op.args[0].shape), **op.attrs)

    def access(self, op: Op) -> Sequence[Value]:
        buffer, index, *rest = self.each(op.args)
        if buffer.type.scope != REGISTER_SCOPE:
            return self.store(buffer, index, *rest) if rest else self.b.emit(op.kind, [buffer, index])
        table = self.tables[index]
        key = op.buffer, index if table is None else int(table[0])
        if not rest:
            return [self.held[key]] if key in self.held else self.b.emit(op.kind, [buffer, index])
        for other in [x for x in self.held if x[0] is op.buffer]:
            if other == key or table is None or isinstance(other[1], Value):
                del self.held[other]
        if rest[1] is TRUE:
            self.held[key] = rest[0]
        return self.store(buffer, index, *rest)

    def store(self, buffer: Value, index: Value, value: Value, enabled: Value) -> Sequence[Value]:
        """Only the lanes that are known to be enabled. Interleaved values are stored whole if they can be."""
        lanes, table = range(_length(index)), self.tables.of_lanes(enabled, _length(index))
        if enabled is FALSE:
            return []
        if table is not None:
            lanes = _as_range(np.flatnonzero(table)) or lanes
        ways = [[lanes[k::n] for k in range(n)] for n in _WAYS if len(lanes) % n == 0]
        parts = next((x for x in ways if all(self.is_in_order(self.window(value, y)) for y in x)), [lanes])
        whole = self.woven([self.window(value, part) for part in parts], {}) if len(parts) > 1 else None
        for part in [lanes] if whole else parts:
            at, holds = self.window(index, part), self.window(enabled, part)
            self.b.emit(STORE_LANES, [buffer, at, whole or self.window(value, part), holds])
        return []

    def is_in_order(self, tile: Value) -> bool:
        """Whether no fixed move is left, but for evenly spaced lanes of what was loaded."""
        parts = reachable([tile], lambda x: x.op.args if x.shape and x.op and x.op.kind.elementwise else ())
        tables = (self.tables[op.args[1]] for x in parts if x.shape and (op := x.defined_by(PICK)))
        return all(table is None or _as_range(table) for table in tables)

    def woven(
        self, tiles: Sequence[Value], memo: dict[tuple[Value, ...], Value | None], depth: int = 0
    ) -> Value | None:
        """The tile that has their lanes in turn, if they are one expression of the lanes of one load in turn."""
        if (key := tuple(tiles)) not in memo:
            memo[key] = self._weave(tiles, memo, depth) if depth < _MAX_WOVEN else None
        return memo[key]

    def _weave(self, tiles: Sequence[Value], memo: dict[tuple[Value, ...], Value | None], depth: int) -> Value | None:
        first, made = tiles[0], [x.op for x in tiles if x.op and x.shape]
        if len(made) < len(tiles):
            return first if not first.shape and len(set(tiles)) == 1 else None
        model = made[0]
        if any(op.kind is not model.kind or op.attrs != model.attrs for op in made):
            return None
        if model.kind is PICK and len({op.args[0] for op in made}) == 1:
            tables = [table for op in made if (table := self.tables[op.args[1]]) is not None]
            lanes = _as_range(np.stack(tables, -1).ravel()) if len(tables) == len(made) else None
            return self.window(model.args[0], lanes) if lanes else None
        if not model.kind.elementwise:
            return None
        args = [found for each in zip(*(op.args for op in made)) if (found := self.woven(each, memo, depth + 1))]
        return self.like(model, args) if len(args) == len(model.args) else None
