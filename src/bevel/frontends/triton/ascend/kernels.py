"""`triton.language.extra.kernels`."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def gather_2d_simd(
    src_ptr: tl.tensor,
    idx_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    XBLOCK: tl.constexpr,
    XBLOCK_SUB: tl.constexpr,
) -> None:
    """`out[m, k] = src[m, idx[m, k]]`. A program does XBLOCK rows, XBLOCK_SUB at a time."""
    for first in range(0, XBLOCK, XBLOCK_SUB):
        own = first + tl.arange(0, XBLOCK_SUB)[:, None]
        row = tl.program_id(0) * XBLOCK + own
        live, places = (own < XBLOCK) & (row < M), row * K + tl.arange(0, K)
        rows = tl.load(src_ptr + row * N + tl.arange(0, N), live, 0)
        tl.store(out_ptr + places, tl.gather(rows, tl.load(idx_ptr + places, live, 0), 1), live)
