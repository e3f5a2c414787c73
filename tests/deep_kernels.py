"""IR text of any length or depth. Each takes `x, out, n`, and comes with what it leaves in `out`."""

import numpy as np

X = np.arange(64, dtype=np.float32) % 5
N = 6
_START = """bevel-ir 1
kernel "deep" do (%x: *f32, %out: *f32, %n: i32) {
%i = iota : i32[8]
%m0 = lt %i, %n : i1[8]
%p0 = addptr %x, %i : *f32[8]
%q = addptr %out, %i : *f32[8]
%y0 = load %p0 mask[%m0] : f32[8]
%zero = div %n, 1000 : i32
"""
_FIRST = np.where(np.arange(8) < N, X[:8], 0)


def _kernel(lines, result):
    return _START + "\n".join(lines) + f"\nstore %q, {result} <shape=[8]>\n}}\n"


def sums(count):
    lines = [f"%y{k + 1} = add %y{k}, f32(1.0) : f32[8]" for k in range(count)]
    lines += [f'%s = reduce %y{count} <axis=0, combine="add"> : f32']
    return _kernel(lines, "%s"), np.full(8, _FIRST.sum() + 8 * count)


def masks(count):
    step = "%c{0} = ne %i, {2} : i1[8]\n%m{1} = and %m{0}, %c{0} : i1[8]"
    lines = [step.format(k, k + 1, 2 - k) for k in range(count // 2)]
    lines += [f"%y = load %p0 mask[%m{count // 2}] : f32[8]"]
    return _kernel(lines, "%y"), np.where(np.arange(8) > 2, _FIRST, 0)


def edges(count):
    step = "%n{0} = add %n, {2} : i32\n%c{0} = lt %i, %n{0} : i1[8]\n%m{1} = and %m{0}, %c{0} : i1[8]"
    lines = [step.format(k, k + 1, k - 2) for k in range(count // 3)]
    lines += [f"%y = load %p0 mask[%m{count // 3}] : f32[8]"]
    return _kernel(lines, "%y"), np.where(np.arange(8) < N - 2, _FIRST, 0)


def pointers(count):
    lines = [f"%p{k + 1} = addptr %p{k}, %zero : *f32[8]" for k in range(count)]
    return _kernel([*lines, f"%y = load %p{count} mask[%m0] : f32[8]"], "%y"), _FIRST


def steps(count):
    """A pointer that is used at each step."""
    step = "%p{1} = addptr %p{0}, %zero : *f32[8]\n%v{0} = load %p{1} : f32[8]\n%y{1} = add %y{0}, %v{0} : f32[8]"
    lines = [step.format(k, k + 1) for k in range(count // 3)]
    return _kernel(lines, f"%y{count // 3}"), _FIRST + count // 3 * X[:8]


def bounds(count):
    """A scalar chain that decides a mask."""
    lines = [
        "%n0 = sub %n, 1 : i32",
        *(f"%n{k + 1} = {('add', 'max')[k % 2]} %n{k}, %zero : i32" for k in range(count)),
    ]
    lines += [f"%m = lt %i, %n{count} : i1[8]", "%y = load %p0 mask[%m] : f32[8]"]
    return _kernel(lines, "%y"), np.where(np.arange(8) < N - 1, _FIRST, 0)


def loops(depth):
    opening = "%r{0} = for %zero, %one, 1, %y{0} : f32[8] do (%t{0}: i32, %y{1}: f32[8]) {{"
    lines = ["%one = add %zero, 1 : i32", *(opening.format(k, k + 1) for k in range(depth))]
    lines += [f"%r{depth} = add %y{depth}, %y{depth} : f32[8]", *(f"yield %r{k} }}" for k in range(depth, 0, -1))]
    return _kernel(lines, "%r0"), 2 * _FIRST


def branches(depth):
    lines = [f"%c{k} = lt {-k}, %n : i1\n%r{k} = if %c{k} : f32[8] do {{" for k in range(depth)]
    lines += [
        f"%r{depth} = add %y0, %y0 : f32[8]",
        *(f"yield %r{k} }} do {{ yield %y0 }}" for k in range(depth, 0, -1)),
    ]
    return _kernel(lines, "%r0"), 2 * _FIRST


CHAINS, NESTS = (sums, masks, edges, pointers, steps, bounds), (loops, branches)
