"""The dialect's launches, the blocks that say which core runs a statement, and the flags between those blocks."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bevel.frontends.tile.ascend.advice import check_count
from bevel.frontends.tile.ascend.cores import THREAD_ID, Core, Rounds, core
from bevel.frontends.tile.ascend.lowering.handshakes import (
    ALL_CORES,
    BOTH_VECTOR_CORES,
    CUBE,
    ONE_VECTOR_CORE,
    THE_PAIR,
    VECTOR,
    flag_call,
)
from bevel.frontends.tile.operations import keywords, launches, loops
from bevel.frontends.tile.operations.declarations import alloc_global, alloc_var
from bevel.frontends.tile.values.bounds import Interval, Parameter
from bevel.frontends.tile.values.scalars import Scalar, cast, of_index, plain, scalar
from bevel.frontends.tile.values.tracing import current, fault, temporarily
from bevel.ir import ops
from bevel.ir.nodes import Value
from bevel.ir.rewrite import reachable
from bevel.ir.types import I32, I64

_FEW, _MOST_UNROLLED = 4, 64  # iterations
_MAX_THREADS = 2048


class Kernel(launches.Kernel):
    """`with T.Kernel(cores) as core`. There are no threads."""

    def __init__(self, *blocks: Any, prelude: str | None = None, is_npu: bool = False, **others: Any) -> None:
        super().__init__(*blocks[:1], threads=1, prelude=prelude, is_npu=is_npu)
        if len(blocks) != 1 or others:
            given = f"`{next(iter(others))}`" if others else f"{len(blocks)} extents"
            raise fault("bad-grid", f"an Ascend launch takes a number of cores, and not {given}")

    def new_device(self, grid: Sequence[Value]) -> Core:
        return Core(grid)

    def run(self, body: loops.Body) -> None:
        def program(ids: list[Scalar]) -> None:
            kernel = core("`T.Kernel`")
            kernel.store_mode, kernel.pad_bits = alloc_var("int32"), alloc_var("int32")
            kernel[kernel.sid]  # placed here, it is in sight after any branch or loop
            kernel.mark(threads=1)
            body(ids)

        super().run(program)


class MixedKernel(Kernel):
    """`with T.MixedKernel(cores) as (core, sid)`, where `sid` tells the vector cores of one cube core apart."""

    def __init__(self, *blocks: Any, sids: int = 2, **others: Any) -> None:
        super().__init__(*blocks, **others)
        self.sids = sids

    def run(self, body: loops.Body) -> None:
        super().run(lambda ids: body([*ids, _sub_block_id(self.sids, "`T.MixedKernel`")]))


def _sub_block_id(count: Any, what: str) -> Scalar:
    if not isinstance(count, int) or count not in (1, 2):
        raise fault("bad-argument", f"{what} has 1 or 2 vector cores, not {count!r}")
    kernel = core(what)
    kernel.use_vector_cores(count, what)
    return of_index(kernel.sid)


@contextlib.contextmanager
def _side(name: str, value: Scalar | None = None) -> Iterator[Any]:
    kernel = core(f"`T.{name}`")
    if outer := kernel.function or kernel.side:
        raise fault("bad-scope", f"`T.{name}` cannot stand inside `T.{outer}`")
    for side in (name, None):
        kernel.side = side
        kernel.origins.forget()  # flags may put the other side's writes anywhere in this block
        kernel.mark(enters=side)
        if side:
            yield value


def Cube() -> contextlib.AbstractContextManager[None]:
    return _side(CUBE)


def Vector(vector: int = 2) -> contextlib.AbstractContextManager[Scalar]:
    """`with T.Vector() as sid`: run by each of `vector` cores, which have buffers of their own."""
    return _side(VECTOR, _sub_block_id(vector, "`T.Vector`"))


@contextlib.contextmanager
def _vector_function(name: str) -> Iterator[None]:
    kernel = core(f"`T.{name}`")
    if kernel.side == CUBE:
        raise fault("bad-scope", f"`T.{name}` is for a vector core, so it cannot stand inside `T.Cube`")
    with temporarily(kernel, function=name):
        yield


def SimdVF(latency: int = 0, lanes: int = 128) -> contextlib.AbstractContextManager[None]:
    """Elementwise work and reductions on buffers, and the instructions of `T.simd`."""
    return _vector_function("SimdVF")


@contextlib.contextmanager
def SimtVF(threads: Any = 128, latency: int = 0) -> Iterator[None]:
    """Code for threads, as in a kernel of the common language. It may reach tensors too."""
    extents = tuple(map(plain, threads if isinstance(threads, list | tuple) else [threads]))
    if len(extents) > 3 or not all(isinstance(x, int) and x > 0 for x in extents) or math.prod(extents) > _MAX_THREADS:
        message = f"`threads` of `T.SimtVF` is up to three positive constants, {_MAX_THREADS} in all, not {threads!r}"
        raise fault("bad-argument", message)
    kernel, trace, count = core("`T.SimtVF`"), current(), math.prod(extents)
    thread = trace.floating(THREAD_ID, threads=count)
    trace.bounds.memo[thread] = Interval(0, count - 1)
    trace.bounds.counters.add(thread)
    with _vector_function("SimtVF"), temporarily(kernel, thread=thread, threads=(*extents, 1, 1)[:3]):
        kernel.mark(threads=count)
        before = set(placed := kernel.visible.maps[0])
        try:
            yield
        finally:
            kernel.mark(threads=1)
        for value in placed.keys() - before:
            if thread in reachable([value], lambda x: x.op.args if x.op and x.op.is_pure else ()):
                del placed[value]


def for_threads(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        if core(f"`T.{name}`").function != "SimtVF":
            raise fault("bad-scope", f"`T.{name}` is for threads, which only `T.SimtVF` has")
        return function(*args, **kwargs)

    return checked


@contextlib.contextmanager
def Stage(stage: int) -> Iterator[None]:
    """Of the statements in one block, those of a lower stage take effect first. Those of no stage are in stage 0."""
    check_count("the number of a `T.Stage`", stage, 0)
    if (kernel := core("`T.Stage`")).function:
        raise fault("bad-scope", f"`T.Stage` cannot stand inside `T.{kernel.function}`", "put it around that")
    kernel.mark(stage=stage)
    with kernel.origins.in_stage(stage):
        yield
    kernel.mark(stage=None)


@keywords.checked("`T.Parallel`", keywords.HINTS["Parallel"])
class Parallel(loops.Parallel):
    def __init__(self, *extents: Any, loop_layout: Any = None) -> None:
        if core("`T.Parallel`").function is None:
            hint = "put it inside `with T.SimdVF():`"
            raise fault("bad-scope", "on Ascend, `T.Parallel` needs a vector function to run in", hint)
        super().__init__(*extents)


@keywords.checked("`T.unroll`")
def unroll(
    start: Any, stop: Any = None, step: Any = None, *, explicit: bool = False, unroll_factor: int | None = None
) -> Iterable[Any]:
    """A short loop in `T.SimdVF` is unrolled now, so that each register of an array is a value of its own."""
    loop, kernel = loops.serial(start, stop, step), current().device
    is_unrolled = isinstance(kernel, Core) and kernel.function == "SimdVF" and unroll_factor != 1
    values = loop.values(_MOST_UNROLLED if explicit else _FEW) if is_unrolled and scalar(loop.step).known else None
    return loop if values is None else tuple(values)


def _meet(kernel: Core, waits: bool) -> None:
    """A wait is a barrier, since by then each core has arrived."""
    if not waits:
        kernel.has_arrived = True
        return
    if kernel.function or not kernel.has_arrived:
        reason = f"stands inside `T.{kernel.function}`" if kernel.function else "comes before any core arrives"
        raise fault("bad-scope" if kernel.function else "deadlock", f"this wait for all cores {reason}")
    if kernel.rounds is None:
        kernel.rounds = Rounds(Parameter(I32, "round"), alloc_global(1, "int8"), Parameter(I64, "size"))
        kernel.rounds.workspace.storage.name = "workspace"
    (number, workspace, size), f = kernel.rounds, current().floating
    mine = f(ops.ADDPTR, workspace.storage, f(ops.MUL, f.cast(kernel.ids[0], I64), size))
    kernel.origins.overwrite(None, kernel.answers)
    kernel.emit(ops.BARRIER, [number, mine], {"ends_round": True})


def _cross_core_flag(waits: bool, mode_id: int, pipe: str, flag_id: Any) -> None:
    name = flag_call(waits)
    if mode_id not in (ALL_CORES, THE_PAIR, BOTH_VECTOR_CORES, ONE_VECTOR_CORE):
        raise fault("bad-argument", f"{name} has the modes 0, 1, 2 and 4, not {mode_id!r}")
    kernel = core(name)
    if mode_id == ALL_CORES:
        _meet(kernel, waits)
    elif mode_id != THE_PAIR and kernel.side is not None:  # elsewhere statements take effect in order already
        kernel.origins.overwrite(None, kernel.answers)
        for buffer in kernel.cube_buffers if waits else ():
            kernel.origins.overwrite(buffer, kernel.answers)
        kernel.mark(cast(flag_id, "int32"), waits=waits, mode=mode_id, side=kernel.side)


ascend_cross_core_set_flag = functools.partial(_cross_core_flag, False)
ascend_cross_core_wait_flag = functools.partial(_cross_core_flag, True)
ascend_sync_inter_arrive = functools.partial(ascend_cross_core_set_flag, ALL_CORES)
ascend_sync_inter_wait = functools.partial(ascend_cross_core_wait_flag, ALL_CORES)
