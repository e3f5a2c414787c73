"""What global names stand for, through aliases and through the modules that re-export them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bevel.frontends.source.modules import Module, find_module

LANGUAGE = "triton.language"
JIT = ("triton.jit", "triton.runtime.jit", "triton.runtime.jit.jit")
LIBDEVICE = tuple(f"{LANGUAGE}.extra.{vendor}libdevice" for vendor in ("", "cuda.", "hip."))
GLUON = "triton.experimental.gluon"
_CUSTOMARY = {"tl": LANGUAGE, "triton": "triton"}  # what these names mean in a module whose source is not at hand
_HAVE_PLACEHOLDERS = ("triton", LANGUAGE, GLUON, *JIT, *LIBDEVICE)  # in packages that also work without Triton
_IMPORTING_CALLS = ("import_module", "importorskip")
_DEEPEST_ALIAS, _DEEPEST_IMPORT = 8, 24


class Imported(NamedTuple):
    name: str  # dotted: Triton's own name for what is Triton's, and otherwise as the import spells it
    module: Module | None = None  # if it is a module that was found
    is_missing: bool = False  # whether its source was looked for in vain

    @property
    def is_tritons(self) -> bool:
        return self.name.partition(".")[0] == "triton"


Meaning = Imported | ast.FunctionDef | None


class _Import(NamedTuple):
    module: str
    member: str | None = None


class Binding(NamedTuple):
    source: _Import | ast.AST  # an import, the name that is given another, or whatever else bound it
    arms: frozenset[tuple[ast.AST, int]]  # of the `if` and `try` statements around it

    def is_placeholder_for(self, other: Binding) -> bool:
        """Whether it makes an object only where the other's import did not happen."""
        if isinstance(self.source, _Import | ast.Name | ast.Attribute) or not isinstance(other.source, _Import):
            return False
        taken = dict(other.arms)
        return any(taken.get(statement, arm) != arm for statement, arm in self.arms)


class Imports:
    """Follows imports into other files. Each of those is read once."""

    def __init__(self) -> None:
        self.guessed: dict[str, set[str]] = {}  # by module, the names that were taken in their customary meaning
        self._scopes: dict[Module, Scope | None] = {}
        self._exports: dict[tuple[Module, str], set[Meaning]] = {}
        self._depth = 0

    def module(self, dotted: str, importer: Path) -> Imported:
        if (first := dotted.partition(".")[0]) == "triton" or first in sys.stdlib_module_names:
            return Imported(dotted)
        found = find_module(dotted, importer)
        return Imported(dotted, found, found is None)

    def member(self, owner: Imported, name: str) -> Imported:
        dotted = f"{owner.name}{'.' * (not owner.name.endswith('.'))}{name}"
        if meanings := self.exports(owner, name):
            meaning = _agreed(meanings)
            if not isinstance(meaning, Imported):
                return Imported(dotted)
            return meaning if meaning.is_tritons else meaning._replace(name=dotted)
        if owner.module and (submodule := owner.module.submodule(name)):
            return Imported(dotted, submodule)
        is_missing = owner.is_missing or owner.module is not None
        if is_missing and name in _CUSTOMARY:
            self.guessed.setdefault(owner.name, set()).add(name)
            return Imported(_CUSTOMARY[name])
        return Imported(dotted, None, is_missing)

    def exports(self, owner: Imported, name: str) -> set[Meaning]:
        """All that the module's source binds the name to."""
        if (module := owner.module) is None:
            return set()
        if self._depth > _DEEPEST_IMPORT:
            return {None}
        if module not in self._scopes:
            tree = module.parse()
            self._scopes[module] = Scope.of_module(tree, module.file, self) if tree and module.file else None
        if (module, name) not in self._exports:
            self._exports[module, name] = set()  # which is what a circular import sees
            self._depth += 1
            try:
                self._exports[module, name] = scope.meanings(name) if (scope := self._scopes[module]) else set()
            finally:
                self._depth -= 1
        return self._exports[module, name]


class Scope:
    """The bindings of a module, a function or a class. A name has a meaning only if all its bindings agree."""

    def __init__(self, node: ast.AST, parent: Scope | None, rebound: frozenset[str], file: Path, imports: Imports):
        self.node, self.parent, self.rebound, self.file, self.imports = node, parent, rebound, file, imports
        self.bindings: dict[str, list[Binding]] = {}
        self.stars: list[str] = []
        self._resolved: dict[str, Meaning] = {}
        pending = [Binding(child, frozenset()) for child in ast.iter_child_nodes(node)][::-1]
        while pending:
            pending += reversed(self._visit(*pending.pop()))

    @classmethod
    def of_module(cls, module: ast.Module, file: Path, imports: Imports) -> Scope:
        declarations = (node for node, _ in statements_of(module) if isinstance(node, ast.Global | ast.Nonlocal))
        return cls(module, None, frozenset(name for node in declarations for name in node.names), file, imports)

    def inner(self, node: ast.AST) -> Scope:
        return Scope(node, self, self.rebound, self.file, self.imports)

    def _visit(self, node: _Import | ast.AST, arms: frozenset[tuple[ast.AST, int]]) -> list[Binding]:
        """Records what the node binds, or gives the nodes inside it."""

        def bind(name: str, source: _Import | ast.AST) -> None:
            self.bindings.setdefault(name, []).append(Binding(source, arms))

        match node:
            case ast.Import(names):
                for alias in names:
                    first = alias.name.partition(".")[0]
                    bind(alias.asname or first, _Import(alias.name if alias.asname else first))
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    if alias.name == "*":
                        self.stars.append("." * level + (module or ""))
                    else:
                        bind(alias.asname or alias.name, _Import("." * level + (module or ""), alias.name))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                if isinstance(value, ast.Name | ast.Attribute):
                    bind(name, value)
                elif value and not _is_none(value):  # None stands in for an import that failed; no kernel can use it
                    bind(name, _import_by(value) or ast.Pass())
                    return [Binding(value, arms)]
            case ast.Assign(_, value) if _is_none(value):
                pass
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bind(name, node)
            case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
                bind(name, ast.Pass())
            case ast.AST():
                branches = node.orelse if isinstance(node, ast.If) else getattr(node, "handlers", [])
                always = [getattr(node, "test", None), *getattr(node, "finalbody", [])]
                return [
                    Binding(child, arms | {(node, child in branches)} if branches and child not in always else arms)
                    for child in ast.iter_child_nodes(node)
                ]
        return []

    def home(self, name: str) -> Scope | None:
        return self if name in self.bindings else self.parent.home(name) if self.parent else None

    def resolve(self, node: ast.AST) -> str | ast.FunctionDef | None:
        """The dotted name that an expression stands for, or the function in this file."""
        meaning = self._meaning(node, 0)
        return meaning.name if isinstance(meaning, Imported) else meaning

    def _meaning(self, node: _Import | ast.AST, depth: int) -> Meaning:
        match node:
            case _Import(dotted, member):
                module = self.imports.module(dotted, self.file)
                return self.imports.member(module, member) if member else module
            case ast.Attribute(value, name):
                owner = self._meaning(value, depth)
                return self.imports.member(owner, name) if isinstance(owner, Imported) else None
            case ast.Name(name) if depth <= _DEEPEST_ALIAS:
                if self.parent and name not in self.bindings:
                    return self.parent._meaning(node, depth)
                if name not in self._resolved:
                    self._resolved[name] = self._global(name, depth)
                return self._resolved[name]
        return node if isinstance(node, ast.FunctionDef) else None

    def _global(self, name: str, depth: int) -> Meaning:
        if name not in self.bindings and (not self.stars or name in ("range", "float")):
            return None if name in self.rebound else Imported(f"builtins.{name}")
        return _agreed(self.meanings(name, depth))

    def meanings(self, name: str, depth: int = 0) -> set[Meaning]:
        """All that this scope binds the name to, placeholders aside."""
        if name in self.rebound:
            return {None}
        bindings = self.bindings.get(name, [])
        found = [(binding, self._meaning(binding.source, depth + 1)) for binding in bindings]
        real = [binding for binding, x in found if isinstance(x, Imported) and x.name in _HAVE_PLACEHOLDERS]
        meanings = {x for binding, x in found if not any(map(binding.is_placeholder_for, real))}
        if bindings and not real:
            return meanings
        stars = [self.imports.module(star, self.file) for star in self.stars]
        meanings.update(*(self.imports.exports(star, name) for star in stars))
        if not bindings and name not in _CUSTOMARY and LANGUAGE in self.stars:
            meanings.add(Imported(f"{LANGUAGE}.{name}"))
        # A module that cannot be read may have any name.
        unread = [star for star in stars if star.module is None and star.name != LANGUAGE]
        if name in _CUSTOMARY:
            return meanings or {self.imports.member(star, name) for star in unread if star.is_missing}
        return meanings | {None} if meanings and unread and not bindings else meanings

    def spelling_of_language(self) -> Iterator[str]:
        """The ways to write `triton.language` here."""
        names = ["tl"]
        scope: Scope | None = self
        while scope:
            names, scope = [*names, *scope.bindings], scope.parent
        yield from (name for name in names if self.resolve(ast.Name(name)) == LANGUAGE)
        if self.resolve(ast.Name("triton")) == "triton":
            yield LANGUAGE


def _agreed(meanings: Iterable[Meaning]) -> Meaning:
    first, *others = [*meanings] or [None]
    return None if others else first


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _import_by(call: ast.AST) -> _Import | None:
    match call:
        case ast.Call(ast.Name(function) | ast.Attribute(_, function), [ast.Constant(str(module))]):
            is_dotted = all(part.isidentifier() for part in module.split("."))
            return _Import(module) if function in _IMPORTING_CALLS and is_dotted else None
    return None


def statements_of(module: ast.Module) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each statement, with the scopes whose names it can see. A class's names are hidden from its functions."""
    pending: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(module, ())]
    while pending:
        owner, path = pending.pop()
        if owner is not module:
            yield owner, path
        if isinstance(owner, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef):
            path = (*path, owner)
        parts = ("body", "orelse", "finalbody", "handlers", "cases")
        pending += reversed([(node, path) for part in parts for node in getattr(owner, part, ())])
