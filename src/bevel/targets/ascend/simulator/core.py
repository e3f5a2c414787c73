"""A core's pipes, each with its queue, and what each knows of the others.

An instruction runs as soon as its pipe reaches it, but nothing may rely on that. Each pipe keeps a vector clock: for
every pipe, how many of its instructions are known to have *ended*. Only flags and barriers pass that knowledge on. Two
accesses in conflict are a hazard unless the later one's clock covers the earlier, whatever their timing happens to be.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bevel.errors import BevelError, Location
from bevel.targets.ascend.machine import CUBE_PIPES, VECTOR_PIPES, Chip, Pipe
from bevel.targets.ascend.simulator.memory import HostLog, HostRows, Memory, Shifts, Span, Stamp, Tensor

Clock = list[int]
ALL_LANES = (1 << 128) - 1
_ON_HARDWARE = "on an NPU this would hang, or give wrong results now and then"


class Cost(NamedTuple):
    """In cycles. `head` is paid only on an idle pipe, and the next instruction need not wait for `tail`."""

    cycles: float = 0
    head: float = 0
    tail: float = 0


class Record(NamedTuple):
    name: str
    loc: Location | None
    start: float
    end: float


@dataclass(slots=True)
class Work:
    """It holds nothing of one issue or one run, so it may be issued again."""

    name: str
    pipe: Pipe
    reads: Sequence[Span] = ()
    writes: Sequence[Span] = ()
    effect: Callable[[], None] | None = None
    cost: Cost = Cost()  # noqa: RUF009
    gate: Callable[[Queue, Work], bool] | None = None  # a flag's or a barrier's doing; false while it must wait
    is_in_order: bool = False  # it may follow its own pipe's accesses with no barrier
    loc: Location | None = None
    wakes: Sequence[Core] | None = None  # the cores whose waits its gate may release, if not all
    carry: Callable[[Span, Span], None] | None = None  # a transfer's effect, on any source and target like its own

    @classmethod
    def transfer(
        cls, name: str, pipe: Pipe, source: Span, target: Span, carry: Callable[[Span, Span], None], cost: Cost
    ) -> Work:
        return cls(name, pipe, [source], [target], functools.partial(carry, source, target), cost, carry=carry)

    def moved(self, distance: int, shifts: Shifts | None) -> Work:
        """The same transfer, this many bytes further on in the user's tensor."""
        (source,), (target,), carry = self.reads, self.writes, self.carry
        assert carry is not None
        if isinstance(source, HostRows):
            source = source.moved(distance, shifts)
        elif isinstance(target, HostRows):
            target = target.moved(distance, shifts)
        return Work.transfer(self.name, self.pipe, source, target, carry, self.cost)


class Queue:
    def __init__(self, core: Core, pipe: Pipe, number: int, pipes: int) -> None:
        self.core, self.pipe, self.number, self.known = core, pipe, number, [0] * pipes
        self.is_in_order = pipe is Pipe.S or (pipe is Pipe.V and core.chip.has_registers)
        self.waiting = deque[tuple[Work, Clock, float]]()  # with what the scalar unit knew at its issue, and the time
        self.reset()

    def reset(self) -> None:
        self.known, self.log = [0] * len(self.known), list[Record]()
        self.inherited: Clock = []
        self.free = self.finished = 0.0  # when the next instruction may start, and when all so far have ended

    def learn(self, clock: Clock, time: float) -> None:
        self.known = [x if x > y else y for x, y in zip(self.known, clock)]
        if time > self.free:
            self.free = time

    def drain(self) -> None:
        """As if it learnt of its own signal."""
        self.known, self.free = self.signal()

    def signal(self) -> tuple[Clock, float]:
        """What holds once everything on this pipe so far has ended, and when that is."""
        clock = self.known.copy()
        clock[self.number] = len(self.log)
        return clock, self.free if self.free > self.finished else self.finished


@dataclass
class Flag:
    signal: tuple[Clock, float] | None = None  # while it is up
    raised_at: Location | None = None
    lowered_by: int = 0  # the last wait's place on its pipe


@dataclass
class Mutex:
    """A ticket lock. Tickets go out in the order of the program."""

    holder: tuple[Pipe, Location | None] | None = None  # as the scalar unit sees it
    issued: int = 0
    served: int = 0
    signal: tuple[Clock, float] | None = None  # of the last release
    released_by: Pipe | None = None


@dataclass
class Counter:
    """A cross-core flag, as one core's sets reach another core."""

    signals: deque[tuple[Clock, float, Location | None]] = field(default_factory=deque)  # not yet waited for
    taken_by: list[int] = field(default_factory=list)  # for each earlier set, which of the core's waits took it


class Core:
    def __init__(self, group: Group, kind: str, first_pipe: int, pipes: int, waits: int) -> None:
        """`waits` is the place in a clock that counts the cross-core waits that this core has passed."""
        self.group, self.chip, self.kind, self.waits = group, group.chip, kind, waits
        own = CUBE_PIPES if kind == "cube" else VECTOR_PIPES
        self.queues = {pipe: Queue(self, pipe, first_pipe + k, pipes) for k, pipe in enumerate(own)}
        self.memories = {name: Memory(name, x.bytes) for name, x in self.chip.spaces.items() if x.core == kind}
        self.flags: dict[tuple[Pipe, Pipe, int], Flag] = defaultdict(Flag)
        self.counters: dict[tuple[Core, str, int], Counter] = defaultdict(Counter)  # by sender, mode and id
        self.mutexes: dict[int, Mutex] = defaultdict(Mutex)
        self.scalar = self.queues[Pipe.S]
        self.stream = deque[tuple[Work, int]]()  # what the scalar unit has yet to issue, each after so many cycles
        self.is_held_up = False  # whether any instruction waits
        self.issued: list[tuple[Work, int]] | None = None  # while someone wants to know, in the same form
        self.host_log = HostLog()
        self.loc: Location | None = None
        self.scalar_cycles = 0
        self.counts_lanes, self.mask, self.atomic, self.saturates = False, ALL_LANES, "", True
        self.saved_saturates = True
        self.deq_scale: float | None = None
        self.pad_value = b""
        self.is_explicit = False  # then it may signal any core, and store again what another has stored
        self.squeezed = 0  # the register AR: a running count of bytes
        self.scales: Tensor | None = None  # for Fixpipe, one for each column
        self.unit_flags: dict[int, tuple[bool, tuple[Clock, float] | None]] = {}  # by the address of an accumulator

    def fault(self, name: str, message: str, hint: str | None = None, at: Work | None = None) -> BevelError:
        return BevelError(name, message, at.loc if at else self.loc, hint)

    def reset(self) -> None:
        """After a kernel that has ended well, for the next. Work that was made for this core can be issued again."""
        for queue in self.queues.values():
            queue.reset()
        for memory in self.memories.values():
            memory.reset()
        for flag in self.flags.values():
            flag.lowered_by = 0
        for counter in self.counters.values():
            counter.taken_by.clear()
        self.mutexes.clear()
        self.host_log.reset()
        self.scalar_cycles = 0

    def issue(self, work: Work) -> None:
        if (queue := self.queues.get(work.pipe)) is None:
            raise self.fault("wrong-core", f"`{work.name}` runs on {work.pipe.name}, which a {self.kind} core lacks")
        work.loc, delay, self.scalar_cycles, scalar = self.loc, self.scalar_cycles + 1, 0, self.scalar
        if self.issued is not None:
            self.issued.append((work, delay))
        if self.stream:
            return self.stream.append((work, delay))
        scalar.free += delay
        if queue is scalar:
            if not self._run(scalar, work):
                self.stream.append((work, 0))
                self.is_held_up = True
        elif queue.waiting or not self._run(queue, work, scalar.known, scalar.free):
            queue.waiting.append((work, scalar.known, scalar.free))
            self.is_held_up = True
        return self.group.advance() if self.group.woken else None

    def do_now(self, work: Work) -> None:
        """For a result that the scalar unit needs."""
        self.issue(work)
        self.catch_up()

    def catch_up(self) -> None:
        """Until the scalar unit has issued everything. That may take another core's program to go on."""
        group, idle = self.group, 0
        while self.stream:
            done = sum(len(queue.log) for queue in group.queues)
            if idle > 1 or not group.let_others_run():
                raise group.deadlock()
            idle = (idle + 1) * (done == sum(len(queue.log) for queue in group.queues))

    def forget_host_accesses(self) -> None:
        """They have all ended, which only this core knows. So a log that another core reads is kept."""
        if not any(x.host_log is self.host_log for x in self.group.cores if x is not self):
            self.host_log.clear()

    def advance(self) -> bool:
        """Whether anything that was waiting has run."""
        moved, scalar, stream = False, self.scalar, self.stream
        for queue in self.queues.values():
            while queue.waiting and self._run(queue, *queue.waiting[0]):
                moved = bool(queue.waiting.popleft())
        while stream:
            work, delay = stream.popleft()
            queue, scalar.free = self.queues[work.pipe], scalar.free + delay
            if queue is not scalar:
                if queue.waiting or not self._run(queue, work, scalar.known, scalar.free):
                    queue.waiting.append((work, scalar.known, scalar.free))
            elif not self._run(scalar, work):
                stream.appendleft((work, 0))
                break
            moved = True
        if moved:
            self.is_held_up = bool(stream) or any(queue.waiting for queue in self.queues.values())
        return moved

    def _run(self, queue: Queue, work: Work, inherited: Clock | None = None, issued_at: float = 0) -> bool:
        if inherited is queue.inherited:  # the scalar unit has learnt nothing since
            if issued_at > queue.free:
                queue.free = issued_at
        elif inherited:
            queue.learn(inherited, issued_at)
            queue.inherited = inherited
        if work.gate:
            if not work.gate(queue, work):
                return False
            for core in self.group.cores if work.wakes is None else work.wakes:
                if core.is_held_up:
                    self.group.woken[core] = None
        start = end = queue.free
        if work.effect:
            self.order(queue, work)
            work.effect()
            cycles, head, tail = work.cost
            queue.free += cycles + head if start >= queue.finished else cycles
            if (end := queue.free + tail) < queue.finished:
                end = queue.finished
            queue.finished = end
        queue.log.append(tuple.__new__(Record, (work.name, work.loc, start, end)))  # twice as quick as the class
        return True

    def order(self, queue: Queue, work: Work) -> None:
        known, own, place = queue.known, queue.number, len(queue.log) + 1
        if work.is_in_order or queue.is_in_order:
            known = known.copy()
            known[own] = place  # a vector function orders its own accesses
        for span in work.reads:
            if conflict := span.conflict(False, known):
                raise self._hazard(work, span, False, conflict)
        for span in work.writes:
            if (conflict := span.conflict(True, known)) and not self._repeats(work, span, known):
                raise self._hazard(work, span, True, conflict)
        for span in work.reads:
            span.stamp(own, place, False)
        for span in work.writes:
            span.stamp(own, place, True)

    def _repeats(self, work: Work, span: Span, known: Clock) -> bool:
        """Whether a copy meets only other cores' writes, and changes nothing. They may then land in any order."""
        if not self.is_explicit or work.effect is None or (isinstance(span, HostRows) and span.atomic):
            return False
        known = known.copy()
        while conflict := span.conflict(True, known):
            other = self.group.queues[conflict[0]]
            if other.core is self or other.pipe not in (Pipe.MTE3, Pipe.FIX) or not conflict[2]:
                return False
            known[conflict[0]] = len(other.log)
        before = span.read().copy()
        work.effect()
        return before.tobytes() == span.read().tobytes()

    def _hazard(self, work: Work, span: Span, is_write: bool, conflict: Stamp) -> BevelError:
        other = self.group.queues[conflict[0]]
        earlier, verb = other.log[conflict[1] - 1], "writing" if conflict[2] else "reading"
        message = f"`{work.name}` on {work.pipe.name} {'writes' if is_write else 'reads'} {span.where}, which "
        message += f"`{earlier.name}` on {other.pipe.name}{f' (line {earlier.loc.line})' if earlier.loc else ''}"
        if other.core is not self:
            hint = f"a cross-core flag from the {other.core.kind} core would order them"
        elif other.pipe is work.pipe:
            hint = f"PipeBarrier<PIPE_{work.pipe.name}> would order them"
        else:
            hint = f"SetFlag and WaitFlag on {other.pipe.name}_{work.pipe.name} would order them"
        return self.fault("hazard", f"{message} may still be {verb}", hint, work)


class Group:
    """Cores that can signal one another: a cube core and its vector cores, or one core alone."""

    def __init__(self, chip: Chip, kinds: Sequence[str], cached_lines: dict[int, Core | None] | None = None) -> None:
        sizes = [len(CUBE_PIPES if kind == "cube" else VECTOR_PIPES) for kind in kinds]
        self.chip, self.cached_lines = chip, {} if cached_lines is None else cached_lines  # one dictionary a launch
        pipes = sum(sizes)
        self.cores = [Core(self, kind, sum(sizes[:k]), pipes + len(kinds), pipes + k) for k, kind in enumerate(kinds)]
        self.queues = [queue for core in self.cores for queue in core.queues.values()]
        self.let_others_run: Callable[[], bool] = lambda: False
        self.woken: dict[Core, None] = {}  # held up, but perhaps released since
        self.flushes: dict[int, tuple[int, int]] = {}  # for a cache line, a pipe's number and a place on it
        self.arrays: dict[int, object] = {}  # that own the memory of GM tensors

    def reset(self) -> None:
        """To stand for the next group of a launch, to which what these cores have cached is another's."""
        self.cached_lines.update(dict.fromkeys(self.cached_lines))
        self.flushes.clear()
        self.let_others_run = lambda: False
        for core in self.cores:
            core.reset()

    def kin(self, core: Core) -> list[Core]:
        return [x for x in self.cores if x.kind == core.kind]

    @property
    def block_count(self) -> int:
        return sum(x.kind == "cube" for x in self.cores) or len(self.cores)

    def block_of(self, core: Core) -> int:
        """A block is a cube core and its vector cores, or one core if all are of a kind."""
        kin = self.kin(core)
        return kin.index(core) * self.block_count // len(kin)

    def advance(self) -> None:
        woken = self.woken
        while woken:
            del woken[core := next(iter(woken))]
            if core.advance() and core.is_held_up:
                woken[core] = None

    def _stuck(self) -> Work | None:
        heads = [queue.waiting[0][0] for queue in self.queues if queue.waiting]
        return next(iter(heads + [core.stream[0][0] for core in self.cores if core.stream]), None)

    def deadlock(self) -> BevelError:
        work = self._stuck()
        assert work is not None
        message = f"`{work.name}` on {work.pipe.name} waits for something that never comes"
        return BevelError("deadlock", message, work.loc, _ON_HARDWARE)

    def store_through_cache(self, scalar: Queue, work: Work, line: int) -> bool:
        """A line may pass to another core only after a flush that is known to have ended."""
        flush = self.flushes.pop(line, None)
        if self.cached_lines.get(line, scalar.core) is not scalar.core and not (
            flush and scalar.known[flush[0]] >= flush[1]
        ):
            message = f"scalar stores of two cores share the cache line at GM address {line:#x}"
            hint = "each writes back the whole line; copy the values out of UB"
            raise scalar.core.fault("shared-cache-line", message, hint, work)
        self.cached_lines[line] = scalar.core
        return True

    def flush_cache(self, scalar: Queue, only_line: int | None) -> bool:
        for line, owner in self.cached_lines.items():
            if owner is scalar.core and only_line in (line, None):
                self.flushes.setdefault(line, (scalar.number, len(scalar.log) + 1))
        return True

    def finish(self, may_leave_cross_core_flags: bool = False) -> None:
        if self._stuck():
            raise self.deadlock()
        for core in self.cores:
            for (source, target, number), flag in core.flags.items():
                if flag.signal:
                    message = f"flag {number} of {source.name}_{target.name} is still up at the exit"
                    raise BevelError("flag-left-up", message, flag.raised_at, "the next kernel would find it up")
            for number, mutex in core.mutexes.items():
                if mutex.holder:
                    raise BevelError("mutex-left-locked", f"mutex {number} is never unlocked", mutex.holder[1])
            for (_, _, number), counter in core.counters.items():
                if counter.signals and not may_leave_cross_core_flags:
                    message = f"a {core.kind} core never waits for this set of cross-core flag {number}"
                    raise BevelError("flag-left-up", message, counter.signals[0][2], "the next kernel would find it up")

    @property
    def cycles(self) -> float:
        return max(max(queue.free, queue.finished) for queue in self.queues)
