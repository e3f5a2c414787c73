"""Evaluates a kernel's expressions. Operators are Python's, but for those that choose what else is evaluated."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from bevel.errors import Location
from bevel.frontends.pypto.tracer import control
from bevel.frontends.pypto.tracer.merging import UNDEFINED, Lost, item_at
from bevel.frontends.pypto.tracer.scalars import Scalar, negation, truth
from bevel.frontends.pypto.tracer.sources import Definition
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, Trace, fault

# What a kernel sees in the place of some of Python's built-in names, and beside them.
BUILTINS: dict[str, Any] = {}
_SPELLINGS = {"Mult": "mul", "Div": "truediv", "BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "MatMult": "matmul"}
_SPELLINGS |= {"USub": "neg", "UAdd": "pos", "NotEq": "ne", "LtE": "le", "GtE": "ge", "Is": "is_", "IsNot": "is_not"}
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "add", "update", "setdefault", "sort", "reverse"}
_VALUE = "<value>"


def _is_in(x: Any, items: Any) -> Any:
    if isinstance(x, Scalar) or (isinstance(items, tuple | list) and any(isinstance(y, Scalar) for y in items)):
        return functools.reduce(operator.or_, (x == y for y in items), False)
    return x in items


def operator_for(node: ast.AST) -> Callable[..., Any]:
    special: dict[str, Any] = {"Not": negation, "In": _is_in, "NotIn": lambda x, items: negation(_is_in(x, items))}
    name = type(node).__name__
    function: Callable[..., Any] = special.get(name) or getattr(operator, _SPELLINGS.get(name, name.lower()))
    return function


class Scope:
    """Where a function's free names come from."""

    def __init__(self, file: str, names: Mapping[str, Any], cells: Mapping[str, CellType], outer: Evaluator | None):
        self.file, self.globals, self.cells, self.outer = file, names, cells, outer

    def fetch(self, name: str) -> Any:
        if name in self.cells:
            try:
                return self.cells[name].cell_contents
            except ValueError:
                return UNDEFINED
        return self.globals.get(name, UNDEFINED)


class Evaluator:
    """One call of a function. Its names are in the trace's state, under its number."""

    def __init__(self, trace: Trace, definition: Definition, scope: Scope) -> None:
        self.trace, self.definition, self.scope, self.caller = trace, definition, scope, trace.loc
        self.number, self.is_captured = trace.number(), False

    def move_to(self, node: ast.expr | ast.stmt) -> None:
        self.trace.at(Location.at_byte(self.scope.file, node.lineno, node.col_offset + 1, self.caller))

    def get(self, name: str, default: Any = UNDEFINED) -> Any:
        return self.trace.state.get((self.number, name), default)

    def bind(self, name: str, value: Any) -> None:
        self.trace.state[self.number, name] = value

    def forbid_effect(self, what: str) -> None:
        if self.trace.depth:
            hint = "keep what changes in a name, or in a `pl.struct`"
            raise fault(NOT_A_CONSTANT, f"{what} cannot be changed in a run-time loop or branch", hint)

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def traced(self, function: Any) -> Any:
        raise NotImplementedError

    def evaluate(self, node: ast.expr) -> Any:
        if (handler := getattr(self, f"of_{type(node).__name__}", None)) is None:
            raise fault("unsupported-syntax", "a kernel cannot hold this expression", "move it out of the kernel")
        return handler(node)

    def each(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return [
            x for y in nodes for x in (self.evaluate(y.value) if isinstance(y, ast.Starred) else [self.evaluate(y)])
        ]

    def of_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def of_Name(self, node: ast.Name) -> Any:
        name, frame, trace = node.id, self, self.trace
        while (found := frame.get(name)) is UNDEFINED and frame.scope.outer:
            frame = frame.scope.outer
        if found is UNDEFINED and (found := trace.constants.get(name, UNDEFINED)) is UNDEFINED:
            found = (scope := frame.scope).fetch(name)
            trace.outer_names[id(scope.cells.get(name, scope.globals)), name] = (
                functools.partial(scope.fetch, name),
                found,
            )
        if found is UNDEFINED and (found := BUILTINS.get(name) or getattr(builtins, name, UNDEFINED)) is UNDEFINED:
            raise NameError(f"name {name!r} is not defined")
        if isinstance(found, Lost):
            raise fault(NOT_A_CONSTANT, f"`{name}` cannot be read here: {found.reason}")
        return found

    def of_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.move_to(node)
        if isinstance(owner, list | dict | set) and node.attr in _MUTATORS:
            self.forbid_effect(f"a {type(owner).__name__}")
        return getattr(owner, node.attr)

    def of_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.move_to(node)
        if isinstance(owner, tuple | list) and owner and isinstance(key, int | Scalar):
            return item_at(owner, key + len(owner) if isinstance(key, int) and -len(owner) <= key < 0 else key)
        return owner[key]

    def of_Slice(self, node: ast.Slice) -> Any:
        return slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))

    def of_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.each(node.elts))

    def of_List(self, node: ast.List) -> Any:
        return self.each(node.elts)

    def of_Set(self, node: ast.Set) -> Any:
        return set(self.each(node.elts))

    def of_Dict(self, node: ast.Dict) -> Any:
        found = dict[Any, Any]()
        for key, value in zip(node.keys, node.values):
            found.update({self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value))
        return found

    def of_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return "".join(self.each(node.values))

    def of_FormattedValue(self, node: ast.FormattedValue) -> Any:
        x, convert = self.evaluate(node.value), {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion)
        x = operator.index(x) if isinstance(x, Scalar) else x
        return format(convert(x) if convert else x, self.evaluate(node.format_spec) if node.format_spec else "")

    def of_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.assigned(node.target, node.value))
        return value

    def of_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return operator_for(node.op)(self.evaluate(node.operand))

    def of_BinOp(self, node: ast.BinOp) -> Any:
        return operator_for(node.op)(self.evaluate(node.left), self.evaluate(node.right))

    def of_Compare(self, node: ast.Compare) -> Any:
        sides = self.each([node.left, *node.comparators])
        return functools.reduce(operator.and_, (operator_for(op)(x, y) for op, x, y in zip(node.ops, sides, sides[1:])))

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        arms = [lambda arm=arm: self.bind(_VALUE, arm()) for arm in (then, otherwise)]
        control.branch(self.trace, truth(condition), *arms)
        if isinstance(value := self.trace.state.pop((self.number, _VALUE)), Lost):
            raise fault(NOT_A_CONSTANT, f"this expression has no single type: {value.reason}")
        return value

    def of_IfExp(self, node: ast.IfExp) -> Any:
        return self.either(
            self.evaluate(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def of_BoolOp(self, node: ast.BoolOp, position: int = 0) -> Any:
        first = self.evaluate(node.values[position])
        if position == len(node.values) - 1:
            return first
        arms = lambda: self.of_BoolOp(node, position + 1), lambda: first
        return self.either(first, *(arms if isinstance(node.op, ast.And) else arms[::-1]))

    def of_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        hidden = {x.id: self.get(x.id) for y in node.generators for x in ast.walk(y.target) if isinstance(x, ast.Name)}
        items = [self.evaluate(node.elt) for _ in self._combinations(node.generators)]
        for name, value in hidden.items():
            self.trace.state.pop((self.number, name), None) if value is UNDEFINED else self.bind(name, value)
        return items

    def of_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return iter(self.of_ListComp(node))

    def _combinations(self, clauses: Sequence[ast.comprehension]) -> Iterator[None]:
        for item in self.evaluate(clauses[0].iter):
            self.assign(clauses[0].target, item)
            if all(map(self.evaluate, clauses[0].ifs)):
                yield from self._combinations(clauses[1:]) if clauses[1:] else [None]

    def assigned(self, target: ast.expr, node: ast.expr) -> Any:
        """A call may read the register that it is assigned to."""
        if isinstance(node, ast.Call) and isinstance(target, ast.Name):
            return self.of_Call(node, target.id)
        return self.evaluate(node)

    def of_Call(self, node: ast.Call, destination: str | None = None) -> Any:
        function, args, named = self.evaluate(node.func), self.each(node.args), dict[str, Any]()
        for keyword in node.keywords:
            named.update({keyword.arg: self.evaluate(keyword.value)} if keyword.arg else self.evaluate(keyword.value))
        self.move_to(node)
        if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
            args, function = [function.__self__, *args], function.__func__
        self.trace.destination = destination and self.get(destination, None)
        return self.traced(function)(*args, **named)
