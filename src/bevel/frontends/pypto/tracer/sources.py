"""Finds the syntax tree of a user's function, and the names in it."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.Lambda
LIBRARIES = sys.stdlib_module_names | {"bevel", "numpy", "torch", "ml_dtypes"}


@functools.lru_cache(16)
def _definitions(text: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Definition)]


def _holds(node: ast.Lambda, code: CodeType) -> bool:
    """Several lambdas may share a line."""
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((line, first), (last_line, last)) for line, last_line, first, last in code.co_positions() if last]
    return all(start <= low and high <= end for low, high in spans)


def definition_of(function: FunctionType) -> Definition | None:
    """None for a library's function or a generator, which are simply called, or if there is no source."""
    code = function.__code__
    if function.__globals__.get("__name__", "").partition(".")[0] in LIBRARIES or inspect.isgeneratorfunction(function):
        return None
    found = [
        node
        for node in _definitions("".join(linecache.getlines(code.co_filename, function.__globals__)))
        if getattr(node, "name", "<lambda>") == code.co_name
        if min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        if isinstance(node, ast.FunctionDef) or _holds(node, code)
    ]
    return found[-1] if found else None


@functools.lru_cache(1024)
def assigned_in(node: ast.AST) -> frozenset[str]:
    return frozenset(x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))


@functools.lru_cache(1024)
def named_outside(function: ast.AST, node: ast.AST) -> frozenset[str]:
    inside = set(ast.walk(node))
    return frozenset(x.id for x in ast.walk(function) if isinstance(x, ast.Name) and x not in inside)


@functools.lru_cache(1024)
def may_return(loop: ast.AST) -> bool:
    return any(isinstance(x, ast.Return) for x in ast.walk(loop))


def may_end_without_return(body: Sequence[ast.stmt]) -> bool:
    match body[-1] if body else None:
        case ast.Return() | ast.Raise():
            return False
        case ast.If(body=then, orelse=otherwise):
            return may_end_without_return(then) or may_end_without_return(otherwise)
        case ast.With(body=inner):
            return may_end_without_return(inner)
        case ast.While(test=ast.Constant(value=forever), body=inner) if forever:
            return _breaks(inner)
        case ast.For(body=inner, orelse=otherwise) | ast.While(body=inner, orelse=otherwise):
            return _breaks(inner) or may_end_without_return(otherwise)
    return True


def _breaks(nodes: Sequence[ast.AST]) -> bool:
    inner = (x.orelse if isinstance(x, ast.For | ast.While) else ast.iter_child_nodes(x) for x in nodes)
    return any(isinstance(x, ast.Break) for x in nodes) or any(_breaks(list(x)) for x in inner)


@functools.lru_cache(1024)
def may_leave(loop: ast.For | ast.While) -> bool:
    return may_return(loop) or _breaks(loop.body)
