"""The order in which programs start. Blocks that run together had best touch neighbouring memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from bevel.analysis.footprints import orders_accesses
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Const, Kernel, Op, Value, is_const
from bevel.ir.rewrite import OnDemand, Rewriter
from bevel.ir.types import I64
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.passes.grid import GRID_FITS

_SUMS, _SAME = (ops.ADD, ops.SUB, ops.ADDPTR), (ops.CAST, ops.BROADCAST, ops.RESHAPE, ops.HINT)


class _Steps(OnDemand[float]):
    """How far a value moves from one program to the next along an axis: infinite if by no constant that is known."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def inputs(self, value: Value) -> Iterable[Value]:
        return value.op.operands if value.op and not value.op.regions else ()

    def compute(self, value: Value) -> float:
        if (op := value.op) is None or op.kind is ops.PROGRAM_ID:
            return bool(op and op.attrs["axis"] == self.axis)
        if not any(self.memo[x] for x in self.inputs(value)):
            return 0
        if op.kind in (*_SUMS, *_SAME):
            return sum(self.memo[x] for x in op.args[: 1 + (op.kind in _SUMS)])
        if op.kind in (ops.MUL, ops.SHL) and isinstance(factor := unbroadcast(op.args[1]), Const):
            return self.memo[op.args[0]] * int(abs(factor.number) if op.kind is ops.MUL else 1 << factor.number % 64)
        return math.inf


def _row_length(access: Op) -> int | None:
    strides = zip(access.shape, access.many("strides"))
    return next((extent for extent, stride in strides if extent > 1 and is_const(stride, 1)), None)


def _axis_along_rows(kernel: Kernel) -> int | None:
    """A later axis of the grid along which each large tile goes on where the last ended, while the first axis jumps."""
    sizes = {op: math.prod(op.shape) for op in kernel.body.walk() if op.kind in (ops.LOAD, ops.STORE) and op.shape}
    large, first = [op for op, size in sizes.items() if size == max(sizes.values())], _Steps(0)
    for steps in map(_Steps, (1, 2)) if large else ():
        if all(_row_length(op) == steps[op.pointer] < first[op.pointer] for op in large):
            return steps.axis
    return None


@compiler_pass("pipeline", optional=True)
def start_programs_along_rows(kernel: Kernel, options: Options) -> Kernel:
    """If the grid's first axis goes down the rows of a tensor and another goes along them, let that one run fastest.

    The blocks in flight then cover whole pages of memory, and neighbours write a shared sector while it is in cache.
    """
    if kernel.body.holds(ops.DOT, ops.GEMM) or orders_accesses(kernel.body.ops) or GRID_FITS in options.refuted:
        return kernel
    axis = _axis_along_rows(kernel)
    return _Exchanger(kernel, axis).run(renumbered=True) if axis else kernel


class _Exchanger(Rewriter):
    def __init__(self, kernel: Kernel, axis: int) -> None:
        super().__init__(kernel)
        self.axes, f = (0, axis), Builder()
        down, along = (Expr(f, f(ops.NUM_PROGRAMS, axis=k)).to(I64) for k in self.axes)
        self.requirements[(down * along < 1 << 31).value] = GRID_FITS

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is not ops.PROGRAM_ID or op.attrs["axis"] not in self.axes:
            return self.copy(op)
        b, kinds = self.b, (ops.PROGRAM_ID, ops.NUM_PROGRAMS)
        x, y, down, along = (Expr(b, b(kind, axis=k)) for kind in kinds for k in self.axes)
        part = b(ops.REMU if op.attrs["axis"] else ops.DIVU, (y * down + x).value, along.value)
        return [(Expr(b, part).min((along if op.attrs["axis"] else down) - 1).max(0)).value]
