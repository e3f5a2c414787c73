"""Reductions, and the ops that spread their results back. `dim=0` gives one element for each row."""

from __future__ import annotations

from typing import Any

from bevel.frontends.pypto.calls import family, in_kernel
from bevel.frontends.pypto.dtypes import FP32, INT32, DataType, unsigned
from bevel.frontends.pypto.tiles import Tile
from bevel.frontends.pypto.tracer.scalars import Real
from bevel.frontends.pypto.tracer.tracing import Trace, unsupported
from bevel.frontends.pypto.vf import lanes
from bevel.frontends.pypto.vf.arithmetic import compare, convert, lanewise
from bevel.frontends.pypto.vf.calls import chosen
from bevel.frontends.pypto.vf.operands import RegTensor, lacking, make
from bevel.frontends.pypto.vf.stores import store_aligned
from bevel.frontends.pypto.whole_tiles.elementwise import BINARY, binary, of_line, splat
from bevel.frontends.pypto.whole_tiles.sweeps import Lines, Step, along, on_tiles, repeat, require_type, sweep
from bevel.targets.ascend.isa.registers.compute import identity
from bevel.targets.ascend.scripting.arguments import Form, refusal

_SPREAD = ("sub", "mul", "div", "max", "min")
_COMBINERS = {"SUM": "Add", "MAX": "Max", "MIN": "Min"}


def _is_by_rows(name: str, dim: int, *matrices: Tile) -> bool:
    if dim not in (0, 1):
        raise refusal(f"the `dim` of `pl.{name}` is 0 or 1, not {dim}")
    if any(tile.layout != "ND" for tile in matrices):
        raise unsupported(f"`pl.{name}` on a tile whose layout is not ND is not supported")
    return dim == 0


def _start(kind: str, dtype: DataType) -> RegTensor:
    return splat(identity(kind, dtype.element).item(), dtype)


def _store_one(target: Lines, out: Tile, row: Any, x: RegTensor) -> None:
    place = target.at(0, row) if out.layout == "DN" else target.at(row)
    if x.dtype.size == 8:
        make("Store", place.operand(), x.viewed(out.dtype), 1)
    else:
        store_aligned(place, x, lanes.every(x.dtype), f"FIRST_ELEMENT_B{8 * x.dtype.size}")


def _reduce(name: str, kind: str, out: Tile, src: Tile, tmp: Tile, dim: int) -> None:
    require_type(name, out.dtype, src)
    dtype, combine = src.dtype, _COMBINERS[kind]

    def rows(target: Lines, source: Lines) -> None:
        def combined(step: Step, total: RegTensor) -> list[RegTensor]:
            return [chosen(step.mask, lanewise(combine, step.mask, total, step.load(source)), total)]

        def row(line: Any) -> None:
            (total,) = along(line, source.length, dtype.size, combined, _start(kind, dtype))
            _store_one(target, out, line, make("Reduce", total, lanes.every(dtype), gives=dtype, mode=[kind]))

        repeat(source.count, row)

    def columns(target: Lines, source: Lines) -> None:
        def some(step: Step) -> None:
            def combined(line: Any, total: RegTensor) -> list[RegTensor]:
                return [lanewise(combine, step.mask, total, step.load(source, line + 1))]

            step.store(target, *repeat(source.count - 1, combined, step.load(source)))

        along(0, source.length, dtype.size, some)

    on_tiles(name, [out, src], rows if _is_by_rows(name, dim, src) else columns, tmp)


def sum_(trace: Trace, out: Tile, src: Tile, tmp: Tile, *, dim: int = 0) -> None:
    _reduce("sum", "SUM", out, src, tmp, dim)


def _extreme(trace: Trace, name: str, out: Tile, lhs: Tile, rhs: Tile | Real, *, dim: int | None = None) -> None:
    """With a `dim` it reduces, and `rhs` is a scratch tile."""
    if dim is None:
        return binary(trace, name, out, lhs, rhs)
    if not isinstance(rhs, Tile):
        raise refusal(f"with a `dim`, `pl.{name}` takes a scratch tile third")
    return _reduce(name, name[:3].upper(), out, lhs, rhs, dim)


def _position(trace: Trace, name: str, out: Tile, src: Tile, tmp: Tile, *, dim: int = 0) -> None:
    """Of the first extreme. Each lane keeps its best so far, as 32 bits, and where that was."""
    require_type(name, INT32, out)
    if src.dtype.size == 8:
        raise lacking(f"`pl.{name}` on elements of 64 bits is not supported")
    kind, test = name[3:].upper(), "gt" if name == "argmax" else "lt"
    wide = FP32 if not src.dtype.is_integer else unsigned(4) if src.dtype.element.kind == "u" else INT32

    def load(step: Step, source: Lines, line: Any = None) -> RegTensor:
        x = step.load(source, line)
        return x if x.dtype.size == 4 else convert(x, step.mask, wide)

    def better(step: Step, x: RegTensor, at: RegTensor, best: RegTensor, where: RegTensor) -> list[RegTensor]:
        wins = compare(test, x, best, step.mask)
        return [chosen(wins, x, best), chosen(wins, at, where)]

    def rows(target: Lines, source: Lines) -> None:
        def update(step: Step, *so_far: RegTensor) -> list[RegTensor]:
            return better(step, load(step, source), lanes.arange("arange", step.first, INT32), *so_far)

        def row(line: Any) -> None:
            every, zeros = lanes.every(wide), splat(0, INT32)
            best, where = along(line, source.length, 4, update, _start(kind, wide), zeros)
            top = make("Reduce", best, every, gives=wide, mode=[kind])
            ties = compare("eq", best, make("DuplicateLane", top, every, gives=wide, mode=["LOWEST"]), every)
            _store_one(target, out, line, make("Reduce", where, ties, gives=INT32, mode=["MIN"]))

        repeat(source.count, row)

    def columns(target: Lines, source: Lines) -> None:
        def some(step: Step) -> None:
            def update(line: Any, *so_far: RegTensor) -> list[RegTensor]:
                return better(step, load(step, source, line), splat(line, INT32), *so_far)

            step.store(target, repeat(source.count, update, _start(kind, wide), splat(0, INT32))[1])

        along(0, source.length, 4, some)

    on_tiles(name, [out, src], rows if _is_by_rows(name, dim, src) else columns, tmp)


def _expand(trace: Trace, name: str, out: Tile, src: Tile, scalar: Tile, *, dim: int = 0) -> None:
    require_type(name, out.dtype, src, scalar)
    is_by_rows = _is_by_rows(name, dim, out, src)

    def body(target: Lines, source: Lines, spread: Lines) -> None:
        def one(step: Step) -> None:
            other = of_line(spread, scalar, step.line) if is_by_rows else step.load(spread, 0)
            step.store(target, lanewise(BINARY[name.removeprefix("expand_")], step.mask, step.load(source), other))

        sweep(target, out.dtype.size, one)

    on_tiles(name, [out, src, scalar], body)


CALLS = in_kernel(
    "pl",
    sum=sum_,
    **family(_extreme, ["maximum", "minimum"]),
    **family(_position, ["argmax", "argmin"]),
    **family(_expand, [f"expand_{x}" for x in _SPREAD]),
)
# The names of PyPTO's back end, which its parser passes on.
_BY_AXIS = {
    "sum": Form.of(sum_),
    "max": Form.of(_extreme).fixing(name="maximum"),
    "min": Form.of(_extreme).fixing(name="minimum"),
}
_BY_AXIS |= family(_position, ["argmax", "argmin"]) | family(_expand, [f"expand_{x}" for x in (*_SPREAD, "add")])
BACK_END = in_kernel(
    "pl",
    **{f"{axis}_{name}": x.fixing(dim=dim) for dim, axis in enumerate(("row", "col")) for name, x in _BY_AXIS.items()},
    **{
        f"{name}s": Form.of(binary).fixing(name=name, scratch=None)
        for name in ("add", "sub", "mul", "div", "max", "min")
    },
)
