"""Spells out the work of the two vector cores. They go in lockstep, a statement at a time.

What depends on the sub-block id is done once for each core, in buffers of its own. The rest is done once for both.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bevel.analysis.footprints import values_used, with_nested
from bevel.errors import BevelError
from bevel.frontends.tile.finishing.threads import TEMPORARY
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, OpDef, Region, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, Type

CUBE_MEMORY = "memory"  # on the `alloc` of a buffer that the cube core owns, and that both vector cores see
SUB_BLOCK_ID = OpDef("sub_block_id", lambda op: [Type(I32)])


def expand_sub_cores(kernel: Kernel, count: int) -> Kernel:
    return _Expander(kernel, _Differences(kernel), count).run()


def _is_cube_buffer(value: Value) -> bool:
    return value.op is not None and CUBE_MEMORY in value.op.attrs


class _Differences:
    """The values and buffers that differ between the cores, and the statements that each does for itself."""

    def __init__(self, kernel: Kernel) -> None:
        self.ids = [op.result for op in kernel.body.walk() if op.kind is SUB_BLOCK_ID]
        self.values, self.statements = set(self.ids), set[Op]()
        size = None
        while size != (size := len(self.values) + len(self.statements)):
            self._visit(kernel.body)

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            if self._differs(op):
                self.statements.add(op)
                written = (x for inner in with_nested(op) for x in ops.buffers_written(inner))
                self.values.update(op.results, (x for x in written if not _is_cube_buffer(x)))
            elif op.kind in ops.CONTROL:
                for inner in op.regions:
                    self._visit(inner)

    def _differs(self, op: Op) -> bool:
        if op.kind in ops.CONTROL:
            return not self.values.isdisjoint([*op.operands, *(x for inner in op.regions for x in inner.yields)])
        used = values_used(op)
        is_counted_twice = any(x.kind is ops.ATOMIC for x in with_nested(op)) and not any(map(_is_cube_buffer, used))
        return is_counted_twice or not self.values.isdisjoint([*used, *op.results])


def _temporaries(kernel: Kernel) -> set[Value]:
    """Results of reductions, and operands that are only loaded. As `local` buffers, a target keeps them as it likes."""
    totals, loaded, others = set[Value](), set[Value](), set[Value]()
    for op in kernel.body.walk():
        if op.kind is ops.COPY_IN:
            loaded.add(op.buffer)
        else:
            others.update((op.out, op.addend) if op.kind is ops.GEMM else op.args)
            totals.update([op.out] if op.kind is ops.REDUCE_INTO else ())
    return totals | (loaded - others)


class _Expander(Rewriter):
    def __init__(self, kernel: Kernel, differences: _Differences, count: int) -> None:
        super().__init__(kernel)
        self.statements = differences.statements if count > 1 else set()
        self.own: list[dict[Value, Value]] = [dict.fromkeys(differences.ids, const(k)) for k in range(count)]
        self.env.update(self.own[0])
        self.is_in_one_core = False
        self.temporaries = _temporaries(kernel)

    def visit_all(self, sequence: Iterable[Op]) -> None:
        for op in sequence:
            if self.is_in_one_core or op not in self.statements:
                super().visit_all([op])
                continue
            self.is_in_one_core = True
            for own in self.own:
                self.env.update(own)
                super().visit_all([op])
                own.update((result, self.env[result]) for result in op.results)
            self.is_in_one_core = False

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is SUB_BLOCK_ID:
            return [self.env[op.result]]
        if op.kind is ops.GEMM and self.is_in_one_core:
            message = "this matmul depends on the sub-block id, but there is one cube core for both vector cores"
            raise BevelError("bad-scope", message, op.loc, "keep `sid` out of its operands and its conditions")
        if op.kind is ops.ALLOC:
            attrs = {name: value for name, value in op.attrs.items() if name != CUBE_MEMORY}
            return self.copy(op, None, attrs | {"scope": TEMPORARY} if op.result in self.temporaries else attrs)
        return [] if op.kind is ops.BARRIER and op.attrs.keys() & {"enters", "waits"} else self.copy(op)
