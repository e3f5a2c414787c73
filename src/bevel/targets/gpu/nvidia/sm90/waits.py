"""Moves the wait for each wgmma as late as it can go, so that the matrix units work while the threads do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import TRUE, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.nvidia.machine import WARP_GROUP
from bevel.targets.gpu.nvidia.sm90.ops import BULK_WAIT, MBARRIER_ARRIVE, MBARRIER_WAIT, WGMMA_WAIT
from bevel.targets.gpu.nvidia.sm90.wgmma import accumulates_apart
from bevel.targets.gpu.ops import is_shared

_SHORT_RING, _DEEP_RING = 3, 4  # stages
_STOPS = (ops.FOR, ops.WHILE, ops.GEMM, ops.BARRIER, MBARRIER_WAIT, MBARRIER_ARRIVE, BULK_WAIT)


@compiler_pass("pipeline", optional=True)
def delay_waits(kernel: Kernel, options: Options) -> Kernel:
    """Wait for a matmul only when its result is needed, even in the next iteration, and give back its operands then.

    The K loop of a matmul becomes: start matmul t, wait until only it is in flight, release the buffers of t - 1.
    """
    return _Delayer(kernel).run() if any(map(_is_asynchronous, kernel.body.walk())) else kernel


def _is_asynchronous(op: Op) -> bool:
    return "wgmma" in op.attrs and not accumulates_apart(op)


def _must_finish(matmul: Op, op: Op) -> bool:
    out, left, right, _ = matmul.args
    if _is_asynchronous(op):  # matmuls into the same registers follow one another by themselves
        return out in op.factors or op.args[0] in (left, right) or (op.args[0] is out and op.args[3] is not out)
    if op.kind is MBARRIER_WAIT:
        return False
    return any(x.kind in _STOPS or not {out, left, right}.isdisjoint(x.args) for x in with_nested(op))


def _refills(top: Op, matmul: Op) -> bool:
    """Whether threads start copies into a ring that the matmul reads. They take the stage of the iteration before."""
    rings = set(map(ops.allocation_of, matmul.factors))
    return any("runs_ahead" in op.attrs and not rings.isdisjoint(ops.buffers_written(op)) for op in with_nested(top))


def _gives_back(op: Op, matmul: Op) -> bool:
    return op.kind is MBARRIER_ARRIVE and not set(op.args).isdisjoint(matmul.factors)


@dataclass
class _Flight:
    """A matmul that has started, the buffers that its wait must name, and the barriers to arrive at afterwards."""

    matmul: Op
    buffers: list[Value]
    releases: list[Sequence[Value]] = field(default_factory=list)
    may_be_absent: bool = False  # it is the iteration before's. The first has none, and then its indices are -1.
    holds_a_stage: bool = False  # that threads will refill, once all have seen it end


class _Delayer(Rewriter):
    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        self.env.update(zip(region.params, args))
        flights = self.walk(region.ops, [])
        self.finish(flights, len(flights))
        return self.each(region.yields)

    def walk(self, sequence: Sequence[Op], flights: list[_Flight]) -> list[_Flight]:
        for op in sequence:
            readers = [x for x in flights if _gives_back(op, x.matmul) and not x.may_be_absent]
            if readers:
                readers[-1].releases.append(self.each(op.args[:2]))
                continue
            if not op.is_pure and op.kind is not MBARRIER_ARRIVE:
                ends = [_must_finish(x.matmul, op) or (x.holds_a_stage and _refills(op, x.matmul)) for x in flights]
                self.finish(flights, max((k + 1 for k, does in enumerate(ends) if does), default=0))
            self.visit_all([op])
            if _is_asynchronous(op):
                flights.append(_Flight(op, self.each([op.args[0], *filter(is_shared, op.factors)])))
        return flights

    def finish(self, flights: list[_Flight], count: int) -> None:
        b, done, attrs = self.b, flights[:count], given(in_both="paired" in self.kernel.attrs)
        del flights[:count]
        if done:
            b.loc = done[-1].matmul.loc
            b.emit(WGMMA_WAIT, [x for flight in done for x in flight.buffers], {"pending": len(flights)})
        if any(flight.holds_a_stage for flight in done):
            b.emit(ops.BARRIER)
        for flight in done:
            for barriers, index in flight.releases:
                is_owed = b(ops.LE, 0, index) if flight.may_be_absent else TRUE
                b.branch(is_owed, lambda: b.emit(MBARRIER_ARRIVE, [barriers, index], attrs))

    def visit(self, op: Op) -> Sequence[Value]:
        if _is_asynchronous(op):
            return self.copy(op, None, {**op.attrs, "unawaited": True})
        last = _outlasting_iteration(op, self.kernel.attrs["threads"]) if op.kind is ops.FOR else None
        return self.copy(op) if last is None else self.rotate(op, last)

    def rotate(self, loop: Op, last: Op) -> Sequence[Value]:
        (body,), b, count = loop.regions, self.b, len(loop.results)
        after = body.ops[body.ops.index(last) :]
        barriers = self.each(op.args[0] for op in after if _gives_back(op, last))
        named = [x for x in last.factors if is_shared(x) and not x.defined_by(ops.STAGE)]
        refilled = _refills(loop, last)

        def left_over(indices: Sequence[Value]) -> list[_Flight]:
            return [_Flight(last, self.each([last.args[0], *named]), list(zip(barriers, indices)), True, refilled)]

        def iteration(*args: Value) -> list[Value]:
            self.env.update(zip(body.params, args))
            flights = self.walk(body.ops, left_over(args[1 + count :]))
            self.finish(flights, len(flights) - 1)
            return [*self.each(body.yields), *(index for _, index in flights[0].releases)]

        args = [*self.each(loop.args), *[const(-1)] * len(barriers)]
        region = b.region([x.type for x in (args[0], *args[3:])], iteration, is_loop=True)
        results = b.emit(ops.FOR, args, loop.attrs, regions=[region])
        self.finish(left_over(results[count:]), 1)
        return results[:count]


def _outlasting_iteration(loop: Op, threads: int) -> Op | None:
    """The loop's last matmul, if it can stay in flight until the next iteration has started its first."""
    body = [op for op in loop.body.ops if not op.is_pure]
    matmuls = [position for position, op in enumerate(body) if _is_asynchronous(op)]
    if not matmuls:
        return None
    last = body[matmuls[-1]]
    if len(matmuls) > 1 and _refills(loop, last):
        return None  # it would take a second barrier, and ptxas then serialises every matmul of the loop
    between = [op for op in body[matmuls[-1] + 1 :] + body[: matmuls[0] + 1] if op.kind is not MBARRIER_ARRIVE]

    # With one matmul an iteration, a second warp group fills the gaps, and a short ring had better be refilled sooner.
    fewest = _DEEP_RING if len(matmuls) == 1 and threads > WARP_GROUP else 2

    def lasts(buffer: Value) -> bool:
        stage = buffer.defined_by(ops.STAGE)
        least = _SHORT_RING if _refills(loop, last) else fewest
        return stage.args[0].shape[0] >= least if stage and buffer.op in body else buffer.op not in body

    is_free = not any(_must_finish(last, op) for op in between) and not any(
        _refills(op, last) for op in body[: matmuls[0]]
    )
    return last if is_free and all(map(lasts, [last.args[0], *filter(is_shared, last.factors)])) else None
