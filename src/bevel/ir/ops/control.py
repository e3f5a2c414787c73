"""Structured control flow, what a program knows about its launch, and its ways to speak."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from bevel.errors import BevelError
from bevel.ir import reporting
from bevel.ir.nodes import Effect, Machine, Op, OpDef
from bevel.ir.ops.rules import (
    Extents,
    Flag,
    Integers,
    annotate,
    common_dtype,
    declare,
    expect,
    expect_fit,
    expect_kind,
    expect_region,
    flags,
    operands,
)
from bevel.ir.types import I1, I8, I32, I64, Array, DType, Type, broadcast_shapes, pointer_to


def _infer_for(op: Op) -> list[Type]:
    expect(len(op.args) >= 3 and len(op.regions) == 1, "it takes a start, a stop, a step and one region")
    counter, carried = common_dtype(op.bounds), [value.type for value in op.inits]
    expect_kind(counter, "int")
    expect_fit(op.bounds, counter, (), "bound")
    expect_region(op.body, [Type(counter), *carried], carried)
    return carried


def _for(machine: Machine, op: Op) -> list[Array]:
    start, stop, step = (int(machine[bound]) for bound in op.bounds)
    carried = [machine[value] for value in op.inits]
    for counter in range(start, stop, step) if step > 0 else ():
        carried = machine.run(op.body, [np.array(counter, op.start.dtype.numpy), *carried])
    return carried


def _infer_if(op: Op) -> list[Type]:
    expect_fit(operands(op, 1), I1, (), "condition")
    expect(len(op.regions) == 2, "it takes two regions")
    results = [value.type for value in op.regions[0].yields]
    for arm in op.regions:
        expect_region(arm, [], results)
    return results


def _infer_while(op: Op) -> list[Type]:
    expect(len(op.regions) == 2, "it takes two regions")
    (test, body), carried = op.regions, [value.type for value in op.args]
    results = [value.type for value in test.yields[1:]]
    expect_region(test, carried, [Type(I1), *results])
    expect_region(body, results, carried)
    return results


def may_wait(op: Op) -> bool:
    """Whether this is a loop that another program might have to release."""
    return op.kind is WHILE and (Effect.ORDERS | Effect.READS) in op.effect and "never_waits" not in op.attrs


def _while(machine: Machine, op: Op) -> list[Array]:
    carried, waits = [machine[value] for value in op.args], may_wait(op)
    while True:
        go_on, *results = machine.run(op.regions[0], carried)
        if not go_on:
            return results
        carried = machine.run(op.body, results)
        if waits:
            machine.let_others_run()


def _infer_iteration(op: Op) -> list[Type]:
    expect_kind(common_dtype(operands(op, 3)), "int")
    expect_fit(op.args, op.args[0].dtype, (), "operand")
    return [Type(I64)]


def _iteration(op: Op, counter: Array, start: Array, step: Array) -> Array:
    return np.array((int(counter) - int(start)) % 2**64 // max(int(step), 1), np.uint64).astype(np.int64)


# for counter in range(start, stop, step), with carried values. A step below 1 means no iterations.
FOR = declare(OpDef("for", _infer_for, None, _for, {"stages": int}, operands="start stop step *inits", regions=(1,)))
annotate(FOR, unrolled=Flag)
IF = declare(
    OpDef(
        "if",
        _infer_if,
        None,
        lambda m, op: m.run(op.regions[0 if m[op.condition] else 1], []),
        operands="condition",
        regions=(2,),
    )
)
# The first region yields a condition and the values that go to the second region, or out of the loop.
WHILE = declare(OpDef("while", _infer_while, None, _while, flags("never_waits"), operands="*inits", regions=(2,)))
CONTROL = (IF, FOR, WHILE)
# How many iterations a loop has made when its counter has this value.
ITERATION = declare(OpDef("trip", _infer_iteration, _iteration))


def _launch_fact(name: str, types: Sequence[Type], check: Callable[[Op], object], **more: Any) -> OpDef:
    def infer(op: Op) -> Sequence[Type]:
        check(op)
        return types

    def execute(machine: Machine, op: Op) -> list[Array]:
        return [np.array(fact, type.dtype.numpy) for fact, type in zip(machine.launch_fact(op), types)]

    return declare(OpDef(name, infer, execute=execute, **more))


def _has_grid_axis(op: Op) -> None:
    expect(op.attrs["axis"] in (0, 1, 2) and not op.args, "the grid has the axes 0, 1 and 2")


_AXIS, _MOST = {"axis": int}, I32.limits[1]
PROGRAM_ID = _launch_fact("program_id", [Type(I32)], _has_grid_axis, attrs=_AXIS, bounds=(0, _MOST - 1))
NUM_PROGRAMS = _launch_fact("num_programs", [Type(I32)], _has_grid_axis, attrs=_AXIS, bounds=(1, _MOST))
# A block is what runs programs on a device: a GPU's thread block, or an NPU's core. The count is along the first axis.
BLOCK_ID = _launch_fact("block_id", [Type(I32)], _has_grid_axis, attrs=_AXIS, bounds=(0, _MOST - 1), is_lowered=True)
BLOCK_COUNT = _launch_fact("block_count", [Type(I32)], lambda op: operands(op, 0), bounds=(1, _MOST), is_lowered=True)
# The first and past-the-last address of the allocation behind a pointer parameter.
STORAGE = _launch_fact("storage", [Type(I64)] * 2, lambda op: expect_kind(operands(op, 1)[0].dtype, "pointer"))
# The programs that this call of the device function runs, numbered along the grid's first axis first.
PROGRAM_RANGE = _launch_fact("program_range", [Type(I64)] * 2, lambda op: operands(op, 0), is_lowered=True)
# The running thread's own memory, `scratch` bytes of it.
SCRATCH = _launch_fact("scratch", [Type(pointer_to(I8))], lambda op: operands(op, 0), is_lowered=True)
# It is used only for the `bytes` from the offset `part` on, which no pointer from elsewhere reaches.
annotate(SCRATCH, part=int, bytes=int)


def _clock(machine: Machine, op: Op) -> list[Array]:
    return [np.array(time.monotonic_ns(), np.int64)]


CLOCK = declare(OpDef("clock", lambda op: [Type(I64)], execute=_clock, effect=Effect.ORDERS))  # nanoseconds


class AssumptionFailed(Exception):
    """A launch does not meet what this variant of the kernel assumes. Nothing has been written."""

    def __init__(self, assumption: str) -> None:
        super().__init__(assumption)
        self.assumption = assumption


def _infer_require(op: Op) -> list[Type]:
    expect_fit(operands(op, 1), I1, (), "condition")
    expect(op.attrs["assumption"], "it needs an assumption")
    return []


def _require(machine: Machine, op: Op) -> None:
    if not machine[op.args[0]]:
        raise AssumptionFailed(op.attrs["assumption"])


# A test on the launch's arguments alone. If it fails, the launcher picks a variant without that assumption.
REQUIRE = declare(
    OpDef(
        "require", _infer_require, execute=_require, attrs={"assumption": str}, effect=Effect.ORDERS, is_for_host=True
    )
)


def _infer_report(op: Op) -> list[Type]:
    expect(len(op.many("program")) == 3 and "text" in op.attrs, "it needs a text and the three program ids")
    expect_fit(op.many("program") + op.many("lane"), I32, broadcast_shapes([x.shape for x in op.operands]), "index")
    return []


def _lanes(machine: Machine, op: Op) -> list[tuple[list[int], list[int], Any]]:
    """The program, the element and the value, for each element of an operand."""
    indices = op.many("program") + op.many("lane")
    shape = broadcast_shapes([x.shape for x in op.operands])
    value = np.broadcast_to(machine[op.args[0]], shape) if op.args else np.full(shape, None)
    columns = [np.broadcast_to(machine[x], shape) for x in indices]
    rows = [([int(column[at]) for column in columns], at) for at in np.ndindex(shape)]
    return [(row[:3], row[3:] or list(at), value[at]) for row, at in rows]


def _print(machine: Machine, op: Op) -> None:
    for program, lane, value in _lanes(machine, op):
        reporting.print_lane(op.attrs, program, lane, None if value is None else np.asarray(value))


def _assert(machine: Machine, op: Op) -> None:
    for program, lane, holds in _lanes(machine, op):
        if not holds:
            raise reporting.failed_assertion(op.attrs["text"], program, lane, op.loc)


def _infer_assert(op: Op) -> list[Type]:
    expect(operands(op, 1)[0].dtype is I1, "its condition must be i1")
    return _infer_report(op)


_WHERE = ("program", "lane")
_PRINT_ATTRS = {"text": str, "extents": Integers} | flags("hex", "unsigned")
PRINT = declare(OpDef("print", _infer_report, None, _print, _PRINT_ATTRS, _WHERE, Effect.ORDERS))
ASSERT = declare(OpDef("assert", _infer_assert, None, _assert, {"text": str}, _WHERE, Effect.ORDERS))


def _infer_promise(op: Op) -> list[Type]:
    (x,) = operands(op, 1)
    expect_kind(x.dtype, "int", "pointer")
    expect(op.attrs["claim"] == "assume" or len(op.attrs["numbers"]) == len(x.shape or [1]), "each axis needs a number")
    return []


# A hint as the user wrote it, for `bevel check` to test. Front ends give it to nothing else.
_PROMISE_ATTRS = {"claim": Literal["multiple_of", "max_contiguous", "max_constancy", "assume"], "numbers": Integers}
PROMISE = declare(OpDef("promise", _infer_promise, None, lambda m, op: [], _PROMISE_ATTRS, effect=Effect.ORDERS))


def _infer_call(op: Op) -> list[Type]:
    expect(op.args, "it needs a function's address")
    expect_fit(op.args, I64, (), "operand")
    return []


def _call(machine: Machine, op: Op) -> None:
    raise BevelError("unsupported-op", "only the CPU target can call a native function", op.loc)


# Calls the C function at the first operand's address with the others, and ends the launch unless it returns 0.
# `bevel check` reaches its runtime this way.
CALL = declare(OpDef("call", _infer_call, execute=_call, effect=Effect.READS | Effect.WRITES | Effect.ORDERS))


def _infer_ptx(op: Op) -> list[Type]:
    expect(op.attrs["pack"] > 0 and op.attrs["text"] is not None, "it needs a text and a pack")
    return [Type(dtype) for dtype in op.attrs["results"] for _ in range(op.attrs["pack"])]


# Each operand and each result is `pack` scalars in a row. A front end makes it, and only NVIDIA's GPUs keep it.
_PTX_ATTRS = {"text": str, "constraints": str, "pack": int, "results": tuple[DType, ...], "pure": Flag}
INLINE_PTX = declare(OpDef("inline_ptx", _infer_ptx, attrs=_PTX_ATTRS, effect=Effect.ORDERS))


def _opaque(machine: Machine, op: Op) -> None:
    raise BevelError("unsupported-op", f"`{op.attrs['text']}` has no known meaning, so it cannot run", op.loc)


# Something that a front end did not understand. It may do anything, and no analysis looks inside.
OPAQUE = declare(
    OpDef(
        "opaque",
        lambda op: [Type(op.attrs["dtype"], op.attrs["shape"])],
        execute=_opaque,
        attrs={"text": str, "dtype": DType, "shape": Extents},
        effect=Effect.READS | Effect.WRITES | Effect.ORDERS,
    )
)
# The same, for what is known to be an elementwise function of its operands. Equal `text` means the same function.
OPAQUE_LANEWISE = declare(
    OpDef(
        "opaque_lanewise",
        lambda op: [Type(op.attrs["dtype"], broadcast_shapes([arg.shape for arg in op.args]))],
        execute=_opaque,
        attrs={"text": str, "dtype": DType},
        elementwise=True,
    )
)
