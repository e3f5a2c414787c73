"""A rewriter that builds each value's taints beside it, through control flow, combiners and buffers."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const, whole_box
from bevel.ir.rewrite import OnDemand, Rewriter
from bevel.ir.types import I16, Type
from bevel.tools.check import non_finite
from bevel.tools.check.moves import Moves
from bevel.tools.check.records import MAX_SITES
from bevel.tools.check.sites import Site, waits
from bevel.tools.check.taint import CLEAN, Kind, Rules, Step, Taints, possible_kinds

_VIEWS = (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.TAKE, ops.CONCAT)


class _LoopIndices(OnDemand[frozenset[Value]]):
    """The indices of a parallel loop that a scalar varies with."""

    def inputs(self, value: Value) -> Iterable[Value]:
        return value.op.operands if value.op else ()

    def compute(self, value: Value) -> frozenset[Value]:
        if value.owner is not None and value.owner.kind is ops.PARALLEL:
            return frozenset([value])
        return frozenset().union(*(self.memo[x] for x in self.inputs(value)))


def _exchange(op: Op) -> tuple[int, int] | None:
    """The operand and the axis, if this swaps pairs of elements by `x ^ xor_sum(x)`, as `tl.sort` and `tl.flip` do."""
    for k, x in enumerate(op.args if op.kind is ops.XOR else ()):
        both = unbroadcast(op.args[1 - k])
        view = both.defined_by(ops.RESHAPE)
        pairs = (view.args[0] if view else both).defined_by(ops.REDUCE)
        if pairs and pairs.attrs.get("combine") == "xor" and pairs.args[0] is x:
            axis = pairs.attrs["axis"]
            if x.shape[axis] == 2 and both.shape in ((), (*x.shape[:axis], 1, *x.shape[axis + 1 :])):
                return k, axis
    return None


def _is_defined(b: Builder, op: Op, offsets: Sequence[Value]) -> Value:
    """Elsewhere than in Bevel, a slice past its tile reads anything there, and such an insert may write anywhere."""
    shape, tests = ops.window_of(op)[0], []
    for axis, (first, stride, extent) in enumerate(zip(offsets, op.attrs["strides"], op.args[0].shape)):
        for index in [b.axis_index(shape, axis)] if op.kind is ops.SLICE else [const(0), const(shape[axis] - 1)]:
            tests.append((Expr(b, index) * stride + Expr(b, first)).below(extent).value)
    return b.all(tests)


class Follower(Rewriter):
    """A buffer's taints are buffers. `steer` is told of each value that decides control flow."""

    def __init__(self, kernel: Kernel, poisoned: Container[Op]) -> None:
        """`poisoned` are the accesses that may read unwritten memory."""
        super().__init__(kernel)
        self.rules, self.loop_indices = Rules(self.b, kernel), _LoopIndices()
        self.possible = possible_kinds(kernel, lambda op: op in poisoned or self.rules.may_divide_by_zero(op))
        self.taints: dict[Value, Taints] = {}
        self.moves = Moves(self.rules, self.__getitem__, self.of)
        self.sites = [Site("", None)] * non_finite.FIRST_SITE  # the first numbers are taints of their own

    def steer(self, op: Op, values: Sequence[Value]) -> None:
        raise NotImplementedError

    def add_site(self, site: Site) -> int:
        if len(self.sites) == MAX_SITES:
            raise BevelError("too-large", f"`check` can watch at most {MAX_SITES:,} places in a kernel", site.loc)
        self.sites.append(site)
        return len(self.sites) - 1

    def origin(self, op: Op, note: str = "") -> Value:
        return const(self.add_site(Site(op.kind.name, op.loc, note=note)), I16)

    def of(self, value: Value) -> Taints:
        if isinstance(value, Const) and value not in self.taints:
            self.taint(value, {Kind.NON_FINITE: non_finite.of_constant(value)})
        return self.taints.get(value, {})

    def taint(self, value: Value, taints: Taints) -> None:
        self.taints[value] = {kind: tile for kind, x in taints.items() if (tile := unbroadcast(x)) is not CLEAN}
        if not value.dtype.is_float:
            self.taints[value].pop(Kind.NON_FINITE, None)

    def slots(self, values: Sequence[Value]) -> list[tuple[int, Kind]]:
        return [(k, kind) for k, value in enumerate(values) for kind in sorted(self.possible.get(value, ()))]

    def packed(self, values: Sequence[Value], slots: list[tuple[int, Kind]]) -> list[Value]:
        """New values, and then their taints."""
        return self.each(values) + [
            self.b.broadcast(self.of(values[k]).get(kind, CLEAN), values[k].shape) for k, kind in slots
        ]

    def yielded(self, region: Region, slots: list[tuple[int, Kind]]) -> list[Value]:
        self.visit_all(region.ops)
        return self.packed(region.yields, slots)

    def unpack(self, values: Sequence[Value], slots: list[tuple[int, Kind]], new: Sequence[Value]) -> Sequence[Value]:
        self.env.update(zip(values, new))
        for k, value in enumerate(values):
            self.taint(value, {kind: tile for (slot, kind), tile in zip(slots, new[len(values) :]) if slot == k})
        return new[: len(values)]

    def visit(self, op: Op) -> Sequence[Value]:
        if rule := _RULES.get(op.kind):
            return rule(self, op)
        if op.regions:
            return self.with_combiner(op)
        results = self.copy(op)
        if len(results) == 1:
            found = self.derived(op, self.each(op.args), results[0], [self.of(x) for x in op.args])
            if op.result.dtype.is_float:
                inherited = found.get(Kind.NON_FINITE, CLEAN)
                made = non_finite.of_result(self.rules, op, results[0], inherited, lambda: self.origin(op))
                found[Kind.NON_FINITE] = made
            self.taint(op.result, self.moves.refined(op, found))
        return results

    def derived(self, op: Op, args: list[Value], result: Value, taints: list[Taints]) -> Taints:
        b, rules, kinds = self.b, self.rules, {kind for taint in taints for kind in taint}

        def covers(one: int, other: int) -> bool:
            extents = zip(unbroadcast(args[one]).shape or [1] * len(result.shape), unbroadcast(args[other]).shape)
            indices = self.loop_indices
            return all(x >= y for x, y in extents) and indices[op.args[one]] >= indices[op.args[other]]

        def whole(k: int, kind: Kind) -> Value:
            return b.broadcast(taints[k].get(kind, CLEAN), args[k].shape)

        if exchange := _exchange(op):
            k, axis = exchange
            return {kind: rules.exchanged(whole(k, kind), axis) for kind in taints[k]}
        if op.kind.elementwise:
            return rules.elementwise(Step(op, args, result, covers), taints, lambda: self.origin(op, result.dtype.name))
        if op.kind in (ops.SLICE, ops.INSERT):
            count = len(args) - len(op.shape)  # the tiles come before the offsets
            moved = {
                x: b(op.kind, *(whole(k, x) for k in range(count)), *args[count:], **op.attrs) for x in sorted(kinds)
            }
            stray = {Kind.UNDEFINED: rules.only(~rules.e(_is_defined(b, op, args[count:])), self.origin(op))}
            parts = moved, stray, *taints[count:]
            return {x: rules.merged(part.get(x, CLEAN) for part in parts) for x in sorted({*kinds, *stray})}
        if not kinds:
            return {}
        if op.kind is ops.DOT:
            return rules.dot(args, result, taints)
        if op.kind in (ops.REDUCE, ops.SCAN):
            return rules.combined(op, args[0], result, taints[0])
        if op.kind in _VIEWS:
            return {x: b.emit(op.kind, [whole(k, x) for k in range(len(args))], op.attrs)[0] for x in sorted(kinds)}
        if op.kind is ops.GATHER:
            moved = {kind: b(ops.GATHER, whole(0, kind), args[1], **op.attrs) for kind in sorted(kinds)}
            return {kind: rules.merged([tile, taints[1].get(kind, CLEAN)]) for kind, tile in moved.items()}
        if op.kind is ops.HISTOGRAM:
            return rules.histogram(args, op.shape[0], lambda kind: whole(0, kind))
        return {}

    def with_combiner(self, op: Op) -> Sequence[Value]:
        """The taints go through the user's own function, as further operands."""
        region, count = op.body, len(op.args)
        kinds = sorted({kind for x in op.args for kind in self.of(x)} - {Kind.WRAPPED})
        kinds += [Kind.SPOILED] * (Kind.PADDING in kinds and Kind.SPOILED not in kinds)
        kinds += [Kind.NON_FINITE] * (any(x.dtype.is_float for x in op.results) and Kind.NON_FINITE not in kinds)
        slots, outputs = ([(k, kind) for k in range(len(xs)) for kind in kinds] for xs in (op.args, op.results))
        args = self.packed(op.args, slots)

        def body(*params: Value) -> list[Value]:
            for side in range(len(params) // len(args)):
                self.unpack(region.params[side * count :][:count], slots, params[side * len(args) :][: len(args)])
            return self.yielded(region, outputs)

        types = [Type(x.dtype) for x in args] * (len(region.params) // count)
        combiner = self.b.region(types, body)
        results = self.unpack(op.results, outputs, self.b.emit(op.kind, args, op.attrs, regions=[combiner]))
        if op.kind is ops.REDUCE and Kind.PADDING in kinds:
            rules, padding = self.rules, self.rules.merged(self.of(x).get(Kind.PADDING, CLEAN) for x in op.args)
            dead = rules.along(padding, op.attrs["axis"], "minu")
            left = rules.merged(self.of(result).get(Kind.PADDING, CLEAN) for result in op.results)
            survived = rules.only(rules.e(dead).eq(0), left)
            for taints in map(self.of, op.results):
                taints |= {Kind.PADDING: dead, Kind.SPOILED: rules.merged([taints.get(Kind.SPOILED, CLEAN), survived])}
        return results

    def branch(self, op: Op) -> Sequence[Value]:
        self.steer(op, [op.condition])
        slots = self.slots(op.results)
        arms = (lambda arm=arm: self.yielded(arm, slots) for arm in op.regions)
        return self.unpack(op.results, slots, self.b.branch(self[op.condition], *arms))

    def for_loop(self, op: Op) -> Sequence[Value]:
        self.steer(op, op.bounds)
        slots = self.slots(op.results)
        bounds, inits = self.each(op.bounds), self.packed(op.inits, slots)

        def iteration(counter: Value, *carried: Value) -> list[Value]:
            self.env[op.counter] = counter
            self.taint(op.counter, {Kind.WRAPPED: self.of(op.start).get(Kind.WRAPPED, CLEAN)})
            self.unpack(op.carried, slots, carried)
            return self.yielded(op.body, slots)

        region = self.b.region([x.type for x in (op.counter, *inits)], iteration, is_loop=True)
        return self.unpack(op.results, slots, self.b.emit(ops.FOR, bounds + inits, op.attrs, regions=[region]))

    def while_loop(self, op: Op) -> Sequence[Value]:
        test, body = op.regions
        carried, passed = self.slots(test.params), self.slots(op.results)

        def ask(*args: Value) -> list[Value]:
            self.unpack(test.params, carried, args)
            self.visit_all(test.ops)
            self.steer(op, test.yields[:1])
            self.between_iterations(op, self[test.yields[0]])
            return [self[test.yields[0]], *self.packed(test.yields[1:], passed)]

        def iteration(*args: Value) -> list[Value]:
            self.between_iterations(op, None)
            self.unpack(body.params, passed, args)
            return self.yielded(body, carried)

        args = self.packed(op.inits, carried)
        first = self.b.region([x.type for x in args], ask, is_loop=True)
        second = self.b.region([x.type for x in first.yields[1:]], iteration, is_loop=True)
        attrs = {} if waits(op) else {"never_waits": True}
        return self.unpack(op.results, passed, self.b.emit(ops.WHILE, args, attrs, regions=[first, second]))

    def between_iterations(self, loop: Op, goes_on: Value | None) -> None:
        """Called after a `while` has decided, and again with None as its next iteration starts."""

    def alloc(self, op: Op) -> Sequence[Value]:
        b, self.taints[op.result] = self.b, {}
        for kind in sorted(self.possible[op.result]):
            buffer = self.taints[op.result][kind] = b.alloc(I16, op.shape)
            first = self.origin(op, op.result.name or "") if kind is Kind.UNDEFINED else CLEAN
            b.parallel(op.shape, whole_box(op.shape), lambda at: b.put(buffer, at, first))
        return self.copy(op)

    def get(self, op: Op) -> Sequence[Value]:
        buffer, *indices = op.args  # `get_all` names no operands
        held = {
            kind: self.b.emit(op.kind, [x, *self.each(indices)], op.attrs)[0] for kind, x in self.of(buffer).items()
        }
        self.taint(op.result, held)
        return self.copy(op)

    def put(self, op: Op) -> Sequence[Value]:
        b, (buffer, value, *at) = self.b, op.args
        indices, put = self.each(at), ops.PUT_ALL if op.kind is ops.PUT_ALL else ops.PUT
        held = {kind: b.get(x, indices) for kind, x in self.of(buffer).items() if op.kind is ops.FETCH_UPDATE}
        for kind, taints in self.of(buffer).items():
            new = self.of(value).get(kind, CLEAN)
            if op.kind is ops.FETCH_UPDATE and op.attrs["combine"] != "swap":
                new = held[kind] if kind is Kind.PADDING else self.rules.merged([new, held[kind]])
            b.emit(put, [taints, b.broadcast(new, value.shape), *indices])
        for result in op.results:
            self.taint(result, held)
        return self.copy(op)


_RULES = {
    ops.IF: Follower.branch,
    ops.FOR: Follower.for_loop,
    ops.WHILE: Follower.while_loop,
    ops.ALLOC: Follower.alloc,
    **dict.fromkeys((ops.GET, ops.GET_ALL), Follower.get),
    **dict.fromkeys((ops.PUT, ops.PUT_ALL, ops.FETCH_UPDATE), Follower.put),
}
