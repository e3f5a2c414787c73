"""Tiles lie in shared memory as they do in global memory, so that copies between the two move whole vectors."""

from __future__ import annotations

from bevel.analysis.accesses import Accesses
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Value
from bevel.passes.block.operands import stored_transposed
from bevel.passes.runner import Options, compiler_pass


@compiler_pass("layout", optional=True)
def orient_tiles(kernel: Kernel, options: Options) -> Kernel:
    """Load a transposed view as it lies. What is computed from it for a gemm follows, and the gemm transposes that."""
    if not kernel.body.holds(ops.GEMM):
        return kernel
    accesses, users = Accesses(kernel), users_of_buffers(kernel)
    by_columns, by_rows, loaded = set[Value](), set[Value](), set[Value]()
    for op in kernel.body.walk():
        if op.kind in ops.COPIES_IN and _is_matrix(op.buffer):
            down, across = (accesses.of(op).run(axis).step == op.buffer.dtype.size for axis in (0, 1))
            (by_columns if down and not across else by_rows).add(op.buffer)
            loaded.add(op.buffer)
        elif op.kind is ops.PARALLEL:
            own = [x for x in op.body.ops if x.kind in ops.ELEMENT_OPS and x.indices == op.body.params]
            read, written = ({x.buffer for x in own if x.kind is kind} for kind in (ops.GET, ops.PUT))
            if not read.isdisjoint(by_columns) and read.isdisjoint(by_rows):
                by_columns |= written
    operands = {x for op in kernel.body.walk() if op.kind is ops.GEMM for x in op.factors}
    wanted = (by_columns - by_rows) & (loaded | operands)
    return stored_transposed(kernel, {x for x in wanted if all(_can_turn(op, x) for op in users[x])})


def _is_matrix(buffer: Value) -> bool:
    return len(buffer.shape) == 2 and 1 not in buffer.shape


def _can_turn(user: Op, buffer: Value) -> bool:
    if user.kind is ops.GEMM:
        return buffer not in (user.out, user.addend)
    return user.kind in (*ops.COPIES_IN, ops.FILL) or (user.kind in (ops.GET, ops.PUT) and len(user.indices) == 2)
