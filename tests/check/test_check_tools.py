"""`bevel check` as a command, a context manager and a pytest plug-in; and that checking changes no result."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from jobs import JOBS, Setting

import bevel
from bevel.errors import Location
from bevel.tools.check.findings import Finding
from bevel.tools.check.reports import as_sarif

PROGRAM = """\
import torch, triton, triton.language as tl

@triton.jit
def total(x, out, n):
    i = tl.arange(0, 8)
    v = tl.load(x + i, mask=i < n)
    tl.store(out, tl.sum(v))

def launch(n):
    out = torch.zeros(1, device="cuda")
    total[(1,)](torch.ones(8, device="cuda"), out, n)
    return out.item()
"""


def test_the_command_reports_in_text_json_and_sarif(tmp_path):
    (tmp_path / "my prog.py").write_text(PROGRAM + "print(launch(5), launch(6))\n")
    command = [sys.executable, "-m", "bevel", "check", "--report", "r.json", "--sarif", "r.sarif", "my prog.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "5.0 6.0\n")
    assert done.stderr.replace(f"{tmp_path}/", "") == textwrap.dedent("""\
        error[undefined-lane]: an undefined value is written to `out`
         --> my prog.py:7:5
          |
        7 |     tl.store(out, tl.sum(v))
          |     ^
          = note: this is element [0] of `out`, whose shape is [1] and strides are [1]
          = note: first in program (0, 0, 0) of `total`
          = note: 2 lanes in all
        note: it comes from a dead lane of this load, which has no `other`
         --> my prog.py:6:9
          |
        6 |     v = tl.load(x + i, mask=i < n)
          |         ^
          = help: give the load an `other`, or drop its dead lanes with `where` before they are used

        bevel check: 1 error, 0 warnings in 2 launches of 1 kernel
        """)
    report = json.loads((tmp_path / "r.json").read_text())
    (finding,) = report["findings"]
    assert (report["version"], finding["severity"], finding["kernel"]) == (1, "error", "total")
    assert (finding["line"], finding["related"][0]["line"]) == (7, 6)
    (run,) = json.loads((tmp_path / "r.sarif").read_text())["runs"]
    (result,) = run["results"]
    assert (result["ruleId"], list(result["partialFingerprints"])) == ("undefined-lane", ["bevel/v1"])
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "my%20prog.py"
    assert all(rule["fullDescription"]["text"] and rule["help"]["text"] for rule in run["tool"]["driver"]["rules"])


def test_sarif_names_a_place_by_the_repository_and_by_its_text(tmp_path, monkeypatch):
    def result(checkout, above):
        for folder in (".git", "tests"):
            (tmp_path / checkout / folder).mkdir(parents=True)
        (path := tmp_path / checkout / "kernel.py").write_text("\n" * above + "tl.store(x, 1)\n")
        monkeypatch.chdir(tmp_path / checkout / "tests")
        return as_sarif([Finding("race", Location(str(path), above + 1), "k", "")])["runs"][0]["results"][0]

    one, other = result("one", 0), result("other", 5)
    assert one["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "kernel.py"
    assert one["partialFingerprints"] == other["partialFingerprints"]


CHILDREN = """
import multiprocessing, subprocess, sys

if __name__ == "__main__" and sys.argv[1:]:
    launch(7)
elif __name__ == "__main__":
    import os
    subprocess.run([sys.executable, __file__, "child"], env={"PYTHONPATH": os.pathsep.join(sys.path), **CACHES})
    multiprocessing.get_context("fork").Process(target=launch, args=[5]).start()
"""


def test_children_get_the_stand_ins_and_their_findings_are_merged(tmp_path):
    caches = {name: value for name, value in os.environ.items() if name.endswith("CACHE_DIR")}
    (tmp_path / "family.py").write_text(f"{PROGRAM}CACHES = {caches}\n{CHILDREN}")
    done = subprocess.run(
        [sys.executable, "-m", "bevel", "check", tmp_path / "family.py"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.endswith("1 error, 0 warnings in 2 launches of 1 kernel, in 2 processes\n")


def test_a_run_that_launches_nothing_fails(tmp_path):
    (tmp_path / "test_idle.py").write_text("def test_nothing():\n    pass\n")
    for command in (["bevel", "check"], ["pytest", "--bevel-check"]):
        done = subprocess.run([sys.executable, "-m", *command, "test_idle.py"], cwd=tmp_path, capture_output=True)
        assert done.returncode and b"nothing was checked" in done.stdout + done.stderr


TESTS = """
@triton.jit
def logarithm(x):
    tl.store(x, tl.log(tl.load(x)))

def test_tail():
    assert launch(5) == 5

def test_whole():
    assert launch(8) == 8

def test_warning():
    logarithm[(1,)](torch.zeros(1))
"""


def test_the_pytest_plug_in_fails_only_the_tests_with_faults(tmp_path):
    (tmp_path / "test_total.py").write_text(PROGRAM + TESTS)
    command = [sys.executable, "-m", "pytest", "--bevel-check", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "FAILED test_total.py::test_tail" in done.stdout
    assert "2 failed, 1 passed" in done.stdout
    assert "bevel check: 1 error, 1 warning in 3 launches of 2 kernels" in done.stdout


def test_checking_raises_for_an_error_and_for_nothing_checked():
    @triton.jit
    def clear(x):
        tl.store(x + tl.arange(0, 16), 0)

    with pytest.raises(bevel.BevelError, match="this store falls outside `x`"), bevel.checking():
        clear[(1,)](torch.ones(8))
    with pytest.raises(bevel.BevelError, match="nothing was checked"), bevel.checking():
        clear[(0,)](torch.ones(8))


@pytest.mark.parametrize("name", JOBS)
def test_right_kernels_are_clean_and_keep_their_results(name):
    job = JOBS[name](Setting("cpu", "tiny"))
    with bevel.checking() as checker:
        job.launch()
        shadow = checker.shadow_bytes
    assert checker.findings == []
    assert 0 < shadow <= 16 * job.out.numel()
    want = job.in_torch(*(x.float() if x.is_floating_point() else x for x in job.inputs))
    torch.testing.assert_close(job.out.float(), want, rtol=1e-2, atol=2e-2)


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/tile/*.py")), ids=lambda x: x.stem)
def test_the_tile_examples_are_clean(path):
    with bevel.checking() as checker:
        runpy.run_path(str(path), run_name="__main__")
    assert (checker.launches, checker.findings) == (1, [])
