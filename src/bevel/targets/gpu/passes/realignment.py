"""Long rows that start anywhere, such as the logits of a vocabulary of 50,257, in aligned vectors.

Moved one element at a time, they cannot keep enough bytes in flight to fill the memory's bandwidth. But elementwise ops
and reductions do not mind where in a tile an element lies. So the row's aligned middle goes first, and its ends follow:

    in memory     h h h | m m m m | m m m m | t
    in the tile   m m m m | m m m m | h h h t

Only tiles without a mask gain by it. Where the ends lie at a run-time place, they cost a short program more.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bevel.analysis.accesses import Accesses
from bevel.analysis.masks import walked_axes
from bevel.analysis.run_ahead import RunAhead
from bevel.analysis.scopes import Scopes
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.builder import Builder, given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Box, Kernel, Op, Span, Value, box_operands, const, is_const, whole_box
from bevel.ir.rewrite import Rewriter, reachable
from bevel.ir.types import I1, I32, I64, squeezed
from bevel.passes.indexing import replaced
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.layouts import bits_for
from bevel.targets.gpu.machine import VECTOR_BYTES
from bevel.targets.gpu.ops import sees_threads

_ROWS = ops.COPY_IN, ops.COPY_OUT
_WORD = 4  # bytes. With so many to a thread, a warp's access is a whole line.
_SHORTEST = 2048  # bytes


@compiler_pass("layout", optional=True)
def realign_rows(kernel: Kernel, options: Options) -> Kernel:
    """Reorder the tiles of a long row that is not known to be aligned, so that all but its ends move in vectors."""
    everything = list(kernel.body.walk())
    rows = [op for op in everything if op.kind in _ROWS and len(squeezed(op.shape)) == 1]
    if not rows or kernel.body.holds(ops.GEMM) or sees_threads(everything):
        return kernel
    finder, orders = _Finder(kernel), dict[Op, _Order]()
    for copy in rows:
        if copy not in orders and finder.is_worthwhile(copy):
            orders |= finder.reordered_with(copy)
    return _Realigner(kernel, orders).run() if orders else kernel


def _axis(op: Op) -> int:
    return walked_axes(op.shape)[0]


class _Order:
    """`head` is a floating value. It is never 0, so the middle is always one vector short of the tile."""

    def __init__(self, copies: Sequence[Op]) -> None:
        narrowest = min(copies, key=lambda op: op.buffer.dtype.size)
        size, address = narrowest.buffer.dtype.size, Expr(Builder(), narrowest.pointer).view(I64).to(I32)
        self.vector, self.length = VECTOR_BYTES // size, narrowest.buffer.type.elements
        self.head = (self.vector - ((address & VECTOR_BYTES - 1) >> bits_for(size))).value

    def element_at(self, r: Rewriter, place: Value) -> Expr:
        at, head, middle = Expr(r.b, place), Expr(r.b, r[self.head]), self.length - self.vector
        return (at < middle).choose(at + head, (at - middle < head).choose(at - middle, at))

    def box(self, copy: Op, is_middle: bool) -> Box:
        bounds = (0, self.length - self.vector) if is_middle else (self.length - self.vector, self.length)
        return replaced(whole_box(copy.shape), _axis(copy), Span(*map(const, bounds)))


class _Finder:
    def __init__(self, kernel: Kernel) -> None:
        self.accesses, self.scopes, self.nesting = Accesses(kernel), Scopes(kernel), RunAhead(kernel)
        self.users = users_of_buffers(kernel)

    def is_worthwhile(self, copy: Op) -> bool:
        return copy.buffer.type.size >= _SHORTEST and self.accesses.of(copy).alignment(_axis(copy)) < _WORD

    def statements(self, buffer: Value) -> Iterator[Op]:
        for op in self.users[buffer]:
            parent = self.nesting.parents.get(op)
            yield parent if op.kind in ops.ELEMENT_OPS and parent and parent.kind is ops.PARALLEL else op

    def reordered_with(self, copy: Op) -> dict[Op, _Order]:
        """The statements that its tile reaches, if they can all take one order."""

        def tiles(op: Op) -> list[Value]:
            buffers = (x for inner in (op.body.ops if op.kind is ops.PARALLEL else [op]) for x in inner.args)
            return [x for x in buffers if x.type.scope and x.type.elements > 1]

        buffers = reachable([copy.buffer], lambda x: (y for op in self.statements(x) for y in tiles(op)))
        statements = dict.fromkeys(op for x in sorted(buffers, key=lambda x: x.serial) for op in self.statements(x))
        copies = [op for op in statements if op.kind in _ROWS]
        are_alike = all(
            x.defined_by(ops.ALLOC) and x.type.scope == "local" and squeezed(x.shape) == squeezed(copy.shape)
            for x in buffers
        )
        # The order changes with the address, so no tile may outlive an iteration.
        are_local = all(
            self.loop_of(op) is self.loop_of(copy) for op in (*statements, *(x.op or copy for x in buffers))
        )
        if not (are_alike and are_local) or len({self.phase(op) for op in copies}) > 1:
            return {}
        order = _Order(copies)
        return dict.fromkeys(statements, order) if all(self.suits(op, order) for op in statements) else {}

    def loop_of(self, op: Op) -> Op | None:
        return next((x for x in self.nesting.enclosing(op) if x.kind is not ops.IF), None)

    def phase(self, copy: Op) -> tuple[Value, ...]:
        """Is the same for two rows that are aligned at the same elements."""
        pointer, offsets = copy.pointer, list[Value]()
        while self.accesses.contiguity.along(pointer, None).multiple < VECTOR_BYTES:
            if (step := pointer.defined_by(ops.ADDPTR)) is None:
                return (copy.pointer,)
            pointer, offsets = step.args[0], [*offsets, step.args[1]]
        return tuple(offsets)

    def suits(self, op: Op, order: _Order) -> bool:
        shape = op.args[-1].shape if op.kind is ops.REDUCE_INTO else op.shape
        if squeezed(shape) != (order.length,) or order.length % order.vector:
            return False
        if any(op.box(name, shape) != whole_box(shape) for name in ("box", "live")):
            return False
        axis, is_known = walked_axes(shape)[0], self.scopes.is_available(order.head, op)
        if op.kind in _ROWS:
            is_row = bool(op.many("strides")) and is_const(op.many("strides")[axis], 1) and op.buffer.dtype is not I1
            return is_known and is_row and not ops.refetches(op)
        if op.kind is not ops.PARALLEL:
            is_reduction = op.kind is ops.REDUCE_INTO and not op.regions and op.attrs["axis"] == axis
            return is_reduction or op.kind in (ops.FILL, ops.COPY)
        for inner in (x for x in op.body.ops if not x.is_pure):
            is_whole = inner.kind in (ops.GET, ops.PUT) and inner.buffer.type.elements > 1
            if not (op.body.params[0] in inner.indices if is_whole else inner.kind is ops.GET):
                return False
        return is_known or not _counts(op)


def _counts(loop: Op) -> list[Op]:
    """The ops that mind which element an iteration has."""
    minded = {
        op: op.args[1:2] * (op.kind is ops.PUT) if op.kind in ops.ELEMENT_OPS else op.operands for op in loop.body.ops
    }
    return [op for op, values in minded.items() if loop.body.params[0] in values]


class _Realigner(Rewriter):
    def __init__(self, kernel: Kernel, orders: dict[Op, _Order]) -> None:
        super().__init__(kernel)
        self.orders = orders
        self.counting = {x: op for op in orders if op.kind is ops.PARALLEL for x in _counts(op)}

    def visit(self, op: Op) -> Sequence[Value]:
        if loop := self.counting.get(op):
            index, args = loop.body.params[0], self.each(op.args)
            for k in (k for k, x in enumerate(op.args) if x is index and (op.kind is not ops.PUT or k == 1)):
                args[k] = self.orders[loop].element_at(self, self[index]).value
            return self.b.emit(op.kind, args, op.attrs, self.named(op))
        if op.kind in _ROWS and op in self.orders:
            self.move_middle(op, self.orders[op])
            self.move_ends(op, self.orders[op])
            return []
        return self.copy(op)

    def move_middle(self, copy: Op, order: _Order) -> None:
        b, named = self.b, {**self.named(copy), "box": box_operands(order.box(copy, is_middle=True), copy.shape)}
        start = b(ops.HINT, b(ops.ADDPTR, self[copy.pointer], b.cast(self[order.head], I64)), multiple=VECTOR_BYTES)
        b.emit(copy.kind, [self[copy.buffer], start], copy.attrs, named)

    def move_ends(self, copy: Op, order: _Order) -> None:
        b, tile, attrs = self.b, self[copy.buffer], given(shape=(), cache=copy.attrs.get("cache"))
        named = {name: self.each(copy.many(name)) for name in ("mask", "fill")}

        def move(at: Sequence[Value]) -> None:
            address = b(ops.ADDPTR, self[copy.pointer], order.element_at(self, at[_axis(copy)]).to(I64).value)
            if copy.kind is ops.COPY_OUT:
                b.emit(ops.STORE, [address, b.get(tile, at)], attrs, named)
            else:
                b.put(tile, at, b.emit(ops.LOAD, [address], attrs, named)[0])

        b.parallel(copy.shape, order.box(copy, is_middle=False), move, keeps_rest=True)
