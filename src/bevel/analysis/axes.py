"""How the statements of block IR index their buffers, and which axes must be cut together.

In `reduce_into m, x <axis=1>` and `parallel (i, j) { y[i, j] = x[i, j] - m[i] }`, the rows of `x` and `y`, the one axis
of `m` and the first axis of both statements are one *dimension*: a range of it needs only the same range of the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bevel.analysis.masks import walked_axes
from bevel.ir import ops
from bevel.ir.nodes import Box, Effect, Op, Region, Span, Value, whole_box
from bevel.ir.types import Shape

Axes = tuple[int | None, ...]
_COMBINING = ops.REDUCE_INTO, ops.SCAN_INTO
_STATEMENTS = ops.PARALLEL, ops.GEMM, ops.TRANSPOSE_INTO, *_COMBINING, *ops.COPIES


class Use(NamedTuple):
    op: Op  # the statement, or an op in its region
    buffer: Value
    axes: Axes  # for each of the buffer's, the axis of the statement that it follows one to one
    reads: bool
    writes: bool

    def position(self, axis: int) -> int | None:
        return self.axes.index(axis) if axis in self.axes else None

    @property
    def is_in_step(self) -> bool:
        return all(axis is not None or extent == 1 for axis, extent in zip(self.axes, self.buffer.shape))


@dataclass(eq=False)
class Statement:
    op: Op
    shape: Shape  # of its iterations. A reduction has its source's, and a gemm the batch, then m, n and k.
    box: Box  # the iterations that matter
    uses: list[Use]
    combines: int | None = None  # the axis along which its iterations meet

    def defines(self, use: Use) -> bool:
        """Whether nothing that the buffer held before can be read after it."""
        if use.reads or (use.op is not self.op and use.op not in self.op.body.ops):
            return False
        is_tile = use.buffer.type.scope == "local"
        return use.is_in_step and (is_tile or self.box_in(use) == whole_box(use.buffer.shape))

    def box_in(self, use: Use) -> Box:
        """The elements of the buffer that it touches."""
        return tuple(
            span if axis is None else self.box[axis] for axis, span in zip(use.axes, whole_box(use.buffer.shape))
        )

    @property
    def is_observable(self) -> bool:
        return bool(self.op.effect & (Effect.WRITES | Effect.ORDERS))


def _walked(shape: Shape, axes: Sequence[int]) -> Axes:
    return tuple(None if extent == 1 else axis for axis, extent in zip(axes, shape))


def _uses_in(op: Op, indices: Sequence[Value], shape: Shape) -> Iterator[Use]:
    """By this op itself, where `indices` count through `shape`."""
    is_element = op.kind in ops.ELEMENT_OPS and not any(x.shape for x in (*op.results, *op.args[1:]))
    for buffer in (x for x in op.args if x.type.scope):
        axes: list[int | None] = [None] * len(buffer.shape)
        for k, index in enumerate(op.indices if is_element and len(op.indices) == len(axes) else ()):
            if index in indices and shape[(axis := indices.index(index))] == buffer.shape[k] > 1 and axis not in axes:
                axes[k] = axis
        yield Use(op, buffer, tuple(axes), buffer in ops.buffers_read(op), buffer in ops.buffers_written(op))


def _of_gemm(op: Op) -> Statement:
    *batch, m, n, k = range(len(op.shape) + 1)
    left, right = (
        pair[:: -1 if x in op.attrs else 1] for pair, x in (((m, k), "transpose_a"), ((k, n), "transpose_b"))
    )
    sides = [(op.lhs, left, False), (op.rhs, right, False), (op.addend, (m, n), False), (op.out, (m, n), True)]
    uses = [Use(op, x, _walked(x.shape, (*batch, *axes)), not out, out) for x, axes, out in sides if x.type.scope]
    return Statement(op, (*op.shape, ops.inner_extent(op)), op.box("live") + ops.depth_of(op), uses, k)


def _of_combining(op: Op) -> Statement:
    (outputs, sources), axis = ops.outputs_and_sources(op), op.attrs["axis"]
    shape, live = sources[0].shape, op.box("live")
    axes = kept = tuple(range(len(shape)))
    if op.kind is ops.REDUCE_INTO:
        kept, box = ops.without_axis(axes, axis), (*live[:axis], op.box("box", shape)[axis], *live[axis:])
    else:  # its live elements need all those before them
        (lo, hi), (first, end) = live[axis], whole_box(shape)[axis]
        box = (*live[:axis], Span(lo, end) if "reverse" in op.attrs else Span(first, hi), *live[axis + 1 :])
    uses = [Use(op, x, _walked(shape, axes), True, False) for x in sources]
    return Statement(op, shape, box, uses + [Use(op, x, _walked(x.shape, kept), False, True) for x in outputs], axis)


def statement_of(op: Op) -> Statement | None:
    """None unless it touches buffers itself, or is a parallel loop. An op on one element has no axes."""
    if op.kind not in _STATEMENTS:
        return Statement(op, (), (), uses) if (uses := list(_uses_in(op, (), ()))) else None
    if op.kind is ops.GEMM or op.kind in _COMBINING:
        return _of_gemm(op) if op.kind is ops.GEMM else _of_combining(op)
    uses = [
        x for region in op.regions for inner in region.walk() for x in _uses_in(inner, ops.indices_of(op), op.shape)
    ]
    if op.kind is ops.TRANSPOSE_INTO:
        uses.append(Use(op, op.source, _walked(op.source.shape, _inverse(op.attrs["order"])), True, False))
    elif op.kind is ops.COPY:
        pairs = dict(zip(walked_axes(op.source.shape), walked_axes(op.shape)))
        uses.append(Use(op, op.source, tuple(map(pairs.get, range(len(op.source.shape)))), True, False))
    if op.kind is not ops.PARALLEL:
        is_out = op.kind in ops.COPIES_OUT
        uses.append(Use(op, op.args[0], _walked(op.shape, range(len(op.shape))), is_out, not is_out))
    is_live = op.kind is ops.TRANSPOSE_INTO or op.kind in ops.COPIES_IN
    return Statement(op, op.shape, op.box("live" if is_live else "box"), uses)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def statements_in(region: Region) -> dict[Op, Statement]:
    """In order, those under control flow too."""
    found = {}
    for op in (x for x in region.ops if not x.is_pure):
        if statement := statement_of(op):
            found[op] = statement
        for inner in () if statement else op.regions:
            found |= statements_in(inner)
    return found


@dataclass(eq=False)
class Dimension:
    extent: int
    statements: dict[Statement, int] = field(default_factory=dict)  # with the axis of each that it is
    buffers: dict[Value, int] = field(default_factory=dict)
    is_tangled: bool = False  # a range of it needs another range, as after `x + trans(x)` or a gather along it

    def leaks(self, statement: Statement) -> bool:
        """Whether the statement's iterations along it write to one place, as a reduction's do."""
        return any(use.writes and use.buffer not in self.buffers for use in statement.uses)

    @property
    def is_parallel(self) -> bool:
        """Whether its ranges can be worked out apart, as far as buffers go."""
        return not (self.is_tangled or any(x.combines == axis or self.leaks(x) for x, axis in self.statements.items()))


def dimensions(statements: Sequence[Statement]) -> list[Dimension]:
    Node = tuple[Statement | Value, int]
    edges, users = defaultdict[Node, list[Node]](list), defaultdict[Value, list[tuple[Statement, Use]]](list)
    for statement in statements:
        for use in statement.uses:
            users[use.buffer].append((statement, use))
            for position, axis in ((k, x) for k, x in enumerate(use.axes) if x is not None):
                edges[statement, axis].append((use.buffer, position))
                edges[use.buffer, position].append((statement, axis))
    found, seen = [], set[Node]()
    for start in ((x, axis) for x in statements for axis in walked_axes(x.shape) if (x, axis) not in seen):
        pending: list[Node] = [start]
        found.append(own := Dimension(start[0].shape[start[1]]))
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                owner, axis = node
                first = (
                    own.buffers.setdefault(owner, axis)
                    if isinstance(owner, Value)
                    else own.statements.setdefault(owner, axis)
                )
                own.is_tangled |= first != axis
                pending += edges[node]
        own.is_tangled |= any(use.axes[position] is None for x, position in own.buffers.items() for _, use in users[x])
    return found
