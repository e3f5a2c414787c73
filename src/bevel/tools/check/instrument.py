"""Adds the checks to a kernel. It then takes one more argument: the address of its `State` record."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from bevel.analysis.accesses import Accesses
from bevel.analysis.footprints import Footprints, with_nested
from bevel.ir import ops
from bevel.ir.nodes import TRUE, Const, Kernel, Op, Region, Value, const
from bevel.ir.types import I8, I16, I64, INT_OF_WIDTH, DType, Shape, Type, pointer_to, row_major_strides
from bevel.tools.check import non_finite
from bevel.tools.check.following import Follower
from bevel.tools.check.records import MAX_AXES, POISON, Action, Event, State, Trait, Verdict
from bevel.tools.check.sites import Site, Synchronisation, action_of, contested_buffers, waits
from bevel.tools.check.tables import base_of
from bevel.tools.check.taint import CLEAN, FROM_MEMORY, Kind
from bevel.tools.check.tiles import with_tile_ops
from bevel.tools.check.updates import updates

# How a tainted element is used. Python is told the index of one of these.
USES = (
    (Kind.UNDEFINED, "address"),
    (Kind.UNDEFINED, "mask"),
    (Kind.UNDEFINED, "value"),
    (Kind.UNDEFINED, "condition"),
    (Kind.WRAPPED, "address"),
    (Kind.SPOILED, "value"),
    (Kind.NON_FINITE, "value"),
)
_EXCHANGES = (ops.REDUCE, ops.SCAN, ops.DOT, ops.HISTOGRAM, ops.GATHER)


class Instrumented(NamedTuple):
    kernel: Kernel
    sites: list[Site]
    sync: Synchronisation
    numbers: dict[Op, int]  # the site of each access, in the kernel as it was before


def instrument(kernel: Kernel, poisoned: Collection[int] = ()) -> Instrumented:
    """`poisoned` are the positions of the arguments in which the kernel may read unwritten memory."""
    kernel = with_tile_ops(kernel)
    params = [*kernel.params, Value(Type(pointer_to(I64)), "state")]
    attrs = {**kernel.attrs, "multiples": (*kernel.attrs.get("multiples", [1] * len(kernel.params)), 1)}
    kernel = dataclasses.replace(kernel, body=Region(params, kernel.body.ops), attrs=attrs)
    rewriter = _Instrumenter(kernel, {params[k] for k in poisoned})
    return Instrumented(rewriter.run(), rewriter.sites, rewriter.sync, rewriter.numbers)


def _reads(op: Op) -> bool:
    return op.kind is ops.LOAD or (op.kind is ops.ATOMIC and op.attrs["combine"] != "swap")


def _is_on_shared(op: Op) -> bool:
    """TileLang puts barriers round the uses of shared memory."""
    return op.kind.takes_buffers and any(x.type.scope == "shared" for x in op.args)


class _Instrumenter(Follower):
    def __init__(self, kernel: Kernel, poisoned: set[Value]) -> None:
        self.footprints, self.accesses = Footprints(kernel), Accesses(kernel)
        self.poisoned = {op for op in kernel.body.walk() if _reads(op) and poisoned & self.footprints.roots(op.pointer)}
        super().__init__(kernel, self.poisoned)
        self.sync, self.updates = Synchronisation(kernel, self.footprints), updates(kernel)
        self.fixed: dict[State, Value] = {}  # the fields that do not change during a launch
        self.program: Value = const(0, I64)
        self.loop: Op | None = None
        self.contested: set[Value] = set()
        self.numbers: dict[Op, int] = {}
        self.combiners = {x for op in kernel.body.walk() if op.kind in _EXCHANGES for x in with_nested(op) if x != op}

    def field(self, field: int) -> Value:
        return self.b(ops.ADDPTR, self[self.kernel.params[-1]], field)

    def read(self, pointer: Value, shape: Shape = ()) -> Value:
        strides = [const(stride, I64) for stride in row_major_strides(shape)]
        return self.b.emit(ops.LOAD, [pointer], {"shape": shape}, {"strides": strides})[0]

    def write(self, pointer: Value, value: Value, shape: Shape = ()) -> None:
        strides = [const(stride, I64) for stride in row_major_strides(shape)]
        self.b.emit(ops.STORE, [pointer, value], {"shape": shape}, {"strides": strides})

    def array(self, field: State, dtype: DType = I64, index: Value | int = 0) -> Value:
        return self.b(ops.ADDPTR, self.b.bitcast(self.fixed[field], pointer_to(dtype)), index)

    def tell_python(self, event: Event, number: int = 0) -> None:
        call, handler = self.fixed[State.PYTHON], self.fixed[State.HANDLER]
        self.b.emit(ops.CALL, [call, handler, const(event, I64), const(number, I64), self.program])

    def tick(self) -> Value:
        now = self.b(ops.ADD, self.read(self.field(State.CLOCK)), 1)
        self.write(self.field(State.CLOCK), now)
        return now

    def note_time(self, field: State) -> None:
        self.write(self.field(field), self.tick() if self.loop is None else self.read(self.field(State.CLOCK)))

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        if region is not self.kernel.body:
            return super().inline(region, args)
        b, self.b.loc = self.b, self.kernel.loc
        self.env.update(zip(region.params, args))
        self.fixed = {x: self.read(self.field(x)) for x in State if State.ADDRESSES <= x <= State.PYTHON}
        for axis in (2, 1, 0):
            size, position = (b.cast(b(kind, axis=axis), I64) for kind in (ops.NUM_PROGRAMS, ops.PROGRAM_ID))
            self.program = b(ops.ADD, b(ops.MUL, self.program, size), position)
        for old, new in zip(region.params, args):
            self.taint(old, {Kind.NON_FINITE: non_finite.of_input(self.rules, new)})
        if self.sync:
            self.tell_python(Event.RESUME)
        else:
            now = self.tick()
            for field, value in ((State.SEGMENT_START, now), (State.BARRIER, now), (State.PROGRAM, self.program)):
                self.write(self.field(field), value)
            self.write(self.array(State.STARTS, index=self.program), now)
        super().inline(region, args)
        if self.sync:
            self.tell_python(Event.PAUSE, True)
        return []

    def between_iterations(self, loop: Op, goes_on: Value | None) -> None:
        """Programs run one at a time, so one that waits has to give up its turn."""
        if waits(loop) and goes_on is None:
            self.tell_python(Event.RESUME)
        elif waits(loop) and goes_on is not None:
            self.b.branch(goes_on, lambda: self.tell_python(Event.PAUSE))

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind in ops.ACCESSES:
            return self.access(op)
        if op.kind is ops.PARALLEL:
            return self.parallel(op)
        if op.kind in ops.ELEMENT_OPS and op.buffer in self.contested:
            self.watch_buffer(op)
        if op.kind is ops.PROMISE:
            return self.promise(op)
        if op.kind is ops.BARRIER or (self.loop is None and _is_on_shared(op)):
            self.note_time(State.BARRIER)
        elif op.kind in _EXCHANGES and op not in self.combiners:
            self.note_time(State.EXCHANGE)
        return super().visit(op)

    def parallel(self, op: Op) -> Sequence[Value]:
        b, self.loop, self.contested = self.b, op, contested_buffers(op)
        is_timed = self.contested or any(inner.kind in ops.ACCESSES for inner in with_nested(op))
        if any(map(_is_on_shared, with_nested(op))):
            self.write(self.field(State.BARRIER), self.tick())
        if is_timed:
            self.write(self.field(State.LOOP_START), self.tick())

        def iteration(at: tuple[Value, ...]) -> None:
            if is_timed:
                self.tick()
                for axis, index in enumerate(at[:MAX_AXES]):
                    self.write(self.field(State.ITERATION + axis), b.cast(index, I64))
                self.write(self.field(State.LANE), self.flat_index(at, op.shape))
                b.emit(ops.BARRIER)  # iterations take turns, since they share the clock
            self.inline(op.body, at)

        b.parallel(op.shape, self.box(op.box()), iteration)
        self.loop, self.contested = None, set()
        return []

    def flat_index(self, indices: Sequence[Value], shape: Shape) -> Value:
        flat: Value = const(0, I64)
        for index, stride in zip(indices, row_major_strides(shape) if len(indices) > 1 else [1]):
            flat = self.b(ops.ADD, flat, self.b(ops.MUL, self.b.cast(index, I64), stride))
        return flat

    def site(self, op: Op, **facts: Any) -> int:
        applies = {
            Trait.IN_LOOP: self.loop is not None,
            Trait.UPDATES: op in self.updates,
            Trait.NARROW_SCOPE: op.attrs.get("scope") == "cta",
            Trait.MAY_READ_POISON: op in self.poisoned,
            Trait.NEEDS_WORD: op in self.poisoned and op.result.dtype.bits < (16 if op.result.dtype.is_float else 32),
        }
        traits = Trait(sum(trait for trait, holds in applies.items() if holds))
        loop_rank = min(len(self.loop.shape), MAX_AXES) if self.loop else 0
        return self.add_site(Site(op.kind.name, op.loc, loop_rank=loop_rank, traits=traits, **facts))

    def promise(self, op: Op) -> Sequence[Value]:
        """Python judges it. A scalar, which may stand in a hot loop, goes there only if it is false."""
        b, (old,), claim, numbers = self.b, op.args, op.attrs["claim"], op.attrs["numbers"]
        step = old.dtype.target.size if old.dtype.is_pointer else 1
        number = self.site(op, shape=old.shape, size=step, note=claim, numbers=numbers)
        x = self.rules.e(b.bitcast(self[old], I64) if old.dtype.is_pointer else b.cast(self[old], I64))

        def tell() -> None:
            self.write(self.array(State.VALUES), x.value, old.shape)
            self.write(self.array(State.ORIGINS, I16), self.of(old).get(Kind.UNDEFINED, CLEAN), old.shape)
            self.write(self.field(State.SITE), const(number, I64))
            self.tell_python(Event.PROMISE)

        is_false = x.eq(0) if claim == "assume" else x.apply(ops.REM, x, numbers[0]).ne(0)
        return b.branch(TRUE if old.shape else is_false.value, tell)

    def report(self, number: int, uses: dict[str, dict[Kind, Value]], address: Value | None = None) -> None:
        """Tell Python of the elements that are tainted, if any are."""
        b, shape = self.b, self.sites[number].shape
        found = (uses.get(use, {}).get(kind, CLEAN) for kind, use in USES)
        tiles = {k: tile for k, tile in enumerate(found) if tile is not CLEAN}

        def tell() -> None:
            if address is not None:
                self.write(self.array(State.ADDRESSES), address, shape)
            self.write(self.field(State.SITE), const(number, I64))
            for use, tile in tiles.items():
                self.write(self.array(State.ORIGINS, I16), tile, shape)
                self.tell_python(Event.TAINT, use)

        if tiles:
            b.branch(self.rules.anywhere(b(ops.NE, self.rules.merged(tiles.values()), 0)), tell)

    def steer(self, op: Op, values: Sequence[Value]) -> None:
        undefined = self.rules.merged(self.of(value).get(Kind.UNDEFINED, CLEAN) for value in values)
        if undefined is not CLEAN:
            self.report(self.site(op), {"condition": {Kind.UNDEFINED: undefined}})

    def bits(self, value: Value) -> Value:
        return self.b.cast(self.b.bitcast(value, INT_OF_WIDTH[value.dtype.bits]), I64, unsigned=True)

    def scan(self, number: int, address: Value, active: Value, values: Sequence[Value], op: Op) -> Value:
        """Judge each element natively. Gives the verdicts."""
        b, site = self.b, self.sites[number]
        verdicts, unclaimed = self.array(State.VERDICTS, I8), const(Verdict.ACTIVE | Verdict.OUTSIDE, I8)
        self.write(self.array(State.ADDRESSES), address, site.shape)
        self.write(verdicts, b(ops.SELECT, active, unclaimed, 0), site.shape)
        self.write(self.field(State.SITE), const(number, I64))
        if op in self.sync.acquires or op in self.sync.releases:
            self.tell_python(Event.ACQUIRE, op in self.sync.acquires)
        if site.arguments is None and not site.buffer:
            self.write(self.array(State.VALUES), base_of(op.pointer, self), site.shape)
            self.tell_python(Event.TABLE)
        else:
            for position, value in enumerate(values):
                self.write(self.array(State.VALUES, index=position), self.bits(value), site.shape)
            one_program = [const(x, I64) for x in (0, 1, 0, 0)]
            b.emit(ops.CALL, [self.fixed[State.SCAN], self.fixed[State.SCAN_ARGUMENTS], *one_program])
        if op in self.sync.releases:
            self.tell_python(Event.RELEASE)
        return self.read(verdicts, site.shape)

    def watch_buffer(self, op: Op) -> None:
        b, buffer, indices = self.b, op.buffer, self.each(op.indices)
        number = self.site(op, action=action_of(op), size=1, buffer=(buffer.name or "a buffer", buffer.shape))
        new_and_old = [self[op.value], b.get(self[buffer], indices)] if op.kind is ops.PUT else []
        self.scan(number, self.flat_index(indices, buffer.shape), TRUE, new_and_old, op)

    def access(self, op: Op) -> Sequence[Value]:
        b, rules, shape, masks = self.b, self.rules, op.shape, self.each(op.many("mask"))
        roots = self.footprints.roots(op.pointer)
        arguments = None if None in roots else tuple(sorted(map(self.kernel.params.index, roots)))
        is_unlock = op.kind is ops.STORE and op in self.sync.releases
        action, size = Action.ATOMIC if is_unlock else action_of(op), op.pointer.dtype.target.size
        unmasked = tuple(k for k, extent in enumerate(shape) if self.accesses.of(op).constancy(k) >= extent)
        facts = {"shape": shape, "action": action, "size": size, "arguments": arguments, "unmasked": unmasked}
        number = self.numbers[op] = self.site(op, **facts)
        active, address, args = b.all(masks), b.bitcast(self[op.pointer], I64), self.each(op.args)
        self.report(number, self.uses(op, active), address)
        if op.kind is ops.STORE and self.poisoned:
            args[1] = self.with_poison(op.values[0], address)
        if arguments is not None and action is Action.READ and op not in self.poisoned:
            start, span = (self.read(self.array(State.QUICK, index=2 * number + k)) for k in (0, 1))
            strays = b(ops.AND, active, b(ops.LEU, span, b(ops.SUB, address, start)))
            scan = lambda: [self.scan(number, address, active, (), op)]  # noqa: E731
            (verdicts,) = b.branch(rules.anywhere(strays), scan, lambda: [b.broadcast(const(0, I8), shape)])
        else:
            verdicts = self.scan(number, address, active, args[1:2] * (action is Action.WRITE), op)
        # Unwritten memory reads as 0, so that no loop or lock waits on it for ever.
        is_unwritten = (rules.e(verdicts) & Verdict.UNWRITTEN).ne(0).value
        if op.kind is ops.ATOMIC and op in self.poisoned:
            b.emit(ops.STORE, [args[0], const(0, op.result.dtype)], {"shape": shape}, {"mask": [is_unwritten]})
        allowed = (rules.e(verdicts) & (Verdict.OUTSIDE | Verdict.UNWRITTEN * (op.kind is ops.LOAD))).eq(0).value
        results = b.emit(op.kind, args, op.attrs, {"mask": [*masks, allowed], "fill": self.each(op.many("fill"))})
        for old, new in zip(op.results, results):
            self.taint(old, self.loaded(op, new, active, is_unwritten))
        if op in self.sync.steers and not shape and self.loop is None:  # its result is sent to all the threads
            self.note_time(State.BARRIER)
        return results

    def loaded(self, op: Op, result: Value, active: Value, is_unwritten: Value) -> dict[Kind, Value]:
        rules, fill, dead, site = self.rules, op.one("fill"), ~self.rules.e(active), const(self.numbers[op], I16)
        taints: dict[Kind, Value] = {Kind.UNDEFINED: site}
        if fill is not None:  # the `other` of one scalar is a default, and no padding
            taints = {**self.of(fill), Kind.PADDING: site if math.prod(op.shape) > 1 or self.loop else CLEAN}
        found = {kind: rules.only(dead, tile) for kind, tile in taints.items()}
        given = rules.e(non_finite.of_input(rules, result))
        found[Kind.NON_FINITE] = dead.choose(rules.e(taints.get(Kind.NON_FINITE, CLEAN)), given).value
        if op.kind is ops.LOAD and op in self.poisoned:
            garbage = rules.only(rules.e(is_unwritten), const(site.bits | FROM_MEMORY, I16))
            found[Kind.UNDEFINED] = rules.merged([found.get(Kind.UNDEFINED, CLEAN), garbage])
        return found

    def with_poison(self, value: Value, address: Value) -> Value:
        """What comes from unwritten memory is stored as unwritten."""
        e, dtype = self.rules.e, value.dtype
        is_garbage = e(self.of(value).get(Kind.UNDEFINED, CLEAN)) < 0
        poison = e(Const.from_bits(dtype, POISON & (1 << dtype.bits) - 1))
        if dtype.bits == 8:
            poison = (e(address) & 1).ne(0).choose(e(Const.from_bits(dtype, POISON >> 8 & 0xFF)), poison)
        return is_garbage.choose(poison, e(self[value])).value

    def uses(self, op: Op, active: Value) -> dict[str, dict[Kind, Value]]:
        rules = self.rules

        def where_active(values: Sequence[Value]) -> dict[Kind, Value]:
            return {
                kind: rules.only(rules.e(active), rules.merged(self.of(x).get(kind, CLEAN) for x in values))
                for kind in Kind
            }

        # A mask is undefined only where no part of it is surely false.
        parts = [(rules.e(self[mask]), self.of(mask).get(Kind.UNDEFINED, CLEAN)) for mask in op.many("mask")]
        is_open = self.b.all([(mask | rules.e(taint).ne(0)).value for mask, taint in parts])
        mask = {Kind.UNDEFINED: rules.only(rules.e(is_open), rules.merged(taint for _, taint in parts))}
        value = where_active(op.values)
        # A NaN that comes of padding or of garbage is reported as that.
        is_explained = rules.e(rules.merged([value[Kind.UNDEFINED], value[Kind.SPOILED]])).ne(0)
        is_made = rules.e(value[Kind.NON_FINITE]) >= non_finite.FIRST_SITE
        value[Kind.NON_FINITE] = rules.only(is_made & ~is_explained, value[Kind.NON_FINITE])
        return {"address": where_active([op.pointer]), "value": value, "mask": mask}
