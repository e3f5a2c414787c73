"""Memory from `torch.empty`, followed through kernels and through PyTorch."""

import pytest
import torch
import triton
import triton.language as tl
from test_findings import found, marks


@triton.jit
def fill(out, n):
    i = tl.arange(0, 16)
    tl.store(out + i, i, mask=i < n)


@triton.jit
def double(x, out):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i) * 2)


def partly_written(dtype=torch.float32):
    fill[(1,)](out := torch.empty(16, dtype=dtype), 8)
    return out


def doubled(x):
    double[(1,)](x, out := torch.zeros_like(x))
    return out


def after(change):
    change(x := partly_written())
    return x


def as_indices():
    with pytest.raises(IndexError):
        torch.ones(16)[partly_written(torch.int64)]


FIRST_HALF = torch.arange(16) < 8
HARMLESS = {
    "cut": lambda: partly_written()[:8].sum(),
    "cut_later": lambda: doubled((partly_written() + 1).exp().half())[:8].sum(),
    "gathered": lambda: partly_written()[torch.arange(8)].sum(),
    "selected": lambda: torch.where(FIRST_HALF, partly_written(), 0).sum(),
    "masked": lambda: partly_written().masked_fill(~FIRST_HALF, 0).sum(),
    "times_zero": lambda: (partly_written(torch.int32) * FIRST_HALF).sum(),
    "set": lambda: after(lambda x: x.__setitem__(slice(8, None), 1)).sum(),
    "copied_over": lambda: after(lambda x: x.copy_(torch.ones(16))).sum(),
    "as_output": lambda: after(lambda x: torch.add(torch.ones(16), 1, out=x)).sum(),
    "by_numpy": lambda: doubled(after(lambda x: x.numpy().fill(1))).sum(),
    "no_kernels": lambda: (partly_written(), torch.empty(4).sum()),
    "bytes_like_poison": lambda: doubled(torch.empty(16, dtype=torch.uint8).fill_(0xF5)).sum(),
}
HARMFUL = {
    "summed": lambda: partly_written().sum(),
    "compared": lambda: partly_written() > 0,
    "tested": lambda: partly_written().nan_to_num().isfinite(),
    "listed": lambda: partly_written(torch.int64).tolist(),
    "joined": lambda: torch.cat([torch.ones(3), partly_written().flip(0)]).max(),
    "mapped": lambda: (partly_written(torch.bfloat16).float() * FIRST_HALF).mean(),
    "multiplied": lambda: partly_written() @ torch.ones(16),
    "through_kernels": lambda: doubled(doubled(partly_written(torch.float16)).clone()).sum(),
    "as_indices": as_indices,
    "bytes": lambda: doubled(partly_written(torch.int8)).sum(),
}


@pytest.mark.parametrize("name", [*HARMLESS, *HARMFUL])
def test_it_is_reported_once_pytorch_computes_with_it(name):
    assert [x.kind for x in found((HARMLESS | HARMFUL)[name])] == ["unwritten-memory"] * (name in HARMFUL)


@triton.jit
def uses(x, sums, counts, table):
    i = tl.arange(0, 16)
    v = tl.load(x + i)
    tl.store(table + i, tl.where(i < 8, v, 0))
    tl.debug_barrier()
    tl.load(table + v)  # fault: unwritten-memory
    for _ in range(tl.max(v)):  # fault: unwritten-memory
        tl.debug_barrier()
    tl.store(sums + i, tl.load(sums + i) + 1)  # fault: unwritten-memory
    tl.atomic_add(counts + i, 1)  # fault: unwritten-memory


def test_it_is_reported_where_it_steers_a_kernel_or_is_added_to(engine):
    findings = found(lambda: uses[(1,)](partly_written(torch.int32), torch.empty(16), torch.empty(16), torch.ones(16)))
    assert {(x.kind, x.location.line) for x in findings} == marks(uses)
    assert all(x.related[-1].message == "the memory is allocated here" for x in findings)
