"""Reductions of each repeat, or of each block. Sums add neighbours in a binary tree, in the element type."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa import vector
from bevel.targets.ascend.isa.lanes import Active, counted
from bevel.targets.ascend.isa.numbers import Function, maximum, minimum, neutral
from bevel.targets.ascend.isa.table import declare, lanes_at, of_type, placed, types_on, within
from bevel.targets.ascend.machine import BLOCKS, REPEAT, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import Tensor

_KINDS: dict[str, tuple[Function, str]] = {"Sum": (np.add, "Add"), "Max": (maximum, "Max"), "Min": (minimum, "Min")}
_COST = Cost(7, 14, 32)  # of a whole repeat's sum, which is the only figure published
_FIELDS = {"VALUE_INDEX": (0, 1), "INDEX_VALUE": (1, 0), "ONLY_VALUE": (0,), "ONLY_INDEX": (1,)}


def _tree(core: Core, kind: str, src: Tensor) -> Function:
    """From rows to their results. In saturating mode each step of a sum saturates, but only the end of a maximum."""
    step = vector.on_chip(core, kind, np.add, src.dtype) if kind == "Sum" else _KINDS[kind][0]
    finish = vector.on_chip(core, kind, np.copy, src.dtype)

    def reduced(rows: Array) -> Array:
        while rows.shape[-1] > 1:
            rows = step(rows[..., ::2], rows[..., 1::2])
        return np.asarray(finish(rows[..., 0]))

    return reduced


def _winners(kind: str, rows: Array, is_enabled: Array) -> Array:
    """The first NaN of each row, or else its first extreme."""
    best = rows.min(1, keepdims=True) if kind == "Min" else rows.max(1, keepdims=True)
    return np.asarray((is_enabled & ((rows == best) | np.isnan(rows))).argmax(1))


def reduce(
    core: Core, kind: str, dst: Tensor, src: Tensor, repeat: int, strides: Sequence[int], order: str, groups: int = 1
) -> None:
    """Each repeat has `groups` results. `strides` are the destination's, in repeats' results, then the source's two."""
    name, fields = f"{'Whole' if groups == 1 else 'Block'}Reduce{kind}", _FIELDS[order]
    of_type(core, name, vector.FLOATS, dst, src)
    placed(core, name, dst, "ub", dst.dtype.itemsize * groups * len(fields))
    within(core, name, 65_535, destination_stride=strides[0], block_stride=strides[1], repeat_stride=strides[2])
    active = Active.of(core, name, REPEAT // src.dtype.itemsize, repeat)
    if not active.count:
        return
    source, (group, lane) = active.lanes(src, *strides[1:]), np.divmod(active.numbered(), active.width // groups)
    present, row = np.unique(group, return_inverse=True)  # on the A2, a group with no lanes leaves its result alone
    if core.chip.has_registers:
        present, row = np.arange(active.repeats * groups), group
    firsts = (present // groups * strides[0] * groups + present % groups) * len(fields)
    target = lanes_at(core, name, dst, (firsts[:, None] + np.arange(len(fields))).ravel())
    active.check_later_repeats(target, (present // groups).repeat(len(fields)), source)
    tree, nothing = _tree(core, kind, src), neutral(_KINDS[kind][1], src.dtype)

    is_enabled = np.zeros((len(present), active.width // groups), bool)
    is_enabled[row, lane] = True
    is_full, is_empty = is_enabled.all(), ~is_enabled.any(1) & (kind == "Sum")

    def in_rows(lanes: Array, nothing: Array | int) -> Array:
        if is_full:
            return lanes.reshape(*source.lead, *is_enabled.shape)
        rows = np.full((*source.lead, *is_enabled.shape), nothing, lanes.dtype)
        rows[..., row, lane] = lanes
        return rows

    def effect() -> None:
        results = [tree(rows := in_rows(source.read(), nothing))]
        results[0][..., is_empty] = 0  # not -0.0
        if 1 in fields:
            results.append(_winners(kind, rows, is_enabled).astype(f"u{src.dtype.itemsize}").view(src.dtype))
        values = results[fields[0]] if len(fields) == 1 else np.stack([results[k] for k in fields], 1).ravel()
        if source.is_defined():
            return target.write(values)
        return target.write(values, in_rows(source.poison(), 0).any(-1).repeat(len(fields), -1))

    active.issue([source], target, effect)


def reduce_all(core: Core, kind: str, dst: Tensor, src: Tensor, tmp: Tensor, count: int, with_index: bool) -> None:
    """The library's routine: a tree in each repeat, and then the repeats in turn. It leaves garbage in `tmp`."""
    name, fields = f"Reduce{kind}", 1 + with_index
    of_type(core, name, types_on(core.chip, name, vector.FLOATS), dst, src, tmp)
    placed(core, name, dst, "ub", dst.dtype.itemsize * fields)
    placed(core, name, tmp, "ub")
    within(core, name, 2**32 - 1, count=count)
    if not count:
        return
    width, tree = REPEAT // src.dtype.itemsize, _tree(core, kind, src)
    combine = vector.on_chip(core, kind, _KINDS[kind][0], src.dtype)
    active = Active(core, name, width, -(-count // width), count)
    source, target = active.lanes(src, 1, BLOCKS), lanes_at(core, name, dst, fields)
    scratch = lanes_at(core, name, tmp, active.repeats * fields)

    def effect() -> None:
        values, is_poison = source.read(), np.array(source.poison().any())
        rows = np.r_[values, np.full(-count % width, neutral(_KINDS[kind][1], src.dtype))].reshape(-1, width)
        total = functools.reduce(combine, tree(rows)[:, None])
        winner = _winners(kind, values[None], np.ones(1, bool))
        scratch.write(scratch.read(), np.ones(1, bool))
        target.write(np.r_[total, winner.astype(f"u{src.dtype.itemsize}").view(src.dtype)][:fields], is_poison)

    cost = _COST._replace(cycles=_COST.cycles * (active.repeats + 1))
    work = Work(name, Pipe.V, [source], [target, scratch], effect, cost)
    counted(core, count, lambda: core.issue(work))


def _issue(kind: str, groups: int, core: Core, dst: Tensor, src: Tensor, repeat: int, *strides: int) -> None:
    reduce(core, kind, dst, src, repeat, strides, "ONLY_VALUE", groups)


for _kind in _KINDS:
    _order = "" if _kind == "Sum" else ", ReduceOrder::ORDER_ONLY_VALUE"
    for _name, _groups, _fields in (
        (f"WholeReduce{_kind}", 1, "MASK_PLACEHOLDER, {2}, {3}, {4}, {5}" + _order),
        (f"BlockReduce{_kind}", BLOCKS, "{2}, MASK_PLACEHOLDER, {3}, {4}, {5}"),
    ):
        _text = f"{_name}<{{T[0]}}, false>({{0}}, {{1}}, {_fields})"
        declare(_name, Pipe.V, "wriiii", _text, _COST)(functools.partial(_issue, _kind, _groups))
