"""PyPTO kernels: launches, tiles and their groups, faults and refusals."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bevel.errors import BevelError
from bevel.frontends.pypto import language as pl
from bevel.frontends.pypto.tiling_keys import TilingKeyField

vf = pl.Vf
Matrix = pl.Tensor[[pl.DYNAMIC, pl.DYNAMIC], pl.DT_FP32]
ROW, Pipe = pl.TileType(shape=[1, 64], dtype=pl.DT_FP32), pl.PipeType
PAGE = Path(__file__).parents[2] / "docs" / "pypto.md"


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def fault(action, *args):
    with pytest.raises(BevelError) as caught:
        action(*args)
    return caught.value


def line_of(error):
    return Path(error.location.file).read_text().splitlines()[error.location.line - 1].strip()


def tile(kind=ROW, number=0):
    return pl.make_tile_group(type=kind, addrs=8192 * number, mutex_ids=[number]).current()


@pl.vector_function
def scale(src, dst, factor):
    every = vf.create_mask()
    vf.store_align(dst, vf.muls(vf.load_align(src, 0), factor, every), every)


def scale_rows(a: Matrix, out: Matrix, factor: pl.DT_FP32):
    sources = pl.make_tile_group(type=ROW, addrs=0, mutex_ids=[0, 1])
    results = pl.make_tile_group(type=ROW, addrs=[1024, 2048], mutex_ids=[30, 31])
    with pl.section_vector():
        for i in pl.range(pl.get_block_idx(), a.shape[0], pl.get_block_num()):
            pl.load(sources.next(), a, [i, 0])
            scale(sources.current(), results.next(), factor)
            pl.store(out, results.current(), [i, 0])


def test_the_example_in_the_docs_runs_with_the_stand_ins(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    codes = "torch_npu.npu_dtype_cast(torch.tensor([1.0, -2.0]).npu(), torch_npu.hifloat8).tolist()"
    (tmp_path / "example.py").write_text(f"{example}print({codes})\n")
    command = [sys.executable, "-m", "bevel", "run", "--target", "ascend-950", "example.py"]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env={**os.environ, "BEVEL_PERFETTO": "t"}
    )
    assert (done.returncode, done.stdout) == (0, "PASSED\n[8, 144]\n"), done.stderr
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert {x["name"] for x in events if x["ph"] == "X"} == {"DataCopyPad", "square"}


def test_libraries_that_look_for_an_npu_find_none(tmp_path):
    lines = ["import importlib.util", "print(importlib.util.find_spec('torch_npu'))"]
    lines += ["try:\n import torch_npu\nexcept ImportError as error:\n print(error)"]
    (tmp_path / "probe.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "bevel", "run", "--target", "cuda", tmp_path / "probe.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("None\nerror[unsupported-op]: `torch_npu` has no stand-in beside a real GPU"), (
        done.stderr
    )


@pytest.mark.parametrize("blocks", [1, 3, 56])
def test_mutexes_order_double_buffers_on_every_block(blocks):
    a, out = numbers(11, 64), np.zeros((11, 64), np.float32)
    pl.jit(scale_rows)[None, blocks](a, out, 0.1)
    assert_array_equal(out, a * np.float32(0.1))


def test_without_mutexes_or_flags_there_is_a_hazard():
    error = fault(pl.jit(auto_mutex=False)(scale_rows), numbers(1, 64), numbers(1, 64), 2)
    assert error.name == "hazard" and "vf.load_align" in line_of(error) and "sync_src" in str(error)


def test_a_vector_function_waits_for_a_flag_that_is_set_later():
    @pl.jit
    def kernel(a: Matrix):
        one = pl.make_tile(ROW, addr=0, size=256)
        pl.system.sync_dst(set_pipe=Pipe.MTE2, wait_pipe=Pipe.V, event_id=0)
        scale(one, one, 3)
        pl.load(one, a, [0, 0])
        pl.system.sync_src(set_pipe=Pipe.MTE2, wait_pipe=Pipe.V, event_id=0)
        pl.system.bar_all()
        pl.store(a, one, [0, 0])

    kernel(a := numbers(1, 64))
    assert_array_equal(a, 3 * numbers(1, 64))


def test_a_group_turns():
    @pl.jit
    def kernel(seen: Matrix):
        group = pl.make_tile_group(type=ROW, addrs=512, depth=3)
        for k in pl.range(3):
            group[k][0, 0] = k
        tiles = [group.current(), group.next(), group.previous(), group[1], group.current(), group.next()]
        for k, one in enumerate(tiles):
            seen[0, k] = one[0, 0]

    kernel(seen := numbers(1, 6))
    assert seen.tolist() == [[2, 0, 2, 1, 0, 1]]


def test_ragged_tiles_of_chosen_axes():
    Cube = pl.Tensor[[pl.DYNAMIC, 3, pl.STATIC], pl.DT_FP32]

    @pl.jit
    def kernel(a: Cube, out: Matrix):
        part = tile(pl.TileType([4, 16], pl.DT_FP32, valid_shape=[-1, -1]))
        for i in pl.range(2):
            for j in pl.range(2):
                pl.set_validshape(part, [pl.min(4, a.shape[0] - 4 * i), pl.min(16, a.shape[2] - 16 * j)])
                pl.load_tile(part, a, [i, 1, j], order=[0, 2])
                pl.store_tile(out, part, [i, j])

    kernel(a := numbers(7, 3, 21), out := np.zeros((7, 21), np.float32))
    assert_array_equal(out, a[:, 1])


def test_slices_of_a_tile_and_offsets_into_it():
    @pl.vector_function
    def swap_rows(rows):
        first, second = vf.load_align(rows, [0, 0]), vf.load_align(rows + 64)
        vf.mem_bar(mode=pl.MemBarMode.VLD_VST)
        vf.store_align(rows, first, vf.update_mask(8), [1, 0])
        vf.store_align(rows, second, vf.update_mask(8))

    @pl.jit
    def kernel(a: Matrix, out: Matrix):
        whole = tile(pl.TileType([4, 64], pl.DT_FP32))
        pl.load(whole, a, [0, 0])
        swap_rows(whole[1:, 8:])
        pl.set_validshape(whole, [3, 20])
        pl.store(out, whole[1:4, 8:], [0, 0])

    kernel(a := numbers(4, 64), out := np.zeros((2, 12), np.float32))
    assert_array_equal(out, np.c_[a[[2, 1], 8:16], a[1:3, 16:20]])


def test_pointers_tilings_scalars_and_atomics():
    @dataclass
    class Tiling:
        rows: int

    @pl.jit
    def kernel(raw: pl.Ptr[pl.DT_FP32], total: Matrix, tiling: Tiling):
        rows, one = pl.make_tensor(pl.addptr(raw, 64), [tiling.rows, 64]), tile()
        pl.load(one, rows, [pl.get_block_idx(), 0])
        one[0, 0] = pl.getval(one, 1) + rows[0, 2]
        pl.store(total, one, [0, 0], atomic=pl.AtomicType.AtomicAdd)

    kernel[None, 3](a := numbers(4, 64), total := np.zeros((1, 64), np.float32), Tiling(3))
    assert_array_equal(total[0], np.r_[a[1:, 1].sum() + 3 * a[1, 2], a[1:, 1:].sum(0)])


def test_the_kernel_reads_how_much_was_squeezed():
    @pl.vector_function
    def keep(count):
        vf.squeeze(vf.arange(0, dtype=pl.DT_INT16), vf.update_mask(count, pl.DT_INT16))

    @pl.jit
    def kernel(out: pl.Tensor[[1], pl.DT_INT64], count: pl.DT_INT32):
        keep(count)
        out[0] = pl.get_spr()

    kernel(out := np.zeros(1, np.int64), 9)
    assert out[0] == 18


def test_blocks_that_write_the_same_bytes_race():
    @pl.jit
    def kernel(a: Matrix, out: Matrix):
        pl.load(one := tile(), a, [pl.get_block_idx(), 0])
        pl.store(out, one, [0, 0])

    error = fault(kernel[None, 2], numbers(2, 64), numbers(1, 64))
    assert (error.name, line_of(error)) == ("hazard", "pl.store(out, one, [0, 0])")
    kernel[None, 2](np.ones((2, 64), np.float32), out := numbers(1, 64))  # equal bytes may land in either order
    assert (out == 1).all()


@pytest.mark.parametrize("mode", ["VST_VLD", "VLD_VST", "VV_ALL"])
def test_a_store_waits_only_for_the_loads_that_it_depends_on(mode):
    @pl.vector_function
    def take(src, dst):
        every, x = vf.create_mask(), vf.load_align(src, 0)
        vf.mem_bar(mode=getattr(pl.MemBarMode, mode))
        vf.store_align(src, vf.full(7, dtype=pl.DT_FP32), every)
        vf.store_align(dst, x, every)

    @pl.jit
    def kernel(a: Matrix):
        pl.load(src := tile(), a, [0, 0])
        take(src, dst := tile(number=1))
        pl.store(a, dst, [1, 0])

    a = numbers(2, 64)
    if mode == "VST_VLD":
        error = fault(kernel, a)
        assert error.name == "hazard" and "VLD_VST" in error.hint and "vf.full(7" in line_of(error)
    else:
        kernel(a)
        assert_array_equal(a[1], a[0])


def first_multiple(start, stop, divisor):
    for k in pl.range(start, stop):
        if k % divisor == 0:
            return k, True
    return -1, False


def test_control_flow_is_decided_at_run_time():
    def steps(out: pl.Tensor[[4], pl.DT_INT64], n: pl.DT_INT32):
        counts = pl.struct("Counts", odd=0, seen=[0, 0, 0])
        x = n
        while x != 1:
            counts.seen[x % 3] += 1
            if x % 2 == 0:
                x //= 2
                continue
            counts.odd, x = counts.odd + 1, 3 * x + 1
            if x > 150:
                break
        found, is_found = first_multiple(n, n + 4, 7)
        out[0], out[1], out[2], out[3] = x, counts.odd, counts.seen[1], found if is_found else -n

    kernel = pl.jit(steps)
    for n in (1, 6, 12, 27):
        x, walk = n, []
        while x != 1 and not (walk and walk[-1] % 2 and x > 150):
            walk, x = [*walk, x], 3 * x + 1 if x % 2 else x // 2
        multiple = next((k for k in range(n, n + 4) if k % 7 == 0), -n)
        kernel(out := np.zeros(4, np.int64), n)
        assert out.tolist() == [x, sum(k % 2 for k in walk), sum(k % 3 == 1 for k in walk), multiple]
    assert len(kernel.compiled) == 1


def test_a_number_that_shapes_a_tile_becomes_a_constant():
    @pl.jit
    def kernel(a: Matrix, out: Matrix):
        pl.load(whole := tile(pl.TileType(list(a.shape), pl.DT_FP32)), a, [0, 0])
        pl.store(out, whole, [0, 0])

    for shape in [(2, 8), (3, 16)]:
        kernel(a := numbers(*shape), out := np.zeros_like(a))
        assert_array_equal(out, a)


def test_a_tiling_key_chooses_the_code():
    class Key:
        Factor = TilingKeyField(bits=2, values=[2, 3])

    @pl.jit(tiling_key=Key)
    def kernel(a: Matrix):
        pl.load(one := tile(), a, [0, 0])
        pl.mul(one, one, Factor)  # noqa: F821
        pl.store(a, one, [0, 0])

    kernel[None, 1, {"Factor": 3}](a := numbers(1, 64))
    assert_array_equal(a, 3 * numbers(1, 64))
    assert "not among" in fault(lambda: kernel[None, 1, {"Factor": 4}]).message


def in_function(body):
    pl.vector_function(body)(tile())


MISTAKES = [
    ("poison-reaches-gm", "GM", lambda a: pl.store(a, tile(), [0, 0])),
    ("poison-read", "defined", lambda a: pl.setval(a, 0, tile()[0, 3])),
    ("out-of-range", "set_validshape", lambda a: pl.load(tile(), a, [0, 8])),
    ("out-of-range", "UB", lambda a: pl.make_tile(ROW, addr=253_952)),
    ("out-of-range", "valid shape", lambda a: pl.set_validshape(tile(), [2, 64])),
    ("out-of-range", "group", lambda a: pl.make_tile_group(type=ROW, addrs=0, depth=2)[2]),
    ("out-of-range", "StoreAlign", lambda a: in_function(lambda t: vf.store_align(t, vf.load(t), vf.create_mask(), 8))),
    ("misaligned", "make_tile", lambda a: pl.make_tile(ROW, addr=8)),
    ("misaligned", "row", lambda a: pl.load(tile(pl.TileType([1, 5], pl.DT_FP32)), a, [0, 0])),
    ("misaligned", "LoadAlign", lambda a: in_function(lambda t: vf.store(t, vf.load_align(t, 1)))),
    ("deadlock", "WaitFlag", lambda a: pl.system.sync_dst(set_pipe=Pipe.V, wait_pipe=Pipe.MTE3, event_id=0)),
    ("flag-left-up", "V_MTE3", lambda a: pl.system.sync_src(set_pipe=Pipe.V, wait_pipe=Pipe.MTE3, event_id=0)),
    ("mutex-misused", "Unlock", lambda a: pl.system.mutex_unlock(pipe=Pipe.V, mutex_id=0)),
    ("field-too-large", "mutex id", lambda a: pl.make_tile_group(type=ROW, addrs=0, mutex_ids=[32])),
    ("unsupported-op", "pl.matmul_mx", lambda a: pl.matmul_mx(a, a, a)),
    ("unsupported-op", "pl.simt", lambda a: pl.simt.launch(a)),
    ("wrong-memory", "pl.matmul", lambda a: pl.matmul(tile(), tile(), tile())),
    ("unsupported-dtype", "pl.add", lambda a: pl.add(tile(), tile(), tile(pl.TileType([1, 64], pl.DT_FP16)))),
    ("unsupported-op", "transposes", lambda a: pl.load(tile(), a, [0, 0], order=[1, 0])),
    ("unsupported-op", "vf.sin", lambda a: in_function(lambda t: vf.sin(t))),
    ("unsupported-op", "bit 53", lambda a: pl.set_saturation_flag(mode=pl.SaturationFlagMode.INT, enable=True)),
    ("unsupported-dtype", "DT_FP16", lambda a: pl.load(tile(pl.TileType([1, 16], pl.DT_FP16)), a, [0, 0])),
    ("wrong-place", "vf.create_mask", lambda a: vf.create_mask()),
    ("wrong-place", "pl.load", lambda a: in_function(lambda t: pl.load(t, a, [0, 0]))),
    ("wrong-place", "returns", lambda a: in_function(lambda t: vf.load(t))),
    ("bad-argument", "VL5", lambda a: pl.MaskPattern.VL5),
    ("bad-argument", "offset", lambda a: pl.load(tile(), a, [0, -1])),
    ("bad-argument", "dst_tile", lambda a: pl.load(a, tile(), [0, 0])),
    ("bad-argument", "only UB", lambda a: scale(a, a, 2)),
    ("bad-argument", "vf.add", lambda a: in_function(lambda t: vf.add(vf.load(t), vf.load(t)))),
    ("bad-argument", "DT_INT8", lambda a: in_function(lambda t: vf.full(300, dtype=pl.DT_INT8))),
    ("bad-argument", "truth", lambda a: in_function(lambda t: 1 if vf.create_mask() else 0)),
    ("bad-kernel", "TypeError", lambda a: in_function(lambda t: vf.load(t) + 1)),
]


@pytest.mark.parametrize(("name", "words", "mistake"), MISTAKES, ids=[f"{x[0]}-{x[1]}" for x in MISTAKES])
def test_a_mistake_is_named_at_its_line(name, words, mistake):
    @pl.jit
    def kernel(a: Matrix):
        mistake(a)

    error = fault(kernel, numbers(1, 64))
    assert error.name == name and words in f"{error.message} {error.hint} {error.notes}"
    assert error.location.line == mistake.__code__.co_firstlineno or words == "returns"


@pytest.mark.parametrize(
    "arguments",
    [
        (numbers(1, 64),),
        (numbers(64), numbers(1, 64), 1),
        (numbers(1, 64).astype(np.int32), numbers(1, 64), 1),
        (numbers(64, 2).T, numbers(2, 64), 1),
        ([1.0], numbers(1, 64), 1),
        (numbers(1, 64), numbers(1, 64), "two"),
    ],
)
def test_arguments_are_checked(arguments):
    assert fault(pl.jit(scale_rows), *arguments).name == "bad-argument"


def test_launches_and_options_are_checked():
    assert fault(lambda: pl.jit(scale_rows)[None, 0]).name == "bad-grid"
    assert "tiling_key" in fault(lambda: pl.jit(tiling_key=int)).message
    assert "pipeline" in fault(lambda: pl.jit(pipeline=True)).message
    assert fault(scale, 1, 2, 3).name == "wrong-place"


@pytest.mark.parametrize("target", ["ascend-a2", "cpu"])
def test_another_target_refuses_the_first_vf_call(target, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", target)
    error = fault(pl.jit(scale_rows), numbers(1, 64), numbers(1, 64), 2)
    assert error.name == "unsupported-op" and f"{target} has no `vf.create_mask`" in error.message
    assert line_of(error) == "every = vf.create_mask()"


def test_the_docs_name_every_function():
    words = set(re.findall(r"\w+", PAGE.read_text()))
    assert [name for name in (*pl.NAMES, *vars(pl.system)) if name[0].islower() and name not in words] == []
