"""What a front end gives the driver, and what the driver asks of a target."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from bevel.errors import BevelError
from bevel.ir.nodes import Kernel
from bevel.passes.runner import Options, Pass
from bevel.runtime.exports import Export
from bevel.runtime.gpu import Binary
from bevel.runtime.insight import Insight, Lowering

Grid = tuple[int, int, int]


class Launch(Protocol):
    def __call__(self, x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> str | None:
        """Takes a grid that is not empty. Returns None, or, having run nothing, an assumption that failed.

        Only a real GPU has streams. Without one, the launch goes to PyTorch's current stream.
        """


class Shortcut(NamedTuple):
    """Python that repeats a launch with other arguments. A front end makes it one function, as each call costs 0.1 us.

    It reads the grid `x`, `y`, `z`, the `stream`, and the arguments `a0`, `a1`...
    """

    test: str  # has no effect; if it is false or raises, the launch must take the usual way, which reports any error
    action: str
    scope: dict[str, Any]


class Origin(Protocol):
    """What a front end keeps of a kernel, for `bevel check`."""

    def read_for_checks(self) -> Kernel:
        """With its assertions on, and its hints as `promise` ops."""


@dataclass(frozen=True)
class Source:
    """`text` identifies the kernel whole, so that a cached one need never be read."""

    text: str
    read: Callable[[], Kernel]
    fuses_floats: bool = True
    disabled: frozenset[str] = frozenset()  # optional passes that this kernel turns off
    target: str | None = None  # one that it asks for, whatever the environment says
    on_load: Callable[[Binary], None] | None = None  # is told of each variant that a GPU loads
    name: str = ""  # the kernel's, if reading it is slow
    origin: Origin | None = None

    def adjust(self, options: Options) -> Options:
        return dataclasses.replace(options, fuses_floats=self.fuses_floats, disabled=options.disabled | self.disabled)

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self.read()


@dataclass(frozen=True)
class Target:
    name: str
    pipeline: Sequence[Pass]
    prepare: Callable[[Source, Sequence[str], Options], Launch]  # given the names of the arguments, for errors
    emit: Callable[[Kernel, str, Options], str] | None  # the stage `source` or `asm` of a lowered kernel
    describe: Callable[[Lowering], Iterable[Insight]] | None = None  # notes and pictures for `explain` and `trace`
    # The options with what the target itself reads off a launch, so that the tools show the variant that runs.
    specialise: Callable[[Source, Sequence[str], Options, Sequence[Any]], Options] | None = None
    # Runs a launch on the packed IR of any stage that holds the target's own ops, given the grid and the arguments.
    emulate: Callable[[Kernel, tuple[int, int, int], bytes], object] | None = None
    # Picklable work that needs no device, and fills the cache for a launch with this grid and these arguments.
    precompile: Callable[[Source, Sequence[str], Options, Grid, Sequence[Any]], Callable[[], object]] | None = None
    # For launches like one that has run, given what `prepare` made for each series of assumptions that failed.
    shortcut: Callable[[Callable[[Sequence[str]], Launch], Grid, Sequence[Any]], Shortcut | None] | None = None
    # One source file that stands alone, with a launcher for each kernel that picks among its variants.
    emit_library: Callable[[Sequence[Export]], str] | None = None
    # The files, by their relative paths, of a project of this name that builds that library and tests it.
    emit_project: Callable[[str, Sequence[Export]], Mapping[str, bytes]] | None = None
    # For a kernel that is written in the target's own instructions. Its attribute `explicit` names the target.
    explicit_pipeline: Sequence[Pass] = ()

    def pipeline_for(self, kernel: Kernel) -> Sequence[Pass]:
        if (only := kernel.attrs.get("explicit")) is None:
            return self.pipeline
        if only != self.name:
            message = f"`{kernel.name}` is written in the instructions of {only}, which the target {self.name} lacks"
            raise BevelError("unsupported-op", message, kernel.loc, f"use `--target {only}`")
        return self.explicit_pipeline
