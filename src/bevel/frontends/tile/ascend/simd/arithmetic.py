"""Instructions that work on each lane by itself."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from bevel.frontends.tile.ascend.simd.lanes import splat
from bevel.frontends.tile.ascend.simd.operands import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    ZEROING,
    Call,
    Register,
    as_predicate,
    register_type,
    result,
)
from bevel.frontends.tile.ascend.simd.predicates import logic
from bevel.frontends.tile.values.registers import PREDICATE, iota
from bevel.frontends.tile.values.scalars import Scalar
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import OpDef
from bevel.ir.types import I32

Rule = Callable[..., Expr]
_SIGNED = (*INTEGERS[::2], *FLOATS)
_WORDS = ("int32", "uint32")
_TESTS = {"eq": ops.EQ, "ne": ops.NE, "lt": ops.LT, "le": ops.LE, "gt": ops.LT, "ge": ops.LE}
_UNSIGNED_TESTS = {ops.LT: ops.LTU, ops.LE: ops.LEU}
# Each allows less precision than Bevel gives, or asks for what it gives.
_PRECISIONS = {
    "vdiv": ("exact", "vdiv_0ulp_ftz_true"),
    "vexp": ("ftz_false", "vexp_1ulp_ftz_false"),
    "vln": ("ftz_false", "vln_1ulp_ftz_false"),
    "vsqrt": ("ftz_false", "vsqrt_0ulp_ftz_false"),
}


def _rounded(kind: OpDef) -> Rule:
    """Each instruction rounds its own result."""
    return lambda x, y: x.lanes.apply(kind, x.lanes, y.lanes, exact=x.lanes.dtype.is_float)


def extreme(name: str, x: Register) -> str:
    """The combiner for "min" or "max". A NaN wins."""
    return name + ("imum" if x.lanes.dtype.is_float else "u" * x.element.is_unsigned)


def _extreme(name: str) -> Rule:
    return lambda x, y: x.lanes.apply(ops.COMBINERS[extreme(name, x)], x.lanes, y.lanes)


def _shift_right(x: Register, y: Register) -> Expr:
    return x.lanes.apply(ops.SHRU if x.element.is_unsigned else ops.SHR, x.lanes, y.lanes)


def _divide(x: Register, y: Register) -> Expr:
    return x.lanes.apply(ops.DIVU, x.lanes, y.lanes) if x.element.is_unsigned else _rounded(ops.DIV)(x, y)


def _leaky(x: Register, slope: Register) -> Expr:
    return (x.lanes >= 0).choose(x.lanes, _multiply(x, slope))


def _multiply_add(x: Register, y: Register, z: Register) -> Expr:
    return x.lanes.fma(y.lanes, z.lanes) if x.lanes.dtype.is_float else x.lanes * y.lanes + z.lanes


_add, _subtract, _multiply = map(_rounded, (ops.ADD, ops.SUB, ops.MUL))
_UNARY: dict[str, tuple[Rule, Collection[str]]] = {
    "vabs": (lambda x: abs(x.lanes), _SIGNED),
    "vneg": (lambda x: -x.lanes, _SIGNED),
    "vrelu": (lambda x: _extreme("max")(x, x._replace(lanes=x.lanes.like(0))), _SIGNED),
    "vexp": (lambda x: x.lanes.math("exp"), FLOATS),
    "vln": (lambda x: x.lanes.math("log"), FLOATS),
    "vsqrt": (lambda x: x.lanes.math("sqrt"), FLOATS),
}
_BINARY: dict[str, tuple[Rule, Collection[str]]] = {
    "vadd": (_add, NUMBERS),
    "vsub": (_subtract, NUMBERS),
    "vmul": (_multiply, NUMBERS),
    "vdiv": (_divide, NUMBERS),
    "vmax": (_extreme("max"), NUMBERS),
    "vmin": (_extreme("min"), NUMBERS),
    "vabsdif": (lambda x, y: abs(_subtract(x, y)), _SIGNED),
    "vexpdif": (lambda x, y: _subtract(x, y).math("exp"), ["float32"]),
    "vprelu": (_leaky, FLOATS),
    "vshl": (lambda x, y: x.lanes << y.lanes, INTEGERS),
    "vshr": (_shift_right, INTEGERS),
}


def _check_precision(call: Call, name: str, precision: Any) -> None:
    choices = ("ftz_true", *_PRECISIONS[name]) if name in _PRECISIONS else ()
    call.choice("precision", precision and str(precision).lower(), (None, *choices))


def _unary(name: str, rule: Rule, elements: Collection[str]) -> Callable[..., Scalar]:
    def instruction(src: Any, mask: Any = None, mode: str = ZEROING, precision: Any = None) -> Scalar:
        _check_precision(call := Call(name), name, precision)
        x = call.register(src, elements)
        return call.masked(rule(x), x.element, mask, mode)

    return instruction


def _binary(name: str, rule: Rule, elements: Collection[str]) -> Callable[..., Scalar]:
    def instruction(src0: Any, src1: Any, mask: Any = None, mode: str = ZEROING, precision: Any = None) -> Scalar:
        _check_precision(call := Call(name), name, precision)
        x = call.register(src0, elements)
        is_shift = name in ("vshl", "vshr")  # whose amounts may have either sign
        y = call.register(src1, [f"{u}int{8 * x.size}" for u in ("", "u")] if is_shift else [x.element])
        return call.masked(rule(x, y), x.element, mask, mode)

    return instruction


def _beside(call: Call, x: Register, number: Any) -> Register:
    return x._replace(lanes=call.number(number, x.element))


def _with_scalar(name: str, rule: Rule, elements: Collection[str]) -> Callable[..., Scalar]:
    def instruction(src: Any, scalar: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
        x = (call := Call(name)).register(src, elements)
        return call.masked(rule(x, _beside(call, x, scalar)), x.element, mask, mode)

    return instruction


def vlrelu(src: Any, alpha: Any, mask: Any = None) -> Scalar:
    return _with_scalar("vlrelu", _leaky, FLOATS)(src, alpha, mask)


def _on_bits(name: str, rule: Rule, sources: list[Any], mask: Any, mode: str) -> Scalar:
    """Floats and predicates have bits too."""
    call = Call(name)
    if getattr(sources[0], "dtype", None) is PREDICATE:
        return logic(call, rule, sources, mask)
    x, *_ = registers = call.alike(*sources)
    return call.masked(rule(*(y.lanes.bits for y in registers)).view(x.lanes.dtype), x.element, mask, mode)


def _bitwise(name: str, rule: Rule) -> Callable[..., Scalar]:
    return lambda src0, src1, mask=None, mode=ZEROING: _on_bits(name, rule, [src0, src1], mask, mode)


def vnot(src: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
    return _on_bits("vnot", Expr.__invert__, [src], mask, mode)


def vmula(dst: Any, src0: Any, src1: Any, mask: Any = None, mode: str = ZEROING) -> None:
    old, x, y = (call := Call("vmula")).alike(dst, src0, src1, elements=NUMBERS)
    call.destination(dst).write(call.masked(_multiply_add(x, y, old), x.element, mask, mode))


def vmadd(dst: Any, src0: Any, src1: Any, mask: Any = None, mode: str = ZEROING) -> None:
    old, x, y = (call := Call("vmadd")).alike(dst, src0, src1, elements=NUMBERS)
    call.destination(dst).write(call.masked(_multiply_add(old, x, y), x.element, mask, mode))


def vaxpy(dst: Any, src: Any, scalar: Any, mask: Any = None, mode: str = ZEROING) -> None:
    old, x = (call := Call("vaxpy")).alike(dst, src, elements=NUMBERS)
    call.destination(dst).write(call.masked(_multiply_add(x, _beside(call, x, scalar), old), x.element, mask, mode))


def _with_carry(name: str, src0: Any, src1: Any, carry: Any, mask: Any) -> tuple[Scalar, Scalar]:
    """A subtraction adds the complement, so its carry is set where it does not borrow."""
    x, y = (call := Call(name)).alike(src0, src1, elements=_WORDS)
    subtracts, enabled = name.startswith("vsub"), call.enabled(mask, x.size)
    carried = x.lanes.like(subtracts) if carry is None else call.enabled(carry, x.size).to(I32, unsigned=True)
    partial = x.lanes + (~y.lanes if subtracts else y.lanes)
    total = partial + carried
    out = partial.below(x.lanes) | total.below(partial)
    return as_predicate(out & enabled, x.size), call.under(enabled, total, x.element)


def vaddc(src0: Any, src1: Any, mask: Any = None) -> tuple[Scalar, Scalar]:
    return _with_carry("vaddc", src0, src1, None, mask)


def vsubc(src0: Any, src1: Any, mask: Any = None) -> tuple[Scalar, Scalar]:
    return _with_carry("vsubc", src0, src1, None, mask)


def vaddcs(src0: Any, src1: Any, carrysrcp: Any, mask: Any = None) -> tuple[Scalar, Scalar]:
    return _with_carry("vaddcs", src0, src1, carrysrcp, mask)


def vsubcs(src0: Any, src1: Any, carrysrcp: Any, mask: Any = None) -> tuple[Scalar, Scalar]:
    return _with_carry("vsubcs", src0, src1, carrysrcp, mask)


def vmull(src0: Any, src1: Any, mask: Any = None) -> tuple[Scalar, Scalar]:
    """The low word of the product, and the high."""
    (x, element), (y, _) = (call := Call("vmull")).alike(src0, src1, elements=_WORDS)
    high = x.apply(ops.MULHIU, x, y)
    if not element.is_unsigned:
        high = high - (x < 0).choose(y, 0) - (y < 0).choose(x, 0)
    return call.masked(x * y, element, mask), call.masked(high, element, mask)


def _compare(call: Call, x: Register, y: Register, mask: Any, test: str) -> Scalar:
    kind = _TESTS[call.choice("op", test, _TESTS)]
    sides = (y.lanes, x.lanes) if test in ("gt", "ge") else (x.lanes, y.lanes)
    holds = x.lanes.apply(_UNSIGNED_TESTS.get(kind, kind) if x.element.is_unsigned else kind, *sides)
    return as_predicate(holds & call.enabled(mask, x.size), x.size)


def vcmp(src0: Any, src1: Any, mask: Any = None, op: str = "eq") -> Scalar:
    x, y = (call := Call("vcmp")).alike(src0, src1, elements=NUMBERS)
    return _compare(call, x, y, mask, op)


def vcmps(src: Any, scalar: Any, mask: Any = None, op: str = "lt") -> Scalar:
    x = (call := Call("vcmps")).register(src, NUMBERS)
    return _compare(call, x, _beside(call, x, scalar), mask, op)


def vsel(src0: Any, src1: Any, mask: Any) -> Scalar:
    call = Call("vsel")
    x, y = call.alike(src0, src1, elements=["bool"] if getattr(src0, "dtype", None) is PREDICATE else None)
    return result(call.enabled(mask, x.size).choose(x.lanes, y.lanes), x.element)


def vdup(src: Any, dtype_str: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
    call, type = Call("vdup"), register_type(dtype_str)
    return call.masked(splat(call.number(src, type.element), type.lanes), type.element, mask, mode)


def vci(index: Any, dtype_str: Any, order: str = "INC_ORDER") -> Scalar:
    """In either order, `index` is the least."""
    call, type = Call("vci"), register_type(dtype_str)
    call.choice("dtype_str", type.element, NUMBERS)
    is_rising = call.choice("order", order, ("INC_ORDER", "DEC_ORDER")) == "INC_ORDER"
    steps = iota(type.lanes) if is_rising else type.lanes - 1 - iota(type.lanes)
    return result(steps.to(type.ir) + call.number(index, type.element), type.element)


INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name, *entry) for name, entry in _UNARY.items()},
    **{name: _binary(name, *entry) for name, entry in _BINARY.items()},
    **{f"v{x}s": _with_scalar(f"v{x}s", *_BINARY[f"v{x}"]) for x in ("add", "mul", "max", "min", "shl", "shr")},
    **{f"v{x}": _bitwise(f"v{x}", getattr(Expr, f"__{x}__")) for x in ("and", "or", "xor")},
}
