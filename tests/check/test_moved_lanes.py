"""A lane that is moved keeps its own history, and does not take on its neighbours'."""

import torch
import triton
import triton.language as tl
from test_findings import marks, verdict


@triton.jit
def sorts_and_flips(x, out, n):
    i = tl.arange(0, 8)
    ordered = tl.sort(tl.load(x + i, mask=i < n, other=float("inf")))
    tl.store(out + i, ordered, mask=i < n)
    tl.store(out + 8, tl.min(ordered))
    tl.store(out + 8, tl.max(ordered))  # fault: wrong-padding
    bare = tl.load(x + i, mask=i < n)
    tl.store(out + 8 + i, tl.flip(bare, 0), mask=i >= 8 - n)
    tl.store(out + 8 + i, tl.flip(bare, 0), mask=i < n)  # fault: undefined-lane
    tl.store(out + 8 + i, tl.sort(bare), mask=i < n)  # fault: undefined-lane


def test_sorting_and_flipping():
    x, out = torch.tensor([3.0, -1, 4, 1, -5]), torch.zeros(16)
    assert verdict(sorts_and_flips, (1,), x, out, 5) == marks(sorts_and_flips)
    assert torch.equal(out[:5], x.sort().values)


@triton.jit
def ends_of_pairs(v):
    first = tl.arange(0, 2)[None, :] == 0
    return tl.sum(v * first.to(tl.int32), 1, keep_dims=True), tl.sum(tl.where(~first, v, 0), 1, keep_dims=True)


@triton.jit
def orders_pairs(keys, values, out, n):
    i = tl.arange(0, 4)[:, None] + 4 * tl.arange(0, 2)[None, :]
    key, value = tl.load(keys + i, mask=i < n, other=-99), tl.load(values + i, mask=i < n)
    tl.store(out + i, tl.sum(key * (i < 7), 1, keep_dims=True))  # fault: wrong-padding
    (a, b), (c, d) = ends_of_pairs(key), ends_of_pairs(value)
    key, value = key ^ tl.where(a > b, a ^ b, 0), value ^ tl.where(a > b, c ^ d, 0)
    tl.store(out, tl.min(key))  # fault: wrong-padding
    tl.store(out + i, value, mask=i < n)  # fault: undefined-lane
    tl.store(out + i, key + value, mask=key != -99)


def test_picking_by_a_sum_and_swapping_by_xor(engine):
    keys, out = torch.tensor([3, 1, 4, 1, 2, 9], dtype=torch.int32), torch.zeros(8, dtype=torch.int32)
    assert verdict(orders_pairs, (1,), keys, keys * 10, out, 6) == marks(orders_pairs)
    assert out[[0, 1, 4, 5, 6, 7]].tolist() == [22, 11, 33, 99, 44, 11]
