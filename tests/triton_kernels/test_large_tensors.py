"""Offsets beyond 2**31, in elements or only in bytes. Only the last pages of each tensor are touched."""

import pytest
import torch
import triton
import triton.language as tl

import bevel

pytestmark = pytest.mark.host_only


@triton.jit
def bump(x, first, n, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    block = first + tl.program_id(0)
    i = (block.to(tl.int64) if WIDE else block) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


@triton.jit
def bump_rows(x, first, n, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    rows = first.to(tl.int64) + tl.program_id(0) * 2 + tl.arange(0, 2)
    i = rows[:, None] * BLOCK + (BLOCK - 1 - tl.arange(0, BLOCK))[None, :]
    tl.store(x + i, tl.load(x + i, mask=i < n, other=0) + 1, mask=i < n)


def expect_bumped(kernel, n, dtype, wide=True, claimed=0):
    whole, first = torch.empty(n + 256, dtype=dtype), n // 128 - 1
    tail = whole[first * 128 - 10 :]
    tail[:] = before = torch.arange(len(tail)) % 100
    kernel[(2,)](whole[:n], first, n + claimed, wide, 128)
    assert (tail - before).tolist() == [0] * 10 + [1] * (n - first * 128) + [0] * 256


@pytest.mark.parametrize(
    ("kernel", "n", "dtype", "wide"),
    [
        (bump, 2**32 + 77, torch.int8, True),
        (bump_rows, 2**31 + 77, torch.int8, True),
        (bump, 2**30 + 77, torch.float32, False),
    ],
    ids=["elements", "rows", "bytes"],
)
def test_far_offsets(target, kernel, n, dtype, wide):
    expect_bumped(kernel, n, dtype, wide)


def test_check_sees_the_far_edge_and_a_wrapped_offset():
    n = 2**32 + 77
    with bevel.checking(raises=False) as checker:
        expect_bumped(bump, n, torch.int8)
        assert checker.findings == []
        expect_bumped(bump, n, torch.int8, claimed=1)
        assert {(x.kind, x.count) for x in checker.findings} == {("out-of-bounds", 1)}
        assert f"[{n}]" in checker.findings[0].notes[0]
        bump[(1,)](torch.empty(n, dtype=torch.int8), 2**24, n, False, 128)
        assert "offset-overflow" in {x.kind for x in checker.findings}
