"""Arithmetic, conversions, comparisons and selection."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bevel.frontends.pypto.calls import family, in_kernel
from bevel.frontends.pypto.dtypes import FP32, INT32, DataType, signed, unsigned
from bevel.frontends.pypto.enums import QuantMode, RoundMode
from bevel.frontends.pypto.tiles import Tile
from bevel.frontends.pypto.tracer.scalars import Real, choose, maximum
from bevel.frontends.pypto.tracer.tracing import Trace, fault
from bevel.frontends.pypto.vf import arithmetic, lanes
from bevel.frontends.pypto.vf.arithmetic import convert, lanewise
from bevel.frontends.pypto.vf.calls import chosen
from bevel.frontends.pypto.vf.loads import UnalignRegForLoad, load_aligned, unaligned_register
from bevel.frontends.pypto.vf.operands import MaskOf, MaskReg, RegTensor, lacking, make
from bevel.frontends.pypto.whole_tiles.sweeps import (
    Lines,
    Step,
    along,
    elementwise,
    on_tiles,
    repeat,
    require_alike,
    require_type,
    sweep,
)
from bevel.targets.ascend.scripting.arguments import refusal

BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "DivFlushing", "and_": "And", "xor": "Xor"}
BINARY |= {"maximum": "Max", "minimum": "Min", "max": "Max", "min": "Min"}
_UNARY = {"abs": "Abs", "relu": "Relu", "exp": "ExpFlushing", "log": "LnFlushing", "sqrt": "SqrtFlushing"}
_SHIFTS = {"shl": "shift_left", "shr": "shift_right"}


def splat(number: Any, dtype: DataType) -> RegTensor:
    filled: RegTensor = make("Duplicate", number, gives=dtype)
    return filled


def binary(trace: Trace, name: str, out: Tile, lhs: Tile, rhs: Tile | Real, scratch: Tile | None = None) -> None:
    sources = [lhs, rhs] if isinstance(rhs, Tile) else [lhs]
    require_type(name, out.dtype, *sources)

    def compute(mask: MaskReg, x: RegTensor, y: RegTensor | None = None) -> Any:
        other = splat(rhs, x.numbers.dtype) if y is None else y
        return (
            arithmetic.shift(_SHIFTS[name], x, other, mask)
            if name in _SHIFTS
            else lanewise(BINARY[name], mask, x, other)
        )

    elementwise(name, out, sources, compute, scratch)


def _plain_binary(trace: Trace, name: str, out: Tile, lhs: Tile, rhs: Tile | Real) -> None:
    binary(trace, name, out, lhs, rhs)


def xor(trace: Trace, out: Tile, lhs: Tile, rhs: Tile, tmp: Tile) -> None:
    binary(trace, "xor", out, lhs, rhs, tmp)


def _unary(trace: Trace, name: str, out: Tile, src: Tile) -> None:
    require_type(name, out.dtype, src)

    def compute(mask: MaskReg, x: RegTensor) -> RegTensor:
        if name == "neg":
            return lanewise("Mul", mask, x, splat(-1, x.numbers.dtype))
        if name in _UNARY:
            return lanewise(_UNARY[name], mask, x)
        divisor = lanewise("SqrtFlushing", mask, x) if name == "rsqrt" else x
        return lanewise("DivFlushing", mask, splat(1, x.numbers.dtype), divisor)

    elementwise(name, out, [src], compute)


def expands(trace: Trace, out: Tile, scalar: Real) -> None:
    elementwise("expands", out, [], lambda mask: splat(out.dtype.element_value(scalar), out.dtype))


def fill_index(trace: Trace, out: Tile, start: Real) -> None:
    def body(target: Lines) -> None:
        def one(step: Step) -> None:
            step.store(target, lanes.arange("arange", start + step.first, out.dtype))

        along(0, target.length, out.dtype.size, one)

    on_tiles("fill_index", [out], body)


def cast(trace: Trace, out: Tile, src: Tile, *, mode: RoundMode = RoundMode.CAST_ROUND) -> None:
    """Between floats of one type, it rounds to whole numbers."""
    rounding = None if mode is RoundMode.CAST_NONE else mode.name.removeprefix("CAST_")
    if any("4x2" in (x.dtype.c_name or "") for x in (out, src)):
        raise fault("unsupported-dtype", "`pl.cast` of 4-bit elements is not supported", "use `vf.astype`")

    def compute(mask: MaskReg, x: RegTensor) -> Any:
        if not x.dtype.passes_for(out.dtype):
            return convert(x, mask, out.dtype, rounding)
        is_rounded = rounding and not x.dtype.is_integer
        return make("Truncate", x.numbers, mask, gives=x.dtype, mode=[rounding]) if is_rounded else x

    elementwise("cast", out, [src], compute)


def _with_relu(trace: Trace, name: str, out: Tile, lhs: Tile, rhs: Tile) -> None:
    """As in PyPTO, `lhs` takes the sum."""
    binary(trace, name[:3], lhs, lhs, rhs)
    _unary(trace, "relu", out, lhs)


def _with_cast(
    trace: Trace,
    name: str,
    out: Tile,
    lhs: Tile,
    rhs: Tile,
    *,
    target_type: DataType,
    mode: RoundMode = RoundMode.CAST_ROUND,
) -> None:
    """As in PyPTO, `lhs` takes what is to be converted."""
    require_type(name, target_type, out)
    binary(trace, name[:3], lhs, lhs, rhs)
    if "relu" in name:
        _unary(trace, "relu", lhs, lhs)
    cast(trace, out, lhs, mode=RoundMode.CAST_NONE if out.dtype == lhs.dtype else mode)


def addc(trace: Trace, out: Tile, a: Tile, b: Tile, c: Tile) -> None:
    require_type("addc", out.dtype, a, b, c)
    elementwise("addc", out, [a, b, c], lambda mask, x, y, z: lanewise("Add", mask, lanewise("Add", mask, x, y), z))


def mul_add_dst(trace: Trace, out: Tile, lhs: Tile, rhs: Tile) -> None:
    """As in PyPTO, `lhs` takes the product."""
    binary(trace, "mul", lhs, lhs, rhs)
    binary(trace, "add", out, lhs, out)


def fused_mul_add(trace: Trace, out: Tile, lhs: Tile, rhs: Tile) -> None:
    """As in PyPTO, `lhs` takes the product."""
    binary(trace, "mul", lhs, lhs, out)
    binary(trace, "add", out, lhs, rhs)


def fused_mul_add_relu(trace: Trace, out: Tile, a: Tile, b: Tile) -> None:
    fused_mul_add(trace, out, a, b)
    _unary(trace, "relu", out, out)


def axpy(trace: Trace, out: Tile, src: Tile, alpha: Real) -> None:
    """Halves may be added to floats."""

    def compute(mask: MaskReg, x: RegTensor, total: RegTensor) -> RegTensor:
        factor = src.dtype.number(alpha) if isinstance(alpha, int | float) else alpha
        return lanewise(
            "Axpy", mask, x if x.dtype.size >= total.dtype.size else convert(x, mask, total.dtype), factor, total
        )

    elementwise("axpy", out, [src, out], compute)


def _valid_lanes(lines: Lines, step: Step) -> MaskReg:
    return lanes.first(choose(step.line < lines.count, maximum(lines.length - step.first, 0), 0), lines.dtype)


def _partial(trace: Trace, name: str, out: Tile, src0: Tile, src1: Tile) -> None:
    """Where only one source is valid, it is copied."""
    require_type(name, out.dtype, src0, src1)
    require_alike(name, out, src0, src1)

    def body(target: Lines, *views: Lines) -> None:
        def one(step: Step) -> None:
            (x, y), (has_x, has_y) = map(step.load, views), (_valid_lanes(view, step) for view in views)
            both = make("MaskAnd", has_x, has_y, step.mask, gives=MaskOf(x.dtype))
            step.store(target, chosen(both, lanewise(BINARY[name[4:]], both, x, y), chosen(has_x, x, y)))

        sweep(target, out.dtype.size, one)

    on_tiles(name, [out, src0, src1], body)


def _compare(trace: Trace, name: str, out: Tile, lhs: Tile, rhs: Tile | Real) -> None:
    """Each row of `out` starts with a bit for each element of that row, the lowest first."""
    sources, size = [lhs, rhs] if isinstance(rhs, Tile) else [lhs], lhs.dtype.size
    require_type(name, lhs.dtype, *sources)
    if size == 8:
        raise lacking(f"`pl.{name}` on elements of 64 bits is not supported")

    def body(target: Lines, *views: Lines) -> None:
        def row(line: Any) -> None:
            bytes_of_row, held = (
                target.at(line).operand(unsigned(1)),
                UnalignRegForLoad(unaligned_register("for_store")),
            )

            def place(first: Any) -> Any:
                return bytes_of_row._replace(
                    element=f"uint{8 * size}_t", offset=(bytes_of_row.offset + first // 8) // size
                )

            def one(step: Step) -> None:
                x, *others = map(step.load, views)
                found = arithmetic.compare(name, x, others[0] if isinstance(rhs, Tile) else rhs, step.mask)
                if size == 1:
                    make("StoreMask", place(step.first), found, mode=["NORM"])
                else:
                    make("StoreMaskUnAlign", place(step.first), found, held)

            along(line, views[0].length, size, one)
            if size > 1:
                make("StoreUnAlignPost", place(views[0].length + -views[0].length % (256 // size)), held)

        repeat(views[0].count, row)

    on_tiles(name, [out, *sources], body)


def select(trace: Trace, out: Tile, mask: Tile, lhs: Tile, rhs: Tile | Real, tmp: Tile) -> None:
    """Each lane fetches the word that holds its bit."""
    sources, width = [lhs, rhs] if isinstance(rhs, Tile) else [lhs], max(out.dtype.size, 2)
    require_type("select", out.dtype, *sources)
    if width == 8:
        raise lacking("`pl.select` on elements of 64 bits is not supported")

    def body(target: Lines, bits: Lines, *views: Lines) -> None:
        def one(step: Step) -> None:
            word, every, lane = unsigned(width), lanes.every(unsigned(width)), step.indices()
            byte = bits.at(step.line).offset * bits.dtype.size + step.first // 8
            start = replace(bits.start, dtype=word, offset=byte // width)
            which = arithmetic.shift("shift_right", lane, (8 * width).bit_length() - 1, every)
            words = step.gather(start, which)
            within = lanewise("And", every, lane, splat(8 * width - 1, word))
            bit = lanewise("And", every, arithmetic.shift("shift_right", words, within, every), splat(1, word))
            x, *others = map(step.load, views)
            y = others[0] if others else splat(rhs, x.numbers.dtype)
            step.store(target, chosen(arithmetic.compare("ne", bit, 0, step.mask), x, y))

        sweep(target, width, one)

    on_tiles("select", [out, mask, *sources], body, tmp)


def of_line(column: Lines, tile: Tile, line: Any) -> RegTensor:
    """The element that a tile of one column has for this row, in every lane."""
    if column.dtype.size == 8:
        raise lacking("a column of 64-bit elements cannot be spread")
    return load_aligned(column.at(0, line) if tile.layout == "DN" else column.at(line), f"BRC_B{8 * column.dtype.size}")


def quant(
    trace: Trace, out: Tile, src: Tile, scale: Tile, *, mode: QuantMode = QuantMode.SYM, offset: Tile | None = None
) -> None:
    is_symmetric = mode is QuantMode.SYM
    if not is_symmetric and offset is None:
        raise refusal("`pl.quant` with `QuantMode.ASYM` needs an `offset`")
    columns = [scale] if is_symmetric or offset is None else [scale, offset]
    require_type("quant", FP32, src, *columns)
    require_type("quant", signed(1), out)

    def body(target: Lines, source: Lines, *views: Lines) -> None:
        def one(step: Step) -> None:
            factor, *shift = (of_line(view, tile, step.line) for view, tile in zip(views, columns))
            x = make(
                "Truncate", lanewise("Mul", step.mask, step.load(source), factor), step.mask, gives=FP32, mode=["RINT"]
            )
            x = convert(lanewise("Add", step.mask, x, *shift) if shift else x, step.mask, INT32, saturates=True)
            low = -128 * is_symmetric
            step.store(target, lanewise("Mins", step.mask, lanewise("Maxs", step.mask, x, low), low + 255))

        sweep(target, FP32.size, one)

    on_tiles("quant", [out, src, *columns], body)


def dequant(trace: Trace, out: Tile, src: Tile, scale: Tile, offset: Tile) -> None:
    require_type("dequant", FP32, out, scale, offset)

    def body(target: Lines, source: Lines, scales: Lines, offsets: Lines) -> None:
        def one(step: Step) -> None:
            x = convert(convert(step.load(source), step.mask, INT32), step.mask, FP32)
            centred = lanewise("Sub", step.mask, x, of_line(offsets, offset, step.line))
            step.store(target, lanewise("Mul", step.mask, centred, of_line(scales, scale, step.line)))

        sweep(target, FP32.size, one)

    on_tiles("dequant", [out, src, scale, offset], body)


CALLS = in_kernel(
    "pl",
    *(
        xor,
        expands,
        fill_index,
        cast,
        addc,
        mul_add_dst,
        fused_mul_add,
        fused_mul_add_relu,
        axpy,
        select,
        quant,
        dequant,
    ),
    **family(_plain_binary, ["add", "sub", "mul", "div", "and_", *_SHIFTS]),
    **family(_unary, [*_UNARY, "neg", "rsqrt", "recip"]),
    **family(_with_relu, ["add_relu", "sub_relu"]),
    **family(_with_cast, ["add_relu_cast", "sub_relu_cast", "mul_cast"]),
    **family(_partial, ["partadd", "partmul", "partmax", "partmin"]),
    **family(_compare, ["eq", "ne", "lt", "le", "gt", "ge"]),
)
