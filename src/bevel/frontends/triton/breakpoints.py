"""`breakpoint()` in a Triton kernel, and the marks that a debugger needs.

The usual TTIR only says that there is a breakpoint. The marked kernel is made by running the front end again, past
Triton's cache, with a `tt.print` for each mark. tests/triton_kernels/test_breakpoints.py tests what this relies on.
"""

from __future__ import annotations

import ast
import collections
import contextvars
import functools
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import driver

from bevel.driver.debug import launcher, marks, settings
from bevel.driver.debug.marks import Moment, Shown, Site
from bevel.errors import BevelError
from bevel.frontends.triton import compat, internals
from bevel.ir.nodes import Kernel

_HAS_BREAKPOINT = "bevel.breakpoint"  # an attribute of the module
launcher.trials.add(("triton.runtime.autotuner", "_bench"))


@dataclass
class _Marking:
    sites: dict[str, Site] = field(default_factory=dict)  # by the text that each one's `tt.print` has
    refusal: BevelError | None = None  # Triton would wrap it in an error of its own


_marking: contextvars.ContextVar[_Marking | None] = contextvars.ContextVar("marking", default=None)


class _Step(ast.stmt):
    """Runs a function where the code generator would visit a statement."""

    action: Callable[[], None]


@functools.cache
def install() -> None:
    generator = importlib.import_module("triton.compiler.code_generator").CodeGenerator
    own = generator.visit_compound_statement

    def visit_block(self: Any, statements: Any) -> None:
        is_ours = type(driver.active).__module__.startswith("bevel.") and not compat.is_library_file(self.file_name)
        own(self, list(_with_steps(self, statements)) if is_ours and isinstance(statements, list) else statements)

    generator.visit_compound_statement, generator.visit__Step = visit_block, lambda self, step: step.action()


def _with_steps(generator: Any, statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    def step(at: ast.AST, action: Callable[..., None], *args: Any) -> ast.stmt:
        made = ast.copy_location(_Step(), at)
        made.action = functools.partial(action, *args)
        return made

    marking, owner = _marking.get(), generator.cur_node
    marker = marking and _Marker(generator, marking, isinstance(owner, ast.FunctionDef))
    for node in statements:
        stops = marks.is_breakpoint(node) and "breakpoint" not in (*generator.lscope, *generator.gscope)
        if marker:
            yield step(node, marker.before, node, stops)
        flag = generator.module.set_attr, _HAS_BREAKPOINT
        yield step(node, *flag, generator.builder.get_unit_attr()) if stops else node
    if marker and statements:
        yield step(owner, marker.after, owner)


@dataclass
class _Marker:
    """For one block."""

    generator: Any
    marking: _Marking
    is_entry: bool

    def before(self, node: ast.stmt, stops: bool) -> None:
        (names, handles), function = self.names(), self.generator.jit_fn.fn
        try:
            if site := marks.site_before(node, function, self.generator.begin_line, names, stops):
                site.is_entry, self.is_entry = self.is_entry, False
                self.emit(site, handles)
        except BevelError as error:
            self.marking.refusal = error

    def after(self, owner: ast.stmt) -> None:
        """A loop goes back to its first line."""
        line = owner.lineno + self.generator.begin_line if isinstance(owner, ast.For | ast.While) else None
        names, handles = self.names()
        self.emit(Site(self.generator.jit_fn.fn, line, names), handles)

    def names(self) -> tuple[dict[str, Shown], list[Any]]:
        handles: list[Any] = []
        return {name: _shown(value, handles) for name, value in self.generator.lscope.items()}, handles

    def emit(self, site: Site, handles: list[Any]) -> None:
        text = f"bevel-mark-{id(site)}"
        self.marking.sites[text] = site
        self.generator.builder.create_print(text, False, handles, [False] * len(handles))


def _shown(value: Any, handles: list[Any]) -> Shown:
    """Adds the run-time values that it needs to `handles`."""
    if isinstance(value, tl.constexpr):
        return _shown(value.value, handles)
    if isinstance(value, tl.tensor) and value.handle is not None and value.dtype != tl.void:
        handles.append(value.handle)
        if value.dtype.is_ptr() and value.dtype.element_ty.is_block():
            return lambda moment: f"<block pointer to {value.dtype.element_ty}>"
        return _Tensor(len(handles) - 1, value.dtype)
    if isinstance(value, tl.tuple | tuple):
        items, fields = [_shown(x, handles) for x in value], getattr(getattr(value, "type", None), "fields", None)
        kind: Any = collections.namedtuple("tuple", fields, rename=True) if fields else tuple
        return lambda moment: tuple.__new__(kind, [item(moment) for item in items])
    if isinstance(value, tl.core.base_value) and hasattr(value, "__dict__") and not callable(value):
        parts = {name: _shown(x, handles) for name, x in vars(value).items() if name not in ("handle", "type")}
        parts |= {name: _shown(getattr(value, name), handles) for name in ("block_shape",) if hasattr(value, name)}
        return lambda moment: types.SimpleNamespace(**{name: part(moment) for name, part in parts.items()})
    if isinstance(value, list):
        return _shown(tuple(value), handles)
    return lambda moment: value


@dataclass
class _Tensor:
    operand: int
    dtype: Any

    def __call__(self, moment: Moment) -> object:
        array = moment.operands[self.operand]
        if not self.dtype.is_ptr():
            return marks.numbers(array, self.dtype.is_int_unsigned())
        element = moment.mark.args[self.operand].dtype.target.numpy
        if self.dtype.element_ty.is_int_unsigned() and element.kind == "i":
            element = np.dtype(f"u{element.itemsize}")
        return moment.pointers(array, element, self.operand)


def marked_kernel(src: Any, metadata: Any) -> Kernel | None:
    """None if it surely has no breakpoint."""
    is_python = getattr(getattr(src, "fn", None), "fn", None) is not None and not metadata.ir_override
    if not is_python or not (settings.lines() or _HAS_BREAKPOINT in metadata.bevel_ttir):
        return None
    token = _marking.set(marking := _Marking())
    try:
        ttir = internals.fresh_ttir(src, metadata)
    finally:
        _marking.reset(token)
    if marking.refusal:
        raise marking.refusal
    if not any(site.stops for site in marking.sites.values()):
        return None
    from bevel.frontends.triton.marked_reader import read_marked

    return read_marked(ttir, marking.sites)
