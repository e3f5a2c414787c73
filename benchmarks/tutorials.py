"""The kernels of Triton's tutorials: LAYERS=tutorials PEERS=FOLDER python field.py

Copy `python/tutorials` of Triton 3.6 to FOLDER/tutorials. Their demonstrations are not run.
"""

import ast
import functools
import os
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from layers import TOKENS, Call, normal, trained

LAYERS = {}
SIDE = TOKENS // 4
_DEMONSTRATION = re.compile(r"torch\.(rand|zeros|all|matmul)|output|_out\b|y_t|__main__|proton|pytest|tabulate|cublas")


def layer(make):
    LAYERS[make.__name__] = make
    return make


def tutorial(number: int) -> SimpleNamespace:
    (file,) = Path(os.environ["PEERS"], "tutorials").glob(f"{number:02}-*.py")
    names = {"__name__": __name__}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            is_wanted = not re.search(r"^test_|bench", node.name)
        else:
            is_setting = isinstance(node, (ast.Import, ast.ImportFrom, ast.Assign, ast.If))
            is_wanted = isinstance(node, ast.ClassDef) or (is_setting and not _DEMONSTRATION.search(ast.unparse(node)))
        if is_wanted:
            exec(compile(ast.Module([node], []), str(file), "exec"), names)
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda", dtype=torch.int8))
    return SimpleNamespace(**names)


def halves(*shape: int) -> torch.Tensor:
    return normal(*shape, dtype=torch.float16)


@layer
def tutorial_softmax() -> Call:
    return functools.partial(tutorial(2).softmax, normal(SIDE, 6272, dtype=torch.float32))


@layer
def tutorial_matmul() -> Call:
    return functools.partial(tutorial(3).matmul, halves(SIDE, SIDE), halves(SIDE, SIDE), "leaky_relu")


@layer
def tutorial_dropout() -> Call:
    return functools.partial(tutorial(4).seeded_dropout, normal(TOKENS * 2048, dtype=torch.float32), 0.1, 123)


@layer
def tutorial_layer_norm() -> Call:
    norm = tutorial(5).layer_norm
    return trained(lambda x, w, b: norm(x, (5120,), w, b, 1e-5), halves(SIDE, 5120), halves(5120), halves(5120))


def attention(width: int, is_causal: bool) -> Call:
    attend, inputs = tutorial(6).attention, (halves(4, 16, SIDE, width) / 2 for _ in range(3))
    return (
        trained(lambda q, k, v: attend(q, k, v, is_causal, 0.5, False), *inputs)
        if is_causal
        else (functools.partial(attend, *inputs, False, 0.5, False))
    )


LAYERS["tutorial_attention_training"] = functools.partial(attention, 128, True)
LAYERS["tutorial_attention_64"] = functools.partial(attention, 64, False)


@layer
def tutorial_grouped_gemm() -> Call:
    multiply, sides = tutorial(8).group_gemm_fn, (SIDE // 2, SIDE // 4, SIDE // 2, SIDE // 8)
    a, b = ([halves(side, side) for side in sides] for _ in range(2))
    return lambda: multiply(a, b)[0]


@layer
def tutorial_persistent() -> Call:
    return functools.partial(tutorial(9).matmul_persistent, halves(2 * SIDE, 1024), halves(2 * SIDE, 1024).T)


@layer
def tutorial_persistent_tma() -> Call:
    return functools.partial(tutorial(9).matmul_tma_persistent, halves(2 * SIDE, 1024), halves(2 * SIDE, 1024), False)
