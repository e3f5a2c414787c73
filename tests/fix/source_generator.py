"""Random Triton source that is full of boundary operations: some redundant, and many that only look so."""

from shrinking import Choices

BLOCK, SLOTS = 8, 6
HEADER = """\
import triton
import triton.language as tl


@triton.jit
def keep(x, m):
    return tl.where(m, x, 0.0)


@triton.jit
def square(x):
    return x * x


@triton.jit(do_not_specialize=["n", "k"])
def kernel(a, b, out, n, k, s, FLAG: tl.constexpr, B: tl.constexpr):
    i = tl.arange(0, B)
    at = i[:, None] * B + i[None, :]
    m = i < n
"""
LAUNCH = """

def launch(*args):
    kernel[(1,)](*args)
"""
FILLS = ["0.0"] * 12 + ["0", "0", "0", "0", "1", "1.0", "1.0", "-float('inf')", "float('inf')", "0.1", "-0.0", "s"]
MASKS = ["m"] * 10 + ["i < n", "n > i", "i < k", "i <= n", "i >= n", "~m", "m & (i < k)", "m | (i < k)", "i % 2 == 0"]
UNARY = [
    *["-{}", "tl.abs({})", "tl.exp({}.to(tl.float32))", "square({})", "{}.to(tl.float32)", "{}.to(tl.float16)"],
    *["{} * 1.0", "{} - 0.0", "{} + 0.0", "{} * 1", "{} * s", "{} - s", "{} * 0.1", "{} * -2.0", "{} + 1.0", "{} / 3"],
    *["tl.maximum({}, 0.0)", "tl.minimum({}, 1.0)", "tl.clamp({}.to(tl.float32), 0.0, 1.0)", "tl.cumsum({}, 0)"],
    *["tl.clamp({}, -1.0, 100.1)", "tl.minimum({}, 100.1)", "tl.maximum({}, -0.3)", "{} * 0.5"],
    *["{} * 100", "{} - 1", "{} - 0", "{} > 2", "{}.to(tl.int8)", "{}.to(tl.uint8)", "{}.to(tl.float64)"],
]
BINARY = ["{} + {}", "{} + {}", "{} * {}", "{} - {}", "{} / {}", "tl.maximum({}, {})", "tl.minimum({}, {})"]


class Generator:
    """`x`, `y` and `z` have one axis, and `u` and `v` have two."""

    def __init__(self, seed, choices=None):
        self.seed, self.random = seed, choices or Choices(seed)
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.lines, self.in_loop, self.stores = [], False, 0
        self.text = self.source()

    def __repr__(self):
        return self.text

    def mask(self, rank):
        if self.lines[4:] and self.chance(0.08):
            return f"({self.variable(rank)} {self.pick(['<', '<=', '>', '>=', '!='])} 0.0)"
        one, other = (f"({self.pick(MASKS)})" for _ in range(2))
        both = f"({one}[:, None] & {other}[None, :])"
        return one if rank == 1 else self.pick([f"{one}[:, None]", f"{one}[None, :]", one, both, both])

    def variable(self, rank):
        return self.pick("xyz" if rank == 1 else "uv")

    def load(self, rank):
        address = f"{self.pick('ab')} + {'i' if rank == 1 else 'at'}"
        loaded = f"tl.load({address}, mask={self.mask(rank)}, other={self.pick(FILLS)})"
        return loaded + self.pick([""] * 5 + [".to(tl.float32)"] * 4 + [".to(tl.int32)"])

    def boundary(self, rank, x):
        mask, fill = self.mask(rank), self.pick(FILLS)
        forms = [f"tl.where({mask}, {x}, {fill})"] * 7 + [f"tl.where(~{mask}, {fill}, {x})", f"keep({x}, {mask})"]
        forms += [f"({x}) * {mask}", f"({x}) * {mask}.to(tl.float32)", f"({x}) + tl.where({mask}, 0.0, {fill})"]
        forms += [f"({x}) * {self.variable(rank)} * {mask}", f"({x}) * {mask}.to({self.variable(rank)}.dtype)"]
        return self.pick([*forms, f"tl.where({mask}, {x}, {self.variable(rank)})"])

    def refilled(self, rank):
        """A `where` that repeats its load's mask and fill, so that only a change of type can make it needed."""
        mask, fill, address = self.mask(rank), self.pick(["0.0", "0.0", "0", "1.0"]), "i" if rank == 1 else "at"
        return f"tl.where({mask}, tl.load(a + {address}, {mask}, {fill}), {fill})"

    def expression(self, rank, depth=2):
        if depth == 0 or self.chance(0.2):
            return self.variable(rank) if self.chance(0.7) else self.load(rank)
        x, roll = f"({self.expression(rank, depth - 1)})", self.random.random()
        if roll < 0.45:
            return self.boundary(rank, x if self.chance(0.2) else x[1:-1])
        if roll < 0.68:
            return self.pick(UNARY).format(x)
        if roll < 0.85:
            return self.pick(BINARY).format(x, f"({self.expression(rank, depth - 1)})")
        if roll < 0.88:
            return f"({x} if FLAG else {self.variable(rank)})"
        other = self.expression(3 - rank, depth - 1)
        if rank == 1:
            return f"tl.{self.pick(['sum', 'max'])}({other}, axis={self.pick([0, 1, -1])})"
        return self.pick([f"tl.trans({x})", f"{x} + ({other})[:, None]", f"{x} * ({other})[None, :]"])

    def store(self, indent):
        rank, slot = self.pick([1, 1, 2]), self.stores % SLOTS
        self.stores += 1
        mask = f", mask={self.mask(rank)}" * self.chance(0.6)
        address = f"out + {slot} * B * B + {'i' if rank == 1 else 'at'}"
        value = self.refilled(rank) if self.chance(0.3) else self.boundary(rank, self.expression(rank, 1))
        # A product in the value's own type rounds or wraps, and so shows a change of type too.
        value = f"({value})" + self.pick(["", "", " * 0.33", " * 33", ".to(tl.float32)"])
        self.lines.append(f"{indent}tl.store({address}, {value}{mask})")

    def statement(self, indent, depth):
        roll, rank = self.random.random(), self.pick([1, 1, 2])
        name = self.variable(rank)
        if roll < 0.15 and depth:
            self.block(indent, f"if {self.pick(['FLAG', 'not FLAG'])}:", depth)
            if self.chance(0.5):
                self.block(indent, "else:", depth)
        elif roll < 0.27 and depth and not self.in_loop:
            self.lines += [f"{indent}{each} = {each}.to(tl.float32)" for each in "xyzuv"]
            self.in_loop = True
            header = self.pick(["for t in range(k):", "for t in tl.static_range(2):", "if s > 0:"])
            self.block(indent, header, depth)
            if header.startswith("for") and self.chance(0.5):
                self.lines.insert(self.random.choice([len(self.lines), self.opened]), f"{indent}    m = i < n - t")
            self.in_loop = False
        elif roll < 0.32:
            self.lines.append(f"{indent}m = {self.pick(MASKS)}")
        elif roll < 0.45:
            self.store(indent)
        elif self.in_loop:
            self.lines.append(f"{indent}{name} {self.pick(['=', '+='])} ({self.expression(rank)}).to(tl.float32)")
        else:
            value = self.boundary(rank, name) if self.chance(0.4) else self.expression(rank)
            self.lines.append(f"{indent}{name} = {value}")

    def block(self, indent, header, depth):
        self.lines.append(indent + header)
        opened = len(self.lines)
        self.statement(indent + "    ", depth - 1)
        self.random.repeat(0, 2, lambda: self.statement(indent + "    ", depth - 1))
        self.opened = opened

    def source(self):
        for name in "xyzuv":
            self.lines.append(f"    {name} = {self.load(1 if name in 'xyz' else 2)}")
        self.random.repeat(2, 6, lambda: self.statement("    ", 2))
        self.random.repeat(3, 3, lambda: self.store("    "))
        return HEADER + "\n".join(self.lines) + "\n" + LAUNCH
