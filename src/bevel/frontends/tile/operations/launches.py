"""`T.Kernel`, and what a kernel may ask about its blocks and its threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from bevel.frontends.tile.operations.loops import Body, counter_of
from bevel.frontends.tile.values.bounds import Interval
from bevel.frontends.tile.values.buffers import sizes
from bevel.frontends.tile.values.scalars import Scalar, index, of_index, plain
from bevel.frontends.tile.values.tracing import Device, device, fault, require_trace, temporarily
from bevel.ir import ops
from bevel.ir.builder import BoundedBuilder
from bevel.ir.nodes import Value, const

MAX_THREADS = 1024


class Kernel:
    """`with T.Kernel(*grid, threads=128) as ids`: one launch. A function may hold several, which run in order."""

    def __init__(
        self, *blocks: Any, threads: Any = None, is_cpu: bool = False, prelude: str | None = None, is_npu: bool = False
    ) -> None:
        if is_npu:
            message = "`is_npu=True` is of the tilelang-ascend fork, which is another language than Bevel's"
            raise fault("unsupported-op", message, "use TileLang's own dialect: `import tilelang.ascend.language as T`")
        self.grid = sizes(blocks or 1)
        extents = sizes(threads or (1 if is_cpu else 128))
        self.threads = tuple(extent for extent in extents if isinstance(extent, int) and extent > 0)
        if len(self.grid) > 3 or not len(self.threads) == len(extents) <= 3 or math.prod(self.threads) > MAX_THREADS:
            hint = f"a grid has up to three axes, and `threads` is up to three constants, {MAX_THREADS} threads in all"
            raise fault("bad-grid", "no launch has this grid or this number of threads", hint)
        if prelude:
            raise fault("unsupported-op", "Bevel does not take C++ in a `prelude`")

    def new_device(self, grid: Sequence[Value]) -> Device:
        return Device(grid, (*self.threads, 1, 1)[:3])

    def run(self, body: Body) -> None:
        trace = require_trace("`T.Kernel`")
        if trace.device:
            raise fault("unsupported-syntax", "`T.Kernel` cannot stand inside another", "put one after the other")
        grid, loc = [index(extent) for extent in self.grid], trace.loc
        trace.floating = BoundedBuilder()  # the ids of each launch are its own, with their own bounds
        kernel = self.new_device(grid)
        with temporarily(trace, device=kernel, layouts=dict(trace.layouts)), kernel.at_exit:
            trace.at(loc)
            trace.bounds.memo[kernel.thread] = Interval(0, math.prod(self.threads) - 1)
            trace.bounds.counters.add(kernel.thread)
            kernel.ids = [trace.floating(ops.PROGRAM_ID, axis=axis) for axis in range(3)]
            ids = [counter_of(value, const(0), extent) for value, extent in zip(kernel.ids, grid)]
            region = kernel.b.region([], kernel.scoped(lambda: body(ids)))
        runs = trace.floating(ops.SELECT, trace.floating.all(trace.conditions), grid[0], 0)
        trace.launches.append(kernel.finished([runs, *grid[1:]], loc, region))


def get_thread_extent(dim: int = 0) -> int:
    return device("a thread's index").threads[dim]


def get_thread_binding(dim: int = 0) -> Scalar:
    kernel = device("a thread's index")
    along = of_index(kernel.thread) // math.prod(kernel.threads[:dim])
    is_outermost = math.prod(kernel.threads[dim + 1 :]) == 1 and kernel.threads[dim] > 1
    return along if is_outermost else along % kernel.threads[dim]


def get_block_binding(dim: int = 0) -> Scalar:
    return of_index(device("a block's index").ids[dim])


def get_block_extent(dim: int = 0) -> Any:
    return plain(of_index([*device("a block's index").grid, const(1), const(1)][dim]))


def _on_each_axis(function: Callable[[int], Any]) -> list[Any]:
    return [function(axis) for axis in range(3)]


get_thread_bindings = functools.partial(_on_each_axis, get_thread_binding)
get_thread_extents = functools.partial(_on_each_axis, get_thread_extent)
get_block_extents = functools.partial(_on_each_axis, get_block_extent)


def get_block_bindings() -> list[Scalar]:
    return _on_each_axis(get_block_binding)[: len(device().grid)]
