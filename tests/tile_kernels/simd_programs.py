"""Random programs of `T.simd` on integers, and a model in NumPy that runs one instruction at a time, on bytes."""

import random

import numpy as np

WORDS = 1024  # in each of the two buffers


class Memory:
    def __init__(self, data, dtype):
        self.data, self.dtype = data.view(np.uint8), np.dtype(dtype)

    def __getitem__(self, at):
        return self.data[at * self.dtype.itemsize :].view(self.dtype)


def _on(mask, x):
    return np.ones(len(x), bool) if mask is None else mask[:: x.itemsize]


def _bits(flags):
    bits = np.zeros(256, bool)
    bits[:: 256 // len(flags)] = flags
    return bits


def _lanewise(function):
    return staticmethod(lambda x, y, mask=None: np.where(_on(mask, x), function(x, y), 0).astype(x.dtype))


class Model:
    vadd, vsub, vmul, vxor, vmax = map(_lanewise, (np.add, np.subtract, np.multiply, np.bitwise_xor, np.maximum))
    vadds = vadd

    def alloc_var(dtype):
        return None

    def reinterpret(x, type):
        return x.view(type.partition("x")[0])

    def pset(bits, pattern):
        at = np.arange(2048 // bits)
        return _bits({"PAT_ALL": at >= 0, "PAT_M3": at % 3 == 0, "PAT_M4": at % 4 == 0, "PAT_VL8": at < 8}[pattern])

    def update_mask(count, bits):
        return _bits(np.arange(2048 // bits) < count)

    def vcmp(x, y, mask, op):
        return _bits((x < y) & _on(mask, x))

    def vsel(x, y, mask):
        return np.where(_on(mask, x), x, y)

    def vld(run, dist):
        at = np.arange(lanes := 256 // run.itemsize)
        if dist.startswith("UNPK"):
            return run[: lanes // 2].view(f"u{run.itemsize}").astype(f"u{2 * run.itemsize}").view(run.dtype)
        return run[{"NORM": at, "BLK": at % (lanes // 8), "BRC_": at * 0, "E2B_": at // (lanes // 8)}[dist[:4]]]

    def vld2(run, dist):
        return run[: 512 // run.itemsize : 2].copy(), run[1 : 512 // run.itemsize : 2].copy()

    def vsts(run, x, mask, dist):
        if dist.startswith("ONEPT"):
            run[0] = x[0]
        else:
            on, x = (mask[::4], x.view(run.dtype)[::2]) if dist == "PK_B32" else (_on(mask, x), x)
            run[: len(x)][on] = x[on]

    def vst2(run, x, y):
        run[: 2 * len(x)] = np.stack([x, y], 1).ravel()

    def vsstb(x, run, stride, mask):
        for k, block in enumerate(x.reshape(8, -1)):
            if mask[32 * k : 32 * k + 32].any():
                run[((stride >> 16) * k + (stride & 0xFFFF)) * len(block) :][: len(block)] = block

    def vintlv(x, y):
        return tuple(np.stack([x, y], 1).reshape(2, -1))

    def vdintlv(x, y):
        return np.r_[x, y][::2].copy(), np.r_[x, y][1::2].copy()

    def vselr(x, at):
        return x[at % len(x)]

    def vdupv(x):
        return np.full_like(x, x[0])

    def vcadd(x, mask):
        return np.r_[x[_on(mask, x)].sum(dtype=np.int32), np.zeros(63)].astype(np.int64).astype(np.int32)

    def vcmax(x, mask):
        values = np.where(_on(mask, x), x, np.iinfo(x.dtype).min)
        first = (_on(mask, x) & (values == values.max())).argmax()
        return np.r_[values.max(), first, np.zeros(len(x) - 2)].astype(x.dtype)

    def vcvt(x, to, mask, sat, part):
        if to == "int32":
            return np.where(_on(mask, x), x, 0)[part::2].astype(to)
        result = np.zeros(128, to)
        result[part::2] = np.where(_on(mask, x), x.clip(-(2**15), 2**15 - 1) if sat else x, 0).astype(to)
        return result


class _Writer:
    """Registers `w0`... hold words and `h0`... halves. `a` is a buffer of words, `b` of halves, and both have views."""

    def __init__(self, seed):
        self.random, self.lines, self.made = random.Random(seed), [], 0

    def address(self, width, counters, aligned=True):
        block, pick = 256 // width, self.random.choice
        steps = [f"{x} * {pick([0, 1, 8, 8, 8, 16]) * block if aligned else pick([1, 2, block])}" for x in counters]
        first = self.random.randrange(0, 24 * block, pick([1, 8, 8]) * block if aligned else 1)
        return f"{pick('aab' if width == 32 else 'bba')}{width}[{' + '.join([*steps, str(first)])}]"

    def mask(self, width, names, counters):
        pick, own = self.random.choice, names[width]
        return pick(
            [
                *[f'S.pset({width}, "PAT_ALL")'] * 5,
                f'S.pset({pick([16, 32])}, "{pick(["PAT_ALL", "PAT_M3", "PAT_M4", "PAT_VL8"])}")',
                f"S.update_mask(n + {pick([*counters, 0])} * 9, {width})",
                f'S.vcmp({pick(own)}, {pick(own)}, None, "lt")',
            ]
        )

    def statement(self, names, counters):
        pick, width = self.random.choice, self.random.choice([16, 32, 32])
        other, lanes = 48 - width, 2048 // width
        x, y, z = pick(names[width][-3:]), pick(names[width]), pick(names[other][-3:])
        mask, at = self.mask(width, names, counters), self.address(width, counters)
        element = self.address(width, counters, aligned=False)
        stores = [
            *[f'S.vsts({at}, {x}, {mask}, "NORM_B{width}")'] * 4,
            f'S.vsts({element}, {x}, {mask}, "ONEPT_B{width}")',
            f'S.vsts({self.address(16, counters)}, {x}, {mask}, "PK_B32")',
            f"S.vst2({at}, {x}, {y})",
            f'S.vsstb({x}, {at}, {pick([1, 3]) << 16 | pick([0, 1])}, S.pset({width}, "PAT_ALL"))',
            f"total{width} = S.vadd(total{width}, {x})",
        ]
        values = [
            *[f'S.vld({at}, "{dist}")' for dist in ("NORM", "NORM", "NORM", "BLK", f"E2B_B{width}", f"UNPK_B{width}")],
            f'S.vld({element}, "BRC_B{width}")',
            f'S.vld2({at}, "DINTLV_B{width}")[{pick([0, 1])}]',
            *[f"S.{name}({x}, {y}, {mask})" for name in ("vadd", "vsub", "vmul", "vxor", "vmax", "vsel")],
            f"S.vadds({x}, {pick([*counters, 7])})",
            *[f"S.{name}({x}, {y})[{pick([0, 1])}]" for name in ("vintlv", "vdintlv")],
            f"S.vselr({x}, {y})",
            f"S.vdupv({x})",
            f"S.{pick(['vcadd', 'vcmax']) if width == 32 else 'vcmax'}({x}, {mask})",
            f'T.reinterpret({z}, "int{width}x{lanes}")',
            f'S.vcvt({z}, "int{width}", {mask}, sat={pick([True, False])}, part={pick([0, 1])})',
        ]
        if self.random.random() < 0.35:
            return pick(stores)
        self.made += 1
        names[width].append(f"x{self.made}")
        return f"x{self.made} = {pick(values)}"

    def block(self, names, counters, depth):
        names, pick = {width: list(own) for width, own in names.items()}, self.random.choice
        for _ in range(self.random.randint(2, 7 - depth)):
            if depth < 3 and self.random.random() < 0.4 / depth:
                counter, is_loop = f"i{depth}", self.random.random() < 0.85
                head = (
                    f"for {counter} in range({pick(['2', '3', '3', 'min(n, 3)'])}):"
                    if is_loop
                    else f"if n > {pick([1, 9])}:"
                )
                self.lines.append("    " * depth + head)
                self.block(names, [*counters, *[counter] * is_loop], depth + 1)
            else:
                self.lines.append("    " * depth + self.statement(names, counters))


def program(seed):
    """The source of a function. `n` is 2, and known only at run time."""
    writer = _Writer(seed)
    writer.lines += ["def program(S, T, a32, a16, b32, b16, n):"]
    for width, buffer in ((32, "a32"), (16, "b16")):
        writer.lines += [f'    first{width} = S.vld({buffer}[0], "NORM")', f"    total{width} = first{width}"]
    writer.block({width: [f"total{width}", f"first{width}"] for width in (16, 32)}, [], 1)
    for width, buffer in ((32, f"a32[{WORDS - 64}]"), (16, f"b16[{2 * WORDS - 128}]")):
        writer.lines.append(f'    S.vsts({buffer}, total{width}, None, "NORM_B{width}")')
    return "\n".join(writer.lines) + "\n"
