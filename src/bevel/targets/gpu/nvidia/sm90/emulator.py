"""The emulator's sm_90. Everything asynchronous is as awkward as the hardware may be.

The producer runs as early as its barriers allow, a load lands only when someone waits for it, and a matmul or a store
reads its buffers both when it starts and when it is waited for.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.types import F32, I8, Array
from bevel.targets.gpu.emulator.block import Results, as_bytes
from bevel.targets.gpu.emulator.shared_memory import SEVERAL, objection
from bevel.targets.gpu.machine import MMA_DEPTH_BYTES, VECTOR_BYTES, WARP
from bevel.targets.gpu.nvidia.machine import WARP_GROUP
from bevel.targets.gpu.nvidia.sm80.emulator import AmpereBlock, as_tf32
from bevel.targets.gpu.nvidia.sm90.tensor_maps import TensorMap

Later = Callable[[], object]


def _swizzled(addresses: Array, width: int) -> Array:
    twisted: Array = addresses ^ (addresses >> 7 & width // VECTOR_BYTES - 1) << 4
    return twisted


@dataclass
class _Barrier:
    count: int
    phase: int = 0
    arrived: int = 0
    bytes: int = 0  # expected, and yet to land
    loads: list[Callable[[], int]] = field(default_factory=list)

    def update(self, op: Op, arrivals: int, expected: int = 0) -> None:
        self.arrived, self.bytes = self.arrived + arrivals, self.bytes + expected
        if self.arrived > self.count:
            raise objection("shared-race", "more threads arrive at this barrier than one phase takes", op)
        if self.arrived == self.count and not self.bytes:
            self.phase, self.arrived = self.phase + 1, 0

    def has_ended(self, op: Op, parity: int) -> bool:
        while self.phase & 1 == parity and self.loads:
            self.update(op, 0, -self.loads.pop(0)())
        return self.phase & 1 != parity


class HopperBlock(AmpereBlock):
    def __init__(self, maps: Sequence[TensorMap], pair: list[HopperBlock], kernel: Kernel, *place: Any) -> None:
        """The blocks of a paired kernel get one list, and join it when they reach their first meeting."""
        super().__init__(kernel, *place)
        self.team, self.team_size = (pair, 2) if "paired" in kernel.attrs else ([], 1)
        self.awaited: Callable[[], bool] | None = None
        self.has_ended = False
        self.maps, self.barriers, self.storing = maps, dict[int, _Barrier](), list[Later]()
        self.matmuls: deque[list[tuple[Value, Later]]] = deque([[]])  # by group; the last is not yet committed
        # The producer never reads what the others write, so its steps are listed first. One that must wait is false.
        self.script: deque[Later] = deque()
        self.is_producer = self.has_turn = False
        self.held_back: list[Later] = []  # arrivals that the second group cannot make until it has had its turn

    def on_warp_group_id(self, op: Op) -> Results:
        return [(self.threads // WARP_GROUP).astype(np.int32)]

    def on_take_turn(self, op: Op) -> None:
        """The groups run in step here, so only what would hang them is checked."""
        if self.has_turn:
            raise objection("deadlock", "a warp group waits for a turn that it has", op)
        self.has_turn = True

    def on_pass_turn(self, op: Op) -> None:
        self.has_turn = False
        while self.held_back:
            self.held_back.pop(0)()

    def on_barrier(self, op: Op) -> None:
        if self.has_turn:
            raise objection("deadlock", "one warp group waits here with the turn that the other needs", op)
        super().on_barrier(op)

    def on_proxy_fence(self, op: Op) -> None:
        self.shared.is_unfenced[:] = False

    def by_proxy(self, op: Op, places: Array) -> Array:
        data = self.shared.read(op, places, np.full(len(places), SEVERAL))
        if self.shared.is_unfenced[places].any():
            raise objection("shared-race", f"`{op.kind}` reads shared memory that no proxy fence has published", op)
        return data

    def registers(self, op: Op, index: Value) -> tuple[Array, Array]:
        if any(accumulators is op.args[0] for group in self.matmuls for accumulators, _ in group):
            raise objection("unfinished-matmul", "this uses registers that a wgmma may still be writing", op)
        return super().registers(op, index)

    def on_wgmma_start(self, op: Op) -> None:
        self.together(op, WARP_GROUP)

    def described(self, buffer: Value, offset: Value, form: Sequence[int], count: int) -> Array:
        """The bytes of `count` rows for each warp group, as the hardware reads a descriptor."""
        (panel, between_panels, is_transposed, along), size = form, buffer.dtype.size
        row, k = np.indices((count, MMA_DEPTH_BYTES // size))
        down = row * size // panel * between_panels + row * size % panel + k * panel
        starts = self[buffer] + along + size * self.mine(offset)[::WARP_GROUP].astype(np.int64)
        addresses = starts[:, None, None] + (down if is_transposed else row * panel + k * size)
        return _swizzled(addresses, panel).reshape(-1, 1) + np.arange(size)

    def on_stmatrix(self, op: Op) -> None:
        """The reverse of ldmatrix."""
        self.together(op, WARP)
        count, words = op.attrs["count"], as_bytes(self.mine(op.args[1])).view(np.uint16)
        places = self.places(op, op.args[2], 16 // op.buffer.dtype.size)[self.active % WARP < 8 * count]
        matrices = words.reshape(-1, WARP, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        rows = (matrices.swapaxes(2, 3) if "transposed" in op.attrs else matrices).reshape(-1, 8)
        self.shared.write(op, places, np.full(len(places), SEVERAL), as_bytes(rows))

    def on_wgmma(self, op: Op) -> None:
        self.together(op, WARP_GROUP)
        attrs, accumulators, columns = op.attrs, self[op.args[0]], op.attrs["columns"]

        def operand(buffer: Value, places: Array, count: int) -> Array:
            data = self.by_proxy(op, places).view(buffer.dtype.numpy)
            wide = (as_tf32(data) if buffer.dtype is F32 else data).astype(
                np.int64 if buffer.dtype is I8 else np.float64
            )
            return wide.reshape(-1, count, MMA_DEPTH_BYTES // buffer.dtype.size)

        sides = [(op.args[1], self.described(op.args[1], op.args[2], attrs["right"], columns), columns)]
        if "left" in attrs:
            sides.append((op.args[3], self.described(op.args[3], op.args[4], attrs["left"], 64), 64))
            left = operand(*sides[1])
        else:
            elements = self.mine(op.args[3]).astype(np.float64).reshape(-1, 8, 4, 2, 2, 2)
            left = elements.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 64, 16)
        matmul = (left @ operand(*sides[0]).mT).reshape(-1, 2, 8, columns // 8, 4, 2).transpose(1, 3, 5, 0, 2, 4)
        at = (np.array([[attrs["first"]], [attrs["second"]]]) + np.arange(columns // 4)).reshape(-1, 1), self.active

        for _, places, _ in sides:
            self.shared.borrowers[places] += 1

        def finish() -> None:
            for _, places, _ in sides:
                self.by_proxy(op, places)
                self.shared.borrowers[places] -= 1
            accumulators[at] = matmul.reshape(columns // 2, -1) + (0 if "clears" in attrs else accumulators[at])

        self.matmuls[-1].append((op.args[0], finish))

    def on_wgmma_commit(self, op: Op) -> None:
        self.matmuls.append([])

    def on_wgmma_wait(self, op: Op) -> None:
        while len(self.matmuls) > op.attrs["pending"] + 1:
            for _, finish in self.matmuls.popleft():
                finish()

    def on_roles(self, op: Op) -> None:
        self.is_producer = True
        self.where(self.threads[:1], op.regions[0], (), ())
        self.is_producer = False
        self.team.append(self)
        self.wait_until(op, lambda: len(self.team) == self.team_size)
        self.produce()
        self.run(op.regions[1], ())
        self.wait_until(op, lambda: not self.script)
        if self.storing or any(barrier.loads for barrier in self.barriers.values()):
            raise objection("unfinished-copy", "the block ends while a bulk copy is in flight", op)
        self.has_ended, self.awaited = True, lambda: False

    def produce(self) -> None:
        for block in self.team:
            while block.script and block.script[0]() is not False:
                block.script.popleft()

    def wait_until(self, op: Op, test: Callable[[], bool]) -> None:
        self.awaited = test
        while not test():
            if len(self.team) == self.team_size and not any(x.awaited is None or x.awaited() for x in self.team):
                raise objection("deadlock", "this waits for something that will never happen", op)
            self.let_others_run()
        self.awaited = None

    def scalar(self, value: Value) -> int:
        return int(self.mine(value)[0])

    def barrier_at(self, buffer: Value, index: Value) -> int:
        return int(self[buffer]) + buffer.dtype.size * self.scalar(index)

    def initialised(self, op: Op, address: int) -> _Barrier:
        if address not in self.barriers or self.has_ended:
            raise objection("unwritten-shared", "nothing has initialised this barrier, or its block has ended", op)
        return self.barriers[address]

    def barrier_of(self, op: Op) -> _Barrier:
        return self.initialised(op, self.barrier_at(*op.args[:2]))

    def on_mbarrier_init(self, op: Op) -> None:
        self.barriers[self.barrier_at(*op.args)] = _Barrier(op.attrs["count"])

    def on_mbarrier_expect(self, op: Op) -> None:
        barrier = self.barrier_of(op)
        self.script.append(lambda: barrier.update(op, 1, op.attrs["bytes"]))

    def on_mbarrier_arrive(self, op: Op) -> None:
        self.together(op, WARP)
        address, warps = self.barrier_at(*op.args[:2]), len(self.active) // WARP

        def arrive() -> None:
            for block in self.team if "in_both" in op.attrs else [self]:
                block.initialised(op, address).update(op, warps)
            self.produce()

        self.held_back.append(arrive) if self.has_turn else arrive()

    def on_mbarrier_wait(self, op: Op) -> None:
        barrier, parity = self.barrier_of(op), self.scalar(op.args[2])
        if self.is_producer:
            self.script.append(lambda: barrier.has_ended(op, parity))
        else:
            self.wait_until(op, lambda: barrier.has_ended(op, parity))

    def mapped(self, op: Op) -> tuple[Array, Array, Array]:
        """Each element's bytes in shared memory, whether it lies inside the map, and the bytes of those that do."""
        form, corner = self.maps[op.attrs["map"]], [self.scalar(x) for x in op.args[2:6]]
        start = int(self[op.args[0]]) + form.size * self.scalar(op.args[1])
        if start % (8 * form.swizzle) or corner[0] * form.size % VECTOR_BYTES:
            raise objection("stray-access", f"this `{op.kind}` is misaligned", op)
        elements = np.indices(form.box[::-1]).reshape(len(corner), -1)[::-1]
        at = elements + np.array(corner)[:, None]
        is_inside = ((at >= 0) & (at < np.array(form.extents)[:, None])).all(0)
        addresses = form.address + np.array([form.size, *form.strides]) @ at[:, is_inside]
        places = _swizzled(start + form.size * np.arange(len(is_inside)), form.swizzle)
        return places[:, None] + np.arange(form.size), is_inside, (addresses[:, None] + np.arange(form.size)).ravel()

    def on_bulk_load(self, op: Op) -> None:
        barrier, (places, is_inside, addresses) = self.barrier_at(*op.args[6:]), self.mapped(op)

        def land(block: HopperBlock) -> int:
            data = np.zeros(places.shape, np.uint8)
            data[is_inside] = self.read(addresses, I8).reshape(-1, places.shape[1])
            block.shared.end_bulk_copy(places, data)
            return data.size

        def start() -> None:
            for block in self.team if "multicast" in op.attrs else [self]:
                block.shared.start_bulk_copy(op, places)
                block.initialised(op, barrier).loads.append(partial(land, block))

        self.script.append(start)

    def on_bulk_store(self, op: Op) -> None:
        places, is_inside, addresses = self.mapped(op)
        data = self.by_proxy(op, places)

        def finish() -> None:
            if (self.by_proxy(op, places) != data).any():
                raise objection("shared-race", "this store's buffer changes before anything has waited for it", op)
            self.write(addresses, data[is_inside].ravel())

        self.storing.append(finish)

    def on_bulk_wait(self, op: Op) -> None:
        while self.storing:
            self.storing.pop(0)()
