"""Elementwise ops, with broadcasting, strided inputs and mixed types, and factories."""

import flag_gems
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float64, int8, int16, int32

from .table import awkward, between, flags, floats, integers, row

row("add", lambda x, y: torch.add(x, y, alpha=0.5), floats(5, 1, 37), floats(7, 37), sample=True)
row("sub", lambda x, y: x.T - y[:, ::2], floats(37, 19), floats(19, 74))
row("mul", torch.mul, floats(19, 37, dtype=bfloat16), integers(-5, 5, 37, dtype=int16))
row("div", torch.div, floats(19, 37, dtype=float64), floats(19, 1, dtype=float64))
row("div_trunc", lambda x, y: torch.div(x, y, rounding_mode="trunc"), floats(703, scale=9), between(0.5, 2, 703))
row("floor_divide", torch.floor_divide, integers(-99, 99, 19, 37, dtype=int32), integers(-9, -1, 37, dtype=int32))
row("remainder", torch.remainder, integers(-(2**40), 2**40, 703), integers(1, 1000, 703))
row("pow", torch.pow, between(0.1, 4, 19, 37), floats(37))
row("addcdiv", lambda x, y, z: torch.addcdiv(x, y, z, value=0.3), floats(19, 37), floats(37), between(1, 2, 19, 1))
row("lerp", torch.lerp, floats(19, 37), floats(19, 37), between(0, 1, 37))
row("clamp", lambda x: x.clamp(-0.5, 0.7), floats(19, 37, dtype=float16))
row("maximum", torch.maximum, floats(19, 37), floats(19, 1))
row("where", torch.where, flags(19, 1), floats(19, 37, dtype=float16), floats(37, dtype=float16), sample=True)
row("masked_fill", lambda x, mask: x.masked_fill(mask, -torch.inf), floats(19, 37), flags(37))
row("nan_to_num", lambda x: x.nan_to_num(1.0, 9.0, -9.0), awkward(703))
row("isfinite", torch.isfinite, awkward(19, 37))
row("isclose", lambda x, y: torch.isclose(x, y, 0.5, 0.1, equal_nan=True), awkward(703), awkward(703))
row("ge", torch.ge, awkward(19, 37), awkward(37))
row("logical_xor", torch.logical_xor, flags(19, 37), integers(0, 3, 37, dtype=int8))
row("bitwise", lambda x, y: ~x & y | 5, integers(-128, 128, 19, 37, dtype=int8), integers(-128, 128, 37, dtype=int8))
row("copysign", torch.copysign, floats(703), floats(703), direct=flag_gems.copysign)
row("round", torch.round, lambda: torch.arange(-350, 353) / 4)
row("to", lambda x: x.T.to(bfloat16), floats(19, 37), direct=lambda x: flag_gems.to_copy(x.T, dtype=bfloat16))
row("polar", lambda r, angle: torch.view_as_real(torch.polar(r, angle)), between(0, 3, 703), floats(703))
for name in ("exp", "expm1", "sin", "tan", "cosh", "erf", "arcsinh", "i0"):
    row(name, getattr(torch, name), floats(19, 37))
for name in ("log", "rsqrt", "acos", "logit"):
    row(name, getattr(torch, name), between(0.01, 0.99, 703))
for name in ("atan2", "hypot", "logaddexp"):
    row(name, getattr(torch, name), floats(19, 37), floats(19, 37))

row("gelu", F.gelu, floats(19, 37), backward=True, sample=True)
row("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), floats(19, 37, dtype=bfloat16), backward=True)
row("silu", F.silu, floats(19, 37, dtype=float16), backward=True)
for name in ("sigmoid", "tanh", "elu", "glu"):
    row(name, getattr(F, name), floats(19, 38), backward=True)
row("softplus", F.softplus, floats(703, scale=15))
row("prelu", F.prelu, floats(3, 7, 19), floats(7))
row(
    "silu_and_mul",
    lambda x, y: F.silu(x) * y,
    floats(19, 37),
    floats(19, 37),
    direct=flag_gems.silu_and_mul,
    backward=True,
)

row("arange", lambda: torch.arange(-7, 900, 3), direct=lambda: flag_gems.arange_start(-7, 900, 3, device="cuda"))
row("linspace", lambda: torch.linspace(-2, 5, 333), direct=lambda: flag_gems.linspace(-2, 5, 333, device="cuda"))
row("eye", lambda: torch.eye(19, 37), direct=lambda: flag_gems.eye_m(19, 37, device=torch.device("cuda")))
row("full_like", lambda x: torch.full_like(x, 2.5), floats(19, 37), direct=lambda x: flag_gems.full_like(x, 2.5))
