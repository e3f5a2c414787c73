"""Runs a kernel's branches, loops and jumps. On constants they are Python's; on run-time values they become IR.

A jump sets flags among the function's names, and what follows it runs under them. So branches merge the flags and loops
carry them, as they do any other name.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from bevel.errors import BevelError
from bevel.frontends.tile.operations import launches, loops
from bevel.frontends.tile.operations.declarations import alloc_var
from bevel.frontends.tile.tracer import merging
from bevel.frontends.tile.tracer.breakpoints import Marker
from bevel.frontends.tile.tracer.carrying import Carrier, Retrace
from bevel.frontends.tile.tracer.expressions import decided, negation
from bevel.frontends.tile.tracer.merging import RESULT, Block, Place
from bevel.frontends.tile.tracer.state import mentioned_in
from bevel.frontends.tile.tracer.statements import Statements
from bevel.frontends.tile.values.scalars import BOOL, Number, Scalar, condition
from bevel.frontends.tile.values.tracing import device, fault, temporarily
from bevel.ir import limits

# Whether statements still run, whether the innermost loop has been left, and whether the function has.
_LIVE, _BROKEN, _RETURNED = "<live>", "<broken>", "<returned>"
_MAX_UNROLLED = 64  # iterations of a loop whose state cannot be carried
_FIXED_BY_UNROLLING = ("out-of-scope", "run-time-state", "not-a-constant")
Body = Sequence[ast.stmt]
Action = Callable[[], None]


class _Break(Exception):
    pass


def loop_break() -> None:
    raise _Break


def _breaks(body: Sequence[ast.AST]) -> bool:
    return any(
        isinstance(node, ast.Break)
        or getattr(node, "attr", getattr(node, "id", "")) == "loop_break"
        or _breaks(node.orelse if isinstance(node, ast.For | ast.While) else list(ast.iter_child_nodes(node)))
        for node in body
        if not isinstance(node, ast.FunctionDef)
    )


def _always_jumps(body: Body) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Break | ast.Continue | ast.Return)


class Runner(Statements):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        self.loops = self.branches = 0  # how many enclose the statement; only run-time branches count
        self.may_launch, self.marker = True, Marker(function, self.names, self.trace)
        self.resume()

    def run(self, body: Body) -> Any:
        """The function's body. Gives what it returns."""
        self.block(body)
        self.if_live((), lambda: self.leave(None))
        return self.names.get(RESULT)

    def resume(self) -> None:
        self.names.update({_LIVE: True, _BROKEN: False, _RETURNED: False})

    def flag(self, name: str) -> bool | Scalar:
        return decided(self.names.get(name))

    def state(self, *nodes: ast.AST) -> Block:
        return Block(self.names, mentioned_in(*nodes))

    def branch(self, flag: Scalar, nodes: Sequence[ast.AST], then: Action, otherwise: Action) -> None:
        with temporarily(self, branches=self.branches + 1):
            merging.branch(self.state(*nodes), flag, then, otherwise)

    def if_live(self, nodes: Sequence[ast.AST], action: Action) -> None:
        def resumed() -> None:
            self.resume()
            action()

        if not isinstance(live := self.flag(_LIVE), bool):
            self.branch(live, nodes, resumed, lambda: self.names.update({_LIVE: False}))
        elif live:
            resumed()

    def block(self, body: Body) -> None:
        for position, node in enumerate(body):
            self.move_to(node)
            self.trace.statements += 1
            limits.check_statements(self.trace.statements, self.trace.loc)
            if self.trace.is_marked and self.marker.before(node):
                continue
            try:
                if isinstance(node, ast.If) and (_always_jumps(node.body) or _always_jumps(node.orelse)):
                    return self.on_If(node, body[position + 1 :])
                self.statement(node)
            except _Break:
                if not self.loops and self.caller and not self.branches:
                    raise  # to the loop around the macro's call
                self.on_Break(node)
            self.names.flush()
            if self.trace.after_statement:
                self.trace.after_statement()
            if self.flag(_LIVE) is not True:
                if rest := body[position + 1 :]:
                    self.if_live(rest, functools.partial(self.block, rest))
                return None
        return self.marker.after()

    def on_Continue(self, node: ast.stmt) -> None:
        self.names[_LIVE] = False

    def on_Break(self, node: ast.stmt) -> None:
        if not self.loops:
            raise fault(
                "unsupported-syntax", "this function has no loop to leave", "return a flag, and `break` on that"
            )
        self.names.update({_LIVE: False, _BROKEN: True})

    def on_Return(self, node: ast.Return) -> None:
        self.leave(node.value and self.evaluate(node.value))

    def leave(self, result: Any) -> None:
        self.names.update({_LIVE: False, _BROKEN: True, _RETURNED: True, RESULT: result})
        self.names.locs[RESULT] = self.trace.loc

    def on_If(self, node: ast.If, rest: Body = ()) -> None:
        """`rest` follows the statement. It joins the arm that does not jump, and so sees the names bound there."""
        then, otherwise = (arm if _always_jumps(arm) else [*arm, *rest] for arm in (node.body, node.orelse))
        if isinstance(flag := self.test(node.test), bool):
            return self.block(then if flag else otherwise)
        return self.branch(flag, [*then, *otherwise], lambda: self.block(then), lambda: self.block(otherwise))

    def on_With(self, node: ast.With, position: int = 0) -> None:
        if position == len(node.items):
            return self.block(node.body)
        item = node.items[position]
        manager = self.evaluate(item.context_expr)

        def inside(value: Any) -> None:
            if item.optional_vars:
                self.assign(item.optional_vars, value, rebinds=True)
            self.on_With(node, position + 1)

        if isinstance(manager, launches.Kernel):
            return self.launch(node, manager, lambda ids: inside(ids[0] if len(ids) == 1 else ids))
        with manager as value:
            inside(value)
        return self.marker.settle() if self.trace.device and self.trace.is_marked else None

    def launch(self, node: ast.With, kernel: launches.Kernel, program: loops.Body) -> None:
        """A `return` on a run-time condition ends the programs, or the threads, that meet it."""
        if not self.may_launch:
            message = "an earlier `T.Kernel` may `return`, and the host cannot know whether it did"
            raise fault("unsupported-syntax", message, "put the rest of that kernel under `else`")
        state = self.state(node)
        kernel.run(program)
        self.trace.at(state.loc)
        if not all(isinstance(self.flag(name), bool) for name in (_LIVE, _BROKEN, _RETURNED)):
            if self.flag(_RETURNED) is False:
                raise fault("unsupported-syntax", "a loop around `T.Kernel` cannot be left on a value of the device")
            self.may_launch = False
            self.names.pop(RESULT, None)
            self.resume()
        merging.leave_kernel(state)

    def on_For(self, node: ast.For) -> None:
        loop = self.evaluate(node.iter)
        if isinstance(loop, range) and self.trace.device:
            loop = loops.Serial(loop.start, loop.stop, loop.step)
        elif isinstance(loop, loops.Serial) and not self.trace.device:
            loop = loop.constants()
        if isinstance(loop, Number):
            loop.read()
            raise fault("unsupported-syntax", "a loop needs a range, not a number", "write `T.serial(n)`")
        if not isinstance(loop, loops.Loop):
            return self.unrolled(node, iter(loop))
        state = self.state(node)
        try:
            self.run_time_for(node, loop, state)
        except BevelError as error:
            values = loop.values(_MAX_UNROLLED) if error.name in _FIXED_BY_UNROLLING else None
            if values is None or not state.can_restore:
                raise
        else:
            return self.end_loop(node)
        state.restore()
        return self.unrolled(node, iter(values))

    def run_time_for(self, node: ast.For, loop: loops.Loop, state: Block) -> None:
        targets, body = [(node.target, len(loop.extents) if isinstance(loop, loops.Parallel) else None)], node.body
        while isinstance(loop, loops.Parallel) and (inner := self.parallel_inside(body, [x for x, _ in targets])):
            targets.append((body[0].target, len(inner.extents)))  # type: ignore[attr-defined]
            loop, body = loop.around(inner), body[0].body  # type: ignore[attr-defined]

        def iteration(at: list[Scalar]) -> None:
            for names, count in targets:
                mine, at = at[:count], at[len(at[:count]) :]
                self.assign(names, mine[0] if len(mine) == 1 else mine, rebinds=True)
            self.block(body)

        carrier = Carrier(state, self.trace.carried.setdefault(node, set()), loop.is_ordered, loop.surely_runs())
        self.run_time_loop(node, carrier, iteration, loop.run, set())

    def parallel_inside(self, body: Sequence[ast.stmt], targets: list[ast.expr]) -> loops.Parallel | None:
        """The loop that is the whole of this body, if the two can be one."""
        inner = body[0] if len(body) == 1 else None
        if not (isinstance(inner, ast.For) and isinstance(inner.iter, ast.Call)) or inner.orelse:
            return None
        outer = {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}
        if any(isinstance(x, ast.Name) and x.id in outer for x in ast.walk(inner.iter)):
            return None
        kind = inspect.unwrap(self.evaluate(inner.iter.func))
        return self.evaluate(inner.iter) if isinstance(kind, type) and issubclass(kind, loops.Parallel) else None

    def unrolled(self, node: ast.For, items: Iterator[Any]) -> None:
        is_done = False

        def iteration() -> None:
            nonlocal is_done
            if is_done := (item := next(items, items)) is items:
                return
            self.assign(node.target, item, rebinds=True)
            self.python_iteration(node.body)

        while not is_done and self.flag(_LIVE) is not False:
            self.if_live([node], iteration)
        self.end_loop(node)

    def python_iteration(self, body: Body) -> None:
        with temporarily(self, loops=self.loops + 1):
            self.block(body)
        self.names[_LIVE] = negation(self.flag(_BROKEN))

    def end_loop(self, node: ast.For | ast.While) -> None:
        def end() -> None:
            returned = self.flag(_RETURNED)
            self.names.update({_LIVE: negation(returned), _BROKEN: returned})

        def finish() -> None:
            self.resume()
            self.block(node.orelse)

        if not node.orelse or (broken := self.flag(_BROKEN)) is True:
            end()
        elif broken is False:
            finish()
        else:
            self.branch(broken, node.orelse, end, finish)

    def on_While(self, node: ast.While) -> None:
        """It is unrolled for as long as Python can tell that it goes on."""
        for _ in range(limits.MAX_CONSTANT_TRIPS):
            self.move_to(node)
            if self.flag(_LIVE) is False:
                return self.end_loop(node)
            if self.trace.device and self.flag(_LIVE) is not True:
                return self.if_live([node], lambda: self.run_time_while(node))
            if self.trace.device and (_breaks(node.body) or self.tried(node)[0]):
                return self.run_time_while(node)
            if not self.flag(_LIVE) or not self.test(node.test):
                return self.end_loop(node)
            self.python_iteration(node.body)
        self.move_to(node)
        message = f"this loop's condition is a constant that stays true for {limits.MAX_CONSTANT_TRIPS:,} iterations"
        raise fault("bad-loop", message, "loop with `range`, or count in a `T.alloc_var`")

    def tried(self, node: ast.While) -> tuple[bool, bool]:
        """Whether its test is a run-time value, and whether that changes Python's state. The trial is undone."""
        kernel, state, answers = device(), self.state(node.test), []
        kernel.b.region([], kernel.scoped(lambda: answers.append(self.test(node.test))))
        changes = state.changes(state.before, state.snapshot())
        if not state.can_restore:
            raise state.refusal(next(place for place in changes if place[0].is_opaque))
        state.restore()
        return not isinstance(answers[0], bool), bool(changes)

    def run_time_while(self, node: ast.While) -> None:
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        assigns = any(isinstance(x, ast.NamedExpr) for x in ast.walk(node.test))
        tests_inside = assigns or self.state(node.test).calls_macros or self.tried(node)[1]
        body, finished, read = node.body, f"<finished {node.lineno}>", set[Place]()
        if tests_inside:  # so that the body, and what follows the loop, see what the test changes
            leave = [ast.Assign([ast.Name(finished, ast.Store())], ast.Constant(True)), ast.Break()]
            body = [ast.fix_missing_locations(ast.copy_location(ast.If(node.test, body, leave), node))]
            self.names[finished] = False
        known = self.trace.carried.setdefault(node, set())
        carrier = Carrier(self.state(node), known, True, is_endless or tests_inside)

        def run(iteration: loops.Body, goes_on: Callable[[], Any] | None) -> None:
            def test() -> Any:
                going = Scalar(condition(goes_on() if goes_on else True), BOOL)
                if tests_inside:
                    return going
                holds, _, names = carrier.watching(lambda: self.tested(node, going))
                read.update(names)
                return holds

            loops.repeat_while(test, lambda: iteration([]))

        self.run_time_loop(node, carrier, lambda at: self.block(body), run, read, tests_inside)
        if tests_inside:
            self.names[_BROKEN] = negation(self.names.pop(finished))
        self.end_loop(node)
        if is_endless and not _breaks(node.body) and self.flag(_RETURNED) is not False:
            self.leave(self.names.get(RESULT))

    def tested(self, node: ast.While, going: Scalar) -> Any:
        """After a `break` the test is not asked again."""
        if going.known is not None:
            return self.test(node.test)
        with device().under(going.value):
            return going & self.test(node.test)

    def run_time_loop(
        self,
        node: ast.For | ast.While,
        carrier: Carrier,
        body: loops.Body,
        run: Callable[..., None],
        read: set[Place],
        breaks: bool = False,
    ) -> None:
        breaks, going = breaks or _breaks(node.body), None

        def iteration(at: list[Scalar]) -> None:
            nonlocal breaks
            body(at)
            self.marker.after(node)
            if going is not None:
                going.write(negation(self.flag(_BROKEN)))
            elif self.flag(_BROKEN) is not False:  # by a `return`, or in a macro
                breaks = True
                raise Retrace
            self.names.update({_LIVE: True, _BROKEN: False})

        def build() -> None:
            nonlocal going
            going = alloc_var("bool", True) if breaks else None
            run(lambda at: carrier.iteration(lambda: iteration(at), read), None if going is None else going.read)

        with temporarily(self, loops=self.loops + 1):
            carrier.run(build)
        self.names[_BROKEN] = negation(going) if going is not None and node.orelse else False
