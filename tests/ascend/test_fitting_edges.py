"""Rare shapes of kernel that the cube path and strip-mining must get right."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from bevel.targets.ascend.machine import A2

ROWS = tl.constexpr(16)


@pytest.fixture
def agrees(monkeypatch):
    def check(kernel, *args):
        results = []
        for target in ("reference", "ascend-a2"):
            monkeypatch.setenv("BEVEL_TARGET", target)
            results.append([x.clone() if torch.is_tensor(x) else x for x in args])
            kernel[(1,)](*results[-1])
        torch.testing.assert_close(*results, rtol=0, atol=0)

    return check


def tiles(count, dtype=torch.float16):
    return torch.randint(-2, 3, (count, 16, 16), generator=torch.Generator().manual_seed(count)).to(dtype)


@triton.jit
def tile(x, k=0):
    return x + (k * ROWS + tl.arange(0, ROWS)[:, None]) * ROWS + tl.arange(0, ROWS)


@triton.jit
def narrow(x):
    return tl.minimum(tl.maximum(x, -2), 2).to(tl.float16)


def test_a_matmul_that_reads_an_accumulator_keeps_its_addend(agrees):
    @triton.jit
    def kernel(x, out, total, n):
        acc, w = tl.zeros((ROWS, ROWS), tl.float32), tl.load(tile(x))
        for k in range(n):
            acc += tl.dot(tl.load(tile(x, k)), w)
        tl.store(tile(out), tl.dot(w, w, acc))
        tl.store(tile(total), acc)

    agrees(kernel, tiles(3), tiles(1, torch.float32), tiles(1, torch.float32), 3)


def test_a_tile_for_the_third_stage_does_not_hold_up_the_second(agrees):
    @triton.jit
    def kernel(x, out, n):
        state, acc, w = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32), tl.load(tile(x))
        for k in range(n):
            own = tl.load(tile(x, k))
            state = tl.dot(narrow(state + tl.dot(own + 1, w)), w)
            acc += tl.dot(own * 2, narrow(state))
        tl.store(tile(out), acc)

    agrees(kernel, tiles(4), tiles(1, torch.float32), 4)


def test_loops_that_are_one_pipeline_keep_their_transfers_apart(agrees):
    @triton.jit
    def kernel(x, out, n):
        state, w = tl.zeros((ROWS, ROWS), tl.float32), tl.load(tile(x))
        for k in range(0, n, ROWS):
            own = tl.load(tile(x + k * ROWS), k + tl.arange(0, ROWS)[:, None] < n, 0.0)
            step = tl.dot(narrow(tl.dot(own, w)), w)
            state = tl.dot(narrow(state + step), narrow(state - step))
        tl.store(tile(out), state)

    agrees(kernel, tiles(3), tiles(1, torch.float32), 40)


def test_stages_share_a_scalar_that_a_branch_chose(agrees):
    @triton.jit
    def kernel(x, pages, out, n):
        acc, w = tl.zeros((ROWS, ROWS), tl.float32), tl.load(tile(x))
        for k in range(n):
            entry = 0
            if k > 0:
                entry = tl.load(pages + k)
            own = tl.load(tile(x, tl.load(pages + entry)))
            acc += tl.dot(narrow(tl.dot(own, w)), own)
        tl.store(tile(out), acc)

    agrees(kernel, tiles(3), torch.tensor([1, 2, 1], dtype=torch.int32), tiles(1, torch.float32), 3)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_strips_takes_in_rows_that_nobody_stores(agrees, monkeypatch, reverse):
    monkeypatch.setitem(A2.spaces, "ub", dataclasses.replace(A2.spaces["ub"], bytes=12 * 1024))

    @triton.jit
    def kernel(x, out, first, end, REVERSE: tl.constexpr):
        i = tl.arange(0, 4096)
        tl.store(out + i, tl.cumsum(tl.load(x + i), 0, reverse=REVERSE), (first <= i) & (i < end))

    agrees(kernel, tiles(16, torch.float32), tiles(16, torch.float32), 1500, 2500, reverse)


def test_bytes_are_turned_in_strips_of_one_row(agrees):
    @triton.jit
    def kernel(a, b, out):
        i, k = tl.arange(0, ROWS), tl.arange(0, 4096)
        left, right = tl.load(a + i[:, None] * 4096 + k), tl.load(b + k[:, None] * ROWS + i)
        tl.store(tile(out), tl.dot(left, right))

    agrees(kernel, tiles(256, torch.int8), tiles(256, torch.int8), tiles(1, torch.int32))
