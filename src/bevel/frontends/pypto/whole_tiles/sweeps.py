"""Going over a tile's valid part, a register at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bevel.errors import BevelError
from bevel.frontends.pypto.dtypes import DataType, unsigned
from bevel.frontends.pypto.tiles import Pointer, Tile
from bevel.frontends.pypto.tracer.scalars import Scalar, ceil_divide, converted, minimum, scalar, value_of
from bevel.frontends.pypto.tracer.tracing import current, fault, unsupported
from bevel.frontends.pypto.vf import lanes
from bevel.frontends.pypto.vf.functions import run_on_vector_pipe
from bevel.frontends.pypto.vf.loads import load_aligned
from bevel.frontends.pypto.vf.operands import MaskReg, RegTensor, make
from bevel.frontends.pypto.vf.stores import store_aligned
from bevel.ir import ops
from bevel.ir.nodes import OpDef, Region, Value
from bevel.ir.types import I32
from bevel.targets.ascend.machine import BLOCK, REPEAT
from bevel.targets.ascend.ops import INSTRUCTION, SERIAL_FUNCTION, VECTOR_FUNCTION

# By the size of an element and the width of its lane.
_LOADS = {(1, 2): "UNPACK_B8", (1, 4): "UNPACK4_B8", (2, 4): "UNPACK_B16", (4, 8): "UNPACK_B32"}
_STORES = {(1, 2): "PACK_B16", (1, 4): "PACK4_B32", (2, 4): "PACK_B32", (4, 8): "PACK_B64"}
_AFFINE_ACCESSES = ("Reg::LoadAlign", "Reg::StoreAlign", "Reg::Gather")


def repeat(count: Any, body: Callable[..., Sequence[RegTensor] | None], *carried: RegTensor) -> list[RegTensor]:
    """A loop from 0 by 1. Its body takes the counter and the carried registers, and gives their next values."""

    def iteration(counter: Value, *values: Value) -> list[Value]:
        return [x.value for x in body(scalar(counter), *typed(values)) or ()]

    def typed(values: Sequence[Value]) -> list[RegTensor]:
        return [RegTensor(value, x.dtype) for value, x in zip(values, carried)]

    return typed(current().b.loop(0, value_of(count, I32), 1, iteration, [x.value for x in carried]))


@dataclass(frozen=True)
class Lines:
    """A tile as a vector function reaches it: by its rows, or by its columns if it lies that way."""

    start: Pointer
    count: Any
    length: Any
    pitch: int
    room: int  # the lines that the tile has

    @classmethod
    def of(cls, name: str, tile: Tile) -> Lines:
        tile.require(name, "Vec")
        if tile.layout not in ("ND", "DN"):
            raise unsupported(f"`pl.{name}` on a tile whose layout is {tile.layout} is not supported")
        step, start = -1 if tile.layout == "DN" else 1, tile.pointer()
        (room, pitch), (count, length) = tile.shape[::step], (converted(x, I32) for x in tile.valid_shape[::step])
        if pitch * tile.dtype.size % BLOCK:
            message = (
                f"`pl.{name}` needs a tile's row to be a multiple of {BLOCK} bytes, not {pitch * tile.dtype.size:,}"
            )
            raise fault("misaligned", message)
        return cls(start, count, length, pitch, room)

    @property
    def dtype(self) -> DataType:
        return self.start.dtype

    def at(self, line: Any, element: Any = 0) -> Pointer:
        return self.start.moved(line * self.pitch + element)


@dataclass(frozen=True)
class Step:
    """One register's worth of a line. Each element sits in the low bytes of a lane of this width."""

    line: Any
    first: Any
    mask: MaskReg
    width: int

    def _form(self, forms: dict[tuple[int, int], str], dtype: DataType) -> str:
        if dtype.size != self.width and (dtype.size, self.width) not in forms:
            raise fault("unsupported-dtype", f"it cannot mix {dtype} with elements of {8 * self.width} bits")
        return forms.get((dtype.size, self.width), "NORM")

    def load(self, lines: Lines, line: Any = None) -> RegTensor:
        return load_aligned(lines.at(self.line if line is None else line, self.first), self._form(_LOADS, lines.dtype))

    def store(self, lines: Lines, value: RegTensor) -> None:
        store_aligned(
            lines.at(self.line, self.first), value.viewed(lines.dtype), self.mask, self._form(_STORES, lines.dtype)
        )

    def indices(self, step: int = 1) -> RegTensor:
        """0, `step`, twice that, and so on."""
        counted: RegTensor = lanes.arange("arange", 0, unsigned(self.width))
        return counted if step == 1 else make("Muls", counted, step, lanes.every(counted.dtype), gives=counted.dtype)

    def gather(self, start: Pointer, indices: RegTensor) -> RegTensor:
        """The instruction starts from a whole block, so the indices make up the rest."""
        gives, word = start.dtype if start.dtype.size > 1 else unsigned(2), unsigned(self.width)
        rest, indices = start.offset % (BLOCK // start.dtype.size), indices.viewed(word)
        if isinstance(rest, Scalar) or rest:
            indices = make("Adds", indices, rest, lanes.every(word), gives=word)
        place = (start - rest).operand(None if start.dtype.size > 1 else unsigned(1))
        found: RegTensor = make("Gather", place, indices, self.mask, gives=gives)
        return found.viewed(start.dtype)


def along(
    line: Any, length: Any, width: int, body: Callable[..., Sequence[RegTensor] | None], *carried: RegTensor
) -> list[RegTensor]:
    """Calls `body` with each `Step` of one line."""
    each, dtype = REPEAT // width, unsigned(width)
    is_whole = not isinstance(length, Scalar) and length % each == 0

    def chunk(k: Any, *values: RegTensor) -> Sequence[RegTensor] | None:
        mask = lanes.every(dtype) if is_whole else lanes.first(length - k * each, dtype)
        return body(Step(line, k * each, mask, width), *values)

    return repeat(ceil_divide(length, each), chunk, *carried)


def sweep(over: Lines, width: int, body: Callable[[Step], None]) -> None:
    repeat(over.count, lambda line: along(line, over.length, width, body))


def _kind_of(region: Region) -> OpDef:
    """Its iterations are independent. The simulator can run them at once if its accesses are plain."""
    others = (
        x for x in region.walk() if x.attrs.get("name") == "Reg::Histograms" or not (x.is_pure or x.kind is ops.FOR)
    )
    is_plain = all(x.kind is INSTRUCTION and x.attrs["name"] in _AFFINE_ACCESSES for x in others)
    return VECTOR_FUNCTION if is_plain else SERIAL_FUNCTION


def on_tiles(name: str, tiles: Sequence[Tile], body: Callable[..., object], scratch: Tile | None = None) -> None:
    """`body` takes the `Lines` of each tile. Nothing touches `scratch`, but its mutexes are held, as in PyPTO."""
    views = [Lines.of(name, tile) for tile in tiles]
    try:
        run_on_vector_pipe(f"pl.{name}", [*tiles, *filter(None, [scratch])], lambda: body(*views), _kind_of)
    except BevelError as error:
        if error.name == "unsupported-dtype":
            error.message = f"`pl.{name}`: {error.message}"
        raise


def require_alike(name: str, *tiles: Tile) -> None:
    if len({tile.layout for tile in tiles}) > 1:
        raise unsupported(f"`pl.{name}` on tiles of different layouts is not supported", "use `pl.transpose`")


def require_type(name: str, dtype: DataType, *tiles: Tile) -> None:
    for tile in tiles:
        if not tile.dtype.passes_for(dtype):
            raise fault("unsupported-dtype", f"`pl.{name}` takes {dtype} here, not {tile.dtype}", "use `pl.cast`")


def elementwise(
    name: str, out: Tile, sources: Sequence[Tile], compute: Callable[..., RegTensor], scratch: Tile | None = None
) -> None:
    """`compute` takes a mask and a register of each source. Whole rows that follow one another are one long row."""
    require_alike(name, out, *sources)
    width = max(tile.dtype.size for tile in (out, *sources))

    def body(target: Lines, *views: Lines) -> None:
        def one(step: Step) -> None:
            step.store(target, compute(step.mask, *map(step.load, views)))

        if isinstance(target.length, int) and all(x.pitch == target.length for x in (target, *views)):
            along(0, target.count * target.length, width, one)
        else:
            sweep(target, width, one)

    on_tiles(name, [out, *sources], body, scratch)


def copy_part(name: str, dst: Tile, src: Tile) -> None:
    """What is valid in both."""
    rows, columns = map(minimum, dst.valid_shape, src.valid_shape)
    elementwise(name, dst[:rows, :columns], [src], lambda mask, x: x)


def pad_value(tile: Tile) -> float:
    kind, dtype = tile.type.pad.name, tile.dtype
    if kind in ("null", "zero"):
        return 0
    low, high = (np.iinfo(dtype.element).min, np.iinfo(dtype.element).max) if dtype.is_integer else (-np.inf, np.inf)
    return low if kind == "min" else high
