"""Finds the source of imported modules, as Python would, without running any."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Module(NamedTuple):
    file: Path | None  # a namespace package has none
    folders: tuple[Path, ...] = ()  # where its submodules are

    def parse(self) -> ast.Module | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.file.read_bytes()) if self.file else None
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    def submodule(self, name: str) -> Module | None:
        return _search(self.folders, name)


def find_module(dotted: str, importer: Path) -> Module | None:
    """What `import dotted` means in that file. A relative name starts with its dots."""
    parts, parents = dotted.lstrip("."), Path(os.path.abspath(importer)).parents
    level = len(dotted) - len(parts)
    if level > len(parents):
        return None
    module: Module | None = _package(parents[level - 1]) if level else Module(None, _search_path(list(parents)))
    for name in parts.split(".") if parts else ():
        module = module and module.submodule(name)
    return module


def _search_path(parents: list[Path]) -> tuple[Path, ...]:
    """The file's own project comes before what is installed. Its root is a folder above it that is no package."""
    roots = [folder for folder in parents if not _package(folder).file]
    return (*(x for root in roots for x in (root, root / "src")), *map(Path, sys.path), parents[0])


def _package(folder: Path) -> Module:
    file = folder / "__init__.py"
    return Module(file if os.path.isfile(file) else None, (folder,))


def _search(folders: Iterable[Path], name: str) -> Module | None:
    portions = []
    for folder in folders:
        if (package := _package(folder / name)).file:
            return package
        if os.path.isfile(file := folder / f"{name}.py"):
            return Module(file)
        if os.path.isdir(folder / name):
            portions.append(folder / name)
    return Module(None, tuple(portions)) if portions else None
