"""`bad-launch`: what a GPU, or stock Triton on it, would refuse."""

from __future__ import annotations

import itertools
import linecache
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bevel.analysis.footprints import Footprints
from bevel.driver.launch import Attempt
from bevel.errors import Location, calling_line
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op
from bevel.runtime.cards import Card
from bevel.runtime.tensors import is_torch_tensor
from bevel.tools.check import wording
from bevel.tools.check.findings import Finding, Related

if TYPE_CHECKING:
    from bevel.frontends.triton.stock import Answer, Depth

_MAX_THREADS, _MAX_LATER_AXIS = 1024, 65_535
_SMALL_DOT = 32  # no card refuses extents from here on
_FIRST_WITH_TMA = 90


class Cards(NamedTuple):
    """Those that were asked for get the whole of Triton's compiler, and the default only what may refuse a launch."""

    cards: Sequence[Card]
    were_named: bool


class Candidate(NamedTuple):
    """A launch, and the options of one of the configs that give it."""

    attempt: Attempt
    config: Mapping[str, Any]


def _finding(kernel: Kernel, message: str, hint: str, at: Sequence[Op], notes: Sequence[str] = ()) -> Finding:
    places = dict.fromkeys(wording.users_place(op.loc or kernel.loc) for op in at)
    related = [Related(wording.users_place(kernel.loc), "this is the kernel")]
    related += [Related(place, "it concerns this line") for place in places]
    launch = calling_line("torch") or Location("<unknown>", 0)
    return Finding("bad-launch", launch, kernel.name, message, hint, list(notes), related)


def _ops(kernel: Kernel, *kinds: object) -> list[Op]:
    return [op for op in kernel.body.walk() if op.kind in kinds]


def misplaced_arguments(attempt: Attempt, kernel: Kernel) -> Iterator[Finding]:
    marks = sys.modules.get("bevel.tools.standins.marks")
    tensors = {k: x for k, x in enumerate(attempt.args) if is_torch_tensor(x) and x.numel()}
    if marks is None or not any(map(marks.is_marked, tensors.values())):
        return
    for k in (k for k, tensor in tensors.items() if marks.is_surely_on_host(tensor)):
        footprints, accesses = Footprints(kernel), _ops(kernel, *ops.ACCESSES, ops.COPY_IN, ops.COPY_OUT)
        uses = [op for op in accesses if kernel.params[k] in footprints.roots(ops.pointer_of(op))]
        message = f"`{attempt.names[k]}` is on the host, and other arguments are on the device"
        yield _finding(kernel, message, "make it with `device=`, or move it there before the launch", uses)


def past_limits(attempt: Attempt, kernel: Kernel) -> Iterator[Finding]:
    for axis in (axis for axis in (1, 2) if attempt.grid[axis] > _MAX_LATER_AXIS):
        message = f"axis {axis} of the grid has {attempt.grid[axis]:,} programs, and a GPU takes {_MAX_LATER_AXIS:,}"
        ids = [op for op in _ops(kernel, ops.PROGRAM_ID) if op.attrs["axis"] == axis]
        yield _finding(kernel, message, "put the long axis first", ids)
    if attempt.source.origin is None and (threads := kernel.attrs.get("threads", 0)) > _MAX_THREADS:
        yield _finding(kernel, f"a block has {threads:,} threads, and a GPU takes {_MAX_THREADS:,}", "use fewer", [])


def _tile_bytes(kernel: Kernel) -> list[int]:
    return [x.type.elements * x.dtype.size for op in kernel.body.walk() for x in op.results if not x.dtype.is_pointer]


def _may_be_refused(kernel: Kernel) -> bool:
    """By NVIDIA's front end, though Bevel's took it."""
    has_fp8 = any(x.dtype.is_float and x.dtype.bits == 8 for op in kernel.body.walk() for x in op.results)
    return has_fp8 or any(min(*op.lhs.shape[-2:], op.rhs.shape[-1]) < _SMALL_DOT for op in _ops(kernel, ops.DOT))


def _may_overflow(candidate: Candidate, card: Card) -> bool:
    """At most, each stage holds every tile that is loaded for a matmul, beside the operands and one conversion."""
    kernel = candidate.attempt.source.kernel
    stages = [op.attrs["stages"] for op in _ops(kernel, ops.FOR) if "stages" in op.attrs]
    dots = _ops(kernel, ops.DOT)
    stages += [candidate.config.get("num_stages", kernel.attrs["stages"])] * bool(dots)
    staged, operands = [op.result for op in _ops(kernel, ops.LOAD)], [x for op in dots for x in op.factors]
    total = sum(x.type.elements * x.dtype.size for x in staged * max([0, *stages]) + operands)
    return bool(total + max([0, *_tile_bytes(kernel)]) > card.shared_bytes())


def _answer(candidate: Candidate, card: Card, depth: Depth) -> Answer:
    from bevel.frontends.triton import stock

    origin: Any = candidate.attempt.source.origin
    answer = stock.answer(origin, card, depth, candidate.config)
    if (threads := 32 * candidate.config.get("num_warps", origin.metadata.num_warps)) > _MAX_THREADS:
        return stock.Answer(f"a block has {threads:,} threads, and a GPU takes {_MAX_THREADS:,}", True)
    if answer.shared > card.shared_bytes():
        refusal = f"it needs {answer.shared:,} bytes of shared memory, and the card has {card.shared_bytes():,}"
        return answer._replace(refusal=refusal, is_skipped_by_tuners=True)
    return answer


def _size(candidate: Candidate) -> tuple[int, ...]:
    kernel = candidate.attempt.source.kernel
    loaded = sum(math.prod(op.shape) for op in _ops(kernel, ops.LOAD))
    return loaded * candidate.config.get("num_stages", 1), candidate.config.get("num_warps", 0)


def _refusals(candidates: Sequence[Candidate], card: Card, is_thorough: bool) -> Iterator[tuple[Candidate, Answer]]:
    """An autotuner stops at a config that does not compile. It passes over those that do not fit, if any does."""
    for _, alike in itertools.groupby(candidates, lambda candidate: id(candidate.attempt)):
        for number, candidate in enumerate(alike):
            is_suspect = number == 0 and _may_be_refused(candidate.attempt.source.kernel)
            answer = _answer(candidate, card, "front end" if is_suspect else "options")
            if answer.refusal and not answer.is_skipped_by_tuners:
                yield candidate, answer
                return
    failures = []
    for candidate in sorted(candidates, key=_size):
        depth: Depth = "binary" if is_thorough else "shared memory" if _may_overflow(candidate, card) else "options"
        failures.append((candidate, _answer(candidate, card, depth)))
        if not failures[-1][1].refusal:
            return
    yield from failures[:1]


def by_triton(candidates: Sequence[Candidate], cards: Cards) -> Iterator[Finding]:
    from bevel.frontends.triton import internals

    for card in cards.cards:
        for (attempt, config), answer in _refusals(candidates, card, cards.were_named):
            kernel, is_every = attempt.source.kernel, answer.is_skipped_by_tuners and len(candidates) > 1
            at = _ops(kernel, ops.DOT) if answer.shared else []
            if answer.line:
                at = [op for op in kernel.body.walk() if _text_at(op.loc or kernel.loc) == answer.line]
            notes = [f"no config fits; the least is {dict(config)}" if is_every else f"with the config {dict(config)}"]
            hint = "use smaller tiles or fewer stages, or name the cards that matter with `--gpu`" * bool(answer.shared)
            message = f"on {card}, Triton would refuse this launch: {answer.refusal}"
            yield _finding(kernel, message, hint, at, notes * bool(config))
        source = candidates[0].attempt.source
        needs_memory = card.capability >= _FIRST_WITH_TMA and "tt.make_tensor_descriptor" in source.text
        if needs_memory and not internals.has_allocator():
            message = f"on {card}, a kernel that makes a descriptor needs memory for it"
            yield _finding(source.kernel, message, "call `triton.set_allocator` before the launch", [])


def _text_at(loc: Location | None) -> str:
    place = wording.users_place(loc)
    return linecache.getline(place.file, place.line).strip()
