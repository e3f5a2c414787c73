"""Arithmetic on registers. A disabled lane of the result is 0."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa import numbers
from bevel.targets.ascend.isa.numbers import Function, in_float64, maximum, minimum, multiply_add
from bevel.targets.ascend.isa.registers.unit import VectorUnit, instruction
from bevel.targets.ascend.isa.registers.values import Mask, Register, either, selected, zeroing
from bevel.targets.ascend.isa.table import elements
from bevel.targets.ascend.isa.vector import FLOATS, HALVES
from bevel.targets.ascend.machine import ELEMENTS, REPEAT, Element

INTEGERS, _BFLOAT16 = elements("int8 uint8 int16 uint16 int32 uint32 int64 uint64"), ELEMENTS["bfloat16_t"]
NUMBERS, _SIGNED = (*INTEGERS, *FLOATS, _BFLOAT16), (*elements("int8 int16 int32 int64"), *FLOATS)
_WIDE = (*INTEGERS[2:], *FLOATS)
_SLOW, _SLOW_LANES = ("Div", "Exp", "Ln", "Sqrt"), 16  # they finish this many lanes a cycle
_LANEWISE: dict[str, tuple[Function, Sequence[Element]]] = {}
TYPES: dict[str, Sequence[Element]] = {}  # that each takes, for those that the compiler may emit


@functools.cache
def _cycles(name: str, dtype: Element) -> float:
    is_half_rate = dtype in INTEGERS[4:] and name.startswith(("Add", "Sub", "Mul"))
    return REPEAT // dtype.itemsize / _SLOW_LANES if name in _SLOW else 1 + is_half_rate


def lanewise(unit: VectorUnit, name: str, function: Function, sources: Sequence[Register], mask: Mask) -> Register:
    lanes, poisons = zip(*sources)
    unit.spend(_cycles(name, dtype := lanes[0].dtype))
    result = np.asarray(function(*lanes), dtype)
    return zeroing(unit.saturated(result) if unit.saturates and name != "Truncate" else result, either(*poisons), mask)


def splat(scalar: Any, dtype: Element) -> Register:
    """One lane, which NumPy broadcasts."""
    return Register(np.asarray(scalar).astype(dtype)[..., None])


def apply(unit: VectorUnit, name: str, sources: Sequence[Register], mask: Mask) -> Register:
    function, types = _LANEWISE[name]
    unit.of_type(name, types, *[x.lanes.dtype for x in sources])
    return lanewise(unit, name, function, sources, mask)


def _declare(name: str, letters: str, function: Function, types: Sequence[Element], text: str = "") -> None:
    """One with no `letters` has an entry of its own in the table."""
    _LANEWISE[name] = function, types

    def issue(unit: VectorUnit, *operands: Any) -> Register:
        sources = [x if letter == "v" else splat(x, operands[0].dtype) for letter, x in zip(letters, operands)]
        return apply(unit, name, sources, operands[-1])

    if letters:
        TYPES[name] = types
        listed = ", ".join("(int16_t)" * (letter == "i") + f"{{{k}}}" for k, letter in enumerate(letters + "m"))
        keeping_subnormals = f"<{{T[0]}}, &PRECISE_{name.upper()}<{{T[0]}}>>" * (name in _SLOW)
        instruction(name, letters + "m", text or f"Reg::{name}{keeping_subnormals}({{out}}, {listed})")(issue)


_function: Function
for _name, _function in (("Add", np.add), ("Max", maximum), ("Min", minimum)):
    _declare(_name, "vv", _function, NUMBERS)
    _declare(f"{_name}s", "ve", _function, NUMBERS)
_declare("Sub", "vv", np.subtract, NUMBERS)
_declare("Mul", "vv", np.multiply, (*_WIDE, _BFLOAT16))
_declare("Muls", "ve", np.multiply, _WIDE)
_declare("Div", "vv", numbers.divide, _WIDE)
_declare("And", "vv", np.bitwise_and, INTEGERS)
_declare("Or", "vv", np.bitwise_or, INTEGERS)
_declare("Xor", "vv", np.bitwise_xor, INTEGERS)
_declare("Not", "v", np.invert, INTEGERS)
_declare("Abs", "v", np.abs, _SIGNED)
_declare("Neg", "v", np.negative, _SIGNED)
_declare("Exp", "v", in_float64(np.exp), FLOATS)
_declare("Ln", "v", in_float64(np.log), FLOATS)
_declare("Sqrt", "v", np.sqrt, FLOATS)
for _name, _function in (("ShiftLeft", np.left_shift), ("ShiftRight", np.right_shift)):
    _declare(_name, "", _function, INTEGERS)
    _declare(f"{_name}s", "vi", _function, INTEGERS)
_declare("MulAddDst", "vvv", multiply_add, (*_WIDE, _BFLOAT16), "{out} = {2}; Reg::MulAddDst({out}, {0}, {1}, {3})")
_INTO = "{out} = {2}; Reg::%s({out}, {0}, {1}, {3})"
_declare("MulDstAdd", "vvv", lambda x, y, old: multiply_add(old, x, y), (*FLOATS, _BFLOAT16), _INTO % "MulDstAdd")
_declare("Axpy", "vev", multiply_add, (*FLOATS, *elements("int64 uint64")), _INTO % "Axpy")
_declare("AbsSub", "vv", lambda x, y: np.abs(x - y), (*FLOATS, *elements("int64")))
_declare("Relu", "v", numbers.relu, (*FLOATS, *elements("int32 int64")))
_declare("LeakyRelu", "ve", numbers.leaky, FLOATS)
_declare("Prelu", "vv", numbers.leaky, FLOATS)
for _name, _function in (("Log2", np.log2), ("Log10", np.log10)):
    _mode = (
        f"static constexpr Reg::{_name}SpecificMode {{out}}_as{{{{ZEROING, {_name}Algo::PRECISION_1ULP_FTZ_FALSE}}}}"
    )
    _declare(
        _name,
        "v",
        in_float64(_function),
        FLOATS,
        f"{_mode}; Reg::{_name}<{{T[0]}}, &{{out}}_as>({{out}}, {{0}}, {{1}})",
    )


def _declare_shift(name: str) -> None:
    @instruction(name, "vvm", f"Reg::{name}({{out}}, {{0}}, {{1}}, {{2}})")
    def issue(unit: VectorUnit, x: Register, amounts: Register, mask: Mask) -> Register:
        """The amounts are signed, and what a negative one gives is not defined."""
        unit.of_type(name, [np.dtype(f"i{x.size}")], amounts.dtype)
        poison = either(amounts.poison, amounts.lanes < 0 if (amounts.lanes < 0).any() else None)
        return apply(unit, name, [x, Register(amounts.lanes, poison).viewed(x.dtype)], mask)


_declare_shift("ShiftLeft")
_declare_shift("ShiftRight")


@instruction("Mull", "vvm", "Reg::RegTensor<{T[0]}> {out}_low; Reg::Mull({out}_low, {out}, {0}, {1}, {2})")
def multiply_high(unit: VectorUnit, x: Register, y: Register, mask: Mask) -> Register:
    """The high half of the product. The low half goes to a register of its own."""
    unit.of_type("Mull", elements("int32 uint32"), x.dtype, y.dtype)
    return lanewise(unit, "Mull", lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32, [x, y], mask)


@instruction("Truncate", "vm", "Reg::Truncate<{T[0]}, RoundMode::CAST_{mode[0]}>({out}, {0}, {1})")
def truncate(unit: VectorUnit, x: Register, mask: Mask, rounding: str) -> Register:
    unit.of_type("Truncate", (*FLOATS, _BFLOAT16), x.dtype)
    return lanewise(unit, "Truncate", lambda lanes: numbers.converted(lanes, x.dtype, rounding), [x], mask)


@instruction("Duplicate", "e", "Reg::Duplicate({out}, {0})")
def duplicate(unit: VectorUnit, scalar: Array) -> Register:
    unit.spend()
    return Register(scalar[..., None].repeat(REPEAT // scalar.dtype.itemsize, -1))


@instruction("Arange", "e", "Reg::Arange({out}, {0})")
def arange(unit: VectorUnit, first: Array) -> Register:
    unit.of_type("Arange", _SIGNED, first.dtype)
    unit.spend()
    return Register(unit.saturated((first[..., None] + np.arange(REPEAT // first.dtype.itemsize)).astype(first.dtype)))


@instruction("Compare", "vvm", "Reg::Compare<{T[0]}, CMPMODE::{mode[0]}>({out}, {0}, {1}, {2})")
def compare(unit: VectorUnit, x: Register, y: Register, mask: Mask, test: str) -> Mask:
    unit.of_type("Compare", NUMBERS, x.dtype, y.dtype)
    unit.spend()
    poison = mask.poison_of(either(x.poison, y.poison), x.size)
    return Mask.of_lanes(numbers.COMPARISONS[test](x.lanes, y.lanes) & mask.lanes(x.size), poison)


@instruction("Compares", "vem", "Reg::Compares<{T[0]}, CMPMODE::{mode[0]}>({out}, {0}, {1}, {2})")
def compares(unit: VectorUnit, x: Register, scalar: Any, mask: Mask, test: str) -> Mask:
    return compare(unit, x, splat(scalar, x.dtype), mask, test)


@instruction("Select", "vvm", "Reg::Select({out}, {0}, {1}, {2})")
def select(unit: VectorUnit, x: Register, y: Register, first: Mask) -> Register:
    unit.of_type("Select", NUMBERS, x.dtype, y.dtype)
    unit.spend()
    return selected(first, x, y)


REDUCERS: dict[str, Function] = {"SUM": np.add, "MAX": maximum, "MIN": minimum}


def identity(kind: str, dtype: Element) -> Array:
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return np.array({"SUM": 0, "MAX": low, "MIN": high}[kind], dtype)


def accumulated(
    unit: VectorUnit, name: str, total: Register, x: Register, kept: Mask | None, count: int, axis: int
) -> Register:
    """`total = Add(total, x)`, or Max or Min, for `count` iterations that lie along an axis. With `kept`, a `Select`
    then takes the new total only in those lanes. Nothing may saturate, and the mask may have no poison."""
    unit.of_type(name, _LANEWISE[name][1], dtype := total.dtype, x.dtype)
    unit.spend((_cycles(name, dtype) + (kept is not None)) * count)
    lanes, poison = (x.lanes, x.poison) if kept is None else selected(kept, x, Register(numbers.neutral(name, dtype)))
    shape = np.broadcast_shapes(total.lanes.shape, lanes.shape, (count, *[1] * (-1 - axis)))
    terms = np.empty((*shape[:axis], 1 + count, *shape[axis + 1 :]), dtype)
    first, rest = np.split(terms, [1], axis)
    first[...], rest[...] = total.lanes, lanes
    poison = None if poison is None else np.asarray(np.broadcast_to(poison, shape).any(axis, keepdims=True))
    return Register(numbers.folded(name, terms, axis), either(total.poison, poison))


@instruction("Reduce", "vm", "Reg::Reduce<Reg::ReduceType::{mode[0]}>({out}, {0}, {1})")
def reduce(unit: VectorUnit, x: Register, mask: Mask, kind: str) -> Register:
    """Into lane 0, by a tree of neighbours. A maximum or a minimum puts the first winner's index in lane 1."""
    unit.of_type("Reduce", _WIDE, x.dtype)
    unit.spend()
    enabled = mask.lanes(x.size)
    level = lanes = np.where(enabled, x.lanes, identity(kind, x.dtype))
    level = level.astype(np.float32) if kind == "SUM" and x.dtype in HALVES else level  # rounded once, at the end
    while level.shape[-1] > 1:
        level = REDUCERS[kind](level[..., ::2], level[..., 1::2])
    result = np.zeros_like(lanes)
    result[..., :1] = unit.saturated(level.astype(x.dtype))
    if kind != "SUM":
        result.view(f"u{x.size}")[..., 1] = (enabled & ((lanes == level) | (lanes != lanes))).argmax(-1)
    poison = mask.poison_of(x.poison, x.size)
    written = np.arange(REPEAT // x.size) < 1 + (kind != "SUM")
    return Register(result, None if poison is None else poison.any(-1, keepdims=True) & written)
