"""The passes that choose among NVIDIA's instructions, and that tell the passes for any GPU what they must know."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import F16
from bevel.passes.block.copies import cast_into
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.gpu.lower.fma import lower_by_fma
from bevel.targets.gpu.lower.threads import Threads, lower_statements
from bevel.targets.gpu.nvidia.inline_ptx import behaviour
from bevel.targets.gpu.nvidia.machine import gpu_named
from bevel.targets.gpu.nvidia.sm80.mma import accumulator_layout, lhs_layout, lower_mma, uses_mma
from bevel.targets.gpu.nvidia.sm90.wgmma import least_columns, lower_wgmma, wgmma_layout
from bevel.targets.gpu.passes.block_size import needs_whole_rows


@compiler_pass("legalise")
def bind_gpu(kernel: Kernel, options: Options) -> Kernel:
    """Record the shared memory that a block may have on this GPU, and what each piece of inline PTX may do."""
    if kernel.body.holds(ops.INLINE_PTX):
        kernel = rewrite(kernel, lambda r, op: r.copy(op, None, {**op.attrs, **behaviour(op)}))
    gpu = gpu_named(options.arch)
    return kernel.with_attrs(shared_room=gpu.shared_bytes(options.resident_blocks), multiprocessors=gpu.multiprocessors)


@compiler_pass("legalise", optional=True)
def bind_matrix_moves(kernel: Kernel, options: Options) -> Kernel:
    """Let loops in a matmul's layout read shared memory by ldmatrix, and from sm_90 on write it by stmatrix."""
    if not kernel.body.holds(ops.GEMM):
        return kernel
    return kernel.with_attrs(**given(loads_matrices=True, stores_matrices=gpu_named(options.arch).capability >= 90))


@compiler_pass("legalise")
def legalise_gemms(kernel: Kernel, options: Options) -> Kernel:
    """Make each gemm add to its result in place. Without wgmma, eight-bit floats become float16, exactly."""

    def rule(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op.kind is not ops.GEMM:
            return None
        b, (out, *sides, addend) = r.b, r.each(op.args)
        for k, side in enumerate(sides):
            if side.dtype.is_float and side.dtype.bits == 8 and "wgmma" not in op.attrs:
                sides[k] = cast_into(b, b.alloc(F16, side.shape), side)
        if addend is not out and not ("wgmma" in op.attrs and addend is const(0, out.dtype)):
            b.emit(ops.COPY if addend.type.scope else ops.FILL, [out, addend], {"shape": out.shape})
            addend = out
        return b.emit(ops.GEMM, [out, *sides, addend], op.attrs, r.named(op))

    return rewrite(kernel, rule) if kernel.body.holds(ops.GEMM) else kernel


@compiler_pass("layout")
def fix_gemm_layouts(kernel: Kernel, options: Options) -> Kernel:
    """Give each gemm on the tensor cores the layouts that they force on its accumulator and its left operand."""
    gemms, threads = [op for op in kernel.body.walk() if op.kind is ops.GEMM], kernel.attrs["threads"]
    whole_rows = needs_whole_rows(list(kernel.body.walk()))

    def rule(r: Rewriter, op: Op) -> Sequence[Value] | None:
        if op.kind is not ops.GEMM or not ("wgmma" in op.attrs or uses_mma(op)):
            return None
        layout = (
            wgmma_layout(op.shape, threads, least_columns([x for x in gemms if x.shape == op.shape]))
            if "wgmma" in op.attrs
            else accumulator_layout(op.shape, threads, whole_rows)
        )
        return r.copy(op, None, given(**op.attrs, layout=layout.threads, lhs_layout=lhs_layout(op, layout)))

    return rewrite(kernel, rule) if gemms else kernel


@compiler_pass("lower")
def lower_gemms(kernel: Kernel, options: Options) -> Kernel:
    """Multiply by wgmma, by ldmatrix and mma.sync, or where neither suits by fused multiply-adds."""

    def lower(t: Threads, op: Op) -> None:
        t.statement(
            lambda: (lower_wgmma if "wgmma" in op.attrs else lower_mma if uses_mma(op) else lower_by_fma)(t, op)
        )

    return lower_statements(kernel, {ops.GEMM: lower})
