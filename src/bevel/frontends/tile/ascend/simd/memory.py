"""Instructions that move registers to and from UB, and the variables that hold registers."""

from __future__ import annotations

import operator
from typing import Any

from bevel.frontends.tile.ascend.simd import lanes
from bevel.frontends.tile.ascend.simd.lanes import count, log2
from bevel.frontends.tile.ascend.simd.operands import INTEGERS, Call, as_predicate, register_type, result
from bevel.frontends.tile.ascend.simd.pointers import Pointer
from bevel.frontends.tile.ascend.tilings import BLOCK_BYTES
from bevel.frontends.tile.operations import declarations
from bevel.frontends.tile.values import scalars
from bevel.frontends.tile.values.buffers import Buffer, Variable
from bevel.frontends.tile.values.registers import REGISTER_BYTES, iota
from bevel.frontends.tile.values.scalars import Scalar
from bevel.frontends.tile.values.tracing import fault
from bevel.ir.expr import Expr
from bevel.ir.types import I8, I32, INT_OF_WIDTH


def _forms(**widths: tuple[int, ...]) -> list[str]:
    return [f"{family}_B{bits}" for family, each in widths.items() for bits in each]


_BLOCKS, _ANY = REGISTER_BYTES // BLOCK_BYTES, (8, 16, 32)
_LOADS = ["NORM", "BLK", *_forms(NORM=_ANY, BRC=_ANY, US=(8, 16), DS=(8, 16), UNPK=_ANY, UNPK4=(8,), E2B=(16, 32))]
_PACKED = {"PK_B16": (2, 1), "PK_B32": (4, 2), "PK4_B32": (4, 1)}  # the bytes of a lane, and those that are stored
_BARRIERS = "VV_ALL VST_VLD VLD_VST VST_VST VS_ALL VST_LD VLD_ST VST_ST SV_ALL ST_VLD LD_VST ST_VST"


def alloc_var(dtype: Any) -> Variable:
    return declarations.alloc_var(register_type(dtype))


def alloc_local(shape: Any, dtype: Any) -> Buffer:
    return declarations.alloc_local(shape, register_type(dtype))


def mem_bar(mem_type: str) -> None:
    """Accesses take effect in order, and the targets place their own barriers."""
    Call("mem_bar").choice("mem_type", mem_type, _BARRIERS.split())


def _aligned(call: Call, addr: Any, alignment: int = BLOCK_BYTES) -> Pointer:
    (pointer := Pointer.to(addr, call.name)).check_alignment(call.name, alignment)
    return pointer


def _everywhere(call: Call, total: int) -> Expr:
    return lanes.splat(call.number(True, "bool"), total)


def vld(addr: Any, dist: str = "NORM", *, post_inc: Any = None) -> Any:
    """With `post_inc`, it gives the register and the pointer, moved on by so many elements."""
    call = Call("vld")
    (family, _, bits), pointer = call.choice("dist", dist, _LOADS).partition("_B"), Pointer.to(addr, call.name)
    element = pointer.element
    if family == "BRC" and int(bits) != element.bits:
        call.choice("dist", dist, _forms(BRC=tuple(x for x in _ANY if x >= element.bits)))
        element = scalars.dtype(f"uint{bits}")
    size, total = element.bytes, register_type(element).lanes
    pointer.check_alignment(call.name, {"BRC": size, "E2B": min(_BLOCKS * size, BLOCK_BYTES)}.get(family, BLOCK_BYTES))
    at = iota(total)
    if family.startswith("UNPK"):
        ratio = 4 if family == "UNPK4" else 2
        loaded = lanes.spread(pointer.load(iota(total // ratio), element.ir), ratio)
    elif family == "BRC":
        loaded = lanes.splat(lanes.lane(pointer.load(iota(1), element.ir), 0), total)
    else:
        block = total // _BLOCKS
        steps = {"NORM": at, "US": at >> 1, "DS": at * 2, "BLK": at & block - 1, "E2B": at >> log2(block)}
        loaded = pointer.load(steps[family], element.ir)
    register = result(loaded, element)
    return register if post_inc is None else (register, pointer.moved(post_inc).as_value())


def vld2(addr: Any, dist: str = "DINTLV_B16", off: Any = None) -> tuple[Scalar, ...]:
    """The even elements of twice a register's length, and the odd."""
    pointer = _aligned(call := Call("vld2"), addr).moved(0 if off is None else off)
    size = int(call.choice("dist", dist, _forms(DINTLV=_ANY)).partition("_B")[2]) // 8
    element = pointer.element
    both = pointer.load(
        iota(2 * REGISTER_BYTES // size), element.ir if size == element.bytes else INT_OF_WIDTH[8 * size]
    )
    return tuple(result(lanes.viewed(lanes.every(both, 2, k), element.ir), element) for k in (0, 1))


def vsts(addr: Any, src: Any, mask: Any = None, dist: str = "NORM_B32", extent: Any = None) -> None:
    """The width of NORM and ONEPT is the register's, whatever `dist` says. ONEPT stores lane 0 under any mask."""
    x = (call := Call("vsts")).register(src)
    if call.choice("dist", dist, [*_forms(NORM=_ANY, ONEPT=_ANY), *_PACKED]).startswith("ONEPT"):
        return _aligned(call, addr, x.size).store(iota(1), lanes.part(x.lanes, count(x.lanes), 0), _everywhere(call, 1))
    wide, kept = _PACKED.get(dist, (x.size, x.size))
    values = lanes.every(x.lanes if x.size == kept else lanes.viewed(x.lanes, INT_OF_WIDTH[8 * kept]), wide // kept)
    return _aligned(call, addr).store(iota(count(values)), values, call.enabled(mask, wide))


def vst2(addr: Any, src0: Any, src1: Any) -> None:
    x, y = (call := Call("vst2")).alike(src0, src1)
    both = lanes.interleaved(x.lanes, y.lanes)
    _aligned(call, addr).store(iota(count(both)), both, _everywhere(call, count(both)))


def _blocks_enabled(call: Call, mask: Any, size: int) -> Expr:
    """A block moves whole if it has any bit of the mask."""
    return lanes.repeated(lanes.folded(call.bits(mask), BLOCK_BYTES, operator.or_), BLOCK_BYTES // size)


def vsstb(src: Any, base: Any, stride: Any, mask: Any = None, update: bool = False) -> Scalar | None:
    """The high half of `stride` is the distance between its blocks, and the low half moves the pointer. Both count
    blocks. With no `update`, the pointer is moved for this store alone, before it."""
    x = (call := Call("vsstb")).register(src)
    pointer, halves, at = _aligned(call, base), call.number(stride, "int32"), iota(count(x.lanes))
    moved, block = pointer.moved((halves & 0xFFFF) * (BLOCK_BYTES // pointer.element.bytes)), BLOCK_BYTES // x.size
    steps = (at >> log2(block)) * ((halves >> 16) * block) + (at & block - 1)
    (pointer if update else moved).store(steps, x.lanes, _blocks_enabled(call, mask, x.size))
    return moved.as_value() if update else None


def vgatherb(base: Any, index: Any, mask: Any = None) -> Scalar:
    """The first eight indices are the offsets of the blocks, in bytes."""
    pointer = _aligned(call := Call("vgatherb"), base)
    element, offsets = pointer.element, call.register(index, ("uint32", "int32")).lanes
    at, block = iota(register_type(element).lanes), BLOCK_BYTES // element.bytes
    steps = (lanes.pick(offsets, at >> log2(block)) >> log2(element.bytes)) + (at & block - 1)
    return call.under(_blocks_enabled(call, mask, element.bytes), pointer.load(steps, element.ir), element)


def vgather2(base: Any, index: Any, mask: Any = None) -> Scalar:
    """An element that is narrower than its index is extended with zeros."""
    pointer = Pointer.to(base, (call := Call("vgather2")).name)
    element = pointer.element
    at = call.register(index, [x for x in INTEGERS[2:] if scalars.dtype(x).bytes in (element.bytes, 2 * element.bytes)])
    found = pointer.load(at.lanes.to(I32, unsigned=True), element.ir)
    found = lanes.spread(call.enabled(mask, at.size).choose(found, 0), at.size // element.bytes)
    element = scalars.dtype(element.replace("int8", "int16"))
    return result(lanes.viewed(found, element.ir), element)


def vscatter(src: Any, base: Any, index: Any, mask: Any = None) -> None:
    """Of bytes, the even lanes go."""
    x = (call := Call("vscatter")).register(src)
    pointer, size = Pointer.to(base, call.name), max(x.size, 2)
    if x.size < pointer.buffer.storage.dtype.size:
        message = f"Bevel's {call.name} cannot store {x.element} through a view of a buffer of wider elements"
        raise fault("unsupported-op", message, "allocate the buffer with the narrower type, and view it as the wider")
    at = call.register(index, (f"uint{8 * size}", f"int{8 * size}")).lanes.to(I32, unsigned=True)
    pointer.store(at, lanes.every(x.lanes, size // x.size), call.enabled(mask, size))


def pld(addr: Any, dist: str = "NORM") -> Scalar:
    """With US each bit is taken twice, and with DS every other."""
    call, at = Call("pld"), iota(REGISTER_BYTES)
    bit = {"NORM": at, "US": at >> 1, "DS": at * 2}[call.choice("dist", dist, ("NORM", "US", "DS"))]
    held = _aligned(call, addr, BLOCK_BYTES // (1 + (dist == "US"))).load(bit >> 3, I8)
    return as_predicate((held.to(I32) >> (bit & 7) & 1).ne(0), 1)


def pst(addr: Any, src: Any, dist: str = "NORM") -> None:
    """With PK, every other bit."""
    call = Call("pst")
    step = 2 if call.choice("dist", dist, ("NORM", "PK")) == "PK" else 1
    bits = lanes.every(call.bits(src), step).to(I32, unsigned=True)
    packed = lanes.folded(bits << (iota(count(bits)) & 7), 8, operator.or_).to(I8)
    _aligned(call, addr, BLOCK_BYTES // step).store(iota(count(packed)), packed, _everywhere(call, count(packed)))
