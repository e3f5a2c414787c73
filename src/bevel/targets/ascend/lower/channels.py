"""How tiles pass between a cube core and its vector cores: which flags guard each transfer, and where.

A *channel* is a pair of cross-core flags. The sender waits for a free slot, and signals that it is full; the receiver
signals that it is free again. Transfers that do not overlap in the program share one, since both cores meet them in
the same order. A transfer has two slots in GM, but a 950's cube core may write straight into an inbox in UB.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from bevel.analysis.footprints import Footprints, is_scratch, with_nested
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.nodes import Effect, Op, Region, Value
from bevel.ir.rewrite import leaves
from bevel.targets.ascend.loops import is_on_cube
from bevel.targets.ascend.lower.a950.loops import tried
from bevel.targets.ascend.lower.skew import chained_loops
from bevel.targets.ascend.lower.tiles import Tiles
from bevel.targets.ascend.machine import chip_of
from bevel.targets.ascend.ops import CORE_STAGE, SUB_BLOCK
from bevel.targets.ascend.workspace import CHANNELS, SLOTS

# The ids after the channels'. The first two, one for each core to set, serve a transfer that found no channel.
# The last two are for the barrier between the vector cores.
TO_VECTOR_FLAG, TO_CUBE_FLAG, PAIR_FLAG = range(4 * CHANNELS, 4 * CHANNELS + 3)
_INBOX_SHARE = 6  # an inbox takes at most a part of UB in this many
Path = tuple[Op, ...]  # from a statement of the kernel's body down to an access


@dataclass(eq=False)
class Channel:
    full: int  # a flag's id; the next is for free slots
    is_to_cube: bool
    has_inbox: bool
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def slots(self) -> int:
        return 1 if self.has_inbox else SLOTS

    def pipe(self, sends: bool) -> str:
        return ("MTE3" if self.is_to_cube else "FIX") if sends else "V" if self.has_inbox else "MTE2"


@dataclass(eq=False)
class Transfer:
    """A part of the workspace that one core writes and the other reads, by these statements of one region."""

    root: Value
    is_to_cube: bool
    senders: list[Op]
    receivers: list[Op]
    steps: range  # of the program, through which it is under way
    channel: Channel | None = None
    reads_in_place: bool = False  # from the inbox

    @property
    def is_halved(self) -> bool:
        return any(
            x.defined_by(SUB_BLOCK) for x in leaves(self.receivers[0].pointer, lambda op: op.is_pure and op.args)
        )


def _paths(region: Region, path: Path = ()) -> Iterator[Path]:
    for op in region.ops:
        yield (*path, op)
        for inner in op.regions:
            yield from _paths(inner, (*path, op))


class Channels:
    def __init__(self, t: Tiles) -> None:
        self.t, self.users = t, users_of_buffers(t.kernel)
        paths = list(_paths(t.kernel.body))
        self.paths, self.first = {x[-1]: x for x in paths}, {x[-1]: k for k, x in enumerate(paths)}
        self.transfers = sorted(self._transfers(), key=lambda x: x.steps.start)
        self.chained = self._chain(chained_loops(t.kernel))
        # An inbox is not in the budget of a kernel whose tiles had to be fitted.
        has_path = ("l0c", "ub") in chip_of(t.kernel).bytes_per_cycle and "strip" not in t.kernel.attrs
        kinds = [(True, False)] * CHANNELS + [(False, has_path)] * (CHANNELS - 1) + [(False, False)]
        self.channels = [Channel(2 * k, *kind) for k, kind in enumerate(kinds)]
        for transfer in sorted(self.transfers, key=lambda x: not self._crosses_stages(x)):
            if not (has_path and self._through_inbox(transfer)):
                self._assign(transfer, transfer.steps, has_inbox=False)
        self.channels = [x for x in self.channels if x.transfers]

    def _end(self, op: Op) -> int:
        return self.first[op] + len(list(with_nested(op)))

    def _transfers(self) -> Iterator[Transfer]:
        footprints, ends = Footprints(self.t.kernel), defaultdict[Value, list[Path]](list)
        for op, path in self.paths.items():
            for root in footprints.roots(ops.pointer_of(op)) if op.kind in (*ops.ACCESSES, *ops.GLOBAL_COPIES) else ():
                if root and is_scratch(root):
                    ends[root].append(path)
        for root, paths in ends.items():
            if len({is_on_cube(x[-1]) for x in paths}) == 2:
                depth = next(k for k in itertools.count() if len({x[k] for x in paths}) > 1)
                tops = {x[depth + (x[depth].kind is CORE_STAGE)]: Effect.WRITES in x[-1].kind.effect for x in paths}
                senders, receivers = ([x for x in tops if tops[x] is writes] for writes in (True, False))
                first, last = (
                    (paths[0][depth - 1],) * 2 if paths[0][depth].kind is CORE_STAGE else (senders[0], receivers[-1])
                )
                yield Transfer(
                    root, is_on_cube(paths[-1][-1]), senders, receivers, range(self.first[first], self._end(last))
                )

    def _chain(self, pairs: dict[Op, Op]) -> set[Op]:
        """What passes between either loop's stages is then under way in both loops, so that needs channels."""
        chained, crossing = set[Op](), [x for x in self.transfers if self._crosses_stages(x)]
        for one, other in pairs.items():
            both = [x for x in crossing if x.steps.start in (self.first[one], self.first[other])]
            if len(both) <= CHANNELS and not any(pairs.get(x) is one for x in chained):
                chained.add(one)
                for transfer in both:
                    transfer.steps = range(self.first[one], self._end(other))
        return chained

    def _crosses_stages(self, transfer: Transfer) -> bool:
        return self.paths[transfer.senders[0]][:-1] != self.paths[transfer.receivers[0]][:-1]

    def _assign(self, transfer: Transfer, steps: range, has_inbox: bool) -> bool:
        """The channel that has been idle longest lets the sender run farthest ahead."""
        alike = (x for x in self.channels if (x.is_to_cube, x.has_inbox) == (transfer.is_to_cube, has_inbox))
        free = [
            x for x in alike if all(y.steps.stop <= steps.start or steps.stop <= y.steps.start for y in x.transfers)
        ]
        if free:
            transfer.steps, transfer.channel = (
                steps,
                min(free, key=lambda x: max((y.steps.stop for y in x.transfers), default=0)),
            )
            transfer.channel.transfers.append(transfer)
        return bool(free)

    def _through_inbox(self, transfer: Transfer) -> bool:
        """The accumulator is read where it lands, if only vector functions do so."""
        (store, *others), (load, *more) = transfer.senders, transfer.receivers
        if transfer.is_to_cube or others or more or (store.kind, load.kind) != (ops.COPY_OUT, ops.COPY_IN):
            return False
        *batch, _, columns = load.shape
        size = self.t.extent(load.shape) * load.buffer.dtype.size * _INBOX_SHARE
        if batch or columns != store.shape[1] or size > chip_of(self.t.kernel).spaces["ub"].bytes:
            return False
        depth = len(self.paths[load]) - 1
        uses = [x for x in self.users[load.buffer] if x is not load]
        tops = [self.paths[x][depth] if self.paths[x][:depth] == self.paths[load][:-1] else load for x in uses]
        is_vector = (
            x.kind is ops.REDUCE_INTO or (x.kind is ops.PARALLEL and not isinstance(tried(self.t, x), str))
            for x in tops
        )
        if tops and all(is_vector) and self._assign(transfer, range(transfer.steps.start, self._end(tops[-1])), True):
            transfer.reads_in_place, transfer.receivers = True, [load, tops[-1]]
            return True
        return self._assign(transfer, transfer.steps, has_inbox=True)
