"""A small transformer made of Liger's layers is trained beside a twin in plain PyTorch."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from cases import TOLERANCES, agree, variants
from liger_kernel import transformers as liger
from torch import Tensor, nn

WIDTH, HIDDEN, HEADS, KEY_HEADS, VOCABULARY = 48, 100, 4, 2, 211
HEAD = WIDTH // HEADS
BATCH, LENGTH = 2, 13


class GatedMLP(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.activation = nn.SiLU() if config.hidden_act == "silu" else nn.GELU("tanh")

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    signs = torch.tensor([-1, 1], device="cuda").repeat_interleave(HEAD // 2)
    return [x * cos + x.roll(HEAD // 2, -1) * signs * sin for x in (q, k)]


def linear_loss(weight: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def parts(is_fused: bool, is_gated_by_gelu: bool) -> SimpleNamespace:
    config = SimpleNamespace(hidden_size=WIDTH, intermediate_size=HIDDEN)
    config.hidden_act = "gelu_pytorch_tanh" if is_gated_by_gelu else "silu"
    if not is_fused:
        norm = nn.LayerNorm if is_gated_by_gelu else nn.RMSNorm
        return SimpleNamespace(config=config, norm=norm, mlp=GatedMLP, rotate=rotate, loss=linear_loss)
    return SimpleNamespace(
        config=config,
        norm=(lambda *size, eps: liger.LigerLayerNorm(*size, eps, bias=True))
        if is_gated_by_gelu
        else liger.LigerRMSNorm,
        mlp=liger.LigerGEGLUMLP if is_gated_by_gelu else liger.LigerSwiGLUMLP,
        rotate=liger.liger_rotary_pos_emb,
        loss=liger.LigerFusedLinearCrossEntropyLoss(),
    )


class Block(nn.Module):
    def __init__(self, kit: SimpleNamespace) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = kit.norm(WIDTH, eps=1e-6), kit.norm(WIDTH, eps=1e-6)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.out, self.mlp, self.rotate = nn.Linear(WIDTH, WIDTH), kit.mlp(kit.config), kit.rotate

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        q, k = (y.to(v.dtype) for y in self.rotate(q, k, cos, sin))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Transformer(nn.Module):
    def __init__(self, kit: SimpleNamespace) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks, self.norm = nn.ModuleList(Block(kit) for _ in range(2)), kit.norm(WIDTH, eps=1e-6)
        self.loss = kit.loss

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        angles = torch.outer(torch.arange(LENGTH), 100 ** -torch.linspace(0, 1, HEAD // 2)).repeat(1, 1, 2).to("cuda")
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        return self.loss(self.head.weight, self.norm(x).flatten(0, 1), labels.flatten())


def train(model: Transformer, text: Tensor, steps: int, autocast: torch.dtype | None) -> Tensor:
    # Adam would blow up the rounding in gradients that are near zero, and hide errors in their scale.
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    labels = text[:, 1:].clone()
    labels[0, :4] = -100
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            loss = model(text[:, :-1], labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@variants(
    layer_norm_and_geglu={"is_gated_by_gelu": True},
    bf16_autocast={"autocast": torch.bfloat16},
    two_steps={"steps": 2},
    sample="two_steps",
)
def transformer(steps: int = 10, is_gated_by_gelu: bool = False, autocast: torch.dtype | None = None) -> None:
    fused, plain = (Transformer(parts(is_fused, is_gated_by_gelu)).to("cuda") for is_fused in (True, False))
    start = {name: weight.clone() for name, weight in plain.state_dict().items()}
    fused.load_state_dict(start)
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device="cuda")
    found, expected = train(fused, text, steps, autocast), train(plain, text, steps, None)
    assert expected[-1] < expected[0], "the twin learned nothing"
    tolerance = TOLERANCES[autocast or torch.float32]
    agree(found, expected, tolerance, "losses")
    for name, weight in fused.state_dict().items():  # the change alone, or the starting values would hide an error
        agree(weight - start[name], plain.state_dict()[name] - start[name], tolerance, f"change of {name}")
