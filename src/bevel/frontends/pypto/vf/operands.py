"""What `vf` functions take and give, and how they write register instructions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bevel.errors import BevelError
from bevel.frontends.pypto.calls import Operand, encoded
from bevel.frontends.pypto.dtypes import DataType
from bevel.frontends.pypto.tiles import Pointer
from bevel.frontends.pypto.tracer.merging import Traced
from bevel.frontends.pypto.tracer.scalars import expect, value_of
from bevel.frontends.pypto.tracer.tracing import Key, current, fault
from bevel.ir.nodes import Value
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.isa.registers.serial import SerialUnit
from bevel.targets.ascend.isa.registers.unit import PREFIX
from bevel.targets.ascend.isa.registers.values import Mask, Register
from bevel.targets.ascend.machine import A950, BLOCK, ELEMENTS, REPEAT, Pipe
from bevel.targets.ascend.ops import INSTRUCTION, REGISTER
from bevel.targets.ascend.scripting.arguments import refusal
from bevel.targets.ascend.simulator.core import Core, Group, Work

_STATEFUL = ("SqueezeCounting", "Unaligned")


def lacking(message: str, hint: str | None = None) -> BevelError:
    return fault("unsupported-dtype", message, hint)


@dataclass(frozen=True, eq=False, repr=False)
class RegTensor(Traced):
    value: Value
    dtype: DataType

    def viewed(self, dtype: DataType | None) -> RegTensor:
        return RegTensor(self.value, dtype or self.dtype)

    @property
    def numbers(self) -> RegTensor:
        if not self.dtype.is_number:
            raise lacking(f"ascend-950 has no arithmetic on {self.dtype}", "convert it with `vf.astype`")
        return self

    def like(self, other: RegTensor) -> RegTensor:
        if not self.dtype.passes_for(other.dtype):
            raise lacking(f"registers of {other.dtype} and {self.dtype} do not mix", "convert one with `vf.astype`")
        return self.viewed(other.dtype)

    def reconciled(self, other: RegTensor) -> tuple[RegTensor, RegTensor]:
        return self, other.viewed(self.dtype) if other.dtype.passes_for(self.dtype) else other

    def __bool__(self) -> bool:
        raise refusal("a register has no truth value", "choose between lanes with `vf.select`")


@dataclass(frozen=True, eq=False, repr=False)
class MaskReg(Traced):
    value: Value
    dtype: DataType  # for which it was made; it may govern any other

    def reconciled(self, other: MaskReg) -> tuple[MaskReg, MaskReg]:
        return self, replace(other, dtype=self.dtype)

    def __bool__(self) -> bool:
        raise refusal("a mask has no truth value", "choose between lanes with `vf.select`")


@dataclass(frozen=True, eq=False, repr=False)
class AddrReg(Traced):
    elements: Any
    dtype: DataType


class MaskOf(NamedTuple):
    dtype: DataType


AnyReg = RegTensor | MaskReg


def make(name: str, *operands: Any, gives: Any = None, mode: Sequence[object] = ()) -> Any:
    """`gives` is the result's type, a `MaskOf` one, or a list of two."""
    trace, kinds = current(), gives if isinstance(gives, list) else [gives] * (gives is not None)
    listed = [Operand(x.value, x.dtype.held_as) if isinstance(x, RegTensor) else x for x in operands]
    letters = TABLE[PREFIX + name].operands
    element = gives.held_as if "e" in letters and isinstance(gives, DataType) else ""
    args, attrs = encoded(PREFIX + name, listed, mode, element)
    attrs |= {key: "mask" if isinstance(x, MaskOf) else x.held_as for key, x in zip(("result", "second"), kinds)}
    if not kinds or name in _STATEFUL or set(letters) & set("rw"):
        values = trace.b.emit(INSTRUCTION, args, attrs)
    else:
        assert trace.unit is not None
        _rehearse(attrs["name"], attrs.get("types", ()), attrs.get("mode", ()))
        values = trace.b.emit(REGISTER, args, attrs, {"unit": [trace.unit]})
    made = [MaskReg(x, y.dtype) if isinstance(y, MaskOf) else RegTensor(x, y) for x, y in zip(values, kinds)]
    return tuple(made) if len(made) > 1 else made[0] if made else None


@functools.cache
def _idle_core() -> Core:
    return Group(A950, ["vector"]).cores[0]


@functools.cache
def _rehearse(name: str, types: tuple[str, ...], mode: tuple[str, ...]) -> None:
    """Runs an instruction on ones, so that the table itself says now whether the chip has it for these types."""
    each, instruction = (ELEMENTS[x] for x in types), TABLE[name]
    makers: dict[str, Any] = {
        "v": lambda: Register(np.ones(REPEAT // (dtype := next(each)).itemsize, dtype)),
        "e": lambda: np.ones((), ELEMENTS[types[0]]),
        "m": lambda: Mask(np.ones(REPEAT, bool)),
        "i": lambda: 1,
    }
    with np.errstate(all="ignore"):
        instruction.issue(
            SerialUnit(_idle_core(), Work(name, Pipe.V)), *(makers[x]() for x in instruction.operands), *mode
        )


def both_masks(name: str, *sources: AnyReg) -> tuple[AnyReg, ...]:
    """For a call that takes registers or masks, and was not given only registers."""
    if not all(isinstance(x, MaskReg) for x in sources):
        raise refusal(f"`vf.{name}` takes two registers or two masks, not one of each")
    return sources


def place_of(tile: Pointer, offset: object = None, post_update: bool = False) -> Pointer:
    """With `post_update`, the offset is the step to the next access. Plain accesses do not see those steps."""
    if isinstance(offset, AddrReg):
        own, size = tile.dtype.size, offset.dtype.size
        if size < own:
            expect(offset.elements % (own // size) == 0, "misaligned", "this address is inside an element of the tile")
        return tile.moved(offset.elements * (size // own) if size >= own else offset.elements // (own // size))
    step = tile.elements(0 if offset is None else offset)
    if not post_update:
        return tile.moved(step)
    state = current().state
    key: Key = tile.origin, tile.offset if isinstance(tile.offset, int) else value_of(tile.offset)
    state[key] = (before := state.get(key, 0)) + step
    return tile.moved(before)


def block_place(tile: Pointer, repeat_stride: Any, post_update: bool) -> Pointer:
    """The chip adds the stride to this access's address, or with `post_update` to the next one's."""
    return place_of(tile, (0 if repeat_stride is None else repeat_stride) * (BLOCK // tile.dtype.size), post_update)


def retyped(result: object, dtype: DataType) -> object:
    """Any call may name its result's type, which can change only the sign."""
    if isinstance(result, MaskReg):
        return replace(result, dtype=dtype)
    if isinstance(result, tuple):
        return tuple(retyped(x, dtype) for x in result)
    if isinstance(result, RegTensor) and not result.dtype.passes_for(dtype):
        raise lacking(f"the result is of {result.dtype}, not {dtype}", "convert it with `vf.astype`")
    return result.viewed(dtype) if isinstance(result, RegTensor) else result
