"""The native routine that judges each element of an access: inside a view, in order with others, and written before.

It is itself a kernel of the tile language, which Bevel compiles once.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, name-defined, no-untyped-call, attr-defined"
from __future__ import annotations

import enum
import functools
from typing import Any

from bevel.frontends.tile.calling.kernel import JITKernel
from bevel.frontends.tile.operations import declarations, launches, loops
from bevel.frontends.tile.tracer import functions
from bevel.frontends.tile.values.scalars import INT64, cast
from bevel.frontends.tile.values.tracing import device
from bevel.ir import ops
from bevel.passes.runner import Options
from bevel.runtime.program import Source
from bevel.targets.cpu.target import Executable, build
from bevel.tools.check import records
from bevel.tools.check.records import CLOCK_SHIFT, Action, Event, SiteField, State, Trait, Verdict, ViewField


def _at(address: Any, dtype: str = "int64") -> Any:
    return declarations.make_tensor(address, (1,), dtype)


def _field(record: Any, field: int) -> Any:
    return _at(record + 8 * field)


def _fields(record: Any, *fields: int) -> list[Any]:
    return [_field(record, field)[0] for field in fields]


def _variable(first: Any, dtype: str = "int64") -> Any:
    return declarations.alloc_var(dtype, init=first)


def _below(x: Any, limit: Any) -> Any:
    return cast(x, "uint64") < cast(limit, "uint64")


def _ask_python(state: Any, event: enum.IntEnum, number: Any) -> None:
    call, handler, program = _fields(state, State.PYTHON, State.HANDLER, State.PROGRAM)
    device().emit(ops.CALL, [cast(x, INT64).value for x in (call, handler, int(event), number, program)])


def _site(state: Any, number: Any) -> Any:
    return _field(state, State.SITES)[0] + number * (8 * len(SiteField))


def _has(traits: Any, trait: Trait) -> Any:
    return traits & int(trait) != 0


def _is_other_lanes(stamp: Any, lane: Any, since: Any, until: Any) -> Any:
    then = stamp >> CLOCK_SHIFT
    return (then > since) & (then < until) & (stamp >> records.LANE_SHIFT & records.LANES - 1 != lane)


@functions.macro
def _is_unordered(state, stamp, now, earliest, segment, loop):
    """Whether nothing orders the stamped access before this one."""
    then, answer = stamp >> CLOCK_SHIFT, _variable(False, "bool")
    if then >= loop:
        answer = then != now
    elif earliest <= then < segment:
        answer = True
        if _field(state, State.IS_SYNCHRONISED)[0]:
            if not _field(state, State.ORDERED_FROM)[0] <= then < _field(state, State.ORDERED_UNTIL)[0]:
                _ask_python(state, Event.IS_ORDERED, stamp)
            answer = not _field(state, State.ORDERED_FROM)[0] <= then < _field(state, State.ORDERED_UNTIL)[0]
    return +answer


@functions.macro
def _contents(address, size):
    bits = _variable(0)
    if size == 4:
        bits = _at(address, "uint32")[0]
    elif size == 2:
        bits = _at(address, "uint16")[0]
    elif size == 1:
        bits = _at(address, "uint8")[0]
    else:
        bits = _at(address)[0]
    return +bits


@functions.macro
def _cell_of(view, offset, rank, shift, run):
    """The number of the element's cell, or -1 if it lies in a gap."""
    rest, cell = _variable(offset), _variable(0)
    for axis in loops.serial(rank):
        stride, extent, step = (_field(view + 24 * axis, ViewField.AXES + k)[0] for k in range(3))
        index = min(cast(cast(rest, "uint64") // cast(stride, "uint64"), INT64), extent - 1)
        rest -= index * stride
        cell += index * step
    return cell + (rest >> shift) if rest < run else -1


@functions.macro
def _is_poison(addresses, verdicts, element, elements, size, traits):
    address, answer = _field(addresses, element)[0], _variable(False, "bool")
    if _has(traits, Trait.NEEDS_WORD):  # the tile must read the whole word, or a part of it may be data
        word, first = address & -4, element - (address & 3) // size
        last = first + 4 // size - 1
        if first >= 0 and last < elements and _field(addresses, first)[0] == word:  # noqa: SIM102
            if _field(addresses, last)[0] == word + 4 - size:
                are_active = _at(verdicts + first, "int8")[0] & _at(verdicts + last, "int8")[0] & Verdict.ACTIVE
                answer = are_active != 0 and _at(word, "int32")[0] == records.POISON >> 32
    else:
        answer = _contents(address, size) == records.POISON >> 64 - 8 * size
    return +answer


def _scan(state: INT64):  # type: ignore[valid-type]
    with launches.Kernel(1, threads=1):
        number = _field(state, State.SITE)[0]
        elements, action, size, traits, views, view_count = _fields(_site(state, number), *SiteField)
        if _has(traits, Trait.SAMPLED):
            _ask_python(state, Event.SAMPLE, number)
        addresses, values, verdicts = _fields(state, State.ADDRESSES, State.VALUES, State.VERDICTS)
        is_in_loop, is_atomic = _has(traits, Trait.IN_LOOP), action == Action.ATOMIC
        first = _field(state, State.CLOCK)[0] + (0 if is_in_loop else 1)
        _field(state, State.CLOCK)[0] = first + (elements - 1 if action == Action.WRITE else 0)
        has_iterations = is_in_loop and not _field(state, State.IS_SYNCHRONISED)[0]
        loop = _field(state, State.LOOP_START)[0] if has_iterations else first
        first_lane = _field(state, State.LANE)[0] if is_in_loop else 0
        has_warps, barrier, exchange = _fields(state, State.HAS_WARPS, State.BARRIER, State.EXCHANGE)
        for k in loops.serial(view_count):
            view = views + k * (8 * records.VIEW_SIZE)
            start, span, run, cells, shift, is_on_chip, rank = _fields(view, *range(ViewField.AXES))
            earliest = loop if is_on_chip else _field(state, State.LAUNCH_START)[0]
            fenced = barrier if has_warps != 0 and is_on_chip == 0 else loop
            segment = _field(state, State.SEGMENT_START)[0]
            for element in loops.serial(elements):
                address, verdict = _field(addresses, element)[0], _at(verdicts + element, "int8")
                if verdict[0] & Verdict.OUTSIDE == 0 or not _below(address - start, max(span - size + 1, 0)):
                    continue
                index = _cell_of(view, address - start, rank, shift, run - size + 1)
                if index < 0:
                    continue
                verdict[0] = Verdict.ACTIVE
                if _has(traits, Trait.MAY_READ_POISON):  # noqa: SIM102
                    if _is_poison(addresses, verdicts, element, elements, size, traits):
                        verdict[0] |= Verdict.UNWRITTEN
                if cells == 0:
                    continue
                write, read = (_field(cells + index * records.CELL_BYTES, k) for k in (0, 1))
                written, seen, conflict, early = write[0], read[0], _variable(0), _variable(0)
                now, lane = first + element if action == Action.WRITE else first, first_lane + element
                lane &= records.LANES - 1
                stamp = now << CLOCK_SHIFT | lane << records.LANE_SHIFT | number << records.SITE_SHIFT
                follows_write = _is_unordered(state, written, now, earliest, segment, loop)
                follows_read = _is_unordered(state, seen, now, earliest, segment, loop)
                # A write's flag says that the element has changed in this launch; a read's, that it was an atomic.
                has_changed, was_atomic = written >> CLOCK_SHIFT >= earliest and written & 1, seen & 1 != 0
                if has_changed and _is_other_lanes(written, lane, fenced, loop):
                    early = written
                elif was_atomic and not is_atomic and _is_other_lanes(seen, lane, fenced, loop):
                    early = seen
                if action == Action.WRITE:
                    held = _variable(0)
                    if is_on_chip:
                        held = _field(values, 1)[0]
                    elif written >> CLOCK_SHIFT >= first and not is_in_loop:  # by this store, so not yet in memory
                        held = _field(values, (written >> CLOCK_SHIFT) - first)[0]
                    else:
                        held = _contents(address, size)
                    differs = held != _field(values, element)[0]
                    if follows_write and (differs or (_has(traits, Trait.UPDATES) and has_changed)):
                        conflict = written
                    elif follows_read and (differs or was_atomic):
                        conflict = seen
                    if not differs:
                        early = 0
                    elif early == 0 and _is_other_lanes(seen, lane, max(fenced, exchange), loop):
                        early = seen
                    write[0] = stamp | (differs or has_changed)
                else:
                    if follows_write and (has_changed or is_atomic):
                        conflict = written
                    elif follows_read and action != Action.POLL:
                        theirs = _site(state, seen >> records.SITE_SHIFT & records.MAX_SITES - 1)
                        is_narrow = _has(traits | _field(theirs, SiteField.TRAITS)[0], Trait.NARROW_SCOPE)
                        if is_atomic != was_atomic or (is_narrow and seen >> CLOCK_SHIFT < segment):
                            conflict = seen
                    if not follows_read and action != Action.POLL:
                        read[0] = stamp | is_atomic
                if conflict != 0 or early != 0:
                    verdict[0] |= Verdict.RACE if conflict else Verdict.NO_BARRIER
                    _field(addresses, elements + element)[0] = conflict if conflict else early
        found = _variable(0, "int8")
        for element in loops.serial(elements):
            found |= _at(verdicts + element, "int8")[0]
        if found & ~(Verdict.ACTIVE | (0 if is_atomic else Verdict.UNWRITTEN)):
            _ask_python(state, Event.VERDICTS, number)


@functools.cache
def compiled_scan() -> Executable:
    """The cache's key covers Bevel's own code, so a name is enough, and a hit needs no tracing."""
    source = Source(__name__, lambda: JITKernel(functions.prim_func(_scan)).sources()[0].kernel)
    return build(source, ["state"], Options())
