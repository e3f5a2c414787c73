"""Runs the IR after any Ascend pass, for `trace --verify`.

What later passes have yet to add is supplied here in the plainest way, so that their faults cannot show any earlier:
pipes run in program order, each unplanned buffer has an address of its own, and each instruction gets its own mask.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bevel.ir import ops
from bevel.ir.interpreter import Program
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.ops.memory import updated
from bevel.ir.ops.rules import box_slices
from bevel.ir.types import Array, row_major_strides, squeezed
from bevel.runtime.arguments import Packer
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.isa import control
from bevel.targets.ascend.loops import is_on_cube
from bevel.targets.ascend.machine import KIB, SCOPES, rounded_up
from bevel.targets.ascend.ops import GROUP_BARRIER, PAIR_BARRIER
from bevel.targets.ascend.simulator.memory import Memory
from bevel.targets.ascend.simulator.programs import simulate, storages_of
from bevel.targets.ascend.simulator.scalar_unit import Results, ScalarUnit


def emulate(kernel: Kernel, grid: tuple[int, int, int], block: bytes) -> None:
    slots = Packer(kernel.attrs["signature"], [""] * len(kernel.attrs["signature"])).slots(block)
    is_finished = any(op.attrs.get("name") == "SaveSaturation" for op in kernel.body.walk())
    simulate(kernel, grid, block, storages_of(kernel, slots), None if is_finished else _Unfinished)


class _Unfinished(ScalarUnit):
    def run_kernel(self) -> None:
        self.offsets, ends = dict[Op, int](), Counter[str]()
        for op in (x for x in self.kernel.body.walk() if x.kind is ops.ALLOC and "address" not in x.named):
            if (scope := op.attrs["scope"]) in SCOPES and len(op.shape) == 1:
                self.offsets[op] = op.attrs.get("offset", ends[scope])
                ends[scope] += 0 if "offset" in op.attrs else rounded_up(op.result.type.size, KIB)
        for core in self.group.cores:
            core.saturates = False
            for scope, memory in core.memories.items():
                if ends[scope] >= memory.size:
                    core.memories[scope] = Memory(scope, 1 << ends[scope].bit_length())
        self.workspace.poison[:] = 0  # ops of block IR would not clear it
        if len(core_regions(self.kernel)) > 1:
            self.run(self.kernel.body, self.launch.args)
        else:
            self.on_vector_cores(self.kernel.body, self.launch.args)
        self.group.finish()

    def run(self, region: Region, args: Sequence[Array]) -> list[Array]:
        """The region of a gather may be run on all its elements at once."""
        return Program.run(self, region, args) if any(map(np.ndim, args)) else super().run(region, args)

    def on_parallel(self, op: Op) -> None:
        for indices in itertools.product(*(range(span.start, span.stop) for span in box_slices(self, op, op.shape))):
            self.enter(op.regions[0], indices)

    def step(self, op: Op) -> Results:
        for buffer in ops.buffers_written(op):
            self.forget_poison(buffer)
        if not (op.kind in (PAIR_BARRIER, GROUP_BARRIER) or (op.kind in ops.GLOBAL_COPIES and is_on_cube(op))):
            return super().step(op)
        # Before the cores are split, each vector core does the cube core's statements too, in step with the other.
        self.group.let_others_run()
        super().step(op)
        self.group.let_others_run()
        return ()

    @contextlib.contextmanager
    def in_program_order(self) -> Iterator[None]:
        """Barriers on both sides, as the scalar unit's own accesses come between."""
        barriers = "synchronised" not in self.kernel.attrs
        if barriers:
            control.pipe_barrier(self.core, "ALL")
        yield
        if barriers:
            control.pipe_barrier(self.core, "ALL")
        if barriers and self.core.kind == "vector":  # ops of block IR take effect at once
            self.core.catch_up()

    def on_alloc(self, op: Op) -> Results:
        if op not in self.offsets:
            return super().on_alloc(op)
        return self.place(op, self.offsets[op] + op.result.type.size * sum(int(self[x]) for x in op.many("version")))

    def on_padded(self, op: Op) -> Results:
        storage, dtype, walked = self.tensors[op.buffer], op.result.dtype, squeezed(op.shape)
        assert storage.memory is not None
        steps = iter(row_major_strides(walked, op.attrs["pitch"]) if walked else ())
        strides = [0 if extent == 1 else next(steps) * dtype.size for extent in op.shape]
        return [np.ndarray(op.shape, dtype.numpy, storage.memory.bytes.data, storage.address, strides)]

    def index(self, op: Op) -> tuple[int, ...]:
        at, shape = tuple(map(self.values.__getitem__, op.indices)), op.buffer.shape
        return at if len(at) == len(shape) else tuple(map(int, np.unravel_index(at[0], shape)))

    def on_get(self, op: Op) -> Results:
        if op.buffer in self.tensors:
            return super().on_get(op)
        return [self.values[op.buffer][self.index(op)]]

    def on_put(self, op: Op) -> None:
        if op.buffer in self.tensors:
            super().on_put(op)
        else:
            self.forget_poison(op.buffer)
            self.values[op.buffer][self.index(op)] = self.values[op.value]

    def update(self, op: Op) -> Results:
        """The interpreter's own would write to a copy of a buffer whose rows are padded."""
        old = [np.array(x) for x in self.on_get(op)]
        self.forget_poison(op.buffer)
        combine = op.attrs.get("combine", "swap")
        self[op.buffer][self.index(op)] = updated(combine, op.buffer.dtype, old[0], [self[op.value]])
        return old[: len(op.results)]

    on_accumulate = on_fetch_update = update

    def forget_poison(self, buffer: Value) -> None:
        """Ops of block IR know nothing of poison bits. A stale element still reads as NaN or -1."""
        if (tensor := self.tensors.get(ops.allocation_of(buffer))) and tensor.memory:
            tensor.memory.poison[slice(*tensor.bounds)] = 0

    def on_load(self, op: Op) -> Results:
        return self.step(op)

    def on_vector_function(self, op: Op) -> None:
        with self.in_program_order():
            super().on_vector_function(op)

    def on_instruction(self, op: Op) -> None:
        if "lanes" in op.attrs and "masks_set" not in self.kernel.attrs:
            self.core.counts_lanes = op.attrs["lanes"] == "count"
            control.reset_mask(self.core)
            for number in op.many("mask"):
                control.set_vector_mask(self.core, int(self[number]), "COUNTER" if self.core.counts_lanes else "NORMAL")
        with self.in_program_order():
            super().on_instruction(op)
