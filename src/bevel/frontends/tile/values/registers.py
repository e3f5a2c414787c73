"""The vector registers of `T.simd`. While a kernel is traced, a register is a tile of one axis.

Elementwise ops serve as they are. Three more ops move lanes, and the Ascend dialect lowers them to parallel loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bevel.frontends.tile.values.buffers import PER_THREAD, Buffer, Element, Size, contiguous_strides
from bevel.frontends.tile.values.scalars import BOOL, DTYPES, Scalar, dtype
from bevel.frontends.tile.values.tracing import current, device
from bevel.ir import ops
from bevel.ir.expr import Expr
from bevel.ir.nodes import TRUE, Effect, Op, OpDef, Value, const
from bevel.ir.types import I32, Type

REGISTER_BYTES = 256
REGISTER_SCOPE = "register"


def _one_for_each_index(op: Op) -> list[Type]:
    return [Type(op.args[0].dtype, op.args[1].shape)]


# An index counts through the whole of its tile or buffer, and is in range wherever it is used.
PICK = OpDef("pick", _one_for_each_index, lambda op, tile, index: tile[index])
LOAD_LANES = OpDef("load_lanes", _one_for_each_index, effect=Effect.READS_BUFFER, operands="buffer index")
STORE_LANES = OpDef("store_lanes", lambda op: [], effect=Effect.WRITES_BUFFER, operands="buffer index value condition")


class RegisterType(dtype):
    """Such as `float32x64`. A predicate is a `boolx256`, with a bit for each byte of a register."""

    element: dtype
    is_opaque = True


def _declare(element: dtype) -> RegisterType:
    lanes = REGISTER_BYTES // element.bytes
    made = str.__new__(RegisterType, f"{element}x{lanes}")
    made.ir, made.is_unsigned, made.element, made.lanes = element.ir, element.is_unsigned, element, lanes
    return made


REGISTER_OF = {element: _declare(element) for element in set(DTYPES.values()) - {DTYPES["float64"]}}
REGISTER_TYPES = {f"{name}x{made.lanes}": made for name, x in DTYPES.items() if (made := REGISTER_OF.get(x))}
PREDICATE = REGISTER_OF[BOOL]


def or_register_type(spelling: Any) -> Any:
    return REGISTER_TYPES.get(spelling, spelling) if isinstance(spelling, str) else spelling


class Merging(Scalar):
    """A result in `MODE_MERGING`: the other lanes keep what the register that it is assigned to has."""

    def __init__(self, value: Value, type: dtype, enabled: Value) -> None:
        super().__init__(value, type)
        self.enabled = enabled


def iota(lanes: int) -> Expr:
    f = current().floating
    return Expr(f, f(ops.IOTA, shape=(lanes,)))


class RegisterFile(Buffer):
    """Registers that can be assigned again."""

    @classmethod
    def allocate(cls, shape: Sequence[Size], type: dtype) -> RegisterFile:
        attrs = {"dtype": type.ir, "shape": (*shape, type.lanes), "scope": REGISTER_SCOPE}
        (storage,) = device("a register").emit(ops.ALLOC, (), attrs)
        return cls(storage, tuple(shape), type, contiguous_strides(shape), PER_THREAD)

    def _lanes(self, at: Element) -> Value:
        f, first = current().floating, Expr(current().floating, const(0))
        for position, stride in zip(at.indices, self.strides):
            first += Expr(f, position.value).to(I32) * (int(stride) * self.dtype.lanes)
        return (iota(self.dtype.lanes) + Expr(f, f.all(at.guards)).choose(first, 0)).value

    def get(self, at: Element) -> Value:
        at.probe(writes=False)
        return device().emit(LOAD_LANES, [self.storage, self._lanes(at)])[0]

    def put(self, at: Element, new: Scalar) -> None:
        f, value = current().floating, new.value
        if isinstance(new, Merging):
            value = f(ops.SELECT, new.enabled, value, self.get(at))
        at.probe(writes=True)
        device().emit(STORE_LANES, [self.storage, self._lanes(at), value, f.all([TRUE, *at.guards])])
