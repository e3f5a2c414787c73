"""Finds a function's source, and compiles its expressions so that `and`, `or`, `not` and `if` take run-time values."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import linecache
import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from bevel.errors import BevelError, Location
from bevel.frontends.tile import arithmetic, loops
from bevel.frontends.tile.scalars import Number, Scalar, cast, plain, select
from bevel.frontends.tile.tracing import current, fault
from bevel.ir import limits

HELPERS = "__bevel__"  # the name under which compiled expressions find this module's functions
Thunk = Callable[[], Any]


def definition_of(function: Any) -> ast.FunctionDef:
    if not isinstance(function, FunctionType):
        raise fault("bad-argument", f"a Python function is needed here, not a {type(function).__name__}")
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(text).get((code.co_name, code.co_firstlineno))
    if found is None:
        hint = "a kernel must be a `def` in a file or a notebook's cell, which has not changed since it was loaded"
        place = Location(code.co_filename, code.co_firstlineno)
        raise BevelError("no-source", f"the source of `{code.co_name}` cannot be found", place, hint)
    limits.checked_nodes(found, code.co_filename)
    return found


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    try:
        nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return {}
    return {(node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])): node for node in nodes}


def visible_names(function: FunctionType) -> dict[str, Any]:
    """Globals and closure in one dictionary, so that a comprehension or a lambda sees the kernel's names too."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            names[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            names.pop(name, None)
    return {**names, HELPERS: _Helpers}


@functools.lru_cache(maxsize=1 << 14)
def compiled(node: ast.expr | ast.stmt, file: str) -> CodeType:
    if isinstance(node, ast.stmt):
        return compile(ast.Module([node], []), file, "exec", dont_inherit=True)
    rewritten = ast.fix_missing_locations(ast.Expression(_Lazy().visit(copy.deepcopy(node))))
    return compile(rewritten, file, "eval", dont_inherit=True)


def _helper(name: str, at: ast.expr, *args: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Call(ast.Attribute(ast.Name(HELPERS, ast.Load()), name, ast.Load()), list(args), []), at
    )


def _thunk(body: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), body), body)


class _Lazy(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        *first, result = map(self.visit, node.values)
        for value in reversed(first):
            result = _helper("both" if isinstance(node.op, ast.And) else "either", node, value, _thunk(result))
        return result  # type: ignore[no-any-return]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _helper("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _helper("choice", node, node.test, _thunk(node.body), _thunk(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        kinds = ast.Tuple([ast.Constant(type(op).__name__) for op in node.ops], ast.Load())
        return _helper("chain", node, kinds, node.left, *map(_thunk, node.comparators))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in _BUILTINS:
            node.func = _helper("builtin", node.func, node.func)
        return node


def decided(test: Any) -> bool | Scalar:
    """A condition, as Python's `bool` if tracing can tell."""
    if not isinstance(test, Number):
        return bool(test)
    flag = cast(test, "bool")
    return flag if flag.known is None else bool(flag.known)


def _only_if(flag: Scalar, thunk: Thunk) -> Any:
    if (kernel := current().device) is None:
        return thunk()
    with kernel.under(flag.value):
        result = thunk()
        return result.read() if isinstance(result, Number) else result


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, among: item in among,
    "NotIn": lambda item, among: item not in among,
}
_BUILTINS: dict[str, Callable[..., Any]] = {
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "range": loops.serial,
    "int": lambda x: cast(x, "int32"),
    "float": lambda x: cast(x, "float32"),
    "bool": lambda x: cast(x, "bool"),
}


class _Helpers:
    @staticmethod
    def both(first: Any, second: Thunk) -> Any:
        if isinstance(flag := decided(first), bool):
            return second() if flag else first
        return flag & cast(_only_if(flag, second), "bool")

    @staticmethod
    def either(first: Any, second: Thunk) -> Any:
        if isinstance(flag := decided(first), bool):
            return first if flag else second()
        return flag | cast(_only_if(~flag, second), "bool")

    @staticmethod
    def negation(test: Any) -> Any:
        return not flag if isinstance(flag := decided(test), bool) else ~flag

    @staticmethod
    def choice(test: Any, if_true: Thunk, if_false: Thunk) -> Any:
        if isinstance(flag := decided(test), bool):
            return if_true() if flag else if_false()
        return select(flag, _only_if(flag, if_true), _only_if(~flag, if_false))

    @staticmethod
    def chain(kinds: tuple[str, ...], left: Any, *rest: Thunk) -> Any:
        right = rest[0]()
        holds = _COMPARISONS[kinds[0]](left, right)
        return _Helpers.both(holds, lambda: _Helpers.chain(kinds[1:], right, *rest[1:])) if rest[1:] else holds

    @staticmethod
    def builtin(function: Any) -> Any:
        """Python's own function, unless it is given a run-time value."""
        name = getattr(function, "__name__", "")
        if name not in _BUILTINS or function is not getattr(builtins, name):
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(map(plain, args))
            return (_BUILTINS[name] if any(isinstance(arg, Number) for arg in args) else function)(*args, **kwargs)

        return call
