"""Tensors in GM: their annotations, and views of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bevel.frontends.pypto.calls import Operand, integers, issue, outside_functions
from bevel.frontends.pypto.dtypes import DataType
from bevel.frontends.pypto.enums import TensorLayout
from bevel.frontends.pypto.tiles import Tile, element_of, require_scalars
from bevel.frontends.pypto.tracer.merging import Cells, Traced
from bevel.frontends.pypto.tracer.scalars import Int, Real, value_of
from bevel.frontends.pypto.tracer.tracing import Trace, current
from bevel.ir import ops
from bevel.ir.nodes import Value
from bevel.ir.types import I64, pointer_to
from bevel.targets.ascend.scripting.arguments import refusal

DIRECTIONS = ("Input", "Output")


@dataclass(frozen=True)
class Declared:
    dtype: DataType
    shape: Sequence[object] | None = None  # None for a pointer
    refused: tuple[object, ...] = ()  # what else it says, such as another layout


class Tensor:
    """`pl.Tensor[shape, dtype]`, which may go on with a layout and a direction."""

    def __class_getitem__(cls, parts: Any) -> Declared:
        shape, dtype, *rest = parts if isinstance(parts, tuple) and len(parts) > 1 else (None, None)
        if not isinstance(shape, list | tuple) or not isinstance(dtype, DataType):
            raise refusal("write `pl.Tensor[[rows, columns], dtype]`")
        return Declared(dtype, shape, tuple(x for x in rest if x not in (TensorLayout.ND, *DIRECTIONS)))


class Ptr:
    def __class_getitem__(cls, dtype: object) -> Declared:
        if not isinstance(dtype, DataType):
            raise refusal("write `pl.Ptr[dtype]`")
        return Declared(dtype)


class Scalar:
    def __class_getitem__(cls, dtype: object) -> object:
        return dtype


@dataclass(frozen=True, eq=False, repr=False)
class GlobalTensor(Traced):
    pointer: Value
    dtype: DataType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # by which offsets count
    cells: Cells  # those by which a copy walks, which `set_stride` changes

    @classmethod
    def of(cls, pointer: Value, dtype: DataType, shape: Sequence[Any], strides: Sequence[Any] = ()) -> GlobalTensor:
        """Without strides it is contiguous."""
        strides = tuple(strides or [*itertools.accumulate(shape[:0:-1], operator.mul, initial=1)][::-1])[: len(shape)]
        return cls(pointer, dtype, tuple(shape), strides, Cells.new(steps=strides))

    def moved(self, elements: Any) -> Value:
        return current().b(ops.ADDPTR, self.pointer, value_of(elements, I64))

    def element(self, index: object) -> Value:
        """One integer counts elements from the start."""
        at = integers("an offset", index)
        if len(at) not in (1, len(self.shape)):
            raise refusal(f"a tensor of {len(self.shape)} axes takes as many offsets, not {len(at)}")
        return self.moved(at[0] if len(at) != len(self.shape) else sum(map(operator.mul, at, self.strides)))

    def __getitem__(self, index: object) -> Any:
        require_scalars(self.dtype)
        return self.dtype.widened(
            outside_functions("pl.getval").b(ops.LOAD, self.element(index), shape=(), volatile=True)
        )

    def __setitem__(self, index: object, value: Any) -> None:
        outside_functions("pl.setval")
        require_scalars(self.dtype)
        place = Operand(self.element(index), self.dtype.held_as)
        issue("SetValue", place, element_of(self.dtype, value))


def make_ptr(trace: Trace, ptr: GlobalTensor, dtype: DataType | None = None) -> GlobalTensor:
    """It reaches to the end of its argument."""
    dtype = dtype or ptr.dtype
    return GlobalTensor.of(trace.b.bitcast(ptr.pointer, pointer_to(dtype.in_ir)), dtype, [-1])


def addptr(trace: Trace, ptr: GlobalTensor, offset: Int) -> GlobalTensor:
    return GlobalTensor.of(ptr.moved(*integers("an offset", offset, None)), ptr.dtype, [-1])


def make_tensor(
    trace: Trace, ptr: GlobalTensor, shape: object, stride: object = None, dtype: DataType | None = None
) -> GlobalTensor:
    start, extents = make_ptr(trace, ptr, dtype), integers("a tensor's shape", shape)
    return GlobalTensor.of(start.pointer, start.dtype, extents, () if stride is None else _strides(extents, stride))


def _strides(shape: Sequence[Any], stride: object) -> tuple[Any, ...]:
    if len(strides := integers("a stride", stride)) != len(shape):
        raise refusal(f"a tensor of {len(shape)} axes takes as many strides, not {len(strides)}")
    return strides


def set_stride(trace: Trace, tensor: GlobalTensor, stride: object) -> None:
    """As in PyPTO, it moves the later rows of a copy, and not the first."""
    tensor.cells["steps"] = _strides(tensor.shape, stride)


def getval(trace: Trace, container: Tile | GlobalTensor, offset: Int) -> Any:
    return container[offset]


def setval(trace: Trace, container: Tile | GlobalTensor, offset: Int, value: Real) -> None:
    container[offset] = value
