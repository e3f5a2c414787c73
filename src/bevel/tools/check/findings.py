"""A finding, and how it reads in a terminal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from bevel.errors import Location, call_chain, counted, excerpt, printable
from bevel.tools.check.ignores import is_ignored


class Rule(NamedTuple):
    severity: str
    summary: str
    consequence: str
    hint: str


KINDS = {
    "out-of-bounds": Rule(
        "error",
        "An access falls outside its argument's view.",
        "On a GPU it reads or overwrites another tensor, or stops the process.",
        "mask these lanes off, or if this is on purpose, add `# bevel: ignore[out-of-bounds]`",
    ),
    "undefined-lane": Rule(
        "error",
        "An undefined lane reaches a store, an address, a mask or a branch.",
        "A masked load with no `other` may give anything in its dead lanes, even a NaN.",
        "give the load an `other`, or drop its dead lanes with `where` before they are used",
    ),
    "offset-overflow": Rule(
        "error",
        "Integer arithmetic that feeds an address wraps.",
        "The access goes to another element than the one meant.",
        "convert an operand to int64 before the arithmetic",
    ),
    "race": Rule(
        "error",
        "Two accesses touch one address, one of them writes, and nothing orders them.",
        "The result depends on the order in which a GPU happens to run them.",
        "give each writer its own elements, or use an atomic",
    ),
    "unwritten-memory": Rule(
        "error",
        "Memory that nothing has written is used.",
        "It holds whatever was there before, which in a test is often zeros or an earlier right answer.",
        "write every element that is used, or allocate with `torch.zeros`",
    ),
    "false-hint": Rule(
        "error",
        "A hint to the compiler is false in this launch.",
        "A compiler that believes it may widen an access or drop a test, and so touch the wrong elements.",
        "remove the hint, or give it only for sizes at which it holds",
    ),
    "bad-launch": Rule(
        "error",
        "A GPU would refuse the launch.",
        "Bevel runs it, but on a GPU the program would stop with an error.",
        "change the launch, or name the cards that matter with `--gpu`",
    ),
    "tuning-side-effect": Rule(
        "error",
        "An autotuner's timing runs change the result.",
        "The kernel runs many times on the caller's tensors before the launch that was asked for.",
        "name the argument in the autotuner's `restore_value`, or in `reset_to_zero` if it starts as zeros",
    ),
    "division-by-zero": Rule(
        "error",
        "An integer is divided by zero, and the result is used.",
        "Nothing traps, and the quotient and the remainder differ from one device to another.",
        "give the divisor a floor of 1, or drop these lanes before they are used",
    ),
    "wrong-padding": Rule(
        "warning",
        "Padding changes a reduction or makes a NaN, and that is stored.",
        "The result is wrong at sizes that the block does not divide.",
        "pad with the reduction's identity, or reset the dead lanes with `where` just before it",
    ),
    "missing-barrier": Rule(
        "warning",
        "Lanes of one program meet in global memory with no barrier between.",
        "Bevel keeps a program's accesses in order. Under other compilers one warp may run ahead of another.",
        "put `tl.debug_barrier()` or `T.sync_threads()` between the two",
    ),
    "non-finite": Rule(
        "warning",
        "An op makes a NaN or an infinity from finite numbers, and that is stored.",
        "It spreads to whatever is computed from it, and a product with zero does not remove it.",
        "bound the operands first, or select with `where` instead of multiplying by a mask",
    ),
    "ignored-strides": Rule(
        "warning",
        "A tensor that is not contiguous is indexed as if it were.",
        "Each access is inside the tensor, but is paired with the wrong element of another.",
        "pass the tensor's strides and index by them, or call `.contiguous()` before the launch",
    ),
}


class Related(NamedTuple):
    location: Location
    message: str


@dataclass
class Finding:
    """One kind of fault at one place. `notes` describe its first occurrence, and `count` is of elements."""

    kind: str
    location: Location
    kernel: str
    message: str
    hint: str = ""  # by default, that of its kind
    notes: list[str] = field(default_factory=list)
    related: list[Related] = field(default_factory=list)
    count: int = 0

    def __post_init__(self) -> None:
        self.hint = self.hint or KINDS[self.kind].hint

    @property
    def severity(self) -> str:
        return KINDS[self.kind].severity if self.kind in KINDS else "error"

    @property
    def is_ignored(self) -> bool:
        return any(is_ignored(self.kind, x) for x in (self.location, *(other.location for other in self.related)))

    def __str__(self) -> str:
        places = [self.location, *(other.location for other in self.related)]
        gutter = " " * max(len(str(place.line)) for place in places)
        lines = [f"{self.severity}[{self.kind}]: {self.message}", *excerpt(self.location, gutter)]
        callers = (f"called from {caller}" for caller in call_chain(self.location.caller))
        notes = [*self.notes, *[f"{counted(self.count, 'lane')} in all"] * bool(self.count), *callers]
        lines += [f"{gutter} = note: {note}" for note in notes]
        for other in self.related:
            lines += [f"note: {other.message}", *excerpt(other.location, gutter)]
        return "\n".join(map(printable, [*lines, f"{gutter} = help: {self.hint}"]))


@dataclass
class Tally:
    """What was found, what was looked at, and what was not. Findings keep the order in which they were first met."""

    by_place: dict[tuple[object, ...], Finding] = field(default_factory=dict)
    launches: int = 0
    trials: int = 0  # launches of an autotuner's configs, beside those that the program asked for
    kernels: set[tuple[str, Location | None]] = field(default_factory=set)
    processes: set[int] = field(default_factory=set)
    gaps: dict[str, set[str]] = field(default_factory=dict)  # what was not checked, and in which kernels

    @classmethod
    def of(cls, *findings: Finding) -> Tally:
        tally = cls()
        for finding in findings:
            tally.record(finding)
        return tally

    def record(self, finding: Finding) -> None:
        known = self.by_place.setdefault((finding.kind, *finding.location[:3]), finding)
        if known is not finding:
            known.count += finding.count
            places = {other.location[:3] for other in known.related}
            known.related += [other for other in finding.related if other.location[:3] not in places]

    def skip(self, what: str, *kernels: str) -> None:
        self.gaps.setdefault(what, set()).update(kernels)

    def add(self, other: Tally) -> None:
        for finding in other.by_place.values():
            self.record(finding)
        for what, kernels in other.gaps.items():
            self.skip(what, *kernels)
        self.launches, self.trials = self.launches + other.launches, self.trials + other.trials
        self.kernels |= other.kernels
        self.processes |= other.processes

    def summary(self) -> list[str]:
        errors = sum(finding.severity == "error" for finding in self.by_place.values())
        line = f"bevel check: {counted(errors, 'error')}, {counted(len(self.by_place) - errors, 'warning')}"
        line += f" in {counted(self.launches, 'launch', 'launches')} of {counted(len(self.kernels), 'kernel')}"
        line += f", and {counted(self.trials, 'trial')} of autotune configs" * bool(self.trials)
        line += f", in {len(self.processes):,} processes" * (len(self.processes) > 1)
        gaps = (f"  not checked: {what}{_listed(sorted(kernels))}" for what, kernels in self.gaps.items())
        return [line, *map(printable, gaps)]


def _listed(names: list[str], most: int = 5) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return f", in {shown}" * bool(names) + f" and {len(names) - most:,} more" * (len(names) > most)
