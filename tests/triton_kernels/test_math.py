"""Math functions against float64 references: within 4 ulp in float32, special values included."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

import bevel
from bevel.frontends.triton.ascend import libdevice as ascend_libdevice
from bevel.targets.cpu.machine import cpu_named, runs_here


@triton.jit
def apply(out, args, n, NAME: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = ()
    for k in tl.static_range(len(args)):
        values += (tl.load(args[k] + i, mask=i < n),)
    tl.store(out + i, getattr(cuda_libdevice, NAME)(*values), mask=i < n)


def call(name, *args, dtype=None):
    out = torch.empty(args[0].shape, dtype=dtype or args[0].dtype)
    apply[(triton.cdiv(len(out), 1024),)](out, args, len(out), name)
    return out


def assert_within_ulps(got, want, ulps, x):
    got, want = got.double().numpy(), want.numpy()
    with np.errstate(all="ignore"):
        rounded = want.astype(np.float32)
        error = np.abs(got - want) / np.spacing(np.minimum(np.abs(rounded), np.float32(3e38)))
    error[(got == rounded) | (np.isnan(got) & np.isnan(want))] = 0
    worst = np.nan_to_num(error, nan=np.inf).argmax()
    assert error[worst] <= ulps, f"at {x[worst].item()!r}: got {got[worst]!r}, want {want[worst]!r}"
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()


def floats_of_every_size(count):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
    ordinary = [rng.uniform(-reach, reach, count // 2) for reach in (1.2, 5, 130)]
    near_zeros_of_sine = np.arange(1, count // 8) * (math.pi / 2)
    corners = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-45, 88.72, 88.73, -87.4, -103.9, 127.99, 128, -149.4]
    return torch.from_numpy(np.concatenate([anything, *ordinary, near_zeros_of_sine, corners], dtype=np.float32))


@pytest.mark.parametrize("arch", ["native", "x86-64-v3", "x86-64-v2"])
@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "rsqrt"])
def test_inline_functions(name, arch, monkeypatch):
    monkeypatch.setenv("BEVEL_CPU", arch if runs_here(cpu_named(arch)) else "native")
    x = floats_of_every_size(200_000)
    assert_within_ulps(call(name, x), getattr(torch, name)(x.double()), 4, x)


@pytest.mark.parametrize("name", ["tan", "log10", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"])
def test_composed_functions(name):
    x = floats_of_every_size(50_000)
    assert_within_ulps(call(name, x), getattr(torch, name)(x.double()), 4, x)


def test_powers_stay_accurate_over_the_whole_range():
    x = floats_of_every_size(50_000).abs()
    y = torch.linspace(-150, 129, len(x)) / x.log2()
    assert_within_ulps(call("pow", x, y), x.double() ** y.double(), 0.51, x)


def test_exact_inputs_give_exact_results():
    n = torch.arange(1.0, 11)
    assert torch.equal(call("log10", (10 ** n.long()).float()), n)
    assert torch.equal(call("pow", torch.full((10,), -3.0), n), ((-3) ** n.long()).float())
    assert torch.equal(call("cbrt", n * n * n), n)
    assert torch.equal(call("hypot", 3 * n, 4 * n), 5 * n)


WITHOUT_FLOAT64 = "sin cos tan exp2 exp10 expm1 log log2 log10 log1p tanh erf rsqrt cbrt atan sinh cosh floor ceil rint"


@pytest.mark.parametrize("name", WITHOUT_FLOAT64.split())
def test_ascend_over_the_whole_range(name, ascend_target):
    nearest_to_a_quarter_turn = torch.tensor([252.8982086, 16367173 * 2.0**72, 12_800, 12_800.001, 3.4e38, -0.3])
    x = torch.cat([floats_of_every_size(2000), nearest_to_a_quarter_turn])
    assert_within_ulps(call(name, x), (REFERENCES.get(name) or getattr(torch, name))(x.double()), 4, x)


def test_ascend_powers_over_the_whole_range(ascend_target):
    x = floats_of_every_size(2000).abs()
    y = torch.linspace(-150, 129, len(x)) / x.log2()
    assert_within_ulps(call("pow", x, y), x.double() ** y.double(), 4, x)
    n = torch.arange(-149.0, 128)
    assert torch.equal(call("exp2", n), (2 ** n.double()).float())
    assert torch.equal(call("log2", call("exp2", n)), n)


special = torch.special
NAMED_ALIKE = "sqrt floor ceil trunc log10 tan sinh cosh erfc lgamma erfinv asin acos atan asinh acosh atanh exp erf"
REFERENCES = {
    **{name: getattr(torch, name) for name in NAMED_ALIKE.split()},
    "rint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "erfcx": special.erfcx,
    "erfcinv": lambda x: 0 - special.ndtri(x / 2) / math.sqrt(2),
    "normcdf": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": special.ndtri,
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "tgamma": lambda x: torch.from_numpy(np.frompyfunc(math.gamma, 1, 1)(x.numpy()).astype(float)),
    "sinpi": lambda x: torch.sin(math.pi * x),
    "cospi": lambda x: torch.cos(math.pi * x),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_libdevice_functions_of_one_float(target, name):
    rng = np.random.default_rng(1)
    x = torch.tensor([*rng.uniform(-1, 1, 150), *rng.uniform(-30, 30, 150), 1e-20, math.nan], dtype=torch.float32)
    want = REFERENCES[name](x.double())
    assert_within_ulps(call(name, x), want, 6 if target == "cuda" else 4, x)
    torch.testing.assert_close(call(name, x.double()), want, rtol=1e-11, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "fmod", "copysign", "nextafter"])
def test_libdevice_functions_of_two_floats(target, name):
    corners = torch.tensor([0.0, -0.0, 1.0, -2.0, 0.3, 7.5, math.inf, math.nan])
    x, y = corners.repeat_interleave(8), corners.repeat(8)
    want = x.nextafter(y).double() if name == "nextafter" else getattr(torch, name)(x.double(), y.double())
    assert_within_ulps(call(name, x, y), want, 0.5 if target in ("reference", "cuda-sim") else 4, x)


@triton.jit
def digammas(out, x):
    i = tl.arange(0, 256)
    tl.store(out + i, ascend_libdevice.digamma(tl.load(x + i)))


def test_digamma(target):
    x = torch.cat(
        [torch.linspace(0, 6, 200), torch.logspace(-30, 30, 50), torch.tensor([-0.0, -0.25, -1, -3.9, -77.1, math.inf])]
    )
    digammas[(1,)](out := torch.empty(256), x)
    assert_within_ulps(out, x.double().digamma(), 4, x)


def test_scaling_by_a_power_of_two_rounds_once(target):
    x = floats_of_every_size(200)
    n = torch.randint(-320, 320, x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    assert_within_ulps(call("ldexp", x, n), x.double() * 2 ** n.double(), 0, x)


def test_directed_division_over_the_whole_range(target):
    x = floats_of_every_size(600)
    exact = x.double() / x.roll(7).double()
    nearest = exact.float()
    want = nearest.where(nearest.abs() <= exact.abs(), nearest.nextafter(torch.zeros(1)))
    assert_within_ulps(call("div_rz", x, x.roll(7)), want.double(), 0, x)


def test_the_remainder_of_floats_is_exact(target):
    x = floats_of_every_size(200)
    with np.errstate(all="ignore"):
        want = torch.from_numpy(np.fmod(x.double().numpy(), x.roll(7).double().numpy()))
    assert_within_ulps(call("fmod", x, x.roll(7)), want, 0, x)


def test_libdevice_classification_and_scaling(target):
    x = torch.tensor([0.0, -1.5, 1e-40, math.inf, math.nan])
    assert call("isnan", x, dtype=torch.bool).tolist() == x.isnan().tolist()
    assert call("isinf", x, dtype=torch.bool).tolist() == x.isinf().tolist()
    assert call("finitef", x, dtype=torch.bool).tolist() == x.isfinite().tolist()
    assert call("ilogb", x[1:3], dtype=torch.int32).tolist() == [0, -133]
    exponents = torch.tensor([3, -1074, 2000, -5000, 1023], dtype=torch.int32)
    mantissas = torch.tensor([1.5, 1.0, 2.0**-1000, 1.0, 1.5], dtype=torch.float64)
    assert call("ldexp", mantissas, exponents).tolist() == [12, 5e-324, 2.0**1000, 0, 1.5 * 2.0**1023]
    orders = torch.tensor([0, 1], dtype=torch.int32)
    torch.testing.assert_close(
        call("jn", orders, torch.ones(2), dtype=torch.float32), torch.tensor([0.7651977, 0.4400506])
    )


def test_libdevice_bit_functions(target):
    numbers = [0, 1, 6, 2**31 - 1, -1, -(2**31), 0x12345678]
    x, bits = torch.tensor(numbers, dtype=torch.int32), [f"{n % 2**32:032b}" for n in numbers]
    assert call("popc", x).tolist() == [text.count("1") for text in bits]
    assert call("clz", x).tolist() == [32 - len(text.lstrip("0")) for text in bits]
    assert call("ffs", x).tolist() == [text[::-1].find("1") + 1 for text in bits]
    assert [f"{n % 2**32:032b}" for n in call("brev", x).tolist()] == [text[::-1] for text in bits]
    assert call("mulhi", x, x.flip(0)).tolist() == [a * b >> 32 for a, b in zip(numbers, numbers[::-1])]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_directed_rounding(target, name):
    x, y = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    exact = getattr(torch, name)(x.double(), y.double())
    down, up, toward_zero = (call(f"{name}_{mode}", x, y) for mode in ("rd", "ru", "rz"))
    assert ((down <= exact) & (exact <= up) & (up == down.where(down == exact, down.nextafter(up)))).all()
    assert torch.equal(toward_zero, down.where(exact > 0, up))


def test_directed_conversions(target):
    x = torch.tensor([2.5, -2.5, 3.5])
    rounded = {mode: call(f"float2int_{mode}", x, dtype=torch.int32).tolist() for mode in ("rn", "rz", "ru", "rd")}
    assert rounded == {"rn": [2, -2, 4], "rz": [2, -2, 3], "ru": [3, -2, 4], "rd": [2, -3, 3]}
    odd = torch.tensor([2**24 + 1, 2**31 - 1], dtype=torch.int32)
    assert call("int2float_rd", odd, dtype=torch.float32).tolist() == [2**24, 2**31 - 128]
    assert call("int2float_ru", odd, dtype=torch.float32).tolist() == [2**24 + 2, 2**31]


def test_directed_float64_arithmetic_is_refused_by_name(target):
    with pytest.raises(bevel.BevelError, match="__nv_dadd_rd"):
        call("add_rd", *torch.ones(2, 4, dtype=torch.float64))


@triton.jit
def by_every_route(x, out):
    value = tl.load(x)
    tl.store(out, libdevice.tanh(value) + cuda_libdevice.tanh(value) + tl.math.exp2(value) + tl.sqrt_rn(value))


def test_libdevice_is_reached_by_every_route(target):
    out = torch.empty(1)
    by_every_route[(1,)](torch.tensor([0.25]), out)
    assert out.item() == pytest.approx(2 * math.tanh(0.25) + 2**0.25 + 0.5)
