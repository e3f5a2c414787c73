"""Checks that a kernel is well formed. Type rules run when an op is built; this checks everything around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from bevel.errors import Location, internal_error
from bevel.ir.levels import Level
from bevel.ir.nodes import Const, Kernel, Op, OpDef, Region, Value
from bevel.ir.ops.rules import ANNOTATIONS, expect, expect_box

# What a type rule raises when it meets operands or attributes that it cannot take.
MISUSE = (TypeError, KeyError, IndexError, ValueError, AttributeError)

# Attributes that a kind is known to take, by their `id`. Copies of an op share them, and they are kept alive here.
Checked = dict[tuple[OpDef, int], Mapping[str, Any]]


def describe(misuse: Exception) -> str:
    if isinstance(misuse, KeyError):
        return f"it lacks, or does not know, {misuse}"
    return str(misuse) if isinstance(misuse, TypeError) else "its operands, attributes or regions are not what it takes"


def _test_of(type_: Any) -> Callable[[Any], bool]:
    """Whether a value has this type, which is spelled as in an annotation."""
    origin, parts = get_origin(type_), get_args(type_)
    if origin is Literal:
        return parts.__contains__
    if origin is None:
        return lambda value: type(value) is type_
    tests = [_test_of(part) for part in parts if part is not ...]
    if origin is not tuple:
        return lambda value: any(test(value) for test in tests)
    if parts[-1] is ...:
        return lambda value: isinstance(value, tuple) and all(map(tests[0], value))
    return lambda value: (
        isinstance(value, tuple) and len(value) == len(tests) and all(test(x) for test, x in zip(tests, value))
    )


_TESTS: dict[tuple[OpDef, str], Callable[[Any], bool]] = {}


def _takes(kind: OpDef, name: str, value: Any) -> bool:
    if (test := _TESTS.get((kind, name))) is None:
        if (type_ := kind.attrs.get(name) or ANNOTATIONS.get((kind, name))) is None:
            return False  # not remembered, since a target that is imported later may annotate it
        test = _TESTS[kind, name] = _test_of(type_)
    return test(value)


def check_op(op: Op, checked: Checked | None = None) -> None:
    kind = op.kind
    if op.attrs and not (checked and (kind, id(op.attrs)) in checked):
        for name, value in op.attrs.items():
            if not _takes(kind, name, value):
                raise TypeError(f"it takes no attribute {name}={value!r}")
        extents = op.attrs.get("shape") or ()
        expect(all(isinstance(n, str) or (isinstance(n, int) and n > 0) for n in extents), "an extent is not positive")
        if checked is not None:
            checked[kind, id(op.attrs)] = op.attrs
    for name in op.named:
        if name == "live":
            expect_box(op, name, len(op.shape))
        elif name not in kind.named:
            raise TypeError(f"it takes no operand `{name}`")
    if len(op.regions) not in kind.regions:
        raise TypeError(f"it cannot have {len(op.regions)} regions")
    for value in () if kind.takes_buffers else op.operands:
        if value.type.scope:
            raise TypeError("it cannot take a buffer")


def check_kernel_attrs(kernel: Kernel) -> None:
    expect(not any(param.shape or param.type.scope for param in kernel.params), "its parameters must be scalars")
    expect(not kernel.body.yields, "it cannot yield")
    multiples = kernel.attrs.get("multiples", (1,) * len(kernel.params))
    expect(len(multiples) == len(kernel.params), "it needs one multiple for each parameter")
    expect(all(isinstance(n, int) and n > 0 for n in multiples), "its multiples must be positive")


def verify(
    kernel: Kernel, blame: str = "the front end", level: Level | None = None, checked: Checked | None = None
) -> None:
    """Broken IR is Bevel's fault, so the error names what made it."""

    def fail(reason: str, loc: Location | None) -> None:
        raise internal_error(f"{blame} left broken IR: {reason}", loc or kernel.loc)

    def check_defined(values: Iterable[Value], user: str, loc: Location | None) -> None:
        for value in values:
            if isinstance(value, Const):
                visible.add(value)
            elif value not in visible:
                fail(f"{user} uses {value}, which is not defined there", loc)

    def check_region(region: Region, owner: Op | None) -> None:
        defined = list(region.params)
        visible.update(defined)
        for op in region.ops:
            if not visible.issuperset(op.operands):
                check_defined(op.operands, op.kind.name, op.loc)
            try:
                check_op(op, checked)
            except MISUSE as misuse:
                fail(f"`{op.kind}` is misused: {describe(misuse)}", op.loc)
            if level and (reason := level.fault_of(op)):
                fail(f"`{op.kind}` has no place in {level.name}: {reason}", op.loc)
            if op in seen:
                fail(f"`{op.kind}` stands in two places", op.loc)
            seen.add(op)
            for inner in op.regions:
                check_region(inner, op)
            if op.results:
                defined += op.results
                visible.update(op.results)
        check_defined(region.yields, "a yield", owner.loc if owner else None)
        visible.difference_update(defined)

    visible: set[Value] = set()
    seen: set[Op] = set()
    for top in (kernel.body, kernel.host):
        if top:
            check_region(top, None)
