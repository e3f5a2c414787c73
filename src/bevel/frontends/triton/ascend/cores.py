"""A kernel that speaks of its cube and vector cores, as one program whose statements run in order."""

from __future__ import annotations

from collections import Counter

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Region
from bevel.ir.rewrite import rewrite

# The texts of the marks. A flag's name follows the first two.
SET, WAIT, SUB_CORE, CUBE_BUFFER = "set ", "wait ", "sub_vec_id", "cube buffer"


def resolve_cores(kernel: Kernel) -> Kernel:
    """Flags only order what is in order already. What depends on the id of a vector core is done once for each."""
    marks = {op.attrs["text"]: op for op in kernel.body.walk() if op.kind is ops.OPAQUE}
    if not marks:
        return kernel
    _flags_after(kernel.body, Counter())
    if SUB_CORE not in marks:
        return rewrite(kernel, lambda r, op: [] if op.kind is ops.OPAQUE else None)
    if CUBE_BUFFER in marks or (kernel.body.holds(ops.DOT) and kernel.body.holds(ops.ATOMIC)):
        message = "Bevel cannot compile `sub_vec_id` beside a buffer of the cube core, or beside a matmul and an atomic"
        raise BevelError("unsupported-op", message, marks[SUB_CORE].loc, "work on whole tiles: Bevel shares them out")
    from bevel.frontends.tile.ascend.lowering.sub_cores import SUB_BLOCK_ID, expand_sub_cores

    return expand_sub_cores(rewrite(kernel, lambda r, op: [r.b(SUB_BLOCK_ID)] if op.kind is ops.OPAQUE else None), 2)


def _flags_after(region: Region, before: Counter[str]) -> Counter[str]:
    """How often each flag is sure to be set and not yet waited for."""
    flags = before.copy()
    for op in region.ops:
        text = op.attrs["text"] if op.kind is ops.OPAQUE else ""
        if text.startswith(SET):
            flags[text.removeprefix(SET)] += 1
        elif text.startswith(WAIT):
            flags[text.removeprefix(WAIT)] -= 1
        inner = [_flags_after(x, flags) for x in op.regions]
        if op.kind is ops.IF:
            flags = inner[0] & inner[1]
        elif min(flags.values(), default=0) < 0 or any(flags - after for after in inner):
            message = "Bevel cannot compile a wait for a flag that the statements before it may not have set"
            hint = "write the cube's and the vector cores' statements in the order that they run: Bevel overlaps them"
            raise BevelError("unsupported-op", message, op.loc, hint)
    return flags
