"""A marked copy as instructions: its tensor map, its coordinates, and a bulk copy for each piece of the tile."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from bevel.analysis.footprints import Footprints
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import I32, I64
from bevel.targets.gpu.layouts import bits_for
from bevel.targets.gpu.machine import VECTOR_BYTES
from bevel.targets.gpu.nvidia.sm90.bulk_copies import storage
from bevel.targets.gpu.nvidia.sm90.clusters import as_partner
from bevel.targets.gpu.nvidia.sm90.ops import BULK_LOAD, BULK_STORE, TENSOR_MAP
from bevel.targets.gpu.nvidia.sm90.tensor_maps import BACK, piece_of


class Maps:
    def __init__(self, kernel: Kernel) -> None:
        footprints, self.is_paired = Footprints(kernel), "paired" in kernel.attrs
        self.keys = {
            op: (root, op.many("strides")[0], op.shape, op.args[0].dtype.size)
            for op in kernel.body.walk()
            if "bulk" in op.attrs
            for root in footprints.roots(op.args[1])
            if root
        }
        self.numbers = {key: number for number, key in enumerate(dict.fromkeys(self.keys.values()))}

    def declare(self, r: Rewriter) -> None:
        for (root, stride, tile, size), number in self.numbers.items():
            args = [storage(r.b, r[root])[0].value, r[stride]]
            r.b.emit(TENSOR_MAP, args, {"number": number, "tile": tile, "size": size})

    def coordinates(self, r: Rewriter, op: Op) -> tuple[Expr, Expr, Expr]:
        b, (root, stride, (rows, columns), size) = r.b, self.keys[op]
        is_active, (height, width) = Expr(b, b.all(r.each(op.many("mask")))), (Expr(b, r[hi]) for _, hi in op.box())
        row, column = rows - is_active.choose(height, 0), columns - width
        skipped = is_active.choose(Expr(b, r[op.box()[0].lo]), 0)  # then no row is past the other edge
        row = (skipped > 0).choose(-skipped, row)
        corner = Expr(b, r[op.args[1]]).view(I64) - (row.to(I64) * Expr(b, r[stride]) + column.to(I64)) * size
        distance = corner - (storage(b, r[root])[0] & -VECTOR_BYTES)
        return column, row, (distance >> bits_for(VECTOR_BYTES)).to(I32) + BACK

    def copy(self, r: Rewriter, op: Op, buffer: Value, first: Expr, barrier: Sequence[Value] = ()) -> None:
        """A load if there is a barrier to tell, and otherwise a store. The tile starts at element `first`."""
        b, (rows, columns), (height, width) = r.b, op.shape, piece_of(op.shape, buffer.dtype.size)
        mine = column, row, slide = self.coordinates(r, op)
        pieces = list(itertools.product(range(0, columns, width), range(0, rows, height)))

        def issue(pieces: list[tuple[int, int]], multicast: bool = False) -> None:
            for x, y in pieces:
                place = (first + (x * rows + y * width), column + x, row + y, slide)
                args = [buffer, *(part.value for part in place), const(BACK), *barrier]
                attrs = given(map=self.numbers[self.keys[op]], multicast=multicast)
                b.emit(BULK_LOAD if barrier else BULK_STORE, args, attrs)

        if not (barrier and self.is_paired):
            return issue(pieces)
        is_shared = b.all([x.eq(y).value for x, y in zip(mine, self.coordinates(as_partner(r), op))])
        is_first = (Expr(b, b(ops.BLOCK_ID, axis=0)) & 1).eq(0).value
        b.branch(
            is_shared,
            lambda: b.branch(is_first, lambda: issue(pieces[::2], True), lambda: issue(pieces[1::2], True)),
            lambda: issue(pieces),
        )
        return None
