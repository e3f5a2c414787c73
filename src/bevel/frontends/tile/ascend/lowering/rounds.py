"""A barrier between all cores ends a launch, and the next goes on from there. So no core waits while it runs.

All launches run one kernel, and are told their *round*. Each goes through all the loops and counts the barriers. It
does the statements of its own round, and of the others only the arithmetic on scalars. A buffer that lives across a
barrier waits in a workspace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from bevel.analysis.footprints import Footprints, values_used, whole_footprint, with_nested
from bevel.errors import BevelError
from bevel.frontends.tile.values.bounds import Parameter
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Kernel, Op, OpDef, Region, Value, const
from bevel.ir.rewrite import Rewriter, leaves
from bevel.ir.types import I32, I64, pointer_to, row_major_strides

_ALIGNMENT = 512  # bytes
_NAME = "this barrier between all cores"


def _is_barrier(op: Op) -> bool:
    """Its operands are the round, and the core's part of the workspace."""
    return op.kind is ops.BARRIER and "ends_round" in op.attrs


def _barrier_in(top: Op) -> Op | None:
    return next(filter(_is_barrier, with_nested(top)), None)


def _bytes_of(buffer: Value) -> int:
    return -(-buffer.type.elements * buffer.dtype.size // _ALIGNMENT) * _ALIGNMENT


def most_workspace(body: Region) -> int:
    """In bytes, for a cube core and its two vector cores."""
    return _ALIGNMENT + 2 * sum(_bytes_of(op.result) for op in body.walk() if op.kind is ops.ALLOC)


def barriers_in(region: Region, f: Builder) -> Expr:
    """How many a core meets, as an expression of the launch's parameters."""
    total = Expr(f, const(0, I64))
    for op in region.ops:
        if (barrier := _barrier_in(op)) is None or barrier is op:
            total += int(barrier is op)
            continue
        parts = (x for arg in op.args for x in leaves(arg, lambda inner: inner.is_pure and inner.args))
        if op.kind not in (ops.FOR, ops.IF) or not all(isinstance(x, Const | Parameter) for x in parts):
            hint = "give the loops and branches around it bounds and conditions that are the same for all cores"
            raise BevelError("unsupported-op", f"{_NAME} depends on a value of one core", barrier.loc, hint)
        inner = [barriers_in(x, f) for x in op.regions]
        if op.kind is ops.IF:
            total += Expr(f, op.condition).choose(*inner)
        else:
            start, stop, step = (Expr(f, x).to(I64) for x in op.bounds)
            total += ((start < stop) & (step > 0)).choose((stop - start - 1) / step + 1, 0) * inner[0]
    return total


def split_rounds(kernel: Kernel) -> Kernel:
    barrier = next(filter(_is_barrier, kernel.body.walk()), None)
    return kernel if barrier is None else _Splitter(kernel, barrier).run()


def _segments(sequence: Iterable[Op]) -> list[list[Op]]:
    """Runs of statements with no barrier, and between those each op that has one."""
    found: list[list[Op]] = [[]]
    for op in sequence:
        if _barrier_in(op):
            found += [[op], []]
        elif not op.is_pure:
            found[-1].append(op)
    return [segment for segment in found if segment]


def _all_segments(region: Region) -> Iterable[list[Op]]:
    for segment in _segments(region.ops):
        if _barrier_in(segment[0]):
            yield from (x for inner in segment[0].regions for x in _all_segments(inner))
        else:
            yield segment


def _overwritten(op: Op) -> Value | None:
    """The buffer that it writes whole, if any."""
    if op.kind is ops.PARALLEL and "box" not in op.named:
        puts = (x for x in op.body.ops if x.kind is ops.PUT and x.indices == op.body.params)
        return next((x.buffer for x in puts if x.buffer.shape == op.shape), None)
    is_whole = op.kind in (ops.COPY_IN, ops.GEMM, ops.REDUCE_INTO) or (op.kind is ops.PUT and not op.buffer.shape)
    return op.args[0] if is_whole else None


def _inherited(sequence: Iterable[Op], written: set[Value], loop: Op | None = None) -> set[Value]:
    """The buffers whose earlier contents these statements may read."""
    found = set[Value]()
    for op in sequence:
        found.update(set(ops.buffers_read(op)) - written)
        test = op.condition.defined_by(ops.EQ) if op.kind is ops.IF else None
        is_first = test and loop and loop.kind is ops.FOR and test.args == (loop.counter, loop.start)
        runs = op.kind is ops.FOR and all(isinstance(x, Const) for x in op.bounds) and _runs(op)
        for inner in op.regions:
            is_sure = runs or (is_first and inner is op.regions[0])
            found |= _inherited(inner.ops, written if is_sure else set(written), op)
        written.update(filter(None, [_overwritten(op)]))
    return found


def _runs(loop: Op) -> bool:
    return bool(range(*(int(x.number) for x in loop.bounds if isinstance(x, Const))))


class _Splitter(Rewriter):
    def __init__(self, kernel: Kernel, barrier: Op) -> None:
        super().__init__(kernel)
        self.barrier, self.segments = barrier, list(_all_segments(kernel.body))
        self.statements = [op for segment in self.segments for op in segment if op.kind is not ops.ALLOC]
        self.allocs = {op.result: op for segment in self.segments for op in segment if op.kind is ops.ALLOC}
        self.replayed, self.variables = self._replayed()
        self.offsets, size = dict[Value, int](), 0
        inherited = set[Value]().union(*(_inherited(x, set()) for x in self.segments)) - self.variables
        for buffer in self.allocs:
            if buffer in inherited:
                self.offsets[buffer], size = size, size + _bytes_of(buffer)
        self.passed: Value | None = None  # a variable: how many barriers
        self.is_inside = False

    def _replayed(self) -> tuple[set[Op], set[Value]]:
        """The statements that each round repeats, and the variables that only those write."""
        footprints, stored = Footprints(self.kernel), whole_footprint(self.kernel).stores

        def is_repeatable(op: Op) -> bool:
            if op.kind is ops.LOAD:
                return None not in (roots := footprints.roots(op.pointer)) | stored and stored.isdisjoint(roots)
            return op.is_pure or op.kind in (*ops.CONTROL, ops.GET, ops.PUT, ops.ALLOC)

        replayed = {op for op in self.statements if all(map(is_repeatable, with_nested(op)))}
        while True:
            others = [op for op in self.statements if op not in replayed]
            lost = {x for op in others for inner in with_nested(op) for x in (*ops.buffers_written(inner), *op.results)}
            lost |= {x for x in self.allocs if x.shape}
            if not (spoilt := {op for op in replayed if not lost.isdisjoint(self.needs(op))}):
                return replayed, self.allocs.keys() - lost
            replayed -= spoilt

    def needs(self, op: Op) -> list[Value]:
        return [part for x in values_used(op) for part in leaves(x, lambda inner: inner.is_pure)]

    def visit_all(self, sequence: Iterable[Op]) -> None:
        if self.is_inside:
            return super().visit_all(sequence)
        b = self.b
        if self.passed is None:
            b.put(passed := b.alloc(I32, ()), (), const(0))
            self.passed = passed
        for segment in _segments(sequence):
            b.loc = (first := segment[0]).loc
            if _is_barrier(first):
                b.put(self.passed, (), b(ops.ADD, b.get(self.passed, ()), 1))
            elif _barrier_in(first):
                super().visit_all(segment)
            else:
                self.segment(segment, b(ops.EQ, b.get(self.passed, ()), self[self.barrier.args[0]]))
        return None

    def segment(self, segment: list[Op], is_now: Value) -> None:
        statements = [op for op in segment if op.kind is not ops.ALLOC]
        replayed = [op for op in statements if op in self.replayed]
        used = dict.fromkeys(x for op in statements for x in self.needs(op))
        results = [x for op in replayed for x in op.results]
        buffers = [x for x in used if x in self.allocs and x not in self.variables]
        if any(x.op in self.statements and x.op not in segment and x.op not in self.replayed for x in used):
            hint = "keep it in a `T.alloc_var`"
            message = f"a value that was read from memory before {_NAME} is used after it"
            raise BevelError("unsupported-op", message, self.barrier.loc, hint)

        def in_its_round() -> list[Value]:
            inherited = _inherited(statements, whole := set[Value]())
            written = {x for op in statements for inner in with_nested(op) for x in ops.buffers_written(inner)}
            self.visit_all(self.allocs[x] for x in buffers)
            for buffer in (x for x in buffers if x in inherited or (x in self.offsets and x not in whole)):
                self.move(ops.COPY_IN, buffer)
            self.visit_all(statements)
            for buffer in (x for x in buffers if x in written and x in self.offsets):
                self.move(ops.COPY_OUT, buffer)
            return self.each(results)

        def in_others() -> list[Value]:
            self.visit_all(replayed)
            return self.each(results)

        self.is_inside = True
        self.visit_all(op for op in segment if op.results and op.results[0] in self.variables)
        env = self.env

        def arm(body: Callable[[], list[Value]]) -> list[Value]:
            self.env = dict(env)
            return body()

        found = self.b.branch(is_now, lambda: arm(in_its_round), lambda: arm(in_others))
        self.env, self.is_inside = env | dict(zip(results, found)), False

    def move(self, kind: OpDef, old: Value) -> None:
        b, buffer = self.b, self[old]
        place = b.bitcast(b(ops.ADDPTR, self[self.barrier.args[1]], self.offsets[old]), pointer_to(old.dtype))
        if old.shape:
            strides = [const(x, I64) for x in row_major_strides(old.shape)]
            b.emit(kind, [buffer, place], {"shape": old.shape}, {"strides": strides})
        elif kind is ops.COPY_IN:
            b.put(buffer, (), b.emit(ops.LOAD, [place], {"shape": ()})[0])
        else:
            b.emit(ops.STORE, [place, b.get(buffer, ())], {"shape": ()})
