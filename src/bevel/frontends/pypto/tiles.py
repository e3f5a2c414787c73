"""Tiles in the memories of the chip, groups of them, and the pointers that they become inside a vector function."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bevel.frontends.pypto.calls import Operand, constants, integers, issue, outside_functions
from bevel.frontends.pypto.dtypes import DataType
from bevel.frontends.pypto.enums import MemorySpace, TensorLayout, TilePad
from bevel.frontends.pypto.tracer import control
from bevel.frontends.pypto.tracer.merging import Cells, Traced, item_at
from bevel.frontends.pypto.tracer.scalars import Scalar, choose, expect, is_number, maximum, minimum, value_of
from bevel.frontends.pypto.tracer.tracing import Trace, current, fault, unsupported
from bevel.ir import ops
from bevel.ir.nodes import Value
from bevel.ir.types import I32
from bevel.targets.ascend.machine import A950, BLOCK
from bevel.targets.ascend.scripting.arguments import refusal

_SCOPES = {"Vec": "ub", "Mat": "l1", "Left": "l0a", "Right": "l0b", "Acc": "l0c", "Bias": "bt", "Scaling": "fb"}
_LAYOUTS = {"Mat": "NZ ZN ND", "Left": "NZ", "Right": "ZN", "Acc": "NZ", "Vec": "ND DN NZ ZN"}  # the default is first
_ALIGNMENTS = {"l0a": 512, "l0b": 512, "l0c": 64}
_MUTEXES, _NO_MUTEX = 32, -1


def _rows_and_columns(what: str, found: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(found) not in (1, 2):
        raise refusal(f"{what} must have two axes, not {len(found)}")
    return (1, *found)[-2], found[-1]


@dataclass(frozen=True)
class TileType:
    shape: tuple[int, int]
    dtype: DataType
    target_memory: MemorySpace
    valid_shape: tuple[int, int]
    layout: TensorLayout
    pad: TilePad
    compact: int

    @property
    def bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.size


def _valid_part(shape: tuple[int, int], given: object) -> tuple[Any, Any]:
    rows, columns = _rows_and_columns("a valid shape", integers("a valid shape", given, None))
    fits = (rows <= shape[0]) & (columns <= shape[1]) & (minimum(rows, columns) >= 0)
    text = f"the valid shape [{{}}, {{}}] does not fit a tile of {list(shape)}"
    expect(fits, "out-of-range", text, rows, columns)
    return rows, columns


def tile_type(
    shape: object,
    dtype: DataType,
    target_memory: MemorySpace = MemorySpace.Vec,
    valid_shape: object = None,
    layout: TensorLayout | None = None,
    fractal: int | None = None,
    pad: TilePad | int | None = None,
    compact: int | None = None,
) -> TileType:
    """A valid extent of -1 stands for the whole axis. The size of a fractal follows from the memory and the type."""
    whole = _rows_and_columns("a tile's shape", constants("a tile's shape", shape, 1))
    valid = _rows_and_columns("a valid shape", constants("a valid shape", valid_shape or whole, -1))
    valid = _valid_part(whole, [n if x < 0 else x for x, n in zip(valid, whole)])
    if (isinstance(pad, int) and not 0 <= pad < len(TilePad)) or compact not in (None, 0, 1, 2):
        raise refusal("`pad` goes from 0 to 3, and `compact` from 0 to 2")
    layout = layout or TensorLayout[_LAYOUTS.get(target_memory.name, "ND")[:2]]
    if layout is TensorLayout.ND and target_memory is MemorySpace.Vec and whole[1] == 1 < whole[0]:
        layout = TensorLayout.DN  # one column lies alike in both
    return TileType(whole, dtype, target_memory, valid, layout, TilePad(pad or 0), compact or 0)


@dataclass(frozen=True, eq=False, repr=False)
class Tile(Traced):
    type: TileType
    address: Any
    size: int  # the bytes from there on that it may touch
    cells: Cells  # its valid shape
    offset: Any = 0  # in elements
    mutexes: tuple[Any, ...] = ()
    possible_mutexes: frozenset[int] = frozenset()

    def __class_getitem__(cls, parts: object) -> Any:
        """As an annotation, it says nothing that the tile itself does not."""
        return cls

    def reconciled(self, other: Tile) -> tuple[Tile, Tile]:
        def padded(tile: Tile, like: Tile) -> Tile:
            missing = (_NO_MUTEX,) * (len(like.mutexes) - len(tile.mutexes))
            if not missing and tile.size >= like.size:
                return tile
            possible = tile.possible_mutexes | set(missing)
            return replace(
                tile, size=max(tile.size, like.size), mutexes=tile.mutexes + missing, possible_mutexes=possible
            )

        return padded(self, other), padded(other, self)

    @property
    def shape(self) -> tuple[int, int]:
        return self.type.shape

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def space(self) -> str:
        return self.type.target_memory.name

    @property
    def layout(self) -> str:
        return self.type.layout.name

    @property
    def valid_shape(self) -> tuple[Any, Any]:
        return self.cells["rows"], self.cells["columns"]

    @property
    def c0(self) -> int:
        """The elements in a block."""
        return BLOCK // self.dtype.size

    def operand(self, element: str | None = None) -> Operand:
        trace, dtype = current(), self.dtype.in_ir
        address = value_of(self.address, I32)
        attrs = {"dtype": dtype, "shape": (self.size // dtype.size,), "scope": _SCOPES[self.space]}
        buffer = trace.allocations.get(key := (address, *attrs.values()))
        if buffer is None or not trace.b.can_use(buffer):
            (buffer,) = trace.b.emit(ops.ALLOC, (), attrs, {"address": [address]})
            trace.allocations[key], buffer.name = buffer, attrs["scope"]  # type: ignore[assignment]
        return Operand(buffer, element or self.dtype.held_as, self.offset)

    def require(self, name: str, *spaces: str) -> None:
        if self.space not in spaces:
            wanted = " or ".join(f"`{x}`" for x in spaces)
            raise fault("wrong-memory", f"`pl.{name}` needs a tile in {wanted} here, not one in `{self.space}`")

    def require_core(self, name: str) -> None:
        if (core := A950.spaces[_SCOPES[self.space]].core) != current().core:
            message = f"`pl.{name}` on a tile in `{self.space}` belongs in `pl.section_{core}`"
            raise fault("wrong-core", message, "what is outside both sections runs on both kinds of core")

    def position(self, index: object) -> Any:
        if len(at := integers("an index", index)) not in (1, 2):
            raise refusal(f"a tile takes one index or two, not {len(at)}")
        steps = (1, self.shape[0]) if self.layout == "DN" else (self.shape[1], 1)
        return self.offset + (at[0] if len(at) == 1 else at[0] * steps[0] + at[1] * steps[1])

    def _element(self, name: str, index: object) -> tuple[Value, list[Value]]:
        outside_functions(f"pl.{name}")
        self.require(name, "Vec")
        self.require_core(name)
        require_scalars(self.dtype)
        return self.operand().value, [value_of(self.position(index), I32)]

    def __getitem__(self, index: Any) -> Any:
        """Two slices give a part of the tile, and integers give an element."""
        if not (isinstance(index, tuple) and len(index) == 2 and all(isinstance(x, slice) for x in index)):
            place = self._element("getval", index)
            with holding("S", self):
                return self.dtype.widened(current().b.get(*place))
        if any(x.step not in (None, 1) for x in index):
            raise refusal("a slice of a tile has no step")
        if self.layout not in ("ND", "DN"):
            raise unsupported(f"a slice of a tile whose layout is {self.layout} is not supported")
        starts = integers("a slice's start", [0 if x.start is None else x.start for x in index])
        stops = integers("a slice's end", [n if x.stop is None else x.stop for x, n in zip(index, self.shape)])
        rows, columns = (maximum(minimum(y, n) - x, 0) for x, y, n in zip(starts, stops, self.valid_shape))
        return replace(self, offset=self.position(starts), cells=Cells.new(rows=rows, columns=columns))

    def __setitem__(self, index: object, value: Any) -> None:
        place = self._element("setval", index)
        with holding("S", self):
            current().b.put(*place, element_of(self.dtype, value))

    def __add__(self, offset: object) -> Any:
        hint = "slice the tile instead: `tile[r0:r1, c0:c1]`"
        raise fault("wrong-place", "`tile + offset` belongs in a vector function", hint)

    def pointer(self) -> Pointer:
        self.require("vector_function", "Vec")
        return Pointer(self.operand().value, self.dtype, self.shape, self.valid_shape, self.offset, current().number())


def require_scalars(dtype: DataType) -> None:
    if not dtype.is_number and dtype.c_name != "bool":
        raise fault("unsupported-dtype", f"a scalar cannot be of {dtype}")


def element_of(dtype: DataType, value: Any) -> Value:
    if not is_number(value):
        raise refusal(f"an element must be set to a number, not {type(value).__name__}")
    if dtype.c_name == "bool":
        return value_of(value != 0, dtype.in_ir)
    return dtype.element_value(value)


@contextlib.contextmanager
def holding(pipe: str, *tiles: Tile | None) -> Iterator[None]:
    """Locks each mutex of the tiles once. Whether two are the same may be known only at run time."""
    trace, held = current(), list[tuple[Any, Any, Tile]]()
    for tile in filter(None, tiles if trace.auto_mutex else ()):
        for number in tile.mutexes:
            rivals = [x for x, _, owner in held if owner.possible_mutexes & tile.possible_mutexes]
            tests = [x is not number and x != number for x in [*rivals, *tile.possible_mutexes & {_NO_MUTEX}]]
            held.append((number, functools.reduce(operator.and_, tests, True), tile))

    def each(name: str) -> None:
        for number, is_new, _ in held:
            control.branch(trace, is_new, functools.partial(issue, name, number, mode=[pipe]))

    each("Lock")
    yield
    each("Unlock")


@dataclass(frozen=True, eq=False, repr=False)
class Pointer(Traced):
    """A tile, as a vector function sees it. `origin` tells apart parameters that are given one tile."""

    buffer: Value
    dtype: DataType
    shape: tuple[int, int]
    valid_shape: tuple[Any, Any]
    offset: Any
    origin: int

    def elements(self, offset: object) -> Any:
        if len(at := integers("an offset", offset, None)) not in (1, 2):
            raise refusal(f"an offset is an integer or `[row, column]`, not {offset!r}")
        return at[-1] + at[0] * self.shape[1] if len(at) == 2 else at[0]

    def operand(self, dtype: DataType | None = None) -> Operand:
        own, size = self.dtype.size, (dtype or self.dtype).size
        if size > own:
            text = f"this needs an address that is a multiple of {size} bytes"
            expect(self.offset % (size // own) == 0, "misaligned", text)
        offset = self.offset // (size // own) if size > own else self.offset * (own // size)
        return Operand(self.buffer, (dtype or self.dtype).held_as, offset)

    def moved(self, offset: object) -> Pointer:
        return replace(self, offset=self.offset + self.elements(offset))

    __add__ = __radd__ = moved

    def __sub__(self, offset: object) -> Pointer:
        return replace(self, offset=self.offset - self.elements(offset))

    def __getitem__(self, index: Any) -> Pointer:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 1 and not all(isinstance(x, slice) for x in parts):
            raise unsupported("a vector function cannot read one element of a tile", "load it with `LoadDist.BRC`")
        return self + [(0 if x.start is None else x.start) if isinstance(x, slice) else x for x in parts]


@dataclass(frozen=True, eq=False, repr=False)
class TileGroup(Traced):
    """`next` moves on before it answers, so the cursor starts at the last tile."""

    tiles: tuple[Tile, ...]
    cells: Cells  # a reinterpreted group shares its cursor

    def _at(self, position: Any) -> Tile:
        tile: Tile = item_at(self.tiles, position, None)
        return tile

    def current(self) -> Tile:
        return self._at(self.cells["cursor"])

    def previous(self) -> Tile:
        cursor = self.cells["cursor"]
        return self._at(choose(cursor == 0, len(self.tiles) - 1, cursor - 1))

    def next(self) -> Tile:
        cursor = self.cells["cursor"]
        self.cells["cursor"] = choose(cursor == len(self.tiles) - 1, 0, cursor + 1)
        return self.current()

    def __getitem__(self, index: object) -> Tile:
        if len(at := integers("an index into a group", index, None)) != 1:
            raise refusal("a group takes one index")
        tile: Tile = item_at(self.tiles, at[0], "a group")
        return tile


def make_tile(trace: Trace, tile_type: TileType, addr: Scalar | int, size: int | None = None) -> Tile:
    space, layout = tile_type.target_memory.name, tile_type.layout.name
    if (scope := _SCOPES.get(space)) is None or layout not in _LAYOUTS.get(space, layout):
        raise unsupported(f"a tile in `MemorySpace.{space}` with the layout {layout} is not supported")
    room, size, alignment = A950.spaces[scope].bytes, size or tile_type.bytes, _ALIGNMENTS.get(scope, BLOCK)
    text = f"bytes {{}} to {{}} do not fit the {room:,} of {scope.upper()} that may be used"
    expect(
        (addr >= 0) & (addr + min(size, tile_type.bytes) <= room) & (size > 0), "out-of-range", text, addr, addr + size
    )
    text = f"`pl.make_tile` needs its {scope.upper()} address to be a multiple of {alignment}, not {{}}"
    expect(addr % alignment == 0, "misaligned", text, addr)
    rows, columns = tile_type.valid_shape
    return Tile(tile_type, addr, max(size, tile_type.bytes), Cells.new(rows=rows, columns=columns))


def make_tile_group(
    trace: Trace,
    *,
    type: TileType,
    addrs: object,
    mutex_ids: object = None,
    depth: int | None = None,
    fwd_ids: object = None,
    bwd_ids: object = None,
) -> TileGroup:
    """The last two count only under the option `pipeline`."""
    if not isinstance(mutex_ids, list | tuple | None):
        raise refusal("`mutex_ids` must be a list, with an id or a list of ids for each tile")
    mutexes = [constants("a mutex id", ids) for ids in mutex_ids or ()] or [()] * (depth or 0)
    if not mutexes or depth not in (None, len(mutexes)):
        raise refusal("a group needs `mutex_ids` or a positive `depth`, and they must agree")
    if (largest := max((x for ids in mutexes for x in ids), default=0)) >= _MUTEXES:
        raise fault("field-too-large", f"a mutex id must be from 0 to {_MUTEXES - 1}, not {largest}")
    starts = integers("`addrs`", addrs)
    if not isinstance(addrs, list | tuple):
        starts = tuple(starts[0] + k * type.bytes for k in range(len(mutexes)))
    if len(starts) != len(mutexes):
        raise refusal(f"`addrs` has {len(starts)} addresses for {len(mutexes)} tiles")
    tiles = (
        replace(make_tile(trace, type, start), mutexes=ids, possible_mutexes=frozenset(ids))
        for start, ids in zip(starts, mutexes)
    )
    return TileGroup(tuple(tiles), Cells.new(cursor=len(mutexes) - 1))


def set_validshape(trace: Trace, tile: Tile | TileGroup, shape: object) -> None:
    tiles = tile.tiles if isinstance(tile, TileGroup) else (tile,)
    rows, columns = _valid_part(tiles[0].shape, shape)
    for each in tiles:
        each.cells["rows"], each.cells["columns"] = rows, columns


def reinterpret(
    trace: Trace,
    tile: Tile | TileGroup,
    *,
    dtype: DataType | None = None,
    shape: object = None,
    layout: TensorLayout | None = None,
) -> Tile | TileGroup:
    def viewed(old: Tile) -> Tile:
        is_a_column = old.shape[1] == 1 and old.layout == "DN"
        kept = layout or (None if is_a_column else old.type.layout)
        kind = tile_type(old.shape if shape is None else shape, dtype or old.dtype, old.type.target_memory, layout=kept)
        start = old.offset * old.dtype.size
        text = f"a view of {kind.bytes:,} bytes does not fit a tile of {{}}"
        expect(start + kind.bytes <= old.size, "out-of-range", text, old.size - start)
        cells = Cells.new(rows=kind.shape[0], columns=kind.shape[1])
        return replace(old, type=kind, offset=start // kind.dtype.size, cells=cells)

    return replace(tile, tiles=tuple(map(viewed, tile.tiles))) if isinstance(tile, TileGroup) else viewed(tile)
