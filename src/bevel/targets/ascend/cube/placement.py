"""Spells out each matmul as the cube core does it. Tiles pass between the cores as copies through the workspace.

The result is still one program. `split_cores` later gives each core its own statements, and the flags between them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from bevel.analysis.footprints import with_nested
from bevel.ir import ops
from bevel.ir.builder import Builder, given
from bevel.ir.nodes import Box, Kernel, Op, Region, Value, const, is_const, whole_box
from bevel.ir.rewrite import Rewriter, reachable
from bevel.ir.types import F16, I8
from bevel.passes.block.copies import Indices, cast_into, fill
from bevel.passes.indexing import edge_tests
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.cube.matrices import Matrix
from bevel.targets.ascend.cube.plan import FLAGS, CubePlan, needs_turning, operand_type, padded_bytes, turns
from bevel.targets.ascend.cube.vector_matmuls import gemm_as_loops, padding_zero
from bevel.targets.ascend.machine import BLOCK
from bevel.targets.ascend.ops import GROUP_BARRIER
from bevel.targets.ascend.workspace import Workspace

_HELD_SHARE = 3  # a part of L1 in this many holds operands for later matmuls


@compiler_pass("layout")
def place_matmuls(kernel: Kernel, options: Options) -> Kernel:
    """Give matmuls to the cube core, in panels that fit L1 and L0C.

    It loads an operand and stores a result itself if it can, and otherwise the vector core does. An accumulator that
    starts from a constant and that only matmuls add to stays in L0C. A matmul that it cannot do becomes loops.
    """
    if not kernel.body.holds(ops.GEMM):
        return kernel
    placed = (placer := _Placer(kernel, CubePlan(kernel, options))).run()
    return placed.with_attrs(scratch=placer.workspace.size) if placer.workspace.size else placed


class _Operand(NamedTuple):
    source: Matrix | Value  # in GM, or all of it in L1
    is_transposed: bool


def _filled(b: Builder, buffer: Value, value: Value) -> Value:
    b.emit(ops.FILL, [buffer, value], {"shape": buffer.shape})
    return buffer


def _written_in(top: Op) -> set[Value]:
    return {x for op in with_nested(top) for x in ops.buffers_written(op)}


class _Placer(Rewriter):
    def __init__(self, kernel: Kernel, plan: CubePlan) -> None:
        super().__init__(kernel)
        self.plan, self.workspace, self.requirements = plan, Workspace(kernel), dict(plan.requirements)
        self.statements = {x.op: x for users in plan.users.values() for x in users}
        self.feeding = reachable((x for op in plan.on_cube for x in op.factors), self.sources)
        self.accumulators: dict[Value, Value] = {}
        self.fetched: set[Value] = set()  # the accumulators that the vector core has as they are now
        self.held: dict[tuple[Value, Hashable], Value] = {}  # the operands that are in L1 as they are now
        self.outer: set[Hashable] = set()  # those that were there before the region in hand
        self.done = {op for first, store in plan.stores.items() for op in self.on_the_way(first, store)}

    def sources(self, buffer: Value) -> list[Value]:
        writers = (x for x in self.plan.users[buffer] if any(use.writes and use.buffer is buffer for use in x.uses))
        return [use.buffer for x in writers for use in x.uses]

    def on_the_way(self, first: Op, store: Op) -> set[Op]:
        return set() if first is store else {x.op for x in self.plan.users[store.buffer]} - {first}

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        if region.params and region.params[0].owner in self.statements:
            return super().inline(region, args)
        env, held, outer = dict(self.env), dict(self.held), self.outer
        self.fetched, self.outer = set(), set(held)
        results = super().inline(region, args)
        self.env.update({x: env[x] for x in self.plan.starts if x in env})
        self.fetched, self.held, self.outer = set(), held, outer
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        b, plan = self.b, self.plan
        if op.kind is ops.ALLOC:
            return self.alloc(op)
        if op is plan.first_store and plan.on_cube and plan.needs_meeting:
            b.emit(GROUP_BARRIER)
        if op in self.done or (op.kind is ops.COPY_IN and op.buffer in plan.loads):
            return []
        if op.kind is ops.FILL and op.buffer in plan.starts:
            self.forget({op.buffer})
            self.clear(self.accumulators[op.buffer])
        elif op in plan.stores and op.kind is not ops.GEMM:
            accumulator = self.accumulators[self.statements[op].uses[0].buffer]
            self.panel_at(Matrix.of(self, plan.stores[op]), (), accumulator).store(b, accumulator)
        elif op.kind is ops.GEMM:
            self.fetch_for(op, op.factors if op in plan.on_cube and op.out in plan.starts else op.args)
            self.multiply(op) if op in plan.on_cube else gemm_as_loops(self, op)
            self.forget({op.out})
        else:
            return self.other(op)
        return []

    def alloc(self, op: Op) -> Sequence[Value]:
        b, buffer = self.b, op.result
        if buffer in self.plan.starts:
            self.accumulators[buffer] = b.alloc(buffer.dtype, op.shape[-2:], "l0c")
            self.accumulators[buffer].name = buffer.name
        elif buffer in self.feeding and op.attrs["scope"] != "local":
            return [_filled(b, self.copy(op)[0], const(0, buffer.dtype))]  # the kernel may write only a part
        return self.copy(op)

    def other(self, op: Op) -> Sequence[Value]:
        if op in self.statements:
            self.fetch_for(op, [x.buffer for x in self.statements[op].uses])
        if not op.is_pure:
            self.forget(written := _written_in(op))
            if op.kind in (ops.FOR, ops.WHILE):
                self.hoist(op, written)
        if "unfilled" in op.attrs and (ops.masks_of(op) or (op.regions and op.box() != op.box("live"))):
            # Mmad must not meet stale bytes, and only those outside a box are kept from it.
            return self.copy(op, None, given(**{**op.attrs, "unfilled": False}))
        return self.copy(op)

    def forget(self, buffers: set[Value]) -> None:
        self.fetched -= buffers
        self.held = {key: x for key, x in self.held.items() if key[0] not in buffers}

    def hoist(self, loop: Op, written: set[Value]) -> None:
        """An operand that is the same in each iteration goes to L1 once."""
        for gemm in (x for x in loop.body.walk() if x in self.plan.on_cube):
            for side, buffer in enumerate(gemm.factors):
                inputs = [
                    buffer,
                    *(() if buffer in self.plan.loads else (x for span in self.needed(gemm, side) for x in span)),
                ]
                is_fixed = buffer not in written and buffer not in self.plan.starts
                if (
                    is_fixed
                    and self.can_hold(gemm, side)
                    and all(self.plan.scopes.is_available(x, loop) for x in inputs)
                ):
                    self.b.loc = gemm.loc
                    self.operand(gemm, side, holds=True)
        self.b.loc = loop.loc

    def fetch_for(self, reader: Op, buffers: Sequence[Value]) -> None:
        b, plan = self.b, self.plan
        for buffer in (x for x in dict.fromkeys(buffers) if x in plan.starts and x not in self.fetched):
            box, accumulator, start = self.box_read(buffer, reader), self.accumulators[buffer], plan.starts[buffer]
            matrix = self.mailbox(buffer, plan.ends(reader, box, buffer.shape))
            self.panel_at(matrix, (), accumulator).store(b, accumulator)
            self.env[buffer] = matrix.load(b, "local", buffer.name)
            if start.bits:
                self.env[buffer] = self.add(b.alloc(buffer.dtype, buffer.shape), self[buffer], start, self.box(box))
            self.fetched.add(buffer)

    def box_read(self, buffer: Value, reader: Op) -> Box:
        """The whole, unless nothing else will read what is fetched."""
        readers = [x for x in self.plan.users[buffer] if not any(y.writes and y.buffer is buffer for y in x.uses)]
        boxes = {x.box_in(use) for x in readers for use in x.uses if use.buffer is buffer}
        return boxes.pop() if len(boxes) == 1 and readers[0].op is reader else whole_box(buffer.shape)

    def mailbox(self, like: Value, ends: Sequence[Value]) -> Matrix:
        return Matrix.in_workspace(self.b, self.workspace, like.dtype, like.shape, self.each(ends))

    def panel_at(self, matrix: Matrix, at: Sequence[Value], like: Value) -> Matrix:
        return matrix.panel(self.b, at or [const(0)] * len(matrix.shape), like.shape)

    def add(self, out: Value, tile: Value, addend: Value, box: Box) -> Value:
        b = self.b
        return fill(
            b, out, lambda at: b(ops.ADD, b.get(tile, at), b.get(addend, at) if addend.type.scope else addend), box
        )

    def needed(self, gemm: Op, side: int) -> Box:
        """The box of an operand that the results need."""
        *batch, rows, columns = gemm.box("live")
        spans = (rows, columns)[side], ops.depth_of(gemm)[0]
        return *batch, *(spans[::-1] if (FLAGS[side] in gemm.attrs) != bool(side) else spans)

    def is_one_panel(self, gemm: Op, side: int) -> bool:
        panel = self.plan.panel(gemm)
        return panel[side] * panel.k == gemm.factors[side].type.elements and panel[side] == gemm.shape[side - 2]

    def can_hold(self, gemm: Op, side: int) -> bool:
        sizes = [padded_bytes(x.shape, x.dtype.size) for x in self.held.values()]
        sizes.append(padded_bytes(gemm.factors[side].shape, operand_type(gemm.factors[side]).size))
        return self.is_one_panel(gemm, side) and sum(sizes) * _HELD_SHARE <= self.plan.room["l1"]

    def operand(self, gemm: Op, side: int, holds: bool = False) -> _Operand:
        b, buffer = self.b, gemm.factors[side]
        is_direct, is_transposed = buffer in self.plan.loads, (FLAGS[side] in gemm.attrs) != needs_turning(gemm, side)
        key = buffer, (is_direct or self.needed(gemm, side), buffer.dtype.size != 2 and turns(gemm, side))
        if key not in self.held or not self.is_one_panel(gemm, side):
            matrix = Matrix.of(self, self.plan.loads[buffer]) if is_direct else self.send(gemm, side)
            if not (is_direct or holds):
                # What follows may run an iteration behind, and then could not share L1 with what came before.
                self.held = {x: tile for x, tile in self.held.items() if x in self.outer}
            if not (self.can_hold(gemm, side) and (holds or len(self.plan.users[buffer]) > 2)):
                return _Operand(matrix, is_transposed)
            self.held[key] = matrix.panel(b, [const(0)] * len(matrix.shape), matrix.shape[-2:]).load(
                b, "l1", buffer.name
            )
        return _Operand(self.held[key], is_transposed)

    def send(self, gemm: Op, side: int) -> Matrix:
        """From the vector core, with zeros where no result needs it."""
        b, old, needed = self.b, gemm.factors[side], self.needed(gemm, side)
        tile = self[old]
        if not (all(is_const(lo, 0) for lo, _ in needed) and self.plan.can_follow(gemm, [hi for _, hi in needed])):
            tests, needed = (
                functools.partial(edge_tests, b, self.box(needed), whole_box(old.shape)),
                whole_box(old.shape),
            )
            zero = const(0, old.dtype)
            tile = fill(
                b, b.alloc(old.dtype, old.shape), lambda at: b(ops.SELECT, b.all(tests(at)), b.get(self[old], at), zero)
            )
        if operand_type(old) is not old.dtype:
            tile = cast_into(b, b.alloc(F16, old.shape), tile, self.box(needed))
        if needs_turning(gemm, side):
            source, needed = tile, (*needed[:-2], needed[-1], needed[-2])
            tile = b.alloc(old.dtype, ops.swapped(old.shape))
            fill(b, tile, lambda at: b.get(source, [*at[:-2], at[-1], at[-2]]), self.box(needed))
        (matrix := self.mailbox(tile, [hi for _, hi in needed])).store(b, tile)
        return matrix

    def clear(self, accumulator: Value, zero: Value | None = None) -> None:
        """Only Mmad writes L0C, so it multiplies zeros."""
        b, dtype = self.b, F16 if accumulator.dtype.is_float else I8
        values = const(0, dtype), b.cast(zero or const(0, dtype), dtype)
        sides = [
            _filled(b, b.alloc(dtype, (n, BLOCK // dtype.size), "l1"), x) for n, x in zip(accumulator.shape, values)
        ]
        nothing = ops.identity("add", accumulator.dtype)
        b.emit(ops.GEMM, [accumulator, *sides, nothing], {"shape": accumulator.shape, "transpose_b": True})

    def accumulate(self, gemm: Op, accumulator: Value, sides: Sequence[_Operand], at: Indices, addend: Value) -> None:
        """The panel of the result that starts at these indices."""
        b, panel, depth = self.b, self.plan.panel(gemm), self.plan.depth(gemm)
        inner = ops.inner_extent(gemm)
        end = self[depth] if depth else const(inner)

        def step(first: Value) -> None:
            tiles = {}
            for side in sorted((0, 1), key=lambda k: gemm.factors[k] not in self.plan.loads):  # those wait for nobody
                source, is_transposed = sides[side]
                order = -1 if is_transposed != bool(side) else 1
                start, shape = (at[side - 2], first)[::order], (panel[side], panel.k)[::order]
                if isinstance(source, Matrix):
                    source = source.panel(b, [*at[:-2], *start], shape).load(b, "l1", gemm.factors[side].name)
                tiles[side] = source
            stop = end if panel.k == inner else b(ops.COUNT_BELOW, first, end, lanes=panel.k, step=1)
            attrs = given(shape=accumulator.shape, **{flag: x.is_transposed for flag, x in zip(FLAGS, sides)})
            b.emit(
                ops.GEMM,
                [accumulator, tiles[0], tiles[1], addend],
                attrs,
                {"depth": [] if stop is const(panel.k) else [const(0), stop]},
            )

        step(const(0)) if panel.k == inner else b.loop(0, end, panel.k, step)

    def multiply(self, gemm: Op) -> None:
        b, plan, out = self.b, self.plan, gemm.out
        sides = [self.operand(gemm, side) for side in (0, 1)]
        if out in plan.starts:
            accumulator = self.accumulators[out]
            if gemm.addend is not out:
                self.clear(accumulator)
            return self.accumulate(gemm, accumulator, sides, (const(0),) * len(out.shape), accumulator)
        panel, store = plan.panel(gemm), plan.stores.get(gemm)
        target = Matrix.of(self, store) if store else self.mailbox(out, plan.ends(gemm, gemm.box("live"), out.shape))
        is_plain = not plan.depth(gemm) and panel.k == ops.inner_extent(gemm)
        clears = not is_plain or (gemm.addend is const(0, out.dtype) and out.dtype.is_float)
        is_sum = gemm.addend is const(0, out.dtype) and (clears or out.dtype.is_int)

        def one_panel(at: Indices) -> None:
            accumulator, nothing = b.alloc(out.dtype, panel[:2], "l0c"), ops.identity("add", out.dtype)
            accumulator.name = out.name
            if clears:
                self.clear(accumulator, None if is_sum else (plan.depth(gemm) and padding_zero(self, gemm)) or nothing)
            self.accumulate(gemm, accumulator, sides, at, accumulator if clears else nothing)
            self.panel_at(target, at, accumulator).store(b, accumulator)

        self.over_panels(target, (*[1] * (len(out.shape) - 2), *panel[:2]), one_panel)
        if not store:
            result, live = target.load(b, "local", out.name), self.box(gemm.box("live"))
            if is_sum and out.type.scope == "local" and self.is_only_writer(gemm):
                self.env[out] = result
            else:
                self.add(self[out], result, self[gemm.addend], live)
        return None

    def is_only_writer(self, gemm: Op) -> bool:
        first, *rest = self.plan.users[gemm.out]
        is_inside = gemm.out.op and self.plan.ahead.parents.get(gemm.out.op) is self.plan.ahead.parents.get(gemm)
        return (
            bool(is_inside)
            and first.op is gemm
            and not any(x.writes and x.buffer is gemm.out for y in rest for x in y.uses)
        )

    def over_panels(
        self, matrix: Matrix, steps: Sequence[int], body: Callable[[Indices], None], at: Indices = ()
    ) -> None:
        if (axis := len(at)) == len(steps):
            body(at)
        elif steps[axis] == matrix.shape[axis]:
            self.over_panels(matrix, steps, body, (*at, const(0)))
        else:
            self.b.loop(
                0, matrix.ends[axis], steps[axis], lambda first: self.over_panels(matrix, steps, body, (*at, first))
            )
