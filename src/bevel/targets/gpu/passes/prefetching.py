"""Loads that cannot go through a ring in shared memory start an iteration early, into registers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from bevel.analysis.accesses import Accesses
from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Effect, Kernel, Op, Value, const, whole_box
from bevel.ir.rewrite import Rewriter
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.machine import MAX_ACCUMULATORS, VECTOR_BYTES
from bevel.targets.gpu.passes.loop_slices import LoopBody, Slicer, has_iteration
from bevel.targets.gpu.passes.pipelining import iterations, stages_asked, wants_loads_early

_MOST_REGISTERS = 64  # of one thread, for all the prefetched tiles of a loop
_FEW_REGISTERS = 12  # in a loop with no matmul or with one stage, whose occupancy is worth more
_WORD = 4  # bytes


@compiler_pass("pipeline", optional=True)
def prefetch_loads(kernel: Kernel, options: Options) -> Kernel:
    """Load the next iteration's indices, scales and other small tiles as soon as this one's have been used.

    So an index runs one iteration further ahead than the data that it addresses.
    """
    loops = [op for op in kernel.body.walk() if op.kind is ops.FOR and (wants_loads_early(op) or _is_serial(op))]
    if not loops:
        return kernel
    accesses, bodies = Accesses(kernel), [LoopBody(kernel, loop, options) for loop in loops]
    found = {body.loop: (body, loads) for body in bodies if (loads := _chosen(kernel, body, accesses))}
    return _Prefetcher(kernel, found).run() if found else kernel


def _is_serial(loop: Op) -> bool:
    """Whether each iteration reduces what it has loaded, as in a recurrence. Nothing else then hides the wait."""
    is_innermost = not loop.body.holds(ops.FOR, ops.WHILE)
    return is_innermost and iterations(loop) > 1 and loop.body.holds(ops.REDUCE_INTO, ops.SCAN_INTO)


def _chosen(kernel: Kernel, body: LoopBody, accesses: Accesses) -> list[Op]:
    threads, inside = kernel.attrs["threads"], list(body.loop.body.walk())
    if any(op.kind in (ops.FOR, ops.WHILE) and op.effect & Effect.WRITES_BUFFER for op in inside):
        return []  # the registers would be held through the whole inner loop
    accumulators = sum(math.prod(op.shape) for op in inside if op.kind is ops.GEMM) // threads
    room, chosen = min(max(MAX_ACCUMULATORS - accumulators // 2, _WORD), _MOST_REGISTERS), []
    if not wants_loads_early(body.loop) or stages_asked(kernel, body.loop) == 1:
        room = _FEW_REGISTERS
    for op in sorted(
        (op for op in body.paths if _can_start_early(op, body, accesses)), key=lambda x: math.prod(x.shape)
    ):
        room -= _registers(op, inside, threads)
        chosen += [op] * (room >= 0)
    return chosen


def _registers(load: Op, inside: list[Op], threads: int) -> int:
    """Of a vector that is spread over the rows of a product, each thread holds a quarter."""
    elements, reached = math.prod(load.shape), {load.buffer} if len(load.shape) == 1 else set()
    for loop in (op for op in inside if op.kind is ops.PARALLEL and reached):
        reads = [op for op in loop.body.ops if op.kind is ops.GET and op.buffer in reached]
        if len(loop.shape) == 2 and any(op.indices == loop.body.params[1:] for op in reads):
            return elements // (4 if any(op.kind is ops.GEMM for op in inside) else threads)
        if reads and len(loop.shape) == 1:
            reached.update(x for op in loop.body.ops for x in ops.buffers_written(op))
    return elements // threads


def _can_start_early(op: Op, body: LoopBody, accesses: Accesses) -> bool:
    if op.kind not in (ops.LOAD, *ops.COPIES_IN) or "bulk" in op.attrs or "runs_ahead" in op.attrs:
        return False
    part = body.slice_of([op])
    others = [x for x in part.work if x is not op]
    if part.carried or part.state or any(Effect.READS in x.effect for x in others) or body.obstacle(part):
        return False
    if op.kind is ops.LOAD:
        return all(x.is_pure or x is op or x in body.paths[op] for x in part.statements) and not any(
            x.op in body.paths[op] for y in part.statements for x in y.operands
        )
    # A vector of narrow elements is taken apart where it is loaded, which would wait for it there.
    access = accesses.of(op)
    is_whole = access.size >= _WORD or all(access.vector_width(axis, VECTOR_BYTES) == 1 for axis in access.axes)
    return is_whole and op.buffer.op in body.paths and body.writers[op.buffer] == [op]


def _last_user(loop: Op, scalar: Value) -> Op | None:
    """A load after it can take the same register. Any earlier, and a move at the iteration's end would wait for it.

    None if the uses lie so far apart that such a load would come too late for the first.
    """
    tops, users = loop.body.ops, [op for op in loop.body.ops if any(scalar in x.operands for x in with_nested(op))]
    is_yielded = any(scalar in region.yields for region in loop.body.walk_regions())
    if not users or is_yielded or not any(op.kind is ops.GEMM for op in loop.body.walk()):
        return None
    between = tops[tops.index(users[0]) : tops.index(users[-1])]
    gemms, passed = (
        sum(x.kind is ops.GEMM for op in sequence for x in with_nested(op)) for sequence in (tops, between)
    )
    return users[-1] if passed < gemms else None


class _Prefetcher(Rewriter):
    def __init__(self, kernel: Kernel, found: dict[Op, tuple[LoopBody, list[Op]]]) -> None:
        super().__init__(kernel)
        self.found, self.ready, self.held = found, dict[Op, Sequence[Value]](), dict[Op, Value]()
        self.operands = {x for op in kernel.body.walk() if op.kind is ops.GEMM for x in op.factors}

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.ready:
            return self.ready[op]
        if op in self.held:  # an operand goes on to shared memory, which frees the registers before the matmul
            b, source, target = self.b, self.held[op], self[op.buffer]
            b.parallel(
                op.shape, whole_box(op.shape), lambda at: b.put(target, at, b.get(source, at)), stages_operand=True
            )
            return []
        return self.prefetch(op, *self.found[op]) if op in self.found else self.copy(op)

    def prefetch(self, loop: Op, body: LoopBody, loads: list[Op]) -> Sequence[Value]:
        b, (start, stop, step) = self.b, (Expr(self.b, bound) for bound in self.each(loop.bounds))
        self.requirements.update(body.requirements(body.slice_of(loads)))
        scalars, outside, registers = [x for x in loads if x.kind is ops.LOAD], dict(self.env), dict[Value, Value]()
        after = defaultdict[Op, list[Op]](list)  # the statement that last uses each tile's registers
        for op in (x for x in loads if x not in scalars):
            registers[op.buffer] = b.alloc(op.buffer.dtype, op.shape)
            registers[op.buffer].name, users = op.buffer.name, [op]
            if op.buffer in self.operands:
                self.held[op] = registers[op.buffer]
            else:
                assert op.buffer.op is not None
                self.ready |= {op: (), op.buffer.op: [registers[op.buffer]]}
                users = [x for x in loop.body.walk() if op.buffer in x.args]
            after[next(top for top in loop.body.ops if users[-1] in with_nested(top))].append(op)

        reloaded = {op: _last_user(loop, op.result) for op in scalars}

        def load_tiles(tiles: list[Op], counter: Expr, later: int) -> None:
            slicer = _Marker(self, body, body.slice_of(tiles))
            slicer.outside, values = outside, {**registers, loop.counter: (counter + step * later).value}
            b.branch(has_iteration(counter, stop, step, later).value, lambda: slicer.iteration(values))

        def load_scalar(op: Op, counter: Expr, later: int) -> Value:
            r = Rewriter(self.kernel, b)
            r.env, b.loc = {**outside, loop.counter: (counter + step * later).value}, op.loc
            tests = [
                r[x.condition] if arm is x.regions[0] else b.negate(r[x.condition]) for x, arm in body.paths[op].items()
            ]
            exists = has_iteration(counter, stop, step, later).value
            return b.branch(b.all([exists, *tests]), lambda: r.copy(op), lambda: [const(0, op.result.dtype)])[0]

        def iteration(counter: Value, *carried: Value) -> list[Value]:
            self.env.update(zip(loop.body.params, [counter, *carried]))
            self.ready.update({op: [value] for op, value in zip(scalars, carried[len(loop.carried) :])})
            following = {op: load_scalar(op, Expr(b, counter), 1) for op in scalars if reloaded[op] is None}
            for top in loop.body.ops:
                self.visit_all([top])
                following |= {op: load_scalar(op, Expr(b, counter), 1) for op in scalars if reloaded[op] is top}
                if top in after:
                    load_tiles(after[top], Expr(b, counter), 1)
            return [*self.each(loop.body.yields), *map(following.__getitem__, scalars)]

        if after:
            load_tiles([op for tiles in after.values() for op in tiles], start, 0)
        args = [*self.each(loop.args), *(load_scalar(op, start, 0) for op in scalars)]
        region = b.region([x.type for x in (args[0], *args[3:])], iteration, is_loop=True)
        return b.emit(ops.FOR, args, loop.attrs, regions=[region])[: len(loop.results)]


class _Marker(Slicer):
    def visit(self, op: Op) -> Sequence[Value]:
        is_load = op.kind in ops.COPIES_IN and op in self.part.statements
        return self.copy(op, None, {**op.attrs, "prefetched": True}) if is_load else super().visit(op)
