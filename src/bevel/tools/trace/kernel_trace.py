"""Everything that is known of one variant of one kernel: its passes, its code, and what can be said of its lines."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bevel.errors import PLEASE_REPORT, BevelError, counted
from bevel.ir.diff import Diff, Listing
from bevel.ir.nodes import Kernel
from bevel.passes.runner import Options, Pass, PassRecord, Retry, lower
from bevel.runtime.insight import Insight, Lowering, Note, Picture
from bevel.runtime.program import Target
from bevel.tools.trace.annotated import Annotated
from bevel.tools.trace.lanes import Census
from bevel.tools.trace.mask_parts import mask_notes
from bevel.tools.trace.removals import removal_notes
from bevel.tools.trace.replay import Replay
from bevel.tools.trace.verify import Verdict


class Failure(NamedTuple):
    step: Pass | None  # None if it was the emitter, or the launch
    error: Exception


class Trace:
    def __init__(self, first: Kernel, target: Target, options: Options, steps: Sequence[Pass] | None = None) -> None:
        self.name, self.target, self.is_whole = first.name, target, steps is None
        self.records: list[PassRecord] = []
        self.failure: Failure | None = None
        self.sound = 0  # how many records hold IR that is well formed
        self.notes: list[Note] = []
        self.pictures: list[Picture] = []
        self.verdicts: list[Verdict] = []
        self.launch = ""
        self._lower(first, target.pipeline_for(first) if steps is None else steps, options)

    def _lower(self, first: Kernel, steps: Sequence[Pass], options: Options) -> None:
        kernel = first
        for step in steps:
            try:
                kernel = lower(kernel, [step], options, self.records.append)
            except BevelError as error:
                if isinstance(error, Retry) and (thriftier := error.applied_to(first)):
                    self.records, self.sound = [], 0
                    return self._lower(thriftier, steps, options)
                self.failure = Failure(step, error)
                break
            self.sound = len(self.records)
        self.lowering, self.last = Lowering(first, self.records[: self.sound], options), kernel

    @functools.cached_property
    def diffs(self) -> list[Diff]:
        diffs: list[Diff] = []
        for record in self.records:
            diffs.append(Diff(diffs[-1].after if diffs else self.first_listing, record.after))
        return diffs

    @functools.cached_property
    def first_listing(self) -> Listing:
        return Listing(self.lowering.first)

    def emitted(self) -> str | None:
        if self.target.emit is None or not self.is_whole or self.sound < len(self.records):
            return None
        if self.failure and self.failure.step:
            return None
        try:
            return self.target.emit(self.last, "source", self.lowering.options)
        except Exception as error:
            self.failure = self.failure or Failure(None, error)
            return None

    def explain(
        self, replay: Replay | None = None, grid: tuple[int, int, int] | None = None, args: Sequence[Any] = ()
    ) -> None:
        lowering = Lowering(self.lowering.first, self.lowering.records, self.lowering.options, grid, args)
        found = [*_mask_insights(lowering, replay), *removal_notes(lowering)]
        found += self.target.describe(lowering) if self.target.describe else ()
        self.notes = [x for x in found if isinstance(x, Note)]
        self.pictures = [x for x in found if not isinstance(x, Note)]

    def annotated(self) -> Annotated:
        return Annotated(self.lowering.first, self.notes)

    @property
    def wrong(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if verdict.fault), None)

    def stage_name(self, stage: int) -> str:
        return f"the pass `{self.records[stage].name}`" if stage < len(self.records) else "the compiled code"

    def fault(self) -> BevelError | None:
        if self.wrong is None or (fault := self.wrong.fault) is None:
            return None
        hint = PLEASE_REPORT
        if fault.unchecked:
            names = ", ".join(f"`{self.records[stage].name}`" for stage in fault.unchecked)
            hint = f"the cause may be earlier: the IR after {names} is too long to interpret"
        elif fault.stage == len(self.records):
            hint = "no pass does, so programs race, the kernel uses an unspecified value, or Bevel's emitter is wrong"
        message = f"{self.stage_name(fault.stage)} changes the result of `{self.name}`: {fault.what}"
        return BevelError("changed-result", message, fault.loc, hint)

    def agreed(self, stage: int) -> int:
        return sum(verdict.agreed.get(stage, 0) for verdict in self.verdicts)

    def verified(self) -> str | None:
        """What was checked, if nothing was wrong."""
        checked = [verdict for verdict in self.verdicts if not verdict.excuse]
        if not checked or self.wrong:
            return f"not verified: {self.verdicts[0].excuse}" if self.verdicts and not self.wrong else None
        changing = [stage for stage, record in enumerate(self.lowering.records) if record.changed]
        if not changing:
            return "not verified: no pass changed the IR"
        counts = [self.agreed(stage) for stage in (*changing, len(self.records))]
        done, total = [count for count in counts[:-1] if count], sum(verdict.programs for verdict in checked)
        if not any(counts):
            return "not verified: a program takes too long to interpret"
        least, most = min(filter(None, counts)), max(counts)
        programs = f"{least:,} to " * (least < most) + f"{most:,} of {counted(total, 'program')}"
        text = f"verified: the same result after {len(done)} of the {len(changing)} passes that changed the IR"
        text += ", and from the compiled code" * bool(counts[-1]) + f", on {programs}"
        text += f" of {len(checked)} launches" * (len(checked) > 1)
        return text + "; the others leave IR that is too long to interpret, or that has atomics" * (
            len(done) < len(changing)
        )


def _mask_insights(lowering: Lowering, replay: Replay | None) -> Iterator[Insight]:
    notes = list(mask_notes(lowering))
    yield from (note for _, note in notes)
    if replay is None:
        return
    census, parts = Census(replay, lowering), {site: note.text for site, note in notes if note.topic == "mask"}
    if summary := census.summary():
        yield summary
    for site in parts:
        if share := census.share(site):
            yield Note(site.loc, "live lanes", share, subject=site.phrase)
    for site, picture in census.pictures():
        yield picture._replace(caption=parts.get(site, ""))
