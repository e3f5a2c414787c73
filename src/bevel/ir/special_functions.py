"""Ops for what CUDA or Ascend C has and the C library lacks. Each means a formula in float64 over what it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Kernel, Op, OpDef, Value
from bevel.ir.ops.rules import common_dtype, declare, expect_kind, operands
from bevel.ir.types import F64, Array, DType, Type, broadcast_shapes

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_ROOT_HALF, _ROOT_HALF_REST = math.sqrt(0.5), -4.833646656726457e-17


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


def _normal_cdf(x: Expr) -> Expr:
    """In the tail erfc magnifies the rounding of its argument a thousandfold, so that is corrected to first order."""
    y = x.apply(ops.MUL, x, -_ROOT_HALF, exact=True)
    lost, tail = x.fma(-_ROOT_HALF_REST, x.fma(-_ROOT_HALF, -y)), y.math("erfc")
    slope = (-y * y).math("exp") * (2 / _ROOT_PI)
    return (abs(x) < 40).choose(tail - lost * slope, tail) * 0.5


def _bessel_i(order: int, signed: Expr) -> Expr:
    """The power series up to 20, and the asymptotic one beyond. Each term and the sum carry their rounding errors."""
    x = abs(signed)
    is_small, square = x < 20, _exact_product(x, x)

    def step(k: Expr, term: Expr, term_error: Expr, total: Expr, total_error: Expr) -> list[Expr]:
        n = k + 1
        above = is_small.choose(square[0], (2 * n - 1) * (2 * n - 1) - 4 * order**2)
        below = is_small.choose(4 * n * (n + order), 8 * n * x.min(1e3))
        product, error = _exact_product(term, above)
        following = product / below
        error = (
            error + (-following).fma(below, product) + term_error * above + is_small.choose(term * square[1], 0)
        ) / below
        grown = total.apply(ops.ADD, total, following, exact=True)
        part = grown - total
        return [following, error, grown, total_error + error + ((total - (grown - part)) + (following - part))]

    one, zero = is_small.choose(x.like(1), 1), is_small.choose(x.like(0), 0)
    _, _, total, error = _repeat(40, step, one, zero, one, zero)
    total, root_of_exp = total + error, (x * 0.5).math("exp")
    large = total * root_of_exp / (x * (2 * math.pi)).math("sqrt") * root_of_exp
    result = (x > 1e3).choose(math.inf, is_small.choose(total * (x * 0.5) if order else total, large))
    return result.with_sign_of(signed) if order else result


def _exact_product(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    product = x.apply(ops.MUL, x, y, exact=True)
    return product, x.fma(y, -product)


def _reciprocal_cube_root(x: Expr) -> Expr:
    """With one step of Newton's method, since the C library's `cbrt` may be 3 ulp off."""
    y = 1 / x.math("cbrt")
    (near_one, error), (square, square_error) = _exact_product(x, y), _exact_product(y, y)
    residual = (-near_one).fma(square, 1) - (error * square + near_one * square_error)
    return (abs(residual) < 1e-9).choose(y.fma(residual / 3, y), y)


def _digamma(x: Expr) -> Expr:
    """The recurrence up to where the asymptotic series is exact, and below 0 the reflection."""
    z = (x < 0).choose(1 - x, x)
    far = z + 12
    series = (1 / (far * far)).polynomial([0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])
    (total,) = _repeat(12, lambda k, total: [total - 1 / (z + (11 - k))], far.math("log") - 0.5 / far - series)
    sine = _sin_pi(x)
    return x.eq(0).choose(
        -1 / x, (x < 0).choose(sine.eq(0).choose(math.nan, total - _cos_pi(x) / sine * math.pi), total)
    )


def _norm(*xs: Expr) -> Expr:
    return functools.reduce(lambda x, y: x.math("hypot", y), xs)


def _reciprocal_norm(*xs: Expr) -> Expr:
    """With one step of Newton's method, which undoes the rounding of each `hypot`."""
    y = 1 / _norm(*xs)
    residual, error = y.like(1), y.like(0)
    for part, part_error in (_exact_product(x, y) for x in xs):
        square, square_error = _exact_product(part, part)
        rest = residual.apply(ops.SUB, residual, square, exact=True)
        residual, error = rest, error + ((residual - rest) - square) - part.fma(2 * part_error, square_error)
    return (abs(residual) < 1e-9).choose(y.fma((residual + error) * 0.5, y), y)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), _reciprocal_norm),
    "exp10": lambda x: x.like(10).math("pow", x),
    "rcbrt": _reciprocal_cube_root,
    "sinpi": _sin_pi,
    "cospi": _cos_pi,
    "digamma": _digamma,
    "erfcx": _scaled_erfc,
    "erfinv": lambda y: _inverse_erf(abs(y), 1 - abs(y)).with_sign_of(y),
    "erfcinv": _inverse_erfc,
    "normcdf": _normal_cdf,
    "normcdfinv": lambda p: 0 - _inverse_erfc(p * 2) * _ROOT_2,
    "cyl_bessel_i0": functools.partial(_bessel_i, 0),
    "cyl_bessel_i1": functools.partial(_bessel_i, 1),
}
_ARITIES = {"rhypot": 2, "norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}


def expanded(name: str, args: Sequence[Expr]) -> Expr:
    return _FORMULAS[name](*(arg.to(F64) for arg in args)).to(args[0].dtype)


def _infer(op: Op) -> list[Type]:
    expect_kind(dtype := common_dtype(operands(op, _ARITIES.get(op.kind.name, 1))), "float")
    return [Type(dtype, broadcast_shapes([arg.shape for arg in op.args]))]


@functools.cache
def _definition(name: str, dtype: DType) -> Kernel:
    b, params = Builder(), [Type(dtype)] * _ARITIES.get(name, 1)
    return Kernel(name, b.region(params, lambda *xs: [expanded(name, [Expr(b, x) for x in xs]).value]))


def _meaning(op: Op, *args: Array) -> Array:
    """The definition is scalar code, which the interpreter runs on whole arrays just as well."""
    kernel = _definition(op.kind.name, op.result.dtype)
    with np.errstate(all="ignore"):
        return Program(kernel, Launch([], (1, 1, 1)), 0, lambda: None).run(kernel.body, args)[0]


SPECIAL = {name: declare(OpDef(name, _infer, _meaning, elementwise=True)) for name in _FORMULAS}
