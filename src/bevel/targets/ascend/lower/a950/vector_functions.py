"""A parallel loop, and a reduction of what it makes, as one vector function whose values stay in registers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bevel.ir import ops
from bevel.ir.builder import Builder, given
from bevel.ir.expr import Expr
from bevel.ir.nodes import Const, Op, Value, const
from bevel.ir.types import I1, I8, I32, I64, Type, squeezed
from bevel.passes.indexing import inserted
from bevel.targets.ascend.instructions import Number, Place
from bevel.targets.ascend.isa.registers.masks import FIXED_LENGTHS
from bevel.targets.ascend.isa.registers.unit import PREFIX
from bevel.targets.ascend.loops import is_in_step, walked_indices
from bevel.targets.ascend.lower.a950.register_ops import INTEGER_OF, Registers
from bevel.targets.ascend.lower.tiles import NotForVectors, Tiles, why_not
from bevel.targets.ascend.lower.walks import Walk
from bevel.targets.ascend.machine import BLOCK
from bevel.targets.ascend.ops import INSTRUCTION, VECTOR_FUNCTION
from bevel.targets.ascend.passes.reductions import NATIVE

_MAX_LOOPS = 4
# By the size of an element and the width of its lane.
_LOADS = {(1, 2): "UNPACK_B8", (1, 4): "UNPACK4_B8", (2, 4): "UNPACK_B16", (4, 8): "UNPACK_B32"}
_STORES = {(1, 2): "PACK_B16", (1, 4): "PACK4_B32", (2, 4): "PACK_B32", (4, 8): "PACK_B64"}
Iteration = Callable[..., Sequence[Value] | None]


class Function:
    """The inside of one vector function: its loops, loads and stores."""

    def __init__(self, t: Tiles, unit: Value, width: int) -> None:
        self.t, self.b, self.r = t, t.b, Registers(t.b, unit, width)

    def access(self, name: str, place: Place, *args: Value, mode: str = "", index: str = "") -> Sequence[Value]:
        is_store = name in ("StoreAlign", "Scatter")
        types = (place.element, *[place.element] * is_store, *[index] * bool(index))
        attrs = given(name=PREFIX + name, types=types, mode=(mode,) if mode else None)
        operands = [place.buffer, self.t.e(place.offset).value, *args]
        result = place.element.replace("8", "16") if index else place.element  # a gathered byte is extended
        return self.b.emit(INSTRUCTION, operands, attrs | ({} if is_store else {"result": result}))

    def load(self, place: Place, form: str = "") -> Value:
        (loaded,) = self.access("LoadAlign", place, mode=form or _LOADS.get((place.size, self.r.width), "NORM"))
        return self.r.is_set(loaded, I8) if place.buffer.dtype is I1 else loaded

    def stored(self, place: Place, value: Value) -> Value:
        if place.buffer.dtype is I1:
            value = self.r.cast(value, I1, I8, True) if value.shape else self.b.cast(value, I8, True)
        return self.r.spread(value)

    def store(self, place: Place, value: Value, mask: Value, form: str = "") -> None:
        form = form or _STORES.get((place.size, self.r.width), "NORM")
        self.access("StoreAlign", place, self.stored(place, value), mask, mode=form)

    def gather(self, place: Place, indices: Value, mask: Value) -> Value:
        """Each index is an int32, in the low bytes of its lane."""
        index = INTEGER_OF[max(place.size, 2)]
        (found,) = self.access(
            "Gather", place, self.r.cast(indices, I32, index, True), mask, index=f"uint{index.bits}_t"
        )
        return self.r.is_set(found, I8) if place.buffer.dtype is I1 else found

    def scatter(self, place: Place, value: Value, indices: Value, mask: Value) -> None:
        index = INTEGER_OF[max(place.size, 2)]
        operands = self.stored(place, value), self.r.cast(indices, I32, index, True), self.r.exactly(mask, index)
        self.access("Scatter", place, *operands, index=f"uint{index.bits}_t")

    def counted(self, start: Expr, stop: Expr, iteration: Iteration, carried: Sequence[Value] = ()) -> Sequence[Value]:
        """A hardware loop starts at 0 and steps by 1."""
        return self.b.loop(
            0, (stop - start).max(0).value, 1, lambda k, *rest: iteration(start + self.t.e(k), *rest), carried
        )

    def chunks(
        self, length: Expr, iteration: Iteration, carried: Sequence[Value] = (), peels: bool = True
    ) -> Sequence[Value]:
        """Calls `iteration` with each register's first element and its mask. A known tail gets a fixed pattern."""
        r, zero = self.r, self.t.e(0)
        whole, rest = divmod(int(length.value.number), r.lanes) if isinstance(length.value, Const) else (0, -1)
        if rest == 0 or (rest in FIXED_LENGTHS and (peels or not whole)):
            carried = self.counted(zero, zero + whole, lambda k, *xs: iteration(k * r.lanes, r.every, *xs), carried)
            return iteration(zero + whole * r.lanes, r.first(const(rest)), *carried) or () if rest else carried
        count = (length + (r.lanes - 1)) >> r.lanes.bit_length() - 1
        return self.counted(
            zero, count, lambda k, *xs: iteration(k * r.lanes, r.first((length - k * r.lanes).value), *xs), carried
        )


def _function(t: Tiles, width: int, body: Callable[[Function], object]) -> None:
    def inside(unit: Value) -> None:
        body(Function(t, unit, width))

    t.b.emit(VECTOR_FUNCTION, regions=[t.b.region([Type(I32)], inside, is_loop=True)])


def fill(t: Tiles, place: Place, value: Value, count: Number) -> None:
    _function(t, place.size, lambda f: f.chunks(t.e(count), lambda at, mask: f.store(place.moved(at), value, mask)))


def move(t: Tiles, target: Place, source: Place, count: Number) -> None:
    def body(f: Function) -> None:
        f.chunks(t.e(count), lambda at, mask: f.store(target.moved(at), f.load(source.moved(at)), mask))

    _function(t, target.size, body)


class Reduction(NamedTuple):
    op: Op
    value: Value  # in the loop
    keeps_source: bool


def loop_for(reduce: Op) -> Op:
    """One that only reads what is reduced."""
    b, source, axis, live = Builder(optimise=False), reduce.source, reduce.attrs["axis"], reduce.box("live")
    box = inserted(live, axis, reduce.box("box", source.shape)[axis])
    return b.region([], lambda: b.parallel(source.shape, box, lambda at: b.get(source, at))).ops[0]


def reduce(t: Tiles, op: Op) -> None:
    loop = loop_for(op)
    VectorFunction(t, loop, Reduction(op, loop.body.ops[0].result, True)).lower()


def _guarded_put(op: Op) -> Op | None:
    """The one op of a branch, if that is a `put`."""
    inside = [x for arm in op.regions for x in arm.ops] if op.kind is ops.IF else []
    return inside[0] if [x.kind for x in inside] == [ops.PUT] and op.regions[0].ops else None


class VectorFunction:
    def __init__(self, t: Tiles, loop: Op, reduction: Reduction | None = None) -> None:
        self.t, self.loop, self.reduction, self.body = t, loop, reduction, loop.body
        self.ops = [_guarded_put(op) or op for op in self.body.ops]
        self.guards = {put.buffer: op.condition for op in self.body.ops if (put := _guarded_put(op))}
        self.params, self.varying = self.body.params, set(self.body.params)
        self.gets, self.puts, self.forwarded = list[Op](), dict[Value, Value](), dict[Value, Value]()
        self.uses = Counter([*(x for op in self.ops for x in op.operands), reduction and reduction.value])
        self.uses.update(self.guards.values())
        self.parts: dict[Value, Op] = {}  # each put to a buffer of another shape
        self.walks = {op: t.walk(op, loop) for op in self.ops if op.kind in (ops.GET, ops.PUT)}
        self.registers: dict[Value, Value] = {}
        self.at: dict[Value, Expr] = {}  # of each index; the last one's is that of the register's first lane
        for op in self.ops:
            self.sort(op)
        if any(x.buffer in self.puts and x.buffer not in self.parts and not is_in_step(x, loop) for x in self.gets):
            raise NotForVectors("it reads other elements of a buffer that it writes")
        self.is_wide = I64.size in self.sizes()
        self.scattered = {x.buffer: x for x in self.ops if x.kind is ops.PUT and not self.is_direct(x)}
        is_shared = any(buffer.type.scope != "local" for buffer in self.puts)
        self.is_boxed = bool(self.parts) or ("box" in loop.named and is_shared)  # the other elements keep their values
        direct = {get for get in self.gets if self.is_direct(get)} | {x.op for x in self.forwarded}
        self.computes_with_indices = bool(self.scattered) or any(
            not set(self.params).isdisjoint([op.value] if op.kind is ops.PUT else op.operands)
            for op in self.ops
            if op not in direct
        )
        self.width = self.lane_width()
        if reduction and not reduction.keeps_source:
            self.puts.pop(reduction.op.source, None)

    def sort(self, op: Op) -> None:
        if op.kind is ops.PUT:
            if not is_in_step(op, self.loop) or op.buffer in self.guards:
                self.parts[op.buffer] = self.part_written(op)
            self.puts[op.buffer] = op.value
        elif not (op.is_pure or op.kind is ops.GET) or any(x.shape for x in op.results):
            raise NotForVectors(why_not(op))
        elif not self.varying.isdisjoint(op.operands):
            self.varying.update(op.results)
            if op.kind is ops.GET and op.buffer in self.puts and is_in_step(op, self.loop):
                self.forwarded[op.result] = self.puts[op.buffer]
            elif op.kind is ops.GET:
                self.gets.append(op)
        elif op.kind is ops.GET and op.buffer in self.puts:
            raise NotForVectors("it reads other elements of a buffer that it writes")

    def part_written(self, put: Op) -> Op:
        """It may update its elements in place, if it goes up through them, since a load runs on past its lanes."""
        walk, others = self.walks[put], [op for op in self.ops if op is not put and put.buffer in op.args]
        is_rising = walk is not None and [*walk.steps, 0] == sorted([*walk.steps, 0], reverse=True)
        is_shared = not all(is_rising and op in self.gets and op.indices == put.indices for op in others)
        is_distinct = self.is_plain(put) and [x for x in put.indices if x in self.varying] == list(self.params)
        is_distinct |= (
            put.buffer in self.guards and not others and self.last_step(put) == 1 and put.value.dtype.size < 8
        )
        if is_shared or not (is_distinct or (walk and walk.is_distinct(self.loop.shape))):
            raise NotForVectors("it scatters, and two of its elements may meet")
        return put

    def sizes(self) -> set[int]:
        values = [*(self.varying - set(self.params)), *self.puts]
        return {x.dtype.size for x in values if x.dtype is not I1 or x.type.scope or x.defined_by(ops.GET)}

    def lane_width(self) -> int:
        if len(self.params) > _MAX_LOOPS:
            raise NotForVectors(f"a vector function has at most {_MAX_LOOPS} loops")
        needs_indices = self.computes_with_indices or (self.is_boxed and self.has_lower_edge)
        return max([*self.sizes(), *[I32.size] * needs_indices], default=I32.size)

    @property
    def has_lower_edge(self) -> bool:
        return self.loop.box()[-1].lo is not const(0)

    def is_plain(self, access: Op) -> bool:
        """Whether each index is one of the loop's, or does not change. The loop's last can only be the last."""
        indices = walked_indices(access)
        if indices is None or self.params[-1] in indices[:-1]:
            return False
        return all(x in self.params or x not in self.varying for x in indices)

    def last_step(self, access: Op) -> int | None:
        """From lane to lane, if that is known and the first lane of each register is in range."""
        if self.is_plain(access):
            return int(self.params[-1] in access.indices)
        if (walk := self.walks[access]) is None or (self.has_lower_edge and not walk.stays_inside(self.loop.shape)):
            return None
        return walk.steps[-1] if not walk.steps[-1] or walk.is_aligned(BLOCK // access.buffer.dtype.size) else None

    def is_direct(self, access: Op) -> bool:
        """Whether a register's lanes are a run of the buffer, or all one element of it."""
        step, size = self.last_step(access), access.buffer.dtype.size
        return size < I64.size if step == 0 else step == 1 and not (self.is_wide and size < I32.size)

    def lower(self) -> None:
        t, loc = self.t, self.t.b.loc
        t.visit_all(op for op in self.ops if op.results and op.results[0] not in self.varying)
        t.b.loc = loc
        self.box = [(t.e(lo), t.e(hi)) for lo, hi in t.box(self.loop.box())]
        _function(t, self.width, self.reduce if self.reduction else self.sweep)

    def sweep(self, f: Function) -> None:
        """Rows are one run if nothing tells them apart, and then short ones share a register."""
        t, (_, columns), strides = self.t, self.box[-1], self.t.strides(self.loop.shape)
        is_alike = all(is_in_step(get, self.loop) for get in self.gets) and not self.computes_with_indices
        is_dense = columns.value is const(self.loop.shape[-1]) or self.loop.shape[-1] <= f.r.lanes
        if len(self.params) > 1 and is_alike and is_dense and not self.is_boxed:
            self.at = dict.fromkeys(self.params, t.e(0))
            f.chunks(self.box[0][1] * strides[0], lambda at, mask: self.lanes(f, at, mask))
        else:
            self.rows(f, 0, lambda: self.along(f, lambda at, mask: self.lanes(f, at, mask)))

    def rows(self, f: Function, axis: int, inside: Callable[[], object]) -> Sequence[Value]:
        def iteration(index: Expr) -> Sequence[Value]:
            self.at[self.params[axis]] = index
            self.load_ready(f)
            return self.rows(f, axis + 1, inside)

        self.load_ready(f)
        f.counted(*self.box[axis], iteration) if axis < len(self.params) - 1 else inside()
        return ()

    def along(self, f: Function, iteration: Iteration, carried: Sequence[Value] = ()) -> Sequence[Value]:
        """A load may run on into the next row, so a row that is updated in place keeps its tail in its loop."""
        is_in_place = any(get.buffer in self.puts for get in self.gets)
        return f.chunks(self.box[-1][1], iteration, carried, peels=len(self.params) == 1 or not is_in_place)

    def load_ready(self, f: Function) -> None:
        """Those whose indices the loops so far have set, so that each is loaded as far out as it can be."""
        for get in self.gets:
            indices = get.indices if self.is_plain(get) else self.params
            is_ready = self.is_direct(get) and all(x in self.at for x in indices if x in self.varying)
            if is_ready and get.result not in self.registers:
                form = "" if self.last_step(get) else f"BRC_B{8 * get.result.dtype.size}"
                self.t.b.loc = get.loc
                self.registers[get.result] = f.load(self.place(get.buffer, get), form)

    def start_of(self, walk: Walk) -> Expr:
        return sum((self.at[x] * step for x, step in zip(self.params, walk.steps)), walk.start)

    def place(self, buffer: Value, access: Op | None) -> Place:
        t, shape = self.t, squeezed(buffer.shape)
        if access and not self.is_plain(access) and (walk := self.walks[access]):
            return Place.of(t[buffer], self.start_of(walk))
        indices = walked_indices(access) or () if access else self.params
        steps = (self.at[x] if x in self.at else t.e(t[x]).to(I32).max(0).min(n - 1) for x, n in zip(indices, shape))
        return Place.of(t[buffer], sum((x * stride for x, stride in zip(steps, t.strides(shape))), t.e(0)))

    def operand(self, f: Function, value: Value) -> Value:
        if value in self.params:
            return f.r.counting(self.at[value].value) if value is self.params[-1] else f.r.spread(self.at[value].value)
        return self.registers[value] if value in self.varying else self.t[value]

    def lanes(self, f: Function, first: Expr, mask: Value) -> list[Value]:
        """One register's worth: the loads, the arithmetic, the stores. Returns what is to be reduced, if any."""
        b, outer, loc = self.t.b, (dict(self.registers), dict(self.at)), self.t.b.loc
        self.at[self.params[-1]] = first
        if self.is_boxed and self.has_lower_edge:
            is_past = f.r.compare("LE", "int32_t", self.box[-1][0].value, f.r.counting(first.value))
            mask = f.r.logic("And", mask, is_past)
        self.load_ready(f)
        for op in (x for x in self.ops if x.results and x.result in self.varying and x.result not in self.registers):
            b.loc = op.loc
            if op.result in self.forwarded:
                self.registers[op.result] = f.r.spread(self.operand(f, self.forwarded[op.result]))
            elif op.kind is ops.GET:
                self.registers[op.result] = f.gather(Place.of(self.t[op.buffer]), self.places(f, op), mask)
            else:
                args = [self.operand(f, x) for x in op.args]
                self.registers[op.result] = f.r.compute(op, args, [self.uses[x] == 1 for x in op.args])
        b.loc = loc
        if any(get.buffer in self.puts and not self.feeds(get.result, self.puts[get.buffer]) for get in self.gets):
            b.emit(INSTRUCTION, (), {"name": f"{PREFIX}LocalMemBar", "mode": ("LOAD", "STORE")})
        for buffer, value in self.puts.items():
            taken = f.r.logic("And", mask, self.operand(f, self.guards[buffer])) if buffer in self.guards else mask
            if put := self.scattered.get(buffer):
                f.scatter(Place.of(self.t[buffer]), self.operand(f, value), self.places(f, put), taken)
            else:
                f.store(self.place(buffer, self.parts.get(buffer)), self.operand(f, value), taken)
        result = [f.r.spread(self.operand(f, self.reduction.value))] if self.reduction else []
        self.registers, self.at = outer
        return result

    def feeds(self, source: Value, value: Value) -> bool:
        """The hardware orders a store after the loads that its register depends on, and no others."""
        reached = {source}
        for op in self.ops:
            if not reached.isdisjoint([*op.operands, *(self.forwarded.get(x) for x in op.results)]):
                reached.update(op.results)
        return value in reached

    def places(self, f: Function, access: Op) -> Value:
        """Of each lane's element in its buffer. They are kept in range, since dead lanes hold anything."""
        t, r, shape = self.t, f.r, squeezed(access.buffer.shape)
        indices, strides, last = walked_indices(access), t.strides(shape), t.extent(shape) - 1
        padding = 0 if indices is not None else strides[-2] - shape[-1]
        if last >> 8 * max(access.buffer.dtype.size, 2) or (padding and shape[-1].bit_count() > 1):
            raise NotForVectors(f"the vector unit cannot gather this tile of {access.buffer.dtype}")
        terms = [(r.counting(const(0)), walk.steps[-1])] if (walk := self.walks[access]) else []
        for index, stride in () if walk else zip(indices or access.indices, strides if indices else (1,)):
            terms.append((r.cast(r.spread(self.operand(f, index)), index.dtype, I32), stride))
        if padding:
            row = r.make("ShiftRights", "int32_t", terms[0][0], const(shape[-1].bit_length() - 1), r.every)
            terms.append((row, padding))
        scaled = [x if stride == 1 else r.apply("Mul", "int32_t", x, const(stride)) for x, stride in terms]
        scaled += [self.start_of(walk).value] if walk else []
        total = functools.reduce(functools.partial(r.apply, "Add", "int32_t"), scaled)
        return r.apply("Min", "uint32_t", total, const(last))

    def reduce(self, f: Function) -> None:
        assert self.reduction is not None
        op, r = self.reduction.op, f.r
        kind, out = NATIVE[op.attrs["combine"]], Place.of(self.t[op.out])
        nothing = r.spread(ops.identity(op.attrs["combine"], op.out.dtype))

        def combined(total: Value, at: Expr, mask: Value) -> Value:
            return r.apply("Add" if kind == "Sum" else kind, out.element, total, *self.lanes(f, at, mask))

        def merged(at: Expr, mask: Value, total: Value) -> Sequence[Value]:
            """A masked op would zero the lanes past the tail, so they are selected back in."""
            new = combined(total, at, mask)
            return [new if mask is r.every else r.select(mask, new, total, op.out.dtype)]

        def one_row() -> None:
            (total,) = self.along(f, merged, [nothing])
            whole = r.make("Reduce", out.element, total, r.every, mode=[kind.upper()])
            row = self.at[self.params[0]] if len(self.params) > 1 else 0
            f.store(out.moved(row), whole, r.every, "FIRST_ELEMENT_B32")

        def some_columns(at: Expr, mask: Value) -> Sequence[Value]:
            def iteration(row: Expr, total: Value) -> Sequence[Value]:
                self.at = {self.params[0]: row}
                return [combined(total, at, mask)]

            f.store(out.moved(at), f.counted(*self.box[0], iteration, [nothing])[0], mask)
            return ()

        is_down = bool(squeezed(op.source.shape[op.attrs["axis"] + 1 :]))
        self.along(f, some_columns) if is_down else self.rows(f, 0, one_row)
