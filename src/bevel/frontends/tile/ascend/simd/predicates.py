"""Instructions that make predicates, and that combine and rearrange their bits."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from bevel.frontends.tile.ascend.simd import lanes
from bevel.frontends.tile.ascend.simd.operands import Call, as_predicate
from bevel.frontends.tile.values.registers import REGISTER_BYTES, iota
from bevel.frontends.tile.values.scalars import Scalar
from bevel.ir import ops
from bevel.ir.expr import Expr

_LENGTHS = {f"PAT_VL{n}": n for n in (1, 2, 3, 4, 8, 16, 32, 64, 128)}
_PERIODS = {"PAT_M3": 3, "PAT_M4": 4}
_HALVES = {0: 0, 1: 1, "LOWER": 0, "HIGHER": 1}


def _pattern(name: str, width: int, pattern: str) -> Scalar:
    size = (call := Call(name)).width(width)
    at = iota(count := REGISTER_BYTES // size)
    lengths = {"PAT_ALL": count, "PAT_ALLF": 0, "PAT_H": count // 2, "PAT_Q": count // 4, **_LENGTHS}
    if call.choice("dist", pattern, [*lengths, *_PERIODS]) in _PERIODS:
        return as_predicate(at.apply(ops.REM, at, _PERIODS[pattern]).eq(0), size)
    return as_predicate(at < lengths[pattern], size)


def pset(elem_width: int, dist: str = "PAT_ALL") -> Scalar:
    return _pattern("pset", elem_width, dist)


def pge(elem_width: int, dist: str = "PAT_ALL") -> Scalar:
    return _pattern("pge", elem_width, dist)


def update_mask(value: Any, width: int = 32) -> Scalar:
    """The first `value` lanes. It is read as unsigned."""
    size = (call := Call("update_mask")).width(width)
    return as_predicate(iota(REGISTER_BYTES // size).below(call.number(value, "uint32")), size)


def logic(call: Call, rule: Callable[..., Expr], sources: list[Any], mask: Any) -> Scalar:
    return as_predicate(rule(*map(call.bits, sources)) & call.bits(mask), 1)


def pand(src0: Any, src1: Any, mask: Any) -> Scalar:
    return logic(Call("pand"), operator.and_, [src0, src1], mask)


def por(src0: Any, src1: Any, mask: Any) -> Scalar:
    return logic(Call("por"), operator.or_, [src0, src1], mask)


def pxor(src0: Any, src1: Any, mask: Any) -> Scalar:
    return logic(Call("pxor"), operator.xor, [src0, src1], mask)


def pnot(src: Any, mask: Any) -> Scalar:
    return logic(Call("pnot"), operator.invert, [src], mask)


def psel(src0: Any, src1: Any, mask: Any) -> Scalar:
    return logic(Call("psel"), Expr.choose, [mask, src0, src1], None)


def half(call: Call, part: Any) -> int:
    return _HALVES[call.choice("part", part, _HALVES)]


def ppack(src: Any, part: Any = 0) -> Scalar:
    call = Call("ppack")
    return as_predicate(lanes.padded(lanes.every(call.bits(src), 2), REGISTER_BYTES, half(call, part)), 1)


def punpack(src: Any, part: Any = 0) -> Scalar:
    call = Call("punpack")
    return as_predicate(lanes.part(call.bits(src), 2, half(call, part)), 2)


def pintlv(src0: Any, src1: Any, width: int = 32) -> tuple[Scalar, ...]:
    call = Call("pintlv")
    both = lanes.interleaved(call.bits(src0), call.bits(src1), call.width(width))
    return tuple(as_predicate(lanes.part(both, 2, k), 1) for k in (0, 1))


def pdintlv(src0: Any, src1: Any, width: int = 32) -> tuple[Scalar, ...]:
    call = Call("pdintlv")
    x, y, size = call.bits(src0), call.bits(src1), call.width(width)
    return tuple(as_predicate(lanes.deinterleaved(x, y, k, size), 1) for k in (0, 1))
