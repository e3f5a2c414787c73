"""The passes that fit a kernel to the chip as a whole: its types, its arguments, and its row of cores."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from bevel.analysis.footprints import NO_OVERLAP, Footprints, do_not_overlap, whole_footprint
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import F64
from bevel.passes.programs import loop_over_programs, program_id
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.machine import A2, A950


@compiler_pass("legalise")
def bind_a2(kernel: Kernel, options: Options) -> Kernel:
    """Compile for Atlas A2 and A3."""
    return kernel.with_attrs(chip=A2.name)


@compiler_pass("legalise")
def bind_950(kernel: Kernel, options: Options) -> Kernel:
    """Compile for the Ascend 950."""
    return kernel.with_attrs(chip=A950.name)


@compiler_pass("legalise")
def check_types(kernel: Kernel, options: Options) -> Kernel:
    """Refuse float64, which not even the scalar unit has."""
    for op in kernel.body.walk():
        if op.kind is ops.CLOCK:
            raise BevelError("unsupported-op", f"the Ascend targets cannot compile `{op.kind}`", op.loc)
        if any(value.dtype is F64 for value in (*op.results, *op.operands)):
            raise BevelError("unsupported-dtype", "an Ascend core has no float64", op.loc, "use float32")
    return kernel


@compiler_pass("legalise")
def separate_arguments(kernel: Kernel, options: Options) -> Kernel:
    """Require of the launch that what the kernel writes overlaps no other argument, so that pipes need not wait."""
    whole = whole_footprint(kernel)
    touched = [x for x in kernel.params if x in whole.loads | whole.stores]
    if whole.stores and (NO_OVERLAP in options.refuted or None in whole.loads | whole.stores):
        return kernel
    rewriter, f = Rewriter(kernel), Builder()
    for pair in itertools.combinations(touched, 2):
        if not whole.stores.isdisjoint(pair):
            rewriter.requirements[do_not_overlap(f, *pair)] = NO_OVERLAP
    return rewriter.run(separate=True)


class ReadOnly:
    """Whether nothing in the launch writes what a pointer points at."""

    def __init__(self, kernel: Kernel) -> None:
        self.footprints, self.stores = Footprints(kernel), whole_footprint(kernel).stores
        self.is_separate = "separate" in kernel.attrs

    def __call__(self, pointer: Value) -> bool:
        return self.is_separate and self.stores.isdisjoint(self.footprints.roots(pointer))


@compiler_pass("legalise")
def bind_cores(kernel: Kernel, options: Options) -> Kernel:
    """Deal the programs of any grid to a row of cores: in turn, or in runs if one may wait for another."""
    return loop_over_programs(rewrite(kernel, _in_runs) if "waits" in kernel.attrs else kernel)


def _in_runs(r: Rewriter, op: Op) -> Sequence[Value] | None:
    """Renumbers the programs so that each core has a run of them. Then a core waits only for the cores before it."""
    if op.kind is not ops.PROGRAM_ID:
        return None
    b = r.b
    (x, y, z), (nx, ny, nz) = ([Expr(b, b(kind, axis=k)) for k in range(3)] for kind in (op.kind, ops.NUM_PROGRAMS))
    turn, total, cores = x + nx * (y + ny * z), nx * ny * nz, Expr(b, b(ops.BLOCK_COUNT))
    core, share = turn.apply(ops.REM, turn, cores), total / cores
    return [program_id(b, (core * share + core.min(total - share * cores) + turn / cores).value, op.attrs["axis"])]
