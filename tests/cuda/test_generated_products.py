"""Kernels of products with random control flow, loads and uses, against NumPy."""

import torch
from product_generator import Case


def test_generated_kernels_agree_with_numpy(cuda_target, seeds):
    for seed in seeds[::5]:  # each is many times the size of the other generated kernels
        agree(Case(seed))


def test_so_they_do_on_the_cpu(seeds):
    for seed in seeds[::10]:
        agree(Case(seed))


def agree(case):
    for got, want in zip(case.by_triton(), case.by_numpy()):
        assert torch.equal(got, want), f"sizes {case.sizes}, grid {case.grid}\n{case.text}"
