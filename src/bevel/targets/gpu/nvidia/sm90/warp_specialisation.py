"""Warp specialisation: one thread fetches, as far ahead as there is room, and the others only compute.

Loads that are first and last used together share a *channel*: a ring of stages of their buffers, with two barriers
for each stage. The producer waits until a stage is empty and starts the copies, whose last byte makes it full. The
consumers wait until it is full, use it, and make it empty. Both sides keep the kernel's control flow, and count.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bevel.analysis.footprints import with_nested
from bevel.analysis.resources import peak
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.builder import Builder, given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I32, I64, Type
from bevel.passes.programs import program_loop
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.layouts import bits_for, blocked
from bevel.targets.gpu.lower.reductions import scratch_bytes
from bevel.targets.gpu.machine import VECTOR_BYTES, WARP
from bevel.targets.gpu.nvidia.machine import WARP_GROUP
from bevel.targets.gpu.nvidia.sm90.bulk_copies import FEW_ACCUMULATORS, SPARE_BYTES, has_bulk_load
from bevel.targets.gpu.nvidia.sm90.instructions import Maps
from bevel.targets.gpu.nvidia.sm90.ops import (
    BULK_WAIT,
    MBARRIER_ARRIVE,
    MBARRIER_EXPECT,
    MBARRIER_INIT,
    MBARRIER_WAIT,
    PROXY_FENCE,
    ROLES,
)
from bevel.targets.gpu.ops import combines_rows
from bevel.targets.gpu.passes.occupancy import best_stages, fills_the_gpu, may_fill_the_gpu
from bevel.targets.gpu.passes.pipelining import stages_asked
from bevel.targets.gpu.passes.shared_memory import ring_room, shared_plan, shared_resources

_ENOUGH_STAGES, _MAX_STAGES = 4, 6
_BARRIER_BYTES = 256


@compiler_pass("plan memory")
def fit_rings(kernel: Kernel, options: Options) -> Kernel:
    """Give the bulk copies back to the threads if their buffers, which share their room with nothing, would not fit."""
    marked = {op.buffer for op in kernel.body.walk() if "bulk" in op.attrs}
    if not marked:
        return kernel
    resources = shared_resources(kernel, scratch_bytes)
    transfers = _Channels(kernel).transfers
    for transfer in (x for x in transfers if x is not next(y for y in transfers if y.channel is x.channel)):
        for copy in transfer.copies:
            del resources.slots[copy.buffer]
    if peak(shared_plan(resources, marked.__contains__)) + _BARRIER_BYTES <= kernel.attrs["shared_room"]:
        return kernel

    def by_threads(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if "bulk" not in op.attrs:
            return None
        layout = blocked(op.shape, kernel.attrs["threads"], vector=VECTOR_BYTES // op.buffer.dtype.size)
        return r.copy(op, None, given(**{**op.attrs, "bulk": False}, layout=layout.threads))

    return rewrite(kernel, by_threads)


@compiler_pass("pipeline")
def specialise_warps(kernel: Kernel, options: Options) -> Kernel:
    """Give the marked loads to a producer thread, with rings of buffers and their barriers between it and the rest."""
    if not any(map(has_bulk_load, kernel.body.ops)):
        return kernel
    threads = kernel.attrs["threads"]
    regions = kernel.body.walk_regions()
    accumulators = max(sum(math.prod(op.shape) for op in region.ops if op.kind is ops.GEMM) for region in regions)
    reduces = combines_rows(kernel.body.walk())
    # Two groups with many accumulators need the producer's registers, and only a whole group can give its own away.
    is_alone = threads > WARP_GROUP and accumulators * (1 + reduces) > FEW_ACCUMULATORS * threads
    channels = _Channels(kernel)
    is_cut = channels.choose_stages(not is_alone and may_fill_the_gpu(kernel, options))
    specialiser = _Specialiser(kernel, channels)
    specialiser.requirements = fills_the_gpu(kernel) if is_cut else {}
    rings = max(sum(x.stages * x.bytes for x in channels.all if x.stages > 1), kernel.attrs.get("ring_bytes", 0))
    return specialiser.run(producers=WARP_GROUP if is_alone else WARP, ring_bytes=rings)


@dataclass(eq=False)
class _Channel:
    types: tuple[Type, ...]
    names: tuple[str | None, ...]
    bytes: int
    is_in_loop: bool
    stages: int
    first_barrier: int = 0  # the full ones, then the empty ones
    rings: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class _Transfer:
    copies: list[Op]
    first_user: Op
    last_user: Op
    channel: _Channel

    def is_read_by_threads(self, users: dict[Value, list[Op]]) -> bool:
        return any(op is not copy and "wgmma" not in op.attrs for copy in self.copies for op in users[copy.buffer])


class _Channels:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.all, self.transfers = kernel, list[_Channel](), list[_Transfer]()
        self._find(kernel.body, None, frozenset())

    def _find(self, region: Region, loop: Op | None, busy: frozenset[_Channel]) -> None:
        """Regions that do not hold one another share channels, so a loop's edge goes on where its body stops."""
        groups: dict[tuple[Op, Op], list[Op]] = defaultdict(list)
        for copy in (op for op in region.ops if not op.regions and has_bulk_load(op)):
            users = [x for x in region.ops if x is not copy and any(copy.buffer in y.args for y in with_nested(x))]
            groups[users[0], users[-1]].append(copy)
        for (first_user, last_user), copies in groups.items():
            buffers = [copy.buffer for copy in copies]
            key = tuple(x.type for x in buffers), loop is not None
            channel = next((x for x in self.all if (x.types, x.is_in_loop) == key and x not in busy), None)
            if channel is None:
                asked = stages_asked(self.kernel, loop) if loop else 1
                channel = _Channel(
                    key[0], tuple(x.name for x in buffers), sum(x.type.size for x in buffers), key[1], asked
                )
                self.all.append(channel)
            busy |= {channel}
            self.transfers.append(_Transfer(copies, first_user, last_user, channel))
        for op in (op for op in region.ops if op.kind in ops.CONTROL):
            is_over_programs = op is program_loop(self.kernel)
            for inner in op.regions:
                self._find(inner, loop if op.kind is ops.IF or is_over_programs else op, busy)

    def choose_stages(self, may_share: bool) -> bool:
        """As many as fit, since a producer needs no registers for them. True if fewer let blocks share the room."""
        loaded = {copy.buffer for transfer in self.transfers for copy in transfer.copies}
        resources = shared_resources(self.kernel)
        resources.slots = {buffer: slot for buffer, slot in resources.slots.items() if buffer not in loaded}
        staged = {op.buffer for op in self.kernel.body.walk() if "bulk" in op.attrs}
        fixed = peak(shared_plan(resources, staged.__contains__))
        fixed += sum(x.bytes for x in self.all if not x.is_in_loop)
        looping = [x for x in self.all if x.is_in_loop]
        each, asked = sum(x.bytes for x in looping), max([2, *(x.stages for x in looping)])
        room = min(self.kernel.attrs["shared_room"] - SPARE_BYTES - fixed, ring_room(self.kernel))
        most = max(min(max(asked, _MAX_STAGES), room // each), 1)
        # An iteration with several matmuls lasts long enough for one to be refilled while the others run.
        is_long = any(sum(op.kind is ops.GEMM for op in x.ops) > 1 for x in self.kernel.body.walk_regions())
        least = min(2 if is_long else _ENOUGH_STAGES, most)
        best = best_stages(
            self.kernel, range(least, most + 1), lambda count: fixed + _BARRIER_BYTES + each * count, WARP
        )
        stages, first = best if may_share else most, 0
        for channel in self.all:
            channel.stages = stages if channel.is_in_loop else 1
            channel.first_barrier, first = first, first + 2 * channel.stages
        return stages < most


class _Specialiser(Rewriter):
    def __init__(self, kernel: Kernel, channels: _Channels) -> None:
        super().__init__(kernel)
        self.channels, self.maps = channels, Maps(kernel)

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        b, channels = self.b, self.channels.all
        self.env.update(zip(region.params, args))
        self.visit_all(op for op in region.ops if op.kind is ops.REQUIRE)
        self.maps.declare(self)
        self.barriers = b.alloc(I64, (sum(2 * x.stages for x in channels),), "shared")
        self.barriers.name = "barriers"
        for channel in channels:
            transfer = next(x for x in self.channels.transfers if x.channel is channel)
            for copy, name in zip(transfer.copies, channel.names):
                b.loc = copy.loc
                channel.rings.append(b.alloc(copy.buffer.dtype, (channel.stages, *copy.shape), "shared"))
                channel.rings[-1].name = name
            for k in range(2 * channel.stages):
                count = 1 if k < channel.stages else self.kernel.attrs["threads"] // WARP << self.maps.is_paired
                b.emit(MBARRIER_INIT, [self.barriers, const(channel.first_barrier + k)], {"count": count})
        # A store is still reading its buffer when the next program starts.
        self.staged = {op.args[0] for op in region.walk() if op.kind is ops.COPY_OUT and "bulk" in op.attrs}
        self.visit_all(buffer.op for buffer in self.staged if buffer.op)
        work = [op for op in region.ops if op.kind is not ops.REQUIRE]
        b.emit(ROLES, regions=[b.region([], lambda: role(self).play(work)) for role in (_Producer, _Consumers)])
        return []


class _Role(Rewriter):
    def __init__(self, outer: _Specialiser) -> None:
        super().__init__(outer.kernel, outer.b)
        self.outer, self.env, self.transfers = outer, dict(outer.env), outer.channels.transfers
        self.counters = {channel: _counter(self.b, outer.kernel) for channel in outer.channels.all}

    def next_stage(self, channel: _Channel) -> tuple[Expr, Expr]:
        """Its place in the ring, and the parity of the round. The count wraps after two rounds."""
        b, counter, stages = self.b, self.counters[channel], channel.stages
        count = Expr(b, b.get(counter, [const(0)]))
        b.put(counter, [const(0)], count.eq(2 * stages - 1).choose(0, count + 1).value)
        return (count < stages).choose(count, count - stages), (count < stages).choose(count.like(0), 1)

    def barrier(self, channel: _Channel, slot: Expr, is_full: bool) -> list[Value]:
        return [self.outer.barriers, (slot + (channel.first_barrier + channel.stages * (not is_full))).value]


def _counter(b: Builder, kernel: Kernel) -> Value:
    in_every_thread = ((),) * bits_for(kernel.attrs["threads"])
    (counter,) = b.emit(ops.ALLOC, (), {"dtype": I32, "shape": (1,), "scope": "registers", "layout": in_every_thread})
    b.put(counter, [const(0)], const(0))
    return counter


class _Producer(_Role):
    """It keeps the scalars and the control flow. What its copies do not depend on is then dead."""

    def play(self, work: Iterable[Op]) -> None:
        self.visit_all(work)
        # A block must outlive its partner's last arrivals at its barriers.
        for channel in self.outer.channels.all if self.outer.maps.is_paired else ():
            for _ in range(channel.stages):
                self.acquire(channel)

    def acquire(self, channel: _Channel) -> Expr:
        """A new barrier counts as having just ended an odd phase, so the first round does not wait."""
        slot, parity = self.next_stage(channel)
        self.b.emit(MBARRIER_WAIT, [*self.barrier(channel, slot, is_full=False), (parity ^ 1).value])
        return slot

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        for transfer in (x for x in self.transfers if x.copies[-1] is op):
            channel = transfer.channel
            slot = self.acquire(channel)
            full = self.barrier(channel, slot, is_full=True)
            b.emit(MBARRIER_EXPECT, full, {"bytes": channel.bytes})
            for copy, ring in zip(transfer.copies, channel.rings):
                b.loc = copy.loc
                self.outer.maps.copy(self, copy, ring, slot * copy.buffer.type.elements, full)
        if op.is_pure or op.kind in ops.CONTROL or (op.kind is ops.LOAD and "volatile" not in op.attrs):
            return self.copy(op)
        return [const(0, x.dtype) for x in op.results]


class _Consumers(_Role):
    def __init__(self, outer: _Specialiser) -> None:
        super().__init__(outer)
        self.slots: dict[_Transfer, Expr] = {}
        self.users, loop = users_of_buffers(self.kernel), program_loop(self.kernel)
        self.once = set((loop.body if loop else self.kernel.body).ops)

    def play(self, work: Iterable[Op]) -> None:
        self.visit_all(work)
        for buffer in self.outer.staged:
            self.b.emit(BULK_WAIT, [self[buffer]], {"reads_only": True})

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.kind is ops.ALLOC and op.result in self.outer.staged:
            return [self[op.result]]
        if op.kind is ops.PARALLEL:
            for buffer in self.outer.staged.intersection(x for inner in with_nested(op) for x in inner.args):
                # Only a program's own stores, on its iterations round a loop, must land in order.
                b.emit(BULK_WAIT, [self[buffer]], given(reads_only=op in self.once))
        if "bulk" in op.attrs:
            if op.kind is ops.COPY_OUT:
                self.outer.maps.copy(self, op, self[op.args[0]], Expr(b, const(0)))
            return []
        for transfer in (x for x in self.transfers if x.first_user is op):
            slot, parity = self.next_stage(transfer.channel)
            self.slots[transfer] = slot
            b.emit(MBARRIER_WAIT, [*self.barrier(transfer.channel, slot, is_full=True), parity.value])
            for copy, ring in zip(transfer.copies, transfer.channel.rings):
                self.env[copy.buffer] = b(ops.STAGE, ring, slot.value)
        results = self.copy(op)
        for transfer in (x for x in self.transfers if x.last_user is op):
            empty = self.barrier(transfer.channel, self.slots[transfer], is_full=False)
            buffers = [self[copy.buffer] for copy in transfer.copies]
            if transfer.is_read_by_threads(self.users):  # a barrier alone does not order those reads before a copy
                b.emit(PROXY_FENCE)
            b.emit(MBARRIER_ARRIVE, empty + buffers, given(in_both=self.outer.maps.is_paired))
        return results
