"""The trace that is being made. Each call of the language finds it here."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from bevel.errors import BevelError, Location, calling_line
from bevel.frontends.pypto.tracer.outside import Outside
from bevel.ir.builder import BoundedBuilder, Builder
from bevel.ir.nodes import Value

Key = tuple[int, Hashable]  # the number of a call or of an object, and a name in it
State = dict[Key, Any]
NOT_A_CONSTANT = "not-a-constant"


@dataclass
class Trace:
    """Of what one kind of core does. All that a kernel can change is in `state`, so control flow can merge it."""

    core: str  # "cube" or "vector"
    is_mixed: bool
    auto_mutex: bool
    constants: Mapping[str, Any]  # names that the launch fixes
    b: Builder = field(default_factory=BoundedBuilder)
    state: State = field(default_factory=dict)
    loc: Location | None = None
    serial: int = 0  # the last number given out; a loop's body gets the same ones each time that it is traced
    depth: int = 0  # of run-time branches and loops
    is_probing: bool = False  # whether what is built now will be thrown away
    statements: int = 0
    calls: int = 0
    sections: set[str] = field(default_factory=set)
    unit: Value | None = None  # the parameter of the vector function that is open
    iterations: list[Any] = field(default_factory=list)  # the current one of each open loop, outermost first
    destination: object = None  # in `x = f(...)`, what `x` holds while `f` is called
    allocations: dict[Hashable, Value] = field(default_factory=dict)
    outside: Outside = field(default_factory=Outside)
    fresh: dict[int, object] = field(default_factory=dict)  # by id, what the innermost run-time branch or loop has made
    homes: list[tuple[int, int, Hashable]] = field(default_factory=list)  # see `control.Loop`

    def at(self, loc: Location | None) -> None:
        self.loc = self.b.loc = loc

    def number(self) -> int:
        self.serial += 1
        return self.serial


TRACE: ContextVar[Trace | None] = ContextVar("pypto", default=None)


def fault(name: str, message: str, hint: str | None = None) -> BevelError:
    """During a trace, it is moved to the line that is being traced."""
    return BevelError(name, message, calling_line(), hint)


def unsupported(message: str, hint: str | None = None) -> BevelError:
    return fault("unsupported-op", message, hint)


def current(name: str = "this") -> Trace:
    if (trace := TRACE.get()) is None:
        raise fault("wrong-place", f"{name} belongs in a `pl.jit` kernel")
    return trace
