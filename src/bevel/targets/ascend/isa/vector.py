"""Vector instructions that work lane by lane. Each follows the mask register, and a disabled lane keeps its bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from bevel.ir import numerics
from bevel.ir.types import Array
from bevel.targets.ascend.isa.lanes import COUNTER_PENALTY, Active, check_strides
from bevel.targets.ascend.isa.table import constant, declare, elements, of_type, within
from bevel.targets.ascend.machine import C_NAMES, REPEAT, Element, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost
from bevel.targets.ascend.simulator.memory import Lanes, Tensor

FLOATS, _NUMBERS = elements("half float"), elements("half float int16 int32")
_WORDS, _SHIFTED = elements("int16 uint16"), elements("int16 uint16 int32 uint32")
MOVED = elements("int16 uint16 half bfloat16 int32 uint32 float")
HALVES, _ACCUMULATED = elements("half bfloat16"), elements("half float int32")
Function = Callable[..., Any]


def _costing(head: int, repeat: int, tail: int) -> Cost:
    """As the vendor's cost model fits them. An op that it leaves out is given its nearest relative's."""
    return Cost(repeat, head, tail)


ADD_COST, SELECT_COST, FILL_COST = _costing(10, 2, 14), _costing(13, 2, 14), _costing(11, 1, 13)
_SCALAR_COST, _DIV_COST = _costing(13, 1, 18), _costing(11, 4, 19)


def _ordering_zeros(function: Function, on_ties: Function) -> Function:
    """NaN wins. Which zero wins is not documented; here -0.0 is below 0.0."""
    return lambda a, b: np.where(a == b, on_ties(*map(numerics.unsigned, (a, b))).view(a.dtype), function(a, b))


maximum, minimum = _ordering_zeros(np.maximum, np.bitwise_and), _ordering_zeros(np.minimum, np.bitwise_or)


def _coarse(function: Function) -> Function:
    """The documents say only that these miss 1e-4. Here they keep 11 bits."""

    def estimate(x: Array) -> Any:
        mantissa, exponent = np.frexp(function(x.astype(np.float64)))
        return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)

    return estimate


def in_float64(function: Function) -> Function:
    return lambda *xs: function(*(x.astype(np.float64) for x in xs))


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


def clamped(values: Array) -> Array:
    largest = ml_dtypes.finfo(values.dtype).max
    return np.where(np.isnan(values), 0, np.clip(values, -largest, largest)).astype(values.dtype)


def lanewise(
    core: Core, name: str, function: Function, tensors: Sequence[Tensor], repeat: int, strides: Sequence[int]
) -> None:
    """The destination comes first. `strides` are all the block strides, and then all the repeat strides."""
    count, dtype = len(tensors), tensors[0].dtype
    check_strides(core, name, strides, 4095 if name == "Copy" else 255)
    active = Active.of(core, name, REPEAT // max(x.dtype.itemsize for x in tensors), repeat)
    if not active.count:
        return
    target, *sources = (active.lanes(x, strides[k], strides[count + k]) for k, x in enumerate(tensors))
    is_bitwise = name in ("And", "Or", "Not", "Copy", "Duplicate")
    saturates = core.saturates and dtype in HALVES and not is_bitwise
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
        values, poisons = [x.read() for x in sources], [x.poison() for x in sources]
        result = np.asarray(function(*values)).astype(dtype, copy=False)
        if is_bitwise and sources:
            poison = _bitwise_poison(name, values, poisons)
        else:
            poison = np.logical_or.reduce([x != 0 for x in poisons]) if sources else np.zeros(1, bool)
        target.write(clamped(result) if saturates else result, poison)

    def repeat_by_repeat() -> None:
        cuts = np.flatnonzero(np.diff(active.numbered() // active.width)) + 1
        places = [np.split(np.r_[x.at] if isinstance(x.at, slice) else x.at, cuts) for x in (target, *sources)]
        for row in zip(*places):
            compute(*(target._replace(at=at) for at in row))

    effect = repeat_by_repeat if accumulates else lambda: compute(target, *sources)
    active.issue(sources, target, effect, COUNTER_PENALTY * (count == 3 and core.counts_lanes))


def _text(name: str, operands: int, strides: str, count: int) -> str:
    """Every call takes its mask from the register."""
    heads, fields = (
        ", ".join(f"{{{k}}}" for k in ks) for ks in (range(operands), range(operands + 1, operands + 1 + count))
    )
    tail = f"{strides}({fields})" if strides else fields
    return f"{name}<{{T[0]}}, false>({heads}, MASK_PLACEHOLDER, {{{operands}}}, {tail})"


def _on_tensors(name: str, function: Function, types: Sequence[Element], cost: Cost, sources: int) -> None:
    form, count = "Copy" if name == "Copy" else "Binary" if sources == 2 else "Unary", 1 + sources
    letters = ("x" if name == "FusedMulAdd" else "w") + "r" * sources + "i" * (1 + 2 * count)

    @declare(name, Pipe.V, letters, _text(name, count, f"{form}RepeatParams", 2 * count), cost)
    def issue(core: Core, *operands: Any) -> None:
        of_type(core, name, types, *operands[:count])
        lanewise(core, name, function, operands[:count], operands[count], operands[count + 1 :])


def _with_scalar(name: str, function: Function, types: Sequence[Element], cost: Cost = _SCALAR_COST) -> None:
    @declare(name, Pipe.V, "wreiiiii", _text(name, 3, "UnaryRepeatParams", 4), cost)
    def issue(core: Core, dst: Tensor, src: Tensor, scalar: float, repeat: int, *strides: int) -> None:
        of_type(core, name, types, dst, src)
        value = constant(core, name, scalar, dst.dtype)
        if name.startswith("Shift"):
            within(core, name, 8 * dst.dtype.itemsize, shift=int(value[0]))
        lanewise(core, name, lambda x: function(x, value), (dst, src), repeat, strides)


for _name, _function, _types, _cost in (
    ("Add", np.add, _NUMBERS, ADD_COST),
    ("Sub", np.subtract, _NUMBERS, ADD_COST),
    ("Mul", np.multiply, _NUMBERS, _costing(10, 2, 15)),
    ("Div", np.divide, FLOATS, _DIV_COST),
    ("Max", maximum, _NUMBERS, ADD_COST),
    ("Min", minimum, _NUMBERS, ADD_COST),
    ("And", np.bitwise_and, _WORDS, ADD_COST),
    ("Or", np.bitwise_or, _WORDS, ADD_COST),
    ("FusedMulAdd", in_float64(lambda a, b, dst: a * dst + b), FLOATS, _costing(10, 2, 15)),
):
    _on_tensors(_name, _function, _types, _cost, 2)
for _name, _function, _types, _cost in (
    ("Exp", in_float64(np.exp), FLOATS, _costing(13, 2, 18)),
    ("Ln", in_float64(np.log), FLOATS, _costing(13, 2, 20)),
    ("Sqrt", np.sqrt, FLOATS, _costing(14, 2, 25)),
    ("Rsqrt", _coarse(lambda x: 1 / np.sqrt(x)), FLOATS, _SCALAR_COST),
    ("Reciprocal", _coarse(lambda x: 1 / x), FLOATS, _SCALAR_COST),
    ("Abs", np.abs, FLOATS, _SCALAR_COST),
    ("Relu", lambda x: maximum(x, np.zeros(1, x.dtype)), elements("half float int32"), _SCALAR_COST),
    ("Not", np.invert, _WORDS, _SCALAR_COST),
    ("Copy", np.copy, MOVED, FILL_COST),
):
    _on_tensors(_name, _function, _types, _cost, 1)
_with_scalar("Adds", np.add, _NUMBERS)
_with_scalar("Muls", np.multiply, _NUMBERS, _costing(11, 1, 15))
_with_scalar("Maxs", maximum, _NUMBERS)
_with_scalar("Mins", minimum, _NUMBERS)
_with_scalar("LeakyRelu", lambda x, slope: np.where(x < 0, x * slope, x), FLOATS)
_with_scalar("ShiftLeft", _shift_left, _SHIFTED)
_with_scalar("ShiftRight", np.right_shift, _SHIFTED)


@declare("Duplicate", Pipe.V, "weiii", _text("Duplicate", 2, "", 2), FILL_COST)
def duplicate(core: Core, dst: Tensor, scalar: float, repeat: int, *strides: int) -> None:
    of_type(core, "Duplicate", MOVED, dst)
    value = constant(core, "Duplicate", scalar, dst.dtype)
    lanewise(core, "Duplicate", lambda: value, [dst], repeat, strides)


_ROUNDINGS: dict[str, Function] = {
    "RINT": np.rint,
    "ROUND": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "TRUNC": np.trunc,
    "ODD": lambda x: np.where((x != np.trunc(x)) & (np.trunc(x) % 2 == 0), np.trunc(x) + np.sign(x), np.trunc(x)),
}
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


def converted(x: Array, dtype: Element, mode: str) -> Array:
    """Integers saturate, and NaN becomes 0."""
    rounding = _ROUNDINGS.get(mode, np.rint)
    wide: Array = x.astype(np.longdouble if x.dtype.itemsize == 8 else np.float64)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(np.nan_to_num(rounding(wide)).astype(np.longdouble), limits.min, limits.max), dtype)
    if dtype == x.dtype:
        return np.asarray(rounding(wide), dtype)
    form = ml_dtypes.finfo(dtype)
    last_bit = np.maximum(np.frexp(wide)[1] - 1, form.minexp) - form.nmant
    nearest = np.ldexp(rounding(np.ldexp(wide, -last_bit)), last_bit).astype(np.float64)
    turns_back = {"TRUNC": True, "ODD": True, "FLOOR": wide > 0, "CEIL": wide < 0}.get(mode, False)
    finite = np.clip(nearest, -float(form.max), float(form.max))
    return np.asarray(np.where(turns_back & np.isfinite(wide), finite, nearest), dtype)


_CAST = "Cast<{T[0]}, {T[1]}, false>({0}, {1}, RoundMode::CAST_{mode[0]}, MASK_PLACEHOLDER, {2}, "


@declare("Cast", Pipe.V, "wriiiii", _CAST + "UnaryRepeatParams({3}, {4}, {5}, {6}))", _costing(14, 2, 18))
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
