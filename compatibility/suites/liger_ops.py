"""Every Triton op of liger-kernel, forward and backward."""

import torch
from cases import agree_with_gradients, case, normal
from liger_kernel.ops.softmax import LigerSoftmaxFunction


@case(sample=True)
def softmax() -> None:
    agree_with_gradients(LigerSoftmaxFunction.apply, lambda x: torch.softmax(x, -1), normal(7, 100))
