"""Evaluates a kernel's expressions. Operators are Python's, but for division and those that short-circuit."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, MutableSet, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from bevel.errors import Location
from bevel.frontends.pypto.tracer import control
from bevel.frontends.pypto.tracer.merging import UNDEFINED, Lost, item_at
from bevel.frontends.pypto.tracer.scalars import (
    Known,
    Scalar,
    as_run_time,
    is_float,
    is_number,
    negation,
    truncated,
    truth,
)
from bevel.frontends.pypto.tracer.sources import Definition
from bevel.frontends.pypto.tracer.tracing import NOT_A_CONSTANT, Trace, fault
from bevel.ir.types import I1

# What a kernel sees in the place of some of Python's built-in names, and beside them.
BUILTINS: dict[str, Any] = {}
_SPELLINGS = {"Mult": "mul", "Div": "truediv", "BitAnd": "and_", "BitOr": "or_", "BitXor": "xor", "MatMult": "matmul"}
_SPELLINGS |= {"USub": "neg", "UAdd": "pos", "NotEq": "ne", "LtE": "le", "GtE": "ge"}
CONTAINERS = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_READERS = {"get", "keys", "values", "items", "index", "count", "copy", "item", "tolist", "sum", "min", "max"}
T = TypeVar("T")
_VALUE = "<value>"


def _is_in(x: Any, items: Any) -> Any:
    if isinstance(x, Scalar) or (isinstance(items, tuple | list) and any(isinstance(y, Scalar) for y in items)):
        return functools.reduce(operator.or_, (x == y for y in items), False)
    return x in items


def _is(x: Any, y: Any) -> Any:
    is_flag = all(isinstance(z, bool | Known) or (isinstance(z, Scalar) and z.value.dtype is I1) for z in (x, y))
    return x == y if is_flag else x is y


def _is_run_time(*operands: Any) -> bool:
    return any(isinstance(x, Scalar | Known) for x in operands)


def _divided(x: Any, y: Any, gives_rest: bool) -> Any:
    """PyPTO folds constants as Python does, and leaves the rest to C."""
    if _is_run_time(x, y) and all(is_number(z) and not is_float(z) for z in (x, y)):
        return truncated(x, y, gives_rest)
    if _is_run_time(x, y) and is_number(x) and is_number(y) and not gives_rest:
        return x / y
    return x % y if gives_rest else x // y


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Not": negation,
    "In": _is_in,
    "NotIn": lambda x, items: negation(_is_in(x, items)),
    "Is": _is,
    "IsNot": lambda x, y: negation(_is(x, y)),
    "FloorDiv": functools.partial(_divided, gives_rest=False),
    "Mod": functools.partial(_divided, gives_rest=True),
}


def operate(node: ast.AST, *operands: Any, in_place: bool = False) -> Any:
    name = type(node).__name__
    spelling = _SPELLINGS.get(name, name.lower())
    function = _OPERATORS.get(name) or getattr(operator, f"i{spelling.rstrip('_')}" if in_place else spelling)
    return _derived(function(*operands), operands)


def _derived(result: Any, operands: Sequence[Any]) -> Any:
    return Known(result) if type(result) in (int, bool) and _is_run_time(*operands) else result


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
        self.returns_at_run_time = False  # a `Known` condition has chosen among its `return` statements
        self.carried = frozenset[str]()  # the names that its open run-time loops assign to

    def move_to(self, node: ast.expr | ast.stmt) -> None:
        self.trace.at(Location.at_byte(self.scope.file, node.lineno, node.col_offset + 1, self.caller))

    def get(self, name: str, default: Any = UNDEFINED) -> Any:
        return self.trace.state.get((self.number, name), default)

    def bind(self, name: str, value: Any) -> None:
        self.trace.state[self.number, name] = value

    def made(self, value: T) -> T:
        self.trace.fresh[id(value)] = value
        return value

    def about_to_change(self, value: object) -> None:
        """An object of Python's changes once for each time that the code is traced, not for each time that it runs."""
        if self.trace.depth and id(value) not in self.trace.fresh:
            message = f"this {type(value).__name__} cannot be changed in a run-time loop or branch"
            raise fault(NOT_A_CONSTANT, message, "keep what changes in a name, or in a `pl.struct`")

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def traced(self, function: Any) -> Any:
        raise NotImplementedError

    def evaluate(self, node: ast.expr) -> Any:
        if (handler := getattr(self, f"of_{type(node).__name__}", None)) is None:
            raise fault("unsupported-syntax", "a kernel cannot hold this expression", "move it out of the kernel")
        if isinstance(value := handler(node), Iterator):
            self.about_to_change(value)
        return value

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
        if found is UNDEFINED and name in self.carried:
            message = f"`{name}` has no value in the first iteration of a run-time loop"
            raise fault(NOT_A_CONSTANT, message, "give it one before the loop")
        if found is UNDEFINED and (found := trace.constants.get(name, UNDEFINED)) is UNDEFINED:
            key = id(frame.scope.cells.get(name, frame.scope.globals)), name
            found = trace.outside.read(key, functools.partial(frame.scope.fetch, name))
        if found is UNDEFINED and (found := BUILTINS.get(name) or getattr(builtins, name, UNDEFINED)) is UNDEFINED:
            raise NameError(f"name {name!r} is not defined")
        if isinstance(found, Lost):
            raise fault(NOT_A_CONSTANT, f"`{name}` cannot be read here: {found.reason}")
        return found

    def of_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.move_to(node)
        if isinstance(owner, ModuleType):
            self.trace.outside.read((id(owner), node.attr), functools.partial(vars(owner).get, node.attr))
        return getattr(owner, node.attr)

    def of_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.move_to(node)
        return _derived(self.item(owner, key), [key])

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, tuple | list) and owner and isinstance(key, int | Scalar):
            return item_at(owner, key + len(owner) if isinstance(key, int) and -len(owner) <= key < 0 else key)
        return owner[key]

    def of_Slice(self, node: ast.Slice) -> Any:
        return slice(*(x and self.evaluate(x) for x in (node.lower, node.upper, node.step)))

    def of_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.each(node.elts))

    def of_List(self, node: ast.List) -> Any:
        return self.made(self.each(node.elts))

    def of_Set(self, node: ast.Set) -> Any:
        return self.made(set(self.each(node.elts)))

    def of_Dict(self, node: ast.Dict) -> Any:
        found = dict[Any, Any]()
        for key, value in zip(node.keys, node.values):
            found.update({self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value))
        return self.made(found)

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
        return operate(node.op, self.evaluate(node.operand))

    def of_BinOp(self, node: ast.BinOp) -> Any:
        return operate(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def of_Compare(self, node: ast.Compare) -> Any:
        sides = self.each([node.left, *node.comparators])
        links = (operate(op, x, y) for op, x, y in zip(node.ops, sides, sides[1:]))
        return functools.reduce(functools.partial(operate, ast.BitAnd()), links)

    def either(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        arms = [lambda arm=arm: self.bind(_VALUE, arm()) for arm in (then, otherwise)]
        control.branch(self.trace, truth(condition), *arms)
        if isinstance(value := self.trace.state.pop((self.number, _VALUE)), Lost):
            raise fault(NOT_A_CONSTANT, f"this expression has no single type: {value.reason}")
        return as_run_time(value) if isinstance(condition, Known) else value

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

    def of_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Any:
        element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
        hidden = {x.id: self.get(x.id) for y in node.generators for x in ast.walk(y.target) if isinstance(x, ast.Name)}
        items = [self.evaluate(element) for _ in self._combinations(node.generators)]
        for name, value in hidden.items():
            self.trace.state.pop((self.number, name), None) if value is UNDEFINED else self.bind(name, value)
        return self.made(items)

    def of_SetComp(self, node: ast.SetComp) -> Any:
        return self.made(set(self.of_ListComp(node)))

    def of_DictComp(self, node: ast.DictComp) -> Any:
        return self.made(dict(self.of_ListComp(node)))

    def of_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self.made(iter(self.of_ListComp(node)))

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
        while isinstance(partial := function, functools.partial):
            function, args, named = partial.func, [*partial.args, *args], partial.keywords | named
        if isinstance(method := type(function).__call__, FunctionType) and self.traced(method) is not method:
            function = MethodType(method, function)
        owner = args[0] if function is setattr and args else getattr(function, "__self__", None)
        if (isinstance(owner, CONTAINERS) and function.__name__ not in _READERS) or function is setattr:
            self.about_to_change(owner)
        if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
            args, function = [owner, *args], function.__func__
        self.trace.destination = destination and self.get(destination, None)
        if (traced := self.traced(function)) is not function:
            return traced(*args, **named)
        self.trace.outside.call(function)
        result = function(*args, **named)
        is_new = isinstance(function, type) or inspect.isgeneratorfunction(function) or function is iter
        return self.made(result) if is_new else _derived(result, args)
