"""Declaring sizes, tensors, buffers and views."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from bevel.frontends.tile.operations.keywords import HINTS, check_names, checked
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.bounds import Parameter
from bevel.frontends.tile.values.buffers import (
    GLOBAL,
    PER_THREAD,
    Buffer,
    Element,
    Size,
    Variable,
    contiguous_strides,
    sizes,
    spelled_shape,
)
from bevel.frontends.tile.values.registers import RegisterFile
from bevel.frontends.tile.values.scalars import Scalar, constant, index, scalar, symbol
from bevel.frontends.tile.values.tracing import Outside, current, device, fault, require_trace
from bevel.ir import ops
from bevel.ir.types import pointer_to

_SPACES = {
    "shared": "shared",
    "shared.dyn": "shared",
    "local.fragment": "fragment",
    "local": PER_THREAD,
    "local.var": PER_THREAD,
}
_REDUCERS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}


def _one_or_many(names: str, make: Any) -> Any:
    made = tuple(map(make, names.replace(",", " ").split()))
    return made[0] if len(made) == 1 and "," not in names else made


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """Sizes that each call reads off its tensors. A new size needs no new compile."""
    return _one_or_many(name, lambda one: symbol(one, scalars.dtype(dtype)))


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read off the tensors and compiled in. Only for the eager style."""
    trace = require_trace("`T.const`")

    def one(name: str) -> Any:
        if trace.constants is None:
            # It becomes a Python integer, so its dtype sets it no limit.
            return Scalar(trace.const_symbols.setdefault(name, Parameter(scalars.INT64.ir, name, True)), scalars.INT64)
        if name not in trace.constants:
            hint = f"use it as an extent or a stride of an argument, or pass `{name}=...` to `.compile()`"
            raise fault("unbound-size", f"nothing gives a value to `T.const({name!r})`", hint)
        trace.const_symbols[name] = constant(trace.constants[name], scalars.INT64).value
        return trace.constants[name]

    return _one_or_many(name, one)


@dataclass(frozen=True, eq=False)
class TensorType:
    shape: tuple[Size, ...]
    dtype: scalars.dtype
    strides: tuple[Size, ...]

    def named(self, name: str | None) -> Buffer:
        return Buffer(Parameter(pointer_to(self.dtype.ir), name), self.shape, self.dtype, self.strides)


def _tensor_type(shape: Any, dtype: Any, strides: Any) -> TensorType:
    extents = sizes(shape)
    steps = contiguous_strides(extents) if strides is None else sizes(strides)
    if len(steps) != len(extents) or any(isinstance(extent, int) and extent < 0 for extent in extents):
        raise fault(
            "bad-shape", f"no tensor has the shape {spelled_shape(extents)} and the strides {spelled_shape(steps)}"
        )
    return TensorType(extents, scalars.dtype("int64" if is_ptr(dtype) else dtype), steps)


class _Tensor:
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`: the annotation of a contiguous tensor."""

    @checked("`T.Tensor`", HINTS["Tensor"])
    def __call__(
        self, shape: Any, dtype: Any = "float32", data: Any = None, strides: Any = None, scope: Any = None
    ) -> Any:
        declared = _tensor_type(shape, dtype, strides)
        return declared if data is None else make_tensor(data, declared.shape, dtype, strides)

    def __getitem__(self, key: Any) -> Any:
        is_bare_shape = not isinstance(key, tuple) or all(isinstance(item, int | Scalar) for item in key)
        return self(key) if is_bare_shape else self(*key)

    def from_ptr(self, pointer_var: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
        return make_tensor(pointer_var, shape, dtype, strides)


class _StridedTensor(_Tensor):
    """`T.StridedTensor(shape, strides, dtype)`."""

    @checked("`T.StridedTensor`")
    def __call__(self, shape: Any, strides: Any, dtype: Any = "float32", scope: Any = None, *, data: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(shape, dtype, data, strides)


Tensor, StridedTensor = _Tensor(), _StridedTensor()


def ptr(dtype: Any = None, storage_scope: str = GLOBAL) -> Scalar:
    """The annotation of an argument that is only an address. `T.make_tensor` gives it a shape."""
    return symbol(None, scalars.HANDLE, is_size=False)


def is_ptr(annotation: Any) -> bool:
    return getattr(annotation, "__wrapped__", annotation) is ptr


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
    declared = _tensor_type(shape, dtype, strides)
    if isinstance(ptr, Buffer) and ptr.space != GLOBAL:
        return view(ptr, shape, dtype, strides)
    address = ptr.storage if isinstance(ptr, Buffer) else scalar(ptr).value
    if address.dtype.bits != 64 or address.dtype.is_float:
        raise fault(
            "bad-type", "a tensor is made from a `T.ptr` or a 64-bit integer", "annotate the argument with `T.ptr`"
        )
    pointer = current().floating.bitcast(address, pointer_to(declared.dtype.ir))
    return Buffer(pointer, declared.shape, declared.dtype, declared.strides)


def alloc_global(shape: Any, dtype: Any, scope: str = GLOBAL) -> Buffer:
    """A tensor that each call allocates, and that all its programs share."""
    check_names("`T.alloc_global`", [scope], [GLOBAL], "scope")
    trace, tensor = require_trace("`T.empty` or `T.alloc_global`"), _tensor_type(shape, dtype, None).named(None)
    trace.allocated.append(tensor)
    return tensor


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """An output, for the eager style to return."""
    if len(shape) > 1 and not isinstance(shape[-1], int | Scalar):
        shape, dtype = shape[:-1], shape[-1]
    return alloc_global(shape[0] if len(shape) == 1 else shape, dtype)


def allocate(shape: Any, dtype: Any, space: str, **notes: Any) -> Buffer:
    extents, type = sizes(shape), scalars.dtype(dtype)
    if not all(isinstance(extent, int) and extent > 0 for extent in extents):
        hint = "its extents must be positive constants"
        raise fault("bad-shape", f"an on-chip buffer cannot have the shape {spelled_shape(extents)}", hint)
    if type.lanes > 1:
        return RegisterFile.allocate(extents, type)
    attrs = {"dtype": type.ir, "shape": extents, "scope": space, **notes}
    (storage,) = device("a buffer").emit(ops.ALLOC, (), attrs)
    return Buffer(storage, extents, type, contiguous_strides(extents), space)


def _space(scope: str) -> str:
    """The scope has the last word, as in TileLang: `T.alloc_local(..., scope="shared")` is shared."""
    check_names("Bevel", [scope], _SPACES, "on-chip scope")
    return _SPACES[scope]


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    return allocate(shape, dtype, _space(scope))


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    buffer = allocate(shape, dtype, _space(scope))
    if buffer.space == "fragment":
        device().unused_fragments[buffer.storage] = Outside(device())
    return buffer


def alloc_local(shape: Any, dtype: Any, scope: str = PER_THREAD) -> Buffer:
    """A buffer of which each thread has its own."""
    return allocate(shape, dtype, _space(scope))


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Variable:
    """A scalar that can be assigned again. It starts as `init`, or 0."""
    first = next((arg for arg in (init, *args) if arg is not None and not isinstance(arg, str)), 0)
    scope = next((arg for arg in args if isinstance(arg, str)), scope)
    variable = Variable(allocate((), "int64" if is_ptr(dtype) else dtype, _space(scope)), ())
    variable.write(first)
    return variable


def combiner(name: str, type: scalars.dtype) -> str:
    if name not in _REDUCERS or (name.startswith("bit") and type.ir.is_float):
        raise fault(
            "unsupported-op", f"there is no reduction `{name}` of {type}", f"choose among {', '.join(_REDUCERS)}"
        )
    return _REDUCERS[name] + "u" * (type.is_unsigned and name in ("min", "max"))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """A buffer that many iterations of a `T.Parallel` loop may combine values into."""
    reducer = allocate(shape, dtype, "fragment")
    reducer.combine = combiner(op, reducer.dtype)
    return reducer


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Buffer:
    """The same memory under another shape or dtype."""
    if not isinstance(src, Buffer):
        raise fault("not-a-buffer", f"only a whole buffer has a view, not {src!r}")
    new = _tensor_type(src.shape if shape is None else shape, src.dtype if dtype is None else dtype, strides)
    old_bits, new_bits = (index(math.prod(x.shape, start=scalars.INT64(x.dtype.bits))) for x in (src, new))
    if strides is None and current().bounds.difference(old_bits, new_bits):
        raise fault("shape-mismatch", f"{src} is not as large as {new.dtype}{spelled_shape(new.shape)}")
    if src.space == GLOBAL:
        return make_tensor(src, new.shape, new.dtype, strides)
    if new.dtype.ir.bits != src.dtype.ir.bits or strides is not None:
        hint = "copy it, with `T.reinterpret` and shifts"
        raise fault("unsupported-op", "a view of an on-chip buffer keeps the width and the order of its elements", hint)
    if src.is_grown:
        raise fault("out-of-bounds", f"{src} is written past its shape, so it has no view", "declare it larger")
    device().note_view(src.storage)
    return replace(src, shape=new.shape, dtype=new.dtype, strides=new.strides)


def reshape(src: Any, shape: Any) -> Buffer:
    return view(src, shape)


class Ref:
    """The annotation of a macro's argument that the macro assigns to."""

    @staticmethod
    def to(place: Any) -> Any:
        if isinstance(place, Element):
            reference = Variable(place.buffer, place.indices)
            reference.is_named = True
            return reference
        raise fault("not-a-buffer", f"a `T.Ref` argument must be a variable or an element, not {place!r}")
