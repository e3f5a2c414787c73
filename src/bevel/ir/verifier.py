"""Checks that a kernel is well formed. Type rules run when an op is built; this checks everything around them."""

from __future__ import annotations

from collections.abc import Iterable

from bevel.errors import Location, internal_error
from bevel.ir import ops
from bevel.ir.nodes import Const, Effect, Kernel, Op, OpDef, Region, Value
from bevel.ir.ops.rules import expect, expect_box

# What a type rule raises when it meets operands or attributes that it cannot take.
MISUSE = (TypeError, KeyError, IndexError, ValueError, AttributeError)

_REGION_COUNTS: dict[OpDef, tuple[int, ...]] = {
    **dict.fromkeys((ops.FOR, ops.PARALLEL, ops.MAP, ops.EACH_THREAD, ops.VECTOR_FUNCTION), (1,)),
    **dict.fromkeys((ops.IF, ops.WHILE, ops.ROLES, ops.CORES), (2,)),
    **dict.fromkeys((ops.REDUCE, ops.SCAN, ops.REDUCE_INTO, ops.SCAN_INTO), (0, 1)),
}
_ON_BUFFERS = Effect.READS_BUFFER | Effect.WRITES_BUFFER


def describe(misuse: Exception) -> str:
    if isinstance(misuse, KeyError):
        return f"it lacks, or does not know, {misuse}"
    return str(misuse) if isinstance(misuse, TypeError) else "its operands, attributes or regions are not what it takes"


def check_op(op: Op) -> None:
    kind = op.kind
    for name, value in op.attrs.items():
        if not isinstance(value, kind.attrs.get(name, ())):
            raise TypeError(f"it takes no attribute {name}={value!r}")
    if "shape" in op.attrs:
        expect(all(isinstance(n, str) or (isinstance(n, int) and n > 0) for n in op.shape), "an extent is not positive")
    for name in op.named:
        if name == "live":
            expect_box(op, name, len(op.shape))
        elif name not in kind.named:
            raise TypeError(f"it takes no operand `{name}`")
    if len(op.regions) not in _REGION_COUNTS.get(kind, (0,)):
        raise TypeError(f"it cannot have {len(op.regions)} regions")
    if any(value.type.scope for value in op.operands) and not kind.effect & _ON_BUFFERS:
        raise TypeError("it cannot take a buffer")


def check_kernel_attrs(kernel: Kernel) -> None:
    expect(not any(param.shape or param.type.scope for param in kernel.params), "its parameters must be scalars")
    expect(not kernel.body.yields, "it cannot yield")
    multiples = kernel.attrs.get("multiples", (1,) * len(kernel.params))
    expect(len(multiples) == len(kernel.params), "it needs one multiple for each parameter")
    expect(all(isinstance(n, int) and n > 0 for n in multiples), "its multiples must be positive")


def verify(kernel: Kernel, blame: str = "the front end") -> None:
    """Broken IR is Bevel's fault, so the error names what made it."""

    def fail(reason: str, loc: Location | None) -> None:
        raise internal_error(f"{blame} left broken IR: {reason}", loc or kernel.loc)

    def check_defined(values: Iterable[Value], user: str, loc: Location | None) -> None:
        for value in values:
            if value not in visible and not isinstance(value, Const):
                fail(f"{user} uses {value}, which is not defined there", loc)

    def check_region(region: Region, owner: Op | None) -> None:
        defined = list(region.params)
        visible.update(defined)
        for op in region.ops:
            check_defined(op.operands, op.kind.name, op.loc)
            try:
                check_op(op)
            except MISUSE as misuse:
                fail(f"`{op.kind}` is misused: {describe(misuse)}", op.loc)
            if op in seen:
                fail(f"`{op.kind}` stands in two places", op.loc)
            seen.add(op)
            for inner in op.regions:
                check_region(inner, op)
            defined += op.results
            visible.update(op.results)
        check_defined(region.yields, "a yield", owner.loc if owner else None)
        visible.difference_update(defined)

    visible: set[Value] = set()
    seen: set[Op] = set()
    for top in (kernel.body, kernel.host):
        if top:
            check_region(top, None)
