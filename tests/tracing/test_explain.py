import io

import numpy as np
import pytest
from trace_harness import SOURCE, centre, launcher, watched

import bevel
import bevel.language as T
from bevel.errors import Location
from bevel.ir.nodes import Kernel, Region
from bevel.targets.cpu.machine import cpu_named
from bevel.tools.trace import lanes, terminal
from bevel.tools.trace.annotated import Annotated

WIDTH = cpu_named("native").streaming_bytes // 4
UNLESS_A_RUN = "; a vector whose lanes turn out to be neighbours goes whole"


def notes_by_line(trace):
    lines = [line for function in trace.annotated().functions for line in function]
    return {line.number: [f"{note.topic}: {note.text}" for note in line.notes] for line in lines}


def test_each_line_gets_its_box_its_discrete_part_and_its_live_share(tmp_path):
    with watched(explain=True) as session:
        centre(launcher(tmp_path))
    notes = notes_by_line(session.traces[0])
    live, in_box, total = 13 * 24, 20 * 24, 3 * 8 * 32
    assert notes[7][:2] == [
        "mask: store to `out`: box on axis 0 `row < rows`; box on axis 1 `col < cols`; discrete `key > 0`",
        f"live lanes: {live / total:.1%}; another {(in_box - live) / total:.1%} are in the box, but masked off",
    ]
    assert notes[7][-1] == f"vectors: {WIDTH} lanes wide"
    assert "removed: `where`: `v * v` already holds that value in the lanes that are masked off" in notes[6]


def test_pictures_show_the_lanes_of_the_launchs_own_arguments(tmp_path):
    with watched(explain=True) as session:
        centre(launcher(tmp_path))
    (picture,) = [x for x in session.traces[0].pictures if x.title == "store to `out`"]
    for panel, name, program in zip(picture.panels, ("interior", "edge"), (0, 2), strict=True):
        row, col = 8 * program + np.arange(8)[:, None], np.arange(32)
        want = np.where((row < 20) & (col < 24), np.where(row % 3, lanes.LIVE, lanes.DISCRETE), lanes.DEAD)
        assert panel.title.startswith(f"{name}: program {program}")
        np.testing.assert_array_equal(panel.cells, want)


def test_a_share_from_a_sample_says_so(tmp_path):
    with watched(explain=True) as session:
        centre(launcher(tmp_path), rows=80_000, cols=16)
    (trace,) = session.traces
    assert any("of 10,000 programs" in note.text for note in trace.annotated().general)
    assert notes_by_line(trace)[7][1].startswith("live lanes: about 33.")


BLOCK_SOURCE = """def gather(x, ids, out, n):
    copy(ids[bx * 16], picks)
    for i in parallel(16):
        out[bx * 16 + i] = x[picks[i]]
"""
BLOCK_IR = """bevel-ir 1
kernel "gather" @1:1 do (%x: *f32, %ids: *i32, %out: *f32, %n: i32) {
  %bx = program_id <axis=0> : i32 @1:1
  %0 = mul %bx, 16 : i32 @2:5
  %1 = count_below %0, %n <lanes=16, step=1> : i32 @2:5
  %2 = addptr %ids, %0 : *i32 @2:5
  %picks = alloc : i32[16] in shared @1:1
  copy_in %picks, %2 box[0:%1] strides[i64(1)] <shape=[16]> @2:5
  parallel <shape=[16]> @3:5 do (%3: i32) {
    %4 = add %0, %3 : i32 @4:9
    %5 = lt %4, %n : i1 @4:9
    %6 = get %picks, %3 : i32 @4:30
    %7 = addptr %x, %6 : *f32 @4:28
    %8 = load %7 : f32 @4:28
    %9 = addptr %out, %4 : *f32 @4:9
    store %9, %8 mask[%5] <shape=[]> @4:9
  }
}"""


def test_block_ir_is_explained_and_verified_too(tmp_path, monkeypatch):
    monkeypatch.setenv("BEVEL_DISABLE_PASSES", "mem2reg")
    x, ids, out = np.arange(9, dtype=np.float32), np.arange(20, dtype=np.int32) % 9, np.zeros(20, np.float32)
    with watched(explain=True, verify=True) as session:
        launcher(tmp_path, BLOCK_IR, BLOCK_SOURCE).launch(2, 1, 1, [x, ids, out, 20])
    (trace,) = session.traces
    notes = notes_by_line(trace)
    assert notes[2][:2] == ["mask: copy from `ids`: box `bx * 16 + lane[0] < n`; no discrete part", "live lanes: 62.5%"]
    assert notes[4][0] == "mask: store to `out`: tested in each lane `bx * 16 + i < n`"
    assert notes[4][1].startswith("live lanes: store to `out`: 62.5%")
    assert f"lane by lane: load from `x`: its address depends on data, `picks[i]`{UNLESS_A_RUN}" in notes[4]
    assert trace.verified().startswith("verified")


def test_source_text_cannot_drive_the_terminal(tmp_path, target):
    with watched(explain=True) as session:
        centre(launcher(tmp_path, source=SOURCE.replace("  # ", "  # \x1b[2J [bold]")))
    terminal.show_explanation(session.traces[0], text := io.StringIO())
    assert "# \\x1b[2J [bold]</script>" in text.getvalue()
    assert ("not split" in text.getvalue()) == (target == "reference")


def test_a_triton_kernel_is_explained_in_its_own_words():
    pytest.importorskip("triton")
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def slow(x, picks, out, n, stride, LIMIT: tl.constexpr):
        i = tl.arange(0, 64)
        a = tl.load(x + tl.load(picks + i), mask=(i < LIMIT) & (i % 2 == 0) & (tl.program_id(0) < n))
        b = tl.load(x + i * stride)
        c = tl.load(x + i // 2)
        d = tl.where(i < n, b + c, 1.0)
        tl.store(out + i, d, mask=i < n)
        tl.atomic_add(out + i, a)

    with watched(explain=True) as session:
        slow[(1,)](torch.randn(200), torch.arange(64), torch.zeros(64), 40, 3, 50)
    notes = [text for line in notes_by_line(session.traces[0]).values() for text in line]
    for text in (
        "mask: load from `x`: box `i < LIMIT`; discrete `i % 2 == 0`; uniform `tl.program_id(0) < n`",
        "its address depends on data, `picks[...]`",
        "the distance between neighbouring lanes depends on `stride`",
        "its address is not linear in the lane, because of the `//`",
        "removed: `where`: nothing uses the lanes that it would change",
        "a CPU has no vector atomics",
    ):
        assert any(text in note for note in notes), notes


def test_a_tile_language_kernel_is_explained_and_verified():
    @bevel.jit(out_idx=[-1])
    def lower_half(n):
        @T.prim_func
        def main(A: T.Tensor((n, n), "float32"), B: T.Tensor((n, n), "float32")):
            with T.Kernel(T.ceildiv(n, 16)) as bx:
                tile = T.alloc_fragment((16, 32), "float32")
                T.copy(A[bx * 16, 0], tile)
                for i, j in T.Parallel(16, 32):
                    B[bx * 16 + i, j] = T.if_then_else(j <= bx * 16 + i, tile[i, j], 0)

        return main

    a = np.ones((20, 20), np.float32)
    with watched(explain=True, verify=True) as session:
        np.testing.assert_array_equal(lower_half(20)(a), np.tril(a))
    (trace,) = session.traces
    notes = [text for line in notes_by_line(trace).values() for text in line]
    assert "mask: store to `B`: box on axis 0 `bx * 16 + i < 20`; box on axis 1 `j < 20`; no discrete part" in notes
    assert "mask: `where`: coupled `j <= bx * 16 + i`" in notes
    assert f"live lanes: {400 / 1024:.1%}" in notes
    assert trace.verified().startswith("verified")


def test_each_launch_of_a_call_is_seen_and_a_loop_may_have_a_run_time_count():
    @bevel.jit
    def twice_shifted(X):
        n = T.dynamic("n")
        X: T.Tensor((n,), "float32")
        Y, Z = T.alloc_global((n,), "float32"), T.empty((n,), "float32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = X[i + 1]
        with T.Kernel(1):
            for i in T.Parallel(n):
                Z[i] = Y[i + 2]
        return Z

    with watched(explain=True, verify=True) as session:
        assert twice_shifted(np.arange(5, dtype=np.float32)).tolist() == [3, 4, 0, 0, 0]
    for trace, share in zip(session.traces, ("80.0%", "60.0%"), strict=True):
        assert any(note.topic == "live lanes" and note.text.startswith(share) for note in trace.notes)
        assert trace.verified().startswith("verified")


def test_a_docstring_is_cut_to_its_first_line(tmp_path):
    (file := tmp_path / "k.py").write_text('def k(x):\n    """\n    Sums.\n\n    At length.\n    """\n    store(x)\n')
    (lines,) = Annotated(Kernel("k", Region((), ()), loc=Location(str(file), 1)), []).functions
    assert [(x.number, x.text) for x in lines] == [(1, "def k(x):"), (2, '    """Sums. ..."""'), (7, "    store(x)")]
