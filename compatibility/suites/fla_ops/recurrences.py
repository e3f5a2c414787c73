"""Linear recurrences, chunked or step by step. Inputs are [batch, time, head, width], and a state is [key, value]."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from cases import TOLERANCES, agree_with_gradients, case, normal
from fla import ops
from fla.ops.hgrn import chunk_hgrn
from torch import Tensor

TIME, HEADS, KEY, VALUE = 75, 2, 24, 40  # a chunk is 64 steps
BOUNDS = [0, 5, 71, TIME]


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    bonus: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """S <- exp(decay) S + k v', and o = q' S / sqrt(width).

    With `beta`, what is written is that share of v's distance from k' S. `low_rank` (a, b) adds b a' S, of the old S.
    With `bonus`, the output reads the old S, and the step's own k v' weighted by it.
    """
    outputs = []
    for t in range(q.shape[1]):
        old, key, value = state, k[:, t, :, :, None], v[:, t, :, None, :]
        if decay is not None:
            state = state * decay[:, t].exp().reshape(*state.shape[:2], -1, 1)
        if low_rank is not None:
            state = state + low_rank[1][:, t, :, :, None] * (low_rank[0][:, t, :, None, :] @ old)
        if beta is not None:
            value = beta[:, t, :, None, None] * (value - key.mT @ state)
        state = state + key * value
        read = state if bonus is None else old + bonus[..., None] * key * value
        outputs.append((q[:, t, :, None, :] @ read).squeeze(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


def _retention(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    decay = torch.log1p(-(2.0 ** -torch.arange(5, 5 + HEADS, device=q.device)))
    return recurrence(q, k, v, state, decay=decay.expand(q.shape[:3]))


def _gated(q: Tensor, k: Tensor, v: Tensor, g: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return recurrence(q, k, v, state, decay=g)


def _delta(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return recurrence(q, k, v, state, beta=beta)


def _gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return recurrence(q, k, v, state, decay=g, beta=beta)


def _rwkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return recurrence(r, k, v, state, decay=w, bonus=u)


def _rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return recurrence(r, k, v, state, decay=w, low_rank=(a, b))


def _input(kind: str, batch: int, dtype: torch.dtype) -> Tensor:
    steps = batch, TIME, HEADS
    return {
        "q": lambda: normal(*steps, KEY, dtype=dtype),
        "k": lambda: F.normalize(normal(*steps, KEY), dim=-1).to(dtype),
        "v": lambda: normal(*steps, VALUE, dtype=dtype),
        "gate": lambda: F.logsigmoid(normal(*steps) + 2),
        "gates": lambda: F.logsigmoid(normal(*steps, KEY) + 2),
        "beta": lambda: normal(*steps, dtype=dtype).sigmoid(),
        "bonus": lambda: normal(HEADS, KEY, dtype=dtype),
    }[kind]()


def _each_sequence(reference: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    def run(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        spans = zip(itertools.pairwise(BOUNDS), inputs[-1].split(1))
        outputs, states = zip(*(reference(*(x[:, a:b] for x in inputs[:-1]), state) for (a, b), state in spans))
        return torch.cat(outputs, 1), torch.cat(states)

    return run


def _row(
    name: str,
    reference: Callable[..., tuple[Tensor, Tensor]],
    kinds: str,
    dtype: torch.dtype = torch.float32,
    *,
    packed: bool = False,
    sample: bool = False,
    **options: object,
) -> None:
    """`packed` puts sequences of several lengths end to end."""

    @case(name + "_packed" * packed, sample=sample)
    def run() -> None:
        inputs = [_input(kind, 1 if packed or sample else 2, dtype) for kind in kinds.split()]
        state = normal(len(BOUNDS) - 1 if packed else len(inputs[0]), HEADS, KEY, VALUE)
        bounds = torch.tensor(BOUNDS, device="cuda") if packed else None

        def op(*xs: Tensor) -> tuple[Tensor, Tensor]:
            rest = {"initial_state": xs[-1], "output_final_state": True, "cu_seqlens": bounds}
            return getattr(ops, name)(*xs[:-1], **rest, **options)

        # States and gates are float32, but products of `dtype` make them.
        tolerance = TOLERANCES[dtype]
        agree_with_gradients(
            op, _each_sequence(reference) if packed else reference, *inputs, state, tolerance=tolerance
        )


_row("chunk_linear_attn", recurrence, "q k v", normalize=False, sample=True)
_row("fused_recurrent_linear_attn", recurrence, "q k v", sample=True)
_row("chunk_retention", _retention, "q k v", torch.bfloat16)
_row("fused_chunk_retention", _retention, "q k v")
_row("chunk_simple_gla", _gated, "q k v gate", packed=True)
_row("chunk_gla", _gated, "q k v gates")
_row("fused_recurrent_gla", _gated, "q k v gates", packed=True)
_row("chunk_delta_rule", _delta, "q k v beta", torch.bfloat16)
_row("fused_recurrent_delta_rule", _delta, "q k v beta")
_row("chunk_gated_delta_rule", _gated_delta, "q k v gate beta", torch.float16)
_row("chunk_gated_delta_rule", _gated_delta, "q k v gate beta", packed=True)
_row("chunk_kda", _gated_delta, "q k v gates beta", torch.float16)
_row("chunk_rwkv6", _rwkv6, "q k v gates bonus")
_row("fused_recurrent_rwkv6", _rwkv6, "q k v gates bonus")
_row("chunk_rwkv7", _rwkv7, "q gates k v k k", torch.float16, scale=KEY**-0.5)


def _hgrn(x: Tensor, g: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    states = [state := state * g[:, t].exp() + x[:, t] for t in range(x.shape[1])]
    return torch.stack(states, 1), state


@case(sample=True)
def fused_recurrent_hgrn() -> None:
    inputs = normal(2, 19, 45), F.logsigmoid(normal(2, 19, 45)), normal(2, 45)
    agree_with_gradients(lambda *xs: ops.fused_recurrent_hgrn(*xs, output_final_state=True), _hgrn, *inputs)


@case("chunk_hgrn")
def hgrn_in_chunks() -> None:
    inputs = normal(2, 150, 45), F.logsigmoid(normal(2, 150, 45) + 2)
    agree_with_gradients(lambda *xs: chunk_hgrn(*xs)[0], lambda x, g: _hgrn(x, g, 0 * x[:, 0])[0], *inputs)
