"""`T.gemm` on the cube's memories."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bevel.frontends.tile.ascend.cores import L0A, L0B, L0C, L1, Core, core
from bevel.frontends.tile.ascend.lowering.handshakes import VECTOR
from bevel.frontends.tile.ascend.transfers import at_most
from bevel.frontends.tile.operations import collectives
from bevel.frontends.tile.operations.declarations import allocate
from bevel.frontends.tile.operations.keywords import checked
from bevel.frontends.tile.operations.loops import for_each
from bevel.frontends.tile.values.buffers import Slice, as_slice
from bevel.frontends.tile.values.scalars import Scalar, cast, select
from bevel.frontends.tile.values.tracing import fault


@checked("`T.gemm`")
def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = None,
    clear_accum: Any = False,
    unit_flag_ctrl: Any = None,
) -> None:
    """As the common `T.gemm`, from L1 or from L0A and L0B into L0C. Extents may be known only at run time."""
    kernel = core("`T.gemm`")
    if kernel.function or kernel.side == VECTOR:
        raise fault("bad-scope", f"`T.gemm` is for the cube core, so it cannot be in `T.{kernel.function or VECTOR}`")
    left, right, out = (as_slice(x, f"`{name}` of `T.gemm`") for x, name in ((A, "A"), (B, "B"), (C, "C")))
    for window, name, homes in ((left, "A", (L1, L0A)), (right, "B", (L1, L0B)), (out, "C", (L0C,))):
        if (memory := kernel.memory_of(window.buffer)) not in homes:
            message = f"`{name}` of `T.gemm` must be in {' or '.join(homes)}, but {window} is in {memory}"
            raise fault("bad-scope", message, f"allocate it with `T.alloc_{homes[0].lower()}`")

    def with_left(a: Slice, a_is_transposed: bool) -> None:
        def multiply(b: Slice, b_is_transposed: bool) -> None:
            collectives.gemm(a, b, at_most(out), a_is_transposed, b_is_transposed, clear_accum=clear_accum)

        _from_origin(kernel, right, bool(transpose_B), multiply)

    with kernel.transferring():
        left, right = _zero_padded(left), _zero_padded(right)
        _from_origin(kernel, left, bool(transpose_A), with_left)


def _zero_padded(window: Slice) -> Slice:
    if all(isinstance(extent, int) for extent in window.extents):
        return window
    most = at_most(window)
    padded = as_slice(allocate(most.extents, window.dtype, "shared"), "")

    def visit(at: list[Scalar]) -> None:
        value = most.at(at).read()
        for axis, position in zip(most.axes, at):
            value = select(position < window.extents[axis], value, cast(0, window.dtype))
        padded.at(at).write(value)

    for_each(most.shape, visit)
    return padded


def _from_origin(kernel: Core, window: Slice, is_transposed: bool, use: Callable[[Slice, bool], None]) -> None:
    """Use the matrix that `window` was copied from. A whole buffer in L1 is as good, and may be used many times."""
    origin = kernel.origins.known.get(window.buffer.storage)
    part = origin.part(window) if origin and origin.target.buffer is window.buffer else None
    if origin is None or part is None or len(part.shape) != 2:
        return use(window, is_transposed)
    is_plain = window.is_whole_buffer and len(window.extents) == 2 and not origin.is_transposed
    if is_plain and kernel.memory_of(window.buffer) == L1:
        return use(window, is_transposed)
    kernel.origins.rely_on(origin, is_intact := kernel.question(), kernel.answers)
    kernel.branch(
        is_intact,
        lambda: _from_origin(kernel, part, is_transposed != origin.is_transposed, use),
        lambda: use(window, is_transposed),
    )
    return None
