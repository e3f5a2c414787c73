"""The layers of neural networks: products, convolutions, norms, attention and losses."""

import functools

import flag_gems
import torch
import torch.nn.functional as F
from torch import bfloat16, float16

from .table import floats, integers, row

row("mm", torch.mm, floats(37, 45), floats(45, 19), sample=True)
row("mm_transposed", lambda x, y: x.T @ y.T, floats(45, 137, dtype=bfloat16), floats(70, 45, dtype=bfloat16))
row("bmm", torch.bmm, floats(3, 37, 45, dtype=float16), floats(3, 45, 19, dtype=float16), sample=True)
row("addmm", lambda *xs: torch.addmm(*xs, beta=0.5, alpha=2), floats(19), floats(37, 45), floats(45, 19))
row("baddbmm", torch.baddbmm, floats(3, 37, 19), floats(3, 37, 45), floats(3, 45, 19))
row("mv", torch.mv, floats(37, 145), floats(145))
row("addr", torch.addr, floats(19, 37), floats(19), floats(37))

for name, options, shapes in (
    ("conv1d", {"stride": 2, "padding": 1}, [(2, 5, 37), (7, 5, 3)]),
    ("conv2d", {"padding": 1}, [(2, 5, 9, 11), (7, 5, 3, 3), (7,)]),
    ("conv3d", {}, [(1, 3, 5, 6, 7), (4, 3, 2, 3, 3)]),
):
    spellings = [functools.partial(getattr(library, name), **options) for library in (F, flag_gems)]
    row(name, spellings[0], *(floats(*shape) for shape in shapes), direct=spellings[1], backward=name == "conv2d")
row("avg_pool2d", lambda x: F.avg_pool2d(x, 3, 2, 1), floats(2, 3, 13, 19), backward=True)
row("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), floats(2, 3, 13, 19))
row("upsample_nearest", lambda x: F.interpolate(x, (20, 31)), floats(2, 3, 9, 11))
row("upsample_linear", lambda x: F.interpolate(x, 50, mode="linear"), floats(2, 3, 19))
row("upsample_bicubic", lambda x: F.interpolate(x, (13, 20), mode="bicubic"), floats(2, 3, 9, 11))

row("softmax", lambda x: x.softmax(-1), floats(7, 100), backward=True, sample=True)
row("softmax_columns", lambda x: x.softmax(1), floats(3, 45, 13, dtype=float16), backward=True)
row("log_softmax", lambda x: x.log_softmax(-1), floats(7, 100), backward=True)
_AFFINE = floats(100), floats(100)
row("layer_norm", lambda x, *ys: F.layer_norm(x, [100], *ys), floats(7, 100), *_AFFINE, backward=True, sample=True)
row("group_norm", lambda x, *ys: F.group_norm(x, 25, *ys), floats(2, 100, 7), *_AFFINE, backward=True)
row("group_norm_in_fives", lambda x, *ys: F.group_norm(x, 20, *ys), floats(2, 100, 7), *_AFFINE)


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
    running = [torch.ones(100, device=x.device) for _ in range(2)]
    return [F.batch_norm(x, *running, weight, bias, training=True), *running]


row("batch_norm", _batch_norm, floats(3, 100, 7), *_AFFINE, backward=True)
row("batch_norm_untracked", lambda x, *ys: F.batch_norm(x, None, None, *ys, True), floats(3, 100, 7), *_AFFINE)
row(
    "rms_norm",
    lambda x, weight: F.rms_norm(x, [100], weight, 1e-5),
    floats(7, 100),
    floats(100),
    direct=lambda x, weight: flag_gems.rms_norm(x, [100], weight, 1e-5),
    backward=True,
)
row(
    "instance_norm",
    lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
    floats(2, 100, 19),
    *_AFFINE,
    direct=flag_gems.instance_norm,
    backward=True,
)
row("weight_norm", lambda v, g: torch._weight_norm(v, g, 0), floats(19, 37), floats(19, 1), backward=True)

# The backward kernel asserts that the length is a multiple of its block.
for name, length, backward in (("attention", 75, False), ("attention_backward", 128, True)):
    row(
        name,
        functools.partial(F.scaled_dot_product_attention, is_causal=True),
        *[floats(1, 2, length, 64, dtype=float16)] * 3,
        direct=functools.partial(flag_gems.scaled_dot_product_attention, is_causal=True),
        backward=backward,
    )
row(
    "flash_attention",
    lambda *xs: F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in xs)).transpose(1, 2),
    floats(1, 37, 2, 64, dtype=bfloat16),
    *[floats(1, 75, 2, 64, dtype=bfloat16)] * 2,
    direct=lambda *xs: flag_gems.flash_attention_forward(*xs, None, None, 37, 75, 0.0, False, False)[0],
)


def _some_ignored() -> torch.Tensor:
    return torch.randint(37, (19,)).index_fill(0, torch.tensor([0, 11]), -100)


row("mse_loss", F.mse_loss, floats(19, 37), floats(19, 37))
row("nll_loss", F.nll_loss, floats(19, 37), integers(0, 37, 19), backward=True)
row(
    "cross_entropy",
    functools.partial(F.cross_entropy, label_smoothing=0.1),
    floats(19, 37),
    _some_ignored,
    direct=functools.partial(flag_gems.cross_entropy_loss, label_smoothing=0.1),
    backward=True,
)
# This writes outside a tensor, and may spoil the heap, so it is the suite's last case.
row("nll_loss_ignored", F.nll_loss, floats(19, 37), _some_ignored, backward=True)
