"""What a suite is made of: cases, and the comparisons that they make."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

# The root-mean-square error allowed, as a share of the reference's own root mean square.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_WORST_ELEMENT = 25  # times the tolerance: one wrong element must not hide in an average


class Case(NamedTuple):
    run: Callable[[], object]
    is_sample: bool  # small enough for the emulator and the simulator


class Wrong(AssertionError):
    """The op returned, and its result is not the reference's."""


CASES: dict[str, Case] = {}


def case(name: str | None = None, *, sample: bool = False) -> Callable[[Callable[[], object]], Callable[[], object]]:
    def register(run: Callable[[], object]) -> Callable[[], object]:
        assert (name or run.__name__) not in CASES
        CASES[name or run.__name__] = Case(run, sample)
        return run

    return register


def variants(*, sample: str | None = None, **options: dict[str, Any]) -> Callable[[Callable[..., object]], None]:
    """A case with the function's defaults, called `plain`, and one for each set of options. `sample` names one."""

    def register(run: Callable[..., object]) -> None:
        named = {"plain": {}, **options}
        assert sample is None or sample in named
        for name, keywords in named.items():
            case(f"{run.__name__}-{name}", sample=name == sample)(partial(run, **keywords))

    return register


def normal(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(dtype).to("cuda")


def agree(found: Any, expected: Any, tolerance: float | None = None, what: str = "result") -> None:
    """Compare tensors, or sequences of them. Integers, NaN and infinities must match exactly."""
    if isinstance(expected, Sequence):
        if len(found) != len(expected):
            raise Wrong(f"{what}: {len(found)} values, not {len(expected)}")
        for index, pair in enumerate(zip(found, expected)):
            agree(*pair, tolerance, f"{what} {index}")
        return
    if found is None or found.shape != expected.shape:
        raise Wrong(f"{what}: the shape is {getattr(found, 'shape', None)}, not {expected.shape}")
    found, expected = found.detach().cpu(), expected.detach().cpu()
    if not expected.is_floating_point():
        if not torch.equal(found.to(expected.dtype), expected):
            raise Wrong(f"{what}: {int((found != expected).sum())} of {expected.numel()} elements differ")
        return
    tolerance = TOLERANCES[found.dtype] if tolerance is None else tolerance
    found, expected = found.double(), expected.double()
    finite = expected.isfinite()
    if not torch.allclose(found[~finite], expected[~finite], equal_nan=True) or not found[finite].isfinite().all():
        raise Wrong(f"{what}: NaN or infinities differ")
    errors, expected = (found - expected)[finite].abs(), expected[finite]
    if not errors.any():
        return
    size = expected.square().mean().sqrt()
    typical, worst = errors.square().mean().sqrt() / size, (errors / (size + expected.abs())).max()
    if typical > tolerance or worst > _WORST_ELEMENT * tolerance:
        raise Wrong(f"{what}: relative error {typical:.1e}, and {worst:.1e} at worst, against {tolerance:.0e}")


def agree_with_gradients(
    op: Callable[..., Any], reference: Callable[..., Any], *inputs: Any, tolerance: float | None = None
) -> None:
    """Compare results, and the gradient of every floating-point input. The reference gets float32 or wider."""
    ours = [_leaf(x, None) for x in inputs]
    theirs = [_leaf(x, torch.float32) for x in inputs]
    # The op gets copies, since many write over their inputs and over the gradients that they are given.
    found = _as_list(op(*[x.clone() if _is_float(x) else x for x in ours]))
    expected = _as_list(reference(*theirs))
    agree(found, expected, tolerance)
    pairs = [pair for pair in zip(found, expected) if pair[0].requires_grad]
    weights = [normal(*x.shape, dtype=x.dtype) for x, _ in pairs]
    torch.autograd.backward([x for _, x in pairs], [w.to(x.dtype) for w, (_, x) in zip(weights, pairs)])
    torch.autograd.backward([x for x, _ in pairs], [w.clone() for w in weights])
    for index, (x, y) in enumerate(zip(ours, theirs)):
        if _is_float(y) and y.grad is not None:
            agree(x.grad, y.grad, tolerance, f"gradient of input {index}")


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _leaf(x: Any, at_least: torch.dtype | None) -> Any:
    if not _is_float(x):
        return x
    return x.detach().to(torch.promote_types(x.dtype, at_least or x.dtype), copy=True).requires_grad_()


def _as_list(results: Any) -> list[torch.Tensor]:
    return [x for x in results if x is not None] if isinstance(results, Sequence) else [results]
