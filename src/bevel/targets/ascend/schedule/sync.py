"""InsertSync: flags and barriers, from what each statement reads and writes.

Each region orders its own statements, and one of its runs after the last. A flag that crosses from run to run is set at
the start of the kernel and waited for at its end, so sets and waits pair up on every path.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bevel.analysis.uses import is_statement
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Region, Value, const
from bevel.ir.ops.control import may_wait
from bevel.ir.rewrite import Rewriter
from bevel.passes.programs import is_program_loop
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.instructions import core_regions, issue, stages_of
from bevel.targets.ascend.machine import USABLE_FLAG_IDS, Pipe, chip_of
from bevel.targets.ascend.ops import VECTOR_FUNCTION
from bevel.targets.ascend.schedule.dependences import Access, AccessIndex, Apart, Dependences
from bevel.targets.ascend.schedule.flag_ids import Demand, Ids, Shape, with_ids
from bevel.targets.ascend.schedule.flags import Sync, fewest_syncs, joined
from bevel.targets.ascend.schedule.multi_buffering import counter_reads, counting, new_counter, turned
from bevel.targets.ascend.schedule.scheduled_ir import is_guard

_BUSY = 0.7


@compiler_pass("synchronise")
def insert_sync(kernel: Kernel, options: Options) -> Kernel:
    """Order each access after those that it conflicts with, less what other flags imply. Past six ids for a pair of
    pipes, mutexes stand in if the chip has some left, and otherwise the rest share one id."""
    return _Inserter(kernel).run(synchronised=True)


def _statements(region: Region) -> dict[Op, int]:
    """Each with its stage. A stage that is skipped keeps its flags, so its guard does not count."""
    found: dict[Op, int] = {}
    for op in filter(is_statement, region.ops):
        found |= dict.fromkeys(_statements(op.regions[0]), op.attrs["stage"]) if is_guard(op) else {op: 0}
    return found


def _allocation(access: Access) -> Op | None:
    """If it is of a buffer with several stages."""
    return access.place.op if access.place and stages_of(access.place) > 1 else None


class _Context(NamedTuple):
    owner: Op | None = None
    repeats: bool = False
    is_scalar: bool = False
    orders_arguments: bool = False  # of one run after those of the last
    weight: float = 1  # how often it runs, very roughly
    most_ids: int = USABLE_FLAG_IDS

    def inside(self, op: Op, is_alone: bool) -> _Context:
        is_loop = op.kind is not ops.IF
        return _Context(
            op,
            self.repeats or is_loop,
            self.is_scalar or "reason" in op.attrs,
            is_alone or not is_program_loop(op) if is_loop else self.orders_arguments,
            self.weight * (8 if is_loop else 0.5),
            2 if may_wait(op) else self.most_ids,  # so that the state of a loop that waits for ever soon comes back
        )


class _Planner:
    """For one core."""

    def __init__(self, kernel: Kernel, top: Region, dependences: Dependences) -> None:
        self.dependences, self.is_alone, self.chip = dependences, "one_core" in kernel.attrs, chip_of(kernel)
        self.demands: dict[Region, Demand] = {}
        self.weights: dict[Region, float] = {}
        self.settled = set[Op]()  # allocations whose regions have been planned
        self.with_flags = set[Region]()
        self.plan(top, _Context())
        regions = sorted(self.demands, key=lambda region: -self.weights[region])
        self.plans = dict(zip(regions, with_ids([self.demands[x] for x in regions], self.chip.mutexes)))

    def plan(self, region: Region, context: _Context) -> None:
        statements, owner = _statements(region), context.owner
        for op in (x for x in statements if "independent" not in x.attrs and x.kind is not VECTOR_FUNCTION):
            for inner in op.regions:
                self.plan(inner, context.inside(op, self.is_alone))
        # An arm leaves the order of its runs to its parent, unless it has stages, or must reuse flags of its own.
        is_periodic = context.repeats and owner and (owner.kind is not ops.IF or counter_reads(region))
        syncs = fewest_syncs(len(statements), list(self.needs(region, context if is_periodic else None)))
        if context.repeats and not is_periodic and any(x.is_flag and x.target is not Pipe.S for x in syncs):
            syncs = fewest_syncs(len(statements), list(self.needs(region, context)))
        if owner and owner.attrs.get("issue", 0) > _BUSY * owner.attrs.get("interval", 0):
            syncs = joined(syncs, lambda sync: not sync.distance)  # each flag is more work for the scalar unit
        if context.is_scalar:  # ids are kept for where pipes can overlap
            syncs = [x.as_full_barrier() if x.is_flag else x for x in syncs]
        if owner and owner.kind is ops.WHILE and statements and self.regions_conflict(owner):
            syncs.append(Sync(Pipe.ALL, Pipe.ALL, -1, 0, 0))
        nests = [k for k, op in enumerate(statements) if not self.with_flags.isdisjoint(op.regions)]
        self.with_flags.update([region] * bool(nests or any(x.is_flag for x in syncs)))
        self.demands[region] = Demand(Shape(len(statements), nests, context.repeats, context.most_ids), syncs)
        self.weights[region] = context.weight
        self.settled.update(op for op in region.ops if op.kind is ops.ALLOC)

    def regions_conflict(self, op: Op) -> bool:
        one, other = ([x for inner in region.ops for x in self.dependences[inner]] for region in op.regions)
        return any(self.must_wait(x, y) for x in one for y in other)

    def must_wait(self, earlier: Access, later: Access) -> bool:
        is_in_order = (earlier.is_in_order and later.is_in_order) or (
            earlier.pipe is Pipe.V and self.chip.has_registers
        )
        return not (earlier.pipe is later.pipe and is_in_order) and self.dependences.conflict(earlier, later)

    def opens_with_barrier(self, op: Op, pipe: Pipe) -> bool:
        """Whether a loop's own barrier stands before all its work on the pipe, and so orders what came before it."""
        if op.kind is not ops.FOR or op.body not in self.demands:
            return False
        statements, syncs = _statements(op.body), self.demands[op.body].syncs
        first = next((k for k, x in enumerate(statements) if any(y.pipe is pipe for y in self.dependences[x])), -1)
        return any(x.source is x.target is pipe and x.before <= first for x in syncs)

    def needs(self, region: Region, periodic: _Context | None) -> Iterator[Sync]:
        """For each statement and each pair of pipes, the latest access that it must wait for."""
        stages, own = _statements(region), {op for op in region.ops if op.kind is ops.ALLOC}
        statements, accesses = list(stages), AccessIndex()
        sources = dict.fromkeys(x.pipe for op in reversed(statements) for x in self.dependences[op])
        for position, op in enumerate(statements):
            for access in self.dependences[op]:
                accesses.add(position, access, (_allocation(access), stages[op]))

        def latest(earlier: Access, positions: list[int], mine: Access, before: int) -> tuple[int, int] | None:
            """A position, and how many runs ago."""
            op, position = statements[before], positions[bisect.bisect_left(positions, before) - 1]  # or the last
            lag, allocation = stages[op] - stages[statements[position]], _allocation(earlier)
            if allocation in own:  # nothing else has these bytes, and a stage comes round after as many runs
                count = allocation.attrs["versions"]
                return (position, 0) if position < before and not lag % count else (positions[-1], lag % count or count)
            is_apart = earlier.apart is mine.apart is Apart.ROUND_IT and earlier.place is mine.place
            if is_apart and lag:  # only what the same iteration did in an earlier stage
                return (positions[-1], lag) if lag > 0 else None
            if position < before:
                return position, 0
            is_own_affair = op.kind is ops.FOR and "independent" not in op.attrs and mine.apart is not Apart.ITSELF
            is_own_affair |= allocation in self.settled and earlier.place is mine.place
            if not periodic or (position == before and is_own_affair):
                return None
            if is_apart or (earlier.is_global and not periodic.orders_arguments):
                return (position, lag) if lag > 0 else None  # only within one iteration, or one program
            return position, 1

        for before, op in enumerate(statements):
            found = defaultdict[tuple[Pipe, Pipe], list[Sync]](list)
            for mine in self.dependences[op]:
                for earlier, positions in accesses.near(mine):
                    if not (earlier.is_write or mine.is_write):
                        continue
                    if self.must_wait(earlier, mine) and (last := latest(earlier, positions, mine, before)):
                        found[mine.pipe, earlier.pipe].append(Sync(earlier.pipe, mine.pipe, last[0], before, last[1]))
            for target, source in itertools.product(dict.fromkeys(x.pipe for x in self.dependences[op]), sources):
                if found[target, source] and not (source is target and self.opens_with_barrier(op, target)):
                    yield min(found[target, source], key=lambda sync: (sync.distance, -sync.after))


class _Inserter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        dependences = Dependences(kernel)
        self.cores = {region: _Planner(kernel, region, dependences).plans for region in core_regions(kernel)}
        self.plans = {region: plan for plans in self.cores.values() for region, plan in plans.items()}
        self.counters: dict[Region, dict[int, Value]] = {}  # for the periods that no buffer has

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        if region not in self.cores:
            return self.synchronised(region, args) if self.plans.get(region) else super().inline(region, args)
        for inner, plan in self.cores[region].items():
            periods = {ids.count for ids in plan.values() if ids} - {1, *counter_reads(inner)}
            self.counters[inner] = {period: new_counter(self.b, period) for period in sorted(periods)}
        self.each_carried(region, "SetFlag")
        results = self.synchronised(region, args)
        self.each_carried(region, "WaitFlag")
        issue(self.b, "PipeBarrier", mode=["ALL"])
        return results

    def each_carried(self, core: Region, name: str) -> None:
        """The flags that are up between two runs: those that the next few will wait for."""
        b = self.b
        b.loc = None
        shared = {(*sync[:2], ids.answer) for plan in self.cores[core].values() for sync, ids in plan.items() if ids}
        for source, target, answer in sorted((x.name, y.name, k) for x, y, k in shared if k is not None):
            issue(b, name, answer, mode=[target, source])
        for region, sync, ids in ((x, *item) for x, plan in self.cores[core].items() for item in plan.items()):
            if not ids or ids.are_mutexes:
                continue

            def flag(number: Value | Expr, sync: Sync = sync) -> None:
                issue(b, name, number, mode=[sync.source.name, sync.target.name])

            if name == "SetFlag" or sync.distance in (0, ids.count):
                b.loop(ids.first, ids.first + sync.distance, 1, flag)
                continue
            counter = self.counters[region].get(ids.count) or self[counter_reads(region)[ids.count].buffer]
            for later in range(sync.distance):
                flag(turned(Expr(b, b.get(counter, [const(0)])), later, ids.count) + ids.first)

    def synchronised(self, region: Region, args: Sequence[Value]) -> list[Value]:
        def run(turns: dict[int, Expr]) -> list[Value]:
            reads = counter_reads(region)
            self.visit_all(reads.values())
            turns = turns | {period: Expr(self.b, self[op.result]) for period, op in reads.items()}
            signals = _Signals(self, region, turns)
            for sync in signals.sets[None]:
                signals.signal(sync, True)
            signals.round([op for op in region.ops if op not in reads.values()])
            return self.each(region.yields)

        self.env.update(zip(region.params, args))
        return counting(self.b, self.counters[region], run)


class _Signals:
    """Puts one region's sets and waits round its statements."""

    def __init__(self, r: _Inserter, region: Region, turns: dict[int, Expr]) -> None:
        self.r, self.plan, self.turns = r, r.plans[region], turns
        statements, reads = list(_statements(region)), len(counter_reads(region))
        self.waits, self.sets = defaultdict[Op, list[Sync]](list), defaultdict[Op | None, list[Sync]](list)
        for sync in sorted(self.plan, key=lambda x: x.is_flag):
            self.waits[statements[max(sync.before, reads)]].append(sync)
            self.sets[statements[sync.after] if sync.after >= reads else None] += [sync] * sync.is_flag

    def signal(self, sync: Sync, is_set: bool) -> None:
        b, ids = self.r.b, self.plan[sync]
        if ids is None:
            return issue(b, "PipeBarrier", mode=[sync.source.name])
        number = self.number(ids, sync.distance * is_set)
        pipes = [sync.source.name, sync.target.name]
        if ids.are_mutexes:
            issue(b, "Lock", number, mode=[pipes[not is_set]])
            return issue(b, "Unlock", number, mode=[pipes[not is_set]])
        if is_set and ids.answer is not None:
            issue(b, "WaitFlag", ids.answer, mode=pipes[::-1])
        issue(b, "SetFlag" if is_set else "WaitFlag", number, mode=pipes)
        if not is_set and ids.answer is not None:
            issue(b, "SetFlag", ids.answer, mode=pipes[::-1])
        return None

    def number(self, ids: Ids, ahead: int) -> Expr | int:
        """A set takes the id of the run that will wait for it."""
        return turned(self.turns[ids.count], ahead, ids.count) + ids.first if ids.count > 1 else ids.first

    def round(self, work: Sequence[Op]) -> None:
        for op in work:
            self.r.b.loc = op.loc
            if is_guard(op):
                self.guard(op)
                continue
            for sync in self.waits.get(op, ()):
                self.signal(sync, False)
            self.r.visit_all([op])
            for sync in self.sets.get(op, ()):
                self.signal(sync, True)

    def guard(self, op: Op) -> None:
        r, (working, idle) = self.r, op.regions

        def work() -> list[Value]:
            self.round(working.ops)
            return r.each(working.yields)

        def skip() -> list[Value]:
            """With no work between them, one barrier on a pipe does for all."""
            drained = set[Pipe]()
            for inner in working.ops:
                for sync in self.waits.get(inner, ()):
                    if sync.is_flag or sync.source not in drained:
                        self.signal(sync, False)
                    drained |= {sync.source} & {sync.target} - {Pipe.ALL}
                for sync in self.sets.get(inner, ()):
                    self.signal(sync, True)
            return r.each(idle.yields)

        for old, new in zip(op.results, r.b.branch(r[op.condition], work, skip)):
            r.env[old], new.name = new, old.name
