"""Normalisations."""

import torch
import torch.nn.functional as F
from cases import TOLERANCES, agree_with_gradients, normal, variants
from liger_kernel import ops
from torch import Tensor

from .common import BF16, F32, FP16, rms_normalised

GEMMA = {**BF16, "casting": "gemma", "offset": 1.0}
NO_CASTS = {**FP16, "casting": "none"}
MANY_ROWS = {"shape": (32_773, 24)}  # from 32,768 short rows on, a program takes 16 at once


@variants(
    bf16=BF16,
    gemma=GEMMA,
    no_casts=NO_CASTS,
    no_weight={"has_weight": False},
    out_of_place={"in_place": False},
    many_rows=MANY_ROWS,
    many_rows_gemma=MANY_ROWS | GEMMA,
    sample="bf16",
)
def rms_norm(
    dtype: torch.dtype = F32,
    casting: str = "llama",
    offset: float = 0.0,
    has_weight: bool = True,
    in_place: bool = True,
    shape: tuple[int, ...] = (3, 3, 100),
) -> None:
    agree_with_gradients(
        lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6, offset, casting, in_place),
        lambda x, w: rms_normalised(x) * (w + offset if has_weight else 1),
        normal(*shape, dtype=dtype),
        normal(shape[-1], dtype=dtype) if has_weight else None,
    )


@variants(bf16=BF16, gemma=GEMMA, no_casts=NO_CASTS, in_place={"in_place": True})
def add_rms_norm(dtype: torch.dtype = F32, casting: str = "llama", offset: float = 0.0, in_place: bool = False) -> None:
    agree_with_gradients(
        lambda x, r, w: ops.LigerFusedAddRMSNormFunction.apply(x, r, w, 1e-6, offset, casting, in_place),
        lambda x, r, w: (rms_normalised(x + r) * (w + offset), x + r),
        normal(3, 3, 100, dtype=dtype),
        normal(3, 3, 100, dtype=dtype),
        normal(100, dtype=dtype),
    )


@variants(gemma=GEMMA, no_casts=NO_CASTS, each_token={"tokens": 5, **BF16}, scale_alone={"is_bare": True})
def modulated_rms_norm(
    dtype: torch.dtype = F32, casting: str = "llama", offset: float = 0.0, tokens: int = 1, is_bare: bool = False
) -> None:
    def reference(x: Tensor, w: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        scaled = rms_normalised(x) * (1 + scale)
        return scaled if is_bare else scaled * (w + offset) + shift

    agree_with_gradients(
        lambda *tensors: ops.LigerModulatedRMSNormFunction.apply(*tensors, 1e-6, offset, casting),
        reference,
        normal(3, 5, 100, dtype=dtype),
        None if is_bare else normal(100, dtype=dtype),
        normal(3, tokens, 100, dtype=dtype),
        None if is_bare else normal(3, tokens, 100, dtype=dtype),
    )


@variants(bf16=BF16, fp16=FP16, wide={"width": 4100}, sample="plain")
def layer_norm(dtype: torch.dtype = F32, width: int = 100) -> None:
    agree_with_gradients(
        lambda x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, (width,), w, b),
        normal(3, 3, width, dtype=dtype) + 1,
        normal(width, dtype=dtype),
        normal(width, dtype=dtype),
    )


@variants(bf16=BF16, fp16=FP16, one_group={"groups": 1}, several_blocks={"length": 66_001, "groups": 3})
def group_norm(dtype: torch.dtype = F32, groups: int = 2, length: int = 37) -> None:
    agree_with_gradients(
        lambda x, w, b: ops.LigerGroupNormFunction.apply(x, w, b, 6, groups, 1e-5),
        lambda x, w, b: F.group_norm(x, groups, w, b),
        normal(2, 6, length, dtype=dtype) + 1,
        normal(6, dtype=dtype),
        normal(6, dtype=dtype),
        # The kernel rounds the gradients of the weight and the bias to bfloat16 for any input that is not float32.
        tolerance=TOLERANCES[torch.bfloat16] if dtype == torch.float16 else None,
    )


@variants(bf16=BF16, out_of_place={"in_place": False})
def poly_norm(dtype: torch.dtype = F32, in_place: bool = True) -> None:
    agree_with_gradients(
        lambda x, w, b: ops.LigerPolyNormFunction.apply(x, w, b, 1e-6, in_place),
        lambda x, w, b: sum(w[3 - power] * rms_normalised(x**power) for power in (1, 2, 3)) + b,
        normal(3, 3, 100, dtype=dtype),
        normal(3, dtype=dtype),
        normal(1, dtype=dtype)[0],
    )


@variants(bf16=BF16, no_bias={"has_bias": False}, wide={"width": 2100})
def dynamic_tanh(dtype: torch.dtype = F32, has_bias: bool = True, width: int = 100) -> None:
    agree_with_gradients(
        ops.LigerDyTFunction.apply,
        lambda x, alpha, w, b: (alpha * x).tanh() * w + (b if has_bias else 0),
        normal(3, 3, width, dtype=dtype),
        torch.full((1,), 0.5, dtype=dtype, device="cuda"),
        normal(width, dtype=dtype),
        normal(width, dtype=dtype) if has_bias else None,
    )
