"""The levels of IR, and what each may hold. A pass that leaves a new level says so, and the runner then verifies it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.limits import MAX_AXES
from bevel.ir.nodes import Kernel, Op, OpDef, Value
from bevel.ir.ops.rules import ANNOTATIONS
from bevel.ir.types import UNKNOWN, DType

_KERNEL_ATTRS = {"threads": range(1, 1 << 16), "stages": range(1 << 16), "max_registers": range(1, 1 << 16)}
_FREE_KERNEL_ATTRS = "multiples", "cooperative", "ptxas_options"


@dataclass(frozen=True)
class Level:
    name: str
    value_axes: int  # the most that a value may have; 1 allows hardware vectors
    buffer_axes: int = MAX_AXES  # -1 allows no buffer
    lowered: tuple[OpDef, ...] = ()  # ops that must be gone
    rule: Callable[[Op], str | None] = lambda op: None

    def fault_of(self, op: Op) -> str | None:
        for value in op.results:
            if len(value.shape) > (self.buffer_axes if value.type.scope else self.value_axes):
                return f"it gives {value.type}"
        return "it should have been lowered" if op.kind in self.lowered else self.rule(op)


def _belongs_to_a_target(op: Op) -> str | None:
    if op.kind.is_lowered:
        return "it belongs to one target's passes"
    own = next((name for name in op.attrs if (op.kind, name) in ANNOTATIONS), None)
    return own and f"its attribute `{own}` belongs to one target's passes"


WHOLE_OPS = (*ops.COPIES, ops.GEMM, ops.REDUCE_INTO, ops.SCAN_INTO, ops.TRANSPOSE_INTO)
TILE_IR = Level("tile IR", MAX_AXES, rule=_belongs_to_a_target)  # buffers that cannot be tiles stay as they are
BLOCK_IR = Level("block IR", 0)
LOOP_IR = Level("loop IR", 1, lowered=WHOLE_OPS)


def check_entry(kernel: Kernel) -> None:
    """Whether a whole pipeline can take it. Text can be well formed and still be half lowered, or only for analysis."""
    hint = "a pipeline starts from a front end's IR; `bevel opt` runs single passes on any level"
    if reason := _fault_of_kernel(kernel):
        raise BevelError("bad-pipeline", f"`{kernel.name}` cannot be compiled: {reason}", kernel.loc, hint)
    for op in kernel.body.walk():
        if reason := _fault_of(op):
            raise BevelError("bad-pipeline", f"this `{op.kind}` cannot be compiled: {reason}", op.loc, hint)


def _is_open(value: Value) -> bool:
    dtype: DType = value.dtype
    while dtype.pointee:
        dtype = dtype.pointee
    return dtype is UNKNOWN or any(isinstance(extent, str) for extent in value.type.extents)


def _fault_of_kernel(kernel: Kernel) -> str | None:
    for name, value in kernel.attrs.items():
        if name not in (*_KERNEL_ATTRS, *_FREE_KERNEL_ATTRS):
            return f"no front end gives it the attribute `{name}`"
        if (allowed := _KERNEL_ATTRS.get(name)) and not (type(value) is int and value in allowed):
            return f"its `{name}` must be a number from {allowed.start} to {allowed[-1]:,}"
    if kernel.host:
        return "its host function is split off already"
    return "the type of a parameter is unknown" if any(map(_is_open, kernel.params)) else None


def _fault_of(op: Op) -> str | None:
    if op.kind in (ops.OPAQUE, ops.OPAQUE_LANEWISE, ops.CALL, ops.PROMISE, ops.SHUFFLE):
        return "no front end gives it to a compiler"
    has_symbol = any(isinstance(extent, str) for extent in op.attrs.get("shape", ()))
    if has_symbol or any(map(_is_open, (*op.operands, *op.results))):
        return "a type or an extent is left open"
    return TILE_IR.fault_of(op)
