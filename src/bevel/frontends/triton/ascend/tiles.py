"""Slices, flips, sorts and saturating casts."""

from __future__ import annotations

from typing import Any

import triton.language as tl

from bevel.frontends.triton.ascend.calls import as_tuple, builtin, emit, expect, integers, plain, tile_type


def _window(semantic: Any, whole: Any, offsets: Any, sizes: Any, strides: Any) -> tuple[list[Any], Any, Any]:
    expect(isinstance(whole, tl.tensor), "only a tile has slices and elements")
    extents, offsets, sizes, strides = map(as_tuple, (whole.shape, offsets, sizes, strides))
    expect(0 < len(extents) == len(offsets) == len(sizes) == len(strides), "give one number for each axis of the tile")
    expect(all(type(x) is int for x in sizes + strides), "the sizes and the strides of a slice must be constants")
    expect(min(sizes) > 0 <= min(strides), "a size must be positive, and a stride may not be negative")
    return integers(semantic, offsets), sizes, strides


@builtin
def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    offsets, sizes, strides = _window(_semantic, ful, offsets, sizes, strides)
    return emit(_semantic, "slice", [ful, *offsets], tile_type(ful.dtype, sizes), strides=strides)


@builtin
def insert_slice(ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    offsets, sizes, strides = _window(_semantic, ful, offsets, sizes, strides)
    sub = _semantic.to_tensor(sub)
    expect(plain(sub.shape) == sizes, f"the part has the shape {plain(sub.shape)}, and the sizes are {sizes}")
    expect(sub.dtype == ful.dtype, f"a part of {sub.dtype} cannot go into a tile of {ful.dtype}")
    expect(all(stride or size == 1 for size, stride in zip(sizes, strides)), "its elements would land on each other")
    return emit(_semantic, "insert", [ful, sub, *offsets], ful.type, strides=[stride or 1 for stride in strides])


@builtin
def get_element(src: Any, indice: Any, _semantic: Any = None) -> Any:
    ones = (1,) * len(as_tuple(indice))
    offsets, _, strides = _window(_semantic, src, indice, ones, ones)
    return emit(_semantic, "slice", [src, *offsets], src.dtype, strides=strides)


@builtin
def flip(ptr: Any, dim: Any = -1, _semantic: Any = None) -> Any:
    extents, axis = plain(ptr.shape), -1 if plain(dim) is None else plain(dim)
    expect(-len(extents) <= axis < len(extents), f"a tile of the shape {extents} has no axis {axis}")
    flipped = [k == axis % len(extents) for k in range(len(extents))]
    offsets = integers(_semantic, [(extent - 1) * is_flipped for extent, is_flipped in zip(extents, flipped)])
    return emit(_semantic, "slice", [ptr, *offsets], ptr.type, strides=[-1 if x else 1 for x in flipped])


@builtin
def sort(ptr: Any, dim: Any = -1, descending: Any = False, _semantic: Any = None) -> Any:
    expect(ptr.shape and plain(dim) in (None, -1, len(ptr.shape) - 1), "only the last axis of a tile can be sorted")
    is_unsigned = ptr.dtype.is_int_unsigned()
    return emit(_semantic, "sort", [ptr], ptr.type, descending=bool(plain(descending)), unsigned=is_unsigned)


@builtin
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: Any = None,
    bitcast: Any = False,
    overflow_mode: Any = None,
    _semantic: Any = None,
) -> Any:
    mode, x, to = plain(overflow_mode), _semantic.to_tensor(input), plain(dtype)
    expect(mode in (None, "trunc", "saturate"), f"`overflow_mode` is `trunc` or `saturate`, not `{mode}`")
    result = tl.cast(x, to, fp_downcast_rounding, bitcast, _semantic=_semantic)
    if mode != "saturate" or plain(bitcast) or not result.dtype.is_int() or result.dtype.is_bool():
        return result
    x = _semantic.cast(x, tl.float32) if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32 else x
    low, high = result.dtype.get_int_min_value(), result.dtype.get_int_max_value()
    for limit, is_past, is_reached in (
        (low, _semantic.less_equal, x.dtype.is_floating() or x.dtype.get_int_min_value() < low),
        (high, _semantic.greater_equal, x.dtype.is_floating() or x.dtype.get_int_max_value() > high),
    ):
        if is_reached:
            bound, held = (_semantic.full([], limit, kind) for kind in (x.dtype, result.dtype))
            result = _semantic.where(is_past(x, bound), held, result)
    return result
