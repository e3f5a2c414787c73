"""The layers around the attention: norms, activations, convolutions, rotations and losses."""

import torch
import torch.nn.functional as F
from cases import agree_with_gradients, case, normal
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.modules.norm import fused_norm_gate, layernorm
from fla.modules.norm.l2norm import l2norm
from fla.modules.rotary import rotary_embedding
from fla.modules.token_shift import token_shift
from torch import Tensor


@case(sample=True)
def layer_norm() -> None:
    inputs = normal(2, 19, 100), normal(100), normal(100)
    agree_with_gradients(layernorm.layer_norm, lambda x, *ys: F.layer_norm(x, [100], *ys), *inputs)


@case()
def rms_norm_with_residual() -> None:
    agree_with_gradients(
        lambda x, weight, residual: layernorm.rms_norm(x, weight, None, residual, prenorm=True),
        lambda x, weight, residual: (F.rms_norm(x + residual, [700], weight, 1e-5), x + residual),
        *(normal(*shape, dtype=torch.bfloat16) for shape in ((19, 700), (700,), (19, 700))),
    )


@case()
def group_norm() -> None:
    inputs = normal(19, 100), normal(100), normal(100)
    agree_with_gradients(
        lambda *xs: layernorm.group_norm(*xs, num_groups=4), lambda x, *ys: F.group_norm(x, 4, *ys), *inputs
    )


@case()
def rms_norm_gated() -> None:
    agree_with_gradients(
        lambda *xs: fused_norm_gate.rms_norm_gated(*xs, None),
        lambda x, gate, weight: F.rms_norm(x, [100], weight, 1e-6) * F.silu(gate),
        *(normal(19, 100), normal(19, 100), normal(100)),
    )


@case("l2norm")
def unit_length() -> None:
    agree_with_gradients(l2norm, lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(), normal(2, 19, 3, 40))


@case(sample=True)
def swiglu() -> None:
    inputs = [normal(19, 100, dtype=torch.float16) for _ in range(2)]
    agree_with_gradients(activations.swiglu, lambda x, y: F.silu(x) * y, *inputs)


@case()
def logsigmoid() -> None:
    agree_with_gradients(activations.logsigmoid, F.logsigmoid, normal(19, 100, scale=8))


@case()
def rotary() -> None:
    angles = normal(40, 12)
    cos, sin = angles.cos(), angles.sin()

    def reference(x: Tensor) -> Tensor:
        first, second, rest = x.split([12, 12, 16], -1)
        c, s = cos[3:, None], sin[3:, None]
        return torch.cat([first * c - second * s, first * s + second * c, rest], -1)

    agree_with_gradients(lambda x: rotary_embedding(x, cos, sin, seqlen_offsets=3), reference, normal(2, 37, 3, 40))


@case()
def short_convolution() -> None:
    agree_with_gradients(
        lambda *xs: causal_conv1d(*xs, activation="silu"),
        lambda x, weight, bias: F.silu(F.conv1d(F.pad(x.mT, (2, 0)), weight[:, None], bias, groups=45)).mT,
        *(normal(2, 75, 45), normal(45, 3), normal(45)),
    )


@case("token_shift")
def difference_from_the_last_token() -> None:
    agree_with_gradients(token_shift, lambda x: F.pad(x, (0, 0, 1, -1)) - x, normal(2, 37, 45))


def _targets() -> Tensor:
    return torch.randint(301, (19,)).index_fill(0, torch.tensor([0, 11]), -100).to("cuda")


@case()
def cross_entropy() -> None:
    agree_with_gradients(
        lambda *xs: cross_entropy_loss(*xs, label_smoothing=0.1)[0],
        lambda *xs: F.cross_entropy(*xs, label_smoothing=0.1, reduction="none"),
        *(normal(19, 301), _targets()),
    )


@case()
def linear_cross_entropy() -> None:
    agree_with_gradients(
        fused_linear_cross_entropy_loss,
        lambda x, targets, weight, bias: F.cross_entropy(F.linear(x, weight, bias), targets),
        *(normal(19, 45), _targets(), normal(301, 45, scale=0.2), normal(301)),
    )


@case()
def linear_kl_divergence() -> None:
    teacher, teacher_weight = normal(19, 45), normal(301, 45, scale=0.2)
    wanted = F.linear(teacher, teacher_weight).softmax(-1)
    agree_with_gradients(
        lambda x, weight: fused_kl_div_loss(x, teacher, weight, teacher_weight),
        lambda x, weight: F.kl_div(F.linear(x, weight).log_softmax(-1), wanted, reduction="batchmean"),
        *(normal(19, 45), normal(301, 45, scale=0.2)),
    )
