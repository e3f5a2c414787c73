"""Causal attention in its quadratic form. Inputs are [batch, time, head, width]."""

import torch
import torch.nn.functional as F
from cases import TOLERANCES, agree_with_gradients, case, normal
from fla import ops
from torch import Tensor

TIME = 150  # a block is up to 128 steps


def _scores(q: Tensor, k: Tensor) -> Tensor:
    keys = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bihd,bjhd->bhij", q, keys) * q.shape[-1] ** -0.5


def _mix(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bhij,bjhd->bihd", weights, v.repeat_interleave(weights.shape[1] // v.shape[2], 2))


def _causal() -> Tensor:
    return torch.ones(TIME, TIME, dtype=torch.bool, device="cuda").tril()


def _softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def _decay(g: Tensor) -> Tensor:
    """The sum of the gates after step j, up to step i."""
    total = g.cumsum(1).transpose(1, 2)
    return (total[..., :, None] - total[..., None, :]).tril()


def _inputs(query_heads: int = 2, key: int = 24, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [normal(1, TIME, heads, width, dtype=dtype) for heads, width in ((query_heads, key), (2, key), (2, 40))]


@case()
def parallel_attn() -> None:
    inputs = _inputs(query_heads=4, dtype=torch.float16)
    agree_with_gradients(ops.parallel_attn, lambda q, k, v: _mix(_softmax(_scores(q, k), _causal()), v), *inputs)


@case()
def parallel_attn_packed_window() -> None:
    bounds = torch.tensor([0, 5, 141, TIME], device="cuda")
    sequence = torch.repeat_interleave(bounds.diff())
    visible = _causal().triu(-49) & (sequence[:, None] == sequence)
    agree_with_gradients(
        lambda *xs: ops.parallel_attn(*xs, window_size=50, cu_seqlens=bounds),
        lambda q, k, v: _mix(_softmax(_scores(q, k), visible), v),
        *_inputs(),
    )


@case()
def parallel_forgetting_attn() -> None:
    agree_with_gradients(
        ops.parallel_forgetting_attn,
        lambda q, k, v, g: _mix(_softmax(_scores(q, k) + _decay(g), _causal()), v),
        *_inputs(dtype=torch.bfloat16),
        F.logsigmoid(normal(1, TIME, 2) + 3),
        tolerance=TOLERANCES[torch.bfloat16],  # for the gate too, whose gradient comes of bfloat16 products
    )


@case()
def parallel_simple_gla() -> None:
    agree_with_gradients(
        ops.parallel_simple_gla,
        lambda q, k, v, g: _mix(_scores(q, k).tril() * _decay(g).exp(), v),
        *_inputs(),
        F.logsigmoid(normal(1, TIME, 2) + 3),
    )


@case()
def parallel_based() -> None:
    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = _scores(q, k)
        weights = (1 + scores + scores**2 / 2).tril()
        return _mix(weights / weights.sum(-1, keepdim=True), v)

    agree_with_gradients(ops.parallel_based, reference, *_inputs(key=16))
