"""Block-scaled matmuls. Each byte of scales is the biased exponent of a power of two, for 32 elements along K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bevel.frontends.tile.ascend.cores import L0A, L0B, L1, core
from bevel.frontends.tile.ascend.matmul import gemm
from bevel.frontends.tile.ascend.memories import alloc_l1, alloc_shared
from bevel.frontends.tile.ascend.transfers import at_most
from bevel.frontends.tile.operations.keywords import checked
from bevel.frontends.tile.operations.loops import for_each
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import Buffer, Slice, as_slice
from bevel.frontends.tile.values.scalars import FLOAT32, Scalar, cast, select
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir.types import F32

_SCALED_TOGETHER = 32


def _scales_of(memory: str, tile: Any, dtype: Any, shape: Any) -> Buffer:
    what = f"`T.alloc_{memory.lower()}_sf`"
    if not isinstance(tile, Buffer) or core(what).memory_of(tile) != memory or len(tile.shape) < 2:
        raise fault("bad-argument", f"{what} takes a matrix in {memory}, not {tile!r}")
    whole = (*tile.shape[:-1], tile.shape[-1] // (_SCALED_TOGETHER * scalars.dtype(dtype).bytes))
    return alloc_shared(whole if shape is None else shape, dtype, f"shared.{memory.lower()}")


def alloc_l0a_sf(buf: Any, sf_dtype: Any = "uint16", sf_shape: Any = None) -> Buffer:
    return _scales_of(L0A, buf, sf_dtype, sf_shape)


def alloc_l0b_sf(buf: Any, sf_dtype: Any = "uint16", sf_shape: Any = None) -> Buffer:
    return _scales_of(L0B, buf, sf_dtype, sf_shape)


@checked("`T.gemm_blockscaled`")
def gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    unit_flag_ctrl: Any = None,
) -> None:
    left, right = _scaled(A, SFA, "A", not transpose_A), _scaled(B, SFB, "B", bool(transpose_B))
    gemm(left, right, C, transpose_A, transpose_B, clear_accum=clear_accum)


def _scaled(matrix: Any, factors: Any, name: str, is_k_last: bool) -> Buffer:
    """In bfloat16, which holds an 8-bit float times a power of two exactly."""
    kernel, role = core("`T.gemm_blockscaled`"), f"`{name}` of `T.gemm_blockscaled`"
    window, scales = as_slice(matrix, role), as_slice(factors, f"the scales of {role}")
    for side in (window, scales):
        if kernel.memory_of(side.buffer) not in (L1, L0A, L0B) or len(side.extents) < 2:
            raise fault("bad-scope", f"{role} and its scales must be matrices in L1 or L0, and {side} is not")
    if not (window.dtype.ir.is_float and window.dtype.bits == 8 and scales.dtype.ir.is_int and scales.dtype.bits <= 16):
        raise fault("bad-type", f"{role} is of 8-bit floats, with scales in 8- or 16-bit integers")
    for storage, is_turned in kernel.loaded_from.get(window.buffer.storage, [(window.buffer.storage, False)]):
        kernel.answers[kernel.asked((storage, -1 if is_k_last != is_turned else -2))] = True
    most = at_most(window).extents[-2:]
    scaled = alloc_l1(most, "bfloat16")

    def element(side: Slice, at: Sequence[Scalar]) -> Scalar:
        return side[(0,) * (len(side.extents) - 2) + tuple(at)].read()

    def visit(at: list[Scalar]) -> None:
        row, k = at if is_k_last else at[::-1]
        word, byte = divmod(k // _SCALED_TOGETHER, scales.dtype.bytes)
        exponent = cast(element(scales, (row, word)), "int32") >> byte * 8 & 0xFF
        bits = select(exponent == 0, 1 << 22, select(exponent == 0xFF, 0x7FC00000, exponent << 23))
        value = cast(element(window, at), "float32") * Scalar(current().floating.bitcast(bits.value, F32), FLOAT32)
        for position, extent in zip(at, window.extents[-2:]):
            value = value if isinstance(extent, int) else select(position < extent, value, 0)
        scaled[tuple(at)] = value

    with kernel.transferring():
        for_each(most, visit)
    return scaled
