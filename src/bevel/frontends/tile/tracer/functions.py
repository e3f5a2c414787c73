"""`T.prim_func` and `T.macro`: from a Python function to the IR of its launches."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

from bevel.errors import Location
from bevel.frontends.tile.finishing.prim_func import Declared, PrimFunc
from bevel.frontends.tile.operations import declarations
from bevel.frontends.tile.operations.declarations import Ref, TensorType
from bevel.frontends.tile.operations.keywords import check_names
from bevel.frontends.tile.tracer.breakpoints import note_macro
from bevel.frontends.tile.tracer.control_flow import Runner
from bevel.frontends.tile.tracer.expressions import definition_of
from bevel.frontends.tile.tracer.scope import Lost, snapshot
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.scalars import Scalar, symbol
from bevel.frontends.tile.values.tracing import Trace, fault
from bevel.ir import limits

_PRIM_FUNC_HINTS = ("private", "check_well_formed")  # about TVM's modules
_ARGUMENTS = "<arguments>"  # a hidden name, so that a list that the caller also holds is seen to be shared


def _annotated(function: FunctionType, enclosing: Mapping[str, Any]) -> dict[str, Any]:
    """The annotations of the parameters. Those that Python left as text may name locals that no closure holds."""
    found = {}
    for name, annotation in function.__annotations__.items():
        is_text = isinstance(annotation, str) and not isinstance(annotation, scalars.dtype)
        try:
            found[name] = eval(annotation, {**function.__globals__, **enclosing}) if is_text else annotation
        except NameError:
            found[name] = annotation
    return found


def declared(name: str, annotation: Any) -> Declared | None:
    """What a parameter with this annotation is at run time, if anything."""
    if isinstance(annotation, TensorType):
        return annotation.named(name)
    if declarations.is_ptr(annotation) or isinstance(annotation, Scalar | scalars.dtype):
        type: Any = scalars.HANDLE if declarations.is_ptr(annotation) else getattr(annotation, "dtype", annotation)
        return symbol(name, type, is_size=False)
    return None


def _declares(annotation: ast.expr) -> bool:
    """In a function's body, Python's own types mark compile-time parameters."""
    return not (isinstance(annotation, ast.Name) and annotation.id in ("int", "float", "bool", "str"))


class _Annotated(Exception):
    """Every argument has met its annotation, which is all that the first run of an eager function is for."""


class _FunctionRunner(Runner):
    def __init__(self, function: FunctionType, fixed: Mapping[str, Any], pending: set[str]) -> None:
        super().__init__(function)
        self.names.update(fixed, **{_ARGUMENTS: tuple(fixed.values())})
        self.pending, self.params = pending, dict[str, Declared]()

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        name = getattr(node.target, "id", "")
        if node.value is not None or name not in self.pending:
            return super().on_AnnAssign(node)
        if (param := declared(name, self.evaluate(node.annotation))) is None:
            raise fault("bad-annotation", f"`{name}` needs a shape and a dtype", "write `T.Tensor((M, N), dtype)`")
        self.names[name] = self.params[name] = param
        self.pending.remove(name)
        if not self.pending and self.trace.constants is None:
            raise _Annotated
        return None


class Function:
    """A kernel function's source. Its run-time parameters are annotated in its signature or in its body."""

    def __init__(self, function: FunctionType, enclosing: Mapping[str, Any]) -> None:
        self.function, self.node = function, definition_of(function)
        self.signature, self.annotations = inspect.signature(function), _annotated(function, enclosing)
        self.loc = Location(function.__code__.co_filename, self.node.lineno)
        self.annotated_inside = {
            node.target.id
            for node in ast.walk(self.node)
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value is None
            if node.target.id in self.signature.parameters and _declares(node.annotation)
        }
        self.run_time = [
            name
            for name in self.signature.parameters
            if name in self.annotated_inside or declared(name, self.annotations.get(name)) is not None
        ]

    def trace(self, fixed: Mapping[str, Any], constants: Mapping[str, int] | None) -> PrimFunc:
        """With no `constants`, only as far as the last annotation."""
        trace, value = Trace(constants), None
        with trace.active():
            runner = _FunctionRunner(self.function, fixed, set(self.annotated_inside))
            for name in self.run_time:
                runner.names.pop(name, None)
                if name not in self.annotated_inside and (param := declared(name, self.annotations[name])) is not None:
                    runner.names[name] = runner.params[name] = param
            try:
                if constants is not None or runner.pending:
                    value = runner.run(self.node.body)
            except _Annotated:
                pass
            except RecursionError:  # in a plain function of the user's, whose depth no limit sees
                trace.at(trace.loc and trace.loc._replace(caller=None))
                raise fault("too-deep", "this statement overflows Python's stack", "make its recursion end") from None
            if isinstance(value, Lost):
                value.read()
            outputs = value if isinstance(value, tuple | list) else [] if value is None else [value]
            if not all(any(output is made for made in trace.allocated) for output in outputs):
                raise fault("bad-return", "a kernel function can return only tensors made by `T.empty`")
        params = {name: runner.params[name] for name in self.run_time if name in runner.params}
        return PrimFunc(
            trace.name or self.node.name, params, trace, self.loc, tuple(value) if isinstance(value, list) else value
        )


def prim_func(func: Any = None, **options: Any) -> Any:
    """Trace a function whose parameters are all annotated as tensors or scalars."""
    check_names("`T.prim_func`", options, _PRIM_FUNC_HINTS)
    enclosing = sys._getframe(1).f_locals

    def trace(function: FunctionType) -> PrimFunc:
        source, fixed = Function(function, enclosing), {}
        for name, parameter in source.signature.parameters.items():
            if source.annotations.get(name) in (int, float, bool):
                source.annotations[name] = scalars.dtype(source.annotations[name])
            elif isinstance(source.annotations.get(name, ""), int | float | None):  # a value in place of a type
                fixed[name] = source.annotations[name]
            elif name not in source.run_time and parameter.default is parameter.empty:
                with Trace(loc=source.loc).active():
                    hint = "annotate it with `T.Tensor(shape, dtype)`, or with a dtype for a scalar"
                    raise fault("bad-annotation", f"the parameter `{name}` of `{function.__name__}` has no type", hint)
            elif name not in source.run_time:
                fixed[name] = parameter.default
        source.run_time = [name for name in source.signature.parameters if name not in fixed]
        return source.trace(fixed, {})

    return trace if func is None else trace(func)


class Macro:
    """A function whose statements are traced into its caller's. Numbers go by value, unless annotated `T.Ref`."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.node, self.signature = function, definition_of(function), inspect.signature(function)
        self.by_reference = {name for name, annotation in _annotated(function, {}).items() if annotation is Ref}
        functools.update_wrapper(self, function)
        note_macro(function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        runner = Runner(self.function)
        runner.names[_ARGUMENTS] = tuple(bound.arguments.values())
        for name, value in bound.arguments.items():
            runner.names[name] = Ref.to(value) if name in self.by_reference else snapshot(value)
        runner.trace.macros += 1
        try:
            limits.check_nesting(runner.trace.macros, runner.caller, "calls of macros")
            return runner.run(self.node.body)
        finally:
            runner.trace.macros -= 1
            runner.trace.at(runner.caller)


def macro(func: Any = None, **options: Any) -> Any:
    check_names("`T.macro`", options, ())
    return Macro if func is None else Macro(func)
