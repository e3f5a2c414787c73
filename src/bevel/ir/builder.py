"""Builds ops into nested regions.

An optimising builder does constant folding, common subexpression elimination (CSE) and loop-invariant code motion
(LICM) as it goes. So every pass leaves tidy IR, and pipelines need no clean-up passes between their steps.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bevel.errors import Location
from bevel.ir import limits, ops
from bevel.ir.folding import HAVE_RULES, fold
from bevel.ir.nodes import NOTHING, TRUE, Box, Const, Op, OpDef, Region, Value, box_operands, const
from bevel.ir.types import I1, I32, I64, DType, Shape, Type

Operand = Value | int | float
Body = Callable[..., Sequence[Value] | None]


@dataclass
class _Scope:
    depth: int
    floor: int  # the outermost scope that an op built here may be moved to
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, tuple[Value, ...]] = field(default_factory=dict)


class Builder:
    """With no region open, it makes *floating* values: expressions that a `Rewriter` places when they are used."""

    def __init__(self, optimise: bool = True) -> None:
        self.optimise = optimise
        self.loc: Location | None = None
        self._scopes = [_Scope(0, 0)]
        self._home: dict[Value, _Scope] = {}

    def emit(
        self,
        kind: OpDef,
        args: Sequence[Value] = (),
        attrs: Mapping[str, Any] = NOTHING,
        named: Mapping[str, Sequence[Value]] = NOTHING,
        regions: Sequence[Region] = (),
        types: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        op = Op(kind, args, attrs, named, regions, self.loc, types)
        if self.optimise and (kind.elementwise or kind in HAVE_RULES) and (simpler := fold(self, op)) is not None:
            return simpler
        scopes, homes = self._scopes, self._home
        home = scopes[-1]
        if self.optimise and op.is_pure:
            key: tuple[Hashable, ...] = (kind, frozenset(op.args) if kind.commutative else op.args)
            if attrs or op.named:
                key += (frozenset(attrs.items()), *op.named.items())
            defined = 0
            for value in op.operands:
                if (own := homes.get(value)) is not None and own.depth > defined:
                    defined = own.depth
            for scope in scopes[defined:]:
                if (found := scope.known.get(key)) is not None:
                    return found
            home = scopes[defined if defined > home.floor else home.floor]
            home.known[key] = op.results
        self.check(op)
        home.ops.append(op)
        for result in op.results:
            homes[result] = home
        return op.results

    def check(self, op: Op) -> None:
        """Is shown each op that is about to be placed."""

    def can_use(self, value: Value) -> bool:
        """Whether it is a constant, or was built here in a region that is still open."""
        if (home := self._home.get(value)) is None:
            return isinstance(value, Const)
        return home.depth < len(self._scopes) and self._scopes[home.depth] is home

    def __call__(self, kind: OpDef, *args: Operand, **attrs: Any) -> Value:
        """An op with one result. A plain number takes the type of the operands beside it."""
        peers = [arg for arg in (args[1:] if kind is ops.SELECT else args) if isinstance(arg, Value)]
        dtype = I64 if kind is ops.ADDPTR else peers[0].dtype if peers else I32
        values = [arg if isinstance(arg, Value) else const(arg, dtype) for arg in args]
        return self.emit(kind, values, given(**attrs) if attrs else NOTHING)[0]

    def region(self, params: Sequence[Type | Value], body: Body, is_loop: bool = False) -> Region:
        """The region that `body` builds. Pure ops leave a loop's region if they can; they never leave a branch."""
        values = [param if isinstance(param, Value) else Value(param) for param in params]
        depth = len(self._scopes)
        self._scopes.append(_Scope(depth, self._scopes[-1].floor if is_loop else depth))
        self._home.update(dict.fromkeys(values, self._scopes[-1]))
        loc = self.loc
        try:
            yields = body(*values)
        finally:
            scope, self.loc = self._scopes.pop(), loc
        return Region(values, scope.ops, yields or ())

    def loop(
        self, start: Operand, stop: Operand, step: Operand, body: Body, carried: Sequence[Value] = ()
    ) -> tuple[Value, ...]:
        dtype = next((bound.dtype for bound in (start, stop, step) if isinstance(bound, Value)), I32)
        first, last, stride = (x if isinstance(x, Value) else const(x, dtype) for x in (start, stop, step))
        if self.optimise and isinstance(first, Const) and isinstance(last, Const) and isinstance(stride, Const):
            count = len(range(first.number, last.number, stride.number)) if stride.number > 0 else 0
            if count <= 1:
                return tuple(body(first, *carried) or ()) if count else tuple(carried)
        region = self.region([Type(dtype), *(value.type for value in carried)], body, is_loop=True)
        return self.emit(ops.FOR, [first, last, stride, *carried], regions=[region])

    def loop_while(self, test: Body, body: Body, carried: Sequence[Value]) -> tuple[Value, ...]:
        first = self.region([value.type for value in carried], test, is_loop=True)
        second = self.region([value.type for value in first.yields[1:]], body, is_loop=True)
        return self.emit(ops.WHILE, carried, regions=[first, second])

    def branch(self, condition: Value, then: Body, otherwise: Body = lambda: ()) -> tuple[Value, ...]:
        if self.optimise and isinstance(condition, Const):
            return tuple((then if condition.number else otherwise)() or ())
        return self.emit(ops.IF, [condition], regions=[self.region([], then), self.region([], otherwise)])

    def parallel(self, shape: Shape, box: Box, body: Callable[[tuple[Value, ...]], object], **attrs: Any) -> None:
        """Call `body` with an index for each axis. Axes of one element get the index 0 and no loop."""
        walked = [axis for axis, extent in enumerate(shape) if extent != 1]

        def visit(*indices: Value) -> None:
            index_of = dict(zip(walked, indices))
            body(tuple(index_of.get(axis, const(0)) for axis in range(len(shape))))

        if not walked:
            return visit()
        extents = tuple(shape[axis] for axis in walked)
        bounds = box_operands(tuple(box[axis] for axis in walked), extents)
        region = self.region([Type(I32)] * len(walked), visit, is_loop=True)
        self.emit(ops.PARALLEL, (), {"shape": extents, **attrs}, {"box": bounds}, [region])
        return None

    def cast(self, value: Value, dtype: DType, unsigned: bool = False) -> Value:
        return value if value.dtype is dtype else self(ops.CAST, value, dtype=dtype, unsigned=unsigned)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self(ops.BITCAST, value, dtype=dtype)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self(ops.BROADCAST, value, shape=shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self(ops.RESHAPE, value, shape=shape)

    def axis_index(self, shape: Shape, axis: int) -> Value:
        """Each element's index along one axis of a tile, broadcastable to that tile."""
        column = tuple(extent if other == axis else 1 for other, extent in enumerate(shape))
        return self.reshape(self(ops.IOTA, shape=(shape[axis],)), column)

    def inside(self, shape: Shape, box: Box) -> Value:
        return self.emit(ops.INSIDE, (), {"shape": shape}, {"box": box_operands(box, shape)})[0]

    def negate(self, mask: Value) -> Value:
        return self(ops.XOR, mask, const(1, I1))

    def all(self, masks: Sequence[Value]) -> Value:
        result: Value = masks[0] if masks else TRUE
        for mask in masks[1:]:
            result = self(ops.AND, result, mask)
        return result

    def alloc(self, dtype: DType, shape: Shape, scope: str = "local") -> Value:
        return self.emit(ops.ALLOC, (), {"dtype": dtype, "shape": shape, "scope": scope})[0]

    def alloc_like(self, buffer: Value, shape: Shape | None = None) -> Value:
        new = self.alloc(buffer.dtype, buffer.shape if shape is None else shape, buffer.type.scope or "local")
        new.name = buffer.name
        return new

    def get(self, buffer: Value, indices: Sequence[Value], shape: Shape = ()) -> Value:
        return self.emit(ops.GET, [buffer, *indices], {"shape": shape})[0]

    def put(self, buffer: Value, indices: Sequence[Value], value: Value) -> None:
        self.emit(ops.PUT, [buffer, value, *indices])


class BoundedBuilder(Builder):
    """A front end's builder, which refuses a kernel as soon as it passes a limit."""

    size = 0

    def check(self, op: Op) -> None:
        self.size += 1
        limits.check_size(self.size, self.loc)
        limits.check_shapes(op, self.loc)

    def region(self, params: Sequence[Type | Value], body: Body, is_loop: bool = False) -> Region:
        limits.check_nesting(len(self._scopes) - 1, self.loc)
        return super().region(params, body, is_loop)


def given(**attrs: Any) -> dict[str, Any]:
    """Attributes without those that are off: a flag is either true or absent."""
    return {name: value for name, value in attrs.items() if value is not False and value is not None}
