"""Attention over neighbours, over several tokens at once, and over depth."""

import torch
import torch.nn.functional as F
from cases import agree_with_gradients, normal, variants
from liger_kernel import ops
from torch import Tensor

from .common import BF16, F32, FP16, onto_simplex, rms_normalised


@variants(bf16=BF16, fp16=FP16, dilated={"dilation": 2}, several_tiles={"length": 70})
def neighbourhood_attention(dtype: torch.dtype = F32, dilation: int = 1, length: int = 21) -> None:
    places = torch.arange(length, device="cuda")
    distance = (places[:, None] - places).abs()
    is_near = (distance <= 2 * dilation) & (distance % dilation == 0)
    agree_with_gradients(
        lambda q, k, v: ops.LigerFusedNeighborhoodAttentionFunction.apply(q, k, v, 5, dilation),
        lambda q, k, v: (q @ k.mT / 24**0.5).masked_fill(~is_near, -torch.inf).softmax(-1) @ v,
        *(normal(2, 2, length, 24, dtype=dtype) for _ in range(3)),
    )


@variants(bf16=BF16, sparse={"is_sparse": True}, several_tiles={"length": 70})
def multi_token_attention(dtype: torch.dtype = F32, is_sparse: bool = False, length: int = 21) -> None:
    is_future = torch.ones(length, length, dtype=torch.bool, device="cuda").triu(1)

    def reference(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        scores = scores.masked_fill(is_future, -1e9)
        shares = onto_simplex(scores) if is_sparse else scores.softmax(-1)
        return F.conv2d(F.pad(shares, (1, 1, 2, 0)), weight, bias).tril()  # a query sees only earlier queries

    agree_with_gradients(
        lambda *tensors: ops.LigerMultiTokenAttentionFunction.apply(*tensors, 1, 1, 1, 1, is_sparse),
        reference,
        normal(2, 3, length, length, dtype=dtype),
        normal(3, 3, 3, 3, dtype=dtype),
        normal(3, dtype=dtype, scale=0.1),
    )


@variants(bf16=BF16, deep={"depth": 6})
def attention_over_depth(dtype: torch.dtype = F32, depth: int = 3) -> None:
    agree_with_gradients(
        lambda *tensors: ops.LigerAttnResFunction.apply(*tensors, 1e-6),
        lambda v, query, w: ((rms_normalised(v) * w * query).sum(-1, keepdim=True).softmax(0) * v).sum(0),
        normal(depth, 2, 5, 100, dtype=dtype),
        normal(100, dtype=dtype, scale=0.1),
        normal(100, dtype=dtype),
    )
