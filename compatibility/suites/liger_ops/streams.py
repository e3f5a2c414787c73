"""Hyper-connections, which mix several residual streams."""

import torch
from cases import agree, agree_with_gradients, case, normal, variants
from liger_kernel.ops import mhc
from torch import Tensor

from .common import BF16, F32, rms_normalised

STREAMS = 4
MIXES = STREAMS * (STREAMS + 2)
EPS = 1e-6


def doubly_stochastic(logits: Tensor, rounds: int) -> Tensor:
    matrix = logits.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + EPS
    for axis in ([-2, -1] * rounds)[:-1]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    return matrix


@variants(bf16=BF16, twenty_rounds={"rounds": 20})
def stream_coefficients(dtype: torch.dtype = F32, rounds: int = 3) -> None:
    def reference(x: Tensor, phi: Tensor, bias: Tensor, *gains: Tensor) -> tuple[Tensor, ...]:
        sizes = [STREAMS, STREAMS, STREAMS**2]
        mixes = (rms_normalised(x.flatten(-2)) @ phi).split(sizes, -1)
        into, out_of, across = (mix * gain + b for mix, gain, b in zip(mixes, gains, bias.split(sizes)))
        return into.sigmoid() + EPS, out_of.sigmoid() * 2, doubly_stochastic(across, rounds)

    agree_with_gradients(
        lambda *tensors: mhc.LigerMHCCoeffsFunction.apply(*tensors, True, rounds, 1e-6, EPS, EPS, 2.0),
        reference,
        normal(2, 19, STREAMS, 70, dtype=dtype),
        normal(STREAMS * 70, MIXES, dtype=dtype, scale=0.06),
        normal(MIXES),
        *(torch.tensor(gain, device="cuda") for gain in (0.5, 0.8, 1.1)),
    )


@case()
def sinkhorn_gradient_without_history() -> None:
    mix, bias, gain, upstream = normal(7, MIXES), normal(MIXES), normal(1), normal(7, STREAMS, STREAMS)
    logits = (mix * gain + bias)[:, 2 * STREAMS :].requires_grad_()
    doubly_stochastic(logits, 4).backward(upstream)
    agree(mhc.mhc_sinkhorn_bwd(mix, bias, gain, upstream, tmax=4, sinkhorn_eps=EPS).flatten(1), logits.grad)


@variants(bf16=BF16)
def streams_into_layer(dtype: torch.dtype = F32) -> None:
    inputs = normal(2, 19, STREAMS, 150, dtype=dtype), normal(2, 19, STREAMS)
    agree_with_gradients(mhc.LigerMHCPreFunction.apply, lambda x, h: (x * h[..., None]).sum(-2), *inputs)


@variants(bf16=BF16)
def layer_into_streams(dtype: torch.dtype = F32) -> None:
    agree_with_gradients(
        mhc.LigerMHCPostResFunction.apply,
        lambda x, y, out_of, across: across @ x + out_of[..., None] * y[..., None, :],
        normal(2, 19, STREAMS, 70, dtype=dtype),
        normal(2, 19, 70, dtype=dtype),
        normal(2, 19, STREAMS),
        normal(2, 19, STREAMS, STREAMS),
    )
