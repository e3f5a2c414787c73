"""Addresses in UB, and the lanes that lie at offsets from one. They may be of another width than their storage's."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from bevel.frontends.tile.ascend.cores import UB, core
from bevel.frontends.tile.ascend.lowering.tables import Tables
from bevel.frontends.tile.ascend.simd import lanes
from bevel.frontends.tile.ascend.simd.lanes import count, log2
from bevel.frontends.tile.ascend.tilings import BLOCK_BYTES, Tiling, tiling_of
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import Buffer, Element, as_slice
from bevel.frontends.tile.values.registers import LOAD_LANES, STORE_LANES, iota
from bevel.frontends.tile.values.scalars import Number, Scalar, cast, of_index
from bevel.frontends.tile.values.tracing import current, fault
from bevel.ir.expr import Expr
from bevel.ir.nodes import const
from bevel.ir.types import I32, INT_OF_WIDTH, DType


class PointerType(scalars.dtype):
    """A pointer's value counts elements from the start of its buffer."""

    buffer: Buffer
    element: scalars.dtype
    is_opaque = True


def _rescaled(offset: Expr, size: int, to: int) -> Expr:
    return offset * (size // to) if size >= to else offset >> log2(to // size)


@dataclasses.dataclass
class Pointer:
    buffer: Buffer
    element: scalars.dtype
    offset: Expr

    @classmethod
    def to(cls, place: Any, what: str) -> Pointer:
        """An element, the corner of a slice or of a buffer, or a pointer."""
        kernel, f = core(what), current().floating
        if isinstance(place, Number) and isinstance(type := place.dtype, PointerType):
            return cls(type.buffer, type.element, Expr(f, place.read().value))
        window = as_slice(place, f"the address of {what}")
        if (buffer := window.buffer).dtype.is_opaque or buffer.space != "shared" or kernel.memory_of(buffer) != UB:
            hint = "copy it to a `T.alloc_shared` buffer"
            raise fault("bad-scope", f"{what} reaches only UB, and {buffer} is not there", hint)
        if buffer.dtype is scalars.BOOL:
            raise fault("bad-type", f"{what} cannot reach {buffer}", "keep flags in a buffer of uint8")
        kernel.addressed.add(buffer.storage)
        terms = (Expr(f, x.value).to(I32) * int(step) for x, step in zip(window.starts, buffer.strides))
        pointer = cls(buffer, buffer.dtype, sum(terms, Expr(f, const(0))))
        if tiling := pointer.tiling:
            pointer.offset = tiling.address_of(pointer.offset)
        return pointer

    @property
    def tiling(self) -> Tiling | None:
        found = core("`T.simd`").layouts.get(self.buffer.storage)
        return found and tiling_of(*found)

    def as_value(self) -> Scalar:
        types, key = core("a pointer").pointer_types, (self.buffer, self.element)
        if key not in types:
            made = types[key] = str.__new__(PointerType, f"a pointer to {self.element}")
            made.ir, made.is_unsigned, made.buffer, made.element = I32, False, self.buffer, self.element
        return Scalar(self.offset.value, types[key])

    def moved(self, elements: Any) -> Pointer:
        step = elements if isinstance(elements, Expr) else Expr(self.offset.b, cast(elements, "int32").value)
        return Pointer(self.buffer, self.element, self.offset + step)

    def retyped(self, element: scalars.dtype) -> Pointer:
        return Pointer(self.buffer, element, _rescaled(self.offset, self.element.bytes, element.bytes))

    def check_alignment(self, what: str, alignment: int = BLOCK_BYTES) -> None:
        terms = {x: k * self.element.bytes for x, k in current().bounds.polynomials[self.offset.value].items()}
        if (rest := terms.pop((), 0) % alignment) and not any(k % alignment for k in terms.values()):
            message = f"{what} needs an address that is a multiple of {alignment} bytes, but this is {rest} past one"
            raise fault("misaligned", message)

    def _first(self, size: int) -> Expr:
        return _rescaled(self.offset, self.element.bytes, size)

    def _places(self, first: Expr, steps: Expr, enabled: Expr | None = None) -> tuple[Expr, Expr]:
        """Indices into the storage, and which are inside it. A load may run past the end, as its dead lanes do."""
        total, tables, at = self.buffer.storage.type.elements, Tables(), first + steps
        known, (lo, hi) = tables[steps.value], current().bounds[first.value]
        used = None if enabled is None else tables[enabled.value]
        if known is not None and (enabled is None or (used is not None and used.any())):
            known = known if used is None else known[np.broadcast_to(used, known.shape)]
            flat = dataclasses.replace(self.buffer, shape=(total,), strides=(1,))
            farthest = first + int(known.min() if used is None else known.max())
            Element(flat, (of_index(farthest.value),)).probe(writes=used is not None)
        is_inside = known is not None and lo + known.min() >= 0 and hi + known.max() < total
        inside = at.eq(at) if is_inside else at.below(total)
        at = inside.choose(at, 0) if enabled is None else at
        return (tiling.element_at(at) if (tiling := self.tiling) else at), inside

    def _load_words(self, first: Expr, steps: Expr) -> Expr:
        index, _ = self._places(first, steps)
        return Expr(first.b, core("`T.simd`").emit(LOAD_LANES, [self.buffer.storage, index.value])[0])

    def _store_words(self, first: Expr, steps: Expr, words: Expr, enabled: Expr) -> None:
        (index, inside), storage = self._places(first, steps, enabled), self.buffer.storage
        operands = index, words.view(storage.dtype), enabled & inside
        core("`T.simd`").emit(STORE_LANES, [storage, *(x.value for x in operands)])

    def load(self, steps: Expr, dtype: DType) -> Expr:
        """The elements of this type that lie so many further on."""
        word = self.buffer.storage.dtype.size
        if dtype.size >= word:
            pieces = _pieces(steps, dtype.size // word)
            return lanes.viewed(self._load_words(self._first(word), pieces), dtype)
        ratio, at = word // dtype.size, self._first(dtype.size) + steps
        words = self._load_words(at.like(0), at >> log2(ratio)).bits
        return (words >> ((at & ratio - 1) * dtype.bits).to(words.dtype)).to(INT_OF_WIDTH[dtype.bits]).view(dtype)

    def store(self, steps: Expr, values: Expr, enabled: Expr) -> None:
        """Values that are narrower than the storage's must come in aligned runs, or alone."""
        word, size = self.buffer.storage.dtype, values.dtype.size
        if size >= word.size:
            pieces, flags = _pieces(steps, size // word.size), lanes.repeated(enabled, size // word.size)
            return self._store_words(self._first(word.size), pieces, lanes.viewed(values, word), flags)
        ratio, whole = word.size // size, INT_OF_WIDTH[word.bits]
        own = enabled.choose(values.bits.like(-1), 0)
        if count(values) == 1:
            at = self._first(size) + steps
            shift = ((at & ratio - 1) * (8 * size)).to(whole)
            new, bits = (x.to(whole, unsigned=True) << shift for x in (values.bits, own))
            first, steps = lanes.lane(at, 0) >> log2(ratio), steps * 0
        else:
            new, bits = lanes.viewed(values, whole), lanes.viewed(own, whole)
            first, steps = self._first(word.size), lanes.every(steps, ratio) >> log2(ratio)
        if (known := Tables()[bits.value]) is None or not np.isin(known, (0, -1)).all():
            core("`T.simd`").partly_written.add(self.buffer.storage)
            new = new & bits | self._load_words(first, steps).bits & ~bits
        return self._store_words(first, steps, new, bits.ne(0))


def _pieces(steps: Expr, ratio: int) -> Expr:
    return steps if ratio == 1 else lanes.repeated(steps, ratio) * ratio + (iota(count(steps) * ratio) & ratio - 1)


def access_ptr(
    base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None, ignore_last_ndim: int = 0
) -> Scalar:
    """An address for `T.simd`. What it says of the accesses is a hint, since Bevel sees them."""
    if ignore_last_ndim:
        raise fault("unsupported-op", "Bevel's `T.access_ptr` has no `ignore_last_ndim`", "give those indices as 0")
    return Pointer.to(base, "`T.access_ptr`").moved(offset).as_value()


def make_ubuf_ptr(buf_access: Any, dtype: Any) -> Scalar:
    return Pointer.to(buf_access, "`T.simd.make_ubuf_ptr`").retyped(scalars.dtype(dtype)).as_value()
