"""The state of a trace for one AI core: which memory holds each buffer, and which scope a statement is in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from bevel.errors import Location
from bevel.frontends.tile.ascend.lowering.handshakes import order_by_flags
from bevel.frontends.tile.ascend.lowering.registers import IN_SIMD, lower_registers
from bevel.frontends.tile.ascend.lowering.rounds import barriers_in, most_workspace, split_rounds
from bevel.frontends.tile.ascend.lowering.stages import order_by_stages
from bevel.frontends.tile.ascend.lowering.sub_cores import SUB_BLOCK_ID, expand_sub_cores
from bevel.frontends.tile.ascend.origins import Origins
from bevel.frontends.tile.ascend.tilings import is_fractal
from bevel.frontends.tile.finishing.probes import Copier
from bevel.frontends.tile.values.bounds import Interval, Parameter
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer, Variable
from bevel.frontends.tile.values.scalars import Scalar, dtype, of_index
from bevel.frontends.tile.values.tracing import Device, Launch, current, device, fault, temporarily
from bevel.ir import ops
from bevel.ir.nodes import NOTHING, Effect, Kernel, Op, OpDef, Region, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import I1, I32, I64, Type
from bevel.passes.block.copies import fill

GM, UB, L1, L0A, L0B, L0C, SS = "GM", "UB", "L1", "L0A", "L0B", "L0C", "SS"
THREAD_ID = OpDef("thread_id", lambda op: [Type(I32)])  # in a `T.SimtVF` of so many `threads`


class Rounds(NamedTuple):
    """What a kernel with barriers between all cores is given. See `lowering.rounds`."""

    number: Parameter
    workspace: Buffer
    size: Parameter  # of each core's part, which is known only when the trace ends


class Core(Device):
    """A cube core and its one or two vector cores. The body is traced once for all of them."""

    widens_rows = False  # an NPU's vector unit gathers by 32-bit indices
    store_mode: Variable  # the two registers, which `T.Kernel` allocates
    pad_bits: Variable

    def __init__(self, grid: Sequence[Value]) -> None:
        super().__init__(grid, (1, 1, 1))
        self.sid = current().floating(SUB_BLOCK_ID)
        current().bounds.memo[self.sid] = Interval(0, 1)
        current().bounds.counters.add(self.sid)
        self.vector_cores: int | None = None  # until some statement says
        self.cube_buffers: dict[Value, str] = {}
        self.side: str | None = None  # "Cube" or "Vector"
        self.function: str | None = None  # "SimdVF" or "SimtVF"
        self.is_transferring = False
        self.origins = Origins()
        self.answers: dict[Value, bool] = {}
        self.routed: set[Value] = set()  # buffers that a copy has sent to one vector core
        self.questions: dict[Hashable, Value] = {}
        self.loaded_from: dict[Value, set[tuple[Value, bool]]] = {}  # for L0: buffers in L1, and whether transposed
        self.has_pad_value = False
        self.rounds: Rounds | None = None
        self.has_arrived = False
        self.layouts: dict[Value, tuple[Buffer, Any]] = {}  # of the storage of buffers in UB
        self.viewed: set[Value] = set()
        self.partly_written: set[Value] = set()  # storage in which a write keeps the rest of a word
        self.pointer_types: dict[Hashable, dtype] = {}

    def question(self) -> Value:
        """A condition that only the rest of the trace can settle. It is false unless `answers` says otherwise."""
        self.answers[flag := Value(Type(I1))] = False
        self.visible.maps[-1][flag] = flag
        return flag

    def asked(self, topic: Hashable) -> Value:
        """The one question on this topic."""
        if topic not in self.questions:
            self.questions[topic] = self.question()
        return self.questions[topic]

    def memory_of(self, buffer: Buffer) -> str:
        return GM if buffer.space == GLOBAL else self.cube_buffers.get(buffer.storage, UB)

    def use_vector_cores(self, count: int, what: str) -> None:
        if self.vector_cores not in (None, count):
            message = f"{what} needs {count} of the vector cores, but this kernel has {self.vector_cores}"
            raise fault("bad-scope", message, "give `sids` and each `T.Vector` the same number")
        self.vector_cores = count

    def transferring(self) -> contextlib.AbstractContextManager[None]:
        """For the ops that may touch the cube's memories. They work in whole blocks, so they are not probed."""
        return temporarily(self, is_transferring=True, is_probing=False)

    def compute(self, value: Value) -> Value:
        if value.defined_by(THREAD_ID) and value is not self.thread:
            raise fault("out-of-scope", "a thread's index is used after the end of its `T.SimtVF`")
        return super().compute(value)

    def note_view(self, storage: Value) -> None:
        super().note_view(storage)
        self.viewed.add(storage)
        self.refuse_two_orders(storage)

    def refuse_two_orders(self, storage: Value) -> None:
        if storage in self.viewed and storage in self.layouts and is_fractal(self.layouts[storage][1]):
            message = f"`{storage.name}` has a layout and a view, which would see its elements in different orders"
            raise fault("unsupported-op", message, "copy it to a buffer that has no layout")

    def emit(
        self,
        kind: OpDef,
        args: Iterable[Value] = (),
        attrs: Mapping[str, Any] = NOTHING,
        **named: Iterable[Value],
    ) -> tuple[Value, ...]:
        operands = list(args)
        if self.function == "SimdVF" and kind.effect & (Effect.READS | Effect.WRITES):
            hint = "copy between the tensor and a `T.alloc_shared` buffer outside the block"
            raise fault("bad-scope", "`T.SimdVF` cannot reach global memory", hint)
        for buffer in () if self.is_transferring else (x for x in operands if x in self.cube_buffers):
            if self.cube_buffers[buffer] == SS:
                if self.function or kind not in (ops.GET, ops.PUT):
                    raise fault("bad-scope", f"`{buffer.name}` is in SS, where only scalar reads and writes reach it")
                continue
            message = f"`{buffer.name}` is in {self.cube_buffers[buffer]}, where only copies and `T.gemm` reach it"
            raise fault("bad-scope", message, "do elementwise work in a `T.alloc_shared` buffer")
        if Effect.WRITES in kind.effect:
            self.origins.overwrite(None, self.answers)
        if Effect.WRITES_BUFFER in kind.effect:
            self.origins.overwrite(operands[0], self.answers)
        if kind is ops.ALLOC and self.function == "SimdVF":
            attrs = {**attrs, IN_SIMD: True}
        return super().emit(kind, operands, attrs, **named)

    def scoped(self, body: Callable[..., Sequence[Value] | None]) -> Callable[..., list[Value]]:
        def nested(*params: Any) -> Sequence[Value] | None:
            with self.origins.region():
                return body(*params)

        return super().scoped(nested)

    def finished(self, grid: Sequence[Value], loc: Location | None, body: Region) -> Launch:
        count = self.vector_cores or 1
        steps = (
            self._answered,
            order_by_stages,
            functools.partial(order_by_flags, count=count),
            lower_registers,
            functools.partial(expand_sub_cores, count=count),
            split_rounds,
            self._with_thread,
        )
        body = self._with_words_cleared(body) if self.partly_written else body
        if self.rounds is None:
            return Launch(grid, self.threads, loc, body, self.thread, steps)
        size, f = most_workspace(body), current().floating
        self.rounds.workspace.shape = (of_index(f.cast(self.grid[0], I64)) * size,)
        (copier := Copier(Kernel("", body))).env[self.rounds.size] = const(size, I64)
        body = copier.region(body, is_loop=False)
        return Launch(
            grid, self.threads, loc, body, self.thread, steps, (self.rounds.number, (barriers_in(body, f) + 1).value)
        )

    def _with_thread(self, kernel: Kernel) -> Kernel:
        return rewrite(kernel, lambda r, op: [self.thread] if op.kind is THREAD_ID else None)

    def _with_words_cleared(self, body: Region) -> Region:
        """So that the first write to a part of a word has something to keep."""
        cleared = self.partly_written

        class Clearing(Copier):
            def visit(self, op: Op) -> Sequence[Value]:
                results = self.copy(op)
                if op.kind is ops.ALLOC and op.result in cleared:
                    fill(self.b, results[0], lambda at: const(0, op.result.dtype))
                return results

        return Clearing(Kernel("", body)).region(body, is_loop=False)

    def _answered(self, kernel: Kernel) -> Kernel:
        rewriter = Rewriter(kernel)
        rewriter.env = {flag: const(answer, I1) for flag, answer in self.answers.items()}
        return rewriter.run()

    def mark(self, *operands: Scalar, **attrs: Any) -> None:
        """Leave a note for the lowering, which takes it out again."""
        self.emit(ops.BARRIER, [x.value for x in operands], attrs)


def core(what: str) -> Core:
    if not isinstance(found := device(what), Core):
        hint = "take `T.Kernel` from the same module"
        raise fault("bad-scope", f"{what} is of the Ascend dialect, but its kernel is not", hint)
    return found
