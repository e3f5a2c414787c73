"""Kernels of products with random control flow, loads and uses, against NumPy."""

import pytest
import torch
from product_generator import Case


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_kernel_agrees_with_numpy(cuda_target, seed):
    agree(Case(seed))


@pytest.mark.parametrize("seed", range(8))
def test_so_it_does_on_the_cpu(seed):
    agree(Case(seed))


def agree(case):
    for got, want in zip(case.by_triton(), case.by_numpy()):
        assert torch.equal(got, want), f"sizes {case.sizes}, grid {case.grid}\n{case.text}"
