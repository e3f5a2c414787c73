"""The special functions in float32. The interpreter runs each formula on many values; test_math.py compiles them."""

import math

import numpy as np
import pytest
import torch

from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Kernel
from bevel.ir.numerics import libm
from bevel.ir.types import F32, Type
from bevel.targets.ascend.math.formulas import FORMULAS


def by_formula(name, *args):
    b = Builder()
    region = b.region([Type(F32)] * len(args), lambda *xs: [FORMULAS[name](*(Expr(b, x) for x in xs)).value])
    return Program(Kernel(name, region), Launch([], (1, 1, 1)), 0, None).run(region, args)[0]


def in_torch(function):
    return lambda x: function(torch.from_numpy(x)).numpy()


def around(centres, reach):
    bits = np.float32(centres).reshape(-1, 1).view(np.int32) + np.arange(-reach, reach, dtype=np.int32)
    return bits.ravel().view(np.float32)


def sinpi(x):
    turn = x - 2 * np.rint(x / 2)
    folded = np.where(abs(turn) > 0.5, np.sign(turn) - turn, turn)
    return np.where(folded == 0, x * 0, np.sin(np.pi * folded))


def norm(*xs):
    return np.hypot.reduce(xs)


rng, special = np.random.default_rng(0), torch.special
ROOTS_OF_LGAMMA = [-2.45702474, -2.74768265, -3.14358089, -3.95529428, -4.03936184, -4.99154464, -5.00821817]
LAST_FINITE = [35.040096, 91.9, -9.3824, 4.085e36]  # of tgamma, I0, erfcx and lgamma
VALUES = np.concatenate(
    [
        rng.integers(0, 2**32, 1500, np.uint32).view(np.float32),
        *(rng.uniform(-reach, reach, 1000) for reach in (1, 2, 5, 12, 45, 95)),
        1 - 2 ** rng.uniform(-24, 0, 300),
        2 ** rng.uniform(-149, 0, 300),
        around(np.arange(-44.5, 40, 0.5), 3),
        around([*ROOTS_OF_LGAMMA, 1.46163214, *LAST_FINITE], 60),
        [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 3.4e38, -3.4e38],
    ],
    dtype=np.float32,
)
REFERENCES = {
    **{name: in_torch(getattr(special, name)) for name in ("erfc", "erfcx", "erfinv", "digamma")},
    **{name: libm(name, 1) for name in ("tgamma", "lgamma", "j0", "j1", "y0", "y1")},
    "normcdf": in_torch(lambda x: torch.erfc(-x / math.sqrt(2)) / 2),
    "erfcinv": in_torch(lambda x: 0 - special.ndtri(x / 2) / math.sqrt(2)),
    "normcdfinv": in_torch(special.ndtri),
    "cyl_bessel_i0": in_torch(lambda x: special.i0(x.clamp(-200, 200))),
    "cyl_bessel_i1": in_torch(lambda x: special.i1(x.clamp(-200, 200)).copysign(x)),
    "sinpi": sinpi,
    "cospi": lambda x: np.sin(np.pi * (0.5 - abs(x - 2 * np.rint(x / 2)))),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": libm("remainder", 2),
    **dict.fromkeys(("norm3d", "norm4d"), norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *xs: 1 / norm(*xs)),
}
ARITIES = {"remainder": 2, "rhypot": 2, "norm3d": 3, "rnorm3d": 3, "norm4d": 4, "rnorm4d": 4}


def least_scale(name, x, want):
    """Among their endless roots, these are as accurate as the docs say, and no more."""
    if name in ("j0", "j1", "y0", "y1"):
        return np.where(abs(x) > 0.5, np.sqrt(2 / np.pi / abs(x)), 0)
    return np.where(x < 0, 2 * np.maximum(np.log(3 - x), abs(want)), 0) if name == "digamma" else 0


@pytest.mark.parametrize("name", REFERENCES)
@np.errstate(all="ignore")
def test_within_four_ulps_over_the_whole_range(name):
    args = [np.roll(VALUES, k) for k in range(ARITIES.get(name, 1))]
    got, want = by_formula(name, *args), REFERENCES[name](*(x.astype(float) for x in args))
    rounded = want.astype(np.float32)
    scale = np.clip(abs(rounded), least_scale(name, VALUES, want), 3e38).astype(np.float32)
    error = np.nan_to_num(abs(got - want) / np.spacing(scale), nan=np.inf)
    error[(got == rounded) | (np.isnan(got) & np.isnan(want))] = 0
    worst = error.argmax()
    assert error[worst] <= 4 * (name != "remainder"), f"at {VALUES[worst]}: got {got[worst]}, want {want[worst]}"
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


@np.errstate(all="ignore")
def test_factorials_are_exact():
    n = np.arange(1, 11, dtype=np.float32)
    assert by_formula("tgamma", n).tolist() == [math.factorial(k) for k in range(10)]
