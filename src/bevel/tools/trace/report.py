"""The HTML report: one file that holds its own style, script and data, and fetches nothing.

All that comes from the user travels as JSON, which the page's script puts in place as text.
"""

from __future__ import annotations

import json
import traceback
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bevel.errors import BevelError, Location, call_chain
from bevel.ir.diff import Listing
from bevel.runtime.files import write_output
from bevel.runtime.insight import Cells, Note, Panel, Picture
from bevel.tools.trace.kernel_trace import Failure, Trace

FORMAT_VERSION = 1


class Report:
    def __init__(self, path: Path, first_page: str | None = None) -> None:
        self.path, self.first_page, self._kernels = path.absolute(), first_page, dict[Trace, str]()
        if not self.path.parent.is_dir() or self.path.is_dir():
            reason = "it is a directory" if self.path.is_dir() else "its directory does not exist"
            raise BevelError("bad-file", f"cannot write `{path}`: {reason}")

    def add(self, trace: Trace) -> None:
        """Adding a trace again brings it up to date."""
        self._kernels[trace] = json.dumps({**_Encoder(trace).kernel(), "first": self.first_page}, separators=(",", ":"))

    def write(self) -> None:
        data = f'{{"version":{FORMAT_VERSION},"kernels":[{",".join(self._kernels.values())}]}}'
        assets = resources.files(__package__) / "page"
        page, style, drawing, script = (
            (assets / name).read_text("utf-8") for name in ("page.html", "page.css", "pictures.js", "page.js")
        )
        page = page.replace("/*style*/", style).replace("/*script*/", drawing + script)
        # With no `<` in it, nothing in the data can end its element.
        page = page.replace("/*version*/", bevel.__version__).replace("/*data*/", data.replace("<", "\\u003c"))
        write_output(self.path, page)


class _Encoder:
    """Source lines and lines of IR are numbered, and each is stored once."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.source = trace, trace.annotated()
        places = [line[:2] for lines in self.source.functions for line in lines]
        self.places = {place: number for number, place in enumerate(places)}
        self.lines: dict[tuple[str, tuple[int, ...]], int] = {}

    def origins(self, loc: Location | None) -> tuple[int, ...]:
        return tuple(self.places[place[:2]] for place in call_chain(loc) if place[:2] in self.places)

    def listing(self, listing: Listing) -> list[int]:
        return [self.lines.setdefault((text, self.origins(loc)), len(self.lines)) for text, loc in listing.lines]

    def kernel(self) -> dict[str, Any]:
        trace = self.trace
        emitted, fault = trace.emitted(), trace.wrong and trace.wrong.fault
        source = [
            {"head": None if k else line.place, "number": line.number, "text": line.text, "notes": _notes(line.notes)}
            for lines in self.source.functions
            for k, line in enumerate(lines)
        ]
        return {
            "name": trace.name,
            "target": trace.target.name,
            "launch": trace.launch,
            "notes": _notes(self.source.general),
            "source": source,
            "input": self.listing(trace.first_listing),
            "passes": self.passes(),
            "lines": list(self.lines),
            "emitted": emitted,
            "pictures": list(map(self.picture, trace.pictures)),
            "failure": trace.failure and _failure(trace.failure),
            "fault": fault and {"stage": fault.stage, "text": str(trace.fault())},
            "verified": trace.verified(),
        }

    def passes(self) -> list[dict[str, Any]]:
        trace, failed = self.trace, self.trace.failure and self.trace.failure.step
        summaries = {step.name: step.summary for step in (*trace.target.pipeline, *trace.target.explicit_pipeline)}
        passes = [
            {
                "name": record.name,
                "group": record.group,
                "summary": summaries.get(record.name, ""),
                "milliseconds": round(1000 * record.seconds, 1),
                "changed": record.changed,
                "insertions": diff.insertions,
                "deletions": diff.deletions,
                "listing": self.listing(diff.after),
                "rows": diff.rows,
                "agreed": trace.agreed(stage),
                "failed": stage >= trace.sound,
            }
            for stage, (record, diff) in enumerate(zip(trace.records, trace.diffs))
        ]
        if failed and trace.sound == len(passes):  # it raised, so it left no IR
            passes.append({"name": failed.name, "group": failed.group, "summary": failed.summary, "failed": True})
        return passes

    def picture(self, picture: Picture) -> dict[str, Any]:
        fields = picture._asdict()
        if isinstance(picture, Cells):
            return {**fields, "loc": self.origins(picture.loc), "panels": list(map(_panel, picture.panels))}
        return {**fields, "bars": [{**bar._asdict(), "loc": self.origins(bar.loc)} for bar in picture.bars]}


def _notes(notes: Sequence[Note]) -> list[dict[str, Any]]:
    return [{"topic": note.topic, "text": note.text, "slow": note.is_slow} for note in notes]


def _panel(panel: Panel) -> dict[str, Any]:
    cells = panel.cells.ravel().astype(np.int64)
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    runs = np.stack([cells[starts], np.diff(starts, append=len(cells))], axis=1)
    labels = None if panel.labels is None else list(map(str, panel.labels.ravel()))
    return {"title": panel.title, "shape": panel.cells.shape, "runs": runs.tolist(), "labels": labels}


def _failure(failure: Failure) -> dict[str, str]:
    error = failure.error
    cause = error.__cause__ if isinstance(error, BevelError) else error
    text = str(error) if isinstance(error, BevelError) else repr(error)
    return {"text": text, "traceback": "".join(traceback.format_exception(cause)) if cause else ""}
