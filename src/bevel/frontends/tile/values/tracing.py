"""The state of a trace. Pure expressions *float* until a statement uses them, and are then placed in the kernel.

So an expression of sizes can be written once, outside any kernel, and serve as a shape, a grid and an index.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from bevel.errors import BevelError, Location, calling_line
from bevel.frontends.tile.values.bounds import Axis, Bounds, Parameter
from bevel.ir import ops
from bevel.ir.builder import BoundedBuilder, Builder
from bevel.ir.nodes import NOTHING, Const, Effect, Kernel, Op, OpDef, Region, Value
from bevel.ir.rewrite import OnDemand, leaves
from bevel.ir.types import I32, Type

_TRACE: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


@contextlib.contextmanager
def temporarily(owner: object, **values: Any) -> Iterator[None]:
    """Give these attributes these values until the block ends."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


@dataclass
class Launch:
    """One `with T.Kernel(...)` block. Its grid is made of floating expressions of the parameters."""

    grid: Sequence[Value]
    threads: tuple[int, ...]
    loc: Location | None
    body: Region
    thread: Value
    lowering: Sequence[Callable[[Kernel], Kernel]] = ()  # what turns a dialect's body into plain block IR
    rounds: tuple[Value, Value] | None = (
        None  # if it is launched several times: the parameter that counts, and how many
    )


@dataclass
class Trace:
    """One kernel function, while its Python is being run."""

    constants: Mapping[str, int] | None = None  # what each `T.const` is; None while they are being found
    floating: Builder = field(default_factory=BoundedBuilder)
    bounds: Bounds = field(default_factory=Bounds)
    loc: Location | None = None
    device: Device | None = None
    launches: list[Launch] = field(default_factory=list)
    allocated: list[Any] = field(default_factory=list)  # the `Buffer`s of outputs and workspaces
    conditions: list[Value] = field(default_factory=list)  # of the run-time branches on the host that we are in
    assertions: list[tuple[Value, str, Location | None]] = field(default_factory=list)
    const_symbols: dict[str, Value] = field(default_factory=dict)
    pass_configs: dict[str, Any] = field(default_factory=dict)
    statements: int = 0  # how many have run
    macros: int = 0  # how many are running
    is_marked: bool = False  # whether each statement gets a mark for the debugger
    after_statement: Callable[[], None] | None = None
    carried: dict[Hashable, set[str]] = field(default_factory=dict)  # the names that each loop was found to carry
    # For a tensor with a layout: the `Buffer` that was given it, and the offset of an element from its indices.
    layouts: dict[Value, tuple[Any, Callable[..., Any]]] = field(default_factory=dict)
    name: str | None = None  # these two are set by `T.func_attr`
    out_idx: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[Trace]:
        token = _TRACE.set(self)
        try:
            yield self
        finally:
            _TRACE.reset(token)

    def at(self, loc: Location | None) -> None:
        self.loc = self.floating.loc = loc
        if self.device:
            self.device.b.loc = loc

    def under(self, condition: Value) -> AbstractContextManager[None]:
        return temporarily(self, conditions=[*self.conditions, condition])

    def assert_before_launch(self, holds: Value, text: str) -> None:
        """Each call that takes the branches which we are in tests this, before anything runs."""
        f = self.floating
        self.assertions.append((f(ops.OR, holds, f.negate(f.all(self.conditions))), text, self.loc))


def current() -> Trace:
    """Outside any kernel function, a trace that lasts for one expression."""
    return _TRACE.get() or Trace()


def require_trace(what: str) -> Trace:
    if (trace := _TRACE.get()) is None:
        raise fault(
            "outside-kernel", f"{what} is used outside a kernel function", "use it under `@T.prim_func` or `@jit`"
        )
    return trace


def device(what: str = "this") -> Device:
    if (found := require_trace(what).device) is None:
        raise fault("outside-kernel", f"{what} needs a kernel to run in", "put it inside `with T.Kernel(...)`")
    return found


def fault(name: str, message: str, hint: str | None = None) -> BevelError:
    return BevelError(name, message, current().loc or calling_line(), hint)


class _Builder(BoundedBuilder):
    @property
    def depth(self) -> int:
        return len(self._scopes)

    @property
    def last(self) -> Op:
        return self._scopes[-1].ops[-1]

    def at_depth(self, depth: int) -> AbstractContextManager[None]:
        """Build in an enclosing region, just before the op whose regions are still open."""
        return temporarily(self, _scopes=self._scopes[:depth])


class Outside:
    """The point just before a branch or a loop, for code that is being traced inside it. With no kernel, the host."""

    def __init__(self, kernel: Device | None, is_open: bool = False) -> None:
        self.kernel, self.is_open = kernel, is_open  # an open block makes no IR region, so all its values stay visible
        self.depth = kernel.b.depth if kernel else 0
        self.visible: ChainMap[Value, Value] = ChainMap(*kernel.visible.maps) if kernel else ChainMap()

    def sees(self, value: Value) -> bool:
        if self.is_open:
            return True
        parts = leaves(value, lambda op: op.is_pure and op.args and op.results[0] not in self.visible)
        ids = self.kernel.ids if self.kernel else ()
        return all(isinstance(part, Const | Parameter) or part in self.visible or part in ids for part in parts)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        kernel = self.kernel
        assert kernel is not None
        maps = list(self.visible.maps)
        with temporarily(kernel, reads={}), temporarily(kernel.visible, maps=maps), kernel.b.at_depth(self.depth):
            yield


class Device(OnDemand[Value]):
    """The kernel that is being built. Indexing it with a floating value places that value."""

    widens_rows = True  # whether all subscripts of a buffer are worked out in 64 bits, or only the last

    def __init__(self, grid: Sequence[Value], threads: tuple[int, ...]) -> None:
        super().__init__()
        self.b, self.grid, self.threads = _Builder(), grid, threads
        self.thread = Value(Type(I32), "thread")
        self.visible: ChainMap[Value, Value] = ChainMap({self.thread: self.thread})
        self.memo = self.visible  # type: ignore[assignment]
        self.ids: list[Value] = []
        self.reads: dict[Hashable, Value] = {}  # since the last write: so that `A[i]` twice is one value
        self.guards: list[Value] = []  # the conditions of the enclosing conditional expressions
        self.wanted: list[Value] = []  # what is being read is used only where these conditions hold
        self.axes: dict[Hashable, Axis] = {}  # the imaginary tensors of its probes
        self.is_probing = True
        self.addressed: set[Value] = set()  # the tensors that it has touched so far
        self.at_exit = contextlib.ExitStack()  # undoes the annotations that hold for this kernel alone
        self.parallel_depth = 0
        self.parallel_extents: dict[Value, int] = {}  # of each counter of a parallel loop, where that is a constant
        self.parallel_scope = 0  # the builder's depth just inside that loop
        self.unused_fragments: dict[Value, Outside] = {}  # and where each was allocated

    def finished(self, grid: Sequence[Value], loc: Location | None, body: Region) -> Launch:
        return Launch(grid, self.threads, loc, body, self.thread)

    def compute(self, value: Value) -> Value:
        if isinstance(value, Const | Parameter):
            return value
        op = value.op
        if op is None or not op.is_pure:
            message = f"`{value.name or 'a value'}` is used after the end of the loop or branch that made it"
            raise fault("out-of-scope", message, "keep it in a `T.alloc_var` or a buffer that is allocated outside")
        loc, self.b.loc = self.b.loc, op.loc or self.b.loc
        placed = self.b.emit(op.kind, [self.memo[arg] for arg in op.args], op.attrs)[0]
        self.b.loc = loc
        if placed.op is not None and placed.name is None:
            placed.name = value.name
        return placed

    def note_view(self, storage: Value) -> None:
        self.unused_fragments.pop(storage, None)

    def define(self, *values: Value) -> None:
        self.visible.update(zip(values, values))

    def emit(
        self,
        kind: OpDef,
        args: Iterable[Value] = (),
        attrs: Mapping[str, Any] = NOTHING,
        **named: Iterable[Value],
    ) -> tuple[Value, ...]:
        if kind.effect & (Effect.WRITES | Effect.WRITES_BUFFER | Effect.ORDERS):
            if self.guards:
                hint = "write an `if` statement instead"
                raise fault("unsupported-syntax", "a conditional expression cannot write to memory", hint)
            self.reads.clear()
        placed = {name: [self[value] for value in values] for name, values in named.items()}
        operands = [self[arg] for arg in args]
        for operand in operands:
            self.unused_fragments.pop(operand, None)
        results = self.b.emit(kind, operands, attrs, placed)
        self.define(*results)
        return results

    def scoped(self, body: Callable[..., Sequence[Value] | None]) -> Callable[..., list[Value]]:
        """A region's body for the builder: what is placed inside it is forgotten at its end."""

        def run(*params: Any) -> list[Value]:
            self.visible.maps.insert(0, {})
            reads, self.reads = self.reads, {}
            try:
                self.define(*(params[0] if params and isinstance(params[0], tuple) else params))
                return [self[value] for value in body(*params) or ()]
            finally:
                del self.visible.maps[0]
                self.reads = reads if self.guards else {}

        return run

    def branch(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: ()) -> Any:
        results = self.b.branch(self[condition], self.scoped(then), self.scoped(otherwise))
        self.define(*results)
        return results

    def under(self, guard: Value) -> AbstractContextManager[None]:
        return temporarily(self, guards=[*self.guards, guard])

    def unprobed(self) -> AbstractContextManager[None]:
        """For the language's own accesses that are meant to run past a buffer."""
        return temporarily(self, is_probing=False)

    def wanted_if(self, condition: Value) -> AbstractContextManager[None]:
        return temporarily(self, wanted=[*self.wanted, condition])
