"""Takes a launch from Triton: finds the kernel's TTIR, flattens the arguments, and hands both to the driver."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from triton.runtime.errors import OutOfResources

from bevel.driver.debug.launcher import launcher_for
from bevel.driver.launch import Launcher
from bevel.errors import BevelError, OutOfRoom, calling_line
from bevel.frontends.triton import arrays, breakpoints, compat, deferral, internals
from bevel.frontends.triton.options import is_host
from bevel.frontends.triton.stages import source_of
from bevel.runtime.gpu import Binary
from bevel.runtime.program import Shortcut, Source

if TYPE_CHECKING:
    from bevel.runtime.workers import Job

_PATIENCE = 64  # launches that take the usual way, before the shortcut is made anew
_SHORTCUT = """
def launch(x, y, z, stream, function, packed, info, enter, leave, *args):
    try:
        [{names}] = args
        fits = not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or stream is None) and {test}
    except Exception:
        fits = False
    if fits:
        {action}
    else:
        usual(x, y, z, stream, function, packed, info, enter, leave, *args)
"""


class SkippedConfig(OutOfRoom, OutOfResources):  # type: ignore[misc]
    """Triton's and Inductor's autotuners skip a config that raises Triton's own kind of error."""


def _describe(src: Any, binary: Binary) -> None:
    """A kernel's figures are those of the variant that was loaded last."""
    for kernel in internals.compiled_from(src):
        deferral.describe(kernel, binary)


def _leaves(kind: Any, path: tuple[int, ...], name: str, src: Any) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """The name, the path and Triton's type of each run-time value in an argument."""
    if path in getattr(src, "constants", ()) or kind == "constexpr":
        return
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from _leaves(item, (*path, index), f"{name}[{index}]", src)
    else:
        yield name, path, kind


def _descriptor_rank(kind: str) -> int | None:
    return kind.partition("[")[2].partition("]")[0].count(",") + 1 if kind.startswith("tensordesc") else None


class TritonLauncher:
    def __init__(self, src: Any, metadata: Any) -> None:
        if overflow := getattr(metadata, "bevel_overflow", None):
            message, hint, limit = overflow
            raise SkippedConfig("out-of-shared-memory", message, calling_line(), hint, (), metadata.shared, limit)
        self.src, self.metadata = src, metadata
        self.names = list(map(str, src.fn.arg_names if hasattr(src, "fn") else src.signature))
        self.leaves = [
            leaf
            for name, kind in src.signature.items()
            for leaf in _leaves(kind, (self.names.index(str(name)),), str(name), src)
        ]
        self.pickers: dict[int, Callable[[Sequence[Any]], Sequence[Any]]] = {}
        self.launcher: Launcher | None = None
        self.positions: dict[int, list[int]] = {}  # for each count of arguments, the run-time ones, if all are plain
        self.shortcuts: dict[tuple[int, str], type] = {}
        is_gpu = metadata.target.backend == "cuda" and not is_host(metadata.target)
        self.until_shortcut = 2 if is_gpu else -1  # many kernels are launched only once

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int | None,
        function: object,
        packed: object,
        info: object,
        enter: Any,
        leave: Any,
        *args: Any,
    ) -> None:
        launcher = self.launcher or self._make_launcher()
        flat = (self.pickers.get(len(args)) or self._make_picker(len(args)))(args)
        if not arrays.PLAIN.issuperset(map(type, flat)):
            flat = arrays.for_launch(launcher.source, launcher.names, flat)
        if compat.hook_is_set(enter):
            enter(info)
        try:
            launcher.launch(x, y, z, flat, stream)
        except BevelError as error:
            if error.name.startswith("out-of-") and error.name.endswith("-memory"):
                skipped = SkippedConfig(*error.args)
                skipped.__dict__.update(vars(error))
                raise skipped from None
            raise
        if compat.hook_is_set(leave):
            leave(info)
        self.until_shortcut -= 1
        if not self.until_shortcut:
            self.until_shortcut = _PATIENCE
            if len(args) in self.positions and (shortcut := launcher.shortcut(x, y, z, flat)):
                self._take(shortcut, len(args))

    def _take(self, shortcut: Shortcut, count: int) -> None:
        """Callers keep this object, and Python looks for `__call__` in its class."""
        if (key := (count, shortcut.test)) not in self.shortcuts:
            names = {position: f"a{k}" for k, position in enumerate(self.positions[count])}
            code = _SHORTCUT.format(names=", ".join(names.get(k, "_") for k in range(count)), **shortcut._asdict())
            scope = {**shortcut.scope, "__name__": __name__, "usual": TritonLauncher.__call__.__get__(self)}
            exec(code, scope)
            self.shortcuts[key] = type("TritonLauncher", (TritonLauncher,), {"__call__": staticmethod(scope["launch"])})
        self.__class__ = self.shortcuts[key]
        for kernel in internals.compiled_from(self.src):
            internals.skip_unread_launch_metadata(kernel)

    def precompile(self, grid: Sequence[int], args: Sequence[Any]) -> list[Job]:
        launcher, (x, y, z) = self.launcher or self._make_launcher(), (*grid, 1, 1)[:3]
        return launcher.precompile(x, y, z, self._make_picker(len(args))(args), launcher.source.read)

    def _make_launcher(self) -> Launcher:
        names = []
        for name, _, kind in self.leaves:
            rank = _descriptor_rank(kind)
            names += [name] if rank is None else [f"{name}.base", *[name] * (1 + 2 * rank)]
        source = dataclasses.replace(source_of(self.src, self.metadata), on_load=functools.partial(_describe, self.src))
        self.launcher = launcher_for(source, names, breakpoints.marked_kernel(self.src, self.metadata))
        return self.launcher

    def _make_picker(self, count: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """A compiled kernel may be launched again with all its arguments, or without the constant ones."""
        declared = [param.num for param in getattr(getattr(self.src, "fn", None), "params", ()) if param.is_constexpr]
        everything = range(len(self.names))
        layouts = (
            everything,
            [k for k in everything if k not in declared],
            sorted({path[0] for _, path, _ in self.leaves}),
        )
        given = next((list(layout) for layout in layouts if len(layout) == count), None)
        if given is None:
            message = f"`{self.metadata.name}` takes {len(self.names)} arguments, but the launch gave {count}"
            raise BevelError("bad-argument", message, calling_line(), f"it takes: {', '.join(self.names)}")
        leaves = [(name, (given.index(path[0]), *path[1:]), _descriptor_rank(kind)) for name, path, kind in self.leaves]

        def pick(args: Sequence[Any]) -> list[Any]:
            flat = []
            for name, path, rank in leaves:
                value: Any = args
                for index in path:
                    value = value[index]
                flat += [value] if rank is None else _descriptor_fields(name, value)
            return flat

        if is_plain := all(len(path) == 1 and rank is None for _, path, rank in leaves):
            self.positions[count] = [path[0] for _, path, _ in leaves]
        self.pickers[count] = operator.itemgetter(*self.positions[count]) if is_plain and len(leaves) > 1 else pick
        return self.pickers[count]


def _descriptor_fields(name: str, descriptor: Any) -> list[Any]:
    if compat.rounds_to_tf32(descriptor):
        message = f"the descriptor `{name}` asks for `round_f32_to_tf32`, which Bevel does not do"
        raise BevelError("bad-argument", message, calling_line(), "leave it off: dots here keep full float32")
    return [descriptor.base, descriptor.padding == "nan", *descriptor.shape, *descriptor.strides]


def source_without_launch(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Source:
    """The source of a compiled kernel, or of a jit function for these arguments. Autotuners give their first config."""
    if not hasattr(kernel, "packed_metadata"):
        while hasattr(kernel, "configs"):
            kernel, kwargs = kernel.fn, {**kernel.configs[0].all_kwargs(), **kwargs}
        kernel = kernel.run(*args, grid=None, warmup=True, **kwargs)
    return source_of(kernel.src, kernel.metadata)
