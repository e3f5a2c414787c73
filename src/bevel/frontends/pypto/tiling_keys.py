"""Tiling keys and data types that a launch chooses. In the kernel, their names are constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bevel.errors import BevelError, calling_line
from bevel.frontends.pypto.dtypes import DataType

_KEY_BITS = 64


class _BadKey(BevelError, ValueError):
    """PyPTO raises a ValueError, which programs catch."""


def _refusal(message: str) -> BevelError:
    return _BadKey("bad-argument", message, calling_line())


class TilingKeyField:
    def __init__(self, *, bits: int, values: Iterable[int]) -> None:
        self.bits, self.values = bits, tuple(values)


class Keys:
    def __init__(self, schema: type | None, types: Mapping[str, str] | None) -> None:
        self.schema, self.types = schema, types
        members = vars(schema).items() if isinstance(schema, type) else ()
        self.fields = {name: x for name, x in members if isinstance(x, TilingKeyField)}
        if schema is not None and not self.fields:
            raise _refusal("`tiling_key` must be a class with a `TilingKeyField`")
        for name, field in self.fields.items():
            if field.bits < 1 or not 0 < len(set(field.values)) == len(field.values) <= 2**field.bits:
                raise _refusal(f"the field `{name}` needs distinct values, and enough bits to number them")
        if sum(field.bits for field in self.fields.values()) > _KEY_BITS:
            raise _refusal(f"the fields of a tiling key have at most {_KEY_BITS} bits in all")

    def constants(self, given: Sequence[Any]) -> dict[str, Any]:
        """`given` is what follows the count of blocks in a launch."""
        wanted = [x for x in (self.fields, self.types) if x]
        given = [x for x in given if x is not None]
        if len(given) != len(wanted) or any(
            not isinstance(x, dict) or x.keys() != y.keys() for x, y in zip(given, wanted)
        ):
            dictionaries = "".join(f", {{{', '.join(f'{name!r}: ...' for name in x)}}}" for x in wanted)
            raise _refusal(f"this kernel is launched as `kernel[stream, blocks{dictionaries}]`")
        found = {name: given[0][name] for name in self.fields}
        for name, value in found.items():
            if value not in self.fields[name].values:
                raise _refusal(f"`{name}` is {value!r}, which is not among {list(self.fields[name].values)}")
        if (is_valid := getattr(self.schema and object.__new__(self.schema), "is_valid", None)) and not is_valid(
            tuple(found.values())
        ):
            raise _refusal(f"the tiling key {found} does not pass `is_valid`")
        for parameter, name in (self.types or {}).items():
            if not isinstance(dtype := given[-1][parameter], DataType) or found.setdefault(name, dtype) != dtype:
                raise _refusal(f"`{parameter}` needs a `DT_*` type, the same as all else that sets `{name}`")
        return found
