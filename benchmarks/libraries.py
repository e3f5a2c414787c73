"""Times kernels of published libraries on the CPU, beside eager PyTorch. `make bench-libraries` runs it."""

import statistics
import warnings
from collections.abc import Callable, Iterator

import flag_gems
import torch
import torch.nn.functional as F
from fla.ops import parallel_attn
from liger_kernel.transformers import functional as liger
from timing import in_turns, table

Call = Callable[[], object]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def gems_ops() -> Iterator[tuple[str, Call, Call]]:
    x, y, square = normal(2048, 2000), normal(2048, 2000), normal(512, 512)
    columns = torch.randint(2000, x.shape, device="cuda")
    calls = {
        "add": (x, y),
        "mul": (x, y[0]),
        "exp": (x,),
        "atan": (x,),
        "remainder": (x, y),
        "softmax": (x, 1),
        "cumsum": (x, 1),
        "argmax": (x, 1),
        "var_mean": (x, [1]),
        "cat": ([x, y], 1),
        "gather": (x, 1, columns),
        "sort": (x[:64],),
        "mm": (square, square),
        "conv2d": (normal(4, 32, 32, 32), normal(32, 32, 3, 3)),
    }
    for name, args in calls.items():
        yield f"flag-gems {name}", lambda: getattr(flag_gems, name)(*args), lambda: getattr(torch, name)(*args)


def layers() -> Iterator[tuple[str, Call, Call]]:
    """Forward and backward. Liger writes over its inputs, so both sides get copies."""
    x, y, w, labels = normal(2048, 2000), normal(2048, 2000), normal(2000), torch.randint(2000, (2048,), device="cuda")

    def attention(*qkv: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv), is_causal=True)

    def trained(layer: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]) -> None:
        out = layer(*(tensor.detach().requires_grad_().clone() for tensor in inputs))
        out.backward(torch.ones_like(out))

    pairs = {
        "Liger RMSNorm": (lambda x, w: liger.liger_rms_norm(x, w, 1e-6), lambda x, w: F.rms_norm(x, w.shape, w), x, w),
        "Liger SwiGLU": (liger.liger_swiglu, lambda gate, up: F.silu(gate) * up, x, y),
        "Liger cross entropy": (
            lambda x: liger.liger_cross_entropy(x, labels),
            lambda x: F.cross_entropy(x, labels),
            x,
        ),
        "fla attention": (parallel_attn, attention, *normal(3, 2, 500, 4, 64)),
    }
    for name, (ours, theirs, *inputs) in pairs.items():
        yield name, lambda: trained(ours, inputs), lambda: trained(theirs, inputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows, speedups = [], []
    for group in (gems_ops, layers):
        for name, ours, theirs in group():
            ms = in_turns({"bevel": ours, "eager": theirs}, rounds=5, runs=5)
            speedups.append(ms["eager"] / ms["bevel"])
            rows.append([name, f"{ms['bevel']:.2f}", f"{ms['eager']:.2f}", f"{speedups[-1]:.2f}"])
    footer = f"Geomean {statistics.geometric_mean(speedups):.2f}."
    table("Library kernels", ["op", "Bevel, ms", "eager, ms", "speed-up"], rows, footer)
