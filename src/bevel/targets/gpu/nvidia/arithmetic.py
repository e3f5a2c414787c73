"""Scalar arithmetic as a GPU does it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from bevel.analysis.ranges import Ranges
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.expr import Expr
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Effect, Kernel, Op, OpDef, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.special_functions import SPECIAL, expanded
from bevel.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, F64, I1, I16, I32, DType
from bevel.passes.math.expansion import Expander
from bevel.passes.math.narrow_floats import to_float32_sticky
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.instructions import ON_PAIRS
from bevel.targets.gpu.lower.comparisons import IndexComparisons
from bevel.targets.gpu.nvidia.machine import gpu_named
from bevel.targets.gpu.ops import PACK


@compiler_pass("lower", optional=True)
def fuse_logistics(kernel: Kernel, options: Options) -> Kernel:
    """Make `y / (1 + exp(x))` a product. An exact division would cost each element a branch, after an inexact `exp`."""
    one = const(1, F32)

    def exponent(op: Op) -> Value | None:
        total = op.args[1].defined_by(ops.ADD) if op.kind is ops.DIV and "exact" not in op.attrs else None
        pairs = (total.args, total.args[::-1]) if total else ()
        power = next((y.defined_by(ops.MATH["exp"]) for x, y in pairs if unbroadcast(x) is one), None)
        return power.args[0] if power and "approximate" in power.attrs and power.shape == op.shape else None

    def fuse(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if (x := exponent(op)) is None:
            return None
        logistic = r.b(ops.LOGISTIC, r.b(ops.NEG, r[x]))
        return [logistic if unbroadcast(op.args[0]) is one else r.b(ops.MUL, r[op.args[0]], logistic)]

    return rewrite(kernel, fuse) if any(map(exponent, kernel.body.walk())) else kernel


@compiler_pass("legalise", optional=True)
def split_products(kernel: Kernel, options: Options) -> Kernel:
    """Do a `tf32x3` matmul as three in tf32, of its operands' upper and lower halves, for the tensor cores."""

    def halves(x: Expr) -> tuple[Value, Value]:
        upper = (abs(x) < 2.0**127).choose((x.bits + 0x1000 & -0x2000).as_float, x)  # rounding must not overflow
        return upper.value, (x - upper).value

    def split(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if "tf32x3" not in op.attrs:
            return None
        b, ((a, a_low), (c, c_low)) = r.b, (halves(Expr(r.b, r[x])) for x in op.factors)
        zero = b.broadcast(const(0, F32), op.shape)
        small = Expr(b, b(ops.DOT, a, c_low, b(ops.DOT, a_low, c, zero, tf32=True), tf32=True))
        # An infinite operand has no lower half, and the large product has all that there is to say.
        start = (abs(small) < math.inf).choose(small, 0) + Expr(b, r[op.addend])
        return [b(ops.DOT, a, c, start.value, tf32=True)]

    return rewrite(kernel, split) if any("tf32x3" in op.attrs for op in kernel.body.walk()) else kernel


@compiler_pass("legalise")
def bind_atomics(kernel: Kernel, options: Options) -> Kernel:
    """Record how many neighbours one atomic addition can take on this GPU: of float16, bfloat16 and float32."""
    if not any(op.attrs.get("combine") == "add" and Effect.WRITES in op.kind.effect for op in kernel.body.walk()):
        return kernel
    return kernel.with_attrs(atomic_lanes=(8, 8, 4) if gpu_named(options.arch).capability >= 90 else (2, 1, 1))


@compiler_pass("lower")
def expand_arithmetic(kernel: Kernel, options: Options) -> Kernel:
    """Leave what this GPU has instructions for. Other arithmetic on narrow floats is done in float32, or on bits."""
    return _Expander(kernel, gpu_named(options.arch).capability).run()


class _Expander(Expander):
    """Narrow floats come singly or in pairs. An operand is a list of its lanes here."""

    native_casts = F16, BF16

    def __init__(self, kernel: Kernel, capability: int) -> None:
        super().__init__(kernel)
        self.ranges, self.comparisons = Ranges(kernel), IndexComparisons(kernel)
        self.bytes = (F8E4M3, F8E5M2) if capability >= 89 else ()  # the eight-bit floats that it converts

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind is ops.PRINT and op.args and op.args[0].dtype.is_narrow_float and "hex" not in op.attrs:
            widened = self.convert(Expr(self.b, self[op.args[0]]), F32)
            return self.b.emit(op.kind, [widened.value], op.attrs, self.named(op))
        if not op.kind.elementwise:
            return super().visit(op)
        if op.kind is SPECIAL["digamma"]:  # the one that CUDA lacks
            return [expanded(op.kind.name, [Expr(self.b, self[op.args[0]])]).value]
        if op.kind is ops.CAST:
            lanes = self.cast(op)
            return [self.b(PACK, *(x.value for x in lanes)) if op.result.shape else lanes[0].value]
        if op.result.shape or (op.kind in ON_PAIRS and op.result.dtype in self.native_casts):
            return self.copy(op)
        return self.comparisons.rewritten(self, op) or super().visit(op)

    def cast(self, op: Op) -> list[Expr]:
        (source,), to, unsigned = op.args, op.result.dtype, "unsigned" in op.attrs
        old = source.op.args if source.op and source.op.kind is PACK else [source]
        lanes = [Expr(self.b, self[x]) for x in old]
        if source.dtype.is_int and to.is_float and source.dtype is not I1:
            size = max(self.ranges[x].magnitude if self.ranges[x].lo >= 0 or not unsigned else 1 << 64 for x in old)
            size = min(size, 1 << source.dtype.bits)
            if to is F16 and size < 512 and len(lanes) == 2:
                biased = [(x.to(I32, unsigned) + 0x6600).to(I16).view(F16) for x in lanes]
                return self.in_one(ops.SUB, biased, [biased[0].like(1536)] * 2)
            if to is not F64 and source.dtype.bits < 32:  # these convert at a quarter of the rate of other instructions
                lanes = [(x.to(I32, unsigned) + 0x4B40_0000).as_float - 1.5 * 2**23 for x in lanes]
            elif to.is_narrow_float and (size <= 1 << 24 or to is not BF16):  # exact, or else it overflows anyway
                lanes = [x.to(F32, unsigned) for x in lanes]
        return self.converted(lanes, to, unsigned and not (to.is_float and lanes[0].dtype.is_float), op.attrs)

    def converted(self, lanes: list[Expr], to: DType, unsigned: bool, attrs: Mapping[str, Any]) -> list[Expr]:
        if lanes[0].dtype in self.bytes:
            lanes = self.in_one(ops.CAST, lanes, dtype=F16)
        elif lanes[0].dtype is F8E5M2:
            lanes = [(x.bits.to(I16) << 8).view(F16) for x in lanes]
        source, toward_zero, convert = lanes[0].dtype, "toward_zero" in attrs, super().convert
        if source is to:
            return lanes
        if to not in (F16, BF16, *self.bytes) or toward_zero:
            return [convert(x, to, unsigned, toward_zero) for x in lanes]
        if source.is_narrow_float and not (source is F16 and to in self.bytes):
            lanes = [convert(x, F32) for x in lanes]
        elif source not in (F16, F32):
            lanes = [to_float32_sticky(x, unsigned) for x in lanes]
        return self.in_one(ops.CAST, lanes, dtype=to)

    def convert(self, x: Expr, to: DType, unsigned: bool = False, toward_zero: bool = False) -> Expr:
        return self.converted([x], to, unsigned, given(toward_zero=toward_zero))[0]

    def in_one(self, kind: OpDef, *args: list[Expr], **attrs: Any) -> list[Expr]:
        """By the instruction for pairs, which is the faster one for a single lane too."""
        b, pairs = self.b, ([*lanes, lanes[0].like(0)][:2] for lanes in args)
        pair = b(kind, *(b(PACK, low.value, high.value) for low, high in pairs), **attrs)
        return [Expr(b, b(ops.TAKE, pair, axis=0, index=index)) for index in range(len(args[0]))]
