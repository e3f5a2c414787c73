"""Rotary position embeddings."""

import torch
from cases import agree_with_gradients, normal, variants
from liger_kernel import ops
from liger_kernel.ops.rope import LigerStridedRopeFunction
from torch import Tensor

from .common import BF16, F32, FP16


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Feature i and feature i + n are a point in the plane, for n angles. Later features stay as they are."""
    n = angles.shape[-1]
    turned = torch.complex(x[..., :n], x[..., n : 2 * n]) * torch.complex(angles.cos(), angles.sin())
    return torch.cat([turned.real, turned.imag, x[..., 2 * n :]], -1)


def tables(angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    twice = torch.cat([angles, angles], -1)
    return twice.cos().to(dtype), twice.sin().to(dtype)


@variants(bf16=BF16, fp16=FP16, partial={"pairs": 6}, angles_by_batch={"batches": 2}, sample="plain")
def rope(dtype: torch.dtype = F32, pairs: int = 10, batches: int = 1) -> None:
    angles = normal(batches, 5, pairs, scale=3)
    agree_with_gradients(
        lambda q, k: ops.LigerRopeFunction.apply(q, k, *tables(angles, dtype)),
        lambda q, k: (rotated(q, angles[:, None]), rotated(k, angles[:, None])),
        normal(2, 6, 5, 20, dtype=dtype),
        normal(2, 3, 5, 20, dtype=dtype),
    )


@variants(bf16=BF16, partial={"pairs": 7}, batch_first={"axis": 1})
def strided_rope(dtype: torch.dtype = F32, pairs: int = 10, axis: int = 0) -> None:
    packed = normal(5, 3, 11, 20, dtype=dtype)
    angles = normal(packed.shape[axis], pairs, scale=3)
    spread = angles[:, None, None] if axis == 0 else angles[:, None]
    agree_with_gradients(
        lambda x: LigerStridedRopeFunction.apply(x[:, :, :6], x[:, :, 6:9], angles.cos(), angles.sin(), None, axis),
        lambda x: (rotated(x[:, :, :6], spread), rotated(x[:, :, 6:9], spread)),
        packed,
    )


@variants(bf16=BF16)
def multimodal_rope(dtype: torch.dtype = F32) -> None:
    sections = [3, 5, 4]
    angles = normal(3, 2, 5, 12, scale=3)
    chosen = torch.cat([part[index] for index, part in enumerate(angles.split(sections, -1))], -1)[:, None]
    agree_with_gradients(
        lambda q, k: ops.LigerQwen2VLMRopeFunction.apply(q, k, *tables(angles, dtype), sections),
        lambda q, k: (rotated(q, chosen), rotated(k, chosen)),
        normal(2, 6, 5, 24, dtype=dtype),
        normal(2, 3, 5, 24, dtype=dtype),
    )


@variants(bf16=BF16, several_blocks={"pairs": 21})
def interleaved_rope(dtype: torch.dtype = F32, pairs: int = 10) -> None:
    angles = normal(5, pairs, scale=3)
    turns = torch.complex(angles.cos(), angles.sin())

    def reference(x: Tensor) -> Tensor:
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (pairs, 2))) * turns[:, None]).flatten(-2)

    agree_with_gradients(
        lambda q, k: ops.LigerLlama4RopeFunction.apply(q, k, turns),
        lambda q, k: (reference(q), reference(k)),
        normal(2, 5, 6, 2 * pairs, dtype=dtype),
        normal(2, 5, 3, 2 * pairs, dtype=dtype),
    )
