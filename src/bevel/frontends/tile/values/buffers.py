"""Tensors and on-chip buffers, their elements and their slices. Every access that may leave its buffer is guarded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.frontends.tile.values.bounds import Axis
from bevel.frontends.tile.values.scalars import Number, Scalar, cast, dtype, index, of_index, plain
from bevel.frontends.tile.values.tracing import current, device, fault, temporarily
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Const, Value, const
from bevel.ir.types import I8, I64, DType

Size = int | Scalar
GLOBAL, PER_THREAD = "global", "local"


def sizes(shape: Any) -> tuple[Size, ...]:
    return tuple(plain(of_index(index(size))) for size in (shape if isinstance(shape, tuple | list) else [shape]))


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    wide = [size if isinstance(size, int) else cast(size, "int64") for size in shape]
    return tuple(math.prod(wide[axis + 1 :]) for axis in range(len(shape)))


def is_unit(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def spelled_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(repr, shape))}]"


@dataclass(eq=False, repr=False)
class Buffer:
    """`storage` is a tensor's pointer, or an IR buffer. A view shares it under another shape or dtype."""

    storage: Value
    shape: tuple[Size, ...]
    dtype: dtype
    strides: tuple[Size, ...]
    space: str = GLOBAL
    safe_value: Any = 0  # what a read past the edge gives
    combine: str | None = None  # of a reducer
    is_grown: bool = False  # whether its storage was made larger than its shape; see `Element._grow`

    @property
    def limits(self) -> tuple[Size, ...]:
        """What the indices of an element must stay below."""
        return self.storage.shape if self.is_grown else self.shape

    def scope(self) -> str:
        return self.space

    @property
    def data(self) -> Buffer:
        return self

    @property
    def name(self) -> str:
        return self.storage.name or "buffer"

    @property
    def root(self) -> Value:
        """The storage, before any view gave it another dtype."""
        storage = self.storage
        while cast_op := storage.defined_by(ops.BITCAST):
            storage = cast_op.args[0]
        return storage

    @property
    def is_view(self) -> bool:
        return self.space != GLOBAL and (self.storage.shape != self.shape or self.storage.dtype is not self.dtype.ir)

    def __repr__(self) -> str:
        return f"`{self.name}`: {self.dtype}{spelled_shape(self.shape)}"

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        raise fault("unsupported-syntax", f"Python cannot iterate over {self}", "loop over its indices with `T.serial`")

    def __getitem__(self, key: Any) -> Any:
        items = list(key) if isinstance(key, tuple | list) else [key]
        if any(item is Ellipsis for item in items):
            gap = next(place for place, item in enumerate(items) if item is Ellipsis)
            items[gap : gap + 1] = [slice(None)] * (len(self.shape) - len(items) + 1)
        if len(items) != len(self.shape):
            raise fault(
                "bad-index", f"{self} needs {len(self.shape)} indices, not {len(items)}", "use `:` for a whole axis"
            )
        starts, extents = list[Scalar](), list[Size]()
        for item, size in zip(items, self.shape):
            if not isinstance(item, slice):
                starts.append(_from_the_end(item, size))
                extents.append(1)
                continue
            if item.step is not None and not is_unit(plain(item.step)):
                raise fault("bad-index", "a slice cannot have a step", "index its elements in a `T.Parallel` loop")
            starts.append(_from_the_end(0 if item.start is None else item.start, size))
            stop = _from_the_end(size if item.stop is None else item.stop, size)
            length = current().bounds.difference(stop.value, starts[-1].value)
            extents.append(_distance(starts[-1], stop) if length is None else max(length, 0))
        if any(isinstance(item, slice) for item in items):
            return Slice(self, tuple(starts), tuple(extents))
        return Element(self, tuple(starts))

    def __setitem__(self, key: Any, value: Any) -> None:
        assign(self[key], value)

    def get(self, at: Element) -> Value:
        """Of an on-chip buffer. A subclass keeps its elements in its storage in some other way."""
        held = at.guarded(
            lambda: device().emit(ops.GET, [self.storage, *at.subscripts], {"shape": ()}), self.storage.dtype
        )
        return current().floating.bitcast(held[0], self.dtype.ir)

    def put(self, at: Element, new: Scalar) -> None:
        held = current().floating.bitcast(new.value, self.storage.dtype)
        at.guarded(lambda: device().emit(ops.PUT, [self.storage, held, *at.subscripts]))


@functools.singledispatch
def assign(place: Any, value: Any) -> None:
    """`buffer[key] = value`. For a slice that is a copy or a fill, which `operations.copies` registers."""
    place.write(value)


def value_of(declared: Buffer | Scalar) -> Value:
    return declared.storage if isinstance(declared, Buffer) else declared.value


def _from_the_end(position: Any, size: Size) -> Scalar:
    """Only an index that is negative whatever the sizes counts from the end. Any other one is past the edge."""
    read = of_index(index(position))
    return read + size if current().bounds.is_always_negative(read.value) else read


def _distance(start: Scalar, stop: Scalar) -> Scalar:
    """Of `a : a + n` it is `n`, whose bounds may be known."""
    terms = op.args if (op := stop.value.defined_by(ops.ADD)) else ()
    return of_index(terms[terms[0] is start.value]) if start.value in terms else stop - start


def range_tests(first: Scalar, size: Size, count: int = 1) -> tuple[bool, bool]:
    """Whether `count` indices from `first` on may fall below 0, and whether they may reach `size`."""
    bounds = current().bounds
    return bounds[first.value].lo < 0, not bounds.is_below((first + (count - 1)).value, index(size))


def guards_of(indices: Sequence[Scalar], shape: Sequence[Size]) -> list[Value]:
    guards = []
    for position, size in zip(indices, shape):
        may_underflow, may_overflow = range_tests(position, size)
        guards += [(position >= 0).value] * may_underflow + [(position < size).value] * may_overflow
    return guards


class Element(Number):
    """One element: a number to an operator, and a place to `T.copy` or an atomic."""

    def __init__(self, buffer: Buffer, indices: tuple[Scalar, ...]) -> None:
        self.buffer, self.indices, self.dtype = buffer, indices, buffer.dtype

    def __repr__(self) -> str:
        return f"an element of {self.buffer}"

    @property
    def guards(self) -> list[Value]:
        return guards_of(self.indices, self.buffer.limits)

    @property
    def offsets(self) -> list[Value]:
        """In elements, for each axis."""
        f, bounds = current().floating, current().bounds
        return [
            f(ops.MUL, bounds.widened(f, position.value), f.cast(index(stride), I64))
            for position, stride in zip(self.indices, self.buffer.strides)
        ]

    @property
    def address(self) -> Value:
        pointer, root = self.buffer.storage, self.buffer.root
        device(f"`{self.buffer.name}`").addressed.add(root)
        if layout := current().layouts.get(root):
            if layout[0] is not self.buffer:
                raise fault(
                    "unsupported-op", f"`{layout[0].name}` has a layout, so it cannot be reached through a view"
                )
            return current().floating(ops.ADDPTR, pointer, layout[1](self.indices).value)
        for offset in self.offsets:
            pointer = current().floating(ops.ADDPTR, pointer, offset)
        return pointer

    @property
    def subscripts(self) -> list[Value]:
        """The indices of an on-chip element, as `get` and `put` take them."""
        f, bounds = current().floating, current().bounds
        if self.buffer.storage.shape != self.buffer.limits:
            return [sum(map(of_index, self.offsets), of_index(const(0, I64))).value]
        narrow = 0 if device().widens_rows else len(self.indices) - 1
        return [
            x.value if x.value.op is None or axis < narrow else bounds.widened(f, x.value)
            for axis, x in enumerate(self.indices)
        ]

    def read(self) -> Scalar:
        kernel = device(f"reading `{self.buffer.name}`")
        key = (self.buffer, *(position.value for position in self.indices), *kernel.guards)
        if key not in kernel.reads:
            kernel.reads[key] = self._load() if self.buffer.space == GLOBAL else self.buffer.get(self)
        elif self.buffer.space != GLOBAL:
            self.probe(writes=False)
        return Scalar(kernel.reads[key], self.dtype, self)

    def _load(self) -> Value:
        kernel, fill = device(), cast(self.buffer.safe_value, self.dtype).value
        return kernel.emit(ops.LOAD, [self.address], {"shape": ()}, mask=self.guards + kernel.guards, fill=[fill])[0]

    def probe(self, writes: bool) -> None:
        """Record where this on-chip access would be out of bounds. See `probes`."""
        kernel, f, shape = device(), current().floating, self.buffer.limits
        for number, (position, size) in enumerate(zip(self.indices, shape)):
            if kernel.is_probing and (guards := guards_of([position], [size])):
                axis = Axis(self.buffer.name, number if len(shape) > 1 else None, int(size))
                axis = kernel.axes.setdefault((axis.name, size), axis)
                address = kernel[f(ops.ADDPTR, axis, f.cast(position.value, I64))]
                mask = [kernel[x] for x in (f.negate(f.all(guards)), *kernel.guards, *kernel.wanted)]
                if writes:
                    kernel.b.emit(ops.STORE, [address, const(0, I8)], {"shape": ()}, {"mask": mask})
                else:
                    kernel.b.emit(ops.LOAD, [address], {"shape": (), "volatile": True}, {"mask": mask})

    def guarded(self, access: Callable[[], Sequence[Value]], gives: DType | None = None) -> Sequence[Value]:
        """Runs a read that `gives` a value of some type, or a write, if the element is inside its buffer."""
        if not (guards := self.guards):
            return access()
        self.probe(writes=gives is None)
        nothing = [] if gives is None else [const(0, gives)]
        results: Sequence[Value] = device().branch(current().floating.all(guards), access, lambda: nothing)
        return results

    def write(self, value: Any) -> None:
        kernel, buffer = device(f"writing `{self.buffer.name}`"), self.buffer
        new = cast(value, self.dtype)
        if buffer.storage in kernel.unused_fragments:
            self._grow()
        if buffer.space == GLOBAL:
            kernel.emit(ops.STORE, [self.address, new.value], {"shape": ()}, mask=self.guards)
        elif buffer.combine and (contribution := self._contribution(new.value, buffer.combine)):
            self.update(buffer.combine, Scalar(contribution, self.dtype))
        else:
            buffer.put(self, new)

    def _grow(self) -> None:
        """TileLang sizes a fragment by the `T.Parallel` loop that first writes it, and its examples rely on that."""
        kernel, buffer, old = device(), self.buffer, self.buffer.storage
        extents = kernel.parallel_extents if kernel.b.depth == kernel.parallel_scope else {}
        shape = tuple(max(size, extents.get(at.value, 0)) for at, size in zip(self.indices, old.shape))
        if shape != old.shape and old.op and not buffer.is_view:
            with kernel.unused_fragments.pop(old).building():
                (buffer.storage,) = kernel.emit(ops.ALLOC, (), {**old.op.attrs, "shape": shape})
            buffer.storage.name, buffer.is_grown = old.name, True

    def _contribution(self, new: Value, combine: str) -> Value | None:
        """The `x` of `reducer[i] = reducer[i] + x`, which many iterations may do to one element."""
        old, kind = device().reads.get((self.buffer, *(x.value for x in self.indices))), ops.COMBINERS[combine]
        above: dict[Value, tuple[Value, Value]] = {}  # for each part of the sum: what it goes into, and with what
        pending = [new]
        while pending and old not in above:
            if step := (whole := pending.pop()).defined_by(kind):
                for mine, other in (step.args[::-1], step.args):
                    if mine not in above:
                        above[mine] = whole, other
                        pending.append(mine)
        if old is None or old not in above:
            return None
        whole, total = above[old]
        while whole is not new:
            whole, other = above[whole]
            total = current().floating(kind, total, other)
        return total

    def update(self, combine: str, value: Any = None, order: str = "relaxed") -> Scalar:
        """Combine a value into the element atomically, and return the old value."""
        kernel, buffer = device("an atomic"), self.buffer
        values = [] if value is None else [cast(value, self.dtype).value]
        if buffer.space != GLOBAL:
            self.probe(writes=True)
        guards = kernel.guards + kernel.wanted
        with temporarily(kernel, guards=[]):
            if buffer.space == GLOBAL:
                attrs = given(shape=(), combine=combine, order=order)
                return Scalar(
                    kernel.emit(ops.ATOMIC, [self.address, *values], attrs, mask=self.guards + guards)[0], self.dtype
                )
            if buffer.storage.dtype is not self.dtype.ir:
                raise fault(
                    "unsupported-op", "an atomic cannot go through a view of another dtype", "use the buffer itself"
                )
            args = [buffer.storage, *values, *self.subscripts]
            (old,) = kernel.branch(
                current().floating.all(self.guards + guards),
                lambda: kernel.emit(ops.FETCH_UPDATE, args, {"combine": combine}),
                lambda: [const(0, self.dtype.ir)],
            )
            return Scalar(old, self.dtype)


class Variable(Element):
    """What `T.alloc_var` gives, or a macro's `T.Ref` argument. Assigning to its name writes it."""

    is_named = False
    is_item = False  # whether a container held it before any name did

    def __getitem__(self, key: Any) -> Element:
        if not (isinstance(zero := index(key), Const) and zero.number == 0):
            raise fault("bad-index", "a variable has the one element 0", "use `T.alloc_local` for several")
        return Element(self.buffer, self.indices)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].write(value)


@dataclass(frozen=True, eq=False, repr=False)
class Slice:
    buffer: Buffer
    starts: tuple[Scalar, ...]
    extents: tuple[Size, ...]

    @property
    def axes(self) -> list[int]:
        """The axes along which it has more than one element."""
        return [axis for axis, extent in enumerate(self.extents) if not is_unit(extent)]

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.extents[axis] for axis in self.axes)

    @property
    def dtype(self) -> dtype:
        return self.buffer.dtype

    @property
    def is_whole_buffer(self) -> bool:
        """Whether an op on whole IR buffers can take it as it is."""
        if self.buffer.space == GLOBAL or self.buffer.is_view or any(start.known != 0 for start in self.starts):
            return False
        return all(isinstance(mine, int) and mine == whole for mine, whole in zip(self.extents, self.buffer.shape))

    def at(self, indices: Sequence[Any]) -> Element:
        """The element at these indices along the axes that it walks."""
        steps = dict(zip(self.axes, indices))
        return Element(self.buffer, tuple(start + steps.get(axis, 0) for axis, start in enumerate(self.starts)))

    def __getitem__(self, key: Any) -> Element:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) == len(self.extents):
            return Element(self.buffer, tuple(start + step for start, step in zip(self.starts, indices)))
        if len(indices) != len(self.axes):
            raise fault("bad-index", f"{self} needs {len(self.axes)} indices, not {len(indices)}")
        return self.at(indices)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].write(value)

    def __repr__(self) -> str:
        return f"`{self.buffer.name}`: {self.dtype}{spelled_shape(self.shape)}"


def as_place(x: Any, role: str) -> Element | Slice:
    if isinstance(x, Buffer):
        return Slice(x, tuple(of_index(const(0)) for _ in x.shape), x.shape)
    place = x.origin if isinstance(x, Scalar) else x
    if not isinstance(place, Element | Slice):
        raise fault("not-a-buffer", f"{role} must be a buffer, a slice or an element, not {x!r}")
    return place


def as_slice(x: Any, role: str, like: Slice | None = None) -> Slice:
    """An element is the corner of a block with the extents of `like`, which lie along its last axes."""
    place = as_place(x, role)
    if isinstance(place, Slice):
        return place
    rank = len(place.indices)
    extents = () if like is None else like.extents if len(like.extents) <= rank else like.shape
    if len(extents) > rank:
        raise fault("shape-mismatch", f"{place.buffer} has too few axes to hold {like}")
    return Slice(place.buffer, place.indices, (1,) * (rank - len(extents)) + extents)
