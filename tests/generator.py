"""Random kernels whose results are defined to the bit, with the inputs to run them on.

Each program keeps to its own slab of each argument, so nothing races, but arguments may overlap. Sums and dots take
only small whole numbers, NaN and infinities, so their order cannot matter.
"""

import math

import numpy as np
from shrinking import Choices

from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Kernel, Value, const
from bevel.ir.printer import to_text
from bevel.ir.types import BF16, F8E5M2, F16, F32, F64, I8, I16, I32, I64, Type, pointer_to, row_major_strides

INT_MAX = 2**31 - 1
SHAPES = [
    (4,),
    (8,),
    (32,),
    (64,),
    (128,),
    (1, 16),
    (2, 4),
    (4, 16),
    (8, 8),
    (4, 32),
    (16, 2),
    (16, 16),
    (4, 4),
    (2, 2, 8),
]


class Case:
    shapes, slab, margin = SHAPES, 2048, 512  # the last two in elements

    def __init__(self, seed, choices=None):
        self.rng = rng = choices or Choices(seed)
        self.seed, self.b = seed, Builder(optimise=False)
        self.dtype = rng.choice([F32] * 6 + [F16, BF16, F64, F8E5M2, I32, I32, I8, I16, I64])
        self.shape = rng.choice(self.shapes)
        self.is_plain = rng.random() < 0.5  # as people write kernels: few masks, and those mostly edges
        self.grid = (rng.randint(1, 3), 1, 1)
        self.shifts = rng.choice([None, None, (0, 0, 0), (0, 1, 0), (3, 0, 17)])  # of arguments that share memory
        widest = max(self.shape)
        self.numbers = [rng.randint(-2, widest + 2), rng.randint(1, 2 * widest), rng.randint(0, 4)]
        self.numbers += [
            self.shape[-1] + rng.choice([0, 0, 1, 5]),
            rng.choice([0, 7, INT_MAX - rng.randint(0, widest)]),
        ]
        types = [pointer_to(self.dtype)] * 3 + [pointer_to(I32)] + [I32] * 5
        params = [Value(Type(dtype)) for dtype in types]
        self.kernel = Kernel(f"generated_{seed}", self.b.region(params, self.program))

    def __repr__(self):
        return f"grid {self.grid}, numbers {self.numbers}, shifts {self.shifts}\n{to_text(self.kernel)}"

    def arguments(self):
        """Fresh arrays, always with the same contents: those to compare, and the arguments."""
        rng, size = np.random.default_rng(self.seed), self.slab * self.grid[0] + 32

        def data():
            numbers = rng.integers(-4, 5, size).astype(np.float64)
            if self.dtype.is_float and self.seed % 3:
                odd = rng.random(size) < 0.04
                numbers[odd] = rng.choice([math.nan, math.inf, -math.inf, -0.0], odd.sum())
            return numbers.astype(self.dtype.numpy)

        arrays = [data() for _ in range(1 if self.shifts else 3)]
        views = [arrays[0][shift:] for shift in self.shifts] if self.shifts else arrays
        return arrays, [*views, rng.integers(0, 8, size).astype(np.int32), *self.numbers]

    def program(self, *params):
        b = self.b
        self.pid = b(ops.PROGRAM_ID, axis=0)
        start = b(ops.ADD, b(ops.MUL, self.pid, self.slab), self.margin)
        *self.bases, self.keys = (b(ops.ADDPTR, pointer, start) for pointer in params[:4])
        self.n, self.m, self.trips, self.pitch, self.far = params[4:]
        self.scalars = [const(0), const(3), self.pid, b(ops.LOAD, self.keys, shape=())]  # small and not negative
        self.moving, self.masks, self.tiles, self.whole, self.depth = [], [], [], set(), 0
        self.tiles.append(self.load())
        self.rng.repeat(3, 12, self.statement)
        for tile in self.tiles[-2:]:
            self.store(tile)

    def pick(self, *choices):
        return self.rng.choice(choices)

    def recent(self, values):
        return values[-min(len(values), 1 + int(self.rng.expovariate(0.6)))]

    def lanes(self, axis):
        return self.b.axis_index(self.shape, axis)

    def axis(self):
        return self.rng.randrange(len(self.shape))

    def index(self):
        b, lane = self.b, self.lanes(self.axis())
        if self.moving and self.rng.random() < 0.4:
            return self.pick(*self.moving)
        if self.is_plain:
            return self.pick(lane, lane, b(ops.ADD, b(ops.MUL, self.pid, 4), lane))
        return self.pick(
            lambda: lane,
            lambda: lane,
            lambda: b(ops.ADD, lane, self.recent(self.scalars)),
            lambda: b(ops.ADD, b(ops.MUL, self.pid, self.pick(4, max(self.shape))), lane),
            lambda: b(ops.SUB, self.recent(self.scalars), lane),
            lambda: b(ops.SUB, b(ops.MUL, lane, self.pick(2, 3, -2)), 5),
            lambda: b(ops.ADD, lane, self.far),
            lambda: b(ops.REM, b(ops.ADD, lane, self.recent(self.scalars)), self.m),
            lambda: b.cast(b.cast(b(ops.ADD, lane, 120), I8), I32),
        )()

    def key(self):
        shape = self.pick(self.shape, self.lanes(self.axis()).shape)
        flat = self.b.reshape(self.b(ops.IOTA, shape=(math.prod(shape),)), shape)
        return self.b(ops.LOAD, self.b(ops.ADDPTR, self.keys, flat), shape=shape)

    def comparison(self, left, right):
        if self.rng.random() < 0.2:
            left, right = self.b.cast(left, I64), self.b.cast(right, I64)
        if self.is_plain and self.rng.random() < 0.8:
            return self.b(ops.LT, left, right)
        if self.rng.random() < 0.25:
            left, right = right, left
        return self.b(self.pick(*[ops.LT] * 6, ops.LE, ops.LE, ops.LTU, ops.EQ, ops.NE), left, right)

    def new_mask(self, depth=0):
        b = self.b
        bound = self.pick(self.n, self.n, self.m, const(5), self.far, b(ops.SUB, self.m, self.recent(self.scalars)))
        edges = [lambda: self.comparison(self.index(), bound)] * (16 if self.is_plain else 6)
        others = [
            lambda: self.comparison(self.index(), self.index()),
            lambda: self.comparison(self.recent(self.scalars), self.trips),
            lambda: b(ops.LT, self.key(), 5),
            lambda: b(ops.LT, self.recent(self.tiles), 1) if self.tiles else b(ops.LT, self.key(), 2),
        ]
        joined = [lambda: b(ops.AND, self.mask(depth + 1), self.mask(depth + 1))] * 4 + [
            lambda: b(self.pick(ops.OR, ops.OR, ops.XOR), self.mask(depth + 1), self.mask(depth + 1)),
            lambda: b.negate(self.mask(depth + 1)),
        ]
        return b.broadcast(self.pick(*edges, *others, *joined * (depth < 2))(), self.shape)

    def mask(self, depth=0):
        if not self.masks or self.rng.random() < (0.6 if depth else 0.1 if self.is_plain else 0.3):
            self.masks.append(self.new_mask(depth))
        return self.recent(self.masks)

    def pointers(self, mask, distinct):
        b, rank = self.b, len(self.shape)
        strides = [self.pitch, const(1)] if rank == 2 else list(map(const, row_major_strides(self.shape)))
        if self.rng.random() < 0.25:
            strides = (
                [const(1), const(self.shape[0] + 1)]
                if rank == 2
                else [b(ops.MUL, s, self.pick(2, -1)) for s in strides]
            )
        offsets = self.pid if self.is_plain else self.recent(self.scalars)
        for axis, stride in enumerate(strides):
            lane = self.lanes(axis)
            if not distinct and self.rng.random() < 0.25:
                lane = self.pick(b(ops.REM, b(ops.ADD, lane, self.pid), self.m), self.key(), b(ops.MIN, lane, self.m))
            offsets = b(ops.ADD, offsets, b(ops.MUL, lane, stride))
        if mask and self.rng.random() < 0.15:
            offsets = b(ops.SELECT, mask, offsets, const(-(2**30)))
        base = self.pick(*self.bases)
        if self.rng.random() < 0.15:  # the same addresses, by way of a sum that may wrap
            offsets = b(ops.SUB, b(ops.ADD, offsets, self.far), self.far)
        return b.broadcast(b(ops.ADDPTR, base, offsets), self.shape)

    def number(self):
        odd = [-0.0, -math.inf, -math.inf, math.inf, math.nan] if self.dtype.is_float else [-1]
        return const(self.pick(0, 0, 0, 0, 1, 1, 2, *odd), self.dtype)

    def load(self, pointers=None, mask=None):
        mask = mask or (self.mask() if self.rng.random() < 0.85 else None)
        fill = self.pick([], [self.number()], [self.number()], [self.number()], [self.b.cast(self.trips, self.dtype)])
        named = {"mask": [mask], "fill": fill} if mask else {}
        (tile,) = self.b.emit(ops.LOAD, [pointers or self.pointers(mask, False)], {"shape": self.shape}, named)
        self.whole.add(tile)
        return tile

    def store(self, tile):
        mask = self.mask() if self.rng.random() < 0.8 else None
        self.b.emit(
            ops.STORE, [self.pointers(mask, True), tile], {"shape": self.shape}, {"mask": [mask] if mask else []}
        )

    def summable(self, x):
        b = self.b
        if x in self.whole or not self.dtype.is_float:
            return x
        return b(ops.MATH["rint"], b(ops.MINIMUM, b(ops.MAXIMUM, x, -8), 8))

    def arithmetic(self):
        b, x, is_float = self.b, self.recent(self.tiles), self.dtype.is_float
        y = self.pick(self.recent(self.tiles), self.recent(self.tiles), self.number())
        kinds = [ops.MAXIMUM, ops.MINIMUM] if is_float else [ops.AND, ops.XOR, ops.SHL, ops.SHR, ops.REM, ops.DIVU]
        other = self.pick(F32, F16, BF16, I32, I8)
        return self.pick(
            *[lambda: b(self.pick(ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.MIN, ops.MAX, *kinds), x, y)] * 4,
            *[lambda: b(ops.SELECT, self.mask(), x, y)] * 2,
            *[lambda: b(ops.SELECT, self.mask(), x, const(0, self.dtype))] * 2,
            lambda: b(ops.SELECT, self.mask(), y, x),
            lambda: b(ops.MUL, x, b.cast(self.mask(), self.dtype, unsigned=True)),
            lambda: b(ops.ADD, x, b(ops.SELECT, self.mask(), self.number(), self.number())),
            lambda: b(self.pick(ops.ABS, ops.NEG if is_float else ops.ABS), x),
            lambda: b.cast(b.cast(x, other), self.dtype),
            lambda: b(ops.ADD, x, b.cast(self.index(), self.dtype)),
        )()

    def across_lanes(self):
        b, x, axis = self.b, self.recent(self.tiles), self.axis()
        combine = self.pick("add", "add", "max", "min", "maximum" if self.dtype.is_float else "xor")
        x = self.summable(x) if combine == "add" else x
        kind, attrs, regions = self.pick(ops.REDUCE, ops.REDUCE, ops.REDUCE, ops.SCAN), {"axis": axis}, []
        if combine != "add" and self.dtype.bits > 8 and self.rng.random() < 0.2:
            regions = [b.region([Type(self.dtype)] * 2, lambda p, q: [b(ops.COMBINERS[combine], p, q)])]
        else:
            attrs["combine"] = combine
        if kind is ops.SCAN:
            return b.emit(kind, [x], attrs | self.pick({}, {"reverse": True}), regions=regions)[0]
        (total,) = b.emit(kind, [x], attrs, regions=regions)
        kept = tuple(1 if k == axis else extent for k, extent in enumerate(self.shape))
        return b(self.pick(ops.SUB, ops.ADD), self.recent(self.tiles), b.reshape(total, kept))

    def rearranged(self):
        b, x, shape = self.b, self.recent(self.tiles), self.shape
        if len(shape) == 2 and shape[0] == shape[1]:
            if self.rng.random() < 0.4:
                return b(ops.TRANSPOSE, x, order=(1, 0))
            wide = I32 if self.dtype.is_int else F32
            left, right, addend = (self.summable(self.recent(self.tiles)) for _ in range(3))
            left, right = (self.pick(y, y, b(ops.TRANSPOSE, y, order=(1, 0))) for y in (left, right))
            return b.cast(b(ops.DOT, left, right, b.cast(addend, wide)), self.dtype)
        pairs = b.reshape(x, (math.prod(shape) // 2, 2))
        halves = [b(ops.TAKE, pairs, axis=1, index=index) for index in (1, 0)]
        return self.pick(
            lambda: b.reshape(b(ops.CONCAT, *halves, axis=0), shape),
            lambda: b.reshape(b(ops.TRANSPOSE, pairs, order=(1, 0)), shape),
            lambda: b(ops.GATHER, x, b.broadcast(self.key(), shape), axis=self.axis()),
        )()

    def ragged_dot(self):
        """Both operands are cut off along the inner dimension, as in the K loop of a matmul."""
        b, bound, operands = self.b, self.b(ops.SUB, self.m, self.recent(self.scalars)), []
        for inner in (1, 0):
            edges = b(ops.LT, self.lanes(inner), bound), b(ops.LT, self.lanes(1 - inner), self.n)
            self.masks.append(b.broadcast(b(ops.AND, *edges), self.shape))
            operands.append(self.load(mask=self.masks[-1]))
        addend = b.cast(self.summable(self.recent(self.tiles)), I32 if self.dtype.is_int else F32)
        return b.cast(b(ops.DOT, *operands, addend), self.dtype)

    def nested(self, tiles, count):
        """The statements of a region, which starts with these tiles and hands back as many."""
        saved = [list(values) for values in (self.tiles, self.masks)]
        self.tiles += tiles
        self.depth += 1
        self.rng.repeat(1, 4, self.statement)
        results = [self.recent(self.tiles) for _ in range(count)]
        self.depth -= 1
        self.tiles, self.masks = saved
        return results

    def loop(self):
        b, step, hop = self.b, self.pick(1, 4, 8), self.pick(const(4), const(-1), self.trips)
        tiles = [
            self.pick(self.recent(self.tiles), b.broadcast(self.number(), self.shape)) for _ in range(self.pick(1, 2))
        ]
        carried = [b.broadcast(self.index(), self.shape), self.pointers(None, False), *tiles]

        def body(counter, offsets, pointers, *tiles):
            self.scalars.append(counter)
            self.moving += [offsets, b(ops.ADD, self.lanes(self.axis()), counter)]
            bound = self.pick(self.m, b(ops.ADD, self.m, self.n), b(ops.ADD, self.lanes(0), self.m), self.far)
            self.masks.append(self.comparison(self.pick(*self.moving), bound))
            self.masks[-1] = b.broadcast(self.masks[-1], self.shape)
            known = len(self.masks) - 1
            if self.rng.random() < 0.3:
                self.masks.pop()
            results = self.nested([*tiles, b(ops.ADD, tiles[0], self.load(pointers))], len(tiles))
            del self.scalars[-1], self.moving[-2:], self.masks[known:]
            return [b(ops.ADD, offsets, self.pick(hop, counter)), b(ops.ADDPTR, pointers, hop), *results]

        stop = b(ops.MUL, self.trips, step)
        if self.rng.random() < 0.8:
            return b.loop(self.pick(0, 0, 1), stop, step, body, carried)[2:]
        return b.loop_while(
            lambda i, *rest: [b(ops.LT, i, stop), i, *rest],
            lambda i, *rest: [b(ops.ADD, i, step), *body(i, *rest)],
            [const(0), *carried],
        )[3:]

    def branch(self):
        condition = self.comparison(self.recent(self.scalars), self.trips)
        return self.b.branch(condition, lambda: self.nested([], 1), lambda: self.nested([], 1))

    def statement(self):
        roll = self.rng.random()
        if roll < 0.1:
            self.store(self.recent(self.tiles))
        elif roll > 0.8 and self.shape == self.shape[:1] * 2:
            self.tiles.append(self.ragged_dot())
        elif roll < 0.24 and self.depth < 2:
            made = self.pick(self.loop, self.loop, self.branch)()
            self.tiles += made
        else:
            make = self.pick(*[self.arithmetic] * 5, *[self.load] * 3, *[self.across_lanes] * 2, self.rearranged)
            self.tiles.append(make())


class SlicedCase(Case):
    """Extents that are no power of two, and parts that are cut out of tiles and put back, at times past their edges."""

    shapes = ((3,), (24,), (96,), (70,), (1, 20), (3, 5), (6, 6), (5, 24), (12, 12), (17, 3), (2, 3, 10))

    def offsets(self, sizes):
        return [
            self.pick(const(0), const(extent - size), const(self.pick(1, -1)), self.recent(self.scalars))
            if size < extent or self.rng.random() < 0.1
            else const(0)
            for size, extent in zip(sizes, self.shape)
        ]

    def rearranged(self):
        b, whole = self.b, self.recent(self.tiles)
        if self.shape == self.shape[:1] * 2 and self.rng.random() < 0.3:
            return super().rearranged()
        for _ in range(self.pick(1, 1, 2)):
            sizes = tuple(self.pick(extent, extent, 1, (extent + 1) // 2) for extent in self.shape)
            strides = [tuple(self.pick(1, 1, 1, 1, 2, last) for _ in sizes) for last in (-1, 1)]
            part = b(ops.SLICE, self.recent(self.tiles), *self.offsets(sizes), shape=sizes, strides=strides[0])
            part = self.pick(part, b(ops.ADD, part, part))
            whole = b(ops.INSERT, whole, part, *self.offsets(sizes), strides=strides[1])
        return whole

    def statement(self):
        self.tiles.append(self.rearranged()) if self.rng.random() < 0.2 else super().statement()
