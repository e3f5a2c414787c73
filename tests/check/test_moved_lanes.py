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
