"""The user's source of a kernel, with the notes on each of its lines."""

from __future__ import annotations

import ast
import linecache
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bevel.analysis.source_terms import syntax_of
from bevel.errors import Location, call_chain
from bevel.ir.nodes import Kernel
from bevel.runtime.insight import Note

_TOPICS = ("mask", "live lanes", "removed")  # a target's own come after these


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str
    notes: Sequence[Note]

    @property
    def place(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.number}"


class Annotated:
    """`functions` holds the lines of each function that the kernel came from, its own first."""

    def __init__(self, kernel: Kernel, notes: Sequence[Note]) -> None:
        by_line = defaultdict(list)
        for note in dict.fromkeys(notes):
            by_line[note.loc and note.loc[:2]].append(note)
        self.general = by_line[None]
        locs = [kernel.loc, *(op.loc for op in kernel.body.walk()), *(note.loc for note in notes)]
        self.functions = [
            [SourceLine(file, n, text, _merged(by_line[file, n])) for n, text in _lines(file, start, end).items()]
            for file, start, end in _spans([place for loc in dict.fromkeys(locs) for place in call_chain(loc)])
        ]


def _lines(file: str, start: int, end: int) -> dict[int, str]:
    """By number. A docstring of several lines is cut to its first."""
    lines = {n: linecache.getline(file, n).rstrip().expandtabs(4) for n in range(start, end + 1)}
    for node in syntax_of(file):
        if isinstance(node, ast.FunctionDef) and start <= node.lineno <= end and (text := ast.get_docstring(node)):
            first, last = node.body[0].lineno, node.body[0].end_lineno or 0
            if node.lineno < first < last and all(x.lineno > last for x in node.body[1:]):
                indent = len(lines[first]) - len(lines[first].lstrip())
                lines = {n: line for n, line in lines.items() if not first < n <= last}
                summary, *rest = text.strip().splitlines() or [""]
                lines[first] = " " * indent + f'"""{summary}{" ..." * bool(rest)}"""'
    return lines


def _spans(places: Sequence[Location]) -> list[tuple[str, int, int]]:
    spans: list[tuple[str, int, int]] = []
    for file, line, *_ in places:
        if not any(file == other and start <= line <= end for other, start, end in spans):
            start, end = _function_at(file, line)
            spans = [x for x in spans if not (x[0] == file and start <= x[1] <= end)] + [(file, start, end)]
    return spans


def _function_at(file: str, line: int) -> tuple[int, int]:
    for node in reversed(syntax_of(file)):
        if isinstance(node, ast.FunctionDef):
            start, end = min([node.lineno, *(x.lineno for x in node.decorator_list)]), node.end_lineno or node.lineno
            if start <= line <= end:
                return start, end
    return line, line


def _merged(notes: Sequence[Note]) -> list[Note]:
    """One note for each thing that is said of a line. It names its ops, unless the note before has named them all."""
    groups: dict[tuple[str, str], list[Note]] = defaultdict(list)
    for note in sorted(notes, key=lambda note: (*_TOPICS, note.topic).index(note.topic)):
        groups[note.topic, note.text].append(note)
    everything, merged = {(note.loc, note.subject) for note in notes if note.subject}, list[Note]()
    for group in groups.values():
        subjects = ", ".join(dict.fromkeys(_subject(note, notes) for note in group if note.subject))
        is_of_all = {(note.loc, note.subject) for note in group} == everything
        is_plain = not subjects or (is_of_all and group[0].topic != "removed" and bool(merged))
        merged.append(group[0]._replace(text=group[0].text if is_plain else f"{subjects}: {group[0].text}"))
    return merged


def _subject(note: Note, others: Sequence[Note]) -> str:
    """Ops that are called the same are told apart by their columns, or by their function's callers."""
    namesakes = {other.loc for other in others if other.subject == note.subject and other.loc}
    if note.loc is None:
        return note.subject
    column = f" at column {note.loc.column}" * (len({loc.column for loc in namesakes}) > 1)
    is_called_twice = len({loc.caller for loc in namesakes}) > 1
    caller = f" (called from line {note.loc.caller.line})" if note.loc.caller and is_called_twice else ""
    return note.subject + column + caller
