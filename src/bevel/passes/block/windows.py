"""Confines statements of block IR to a range of one axis, on buffers that hold only that range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bevel.analysis.axes import Dimension, Statement, Use
from bevel.analysis.masks import walked_axes
from bevel.ir import ops
from bevel.ir.nodes import Box, Kernel, Op, Span, Value, box_operands, const, is_const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I32, I64, Shape, Type
from bevel.passes.block.copies import Indices, copy_as_loop
from bevel.passes.indexing import replaced


class Window(NamedTuple):
    first: Value
    size: int
    below: Value | None = None  # an old value that `first` is known to be less than


class Windowing(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._moved: dict[Op, tuple[Value, int]] = {}  # an access to an element: its new buffer, and which index moves
        self._index: Value = const(0)
        self._has_scalar_copies = False

    def run(self, **attrs: Any) -> Kernel:
        def as_scalar(r: Rewriter, op: Op) -> Sequence[Value] | None:
            if op.kind not in ops.GLOBAL_COPIES or walked_axes(op.shape):
                return None
            copy_as_loop(r, op)
            return []

        kernel = super().run(**attrs)
        return rewrite(kernel, as_scalar) if self._has_scalar_copies else kernel

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self._moved:
            return self.copy(op)
        (buffer, position), values = self._moved[op], op.args[1 : -len(op.indices)]
        indices = [self._index if k == position else self[x] for k, x in enumerate(op.indices)]
        return self.b.emit(op.kind, [buffer, *self.each(values), *indices], op.attrs)

    def clipped(self, box: Box, shape: Shape, axis: int, window: Window) -> Box:
        """An old box, as the window sees it."""

        def bound(x: Value) -> Value:
            if is_const(x, 0):
                return x
            if is_const(x, shape[axis]) or (window.size == 1 and x is window.below):
                return const(window.size)
            return self.b(ops.COUNT_BELOW, window.first, self[x], lanes=window.size, step=1)

        return replaced(self.box(box), axis, Span(*map(bound, box[axis])))

    def confine(self, statement: Statement, axis: int, window: Window, part_of: Callable[[Use], Value | None]) -> None:
        """`part_of` gives the buffer that stands for the window in a use, or None to leave the use as it is."""
        b, op = self.b, statement.op
        b.loc, parts = op.loc, {use: part for use in statement.uses if (part := part_of(use))}
        self._moved = {x.op: (part, x.axes.index(axis)) for x, part in parts.items() if x.op is not op}
        own = {(x.buffer, x.writes): part for x, part in parts.items() if x.op is op}
        outputs = len(ops.buffers_written(op))
        args = [own.get((x, k < outputs)) or self[x] for k, x in enumerate(op.args)]
        span = self.clipped(statement.box, statement.shape, axis, window)[axis]
        # An axis of one element has no loop to skip.
        runs = b(ops.LT, *span) if window.size == 1 and axis != statement.combines else b.all([])
        b.branch(runs, lambda: self._emit(statement, axis, window, args))
        self._moved = {}

    def _emit(self, statement: Statement, axis: int, window: Window, args: list[Value]) -> None:
        b, op, shape = self.b, statement.op, replaced(statement.shape, axis, window.size)

        def inside(at: Indices) -> list[Value]:
            self._index, indices = at[axis], replaced(at, axis, b(ops.ADD, at[axis], window.first))
            return self.inline(op.body, [indices[k] for k in walked_axes(statement.shape)])

        def moved(pointer: Value) -> Value:
            strides = self.each(op.many("strides"))
            return b(ops.ADDPTR, pointer, b(ops.MUL, b.cast(window.first, I64), strides[axis])) if strides else pointer

        def address(*indices: Value) -> list[Value]:
            index_of = dict(zip(walked_axes(shape), indices))
            pointer, *masks = inside(tuple(index_of.get(k, const(0)) for k in range(len(shape))))
            return [moved(pointer), *masks]

        if op.kind is ops.PARALLEL:
            attrs = {name: value for name, value in op.attrs.items() if name != "shape"}
            return b.parallel(shape, self.clipped(op.box(), op.shape, axis, window), inside, **attrs)
        named: dict[str, Sequence[Value]] = {**self.named(op)}
        named["box"] = box_operands(self.clipped(op.box("box", statement.shape), statement.shape, axis, window), shape)
        if (position := next(x for x in statement.uses[::-1] if x.buffer is op.args[0]).position(axis)) is not None:
            live = statement.box if op.kind is ops.SCAN_INTO else op.box("live")
            named["live"] = box_operands(self.clipped(live, op.shape, position, window), args[0].shape)
        if op.kind not in ops.GLOBAL_COPIES:
            regions = [self.region(x) for x in op.regions]
        else:
            regions = [b.region([Type(I32)] * len(walked_axes(shape)), address, is_loop=True) for _ in op.regions]
            args[1:] = map(moved, args[1:])
            self._has_scalar_copies |= not walked_axes(shape)
        b.emit(op.kind, args, {**op.attrs, "shape": args[0].shape}, named, regions)
        return None


class Slicer(Windowing):
    """Confines whole dimensions, of which no two share a statement. `window_of` is asked at each use."""

    def __init__(self, kernel: Kernel, cut: Sequence[Dimension], window_of: Callable[[Dimension], Window]) -> None:
        super().__init__(kernel)
        self.window_of = window_of
        self.statements = {x.op: (x, dimension) for dimension in cut for x in dimension.statements}
        self.buffers = {x: dimension for dimension in cut for x in dimension.buffers}

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.ALLOC and (dimension := self.buffers.get(op.result)):
            shape = replaced(op.shape, dimension.buffers[op.result], self.window_of(dimension).size)
            return self.copy(op, None, {**op.attrs, "shape": shape})
        if op not in self.statements:
            return super().visit(op)
        statement, dimension = self.statements[op]

        def part_of(use: Use) -> Value | None:
            return self[use.buffer] if use.buffer in dimension.buffers else None

        self.confine(statement, dimension.statements[statement], self.window_of(dimension), part_of)
        return []
