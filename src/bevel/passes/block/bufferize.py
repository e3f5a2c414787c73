"""From tile IR to block IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from bevel.analysis.footprints import lanes_are_distinct
from bevel.analysis.masks import walked_axes
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.levels import BLOCK_IR
from bevel.ir.nodes import FALSE, Box, Kernel, Op, Region, Value, box_operands, const, whole_box
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, I64, Type, row_major_strides
from bevel.passes.block.copies import fill
from bevel.passes.block.placement import Placement, moves_inner_axis
from bevel.passes.indexing import edge_tests, element_address
from bevel.passes.runner import Options, compiler_pass

Indices = tuple[Value, ...]
Read = Callable[[Value], Value]  # gives the current element of an old value


@compiler_pass("lower", gives=BLOCK_IR)
def bufferize(kernel: Kernel, options: Options) -> Kernel:
    """Give tiles buffers, and turn each tile op into a copy, a fill, a gemm, a reduction or a parallel loop.

    Views and cheap index arithmetic get no buffer, and a carried tile is updated in place where it can be. Nothing is
    fused here: each target chooses that for itself.
    """
    return _Bufferizer(kernel).run()


class _Bufferizer(Rewriter):
    """`env` maps a tile that has a buffer to that buffer."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.placement = Placement(kernel)
        self.homes: dict[Value, Value] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        has_tiles = any(value.shape and not value.type.scope for value in (*op.operands, *op.results))
        if not has_tiles and not (op.kind in ops.ACCESSES and op.shape):
            return self.copy(op)
        if op.results and op.results[0] in self.placement.lazy:
            return []
        return _RULES.get(op.kind, _Bufferizer.elementwise)(self, op)

    def output(self, value: Value) -> Value:
        return self.homes.get(value) or self.b.alloc(value.dtype, value.shape)

    def reader(self, indices: Indices, memo: dict[tuple[Value, Indices], Value] | None = None) -> Read:
        """Reads one element of old values, each of which may broadcast."""
        seen = {} if memo is None else memo

        def read(value: Value) -> Value:
            if not value.shape:
                return self[value]
            at = tuple(const(0) if extent == 1 else index for index, extent in zip(indices, value.shape))
            if (value, at) not in seen:
                is_lazy = value.op is not None and value in self.placement.lazy
                seen[value, at] = (
                    self.element(value.op, at, seen) if value.op and is_lazy else self.b.get(self[value], at)
                )
            return seen[value, at]

        return read

    def element(self, op: Op, at: Indices, memo: dict[tuple[Value, Indices], Value]) -> Value:
        """One element of the result of an elementwise op or a view."""
        b, read = self.b, self.reader(at, memo)
        if op.kind.elementwise:
            return b.emit(op.kind, [read(arg) for arg in op.args], op.attrs)[0]
        if op.kind is ops.IOTA:
            return at[0]
        if op.kind is ops.INSIDE:
            return b.all(edge_tests(b, self.box(op.box()), whole_box(op.shape), at))
        source, axis = op.args[0], op.attrs.get("axis", 0)

        def read_at(value: Value, index: Value, replaces: bool = True) -> Value:
            return self.reader((*at[:axis], index, *at[axis + replaces :]), memo)(value)

        if op.kind is ops.TAKE:
            return read_at(source, const(op.attrs["index"]), replaces=False)
        if op.kind is ops.SLICE:
            unsure, places = self.placement.unsure_axes(op), enumerate(self.places(op, at))
            at = tuple(b(ops.MINU, x, source.shape[k] - 1) if k in unsure else x for k, x in places)
            return self.reader(at, memo)(source)
        if op.kind is ops.CONCAT:
            half = source.shape[axis]
            in_first = b(ops.LT, at[axis], half)
            index = b(ops.SELECT, in_first, at[axis], b(ops.SUB, at[axis], half))
            return b(ops.SELECT, in_first, *(read_at(part, index) for part in op.args))
        if op.kind is ops.GATHER:
            in_range = b(ops.MINU, b.cast(read(op.args[1]), I64, unsigned=True), source.shape[axis] - 1)
            return read_at(source, b.cast(in_range, I32))
        if (axes := ops.source_axes(op)) is not None:
            index_of = dict(zip(axes, at))
            return self.reader(tuple(index_of.get(old, const(0)) for old in range(len(source.shape))), memo)(source)
        if op.kind is not ops.RESHAPE:
            raise TypeError(f"`{op.kind}` has no place in tile IR")
        flat: Value = const(0, I64)
        for index, stride in zip(at, row_major_strides(op.shape)):
            flat = b(ops.ADD, flat, b(ops.MUL, b.cast(index, I64), stride))
        return b.get(self[source], [flat])

    def places(self, op: Op, at: Indices) -> list[Value]:
        """Where an element of the part of a slice or an insert lies in the whole."""
        b, (shape, offsets) = self.b, ops.window_of(op)
        steps = [
            b(ops.MUL, index, stride) if n > 1 else const(0) for index, stride, n in zip(at, op.attrs["strides"], shape)
        ]
        return [b(ops.ADD, step, first) for step, first in zip(steps, self.each(offsets))]

    def fit(self, op: Op, *elements: Indices) -> Value:
        """Whether these elements of the part lie in the whole. By default, its first and its last."""
        b, shape, unsure = self.b, ops.window_of(op)[0], self.placement.unsure_axes(op)
        elements = elements or tuple(tuple(const((extent - 1) * is_last) for extent in shape) for is_last in (0, 1))
        return b.all([b(ops.LTU, self.places(op, at)[k], op.args[0].shape[k]) for at in elements for k in unsure])

    def slice(self, op: Op) -> Sequence[Value]:
        out, box = self.output(op.result), self.box(op.box("live"))

        def within() -> None:
            fill(self.b, out, lambda at: self.reader(tuple(self.places(op, at)))(op.args[0]), box)

        def clamped() -> None:
            self.compute(op, out, box)

        self.b.branch(self.fit(op) if self.placement.may_be_cut(op) else FALSE, within, clamped)
        return [out]

    def insert(self, op: Op) -> Sequence[Value]:
        """A box cannot cut the part short, since a target may write anything to a tile's elements outside a box."""
        b, (whole, part, *_), lazy = self.b, op.args, self.placement.lazy
        is_reused = (
            whole not in lazy and self.placement.is_spent(op) and self.homes.keys().isdisjoint([whole, op.result])
        )
        out = self[whole] if is_reused else self.output(op.result)
        if whole in lazy or out is not self[whole]:
            self.materialise(whole, out, whole_box(op.shape))

        def put(at: Indices) -> None:
            b.put(out, self.places(op, at), self.reader(at)(part))

        def element_by_element() -> None:
            if self.placement.may_be_cut(op):
                b.parallel(part.shape, whole_box(part.shape), lambda at: b.branch(self.fit(op, at), lambda: put(at)))

        b.branch(self.fit(op), lambda: b.parallel(part.shape, whole_box(part.shape), put), element_by_element)
        return [out]

    def elementwise(self, op: Op) -> Sequence[Value]:
        if not op.result.shape:
            return [self.element(op, (), {})]
        if moves_inner_axis(op) and op.args[0] not in self.placement.lazy:
            return self.whole(op)
        return [self.compute(op, self.output(op.result), self.box(op.box("live")))]

    def compute(self, op: Op, to: Value, box: Box) -> Value:
        if op.kind is ops.BROADCAST and not op.args[0].shape:
            return self.write(to, self[op.args[0]], box)
        return fill(self.b, to, lambda at: self.element(op, at, {}), box)

    def write(self, to: Value, source: Value, box: Box) -> Value:
        kind = ops.COPY if source.type.scope else ops.FILL
        self.b.emit(kind, [to, source], {"shape": to.shape}, {"box": box_operands(box, to.shape)})
        return to

    def materialise(self, tile: Value, to: Value, box: Box) -> Value:
        return (
            self.compute(tile.op, to, box)
            if tile.op and tile in self.placement.lazy
            else self.write(to, self[tile], box)
        )

    def whole(self, op: Op) -> Sequence[Value]:
        """A reduction, scan or transpose stays one op, on buffers."""
        b, outputs = self.b, [self.output(result) for result in op.results]
        named = self.named(op)
        regions, attrs = [self.region(region) for region in op.regions], {**op.attrs, "shape": op.shape}
        b.emit(ops.TABLE[f"{op.kind}_into"], outputs + self.each(op.args), attrs, named, regions)
        return [output if output.shape else b.get(output, ()) for output in outputs]

    def dot(self, op: Op) -> Sequence[Value]:
        lazy, out = self.placement.lazy, self.output(op.result)
        a, b, addend = (self[x.op.args[0] if x in lazy and x.op else x] for x in op.args)
        attrs = given(shape=op.shape, transpose_a=op.lhs in lazy, transpose_b=op.rhs in lazy, **op.attrs)
        self.b.emit(ops.GEMM, [out, a, b, addend], attrs, self.named(op))
        return [out]

    def map(self, op: Op) -> Sequence[Value]:
        outputs = [self.output(result) for result in op.results]

        def visit(at: Indices) -> None:
            for output, value in zip(outputs, self.inline(op.body, list(map(self.reader(at), op.args)))):
                self.b.put(output, at, value)

        self.b.parallel(op.shape, self.box(op.box("live")), visit)
        return outputs

    def get_all(self, op: Op) -> Sequence[Value]:
        return [self.write(self.output(op.result), self[op.args[0]], whole_box(op.shape))]

    def put_all(self, op: Op) -> Sequence[Value]:
        self.materialise(op.args[1], self[op.args[0]], whole_box(op.args[0].shape))
        return []

    def histogram(self, op: Op) -> Sequence[Value]:
        b, counts = self.b, self.write(self.output(op.result), const(0), whole_box(op.shape))

        def count(index: Value) -> None:
            value, is_active = map(self.reader((index,)), op.args)
            place = b.cast(value, I64, unsigned=True)
            counted = b(ops.AND, is_active, b(ops.LTU, place, op.shape[0]))
            b.branch(counted, lambda: b.put(counts, [place], b(ops.ADD, b.get(counts, [place]), 1)))

        b.loop(0, op.args[0].shape[0], 1, count)
        return [counts]

    def report(self, op: Op) -> Sequence[Value]:
        def visit(at: Indices) -> None:
            named = {"program": self.each(op.many("program")), "lane": at}
            self.b.emit(op.kind, [self.reader(at)(op.args[0])], op.attrs, named)

        self.b.parallel(op.args[0].shape, whole_box(op.args[0].shape), visit)
        return []

    def access(self, op: Op) -> Sequence[Value]:
        outputs = [self.output(result) for result in op.results if self.placement.users[result]]

        def strided() -> None:
            self.access_through(op, op.pointer, op.many("strides"), outputs)

        if unless := op.many("unless"):
            self.b.branch(self[unless[0]], lambda: self.access_through(op, unless[1], (), outputs), strided)
        else:
            strided()
        return outputs

    def access_through(self, op: Op, pointer: Value, strides: Sequence[Value], outputs: list[Value]) -> None:
        b, shape, values = self.b, op.shape, op.values
        steps, box = self.each(strides), self.box(op.box())
        tile_masks = [mask for mask in op.many("mask") if mask.shape]
        is_block = not (pointer.shape or tile_masks or op.kind is ops.ATOMIC)
        if op.kind is ops.LOAD:
            is_copy = bool(outputs) and not any(x.shape for x in op.many("fill")) and "volatile" not in op.attrs
        else:
            is_copy = not outputs and [x.shape for x in values] == [shape] and values[0] not in self.placement.lazy
        if is_copy and (walked := walked_axes(shape)):

            def address(*indices: Value) -> list[Value]:
                at = tuple(dict(zip(walked, indices)).get(axis, const(0)) for axis in range(len(shape)))
                return list(map(self.reader(at), (pointer, *tile_masks)))

            named = {name: self.each(op.many(name)) for name in ("box", "live", "fill")}
            named |= {"strides": steps, "mask": [self[mask] for mask in op.many("mask") if not mask.shape]}
            args = [outputs[0] if outputs else self[values[0]], *self.each([pointer] * is_block)]
            regions = [] if is_block else [b.region([Type(I32)] * len(walked), address, is_loop=True)]
            b.emit(ops.COPY_FOR[op.kind, is_block], args, op.attrs, named, regions)
            return
        visited = self.box(op.box("live")) if outputs else box
        distinct = op.kind is ops.STORE and lanes_are_distinct(pointer, strides, shape)

        def visit(at: Indices) -> None:
            read = self.reader(at)
            masks = edge_tests(b, box, visited, at) + [read(mask) for mask in op.many("mask")]
            args = [element_address(b, read(pointer), steps, at), *map(read, values)]
            attrs = given(**{**op.attrs, "shape": (), "distinct": distinct})
            results = b.emit(op.kind, args, attrs, {"mask": masks, "fill": [read(x) for x in op.many("fill")]})
            for output, result in zip(outputs, results):
                b.put(output, at, result)

        b.parallel(shape, visited, visit)

    def move(self, values: Sequence[Value], targets: Sequence[Value | None]) -> list[Value]:
        """Write old tiles to their target buffers, as if all at once. Returns the scalars, which have no targets."""
        lazy = self.placement.lazy
        moves = [(x, to) for x, to in zip(values, targets) if to is not None and (x in lazy or self[x] is not to)]
        overwritten, staged = {to for _, to in moves}, dict[Value, Value]()
        boxes = {x: self.box(x.op.box("live", x.shape)) if x.op else whole_box(x.shape) for x, _ in moves}
        for value, box in boxes.items():
            if any(self[source] in overwritten for source in self.placement.sources(value)):
                staged[value] = self.materialise(value, self.b.alloc(value.dtype, value.shape), box)
        for value, to in moves:
            if value in staged:
                self.write(to, staged[value], boxes[value])
            else:
                self.materialise(value, to, boxes[value])
        return [self[x] for x, to in zip(values, targets) if to is None]

    def targets(self, values: Sequence[Value]) -> list[Value | None]:
        return [self.output(value) if value.shape else None for value in values]

    def run_into(self, region: Region, args: Sequence[Value], targets: Sequence[Value | None]) -> list[Value]:
        self.env.update(zip(region.params, args))
        self.visit_all(region.ops)
        return self.move(region.yields, targets)

    def keep_in_place(self, body: Region, params: Sequence[Value], buffer_of: Mapping[Value, Value | None]) -> None:
        for value, param in self.placement.updated_in_place(body, params, body.yields).items():
            if buffer := buffer_of[param]:
                self.homes[value] = buffer

    def branch(self, op: Op) -> Sequence[Value]:
        targets = self.targets(op.results)
        for arm in op.regions:  # a load that only the branch's result takes goes straight there
            for value, target in zip(arm.yields, targets):
                if target and value.defined_by(ops.LOAD) in arm.ops and self.placement.users[value] == [None]:
                    self.homes[value] = target
        arms = [lambda arm=arm: self.run_into(arm, (), targets) for arm in op.regions]
        return _merged(targets, self.b.branch(self[op.condition], *arms))

    def for_loop(self, op: Op) -> Sequence[Value]:
        (body,), targets = op.regions, self.targets(op.results)
        scalars, bounds = self.move(op.inits, targets), self.each(op.bounds)
        self.keep_in_place(body, op.carried, dict(zip(op.carried, targets)))

        def iteration(counter: Value, *args: Value) -> list[Value]:
            return self.run_into(body, [counter, *_merged(targets, args)], targets)

        region = self.b.region([value.type for value in (bounds[0], *scalars)], iteration, is_loop=True)
        return _merged(targets, self.b.emit(ops.FOR, bounds + scalars, op.attrs, regions=[region]))

    def while_loop(self, op: Op) -> Sequence[Value]:
        test, body = op.regions
        carried = passed = self.targets(test.params)
        if test.yields[1:] == test.params:
            self.keep_in_place(body, body.params, dict(zip(body.params, carried)))
        else:
            passed = self.targets(body.params)
        results = self.b.loop_while(
            lambda *args: self.run_into(test, _merged(carried, args), [None, *passed]),
            lambda *args: self.run_into(body, _merged(passed, args), carried),
            self.move(op.inits, carried),
        )
        return _merged(passed, results)


def _merged(targets: Sequence[Value | None], scalars: Sequence[Value]) -> list[Value]:
    remaining = iter(scalars)
    return [target or next(remaining) for target in targets]


_RULES = {
    **dict.fromkeys(ops.ACCESSES, _Bufferizer.access),
    **dict.fromkeys((ops.REDUCE, ops.SCAN), _Bufferizer.whole),
    **dict.fromkeys((ops.PRINT, ops.ASSERT), _Bufferizer.report),
    ops.DOT: _Bufferizer.dot,
    ops.SLICE: _Bufferizer.slice,
    ops.INSERT: _Bufferizer.insert,
    ops.MAP: _Bufferizer.map,
    ops.GET_ALL: _Bufferizer.get_all,
    ops.PUT_ALL: _Bufferizer.put_all,
    ops.HISTOGRAM: _Bufferizer.histogram,
    ops.IF: _Bufferizer.branch,
    ops.FOR: _Bufferizer.for_loop,
    ops.WHILE: _Bufferizer.while_loop,
}
