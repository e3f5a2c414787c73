"""Common ways to clear dead lanes. Each kernel is run as written and as fixed, on awkward data of several types."""

import itertools
import runpy
import textwrap

import numpy as np
import pytest

from bevel.tools.fix.command import fixed
from bevel.tools.fix.finder import Level
from bevel.tools.fix.source_file import SourceFile

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

BLOCK, INF, NAN = 8, float("inf"), float("nan")
HEAD = """\
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["n"])
def kernel(p, q, out, n, s, B: tl.constexpr):
    i = tl.arange(0, B)
    m = i < n
    a = tl.load(p + i, m, 0.0)
    b = tl.load(q + i, m, 0.0)
    x = a.to(tl.float32)
    w = tl.load(q + i).to(tl.float32)
    low = tl.load(p + i, m, -float("inf")).to(tl.float32)
    acc = tl.zeros((B,), tl.float32)
"""
LOOP = "for k in range(n):\n    "
# Each gives what comes before, the expression, and what it becomes.
FOR_ANY_TYPE = [
    ("", "a * b * m", "a * b"),
    ("", "tl.sum(a * b * m.to(a.dtype))", "tl.sum(a * b)"),
    ("", "w + a * b * m", "w + a * b"),
    ("", "1 / (x * w * m)", "1 / (x * w)"),
    ("", "(x * s / w - x * w) * m", "x * s / w - x * w"),
    ("", "tl.where(m, tl.clamp(a, -1.0, 1.0), 0.0)", "tl.clamp(a, -1.0, 1.0)"),
    ("", "tl.where(m, tl.clamp(a, 0.0, 100.1), 0.0)", "tl.clamp(a, 0.0, 100.1)"),
    ("", "tl.where(m, tl.clamp(x, 0.5, 2), 0.5)", "tl.clamp(x, 0.5, 2)"),
    ("", "tl.where(m, tl.minimum(a, 0.3), 0.0)", "tl.minimum(a, 0.3)"),
    (LOOP + "acc += tl.load(q + i, m, 0.0)", "tl.where(m, acc, 0.0)", "acc"),
    (LOOP + "acc = acc * 0.5 - x", "tl.where(m, acc, 0.0)", "acc"),
    (LOOP + "for j in range(n):\n        if j < k:\n            acc += x * x", "tl.where(m, acc, 0.0)", "acc"),
]
FOR_FLOATS = [
    ("", "tl.exp(low) * m", "tl.exp(low)"),
    ("", "tl.exp(low - tl.max(low, 0)) * m", "tl.exp(low - tl.max(low, 0))"),
    ("", "tl.exp2((low - w) * 1.44) / s * m.to(tl.float32)", "tl.exp2((low - w) * 1.44) / s"),
    ("for k in tl.static_range(2):\n    acc += x", "tl.where(m, acc, 0.0)", "acc"),
]
FOR_FLOAT32 = [("e = tl.exp(tl.load(p + i, m, -float('inf')))", "tl.sum(e * m)", "tl.sum(e)")]
# Here the last is tempting, and the run shows that it is wrong.
NEEDED = [
    ("", "tl.sum(a * b * m)", "tl.sum(a * b)"),
    ("", "tl.where(m, x * w, 0.0)", "x * w"),
    ("", "(x * w + 1) * m", "x * w + 1"),
    ("", "tl.maximum(x * w, s) * m", "tl.maximum(x * w, s)"),
    ("", "x * w * tl.where(m, 1.0, -1.0)", "x * w"),
    ("", "tl.where(m, tl.clamp(x, 0.5, 2.0), 0.0)", "tl.clamp(x, 0.5, 2.0)"),
    ("", "tl.where(m, tl.clamp(x, s, 9.0), 0.0)", "tl.clamp(x, s, 9.0)"),
    ("", "tl.where(m, tl.maximum(a, 0.3), 0.0)", "tl.maximum(a, 0.3)"),
    ("", "tl.where(m, tl.exp(low - tl.max(low, 0)), 0.0)", "tl.exp(low - tl.max(low, 0))"),
    ("", "tl.exp(low * s) * m", "tl.exp(low * s)"),
    ("", "tl.exp(w - low) * m", "tl.exp(w - low)"),
    (LOOP + "acc += x * w", "tl.where(m, acc, 0.0)", "acc"),
    (LOOP + "acc = acc * -0.5 + x * -1.0", "tl.where(m, acc, 0.0)", "acc"),
    (LOOP + "for j in range(2):\n        acc += x\n    acc += k", "tl.where(m, acc, 0.0)", "acc"),
    ("for k in tl.static_range(2):\n    acc = acc + x + k", "tl.where(m, acc, 0.0)", "acc"),
]
DATA = [
    [0.3, -1.7, 251.0, 0.011, 5.3, -0.9, 1.1, 77.0],
    [-0.0, INF, NAN, 2.0, -INF, NAN, -3.0, INF],
    [-INF, -INF, -INF, 0.0, -0.0, 1.0, 0.0, -2.0],
]


def source(cases, column):
    lines = (
        f"acc = tl.zeros_like(x)\n{case[0]}\ntl.store(out + {row} * B + i, {case[column]})\n"
        for row, case in enumerate(cases)
    )
    return HEAD + textwrap.indent("".join(lines), "    ")


def fix(text, level, path):
    path.write_text(text)
    return fixed(SourceFile(path), level)[1].decode()


def bits(text, dtypes, path):
    """By launch, then by case."""
    path.write_text(text)
    kernel, seen = runpy.run_path(str(path))["kernel"], []
    for dtype, (p, q), (n, s) in itertools.product(dtypes, [(0, 0), (0, 1), (1, 2), (2, 1)], [(3, -2.5), (6, 4.0)]):
        out = torch.full((text.count("tl.store"), BLOCK), 7.0, dtype=torch.float64)
        kernel[(1,)](*(torch.tensor(DATA[at]).to(dtype) for at in (p, q)), out, n, s, BLOCK)
        seen.append(torch.where(out.isnan(), NAN, out).numpy().view(np.int64))
    return np.array(seen)


@pytest.mark.parametrize(
    "cases, level, dtypes",
    [
        (FOR_ANY_TYPE, Level.EXACT, [torch.float32, torch.bfloat16, torch.int8]),
        (FOR_FLOATS, Level.FLOAT32, [torch.float32, torch.float16]),
        (FOR_FLOAT32, Level.FLOAT32, [torch.float32]),
    ],
)
def test_removed_and_no_bit_changes(cases, level, dtypes, tmp_path, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", "reference")
    before = source(cases, 1)
    after = fix(before, level, tmp_path / "k.py")
    assert after == source(cases, 2)
    assert (bits(after, dtypes, tmp_path / "after.py") == bits(before, dtypes, tmp_path / "before.py")).all()


def test_kept_since_some_bit_would_change(tmp_path, monkeypatch):
    monkeypatch.setenv("BEVEL_TARGET", "reference")
    before, dtypes = source(NEEDED, 1), [torch.bfloat16]
    for text in (before, before + "kernel[(1,)]()\n"):
        assert fix(text, Level.FLOAT32, tmp_path / "k.py") == text
    differs = bits(before, dtypes, tmp_path / "before.py") != bits(source(NEEDED, 2), dtypes, tmp_path / "after.py")
    assert differs.any(axis=(0, 2)).tolist() == [True] * len(NEEDED)


def test_the_optimiser_keeps_every_bit_of_the_dead_lanes(tmp_path, monkeypatch):
    """It uses the same facts. In live lanes, its sums and its `exp` may differ in the last bit."""
    text, results = source([case for case in FOR_ANY_TYPE + FOR_FLOATS + NEEDED if "sum" not in case[1]], 1), []
    for target in ("reference", "cpu"):
        monkeypatch.setenv("BEVEL_TARGET", target)
        results.append(bits(text, [torch.float32], tmp_path / f"{target}.py")[..., 6:])
    assert (results[0] == results[1]).all()
