"""`bevel doctor`, `bevel cache`, and what each command says about itself."""

import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import bevel
from bevel.cli.main import app
from bevel.runtime import cache
from bevel.tools import doctor


def run(*args):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    return result.exit_code, result.stdout


def test_no_help_loads_a_compiler():
    code = """if True:
        import sys, typer.main
        from bevel.cli.main import app
        names = list(typer.main.get_command(app).commands)
        for args in [["--version"], ["--help"], ["cache", "clear", "--help"], *([name, "--help"] for name in names)]:
            assert not app(args, prog_name="bevel", standalone_mode=False)
        print(len(names), sorted({"torch", "triton", "llvmlite", "numpy"} & set(sys.modules)))
    """
    lines = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).splitlines()
    assert (lines[0], lines[-1]) == (f"bevel {bevel.__version__}", "10 []")
    assert sum("Usage:" in line for line in lines) == 12


def test_cache_shows_and_clears_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("BEVEL_CACHE_DIR", str(tmp_path))
    others = {"notes.txt", "kernel.bevel", "download.partial", "ab" * 32}
    for name in (*others, f"{'ab' * 32}.bevel.x1.partial"):
        (tmp_path / name).touch()
    for key in "ab":
        cache.fetch([key], lambda: ({}, bytes(1024 - 35)))
    assert run("cache") == (0, f"folder   {tmp_path}\nentries  2\nsize     2.0 KiB\n")
    assert run("cache", "clear") == (0, "Removed 2 entries (2.0 KiB).\n")
    assert set(os.listdir(tmp_path)) == others
    monkeypatch.setenv("BEVEL_CACHE_DIR", str(tmp_path / "not yet"))
    assert run("cache", "clear") == (0, "Removed 0 entries (0.0 KiB).\n")


def test_a_report_is_not_written_over_the_program(tmp_path):
    (script := tmp_path / "train.py").write_text("pass")
    for args in (["check", "--report"], ["trace", "--html"], ["compile", "-o"]):
        with pytest.raises(bevel.BevelError, match="looks like a program"):
            run(*args, str(script), "data")
    assert script.read_text() == "pass"


def test_the_doctor_tells_working_from_broken_and_missing(tmp_path, monkeypatch):
    (tmp_path / "z3.py").write_text("import os; os.abort()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("BEVEL_GPU", "sm_1")
    monkeypatch.setattr(doctor.targets, "NAMES", ("cpu", "cuda", "cuda-sim"))
    monkeypatch.setattr(doctor, "_version", {"numpy": "2.1"}.get)
    status, text = run("doctor")
    rows = {line.split()[0]: line.split(maxsplit=1)[-1] for line in text.splitlines() if line}
    assert (status, rows["numpy"], rows["torch"]) == (1, "2.1", "-")
    assert (rows["cpu"].split()[0], rows["triton"], rows["cuda"].split()[0]) == ("ok", "ok", "missing")
    assert rows["nvrtc"] == 'missing to compile for a GPU: pip install "bevel[cuda]"'
    assert rows["z3"] == "broken  it crashed: Aborted"
    assert rows["cuda-sim"].startswith("broken") and "sm_1" in rows["cuda-sim"]
