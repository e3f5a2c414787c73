"""The Triton kernels that `torch.compile` writes, forward and backward, against eager PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
import triton
import triton.language as tl
from cases import agree, agree_with_gradients, case, normal, variants
from torch import Tensor

torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.compile_threads = 1  # a worker process would have no stand-ins

BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def same_when_compiled(function: Callable[..., Any], *inputs: Any) -> None:
    agree_with_gradients(compiled(function), function, *inputs)


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device="cuda")


@variants(bf16=BF16, float64={"dtype": torch.float64}, sample="plain")
def pointwise(dtype: torch.dtype = torch.float32) -> None:
    def function(x: Tensor, y: Tensor) -> Tensor:
        return torch.where(x > 0, F.gelu(x) * y.sin(), F.softplus(x.T.flip(0).T) + y.tanh()) + x.abs().log1p()

    same_when_compiled(function, normal(7, 37, dtype=dtype), normal(37, dtype=dtype))


@case()
def special_functions() -> None:
    def function(x: Tensor, y: Tensor) -> list[Tensor]:
        share, size = x.sigmoid(), y.abs() + 0.5
        return [
            torch.atan2(x, size),
            (share - 0.5).erfinv(),
            size**x,
            x.expm1(),
            x.asinh(),
            x.erfc(),
            x.remainder(size),
        ]

    same_when_compiled(function, normal(7, 37), normal(7, 37))


@case()
def integer_arithmetic() -> None:
    def function(a: Tensor, b: Tensor) -> list[Tensor]:
        return [a // b, a % b, a.fmod(b), (a << 3) ^ b, (a > b).any(1), a.to(torch.uint8), a.abs().amax(0)]

    inputs = indices(2000, 7, 37) - 1000, indices(10, 7, 37) * 2 - 9
    agree(compiled(function)(*inputs), function(*inputs))


@variants(long_rows={"width": 5003}, sample="plain")
def reductions(width: int = 37) -> None:
    def function(x: Tensor) -> list[Tensor]:
        return [x.sum(0), x.amax(1), x.var(1), x.logsumexp(1), x.argmin(1), (1 + x / 50).prod(1), x.square().mean()]

    same_when_compiled(function, normal(7, width))


@variants(fp16=FP16, long_rows={"width": 5003})
def softmax_and_layer_norm(dtype: torch.dtype = torch.float32, width: int = 100) -> None:
    def function(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.layer_norm(x, (width,), w, b).softmax(-1)

    same_when_compiled(function, *(normal(*shape, dtype=dtype) for shape in ((3, 5, width), (width,), (width,))))


@case()
def convolution_block() -> None:
    def function(x: Tensor, kernel: Tensor, w: Tensor, b: Tensor) -> Tensor:
        x = F.batch_norm(F.conv2d(x, kernel, padding=1), None, None, w, b, training=True).relu()
        return F.avg_pool2d(F.group_norm(F.max_pool2d(x, 3, 2, 1), 2), 2)

    same_when_compiled(function, normal(2, 3, 13, 11), normal(6, 3, 3, 3), normal(6), normal(6))


@case()
def cross_entropy() -> None:
    labels = indices(211, 19)
    labels[::4] = -100
    same_when_compiled(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), normal(19, 211), labels)


@case(sample=True)
def indexing() -> None:
    def function(table: Tensor, rows: Tensor, columns: Tensor) -> list[Tensor]:
        return [table[rows - 5] * 2, table.gather(1, columns).exp(), F.embedding(rows, table).sum(0)]

    same_when_compiled(function, normal(11, 37), indices(11, 3, 9), indices(37, 11, 5))


@case()
def scattering() -> None:
    def function(base: Tensor, values: Tensor, rows: Tensor, order: Tensor) -> list[Tensor]:
        summed = base.index_add(0, rows, values.sin())
        return [summed, base.scatter_add(0, rows[:, None].expand(-1, 37), values), base.index_put((order,), values[:5])]

    same_when_compiled(function, normal(11, 37), normal(30, 37), indices(11, 30), torch.randperm(11)[:5].to("cuda"))


@case()
def joining_and_padding() -> None:
    def function(x: Tensor, y: Tensor) -> list[Tensor]:
        joined = torch.cat([x.exp(), y[:, ::2], -x], 1)
        padded = F.pad(joined, (2, 3, 1, 0), value=1.5).roll(4, 1).tril(9)
        return [padded, F.pad(y[None], (3, 2), mode="reflect"), torch.stack([x, x.cos()], -1).flatten(1)]

    same_when_compiled(function, normal(7, 13), normal(7, 21))


@case()
def resampling() -> None:
    same_when_compiled(lambda x: F.interpolate(x, (17, 12), mode="bilinear").tanh(), normal(2, 3, 7, 9))


@variants(long_rows={"width": 20_003})
def scans(width: int = 37) -> None:
    def function(x: Tensor) -> list[Tensor]:
        return [x.cumsum(1), x.logcumsumexp(1), x.detach().cummax(1).values]

    same_when_compiled(function, normal(3, width))


@case()
def sorting_and_searching() -> None:
    def function(x: Tensor, edges: Tensor) -> list[Tensor]:
        return [*(x * 2).sort(stable=True), torch.bucketize(x, edges)]

    inputs = normal(7, 29), torch.linspace(-2, 2, 11, device="cuda")
    agree(compiled(function)(*inputs), function(*inputs))


@case()
def dropout() -> None:
    x = normal(70, 300).requires_grad_()
    y = compiled(lambda x: F.dropout(x, 0.25))(x)
    y.sum().backward()
    is_kept = y != 0
    agree([y, x.grad], [x * is_kept / 0.75, is_kept / 0.75])
    agree(is_kept.float().mean(), torch.tensor(0.75), 0.02, "share kept")  # five standard deviations


@case()
def dynamic_shapes() -> None:
    def function(x: Tensor, y: Tensor) -> Tensor:
        return (torch.cat([x, x * y]).log_softmax(-1) + y).mean(0)

    once = compiled(function, dynamic=True)
    for rows, columns in ((5, 37), (16, 64), (3, 1031)):
        agree_with_gradients(once, function, normal(rows, columns), normal(columns))


@variants(bf16=BF16)
def transformer_block(dtype: torch.dtype = torch.float32) -> None:
    def function(x: Tensor, qkv: Tensor, up: Tensor, down: Tensor) -> Tensor:
        q, k, v = (F.rms_norm(x, (48,)) @ qkv).unflatten(-1, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        is_future = torch.ones(13, 13, dtype=torch.bool, device=x.device).triu(1)
        x = x + ((q @ k.mT / 3).masked_fill(is_future, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)
        gate, value = (F.layer_norm(x, (48,)) @ up).chunk(2, -1)
        return x + (F.silu(gate) * value) @ down

    weights = [normal(*shape, dtype=dtype, scale=0.1) for shape in ((48, 144), (48, 200), (100, 48))]
    same_when_compiled(function, normal(2, 13, 48, dtype=dtype), *weights)


@case()
def optimiser_step() -> None:
    ours = [normal(*shape).requires_grad_() for shape in ((7, 37), (100,), (3, 5, 2))]
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    steps = [torch.optim.AdamW(weights, lr=0.1, foreach=True).step for weights in (ours, theirs)]
    steps[0] = torch.compile(steps[0])
    for _ in range(3):
        for x, y in zip(ours, theirs):
            x.grad = normal(*x.shape)
            y.grad = x.grad.clone()
        for step in steps:
            step()
    agree(ours, theirs)


@triton.jit
def cube_kernel(x, upstream, out, count, IS_BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    factor = 3 * tl.load(upstream + at, at < count) if IS_BACKWARD else value
    tl.store(out + at, value * value * factor, at < count)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        cube_kernel[(triton.cdiv(x.numel(), 64),)](x, x, out, x.numel(), False, 64)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        cube_kernel[(triton.cdiv(x.numel(), 64),)](x, upstream.contiguous(), out, x.numel(), True, 64)
        return out


@case()
def own_kernel() -> None:
    agree_with_gradients(compiled(lambda x: Cube.apply(x.sin()).sum(0)), lambda x: (x.sin() ** 3).sum(0), normal(7, 37))
