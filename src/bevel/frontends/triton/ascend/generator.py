"""Triton's code generator, with the dialect's rules."""

from __future__ import annotations

import ast
import copy
from typing import Any

import triton.language as tl
from triton.compiler import code_generator
from triton.compiler.errors import CompilationError

from bevel.errors import BevelError, Location, MissingName
from bevel.frontends.triton.ascend import extension, rules


class _Refusal(BevelError, CompilationError):  # type: ignore[misc]
    """Triton lets only its own kind of error through."""


class _Range(ast.expr):
    """Stands for `tl.range`, whatever the kernel's module has imported."""


class Generator(code_generator.CodeGenerator):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_gluon:
            self.semantic = rules.Semantic(self.builder)

    def visit__Range(self, node: _Range) -> Any:
        return tl.range

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> Any:
        """Values beyond the last name are dropped."""
        names, values = node.targets[0] if isinstance(node, ast.Assign) else None, node.value
        if isinstance(names, ast.Tuple) and isinstance(values, ast.Tuple) and len(values.elts) > len(names.elts):
            node = copy.copy(node)
            node.value = ast.copy_location(ast.Tuple(values.elts[: len(names.elts)], ast.Load()), values)
        return super().visit_Assign(node)

    def visit_For(self, node: ast.For) -> Any:
        if isinstance(node.iter, ast.Call) and self.visit(node.iter.func) is extension.parallel:
            keywords = [keyword for keyword in node.iter.keywords if keyword.arg != "bind_sub_block"]
            loop, node = ast.copy_location(ast.Call(_Range(), node.iter.args[:5], keywords), node.iter), copy.copy(node)
            node.iter = loop
        return super().visit_For(node)

    def call_Function(self, node: ast.Call, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        if replaced := rules.REPLACED.get(id(getattr(fn, "__func__", fn))):
            fn, args = replaced, [fn.__self__, *args] if hasattr(fn, "__func__") else args
        return super().call_Function(node, fn, args, kws)

    def visit(self, node: Any) -> Any:
        try:
            return super().visit(node)
        except CompilationError as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, BevelError):
                cause = cause.__cause__ or cause.__context__
            if cause is None or cause is error or not hasattr(node, "lineno"):
                raise
            line = None if isinstance(cause, MissingName) else cause.location  # the stack has no line of a kernel
            line = line or Location(self.file_name, self.begin_line + node.lineno)
            raise _Refusal(cause.name, cause.message, line, cause.hint) from None
