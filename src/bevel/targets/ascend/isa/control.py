"""Flags, barriers, and the state that later instructions follow."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

from bevel.targets.ascend.isa.table import declare, within
from bevel.targets.ascend.machine import EVENTS, FLAG_IDS, Pipe
from bevel.targets.ascend.simulator.core import ALL_LANES, Core, Counter, Flag, Mutex, Queue, Work

_CROSS_CORE_IDS = _MAX_SIGNALS = 15
_IN_TURN = "Lock and Unlock must alternate, and name the same pipe"
_PIPES = {pipe.name: pipe for pipe in Pipe}


def _flag(core: Core, name: str, number: int, source: str, target: str) -> tuple[Flag, Pipe, Pipe]:
    pipes = _PIPES[source], _PIPES[target]
    if (flag := core.flags.get((*pipes, number))) is None:
        if pipes not in EVENTS[core.kind]:
            raise core.fault("wrong-core", f"a {core.kind} core has no event {source}_{target}")
        within(core, name, FLAG_IDS - 1, flag_id=number)
        flag = core.flags[*pipes, number]
    return flag, *pipes


@declare("SetFlag", Pipe.S, "i", "SetFlag<HardEvent::{mode[0]}_{mode[1]}>({0})")
def set_flag(core: Core, number: int, source: str, target: str) -> None:
    flag, pipe, waiting_pipe = _flag(core, "SetFlag", number, source, target)
    waiter = core.queues[waiting_pipe]

    def raise_it(queue: Queue, work: Work) -> bool:
        if flag.signal or (waiter.pipe is not Pipe.S and queue.known[waiter.number] < flag.lowered_by):
            message = f"flag {number} of {source}_{target} may still be up when this sets it again"
            raise core.fault("flag-set-twice", message, "a flag is one bit, so an NPU may hang here", work)
        flag.signal, flag.raised_at = queue.signal(), work.loc
        return True

    core.issue(Work(f"SetFlag<{source}_{target}>", pipe, gate=raise_it, wakes=[core]))


@declare("WaitFlag", Pipe.S, "i", "WaitFlag<HardEvent::{mode[0]}_{mode[1]}>({0})")
def wait_flag(core: Core, number: int, source: str, target: str) -> None:
    flag, _, pipe = _flag(core, "WaitFlag", number, source, target)

    def lower_it(queue: Queue, work: Work) -> bool:
        if flag.signal is None:
            return False
        queue.learn(*flag.signal)
        flag.signal, flag.lowered_by = None, len(queue.log) + 1
        return True

    core.issue(Work(f"WaitFlag<{source}_{target}>", pipe, gate=lower_it, wakes=()))


@declare("PipeBarrier", Pipe.S, "", "PipeBarrier<PIPE_{mode[0]}>()")
def pipe_barrier(core: Core, pipe: str) -> None:
    def drain_one(queue: Queue, work: Work) -> bool:
        queue.drain()
        return True

    def drain_all(scalar: Queue, work: Work) -> bool:
        if any(queue.waiting for queue in core.queues.values()):
            return False
        clocks, times = zip(*map(Queue.signal, core.queues.values()))
        scalar.known, scalar.free = list(map(max, *clocks)), max(times)
        core.forget_host_accesses()
        return True

    if pipe == "S":
        raise core.fault("unsupported-op", "there is no barrier on PIPE_S", "the scalar unit runs in order")
    own, gate = (Pipe.S, drain_all) if pipe == "ALL" else (Pipe(pipe), drain_one)
    core.issue(Work(f"PipeBarrier<{pipe}>", own, gate=gate, wakes=()))


def _mutex(core: Core, name: str, number: int, holder: str | None) -> Mutex:
    if not core.chip.mutexes:
        raise core.fault("unsupported-op", f"{core.chip.name} has no `Mutex::{name}`", "use SetFlag and WaitFlag")
    within(core, f"Mutex::{name}", core.chip.mutexes - 1, mutex_id=number)
    mutex = core.mutexes[number]
    if (found := mutex.holder and mutex.holder[0].name) != holder:
        state = f"{found} holds it" if found else "it is not locked"
        raise core.fault("mutex-misused", f"`Mutex::{name}` on mutex {number}, but {state}", _IN_TURN)
    return mutex


@declare("Lock", Pipe.S, "i", "Mutex::Lock<PIPE_{mode[0]}>({0})")
def lock(core: Core, number: int, pipe: str) -> None:
    mutex = _mutex(core, "Lock", number, None)
    ticket, mutex.issued, mutex.holder = mutex.issued, mutex.issued + 1, (Pipe(pipe), core.loc)

    def take(queue: Queue, work: Work) -> bool:
        if mutex.served == ticket and mutex.signal and mutex.released_by is not queue.pipe:
            queue.learn(*mutex.signal)
        return mutex.served == ticket

    core.issue(Work(f"Lock<{pipe}>", Pipe(pipe), gate=take, wakes=()))


@declare("Unlock", Pipe.S, "i", "Mutex::Unlock<PIPE_{mode[0]}>({0})")
def unlock(core: Core, number: int, pipe: str) -> None:
    mutex = _mutex(core, "Unlock", number, pipe)
    mutex.holder = None

    def release(queue: Queue, work: Work) -> bool:
        mutex.served, mutex.signal, mutex.released_by = mutex.served + 1, queue.signal(), queue.pipe
        return True

    core.issue(Work(f"Unlock<{pipe}>", Pipe(pipe), gate=release, wakes=[core]))


def _check_cross_core(core: Core, name: str, number: int) -> None:
    within(core, name, _CROSS_CORE_IDS, flag_id=number)
    if not core.is_explicit and len({x.kind for x in core.group.cores}) < 2:
        raise core.fault("wrong-core", f"`{name}` needs a mixed kernel, with a cube core and a vector core")


def _partners(core: Core, mode: str) -> list[Core]:
    """Mode 0 joins all the cores of a kind, 1 the vector cores of a block, and 2 those and their cube core."""
    group = core.group
    if mode == "0":
        return group.kin(core)
    block = [x for x in group.cores if group.block_of(x) == group.block_of(core)]
    return [x for x in block if (x.kind != core.kind if mode == "2" else x.kind == core.kind == "vector")]


@declare("CrossCoreSetFlag", Pipe.S, "i", "CrossCoreSetFlag<{mode[0]}, PIPE_{mode[1]}>({0})")
def cross_core_set_flag(core: Core, number: int, mode: str, pipe: str) -> None:
    _check_cross_core(core, "CrossCoreSetFlag", number)
    within(core, "CrossCoreSetFlag", 2, mode=int(mode))
    if pipe in ("S", "ALL"):
        raise core.fault("unsupported-op", f"`CrossCoreSetFlag` cannot follow PIPE_{pipe}")
    if not (partners := _partners(core, mode)):
        raise core.fault("wrong-core", f"in mode {mode}, `CrossCoreSetFlag` has no core to signal from here")
    _signal(core, partners, number, mode, pipe)


def _signal(core: Core, partners: Sequence[Core], number: int, mode: str, pipe: str) -> None:
    def send(queue: Queue, work: Work) -> bool:
        for partner in partners:
            counter = partner.counters[core, mode, number]
            may_be_up = len(counter.taken_by) - bisect_right(counter.taken_by, queue.known[partner.waits])
            if may_be_up + len(counter.signals) >= _MAX_SIGNALS:
                message = f"cross-core flag {number} may run more than {_MAX_SIGNALS} sets ahead of its waits"
                raise core.fault("flag-set-twice", message, "add a flag in the other direction", work)
            counter.signals.append((*queue.signal(), work.loc))
        return True

    core.issue(Work("CrossCoreSetFlag", Pipe(pipe), gate=send, wakes=partners))


@declare("CrossCoreWaitFlag", Pipe.S, "i", "CrossCoreWaitFlag({0})")
@declare("CrossCoreWaitFlagOn", Pipe.S, "i", "CrossCoreWaitFlag<{mode[0]}, PIPE_{mode[1]}>({0})")
def wait_across(core: Core, number: int, modes: str = "210", pipe: str = "S") -> None:
    """On the A2, sets in any one mode release it, and it stops the whole core. The 950 names a mode and a pipe."""
    _check_cross_core(core, "CrossCoreWaitFlag", number)
    _await(core, [[core.counters[x, mode, number] for x in _partners(core, mode)] for mode in modes], pipe)


def _await(core: Core, by_mode: Sequence[Sequence[Counter]], pipe: str) -> None:
    def receive(queue: Queue, work: Work) -> bool:
        counters = next((x for x in by_mode if x and all(counter.signals for counter in x)), None)
        if counters is None:
            return False
        passed = 1 + max(x.known[core.waits] for x in core.queues.values())
        for counter in counters:
            queue.learn(*counter.signals.popleft()[:2])
            counter.taken_by.append(passed)
        queue.known[core.waits] = passed
        return True

    core.issue(Work("CrossCoreWaitFlag", Pipe(pipe), gate=receive, wakes=()))


def _one_partner(core: Core, name: str, number: int) -> tuple[Core, int]:
    """In mode 4, a cube core adds 16 to an id for its second vector core. The counters are those of mode 2."""
    within(core, name, _CROSS_CORE_IDS + 16 * (core.kind == "cube"), flag_id=number)
    if len(partners := _partners(core, "2")) <= number // 16:
        raise core.fault("wrong-core", f"`{name}` needs a mixed kernel, with a cube core and a vector core")
    return partners[number // 16], number % 16


@declare("CrossCoreSetOneFlag", Pipe.S, "i", "CrossCoreSetFlag<4, PIPE_{mode[0]}>({0})")
def set_for_one(core: Core, number: int, pipe: str) -> None:
    partner, number = _one_partner(core, "CrossCoreSetFlag", number)
    _signal(core, [partner], number, "2", pipe)


@declare("CrossCoreWaitOneFlag", Pipe.S, "i", "CrossCoreWaitFlag<4, PIPE_{mode[0]}>({0})")
def wait_for_one(core: Core, number: int, pipe: str) -> None:
    partner, number = _one_partner(core, "CrossCoreWaitFlag", number)
    _await(core, [[core.counters[partner, "2", number]]], pipe)


@declare("SyncAll", Pipe.S, "", "SyncAll<{mode[0]}>()")
def sync_all(core: Core, is_for_vector_cores: str) -> None:
    """Each core drains its pipes, and waits until all the others have."""
    partners = [x for x in core.group.cores if x.kind == "vector" or is_for_vector_cores == "false"]
    if core in partners:
        pipe_barrier(core, "ALL")
        _signal(core, partners, 0, "all", "S")
        _await(core, [[core.counters[x, "all", 0] for x in partners]], "S")


@declare("Trap", Pipe.S, "", "Trap()")
def trap(core: Core) -> None:
    raise core.fault("trap", "the kernel stops itself here")


# The hardware orders these with the instructions round them, so each of those captures the state when it is issued.


@declare("SetMaskCount", Pipe.S, "", "SetMaskCount()")
def set_mask_count(core: Core) -> None:
    core.counts_lanes = True


@declare("SetMaskNorm", Pipe.S, "", "SetMaskNorm()")
def set_mask_norm(core: Core) -> None:
    core.counts_lanes = False


@declare("ResetMask", Pipe.S, "", "ResetMask()")
def reset_mask(core: Core) -> None:
    core.mask = ALL_LANES


@declare("SetVectorMask", Pipe.S, "i", "SetVectorMask<half, MaskMode::{mode[0]}>({0})")
def set_vector_mask(core: Core, length: int, mode: str) -> None:
    """The mode says how to write the register, and does not switch how it is read."""
    within(core, "SetVectorMask", 2**32 - 1 if mode == "COUNTER" else 2**64 - 1, length=length)
    core.mask = length if mode == "COUNTER" else (1 << min(length, 128)) - 1


@declare("SetVectorMaskWords", Pipe.S, "ii", "SetVectorMask<half>({0}, {1})")
def set_vector_mask_words(core: Core, high: int, low: int) -> None:
    core.mask = high % 2**64 << 64 | low % 2**64


# While it is set, the control register decides whether a cast saturates. Only `Reg::Convert` needs it clear.
declare("OverruleCasts", Pipe.S, "i", "SetCtrlSpr<60, 60>({0})")(lambda core, bit: None)


@declare("SetAtomic", Pipe.S, "", "SetAtomic{mode[0]}<{mode[1]}>()")
def set_atomic(core: Core, combine: str, element: str) -> None:
    if element not in ("int8_t", "int16_t", "int32_t", "half", "bfloat16_t", "float"):
        raise core.fault("unsupported-dtype", f"{core.chip.name} has no `SetAtomic{combine}` on {element}")
    core.atomic = f"{combine} {element}"


@declare("DisableDmaAtomic", Pipe.S, "", "DisableDmaAtomic()")
def disable_dma_atomic(core: Core) -> None:
    core.atomic = ""


@declare("KeepInfinities", Pipe.S, "i", "SetCtrlSpr<48, 48>({0})")
def keep_infinities(core: Core, bit: int) -> None:
    core.saturates = not bit


@declare("SaveSaturation", Pipe.S, "", "const int64_t control_bit_48 = GetCtrlSpr<48, 48>()")
def save_saturation(core: Core) -> None:
    core.saved_saturates = core.saturates


@declare("RestoreSaturation", Pipe.S, "", "SetCtrlSpr<48, 48>(control_bit_48)")
def restore_saturation(core: Core) -> None:
    core.saturates = core.saved_saturates
