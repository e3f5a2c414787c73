"""Past a limit comes an error at the user's line. Below it everything works, with work that grows linearly."""

import contextlib
import itertools
import re
import runpy
import sys

import deep_kernels
import numpy as np
import pytest
from harness import compiled, kernel_of

import bevel
import bevel.language as T
from bevel import BevelError
from bevel.driver.targets import target_named
from bevel.frontends.triton.reader import read_ttir
from bevel.ir import limits
from bevel.ir.parser import parse
from bevel.passes.runner import Options, lower
from bevel.targets.gpu.nvidia import unrolling
from bevel.targets.gpu.nvidia.emit import emitter
from bevel.tools.fix.command import fixed
from bevel.tools.fix.finder import Level
from bevel.tools.fix.source_file import SourceFile
from bevel.tools.lowering import emit_stage


@pytest.fixture(autouse=True)
def usual_stack():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    sys.setrecursionlimit(before)


@contextlib.contextmanager
def refused(name, complaint, line):
    with pytest.raises(BevelError, match=complaint) as refusal:
        yield
    assert (refusal.value.name, refusal.value.location.line) == (name, line)


def expect_result(text, want):
    out = np.zeros(8, np.float32)
    compiled(parse(text), (1, 1, 1), [deep_kernels.X, out, deep_kernels.N])
    assert out.tolist() == want.tolist()


def ttir(body, more=""):
    return f"module {{\ntt.func public @k(%c: i1) {{\n{body}\ntt.return\n}}\n{more}}}\n"


def calls(depth, each):
    """Functions that each call the next."""
    function = "tt.func private @f{0}() {{\n" + "tt.call @f{1}() : () -> ()\n" * each + "tt.return\n}}\n"
    inner = "".join(function.format(k, k + 1) for k in range(1, depth))
    return ttir("tt.call @f1() : () -> ()", f"{inner}tt.func private @f{depth}() {{\ntt.return\n}}\n")


def test_limits_of_ir_text(monkeypatch):
    assert kernel_of("", f"%y = iota : i32[{limits.MAX_LANES}]").body.ops
    with refused("too-large", "past the limit of 16,777,216 elements", 3):
        kernel_of("%p: *i32", "store %p, 0 <shape=[65536, 65536]>")
    with refused("too-large", "33 axes", 3):
        kernel_of("", f"%y = broadcast 1 : i32{[1] * 33}")
    with refused("too-deep", "branches and loops are nested more than 100 deep", 210):
        parse(deep_kernels.branches(101)[0])
    with refused("too-deep", "calls are nested", 3):
        kernel_of("", "barrier" + ' at "a.py":1:1' * 5000)
    monkeypatch.setattr(limits, "MAX_OPS", 50)
    with refused("too-large", "limit of 50 ops", 53):
        parse(deep_kernels.sums(100)[0])


def test_limits_of_ttir(monkeypatch):
    assert read_ttir(calls(100, 1)).name == read_ttir(ttir("scf.if %c {\n" * 100 + "}\n" * 100)).name == "k"
    with refused("too-large", "past the limit", 3):
        read_ttir(ttir("%y = arith.constant dense<0> : tensor<65536x65536xi32>"))
    with refused("too-deep", "branches and loops are nested", 103):
        read_ttir(ttir("scf.if %c {\n" * 5000 + "}\n" * 5000))
    with refused("too-deep", "calls are nested", 3):
        read_ttir(calls(101, 1))
    monkeypatch.setattr(limits, "MAX_OPS", 500)
    with pytest.raises(BevelError, match="limit of 500 ops"):
        read_ttir(calls(60, 2))


TILE = """import itertools
import bevel.language as T
@T.macro
def down(y, n):
    return down(y, n - 1) + 1 if n else y
def endless(y):
    return endless(y)
@T.prim_func
def kernel(A: T.Tensor((8,), "int32")):
    with T.Kernel(1, threads=1):
        {}
"""


def traced(folder, *lines):
    (path := folder / "kernel.py").write_text(TILE.format("\n        ".join(lines)))
    return runpy.run_path(str(path))["kernel"]


@pytest.mark.parametrize(
    ("lines", "name", "complaint", "line"),
    [
        (["T.alloc_fragment((1 << 13, 1 << 12), 'int8')"], "too-large", "past the limit", 11),
        (["T.alloc_fragment((1,) * 33, 'int8')"], "too-large", "33 axes", 11),
        (["for k in itertools.count():", "    pass"], "too-large", "limit of 2,000 statements", 12),
        (["A[0] = sum(A[0] * k for k in itertools.count())"], "too-large", "limit of 500 ops", 11),
        (["while True:", "    pass"], "bad-loop", "stays true", 11),
        (["A[0] = down(A[1], 100)"], "too-deep", "calls of macros are nested", 5),
        (["A[0] = endless(A[1])"], "too-deep", "overflows Python's stack", 11),
        (["pass", "A[0] = A[1]" + " + 1" * 600], "too-deep", "more than 500 deep", 12),
        (["for at in T.grid(*[2] * 101):", "    pass"], "too-deep", "branches and loops are nested", 11),
    ],
)
def test_limits_of_the_tile_language(lines, name, complaint, line, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPS", 500)
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 2000)
    monkeypatch.setattr(limits, "MAX_CONSTANT_TRIPS", 100)
    with refused(name, complaint, line):
        traced(tmp_path, *lines)


def test_the_tile_language_just_below_its_limits(tmp_path):
    choices = [f"{'el' * bool(k)}if A[0] == {-k}: A[3] = {k}" for k in range(99)]
    kernel = traced(tmp_path, "A[1] = down(A[1], 99)", "A[2] = A[2]" + " + 1" * 490, *choices)
    a = np.full(8, -98, np.int32)
    bevel.compile(kernel)(a)
    assert a[:4].tolist() == [-98, 1, 392, 98]


def test_a_long_sum_into_a_reducer():
    @T.prim_func
    def kernel(A: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            total = T.alloc_reducer((1,), "int32")
            T.clear(total)
            for i in T.Parallel(8):
                total[0] = sum(itertools.repeat(A[i], 1100), total[0])
            T.finalize_reducer(total)
            A[0] = total[0]

    bevel.compile(kernel)(a := np.arange(8, dtype=np.int32))
    assert a[0] == 28 * 1100


SOURCE = """import triton
import triton.language as tl
@triton.jit
def kernel(p, n):
    i = tl.arange(0, 8)
    m = i < n
    x = tl.load(p + i, m, other=0.0)
    {}
    tl.store(p + i, tl.where(m, x, 0.0), m)
"""


def fixes_of(folder, *lines):
    (path := folder / "kernel.py").write_text(SOURCE.format("\n    ".join(lines)))
    return fixed(SourceFile(path), Level.FLOAT32)[0].fixes


@pytest.mark.parametrize(
    "lines",
    [
        ["m = m & (i != n + 1)", "x = x * x", "p += n"] * 400,
        ["x = x" + " * x" * 490],
        ["t = x, x", *["t = t, t"] * 80],
        [*(" " * k + "for k in range(n):" for k in range(60)), " " * 60 + "x = x * x"],
    ],
    ids=["chains", "expression", "tuples", "loops"],
)
def test_fix_on_long_and_deep_code(lines, tmp_path):
    assert [fix.node.lineno for fix in fixes_of(tmp_path, *lines)] == [8 + len(lines)]


def test_fix_refuses_what_is_too_deep(tmp_path):
    with refused("too-deep", "kernel.py", 8):
        fixes_of(tmp_path, "x = x" + " * x" * 600)


@pytest.mark.parametrize("name", ["reference", "cpu", "cuda-sim", "ascend-a2"])
def test_the_deepest_loops_run(name, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", name)
    expect_result(*deep_kernels.loops(limits.MAX_NESTING))


@pytest.mark.parametrize("make", [deep_kernels.masks, deep_kernels.pointers, deep_kernels.bounds])
def test_a_chain_longer_than_the_stack_runs(make, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", "cuda-sim")
    sys.setrecursionlimit(250)
    expect_result(*make(400))


def test_a_long_kernel_reaches_nvrtc_with_no_short_loops_or_arrays(cuda_target, monkeypatch):
    monkeypatch.setattr(unrolling, "MANY_LOOPS", 4)
    monkeypatch.setattr(emitter, "LONGEST_BLOCK", 20)
    text, want = deep_kernels.sums(6)
    wide = emit_stage(parse(text.replace("[8]", "[128]")), "cuda", "source", Options()).partition("__global__")[2]
    assert ("#pragma unroll" in wide, "[4] = {}" in wide, "_e3 = {}" in wide) == (False, False, True)
    assert "end_basic_block();" in wide
    out = np.zeros(128, np.float32)
    compiled(parse(text.replace("[8]", "[128]")), (1, 1, 1), [np.tile(deep_kernels.X, 2), out, deep_kernels.N])
    assert out[0] == want[0] + 120 * 6


def test_a_long_kernel_reaches_llvm_with_few_invariants_and_short_blocks():
    text, want = deep_kernels.edges(300)
    before_the_loop = lower(parse(text), target_named("cpu").pipeline, Options()).body.ops
    blocks = re.split(r"\n\w+:\n", emit_stage(parse(text), "cpu", "source", Options()))
    assert len(before_the_loop) < 50
    assert max(block.count("\n") for block in blocks) < 700
    expect_result(text, want)


def calls_to_lower(text, name):
    kernel, counter = parse(text), itertools.count()
    sys.setprofile(lambda frame, event, arg: next(counter))
    try:
        lower(kernel, target_named(name).pipeline, Options())
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(
    ("make", "name"),
    [(deep_kernels.sums, "ascend-a2"), (deep_kernels.steps, "ascend-950"), (deep_kernels.steps, "cpu")],
)
def test_work_grows_linearly(make, name):
    short, long = (calls_to_lower(make(count)[0], name) for count in (36, 144))
    assert long < 4.4 * short
