"""IR as text. `docs/ir.md` describes the format, and `parser.py` reads it back."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bevel.errors import Location, call_chain
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const
from bevel.ir.types import F64, I1, I32, DType

FORMAT_VERSION = 1
BOXES = ("box", "live", "depth")
SHOWN_BY_TYPE = ("shape", "dtype", "scope")  # attributes that the type of a result already spells


class Line(NamedTuple):
    text: str
    loc: Location | None


class Names:
    """What each value is called in the text. A value that has no name yet gets one that was never used."""

    def __init__(self, taken: Mapping[str, int] | None = None) -> None:
        self.of: dict[Value, str] = {}
        self.taken = dict(taken or {})

    def define(self, value: Value) -> str:
        if value not in self.of:
            stem = re.sub(r"^\d+|[^A-Za-z0-9_]", "", value.name or "")
            count = self.taken[stem] = self.taken.get(stem, -1) + 1
            self.of[value] = f"%{stem}.{count}" if stem and count else f"%{stem or count}"
        return self.of[value]


def to_text(kernel: Kernel, locations: bool = False) -> str:
    return f"bevel-ir {FORMAT_VERSION}\n" + "".join(f"{line.text}\n" for line in to_lines(kernel, Names(), locations))


def to_lines(kernel: Kernel, names: Names, locations: bool = False) -> list[Line]:
    printer = _Printer(names, locations)
    head = f"kernel {json.dumps(kernel.name)}{_attrs(kernel.attrs)}{printer.at(kernel.loc)}"
    printer.region(head, kernel.body, "", kernel.loc)
    if kernel.host:
        printer.region("host", kernel.host, "", None)
    return printer.lines


def constant_text(value: Const) -> str:
    dtype, number = value.dtype, value.number
    if dtype is I1 or dtype is I32:
        return str(bool(number)).lower() if dtype is I1 else str(number)
    if not dtype.is_float:
        return f"{dtype}({number})"
    if math.isnan(number) or math.isinf(number):
        return f"{dtype}({number if const(float(str(number)), dtype) is value else hex(value.bits)})"
    return f"{dtype}({number if dtype is F64 else str(np.float32(number))})"


def _attr(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attr, value))}]"
    return value.name if isinstance(value, DType) else json.dumps(value)


def _attrs(attrs: Mapping[str, Any]) -> str:
    items = [name if value is True else f"{name}={_attr(value)}" for name, value in sorted(attrs.items())]
    return f" <{', '.join(items)}>" if items else ""


class _Printer:
    def __init__(self, names: Names, locations: bool) -> None:
        self.names, self.define, self.locations = names.of, names.define, locations
        self.lines: list[Line] = []

    def use(self, value: Value) -> str:
        return constant_text(value) if isinstance(value, Const) else self.names.get(value, "%undefined")

    def uses(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.use, values))

    def at(self, loc: Location | None) -> str:
        places = call_chain(loc) if self.locations else ()
        return "".join(f" at {json.dumps(place.file)}:{place.line}:{place.column}" for place in places)

    def region(self, head: str, region: Region, indent: str, loc: Location | None) -> None:
        params = ", ".join(f"{self.define(param)}: {param.type}" for param in region.params)
        self.lines.append(Line(f"{indent}{head} do{f' ({params})' if params else ''} {{", loc))
        for op in region.ops:
            self.op(op, indent + "  ")
        if region.yields:
            self.lines.append(Line(f"{indent}  yield {self.uses(region.yields)}", None))
        self.lines.append(Line(indent + "}", None))

    def op(self, op: Op, indent: str) -> None:
        text = op.kind.name + (f" {self.uses(op.args)}" if op.args else "")
        for name, values in op.named.items():
            spans = (f"{self.use(lo)}:{self.use(hi)}" for lo, hi in zip(values[::2], values[1::2]))
            text += f" {name}[{', '.join(spans) if name in BOXES else self.uses(values)}]"
        shown = {
            name for name in SHOWN_BY_TYPE if op.results and getattr(op.results[0].type, name) == op.attrs.get(name)
        }
        text += _attrs({name: value for name, value in op.attrs.items() if name not in shown})
        if op.results:
            names, types = ", ".join(map(self.define, op.results)), ", ".join(str(x.type) for x in op.results)
            text = f"{names} = {text} : {types}"
        text += self.at(op.loc)
        if not op.regions:
            self.lines.append(Line(indent + text, op.loc))
        for region in op.regions:
            self.region(text, region, indent, op.loc)
            text = self.lines.pop().text.strip() if region is not op.regions[-1] else ""
