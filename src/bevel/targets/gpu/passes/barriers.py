"""Barriers, from what each statement reads and writes in shared and global memory."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bevel.analysis.footprints import Footprints, Root, with_nested
from bevel.analysis.uses import use_counts
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.rewrite import Rewriter
from bevel.passes.runner import Options
from bevel.targets.gpu.instructions import STMATRIX
from bevel.targets.gpu.ops import COPY_ASYNC, EACH_THREAD, WAIT, is_shared
from bevel.targets.gpu.passes.aliasing import Aliasing
from bevel.targets.gpu.passes.shared_memory import check_room


class _Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    REDUCE = enum.auto()  # a relaxed atomic whose result is not used; it commutes with others of its combiner
    CHECK = enum.auto()  # an assertion that only some threads evaluate; no later access may start until it has held
    PAST_READ = enum.auto()  # of a pipeline's buffer in an earlier iteration: that stage is due to be refilled
    ISSUE = enum.auto()  # an asynchronous copy starts; it counts as a write at the wait


_STORES = ops.PUT, STMATRIX
_SHARED_USES = {COPY_ASYNC: _Use.ISSUE} | dict.fromkeys(_STORES, _Use.WRITE)


class Touch(NamedTuple):
    use: _Use
    is_shared: bool
    place: Root  # a buffer, or the argument that a pointer derives from
    combine: str = ""
    releases: bool = False  # all threads' earlier accesses must come first
    acquires: bool = False  # all threads' later accesses must come after
    owners: int = 0  # which map from addresses to threads it follows, if that is known


Pending = frozenset[Touch]  # since the last barrier


def _statements(region: Region) -> Iterable[Op]:
    """The ops that all threads run alike."""
    for op in region.ops:
        yield op
        for inner in op.regions if op.kind is not EACH_THREAD else ():
            yield from _statements(inner)


def _past(accesses: Pending) -> Pending:
    """As a later iteration sees them."""
    return frozenset(x._replace(owners=max(x.owners, 0)) for x in accesses)


def _bytes(buffer: Value) -> range:
    assert buffer.op is not None
    return range(buffer.op.attrs["offset"], buffer.op.attrs["offset"] + buffer.type.size)


class BarrierInserter(Rewriter):
    """A barrier goes before each statement that might touch what another thread has touched since the last one.

    That holds for global memory too, atomics included, since a program's accesses take effect in order. Two arguments
    are taken not to overlap, which is then required of the launch. An atomic releases or acquires for its own thread
    alone, so a barrier before or after it extends that to the block.
    """

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel)
        check_room(kernel)
        self.footprints, self.aliasing, self.assumed = (
            Footprints(kernel),
            Aliasing(kernel, options),
            set[frozenset[Root]](),
        )
        self.before: dict[Op, bool] = {}
        self.used, self.top_level = use_counts(kernel.body), set(_statements(kernel.body))
        self._units: dict[Op, list[Pending]] = {}
        early = (op for op in kernel.body.walk() if "runs_ahead" in op.attrs)
        self.ahead = {x for op in early for x in with_nested(op) if x.kind in _STORES and is_shared(x.buffer)}
        self.landing: dict[Op, Pending] = {}
        for loop in kernel.body.walk():
            for wait in (op for region in loop.regions for op in region.ops if op.kind is WAIT):
                copies = (op for op in with_nested(loop) if op.kind is COPY_ASYNC or op in self.ahead)
                self.landing[wait] = frozenset(Touch(_Use.WRITE, True, op.args[0]) for op in copies)
        self.unpublished: dict[Op, set[Root]] = {}  # the buffers that were written since the last barrier
        self.walk(kernel.body, frozenset())

    def own(self, op: Op) -> Iterable[Touch]:
        if op.kind is ops.ATOMIC:
            order = op.attrs.get("order", "acq_rel")
            releases, acquires = order in ("release", "acq_rel"), order in ("acquire", "acq_rel")
            use, combine = self.atomic_use(op)
            yield from (Touch(use, False, x, combine, releases, acquires) for x in self.footprints.roots(op.args[0]))
        elif op.kind is ops.FETCH_UPDATE and is_shared(op.args[0]):
            use, combine = self.atomic_use(op)
            yield Touch(use, True, op.args[0], combine)
        elif op.kind is ops.ASSERT and op not in self.top_level:
            yield Touch(_Use.CHECK, False, None)
        elif "touches_memory" in op.attrs:
            is_pure = "pure" in op.attrs
            yield Touch(_Use.READ if is_pure else _Use.WRITE, False, None)
        else:
            use = _Use.ISSUE if op in self.ahead else _SHARED_USES.get(op.kind, _Use.READ)
            yield from (Touch(use, True, x) for x in op.args if is_shared(x))
        if op.kind in (ops.LOAD, ops.STORE, COPY_ASYNC):
            use, pointer = _Use.WRITE if op.kind is ops.STORE else _Use.READ, op.pointer
            owners = op.attrs.get("owners", 0)
            yield from (Touch(use, False, root, owners=owners) for root in self.footprints.roots(pointer))

    def atomic_use(self, op: Op) -> tuple[_Use, str]:
        combine = op.attrs["combine"]
        if combine in ops.COMBINERS and op.result not in self.used:
            return _Use.REDUCE, combine
        return _Use.READ if combine == "read" else _Use.WRITE, ""

    def units(self, op: Op) -> list[Pending]:
        """The accesses of each statement in it."""
        if op not in self._units:
            self._units[op] = self._find_units(op)
        return self._units[op]

    def _find_units(self, op: Op) -> list[Pending]:
        if op.regions and op.kind is not EACH_THREAD:
            return [unit for region in op.regions for inner in region.ops for unit in self.units(inner)]
        if op.regions and (barrier := next((x for x in with_nested(op) if x.kind is ops.BARRIER), None)):
            raise BevelError("divergent-barrier", "threads may diverge here, so they cannot all meet", barrier.loc)
        found = frozenset(access for inner in with_nested(op) if not inner.is_pure for access in self.own(inner))
        return [found] if found else []

    def conflict(self, earlier: Touch, later: Touch) -> bool:
        uses = {earlier.use, later.use}
        if earlier.is_shared != later.is_shared or later.use is _Use.CHECK:
            return False
        if earlier.use is _Use.CHECK or earlier.acquires or later.releases:
            return True
        if uses <= {_Use.READ, _Use.PAST_READ} or (uses == {_Use.REDUCE} and earlier.combine == later.combine):
            return False
        if earlier.owners and earlier.owners == later.owners:
            return False
        one, other = earlier.place, later.place
        if earlier.is_shared and one is not None and other is not None:
            # A pipeline gives a copy in flight a stage of its own, so only earlier users of the buffer hold it up.
            has_own_stage = later.use is _Use.ISSUE and earlier.use is not _Use.PAST_READ and one is other
            if earlier.use is _Use.ISSUE or has_own_stage:
                return False
            return max(_bytes(one).start, _bytes(other).start) < min(_bytes(one).stop, _bytes(other).stop)
        if not self.aliasing.are_apart([one], [other]):
            return True
        if (pair := frozenset((one, other))) not in self.assumed:
            self.assumed.add(pair)
            self.requirements |= self.aliasing.requirements([one], [other])
        return False

    def any_conflict(self, earlier: Pending, later: Pending) -> bool:
        def in_order(accesses: Pending) -> list[Touch]:  # shared first: a barrier for those saves an assumption
            return sorted(
                accesses, key=lambda x: (not x.is_shared, x.place.serial if x.place else -1, x.use.value, x[3:])
            )

        return any(self.conflict(x, y) for x in in_order(earlier) for y in in_order(later))

    def is_one_statement(self, op: Op) -> bool:
        """Then one barrier before it serves, and none is needed on each iteration or in each arm."""
        if op.kind not in ops.CONTROL:
            return True
        units = self.units(op)
        pairs = itertools.combinations(units, 2) if op.kind is ops.IF else itertools.product(map(_past, units), units)
        has_fences = any(inner.kind in (ops.BARRIER, WAIT) for inner in with_nested(op))
        if has_fences or any(self.any_conflict(*pair) for pair in pairs):
            return False
        # A loop under a branch may still meet its own earlier iterations.
        return op.kind is not ops.IF or all(self.is_one_statement(x) for arm in op.regions for x in arm.ops)

    def walk(self, region: Region, pending: Pending) -> Pending:
        for op in region.ops:
            if op.is_pure:
                continue
            self.unpublished[op] = {x.place for x in pending if x.use is _Use.WRITE}
            if op.kind is ops.BARRIER:
                pending = frozenset()
            elif op.kind.is_concurrent:  # the producer and its buffers answer to their own barriers
                pending = self.walk(op.regions[1], frozenset())
            elif op.kind is WAIT:
                pending = self.aged(pending, op) | self.landing[op]
            elif self.is_one_statement(op):
                accesses = frozenset[Touch]().union(*self.units(op))
                self.before[op] = self.any_conflict(pending, accesses)
                pending = accesses if self.before[op] else pending | accesses
            elif op.kind is ops.IF:
                pending = frozenset[Touch]().union(*(self.walk(arm, pending) for arm in op.regions))
            else:
                pending = self.walk_loop(op, pending)
                for wait in (inner for inner in op.regions[0].ops if inner.kind is WAIT):
                    pending = self.aged(pending, wait)
        return pending

    def aged(self, pending: Pending, wait: Op) -> Pending:
        staged = {access.place for access in self.landing[wait]}
        return frozenset(
            x._replace(use=_Use.PAST_READ) if x.use is _Use.READ and x.place in staged else x for x in pending
        )

    def walk_loop(self, loop: Op, entering: Pending) -> Pending:
        while True:
            tested = self.walk(loop.regions[0], entering) if loop.kind is ops.WHILE else entering
            again = entering | _past(self.walk(loop.regions[-1], tested))
            if again == entering:
                return tested
            entering = again

    def visit(self, op: Op) -> Sequence[Value]:
        if self.before.get(op):
            self.b.emit(ops.BARRIER)
        return self.copy(op)
