"""Runs a kernel's statements, and inlines the functions that it calls.

A jump is noted among the call's names, and what follows it runs only if there was none. So branches merge the note
and loops carry it, as they do any other name.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import Parameter
from types import FunctionType
from typing import Any

from bevel.errors import BevelError
from bevel.frontends.pypto.tracer import control, sources
from bevel.frontends.pypto.tracer.expressions import CONTAINERS, Evaluator, Scope, operate
from bevel.frontends.pypto.tracer.merging import Lost, Traced
from bevel.frontends.pypto.tracer.scalars import (
    Known,
    Scalar,
    as_run_time,
    choose,
    converted,
    expect,
    maximum,
    truth,
    value_of,
)
from bevel.frontends.pypto.tracer.sources import Definition
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, Key, current, fault
from bevel.ir import limits
from bevel.ir.nodes import Value, const
from bevel.ir.types import I32, I64

_JUMP, _RESULT = "<jump>", "<result>"
_NONE, _CONTINUE, _BREAK, _RETURN = range(4)
MAX_HARDWARE_TRIPS = 65_535  # of a loop in a vector function


@dataclass(frozen=True)
class Range:
    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Iterator[int]:
        return map(Known, range(self.start, self.stop, self.step))

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.step))

    def __getitem__(self, index: Any) -> Any:
        return range(self.start, self.stop, self.step)[index]

    @property
    def is_constant(self) -> bool:
        return Scalar not in map(type, (self.start, self.stop, self.step))

    @property
    def count(self) -> Any:
        if self.is_constant:
            return len(self)
        span = choose(self.step > 0, self.stop - self.start, self.start - self.stop)
        return maximum(span + abs(self.step) - 1, 0) // abs(self.step)


@dataclass(frozen=True)
class Section:
    """Its statements are for one kind of core."""

    core: str


class Function:
    """A user's function. Calling it traces its body in place."""

    def __init__(self, definition: Definition, scope: Scope, signature: inspect.Signature) -> None:
        self.definition, self.scope, self.signature = definition, scope, signature
        self.__name__ = getattr(definition, "name", "<lambda>")

    @classmethod
    def of(cls, function: FunctionType) -> Function | None:
        if (definition := sources.definition_of(function)) is None:
            return None
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        scope = Scope(function.__code__.co_filename, function.__globals__, cells, None)
        return cls(definition, scope, inspect.signature(function, follow_wrapped=False))

    def bound(self, args: Sequence[Any], named: Any) -> dict[str, Any]:
        try:
            arguments = self.signature.bind(*args, **named)
        except TypeError as error:
            raise fault("bad-argument", f"these arguments do not fit `{self.__name__}`: {error}") from None
        arguments.apply_defaults()
        return dict(arguments.arguments)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.run(self.bound(args, named))

    def run(self, arguments: dict[str, Any]) -> Any:
        trace = current()
        frame = Frame(trace, self.definition, self.scope)
        limits.check_nesting(trace.calls, trace.loc, "calls")
        for name, value in {**arguments, _JUMP: _NONE}.items():
            frame.bind(name, value)
        trace.calls += 1
        if isinstance(body := self.definition.body, list):
            frame.block(body)
            if frame.get(_RESULT, None) is not None and sources.may_end_without_return(body):
                frame.unless_jumped(lambda: frame.bind(_RESULT, None))
        else:
            frame.bind(_RESULT, frame.evaluate(body))
        trace.calls -= 1
        if isinstance(result := frame.get(_RESULT, None), Lost):
            raise fault(NOT_A_CONSTANT, f"`{self.__name__}` returns no single type: {result.reason}")
        if not frame.is_captured:
            trace.state = {key: x for key, x in trace.state.items() if key[0] != frame.number}
        trace.at(frame.caller)
        return as_run_time(result) if frame.returns_at_run_time else result


class Frame(Evaluator):
    def traced(self, function: Any) -> Any:
        return (isinstance(function, FunctionType) and Function.of(function)) or function

    def of_Lambda(self, node: Definition) -> Function:
        self.is_captured, listed = True, node.args
        plain = [*listed.posonlyargs, *listed.args]
        defaults = [*[None] * (len(plain) - len(listed.defaults)), *listed.defaults]
        kinds: list[tuple[Any, Any, Any]] = [(x, Parameter.POSITIONAL_OR_KEYWORD, y) for x, y in zip(plain, defaults)]
        kinds += [(listed.vararg, Parameter.VAR_POSITIONAL, None)]
        kinds += [(x, Parameter.KEYWORD_ONLY, y) for x, y in zip(listed.kwonlyargs, listed.kw_defaults)]
        kinds += [(listed.kwarg, Parameter.VAR_KEYWORD, None)]
        parameters = [Parameter(x.arg, k, default=self.evaluate(y) if y else Parameter.empty) for x, k, y in kinds if x]
        return Function(node, Scope(self.scope.file, {}, {}, self), inspect.Signature(parameters))

    def block(self, body: Sequence[ast.stmt]) -> None:
        for position, node in enumerate(body):
            self.move_to(node)
            self.trace.statements += 1
            limits.check_statements(self.trace.statements, self.trace.loc)
            if (handler := getattr(self, f"on_{type(node).__name__}", None)) is None:
                raise fault("unsupported-syntax", "a kernel cannot hold this statement", "move it out of the kernel")
            handler(node)
            if isinstance(jump := self.get(_JUMP), Scalar) or jump:
                if rest := body[position + 1 :]:
                    self.unless_jumped(functools.partial(self.block, rest))
                return

    def unless_jumped(self, action: control.Action, jump: Any = None) -> None:
        def resumed() -> None:
            self.bind(_JUMP, _NONE)
            action()

        control.branch(self.trace, (self.get(_JUMP) if jump is None else jump) == _NONE, resumed)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            control.give_name(value, target.id)
            self.bind(target.id, value)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            self.place(target)[1](value)
        elif isinstance(target, ast.Tuple | ast.List):
            items, names = list(value), target.elts
            star = next((k for k, x in enumerate(names) if isinstance(x, ast.Starred)), None)
            if star is not None and (spare := len(items) - len(names) + 1) >= 0:
                items[star : star + spare] = [items[star : star + spare]]
            for name, item in zip(names, items, strict=True):
                self.assign(name.value if isinstance(name, ast.Starred) else name, item)

    def place(self, target: ast.Subscript | ast.Attribute) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """How to read it and how to write it. Its own parts are evaluated once."""
        if not isinstance(owner := self.evaluate(target.value), Traced | tuple):
            self.about_to_change(owner)
        if isinstance(target, ast.Attribute):
            return functools.partial(getattr, owner, target.attr), functools.partial(setattr, owner, target.attr)
        key = self.evaluate(target.slice)
        return functools.partial(self.item, owner, key), functools.partial(operator.setitem, owner, key)

    def on_Pass(self, node: ast.Pass) -> None:
        return None

    def on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.assigned(node.targets[0], node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.assigned(node.target, node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        by_name = functools.partial(self.evaluate, target), functools.partial(self.assign, target)
        read, write = by_name if isinstance(target, ast.Name) else self.place(target)
        if in_place := isinstance(old := read(), CONTAINERS):
            self.about_to_change(old)
        write(operate(node.op, old, self.evaluate(node.value), in_place=in_place))

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        function: Any = self.of_Lambda(node)
        for decorator in self.each(node.decorator_list)[::-1]:
            function = decorator(function)
        self.bind(node.name, function)

    def on_Assert(self, node: ast.Assert) -> None:
        expect(truth(self.evaluate(node.test)), "bad-kernel", f"AssertionError: {ast.unparse(node.msg or node.test)}")

    def on_Raise(self, node: ast.Raise) -> None:
        expect(False, "bad-kernel", f"the kernel raises {ast.unparse(node.exc or node)}")

    def on_If(self, node: ast.If) -> None:
        condition = self.evaluate(node.test)
        control.branch(self.trace, truth(condition), lambda: self.block(node.body), lambda: self.block(node.orelse))
        if isinstance(condition, Known):
            self.mark_as_run_time(node)
            self.returns_at_run_time |= sources.may_return(node)

    def on_With(self, node: ast.With) -> None:
        with ExitStack() as stack:
            for item in node.items:
                manager = self.evaluate(item.context_expr)
                if isinstance(manager, Section) and manager.core != self.trace.core:
                    return
                entered = None if isinstance(manager, Section) else stack.enter_context(manager)
                if item.optional_vars:
                    self.assign(item.optional_vars, entered)
            self.block(node.body)

    def on_Return(self, node: ast.Return) -> None:
        self.bind(_RESULT, self.evaluate(node.value) if node.value else None)
        self.bind(_JUMP, _RETURN)

    def on_Break(self, node: ast.Break) -> None:
        self.bind(_JUMP, _BREAK)

    def on_Continue(self, node: ast.Continue) -> None:
        self.bind(_JUMP, _CONTINUE)

    def iteration(self, node: ast.For | ast.While, number: Any, item: Any = None) -> None:
        def run() -> None:
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            self.block(node.body)

        depth = len(iterations := self.trace.iterations)
        iterations.append((number, item))
        self.unless_jumped(run)
        del iterations[depth:]
        jump = self.get(_JUMP)
        self.bind(_JUMP, choose(jump == _CONTINUE, _NONE, jump) if sources.may_leave(node) else _NONE)

    def finish_loop(self, node: ast.For | ast.While) -> None:
        """A jump in its `else` is for the loop round it."""
        jump = self.get(_JUMP)
        self.bind(_JUMP, choose(jump == _BREAK, _NONE, jump) if sources.may_return(node) else _NONE)
        if node.orelse:
            self.unless_jumped(lambda: self.block(node.orelse), jump)

    def loop(self, node: ast.stmt, body: Callable[..., object], bounds: Sequence[Value] = (), **more: Any) -> None:
        needed = sources.named_outside(self.definition, node) | {_RESULT}

        def outlives(key: Key) -> bool:
            """A name that is a value belongs to it, and dies with it."""
            name = key[1]
            return (
                name in needed if key[0] == self.number else not isinstance(name, Value) or self.trace.b.can_use(name)
            )

        assigned = [(self.number, name) for name in sorted(sources.assigned_in(node))]
        outer, self.carried = self.carried, self.carried | sources.assigned_in(node)
        try:
            control.Loop(self.trace, body, assigned, outlives, bounds, **more).build()
        finally:
            self.carried = outer

    def unroll(self, node: ast.For | ast.While, number: int, item: Any = None) -> None:
        """One iteration of a loop that PyPTO leaves to run time, and with it all that the loop changes."""
        self.mark_as_run_time(node)
        self.iteration(node, number, item)
        self.mark_as_run_time(node)

    def mark_as_run_time(self, node: ast.stmt) -> None:
        for name in sources.assigned_in(node):
            if type(value := self.get(name)) in (int, bool, tuple):
                self.bind(name, as_run_time(value))

    def repeat_while(self, node: ast.For | ast.While, test: Callable[[], Any], body: Callable[[], object]) -> None:
        key: Hashable = (node, "goes on")

        def note_test() -> None:
            self.trace.state[self.number, key] = self.either(self.get(_JUMP) == _NONE, lambda: truth(test()), bool)

        def run() -> None:
            self.bind(_JUMP, _NONE)
            body()
            note_test()

        with control.nested(self.trace):  # the test is evaluated again if the loop has to be unrolled
            note_test()
        if self.trace.state[self.number, key] is not False:
            self.loop(node, run, condition=(self.number, key))
        del self.trace.state[self.number, key]

    def rolled_or_not(self, rolled: control.Action, unrolled: control.Action | None) -> None:
        """A loop whose body needs constants is unrolled, if its length is known."""
        trace = self.trace
        saved = {**vars(trace), "state": dict(trace.state), "iterations": list(trace.iterations)}
        try:
            rolled()
        except BevelError as error:
            if error.name != NOT_A_CONSTANT or unrolled is None:
                raise
            vars(trace).update(saved, statements=trace.statements)
            unrolled()

    def on_While(self, node: ast.While) -> None:
        def rolled() -> None:
            if self.trace.unit:
                raise fault(NOT_A_CONSTANT, "a vector function has no run-time `while`", "use `for` and `pl.range`")
            self.repeat_while(node, lambda: self.evaluate(node.test), lambda: self.iteration(node, 0))

        def unrolled() -> None:
            for number in range(limits.MAX_CONSTANT_TRIPS):
                if self.get(_JUMP) != _NONE or not self.evaluate(node.test):
                    return
                self.unroll(node, number)
            raise fault("too-large", "this loop needs constants, and is too long to unroll")

        self.rolled_or_not(rolled, unrolled)
        self.finish_loop(node)

    def on_For(self, node: ast.For) -> None:
        items = self.evaluate(node.iter)

        def unrolled() -> None:
            for number, item in enumerate(items):
                (self.unroll if isinstance(items, Range) else self.iteration)(node, number, item)
                if not isinstance(jump := self.get(_JUMP), Scalar) and jump:
                    return

        if isinstance(items, Range) and not (items.is_constant and len(items) <= 1):
            self.rolled_or_not(lambda: self.count(node, items), unrolled if items.is_constant else None)
        else:
            unrolled()
        self.finish_loop(node)

    def count(self, node: ast.For, items: Range) -> None:
        """A vector function's loops count from 0 by 1, and never end early."""
        trace = self.trace

        def numbered(number: Any) -> None:
            self.iteration(node, number := converted(number, I64), items.start + number * items.step)

        if trace.unit:
            text = f"a loop in a vector function runs at most {MAX_HARDWARE_TRIPS:,} times, not {{}}"
            expect(items.count <= MAX_HARDWARE_TRIPS, "field-too-large", text, items.count)
            self.loop(node, numbered, [const(0), value_of(items.count, I32), const(1)])
        elif sources.may_leave(node):
            key, count = (self.number, (node, "number")), items.count
            trace.state[key] = 0

            def step() -> None:
                trace.state[key] = (number := trace.state[key]) + 1
                numbered(number)

            self.repeat_while(node, lambda: trace.state[key] < count, step)
            del trace.state[key]
        elif isinstance(items.step, int) and items.step > 0:
            bounds = [value_of(x, I64) for x in (items.start, items.stop, items.step)]
            self.loop(node, lambda item: self.iteration(node, None, item), bounds)
        else:
            self.loop(node, numbered, [value_of(x, I64) for x in (0, items.count, 1)])


def traceable(decorator: str, function: object) -> Function:
    if not isinstance(function, FunctionType | Function):
        raise fault("bad-argument", f"`{decorator}` decorates a function, not {type(function).__name__}")
    if (found := function if isinstance(function, Function) else Function.of(function)) is None:
        raise fault("bad-kernel", f"the source of `{function.__name__}` cannot be read", "define it in a file")
    return found
