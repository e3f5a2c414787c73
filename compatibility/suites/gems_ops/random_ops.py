"""Random ops, judged by their distributions. Each limit is one that a fair generator passes 9,999 times in 10,000."""

import math
from collections.abc import Callable

import flag_gems
import torch
from cases import Wrong, agree, case, normal

_COUNT = 20_003


def _near(found: torch.Tensor | float, expected: float, deviation: float, what: str) -> None:
    if not abs(found - expected) < 4 * deviation:
        raise Wrong(f"{what} is {found:.4f}, not {expected:.4f}")


def _follows(name: str, draw: Callable[[torch.Tensor], torch.Tensor], law: torch.distributions.Distribution) -> None:
    @case(name, sample=name == "rand")
    def run() -> None:
        first, second = (law.cdf(draw(torch.empty(_COUNT, device="cuda")).cpu().double()) for _ in range(2))
        gap = (first.sort().values - torch.linspace(0, 1, _COUNT)).abs().max()
        if not gap < 2.3 / math.sqrt(_COUNT):  # Kolmogorov's test
            raise Wrong(f"the distribution function is off by {gap:.4f}")
        for what, other in (("the next element", first.roll(1)), ("the next call", second)):
            _near(torch.corrcoef(torch.stack([first, other]))[0, 1], 0, _COUNT**-0.5, f"the correlation with {what}")


_follows("rand", flag_gems.rand_like, torch.distributions.Uniform(0, 1))
_follows("uniform", lambda x: flag_gems.uniform_(x, -2, 5), torch.distributions.Uniform(-2, 5))
_follows("randn", flag_gems.randn_like, torch.distributions.Normal(0, 1))
_follows("normal", lambda x: flag_gems.normal_(x, 3, 2), torch.distributions.Normal(3, 2))
_follows("exponential", lambda x: flag_gems.exponential_(x, 1.5), torch.distributions.Exponential(1.5))


@case()
def dropout() -> None:
    x, weight = normal(_COUNT).requires_grad_(), normal(_COUNT)
    with flag_gems.use_gems():
        found, kept = torch.native_dropout(x, 0.3, True)
        found.backward(weight)
    agree([found, x.grad], [x * kept / 0.7, weight * kept / 0.7])
    _near(kept.float().mean().item(), 0.7, math.sqrt(0.21 / _COUNT), "the share kept")


@case()
def multinomial() -> None:
    chances = [0.1, 0.0, 0.25, 0.6, 0.05]
    drawn = flag_gems.multinomial(torch.tensor(chances, device="cuda"), _COUNT, True).cpu()
    for index, chance in enumerate(chances):
        deviation = math.sqrt(chance * (1 - chance) / _COUNT) or 1e-9
        _near((drawn == index).double().mean(), chance, deviation, f"the share of {index}")


@case()
def randperm() -> None:
    found = flag_gems.randperm(301, device="cuda").cpu()
    agree(found.sort().values, torch.arange(301))
    _near((found.diff() > 0).sum(), 150, math.sqrt(302 / 12), "the number of ascents")
