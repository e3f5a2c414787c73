"""Hooks in Python's imports: to act once a library is loaded, and to offer modules under another library's names."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable, Container, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from bevel.errors import BevelError, MissingName, calling_line

# For each module's name, a function that gives its members, or the name of the module of Bevel's that it is.
Contents = Mapping[str, Callable[[], dict[str, Any]] | str]
_offered: set[str] = set()


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(self, name: str, *search: object) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                self.action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    if sys.modules.get(name) is not None:  # None there marks a module that must not be imported
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class MissingModule(BevelError, ModuleNotFoundError):  # type: ignore[misc]
    """So that a script can still try another."""


def lacking(owner: str) -> Callable[[str], Any]:
    """The `__getattr__` of a stand-in."""

    def refuse(name: str) -> Any:
        message = f"Bevel stands in for `{owner}`, but not for `{owner}.{name}`"
        if name.startswith("__") or f"{owner}.{name}" in _offered:  # Python then imports it
            raise AttributeError(name)
        raise MissingName("unsupported-op", message, calling_line())

    return refuse


class Namespace(SimpleNamespace):
    """An object that stands in for some of the attributes of `owner`."""

    def __init__(self, owner: str, /, **members: object) -> None:
        super().__init__(**members)
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        return lacking(vars(self).get("_owner", ""))(name)


def is_only_tried() -> bool:
    """Whether the user's line is in a `try` with handlers, as a portable library's import of a vendor's module is."""
    if (at := calling_line()) is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(at.file)))
    except SyntaxError:
        return False
    bodies = (x.body for x in ast.walk(tree) if isinstance(x, ast.Try) and x.handlers)
    return any(body[0].lineno <= at.line <= (body[-1].end_lineno or 0) for body in bodies)


def _is_a_probe() -> bool:
    return any(frame.f_code is importlib.util.find_spec.__code__ for frame, _ in traceback.walk_stack(None))


class StandInFinder:
    """Finds the modules in `contents`, and refuses the other modules of their packages.

    A library that only asks whether one of `hides` is installed is told no, so that it keeps to its usual way.
    """

    def __init__(
        self, contents: Contents, claim: str = "Bevel stands in for `{package}`", hides: Container[str] = ()
    ) -> None:
        self.contents, self.claim, self.hides = contents, claim, hides
        _offered.update(contents)

    def find_spec(self, name: str, *search: object) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if alias := next((x for x, members in self.contents.items() if members == parent and x in sys.modules), None):
            name = f"{alias}.{last}"
        package = next((x for x in itertools.accumulate(name.split("."), "{}.{}".format) if x in self.contents), None)
        if package is None or (name in self.hides and _is_a_probe()):
            return None
        if name not in self.contents:
            message = f"{self.claim.format(package=package)}, but not for `{name}`"
            raise MissingModule("unsupported-op", message, calling_line())
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        members = self.contents[module.__name__]
        if isinstance(members, str):
            sys.modules[module.__name__] = own = importlib.import_module(members)
            vars(own).setdefault("__path__", [])  # so that what is imported from below it is refused here
        else:
            vars(module).update({"__getattr__": lacking(module.__name__), **members()})
