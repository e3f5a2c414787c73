"""Runs a kernel's statements. Control flow on constants is Python's; on run-time values it becomes IR."""

from __future__ import annotations

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bevel.errors import Location
from bevel.frontends.tile import launches, loops
from bevel.frontends.tile.buffers import Buffer, Variable
from bevel.frontends.tile.declarations import alloc_var
from bevel.frontends.tile.dtypes import BOOL
from bevel.frontends.tile.expressions import compiled, decided
from bevel.frontends.tile.reporting import device_assert
from bevel.frontends.tile.scalars import Number, Scalar, condition, plain
from bevel.frontends.tile.tracing import device, fault, require_trace
from bevel.ir import limits
from bevel.ir.nodes import Const

_IN_PLACE = {
    ast.Add: "iadd",
    ast.Sub: "isub",
    ast.Mult: "imul",
    ast.Div: "itruediv",
    ast.FloorDiv: "ifloordiv",
    ast.Mod: "imod",
    ast.Pow: "ipow",
    ast.LShift: "ilshift",
    ast.RShift: "irshift",
    ast.BitAnd: "iand",
    ast.BitOr: "ior",
    ast.BitXor: "ixor",
    ast.MatMult: "imatmul",
}
_PLAIN_PYTHON = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Raise, ast.Delete)
_UNBOUND = object()


class Returned(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


class _Jumped(Exception):
    """Leaves the statements that follow a `break` or a `continue`."""

    def __init__(self, breaks: bool) -> None:
        self.breaks = breaks


@dataclass
class _Frame:
    """A loop that is being run. One on run-time values keeps its jumps in variables."""

    running: Variable | None = None  # false for the rest of a trip after a jump
    going: Variable | None = None  # false after a `break`
    jumps: int = 0


def loop_break() -> None:
    raise _Jumped(breaks=True)


def _jumps_in(body: Sequence[ast.AST]) -> set[str]:
    found = set()
    for node in body:
        if isinstance(node, ast.Break | ast.Continue) or getattr(node, "attr", getattr(node, "id", "")) == "loop_break":
            found.add("continue" if isinstance(node, ast.Continue) else "break")
        elif not isinstance(node, ast.For | ast.While | ast.FunctionDef):
            found |= _jumps_in(list(ast.iter_child_nodes(node)))
    return found


def snapshot(value: Any) -> Any:
    """What an assignment keeps: an element's value now, not the element."""
    if isinstance(value, Variable) and not value.is_named:
        return value
    return plain(value.read()) if isinstance(value, Number) else value


class Runner:
    """One call of a kernel function or a macro. `names` holds its globals and its locals alike."""

    def __init__(self, file: str, names: dict[str, Any]) -> None:
        self.file, self.names, self.trace = file, names, require_trace("a macro")
        self.caller = self.trace.loc
        self.frames: list[_Frame] = []
        self.depth = 0  # of run-time branches and loops
        self.assigned: list[dict[str, Any]] = []  # in each of those, the names that it bound and what they were before
        self.expired: dict[str, int] = {}

    def evaluate(self, node: ast.expr) -> Any:
        try:
            return eval(compiled(node, self.file), self.names)
        except NameError as error:
            if error.name not in self.expired:
                raise
            message = (
                f"`{error.name}` was assigned on line {self.expired[error.name]}, in a run-time block that has ended"
            )
            hint = "to carry a value out of a loop or a branch, make it with `T.alloc_var` before that"
            raise fault("out-of-scope", message, hint) from None

    def move_to(self, node: ast.stmt) -> None:
        self.trace.at(Location.at_byte(self.file, node.lineno, node.col_offset + 1, self.caller))

    def block(self, body: Sequence[ast.stmt]) -> None:
        frame = self.frames[-1] if self.frames else None
        for position, node in enumerate(body):
            self.move_to(node)
            jumps = frame and frame.jumps
            self.trace.statements += 1
            limits.check_statements(self.trace.statements, self.trace.loc)
            self.statement(node)
            if frame and frame.running is not None and frame.jumps != jumps and (rest := body[position + 1 :]):
                device().branch(condition(frame.running), lambda: self.nested(rest))
                return

    def statement(self, node: ast.stmt) -> None:
        if isinstance(node, _PLAIN_PYTHON):
            exec(compiled(node, self.file), self.names)
        elif isinstance(node, ast.Break | ast.Continue):
            raise _Jumped(isinstance(node, ast.Break))
        elif not isinstance(node, ast.Pass | ast.Global | ast.Nonlocal):
            handler = getattr(self, f"on_{type(node).__name__}", None)
            if handler is None or (isinstance(node, ast.For | ast.While) and node.orelse):
                raise fault("unsupported-syntax", "a kernel cannot hold this statement", "move it to a plain function")
            handler(node)

    @contextlib.contextmanager
    def run_time_block(self) -> Iterator[None]:
        """A name that it binds to something new has no one value afterwards."""
        loc = self.trace.loc
        self.assigned.append({})
        self.depth += 1
        try:
            yield
        except _Jumped as jump:
            self.record(jump)
        finally:
            self.depth -= 1
        for name, (before, line) in self.assigned.pop().items():
            after = self.names.get(name)
            is_same = after is before or (
                isinstance(after, int | float | str) and isinstance(before, type(after)) and after == before
            )
            if not is_same and (before is not _UNBOUND or isinstance(after, Number | Buffer)):
                self.names.pop(name, None)
                self.expired[name] = line
        self.trace.at(loc)

    def record(self, jump: _Jumped) -> None:
        frame = self.frames[-1] if self.frames else None
        if frame is None or frame.running is None:
            hint = "loop with `range` or `T.serial`"
            raise fault("unsupported-syntax", "a Python loop cannot be left on a run-time condition", hint)
        frame.jumps += 1
        frame.running.write(False)
        if jump.breaks and frame.going is not None:
            frame.going.write(False)

    def nested(self, body: Sequence[ast.stmt]) -> None:
        with self.run_time_block():
            self.block(body)

    def bind(self, name: str, value: Any, rebinds: bool = False) -> None:
        held = self.names.get(name, _UNBOUND)
        is_fresh = isinstance(value, Variable) and not value.is_named
        if isinstance(held, Variable) and isinstance(value, Number | int | float) and not (rebinds or is_fresh):
            return held.write(value)
        if isinstance(value, Variable):
            value.is_named = True
        named = value.buffer if isinstance(value, Variable) else value
        ir = named.storage if isinstance(named, Buffer) else named.value if isinstance(named, Scalar) else None
        if ir is not None and ir.name is None and not isinstance(ir, Const):
            ir.name = name
        if self.assigned and self.trace.loc:
            self.assigned[-1].setdefault(name, (held, self.trace.loc.line))
        self.expired.pop(name, None)
        self.names[name] = value
        return None

    def assign(self, target: ast.expr, value: Any, rebinds: bool = False) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, snapshot(value), rebinds)
        elif isinstance(target, ast.Subscript):
            self.evaluate(target.value)[self.key(target)] = value
        elif isinstance(target, ast.Attribute):
            owner = self.evaluate(target.value)
            if isinstance(held := getattr(owner, target.attr, None), Variable):
                held.write(value)
            else:
                setattr(owner, target.attr, snapshot(value))
        elif isinstance(target, ast.Tuple | ast.List):
            items = list(map(snapshot, value))
            star = next((k for k, element in enumerate(target.elts) if isinstance(element, ast.Starred)), None)
            if star is not None and (spare := len(items) - len(target.elts) + 1) >= 0:
                items[star : star + spare] = [items[star : star + spare]]
            if len(items) != len(target.elts):
                raise fault("bad-assignment", f"{len(items)} values cannot be unpacked into {len(target.elts)} names")
            for element, item in zip(target.elts, items):
                self.assign(element.value if isinstance(element, ast.Starred) else element, item, rebinds)

    def key(self, target: ast.Subscript) -> Any:
        parts = target.slice.elts if isinstance(target.slice, ast.Tuple) else None

        def part(node: ast.expr) -> list[Any]:
            if isinstance(node, ast.Slice):
                return [slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))]
            return list(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]

        return part(target.slice)[0] if parts is None else tuple(item for node in parts for item in part(node))

    def on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        combine, target = getattr(operator, _IN_PLACE[type(node.op)]), node.target
        if isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.key(target)
            owner[key] = combine(owner[key], self.evaluate(node.value))
        else:
            is_name = isinstance(target, ast.Name)
            read = ast.Name(target.id, ast.Load()) if is_name else ast.Attribute(target.value, target.attr, ast.Load())  # type: ignore[union-attr]
            self.assign(target, combine(self.evaluate(ast.copy_location(read, target)), self.evaluate(node.value)))

    def on_Return(self, node: ast.Return) -> None:
        if self.depth:
            raise fault("unsupported-syntax", "`return` cannot depend on a run-time value", "put the rest under `else`")
        raise Returned(node.value and self.evaluate(node.value))

    def on_Assert(self, node: ast.Assert) -> None:
        holds = decided(self.evaluate(node.test))
        if holds is not True:
            message = [self.evaluate(node.msg)] if node.msg else []
            if holds is False:
                raise AssertionError(*message)
            device_assert(holds, *message)

    def on_If(self, node: ast.If) -> None:
        flag = decided(self.evaluate(node.test))
        if isinstance(flag, bool):
            return self.block(node.body if flag else node.orelse)
        before, arms = dict(self.names), []

        def arm(body: Sequence[ast.stmt]) -> None:
            self.names.update(before)  # neither arm sees what the other assigns
            self.nested(body)
            arms.append(before.keys() - self.names.keys())

        if self.trace.device:
            self.trace.device.branch(flag.value, lambda: arm(node.body), lambda: arm(node.orelse))
        else:
            for taken, body in ((flag, node.body), (~flag, node.orelse)):
                self.trace.conditions.append(taken.value)
                arm(body)
                self.trace.conditions.pop()
        for name in arms[0]:
            self.names.pop(name, None)
        return None

    def on_With(self, node: ast.With, position: int = 0) -> None:
        if position == len(node.items):
            return self.block(node.body)
        item, leaving = node.items[position], list[Returned]()
        manager = self.evaluate(item.context_expr)

        def inside(value: Any) -> None:
            if item.optional_vars:
                self.assign(item.optional_vars, value, rebinds=True)
            self.on_With(node, position + 1)

        def program(ids: list[Scalar]) -> None:
            frames, self.frames = self.frames, []
            with self.run_time_block():
                self.depth -= 1  # each program runs all of it, so it may return
                try:
                    inside(ids[0] if len(ids) == 1 else ids)
                except Returned as returned:
                    leaving.append(returned)
                self.depth += 1
            self.frames = frames

        if isinstance(manager, launches.Kernel):
            before = dict(self.names)
            manager.run(program)
            self.names.update({name: value for name, value in before.items() if name not in self.names})
        else:
            with manager as value:
                inside(value)
        if leaving:
            raise leaving[0]
        return None

    def on_For(self, node: ast.For) -> None:
        loop, target, body = self.evaluate(node.iter), node.target, node.body
        if isinstance(loop, range) and self.trace.device:
            loop = loops.Serial(loop.start, loop.stop, loop.step)
        elif isinstance(loop, loops.Serial) and not self.trace.device:
            loop = loop.constants()
        if isinstance(loop, Number):
            raise fault("unsupported-syntax", "a loop needs a range, not a number", "write `T.serial(n)`")
        if not isinstance(loop, loops.Loop):
            return self.python_loop((lambda item=item: self.assign(target, item, rebinds=True) for item in loop), body)
        targets = [(target, len(loop.extents) if isinstance(loop, loops.Parallel) else None)]
        while isinstance(loop, loops.Parallel) and (inner := self.parallel_inside(body, [x for x, _ in targets])):
            targets.append((body[0].target, len(inner.extents)))  # type: ignore[attr-defined]
            loop, body = loops.Parallel(*loop.extents, *inner.extents), body[0].body  # type: ignore[attr-defined]

        def enter(at: list[Scalar]) -> None:
            for names, count in targets:
                mine, at = at[:count], at[len(at[:count]) :]
                self.assign(names, mine[0] if len(mine) == 1 else mine, rebinds=True)

        return self.run_time_loop(body, enter, loop.run)

    def parallel_inside(self, body: Sequence[ast.stmt], targets: list[ast.expr]) -> loops.Parallel | None:
        """The loop that is the whole of this body, if the two can be one."""
        inner = body[0] if len(body) == 1 else None
        if not (isinstance(inner, ast.For) and isinstance(inner.iter, ast.Call)) or inner.orelse:
            return None
        outer = {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}
        if any(isinstance(x, ast.Name) and x.id in outer for x in ast.walk(inner.iter)):
            return None
        kind = self.evaluate(inner.iter.func)
        return self.evaluate(inner.iter) if isinstance(kind, type) and issubclass(kind, loops.Parallel) else None

    def on_While(self, node: ast.While) -> None:
        def trips() -> Iterator[Callable[[], None]]:
            for _ in range(limits.MOST_CONSTANT_TRIPS):
                if not self.evaluate(node.test):
                    return
                yield lambda: None
            self.move_to(node)
            message = f"this loop's condition is a constant that stays true for {limits.MOST_CONSTANT_TRIPS:,} trips"
            raise fault("bad-loop", message, "count in a `T.alloc_var`")

        def run(trip: loops.Body, goes_on: Callable[[], Any] | None) -> None:
            def test() -> Any:
                going = condition(goes_on() if goes_on else True)
                with device().under(going):
                    return Scalar(condition(self.evaluate(node.test)), BOOL) & Scalar(going, BOOL)

            loops.repeat_while(test, lambda: trip([]))

        if self.trace.device and ("break" in _jumps_in(node.body) or self.is_run_time(node.test)):
            return self.run_time_loop(node.body, lambda at: None, run)
        return self.python_loop(trips(), node.body)

    def is_run_time(self, test: ast.expr) -> bool:
        """Tried in a region that is thrown away, since a condition may hold an atomic."""
        kernel, answers = device(), []
        kernel.b.region([], kernel.scoped(lambda: answers.append(decided(self.evaluate(test)))))
        return not isinstance(answers[0], bool)

    def python_loop(self, trips: Iterator[Callable[[], None]], body: Sequence[ast.stmt]) -> None:
        self.frames.append(_Frame())
        try:
            for enter in trips:
                enter()
                try:
                    self.block(body)
                except _Jumped as jump:
                    if jump.breaks:
                        break
        finally:
            self.frames.pop()

    def run_time_loop(self, body: Sequence[ast.stmt], enter: loops.Body, run: Callable[..., None]) -> None:
        jumps, frame = _jumps_in(body), _Frame()
        going = frame.going = alloc_var("bool", True) if "break" in jumps else None

        def trip(at: list[Scalar]) -> None:
            frame.running = alloc_var("bool", True) if jumps else None
            with self.run_time_block():
                enter(at)
                self.block(body)

        self.frames.append(frame)
        run(trip, None if going is None else going.read)
        self.frames.pop()
