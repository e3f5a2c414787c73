"""The first and the last step of lowering: buffers get flat storage in UB, and in the end only that is left."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.lower.tiles import Tiles
from bevel.targets.ascend.ops import INSTRUCTION_IR, MIXED_IR, PADDED


@compiler_pass("lower", gives=MIXED_IR)
def flatten_buffers(kernel: Kernel, options: Options) -> Kernel:
    """Make each of the vector core's buffers a view of flat storage, in which its rows are padded."""
    flattener = _Flattener(kernel)
    return flattener.run(row_quantum=flattener.quantum)


class _Flattener(Tiles):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is not ops.ALLOC or self.bytes_in_ub(op) is None:
            return self.copy(op)
        storage = self.array(op.result.dtype, self.extent(op.shape))
        storage.name = op.result.name
        return [self.view(storage, op.result)]


@compiler_pass("lower", gives=INSTRUCTION_IR)
def lower_elements(kernel: Kernel, options: Options) -> Kernel:
    """Let the scalar unit read and write elements in flat storage, which leaves no views."""
    return _Elements(kernel).run() if kernel.body.holds(PADDED) else kernel


class _Elements(Tiles):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind not in (*ops.ELEMENT_OPS, ops.ACCUMULATE) or not op.buffer.defined_by(PADDED):
            return self.copy(op)
        b, storage, at = self.b, ops.allocation_of(self[op.buffer]), [self.element_at(op)]
        old = [] if op.kind is ops.PUT else [b.get(storage, at)]
        if op.kind is not ops.GET:
            combiner, value = ops.COMBINERS.get(op.attrs.get("combine", "")), self[op.value]
            b.put(storage, at, b(combiner, *old, value) if combiner else value)
        return old[: len(op.results)]
