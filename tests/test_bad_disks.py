"""A full disk, a kill and damage: in Triton's cache, and in the files that the commands write."""

import contextlib
import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from bevel import BevelError
from bevel.runtime.files import write_output

IR = Path(__file__).parent / "data/format1.ir"


@contextlib.contextmanager
def full_disk(room=16):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch("sys.dont_write_bytecode", True):  # or an import would leave half a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fill(x, VALUE: tl.constexpr, UNUSED: tl.constexpr = 0):
    tl.store(x, VALUE)


def filled(value):
    """Through new functions, which have only the disk's cache to go by."""
    x, configs = torch.zeros(1, dtype=torch.int32), [triton.Config({"VALUE": value, "UNUSED": n}) for n in (1, 2)]
    triton.autotune(configs, key=[], cache_results=True)(triton.jit(fill))[(1,)](x)
    return x.item()


@pytest.fixture
def caches(tmp_path, monkeypatch):
    for name in ("BEVEL", "TRITON"):
        monkeypatch.setenv(f"{name}_CACHE_DIR", str(tmp_path / name))
    return tmp_path


def test_tritons_cache_is_used_while_it_is_whole(caches, monkeypatch):
    assert filled(5) == 5
    monkeypatch.setattr(triton.compiler.ASTSource, "make_ir", None)
    assert filled(5) == 5


@pytest.mark.parametrize("pattern", ["fill.json", "__grp__*", "*.source", "*.bevel", "*.digest", "*.autotune.json"])
def test_damage_to_tritons_cache_costs_a_compile(caches, pattern):
    filled(5)
    for garbage in (b"", b"\xff\xfe", b"[1, 2"):
        paths = list(caches.glob(f"TRITON/*/{pattern}"))
        assert paths
        for path in paths:
            path.write_bytes(garbage)
        assert filled(5) == 5


def test_another_kernel_in_tritons_cache_is_not_run(caches):
    def stored(value):
        triton.jit(fill)[(1,)](x := torch.zeros(1, dtype=torch.int32), value)
        return x.item()

    stored(5), stored(6)
    one, other = caches.glob("TRITON/*/*.bevel")
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second), other.write_bytes(first)
    assert (stored(5), stored(6)) == (5, 6)


def test_kernels_run_when_no_cache_can_be_made(caches):
    for name in ("BEVEL", "TRITON"):
        (caches / name).write_text("a file is in the way")
    assert filled(7) == 7


def test_kernels_run_on_a_full_disk_and_leave_nothing(caches):
    with full_disk():
        result = filled(8)
    assert result == 8
    assert [path for path in caches.rglob("*") if path.is_file()] == []


def test_a_full_disk_leaves_the_old_output(tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with pytest.raises(BevelError, match=r"cannot write `.*report\.html`: File too large"), full_disk():
        write_output(path, "new" * 100)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_a_kill_leaves_the_old_output(tmp_path):
    (path := tmp_path / "out.ir").write_text("old")
    code = "import os; from bevel.cli.main import main; os.fsync = lambda _: os.kill(os.getpid(), 9); main()"
    assert (
        subprocess.run([sys.executable, "-c", code, "opt", "-o", path, IR], timeout=120).returncode == -signal.SIGKILL
    )
    assert path.read_text() == "old"


def test_an_output_keeps_its_link_and_its_mode_and_may_be_a_pipe(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (tmp_path / "link").symlink_to(real)
    write_output(tmp_path / "link", "new")
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("new", 0o640)
    reading, writing = os.pipe()
    with open(reading) as pipe:
        write_output(Path(f"/dev/fd/{writing}"), "new")
        os.close(writing)
        assert pipe.read() == "new"


@pytest.mark.parametrize("args", [["opt", IR], ["explain", IR.parents[2] / "examples/tile/add.py"]], ids=lambda x: x[0])
def test_standard_output_on_a_full_disk_is_an_error(args):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "bevel", *args]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr == "error[bad-file]: cannot write to standard output: No space left on device\n"
