"""Splits TTIR text into ops, regions and blocks, without knowing what any op means.

MLIR prints one op to a line. A line that ends in `{` opens a region, and one that starts with `}` closes it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from bevel.errors import BevelError, Location
from bevel.ir import limits, types
from bevel.ir.types import DType, Type

_STRING_OR_COMMENT = re.compile(r'"((?:[^"\\]|\\.)*)"|//.*')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_HEAD = re.compile(r'(?:(%[^=]*?)\s*=\s*)?("\d+"|[a-z_][\w.]*)(.*)')
_PLACE = re.compile(r'"(\d+)":(\d{1,9}):(\d{1,9})|(#loc\d*)')
_TENSOR = re.compile(r"(?:tensor<)?((?:\d{1,9}x)*)(!tt\.ptr<.*?>|\w+)>*")

_ELEMENTS = {f"{sign}i{bits}": dtype for bits, dtype in types.INT_OF_WIDTH.items() for sign in ("", "s", "u")}
_ELEMENTS |= {"f16": types.F16, "bf16": types.BF16, "f32": types.F32, "f64": types.F64, "index": types.I64}
_ELEMENTS |= {"f8E4M3FN": types.F8E4M3, "f8E5M2": types.F8E5M2}
_ELEMENTS |= {"f8E4M3FNUZ": types.F8E4M3FNUZ, "f8E5M2FNUZ": types.F8E5M2FNUZ}


@dataclass
class RawBlock:
    label: str = ""
    params: list[str] = field(default_factory=list)
    ops: list[RawOp] = field(default_factory=list)
    header: str = ""


@dataclass
class RawOp:
    name: str
    results: list[str]
    text: str  # what follows the name, without regions or the location; a string stands as "N"
    line: int
    regions: list[list[RawBlock]] = field(default_factory=list)
    place: str = ""
    is_generic: bool = False

    @property
    def operands(self) -> list[str]:
        return _VALUE.findall(self.text)

    def attr(self, name: str) -> str | None:
        found = re.search(rf"\b{name} = (array<[^>]*>|[\w\"-]+)", self.text)
        return found[1] if found else None

    def integer(self, name: str, default: int | None = None) -> int:
        text = self.attr(name)
        if text is None and default is None:
            raise KeyError(name)
        return int(text) if text else default or 0

    def integers(self, name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"-?\d+", (self.attr(name) or "").partition(":")[2])))

    @property
    def result_type(self) -> str:
        return re.split(r" : | -> | to ", self.text)[-1].strip()


class Module:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.strings: list[str] = []
        self.aliases: dict[str, str] = {}
        self._places: dict[str, Location | None] = {}
        self.top = RawBlock()
        self._split(text.removeprefix("\ufeff"))

    def error(self, message: str, line: int) -> BevelError:
        hint = "Bevel reads TTIR as Triton 3.6 or later prints it, one op to a line"
        return BevelError("malformed-ttir", message, Location(self.file, line), hint)

    def string(self, token: str) -> str:
        return self.strings[int(token.strip('"'))] if token.startswith('"') else token

    def first_string(self, text: str) -> str:
        return self.strings[int(re.findall(r'"(\d+)"', text)[0])]

    def symbol(self, text: str) -> str:
        return self.string(re.findall(r'@("\d+"|[\w.$-]+)', text)[0])

    def location(self, place: str) -> Location | None:
        """The first file position that a location mentions: for a call site, the one in the callee."""
        if place not in self._places:
            self._places[place] = self._resolve(place)
        return self._places[place]

    def _resolve(self, place: str) -> Location | None:
        for _ in range(limits.MAX_NESTING):  # an alias may be defined through itself
            if (found := _PLACE.search(place)) is None:
                break
            if not found[4]:
                return Location(self.strings[int(found[1])], int(found[2]), int(found[3]))
            place = self.aliases.get(found[4], "")
        return None

    def _set_aside(self, found: re.Match[str]) -> str:
        if found[1] is None:
            return ""
        self.strings.append(_unescape(found[1]) if "\\" in found[1] else found[1])
        return f'"{len(self.strings) - 1}"'

    def _split(self, text: str) -> None:
        open_ops: list[RawOp] = []
        for number, line in enumerate(text.split("\n"), 1):
            if '"' in line or "/" in line:
                line = _STRING_OR_COMMENT.sub(self._set_aside, line)
            if not (line := line.strip()):
                continue
            if line.count('"') % 2:
                raise self.error("this string does not end", number)
            if line[0] == "#" and not open_ops:
                name, _, definition = line.partition(" = ")
                self.aliases[name] = definition
            elif line[0] == "^" and open_ops:
                blocks = open_ops[-1].regions[-1]
                if not blocks[-1].label and not blocks[-1].ops:
                    blocks.pop()
                blocks.append(RawBlock(re.split(r"[(:]", line)[0], _VALUE.findall(line), header=line))
            else:
                self._read_op(line, number, open_ops)
        if open_ops:
            raise self.error(f"the region of `{open_ops[-1].name}` does not end", open_ops[-1].line)

    def _read_op(self, line: str, number: int, open_ops: list[RawOp]) -> None:
        """The line starts an op, or goes on with the one whose region it closes."""
        if line[0] != "}":
            op, rest = self._head(line, number)
            (open_ops[-1].regions[-1][-1] if open_ops else self.top).ops.append(op)
        elif open_ops:
            op, rest = open_ops.pop(), line[1:]
        else:
            raise self.error("this `}` closes nothing", number)
        if rest.endswith("{"):
            op.text += rest[:-1]
            op.regions.append([RawBlock()])
            open_ops.append(op)
        else:
            rest, _, op.place = rest.rpartition(" loc(") if " loc(" in rest else (rest, "", "")
            op.text += rest

    def _head(self, line: str, number: int) -> tuple[RawOp, str]:
        found = _HEAD.fullmatch(line)
        if found is None:
            raise self.error("expected an op", number)
        results = []
        for name, count in re.findall(r"(%[\w.$-]+)(?::(\d{1,4}))?", found[1] or ""):
            results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
        return RawOp(self.string(found[2]), results, "", number, is_generic=found[2][0] == '"'), found[3]


def _unescape(text: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        code = found[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(byte, text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def parse_type(text: str) -> Type:
    """`f32`, `tensor<4x8x!tt.ptr<f16>>`, or the inside of a descriptor's type, which may lack `tensor<`."""
    found = _TENSOR.fullmatch(text)
    if found is None:
        raise TypeError(f"`{text}` is not a type")
    return Type(_parse_element(found[2]), tuple(map(int, found[1].split("x")[:-1])))


def _parse_element(text: str) -> DType:
    name = re.split(r"[,>]", text.replace("!tt.ptr<", ""))[0]
    if name not in _ELEMENTS:
        raise TypeError(f"Bevel has no type `{name}`")
    dtype = _ELEMENTS[name]
    for _ in range(text.count("!tt.ptr<")):
        dtype = types.pointer_to(dtype)
    return dtype
