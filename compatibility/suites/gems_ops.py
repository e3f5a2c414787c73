"""Ops of flag-gems."""

import flag_gems
import torch
from cases import agree, case, normal


@case(sample=True)
def cumsum() -> None:
    x = normal(7, 100)
    agree(flag_gems.cumsum(x, 1), torch.cumsum(x, 1))
