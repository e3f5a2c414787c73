"""Triton-Ascend's dialect, against PyTorch and NumPy."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import bevel
from bevel.frontends.triton.ascend import buffers as bl
from bevel.frontends.triton.ascend import dialect, extension, libdevice, tiles, windows
from bevel.frontends.triton.ascend_mode import MODE
from bevel.frontends.triton.reader import read_ttir
from bevel.ir.printer import to_text

on_the_cpu_and_an_a2 = pytest.mark.parametrize("target", ["cpu", "ascend-a2"], indirect=True)
on_the_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def on_an_npu(monkeypatch):
    monkeypatch.setattr(MODE, "uses_npu", True)
    with dialect.turn_on():
        yield


def numbers(*shape, dtype=torch.float32):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def places(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)


def test_extents_of_any_size(target):
    @triton.jit
    def kernel(a, b, out, best, n):
        x = tl.load(a + places(5, 24), tl.arange(0, 24) < n)
        y = tl.dot(x, tl.load(b + places(24, 7)), input_precision="hf32")
        tl.store(out + places(5, 7), tl.cumsum(y, 1) - tl.max(y, 0) + tl.sum(y))
        tl.store(best + tl.arange(0, 5), tl.argmax(y, 1))

    a, b = numbers(5, 24, dtype=torch.float16), numbers(24, 7, dtype=torch.float16)
    out, best, y = torch.zeros(5, 7), torch.zeros(5, dtype=torch.int32), a[:, :19].float() @ b[:19].float()
    kernel[(1,)](a, b, out, best, 19)
    assert torch.equal(out, y.cumsum(1) - y.amax(0) + y.sum()) and torch.equal(best, y.argmax(1).int())


@triton.jit
def move_part(x, out, steps, FROM: tl.constexpr, TO: tl.constexpr, SIZES: tl.constexpr, STRIDES: tl.constexpr):
    tile = tl.load(x + places(6, 20))
    moved = tile
    for k in range(steps):
        part = tiles.extract_slice(moved, (FROM[0], FROM[1] + k), SIZES, STRIDES)
        moved = moved.insert_slice(part + tl.get_element(tile, (k, 3)), (TO[0] + k, TO[1]), SIZES, STRIDES)
        moved = moved.insert_slice(part, (0, 0), SIZES, (1, 1))
    tl.store(out + places(6, 20), moved - tile)


def moved_by_numpy(x, steps, source, to, sizes, strides):
    moved = x.copy()
    for k in range(steps):
        cut = [
            [first + at * step for at in range(n)] for first, n, step in zip((source[0], source[1] + k), sizes, strides)
        ]
        part = moved[np.ix_(*([at if 0 <= at < n else n - 1 for at in axis] for axis, n in zip(cut, x.shape)))]
        for (i, j), value in np.ndenumerate(part + x[k, 3]):
            row, column = to[0] + k + i * strides[0], to[1] + j * strides[1]
            if 0 <= row < 6 and 0 <= column < 20:
                moved[row, column] = value
        moved[: sizes[0], : sizes[1]] = part
    return moved - x


@pytest.mark.parametrize(
    ("source", "to", "sizes", "strides", "dtype"),
    [
        ((1, 3), (2, 8), (1, 9), (1, 1), torch.float32),
        ((4, 0), (3, -2), (2, 8), (2, 1), torch.float16),
        ((-1, 8), (0, 3), (6, 9), (1, 2), torch.int32),
    ],
)
def test_slices_and_inserts_in_or_past_a_tile(target, source, to, sizes, strides, dtype):
    x = numbers(6, 20, dtype=dtype)
    move_part[(1,)](x, out := torch.zeros_like(x), 3, source, to, sizes, strides)
    assert np.array_equal(out.numpy(), moved_by_numpy(x.numpy(), 3, source, to, sizes, strides))


def test_an_insert_leaves_the_rest_of_its_tile(target):
    @triton.jit
    def kernel(x, out):
        part = tl.load(x + places(8, 9))
        tl.store(out + places(8, 32), tl.insert_slice(tl.load(x + places(8, 32)), part + 1, (0, 0), (8, 9), (1, 1)))

    kernel[(1,)](x := numbers(8, 32), out := torch.zeros(8, 32))
    assert torch.equal(out, torch.cat([x.view(-1)[:72].view(8, 9) + 1, x[:, 9:]], 1))


@on_the_cpu
@pytest.mark.parametrize(("source", "to", "blamed"), [(9, 0, None), (11, 0, "extract_slice"), (0, 12, "insert_slice")])
def test_check_reports_a_part_that_reaches_outside_its_tile(target, source, to, blamed):
    with bevel.checking(raises=False) as checker:
        move_part[(1,)](x := numbers(6, 20), torch.zeros_like(x), 3, (0, source), (0, to), (1, 9), (1, 1))
    assert [(finding.kind, blamed in str(finding)) for finding in checker.findings] == [
        ("undefined-lane", True)
    ] * bool(blamed)


@on_the_cpu_and_an_a2
@pytest.mark.parametrize(("dtype", "descending"), [(torch.float32, False), (torch.uint8, True)])
def test_sorts_and_flips_of_any_length(target, dtype, descending):
    @triton.jit
    def kernel(x, out, DESCENDING: tl.constexpr):
        tl.store(out + places(3, 21), tl.flip(tiles.sort(tl.load(x + places(3, 21)), descending=DESCENDING), 0))

    x = numbers(3, 21, dtype=torch.int32).to(dtype)
    x[1, 4] = torch.nan if dtype.is_floating_point else 0
    kernel[(1,)](x, out := torch.zeros_like(x), descending)
    torch.testing.assert_close(out, x.sort(descending=descending).values.flip(0), equal_nan=True)


@on_the_cpu_and_an_a2
def test_casts_saturate_when_asked(target):
    @triton.jit
    def kernel(whole, real, out):
        i = tl.arange(0, 5)
        tl.store(out + i, tl.load(whole + i).to(tl.int8, overflow_mode="saturate"))
        tl.store(out + 5 + i, tl.cast(tl.load(whole + i), tl.uint8, overflow_mode="saturate"))
        tl.store(out + 10 + i, tl.load(whole + i).to(tl.int8, overflow_mode="trunc"))
        tl.store(out + 15 + i, tl.load(real + i).to(tl.int32, overflow_mode="saturate"))

    whole, out = torch.tensor([-300, -128, 5, 200, 300], dtype=torch.int32), torch.zeros(4, 5, dtype=torch.int32)
    kernel[(1,)](whole, torch.tensor([-1e20, -2.5, 0, 3e9, torch.inf]), out)
    assert out[:3].tolist() == [whole.clamp(-128, 127).tolist(), whole.clamp(0, 255).tolist(), whole.char().tolist()]
    assert out[3].tolist() == [-(2**31), -2, 0, 2**31 - 1, 2**31 - 1]


@on_the_cpu
@pytest.mark.parametrize("uses_npu", [True, False])
def test_where_its_types_differ(target, uses_npu):
    @triton.jit
    def kernel(flags, small, out):
        i = tl.arange(0, 3)
        flag, x = tl.load(flags + i), tl.load(small + i)
        tl.store(out + i, (flag[None, :] + flag[None, :]).reshape(3), mask=~flag | flag)
        tl.store(out + 3 + i, (x and flag).to(tl.int32) + tl.load(small + i, ~flag, 0))
        tl.store(out + 6, tl.sum(x))

    MODE.uses_npu, out = uses_npu, torch.zeros(7, dtype=torch.int32)
    with pytest.warns(match="deprecated for non-scalar"):
        kernel[(1,)](torch.tensor([True, False, True]), torch.tensor([100, 100, 0], dtype=torch.int8), out)
    assert out.tolist() == [2, 0, 2, 1, 100, 0, -56 if uses_npu else 200]


@on_the_cpu
def test_a_script_for_a_gpu_keeps_tritons_arithmetic(target):
    @triton.jit
    def kernel(flags, out):
        i = tl.arange(0, 2)
        flag = tl.load(flags + i)
        tl.store(out + i, flag * 100 + flag * 100 + flag * 1024)
        tl.store(out + 2 + i, ~(flag * flag))
        tl.store(out + 4 + i, libdevice.signbit(-i.to(tl.float32) + 0.5) * 300 + libdevice.ilogb(i + 7.0) // 2)

    MODE.uses_npu = False
    kernel[(1,)](torch.tensor([True, False]), out := torch.zeros(6, dtype=torch.int32))
    assert out.tolist() == [1224, 0, 0, 1, 1, 301]


@on_the_cpu
def test_float8_padding_and_the_types_of_libdevice(target):
    @triton.jit
    def kernel(x, flags, out):
        i = tl.arange(0, 3)
        y = tl.load(x + i, i < 2).to(tl.float32)
        window = tl.make_block_ptr(x, (1,), (1,), (0,), (3,), (0,))
        tl.store(out + i, y + tl.load(window, boundary_check=(0,), padding_option="zero").to(tl.float32))
        tl.store(out + 3 + i, tl.where(~libdevice.signbit(y), tl.load(flags + i) * 1000, -1))
        tl.static_assert(libdevice.ilogb(y.to(tl.float16)).dtype == tl.float16)

    kernel[(1,)](torch.tensor([-2, 3, 4]).to(torch.float8_e4m3fn), torch.ones(3).bool(), out := torch.zeros(6))
    assert out.tolist() == [-4, 3, 0, -1, 1000, 1000]


@on_the_cpu_and_an_a2
def test_math_on_narrow_floats(target):
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 6)
        y = tl.load(x + i)
        tl.static_assert(tl.log(y).dtype == tl.float16 and libdevice.pow(y, y).dtype == tl.float16)
        tl.store(out + i, tl.math.tanh(tl.exp(y)) + libdevice.relu(y) * libdevice.isfinited(y))
        tl.store(out + 6 + i, libdevice.nextafter(y, -y + 1))
        tl.store(out + 12, tl.max(libdevice.reciprocal(y) * y, propagate_nan=True))

    x, out = torch.tensor([-2, -0.0, 0.25, 0.5, 1, 3]).half(), torch.zeros(13).half()
    kernel[(1,)](x, out)
    torch.testing.assert_close(out[:6], x.exp().tanh() + x.relu())
    assert torch.equal(out[6:12], x.nextafter(1 - x)) and out[12].isnan()


@on_the_cpu_and_an_a2
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_atomics_on_narrow_types(target, dtype):
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 5)
        y = tl.load(x + tl.program_id(0) * 5 + i)
        tl.atomic_max(out + i, y)
        tl.atomic_add(out + 5 + i, y, i < 4)

    x, out = numbers(3, 5, dtype=dtype), torch.zeros(2, 5, dtype=dtype)
    kernel[(3,)](x, out)
    assert out.tolist() == [x.amax(0).clamp(0).tolist(), [*x.sum(0)[:4].tolist(), 0]]


@on_the_cpu_and_an_a2
def test_block_pointers_on_any_release(target):
    @triton.jit
    def doubled(pointer):
        return 2 * tl.load(pointer, boundary_check=(0, 1), padding_option="zero")

    @triton.jit
    def kernel(x, out, rows):
        source = tl.make_block_ptr(x, (rows, 5), (5, 1), (-1, 0), (3, 6), (1, 0))
        total = tl.zeros((3, 6), tl.float32)
        for _ in tl.parallel(0, 3, bind_sub_block=True):
            total += doubled(source)
            source = tl.advance(source, (3, 0))
        to = tl.make_block_ptr(out, (3, 5), (1, 3), (0, 0), (3, 6), (0, 1))
        tl.store(to, total.to(to.dtype.element_ty), boundary_check=(1,))

    x, out = numbers(7, 5), torch.zeros(5, 3)
    kernel[(1,)](x, out, 7)
    assert torch.equal(out.T, 2 * torch.nn.functional.pad(x, (0, 0, 1, 1)).view(3, 3, 5).sum(0))


@on_the_cpu_and_an_a2
def test_gathers_and_scatters_keep_to_their_bounds(target):
    @triton.jit
    def kernel(x, indices, gathered, scattered, selected, put):
        index, rows = tl.load(indices + places(3, 5)), tl.load(indices + 5 * tl.arange(0, 3))
        tile = windows.gather_out_to_ub(x, index, 4, 0, (6, 1), (3, 5), (0, 1), other=-1)
        tl.store(gathered + places(3, 5), tile)
        windows.scatter_ub_to_out(scattered, tile, index, 4, 0, (6, 1), (3, 5), (0, 1))
        chosen = windows.index_select_simd(x, 0, rows, (4, 6), (-1, 2), (-1, 4))
        tl.store(selected + places(3, 4), chosen)
        windows.index_put(put, rows, chosen, 0, 3, (3, 5), (0, 2), (6, 1))

    x, index = numbers(4, 6), torch.tensor([[3, 0, 1, 9, 2], [0, 1, 2, 3, 0], [2, 2, 7, 0, 1]])
    gathered, selected, (scattered, put) = torch.zeros(3, 5), torch.zeros(3, 4), torch.zeros(2, 4, 6)
    kernel[(1,)](x, index, gathered, scattered, selected, put)
    is_valid, touched = (index < 4) & (torch.arange(5) < 4), torch.zeros(4, 6)
    assert torch.equal(gathered, x[:, 1:].gather(0, index % 4).where(is_valid, -1))
    touched[index[is_valid], is_valid.nonzero()[:, 1] + 1] = 1
    assert torch.equal(scattered, x * touched) and torch.equal(selected, x[index[:, 0], 2:])
    assert torch.equal(put[::2, 2:5], x[::2, 2:5]) and put.abs().sum() == x[::2, 2:5].abs().sum()


@on_the_cpu_and_an_a2
def test_a_buffer_keeps_what_a_loop_wrote_through_its_views(target):
    @triton.jit
    def kernel(x, out, rows):
        whole = bl.to_buffer(tl.zeros((4, 16), tl.float32))
        for row in range(rows):
            with extension.scope(core_mode="vector"):
                extension.copy(
                    bl.to_buffer(tl.load(x + row * 8 + places(1, 8))), whole.subview((row, 8), (1, 8), (1, 1))
                )
        tl.store(out + places(4, 16), bl.to_tensor(whole))

    x, out = numbers(3, 8), torch.ones(4, 16)
    kernel[(1,)](x, out, 3)
    assert torch.equal(out, torch.nn.functional.pad(x, (8, 0, 0, 1)))


@on_the_cpu_and_an_a2
def test_each_vector_core_does_its_half_after_one_product(target):
    @triton.jit
    def kernel(a, out):
        x = tl.load(a + places(4, 4))
        tl.store(out + places(4, 4), tl.dot(x, x))
        tl.sync_block_set("cube", "vector", 1)
        tl.sync_block_wait("cube", "vector", 1)
        half = out + extension.sub_vec_id() * 8 + places(2, 4)
        tl.store(half, tl.load(half) + 1)

    kernel[(1,)](a := numbers(4, 4), out := torch.zeros(4, 4))
    assert torch.equal(out, a @ a + 1)


@triton.jit
def beyond_bevel(x, WHAT: tl.constexpr):
    tile = tl.load(x + tl.arange(0, 6))
    tl.store(x + tl.arange(0, 6), tile + 1)
    if WHAT == "may not have set":
        tl.sync_block_set("vector", "cube", 0)
        for _ in range(2):  # may not have set
            tl.sync_block_wait("vector", "cube", 0)
    if WHAT == "between programs":
        tl.sync_block_all("all", 0)  # between programs
    if WHAT == "changes a result":
        tl.compile_hint(tile, "bitwise_mask")  # changes a result
    if WHAT == "for each axis":
        tl.extract_slice(tile, (0, 0), (1, 1), (1, 1))  # for each axis


@on_the_cpu
@pytest.mark.parametrize("what", ["may not have set", "between programs", "changes a result", "for each axis"])
def test_refusals_name_their_line(target, what):
    with pytest.raises(bevel.BevelError, match=f"(?s){what}.*# {what}"):
        beyond_bevel[(1,)](x := torch.zeros(6), what)
    assert not x.any()


@on_the_cpu
def test_a_missing_function_is_named(target):
    @triton.jit
    def kernel(x):
        tl.store(x, libdevice.unheard_of(tl.load(x)))

    with pytest.raises(bevel.BevelError, match=r"(?s)no function `unheard_of`.*test_ascend_dialect\.py"):
        kernel[(1,)](torch.zeros(1))


@on_the_cpu
def test_launch_options_and_autotuning(target):
    configs = [triton.Config({"BLOCK": 6, "unit_flag": flag}, multibuffer=flag) for flag in (True, False)]

    @triton.autotune(configs, key={"x": "n"}, hints={"low_dim_axes": ["x"]})
    @triton.jit
    def kernel(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    kernel[(1,)](x := torch.zeros(6), 3, enable_mixed_cv=True)
    assert x.tolist() == [3] * 6
    with pytest.raises(bevel.BevelError, match="`no_such_flag` is neither"):
        kernel[(1,)](x, 3, no_such_flag=True)


@on_the_cpu
def test_an_autotuner_with_no_configs_gets_block_sizes(target):
    @triton.autotune(configs=[], key=["rows", "columns"])
    @triton.jit
    def kernel(x, out, rows, columns, SHARE: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr):
        column = tl.arange(0, WIDTH)
        for first in range(0, SHARE, STEP):
            row = tl.program_id(0) * SHARE + first + tl.arange(0, STEP)
            tile = tl.load(x + row[:, None] * columns + column, (row[:, None] < rows) & (column < columns))
            tl.atomic_add(out + row, tl.sum(tile, 1), row < rows)

    x, out = numbers(401, 700), torch.zeros(401)
    kernel[lambda meta: (triton.cdiv(401, meta["SHARE"]),)](x, out, 401, 700)
    assert torch.equal(out, x.sum(1))
    with pytest.raises(bevel.BevelError, match="cannot choose `SHARE`"):
        kernel[(2,)](x, out, 401, 700)


@on_the_cpu
def test_a_chosen_tile_covers_a_bound_that_is_computed(target):
    @triton.autotune(configs=[], key=["rows"])
    @triton.jit
    def kernel(out, rows, columns, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1, tl.arange(0, BLOCK) < rows * columns)

    kernel[(1,)](out := torch.zeros(40), 5, 7)
    assert out.tolist() == [1] * 35 + [0] * 5


@triton.jit
def every_kind_of_op(x, out, n, ODD: tl.constexpr):
    tl.arange(0, ODD)
    i = tl.arange(1, 5)
    y = tl.load(x + i, i < n, -1.5, cache_modifier=".cg", volatile=True, eviction_policy="evict_last")
    if n == 7:
        return
    for _ in tl.range(0, n, 2, num_stages=2):
        y += tl.sum(y) + tl.cumsum(y, 0, reverse=True)
    while n > 0:
        n -= tl.multiple_of(tl.program_id(1), 4)
    y = tl.clamp(y, 0.0, float("inf"), tl.PropagateNan.ALL) if n >= 2 else libdevice.tanh(y)
    tl.store(out + i, y.to(tl.float16, "rtz"), (y != 0) & (i.to(tl.uint32) < 3), cache_modifier=".wt")
    tl.atomic_add(out + i, y, sem="relaxed", scope="sys")
    tl.atomic_cas(x, 0.0, 1.0, sem="acquire")
    tl.device_print("a", tl.dot(y[:, None], tl.trans(y[:, None]), input_precision="tf32x3"), hex=True)
    tl.device_assert(n > 0, "no")
    tl.debug_barrier()
    window = tl.make_tensor_descriptor(x, [n, 16], [16, 1], [4, 16], padding_option="nan")
    window.atomic_add([0, n], window.load([n, 0]))
    window.store([n, 1], tl.full((4, 16), 2, tl.float32))
    tl.store(out + i, tl.inline_asm_elementwise("a", "=r,r", [tl.gather(y, i, 0)], tl.float32, True, 1))


def test_the_generic_form_reads_as_tritons_own():
    def read(extent):
        source = triton.compiler.ASTSource(
            every_kind_of_op,
            {"x": "*fp32", "out": "*fp32", "n": "i32", "ODD": "constexpr"},
            {"ODD": extent},
            {(1,): [["tt.divisibility", 16]]},
        )
        text = triton.compile(source, options={"debug": True}).metadata.bevel_ttir
        return '"tt.func"' in text, re.sub(r"%[\w.]+", "%", to_text(read_ttir(text))).replace(f"[{extent}]", "[]", 2)

    (is_generic, generic), (own_is_generic, own) = read(3), read(2)
    assert is_generic and not own_is_generic and generic == own
