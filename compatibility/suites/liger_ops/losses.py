"""Cross entropy and divergences, alone and fused with the last linear layer."""

import torch
import torch.nn.functional as F
from cases import agree_with_gradients, normal, variants
from liger_kernel import ops
from liger_kernel.ops.vocab_parallel_cross_entropy import LigerVocabParallelCEFunction
from torch import Tensor

from .common import BF16, F32, FP16, IGNORED, labels_with_gaps

ROWS = 7
SUM, NONE, MEAN = ({"reduction": name} for name in ("sum", "none", "mean"))


def cross_entropy_of(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    smoothing: float,
    reduction: str,
    cap: float | None,
    z_scale: float,
) -> Tensor:
    if cap:
        logits = cap * (logits / cap).tanh()
    counts = labels != IGNORED
    z_loss = z_scale * logits.logsumexp(-1).square() * counts
    z_loss = {"none": z_loss, "sum": z_loss.sum(), "mean": z_loss.sum() / counts.sum()}[reduction]
    return F.cross_entropy(logits, labels, weight, reduction=reduction, label_smoothing=smoothing) + z_loss


def reduced(terms: Tensor, labels: Tensor | None, reduction: str) -> Tensor:
    """Of a term for each row and class, where rows with an ignored label do not count."""
    counts = torch.ones_like(terms[:, 0]) if labels is None else labels != IGNORED
    terms = terms * counts[:, None]
    divisors = {"sum": 1, "batchmean": counts.sum(), "mean": counts.sum() * terms.shape[1]}
    return terms if reduction == "none" else terms.sum() / divisors[reduction]


def jensen_shannon_terms(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """At its two ends, the generalised divergence is defined as the two Kullback-Leibler divergences."""
    p, q = log_p.exp(), log_q.exp()
    if beta in (0, 1):
        return q * (log_q - log_p) if beta else p * (log_p - log_q)
    log_mixture = (beta * p + (1 - beta) * q).log()
    return beta * p * (log_p - log_mixture) + (1 - beta) * q * (log_q - log_mixture)


@variants(
    bf16=BF16,
    fp16=FP16,
    sum=SUM,
    by_row=NONE,
    by_row_in_place={**NONE, "in_place": True},
    smoothed={"smoothing": 0.1},
    weighted={"is_weighted": True},
    everything={"is_weighted": True, "smoothing": 0.1, "cap": 4.0, "z_scale": 0.01},
    several_blocks={"classes": 40_003, "smoothing": 0.1},
    sample="smoothed",
)
def cross_entropy(
    dtype: torch.dtype = F32,
    classes: int = 100,
    reduction: str = "mean",
    smoothing: float = 0.0,
    is_weighted: bool = False,
    cap: float | None = None,
    z_scale: float = 0.0,
    in_place: bool = False,
) -> None:
    labels = labels_with_gaps(classes, ROWS)
    weight = normal(classes).exp() if is_weighted else None
    options = (IGNORED, z_scale, smoothing, reduction, cap, False, False, False, None, in_place)
    agree_with_gradients(
        lambda x: ops.LigerCrossEntropyFunction.apply(x, labels, weight, *options),
        lambda x: cross_entropy_of(x, labels, weight, smoothing, reduction, cap, z_scale),
        normal(ROWS, classes, dtype=dtype, scale=3),
    )


@variants(several_blocks={"classes": 40_003})
def cross_entropy_with_metrics(classes: int = 100) -> None:
    logits, labels = normal(ROWS, classes), labels_with_gaps(classes, ROWS)
    labels[0] = logits[0].argmax()
    counts = labels != IGNORED

    def op(x: Tensor) -> list[Tensor]:
        options = (IGNORED, 0.01, 0.0, "mean", None, True, True, True)
        loss, *metrics = ops.LigerCrossEntropyFunction.apply(x, labels, None, *options)
        return [loss, *(metric.detach() for metric in metrics)]

    def reference(x: Tensor) -> list[Tensor]:
        z_loss, best = 0.01 * x.logsumexp(-1)[counts].square().mean(), x.argmax(-1)
        accuracy = (best == labels)[counts].float().mean()
        return [F.cross_entropy(x, labels) + z_loss, z_loss, accuracy, best.where(counts, -1)]

    agree_with_gradients(op, reference, logits)


@variants(
    bf16=BF16,
    bf16_summed_in_float32={**BF16, "accumulator": F32},
    by_row=NONE,
    everything={"is_weighted": True, "smoothing": 0.1, "cap": 4.0, "z_scale": 0.01},
)
def linear_cross_entropy(
    dtype: torch.dtype = F32,
    accumulator: torch.dtype | None = None,
    reduction: str = "mean",
    smoothing: float = 0.0,
    is_weighted: bool = False,
    cap: float | None = None,
    z_scale: float = 0.0,
) -> None:
    labels = labels_with_gaps(100, 19)
    weight = normal(100).exp() if is_weighted else None
    options = (weight, IGNORED, z_scale, smoothing, reduction, cap, False, accumulator)
    # A bfloat16 logit is itself rounded, though the loss comes back as float32.
    agree_with_gradients(
        lambda x, w, b: ops.LigerFusedLinearCrossEntropyFunction.apply(x, w, labels, b, *options)[0].to(dtype),
        lambda x, w, b: cross_entropy_of(x @ w.T + b, labels, weight, smoothing, reduction, cap, z_scale),
        normal(19, 24, dtype=dtype),
        normal(100, 24, dtype=dtype, scale=0.3),
        normal(100, dtype=dtype),
    )


@variants(bf16=BF16, smoothed={"smoothing": 0.1}, several_blocks={"classes": 40_003})
def vocabulary_parallel_cross_entropy(dtype: torch.dtype = F32, smoothing: float = 0.0, classes: int = 100) -> None:
    labels = labels_with_gaps(classes, 3, 2)
    agree_with_gradients(
        lambda x: LigerVocabParallelCEFunction.apply(x, labels, None, IGNORED, smoothing, "pytorch", "global"),
        lambda x: F.cross_entropy(x.movedim(-1, 1), labels, reduction="none", label_smoothing=smoothing),
        normal(3, 2, classes, dtype=dtype, scale=3),
    )


@variants(bf16=BF16, several_blocks={"classes": 20_003})
def cross_entropy_and_total_variation(dtype: torch.dtype = F32, classes: int = 100) -> None:
    labels, teacher = labels_with_gaps(classes, ROWS), normal(ROWS, classes, dtype=dtype)

    def reference(x: Tensor) -> tuple[Tensor, Tensor]:
        distance = (x.softmax(-1) - teacher.float().softmax(-1)).abs().sum(-1) / 2
        return F.cross_entropy(x, labels, reduction="none"), distance * (labels != IGNORED)

    student = normal(ROWS, classes, dtype=dtype)
    agree_with_gradients(lambda x: ops.LigerFusedCETVDFunction.apply(x, teacher, labels), reference, student)


@variants(bf16=BF16, mean=MEAN, by_element=NONE, log_target={**SUM, "is_log": True}, several_blocks={"classes": 20_003})
def kl_divergence(
    dtype: torch.dtype = F32, reduction: str = "batchmean", is_log: bool = False, classes: int = 100
) -> None:
    target = normal(ROWS, classes, dtype=dtype).log_softmax(-1)
    target = target if is_log else target.exp()
    agree_with_gradients(
        lambda x: ops.LigerKLDivLossFunction.apply(x, target, reduction, is_log),
        lambda x: reduced(F.kl_div(x, target.float(), reduction="none", log_target=is_log), None, reduction),
        normal(ROWS, classes, dtype=dtype).log_softmax(-1),
    )


@variants(
    bf16=BF16,
    warm={"temperature": 2.0, **SUM},
    near_target={"distance": 0.05},
    several_blocks={"classes": 40_003},
)
def linear_kl_divergence(
    dtype: torch.dtype = F32,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    distance: float = 1.0,
    classes: int = 100,
) -> None:
    x, w = normal(ROWS, 24, dtype=dtype), normal(classes, 24, dtype=dtype, scale=0.2)
    labels = labels_with_gaps(classes, ROWS)
    target = (x.float() @ w.float().T + normal(ROWS, classes, scale=distance)).softmax(-1)

    def op(x: Tensor, w: Tensor) -> Tensor:
        return ops.LigerFusedLinearKLDivFunction.apply(x, w, target, labels, reduction, IGNORED, temperature).to(dtype)

    def reference(x: Tensor, w: Tensor) -> Tensor:
        log_q = (x.double() @ w.double().T / temperature).log_softmax(-1)  # near the target, the terms cancel
        return reduced(target * (target.double().log() - log_q), labels, reduction)

    agree_with_gradients(op, reference, x, w)


@variants(bf16=BF16, forward_kl={"beta": 0.0}, reverse_kl={"beta": 1.0}, several_blocks={"classes": 70_001})
def jensen_shannon(dtype: torch.dtype = F32, beta: float = 0.3, classes: int = 100) -> None:
    labels, teacher = labels_with_gaps(classes, ROWS), normal(ROWS, classes, dtype=dtype).log_softmax(-1)
    agree_with_gradients(
        lambda x: ops.LigerJSDFunction.apply(x, teacher, labels, beta),
        lambda x: reduced(jensen_shannon_terms(x, teacher.float(), beta), labels, "batchmean"),
        normal(ROWS, classes, dtype=dtype).log_softmax(-1),
    )


@variants(
    bf16=BF16,
    forward_kl={"beta": 0.0},
    reverse_kl={"beta": 1.0},
    warm={"temperature": 2.0},
    several_blocks={"classes": 5003},
)
def linear_jensen_shannon(
    dtype: torch.dtype = F32, beta: float = 0.3, temperature: float = 1.0, classes: int = 100
) -> None:
    labels = labels_with_gaps(classes, ROWS)
    teacher = normal(ROWS, 20, dtype=dtype), normal(classes, 20, dtype=dtype, scale=0.3)

    def log_shares(x: Tensor, w: Tensor) -> Tensor:
        return (x.float() @ w.float().T / temperature).log_softmax(-1)

    agree_with_gradients(
        lambda x, w: ops.LigerFusedLinearJSDFunction.apply(x, w, *teacher, labels, beta, IGNORED, temperature),
        lambda x, w: reduced(jensen_shannon_terms(log_shares(x, w), log_shares(*teacher), beta), labels, "batchmean"),
        normal(ROWS, 24, dtype=dtype),
        normal(classes, 24, dtype=dtype, scale=0.3),
    )


@variants(fp16={**FP16, **SUM}, mean=MEAN, by_element=NONE, several_blocks={"classes": 20_003})
def total_variation(dtype: torch.dtype = F32, reduction: str = "batchmean", classes: int = 100) -> None:
    labels, q = labels_with_gaps(classes, ROWS), normal(ROWS, classes, dtype=dtype).softmax(-1)
    agree_with_gradients(
        lambda p: ops.LigerTVDLossFunction.apply(p, q, labels, reduction),
        lambda p: reduced((p - q).abs() / 2, labels, reduction),
        normal(ROWS, classes, dtype=dtype).softmax(-1),
    )
