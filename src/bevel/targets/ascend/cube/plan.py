"""What the cube core can do by itself: which matmuls, which of their loads and stores, and what stays in L0C."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from bevel.analysis.axes import Statement, statements_in
from bevel.analysis.footprints import Footprint, Footprints, with_nested
from bevel.analysis.ranges import Ranges
from bevel.analysis.resources import Resources
from bevel.analysis.run_ahead import RunAhead
from bevel.analysis.scopes import Scopes
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import FALSE, Box, Const, Effect, Kernel, Op, Value, const, is_const, whole_box
from bevel.ir.types import BF16, F16, F32, I8, I32, DType, Shape
from bevel.passes.runner import Options
from bevel.targets.ascend.isa.cube import MAX_ROW_PITCH
from bevel.targets.ascend.loops import starts_at_zero
from bevel.targets.ascend.machine import BLOCK, FRACTAL_ROWS, chip_of, rounded_up
from bevel.targets.ascend.passes.legalise import ReadOnly

CUBE_STRIDES, SHORT_SUMS = "cube-strides", "short-integer-sums"
FLAGS = ("transpose_a", "transpose_b")
LONGEST_SIDE = 512  # of an accumulator, so that two steps of k fill at most half of L0A or L0B
_DEEPEST_EXACT = 131_000  # products of two int8 that cannot overflow an int32
_TYPES = {(F16, F32), (BF16, F32), (F32, F32), (I8, I32)}
_SPARE_SHARE = 4  # a part of L0C in this many is left to matmuls that run while accumulators stay there


class Panel(NamedTuple):
    """The part of a matmul whose operands are in L1, and whose accumulator is in L0C, at one time."""

    m: int
    n: int
    k: int


def operand_type(x: Value) -> DType:
    return F16 if x.dtype.is_float and x.dtype.bits == 8 else x.dtype  # float16 holds them all exactly


def turns(gemm: Op, side: int) -> bool:
    """Whether k runs down the operand's columns. In L0 it runs along the rows."""
    return (FLAGS[side] in gemm.attrs) != bool(side)


def needs_turning(gemm: Op, side: int) -> bool:
    """By the vector core. A load into L0 transposes elements of other sizes than 16 bits only in whole squares."""
    size, shape = operand_type(gemm.factors[side]).size, gemm.factors[side].shape
    return turns(gemm, side) and size != 2 and any(x % max(FRACTAL_ROWS, BLOCK // size) for x in shape[-2:])


def padded_bytes(shape: Shape, size: int) -> int:
    """In whole fractals."""
    return int(math.prod(shape[:-2]) * rounded_up(shape[-2], FRACTAL_ROWS) * rounded_up(shape[-1], FRACTAL_ROWS) * size)


def _halved(extent: int) -> int:
    return int(rounded_up(-(-extent // 2), BLOCK))


class CubeReach:
    """The cube core follows the kernel's control flow, but sees no tile and nothing that the program has stored."""

    def __init__(self, kernel: Kernel) -> None:
        self.ahead, self.is_read_only = RunAhead(kernel), ReadOnly(kernel)
        self.footprints, work = Footprints(kernel), [x for x in kernel.body.ops if x.kind is not ops.REQUIRE]
        early = list(itertools.takewhile(lambda x: not x.effect & (Effect.WRITES | Effect.ORDERS), work))
        self.early, self.first_store = (
            {x for top in early for x in with_nested(top)},
            next(iter(work[len(early) :]), None),
        )
        self.refusals = {op: self._obstacle(op) for op in kernel.body.walk() if op.kind is ops.GEMM}
        self.on_cube = {op for op, obstacle in self.refusals.items() if not obstacle}
        self.room = {x: chip_of(kernel).spaces[x].bytes // kernel.attrs.get("cube_share", 1) for x in ("l1", "l0c")}

    def can_follow(self, op: Op, values: Iterable[Value] = ()) -> bool:
        loads = self.ahead.loads_needed(op, values)
        return loads is not None and all(load in self.early or self.is_read_only(load.pointer) for load in loads)

    def _obstacle(self, gemm: Op) -> str | None:
        out, a, b, _ = gemm.args
        if operand_type(a) is not operand_type(b) or (operand_type(a), out.dtype) not in _TYPES:
            return f"the cube core has no matmul of {a.dtype} and {b.dtype} into {out.dtype}"
        if not all(1 < extent <= MAX_ROW_PITCH for extent in a.shape[-2:] + b.shape[-2:]):
            return f"the cube core takes no single rows, and none of more than {MAX_ROW_PITCH:,} elements"
        if any(x.kind not in ops.CONTROL for x in self.ahead.enclosing(gemm)) or not self.can_follow(gemm):
            return "whether it runs depends on a tile, which the cube core cannot see"
        return None

    def depth(self, gemm: Op) -> Value | None:
        """Where the matmul may stop. Without that, it needs the zeros beyond."""
        bounds = gemm.many("depth")
        return bounds[1] if bounds and is_const(bounds[0], 0) and self.can_follow(gemm, bounds) else None

    def ends(self, op: Op, box: Box, shape: Shape) -> list[Value]:
        """Of a box from 0 that covers this one, and that the cube core can work out."""
        return [hi if self.can_follow(op, [hi]) else whole for (_, hi), (_, whole) in zip(box, whole_box(shape))]

    def fits_l0c(self, shape: Shape, room: int) -> bool:
        return math.prod(shape[:-2]) == 1 and max(shape) <= LONGEST_SIDE and padded_bytes(shape, F32.size) <= room


class CubePlan(CubeReach):
    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel)
        self.kernel, self.options, self.scopes, self.ranges = kernel, options, Scopes(kernel), Ranges(kernel)
        self.requirements: dict[Value, str] = {}
        self.users = defaultdict[Value, list[Statement]](list)
        for statement in statements_in(kernel.body).values():
            for buffer in dict.fromkeys(x.buffer for x in statement.uses):
                self.users[buffer].append(statement)
        self.loads = {x: first.op for x, (first, *rest) in self.users.items() if self._is_loaded(x, first.op, rest)}
        self.starts: dict[Value, Const] = {}  # of the accumulators that stay in L0C
        self.taken = dict.fromkeys(self.on_cube, 0)  # their bytes, while each matmul runs
        self._choose_residents()
        self.stores = self._direct_stores()  # by the matmul, or for one of `starts` the statement that reads it

    def _takes_pitch(self, copy: Op, most: int) -> bool:
        *_, pitch, step = copy.many("strides") or (const(0), const(0))
        if CUBE_STRIDES in self.options.refuted or not (is_const(step, 1) and self.scopes.is_known_at_launch(pitch)):
            return False
        rows = Expr(Builder(), pitch)
        if (fits := ((rows >= 1) & (rows <= most)).value) is not FALSE:
            self.requirements[fits] = CUBE_STRIDES
        return fits is not FALSE

    def _is_loaded(self, buffer: Value, copy: Op, readers: list[Statement]) -> bool:
        """Whether only matmuls read it, and the cube core can load it for them."""
        sides = [(x.op, k) for x in readers if x.op in self.on_cube for k in (0, 1) if x.op.factors[k] is buffer]
        return (
            copy.kind is ops.COPY_IN
            and buffer.type.scope == "local"
            and buffer.dtype is operand_type(buffer)
            and {op for op, _ in sides} == {x.op for x in readers} != set()
            and not any(needs_turning(*pair) or buffer in (pair[0].out, pair[0].addend) for pair in sides)
            and all(self.depth(op) or "depth" not in op.named for op, _ in sides)
            and starts_at_zero(copy)
            and all(x is const(0, x.dtype) for x in copy.many("fill"))
            and (self.is_read_only(copy.pointer) or self.early.issuperset(op for op, _ in sides))
            and self.can_follow(copy, copy.operands[1:])
            and self._takes_pitch(copy, MAX_ROW_PITCH)
        )

    def _choose_residents(self) -> None:
        """The first accumulators that fit L0C together, beside a share of it for the other matmuls."""
        starts = {x: start for x, users in self.users.items() if (start := self._starting_value(x, users)) is not None}
        resources = Resources(self.kernel, lambda op: padded_bytes(op.shape, F32.size) if op.result in starts else None)
        for buffer, slot in resources.slots.items():
            meanwhile = [x for x in self.on_cube if slot.first <= resources.steps[x][0] <= slot.last]
            others = (x for x in meanwhile if x.out is not buffer and x.out not in self.starts)
            spare = max(
                (min(padded_bytes(x.shape, F32.size), self.room["l0c"] // _SPARE_SHARE) for x in others), default=0
            )
            room = self.room["l0c"] - spare - max(self.taken[x] for x in meanwhile)
            if self.fits_l0c(buffer.shape, room) and (buffer.dtype.is_float or self._never_saturates(buffer)):
                self.starts[buffer] = starts[buffer]
                self.taken |= {x: self.taken[x] + slot.size for x in meanwhile}

    def _starting_value(self, buffer: Value, users: list[Statement]) -> Const | None:
        """The constant, if the buffer is only ever that plus matmuls, and some add to what it holds."""
        starts, gemms = set[Value](), [x.op for x in users if x.op in self.on_cube and x.op.out is buffer]
        for statement in users:
            if (op := statement.op) in gemms and buffer not in op.factors:
                starts.update({op.addend} - {buffer})
            elif op.kind is ops.FILL:
                starts.add(op.value if "box" not in op.named or buffer.type.scope == "local" else buffer)
            elif any(x.writes and x.buffer is buffer for x in statement.uses):
                return None
        start = starts.pop() if len(starts) == 1 and any(op.addend is buffer for op in gemms) else None
        if not isinstance(start, Const) or (start.number == 0 and math.copysign(1, start.number) < 0):
            return None
        return start if all(self.can_follow(x.op) for x in users) else None

    def _never_saturates(self, accumulator: Value) -> bool:
        """Mmad saturates where an integer must wrap, so the launch has to bound the depth that adds up in L0C."""
        f, enclosing = Builder(), self.ahead.enclosing
        depth, outer = Expr(f, const(0, F32)), set(enclosing(accumulator.op)) if accumulator.op else set()
        for gemm in (x.op for x in self.users[accumulator] if x.op in self.on_cube and x.op.out is accumulator):
            own = depth.like(ops.inner_extent(gemm))
            for loop in (x for x in enclosing(gemm) if x not in outer and x.kind is not ops.IF):
                if loop.kind is not ops.FOR or not all(map(self.scopes.is_known_at_launch, loop.bounds)):
                    return False
                start, stop, step = (Expr(f, x).to(F32) for x in loop.bounds)
                own = own * (abs((stop - start) / step) + 1)
            depth = depth + own
        if SHORT_SUMS in self.options.refuted or (fits := (depth <= _DEEPEST_EXACT).value) is FALSE:
            return False
        self.requirements[fits] = SHORT_SUMS
        return True

    def _direct_stores(self) -> dict[Op, Op]:
        """The cores do not wait for each other's accesses, so the cube core must have that tensor to itself."""
        everything = [op for op in self.kernel.body.walk() if not op.regions or op.kind in ops.GLOBAL_COPIES]
        is_ordered = any(Effect.ORDERS in op.effect and op.kind not in (ops.REQUIRE, ops.BARRIER) for op in everything)
        found = {x.op: store for x in self._results() if not is_ordered and (store := self._store_of(x))}
        # The first panel of a result is stored before the operands of the last are loaded.
        in_panels = (x for x in found if self._loads_written(x) and math.prod(self.panel(x)[:2]) < x.out.type.elements)
        found, others = {x: found[x] for x in found.keys() - set(in_panels)}, Footprint()
        for op in set(everything) - {*found.values(), *self.loads.values()}:
            others.add(self.footprints.of(op))
        is_alone = not any(
            self.footprints.of(x).may_alias(others, self.is_read_only.is_separate) for x in found.values()
        )
        return found if is_alone else {}

    def _loads_written(self, op: Op) -> bool:
        """Whether it is a matmul for which the cube core loads what a later store may overwrite."""
        loads = (self.loads[x] for x in op.args if op.kind is ops.GEMM and x in self.loads)
        return not all(self.is_read_only(x.pointer) for x in loads)

    @property
    def needs_meeting(self) -> bool:
        """Whether the vector core might overwrite what the cube core has yet to load."""
        loads = *self.loads.values(), *(x for x in self.early if x.kind is ops.LOAD and self.can_follow(x, x.results))
        stores = (op for op in self.kernel.body.walk() if Effect.WRITES in op.kind.effect)
        return not all(self.is_read_only(x.pointer) for x in loads) and not set(self.stores.values()).issuperset(stores)

    def _results(self) -> Iterable[Statement]:
        """The statements after which a plain sum of matmuls is to leave L0C."""
        for buffer, (first, *rest) in self.users.items():
            zero = const(0, buffer.dtype) if buffer.dtype in (F32, I32) else None
            if self.starts.get(buffer, buffer) is zero:
                yield from (x for x in (first, *rest) if x.op.kind not in (ops.FILL, ops.GEMM))
            elif first.op in self.on_cube and first.op.out is buffer and first.op.addend is zero and len(rest) == 1:
                yield first

    def _store_of(self, first: Statement) -> Op | None:
        """If it takes at most a cast to get there. The store moves up to `first`, so no other may stand between."""
        chain = [first]
        while chain[-1].op.kind is not ops.COPY_OUT:
            is_step = _is_narrowing(chain[-1]) or (chain[-1] is first and first.op.kind is ops.GEMM)
            users = self.users[chain[-1].uses[-1].buffer]
            if not is_step or len(users) != 2 or users[0] is not chain[-1]:
                return None
            chain.append(users[1])
        store, parent = chain[-1].op, self.ahead.parents.get(first.op)
        work = next(x.ops for x in (parent.regions if parent else [self.kernel.body]) if first.op in x.ops)
        passed = (
            (x for top in work[work.index(first.op) + 1 : work.index(store)] for x in with_nested(top))
            if store in work
            else ()
        )
        is_next = store in work and not any(Effect.WRITES in x.kind.effect or self._loads_written(x) for x in passed)
        return (
            store
            if is_next
            and starts_at_zero(store)
            and not self.ranges[store.box()[-1].hi].multiple % FRACTAL_ROWS
            and all(self.scopes.is_available(x, first.op) for x in store.operands[1:])
            and self.can_follow(store, store.operands[1:])
            and self._takes_pitch(store, I32.limits[1])
            else None
        )

    def panel(self, gemm: Op) -> Panel:
        (m, n), k, size = gemm.shape[-2:], ops.inner_extent(gemm), operand_type(gemm.lhs).size
        while (
            gemm.out not in self.starts
            and not self.fits_l0c((m, n), self.room["l0c"] - self.taken[gemm])
            and max(m, n) > BLOCK
        ):
            m, n = (_halved(m), n) if m >= n else (m, _halved(n))
        rows, room = rounded_up(m, BLOCK) + rounded_up(n, BLOCK), self.room["l1"] // 2
        if rows * k * size > room:  # two stages of it then take that room
            k = max(1 << (room // (2 * rows * size)).bit_length() >> 1, BLOCK)
        return Panel(m, n, k)


def _is_narrowing(statement: Statement) -> bool:
    """Whether it is a cast that Fixpipe can do on the way."""
    steps = statement.op.body.ops if statement.op.kind is ops.PARALLEL else ()
    if [x.kind for x in steps] != [ops.GET, ops.CAST, ops.PUT] or statement.uses[0].axes != statement.uses[1].axes:
        return False
    get, cast, put = steps
    is_plain = cast.args == get.results and put.value is cast.result and "toward_zero" not in cast.attrs
    is_whole = statement.defines(statement.uses[1]) and get.buffer.shape == put.buffer.shape
    return is_plain and is_whole and get.result.dtype is F32 and cast.result.dtype in (F16, BF16)
