"""Vector instructions that work lane by lane. Each follows the mask register, and a disabled lane keeps its bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bevel.ir import numerics
from bevel.ir.types import Array
from bevel.targets.ascend.isa import numbers
from bevel.targets.ascend.isa.lanes import COUNTER_PENALTY, Active, check_strides
from bevel.targets.ascend.isa.numbers import Function, converted, in_float64, maximum, minimum
from bevel.targets.ascend.isa.table import TABLE, constant, declare, elements, of_type, types_on, within
from bevel.targets.ascend.machine import C_NAMES, REPEAT, Element, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost
from bevel.targets.ascend.simulator.memory import Lanes, Tensor

FLOATS, _NUMBERS = elements("half float"), elements("half float int16 int32")
_WORDS, _SHIFTED = elements("int16 uint16"), elements("int16 uint16 int32 uint32")
MOVED = elements("int16 uint16 half bfloat16 int32 uint32 float")
HALVES, _ACCUMULATED = elements("half bfloat16"), elements("half float int32")
_OVERFLOWING = ("Add", "Sub", "Mul", "Adds", "Muls")
_FLUSHING = ("Exp", "Ln", "Sqrt", "Rsqrt", "Reciprocal", "Div")
# As the vendor's cost model fits them. An op that it leaves out is given its nearest relative's.
ADD_COST, SELECT_COST, FILL_COST = Cost(2, 10, 14), Cost(2, 13, 14), Cost(1, 11, 13)
_SCALAR_COST, _MUL_COST, _DIV_COST = Cost(1, 13, 18), Cost(2, 10, 15), Cost(4, 11, 19)


def _coarse(function: Function) -> Function:
    """The documents say only that these miss 1e-4. Here they keep 11 bits."""

    def estimate(x: Array) -> Any:
        mantissa, exponent = np.frexp(function(x.astype(np.float64)))
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)

    return estimate


def _shift_left(x: Array, by: Array) -> Any:
    """A signed element keeps its sign bit."""
    sign = np.array(np.iinfo(x.dtype).min, x.dtype)
    return x << by & ~sign | x & sign


def _bitwise_poison(name: str, values: Sequence[Array], poisons: Sequence[Array]) -> Array:
    """A defined 0 settles an AND, and a defined 1 an OR."""
    result: Array = poisons[0] | poisons[-1]
    for x, unknown in zip(values, poisons) if name in ("And", "Or") else ():
        result = result & ((numerics.unsigned(x) if name == "And" else ~numerics.unsigned(x)) | unknown)
    return result


def on_chip(core: Core, name: str, function: Function, dtype: Element) -> Function:
    """What this chip makes of the arithmetic, under control bit 48 as it is now. The 950's integers ignore that bit."""
    if core.chip.has_registers and name in _FLUSHING and dtype in FLOATS:
        function = numbers.flushing(function, dtype)
    if not core.saturates:
        return function
    if dtype in HALVES:
        return lambda *xs: numbers.clamped(np.asarray(function(*xs)).astype(dtype))
    is_overflowing = dtype.kind == "i" and name in _OVERFLOWING and not core.chip.has_registers
    return numbers.saturating(function, dtype) if is_overflowing else function


def lanewise(
    core: Core, name: str, function: Function, tensors: Sequence[Tensor], repeat: int, strides: Sequence[int]
) -> None:
    """The destination comes first. `strides` are all the block strides, and then all the repeat strides."""
    count, dtype = len(tensors), tensors[0].dtype
    check_strides(core, name, strides, 4095 if name == "Copy" else 255)
    width = REPEAT // max(x.dtype.itemsize for x in tensors)
    active = (Active.of_copy if name == "Copy" else Active.of)(core, name, width, repeat)
    if not active.count:
        return
    target, *sources = (active.lanes(x, strides[k], strides[count + k]) for k, x in enumerate(tensors))
    is_bitwise = name in ("And", "Or", "Not", "Copy", "Duplicate")
    plain, function = function, function if is_bitwise else on_chip(core, name, function, dtype)
    accumulates = (
        name in ("Add", "Sub", "Mul", "Max", "Min")
        and dtype in _ACCUMULATED
        and tensors[0].address == tensors[2].address
        and strides[0] == strides[2]
        and 0 in (strides[3], strides[5])
    )
    sources += [target] * (name == "FusedMulAdd")
    for source in sources[: 1 if accumulates else None]:
        active.check_overlap(target, source)

    def compute(target: Lanes, *sources: Lanes) -> None:
        values = [x.read() for x in sources]
        result = np.asarray(function(*values), dtype)
        if all(map(Lanes.is_defined, sources)):
            return target.write(result)
        poisons = [x.poison() for x in sources]
        if is_bitwise:
            return target.write(result, _bitwise_poison(name, values, poisons))
        return target.write(result, functools.reduce(np.bitwise_or, poisons) != 0)

    def repeat_by_repeat() -> None:
        cuts = np.flatnonzero(np.diff(active.numbered() // active.width)) + 1
        places = [np.split(np.r_[x.at] if isinstance(x.at, slice) else x.at, cuts) for x in (target, *sources)]
        for row in zip(*places):
            compute(*(Lanes(target.memory, dtype, at) for at in row))

    effect: Callable[[], None] = repeat_by_repeat if accumulates else functools.partial(compute, target, *sources)
    if accumulates and function is plain and name in ("Add", "Max", "Min") and strides[3] == strides[5] == 0:
        effect = _folding(active, target, sources[0]) or effect
    long_repeats = active.repeats * (active.width // width - 1) * TABLE[name].cost.cycles
    active.issue(sources, target, effect, long_repeats + COUNTER_PENALTY * (count == 3 and core.counts_lanes))


def _folding(active: Active, target: Lanes, source: Lanes) -> Callable[[], None] | None:
    """The effect of an instruction whose every repeat adds to the same lanes, or takes their maximum or minimum."""
    if source.start < target.end and target.start < source.end:
        return None
    width = int(np.searchsorted(active.numbered(), active.width))
    total = Lanes(target.memory, target.dtype, np.r_[target.at][:width])
    lead, terms = target.lead, 1 + -(-active.count // width)

    def stacked(start: Array, rest: Array, nothing: Array | int) -> Array:
        rows, end = np.empty((*lead, terms * width), start.dtype), width + active.count
        rows[..., :width], rows[..., width:end], rows[..., end:] = start, rest, nothing
        return rows.reshape(*lead, terms, width)

    def effect() -> None:
        values = numbers.folded(active.name, stacked(total.read(), source.read(), nothing), -2)[..., 0, :]
        is_defined = source.is_defined() and total.is_defined()
        total.write(values, None if is_defined else np.asarray(stacked(total.poison(), source.poison(), 0).any(-2)))

    nothing = numbers.neutral(active.name, target.dtype)
    return effect if width > 1 else None


def _text(name: str, operands: int, strides: str, count: int) -> str:
    """Every call takes its mask from the register."""
    heads, fields = (
        ", ".join(f"{{{k}}}" for k in ks) for ks in (range(operands), range(operands + 1, operands + 1 + count))
    )
    tail = f"{strides}({fields})" if strides else fields
    return f"{name}<{{T[0]}}, false>({heads}, MASK_PLACEHOLDER, {{{operands}}}, {tail})"


def _on_tensors(name: str, sources: int, function: Function, types: Sequence[Element], cost: Cost) -> None:
    form, count = "Copy" if name == "Copy" else "Binary" if sources == 2 else "Unary", 1 + sources
    letters = "w" + "r" * sources + "i" * (1 + 2 * count)

    @declare(name, Pipe.V, letters, _text(name, count, f"{form}RepeatParams", 2 * count), cost)
    def issue(core: Core, *operands: Any) -> None:
        of_type(core, name, types_on(core.chip, name, types), *operands[:count])
        lanewise(core, name, function, operands[:count], operands[count], operands[count + 1 :])


def _with_scalar(name: str, function: Function, types: Sequence[Element], cost: Cost = _SCALAR_COST) -> None:
    @declare(name, Pipe.V, "wreiiiii", _text(name, 3, "UnaryRepeatParams", 4), cost)
    def issue(core: Core, dst: Tensor, src: Tensor, scalar: float, repeat: int, *strides: int) -> None:
        of_type(core, name, types_on(core.chip, name, types), dst, src)
        value = constant(core, name, scalar, dst.dtype)
        if name.startswith("Shift"):
            within(core, name, 8 * dst.dtype.itemsize, shift=int(value[0]))
        lanewise(core, name, lambda x: function(x, value), (dst, src), repeat, strides)


_on_tensors("Add", 2, np.add, _NUMBERS, ADD_COST)
_on_tensors("Sub", 2, np.subtract, _NUMBERS, ADD_COST)
_on_tensors("Mul", 2, np.multiply, _NUMBERS, _MUL_COST)
_on_tensors("Div", 2, numbers.divide, FLOATS, _DIV_COST)
_on_tensors("Max", 2, maximum, _NUMBERS, ADD_COST)
_on_tensors("Min", 2, minimum, _NUMBERS, ADD_COST)
_on_tensors("And", 2, np.bitwise_and, _WORDS, ADD_COST)
_on_tensors("Or", 2, np.bitwise_or, _WORDS, ADD_COST)
_on_tensors("Exp", 1, in_float64(np.exp), FLOATS, Cost(2, 13, 18))
_on_tensors("Ln", 1, in_float64(np.log), FLOATS, Cost(2, 13, 20))
_on_tensors("Sqrt", 1, np.sqrt, FLOATS, Cost(2, 14, 25))
_on_tensors("Rsqrt", 1, _coarse(lambda x: 1 / np.sqrt(x)), FLOATS, _SCALAR_COST)
_on_tensors("Reciprocal", 1, _coarse(lambda x: 1 / x), FLOATS, _SCALAR_COST)
_on_tensors("Abs", 1, np.abs, FLOATS, _SCALAR_COST)
_on_tensors("Relu", 1, numbers.relu, elements("half float int32"), _SCALAR_COST)
_on_tensors("Not", 1, np.invert, _WORDS, _SCALAR_COST)
_on_tensors("Copy", 1, np.copy, MOVED, FILL_COST)
_with_scalar("Adds", np.add, _NUMBERS)
_with_scalar("Muls", np.multiply, _NUMBERS, Cost(1, 11, 15))
_with_scalar("Maxs", maximum, _NUMBERS)
_with_scalar("Mins", minimum, _NUMBERS)
_with_scalar("LeakyRelu", numbers.leaky, FLOATS)
_with_scalar("ShiftLeft", _shift_left, _SHIFTED)
_with_scalar("ShiftRight", np.right_shift, _SHIFTED)


@declare("FusedMulAdd", Pipe.V, "xrr" + "i" * 7, _text("FusedMulAdd", 3, "BinaryRepeatParams", 6), _MUL_COST)
def fused_mul_add(core: Core, dst: Tensor, factor: Tensor, addend: Tensor, repeat: int, *strides: int) -> None:
    """In the A2's table the product overflows and saturates by itself, so it is rounded before the sum."""
    of_type(core, "FusedMulAdd", types_on(core.chip, "FusedMulAdd", FLOATS), dst, factor, addend)
    multiply = on_chip(core, "Mul", np.multiply, dst.dtype)

    def function(a: Array, b: Array, old: Array) -> Any:
        return numbers.multiply_add(a, old, b) if core.chip.has_registers else multiply(a, old) + b

    lanewise(core, "FusedMulAdd", function, (dst, factor, addend), repeat, strides)


@declare("Duplicate", Pipe.V, "weiii", _text("Duplicate", 2, "", 2), FILL_COST)
def duplicate(core: Core, dst: Tensor, scalar: float, repeat: int, *strides: int) -> None:
    of_type(core, "Duplicate", types_on(core.chip, "Duplicate", MOVED), dst)
    value = constant(core, "Duplicate", scalar, dst.dtype)
    lanewise(core, "Duplicate", lambda: value, [dst], repeat, strides)


USUAL_MODES = ("RINT", "ROUND", "FLOOR", "CEIL", "TRUNC")
CASTS = {
    (source, target): modes
    for sources, targets, modes in (
        ("float", "half", (*USUAL_MODES, "ODD", "NONE")),
        ("float", "bfloat16 int16 int32 int64 float", USUAL_MODES),
        ("half bfloat16 int16", "float", ("NONE",)),
        ("half", "int16 int32", USUAL_MODES),
        ("half", "int8 uint8", (*USUAL_MODES, "NONE")),
        ("bfloat16", "int32", USUAL_MODES),
        ("int32", "float", (*USUAL_MODES, "NONE")),
        ("int32", "int16 int64", ("NONE",)),
        ("int16", "half", (*USUAL_MODES, "NONE")),
        ("int64", "int32", ("NONE",)),
        ("int64", "float", USUAL_MODES),
        ("int8 uint8", "half", ("NONE",)),
    )
    for source in elements(sources)
    for target in elements(targets)
}


_CAST = "Cast<{T[0]}, {T[1]}, false>({0}, {1}, RoundMode::CAST_{mode[0]}, MASK_PLACEHOLDER, {2}, "


@declare("Cast", Pipe.V, "wriiiii", _CAST + "UnaryRepeatParams({3}, {4}, {5}, {6}))", Cost(2, 14, 18))
def cast(core: Core, dst: Tensor, src: Tensor, repeat: int, *strides_and_mode: Any) -> None:
    *strides, mode = strides_and_mode
    if (src.dtype, dst.dtype) == elements("int32 half"):
        if (scale := core.deq_scale) is None:
            raise core.fault("unsupported-dtype", "`Cast` from int32_t to half needs a scale", "call SetDeqScale first")
        lanewise(core, "Cast", lambda x: converted(x * scale, dst.dtype, "RINT"), (dst, src), repeat, strides)
        return
    if mode not in CASTS.get((src.dtype, dst.dtype), ()):
        names = " to ".join(C_NAMES.get(x.dtype, str(x.dtype)) for x in (src, dst))
        raise core.fault("unsupported-dtype", f"{core.chip.name} has no `Cast` from {names} with CAST_{mode}")
    lanewise(core, "Cast", lambda x: converted(x, dst.dtype, mode), (dst, src), repeat, strides)
