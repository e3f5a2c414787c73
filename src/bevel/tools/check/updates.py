"""Finds the writes that add to their own element, as `bins[key] += 1` does."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import OnDemand, reachable

_ADDS = (ops.ADD, ops.SUB)


class _Numbering(OnDemand[int]):
    """Value numbering that sees through what the tile language makes of one statement of its threads: guards, repeated
    loads, and temporaries between two loops over the threads."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.numbers, self.puts = dict[Hashable, int](), dict[Value, list[Op]]()
        for op in kernel.body.walk():
            if op.kind is ops.PUT and op.buffer.type.scope == "thread":
                self.puts.setdefault(op.buffer, []).append(op)

    def copied(self, value: Value) -> Sequence[Value]:
        """The value that this one only hands on, if there is one."""
        if (get := value.defined_by(ops.GET)) and len(puts := self.puts.get(get.buffer, [])) == 1:
            return [puts[0].value] * (puts[0].value.serial < value.serial)
        if guard := value.defined_by(ops.IF):
            return [guard.regions[0].yields[guard.results.index(value)]]
        return cast.args if (cast := value.defined_by(ops.CAST, ops.BROADCAST)) else ()

    def inputs(self, value: Value) -> Iterable[Value]:
        return self.copied(value) or (value.op.args if value.op and not value.op.regions else ())

    def compute(self, value: Value) -> int:
        key: Hashable = value
        if same := self.copied(value):
            return self.memo[same[0]]
        if (op := value.op) and len(op.results) == 1 and not op.regions and op.kind not in (ops.ALLOC, ops.ATOMIC):
            key = op.kind, frozenset(op.attrs.items()), *(self.memo[x] for x in op.args)
        elif value.owner and value.owner.kind is ops.PARALLEL:
            key = value.owner.shape, value.owner.body.params.index(value)
        return self.numbers.setdefault(key, len(self.numbers))


def updates(kernel: Kernel) -> set[Op]:
    numbering = _Numbering(kernel)

    def place(op: Op) -> list[int]:
        return [numbering[x] for x in ([op.pointer] if op.kind in ops.ACCESSES else [op.buffer, *op.indices])]

    def terms(value: Value) -> Sequence[Value]:
        if dot := value.defined_by(ops.DOT):
            return [dot.addend]
        return add.args[: 1 + (add.kind is ops.ADD)] if (add := value.defined_by(*_ADDS)) else numbering.copied(value)

    def is_update(write: Op) -> bool:
        parts = reachable([write.args[1]], terms)
        reads = (x.op for x in parts if x.op and x.op.kind is (ops.LOAD if write.kind is ops.STORE else ops.GET))
        return any(x.defined_by(*_ADDS, ops.DOT) for x in parts) and any(place(x) == place(write) for x in reads)

    return {op for op in kernel.body.walk() if op.kind in (ops.STORE, ops.PUT) and is_update(op)}
