"""How the dialect's functions reach the reader. TTIR has no ops for them, so each is a call of an external function."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import triton.language as tl
from triton.language import core

from bevel.errors import BevelError
from bevel.frontends.triton.ascend.reading import PREFIX

F = TypeVar("F", bound=Callable[..., Any])


def builtin(function: F) -> F:
    """Triton then passes `_semantic`, and `_generator` if the function names it."""
    marked: F = core.builtin(function)
    return marked


def plain(value: Any) -> Any:
    """Without Triton's wrappers round constants and tuples."""
    value = value.value if isinstance(value, tl.constexpr) else value
    return tuple(map(plain, value)) if isinstance(value, tl.tuple | tuple | list) else value


def as_tuple(value: Any) -> tuple[Any, ...]:
    found = plain(value)
    return found if isinstance(found, tuple) else (found,)


def tile_type(dtype: Any, shape: Sequence[int]) -> Any:
    return tl.block_type(dtype, list(shape)) if len(shape) else dtype


def integers(semantic: Any, values: Any, dtype: Any = tl.int32) -> list[Any]:
    """One scalar for each axis."""
    found = [semantic.to_tensor(value) for value in as_tuple(values)]
    if not all(x.dtype.is_int() and x.type.numel == 1 if x.type.is_block() else x.dtype.is_int() for x in found):
        raise refusal("an offset, an extent or a stride must be one integer", name="bad-argument")
    return [semantic.cast(emit(semantic, "item", [x], x.dtype) if x.type.is_block() else x, dtype) for x in found]


def emit(semantic: Any, name: str, args: Sequence[Any] = (), result: Any = tl.int1, **attrs: Any) -> Any:
    """`reading` has a rule of this name."""
    builder, symbol = semantic.builder, PREFIX + json.dumps([name, attrs])
    handles = [arg.handle for arg in args]
    return tl.tensor(builder.create_extern_elementwise("", "", symbol, handles, result.to_ir(builder), False), result)


def refusal(message: str, hint: str | None = None, name: str = "unsupported-op") -> BevelError:
    """The code generator adds the line."""
    return BevelError(name, message, None, hint)


def expect(condition: object, message: str) -> None:
    if not condition:
        raise refusal(message, name="bad-argument")


def refused(name: str, hint: str) -> Callable[..., Any]:
    """A function of Triton-Ascend's that Bevel lacks."""

    def call(*args: object, _semantic: Any = None, **kwargs: object) -> None:
        raise refusal(f"Bevel cannot compile `{name}`", hint)

    return builtin(call)
