"""Runs IR that is only partly lowered, so that `trace --verify` can check each pass.

Buffers are stored as threads hold them. An op of block IR gathers its buffers, is interpreted, and puts them back.
"""

from __future__ import annotations

import math

import numpy as np

from bevel.analysis.footprints import values_used, with_nested
from bevel.ir import numerics, ops
from bevel.ir.levels import WHOLE_OPS
from bevel.ir.lockstep import Lockstep
from bevel.ir.nodes import Op, Value
from bevel.ir.types import Array
from bevel.targets.gpu.emulator.block import Block, Results
from bevel.targets.gpu.layouts import Layout, offset_in
from bevel.targets.gpu.lower.threads import stored_shape
from bevel.targets.gpu.ops import EACH_THREAD, is_shared


class UnfinishedBlock(Block):
    """It has no barriers yet, so all threads meet after each statement."""

    depth = 0  # of statements

    def step(self, op: Op) -> Results:
        if op.is_pure:
            return super().step(op)
        if op.kind in (ops.PARALLEL, *WHOLE_OPS) or (op.kind in ops.ELEMENT_OPS and _has_layout(op.buffer)):
            return self.interpreted(op)
        self.depth += op.kind is EACH_THREAD
        results = super().step(op)
        self.depth -= op.kind is EACH_THREAD
        if not self.depth:
            self.shared.barrier()
            self.order.barrier()
            self.shared.is_unfenced[:] = False
        return results

    def on_alloc(self, op: Op) -> Results:
        shape = math.prod(stored_shape(op.result)), len(self.threads)
        return super().on_alloc(op) if is_shared(op.result) else [numerics.poison(op.result.dtype, shape)]

    def on_thread_view(self, op: Op) -> Results:
        return [self[op.buffer]]

    def on_version(self, op: Op) -> Results:
        return [self[op.buffer] + int(self.mine(op.value)[0]) * op.result.type.size]

    def interpreted(self, op: Op) -> Results:
        whole = Lockstep(self.kernel, self.launch, self.number, self.spin)
        used = [x for x in dict.fromkeys(values_used(op)) if x in self.values]
        whole.values = {x: numerics.poison(x.dtype, x.shape) if x.type.scope else self.mine(x)[0, ...] for x in used}
        for buffer in (x for x in used if x.type.scope):
            storage, places, elements = self.storage(buffer)
            whole[buffer].reshape(-1)[elements] = storage[places]
        results, written = whole.step(op), {x for inner in with_nested(op) for x in ops.buffers_written(inner)}
        for buffer in (x for x in used if x.type.scope and ops.allocation_of(x) in written):
            storage, places, elements = self.storage(buffer)
            storage[places] = whole[buffer].reshape(-1)[elements]
            if is_shared(buffer):
                self.shared.is_written[self[buffer] : self[buffer] + buffer.type.size] = True
        return results

    def storage(self, buffer: Value) -> tuple[Array, Array, Array]:
        """The array that holds a buffer, the places in it that are used, and the element that each of those holds."""
        shape = buffer.shape or (1,)
        if is_shared(buffer):
            data = self.shared.bytes[self[buffer] : self[buffer] + buffer.type.size].view(buffer.dtype.numpy)
            places = offset_in(buffer, list(np.indices(shape))).ravel()
            return data, places, np.arange(len(places))
        layout, local = Layout.of(buffer.op), np.indices(stored_shape(buffer) or (1,)).reshape(len(shape), -1, 1)
        at = np.array([layout.local_part(k, x) + layout.thread_part(k, self.threads) for k, x in enumerate(local)])
        is_held = np.asarray((at < np.reshape(shape, (-1, 1, 1))).all(0))
        return self[buffer], is_held, np.asarray(np.ravel_multi_index(tuple(at[:, is_held]), shape))


def _has_layout(buffer: Value) -> bool:
    """Whether it is a buffer of block IR, and not a flat array of thread IR."""
    op = buffer.defined_by(ops.ALLOC)
    return bool(buffer.defined_by(ops.STAGE) or (op and ("layout" in op.attrs or len(op.shape) != 1)))
