"""What `check` finds, and what it lets pass. A kernel's `# fault:` marks say what is expected at which line."""

import inspect
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import bevel
import bevel.language as T
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import Kernel, const
from bevel.ir.types import F32, I32, Type, pointer_to
from bevel.tools.check.instrument import instrument


def marks(function):
    lines, first = inspect.getsourcelines(getattr(function, "fn", function))
    return {(kind, first + k) for k, line in enumerate(lines) for kind in re.findall(r"fault: ([\w-]+)", line)}


def found(launch, **options):
    with bevel.checking(raises=False, **options) as checker:
        launch()
    assert checker.launches
    return checker.findings


def verdict(kernel, grid, *args, **options):
    return {(x.kind, x.location.line) for x in found(lambda: kernel[grid](*args), **options)}


@triton.jit
def copy_run(x, out, first, n, B: tl.constexpr):
    i = tl.arange(0, B)
    tl.store(out + i, tl.load(x + first + i, mask=i < n, other=-1))  # fault: out-of-bounds


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[5:20],
        lambda base: base.view(8, 8)[1:4, 2:7],
        lambda base: base.view(8, 8).T[::2],
        lambda base: base.view(4, 4, 4)[:, 1:3, ::3],
        lambda base: base[3:4].expand(5),
        lambda base: base[8:].unfold(0, 4, 2),
        lambda base: base[9:9],
    ],
)
def test_exactly_the_elements_of_a_view_are_inside_and_the_rest_are_not_touched(view):
    x, out = view(torch.arange(64)), torch.zeros(128, dtype=torch.int64)
    (finding,) = found(lambda: copy_run[(1,)](x, out, -32, 128, 128))
    assert set(out.tolist()) - {-1} == set(x.flatten().tolist())
    assert (finding.kind, finding.count) == ("out-of-bounds", int((out == -1).sum()))


def test_reaching_past_a_view_on_purpose():
    @triton.jit
    def on_purpose(x, table, out):
        i = tl.arange(0, 8)
        past = tl.load(
            x + i,
        )  # bevel: ignore[race, out-of-bounds]
        tl.store(out + i, past + tl.load(tl.load(table).to(x.dtype) + i))

    base, out = torch.arange(8), torch.zeros(8, dtype=torch.int64)
    assert verdict(on_purpose, (1,), base[:1], torch.tensor([base.data_ptr()]), out) == set()
    assert torch.equal(out, 2 * base)
    assert verdict(copy_run, (1,), base[2:3], out, -2, 8, 8, bounds="storage") == set()
    assert verdict(copy_run, (1,), base[2:3], out, -1, 8, 8, bounds="storage") == marks(copy_run)


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def undefined_lanes(x, ids, out, n):
    i = tl.arange(0, 16)
    v, k = tl.load(x + i, mask=i < n), tl.load(ids + i, mask=i < n)
    tl.store(out + i, tl.where(i < n, v, 0) + tl.cumsum(v) * 0, mask=i < n)
    tl.store(out + i, tl.load(x + k, mask=(k >= 0) & (i < n), other=0))
    tl.store(out + i, tl.cumsum(v, reverse=True), mask=i < n)  # fault: undefined-lane
    tl.store(out + i, v * (i < n))  # fault: undefined-lane
    tl.store(out, tl.reduce(v, 0, _add))  # fault: undefined-lane
    tl.load(x + k)  # fault: undefined-lane
    tl.store(out + i, 1.0, mask=k > 0)  # fault: undefined-lane
    if tl.max(k) > 99:  # fault: undefined-lane
        tl.atomic_add(out, 1.0)
    rows = tl.load(x + i[:, None] + 0 * i[None, :], mask=i[:, None] < n)
    product = tl.dot(rows, tl.full((16, 16), 1, tl.float32))
    tl.store(out + i, tl.sum(product, 1), mask=i < n)
    tl.store(out + i, tl.sum(tl.dot(rows.T, product), 1), mask=i < n)  # fault: undefined-lane
    carried = tl.zeros((16,), tl.float32)
    for _ in range(n):
        tl.atomic_add(out + i, carried)  # fault: undefined-lane
        carried = v


def test_undefined_lanes_are_followed_lane_by_lane(engine):
    args = torch.ones(16), torch.zeros(16, dtype=torch.int32), torch.zeros(16)
    assert verdict(undefined_lanes, (1,), *args, 11) == marks(undefined_lanes)
    assert verdict(undefined_lanes, (1,), *args, 16) == set()


@triton.jit
def offsets(x, out, big):
    i = tl.arange(0, 4)
    tl.store(out + i, tl.load(x + (i + 5) * big * big))  # fault: offset-overflow
    tl.store(out + i, tl.load(x + (i * big.to(tl.int64) * big).to(tl.int32)))  # fault: offset-overflow
    tl.store(out + i, tl.load(x + i * big * big, mask=i == 0, other=0))
    tl.store(out + i, tl.load(x + ((i + 7) * big * 40503 >> 7 & 3)) + i * big * big)
    tl.store(out + i, tl.load(x + (tl.rand(big, i) * 4).to(tl.int32)))


def test_only_wraps_that_reach_a_live_address_count(engine):
    assert verdict(offsets, (1,), torch.ones(4), torch.ones(4), 1 << 16) == marks(offsets)


@triton.jit
def races(x, y, z, w, alias, out):
    p, i = tl.program_id(0), tl.arange(0, 8)
    tl.store(x + i, i)
    tl.store(out + p * 8 + i, tl.load(x + i))
    tl.store(y + p * 8 + i // 2, i // 2)
    tl.debug_barrier()
    tl.store(y + p * 8 + i // 2, i)  # fault: race
    tl.store(z, p)  # fault: race
    if p == 0:
        tl.store(z + 1, 0)
    tl.atomic_add(z + 1, 1)  # fault: race
    tl.atomic_add(z + 2, 1)
    tl.store(w + p, tl.load(alias + p) + 1)  # fault: race


def test_races(engine):
    x, y, z, w, out = torch.zeros(5, 32, dtype=torch.int32)
    w += torch.arange(32, dtype=torch.int32)
    assert verdict(races, (3,), x, y, z, w, w[1:], out) == marks(races)
    assert verdict(races, (1,), x, y, z, w, w[1:], out) == {min(marks(races))}


@triton.jit
def locked(lock, total, stray, PLAIN_UNLOCK: tl.constexpr):
    i = tl.arange(0, 4)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + 1)
    tl.debug_barrier()
    if PLAIN_UNLOCK:
        tl.store(lock, 0)
    else:
        tl.atomic_xchg(lock, 0)
    tl.store(stray, tl.program_id(0))  # fault: race


@pytest.mark.parametrize("plain_unlock", [False, True])
def test_a_spin_lock_orders_what_is_inside_it(plain_unlock):
    lock, total, stray = torch.zeros(3, 4, dtype=torch.int32)
    assert verdict(locked, (20,), lock, total, stray, plain_unlock) == marks(locked)
    assert total.tolist() == [20] * 4


def test_counters_and_chains_of_flags_order_programs():
    @triton.jit
    def last_one_sums(parts, counter, out):
        tl.store(parts + tl.program_id(0), tl.program_id(0) + 1)
        if tl.atomic_add(counter, 1) == 7:
            tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))
            tl.store(counter, 0)

    @triton.jit
    def backwards(values, flags, n):
        p, i = tl.program_id(0), tl.arange(0, 8)
        if p < n - 1:
            while tl.load(flags + p + 1, volatile=True) == 0:
                pass
        tl.store(values + p, 1 + tl.sum(tl.load(values + i, mask=(i > p) & (i < n), other=0)))
        tl.atomic_xchg(flags + p, 1)

    parts, counter, out, values, flags = torch.zeros(5, 8, dtype=torch.int32)
    assert verdict(last_one_sums, (8,), parts, counter, out) == set()
    assert verdict(backwards, (4,), values, flags, 4) == set()
    assert (out[0], values.tolist()[:4]) == (36, [8, 4, 2, 1])


@triton.jit
def paddings(x, out, n):
    i = tl.arange(0, 16)
    v, low = tl.load(x + i, mask=i < n, other=0.0), tl.load(x + i, mask=i < n, other=-float("inf"))
    tl.store(out, tl.sum(v) + tl.min(v) + tl.sum(tl.exp(low - tl.max(low))) + tl.argmax(low, 0))
    tl.store(out + i, v)
    tl.store(out + i, v / v + tl.cumsum(v + 1), mask=i < n)
    tl.store(out, tl.max(v))  # fault: wrong-padding
    tl.store(out, tl.argmax(v, 0))  # fault: wrong-padding
    tl.store(out + i, v / v)  # fault: wrong-padding
    sums, squares = tl.zeros((16,), tl.float32), tl.zeros((16,), tl.float32)
    for first in range(0, 16 + n, 16):
        chunk = tl.load(x + first + i, mask=first + i < 16 + n, other=0.0)
        sums, squares = sums + chunk, squares + (chunk - 1) * (chunk - 1)
    tl.store(out, tl.sum(sums))
    tl.store(out, tl.sum(squares))  # fault: wrong-padding
    wide, ones = v[None, :] + tl.zeros((16, 1), tl.float32), tl.full((16, 16), 1, tl.float32)
    tl.store(out + i, tl.sum(tl.dot(wide, ones) + tl.dot(tl.exp(wide), wide.T), 1))
    tl.store(out + i, tl.sum(tl.dot(tl.exp(wide), ones), 1))  # fault: wrong-padding


def test_padding_is_wrong_only_where_it_changes_a_result(engine):
    x, out = -torch.arange(1.0, 33), torch.zeros(16)
    assert verdict(paddings, (1,), x, out, 11) == marks(paddings)
    assert verdict(paddings, (1,), x, out, 16) == set()


def tile_faults(Keys, Out):
    Keys: T.Tensor((20,), "int32")
    Out: T.Tensor((8, 32), "int32")
    with T.Kernel(2, threads=32) as b:
        half, keys, table = (T.alloc_shared((32,), "int32") for _ in range(3))
        total, tx = T.alloc_fragment((1,), "int32"), T.get_thread_binding()
        T.copy(Keys[0], keys)
        T.copy(keys[:16], half[:16])
        T.copy(half[:16], Out[b, :16])
        T.copy(half, Out[b, :])  # fault: undefined-lane
        T.clear(table)
        for i in T.Parallel(20):
            table[keys[i]] = keys[i]
            T.atomic_add(half[keys[i]], 1)
        for i in T.Parallel(20):
            table[keys[i]] = i  # fault: race
        for i in T.Parallel(20):
            Out[2 + b, keys[i]] = i  # fault: race
        table[tx] = tx
        Out[4 + b, tx] = table[31 - tx]
        table[tx // 2] = tx  # fault: race
        T.copy(table, Out[4 + b, :])
        Out[6, 0] = b  # fault: race
        for i in T.Parallel(32):
            keys[i] += 1
        T.reduce_sum(keys, total)
        Out[7, b] = total[0]  # fault: wrong-padding


def test_the_tile_language(engine):
    findings = found(lambda: bevel.jit(tile_faults)(np.arange(20, dtype=np.int32) // 2, np.zeros((8, 32), np.int32)))
    assert {(x.kind, x.location.line) for x in findings} == marks(tile_faults)
    assert "an element of `half` that nothing had written" in findings[0].related[0].message


@triton.jit
def fill_masking_columns(out, stride, columns):
    i, j = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    tl.store(out + i * stride + j, 1.0, mask=j < columns)


@pytest.mark.parametrize(("rows", "columns", "axes"), [(3, 5, ["0"]), (4, 6, []), (3, 6, ["0"])])
def test_a_note_names_the_axis_that_lacks_a_mask(rows, columns, axes):
    out = torch.zeros(4, 16)[:rows, :5]
    (finding,) = found(lambda: fill_masking_columns[(1,)](out, 16, columns))
    assert re.findall(r"axis (\d)", " ".join(finding.notes)) == axes


@pytest.mark.parametrize("kind", [x for x in ops.COPIES if x not in (ops.COPY_IN, ops.COPY_OUT)], ids=str)
def test_a_copy_that_only_passes_make_is_refused(kind):
    def body(pointer):
        buffer, attrs = b.alloc(F32, (4,)), {"shape": (4,)} | ({"combine": "add"} if kind is ops.ATOMIC_OUT else {})
        if kind in ops.GLOBAL_COPIES:
            b.emit(kind, [buffer], attrs, regions=[b.region([Type(I32)], lambda index: [pointer])])
        else:
            b.emit(kind, [buffer, const(0, F32) if kind is ops.FILL else b.alloc(F32, (4,))], attrs)

    b = Builder()
    with pytest.raises(bevel.BevelError, match=f"cannot follow a `{kind.name}`"):
        instrument(Kernel("copies", b.region([Type(pointer_to(F32))], body)))
