"""Triton's typing rules, on types that the source leaves open.

Two values have the same `DType` object only if they have the same type in every launch. So an op can go without a
change of type exactly when its result has its operand's `DType`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from bevel.ir.types import BF16, F8E4M3, F8E5M2, F16, F32, F64, I1, I8, I16, I32, I64, DType, open_dtype

Names = frozenset[str]
Number = bool | int | float
Rule = Callable[[str, str], Iterable[str]]  # the types that compilers may give; none if the operands are in error

_WIDTHS = {"int1": 1} | {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
# `float8` is any eight-bit type that holds the `other` it was loaded with; `any_float8` may lack the infinities.
_FLOATS = {"float8": (F8E4M3, F8E5M2), "float16": (F16,), "bfloat16": (BF16,), "float32": (F32,), "float64": (F64,)}
INTEGERS = frozenset(_WIDTHS)
COUNTERS = frozenset(name for name, bits in _WIDTHS.items() if bits >= 32)
FLOATS = frozenset(_FLOATS)
NARROW_FLOATS = FLOATS - {"float64"}
ANYTHING = INTEGERS | FLOATS | {"any_float8", "pointer"}
_LITERALS = {"bool": "int1", "int": "int32", "long": "int64", "float": "float32", "double": "float64"}


def _new(names: Names) -> DType:
    floats = tuple(choice for name in sorted(names) for choice in _FLOATS[name]) if names <= FLOATS else ()
    return open_dtype("|".join(sorted(names)), floats)


NAMED = {"int1": I1, "int8": I8, "int16": I16, "int32": I32, "int64": I64}
NAMED |= {name: _new(frozenset([name])) for name in (INTEGERS | FLOATS) - {*NAMED, "float8"}}
SPELLINGS = {dtype: name for name, dtype in NAMED.items()}
FLOAT32 = NAMED["float32"]
AT_LEAST_FLOAT32 = _new(frozenset(["float32", "float64"]))  # what arithmetic with a float32 converts its other side to


@functools.cache
def _split(spelling: str) -> Names:
    return frozenset(spelling.split("|"))


def names_of(dtype: DType) -> Names:
    return _split(SPELLINGS.get(dtype, dtype.name))


def one_of(names: Names) -> DType:
    """A type about which only this is known."""
    return NAMED.get(next(iter(names)), None) or _new(names) if len(names) == 1 else _new(names or ANYTHING)


def literal_name(number: Number) -> str:
    if isinstance(number, float):
        return "float" if number == 0 or not math.isfinite(number) or 2.0**-126 <= abs(number) < 3.4e38 else "double"
    return "bool" if isinstance(number, bool) else "int" if -(2**31) <= number < 2**31 else "long"


def _rank(name: str) -> int:
    return 0 if name == "int1" else 1 if name in INTEGERS else 2


def _strong(name: str) -> list[str]:
    """The types that a literal may take by itself."""
    if name == "long":
        return ["uint32", "int64", "uint64"]
    return ["float32", "float64"] if name == "double" else [_LITERALS.get(name, name)]


def _promote(a: str, b: str) -> list[str]:
    if "pointer" in (a, b):
        return ["pointer"] if a in INTEGERS or b in INTEGERS or a == b else []
    if a in INTEGERS and b in INTEGERS:
        return [max(a, b, key=lambda name: (_WIDTHS[name], name.startswith("u")))]
    for name in ("float64", "float32", "float16"):
        if name in (a, b):
            return [name]
    if "bfloat16" in (a, b):
        return [a] if a == b else ["float32", "bfloat16"]
    return [name for name in (a, b) if name not in INTEGERS] + ["float16"] * (a not in INTEGERS and b not in INTEGERS)


def arithmetic(a: str, b: str) -> list[str]:
    """A literal takes the type of a tensor beside it, unless it is of a higher kind."""
    if (a in _LITERALS) != (b in _LITERALS):
        literal, tensor = (a, b) if a in _LITERALS else (b, a)
        if _rank(_LITERALS[literal]) <= _rank(tensor):
            return [tensor]
    return [name for x in _strong(a) for y in _strong(b) for name in _promote(x, y)]


def division(a: str, b: str) -> list[str]:
    return [name if name == "float64" else "float32" for name in arithmetic(a, b) if name != "pointer"]


def remainder(a: str, b: str) -> list[str]:
    return [name if name in INTEGERS or name == "float64" else "float32" for name in arithmetic(a, b)]


def extreme(a: str, b: str) -> list[str]:
    """For `maximum` and comparisons. Some releases give a literal its own type first, and widen bfloat16."""
    widened = [["float32"] if name == "bfloat16" else _strong(name) for name in (a, b)]
    return arithmetic(a, b) + [name for x, y in itertools.product(*widened) for name in _promote(x, y)]


def summed(a: str, _: str) -> list[str]:
    if a in INTEGERS and _WIDTHS[a] < 32:
        return [a, "int32", "uint32"]
    return [a] if a in INTEGERS or a in ("float32", "float64", "pointer") else [a, "float32"]


def accumulator(a: str, b: str) -> list[str]:
    return ["int32" if a in INTEGERS else "float64" if a == "float64" else "float32"]


@functools.cache
def _outcomes(rule: Rule, left: Names, right: Names | None) -> tuple[Names, bool, bool]:
    """The types that may come out, and whether that is always the left one's, or the right one's."""
    pairs = [(a, a) for a in left] if right is None else itertools.product(left, right)
    # One type with itself stays what it is, though two different eight-bit types would not.
    keeps = right is None and rule is arithmetic
    table = [(a, b, name) for a, b in pairs for name in ([a] if keeps and a not in _LITERALS else rule(a, b))]
    names = frozenset(name for _, _, name in table)
    return names, all(a == name for a, _, name in table), all(b == name for _, b, name in table)


def hides_promotion(own: DType, other: DType | Number, targets: Sequence[DType | None]) -> bool:
    """Whether `own` converts to each target as it would by way of its common type with `other`. None is any type."""
    others = names_of(other) if isinstance(other, DType) else [literal_name(other)]
    detours = {(a, name) for a in names_of(own) for b in others for name in arithmetic(a, b) if name != a}
    return all(_is_harmless(a, detour, target) for a, detour in detours for target in targets)


def _is_harmless(own: str, detour: str, target: DType | None) -> bool:
    if target is AT_LEAST_FLOAT32:
        return detour == "float32" or (own == "int1" and detour != "float64")
    is_lossless = own == "int1" or (own in ("float16", "bfloat16") and detour == "float32")
    return is_lossless or (target is not None and SPELLINGS.get(target) == detour)


class Typing:
    def __init__(self) -> None:
        self._derived: dict[Hashable, DType] = {}
        self._promoted_from: dict[DType, set[DType | str]] = {}

    def derived(self, key: Hashable, names: Names) -> DType:
        """The type that `key` settles, though the source does not say how."""
        if key not in self._derived:
            self._derived[key] = one_of(names)
        return self._derived[key]

    def result(self, rule: Rule, *pair: DType | Number, of: str = "") -> DType:
        """`of` tells apart ops that share a rule, but may not pick the same one of its types."""
        a, b = (x if isinstance(x, DType) else literal_name(x) for x in pair)
        left, right = (names_of(x) if isinstance(x, DType) else _split(x) for x in (a, b))
        names, is_left, is_right = _outcomes(rule, left, None if a is b else right)
        for operand, is_kept in ((a, is_left), (b, is_right)):
            if is_kept and names and isinstance(operand, DType):
                return operand
        if rule is not arithmetic:
            return self.derived((rule, of, frozenset((a, b))), names)
        # A common type is not promoted again by one of the types that it came from, as in `x * y * m.to(x.dtype)`.
        for common, part in ((a, b), (b, a)):
            if isinstance(common, DType) and part in self._promoted_from.get(common, ()):
                return common
        common = self.derived((rule, of, frozenset((a, b))), names)
        if common not in SPELLINGS:
            self._promoted_from[common] = {a, b}
        return common
