"""Copies between the memories of an AI core, and the registers that change what a copy does."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from bevel.frontends.tile.ascend.cores import GM, L0A, L0B, L0C, L1, SS, UB, Core, core
from bevel.frontends.tile.ascend.views import for_dma, view
from bevel.frontends.tile.operations import copies
from bevel.frontends.tile.operations.declarations import combiner
from bevel.frontends.tile.operations.keywords import HINTS, checked
from bevel.frontends.tile.operations.loops import Nest
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer, Element, Size, Slice, as_place, as_slice, guards_of
from bevel.frontends.tile.values.scalars import Scalar, binary, cast, condition, of_index, plain
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir import ops
from bevel.ir.types import I32

_ROUTES = {GM: (GM, UB, L1), UB: (GM, UB, L1), L1: (L0A, L0B), L0A: (), L0B: (), L0C: (GM, UB), SS: ()}
_DUAL_ROUTES = ((L0C, UB), (GM, UB), (UB, GM), (UB, L1))
_STORE_MODES = {"add": "sum", "max": "max", "min": "min"}  # numbered from 1 in the register
_STORE_MODE_TYPES = ("float32", "float16", "bfloat16", "int8", "int16", "int32")
_BLOCK_BITS = 256
_SCALED_K = 64  # a block-scaled matmul works in steps of this depth


@checked("`T.copy`", [*HINTS["copy"], "l0_pitch", "l2_cache_ctrl", "unit_flag_ctrl"])
def copy(
    src: Any,
    dst: Any,
    *,
    transpose: bool = False,
    sub_blockid: Any = None,
    pad_value: Any = None,
    data_select: bool = False,
) -> None:
    """As the common `T.copy`. `transpose` swaps a matrix's axes, and `sub_blockid` picks the vector core to send to."""
    kernel, transpose = core("`T.copy`"), bool(transpose)
    one, other = as_place(src, "the source of `T.copy`"), as_place(dst, "the destination of `T.copy`")
    route = _checked_route(kernel, one.buffer, other.buffer)
    if transpose and route[1] not in (L1, L0A, L0B):
        raise fault("bad-argument", f"a copy can transpose into L1, L0A or L0B, but not into {route[1]}")
    if isinstance(src, Buffer) and isinstance(dst, Buffer) and not transpose and _is_regrouped(src, dst):
        if route[0] == GM:
            one = as_slice(view(src, dst.shape), "")
        else:
            other = as_slice(view(dst, src.shape), "")
    if route[0] == L1:  # a tile in L0 is packed by its extents, so nothing beyond them is defined
        one, other = _filling(one, other, transpose), _filling(other, one, transpose)
    source, target = _paired(one, other, transpose, may_differ=route == (GM, L1) or route[0] in (L1, L0C))
    if pad_value is not None or data_select:
        source = _padded(kernel, source, target, route, pad_value, data_select)
    if route == (GM, L1) and len(source.shape) > 2:
        _move_matrices(kernel, source, target, transpose)
    elif route == (L0C, UB) and (sub_blockid is not None or target.buffer.storage in kernel.routed):
        kernel.routed.add(target.buffer.storage)
        is_mine = of_index(kernel.sid) == (0 if sub_blockid is None else sub_blockid)
        kernel.branch(condition(is_mine), lambda: _move(kernel, source, target))
    else:
        _move(kernel, source, target, transpose)


def _checked_route(kernel: Core, source: Buffer, target: Buffer) -> tuple[str, str]:
    start, end = kernel.memory_of(source), kernel.memory_of(target)
    if end not in _ROUTES[start]:
        hint = f"from {start} a copy goes to {' or '.join(_ROUTES[start])}" if _ROUTES[start] else None
        raise fault("bad-scope", f"no copy goes from {source} in {start} to {target} in {end}", hint)
    is_on_vectors = kernel.function is not None or (start == UB and (end == L1 or target.storage in kernel.layouts))
    if source.dtype is not target.dtype and start != L0C and not is_on_vectors:
        hint = "copy it unchanged, and convert it inside `with T.SimdVF():`"
        raise fault("bad-type", f"a copy from {start} to {end} cannot convert {source.dtype} to {target.dtype}", hint)
    return start, end


def _is_regrouped(source: Buffer, target: Buffer) -> bool:
    shapes = [as_slice(buffer, "").shape for buffer in (source, target)]
    if not all(isinstance(extent, int) for shape in shapes for extent in shape) or shapes[0] == shapes[1]:
        return False
    if math.prod(shapes[0]) != math.prod(shapes[1]):
        raise fault("shape-mismatch", f"`T.copy` goes from {source} to {target}", "to copy a part, slice it")
    return True


def _transposed(window: Slice) -> Slice:
    """The same elements, as a slice of a view whose last two walked axes are swapped."""
    if len(window.axes) < 2:
        return window
    order = list(range(len(window.extents)))
    *_, row, column = window.axes
    order[row], order[column] = column, row
    buffer = window.buffer
    shape, strides, starts, extents = (
        tuple[Any, ...](items[axis] for axis in order)
        for items in (buffer.shape, buffer.strides, window.starts, window.extents)
    )
    return Slice(replace(buffer, shape=shape, strides=strides), starts, extents)


def at_most(window: Slice) -> Slice:
    """With each run-time extent as large as its buffer's."""
    pairs = zip(window.extents, window.buffer.shape)
    return replace(window, extents=tuple(extent if isinstance(extent, int) else most for extent, most in pairs))


def _filling(side: Element | Slice, other: Element | Slice, transpose: bool) -> Element | Slice:
    """With each run-time extent of its matrix as large as both buffers allow."""
    if not isinstance(side, Slice):
        return side
    extents = list(at_most(side).extents)
    if isinstance(other, Slice) and all(x.axes == [len(x.extents) - 2, len(x.extents) - 1] for x in (side, other)):
        for axis, most in zip((-2, -1), at_most(other).extents[-2:][:: -1 if transpose else 1]):
            if not isinstance(side.extents[axis], int):
                extents[axis] = min(int(extents[axis]), int(most))
    return replace(side, extents=tuple(extents))


def _with_shape(window: Slice, shape: tuple[Size, ...]) -> Slice:
    new = dict(zip(window.axes, shape))
    return replace(window, extents=tuple(new.get(axis, 1) for axis in range(len(window.extents))))


def _paired(one: Element | Slice, other: Element | Slice, transpose: bool, may_differ: bool) -> tuple[Slice, Slice]:
    """If they `may_differ`, two slices are cut to the corner that they share."""

    def facing(window: Slice) -> Slice:
        return _transposed(window) if transpose else window

    source = as_slice(one, "`T.copy`", facing(other) if isinstance(other, Slice) else None)
    target = as_slice(other, "`T.copy`", facing(source))
    if may_differ and len(source.shape) == len(target.shape):
        source, target = _clipped(source, facing(target)), _clipped(target, facing(source))
    copies.paired(facing(source), target, "`T.copy`")
    return source, target


def _clipped(window: Slice, other: Slice) -> Slice:
    pairs = zip(window.shape, other.shape)
    return _with_shape(window, tuple(min(x, y) if isinstance(x, int) and isinstance(y, int) else x for x, y in pairs))


def _within_buffers(window: Slice, other: Slice) -> Slice:
    """Cut each run-time extent to what the on-chip sides can hold, so that the loop of a copy has a bound."""
    shape = list(window.shape)
    for side in (side for side in (window, other) if side.buffer.space != GLOBAL):
        for place, axis in enumerate(side.axes):
            if not isinstance(shape[place], int):
                shape[place] = binary(ops.MIN, shape[place], side.buffer.shape[axis])
    return _with_shape(window, tuple(shape))


def _move(kernel: Core, source: Slice, target: Slice, transpose: bool = False) -> None:
    memory = kernel.memory_of(target.buffer)
    if GM in (memory, kernel.memory_of(source.buffer)) and kernel.function is None:
        source, target = for_dma(kernel, source), for_dma(kernel, target)
    is_whole = at_most(source).is_whole_buffer and at_most(source).axes == source.axes
    if memory == GM and is_whole and all(map(copies.is_same_size, source.shape, target.shape)):
        source = at_most(source)  # which keeps the copy one op, with the tail as its box
    elif not transpose:
        source, target = _within_buffers(source, target), _within_buffers(target, source)
    with kernel.transferring():
        if transpose and len(source.shape) > 1:
            is_fixed = all(isinstance(extent, int) for extent in source.shape)
            held = as_slice(copies.whole(source, source.dtype, source.shape), "") if is_fixed else source
            copies.write_transposed(held, target)
        elif memory == GM and kernel.function is None:
            _store(kernel, source, target, list(_STORE_MODES))
        else:
            copies.copy(source, target)
    is_loaded = memory == L1 and kernel.memory_of(source.buffer) == GM
    if is_loaded and target.dtype.startswith("float8") and len(target.extents) > 1:
        _clear_tails(kernel, target)
    if memory in (L0A, L0B):
        kernel.loaded_from.setdefault(target.buffer.storage, set()).add((source.buffer.storage, transpose))
    if memory in (L0A, L0B) or is_loaded:
        kernel.origins.record(source, target, transpose)


def _move_matrices(kernel: Core, source: Slice, target: Slice, transpose: bool) -> None:
    """One that lies wholly past the tensor's edge is skipped, where a row or a column would be zeros."""

    def matrix(window: Slice, at: list[Scalar]) -> Slice:
        extents = tuple(1 if axis in window.axes[:-2] else x for axis, x in enumerate(window.extents))
        return Slice(window.buffer, window.at(at).indices, extents)

    def visit(at: list[Scalar]) -> None:
        first, batch = source.at(at).indices, source.axes[:-2]
        inside = guards_of([first[k] for k in batch], [source.buffer.shape[k] for k in batch])
        kernel.branch(
            current().floating.all(inside), lambda: _move(kernel, matrix(source, at), matrix(target, at), transpose)
        )

    Nest(source.shape[:-2]).run(visit)


def _clear_tails(kernel: Core, target: Slice) -> None:
    """If a block-scaled matmul turns out to use the matrix, zeros follow it along K, up to a whole pair of scales."""
    for axis in (-2, -1):
        starts, extents = list(target.starts), list(target.extents)
        starts[axis] += extents[axis]
        extents[axis] = plain(binary(ops.MIN, -starts[axis] & _SCALED_K - 1, target.buffer.shape[axis] - starts[axis]))
        tail = Slice(target.buffer, tuple(starts), tuple(extents))
        if not copies.is_same_size(extents[axis], 0):
            kernel.branch(kernel.asked((target.buffer.storage, axis)), functools.partial(fill, tail, 0))


def _store(kernel: Core, source: Slice, target: Slice, modes: list[str]) -> None:
    """A plain store, unless the register holds one of `modes` when it runs."""
    if not modes or target.dtype not in _STORE_MODE_TYPES:
        return copies.copy(source, target)
    *others, mode = modes
    combine = combiner(_STORE_MODES[mode], target.dtype)
    is_armed = Scalar(kernel.asked(mode), scalars.BOOL) & (kernel.store_mode == len(modes))

    def combined() -> None:
        copies.each_pair(source, target, lambda value, place: place.update(combine, value))

    kernel.branch(is_armed.value, combined, lambda: _store(kernel, source, target, others))
    return None


def set_atomic(op: str = "add", dtype: Any = "float32") -> None:
    """Until `T.set_atomic_none`, a copy to a tensor combines with what is there."""
    kernel = core("`T.set_atomic`")
    if op not in _STORE_MODES or scalars.dtype(dtype) not in _STORE_MODE_TYPES:
        hint = f"it has {', '.join(_STORE_MODES)}, of {', '.join(_STORE_MODE_TYPES)}"
        raise fault("bad-argument", f"`T.set_atomic` has no `{op}` of {dtype}", hint)
    kernel.answers[kernel.asked(op)] = True
    kernel.store_mode.write(list(_STORE_MODES).index(op) + 1)


def set_atomic_none() -> None:
    core("`T.set_atomic_none`").store_mode.write(0)


def _integers_like(type: scalars.dtype) -> scalars.dtype:
    if type.ir.bits not in (8, 16, 32):
        raise fault("bad-type", f"a copy cannot pad with {type}", "it pads elements of 8, 16 or 32 bits")
    return scalars.dtype(f"int{type.ir.bits}")


def ascend_set_copy_pad_value(value: Any, dtype: Any = None) -> None:
    """What later copies with `data_select=True` pad their rows with."""
    kernel = core("`T.ascend_set_copy_pad_value`")
    if dtype is None and not hasattr(value, "dtype"):
        raise fault("bad-argument", "`T.ascend_set_copy_pad_value` needs the `dtype` of a Python number")
    typed = cast(value, value.dtype if dtype is None else dtype)
    f = current().floating
    kernel.pad_bits.write(of_index(f.cast(f.bitcast(typed.value, _integers_like(typed.dtype).ir), I32)))
    kernel.has_pad_value = True


def _padded(kernel: Core, source: Slice, target: Slice, route: tuple[str, str], value: Any, reuses: bool) -> Slice:
    """Fill each row of the target up to a whole 32-byte block. Gives the source, with that value past its edge."""
    type, length = target.dtype, target.extents[-1]
    if route != (GM, UB) or not isinstance(length, int):
        raise fault("bad-argument", "only a copy from GM to UB, with rows of a constant length, can pad them")
    if value is not None:
        if reuses:
            raise fault("bad-argument", "a copy takes `pad_value` or `data_select`, and not both")
        ascend_set_copy_pad_value(value, type)
    elif not kernel.has_pad_value:
        raise fault("bad-argument", "`data_select` needs a `T.ascend_set_copy_pad_value` before it")
    padding = Scalar(current().floating.bitcast(cast(kernel.pad_bits, _integers_like(type)).value, type.ir), type)
    if spare := -length % (_BLOCK_BITS // type.ir.bits):
        starts, extents = (*target.starts[:-1], target.starts[-1] + length), (*target.extents[:-1], spare)
        with kernel.unprobed():
            copies.fill(Slice(target.buffer, starts, extents), padding)
    return replace(source, buffer=replace(source.buffer, safe_value=padding))


@checked("`T.dual_copy`")
def dual_copy(src: Any, dst: Any, *, unit_flag_ctrl: Any = None, l2_cache_ctrl: Any = 0) -> None:
    """Each vector core moves its half of a tile. The side in UB is half as long along one of the last two axes."""
    kernel = core("`T.dual_copy`")
    one, other = as_place(src, "the source of `T.dual_copy`"), as_place(dst, "the destination of `T.dual_copy`")
    if not (isinstance(one, Slice) and isinstance(other, Slice)):
        raise fault("shape-mismatch", "`T.dual_copy` finds the halves from both sides' extents", "slice each side")
    route = kernel.memory_of(one.buffer), kernel.memory_of(other.buffer)
    if route not in _DUAL_ROUTES:
        hint = f"it goes from {', '.join(' to '.join(pair) for pair in _DUAL_ROUTES)}"
        raise fault("bad-scope", f"`T.dual_copy` cannot go from {route[0]} to {route[1]}", hint)
    if one.dtype is not other.dtype and route != (UB, L1):
        hint = "convert inside `with T.SimdVF():`"
        raise fault("bad-type", f"`T.dual_copy` cannot convert {one.dtype} to {other.dtype}", hint)
    kernel.use_vector_cores(2, "`T.dual_copy`")
    half, full = (one, other) if route[0] == UB else (other, one)
    axis = _split_axis(half, full)
    starts, extents = list(full.starts), list(full.extents)
    starts[axis], extents[axis] = starts[axis] + of_index(kernel.sid) * half.extents[axis], half.extents[axis]
    mine = Slice(full.buffer, tuple(starts), tuple(extents))
    _move(kernel, *copies.paired(*((half, mine) if route[0] == UB else (mine, half)), "`T.dual_copy`"))


def _split_axis(half: Slice, full: Slice) -> int:
    """Counted from the end. Where the extents are known only at run time, the buffers' own shapes tell."""
    ranks = len(half.extents), len(full.extents)
    axes = (-1,) if ranks == (1, 1) else (-2, -1) if min(ranks) > 1 else ()
    for short, long in ((half.extents, full.extents), (half.buffer.shape, full.buffer.shape)):
        halved = [axis for axis in axes if copies.is_same_size(2 * short[axis], long[axis])]
        if len(halved) == 1:
            return halved[0]
        if all(isinstance(extent, int) for extent in (*short, *long)):
            break
    message = f"for `T.dual_copy`, {half} must be half of {full} along just one of the last two axes"
    raise fault("shape-mismatch", message)


@checked("`T.fill`")
def fill(buffer: Any, value: Any) -> None:
    with core("`T.fill`").transferring():
        copies.fill(buffer, value)


@checked("`T.clear`")
def clear(buffer: Any) -> None:
    fill(buffer, 0)
