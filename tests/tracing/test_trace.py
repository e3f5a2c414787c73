import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from trace_harness import HOSTILE, IR, centre, launcher, planted, report_data, watched

import bevel
from bevel.ir.diff import Diff, Listing
from bevel.ir.parser import parse

TESTS = Path(__file__).parents[1]
PROGRAM = f"""
import contextlib, pathlib, sys
sys.modules.update(torch=None, triton=None)  # as if neither were installed
sys.path.insert(0, {str(TESTS)!r})
from trace_harness import centre, launcher, planted
from bevel.ir import ops

def wrong(r, op):
    return [r.b(ops.ADD, *r.each(op.args))] if op.kind is ops.SUB and op.result.dtype.is_float else None

plants = dict(wrong=planted("bufferize", wrong), raising=planted("fuse_loops", then=lambda kernel: 1 / 0))
with plants.get(sys.argv[-1], contextlib.nullcontext()):
    centre(launcher(pathlib.Path.cwd()))
print("the program ran with", sys.argv[1:])
"""


def python(folder, *args, **env):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, *args]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | env, timeout=300)


def test_trace_prints_each_pass_and_passes_the_arguments_on(tmp_path):
    done = python(tmp_path, "-m", "bevel", "trace", "-m", "program", "--html", "x")
    assert done.returncode == 0
    assert "kernel centre on cpu, grid 3, rows=20, cols=24" in done.stdout
    assert "\n-  %16 = select %live, %15, f32(0.0) : f32[8, 32]\n" in done.stdout
    assert done.stdout.endswith("the program ran with ['--html', 'x']\n")


def test_verify_names_a_wrong_pass_and_exits_with_1(tmp_path):
    done = python(tmp_path, "-m", "bevel", "trace", "--verify", "--html", "r.html", "program.py", "wrong")
    assert done.returncode == 1
    assert "error[changed-result]: the pass `bufferize` changes the result of `centre`" in done.stdout
    (kernel,) = report_data(tmp_path / "r.html")["kernels"]
    assert kernel["passes"][kernel["fault"]["stage"]]["name"] == "bufferize"


def test_the_report_is_written_when_a_pass_raises(tmp_path):
    done = python(tmp_path, "-m", "bevel", "trace", "--html", "r.html", "program.py", "raising")
    assert done.returncode != 0
    assert "the pass `fuse_loops` failed" in done.stderr
    (kernel,) = report_data(tmp_path / "r.html")["kernels"]
    assert [step["name"] for step in kernel["passes"] if step["failed"]] == [kernel["passes"][-1]["name"]]
    assert kernel["passes"][-1]["name"] == "fuse_loops"
    assert "ZeroDivisionError" in kernel["failure"]["traceback"]


def test_the_report_shows_the_ir_of_a_pass_that_breaks_it(tmp_path):
    def drop_a_definition(kernel):
        body = type(kernel.body)(kernel.params, [op for op in kernel.body.ops if op.kind.name != "program_id"])
        return type(kernel)(kernel.name, body)

    with planted("split_masks", then=drop_a_definition), watched(html=tmp_path / "r.html"):  # noqa: SIM117
        with pytest.raises(bevel.BevelError, match="split_masks"):
            centre(launcher(tmp_path))
    (kernel,) = report_data(tmp_path / "r.html")["kernels"]
    last = kernel["passes"][-1]
    assert (last["name"], last["failed"]) == ("split_masks", True)
    assert any("%undefined" in kernel["lines"][line][0] for line in last["listing"])


def test_the_environment_traces_an_unchanged_program_and_bypasses_the_cache(tmp_path):
    done = python(tmp_path, "program.py", BEVEL_TRACE="both", BEVEL_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.returncode, done.stdout) == (0, "the program ran with []\n")
    assert "narrow_live_lanes" in done.stderr
    assert report_data(tmp_path / "bevel-trace.html")["kernels"][0]["name"] == "centre"
    assert not (tmp_path / "cache").exists()


def test_the_environment_is_followed_as_it_changes(tmp_path, monkeypatch, capsys):
    kernel = launcher(tmp_path)
    centre(kernel)
    with monkeypatch.context() as patch:
        patch.setenv("BEVEL_TRACE", "loud")
        with pytest.raises(bevel.BevelError, match="BEVEL_TRACE is `loud`"):
            centre(kernel)
        patch.setenv("BEVEL_TRACE", "terminal")
        centre(kernel)
        centre(kernel)
    centre(launcher(tmp_path, file="other.py"))
    assert capsys.readouterr().err.count("kernel centre on cpu") == 1


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["explain", "empty.py"], "launched no kernel"),
        (["compile", "by_hand.py"], "`asc` programs have no IR"),
        (["trace", "--html", "no/r.html", "empty.py"], "cannot write"),
    ],
)
def test_a_mistake_exits_with_2(tmp_path, args, complaint):
    (tmp_path / "empty.py").touch()
    (tmp_path / "by_hand.py").write_text("import bevel.ascend.asc")
    done = python(tmp_path, "-m", "bevel", *args)
    assert (done.returncode, complaint in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_source_text_cannot_end_the_reports_data(tmp_path):
    with watched(html=tmp_path / "r.html"):
        centre(launcher(tmp_path))
    assert (tmp_path / "r.html").read_text().count("</script>") == 2
    assert report_data(tmp_path / "r.html")["kernels"][0]["source"][1]["text"].endswith(HOSTILE)


def test_the_cache_can_be_turned_off_and_on(tmp_path, monkeypatch):
    centre(launcher(tmp_path))  # so that the thread pool is compiled
    monkeypatch.setenv("BEVEL_CACHE_DIR", str(tmp_path / "cache"))
    bevel.disable_cache()
    try:
        np.testing.assert_allclose(*centre(launcher(tmp_path)), atol=1e-5)
        assert not (tmp_path / "cache").exists()
    finally:
        bevel.enable_cache()
    centre(launcher(tmp_path))
    assert len(list((tmp_path / "cache").iterdir())) == 1


def chain(*steps):
    body = [f"%{k + 1} = {step.replace('_', f'%{k}')} : i32" for k, step in enumerate(steps)]
    lines = ["%0 = program_id <axis=0> : i32", *body, f"store %p, %{len(steps)} <shape=[]>"]
    return parse('bevel-ir 1\nkernel "k" do (%p: *i32) {\n' + "\n".join(lines) + "\n}")


def test_a_diff_leaves_out_values_that_were_only_renumbered():
    before = parse(
        """bevel-ir 1 kernel "k" do (%p: *i32) {
        %0 = program_id <axis=1> : i32
        %1 = program_id <axis=0> : i32
        %2 = add %1, 1 : i32
        %3 = mul %2, 3 : i32
        store %p, %3 <shape=[]>
        }"""
    )
    diff = Diff(Listing(before), chain("add _, 1", "mul _, 3"))
    assert diff.unified(0) == ["@@ -2,1 +2,0 @@", "-  %0 = program_id <axis=1> : i32"]
    assert (diff.insertions, diff.deletions) == (0, 1)


def test_a_diff_shows_an_operand_that_is_now_another_value():
    diff = Diff(Listing(chain("add _, 1", "mul _, 3")), chain("add _, 1", "mul %0, 3"))
    assert [line for line in diff.unified() if "mul" in line] == ["-  %2 = mul %1, 3 : i32", "+  %2 = mul %0, 3 : i32"]


def test_pass_diff_prints_what_its_records_hold(tmp_path, capsys):
    class TwoLaunches:
        def sources(self, file):
            return [launcher(tmp_path, file=file).source, launcher(tmp_path, IR.replace('"centre"', '"again"')).source]

    passes, path = ["simplify", "split_masks", "fold_known_values"], tmp_path / "d.html"
    records = bevel.pass_diff(TwoLaunches(), "a.py", passes=passes, mode="both", html_path=path)
    assert [(x.kernel, x.name) for x in records] == [(k, name) for k in ("centre", "again") for name in passes]
    removed = [line for line in records[2].diff_lines if line.startswith("-")]
    assert len(removed) == records[2].deletions
    assert any(" = select " in line for line in removed)
    assert capsys.readouterr().out.count("\n-  %16 = select") == 2
    assert [kernel["name"] for kernel in report_data(path)["kernels"]] == ["centre", "again"]
    with pytest.raises(bevel.BevelError, match="no mode `pdf`"):
        bevel.pass_diff(TwoLaunches(), "a.py", mode="pdf")
