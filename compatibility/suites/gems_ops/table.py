"""A row of the table is a function and recipes for its inputs. The reference is that function on the host."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import flag_gems
import torch
from cases import agree, case

Recipe = Callable[[], torch.Tensor]


def floats(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Recipe:
    return lambda: (torch.randn(shape) * scale).to(dtype)


def between(low: float, high: float, *shape: int) -> Recipe:
    return lambda: torch.empty(shape).uniform_(low, high)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Recipe:
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def flags(*shape: int, share: float = 0.5) -> Recipe:
    return lambda: torch.rand(shape) < share


def distinct(count: int, *shape: int) -> Recipe:
    """Indices below `count`, of which none comes twice in a row of the last axis."""
    return lambda: torch.rand(*shape[:-1], count).argsort()[..., : shape[-1]].contiguous()


def awkward(*shape: int) -> Recipe:
    """Floats, with NaN, infinities and zeros among them."""
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
    return lambda: torch.where(torch.rand(shape) < 0.3, odd[torch.randint(len(odd), shape)], torch.randn(shape))


def row(
    name: str,
    function: Callable[..., Any],
    *recipes: Recipe,
    direct: Callable[..., Any] | None = None,
    backward: bool = False,
    sample: bool = False,
) -> None:
    """`direct` is the library's own spelling, for an op that it does not put in place of PyTorch's."""

    @case(name, sample=sample)
    def run() -> None:
        inputs = [recipe() for recipe in recipes]
        ours = [x.to("cuda") for x in inputs]
        theirs = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in inputs]
        leaves = [pair for pair in zip(ours, theirs) if backward and pair[0].is_floating_point()]
        for x, y in leaves:
            x.requires_grad_(), y.requires_grad_()
        gems = contextlib.nullcontext if direct else flag_gems.use_gems
        with gems():
            found = _as_list((direct or function)(*ours))
        expected = _as_list(function(*theirs))
        agree(found, expected)
        if backward:
            weight = torch.randn(found[0].shape).to(found[0].dtype)
            on_device = weight.to("cuda")
            with gems():
                gradients = torch.autograd.grad(found[0], [x for x, _ in leaves], on_device)
            wanted = torch.autograd.grad(expected[0], [y for _, y in leaves], weight.to(expected[0].dtype))
            agree(gradients, wanted, what="gradient")


def _as_list(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, Sequence) else [results]
