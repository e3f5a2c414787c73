"""Layout inference: which buffers live in registers and how, and how each loop is dealt to the threads."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence

from bevel.analysis.ranges import Ranges
from bevel.analysis.uses import buffer_statements
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Const, Effect, Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter
from bevel.ir.types import BF16, F16, F32, I8, I32, Shape, Type
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.cuda import layouts
from bevel.targets.cuda.layouts import Layout
from bevel.targets.cuda.machine import MMA_DEPTH_BYTES
from bevel.targets.cuda.pipelining import only_loads
from bevel.targets.cuda.prepare import live_shape
from bevel.targets.cuda.vectors import contiguous_axis, global_accesses

ELEMENT_OPS = (ops.GET, ops.PUT, ops.FETCH_UPDATE)
_COMBINING = (ops.REDUCE_INTO, ops.SCAN_INTO)
_SECTOR = 32  # bytes: the least that global memory moves
_WORTH_CONVERTING = range(1024, 1 << 15 | 1)  # lanes
Axes = tuple[int | None, ...]


@compiler_pass("layout")
def infer_layouts(kernel: Kernel, options: Options) -> Kernel:
    """Spread layouts from products, and then from the largest accesses, to every buffer and loop that they reach.

    Where two disagree, the reader gets a copy in shared memory, which serves any index. A buffer that is written in a
    way that its registers cannot take lives in shared memory altogether.
    """
    return _Converter(kernel, _Inference(kernel)).run()


def uses_mma(gemm: Op) -> bool:
    out, a, b, _ = gemm.args
    types = {(F16, F32), (BF16, F32), (I8, I32)} | ({(F32, F32)} if "tf32" in gemm.attrs else set())
    depth = ops.inner_extent(gemm) * a.dtype.size
    fits = len(out.shape) == 2 and not (out.shape[0] % 16 or out.shape[1] % 8 or depth % MMA_DEPTH_BYTES)
    is_aligned = all(
        isinstance(x, Const) and x.number * a.dtype.size % MMA_DEPTH_BYTES == 0 for x in gemm.many("depth")
    )
    return fits and a.dtype is b.dtype and (a.dtype, out.dtype) in types and is_aligned


def followed_axes(access: Op, indices: Sequence[Value]) -> Axes | None:
    """The loop's axis that each of the buffer's follows, or None if no layout could hold this access in registers."""
    buffer, used = access.args[0], ops.element_indices(access)
    axes = tuple(indices.index(index) if index in indices else None for index in used)
    walked = [axis for axis in axes if axis is not None]
    is_fixed = buffer.type.scope == "thread" or all(isinstance(x, Const) or x in indices for x in used)
    is_plain = (
        len(used) == len(buffer.shape) and len(set(walked)) == len(walked) and access.kind is not ops.FETCH_UPDATE
    )
    return axes if is_fixed and is_plain else None


class _Inference:
    """`chosen` holds the layouts of statements and of buffers. A buffer in `shared` has none."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.threads, self.ranges = kernel, kernel.attrs["threads"], Ranges(kernel)
        self.statements = buffer_statements(kernel.body.ops)
        self.accesses = {op: self._accesses(op) for op in self.statements}
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in self.statements:
            for buffer in dict.fromkeys(
                [x.args[0] for x, _ in self.accesses[op]] or [x for x in op.args if x.type.scope]
            ):
                self.users[buffer].append(op)
        self.contiguous = {
            op: contiguous_axis(kernel, op) for op in self.statements if op.kind is ops.PARALLEL and global_accesses(op)
        }
        self.chosen: dict[Op | Value, Layout] = {}
        self.pending: deque[Value] = deque()
        gemms = [op for op in self.statements if op.kind is ops.GEMM]
        loaded = {only_loads(op) for op in self.statements}
        self.shared = {x for op in gemms for x in op.args[1:3] if x in loaded} | {
            x for x in self.users if x.defined_by(ops.VERSION)
        }
        self.shared |= {op.args[0] for op in self.statements if "bulk" in op.attrs}
        self._infer(gemms)
        self._settle(gemms)

    @staticmethod
    def _accesses(op: Op) -> list[tuple[Op, Axes | None]]:
        if op.kind is ops.PARALLEL:
            (body,) = op.regions
            return [(x, followed_axes(x, body.params)) for x in body.walk() if x.kind in ELEMENT_OPS]
        return [(op, followed_axes(op, ()))] if op.kind in ELEMENT_OPS else []

    def _infer(self, gemms: list[Op]) -> None:
        whole_rows = (
            len({op.shape for op in gemms}) > 1
            or any(op.kind in _COMBINING for op in self.statements)
            or len({op.args[0] for op in gemms}) > 2
        )
        for op in gemms:
            rows, columns = op.shape[-2:]
            if "wgmma" in op.attrs:
                self.chosen[op] = layouts.for_wgmma(rows, columns, self.threads)
            elif uses_mma(op):
                self.chosen[op] = layouts.for_mma(rows, columns, self.threads, whole_rows)
            else:
                self.chosen[op] = layouts.for_fma(op.shape, self.threads)
            self._give(op.args[0], self.chosen[op])
        rest = [op for op in self.statements if op.kind is not ops.GEMM]
        for op in sorted(rest, key=lambda op: (-math.prod(self.shape(op)), -(self.contiguous.get(op) or (0, 0))[1])):
            while self.pending:
                buffer = self.pending.popleft()
                for user in self.users[buffer]:
                    if user not in self.chosen and (layout := self._adopted(user, buffer)) is not None:
                        self._choose(user, layout)
            if op not in self.chosen:
                self._choose(op, self._free(op))

    def shape(self, op: Op) -> Shape:
        if op.kind in _COMBINING:
            return (
                op.args[-1].shape
                if op.regions or op.kind is ops.SCAN_INTO
                else live_shape(self.ranges, op, "box", op.args[-1].shape)
            )
        return live_shape(self.ranges, op) if op.kind is ops.PARALLEL else ()

    def _free(self, op: Op) -> Layout:
        shape = self.shape(op)
        is_per_thread = any(x.args[0].type.scope == "thread" for x, _ in self.accesses[op])
        is_combined = op.kind in _COMBINING and op.regions
        axis, vector = (
            (-1, 1)
            if is_per_thread or is_combined
            else self.contiguous.get(op) or (-1, 1 if op in self.contiguous else 4)
        )
        return layouts.blocked(shape, self.threads, axis, vector)

    def _give(self, buffer: Value, layout: Layout) -> None:
        if buffer not in self.chosen and buffer not in self.shared:
            self.chosen[buffer] = layout
            self.pending.append(buffer)

    def _choose(self, op: Op, layout: Layout) -> None:
        self.chosen[op] = layout
        if op.kind in _COMBINING:
            outputs, sources = ops.outputs_and_sources(op)
            for buffer in (*sources, *outputs):
                self._give(buffer, self.result_layout(op) if buffer in outputs else layout)
        for access, axes in self.accesses[op]:
            buffer = access.args[0]
            is_natural = axes is not None and (
                buffer.type.scope == "thread" or all(x is not None or n <= 2 for x, n in zip(axes, buffer.shape))
            )
            if is_natural and axes is not None and (op.kind is ops.PARALLEL or buffer.type.lanes == 1):
                self._give(buffer, layout.projected(axes))

    def result_layout(self, op: Op) -> Layout:
        axes = tuple(range(len(op.args[-1].shape)))
        return self.chosen[op].projected(
            ops.without_axis(axes, op.attrs["axis"]) if op.kind is ops.REDUCE_INTO else axes
        )

    def _adopted(self, op: Op, buffer: Value) -> Layout | None:
        layout = self.chosen[buffer]
        if op.kind in _COMBINING:
            is_padded = op.regions and any(layout.is_padded(*pair) for pair in enumerate(buffer.shape))
            return layout if buffer in ops.outputs_and_sources(op)[1] and not is_padded else None
        for access, axes in self.accesses[op] if op.kind is ops.PARALLEL else ():
            if access.args[0] is buffer and axes is not None and set(range(len(op.shape))) <= set(axes):
                adopted = layout.projected([axes.index(axis) for axis in range(len(op.shape))])
                if adopted.projected(axes) == layout and self._is_coalesced(op, adopted):
                    return adopted
        return None

    def _is_coalesced(self, loop: Op, layout: Layout) -> bool:
        found = self.contiguous.get(loop)
        if found is None or len(loop.shape) == 1 or math.prod(loop.shape) not in _WORTH_CONVERTING:
            return True
        axis, held = found[0], layout.on(found[0])
        run = layout.run(axis, loop.shape[axis]) if held else 1
        while held.get(layouts.bits_for(run), layouts.LANE_BITS) < layouts.LANE_BITS:
            run *= 2
        size = global_accesses(loop)[0].args[0].dtype.target.size
        return run * size >= _SECTOR or run >= loop.shape[axis] or loop.shape[axis] * size <= _SECTOR

    def fits(self, statement: Op, access: Op, axes: Axes | None) -> bool:
        layout = self.chosen[statement]
        if axes is None or self.chosen.get(access.args[0]) != layout.projected(axes):
            return False
        return access.kind is ops.GET or layout.projected(axes).copies == layout.copies

    def feeds_from_registers(self, gemm: Op) -> bool:
        left = gemm.args[1]
        suits = uses_mma(gemm) and left.dtype.size == 2 and "transpose_a" not in gemm.attrs and left is not gemm.args[2]
        wanted = tuple(
            () if position >= layouts.LANE_BITS and bit[:1] == (1,) else bit
            for position, bit in enumerate(self.chosen[gemm].threads)
        )
        return suits and self.chosen.get(left) == Layout(wanted)

    def _settle(self, gemms: list[Op]) -> None:
        """Move to shared memory what registers cannot hold."""
        for gemm in gemms:
            for buffer in gemm.args[1 + self.feeds_from_registers(gemm) : 3]:
                readers = [
                    op
                    for op in self.users[buffer]
                    if buffer in {x for y in (op, *(a for a, _ in self.accesses[op])) for x in ops.buffers_read(y)}
                ]
                if all(op.kind is ops.GEMM and op.args[0] is not buffer for op in readers):
                    self.chosen.pop(buffer, None)
        size = None
        while size != (size := len(self.chosen)):
            for op, accesses in self.accesses.items():
                written = {x.args[0] for x, _ in accesses if x.kind is not ops.GET}
                misfits = {x.args[0] for x, axes in accesses if x.args[0] in written and not self.fits(op, x, axes)}
                # Only one of the threads that hold a copy may act on memory, which would leave the others' stale.
                acts = misfits or op.effect & (Effect.WRITES | Effect.ORDERS)
                for buffer in written if acts and self.chosen[op].copies else misfits:
                    self.chosen.pop(buffer, None)


class _Converter(Rewriter):
    def __init__(self, kernel: Kernel, found: _Inference) -> None:
        super().__init__(kernel)
        self.found = found
        self.redirected: dict[Op, Value] = {}  # reads, and the copy in shared memory that each takes

    def alloc(self, like: Value, layout: Layout | None, name: str | None = None) -> Value:
        is_tile = like.type.scope == "local"  # lanes outside a box that fills it are undefined, so they may be written
        scope = ("shared" if layout is None else "registers") + "_tile" * is_tile
        attrs = given(dtype=like.dtype, shape=like.shape, scope=scope, layout=layout and layout.threads)
        (buffer,) = self.b.emit(ops.ALLOC, (), attrs)
        buffer.name = name
        return buffer

    def move(self, source: Value, target: Value, layout: Layout) -> Value:
        b, walked = self.b, [axis for axis, extent in enumerate(source.shape) if extent > 1]

        def body(*indices: Value) -> None:
            at = [dict(zip(walked, indices)).get(axis) or const(0) for axis in range(len(source.shape))]
            b.put(target, at, b.get(source, at))

        attrs = {"shape": tuple(source.shape[axis] for axis in walked), "layout": layout.projected(walked).threads}
        b.emit(ops.PARALLEL, (), attrs, regions=[b.region([Type(I32)] * len(walked), body, is_loop=True)])
        return target

    def in_shared(self, old: Value) -> Value:
        if (layout := self.found.chosen.get(old)) is None:
            return self[old]
        return self.move(self[old], self.alloc(old, None, f"{old.name or 'tile'}_converted"), layout)

    def in_registers(self, old: Value, layout: Layout) -> Value:
        return (
            self[old]
            if self.found.chosen.get(old) == layout
            else self.move(self.in_shared(old), self.alloc(old, layout), layout)
        )

    def deliver(self, result: Value, layout: Layout, old: Value) -> None:
        if result is not self[old]:
            if (wanted := self.found.chosen.get(old)) is None:
                self.move(result, self[old], layout)
            else:
                self.move(
                    self.move(result, self.alloc(old, None, f"{old.name or 'tile'}_converted"), layout),
                    self[old],
                    wanted,
                )

    def visit(self, op: Op) -> Sequence[Value]:
        found, b = self.found, self.b
        if op.kind is ops.ALLOC:
            return [self.alloc(op.result, found.chosen.get(op.result))]
        if op in self.redirected:
            return b.emit(op.kind, [self.redirected[op], *self.each(op.args[1:])], op.attrs)
        if op not in found.chosen:
            return self.copy(op)
        layout = found.chosen[op]
        if op.kind is ops.GEMM:
            left = self[op.args[1]] if found.feeds_from_registers(op) else self.in_shared(op.args[1])
            right, addend = self.in_shared(op.args[2]), op.args[3]
            is_converted = not addend.type.scope and found.chosen.get(op.args[0]) != layout
            out = self.alloc(op.args[0], layout) if is_converted else self.in_registers(op.args[0], layout)
            b.emit(
                op.kind,
                [out, left, right, out if addend.type.scope else addend],
                op.attrs,
                self.named(op),
            )
            self.deliver(out, layout, op.args[0])
            return []
        if op.kind in _COMBINING:
            return self.combine(op, layout)
        copies: dict[Value, Value] = {}
        for access, axes in found.accesses[op]:
            if (buffer := access.args[0]) in found.chosen and not found.fits(op, access, axes):
                self.redirected[access] = copies[buffer] = copies.get(buffer) or self.in_shared(buffer)
        if op in self.redirected:
            return self.visit(op)
        return self.copy(op, None, {**op.attrs, "layout": layout.threads} if op.kind is ops.PARALLEL else None)

    def combine(self, op: Op, layout: Layout) -> Sequence[Value]:
        (outputs, sources), result = ops.outputs_and_sources(op), self.found.result_layout(op)
        inputs = [self.in_registers(source, layout) for source in sources]
        results = [self[x] if self.found.chosen.get(x) == result else self.alloc(x, result) for x in outputs]
        named = {"box": self.each(op.many("box"))}
        self.b.emit(op.kind, results + inputs, op.attrs, named, [self.region(region) for region in op.regions])
        for new, old in zip(results, outputs):
            self.deliver(new, result, old)
        return []
