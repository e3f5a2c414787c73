"""Ways to plant a fault in a library: in a kernel's source, in its launch, or in an allocation."""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton

Edit = Callable[[ast.AST], str | None]  # gives the text that replaces a node, if it applies there
Launch = Callable[..., Any]


def _call(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names


def _with_keywords(node: ast.Call, **texts: str | None) -> str | None:
    """None if the call lacks the first of them. A text of None drops the keyword."""
    if next(iter(texts)) not in (keyword.arg for keyword in node.keywords):
        return None
    words = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords} | texts
    parts = [*map(ast.unparse, node.args), *(f"{name}={text}" for name, text in words.items() if text)]
    return f"{ast.unparse(node.func)}({', '.join(parts)})"


def drop_mask(node: ast.AST) -> str | None:
    return _with_keywords(node, mask=None, other=None) if _call(node, "load", "store") else None


def shift_pointer(node: ast.AST) -> str | None:
    if not _call(node, "load", "store") or any(keyword.arg == "boundary_check" for keyword in node.keywords):
        return None
    shifted = copy.copy(node)
    shifted.args = [ast.BinOp(node.args[0], ast.Add(), ast.Constant(1)), *node.args[1:]] if node.args else []
    return ast.unparse(shifted)


def drop_other(node: ast.AST) -> str | None:
    return _with_keywords(node, other=None) if _call(node, "load") else None


def pad_with_seven(node: ast.AST) -> str | None:
    return _with_keywords(node, other="7") if _call(node, "load") else None


def drop_atomicity(node: ast.AST) -> str | None:
    if not _call(node, "atomic_add") or len(node.args) < 2:
        return None
    pointer, value, *rest = map(ast.unparse, [*node.args, *(x.value for x in node.keywords if x.arg == "mask")])
    mask = f", mask={rest[0]}" if rest else ""
    return f"tl.store({pointer}, tl.load({pointer}{mask}{', other=0' * bool(mask)}) + {value}{mask})"


def halve_program_id(node: ast.AST) -> str | None:
    return f"({ast.unparse(node)} // 2)" if _call(node, "program_id") else None


def promise_too_much(node: ast.AST) -> str | None:
    return f"tl.multiple_of({ast.unparse(node)} + 0, 2)" if _call(node, "program_id") else None


def zero_a_divisor(node: ast.AST) -> str | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod):
        divisor = ast.parse(f"({ast.unparse(node.right)}) * (tl.num_programs(0) < 0)", mode="eval").body
        return f"({ast.unparse(ast.BinOp(node.left, node.op, divisor))})"
    return None


def drop_barrier(node: ast.AST) -> str | None:
    return "None" if _call(node, "debug_barrier") else None


def flip_a_sign(node: ast.AST) -> str | None:
    if _call(node, "sqrt", "rsqrt", "log", "log2") and node.args:
        return f"{ast.unparse(node.func)}(-({ast.unparse(node.args[0])}))"
    return None


def edits(source: str, edit: Edit) -> Iterator[str]:
    """The source with each one change that this edit can make."""
    lines = source.encode().splitlines(keepends=True)
    for node in ast.walk(ast.Module(ast.parse(source).body[0].body, [])):
        if text := edit(node):
            before = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]
            after = [lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]
            yield b"".join([*before, text.encode(), *after]).decode()


def _replacing(launch: Launch, name: str, change: Callable[[Any], Any]) -> Launch:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(kernel.arg_names, args)) | kwargs
        return launch(kernel, **{**named, name: change(named[name])})

    return run


def leave_on_host(launch: Launch, name: str) -> Launch:
    return _replacing(launch, name, lambda x: torch.tensor(x.tolist(), dtype=x.dtype))


def forget_contiguous(launch: Launch, name: str) -> Launch:
    """As if the caller had passed a transposed view."""
    return _replacing(launch, name, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x)


def too_many_warps(launch: Launch, name: str) -> Launch:
    return lambda kernel, *args, **kwargs: launch(kernel, *args, **{**kwargs, "num_warps": 64})


def drop_last_program(launch: Launch, name: str) -> Launch:
    def run(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        def shorter(named: dict[str, Any]) -> list[int]:
            sizes = list(grid(named) if callable(grid) else grid)
            sizes[sizes.index(max(sizes))] -= max(sizes) > 1
            return sizes

        return launch(kernel, *args, grid=shorter, **kwargs)

    return run


def tune_without_restoring(launch: Launch, name: str) -> Launch:
    tuners = {}

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if tuners.get("is_running"):
            return launch(kernel, *args, **kwargs)
        configs = [triton.Config({}, num_warps=warps) for warps in (4, 8)]
        kwargs = {key: x for key, x in kwargs.items() if key not in configs[0].all_kwargs()}
        tuners["is_running"] = True
        try:
            return tuners.setdefault(kernel, triton.autotune(configs, key=[])(kernel)).run(*args, **kwargs)
        finally:
            tuners["is_running"] = False

    return run


IN_SOURCE: dict[str, list[Edit]] = {
    "out-of-bounds": [drop_mask, shift_pointer],
    "undefined-lane": [drop_other],
    "wrong-padding": [pad_with_seven],
    "race": [drop_atomicity, halve_program_id],
    "false-hint": [promise_too_much],
    "division-by-zero": [zero_a_divisor],
    "missing-barrier": [drop_barrier],
    "non-finite": [flip_a_sign],
}
# Each with the kind of fault that it plants, and the kind of argument that it needs: see `mutations.roles`.
IN_LAUNCH: dict[Callable[[Launch, str], Launch], tuple[str, str]] = {
    leave_on_host: ("bad-launch", "input"),
    too_many_warps: ("bad-launch", "any"),
    forget_contiguous: ("ignored-strides", "matrix"),
    drop_last_program: ("unwritten-memory", "empty"),
    tune_without_restoring: ("tuning-side-effect", "updated"),
}
