"""Ops built on `tl.dot`: gated MLPs, experts and packed weights."""

import torch
import torch.nn.functional as F
from cases import agree, agree_with_gradients, case, normal, variants
from liger_kernel.ops.experimental import mm_int8int2
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
from liger_kernel.ops.mlp import LigerMLPFunction
from torch import Tensor

from .common import BF16, F32, FP16, integers


def gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gate_multiplier: float = 1.0) -> Tensor:
    return (F.silu(x @ gate.T * gate_multiplier) * (x @ up.T)) @ down.T


def mlp_inputs(dtype: torch.dtype) -> list[Tensor]:
    weights = [normal(*shape, dtype=dtype, scale=0.15) for shape in ((72, 40), (72, 40), (40, 72))]
    return [normal(2, 19, 40, dtype=dtype), *weights]


@variants(bf16=BF16, multipliers={"gate": 0.7, "down": 1.3})
def mlp(dtype: torch.dtype = F32, gate: float = 1.0, down: float = 1.0) -> None:
    agree_with_gradients(
        lambda *tensors: LigerMLPFunction.apply(*tensors, gate, down),
        lambda *tensors: gated(*tensors, gate) * down,
        *mlp_inputs(dtype),
    )


@case(sample=True)
def mlp_for_inference() -> None:
    inputs = mlp_inputs(torch.float16)
    agree(LigerMLPFunction.apply(*inputs), gated(*(x.float() for x in inputs)))


@variants(bf16=BF16, fp16=FP16, idle_experts={"tokens": 2, "chosen": 1}, many_tokens={"tokens": 301})
def experts(dtype: torch.dtype = F32, tokens: int = 37, chosen: int = 3) -> None:
    def reference(x: Tensor, gate_up: Tensor, down: Tensor, routes: Tensor, shares: Tensor) -> Tensor:
        by_expert = torch.stack([gated(x, *both.chunk(2), last) for both, last in zip(gate_up, down)], 1)
        return (by_expert.take_along_dim(routes.long()[..., None], 1) * shares[..., None]).sum(1)

    shares, routes = normal(tokens, 5).softmax(-1).topk(chosen)
    agree_with_gradients(
        LigerFusedMoEFunction.apply,
        reference,
        normal(tokens, 40, dtype=dtype),
        normal(5, 2 * 72, 40, dtype=dtype, scale=0.15),
        normal(5, 40, 72, dtype=dtype, scale=0.15),
        routes.int(),
        shares.to(dtype),
    )


@case()
def matmul_with_two_bit_weights() -> None:
    a, codes = (integers(256, 37, 512) - 128).to(torch.int8), integers(4, 512, 70)
    packed = sum(quarter << 2 * index for index, quarter in enumerate(codes.chunk(4))).to(torch.uint8)
    agree(mm_int8int2.matmul(a, packed), a.cpu().long() @ (codes.cpu() - 1))
