"""Gives buffers and loops the layouts that were inferred, and converts a tile where two of them disagree."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bevel.analysis.footprints import with_nested
from bevel.analysis.masks import walked_axes
from bevel.analysis.run_ahead import RunAhead
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, Type
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.layouts import Layout, bank_passes
from bevel.targets.gpu.ops import LAID_OUT_IR
from bevel.targets.gpu.passes.layout_inference import COMBINING, Inference, is_loop, loop_shape
from bevel.targets.gpu.passes.rematerialisation import Rematerialisation

_Version = tuple[Value, Layout | None]  # None is shared memory
_KEPT_BYTES, _KEPT_OPERAND_BYTES = 64, 128  # of a thread's registers, that a copy may take throughout a loop
_WORTH_TRANSPOSING = 0.75  # of the passes over the banks
_KEPT_SHARED_BYTES = 4096  # a larger copy is made again, so that its room is free in between


@compiler_pass("layout", gives=LAID_OUT_IR)
def infer_layouts(kernel: Kernel, options: Options) -> Kernel:
    """Spread layouts from matmuls, and then from the largest accesses, to every buffer and loop that they reach.

    Where two disagree, a cheap tile is made twice. Any other is copied to shared memory, which serves any index, before
    any loop that does not change it. A buffer that is written in a way that its registers cannot take lives in shared
    memory altogether.
    """
    return _Converter(kernel, Inference(kernel)).run()


class _Converter(Rewriter):
    def __init__(self, kernel: Kernel, found: Inference) -> None:
        super().__init__(kernel)
        self.found, self.remade, self.nesting = found, Rematerialisation(found), RunAhead(kernel)
        self.written = functools.cache(lambda top: {x for op in with_nested(top) for x in ops.buffers_written(op)})
        engines = (op for op in found.statements if op.attrs.keys() & {"asynchronous", "bulk"})
        self.hardware_swizzled = {
            ops.allocation_of(x) for op in engines for x in (op.factors if op.kind is ops.GEMM else [op.buffer])
        }
        self.versions: dict[_Version, Value] = {}  # the copies that are up to date
        self.hoisted: dict[Op, dict[_Version, None]] = defaultdict(dict)  # to be made before a loop
        self.redirected: dict[Op, Value] = {}  # accesses, and the copy that each takes
        for op in found.statements:
            for buffer, layout in self.misfits(op):
                self.plan(op, buffer, layout)

    def misfits(self, op: Op) -> Iterator[_Version]:
        """What a statement reads in another place than the buffer's own, with the layout that would suit it."""
        found, layout = self.found, self.found.chosen[op]
        if op.kind is ops.GEMM:
            yield from ((x, None) for x in op.factors[found.feeds_from_registers(op) :] if x in found.chosen)
            if "lhs_layout" in op.attrs and "asynchronous" not in op.attrs and op.lhs not in found.chosen:
                yield op.lhs, Layout(op.attrs["lhs_layout"])
        elif op.kind in COMBINING:
            yield from ((x, layout) for x in ops.outputs_and_sources(op)[1] if found.chosen.get(x) != layout)
        for access, walk in found.accesses[op]:
            if access.buffer in found.chosen and not found.fits(op, access, walk):
                yield access.buffer, walk and walk.project(layout)

    def plan(self, op: Op, buffer: Value, layout: Layout | None) -> None:
        around, home = [op, *self.nesting.enclosing(op)], ops.allocation_of(buffer)
        if layout and buffer in self.found.chosen and self.remade.request(buffer, layout, self.is_near(buffer, around)):
            return
        scope = self.nesting.parents.get(buffer.op) if buffer.op else None
        unchanged = itertools.takewhile(lambda x: x is not scope and home not in self.written(x), around)
        if loops := [x for x in unchanged if x.kind in (ops.FOR, ops.WHILE)]:
            most = _KEPT_OPERAND_BYTES if op.kind is ops.GEMM else _KEPT_BYTES
            is_small = layout and math.prod(layout.local_shape(buffer.shape)) * buffer.dtype.size <= most
            self.hoisted[loops[0] if op.kind is ops.GEMM and layout else loops[-1]][
                buffer, layout if is_small else None
            ] = None

    def is_near(self, buffer: Value, around: Sequence[Op]) -> bool:
        """Whether no loop runs between a tile's statement and this use, through which a second copy would be live."""
        if (writer := self.remade.writer.get(buffer)) is None:
            return False
        parent = self.nesting.parents.get(writer)
        block = next(r.ops for r in (parent.regions if parent else [self.kernel.body]) if writer in r.ops)
        between = itertools.takewhile(lambda x: x not in around, block[block.index(writer) :])
        return not any(x.kind in (ops.FOR, ops.WHILE) for op in between for x in with_nested(op))

    def alloc(self, like: Value, layout: Layout | None, name: str | None = None) -> Value:
        is_tile = like.type.scope == "local"  # outside the box that fills it, it is undefined and may be written
        scope = ("shared" if layout is None else "registers") + "_tile" * is_tile
        attrs = given(dtype=like.dtype, shape=like.shape, scope=scope, layout=layout and layout.threads)
        if layout is None and like.dtype.size == 4 and self.found.operands:
            attrs |= given(by_sectors=ops.allocation_of(like) not in self.hardware_swizzled)
        (buffer,) = self.b.emit(ops.ALLOC, (), attrs)
        buffer.name = name
        return buffer

    def move(self, source: Value, target: Value, layout: Layout, transposed: Value | None = None) -> Value:
        """The layout is that of the tile, which one of the two buffers may hold `transposed`."""
        b, shape = self.b, (target if transposed is source else source).shape
        walked = walked_axes(shape)

        def body(*indices: Value) -> None:
            at = [dict(zip(walked, indices)).get(axis) or const(0) for axis in range(len(shape))]
            origin, place = (at[::-1] if x is transposed else at for x in (source, target))
            b.put(target, place, b.get(source, origin))

        attrs = {"shape": tuple(shape[axis] for axis in walked), "layout": layout.projected(walked).threads}
        b.emit(ops.PARALLEL, (), attrs, regions=[b.region([Type(I32)] * len(walked), body, is_loop=True)])
        return target

    def staged(self, source: Value, layout: Layout, old: Value) -> Value:
        """A copy in shared memory. `explain` knows a conversion by its name."""
        return self.move(source, self.alloc(old, None, f"{old.name or 'tile'}_converted"), layout)

    def version(self, old: Value, layout: Layout | None) -> Value | None:
        """The buffer or a copy of it that has this layout, or that lies in shared memory, if there is one at hand."""
        found = self[old] if self.found.chosen.get(old) == layout else self.versions.get((old, layout))
        return found if found and self.b.can_use(found) else None

    def in_shared(self, old: Value) -> Value:
        if (found := self.version(old, None)) is None:
            found = self.staged(self[old], self.found.chosen[old], old)
            if old.type.size <= _KEPT_SHARED_BYTES:
                self.versions[old, None] = found
        return found

    def in_registers(self, old: Value, layout: Layout) -> Value:
        found = self.version(old, layout) or self.by_columns(old, layout)
        return found or self.move(self.in_shared(old), self.alloc(old, layout), layout)

    def by_columns(self, old: Value, layout: Layout) -> Value | None:
        """Converts a matrix through a buffer that holds its transpose, if that spares the banks enough."""
        own = self.found.chosen.get(old)
        if own is None or len(old.shape) != 2 or 1 in old.shape or self.version(old, None):
            return None
        moves = (own, "stores_matrices" in self.kernel.attrs), (layout, "loads_matrices" in self.kernel.attrs)
        plain, turned = (
            sum(bank_passes(x.projected(axes), [old.shape[k] for k in axes], old.dtype.size, may) for x, may in moves)
            for axes in ((0, 1), (1, 0))
        )
        if turned > _WORTH_TRANSPOSING * plain:
            return None
        staged = self.b.alloc(old.dtype, old.shape[::-1], "shared_tile")
        staged.name = f"{old.name or 'tile'}_converted"
        return self.move(self.move(self[old], staged, own, staged), self.alloc(old, layout), layout, staged)

    def deliver(self, result: Value, layout: Layout, old: Value) -> None:
        if result is self[old]:
            return
        if (wanted := self.found.chosen.get(old)) is None:
            self.move(result, self[old], layout)
        else:
            self.move(self.staged(result, layout, old), self[old], wanted)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.is_pure or (op.kind in ops.ELEMENT_OPS and op not in self.found.chosen):
            return self.redirect(op, op.attrs)
        for old, layout in self.hoisted.get(op, ()):
            self.versions[old, layout] = self.in_registers(old, layout) if layout else self.in_shared(old)
        if op.kind in ops.CONTROL:
            self.outdate(op)
        results = self.statement(op)
        self.outdate(op)
        for (old, layout), loop_layout in self.remade.again.get(op, {}).items():
            self.versions[old, layout] = self.alloc(old, layout, old.name)
            self.loop(op, loop_layout, {old: self.versions[old, layout]})
        return results

    def outdate(self, op: Op) -> None:
        if self.versions and (written := self.written(op)):
            self.versions = {key: x for key, x in self.versions.items() if ops.allocation_of(key[0]) not in written}

    def statement(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC:
            return [self.alloc(op.result, self.found.chosen.get(op.result))]
        if op not in self.found.chosen:
            return self.copy(op)
        layout = self.found.chosen[op]
        if op.kind is ops.GEMM:
            return self.gemm(op, layout)
        return self.combine(op, layout) if op.kind in COMBINING else self.loop(op, layout, {})

    def loop(self, op: Op, layout: Layout, outputs: Mapping[Value, Value]) -> Sequence[Value]:
        staged = functools.cache(self.in_shared)
        for access, walk in self.found.accesses[op]:
            buffer = access.buffer
            if buffer in outputs or buffer not in self.found.chosen or ops.buffers_written(access):
                self.redirected[access] = outputs.get(buffer) or self[buffer]
            else:
                wanted = walk and walk.project(layout)
                found = wanted and self.version(buffer, wanted)
                if not found and walk and wanted and not walk.fixed and loop_shape(op) == buffer.shape:
                    found = self.by_columns(buffer, wanted)
                self.redirected[access] = found or staged(buffer)
        return self.redirect(op, {**op.attrs, "layout": layout.threads} if is_loop(op) else op.attrs)

    def redirect(self, op: Op, attrs: Mapping[str, Any]) -> Sequence[Value]:
        if op not in self.redirected:
            return self.copy(op, None, attrs)
        args, regions = [self.redirected[op], *self.each(op.args[1:])], [self.region(x) for x in op.regions]
        return self.b.emit(op.kind, args, attrs, self.named(op), regions)

    def gemm(self, op: Op, layout: Layout) -> Sequence[Value]:
        old, left, right, addend = op.args
        held = self.version(left, Layout(op.attrs["lhs_layout"])) if "lhs_layout" in op.attrs else None
        sides = held or self.in_shared(left), self.in_shared(right)
        is_converted = not addend.type.scope and self.found.chosen.get(old) != layout
        out = self.alloc(old, layout) if is_converted else self.in_registers(old, layout)
        self.b.emit(op.kind, [out, *sides, out if addend.type.scope else addend], op.attrs, self.named(op))
        self.deliver(out, layout, old)
        return []

    def combine(self, op: Op, layout: Layout) -> Sequence[Value]:
        (outputs, sources), result = ops.outputs_and_sources(op), self.found.result_layout(op)
        inputs = [self.in_registers(source, layout) for source in sources]
        results = [self[x] if self.found.chosen.get(x) == result else self.alloc(x, result) for x in outputs]
        named = {"box": self.each(op.many("box"))}
        self.b.emit(op.kind, results + inputs, op.attrs, named, [self.region(region) for region in op.regions])
        for new, old in zip(results, outputs):
            self.deliver(new, result, old)
        return []
