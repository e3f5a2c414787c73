"""Run-time branches and loops. Each traces its body on a copy of the state, and merges what has changed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.tracer.merging import (
    UNDEFINED,
    Cells,
    Traced,
    filled,
    hole_for,
    holes,
    joined,
    parts,
    with_cells,
)
from bevel.frontends.pypto.tracer.scalars import Scalar, choose, is_number, scalar
from bevel.frontends.pypto.tracer.tracing import Key, State, Trace
from bevel.ir import ops
from bevel.ir.nodes import Const, Region, Value
from bevel.ir.types import Type

Action = Callable[[], object]


@contextlib.contextmanager
def nested(trace: Trace, is_probing: bool = False) -> Iterator[None]:
    was_probing, fresh = trace.is_probing, trace.fresh
    trace.depth, trace.is_probing, trace.fresh = trace.depth + 1, was_probing or is_probing, {}
    try:
        yield
    finally:
        trace.depth, trace.is_probing, trace.fresh = trace.depth - 1, was_probing, fresh


def held(state: State, key: Key) -> Any:
    """A key that is a number or a value, and no name, is that of a count, which starts at 0."""
    return state.get(key, 0 if isinstance(key[1], int | Value) else UNDEFINED)


def _changed(before: State, after: State) -> list[Key]:
    return [key for key, x in after.items() if before.get(key, UNDEFINED) is not x]


def _parts(forms: State, state: State) -> list[Value]:
    return [part for key, form in forms.items() for part in parts(form, held(state, key))]


def give_name(x: object, name: str) -> None:
    """A number or a register keeps the first name that it is given."""
    value = x.value if isinstance(x, Scalar) else vars(x).get("value") if isinstance(x, Traced) else None
    if isinstance(value, Value) and not isinstance(value, Const):
        value.name = value.name or name


def _filled(forms: State, values: Sequence[Value]) -> State:
    each = iter(values)
    state = {key: filled(form, each) for key, form in forms.items()}
    for (_, name), x in state.items():
        if isinstance(name, str) and name.isidentifier():
            give_name(x, name)
    return state


def _yielding(trace: Trace, region: Region, forms: State, state: State) -> Region:
    last = trace.b.region([], lambda: _parts(forms, state))
    return Region(region.params, [*region.ops, *last.ops], last.yields)


def branch(trace: Trace, condition: object, then: Action, otherwise: Action = lambda: None) -> None:
    if not isinstance(condition, Scalar):
        (then if condition else otherwise)()
        return
    before, loc, ends = trace.state, trace.loc, list[State]()

    def arm(action: Action) -> None:
        trace.state = dict(before)
        action()
        ends.append(trace.state)

    with nested(trace):
        regions = [trace.b.region([], lambda action=action: arm(action)) for action in (then, otherwise)]
    trace.at(loc)
    keys = dict.fromkeys(key for end in ends for key in _changed(before, end))
    forms = {key: joined(*(held(end, key) for end in ends)) for key in keys}
    regions = [_yielding(trace, region, forms, end) for region, end in zip(regions, ends)]
    trace.state = before | _filled(forms, trace.b.emit(ops.IF, [condition.value], regions=regions))


@dataclass
class Loop:
    """A `for` has `bounds`, and its body takes the counter. A `while` goes on while the state's `condition` holds.

    What the body changes is found by tracing it. The first trace only probes, and in it inner loops are traced once.

    An object that the body makes has the same cells in each iteration. So one that outlasts its iteration is copied to
    a *home*: cells of the name that holds it, with the number `-1 - k` for item `k` of `Trace.homes`.
    """

    trace: Trace
    body: Callable[..., object]
    assigned: Sequence[Key]  # names that the source assigns to, whose constants would mislead a probe
    outlives: Callable[[Key], bool]  # whether what the body makes is needed after it
    bounds: Sequence[Value] = ()
    condition: Key | None = None

    def build(self) -> None:
        trace = self.trace
        self.before, self.serial, self.loc = trace.state, trace.serial, trace.loc
        unknown = {key: hole_for(self.before[key]) for key in self.assigned if is_number(self.before.get(key))}
        with nested(trace, is_probing=True):
            forms = self._widen({self.condition: hole_for(True)} if self.condition else {}, *self._run(unknown)[1:])
        if trace.is_probing:
            made = (trace.b(ops.OPAQUE, text="probe", dtype=x.dtype, shape=x.shape) for x in _types(forms))
            trace.state = self.before | _filled(forms, [*made])
            return
        while True:
            with nested(trace):
                region, head, end = self._run(forms)
            wider = self._widen(forms, head, end)
            if all(forms.get(key, UNDEFINED) is form for key, form in wider.items()):
                break
            forms = wider
        trace.state = self.before | _filled(forms, self._emit(forms, _yielding(trace, region, forms, end)))

    def _run(self, forms: State) -> tuple[Region, State, State]:
        trace, counters, head = self.trace, [x.type for x in self.bounds[:1]], dict(self.before)

        def iteration(*params: Value) -> None:
            head.update(_filled(forms, params[len(counters) :]))
            trace.state, trace.serial = dict(head), self.serial
            self.body(*map(scalar, params[: len(counters)]))
            self._move_to_homes(head)

        region = trace.b.region([*counters, *_types(forms)], iteration, is_loop=True)
        trace.at(self.loc)
        return region, head, trace.state

    def _is_local(self, number: int) -> bool:
        """Whether the next iteration may use these cells for another object."""
        if number >= 0:
            return number > self.serial
        return self.trace.homes[-1 - number][:2] >= (self.serial, self.trace.depth)

    def _move_to_homes(self, head: State) -> None:
        trace, changes, moved = self.trace, State(), dict[Cells, Cells]()

        def move(key: Key, positions: Iterator[int], cells: Cells) -> Cells:
            local, place = frozenset(filter(self._is_local, cells.candidates)), (key, next(positions))
            if not local or cells in moved:
                return moved.get(cells, cells)
            if (entry := (self.serial, trace.depth, place)) not in trace.homes:
                trace.homes.append(entry)
            home, others = -1 - trace.homes.index(entry), cells.candidates - local
            is_other = functools.reduce(operator.or_, (cells.number == k for k in sorted(others)), False)
            moved[cells] = Cells(choose(is_other, cells.number, home), others | {home})
            source = Cells(cells.number if len(local) > 1 else min(local), local)
            for name in [name for number, name in trace.state if number == min(local)]:
                changes[home, name] = with_cells(source.held(name), functools.partial(move, key, positions))
            return moved[cells]

        for key in _changed(head, trace.state):
            if not self._is_local(key[0]) and (key in self.before or self.outlives(key)):
                changes[key] = with_cells(trace.state[key], functools.partial(move, key, itertools.count()))
        trace.state.update(changes)

    def _widen(self, forms: State, head: State, end: State) -> State:
        keys = (key for key in _changed(head, end) if key in self.before or self.outlives(key))
        return forms | {key: joined(forms.get(key, held(self.before, key)), end[key]) for key in keys}

    def _emit(self, forms: State, body: Region) -> Sequence[Value]:
        b, inits = self.trace.b, _parts(forms, self.before)
        if self.bounds:
            return b.emit(ops.FOR, [*self.bounds, *inits], regions=[body])
        test = b.region(_types(forms), lambda *values: [values[0], *values], is_loop=True)  # the condition is first
        return b.emit(ops.WHILE, inits, regions=[test, body])


def _types(forms: State) -> list[Type]:
    return [hole.type for form in forms.values() for hole in holes(form)]
