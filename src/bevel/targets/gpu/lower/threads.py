"""What the lowerings of loops, matmuls and reductions share: a thread's view of a buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, OpDef, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, I64, DType, Shape, Type, row_major_strides, squeezed
from bevel.passes.indexing import element_address
from bevel.targets.gpu.index_maps import index_map
from bevel.targets.gpu.layouts import Layout, offset_in
from bevel.targets.gpu.ops import EACH_THREAD, PACK, THREAD_ID, THREAD_VIEW, is_shared

MAX_UNROLLED = 512  # iterations of a nest. Beyond this, a tile lives in local memory and its loops stay loops.


def stored_shape(buffer: Value) -> Shape:
    """In shared memory, or in one thread's registers."""
    return Layout.of(buffer.op).local_shape(buffer.shape) if buffer.op and "layout" in buffer.op.attrs else buffer.shape


def lower_statements(
    kernel: Kernel, lowerings: Mapping[OpDef, Callable[[Threads, Op], Sequence[Value] | None]]
) -> Kernel:
    class Lowerer(Threads):
        def visit(self, op: Op) -> Sequence[Value]:
            return super().visit(op) if op.kind not in lowerings else lowerings[op.kind](self, op) or []

    return Lowerer(kernel).run() if kernel.body.holds(*lowerings) else kernel


class Threads(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.ranges = Ranges(kernel)
        self.starts: dict[Value, Expr] = {}  # of each stage within its buffer
        self.thread_parts: dict[tuple[Layout, int], Expr] = {}  # a long kernel asks for each many times
        self.local: dict[Value, Expr] = {}  # inside a loop: for each of its indices, the thread's own

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.STAGE:
            self.starts[op.result] = self.e(self[op.value]) * op.result.type.elements
            return self.stage(op)
        return self.element(op) if self.local and op.kind in ops.ELEMENT_OPS else self.copy(op)

    def stage(self, op: Op) -> Sequence[Value]:
        return self.copy(op)

    def view(self, buffer: Value) -> Value:
        """The flat array that holds an old buffer."""
        whole = ops.allocation_of(buffer)
        return self.b(THREAD_VIEW, self[whole], shape=(math.prod(stored_shape(whole)),))

    def element(self, op: Op, lanes: Sequence[Value] = ()) -> Sequence[Value]:
        """A `get`, a `put` or a `fetch_update`. With several `lanes`, it moves that many neighbours."""
        if is_shared(op.buffer):
            at = self.offset(op.buffer, [self.e(self[index]) for index in op.indices])
        else:
            at = self.register(op.buffer, self.local_indices(op))
        if op.kind is ops.GET:
            return [self.b.get(self.view(op.buffer), [at], (len(lanes),) if lanes else ())]
        return self.b.emit(
            op.kind, [self.view(op.buffer), self.b(PACK, *lanes) if lanes else self[op.value], at], op.attrs
        )

    def local_indices(self, access: Op) -> list[Expr]:
        loop = next(iter(self.local)).owner if self.local else None
        if loop and (found := index_map(access, loop.body.params, squeezed(loop.shape))) and found.fixed:
            return found.local_indices(Layout.of(loop), [self.local[x] for x in loop.body.params], self.e(0))
        return [self.local[x] if x in self.local else self.e(self[x]) for x in access.indices]

    def address(self, base: Value, strides: Sequence[Value], layout: Layout, local: Sequence[Expr]) -> Value:
        """The thread's own part comes first and is worked out once. Unrolling makes the rest a constant."""
        own = element_address(
            self.b, base, strides, [layout.thread_part(k, self.thread).value for k in range(len(local))]
        )
        rest = (layout.local_part(k, index).to(I64) * self.e(x) for k, (index, x) in enumerate(zip(local, strides)))
        return self.b(ops.ADDPTR, own, sum(rest, self.e(const(0, I64))).value)

    @property
    def thread(self) -> Expr:
        return Expr(self.b, self.b(THREAD_ID))

    def e(self, value: Value | int) -> Expr:
        return Expr(self.b, const(value) if isinstance(value, int) else value)

    def array(self, dtype: DType, shape: Shape, scope: str = "registers") -> Value:
        return self.b.alloc(dtype, (math.prod(shape),), scope)

    def flat(self, indices: Sequence[Expr], shape: Shape) -> Expr:
        walked = (part for part in zip(indices, row_major_strides(shape)) if part[0].value is not const(0))
        terms = [index.to(I32) * stride if stride > 1 else index.to(I32) for index, stride in walked]
        return sum(terms[1:], terms[0]) if terms else self.e(0)

    def register(self, buffer: Value, local: Sequence[Expr]) -> Value:
        return self.flat(local, stored_shape(buffer)).value

    def offset(self, buffer: Value, indices: Sequence[Expr]) -> Value:
        """Of an element of an old buffer in shared memory."""
        indices = [index.to(I32) for index in indices]
        if len(indices) != len(buffer.shape):  # one index that counts through the whole buffer
            (whole,), steps = indices, zip(row_major_strides(buffer.shape), buffer.shape)
            indices = [whole.apply(ops.REMU, whole.apply(ops.DIVU, whole, stride), extent) for stride, extent in steps]
        within: Expr = offset_in(buffer, indices) if indices else self.e(0)
        return (within + self.starts.get(buffer, 0)).value

    def index(self, layout: Layout, axis: int, local: Expr) -> Expr:
        own = self.thread_parts.get(key := (layout, axis))
        if own is None or not self.b.can_use(own.value):
            own = self.thread_parts[key] = layout.thread_part(axis, self.thread)
        index: Expr = own + layout.local_part(axis, local)
        return index

    def is_first_copy(self, layout: Layout) -> Value:
        return (self.thread & layout.copies).eq(0).value

    def statement(self, body: Callable[[], Sequence[Value] | None], runs_ahead: bool = False) -> Sequence[Value]:
        return self.b.emit(
            EACH_THREAD, (), given(runs_ahead=runs_ahead), regions=[self.b.region([], body, is_loop=True)]
        )

    def nest(
        self, extents: Sequence[int | Value], body: Callable[[list[Expr]], None], steps: Sequence[int] = ()
    ) -> None:
        """Loops over local indices. Unrolled, they index registers by constants."""
        strides = steps or [1] * len(extents)
        iterations = math.prod(
            -(-n // step) if isinstance(n, int) else MAX_UNROLLED + 1 for n, step in zip(extents, strides)
        )

        def level(outer: list[Expr]) -> None:
            if len(outer) == len(extents):
                return body(outer)
            extent, step = extents[len(outer)], strides[len(outer)]
            if isinstance(extent, int) and extent <= step:
                return level([*outer, self.e(0)])
            region = self.b.region([Type(I32)], lambda index: level([*outer, self.e(index)]), is_loop=True)
            self.b.emit(
                ops.FOR,
                [const(0), self.e(extent).value, const(step)],
                given(unrolled=iterations <= MAX_UNROLLED),
                regions=[region],
            )
            return None

        level([])
