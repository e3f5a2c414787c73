"""Values of several tensors and some constants, which Triton can pass to functions and carry round loops."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from triton.language import core


class Record(core.base_value):  # type: ignore[misc]
    __triton_builtin__ = True  # so that a kernel may name a subclass

    def __init__(self, fields: Sequence[Any], constants: tuple[Any, ...]) -> None:
        self.fields, self.constants = list(fields), constants
        self.type = _RecordType(type(self), [field.type for field in fields], constants)

    def _flatten_ir(self, handles: list[Any]) -> None:
        handles += [field.handle for field in self.fields]

    def _set_name(self, builder: Any, name: str) -> None:
        """Its fields keep their own."""


class _RecordType(core.base_type):  # type: ignore[misc]
    def __init__(self, kind: type[Record], fields: list[Any], constants: tuple[Any, ...]) -> None:
        self.kind, self.fields, self.constants = kind, fields, constants

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RecordType) and vars(self) == vars(other)

    def __str__(self) -> str:
        return f"{self.kind.__name__}<{self.fields[0]}, {', '.join(map(str, self.constants))}>"

    @property
    def element_ty(self) -> Any:
        first = self.fields[0].scalar
        return first.element_ty if first.is_ptr() else first

    def mangle(self) -> str:
        return "R" + hashlib.sha256(f"{self}{[x.mangle() for x in self.fields]}".encode()).hexdigest()[:16]

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        out += [field.to_ir(builder) for field in self.fields]

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[Record, int]:
        fields = [core.tensor(handle, kind) for handle, kind in zip(handles[cursor:], self.fields)]
        return self.kind(fields, self.constants), cursor + len(fields)
