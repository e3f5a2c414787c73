"""The form of an instruction's declaration, and the checks that many share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.machine import BLOCK, C_NAMES, ELEMENTS, Chip, Element, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost
from bevel.targets.ascend.simulator.memory import HostRows, Lanes, Span, Tensor

F = TypeVar("F", bound=Callable[..., Any])
BYTE = ELEMENTS["uint8_t"]


@dataclass(frozen=True)
class Instruction:
    """`operands` has a letter for each: a tensor on the chip that is read (r), written (w) or both (x); one in GM that
    is read (R) or written (W); an element (e); an integer (i).

    `text` is formatted with the operands, with `T` for each tensor's element type, and with the parts of `mode`.
    `issue` takes the core, the operands and those parts. It checks the limits and queues the work.
    """

    name: str
    pipe: Pipe
    operands: str
    text: str
    issue: Callable[..., Any]
    cost: Cost  # for each repeat


TABLE: dict[str, Instruction] = {}


def declare(name: str, pipe: Pipe, operands: str, text: str, cost: Cost = Cost()) -> Callable[[F], F]:  # noqa: B008
    def register(issue: F) -> F:
        TABLE[name] = Instruction(name, pipe, operands, text, issue, cost)
        return issue

    return register


def elements(names: str) -> tuple[Element, ...]:
    return tuple(ELEMENTS[name if name in ELEMENTS else f"{name}_t"] for name in names.split())


def within(core: Core, name: str, most: int, least: int = 0, **fields: int) -> None:
    for field, value in fields.items():
        if not least <= value <= most:
            message = f"the {field.replace('_', ' ')} of `{name}` must be from {least:,} to {most:,}, not {value:,}"
            raise core.fault("field-too-large", message, "on an NPU it would wrap without a word")


def of_type(core: Core, name: str, allowed: Collection[Element], *tensors: Tensor) -> None:
    """They share one type, and the instruction has it."""
    for tensor in tensors:
        if tensor.dtype not in allowed or tensor.dtype != tensors[0].dtype:
            found = " and ".join(dict.fromkeys(C_NAMES.get(x.dtype, str(x.dtype)) for x in tensors))
            hint = f"it takes {', '.join(C_NAMES[x] for x in allowed)}"
            raise core.fault("unsupported-dtype", f"{core.chip.name} has no `{name}` on {found}", hint)


# The types that the 950 adds to the A2's, in each call on tensors.
_LONG, _BYTES = "int64 uint64", "int8 uint8"
_MORE_TYPES = {
    name: elements(types)
    for names, types in (
        ("Add Sub Max Min Compare Select", f"{_BYTES} int16 uint16 bfloat16 int32 uint32 {_LONG}"),
        ("Adds Maxs Mins", f"{_BYTES} bfloat16 {_LONG}"),
        ("Mul", f"uint16 bfloat16 uint32 {_LONG}"),
        ("Muls FusedMulAdd", f"bfloat16 {_LONG}"),
        ("Div ReduceMax ReduceMin", f"int16 uint16 int32 uint32 {_LONG}"),
        ("ReduceSum", f"int32 uint32 {_LONG}"),
        ("And Or Not", f"{_BYTES} int32 uint32 {_LONG}"),
        ("ShiftLeft ShiftRight Duplicate", f"{_BYTES} {_LONG}"),
        ("Abs", "int8 int16 int32 int64"),
        ("CreateVecIndex", "int8 int64"),
        ("Relu", "int64"),
        ("Copy Gather Brcb", _LONG),
    )
    for name in names.split()
}


def types_on(chip: Chip, name: str, on_the_a2: Sequence[Element]) -> Sequence[Element]:
    return tuple(dict.fromkeys([*on_the_a2, *_MORE_TYPES.get(name, ())])) if chip.has_registers else on_the_a2


def constant(core: Core, name: str, value: float | Array, dtype: Element) -> Array:
    """A scalar operand, as one element for each core. A float is rounded, and an integer must fit."""
    if isinstance(value, np.ndarray):
        return value.astype(dtype).reshape(-1, 1) if value.size > 1 else value.astype(dtype).reshape(1)
    if dtype.kind not in "iu":
        return np.array([float(value)]).astype(dtype)
    if value % 1 != 0:
        raise core.fault("bad-argument", f"`{name}` on {C_NAMES[dtype]} takes a whole number, not {value}")
    within(core, name, np.iinfo(dtype).max, np.iinfo(dtype).min, scalar=int(value))
    return np.array([int(value)], dtype)


def placed(core: Core, name: str, tensor: Tensor, space: str, alignment: int = BLOCK) -> None:
    if tensor.space != space or (tensor.memory and space != "gm" and core.memories.get(space) is not tensor.memory):
        raise core.fault("wrong-memory", f"`{name}` needs a tensor in this core's {space.upper()}")
    if tensor.address % alignment:
        message = f"`{name}` needs its {space.upper()} address to be a multiple of {alignment}, not {tensor.address:,}"
        raise core.fault("misaligned", message)


def _in_range(core: Core, name: str, tensor: Tensor, low: int, high: int) -> None:
    start, end = tensor.bounds
    if low < start or high > end:
        message = f"`{name}` touches bytes {low - start:,} to {high - start:,} of a tensor in {tensor.space.upper()}"
        raise core.fault("out-of-range", f"{message} that has {end - start:,}")


def lanes_at(core: Core, name: str, tensor: Tensor, offsets: Array | int) -> Lanes:
    """The elements at these distances from the tensor's start, or this many in a row."""
    assert tensor.memory is not None
    size, first = tensor.dtype.itemsize, tensor.address // tensor.dtype.itemsize
    if isinstance(offsets, int):
        _in_range(core, name, tensor, tensor.address, tensor.address + offsets * size)
        return Lanes(tensor.memory, tensor.dtype, slice(first, first + offsets))
    lanes = Lanes.in_runs(tensor.memory, tensor.dtype, first + offsets)
    if offsets.size:
        _in_range(core, name, tensor, lanes.start, lanes.end)
    return lanes


def runs_at(core: Core, name: str, tensor: Tensor, offsets: Array, length: int, shape: tuple[int, ...]) -> Lanes:
    """Runs of this many bytes, at these distances in bytes from the tensor's start."""
    assert tensor.memory is not None
    lanes = Lanes(tensor.memory, BYTE, tensor.address + offsets.ravel(), length, shape)
    _in_range(core, name, tensor, lanes.start, lanes.end)
    return lanes


def rows_at(core: Core, name: str, tensor: Tensor, rows: int, pitch: int, width: int) -> Span:
    """All in bytes."""
    if tensor.memory is None:
        span = HostRows(core.host_log, tensor.address, rows, pitch, width, "", tensor.shifts)
        _in_range(core, name, tensor, span.address, span.end)
        return span
    _in_range(core, name, tensor, tensor.address, tensor.address + (rows - 1) * pitch + width)
    if rows == 1 or pitch == width:
        return Lanes(tensor.memory, BYTE, slice(tensor.address, tensor.address + rows * width))
    return runs_at(core, name, tensor, np.arange(rows) * pitch, width, (rows * width,))
