"""Source as Windows and Chinese editors save it, in every command, on a terminal that takes only ASCII too."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bevel
from bevel.ir.printer import to_text
from bevel.tools.lowering import read_file

DATA = Path(__file__).parent / "data"
TILE = """\
import numpy as np, bevel, bevel.language as T  # 注释
@bevel.jit
def 核(输入):
\t输入: T.Tensor((8,), T.float32)
\twith T.Kernel(2) as 块:
\t\t和 = 块 + 1; 输入[0] = 和
核(np.ones(8, np.float32))
"""
TRITON = """\
import triton, triton.language as tl  # 注释
@triton.jit
def copy(输入, 输出, n):
\ti = tl.arange(0, 16)
\t值 = tl.load(输入 + i, mask=i < n, other=0.0)
\t和 = 值 + 1; tl.store(输出 + i, 和)
"""
FORMS = {
    "BOM and CRLF": lambda text: ("\n" + text).replace("\n", "\r\n").encode("utf-8-sig"),
    "GBK": lambda text: ("# coding: gbk\n" + text).encode("gbk"),
}


def saved(folder, name, text, form):
    (path := folder / "目录 a" / name).parent.mkdir(exist_ok=True)
    path.write_bytes(FORMS[form](text))
    return path


def command(*args, **more):
    """In a locale that knows only ASCII, for its file names too."""
    env = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    return subprocess.run([sys.executable, "-m", "bevel", *args], capture_output=True, env=env, timeout=120, **more)


@pytest.mark.parametrize("form", FORMS)
def test_a_triton_kernel_keeps_its_columns_and_its_names(tmp_path, form):
    kernel = runpy.run_path(str(path := saved(tmp_path, "甲 b.py", TRITON, form)))["copy"]
    args = torch.ones(10), torch.zeros(16)[:10], 10
    with bevel.checking(raises=False) as checker:
        kernel[(1,)](*args)
    (finding,) = checker.findings
    assert finding.location[:2] == (str(path), 7)
    # Triton's versions point at the call, or at its last argument.
    assert TRITON.splitlines()[5][finding.location.column - 1 :] in ("tl.store(输出 + i, 和)", "和)")
    first = bevel.lower_trace(kernel, *args)[0].before
    assert [param.name for param in first.params] == ["输入", "输出", "n"]
    assert "值" in {result.name for op in first.body.walk() for result in op.results}


def test_the_caret_allows_for_tabs_and_wide_characters(tmp_path):
    with bevel.checking(raises=False) as checker:
        runpy.run_path(str(saved(tmp_path, "甲 b.py", TILE, "GBK")))
    assert str(checker.findings[0]).splitlines()[3:5] == [
        "7 |         和 = 块 + 1; 输入[0] = 和",
        "  |                      ^",
    ]


def test_check_and_explain_on_an_ascii_terminal(tmp_path):
    path = saved(tmp_path, "甲 b.py", TILE, "BOM and CRLF")
    done = command("check", "--sarif", "out.json", path, cwd=tmp_path)
    source, caret = done.stderr.decode("ascii").splitlines()[3:5]
    assert (done.returncode, source[caret.index("^") :]) == (1, r"\u8f93\u5165[0] = \u548c")
    place = json.loads((tmp_path / "out.json").read_text())["runs"][0]["results"][0]["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "%E7%9B%AE%E5%BD%95%20a/%E7%94%B2%20b.py"
    assert place["region"] == {"startLine": 7, "startColumn": 14}
    assert rb"4 | def \u6838(\u8f93\u5165):" in command("explain", path).stdout


@pytest.mark.parametrize("name", ["scale.ttir", "format1.ir"])
def test_ir_text_reads_the_same(tmp_path, name):
    text = "// 注释\n" + (DATA / name).read_text().replace("  ", "\t")
    assert to_text(read_file(saved(tmp_path, name, text, "BOM and CRLF"))) == to_text(read_file(DATA / name))


def test_standard_input_may_be_utf_16():
    done = command("opt", "-", input=(DATA / "format1.ir").read_text().encode("utf-16"))
    assert done.stdout.decode() == to_text(read_file(DATA / "format1.ir"))
