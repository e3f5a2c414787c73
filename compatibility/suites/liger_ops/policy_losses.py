"""Losses for reinforcement learning on sampled tokens."""

import torch
from cases import agree, agree_with_gradients, normal, variants
from liger_kernel.ops import grpo_loss
from liger_kernel.ops.fused_linear_score_centering import ISCorrection, fused_linear_score_centering
from torch import Tensor

from .common import BF16, F32, integers

BATCH, LENGTH = 3, 5
TEMPERATURE = 0.9


def completions(classes: int) -> tuple[Tensor, Tensor]:
    """Tokens, and which of them count."""
    lengths = torch.tensor([5, 2, 4], device="cuda")
    return integers(classes, BATCH, LENGTH), (torch.arange(LENGTH, device="cuda") < lengths[:, None]).int()


def log_shares_of(tokens: Tensor, logits: Tensor) -> Tensor:
    return (logits[:, :LENGTH].float() / TEMPERATURE).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@variants(bf16=BF16, several_blocks={"classes": 5003})
def selective_log_softmax(dtype: torch.dtype = F32, classes: int = 100) -> None:
    (tokens, mask), logits = completions(classes), normal(BATCH, LENGTH + 1, classes, dtype=dtype)
    found = grpo_loss.fused_selective_log_softmax(logits, tokens, TEMPERATURE, mask)
    agree(found, log_shares_of(tokens, logits) * mask)


@variants(
    bf16=BF16,
    no_penalty={"beta": 0.0, "kind": "dapo"},
    cispo={"kind": "cispo"},
    sapo={"kind": "sapo"},
    vespo={"kind": "vespo"},
    by_sequence={"level": "sequence"},
    corrected={"is_corrected": True},
    by_sequence_corrected={"level": "sequence", "is_corrected": True},
    several_blocks={"classes": 5003},
)
def grpo(
    dtype: torch.dtype = F32,
    kind: str = "grpo",
    level: str = "token",
    beta: float = 0.1,
    is_corrected: bool = False,
    classes: int = 100,
) -> None:
    (tokens, mask), logits = completions(classes), normal(BATCH, LENGTH + 1, classes, dtype=dtype)
    old, anchor = (log_shares_of(tokens, logits) + normal(BATCH, LENGTH, scale=0.4) for _ in range(2))
    advantages, phi = torch.tensor([1.0, -0.7, 0.4], device="cuda"), normal(BATCH).exp()
    sampler_ratio, ceiling = (normal(BATCH, LENGTH, scale=0.2).exp(), 1.5) if is_corrected else (None, None)
    low, high = 0.2, 1.2 if kind == "cispo" else 0.3

    def op(x: Tensor) -> Tensor:
        options = (True, kind, None, True, level, 1.0, 1.05, sampler_ratio, ceiling, is_corrected, None, phi)
        arguments = (x, old, anchor, tokens, advantages, mask, TEMPERATURE, beta, low, high)
        return grpo_loss.GrpoLossFunction.apply(*arguments, *options)[0]

    def mean_by_row(x: Tensor) -> Tensor:
        return (x * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)

    def reference(x: Tensor) -> Tensor:
        log_p, gain = log_shares_of(tokens, x), advantages[:, None]
        ratio = (log_p - old if level == "token" else mean_by_row(log_p - old)).exp()
        if kind == "cispo":
            reward = ratio.detach().clamp(max=high) * gain * log_p
        elif kind == "vespo":
            reward = phi[:, None] * gain * log_p
        elif kind == "sapo":
            sharpness = torch.where(gain > 0, 1.0, 1.05)
            reward = (sharpness * (ratio - 1)).sigmoid() * 4 / sharpness * gain
        else:
            reward = torch.minimum(ratio.clamp(max=ceiling or torch.inf) * gain, ratio.clamp(1 - low, 1 + high) * gain)
        penalty = beta * ((anchor - log_p).expm1() - (anchor - log_p))
        loss = penalty * ratio - reward * sampler_ratio if is_corrected else penalty - reward
        return mean_by_row(loss).mean() if kind in ("grpo", "sapo") else (loss * mask).sum() / mask.sum()

    agree_with_gradients(op, reference, logits)


@variants(
    bf16=BF16,
    uncentred={"is_centred": False},
    truncated={"band": ISCorrection(high=1.2, outside="clamp")},
    masked={"band": ISCorrection(low=0.7, high=1.4)},
    several_blocks={"classes": 20_003},
)
def score_centring(
    dtype: torch.dtype = F32, is_centred: bool = True, band: ISCorrection | None = None, classes: int = 100
) -> None:
    x, w = normal(BATCH, LENGTH, 24, dtype=dtype), normal(classes, 24, dtype=dtype, scale=0.3)
    (tokens, mask), advantages = completions(classes), normal(BATCH)
    sampler = (x.float() @ w.float().T / TEMPERATURE + normal(BATCH, LENGTH, classes, scale=0.4)).log_softmax(-1)
    log_q_head, head = sampler.topk(6)
    tokens[0, 0] = head[0, 0, 2]
    log_q = sampler.gather(-1, tokens[..., None])

    def weight_of(ratio: Tensor) -> Tensor:
        if band is None:
            return torch.ones_like(ratio)
        clamped = ratio.clamp(band.low, band.high)
        return clamped if band.outside == "clamp" else ratio * (clamped == ratio)

    def op(x: Tensor, w: Tensor) -> Tensor:
        arguments = (x, w, tokens, mask, advantages, log_q[..., 0], head, log_q_head, None, is_centred, band)
        return fused_linear_score_centering(*arguments, TEMPERATURE)[0].to(dtype)

    def reference(x: Tensor, w: Tensor) -> Tensor:
        log_all = (x @ w.T / TEMPERATURE).log_softmax(-1)
        log_p, p = log_all.gather(-1, tokens[..., None]), log_all.detach().exp()
        score = (weight_of((log_p - log_q).detach().exp()) * log_p)[..., 0]
        if is_centred:
            # Take off the score that the sampler expects. Outside its head, it is taken to be in proportion to p.
            tails = [1 - shares.sum(-1, keepdim=True) for shares in (log_q_head.exp(), p.gather(-1, head))]
            q = (p * tails[0] / tails[1]).scatter(-1, head, log_q_head.exp())
            score = score - (q * weight_of(p / q) * log_all).sum(-1)
        return -(advantages[:, None] * score * mask).sum() / mask.sum()

    agree_with_gradients(op, reference, x, w)
