"""Further kernels of vLLM: LAYERS=more_serving PEERS=FOLDER python field.py. They are installed as for `serving.py`."""

import functools
import math

import torch
from einops import rearrange
from engines import counting, giving, integers, uniform
from layers import TOKENS, Call, normal
from serving import definitions

LAYERS = {}
LAYERS_OF, ATTENTION = "model_executor/layers/", "v1/attention/ops/"


def layer(make):
    LAYERS[make.__name__] = make
    return make


def vllm(*files: str, **given: object):
    given = {
        "NULL_BLOCK_ID": -1,
        "PAD_SLOT_ID": -1,
        "HAS_TRITON": True,
        "rearrange": rearrange,
        "use_tensor_descriptor": bool,
        **given,
    }
    return definitions(*(f"vllm/{file}.py" for file in files), **given)


@layer
def vllm_mamba_prefill() -> Call:
    parts = ("triton_helpers", "mamba_ssm", "ssd_bmm", "ssd_chunk_scan", "ssd_chunk_state", "ssd_state_passing")
    mamba = vllm(*(f"{LAYERS_OF}mamba/ops/{x}" for x in (*parts, "ssd_combined")))
    tokens, (b, c) = TOKENS // 2, normal(2, TOKENS // 2, 8, 128) / 8
    chunks, x, out = tokens // 256, normal(tokens, 64, 64), normal(tokens, 64, 64)
    tables = counting(5, tokens // 4), counting(chunks + 1, 256), counting(5, chunks // 4)[1:] - 1
    inputs = x, normal(tokens, 64), -uniform(64), b, c, 256, *tables, counting(chunks) // (chunks // 4), out
    return giving(out, mamba.mamba_chunk_scan_combined_varlen, *inputs, dt_softplus=True)


@layer
def vllm_gated_norm() -> Call:
    norm = vllm(LAYERS_OF + "mamba/ops/layernorm_gated").rms_norm_gated
    return functools.partial(norm, normal(TOKENS, 4096), normal(4096), None, normal(TOKENS, 4096), 1e-6, 512, False)


@layer
def vllm_lightning_prefill() -> Call:
    attend = vllm(LAYERS_OF + "lightning_attn").lightning_attention
    q, k, v = normal(3, 1, 32, TOKENS // 4, 128, dtype=torch.float32) / 8
    return lambda: attend(q, k, v, torch.full((32,), 0.05, device="cuda"))[0]


@layer
def vllm_lightning_decode() -> Call:
    attend = vllm(LAYERS_OF + "lightning_attn").linear_decode_forward_triton
    (q, k, v), cache, slopes = normal(3, TOKENS // 128, 32, 1, 128), uniform(TOKENS // 128, 32, 128, 128), uniform(32)
    return lambda: attend(q, k, v, cache.clone(), slopes, counting(TOKENS // 128))


def scaled(tokens: int) -> Call:
    product = vllm(LAYERS_OF + "quantization/compressed_tensors/triton_scaled_mm").triton_scaled_mm
    scales = uniform(tokens, 1), uniform(8192, 1)
    return functools.partial(
        product, integers(tokens, 4096), integers(8192, 4096).T, *scales, torch.bfloat16, use_td=False
    )


LAYERS["vllm_int8_prefill"] = functools.partial(scaled, TOKENS // 8)
LAYERS["vllm_int8_decode"] = functools.partial(scaled, 32)


@layer
def vllm_encoder_window() -> Call:
    given = {"RCP_LN2": 1 / math.log(2), "get_max_shared_memory_bytes": lambda *_: 232448}
    attend = vllm(ATTENTION + "triton_prefill_attention", **given).context_attention_fwd
    (q, k, v, out), length = normal(4, TOKENS, 16, 64), TOKENS // 4
    return giving(
        out, attend, q, k, v, out, counting(4, length), counting(4, 0) + length, length, False, None, 256, 256
    )


@layer
def vllm_prefix_prefill() -> Call:
    attend = vllm(ATTENTION + "prefix_prefill").context_attention_fwd
    new, old, one = TOKENS // 32, TOKENS // 8, torch.ones((), device="cuda")
    (q, out), (k, v), pages = normal(2, 4 * new, 32, 128), normal(2, 4 * new, 8, 128), 4 * (old + new) // 16
    caches, table = (normal(pages, 8, 16, 16, 8), normal(pages, 8, 128, 16)), torch.randperm(pages, device="cuda").int()
    tables = table.view(4, -1), counting(5, new), counting(4, 0) + old + new
    return giving(out, attend, q, k, v, out, "auto", *caches, *tables, old + new, new, one, one)


@layer
def vllm_merge_attention() -> Call:
    merge = vllm(ATTENTION + "triton_merge_attn_states").merge_attn_states
    (out, first, second), sums = normal(3, TOKENS // 4, 32, 128), uniform(2, 32, TOKENS // 4)
    return giving(out, merge, out, first, sums[0], second, sums[1])


@layer
def vllm_rope() -> Call:
    rotate = vllm(LAYERS_OF + "rotary_embedding/mrope").triton_mrope
    q, k, (cos, sin) = normal(TOKENS, 28 * 128), normal(TOKENS, 4 * 128), normal(2, 3, TOKENS, 64)
    return lambda: rotate(q.clone(), k.clone(), cos, sin, [16, 24, 24], 128, 128, False, True)[0]


@layer
def vllm_quantise_int8() -> Call:
    quantise, x = vllm(LAYERS_OF + "quantization/utils/int8_utils").per_token_quant_int8, normal(TOKENS, 7168)
    return lambda: quantise(x)[0]


@layer
def vllm_log_softmax() -> Call:
    return functools.partial(
        vllm("model_executor/determinism/batch_invariant").log_softmax, normal(TOKENS // 16, 151936)
    )
