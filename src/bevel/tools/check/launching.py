"""One checked launch: fills in the records, runs the programs one at a time, and turns their calls into findings."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.driver.launch import Attempt
from bevel.errors import Location
from bevel.frontends.triton.ascend_mode import MODE
from bevel.ir.types import Array
from bevel.progress import Task
from bevel.runtime.arguments import ANYWHERE, storage_of
from bevel.runtime.tensors import IS_A_BASE
from bevel.targets.gpu.machine import WARP
from bevel.tools.check import promises, strides, unwritten, wording
from bevel.tools.check.findings import Finding, Related, Tally
from bevel.tools.check.instrument import USES
from bevel.tools.check.kernels import Variant
from bevel.tools.check.ordering import Ordering
from bevel.tools.check.records import (
    CLOCK_SHIFT,
    LANE_SHIFT,
    LANES,
    MAX_SITES,
    SITE_SHIFT,
    STATE_SIZE,
    Action,
    Event,
    State,
    Trait,
    Verdict,
)
from bevel.tools.check.scan import compiled_scan
from bevel.tools.check.shadow import Argument, Shadow, Tables
from bevel.tools.check.sites import Site
from bevel.tools.check.tables import Allocations
from bevel.tools.check.taint import FROM_MEMORY, Kind


class Written(NamedTuple):
    """Memory that a launch is about to write."""

    start: int
    span: int
    name: str
    stores: Sequence[Location]


class CheckedLaunch:
    def __init__(
        self, kernel: Variant, attempt: Attempt, shadow: Shadow, whole_storage: bool, warn: Callable[[Written], None]
    ) -> None:
        self.kernel, self.attempt, self.shadow, self.warn, self.tally = kernel, attempt, shadow, warn, Tally()
        self.name = kernel.kernel.name
        used = {k for site in kernel.sites for k in site.arguments or ()}
        self.arguments = {k: Argument.of(attempt.names[k], attempt.args[k]) for k in sorted(used)}
        self.regions = {
            k: argument.region(attempt.args[k], whole_storage or hasattr(attempt.args[k], IS_A_BASE))
            for k, argument in self.arguments.items()
        }
        self.tables, elements = Tables(kernel.sites, self.regions, shadow), kernel.elements
        # One block, by which the interpreter tells the records from the program's own memory.
        sizes = STATE_SIZE, 2 * elements, 2 * elements, elements, elements, 2 * len(kernel.sites)
        block = np.zeros(sum(sizes) + math.prod(attempt.grid), np.int64)
        parts = np.split(block, list(itertools.accumulate(sizes)))
        self.state, self.addresses, self.values, verdicts, origins, self.quick, self.starts = parts
        self.verdicts, self.origins = verdicts.view(np.int8), origins.view(np.uint16)
        self.ordering, self.turn, self.atomics = Ordering(), threading.Lock(), list[int]()
        self.samples = self.start_sampling()

    def start_sampling(self) -> strides.Samples:
        sole = {number: site.arguments for number, site in enumerate(self.kernel.sites) if site.arguments}
        pairs = self.kernel.paired_sites if any(map(strides.is_rearranged, self.arguments.values())) else set()
        samples = strides.Samples(pairs, {n: self.arguments[ks[0]] for n, ks in sole.items() if len(ks) == 1})
        for number in samples.offsets:
            self.tables.sample(number, True)
        return samples

    def place(self, site: Site) -> Location:
        return wording.users_place(site.loc or self.kernel.kernel.loc)

    def announce_writes(self) -> None:
        writes = [site for site in self.kernel.sites if site.action in (Action.WRITE, Action.ATOMIC)]
        for k, region in self.regions.items():
            if region.span == ANYWHERE[1]:
                self.tally.skip("arguments that are bare addresses", self.name)
            elif region.is_written:
                stores = [self.place(site) for site in writes if k in (site.arguments or ())]
                self.warn(Written(region.start, region.span, f"`{self.arguments[k].name}`", stores))
                if history := unwritten.history_of(self.attempt.args[k]):
                    history.stores = dict.fromkeys(stores, self.name)

    def run(self) -> None:
        state, scan, handler = self.state, compiled_scan(), self.on_event
        scan_arguments = np.frombuffer(scan.pack(1, 1, 1, [state.ctypes.data]), np.int64)
        state[State.CLOCK] = state[State.LAUNCH_START] = self.shadow.clock + 1
        state[State.IS_SYNCHRONISED] = bool(self.kernel.sync)
        state[State.HAS_WARPS] = self.attempt.source.kernel.attrs.get("threads", 1) > WARP and not MODE.uses_npu
        self.quick[:] = self.tables.quick.ravel()
        arrays = self.tables.sites, self.addresses, self.values, self.verdicts, self.origins, self.quick, self.starts
        state[State.SITES : State.SCAN] = [array.ctypes.data for array in arrays]
        state[State.SCAN], state[State.SCAN_ARGUMENTS] = scan.library["run"], scan_arguments.ctypes.data
        state[State.HANDLER], state[State.PYTHON] = id(handler), scan.pool.library["bevel_call_python"]
        self.announce_writes()
        try:
            with Task(f"checking {self.name}", len(self.starts), "programs", self.programs_started):
                self.kernel.engine.run(self.attempt.grid, self.attempt.args, state, handler)
        finally:
            self.shadow.clock = int(state[State.CLOCK])
        for ours, theirs in self.samples.mismatches():
            self.report_strides(ours, theirs)

    def programs_started(self) -> int:
        """Programs note their times in `starts`, in order."""
        return bisect.bisect(self.starts, False, key=lambda start: not start)

    def on_event(self, event: int, number: int, program: int) -> bool | None:
        """Returns true to be called again, unless the launch has been stopped."""
        handler: Callable[[int, int], bool | None] = getattr(self, f"on_{Event(event).name.lower()}")
        return handler(number, program)

    @property
    def site(self) -> Site:
        return self.kernel.sites[int(self.state[State.SITE])]

    def elements(self, array: Array) -> Array:
        return array[: math.prod(self.site.shape)]

    def judged(self, verdict: Verdict) -> Array:
        return np.flatnonzero(self.elements(self.verdicts) & verdict)

    def stamped(self, stamp: int) -> Site:
        return self.kernel.sites[stamp >> SITE_SHIFT & MAX_SITES - 1]

    def start_segment(self, program: int) -> None:
        state = self.state
        state[State.SEGMENT_START] = state[State.CLOCK] = state[State.CLOCK] + 1
        state[State.ORDERED_UNTIL], state[State.PROGRAM] = 0, program
        self.ordering.start_segment(program, int(state[State.CLOCK]))

    def on_resume(self, number: int, program: int) -> bool:
        if not self.turn.acquire(timeout=0.05):  # a program that is stopped does not give its turn back
            return True
        self.start_segment(program)
        self.starts[program] = self.state[State.BARRIER] = self.state[State.CLOCK]
        return False

    def on_pause(self, is_finished: int, program: int) -> None:
        if is_finished:
            self.ordering.finish(program)
        self.turn.release()
        if not is_finished:
            time.sleep(1e-5)

    def on_acquire(self, does: int, program: int) -> None:
        self.atomics = self.elements(self.addresses)[self.judged(Verdict.ACTIVE)].tolist()
        if does:
            self.ordering.acquire(self.atomics)

    def on_release(self, number: int, program: int) -> None:
        self.ordering.release(self.atomics, int(self.state[State.BARRIER]), int(self.state[State.SITE]))
        self.start_segment(program)

    def on_is_ordered(self, stamp: int, program: int) -> None:
        """One thread makes a release, so it speaks for the other lanes' accesses only up to the last barrier."""
        start, end = self.ordering.ordered_range(then := stamp >> CLOCK_SHIFT)
        release = self.ordering.last_release(then) if end and self.state[State.HAS_WARPS] else None
        if release and then < release.barrier:
            end = min(end, release.barrier)
        elif release:
            start, end, theirs = then, then + 1, self.stamped(stamp)
            actions = {theirs.action, self.site.action} - {Action.POLL}
            if stamp >> LANE_SHIFT & LANES - 1 and (Action.WRITE in actions or len(actions) > 1):
                message = f"another program is let in before all the lanes of this {wording.noun(theirs)} are done"
                related = self.related(self.kernel.sites[release.site], "one thread lets it in, after no barrier")
                related += self.related(self.site, "that program touches the same element here")
                self.record("missing-barrier", theirs, message, related=related)
                end = self.ordering.ordered_range(then)[1]
        self.state[State.ORDERED_FROM], self.state[State.ORDERED_UNTIL] = start, end

    def ids(self, program: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(program, self.attempt.grid, order="F")))

    def target(self, element: int) -> tuple[str, list[str]]:
        """What an element of the current site touches, and a note on where in it."""
        site, address = self.site, int(self.addresses[element])
        if site.buffer:
            name, shape = site.buffer
            at = [*map(int, np.unravel_index(address, shape))]
            return f"`{name}`", [f"this is element {at} of `{name}`, whose shape is {list(shape)}"]
        if not site.arguments:
            return "memory", []
        argument = self.arguments[min(site.arguments, key=lambda k: self.regions[k].distance_to(address))]
        if argument.view is None:
            return f"`{argument.name}`", []
        return f"`{argument.name}`", [f"this is {argument.element(address)} of `{argument.name}`, {argument.layout}"]

    def element_name(self, element: int) -> str:
        """Such as `lane (3, 0) of `, or nothing for a scalar outside any parallel loop."""
        rank = self.site.loop_rank
        indices = self.state[State.ITERATION :][:rank] if rank else np.unravel_index(element, self.site.shape)
        return f"{'iteration' if rank else 'lane'} ({', '.join(map(str, indices))}) of " if len(indices) else ""

    def record(self, kind: str, site: Site, message: str, **more: Any) -> bool:
        """Returns whether the user wants this reported."""
        finding = Finding(kind, self.place(site), self.name, message, **more)
        if is_wanted := not finding.is_ignored:
            self.tally.record(finding)
        return is_wanted

    def first_in(self, element: int, program: int) -> str:
        return f"first in {self.element_name(element)}program {self.ids(program)} of `{self.name}`"

    def report(self, kind: str, elements: Array, program: int, message: Callable[[str], str], **more: Any) -> bool:
        """About these elements of the current site."""
        name, notes = self.target(int(elements[0]))
        notes.append(self.first_in(int(elements[0]), program))
        if kind == "out-of-bounds":
            notes += wording.missing_masks(self.site, elements)
        return self.record(kind, self.site, message(name), notes=notes, count=len(elements), **more)

    def related(self, site: Site, message: str) -> list[Related]:
        return [Related(self.place(site), message)]

    def history_at(self, site: Site) -> unwritten.History:
        history = unwritten.History()
        for k in site.arguments or ():
            history.extend(unwritten.history_of(self.attempt.args[k]))
        return history

    def on_taint(self, use: int, program: int) -> None:
        (taint, role), origins, site = USES[use], self.elements(self.origins), self.site
        for number in np.unique(origins[origins != 0]).tolist():
            origin = self.kernel.sites[number & ~FROM_MEMORY]
            kind = wording.kind_of(taint, origin, number >= FROM_MEMORY)
            related = self.related(origin, wording.origin_message(kind, origin))
            if kind == "unwritten-memory":
                history = unwritten.History(dict(related) | self.history_at(origin).places)
                if role == "value" and site.action is Action.WRITE and not self.adds_to(origin):
                    for k in site.arguments or ():  # it is stored as poison, and may never matter
                        unwritten.track(self.attempt.args[k], history).stores = {self.place(site): self.name}
                    continue
                related = history.related
            hint = wording.UNWRITTEN_HINT * (taint is Kind.UNDEFINED and origin.op == "alloc")
            message = functools.partial(wording.taint_message, kind, role, site)
            self.report(kind, np.flatnonzero(origins == number), program, message, related=related, hint=hint)

    def adds_to(self, load: Site) -> bool:
        return Trait.UPDATES in self.site.traits and load.arguments == self.site.arguments

    def on_verdicts(self, number: int, program: int) -> None:
        noun, conflicts = wording.noun(self.site), self.addresses[len(self.elements(self.verdicts)) :]
        if len(outside := self.judged(Verdict.OUTSIDE)):  # noqa: SIM102
            if not self.report("out-of-bounds", outside, program, lambda name: f"this {noun} falls outside {name}"):
                self.verdicts[outside] = Verdict.ACTIVE  # so the access is carried out
        if len(racing := self.judged(Verdict.RACE)):
            other, who = self.other_side(int(conflicts[racing[0]]), program)
            related = self.related(other, f"the other side is this {wording.noun(other)}, in {who}")
            hint = wording.WEAK_ATOMIC_HINT * self.kernel.sync.has_weak_atomics
            message = f"this {noun} races with {who} on "
            self.report("race", racing, program, message.__add__, related=related, hint=hint)
        if len(early := self.judged(Verdict.NO_BARRIER)):
            other = self.stamped(int(conflicts[early[0]]))
            related = self.related(other, f"another lane touches the same element in this {wording.noun(other)}")
            message = f"with no barrier, this {noun} may overtake an earlier {wording.noun(other)} on "
            self.report("missing-barrier", early, program, message.__add__, related=related)
        if self.site.action is Action.ATOMIC and len(blank := self.judged(Verdict.UNWRITTEN)):
            message, related = "this atomic updates unwritten memory in ", self.history_at(self.site).related
            self.report("unwritten-memory", blank, program, message.__add__, related=related)

    def on_promise(self, number: int, program: int) -> None:
        site, tile = self.site, self.elements(self.values)
        is_broken = promises.broken_at(site.note, site.numbers, tile.reshape(site.shape), site.size).ravel()
        if len(broken := np.flatnonzero(is_broken & (self.elements(self.origins) == 0))):
            notes = [*wording.promise_note(site, tile, int(broken[0])), self.first_in(int(broken[0]), program)]
            self.record("false-hint", site, wording.promise_message(site), notes=notes, count=len(broken))

    def on_sample(self, number: int, program: int) -> None:
        if not self.samples.add(number, program, self.addresses[self.judged(Verdict.ACTIVE)]):
            self.tables.sample(number, False)

    def report_strides(self, ours: int, theirs: int) -> None:
        (site, x), (other, y) = ((self.kernel.sites[k], self.samples.arguments[k]) for k in (ours, theirs))
        message = f"this {wording.noun(site)} indexes `{x.name}` as if it were contiguous"
        related = self.related(other, f"its elements are paired with those of `{y.name}` here")
        self.record(
            "ignored-strides", site, message, notes=[f"`{z.name}` is one {z.layout}" for z in (x, y)], related=related
        )

    @functools.cached_property
    def allocations(self) -> Allocations:
        named = zip(self.attempt.names, self.attempt.args)
        return Allocations(storage_of(name, x) for name, x in named if Argument.of(name, x).view)

    def on_table(self, number: int, program: int) -> None:
        site, active = self.site, self.judged(Verdict.ACTIVE)
        (is_known, starts, ends), addresses = self.allocations.around(self.values[active]), self.addresses[active]
        is_outside = is_known & ((addresses < starts) | (addresses + site.size > ends))
        self.verdicts[active[~is_outside]] = Verdict.ACTIVE
        self.tally.skip("races and unwritten memory behind pointers from tables", self.name)
        if not is_known.all():
            self.tally.skip("pointers from tables into allocations that are not known", self.name)
        if site.action in (Action.WRITE, Action.ATOMIC):
            for start, end in {*zip(starts[is_known].tolist(), ends[is_known].tolist())}:
                self.warn(Written(start, end - start, "memory behind a table", [self.place(site)]))
        if is_outside.any():
            first = int(is_outside.argmax())
            offset, size = int(addresses[first] - starts[first]), int(ends[first] - starts[first])
            notes = [
                f"this is byte {offset:,} of an allocation of {size:,}",
                self.first_in(int(active[first]), program),
            ]
            message = f"this {wording.noun(site)} falls outside the allocation that its pointer was loaded for"
            if not self.record("out-of-bounds", site, message, notes=notes, count=int(is_outside.sum())):
                self.verdicts[active] = Verdict.ACTIVE

    def other_side(self, stamp: int, program: int) -> tuple[Site, str]:
        """Where the conflicting access was made, and by whom."""
        site, then = self.stamped(stamp), stamp >> CLOCK_SHIFT
        if self.kernel.sync:
            other = self.ordering.program_at(then)
        else:
            other = bisect.bisect(self.starts, then, hi=program + 1) - 1
        if other != program:
            return site, f"program {self.ids(other)}"
        return site, f"another {'iteration' if self.site.loop_rank else 'lane'}"
