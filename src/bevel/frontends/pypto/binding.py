"""A launch's arguments: which the compiled kernel takes at run time, and which are fixed in it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from bevel.frontends.pypto.dtypes import NUMBERS, DataType
from bevel.frontends.pypto.structure import Struct
from bevel.frontends.pypto.tensors import Declared, GlobalTensor
from bevel.frontends.pypto.tracer.merging import Cells
from bevel.frontends.pypto.tracer.scalars import Scalar, as_run_time
from bevel.frontends.pypto.tracer.tracing import unsupported
from bevel.ir.nodes import Value
from bevel.ir.types import F32, I1, I64, DType, pointer_to
from bevel.runtime.arguments import Placed, storage_of
from bevel.runtime.tensors import address_of, is_torch_tensor
from bevel.targets.ascend.scripting.arguments import checked, refusal

_HOST_NAMES = {"float8_e4m3fn": "fp8_e4m3fn_t", "float8_e5m2": "fp8_e5m2_t", "float8_e8m0fnu": "fp8_e8m0_t"}
_HOST_NAMES |= {"float4_e2m1fn_x2": "fp4x2_e2m1_t", "bool": "bool"}
_SCALARS = {bool: I1, int: I64, float: F32}
Maker = Callable[[Iterator[Value]], Any]  # what the kernel sees, from its run-time parameters


def _placed(name: str, value: Any, declared: Declared) -> tuple[Placed, tuple[int, ...]]:
    """An access must stay within the tensor itself, whatever else its storage holds."""
    if not is_torch_tensor(value) and not isinstance(value, np.ndarray):
        raise refusal(f"`{name}` must be a tensor, not {type(value).__name__}")
    if is_torch_tensor(value):
        is_fit = value.layout == sys.modules["torch"].strided and value.is_contiguous()
    else:
        is_fit = value.flags.c_contiguous and value.flags.writeable
    if not is_fit:
        raise refusal(f"`{name}` must be contiguous and writable", "call `.contiguous()` on it")
    if declared.refused:
        raise unsupported(f"`{name}` is declared with `{declared.refused[0]}`, which is not supported", "use `pl.ND`")
    storage_of(name, value)
    start, found, dtype = address_of(value), str(value.dtype).removeprefix("torch."), declared.dtype
    number = next((x for element, x in NUMBERS.items() if element.name == found), None)
    holds_bytes = (not dtype.is_number and found in ("uint8", "int8")) or _HOST_NAMES.get(found, "") == dtype.c_name
    is_untyped = declared.shape is None and dtype.is_integer and dtype.size == 1
    if not (holds_bytes or is_untyped or (number and number.passes_for(dtype))):
        raise refusal(f"`{name}` is declared as {dtype}, but it is of {found}")
    shape = (value.nbytes // dtype.size,) if declared.shape is None else tuple(value.shape)
    return Placed(start, start, start + value.nbytes), shape


def _copy_of(tiling: Any) -> Any:
    """A kernel may change a field of its tiling."""
    new = copy.copy(tiling)
    for field in dataclasses.fields(tiling):
        object.__setattr__(new, field.name, as_run_time(getattr(tiling, field.name)))
    return new


class Binding:
    """With `fixes_numbers`, only addresses are left to run time. Launches with one `key` share a kernel."""

    def __init__(self, owner: str, signature: inspect.Signature, given: dict[str, Any], fixes_numbers: bool) -> None:
        self.owner, self.fixes_numbers = owner, fixes_numbers
        self.names, self.dtypes, self.args = list[str](), list[DType](), list[Any]()
        self.fixed: list[Any] = []
        self.makers = {name: self._argument(signature.parameters[name], value) for name, value in given.items()}

    @property
    def key(self) -> Hashable | None:
        """None if a fixed value could change unseen."""
        key = tuple(self.names), tuple(self.dtypes), tuple((type(x).__name__, repr(x)) for x in self.fixed)
        return key if all(isinstance(x, int | float | str | DataType | None) for x in self.fixed) else None

    def values(self, params: tuple[Value, ...]) -> dict[str, Any]:
        each = iter(params)
        return {name: make(each) for name, make in self.makers.items()}

    def _fix(self, value: Any) -> Maker:
        self.fixed.append(value)
        return lambda each: value

    def _pass(self, name: str, dtype: DType, value: Any) -> None:
        self.names.append(name)
        self.dtypes.append(dtype)
        self.args.append(value)

    def _number(self, name: str, value: Any) -> Maker:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, list | tuple) and not self.fixes_numbers:
            items = [self._number(f"{name}_{k}", x) for k, x in enumerate(value)]
            return lambda each: tuple(make(each) for make in items)
        if self.fixes_numbers or type(value) not in _SCALARS:
            return self._fix(as_run_time(value))
        self._pass(name, _SCALARS[type(value)], value)
        return lambda each: Scalar(next(each))

    def _argument(self, parameter: inspect.Parameter, value: Any) -> Maker:
        name, declared = parameter.name, parameter.annotation
        if isinstance(declared, Declared):
            return self._tensor(name, value, declared)
        if isinstance(declared, DataType):
            return self._number(name, declared.number(checked(self.owner, parameter.replace(annotation=float), value)))
        if hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, np.generic):
            raise refusal(f"`{name}` is given a tensor, so it must be annotated", "write `pl.Tensor[shape, dtype]`")
        if not dataclasses.is_dataclass(value) or isinstance(value, type | DataType):
            return self._fix(value)
        if self.fixes_numbers:
            self._fix(value)
            return lambda each: _copy_of(value)
        fields = {x.name: self._number(f"{name}_{x.name}", getattr(value, x.name)) for x in dataclasses.fields(value)}
        return lambda each: Struct(tuple(fields), Cells.new(**{key: make(each) for key, make in fields.items()}), True)

    def _tensor(self, name: str, value: Any, declared: Declared) -> Maker:
        placed, shape = _placed(name, value, declared)
        wanted = list(["DYNAMIC"] if declared.shape is None else declared.shape)
        if wanted[-1:] == [...]:
            wanted[-1:] = ["STATIC"] * (len(shape) - len(wanted) + 1)
        if len(wanted) != len(shape) or any(isinstance(n, int) and n != x for x, n in zip(shape, wanted)):
            listed = ", ".join(map(str, declared.shape or ()))
            raise refusal(f"`{name}` is declared with the shape [{listed}], but it has {list(shape)}")
        self._pass(name, pointer_to(declared.dtype.in_ir), placed)
        self.fixed.append(len(shape))
        is_fixed = [isinstance(n, int) or n == "STATIC" for n in wanted]
        extents = [self._fix(x) if is_fixed[k] else self._number(f"{name}_dim{k}", x) for k, x in enumerate(shape)]
        return lambda each: GlobalTensor.of(next(each), declared.dtype, [make(each) for make in extents])
