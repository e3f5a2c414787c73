"""Ways to move lanes and bits, on tiles of one axis. Each is a `pick` by a function of the lane's number."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from bevel.frontends.tile.values.registers import PICK, iota
from bevel.ir.expr import Expr
from bevel.ir.types import INT_OF_WIDTH, DType


def count(x: Expr) -> int:
    return x.value.shape[0]


def log2(power: int) -> int:
    return power.bit_length() - 1


def splat(x: Expr, lanes: int) -> Expr:
    return Expr(x.b, x.b.broadcast(x.value, (lanes,)))


def pick(x: Expr, index: Expr) -> Expr:
    return x.apply(PICK, x, index)


def lane(x: Expr, number: int) -> Expr:
    return x.apply(PICK, x, iota(2).like(number))


def every(x: Expr, step: int, first: int = 0) -> Expr:
    return x if step == 1 else pick(x, iota(count(x) // step) * step + first)


def repeated(x: Expr, times: int) -> Expr:
    return x if times == 1 else pick(x, iota(count(x) * times) >> log2(times))


def spread(x: Expr, step: int, slot: int = 0) -> Expr:
    """The inverse of `every`, with zeros between."""
    return (iota(count(x) * step) & step - 1).eq(slot).choose(repeated(x, step), x.like(0))


def part(x: Expr, parts: int, which: int) -> Expr:
    return pick(x, iota(length := count(x) // parts) + which * length)


def padded(x: Expr, lanes: int, which: int = 0) -> Expr:
    """The inverse of `part`, with zeros around."""
    at = iota(lanes)
    return (at >> log2(count(x))).eq(which).choose(pick(x, at & count(x) - 1), x.like(0))


def interleaved(x: Expr, y: Expr, group: int = 1) -> Expr:
    """All lanes of both, in turn. `group` lanes move as one."""
    at = iota(2 * count(x))
    source = (at >> 1) & -group | at & group - 1
    return (at & group).eq(0).choose(pick(x, source), pick(y, source))


def deinterleaved(x: Expr, y: Expr, slot: int, group: int = 1) -> Expr:
    at = iota(lanes := count(x))
    source = (at & -group) * 2 + (at & group - 1) + slot * group & lanes - 1
    return (at < lanes // 2).choose(pick(x, source), pick(y, source))


def folded(x: Expr, group: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Each group of neighbours as one lane."""
    for _ in range(log2(group)):
        x = combine(every(x, 2), every(x, 2, 1))
    return x


def viewed(x: Expr, dtype: DType) -> Expr:
    """The same bytes, as lanes of another type. The low byte of a lane comes first."""
    old, new = x.dtype.bits, dtype.bits
    if old == new:
        return x.view(dtype)
    whole = INT_OF_WIDTH[new]
    if old < new:
        pieces = (every(x.bits, new // old, k).to(whole, unsigned=True) << k * old for k in range(new // old))
        return functools.reduce(operator.or_, pieces).view(dtype)
    half = INT_OF_WIDTH[old // 2]
    return viewed(interleaved(x.bits.to(half), (x.bits >> old // 2).to(half)), dtype)
