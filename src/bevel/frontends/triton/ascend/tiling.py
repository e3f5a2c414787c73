"""Block sizes for an autotuner that has no configs, read off the way that the kernel uses them."""

from __future__ import annotations

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import triton
from triton.runtime import JITFunction, KernelInterface

from bevel.errors import BevelError, calling_line
from bevel.frontends.triton.ascend_mode import MODE

_TILE_ELEMENTS = 4096
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda x, y: y and x // y,
}


def _names(node: ast.AST) -> set[str]:
    return {
        x.id if isinstance(x, ast.Name) else x.attr for x in ast.walk(node) if isinstance(x, ast.Name | ast.Attribute)
    }


class _Uses:
    def __init__(self, tree: ast.AST) -> None:
        self.nodes, self.made_from = list(ast.walk(tree)), defaultdict[str, set[str]](set)
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
                source = node.iter if isinstance(node, ast.For) else node.value
                for name in _names(node.targets[0] if isinstance(node, ast.Assign) else node.target):
                    self.made_from[name] |= _names(source) if source else set()

    def sources(self, node: ast.AST) -> set[str]:
        found, pending = set[str](), list(_names(node))
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.made_from[name]
        return found

    def is_tile(self, size: str) -> bool:
        calls = (x for x in self.nodes if isinstance(x, ast.Call) and "arange" in _names(x.func))
        return any(size in _names(call) for call in calls)

    def splits_grid(self, size: str) -> bool:
        products = (x for x in self.nodes if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Mult))
        pairs = (pair for x in products for pair in ((x.left, x.right), (x.right, x.left)))
        return any(_names(one) == {size} and "program_id" in self.sources(other) for one, other in pairs)

    def steps_loop(self, size: str) -> bool:
        return any(size in self.sources(x.iter) for x in self.nodes if isinstance(x, ast.For))

    def bounds(self, size: str) -> Iterator[ast.expr]:
        """What a mask keeps its indices below."""
        for x in self.nodes:
            if isinstance(x, ast.Compare) and isinstance(x.ops[0], ast.Lt) and size in self.sources(x.left):
                yield x.comparators[0]

    def length(self, size: str, numbers: Mapping[str, int]) -> int:
        """Of the axis that it tiles, or 0 if the launch's numbers do not tell."""
        fixed = {name: number for name, number in numbers.items() if not self.made_from[name]}
        return max((_value(bound, fixed) or 0 for bound in self.bounds(size)), default=0)


def _value(node: ast.expr, numbers: Mapping[str, int]) -> int | None:
    match node:
        case ast.Name(name):
            return numbers.get(name)
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            x, y = _value(left, numbers), _value(right, numbers)
            return None if x is None or y is None else _ARITHMETIC[type(op)](x, y)
    return None


def block_sizes(tree: ast.AST, missing: list[str], numbers: Mapping[str, int], has_fixed_grid: bool) -> dict[str, int]:
    """A tile that neither the grid nor a loop repeats must cover its axis. The others share what room is left."""
    uses, sizes = _Uses(tree), dict[str, int]()
    lengths = {x: uses.length(x, numbers) for x in missing}
    splitting, tiles = [x for x in missing if uses.splits_grid(x)], [x for x in missing if uses.is_tile(x)]
    given = [number for name, number in numbers.items() if uses.is_tile(name)]
    for size in missing:
        is_repeated = size in splitting or uses.steps_loop(size)
        if not (size in (*tiles, *splitting) and (is_repeated or lengths[size])) or (
            has_fixed_grid and size in splitting
        ):
            message = f"Bevel cannot choose `{size}` for an autotuner that has no configs"
            raise BevelError("unsupported-option", message, calling_line(), "list its values in `configs`")
        if not is_repeated:
            sizes[size] = triton.next_power_of_2(lengths[size])
    for size in (x for x in reversed(tiles) if x not in sizes):
        room = max(_TILE_ELEMENTS // math.prod([*sizes.values(), *given]), 1)
        sizes[size] = min(triton.next_power_of_2(lengths[size] or room), room)
    step = max((sizes[x] for x in tiles if uses.steps_loop(x)), default=1)
    shares = {x: triton.cdiv(lengths[x] or 1, MODE.cores["num_vectorcore"] * step) * step for x in splitting}
    return shares | sizes


class SelfTiling(KernelInterface):  # type: ignore[misc]
    def __init__(self, fn: Any) -> None:
        self.fn, self.arg_names, self.chosen = fn, fn.arg_names, dict[object, dict[str, int]]()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given, kernel, supplied = dict(zip(self.arg_names, args)) | kwargs, self.fn, set[str]()
        while not isinstance(kernel, JITFunction):
            kernel, supplied = kernel.fn, supplied | set(getattr(kernel, "values", ()))  # as by `triton.heuristics`
        missing = [
            x.name for x in kernel.params if x.is_constexpr and not (x.has_default or x.name in {*given, *supplied})
        ]
        numbers, is_fixed = {name: x for name, x in given.items() if type(x) is int}, not callable(kwargs.get("grid"))
        if (key := (*missing, *numbers.items(), is_fixed)) not in self.chosen:
            self.chosen[key] = block_sizes(kernel.parse(), missing, numbers, is_fixed)
        self.best_config = triton.Config(self.chosen[key])
        return self.fn.run(*args, **kwargs, **self.chosen[key])
