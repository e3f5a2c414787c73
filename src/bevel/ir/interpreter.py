"""The reference interpreter. It runs IR of any level on real memory, by the meanings in the op table.

Elements that the IR leaves undefined are filled with poison, so a pass that relies on one gives a wrong result here.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bevel.errors import BevelError
from bevel.ir import numerics, ops
from bevel.ir.address_space import AddressSpace, Unmapped, array_at, wild_address
from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.ir.ops.rules import box_lanes
from bevel.ir.types import I1, Array, DType
from bevel.progress import Task

_SPINS_BEFORE_YIELDING = 16
_FAR_APART = 1 << 40  # bytes: addresses further apart than this are not reached through one array


@dataclass(frozen=True)
class Launch:
    args: Sequence[Array]  # a scalar for each parameter; a pointer is its address
    grid: tuple[int, int, int]
    storage: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # by the position of a pointer parameter

    @functools.cached_property
    def memory(self) -> AddressSpace:
        return AddressSpace(self.storage.values())


MakeProgram = Callable[[Kernel, Launch, int, Callable[[], None]], "Program"]


def interpret(
    kernel: Kernel, launch: Launch, programs: Sequence[int] | None = None, make: MakeProgram | None = None
) -> None:
    """Run every program, or those with these numbers. A tool that watches or alters the run makes its own `Program`."""
    programs, make = range(math.prod(launch.grid)) if programs is None else programs, make or Program
    if programs and kernel.host:
        with np.errstate(all="ignore"):
            make(kernel, launch, 0, lambda: None).run(kernel.host, launch.args)
    scheduler = _Scheduler(kernel, launch, programs, make)
    with Task(f"simulating {kernel.name}", len(programs), "programs", lambda: scheduler.started):
        scheduler.run()


class _Scheduler:
    """Runs programs one at a time, in order. One that spins on an atomic steps aside, so that others can release it."""

    def __init__(self, kernel: Kernel, launch: Launch, programs: Sequence[int], make: MakeProgram) -> None:
        self.kernel, self.launch, self.programs, self.make = kernel, launch, programs, make
        self.started = self.spins = 0
        self.turn = threading.RLock()  # only its owner can release it, wherever Ctrl-C lands
        self.helpers: list[threading.Thread] = []
        self.running: set[Program] = set()
        self.failure: BaseException | None = None

    def run(self) -> None:
        try:
            self.work()
            for helper in self.helpers:
                helper.join()
        except BaseException as failure:  # Ctrl-C, while another thread has the turn
            self.stop(failure)
        if self.failure:
            with self.turn:  # no program touches memory after this
                raise self.failure

    def stop(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        for program in list(self.running):
            program.stopped_by = self.failure

    def work(self) -> None:
        with self.turn, np.errstate(all="ignore"):
            try:
                while self.started < len(self.programs) and not self.failure:
                    self.started += 1
                    program = self.make(self.kernel, self.launch, self.programs[self.started - 1], self.spin)
                    self.running.add(program)
                    program.stopped_by = self.failure
                    program.run(self.kernel.body, self.launch.args)
                    self.running.remove(program)
            except BaseException as failure:
                self.stop(failure)

    def spin(self) -> None:
        self.spins += 1
        if self.spins % _SPINS_BEFORE_YIELDING == 0:
            if self.started < len(self.programs) and self.spins > _SPINS_BEFORE_YIELDING * len(self.helpers) ** 2:
                self.helpers.append(threading.Thread(target=self.work, daemon=True))
                self.helpers[-1].start()
            self.turn.release()
            try:
                time.sleep(1e-5)
            finally:
                self.turn.acquire()
            if self.failure:
                raise self.failure


class Program:
    stopped_by: BaseException | None = None

    def __init__(self, kernel: Kernel, launch: Launch, number: int, let_others_run: Callable[[], None]) -> None:
        self.kernel, self.launch, self.number, self.spin = kernel, launch, number, let_others_run
        self.values: dict[Value, Array] = {}
        self.scratch = np.full(kernel.attrs.get("scratch", 0), 0xFF, np.uint8)

    def __getitem__(self, value: Value) -> Array:
        return value.array if isinstance(value, Const) else self.values[value]

    def run(self, region: Region, args: Sequence[Array]) -> list[Array]:
        if self.stopped_by:
            raise self.stopped_by
        values = self.values
        values.update(zip(region.params, args))
        for op in region.ops:
            try:
                results = self.step(op)
            except Unmapped as fault:
                raise wild_address(self.kernel.name, fault.address, op.loc) from None
            if results and "live" in op.named:
                live = box_lanes(self, op, op.shape, "live")
                results = [np.where(live, x, numerics.poison(y.dtype, ())) for x, y in zip(results, op.results)]
            if len(op.results) == 1:
                values[op.results[0]] = results[0]
            elif op.results:
                values.update(zip(op.results, results))
        return [self[value] for value in region.yields]

    def step(self, op: Op) -> Sequence[Array]:
        kind = op.kind
        if kind.meaning is not None:
            return [np.asarray(kind.meaning(op, *map(self.__getitem__, op.args)))]
        if kind.execute is None:
            raise BevelError("unsupported-op", f"only the target that has `{kind}` can run it", op.loc)
        return kind.execute(self, op) or ()

    def run_lanewise(self, region: Region, args: Sequence[Array]) -> list[Array]:
        shape = args[0].shape
        if all(op.kind.elementwise for op in region.ops):
            return [np.broadcast_to(result, shape) for result in self.run(region, args)]
        results = [np.empty(shape, value.dtype.numpy) for value in region.yields]
        for lane in np.ndindex(shape):
            for result, scalar in zip(results, self.run(region, [np.asarray(arg[lane]) for arg in args])):
                result[lane] = scalar
        return results

    def read(self, addresses: Array, dtype: DType) -> Array:
        values = read_memory(addresses, np.dtype(np.uint8) if dtype is I1 else dtype.numpy, self.launch.memory)
        return values != 0 if dtype is I1 else values

    def write(self, addresses: Array, values: Array) -> None:
        write_memory(addresses, values, self.launch.memory)

    def launch_fact(self, op: Op) -> Sequence[Any]:
        grid = self.launch.grid
        if op.kind is ops.BLOCK_COUNT:
            return [math.prod(grid)]
        if op.kind is ops.BLOCK_ID and self.kernel.attrs.get("flat_grid", True):
            return [self.number]
        if op.kind in (ops.PROGRAM_ID, ops.BLOCK_ID):
            return [np.unravel_index(self.number, grid, order="F")[op.attrs["axis"]]]
        if op.kind is ops.NUM_PROGRAMS:
            return [grid[op.attrs["axis"]]]
        if op.kind is ops.STORAGE:
            host = self.kernel.host
            params = host.params if host and op.args[0] in host.params else self.kernel.params
            return self.launch.storage[params.index(op.args[0])]
        return [self.number, self.number + 1] if op.kind is ops.PROGRAM_RANGE else [self.scratch.ctypes.data]

    def let_others_run(self) -> None:
        self.spin()


def read_memory(addresses: Array, dtype: np.dtype[Any], space: AddressSpace) -> Array:
    values = np.empty(len(addresses), dtype)
    for lanes, memory, indices in _windows(addresses, dtype, space, writes=False):
        values[lanes] = memory[indices]
    return values


def write_memory(addresses: Array, values: Array, space: AddressSpace) -> None:
    for lanes, memory, indices in _windows(addresses, values.dtype, space, writes=True):
        memory[indices] = values[lanes]


def _windows(
    addresses: Array, dtype: np.dtype[Any], space: AddressSpace, writes: bool
) -> list[tuple[slice, Array, Array]]:
    """Arrays laid over raw memory, with the elements that each serves and their indices. Making one touches nothing."""
    if not len(addresses):
        return []
    first = int(addresses.min())
    span = int(addresses.max()) - first
    space.check(addresses, first, first + span, dtype.itemsize, writes)
    if span > _FAR_APART:
        lanes = [slice(lane, lane + 1) for lane in range(len(addresses))]
        return [(lane, *_windows(addresses[lane], dtype, space, writes)[0][1:]) for lane in lanes]
    return [(slice(None), array_at(first, (span + 1,), dtype, (1,)), addresses - first)]
