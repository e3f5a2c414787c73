"""Computing with tensors of the host and of the device together, which PyTorch refuses.

A false error would stop a right program, so this knows the functions that refuse, and lets all others pass.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from bevel.tools.standins import marks
from bevel.tools.standins.internals import DisableTorchFunction, called_by_script

# Beside the operators that PyTorch tags as pointwise.
_ON_ONE_DEVICE = """matmul rmatmul mm bmm mv dot vdot inner outer einsum tensordot linear bilinear addmm addmv addbmm
    baddbmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
    layer_norm rms_norm group_norm batch_norm instance_norm embedding embedding_bag
    cross_entropy nll_loss mse_loss l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    cosine_similarity cat concat concatenate stack hstack vstack equal allclose isclose searchsorted bucketize
    gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill masked_select masked_scatter
    masked_fill and or xor iand ior ixor floordiv floor_divide rdiv rpow mod multiply divide subtract"""


@functools.cache
def _needs_one_device(name: str) -> bool:
    if (name := name.strip("_")) in _ON_ONE_DEVICE.split():
        return True
    packet = None if name in ("copy", "") else getattr(torch.ops.aten, name, None)
    return any(torch.Tag.pointwise in getattr(packet, x).tags for x in getattr(packet, "overloads", tuple)())


def refuse_mixture(func: Any, tensors: list[Any]) -> None:
    """For a call with some tensor on the device. A tensor with no dimensions may stand for a number anywhere."""
    if not any(map(marks.is_surely_on_host, tensors)) or not _places_are_known():
        return
    with DisableTorchFunction():
        tiles = [tensor for tensor in tensors if tensor.dim() and tensor.numel()]
    on_host = [*filter(marks.is_surely_on_host, tiles)]
    if not on_host or not marks.any_on_gpu(tiles):
        return
    name = getattr(func, "__name__", "")
    if func is torch.Tensor.__getitem__ and on_host[0] is tensors[0]:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    is_pytorchs = str(getattr(func, "__module__", "torch")).partition(".")[0] == "torch"
    if is_pytorchs and not hasattr(func, "overloadpacket") and _needs_one_device(name):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
            f"(`{name}` got a tensor of shape {list(on_host[0].shape)} that is on the host)"
        )


def _places_are_known() -> bool:
    """PyTorch's own code sees one device, and so skips moves. `torch_npu` moves some operands by itself."""
    is_guessed = marks.state.in_gpu_backward or marks.state.in_gpu_graph
    return not is_guessed and marks.device_of_marked() is marks.GPU and called_by_script()
