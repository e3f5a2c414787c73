"""Element types. One that has no arithmetic is held as bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bevel.errors import BevelError, calling_line
from bevel.frontends.pypto.tracer.scalars import Scalar, converted, scalar, value_of
from bevel.frontends.pypto.tracer.tracing import current
from bevel.ir.nodes import Const, Value
from bevel.ir.types import BF16, F16, F32, I1, I64, INT_OF_WIDTH, Array, DType
from bevel.targets.ascend.machine import C_NAMES, ELEMENTS, Element
from bevel.targets.ascend.scripting.arguments import refusal


@dataclass(frozen=True, repr=False)
class DataType:
    name: str
    c_name: str | None  # in Ascend C, if the chip has it

    def __repr__(self) -> str:
        return self.name

    @property
    def element(self) -> Element:
        if self.c_name is None:
            raise BevelError("unsupported-dtype", f"ascend-950 has no `{self.name}` in UB or registers", calling_line())
        return ELEMENTS.get(self.c_name, ELEMENTS["uint8_t"])

    @property
    def size(self) -> int:
        return self.element.itemsize

    @property
    def is_number(self) -> bool:
        return self.c_name in ELEMENTS

    @property
    def is_integer(self) -> bool:
        return self.is_number and self.element.kind in "iu"

    def passes_for(self, other: DataType) -> bool:
        """Signed and unsigned integers of a size are mixed freely."""
        return self == other or (self.is_integer and other.is_integer and self.size == other.size)

    def scalar(self, value: float) -> Array:
        """A float is rounded. An integer must fit the width, with or without a sign."""
        if not self.is_number:
            raise BevelError("unsupported-dtype", f"a scalar cannot be of {self.name}", calling_line())
        if not self.is_integer:
            return np.array(float(value)).astype(self.element)
        bits = 8 * self.size
        if value % 1 != 0 or not -(2 ** (bits - 1)) <= value < 2**bits:
            raise refusal(f"{value} is not a value of {self.name}")
        return np.array(int(value) % 2**bits, np.uint64).astype(self.element)

    def number(self, value: float) -> float:
        """The same, as a Python number."""
        return bool(value) if self.c_name == "bool" else (int if self.is_integer else float)(self.scalar(value))

    @property
    def held_as(self) -> str:
        """Its type in an instruction."""
        return C_NAMES[self.element]

    @property
    def in_ir(self) -> DType:
        return {"half": F16, "bfloat16_t": BF16, "float": F32}.get(self.held_as) or INT_OF_WIDTH[8 * self.size]

    def element_value(self, x: Value | Scalar | float) -> Value:
        """A number as one element. At run time, an integer that does not fit wraps."""
        if isinstance(x, Value):
            return x
        if not isinstance(x, Scalar):
            return Const.from_array(self.in_ir, self.scalar(x).view(self.in_ir.numpy))
        return value_of(x if self.is_integer else converted(x, F32), self.in_ir)

    def widened(self, value: Value) -> Any:
        """An element as a number."""
        if self.c_name == "bool":
            return scalar(value) if value.dtype is I1 else scalar(current().b.cast(value, I64)) != 0
        return scalar(current().b.cast(value, I64 if self.is_integer else F32, self.element.kind == "u"))


_C_NAMES: dict[str, str | None] = {
    "FP16": "half",
    "BF16": "bfloat16_t",
    "FP32": "float",
    **{f"{sign}INT{n}": f"{sign.lower()}int{n}_t" for sign in ("", "U") for n in (8, 16, 32, 64)},
    "FP8E4M3FN": "fp8_e4m3fn_t",
    "FP8E5M2": "fp8_e5m2_t",
    "FP8E8M0": "fp8_e8m0_t",
    "HF8": "hifloat8_t",
    "FP4": "fp4x2_e2m1_t",
    "FP4E2M1": "fp4x2_e2m1_t",
    "FP4E1M2": "fp4x2_e1m2_t",
    "INT4": "int4x2_t",
    "BOOL": "bool",
    "UINT4": None,
    "HF4": None,
}
DTYPES = {f"DT_{name}": DataType(f"DT_{name}", c_name) for name, c_name in _C_NAMES.items()}
FP32, INT32 = DTYPES["DT_FP32"], DTYPES["DT_INT32"]
DTYPES_BY_C_NAME = {x.c_name: x for x in DTYPES.values()}
NUMBERS = {x.element: x for x in DTYPES.values() if x.is_number}


def unsigned(size: int) -> DataType:
    return DTYPES[f"DT_UINT{8 * size}"]


def signed(size: int) -> DataType:
    return DTYPES[f"DT_INT{8 * size}"]
