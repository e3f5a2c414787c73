"""The chip orders two accesses that use one register. Tracing gives each value a register of its own."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.ir.rewrite import Rewriter, reachable, rewrite
from bevel.targets.ascend.instructions import issue, operands_of
from bevel.targets.ascend.isa.registers.unit import PREFIX
from bevel.targets.ascend.ops import INSTRUCTION, SERIAL_FUNCTION

_LOAD, _STORE = "VEC_LOAD", "VEC_STORE"
_KINDS = {"LoadAlign": _LOAD, "Load": _LOAD, "StoreAlign": _STORE, "Store": _STORE}
_AFTER = {_LOAD: [(_LOAD, _STORE)], _STORE: [(_STORE, _LOAD), (_STORE, _STORE)]}  # the barriers that order an access
_BARRIER = PREFIX + "MemBar"
_Barriers = dict[Op, set[tuple[str, str]]]  # those that go before each access


class _Access(NamedTuple):
    kind: str
    register: Value
    buffer: Value
    offset: Value

    def shares_with(self, other: _Access) -> bool:
        """One variable, and one address."""
        x, y = self.offset, other.offset
        is_there = x is y or (isinstance(x, Const) and isinstance(y, Const) and x.number == y.number)
        return is_there and self.buffer is other.buffer and self.register.name == other.register.name


def _access(op: Op) -> _Access | None:
    if op.kind is not INSTRUCTION or (kind := _KINDS.get(op.attrs["name"].removeprefix(PREFIX))) is None:
        return None
    (_, buffer, offset), *others = operands_of(op)
    register = op.result if kind == _LOAD else others[0][1]
    return _Access(kind, register, buffer, offset) if register.name and offset is not None else None


def _sources_of(value: Value) -> list[Value]:
    op = value.op or value.owner
    return [*op.operands, *(x for region in op.regions for x in region.yields)] if op else []


def _needs_barrier(earlier: _Access, later: _Access) -> bool:
    if not earlier.shares_with(later) or earlier.kind == later.kind == _LOAD:
        return False
    return earlier.kind == _STORE or earlier.register not in reachable([later.register], _sources_of)


def _find_barriers(region: Region, pending: list[_Access], found: _Barriers) -> list[_Access]:
    """Takes and gives the accesses that no barrier has followed."""
    for op in region.ops:
        if access := _access(op):
            found[op] |= {mode for x in pending if _needs_barrier(x, access) for mode in _AFTER[x.kind]}
        modes = [op.attrs["mode"]] if op.attrs.get("name") == _BARRIER else found[op]
        for earlier in (x for x, later in modes if later.startswith("VEC")):
            pending = [x for x in pending if earlier not in (x.kind, "VEC_ALL")]
        ends = [x for inner in op.regions for x in _find_barriers(inner, pending, found)]
        if op.kind is ops.FOR:  # once more, for what an iteration leaves to the next at an address that stays
            varying = {*op.body.params, *(x for inner in op.body.walk() for x in inner.results)}
            _find_barriers(op.body, [x for x in ends if x.offset not in varying], found)
        pending = [*dict.fromkeys([*pending, *ends, *filter(None, [access])])]
    return pending


def with_implied_barriers(kernel: Kernel) -> Kernel:
    """Puts a barrier between two accesses of one variable to one address, unless their data orders them."""
    found: _Barriers = defaultdict(set)
    for function in (op for op in kernel.body.walk() if op.kind is SERIAL_FUNCTION):
        _find_barriers(function.body, [], found)

    def rule(r: Rewriter, op: Op) -> None:
        for mode in sorted(found[op]):
            issue(r.b, _BARRIER, mode=mode)

    return rewrite(kernel, rule) if any(found.values()) else kernel
