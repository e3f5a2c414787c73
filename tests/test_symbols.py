"""Kernels' names in PyTorch's profiler, perf and gdb."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import compiled

import bevel
from bevel.ir.parser import parse
from bevel.passes.runner import Options
from bevel.runtime.program import Source
from bevel.targets.cpu.target import build

# It shares its name with a function of the C library that it calls.
IR = """bevel-ir 1
kernel "tanh" do (%x: *f64) {
  %0 = load %x <shape=[]> : f64
  %1 = tanh %0 : f64
  store %x, %1 <shape=[]>
}"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_launches_are_events_of_pytorchs_profiler():
    x = np.ones(1)
    compiled(parse(IR), (1, 1, 1), [x])
    with torch.autograd.profiler.profile() as profile:
        for _ in range(2):
            compiled(parse(IR), (1, 1, 1), [x])
    assert [event.name for event in profile.function_events].count("tanh") == 2


@linux_only
def test_perfs_map_is_written_only_if_asked_for(monkeypatch):
    path, x = Path(f"/tmp/perf-{os.getpid()}.map"), np.ones(1)
    monkeypatch.setattr("bevel.targets.cpu.native.symbols._mapped", [])
    path.unlink(missing_ok=True)
    build(source := Source(IR, lambda: parse(IR)), ["x"], Options())
    assert not path.exists()
    monkeypatch.setenv("BEVEL_SYMBOLS", "perf,gdb")
    executable = build(source, ["x"], Options())
    entries = {
        name: (int(start, 16), int(size, 16)) for start, size, name in map(str.split, path.read_text().splitlines())
    }
    path.unlink()
    assert [entries[x][0] for x in ("bevel::tanh", "bevel::tanh::check")] == [
        executable.library[x] for x in ("run", "check")
    ]
    executable.launch(1, 1, 1, [x])
    assert entries["bevel::tanh"][1] > 0 and x[0] == pytest.approx(np.tanh(1))
    monkeypatch.setenv("BEVEL_SYMBOLS", "1")
    with pytest.raises(bevel.BevelError, match="BEVEL_SYMBOLS is `1`"):
        build(source, ["x"], Options())


@linux_only
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_a_kernel_by_its_name():
    program = f"import harness, numpy; harness.compiled(harness.parse({IR!r}), (1, 1, 1), [numpy.ones(1)])"
    orders = "set breakpoint pending on", "break bevel::tanh", "run", "backtrace 1"
    command = [
        "gdb",
        "-batch",
        "-nx",
        "--readnever",
        *(f"-ex={x}" for x in orders),
        "--args",
        sys.executable,
        "-c",
        program,
    ]
    said = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)
    if "ptrace" in said.stderr:
        pytest.skip("gdb may not trace here")
    assert said.stdout.splitlines()[-1].endswith("in bevel::tanh ()"), said
