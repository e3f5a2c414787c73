"""How `fix` treats files: their text, their bytes, and those that are bad."""

import os
import subprocess
import sys

import pytest

from bevel.tools.fix.command import fix_paths

HEAD = """\
import triton
import triton.language as tl

@triton.jit
def kernel(a, n, C: tl.constexpr):
    i = tl.arange(0, 8)  # café
    m = i < n
    x = tl.load(a + i, m, 0.0).to(tl.float32)
"""
TAIL = "    tl.store(a + i, x)\n"
BEFORE, AFTER = (HEAD + f"    é = {value}\n    x = é\n" + TAIL for value in ("tl.where(m, x, 0.0)", "x"))

UNPARSABLE = {
    "a.py": b"def f(:\n",
    "b.py": b"\xff\xfe\x00",
    "c.py": b"# coding: nope\n",
    "d.py": b"x = \0",
    "e.py": b"(" * 999,
    "old.py": b"import tritonclient  # for a triton server\nprint 'ctl.run()'\n",
}


def bevel(*args, cwd, before=""):
    code = f"{before}\nfrom bevel.cli.main import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, "fix", *args], capture_output=True, text=True, cwd=cwd)


@pytest.mark.parametrize(
    "before, after",
    [
        ("    x = tl.where(m, x, 0.0)\n", ""),
        ("    x *= m\n", ""),
        ("    x = (tl.where(m, x, 0.0))  # why\n", "    # why\n"),
        ("    if C:\n        x = tl.where(m, x, 0.0)\n        x *= m\n", "    if C:\n        pass\n"),
        ("    if C: x = tl.where(m, x, 0.0)\n", "    if C: pass\n"),
        ("    x = tl.where(m, x, 0.0); n += 1\n", "    pass; n += 1\n"),
        ("    x, n = tl.where(m, x, 0.0), n\n", ""),
        (
            "    x = tl.where(  # one\n        m,\n        x  *  x,  # two\n        0.0,\n    )  # three\n",
            "    # one\n    # two\n    x = x  *  x  # three\n",
        ),
        ("    x = tl.where(m, x  # in\n        + x, 0.0)\n", "    x = (x  # in\n        + x)\n"),
        ("    x = (x\n        + x) * m\n", "    x = (x\n        + x)\n"),
        ("    x = tl.exp((x + x) * m)\n", "    x = tl.exp(x + x)\n"),
        ("    x = \\\n        tl.where(m, x + x, 0.0)\n", "    x = \\\n        x + x\n"),
        ("    x = tl.where(m, x + x, 0.0).to(tl.float32)\n", "    x = (x + x).to(tl.float32)\n"),
        (
            "    x = x * tl.where(m, 1.0, 0.0).to(x.dtype) if C else tl.where(m, x + x, 0.0)\n",
            "    x = x if C else (x + x)\n",
        ),
    ],
)
def test_text(tmp_path, before, after):
    path = tmp_path / "k.py"
    path.write_bytes((HEAD + before + TAIL).encode())
    assert fix_paths([path]) == 0
    assert path.read_bytes().decode() == HEAD + after + TAIL
    assert fix_paths([path], check=True) == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n", 5).encode(),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
        lambda text: ("# a form feed\n\f\n# and a line separator: \u2028\n" + text).encode(),
    ],
)
def test_bytes(tmp_path, save):
    path = tmp_path / "k.py"
    path.write_bytes(save(BEFORE))
    assert fix_paths([path]) == 0
    assert path.read_bytes() == save(AFTER)


def test_links_and_modes_stay_and_other_folders_are_skipped(tmp_path):
    for name in ("real/k.py", ".git/k.py", "env/k.py", "env/pyvenv.cfg", "real/k.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(BEFORE.encode())
    (tmp_path / "real/k.py").chmod(0o751)
    (tmp_path / "link.py").symlink_to("real/k.py")
    assert fix_paths([tmp_path]) == 0
    changed = [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() != BEFORE.encode()]
    assert sorted(changed) == [tmp_path / "link.py", tmp_path / "real/k.py"]
    assert (tmp_path / "link.py").is_symlink() and (tmp_path / "real/k.py").stat().st_mode & 0o777 == 0o751


def test_a_failed_write_leaves_the_file_whole(tmp_path, monkeypatch, capsys):
    def full(handle):
        raise OSError(28, "No space left on device")

    (tmp_path / "k.py").write_bytes(BEFORE.encode())
    monkeypatch.setattr(os, "fsync", full)
    assert fix_paths([tmp_path]) == 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [BEFORE.encode()]
    assert "No space left on device" in capsys.readouterr().err


def test_bad_files_are_named_and_the_rest_are_done(tmp_path):
    bad = {name: data + b"\nfrom mylib import tl\n" for name, data in UNPARSABLE.items()}
    bad["f.py"] = BEFORE.encode("utf-16")
    for name, data in {**bad, "empty.py": b"", "z.py": BEFORE.encode()}.items():
        (tmp_path / name).write_bytes(data)
    done = bevel(".", "missing.py", cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(f"`{name}`" in done.stderr for name in [*bad, "missing.py"])
    assert (tmp_path / "z.py").read_bytes() == AFTER.encode()


def test_an_unparsable_file_with_no_triton_does_not_fail_the_hook(tmp_path, capsys):
    for name, data in {**UNPARSABLE, "z.py": AFTER.encode()}.items():
        (tmp_path / name).write_bytes(data)
    assert fix_paths(sorted(tmp_path.iterdir()), check=True) == 0
    said = "Read 1 kernel. Skipped 6 unparsable files with no Triton.\nNothing to remove in 1 file.\n"
    assert capsys.readouterr() == (said, "")


def test_diff_and_check_write_nothing_and_run_nothing(tmp_path):
    text = (BEFORE + "open('ran', 'w')\n").encode()
    (tmp_path / "k.py").write_bytes(text)
    done = bevel("--diff", "k.py", cwd=tmp_path, before="import sys; sys.modules.update(triton=None, torch=None)")
    assert done.returncode == 0 and done.stdout.startswith("--- k.py\n+++ k.py\n@@ ")
    assert "\n-    é = tl.where(m, x, 0.0)\n+    é = x\n" in done.stdout
    assert done.stderr.startswith("k.py:9:9: x is 0.0 wherever m is false: loaded with other=0.0 at line 8\n")
    assert bevel("--check", "k.py", cwd=tmp_path).returncode == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [text]


def test_the_summary_counts_what_float32_would_add(tmp_path, capsys):
    (tmp_path / "k.py").write_bytes(
        (BEFORE + "    tl.store(a + i, tl.where(m, tl.load(a + i, m, 0.0), 0.0))\n").encode()
    )
    assert (fix_paths([tmp_path]), fix_paths([tmp_path], check=True)) == (0, 0)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Read 1 kernel.",
        "Removed 1 operation in 1 of 1 file. --assume-float32 would remove 1 more.",
        "Read 1 kernel.",
        "Nothing to remove in 1 file. --assume-float32 would remove 1.",
    ]
    assert bevel("--assume-float32", "k.py", cwd=tmp_path).stdout.endswith("Removed 1 operation in 1 of 1 file.\n")
