"""Accesses to a window of a strided tensor: the gathers and scatters, and block pointers where Triton has none."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from bevel.frontends.triton.ascend.calls import as_tuple, builtin, emit, expect, integers, plain, tile_type
from bevel.frontends.triton.ascend.records import Record


def _access(
    semantic: Any,
    base: Any,
    shape: Sequence[int],
    axes: Sequence[Any],
    checked: Sequence[int],
    indexed: tuple[int, Any, Any, Any] | None = None,
    *,
    value: Any = None,
    other: Any = None,
) -> Any:
    """`axes` has the strides, the starts and the ends. `indexed` has an axis, its indices, their origin and bound."""
    expect(base.dtype.is_ptr() and not base.type.is_block(), "the tensor must be given by one pointer")
    expect(all(len(numbers) == len(shape) for numbers in axes), f"give {len(shape)} numbers, one for each axis")
    element, is_bool = base.dtype.element_ty, base.dtype.element_ty.is_bool()
    stored = tl.int8 if is_bool else element
    args = [semantic.cast(base, tl.pointer_type(stored))]
    args += [x for axis in zip(*(integers(semantic, numbers, tl.int64) for numbers in axes)) for x in axis]
    if indexed:
        expect(0 <= indexed[0] < len(shape), f"a tile of the shape {shape} has no axis {indexed[0]}")
        expect(indexed[1].dtype.is_int(), "the indices must be integers")
        args += [semantic.cast(indexed[1], tl.int64), *integers(semantic, indexed[2:], tl.int64)]
    given = (float(x) if type(x) is int and stored.is_floating() else x for x in (value, other) if x is not None)
    args += [semantic.cast(semantic.to_tensor(x), stored) for x in given]  # no cast goes from an integer to a float8
    facts = {"shape": shape, "axis": indexed and indexed[0], "checked": list(checked)}
    if value is not None:
        return emit(semantic, "indexed", args, use="store", **facts)
    return semantic.cast(emit(semantic, "indexed", args, tile_type(stored, shape), use="load", **facts), element)


def _start(starts: Any, axis: int) -> Any:
    expect(0 <= axis < len(as_tuple(starts)), f"`start_offset` has no number for the axis {axis}")
    return as_tuple(starts)[axis]


def _along(semantic: Any, index: Any, axis: int, shape: Sequence[int]) -> Any:
    expect(0 <= axis < len(shape) and index.type.numel == shape[axis], "give one index for each position of that axis")
    return semantic.reshape(index, [extent if k == axis else 1 for k, extent in enumerate(shape)], False)


@builtin
def gather_out_to_ub(
    src: Any,
    index: Any,
    index_boundary: Any,
    dim: Any,
    src_stride: Any,
    end_offset: Any,
    start_offset: Any,
    other: Any = None,
    _semantic: Any = None,
) -> Any:
    shape, axis, fill = plain(index.shape), plain(dim), 0 if plain(other) is None else plain(other)
    axes, indexed = (src_stride, start_offset, end_offset), (axis, index, _start(start_offset, axis), index_boundary)
    return _access(_semantic, src, shape, axes, range(len(shape)), indexed, other=fill)


@builtin
def scatter_ub_to_out(
    ptr: Any,
    value: Any,
    index: Any,
    index_boundary: Any,
    dim: Any,
    dst_stride: Any,
    end_offset: Any,
    start_offset: Any,
    _semantic: Any = None,
) -> None:
    shape, axis = plain(index.shape), plain(dim)
    axes, indexed = (dst_stride, start_offset, end_offset), (axis, index, _start(start_offset, axis), index_boundary)
    _access(_semantic, ptr, shape, axes, range(len(shape)), indexed, value=plain(value))


@builtin
def index_put(
    ptr: Any,
    index: Any,
    value: Any,
    dim: Any,
    index_boundary: Any,
    end_offset: Any,
    start_offset: Any,
    dst_stride: Any,
    _semantic: Any = None,
) -> None:
    shape, axis = plain(value.shape), plain(dim)
    indexed = axis, _along(_semantic, index, axis, shape), 0, index_boundary
    _access(_semantic, ptr, shape, (dst_stride, start_offset, end_offset), range(len(shape)), indexed, value=value)


@builtin
def index_select_simd(
    src: Any, dim: Any, index: Any, src_shape: Any, src_offset: Any, read_shape: Any, _semantic: Any = None
) -> Any:
    axis, extents = plain(dim), integers(_semantic, src_shape, tl.int64)
    shape = [index.type.numel if k == axis else size for k, size in enumerate(plain(read_shape))]
    expect(all(type(size) is int and size > 0 for size in shape), "the sizes to read must be positive constants")
    multiply = functools.partial(_semantic.mul, sanitize_overflow=False)
    strides = [functools.reduce(multiply, extents[k + 1 :], _semantic.to_tensor(1)) for k in range(len(extents))]
    indexed = axis, _along(_semantic, index, axis, shape), 0, extents[axis]
    checked = [k for k in range(len(shape)) if k != axis]
    return _access(_semantic, src, shape, (strides, src_offset, extents), checked, indexed)


class BlockPointer(Record):
    """Its fields are the base, then the strides, the offsets and the extents. Its constants are the block's shape."""

    @property
    def dtype(self) -> Any:
        return self.fields[0].dtype

    @property
    def axes(self) -> list[list[Any]]:
        rank = len(self.constants)
        return [self.fields[first : first + rank] for first in range(1, 1 + 3 * rank, rank)]

    @builtin
    def advance(self, offsets: Any, _semantic: Any = None) -> BlockPointer:
        (strides, starts, extents), steps = self.axes, integers(_semantic, offsets, tl.int64)
        expect(len(steps) == len(starts), f"give {len(starts)} offsets, one for each axis")
        moved = [_semantic.add(start, step, False) for start, step in zip(starts, steps)]
        return BlockPointer([self.fields[0], *strides, *moved, *extents], self.constants)

    @builtin
    def load(
        self, boundary_check: Any = (), padding_option: Any = "", _semantic: Any = None, **cache_hints: object
    ) -> Any:
        padding = {"": 0, None: 0, "zero": 0, "nan": math.nan}.get(plain(padding_option))
        expect(
            padding == 0 or (padding and self.dtype.element_ty.is_floating()), "pad with `zero`, or floats with `nan`"
        )
        return _access(
            _semantic, self.fields[0], self.constants, self.axes, self._checked(boundary_check), other=padding
        )

    @builtin
    def store(self, value: Any, boundary_check: Any = (), _semantic: Any = None, **cache_hints: object) -> None:
        value = _semantic.broadcast_impl_shape(_semantic.to_tensor(value), list(self.constants))
        _access(_semantic, self.fields[0], self.constants, self.axes, self._checked(boundary_check), value=value)

    def _checked(self, axes: Any) -> Sequence[int]:
        checked = () if plain(axes) is None else as_tuple(axes)
        expect(set(checked) <= set(range(len(self.constants))), "`boundary_check` names an axis that the block lacks")
        return checked


@builtin
def make_block_ptr(
    base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any, _semantic: Any = None
) -> BlockPointer:
    lists = list(map(as_tuple, (strides, offsets, shape, block_shape, order)))
    expect(len(set(map(len, lists))) == 1, "the shape, strides, offsets, block and order must be of one length")
    expect(all(type(extent) is int for extent in lists[3]), "the block's shape must be constants")
    return BlockPointer([base, *(x for each in lists[:3] for x in integers(_semantic, each, tl.int64))], lists[3])


@builtin
def advance(base: BlockPointer, offsets: Any, _semantic: Any = None) -> BlockPointer:
    return base.advance(offsets, _semantic=_semantic)
