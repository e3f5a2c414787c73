"""Instruction IR, in which a kernel is what an Ascend core's scalar unit does. Only the simulator runs it."""

from __future__ import annotations

import math
import re
from typing import Any, Literal

from bevel.errors import BevelError, printable
from bevel.ir import numerics, ops
from bevel.ir.levels import WHOLE_OPS, Level
from bevel.ir.nodes import Effect, Machine, Op
from bevel.ir.ops.rules import (
    Extents,
    Flag,
    annotate,
    declare_fence,
    declare_lowered,
    expect,
    expect_region,
    flags,
    infer_side_by_side,
    operands,
)
from bevel.ir.types import I1, I8, I32, I64, DType, Type, squeezed


def _infer_padded(op: Op) -> list[Type]:
    (storage,), walked = operands(op, 1), squeezed(op.attrs["shape"]) or (1,)
    expect(storage.type.scope and len(storage.shape) == 1, "it views a buffer of one axis")
    expect(walked[-1] <= op.attrs["pitch"] <= storage.shape[0] // math.prod(walked[:-1]), "it does not fit its storage")
    return [Type(storage.dtype, op.attrs["shape"], op.attrs["scope"])]


# Flat storage as a buffer of block IR, whose rows lie `pitch` elements apart. It is for the ops not yet lowered.
_VIEW_ATTRS = {"shape": Extents, "scope": str, "pitch": int}
PADDED = declare_lowered("padded", _infer_padded, Effect.READS_BUFFER, attrs=_VIEW_ATTRS, operands="buffer")

MIXED_IR = Level("block IR with instructions", 1)
INSTRUCTION_IR = Level("instruction IR", 1, 1, (*WHOLE_OPS, ops.PARALLEL, PADDED))
# In an `independent` loop, no access waits for another. A `reason` says why a loop is not vector code.
annotate(ops.FOR, independent=Flag, reason=str)
annotate(ops.LOAD, cached=Flag)  # no store of the program comes before it, so the scalar unit's cache will do
annotate(ops.SCRATCH, channel=Flag)  # its part passes from core to core
annotate(ops.ALLOC, spilled=Flag)  # it is to live in the workspace

_REGISTER, _MASK_REGISTER = Type(I8, (256,)), Type(I1, (256,))


def _infer_instruction(op: Op) -> list[Type]:
    tiles = {x.type for x in op.args if x.shape and not x.type.scope}
    expect(op.attrs["name"] and tiles <= {_REGISTER, _MASK_REGISTER}, "it takes no tiles")
    expect(len(op.many("mask")) == (op.attrs.get("lanes", "all") != "all"), "its mask does not fit its `lanes`")
    return [_MASK_REGISTER if op.attrs[x] == "mask" else _REGISTER for x in ("result", "second") if x in op.attrs]


# Issues the instruction `name`. A tensor on the chip is a buffer and an offset, and `types` says how each tensor is
# read. A vector instruction needs the mask to enable `all` lanes, the `first` few of each repeat, or a `count`.
# `in_step`: its result may overwrite an operand. `in_order`: it needs no barrier after its like. `private`: what it
# touches in GM is the kernel's workspace, which cross-core flags look after. `result` is the element type of the
# register that it loads, and `second` that of a second one.
_ATTRS: dict[str, object] = {"name": str, "result": str, "types": tuple[str, ...], "mode": tuple[str, ...]}
_ATTRS |= {"second": str, "lanes": Literal["all", "first", "count"]} | flags("in_step", "in_order", "private")
INSTRUCTION = declare_lowered(
    "instruction", _infer_instruction, Effect.ORDERS | Effect.READS_BUFFER, attrs=_ATTRS, named=("mask",)
)
# Makes a register, or a `mask`, from others. It takes its vector function's parameter as `unit`, and so stays inside.
REGISTER = declare_lowered("register", _infer_instruction, attrs=_ATTRS, named=("unit",))


def _infer_vector_function(op: Op) -> list[Type]:
    expect_region(op.body, [Type(I32)], [])
    return []


# One piece of work for the vector pipe. Its loops count from 0 by 1, and no iteration reads what an earlier one stored.
_FUNCTION: dict[str, Any] = {"regions": (1,), "attrs": {"label": str}}
VECTOR_FUNCTION = declare_lowered("vector_function", _infer_vector_function, Effect.ORDERS, **_FUNCTION)
# One that makes no such promise, and may branch. Only its barriers order its accesses.
SERIAL_FUNCTION = declare_lowered("serial_function", _infer_vector_function, Effect.ORDERS, **_FUNCTION)
# What `Squeeze` has counted, once the vector functions so far have run.
SQUEEZED_BYTES = declare_lowered("squeezed_bytes", lambda op: [Type(I64)], Effect.ORDERS)


def _expect(machine: Machine, op: Op) -> None:
    if not machine[op.condition]:
        message = op.attrs["text"]
        for value in op.values:
            message = message.replace("{}", str(machine[value]), 1)
        raise BevelError(op.attrs["fault"], message, op.loc, op.attrs.get("hint"))


# A rule that an NPU does not check. If it is broken, the simulator stops, with a value in the place of each `{}`.
_TEXTS = dict.fromkeys(("fault", "text", "hint"), str)
EXPECT = declare_lowered(
    "expect", lambda op: [], Effect.ORDERS, execute=_expect, attrs=_TEXTS, operands="condition *values"
)


def _printf(machine: Machine, op: Op) -> None:
    forms, values = FORMAT.findall(op.attrs["text"]), [machine[x].item() for x in op.args]
    text = op.attrs["text"] % tuple(x % 2**64 if form[-1] in "ux" else x for form, x in zip(forms, values))
    print("\n".join(map(printable, text.split("\n"))), end="")


# Integers are i64 and floats f32. A `%` in the text starts a conversion, unless it is doubled.
FORMAT = re.compile(r"(?<!%)(?:%%)*%[-+ #0]*\d{0,3}(?:\.\d{1,2})?[diuxf]")
PRINTF = declare_lowered("printf", lambda op: [], Effect.ORDERS, execute=_printf, attrs={"text": str})

# A cube core runs the first region while a vector core runs the second.
CORES = declare_lowered("cores", infer_side_by_side, Effect.ORDERS, regions=(2,), is_concurrent=True)
# 0 and 1 by turns. No pass makes it, but it is part of the format `bevel-ir 1`.
declare_lowered("parity", lambda op: [Type(I32)], Effect.ORDERS)
# Which of its group's two vector cores this is.
SUB_BLOCK = declare_lowered("sub_block", lambda op: [Type(I32)], bounds=(0, 1))
# Each of the two waits here until the other's accesses to GM have ended.
PAIR_BARRIER = declare_fence("pair_barrier")
GROUP_BARRIER = declare_fence("group_barrier")  # the vector cores wait until the cube core has come this far


def _infer_stage(op: Op) -> list[Type]:
    expect_region(op.body, [], [])
    return []


# A part of a loop's body that may run `stage` iterations behind the first. One that `hands_over` copies what the next
# stage needs, and may wait until that stage has finished with the iteration before.
CORE_STAGE = declare_lowered(
    "core_stage",
    _infer_stage,
    execute=lambda m, op: m.run(op.body, []),
    attrs={"stage": int, "hands_over": Flag},
    regions=(1,),
)
# An accumulator as Fixpipe rounds it on the way out.
NARROWED = declare_lowered(
    "narrowed",
    lambda op: [Type(op.attrs["dtype"], op.buffer.shape, op.buffer.type.scope)],
    Effect.READS_BUFFER,
    execute=lambda m, op: [numerics.convert(m[op.buffer], op.buffer.dtype, op.result.dtype)],
    attrs={"dtype": DType},
    operands="buffer",
)
