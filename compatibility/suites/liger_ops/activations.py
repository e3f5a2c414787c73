"""Gates, and ops that work on one row at a time."""

from unittest.mock import patch

import torch
import torch.nn.functional as F
from cases import agree_with_gradients, case, normal, variants
from liger_kernel import ops
from liger_kernel.ops import swiglu as swiglu_module
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

from .common import BF16, F32, FP16, integers, onto_simplex


@variants(bf16=BF16, fp16=FP16, multipliers={"gate": 0.7, "down": 1.3}, wide={"width": 4100}, sample="bf16")
def swiglu(dtype: torch.dtype = F32, gate: float = 1.0, down: float = 1.0, width: int = 100) -> None:
    agree_with_gradients(
        lambda a, b: ops.LigerSiLUMulFunction.apply(a, b, gate, down),
        lambda a, b: F.silu(a * gate) * b * down,
        normal(2, 3, width, dtype=dtype),
        normal(2, 3, width, dtype=dtype),
    )


@case()
def swiglu_in_tiles() -> None:
    # The library tiles long rows only where the card says that it is a Blackwell.
    with patch.object(swiglu_module, "infer_device_arch", return_value="blackwell"):
        inputs = normal(3, 9001), normal(3, 9001)
        agree_with_gradients(ops.LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, *inputs)


@variants(bf16=BF16, in_place={"in_place": True}, three_axes={"rows": (2, 3)})
def swiglu_of_halves(dtype: torch.dtype = F32, in_place: bool = False, rows: tuple[int, ...] = (5,)) -> None:
    agree_with_gradients(
        lambda y: swiglu_module.LigerFusedGateUpSiLUMulFunction.apply(y, in_place),
        lambda y: F.silu(y[..., :75]) * y[..., 75:],
        normal(*rows, 150, dtype=dtype),
    )


@variants(bf16=BF16, fp16=FP16)
def geglu(dtype: torch.dtype = F32) -> None:
    inputs = normal(2, 3, 100, dtype=dtype, scale=2), normal(2, 3, 100, dtype=dtype)
    agree_with_gradients(ops.LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b, *inputs)


@variants(bf16=BF16)
def relu_squared(dtype: torch.dtype = F32) -> None:
    agree_with_gradients(ops.LigerReLUSquaredFunction.apply, lambda x: x.relu() ** 2, normal(2, 3, 100, dtype=dtype))


@variants(bf16=BF16, fp16=FP16, one_column={"width": 1}, several_blocks={"width": 70_001})
def softmax(dtype: torch.dtype = F32, width: int = 100) -> None:
    agree_with_gradients(ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), normal(5, width, dtype=dtype))


@variants(bf16=BF16, middle_axis={"axis": 1}, sample="plain")
def sparsemax(dtype: torch.dtype = F32, axis: int = -1) -> None:
    agree_with_gradients(
        lambda x: ops.LigerSparsemaxFunction.apply(x, axis),
        lambda x: onto_simplex(x.movedim(axis, -1)).movedim(-1, axis),
        normal(2, 3, 37, dtype=dtype, scale=0.5),
    )


@variants(bf16=BF16, fp16=FP16, wide={"width": 150}, sample="plain")
def embedding(dtype: torch.dtype = F32, width: int = 20) -> None:
    inputs = normal(11, width, dtype=dtype), integers(11, 3, 15)
    agree_with_gradients(LigerEmbeddingFunction.apply, lambda table, rows: table[rows], *inputs)
