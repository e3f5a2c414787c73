"""Instructions whose lanes depend on other lanes: reductions, permutations and histograms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bevel.frontends.tile.ascend.simd import lanes
from bevel.frontends.tile.ascend.simd.arithmetic import extreme
from bevel.frontends.tile.ascend.simd.lanes import count, log2, pick
from bevel.frontends.tile.ascend.simd.operands import FLOATS, INTEGERS, NUMBERS, ZEROING, Call, Register, result
from bevel.frontends.tile.ascend.simd.operands import register_type as type_of
from bevel.frontends.tile.ascend.simd.predicates import half
from bevel.frontends.tile.operations.loops import Serial
from bevel.frontends.tile.values.registers import iota
from bevel.frontends.tile.values.scalars import Scalar, dtype
from bevel.frontends.tile.values.tracing import fault
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.types import F32, I16, I32, INT_OF_WIDTH

_BLOCKS = 8  # of 32 bytes, in a register
_SUMMED_IN = {"int16": "int32", "uint16": "uint32"}


def _terms(call: Call, x: Register, mask: Any, kind: str) -> tuple[Expr, str]:
    """What is combined, in at least 32 bits, and by which combiner."""
    combine, wide = kind if kind == "add" else extreme(kind, x), F32 if x.lanes.dtype.is_float else I32
    nothing = x.lanes.like(0) if kind == "add" else Expr(call.f, ops.identity(combine, x.lanes.dtype))
    terms = call.enabled(mask, x.size).choose(x.lanes, nothing)
    return terms.to(wide, x.element.is_unsigned) if x.size < wide.size else terms, combine


def _reduced(x: Expr, combine: str) -> Expr:
    return x.apply(ops.REDUCE, x, axis=0, combine=combine)


def vcadd(src: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
    """Into lane 0."""
    x = (call := Call("vcadd")).register(src, NUMBERS)
    type = type_of(_SUMMED_IN.get(x.element, x.element))
    total = _reduced(*_terms(call, x, mask, "add")).to(type.ir)
    return call.under(iota(type.lanes).eq(0), lanes.splat(total, type.lanes), type.element, mode)


def _extreme(kind: str) -> Callable[..., Scalar]:
    def instruction(src: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
        """Into lane 0. Lane 1 has the bits of the first index at which it is found."""
        x = (call := Call(f"vc{kind}")).register(src, NUMBERS)
        (terms, combine), at, own = _terms(call, x, mask, kind), iota(count(x.lanes)), x.lanes.dtype
        best = _reduced(terms, combine)
        wins = call.enabled(mask, x.size) & (terms.eq(best) | terms.ne(terms))
        first = _reduced(wins.choose(at, count(at)), "min") & count(at) - 1
        both = at.eq(0).choose(best.to(own), first.to(INT_OF_WIDTH[own.bits]).view(own))
        return call.under(at < 2, both, x.element, mode)

    return instruction


def _in_groups(name: str, kind: str, is_pairwise: bool = False) -> Callable[..., Scalar]:
    def instruction(src: Any, mask: Any = None, mode: str = ZEROING) -> Scalar:
        """One result for each pair or block, in the low lanes."""
        x = (call := Call(name)).register(src, FLOATS if is_pairwise else NUMBERS)
        (terms, combine), total = _terms(call, x, mask, kind), count(x.lanes)
        group = 2 if is_pairwise else total // _BLOCKS
        found = lanes.folded(terms, group, lambda a, b: a.apply(ops.COMBINERS[combine], a, b)).to(x.lanes.dtype)
        return call.under(iota(total) < count(found), lanes.padded(found, total), x.element, mode)

    return instruction


vcmax, vcmin = _extreme("max"), _extreme("min")
vcgadd, vcgmax, vcgmin = (_in_groups(f"vcg{kind}", kind) for kind in ("add", "max", "min"))
vcpadd = _in_groups("vcpadd", "add", is_pairwise=True)


def vdupv(src: Any, mask: Any = None, pos: str = "POS_LOWEST", mode: str = ZEROING) -> Scalar:
    x, element = (call := Call("vdupv")).register(src)
    number = 0 if call.choice("pos", pos, ("POS_LOWEST", "POS_HIGHEST")) == "POS_LOWEST" else count(x) - 1
    return call.masked(lanes.splat(lanes.lane(x, number), count(x)), element, mask, mode)


def vintlv(src0: Any, src1: Any) -> tuple[Scalar, ...]:
    x, y = Call("vintlv").alike(src0, src1)
    return tuple(result(lanes.part(lanes.interleaved(x.lanes, y.lanes), 2, k), x.element) for k in (0, 1))


def vdintlv(src0: Any, src1: Any) -> tuple[Scalar, ...]:
    x, y = Call("vdintlv").alike(src0, src1)
    return tuple(result(lanes.deinterleaved(x.lanes, y.lanes, k), x.element) for k in (0, 1))


def pair_get(pair: Any, index: int) -> Any:
    call = Call("pair_get")
    if not isinstance(pair, tuple):
        raise fault("bad-argument", f"{call.name} takes what an instruction with two results gives, not {pair!r}")
    return pair[call.choice("index", index, (0, 1))]


def vpack(src: Any, part: Any = 0) -> Scalar:
    """The low half of each lane, in one half of the result."""
    x = (call := Call("vpack")).register(src, ("int16", "uint16", "int32", "uint32", "float32"))
    type = type_of(x.element.replace(str(8 * x.size), str(4 * x.size)))
    halves = x.lanes.bits.to(INT_OF_WIDTH[type.ir.bits]).view(type.ir)
    return result(lanes.padded(halves, type.lanes, half(call, part)), type.element)


def vunpack(src: Any, part: Any = 0) -> Scalar:
    x = (call := Call("vunpack")).register(src, INTEGERS[:4])
    wide = dtype(x.element.replace(str(8 * x.size), str(16 * x.size)))
    return result(lanes.part(x.lanes, 2, half(call, part)).to(wide.ir, wide.is_unsigned), wide)


def vselr(src: Any, index: Any) -> Scalar:
    """An index wraps round the register."""
    x = (call := Call("vselr")).register(src)
    at = call.register(index, [f"{u}int{8 * x.size}" for u in ("", "u")]).lanes
    return result(pick(x.lanes, at.to(I32, unsigned=True) & count(at) - 1), x.element)


def _running_count(flags: Expr) -> Expr:
    total, at = flags.to(I32, unsigned=True), iota(count(flags))
    for distance in (1 << k for k in range(log2(count(flags)))):
        total = total + (at >= distance).choose(pick(total, at - distance & count(at) - 1), 0)
    return total


def vusqz(mask: Any, dtype: Any = "int32") -> Scalar:
    """For each lane, how many before it are enabled."""
    call, type = Call("vusqz"), type_of(dtype)
    call.choice("dtype", type.element, INTEGERS)
    flags = call.enabled(mask, type.bytes)
    return result((_running_count(flags) - flags.to(I32, unsigned=True)).to(type.ir), type.element)


def vsqz(src: Any, mask: Any = None, mode: str = "MODE_STORED") -> Scalar:
    """The enabled lanes, then zeros. Each lane of the result finds its source by bisection."""
    x = (call := Call("vsqz")).register(src)
    call.choice("mode", mode, ("MODE_STORED", "MODE_NO_STORED"))
    counts, at = _running_count(call.enabled(mask, x.size)), iota(count(x.lanes))
    source = lanes.splat(at.like(0), count(at))
    for step in (1 << k for k in reversed(range(log2(count(at))))):
        source = (pick(counts, source + (step - 1)) <= at).choose(source + step, source)
    return call.under(at < lanes.lane(counts, count(at) - 1), pick(x.lanes, source), x.element)


def _histogram(name: str, counts: Callable[[Expr, Expr], Expr]) -> Callable[..., None]:
    def instruction(dst: Any, src: Any, mask: Any = None, bin: int = 0) -> None:
        """Adds to the counts of the low or the high half of the values of a byte."""
        call = Call(name)
        target, values, enabled = call.destination(dst), call.register(src, ["uint8"]).lanes, call.enabled(mask, 1)
        bins = (iota(half := count(values) // 2) + half * call.choice("bin", bin, (0, 1))).to(I16)

        def add(at: list[Scalar]) -> None:
            old, number = call.register(target, ["uint16"]), Expr(call.f, at[0].value)
            hits = pick(enabled, number) & counts(pick(values, number).to(I16, unsigned=True), bins)
            target.write(result(old.lanes + hits.to(I16, unsigned=True), old.element))

        Serial(0, count(values)).run(add)

    return instruction


dhistv2, chistv2 = _histogram("dhistv2", Expr.eq), _histogram("chistv2", Expr.__le__)
