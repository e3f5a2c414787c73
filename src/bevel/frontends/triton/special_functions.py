"""The functions of libdevice that the C library lacks. Each is worked out in float64 from those that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Value
from bevel.ir.types import F64

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)


def _repeat(times: int, step: Callable[..., list[Expr]], *state: Expr) -> list[Expr]:
    """A loop of `step(k, *state)` for k = 0.0, 1.0..., which keeps long series short in the IR."""
    b = state[0].b
    shape = max((x.value.shape for x in state), key=len)

    def body(k: Value, *values: Value) -> list[Value]:
        return [b.broadcast(x.value, shape) for x in step(Expr(b, k).to(F64), *(Expr(b, value) for value in values))]

    return [Expr(b, value) for value in b.loop(0, times, 1, body, [b.broadcast(x.value, shape) for x in state])]


def _sin_pi(x: Expr) -> Expr:
    turn = x - (x * 0.5).math("rint") * 2
    folded = (abs(turn) > 0.5).choose(x.like(1).with_sign_of(turn) - turn, turn)
    return folded.eq(0).choose(x.like(0).with_sign_of(x), (folded * math.pi).math("sin"))


def _cos_pi(x: Expr) -> Expr:
    return ((0.5 - abs(x - (x * 0.5).math("rint") * 2)) * math.pi).math("sin")


def _scaled_erfc(x: Expr) -> Expr:
    square = x.apply(ops.MUL, x, x, exact=True)
    direct = square.math("exp") * (1 + x.fma(x, -square)) * x.math("erfc")
    series = [(-0.5) ** k * math.prod(range(1, 2 * k, 2)) for k in range(8)]
    return (x > 25).choose((1 / square).polynomial(series) / (x * _ROOT_PI), (x < -27).choose(math.inf, direct))


def _inverse_erf(y: Expr, rest: Expr) -> Expr:
    """The x >= 0 with erf(x) = y, where `rest` is 1 - y, by Newton's method on erf near 0 and on log(erfc) beyond."""

    def step(k: Expr, x: Expr) -> list[Expr]:
        near_zero = (y - x.math("erf")) * (x * x).math("exp")
        scaled = _scaled_erfc(x)
        beyond = (scaled.math("log") - x * x - rest.math("log")) * scaled
        return [x + (y < 0.5).choose(near_zero, beyond) * (_ROOT_PI / 2)]

    (x,) = _repeat(6, step, (y < 0.5).choose(y * (_ROOT_PI / 2), (-rest.math("log")).math("sqrt")))
    return rest.eq(0).choose(math.inf, x)


def _inverse_erfc(y: Expr) -> Expr:
    return _inverse_erf(abs(1 - y), (y > 1).choose(2 - y, y)).with_sign_of(1 - y)


def _bessel_i(order: int, signed: Expr) -> Expr:
    """The power series up to 20, and the asymptotic one beyond."""
    x = abs(signed)
    is_small = x < 20

    def step(k: Expr, term: Expr, total: Expr) -> list[Expr]:
        n = k + 1
        asymptotic = ((2 * n - 1) * (2 * n - 1) - 4 * order**2) / (8 * n * x)
        term = term * is_small.choose(x * x / (4 * n * (n + order)), asymptotic)
        return [term, total + term]

    one = is_small.choose(x.like(1), 1)
    total, root_of_exp = _repeat(40, step, one, one)[1], (x * 0.5).math("exp")
    large = total * root_of_exp / (x * (2 * math.pi)).math("sqrt") * root_of_exp
    result = x.eq(math.inf).choose(x, is_small.choose(total * (x * 0.5) if order else total, large))
    return result.with_sign_of(signed) if order else result


def _norm(*xs: Expr) -> Expr:
    return functools.reduce(lambda x, y: x.math("hypot", y), xs)


IN_FLOAT64: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *xs: 1 / _norm(*xs)),
    "exp10": lambda x: x.like(10).math("pow", x),
    "rcbrt": lambda x: 1 / x.math("cbrt"),
    "sinpi": _sin_pi,
    "cospi": _cos_pi,
    "erfcx": _scaled_erfc,
    "erfinv": lambda y: _inverse_erf(abs(y), 1 - abs(y)).with_sign_of(y),
    "erfcinv": _inverse_erfc,
    "normcdf": lambda x: (x / -_ROOT_2).math("erfc") * 0.5,
    "normcdfinv": lambda p: 0 - _inverse_erfc(p * 2) * _ROOT_2,
    "cyl_bessel_i0": functools.partial(_bessel_i, 0),
    "cyl_bessel_i1": functools.partial(_bessel_i, 1),
    "jn": lambda n, x: n.math("jn", x),
    "yn": lambda n, x: n.math("yn", x),
}
