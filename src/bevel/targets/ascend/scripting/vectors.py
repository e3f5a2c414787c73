"""The vector calls. Each has one body, which follows the mask register. Its count and mask forms derive from that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, Union

from bevel.targets.ascend.isa import TABLE, reductions, selections
from bevel.targets.ascend.isa.lanes import Active, counted
from bevel.targets.ascend.isa.table import elements, of_type, within
from bevel.targets.ascend.machine import BLOCKS, C_NAMES, MAX_REPEATS, REPEAT
from bevel.targets.ascend.scripting.arguments import Call, Form, MaskWords
from bevel.targets.ascend.scripting.calls import set_length, set_words
from bevel.targets.ascend.scripting.cores import define, scripted
from bevel.targets.ascend.scripting.enums import CMPMODE, SELMODE, ReduceOrder, ReduceType, RoundMode
from bevel.targets.ascend.scripting.structs import BinaryRepeatParams as Binary
from bevel.targets.ascend.scripting.structs import BrcbRepeatParams, CopyRepeatParams
from bevel.targets.ascend.scripting.structs import UnaryRepeatParams as Unary
from bevel.targets.ascend.simulator.core import ALL_LANES, Core
from bevel.targets.ascend.simulator.memory import Tensor

_parameter = functools.partial(Parameter, kind=Parameter.POSITIONAL_OR_KEYWORD)
_MASK, _COUNT = _parameter("mask", annotation=int | MaskWords), _parameter("count", annotation=int)
_IS_SET_MASK = _parameter("is_set_mask", default=True, annotation=bool)
_BITS = elements("uint8 int8 uint16 uint32 uint64")


def _split(body: Form) -> tuple[Sequence[Parameter], Sequence[Parameter]]:
    """The operands, and then `repeat_times` with the strides that follow it."""
    at = [x.name for x in body.parameters].index("repeat_times")
    return body.parameters[:at], body.parameters[at:]


def _must_cover_something(core: Core, *extents: int) -> None:
    if core.chip.has_registers and not all(extents):
        message = f"{core.chip.name} does not promise that a count, a mask or a repeat count of 0 does nothing"
        raise core.fault("empty-call", message, "skip the call when it covers nothing")


def _check_masked_type(core: Core, given: dict[str, Any], moves: bool) -> None:
    """The 950's types of 8 and 64 bits have only the count form, unless the call moves or converts them."""
    dtype = next(given[x].dtype for x in ("src", "src0", "dst") if x in given)
    if core.chip.has_registers and dtype.itemsize in (1, 8) and not moves:
        message = f"{core.chip.name} has no mask form of this call on {C_NAMES[dtype]}"
        raise core.fault(
            "unsupported-dtype", message, "pass a count; on 64 bits, `copy`, `gather` and `cast` take a mask"
        )


def _mask_form(body: Form, mask_comes_first: bool = True, always_repeats: bool = False, moves: bool = False) -> Form:
    def run(core: Core, mask: int | MaskWords, is_set_mask: bool, **given: Any) -> None:
        _check_masked_type(core, given, moves)
        if is_set_mask:
            set_words(core, mask.high, mask.low) if isinstance(mask, MaskWords) else set_length(core, mask)
        _must_cover_something(core, core.mask, (core.counts_lanes and not always_repeats) or given["repeat_times"])
        body.run(core, **given)

    operands, (repeat, *strides) = _split(body)
    extent = (_MASK, repeat) if mask_comes_first else (repeat, _MASK)
    return Form([*operands, *extent, *strides, _IS_SET_MASK], run)


def _count_form(name: str, body: Form, may_keep_mask: bool) -> Form:
    def run(core: Core, count: int, is_set_mask: bool, **given: Any) -> None:
        _must_cover_something(core, count if is_set_mask else core.mask)
        if is_set_mask:
            within(core, name, 2**32 - 1, count=count)
            counted(core, count, lambda: body.run(core, **given, repeat_times=1))
        elif may_keep_mask:
            body.run(core, **given, repeat_times=1)
        else:
            hint = "pass `mask=asc.MASK_PLACEHOLDER, repeat_times=1` in place of the count"
            raise core.fault("bad-argument", f"the count form of `{name}` always sets the mask", hint)

    return Form([*_split(body)[0], _COUNT, _IS_SET_MASK.replace(kind=Parameter.KEYWORD_ONLY)], run)


def _in_all_forms(name: str, body: Form) -> None:
    may_keep_mask = [x.name for x in _split(body)[0]] == ["dst", "src", "scalar"]
    define(
        name,
        _count_form(name, body, may_keep_mask),
        _mask_form(body, always_repeats=name == "copy", moves=name in ("copy", "cast")),
    )


def _from_table(vendor_name: str, *structs: Any) -> Form:
    """The instruction's operands, a repeat count, and its strides in any of these structs."""
    operands = _OPERANDS[TABLE[vendor_name].operands[1:].rstrip("i")]

    def run(core: Core, repeat_times: int, repeat_params: Any = None, **given: Any) -> None:
        TABLE[vendor_name].issue(core, *map(given.get, operands), repeat_times, *(repeat_params or structs[0]()))

    kinds = {"scalar": float, "repeat_times": int}
    parameters = [_parameter(x, annotation=kinds.get(x, Tensor)) for x in (*operands, "repeat_times")]
    return Form([*parameters, _parameter("repeat_params", default=None, annotation=Union[*structs, None])], run)


_OPERANDS = {
    "r": ("dst", "src"),
    "rr": ("dst", "src0", "src1"),
    "re": ("dst", "src", "scalar"),
}  # by the table's letters
_BY_STRIDES = {
    (Binary,): "add sub mul div max min and_ or_ fused_mul_add",
    (Unary,): "exp ln sqrt rsqrt reciprocal abs relu not_ adds muls maxs mins leaky_relu shift_left shift_right",
    (CopyRepeatParams, Unary): "copy",
}
for _structs, _names in _BY_STRIDES.items():
    for _name in _names.split():
        _in_all_forms(_name, _from_table(_name.title().replace("_", ""), *_structs))
define("brcb", _from_table("Brcb", BrcbRepeatParams))


def _duplicate(
    core: Core, dst: Tensor, scalar: float, repeat_times: int, dst_blk_stride: int = 1, dst_rep_stride: int = BLOCKS
) -> None:
    TABLE["Duplicate"].issue(core, dst, scalar, repeat_times, dst_blk_stride, dst_rep_stride)


def _cast(
    core: Core, dst: Tensor, src: Tensor, round_mode: RoundMode, repeat_times: int, repeat_params: Unary | None = None
) -> None:
    sizes = dst.dtype.itemsize, src.dtype.itemsize
    strides = repeat_params or (1, 1, *(BLOCKS * size // max(sizes) for size in sizes))
    TABLE["Cast"].issue(core, dst, src, repeat_times, *strides, round_mode.name.removeprefix("CAST_"))


def _six_strides(core: Core, params: Binary | Unary | None, src1: Tensor | float) -> tuple[int, ...]:
    if not isinstance(params, Unary):
        return tuple(params or Binary())
    if isinstance(src1, Tensor):
        raise core.fault("bad-argument", "a call with two source tensors takes BinaryRepeatParams")
    return params.dst_blk_stride, params.src_blk_stride, 0, params.dst_rep_stride, params.src_rep_stride, 0


def _compare(
    core: Core,
    dst: Tensor,
    src0: Tensor,
    src1: Tensor | float,
    cmp_mode: CMPMODE,
    repeat_times: int,
    repeat_params: Binary | Unary | None = None,
) -> None:
    of_type(core, "Compare into", _BITS, dst)
    within(core, "Compare", MAX_REPEATS, repeat_count=repeat_times)
    if core.counts_lanes:
        width = REPEAT // src0.dtype.itemsize
        repeat_times = Active.of(core, "Compare", width, repeat_times).count // width
    mask = core.mask if core.chip.has_registers and not core.counts_lanes else ALL_LANES  # the A2 ignores it
    strides = _six_strides(core, repeat_params, src1)
    selections.compare(core, dst, src0, src1, repeat_times, strides, cmp_mode.name, mask)


def _compare_counted(
    core: Core, dst: Tensor, src0: Tensor, src1: Tensor | float, cmp_mode: CMPMODE, count: int
) -> None:
    """It counts whole repeats, so it leaves the mask alone."""
    of_type(core, "Compare into", _BITS, dst)
    selections.compare_counted(core, dst, src0, src1, count, cmp_mode.name)


_COMPARE = Form.of(_compare_counted), _mask_form(Form.of(_compare))
define("compare", *_COMPARE)
for _name in ("compares", "compare_scalar"):
    define(_name, *(form.renaming("src1", "scalar", annotation=float) for form in _COMPARE))


def _select(
    core: Core,
    dst: Tensor,
    sel_mask: Tensor,
    src0: Tensor,
    src1: Tensor | float,
    sel_mode: SELMODE,
    repeat_times: int,
    repeat_params: Binary | Unary | None = None,
) -> None:
    of_type(core, "Select by bits", _BITS, sel_mask)
    strides = _six_strides(core, repeat_params, src1)
    selections.select(core, dst, sel_mask, src0, src1, repeat_times, strides, [*SELMODE].index(sel_mode))


_function: Call
for _function in (_duplicate, _cast, _select):
    _in_all_forms(_function.__name__.removeprefix("_"), Form.of(_function))
define("gather", Form.of(selections.gather_counted), _mask_form(Form.of(selections.gather), moves=True))
scripted(selections.create_vec_index)


def _reduce_groups(
    core: Core,
    groups: int,
    reduce_type: ReduceType,
    dst: Tensor,
    src: Tensor,
    repeat_times: int,
    dst_rep_stride: int = 1,
    src_blk_stride: int = 1,
    src_rep_stride: int = BLOCKS,
    order: ReduceOrder = ReduceOrder.ORDER_VALUE_INDEX,
) -> None:
    fields = "ONLY_VALUE" if reduce_type is ReduceType.SUM else order.name.removeprefix("ORDER_")
    strides = dst_rep_stride, src_blk_stride, src_rep_stride
    reductions.reduce(core, reduce_type.name.title(), dst, src, repeat_times, strides, fields, groups)


def _reduce(
    core: Core, reduce_type: ReduceType, dst: Tensor, src: Tensor, tmp: Tensor, count: int, cal_index: bool = False
) -> None:
    reductions.reduce_all(core, reduce_type.name.title(), dst, src, tmp, count, cal_index)


_OF_REPEATS = Form.of(_reduce_groups).fixing(groups=1)
_OF_BLOCKS = Form.of(_reduce_groups).fixing(groups=BLOCKS, order=ReduceOrder.ORDER_ONLY_VALUE)
define("reduce_repeat", _mask_form(_OF_REPEATS))
define("reduce_data_block", _mask_form(_OF_BLOCKS))
for _type in ReduceType:  # The older names say the type. A sum has no index.
    _name, _is_sum = f"reduce_{_type.name.lower()}", _type is ReduceType.SUM
    _whole = _OF_REPEATS.fixing(order=ReduceOrder.ORDER_ONLY_VALUE) if _is_sum else _OF_REPEATS
    _counted = Form.of(_reduce).fixing(cal_index=False) if _is_sum else Form.of(_reduce)
    define(f"whole_{_name}", _mask_form(_whole.fixing(reduce_type=_type)))
    define(f"block_{_name}", _mask_form(_OF_BLOCKS.fixing(reduce_type=_type), mask_comes_first=False))
    define(_name, _counted.fixing(reduce_type=_type))
