"""Runs the last IR before printing, with all of a block's threads at once.

A value is an array with an element for each thread, or one element if they all agree. A vector has a further axis.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from bevel.ir import numerics, ops, reporting
from bevel.ir.interpreter import Launch, Program
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.types import Array
from bevel.passes.host import argument_slot
from bevel.targets.gpu.emulator.global_memory import GlobalOrder
from bevel.targets.gpu.emulator.shared_memory import ATOMICS, SharedMemory, objection
from bevel.targets.gpu.machine import WARP
from bevel.targets.gpu.ops import COPY_ASYNC, is_shared

Results = Sequence[Array]


class Block(Program):
    def __init__(self, kernel: Kernel, launch: Launch, number: int, let_others_run: Callable[[], None]) -> None:
        super().__init__(kernel, launch, number, let_others_run)
        self.threads = np.arange(kernel.attrs["threads"])
        self.active, self.shared = self.threads, SharedMemory(kernel.attrs["shared"])
        self.order = GlobalOrder()

    def step(self, op: Op) -> Results:
        if op.kind.elementwise or (method := getattr(self, "on_" + op.kind.name, None)) is None:
            return super().step(op)
        return method(op) or ()

    def mine(self, value: Value, threads: Array | None = None) -> Array:
        """For each active thread."""
        chosen, array = self.active if threads is None else threads, self[value]
        if array.ndim > len(value.shape):
            return array[chosen]
        return np.broadcast_to(array, (len(chosen), *value.shape)) if value.shape else array.repeat(len(chosen))

    def spread(self, value: Value, rows: Array, threads: Array, rest: Array | None = None) -> Array:
        shape = len(self.threads), *value.shape
        whole = numerics.poison(value.dtype, shape) if rest is None else np.broadcast_to(rest, shape).copy()
        whole[threads] = rows
        return whole

    def together(self, op: Op, group: int) -> None:
        if (np.bincount(self.active // group) % group).any():
            raise objection(
                "divergence", f"only some of the threads that must do this `{op.kind}` together reach it", op
            )

    def where(self, threads: Array, region: Region, args: Results, kept: Results, skipped: int = 0) -> list[Array]:
        """Run a region on some threads. The others keep their values."""
        outer, self.active = self.active, threads
        results = self.run(region, args)
        self.active = outer
        if len(threads) == len(outer):
            return results
        pairs = zip(region.yields[skipped:], kept)
        return [*results[:skipped], *(self.spread(y, self.mine(y, threads), threads, old) for y, old in pairs)]

    def on_thread_id(self, op: Op) -> Results:
        return [self.threads.astype(np.int32)]

    def on_each_thread(self, op: Op) -> Results:
        with self.order.statement():
            return self.run(op.regions[0], ())

    def on_if(self, op: Op) -> Results:
        taken, results = self.mine(op.args[0]), [numerics.poison(x.dtype, ()) for x in op.results]
        for arm, threads in zip(op.regions, (self.active[taken], self.active[~taken])):
            results = self.where(threads, arm, (), results) if len(threads) else results
        return results

    def on_for(self, op: Op) -> Results:
        if not any(self[bound].ndim for bound in op.bounds):
            return super().step(op)
        (start, stop, step), carried = (self[x].astype(object) for x in op.bounds), [self[x] for x in op.inits]
        counter = np.broadcast_to(start, len(self.threads))
        while len(going := self.active[((counter < stop) & (step > 0)).astype(bool)[self.active]]):
            now = np.minimum(counter, stop).astype(op.args[0].dtype.numpy)
            carried, counter = self.where(going, op.regions[0], [now, *carried], carried), counter + step
        return carried

    def on_while(self, op: Op) -> Results:
        (test, body), going = op.regions, self.active
        carried, results = [self[x] for x in op.args], [numerics.poison(x.dtype, ()) for x in op.results]
        while True:
            _, *results = self.where(going, test, carried, results, skipped=1)
            if not len(going := going[self.mine(test.yields[0], going)]):
                return results
            carried = self.where(going, body, results, carried)
            if ops.may_wait(op):
                self.let_others_run()

    def on_take(self, op: Op) -> Results:
        return [self[op.args[0]][..., op.attrs["index"]]]

    def on_alloc(self, op: Op) -> Results:
        if is_shared(op.result):
            return [np.array(op.attrs["offset"])]
        return [numerics.poison(op.result.dtype, (op.shape[0], len(self.threads)))]

    def places(self, op: Op, index: Value, count: int) -> Array:
        """The bytes of `count` elements of a shared buffer, for each active thread."""
        buffer, at = op.args[0], self.mine(index).astype(np.int64)
        if at.min() < 0 or at.max() + count > buffer.shape[0] or (at % count).any():
            raise objection(
                "stray-access", f"this `{op.kind}` leaves its buffer in shared memory, or is misaligned", op
            )
        places: Array = self[buffer] + at[:, None] * buffer.dtype.size + np.arange(count * buffer.dtype.size)
        return places

    def registers(self, op: Op, index: Value) -> tuple[Array, Array]:
        at = self[index] if not self[index].ndim else self.mine(index)
        lowest, highest = (at.min(), at.max()) if at.ndim else (int(at), int(at))
        if lowest < 0 or highest >= op.args[0].shape[0]:
            raise objection("stray-access", f"this `{op.kind}` leaves its array of registers", op)
        return at, self.active

    def on_get(self, op: Op) -> Results:
        if is_shared(op.args[0]):
            data = self.shared.read(op, self.places(op, op.args[1], op.result.type.elements), self.active)
            rows = data.view(op.result.dtype.numpy).reshape(-1, *op.shape)
        else:
            rows = self[op.args[0]][self.registers(op, op.args[1])]
        return [rows if len(rows) == len(self.threads) else self.spread(op.result, rows, self.active)]

    def on_put(self, op: Op) -> None:
        buffer, value, index = op.args
        if is_shared(buffer):
            self.shared.write(op, self.places(op, index, value.type.elements), self.active, as_bytes(self.mine(value)))
        else:
            self[buffer][self.registers(op, index)] = self.mine(value)

    def on_fetch_update(self, op: Op) -> Results:
        dtype, who, olds = op.result.dtype, np.array([ATOMICS]), []
        for place, value in zip(self.places(op, op.args[2], 1), self.mine(op.args[1])):
            olds.append(self.shared.read(op, place[None], who).view(dtype.numpy)[0])
            new = ops.updated(op.attrs["combine"], dtype, olds[-1], [np.array([value])])
            self.shared.write(op, place[None], who, as_bytes(new))
        return [self.spread(op.result, np.concatenate(olds), self.active)]

    def addresses(self, op: Op, pointer: Value, count: int) -> tuple[Array, Array]:
        """The threads whose masks are true, and the address of each of their elements."""
        threads = self.active
        for mask in op.many("mask"):
            threads = threads[self.mine(mask, threads)]
        self.order.access(op, threads)
        first, size = self.mine(pointer, threads), pointer.dtype.target.size
        if op.kind is not COPY_ASYNC and (first % (count * size)).any():
            raise objection("stray-access", f"this access of {count * size} bytes is misaligned", op)
        return threads, first[:, None] + size * np.arange(count)

    def on_load(self, op: Op) -> Results:
        if not (op.named or self[op.args[0]].ndim):
            if argument_slot(op.args[0], self.kernel) is None:
                self.order.access(op, self.active)
            return super().step(op)
        result, (threads, addresses) = op.result, self.addresses(op, op.args[0], op.result.type.elements)
        rest = self[op.many("fill")[0]] if op.many("fill") else np.zeros((), result.dtype.numpy)
        return [self.spread(result, self.read(addresses.ravel(), result.dtype).reshape(-1, *op.shape), threads, rest)]

    def on_store(self, op: Op) -> None:
        threads, addresses = self.addresses(op, op.args[0], op.args[1].type.elements)
        self.write(addresses.ravel(), self.mine(op.args[1], threads).ravel())

    def on_atomic(self, op: Op) -> Results:
        dtype, (threads, addresses) = op.result.dtype, self.addresses(op, op.args[0], op.result.type.elements)
        olds = np.zeros((len(self.threads), *op.shape), dtype.numpy)
        are_distinct = len(np.unique(addresses)) == addresses.size > 0
        for thread, address in [(threads, addresses.ravel())] if are_distinct else zip(threads[:, None], addresses):
            olds[thread] = (old := self.read(address, dtype)).reshape(-1, *op.shape)
            if op.args[1:]:
                operands = [self.mine(x, thread).ravel() for x in op.args[1:]]
                self.write(address, ops.updated(op.attrs["combine"], dtype, old, operands))
        return [olds]

    def on_prefetch_l2(self, op: Op) -> Results:
        self.read(self.mine(op.args[0])[self.mine(op.args[1])], op.args[0].dtype.target)  # only to check the addresses
        return []

    def on_shuffle_from(self, op: Op) -> Results:
        self.together(op, WARP)
        sources = self.active & -WARP | self.mine(op.args[1]) % WARP
        return [self.spread(op.result, self.mine(op.args[0], sources), self.active)]

    def on_warp_reduce(self, op: Op) -> Results:
        self.together(op, WARP)
        columns = self.mine(op.args[0]).reshape(-1, WARP).T
        totals = functools.reduce(ops.combining(op.attrs["combine"], op.result.dtype), columns)
        return [self.spread(op.result, np.repeat(totals, WARP), self.active)]

    def on_shuffle_xor(self, op: Op) -> Results:
        self.together(op, WARP)
        return [self.mine(op.args[0], self.threads ^ op.attrs["lanes"])]

    def on_barrier(self, op: Op) -> None:
        self.together(op, len(self.threads))
        self.shared.barrier()
        self.order.barrier()

    def on_copy_async(self, op: Op) -> None:
        lanes, dtype = op.attrs["lanes"], op.args[0].dtype
        addresses, is_read = self.addresses(op, op.args[2], lanes)[1], np.arange(lanes) < self.mine(op.args[3])[:, None]
        if (addresses[is_read[:, 0], 0] % (lanes * dtype.size)).any():
            raise objection("stray-access", "this asynchronous copy is misaligned", op)
        data = np.zeros(addresses.shape, dtype.numpy)
        data[is_read] = self.read(addresses[is_read], dtype)
        self.shared.start_copy(op, self.places(op, op.args[1], lanes), self.active, as_bytes(data))

    def on_commit(self, op: Op) -> None:
        self.shared.commit()

    def on_wait(self, op: Op) -> None:
        self.shared.wait(op.attrs["pending"])

    def where_of(self, op: Op, thread: Array) -> list[list[int]]:
        return [[int(self.mine(x, thread)[0]) for x in op.many(name)] for name in ("program", "lane")]

    def on_print(self, op: Op) -> None:
        for thread in self.active[:, None]:
            program, lane = self.where_of(op, thread)
            reporting.print_lane(
                op.attrs, program, lane, self.mine(op.args[0], thread).reshape(()) if op.args else None
            )

    def on_assert(self, op: Op) -> None:
        self.order.assertion(self.active)
        if len(failed := self.active[~self.mine(op.args[0])]):
            program, lane = self.where_of(op, failed[:1])
            raise reporting.failed_assertion(op.attrs["text"], program, lane, op.loc)


def as_bytes(rows: Array) -> Array:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
