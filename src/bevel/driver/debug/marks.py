"""The op that stands for a point in a kernel's source, and keeps the values of the names there."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

import numpy as np

from bevel.driver.debug import settings
from bevel.errors import BevelError, Location
from bevel.ir.nodes import Effect, Op, OpDef
from bevel.ir.types import Array

ORIGINS = "origins"  # an attribute of a marked kernel: what its front end calls each parameter


class Moment(Protocol):
    """One execution of a mark. A front end works out from it what the debugger shows."""

    mark: Op
    operands: Sequence[Array]

    def argument(self, origin: Hashable) -> Array:
        """Raises KeyError for one that this launch is not given."""

    def pointers(self, addresses: Array, dtype: np.dtype[Any], operand: int | None = None) -> object: ...
    def tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array: ...


Shown = Callable[[Moment], Any]


@dataclass(eq=False)
class Site:
    function: FunctionType
    line: int | None  # about to run; with none, a block has ended and only the names are news
    names: Mapping[str, Shown]
    is_entry: bool = False  # the first of a call
    calls_breakpoint: bool = False
    asked: Sequence[settings.Line] = ()  # the lines on the command line that mean this statement

    @property
    def stops(self) -> bool:
        return self.calls_breakpoint or bool(self.asked)


# It is not in the table of ops, since only a dry run meets it.
MARK = OpDef("mark", lambda op: [], attrs={"site": Site}, effect=Effect.ORDERS | Effect.READS_BUFFER)


def is_breakpoint(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "breakpoint"


def site_before(
    node: ast.stmt, function: FunctionType, offset: int, names: Mapping[str, Shown], calls_breakpoint: bool
) -> Site | None:
    """`offset` takes the node's lines to the file's. A docstring is no statement."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    file, first, body = function.__code__.co_filename, node.lineno + offset, getattr(node, "body", None)
    if calls_breakpoint and ast.unparse(node) != "breakpoint()":
        raise BevelError("unsupported-syntax", "in a kernel, `breakpoint` takes no arguments", Location(file, first))
    last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
    asked = [line for line in settings.lines() if line.is_in(file, first, last + offset)]
    return Site(function, first, names, calls_breakpoint=calls_breakpoint, asked=asked)


def numbers(array: Array, is_unsigned: bool = False) -> object:
    """A tile as an array that cannot be written, and a whole number as Python's."""
    if is_unsigned and array.dtype.kind == "i":
        array = array.view(f"u{array.itemsize}")
    if not array.shape:
        return array.item() if array.dtype.kind in "biu" else array[()]
    view = array.view()
    view.flags.writeable = False
    return view
