"""Views and layouts of the buffers in UB. A view may have elements of another width than its storage's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bevel.frontends.tile.ascend.cores import SS, UB, Core, core
from bevel.frontends.tile.ascend.tilings import is_fractal, tiling_of
from bevel.frontends.tile.operations import declarations, layouts
from bevel.frontends.tile.operations.keywords import checked
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import GLOBAL, Buffer, Element, Slice, contiguous_strides, sizes, spelled_shape
from bevel.frontends.tile.values.scalars import Scalar
from bevel.frontends.tile.values.tracing import current, device, fault
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import Value, const
from bevel.ir.types import I32, INT_OF_WIDTH


def _place(at: Element) -> Expr:
    f = current().floating
    return sum((Expr(f, x.value).to(I32) * int(k) for x, k in zip(at.indices, at.buffer.strides)), Expr(f, const(0)))


class Regrouped(Buffer):
    """Each element is a part of a *word* of the storage, or several words. The low part comes first."""

    def _word(self, number: Expr) -> Expr:
        return Expr(number.b, device().emit(ops.GET, [self.storage, number.value], {"shape": ()})[0]).bits

    def _part(self, at: Element) -> tuple[Expr, Expr]:
        """The number of its word, and how far up it lies in that."""
        place, ratio = _place(at), self.storage.dtype.bits // self.dtype.bits
        shift = (place & ratio - 1) * self.dtype.bits
        return place >> ratio.bit_length() - 1, shift.to(INT_OF_WIDTH[self.storage.dtype.bits])

    def get(self, at: Element) -> Value:
        own, bits = INT_OF_WIDTH[self.dtype.bits], self.storage.dtype.bits

        def read() -> list[Value]:
            if ratio := own.bits // bits:
                words = (self._word(_place(at) * ratio + k).to(own, True) << k * bits for k in range(ratio))
                return [functools.reduce(operator.or_, words).view(self.dtype.ir).value]
            number, shift = self._part(at)
            return [(self._word(number) >> shift).to(own).view(self.dtype.ir).value]

        return at.guarded(read, self.dtype.ir)[0]

    def put(self, at: Element, new: Scalar) -> None:
        kernel, word = core("a view"), self.storage.dtype
        value, whole = Expr(current().floating, new.value).bits, INT_OF_WIDTH[word.bits]

        def write_words() -> tuple[()]:
            for k in range(ratio := self.dtype.bits // word.bits):
                piece, number = (value >> k * word.bits).to(whole).view(word), _place(at) * ratio + k
                kernel.emit(ops.PUT, [self.storage, piece.value, number.value])
            return ()

        def write_part() -> tuple[()]:
            number, shift = self._part(at)
            others = ~(shift.like((1 << self.dtype.bits) - 1) << shift)
            merged = self._word(number) & others | value.to(whole, True) << shift
            kernel.emit(ops.PUT, [self.storage, merged.view(word).value, number.value])
            return ()

        if self.dtype.bits < word.bits:
            if kernel.parallel_depth:
                message = f"{self} is a view of wider elements, which two iterations of a loop or a copy might share"
                raise fault(
                    "unsupported-op", message, "allocate the buffer with the narrower type, and view it as the wider"
                )
            kernel.partly_written.add(self.storage)
        at.guarded(write_part if self.dtype.bits < word.bits else write_words)


class AsLaidOut(Buffer):
    """A buffer with a fractal layout, as DMA sees it: its elements in the order of their addresses."""

    @property
    def is_view(self) -> bool:
        return True

    def _element(self, at: Element) -> Value:
        tiling = tiling_of(*core("a copy").layouts[self.storage])
        assert tiling is not None
        return tiling.element_at(_place(at)).value

    def get(self, at: Element) -> Value:
        return device().emit(ops.GET, [self.storage, self._element(at)], {"shape": ()})[0]

    def put(self, at: Element, new: Scalar) -> None:
        device().emit(ops.PUT, [self.storage, new.value, self._element(at)])


def for_dma(kernel: Core, window: Slice) -> Slice:
    """A copy to or from a tensor moves bytes, and converts no layout."""
    buffer = window.buffer
    if not is_fractal(kernel.layouts.get(buffer.storage, (None, None))[1]):
        return window
    if not window.is_whole_buffer:
        message = f"{buffer} has a fractal layout, so Bevel copies only the whole of it to or from a tensor"
        raise fault("unsupported-op", message, "copy the part by way of a buffer that has no layout")
    return replace(window, buffer=AsLaidOut(**vars(buffer)))


@checked("`T.view`")
def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Buffer:
    """As the common `T.view`. In UB the width of the elements may change too."""
    kernel = current().device
    if not isinstance(kernel, Core) or not isinstance(src, Buffer) or src.space == GLOBAL or strides is not None:
        return declarations.view(src, shape, dtype, strides)
    type, extents = scalars.dtype(src.dtype if dtype is None else dtype), src.shape if shape is None else sizes(shape)
    if {type.ir.bits, src.dtype.ir.bits} == {src.storage.dtype.bits} or src.space != "shared":
        return declarations.view(src, shape, dtype)
    if scalars.BOOL in (type, src.dtype) or kernel.memory_of(src) not in (UB, SS):
        raise fault(
            "unsupported-op", f"{src} has no view of {type}", "only a buffer of numbers in UB changes its width"
        )
    if shape is None:
        extents = (*extents[:-1], extents[-1] * src.dtype.bits // type.bits)
    if math.prod(extents) * type.bits != math.prod(src.shape) * src.dtype.bits:
        raise fault("shape-mismatch", f"{src} is not as large as {type}{spelled_shape(extents)}")
    kernel.note_view(src.storage)
    kind = Buffer if type.bits == src.storage.dtype.bits else Regrouped
    return kind(src.storage, extents, type, contiguous_strides(extents), src.space)


@checked("`T.reshape`")
def reshape(src: Any, shape: Any) -> Buffer:
    return view(src, shape)


@checked("`T.annotate_layout`")
def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """As the common one. The layout of a buffer in UB says what lies at each address of `T.simd`."""
    layouts.annotate_layout(layout_map)
    for buffer, layout in layout_map.items():
        if buffer.space == "shared" and (kernel := core("`T.annotate_layout`")).memory_of(buffer) == UB:
            if buffer.storage in kernel.addressed:
                raise fault("unsupported-op", f"the layout of `{buffer.name}` comes after its first use", "move it up")
            kernel.layouts[buffer.storage] = buffer, layout
            kernel.refuse_two_orders(buffer.storage)
