"""Chooses the copies that the tensor memory accelerator (TMA) does, and gives each its tensor map."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.analysis.accesses import Accesses
from bevel.analysis.footprints import (
    Footprints,
    holds_loads_back,
    whole_footprint,
    with_nested,
)
from bevel.analysis.run_ahead import RunAhead
from bevel.analysis.scopes import Scopes
from bevel.analysis.uses import users_of_buffers
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Kernel, Op, Span, Value, const, is_const
from bevel.ir.rewrite import Rewriter, reachable
from bevel.ir.types import I1
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.layouts import LINE
from bevel.targets.gpu.machine import VECTOR_BYTES, WARP
from bevel.targets.gpu.nvidia.machine import WARP_GROUP
from bevel.targets.gpu.nvidia.sm90 import tensor_maps
from bevel.targets.gpu.ops import combines_rows, sees_threads
from bevel.targets.gpu.passes.aliasing import SHARES_ALLOCATION, Aliasing
from bevel.targets.gpu.passes.occupancy import fills_the_gpu, may_fill_the_gpu, resident_blocks

FITS_MAPS = "fits-tensor-maps"
_ENOUGH_STAGES = 4
_MOST_LEFT = 0.5  # of the bytes that a producer would copy
FEW_ACCUMULATORS = 64  # of a thread; with so many, two blocks of two warp groups fit in the registers
_MORE_BLOCKS = "the threads make an operand, which more blocks hide better, and a producer would take their room"
SPARE_BYTES = 2048  # of shared memory, for barriers and for reductions across warps


@compiler_pass("pipeline", optional=True)
def plan_bulk_copies(kernel: Kernel, options: Options) -> Kernel:
    """On sm_90, mark the loads that feed wgmma, and the stores of its results, as copies by tensor map.

    Each load chooses for itself. Those that do not suit, or all if a launch does not fit the maps, keep cp.async.
    """
    if not any("wgmma" in op.attrs for op in kernel.body.walk()):
        return kernel
    plan = BulkPlan(kernel, options)
    if plan.loads or plan.obstacle == _MORE_BLOCKS:
        return _Marker(plan).run()
    return kernel


class BulkPlan(RunAhead):
    """`refusals` says why a load that feeds a loop's matmul stands in the way."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel)
        self.kernel, self.options, self.room = kernel, options, int(kernel.attrs["shared_room"]) - SPARE_BYTES
        self.accesses, self.scopes, self.footprints = Accesses(kernel), Scopes(kernel), Footprints(kernel)
        self.users, everything = users_of_buffers(kernel), list(kernel.body.walk())
        self.whole, self.aliasing = whole_footprint(kernel), Aliasing(kernel, options)
        self.gemms = [op for op in everything if op.kind is ops.GEMM]
        operands = {x for op in self.gemms for x in op.factors}
        feeding = [
            op for op in everything if op.kind is ops.COPY_IN or (op.kind is ops.GATHER_IN and op.buffer in operands)
        ]
        obstacles = {op: self._load_obstacle(op) for op in feeding}
        in_loops = {x for op in self.gemms for x in self.enclosing(op) if x.kind is not ops.IF}
        self.repeated = {op for op in feeding if not in_loops.isdisjoint(self.enclosing(op))}
        feeds = reachable(operands, self._sources)
        needed = [op for op in feeding if op in self.repeated and op.buffer in feeds and len(op.shape) > 1]
        self.loads = [op for op in feeding if not obstacles[op] and (op in self.repeated or op.args[0] in operands)]
        self.refusals = {op: why for op in needed if (why := obstacles[op])}
        served = [op for op in self.loads if op in self.repeated and op.buffer in feeds]
        self.obstacle = self._kernel_obstacle() if served else None
        if self.obstacle:
            self.refusals = dict.fromkeys(needed, self.obstacle) | self.refusals
            served = []
        self.loads = self.loads if served else []
        self.stores = [op for op in everything if self.loads and op.kind is ops.COPY_OUT and self._may_store(op)][-1:]

    def _sources(self, buffer: Value) -> list[Value]:
        """What the loops and the copies that write it read."""
        writers = (op for op in self.users[buffer] if op.kind in (ops.PUT, ops.COPY) and op.buffer is buffer)
        statements = (self.parents.get(op) if op.kind is ops.PUT else op for op in writers)
        inner = (x for op in statements if op and op.kind not in ops.CONTROL for x in with_nested(op))
        return [x for op in inner for x in ops.buffers_read(op)]

    def root(self, copy: Op) -> Value | None:
        first, *others = self.footprints.roots(copy.pointer)
        return None if others else first

    def _obstacle(self, copy: Op) -> str | None:
        buffer, strides, box = copy.buffer, copy.many("strides"), copy.box()
        size = buffer.dtype.size
        if (cache := copy.attrs.get("cache")) in ("cv", "wt"):
            return f"a bulk copy has no `.{cache}`"
        if len(strides) != 2 or not is_const(strides[1], 1) or buffer.dtype is I1 or buffer.dtype.is_pointer:
            return "it is not a block of contiguous rows of numbers"
        if copy.shape[0] % 8 or copy.shape[1] * size % (2 * VECTOR_BYTES):
            return "its tile is not made of blocks of 8 rows by 32 bytes"
        if self.accesses.of(copy).alignment(1) < VECTOR_BYTES or self.must_be_aligned(copy) is None:
            return "its rows do not start and end at multiples of 16 bytes"
        if not is_const(box[1].lo, 0) or not (is_const(box[0].lo, 0) or self.rows_of_tensor(copy)):
            return "its mask has a lower edge"
        if self.root(copy) is None or not self.scopes.is_known_at_launch(strides[0]):
            return "its tensor, or the stride of its rows, is not known at the launch"
        return None

    def rows_of_tensor(self, copy: Op) -> Value | None:
        """Of a load that keeps the rows from 0 to this argument. Unless they are few, a tile meets only one edge."""
        lo, hi = (bound.defined_by(ops.COUNT_BELOW) for bound in copy.box()[0])
        if (
            copy.kind is not ops.COPY_IN
            or not (lo and hi)
            or lo.args[0] is not hi.args[0]
            or not is_const(lo.args[1], 0)
        ):
            return None
        is_plain = lo.attrs == hi.attrs == {"lanes": copy.shape[0], "step": 1}
        return hi.args[1] if is_plain and self.scopes.is_known_at_launch(hi.args[1]) else None

    def must_be_aligned(self, copy: Op) -> list[Value] | None:
        """The arguments that must be aligned for each row to end on a whole vector. None if that is not enough."""
        pending, found = [copy.box()[1].hi], []
        while pending:
            value = pending.pop()
            op = value.defined_by(ops.ADD, ops.SUB, ops.MIN, ops.MAX, ops.CAST, ops.COUNT_BELOW)
            if self.accesses.ranges[value].multiple * copy.buffer.dtype.size >= VECTOR_BYTES:
                continue
            if not isinstance(value, Const) and self.scopes.is_known_at_launch(value):
                found.append(value)
            elif op and op.args[0].dtype.is_int and op.attrs.get("step", 1) == 1 and "inclusive" not in op.attrs:
                pending += op.args
            else:
                return None
        return found

    def _load_obstacle(self, copy: Op) -> str | None:
        if copy.kind is not ops.COPY_IN:
            return "its mask is not a box, or its addresses are not a strided block"
        buffer, parent = copy.buffer, self.parents.get(copy)
        if any(x is not const(0, x.dtype) for x in copy.many("fill")):
            return "`other` is not zero"
        first, *readers = self.users[buffer]
        is_private = first is copy and buffer.op is not None and self.parents.get(buffer.op) is parent
        if not is_private or any(buffer in ops.buffers_written(op) for op in readers):
            return "its buffer has other writers, or outlives the iteration"
        scalar_loads = self.loads_needed(copy, copy.operands[1:])
        if scalar_loads is None:
            return "its address or its mask depends on a tile that the kernel computes"
        roots = {self.root(copy)}.union(*(self.footprints.roots(op.args[0]) for op in scalar_loads))
        if self.whole.stores and (None in roots | self.whole.stores or roots & self.whole.stores):
            return "the kernel may write to what it reads"
        return self._obstacle(copy) if self.aliasing.are_apart(roots, self.whole.stores) else SHARES_ALLOCATION

    def _kernel_obstacle(self) -> str | None:
        tops = self.kernel.body.ops
        last = max(tops.index([op, *self.enclosing(op)][-1]) for op in self.loads)
        if any(holds_loads_back(op) for top in tops[: last + 1] for op in with_nested(top)):
            return "an atomic, an assertion or a volatile access may have to come first"
        left, taken = (sum(op.buffer.type.size for op in x if op in self.repeated) for x in (self.refusals, self.loads))
        if left > taken * _MOST_LEFT:
            return "the threads have much else to copy, so they would gain less than a producer costs in occupancy"
        if sees_threads(self.kernel.body.walk()):
            return "inline PTX would see the further warp"
        if self.kernel.attrs["threads"] > 2 * WARP_GROUP:
            return "the block has no registers to spare for a further warp"
        results = [op.args[0].type.size for op in self.kernel.body.walk() if op.kind is ops.COPY_OUT]
        if self._stages(max((size for size in results if size <= self.room // 3), default=0)) < 2:
            return "two stages do not fit in shared memory beside the result"
        if FITS_MAPS in self.options.refuted:
            return "this launch does not fit tensor maps"
        return _MORE_BLOCKS if self._wants_more_blocks() else None

    def _wants_more_blocks(self) -> bool:
        """Whether the threads make an operand between matmuls, and twice as many blocks would fit with no producer."""
        threads, loaded = self.kernel.attrs["threads"], {op.buffer for op in self.loads}
        if combines_rows(self.kernel.body.walk()) or all(loaded.issuperset(op.factors) for op in self.gemms):
            return False
        if not may_fill_the_gpu(self.kernel, self.options):
            return False
        if threads > WARP_GROUP:  # a producer's registers are just what a second block would need
            return len(self.gemms) == 1 and math.prod(self.gemms[0].shape) <= FEW_ACCUMULATORS * threads
        once, each = self._bytes()
        result = max((op.buffer.type.size for op in self.kernel.body.walk() if op.kind is ops.COPY_OUT), default=0)
        # A producer's buffers share their room with nothing.
        plain = max(once, each * min(self.kernel.attrs.get("stages", 2), 2), result)
        return resident_blocks(self.kernel, plain) >= 2 * resident_blocks(self.kernel, once + 2 * each + result, WARP)

    def _bytes(self) -> tuple[int, int]:
        """Of the operands that have no ring, and of one stage. Sibling loops, such as a body and its edge, share it."""
        each: dict[Op | None, int] = {}
        for op in self.loads:
            loop = self.parents[op] if op in self.repeated else None
            each[loop] = each.get(loop, 0) + op.args[0].type.size
        loaded = {op.args[0] for op in self.loads}
        others = max(sum(x.type.size for x in op.factors if x not in loaded) for op in self.gemms)
        return others + each.pop(None, 0), max(each.values())

    def _stages(self, reserved: int) -> int:
        """How many would fit."""
        once, each = self._bytes()
        return (self.room - reserved - once) // each

    def _may_store(self, copy: Op) -> bool:
        root, buffer = self.root(copy), copy.buffer
        touching = [
            op for op in self.kernel.body.walk() if op.kind not in ops.CONTROL and root in _roots(self.footprints, op)
        ]
        # Wide elements fill whole sectors straight from registers, so they are not worth a stage.
        wanted = min(3, self._stages(0)) if buffer.dtype.size >= 4 else 2
        return (
            not (self._obstacle(copy) or self.whole.is_ordered or None in self.whole.loads)
            and touching == [copy]
            and self.aliasing.are_apart([root], (self.whole.loads | self.whole.stores) - {root})
            and any(sorted(op.shape) == sorted(copy.shape) for op in self.gemms)
            and self._stages(buffer.type.size // self.rounds(copy)) >= wanted
        )

    def rounds(self, store: Op) -> int:
        """A result goes out in two halves if that makes room for a stage that is needed."""
        size, can_halve = store.buffer.type.size, store.shape[1] * store.buffer.dtype.size % (2 * LINE) == 0
        return 2 if can_halve and self._stages(size) < min(self._stages(size // 2), _ENOUGH_STAGES) else 1

    def assumed_apart(self) -> dict[Value, str]:
        return self.aliasing.requirements([*self.whole.loads, *map(self.root, self.stores)], self.whole.stores)


def _roots(footprints: Footprints, op: Op) -> set[Value | None]:
    found = footprints.of(op)
    return found.loads | found.stores


class _Marker(Rewriter):
    def __init__(self, plan: BulkPlan) -> None:
        super().__init__(plan.kernel)
        self.plan, f = plan, Builder()
        self.requirements = plan.assumed_apart() if plan.loads else fills_the_gpu(plan.kernel)
        for copy in plan.loads + plan.stores:
            (start, end), stride = storage(f, plan.root(copy)), Expr(f, copy.many("strides")[0])
            size, most = copy.buffer.dtype.size, tensor_maps.MAX_BYTES
            tests = [stride > 0, stride <= most // 2 // (copy.shape[0] * size), end - start <= most]
            tests += [end - start >= 1]  # an empty tensor's address may be null, which the driver refuses
            tests += [(Expr(f, x) & VECTOR_BYTES // size - 1).eq(0) for x in plan.must_be_aligned(copy) or ()]
            tests += [Expr(f, rows) >= copy.shape[0]] if (rows := plan.rows_of_tensor(copy)) else []
            self.requirements.update({test.value: FITS_MAPS for test in tests})

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.plan.stores:
            return self.copy(op, None, {**op.attrs, "bulk": True} if op in self.plan.loads else None)
        b, (source, pointer), (rows, columns) = self.b, self.each(op.args), self.box(op.box())
        width = op.shape[1] // self.plan.rounds(op)
        staged = b.alloc(source.dtype, (op.shape[0], width), "shared")
        staged.name = source.name
        for first in range(0, op.shape[1], width):
            part = Span(const(0), const(op.shape[0])), Span(const(first), const(first + width))
            b.parallel(op.shape, part, lambda at: b.put(staged, [at[0], b(ops.SUB, at[1], first)], b.get(source, at)))
            end = (Expr(b, columns.hi) - first).max(0).min(width)
            named = {name: self.each(op.many(name)) for name in ("strides", "mask")}
            named["box"] = [*rows, columns.lo, end.value]
            b.emit(ops.COPY_OUT, [staged, b(ops.ADDPTR, pointer, first)], {"shape": staged.shape, "bulk": True}, named)
        return []


def storage(b: Builder, root: Value | None) -> list[Expr]:
    assert root is not None
    return [Expr(b, bound) for bound in b.emit(ops.STORAGE, [root])]


def has_bulk_load(top: Op) -> bool:
    return any(op.kind is ops.COPY_IN and "bulk" in op.attrs for op in with_nested(top))
