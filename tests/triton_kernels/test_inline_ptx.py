"""Inline PTX that is only arithmetic, on targets that are no GPU."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import bevel

SOFTPLUS = """{ .reg .pred p; setp.gt.f32 p, ${1}, 15.; @p mov.f32 $0, $1; // in base 2
    @!p ex2.approx.ftz.f32 $0, $1; @!p add.f32 $0, $0, 0f3F800000; @!p lg2.approx.ftz.f32 $0, $0; }"""
SWAP_HALVES = "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $1; mov.b32 $0, {h1, h0}; }"


@triton.jit
def apply(out, x, y, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    i = tl.arange(0, 16)
    operands = [tl.load(x + i), tl.load(y + i)]
    tl.store(out + i, tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, out.dtype.element_ty, True, PACK))


def cases():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 16, generator=generator) * 20
    i, j = torch.randint(-(2**31), 2**31, (2, 16), generator=generator, dtype=torch.int32)
    counts, unsigned = torch.arange(16, dtype=torch.int32) * 3, i.long() & 0xFFFFFFFF
    wild = torch.cat([torch.tensor([torch.nan, 1e20, -1e20, 2.5, 1e-40]), x[5:]])
    octets, fp8 = i.view(torch.uint8).view(16, 4), torch.stack([y, x * 20], 1).clamp(-448, 448).to(torch.float8_e4m3fn)
    signs = (octets[:, 0] >> 7) * 255
    permuted = torch.stack([octets[:, 3], j.view(torch.uint8)[::4], signs, octets[:, 1]], 1).view(torch.int32)[:, 0]
    is_lower = unsigned < (j.long() & 0xFFFFFFFF)
    return [
        (SOFTPLUS, "=r,r,r", 1, x, y, F.softplus(x, beta=0.6931471805599453)),
        ("mul.rn.ftz.f32 $0, $1, 1e30;", "=f,f,f", 1, wild, y, wild.where(wild != 1e-40, 0) * 1e30),
        ("max.NaN.f32 $0, $1, $2;", "=f,f,f", 1, wild, y, wild.maximum(y)),
        (
            "cvt.rni.s32.f32 $0, $1;",
            "=r,f,f",
            1,
            wild,
            y,
            wild.double().nan_to_num().round().clamp(-(2**31), 2**31 - 1).int(),
        ),
        ("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2;", "=h,f,f", 1, x * 20, y, fp8.view(torch.int16)[:, 0]),
        ("sub.f16x2 $0, $1, $2;", "=r,r,r", 2, x.half(), y.half(), x.half() - y.half()),
        (SWAP_HALVES, "=r,r,r", 2, x.half(), y.half(), x.half().view(8, 2).flip(1).flatten()),
        ("shr.u32 $0, $1, $2;", "=r,r,r", 1, i, counts, (unsigned >> counts).int()),
        ("shr.s32 $0, $1, $2;", "=r,r,r", 1, i, counts, (i.long() >> counts).int()),
        ("shf.l.wrap.b32 $0, $1, $1, 8;", "=r,r,r", 1, i, j, (unsigned << 8 | unsigned >> 24).int()),
        ("prmt.b32 $0, $1, $2, 0x1843;", "=r,r,r", 1, i, j, permuted),
        ("lop3.b32 $0, $1, $2, 0xff00, 0xea;", "=r,r,r", 1, i, j, i & j | 0xFF00),
        ("mul.hi.s32 $0, $1, $2;", "=r,r,r", 1, i, j, (i.long() * j >> 32).int()),
        ("{ .reg .pred p; setp.lt.u32 p, $1, $2; @p not.b32 $0, $2; }", "=r,0,r", 1, i, j, (~j).where(is_lower, i)),
    ]


def run(chosen):
    for text, constraints, pack, x, y, want in chosen:
        apply[(1,)](got := torch.zeros_like(want), x, y, text, constraints, pack)
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda said, text=text: f"{text}\n{said}")


def test_each_kind_of_instruction(monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", "reference")
    run(cases())


def test_every_target_runs_it(target):
    run(cases()[:1])


def test_check_runs_it():
    with bevel.checking(gpu="none") as checker:
        run(cases()[:1])
    assert (checker.launches, checker.findings) == (1, [])


@pytest.mark.parametrize("text", ["add.rm.f32 $0, $1, $2", "shfl.sync.bfly.b32 $0, $1, 1, 31, -1", "add.f32 $0, $1"])
def test_what_has_no_meaning_here_is_named(monkeypatch, text):
    monkeypatch.setenv("BEVEL_TARGET", "reference")
    with pytest.raises(bevel.BevelError, match="inline PTX") as refusal:
        apply[(1,)](*torch.ones(3, 16), f"neg.f32 $0, $1; {text};", "=f,f,f", 1)
    assert f"`{text}`" in refusal.value.message
