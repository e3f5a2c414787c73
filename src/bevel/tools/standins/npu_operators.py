"""Those operators of `torch_npu` that tests of kernels take as references. PyTorch computes them, in float32."""

from __future__ import annotations

from typing import Any

import torch

from bevel.errors import BevelError, calling_line
from bevel.tools.standins.importing import Namespace

_HIFLOAT8 = "torch_npu.hifloat8"
_TYPES = {"hifloat8": _HIFLOAT8, "float4_e2m1fn_x2": torch.float4_e2m1fn_x2, "float8_e8m0fnu": torch.float8_e8m0fnu}


def _expect_defaults(operator: str, **given: object) -> None:
    for name in (name for name, value in given.items() if value is not None and value is not False):
        raise BevelError("unsupported-op", f"Bevel's `torch_npu.{operator}` does not take `{name}`", calling_line())


def npu_dtype_cast(tensor: Any, dtype: Any, input_dtype: Any = None) -> Any:
    """PyTorch has no HiFloat8, so a tensor of it holds bytes."""
    from bevel.targets.ascend.isa.registers.minifloats import FORMATS

    form, device = FORMATS["hifloat8_t"], "cpu" if tensor.is_cpu else "npu"
    if input_dtype == _HIFLOAT8:
        tensor = torch.from_numpy(form.decode(tensor.cpu().view(torch.uint8).numpy())).to(device)
    if dtype != _HIFLOAT8:
        return tensor.to(dtype)
    return torch.from_numpy(form.encode(tensor.detach().cpu().double().numpy(), "ROUND", False)).to(device)


def npu_rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> tuple[Any, Any]:
    scale = (x.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x.float() * scale * gamma.float()).to(x.dtype), scale


def npu_add_rms_norm(x1: Any, x2: Any, gamma: Any, epsilon: float = 1e-6) -> tuple[Any, Any, Any]:
    return *npu_rms_norm(total := x1 + x2, gamma, epsilon), total


def npu_swiglu(x: Any, dim: int = -1) -> Any:
    gate, up = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def npu_rotary_mul(x: Any, r1: Any, r2: Any, rotary_mode: str = "half") -> Any:
    _expect_defaults("npu_rotary_mul", rotary_mode=rotary_mode not in ("half", "interleave"))
    if rotary_mode == "half":
        first, second = x.float().chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2).float()
    return (x.float() * r1.float() + turned * r2.float()).to(x.dtype)


def npu_dynamic_quant(x: Any, *, smooth_scales: Any = None, dst_type: Any = None, **more: object) -> tuple[Any, Any]:
    _expect_defaults("npu_dynamic_quant", dst_type=dst_type not in (None, torch.int8), **more)
    wide = x.float() if smooth_scales is None else x.float() * smooth_scales.float()
    scale = wide.abs().amax(-1) / 127
    return (wide / scale[..., None]).nan_to_num().round().to(torch.int8), scale


def npu_fusion_attention(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    input_layout: str,
    pse: Any = None,
    padding_mask: Any = None,
    atten_mask: Any = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2**31 - 1,
    next_tockens: int = 2**31 - 1,
    inner_precise: int = 0,
    sparse_mode: int = 0,
    *,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    **more: object,
) -> tuple[Any, ...]:
    """Only the output, which is the first of the vendor's seven results. A mask is true where a key is hidden."""
    others = {"input_layout": input_layout not in ("BNSD", "BSND"), "sparse_mode": sparse_mode not in range(4)}
    _expect_defaults(
        "npu_fusion_attention", pse=pse, padding_mask=padding_mask, keep_prob=keep_prob != 1, **others, **more
    )
    q, k, v = (x.float().transpose(1, input_layout.index("N")) for x in (query, key, value))
    rows, columns, seen = q.shape[2], k.shape[2], None
    if atten_mask is not None:
        ahead = torch.arange(columns, device=q.device) - torch.arange(rows, device=q.device)[:, None]
        if sparse_mode >= 2:  # causal, from the first row or the last
            seen = ahead <= (columns - rows) * (sparse_mode == 3)
        else:
            seen = ~atten_mask.bool() & ((ahead <= next_tockens) & (-ahead <= pre_tockens) | (sparse_mode == 1))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    missing = (Namespace(f"torch_npu.npu_fusion_attention()[{k}]") for k in range(1, 7))
    return out.transpose(1, input_layout.index("N")).to(query.dtype), *missing


MEMBERS = {name: x for name, x in globals().items() if name.startswith("npu_")} | _TYPES
