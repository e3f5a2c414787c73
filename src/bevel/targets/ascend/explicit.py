"""Explicit kernels, whose author has placed each tile and each flag. They enter as instruction IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bevel.analysis.footprints import Footprints
from bevel.ir.builder import Builder
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.rewrite import rewrite
from bevel.passes.runner import Options, compiler_pass
from bevel.targets.ascend.instructions import issue, operands_of
from bevel.targets.ascend.ops import CORES, EXPECT, INSTRUCTION, INSTRUCTION_IR


def written_positions(kernel: Kernel) -> tuple[int, ...]:
    """Of the arguments that its instructions may write through."""
    instructions, footprints = (op for op in kernel.body.walk() if op.kind is INSTRUCTION), Footprints(kernel)
    roots = {x for op in instructions for letter, y, _ in operands_of(op) if letter == "W" for x in footprints.roots(y)}
    return tuple(k for k, x in enumerate(kernel.params) if x in roots)


def joins_blocks(kernel: Kernel) -> bool:
    kinds = {(op.attrs.get("name"), *op.attrs.get("mode", ())[:1]) for op in kernel.body.walk()}
    return ("CrossCoreSetFlag", "0") in kinds or any(name == "SyncAll" for name, *_ in kinds)


@compiler_pass("legalise", gives=INSTRUCTION_IR)
def restore_state(kernel: Kernel, options: Options) -> Kernel:
    """Drain each core's pipes at its exit, and leave the mask and the control register as the next kernel expects."""
    b = Builder(optimise=False)

    def bracketed(region: Region) -> Region:
        names = {op.attrs.get("name") for op in region.walk()}
        if not region.ops:
            return region

        def enter() -> None:
            if "Reg::Convert" in names:
                issue(b, "OverruleCasts", 0)

        def leave() -> None:
            issue(b, "PipeBarrier", mode=["ALL"])
            if names & {"SetMaskCount", "SetVectorMaskWords"}:
                issue(b, "SetMaskNorm")
                issue(b, "ResetMask")
            if "Reg::Convert" in names:
                issue(b, "OverruleCasts", 1)

        return Region(region.params, [*b.region([], enter).ops, *region.ops, *b.region([], leave).ops])

    def on_each_core(op: Op) -> Op:
        return Op(op.kind, regions=[*map(bracketed, op.regions)], loc=op.loc) if op.kind is CORES else op

    body = kernel.body
    body = Region(body.params, [*map(on_each_core, body.ops)]) if body.holds(CORES) else bracketed(body)
    return dataclasses.replace(kernel, body=body)


def without_expectations(kernel: Kernel) -> Kernel:
    """They are for the simulator. An NPU checks nothing."""
    nothing: Sequence[Value] = ()
    return (
        rewrite(kernel, lambda r, op: nothing if op.kind is EXPECT else None) if kernel.body.holds(EXPECT) else kernel
    )
