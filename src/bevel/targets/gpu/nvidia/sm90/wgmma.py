"""Hopper's wgmma: four warps multiply 64 rows at once, asynchronously, straight from shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, Shape
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.layouts import LINE, Layout, bits_for, shared_offset
from bevel.targets.gpu.lower.threads import Threads
from bevel.targets.gpu.machine import MAX_ACCUMULATORS, MAX_THREADS, MMA_DEPTH_BYTES, REGISTERS
from bevel.targets.gpu.nvidia.machine import MAX_REGISTERS_PER_THREAD, WARP_GROUP, gpu_named
from bevel.targets.gpu.nvidia.sm80.mma import accumulator_layout
from bevel.targets.gpu.nvidia.sm90.ops import WARP_GROUP_ID, WGMMA, WGMMA_COMMIT, WGMMA_START, WGMMA_WAIT
from bevel.targets.gpu.ops import PACK, combines_rows, is_shared

ROWS, _MAX_COLUMNS = 64, 256
_TYPES = {(F16, F16, F32), (BF16, BF16, F32), (I8, I8, I32)}
_TYPES |= {(x, y, F32) for x in (F8E4M3, F8E5M2) for y in (F8E4M3, F8E5M2)}
_COLUMNS_APART = 128
_DEEP = 1024  # bytes
_SPARE_REGISTERS = 32  # that ptxas wants beside a wgmma's accumulators, which it cannot spill


def obstacle(op: Op, swapped: bool = False) -> str | None:
    """Why wgmma cannot do a gemm, or the transposed one that has its operands `swapped`."""
    out, a, b, _ = op.args
    types = _TYPES | ({(F32, F32, F32)} if "tf32" in op.attrs else set())
    if len(out.shape) != 2 or (a.dtype, b.dtype, out.dtype) not in types:
        return "wgmma does not take these types, or a batch"
    rows, columns = ops.swapped(out.shape, swapped)
    if rows % ROWS or columns % 16 or ops.inner_extent(op) * a.dtype.size % MMA_DEPTH_BYTES:
        return f"wgmma takes blocks of {ROWS} rows and 16 columns, {MMA_DEPTH_BYTES} bytes deep"
    if a.dtype.size != 2 and ("transpose_a" in op.attrs or "transpose_b" not in op.attrs):
        return "wgmma transposes only 16-bit elements, and an operand is not contiguous along K"
    return None


def least_columns(gemms: Sequence[Op]) -> int:
    """That a warp group may have of these matmuls, which have one shape. Otherwise each group repeats the whole.

    That saves barriers, so it is better unless they are deep. Only an operand that is contiguous along K can be cut
    within a panel.
    """
    is_deep = sum(ops.inner_extent(op) * op.lhs.dtype.size for op in gemms) >= _DEEP
    return 32 if is_deep and all("transpose_b" in op.attrs for op in gemms) else 64


def wgmma_layout(shape: Shape, threads: int, least: int = 64) -> Layout:
    """As for mma.sync, with four warps on each 64 rows. A warp group's columns lie side by side."""
    bits = list(accumulator_layout((shape[0], 1), threads, whole_rows=True).threads)
    width = shape[1] if shape[1].bit_count() == 1 else 0
    for position in (position for position, bit in enumerate(bits) if not bit):
        width //= 2
        bits[position] = (1, bits_for(width)) if width >= least else ()
    return Layout(tuple(bits))


def _fits(op: Op, threads: int) -> bool:
    rows, columns = wgmma_layout(op.shape, threads).local_shape(op.shape)
    return 4 * columns <= _MAX_COLUMNS and rows * columns + _SPARE_REGISTERS <= min(
        REGISTERS // threads, MAX_REGISTERS_PER_THREAD
    )


def accumulates_apart(op: Op) -> bool:
    """On eight-bit floats, wgmma loses bits as it accumulates. So it starts from zero, and is then added in float32."""
    return op.lhs.dtype in (F8E4M3, F8E5M2) and op.addend is op.out


@compiler_pass("layout", optional=True)
def swap_operands(kernel: Kernel, options: Options) -> Kernel:
    """On sm_90, work out `a @ b` as `(b.T @ a.T).T` if it has too few rows for wgmma, but enough columns.

    The transposes only rename registers. A left operand that a matmul has made would have to leave them, so it stays.
    """
    gemms = [op for op in kernel.body.walk() if op.kind is ops.GEMM]
    suits = gemms and all(obstacle(op) and not obstacle(op, swapped=True) for op in gemms)
    if not suits or not gpu_named(options.arch).has_wgmma or combines_rows(kernel.body.walk()):
        return kernel
    if len({op.shape for op in gemms}) > 1:
        return kernel

    def swap(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op.kind is not ops.GEMM:
            return None
        b, (out, left, right, addend), shape = r.b, r.each(op.args), op.shape[::-1]
        turned = b.alloc(out.dtype, shape)
        if addend.type.scope:
            b.emit(ops.TRANSPOSE_INTO, [turned, addend], {"shape": shape, "order": (1, 0)})
        flags = {"transpose_a": "transpose_b" not in op.attrs, "transpose_b": "transpose_a" not in op.attrs}
        live = r.each(op.many("live")[2:] + op.many("live")[:2])
        args = [turned, right, left, turned if addend.type.scope else addend]
        b.emit(ops.GEMM, args, given(**{**op.attrs, **flags, "shape": shape}), {"live": live})
        return b.emit(ops.TRANSPOSE_INTO, [out, turned], {"shape": op.shape, "order": (1, 0)})

    return rewrite(kernel, swap)


@compiler_pass("layout", optional=True)
def choose_wgmma(kernel: Kernel, options: Options) -> Kernel:
    """On sm_90, mark the matmuls that suit wgmma, and give them whole warp groups. The rest keep mma.sync."""
    everything = list(kernel.body.walk())
    gemms = [op for op in everything if op.kind is ops.GEMM]
    chosen, threads = [op for op in gemms if not obstacle(op) and "depth" not in op.named], kernel.attrs["threads"]
    if not chosen or not gpu_named(options.arch).has_wgmma:
        return kernel
    if chosen == gemms and not any(op.kind is ops.ALLOC and op.attrs["scope"] == "thread" for op in everything):
        # A second group computes while the first waits, if it can have rows of its own.
        groups = 2 if all(op.shape[0] % (2 * ROWS) == 0 for op in gemms) else 1
        least = max(math.prod(op.shape) for op in gemms) // MAX_ACCUMULATORS
        threads = min(max(groups * WARP_GROUP, 1 << bits_for(least)), MAX_THREADS)
    if threads < WARP_GROUP or not all(_fits(op, threads) for op in chosen):
        return kernel
    # Where matmuls are only part of the work, their dead lanes are not worth a branch. And ptxas serialises a matmul
    # whose result comes from one arm or another.
    skips_edges = not combines_rows(everything)

    class Marker(Rewriter):
        def visit(self, op: Op) -> Sequence[Value]:
            if op not in chosen:
                return self.copy(op)
            return self.copy(
                op,
                None,
                {**op.attrs, "wgmma": True, "asynchronous": True},
                live=op.many("live") * (skips_edges and op.addend is op.out),
            )

    return Marker(kernel).run(threads=threads)


class _Matmul:
    """A thread holds two of each 64 rows, and a quarter of its group's columns."""

    def __init__(self, t: Threads, op: Op) -> None:
        self.t, self.op, self.layout = t, op, Layout.of(op.args[0].op)
        self.out, self.left, self.right, addend = op.args
        self.clears = addend is not self.out
        self.rows, self.pitch = self.layout.local_shape(self.out.shape)
        self.steps = range(0, ops.inner_extent(op), MMA_DEPTH_BYTES // self.left.dtype.size)
        self.group = t.e(t.b(WARP_GROUP_ID)) * WARP_GROUP
        places = [(row, k) for row in range(0, self.rows, 2) for k in self.steps if not is_shared(self.left)]
        self.packed = {place: self.in_registers(*place) for place in places}

    def in_registers(self, row: int, k: int) -> Value:
        t, halves = self.t, (0, 1)
        places = ([t.e(row + y), t.e(k // 4 + 2 * half + x)] for half in halves for y in halves for x in halves)
        return t.b(PACK, *(t.b.get(t.view(self.left), [t.register(self.left, place)]) for place in places))

    def in_shared(self, buffer: Value, k_is_last: bool, outer: Expr, k: int) -> tuple[list[Value], tuple[int, ...]]:
        """The element at which k is 0. Then the bytes of a panel's row, the bytes from panel to panel, whether k runs
        down, and the bytes to this k: as a constant, that costs one addition."""
        t, size, panel = self.t, buffer.dtype.size, math.gcd(buffer.shape[1] * buffer.dtype.size, LINE)
        # The first of eight rows has no twist.
        at = t.offset(buffer, [outer, t.e(0)] if k_is_last else [t.e(0), outer])
        along = shared_offset([0, k] if k_is_last else [k, 0], buffer.shape, size) * size
        return [t.view(buffer), at], (panel, panel * buffer.shape[0], int(not k_is_last), along)

    def first(self, axis: int, local: int = 0) -> Expr:
        start: Expr = self.layout.thread_part(axis, self.group) + self.layout.local_part(axis, local)
        return start

    def issue(self, accumulators: Value, row: int, column: int, clears: bool, **place: int) -> None:
        for k in self.steps:
            args, right = self.in_shared(self.right, "transpose_b" in self.op.attrs, self.first(1) + column, k)
            if self.packed:
                more, left = [self.packed[row, k]], None
            else:
                more, left = self.in_shared(self.left, "transpose_a" not in self.op.attrs, self.first(0, row), k)
            attrs = given(left=left, right=right, clears=clears and not k, **place)
            self.t.b.emit(WGMMA, [accumulators, *args, *more], attrs)

    def in_place(self) -> None:
        """On an edge, a group whose rows are all dead does nothing, and one with few live columns does a quarter."""
        t, b, columns = self.t, self.t.b, 4 * self.pitch
        rows_end, columns_end = (t.e(hi) for _, hi in t.box(self.op.box("live")))
        few = columns // 4 if columns % 64 == 0 and columns > 64 else columns

        def multiply(count: int) -> None:  # ptxas keeps a group in flight only if it lies in one basic block
            b.emit(WGMMA_START, [t.view(self.out)] * (not self.clears) + list(self.packed.values()))
            for row in range(0, self.rows, 2) if count else ():
                first = row * self.pitch
                self.issue(t.view(self.out), row, 0, self.clears, first=first, second=first + self.pitch, columns=count)
            b.emit(WGMMA_COMMIT)

        if "live" in self.op.named:
            is_thin = (columns_end - self.first(1) <= few) & (few < columns)
            b.branch(
                (self.first(0) < rows_end).value,
                lambda: b.branch(is_thin.value, lambda: multiply(few), lambda: multiply(columns)),
                lambda: multiply(0),
            )
        else:
            multiply(columns)
        if "unawaited" not in self.op.attrs:
            self.wait(t.view(self.out))

    def apart(self) -> None:
        t, b, is_crowded = self.t, self.t.b, self.rows * self.pitch >= MAX_ACCUMULATORS
        width = math.gcd(4 * self.pitch, _COLUMNS_APART >> is_crowded) // 4

        def add(part: Value, row: int, column: int, local: list[Expr]) -> None:
            at = [t.register(self.out, [local[0] + row, local[1] + column])]
            term = t.e(b.get(part, [t.flat(local, (2, width)).value]))
            b.put(t.view(self.out), at, (term + t.e(b.get(t.view(self.out), at))).value)

        for row in range(0, self.rows, 2):
            for column in range(0, self.pitch, width):
                part = t.array(F32, (2, width))
                b.emit(WGMMA_START, [t.view(self.out)])  # or two parts' registers would be live at once
                self.issue(part, row, 4 * column, True, first=0, second=width, columns=4 * width)
                b.emit(WGMMA_COMMIT)
                self.wait(part)
                t.nest((2, width), lambda local: add(part, row, column, local))

    def wait(self, accumulators: Value) -> None:
        operands = [self.t.view(x) for x in (self.left, self.right) if is_shared(x)]
        self.t.b.emit(WGMMA_WAIT, [accumulators, *operands], {"pending": 0})


def lower_wgmma(t: Threads, op: Op) -> None:
    matmul = _Matmul(t, op)
    matmul.apart() if accumulates_apart(op) else matmul.in_place()
