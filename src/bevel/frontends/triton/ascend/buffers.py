"""The buffer language, `triton.extension.buffer.language`. Bevel places buffers itself, so a space is only checked."""

from __future__ import annotations

import enum
from typing import Any

import triton.language as tl

from bevel.frontends.triton.ascend import cores, tiles
from bevel.frontends.triton.ascend.calls import builtin, emit, expect, integers, plain, tile_type
from bevel.frontends.triton.ascend.records import Record

address_space = enum.Enum("address_space", "UB L1 L0A L0B L0C")


class buffer(Record):
    """A view of an allocation. Its fields are that and the offsets; its constants, the shape, strides and space."""

    shape = property(lambda self: tl.tuple([tl.constexpr(extent) for extent in self.constants[0]]))
    space = property(lambda self: self.constants[2])
    dtype = property(lambda self: self.fields[0].dtype)

    @builtin
    def subview(self, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> buffer:
        (whole, *starts), (shape, steps, space), sizes, strides = (
            self.fields,
            self.constants,
            plain(sizes),
            plain(strides),
        )
        expect(len(shape) == len(offsets) == len(sizes) == len(strides), "give one number for each axis of the buffer")
        expect(all(type(x) is int and x > 0 for x in sizes + strides), "sizes and strides must be positive constants")
        moves = (_semantic.mul(x, step, False) for x, step in zip(integers(_semantic, offsets), steps))
        starts = [_semantic.add(start, move, False) for start, move in zip(starts, moves)]
        return buffer([whole, *starts], (sizes, tuple(x * y for x, y in zip(steps, strides)), space))

    @builtin
    def to_tensor(self, writable: Any = True, target_shape: Any = None, _semantic: Any = None) -> Any:
        whole, *offsets = self.fields
        held = emit(_semantic, "read", [whole], whole.type)
        tile = tiles.extract_slice(held, offsets, self.constants[0], self.constants[1], _semantic=_semantic)
        if plain(target_shape) is None:
            return tile
        what, hint = "`to_tensor` with a `target_shape`", "keep the buffer in the tile's own shape: Bevel lays it out"
        return emit(_semantic, "refuse", [], tile_type(self.dtype, plain(target_shape)), what=what, hint=hint)

    def write(self, semantic: Any, tile: Any) -> None:
        whole, *offsets = self.fields
        held = emit(semantic, "read", [whole], whole.type)
        emit(
            semantic,
            "write",
            [whole, tiles.insert_slice(held, tile, offsets, self.constants[0], self.constants[1], _semantic=semantic)],
        )


@builtin
def alloc(
    etype: Any, shape: Any, _address_space: Any = None, is_mem_unique: Any = False, _semantic: Any = None
) -> buffer:
    extents, space = plain(shape), plain(_address_space)
    expect(extents and all(type(extent) is int for extent in extents), "a buffer's shape must be constants")
    if space not in (None, address_space["UB"]):
        emit(_semantic, "mark", result=tl.int32, text=cores.CUBE_BUFFER)
    whole = emit(_semantic, "alloc", result=tile_type(plain(etype), extents))
    return buffer([whole, *integers(_semantic, [0] * len(extents))], (extents, (1,) * len(extents), space))


@builtin
def to_buffer(tensor: Any, space: Any = None, bind_buffer: Any = None, _semantic: Any = None) -> buffer:
    target: buffer = plain(bind_buffer) or alloc(tensor.dtype, tensor.shape, space, _semantic=_semantic)
    target.write(_semantic, tensor)
    return target


@builtin
def to_tensor(memref: buffer, writable: Any = True, target_shape: Any = None, _semantic: Any = None) -> Any:
    return memref.to_tensor(writable, target_shape, _semantic=_semantic)


@builtin
def subview(src: buffer, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> buffer:
    return src.subview(offsets, sizes, strides, _semantic=_semantic)
