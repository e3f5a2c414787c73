"""Finds a file's jit functions."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bevel.frontends.source.names import GLUON, JIT, LANGUAGE, Imports, Scope, statements_of
from bevel.ir.limits import checked_nodes

_LAUNCH_DECORATORS = ("triton.autotune", "triton.heuristics")
_ACCESSES = (f"{LANGUAGE}.load", f"{LANGUAGE}.store")


@dataclass(eq=False)
class JitFunction:
    node: ast.FunctionDef
    scope: Scope
    decorators: Sequence[object]
    nodes: list[ast.AST]  # everything in its body
    locals: frozenset[str]
    is_launched: bool = False
    is_called: bool = False
    mentions: set[ast.FunctionDef] = field(default_factory=set)

    @property
    def params(self) -> list[ast.arg]:
        return [*self.node.args.posonlyargs, *self.node.args.args, *self.node.args.kwonlyargs]

    @property
    def is_helper(self) -> bool:
        """Whether it may be handed tiles."""
        return self.is_called or any(isinstance(node, ast.Return) and node.value for node in self.nodes)

    @property
    def has_another_tl(self) -> bool:
        """Whether it uses a global `tl` of which nothing is Triton's."""
        uses = [x for x in self.nodes if isinstance(x, ast.Attribute) and getattr(x.value, "id", None) == "tl"]
        is_global = bool(uses) and "tl" not in self.locals
        return is_global and not any(str(self.scope.resolve(use)).startswith(f"{LANGUAGE}.") for use in uses)


Functions = Mapping[ast.FunctionDef, JitFunction]


class Unread(NamedTuple):
    name: str
    line: int
    reason: str


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    return list({node.id: None for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)})


def jit_functions(module: ast.Module, file: Path, imports: Imports) -> tuple[Functions, list[Unread]]:
    """Those that can be lifted, and the functions that look like kernels but cannot."""
    statements = list(statements_of(module))
    scopes: dict[ast.AST, Scope] = {}

    def scope_of(path: tuple[ast.AST, ...]) -> Scope:
        if (owner := path[-1]) not in scopes:
            scopes[owner] = scope_of(path[:-1]).inner(owner) if path[:-1] else Scope.of_module(module, file, imports)
        return scopes[owner]

    found, unread = {}, []
    for node, path in statements:
        if isinstance(node, ast.FunctionDef) and (node.decorator_list or _has_constexprs(node)):
            scope, decorators = scope_of(path), [x.func if isinstance(x, ast.Call) else x for x in node.decorator_list]
            if decorators and scope.resolve(decorators[-1]) in JIT:
                nodes = [inner for statement in node.body for inner in checked_nodes(statement, str(file))]
                names = [*assigned_names(nodes), *(x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))]
                found[node] = JitFunction(node, scope, [*map(scope.resolve, decorators)], nodes, frozenset(names))
            elif reason := _why_no_jit_function(node, scope, decorators):
                unread.append(Unread(node.name, node.lineno, reason))
    _note_uses(found, (node for node, _ in statements))
    return found, unread


def _has_constexprs(node: ast.FunctionDef) -> bool:
    return any(getattr(param.annotation, "attr", None) == "constexpr" for param in node.args.args)


def _why_no_jit_function(node: ast.FunctionDef, scope: Scope, decorators: Sequence[ast.expr]) -> str | None:
    """None unless the function looks like a kernel."""
    match decorators:
        case [*_, last] if str(scope.resolve(last)).startswith(GLUON) and str(scope.resolve(last)).endswith(".jit"):
            return "it is written in Gluon"
        case [*_, ast.Attribute(ast.Name("triton"), "jit")]:
            return "`triton` is bound to something other than Triton"
    calls = (x.func for x in ast.walk(node) if isinstance(x, ast.Call)) if _has_constexprs(node) else ()
    if any(getattr(call, "attr", None) in ("load", "store") and scope.resolve(call) in _ACCESSES for call in calls):
        return "its innermost decorator is not `triton.jit`" if decorators else "it has no `triton.jit` decorator"
    return None


def _note_uses(functions: Functions, statements: Iterable[ast.AST]) -> None:
    launched = {
        node.value.func.value.id
        for node in statements
        if isinstance(node, ast.Expr | ast.Assign | ast.Return) and isinstance(node.value, ast.Call)
        if isinstance(node.value.func, ast.Subscript) and isinstance(node.value.func.value, ast.Name)
    }
    for function in functions.values():
        is_tuned = any(decorator in _LAUNCH_DECORATORS for decorator in function.decorators)
        function.is_launched = is_tuned or function.node.name in launched
        for name in {node.id for node in function.nodes if isinstance(node, ast.Name)} - function.locals:
            meaning, home = function.scope.resolve(ast.Name(name)), function.scope.home(name)
            for other in [meaning, *(binding.source for binding in (home.bindings[name] if home else ()))]:
                if isinstance(other, ast.FunctionDef) and other in functions:
                    functions[other].is_called = True
                    function.mentions.add(other)
