"""Turns thread-level code into parallel loops over the threads, which every target can run.

Threads go in lockstep. Statements that differ between threads are gathered into *runs*, and each run is one parallel
loop. A run ends at a barrier, at a statement of the whole block, and where one thread might use what another wrote to a
shared buffer, so such code needs no barriers of its own, as in TileLang. A value that outlives its run waits in a
buffer with one element for each thread, and a branch that spans several runs becomes their mask.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from bevel.analysis.footprints import values_used, with_nested
from bevel.errors import BevelError
from bevel.frontends.tile.values.buffers import PER_THREAD
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const, whole_box
from bevel.ir.rewrite import OnDemand, Rewriter, without_dead_code
from bevel.ir.types import I32, I64, Type

_COLLECTIVE = (ops.COPY_IN, ops.COPY_OUT, ops.GEMM, ops.REDUCE_INTO, ops.SCAN_INTO, ops.PARALLEL)
TEMPORARY = "temporary"  # a scope: what the IR calls `local`, which until this step means that each thread has its own
Mask = tuple[Value, ...]


def expand_threads(kernel: Kernel, thread: Value, count: int, keeps_barriers: bool) -> Kernel:
    """The loops run in order, so only `check` needs the barriers."""
    _Divergence(kernel, thread)  # only for its errors, which apply to dead code too
    # A variable that carries a name which nothing reads must not make a loop look as if it needed threads.
    kernel = dataclasses.replace(kernel, body=without_dead_code(kernel.body))
    return _Expander(kernel, _Divergence(kernel, thread), thread, count, keeps_barriers).run(threads=count)


class _Divergence:
    """What differs between threads: `values` holds values and per-thread buffers, and `ops` what each thread does."""

    def __init__(self, kernel: Kernel, thread: Value) -> None:
        self.values, self.ops = {thread}, set[Op]()
        size, self.has_threads = None, True
        while size != (size := len(self.values) + len(self.ops)):
            self._visit(kernel.body, False)

    def _visit(self, region: Region, diverged: bool) -> None:
        for op in region.ops:
            differs = not self.values.isdisjoint(op.operands)
            if op.kind in _COLLECTIVE and (diverged or differs):
                message = "the whole block does this together, but here its threads may disagree"
                hint = "keep the thread's index out of its operands and of the conditions around it"
                raise BevelError("divergent-collective", message, op.loc, hint)
            if op.kind is ops.BARRIER and "threads" in op.attrs:
                self.has_threads = op.attrs["threads"] > 1
            elif op.kind is ops.PARALLEL:
                differs = self._needs_threads(op)
            elif op.kind is not ops.ALLOC and not op.is_pure:
                differs |= diverged or (self.has_threads and op.kind in (ops.ATOMIC, ops.FETCH_UPDATE))
                differs |= any(not self.values.isdisjoint(inner.yields) for inner in op.regions)
            if differs:
                self.ops.add(op)
                self.values.update(op.results, *(inner.params for inner in op.regions))
                self.values.update(x for x in ops.buffers_written(op) if x.type.scope == PER_THREAD)
            for inner in op.regions if differs or op.kind is not ops.PARALLEL else ():
                self._visit(inner, differs)

    def _needs_threads(self, loop: Op) -> bool:
        """A loop that keeps nothing in its threads from one iteration to the next needs none."""
        inside = list(with_nested(loop))
        own = {op.result for op in inside if op.kind is ops.ALLOC and op.result.type.elements == 1}
        kept = (x for op in inside for x in ops.buffers_written(op) if x.type.scope == PER_THREAD and x not in own)
        allocates = any(op.kind is ops.ALLOC and op.result not in own for op in inside)
        return allocates or any(True for _ in kept) or not self.values.isdisjoint(values_used(loop))


def _shared_accesses(tops: Iterable[Op]) -> list[Op]:
    inside = (op for top in tops for op in with_nested(top))
    return [op for op in inside if op.kind in ops.ELEMENT_OPS and op.buffer.type.scope != PER_THREAD]


def _clash(earlier: Iterable[Op], later: Sequence[Op], thread: Value) -> bool:
    """Whether one thread's access might have to wait for another's: not if `thread` is the same index of both."""

    def is_own(x: Op, y: Op) -> bool:
        return any(one is other is thread for one, other in zip(x.indices, y.indices))

    conflicts = ((x, y) for x in earlier for y in later if x.buffer is y.buffer and not is_own(x, y))
    return any(x.kind is not y.kind or (x.kind is ops.PUT and x is not y) for x, y in conflicts)


def _spans_runs(op: Op, thread: Value) -> bool:
    inside, accesses = list(with_nested(op)), _shared_accesses([op])
    if any(x.kind is ops.BARRIER or (x.kind is ops.ALLOC and x.result.type.scope != PER_THREAD) for x in inside):
        return True
    return _clash(accesses, accesses, thread)


class _ForThread(OnDemand[Value]):
    """An old value, as the current thread has it."""

    def __init__(self, owner: _Expander) -> None:
        super().__init__()
        self.owner = owner

    def inputs(self, value: Value) -> Iterable[Value]:
        if value in self.owner.env:
            return ()
        return [self.owner.aliases[value]] if value in self.owner.aliases else super().inputs(value)

    def compute(self, value: Value) -> Value:
        owner = self.owner
        if isinstance(value, Const) or value in owner.env:
            return owner.env.get(value, value)
        if value in owner.aliases:
            return self.memo[owner.aliases[value]]
        if value in owner.waiting:
            return owner.b.get(owner.of_these_threads(owner.waiting[value]), [owner.env[owner.thread]])
        assert value.op is not None
        return owner.b.emit(value.op.kind, [self.memo[arg] for arg in value.op.args], value.op.attrs)[0]


class _Expander(Rewriter):
    def __init__(self, kernel: Kernel, varying: _Divergence, thread: Value, count: int, keeps_barriers: bool) -> None:
        super().__init__(kernel)
        self.keeps_barriers = keeps_barriers
        self.varying, self.thread, self.count, self.f = varying, thread, count, Builder()
        self.waiting: dict[Value, Value] = {}  # the buffer of each value whose run has ended
        self.aliases: dict[Value, Value] = {}
        self.mask: Mask = ()
        self.is_in_a_loop = False  # over threads, or one that needs none

    def __getitem__(self, value: Value) -> Value:
        return self.env.get(value) or _ForThread(self)[value]

    def visit_all(self, sequence: Iterable[Op]) -> None:
        if self.is_in_a_loop:
            return super().visit_all(sequence)
        run: list[Op] = []
        for op in sequence:
            differs = op in self.varying.ops
            if op.is_pure or op.kind is ops.ALLOC:
                super().visit_all([] if differs else [op])
            elif differs and op.kind is not ops.PARALLEL and not _spans_runs(op, self.thread):
                if _clash(_shared_accesses(run), _shared_accesses([op]), self.thread):
                    self.emit_run(run)
                run.append(op)
            else:
                self.emit_run(run)
                self.b.loc = op.loc
                if op.kind is ops.BARRIER:
                    self.count = op.attrs.get("threads", self.count)  # a dialect may change their number
                    self.visit(op)
                elif differs and op.regions:
                    _LOWERINGS[op.kind](self, op)
                else:
                    super().visit_all([op])
        return self.emit_run(run)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC and op.result in self.varying.values:
            if op.result not in self.env:
                self.env[op.result] = self.b.alloc(op.result.dtype, (*op.shape, self.count), "thread")
            return [self.env[op.result]]
        if op.kind is ops.ALLOC and op.attrs["scope"] == TEMPORARY:
            return self.copy(op, None, {**op.attrs, "scope": "local"})
        if op.kind in ops.ELEMENT_OPS and op.buffer in self.varying.values:
            self.of_these_threads(self[op.buffer])
            if len(op.indices) == len(op.buffer.shape):
                return self.copy(op, [*op.args, self.thread])
            flat = Expr(self.f, op.args[-1]).to(I64) * self.count + Expr(self.f, self.thread).to(I64)
            return self.copy(op, [*op.args[:-1], flat.value])
        if op.kind is ops.BARRIER:
            return self.b.emit(ops.BARRIER) if self.keeps_barriers and not self.is_in_a_loop else []
        was, self.is_in_a_loop = self.is_in_a_loop, self.is_in_a_loop or op.kind is ops.PARALLEL
        results = self.copy(op)
        self.is_in_a_loop = was
        return results

    def of_these_threads(self, buffer: Value) -> Value:
        if buffer.shape[-1] != self.count:
            message = f"`{buffer.name or 'a value'}` differs between threads, and is used where there are other threads"
            raise BevelError("bad-scope", message, self.b.loc, "keep it in a shared buffer")
        return buffer

    def each_thread(self, run: Sequence[Op], kept: dict[Value, Value], mask: Mask) -> None:
        """One parallel loop, after which each value of `kept` is in its buffer."""
        env = self.env

        def active() -> None:
            self.visit_all(run)
            for value, buffer in kept.items():
                self.b.put(buffer, [self.env[self.thread]], self[value])

        def visit(at: tuple[Value, ...]) -> None:
            self.env = {**env, self.thread: at[0]}
            self.b.branch(self.b.all(self.each(mask)), active)

        self.is_in_a_loop = True
        self.b.parallel((self.count,), whole_box((self.count,)), visit)
        self.env, self.is_in_a_loop = env, False

    def per_thread(self, value: Value) -> Value:
        buffer = self.b.alloc(value.dtype, (self.count,), "thread")
        buffer.name = value.name
        return buffer

    def emit_run(self, run: list[Op]) -> None:
        if run:
            super().visit_all(op for top in run for op in with_nested(top) if op.kind is ops.ALLOC)
            self.b.loc = run[0].loc
            kept = {result: self.per_thread(result) for op in run for result in op.results}
            self.each_thread(run, kept, self.mask)
            self.waiting.update(kept)
            run.clear()

    def under(self, condition: Value, region: Region, results: Sequence[Value] = ()) -> None:
        """Rewrite a region for the threads that meet the condition, and keep what it yields in `results`."""
        outer, self.mask = self.mask, (*self.mask, condition)
        self.visit_all(region.ops)
        for value, buffer in zip(region.yields, results):
            self.each_thread((), {value: buffer}, self.mask)
        self.mask = outer

    def lower_if(self, op: Op) -> None:
        buffers = [self.per_thread(result) for result in op.results]
        self.under(op.condition, op.regions[0], buffers)
        self.under(self.f.negate(op.condition), op.regions[1], buffers)
        self.waiting.update(zip(op.results, buffers))

    def largest(self, buffer: Value) -> Value:
        most = self.b.alloc(buffer.dtype, (), "fragment")
        self.b.emit(ops.REDUCE_INTO, [most, buffer], {"shape": (), "axis": 0, "combine": "max"})
        return self.b.get(most, ())

    def uniform_loop(self, iterations: Value, region: Region, counter: Value, condition: Value) -> None:
        def body(new: Value) -> None:
            self.env[counter] = new
            self.under(condition, region)

        self.b.loop(const(0, iterations.dtype), iterations, 1, body)

    def lower_for(self, op: Op) -> None:
        """Every thread runs as many iterations as the one with the most."""
        f, iteration = self.f, Value(Type(I64))
        start, stop, step = (Expr(f, bound).to(I64) for bound in op.bounds)
        iterations = (Expr(f, f.all(self.mask)) & (step > 0) & (start < stop)).choose((stop - start - 1) / step + 1, 0)
        self.each_thread((), {iterations.value: (counts := self.per_thread(iterations.value))}, ())
        self.aliases[op.counter] = (start + Expr(f, iteration) * step).to(op.start.dtype).value
        self.uniform_loop(self.largest(counts), op.body, iteration, (Expr(f, iteration) < iterations).value)

    def lower_while(self, op: Op) -> None:
        f, (test, body), is_going = self.f, op.regions, Value(Type(I32))
        going = self.waiting[is_going] = self.per_thread(is_going)
        self.each_thread((), {f.cast(f.all(self.mask), I32, unsigned=True): going}, ())
        active, answer = f(ops.NE, is_going, 0), Region((), test.ops, [f.cast(test.yields[0], I32, unsigned=True)])

        def anyone() -> list[Value]:
            self.under(active, answer, [going])
            return [self.b(ops.NE, self.largest(going), 0)]

        self.b.loop_while(anyone, lambda: self.under(active, body), [])

    def lower_parallel(self, op: Op) -> None:
        """Iteration k goes to thread k modulo their number."""
        f, iteration = self.f, Value(Type(I64))
        extents = [Expr(f, hi).to(I64) for _, hi in op.box()]
        total = math.prod(extents[1:], start=extents[0])
        rest = number = Expr(f, iteration) * self.count + Expr(f, self.thread).to(I64)
        for index, extent in reversed(list(zip(op.body.params, extents))):
            self.aliases[index] = rest.apply(ops.REMU, rest, extent).to(I32).value
            rest = rest.apply(ops.DIVU, rest, extent)
        iterations = (total + (self.count - 1)) / self.count
        self.uniform_loop(self[iterations.value], op.body, iteration, (number < total).value)


_LOWERINGS = {
    ops.IF: _Expander.lower_if,
    ops.FOR: _Expander.lower_for,
    ops.WHILE: _Expander.lower_while,
    ops.PARALLEL: _Expander.lower_parallel,
}
