"""Options and references that several topics share."""

import torch
from torch import Tensor

F32 = torch.float32
BF16 = {"dtype": torch.bfloat16}
FP16 = {"dtype": torch.float16}
IGNORED = -100


def integers(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape).to("cuda")


def labels_with_gaps(classes: int, *shape: int) -> Tensor:
    labels = integers(classes, *shape)
    labels.view(-1)[1::3] = IGNORED
    return labels


def rms_normalised(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def onto_simplex(x: Tensor) -> Tensor:
    """Sparsemax: the threshold is the greatest of (the sum of the k largest - 1) / k."""
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    threshold = ((x.sort(descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    return (x - threshold).relu()
