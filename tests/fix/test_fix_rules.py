"""What `fix` removes, and the look-alikes that it must keep. `# -> E` says what a line becomes."""

import re
import textwrap

import pytest

from bevel.tools.fix.command import fixed
from bevel.tools.fix.finder import Level
from bevel.tools.fix.source_file import SourceFile

HEAD = """\
import triton
import triton.language as tl
from elsewhere import mystery

@triton.jit
def twice(x):
    return x + x

def launch(*args):
    return kernel[(1,)](*args)

@triton.jit
def kernel(a, out, n, s, C: tl.constexpr, B: tl.constexpr):
    i = tl.arange(0, B)
    m = i < n
    x = tl.load(a + i, mask=m, other=0.0).to(tl.float32)
"""


@pytest.fixture
def run(tmp_path):
    def fix(text, level=Level.EXACT):
        path = tmp_path / "k.py"
        path.write_text(text)
        search, data = fixed(SourceFile(path), level)
        path.write_bytes(data)
        assert fixed(SourceFile(path), level)[1] == data
        return search.fixes, data.decode()

    return fix


def kernel(body):
    return HEAD + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ") + "\n    tl.store(out + i, y)\n"


def expected(text):
    return re.sub(r"= .*  # -> (.*)", r"= \1  # -> \1", text)


REMOVED = {
    "where": "y = tl.where(m, x * x, 0.0)  # -> x * x",
    "keywords": "y = tl.where(y=0, x=x, condition=m)  # -> x",
    "opposite mask": "y = tl.where(i >= n, 0.0, x)  # -> x",
    "promoted by what it meets": "z = tl.load(a + i, m, 0.0)\ny = x + tl.where(m, z, 0.0)  # -> x + z",
    "one of two promotions": """
        z = tl.load(a + i, m, 0.0)
        y = tl.where(m, z, x) * m.to(tl.float32)  # -> tl.where(m, z, x)""",
    "unused lanes of a product": "z = (x + 1) * m  # -> x + 1\ntl.store(out + i, z, m)\ny = x",
    "unrolled sum": "z = x\nfor t in tl.static_range(C):\n    z += x\ny = tl.where(m, z, 0.0)  # -> z",
    "beside a star": "mystery(*(x, m))\ny = tl.where(m, x, 0.0)  # -> x",
    "helper": "y = tl.where(m, twice(x), 0.0)  # -> twice(x)",
    "mask product": "y = m * x  # -> x",
    "column of masks": """
        u = tl.load(a + i[:, None] + i, m[:, None], 0).to(tl.float32)
        y = u * m.to(u.dtype)[:, None]  # -> u""",
    "promotion stays": "y = (x + x).to(tl.float16) * m.to(tl.float32)  # -> (x + x).to(tl.float16).to(tl.float32)",
    "brackets": "y = s * tl.where(m, x + x, 0.0)  # -> s * (x + x)",
    "no brackets": "y = s + tl.where(m, x * x, 0.0)  # -> s + x * x",
    "order of a sum": "y = s + tl.where(m, x + x, 0.0)  # -> s + (x + x)",
    "nested": "y = tl.where(m, tl.where(m, x + x, 0.0), 0.0) * s  # -> (x + x) * s",
    "abs": "y = tl.abs(tl.exp(x))  # -> tl.exp(x)",
    "maximum": "y = tl.maximum(i, 0)  # -> i",
    "clamp": "y = tl.clamp(tl.where(m, 0.5, 0.25), 0.0, 1.0)  # -> tl.where(m, 0.5, 0.25)",
    "both arms": "if C:\n    x = x * x\ny = tl.where(m, x, 0.0)  # -> x",
    "round a loop": "z = x\nfor t in range(n):\n    z += x\ny = tl.where(m, z, 0.0)  # -> z",
    "while loop": "z = x\nwhile mystery():\n    z += x\ny = tl.where(m, z, 0.0)  # -> z",
    "unused lanes": "z = tl.where(m, x + 1, 0.0)  # -> x + 1\ntl.atomic_add(out + i, z, mask=m)\ny = x",
    "the second of two": "z = tl.where(m, x + 1, 0.0)\ny = tl.where(m, z, 0.0)  # -> z",
    "converted at once": "z = tl.load(a + i, m, 0.0)\ny = tl.where(m, z, 0.0).to(tl.float32)  # -> z.to(tl.float32)",
    "only stored": "z = tl.load(a + i, m, 0)\ny = tl.where(m, z, 0)  # -> z",
    "zeros of its own type": "z = tl.load(a + i, m, 0.0)\ny = tl.where(m, z, tl.zeros_like(z)) * s  # -> z * s",
    "block pointer": """
        p = tl.make_block_ptr(a, (n,), (1,), (s,), (B,), (0,))
        z = tl.load(p, boundary_check=(0,), padding_option="zero").to(tl.float32)
        y = tl.where(s + i < n, z, 0.0)  # -> z""",
    "descriptor": """
        z = tl.make_tensor_descriptor(a, [n], [1], [B]).load([s]).to(tl.float32)
        y = tl.where(s + i < n, z, 0.0)  # -> z""",
}
KEPT = {
    "no other": "y = tl.where(m, tl.load(a + i, mask=m).to(tl.float32), 0.0)",
    "no padding": """
        p = tl.make_block_ptr(a, (n,), (1,), (s,), (B,), (0,))
        y = tl.where(s + i < n, tl.load(p, boundary_check=(0,)).to(tl.float32), 0.0)""",
    "may be an integer": "y = tl.where(m, tl.load(a + i, mask=m, other=0), 0.0)",
    "bfloat16 would widen": "y = tl.sum(tl.load(a + i, m, 0.0) * m)",
    "a sum of bools": "z = tl.where(m, tl.load(a + i, m, 0), 0)\ny = z + z",
    "a bool in a loop": "y = i\nfor t in range(n):\n    y = tl.where(m, tl.load(a + i, m, 0), 0)",
    "a bool in a branch": "z = i\nif C:\n    z = tl.where(m, tl.load(a + i, m, 0), 0)\ny = z + z",
    "its type is read": "z = tl.where(m, tl.load(a + i, m, 0), 0)\ny = x.to(z.dtype)",
    "may be a bool": "z = tl.load(a + i) * 1\ny = z + z",
    "may be rounded": "y = tl.where(m, tl.load(a + i, mask=m, other=0.1).to(tl.float32), 0.1)",
    "types of two reductions": "u = x[:, None].to(tl.float16) + x.to(tl.float16)\ny = tl.where(m, u.sum(1), u.max(1))",
    "a weak quotient": "z = tl.where(m, x.to(tl.float16) * (C / 2), 0.0) * m.to(tl.float32)\ny = z * z",
    "broadcast": "y = tl.where(m[:, None] & m[None, :], x[:, None] * x[:, None], x[:, None] * x[:, None])",
    "an unknown shape": "y = tl.where(m | (i < mystery()), x, 0.0)",
    "other axis": "u = tl.load(a + i[:, None] + i, m[:, None], 0.0)\ny = tl.where(m[:, None], tl.trans(u), 0.0)",
    "sign of zero": "y = tl.where(m, -x, 0.0) + tl.where(m, x * -1.0, 0.0) + (x + 0.0) + tl.where(m, x, -0.0)",
    "sum of negative zeros": """
        u = x[:, None] * -1.0 + tl.zeros((B, B), tl.float32) * -1.0
        y = tl.where(m, u.sum(1), x * -1.0)""",
    "zero against zero": "y = tl.abs(tl.maximum(x, 0.0))",
    "approximate function": "y = tl.where(m, tl.exp(x + 1), 2.7182817459106445)",
    "NaN": "y = tl.where(x > 1.0, tl.where(x <= 1.0, 0.0, x), 0.0) + tl.maximum(x * x, 0.0)",
    "one arm": "if C:\n    x = x + 1\ny = tl.where(m, x, 0.0)",
    "early return": "z = tl.where(m, x + 1, 0.0)\nif C:\n    tl.store(out + i, z, m)\n    return\ny = z",
    "an earlier trip": "y = x\nfor t in range(n):\n    k = i < t\n    y = tl.where(k, y + tl.load(a + i, k, 0.0), 0.0)",
    "unrolled": "y = x\nfor t in tl.static_range(C):\n    y = tl.where(m, y, 0.0) + 1",
    "unrolled, and widened": """
        z = x
        for t in tl.static_range(C):
            z = z[:, None] + x
        y = tl.where(m, z, 0.0)""",
    "scan": "y = tl.where(m, tl.cumsum(x), 0.0)",
    "unknown function": "y = tl.where(m, mystery(x), 0.0)\ntl.store(out + i, mystery(tl.where(m, x + 1, 0.0)), m)",
    "divisor": "y = x\ntl.store(out + i, n // tl.where(m, i, 1) + s / tl.where(m, x, 1.0), m)",
    "address": "y = tl.load(a + tl.where(m, i, 0), m, 0.0)",
    "effect": "y = tl.where(m, x, tl.where(mystery(), 0.0, 0.0))",
    "stride": "y = tl.load(a + i * 1)",
    "knob": "scale = 1.0\ny = x * scale",
    "ignored": "y = tl.where(m, x, 0.0)  # bevel: ignore[fix]",
    "not understood": "y = tl.where(m, x, 0.0)\nz = [x for _ in range(2)]",
    "unpacked": "y = tl.where(*(m, x + 1), 0.0)\nz = tl.where(m, x + 2, 0.0)\nmystery(*(z, *(x,)))",
    "shadowed": "tl = mystery\ny = tl.where(m, x, 0.0)",
}
IF_FLOAT32 = {
    name: f"z = tl.load(a + i, m, 0.0)\n{line}"
    for name, line in {
        "a product may wrap": "w = tl.where(m, z, 0.0)  # -> z\ny = w * w",
        "a store would not round": "y = tl.where(m, z, 0.0)  # -> z",
        "two roundings": "y = tl.where(m, z, 0.0).to(tl.float16)  # -> z.to(tl.float16)",
        "a comparison": "y = tl.where(m, z, 0.0) > n  # -> z > n",
        "a factor": "y = z * 1.0  # -> z",
        "float64 would narrow": "y = z * m.to(tl.float32)  # -> z.to(tl.float32)",
        "unused lanes": "y = x\nw = tl.where(m, z + 1, 0.0)  # -> z + 1\ntl.store(out + i, w, m)",
    }.items()
}
IF_FINITE = {
    "product": "y = tl.where(m, x * s, 0.0)  # -> x * s",
    "negation": "y = tl.where(m, -x, 0.0)  # -> -x",
    "sum": "y = x + 0.0  # -> x",
    "maximum": "y = tl.maximum(x * x, 0.0)  # -> x * x",
    "dot": """
        u = tl.load(a + i[:, None] + i, m[:, None], 0.0)
        v = tl.load(a + i[:, None] + i)
        y = tl.where(m[:, None], tl.dot(u, v), 0.0)  # -> tl.dot(u, v)""",
}


@pytest.mark.parametrize("name", REMOVED)
def test_removed(run, name):
    text = kernel(REMOVED[name])
    assert run(text)[1] == expected(text) != text


@pytest.mark.parametrize("name", KEPT)
def test_kept(run, name):
    text = kernel(KEPT[name])
    assert run(text, Level.FLOAT32) == ([], text)


@pytest.mark.parametrize("name", IF_FLOAT32)
def test_what_depends_on_the_dtype_must_be_asked_for(run, name):
    text = kernel(IF_FLOAT32[name])
    assert run(text) == ([], text)
    for level in (Level.FLOAT32, Level.UNSAFE):
        (fix,), result = run(text, level)
        assert result == expected(text) and "float32 or a narrower float" in fix.notes[0]


def test_a_function_that_is_not_launched_may_be_given_tiles(run):
    """If `n` is a tile, it lies along one axis in the first mask and along the other in the second."""
    text = kernel("""
        u = tl.load(a + i[:, None] + i, m[:, None], 0.0).to(tl.float32)
        y = tl.where(m[:, None], u, 0.0)  # -> u
        y += tl.where(i[:, None] < n, u, 0.0)""").replace("kernel[(1,)]", "mystery")
    assert run(text)[1] == expected(text)
    assert [fix.notes for fix in run(text, Level.FLOAT32)[0]] == [
        (),
        ("assumes that `kernel` is launched, and never called with tiles",),
    ]


def test_an_accumulator_that_meets_an_argument_keeps_its_facts_but_not_its_axes(run):
    text = kernel("""
        z = tl.zeros((B,), tl.float32)
        for t in range(C):
            mystery(tl.where(i[:, None] < n, z[:, None], 0.0))
            z += x
        mystery(tl.where(i[:, None] < n, z[:, None], 0.0))
        y = tl.where(m, z, 0.0)  # -> z""").replace("kernel[(1,)]", "mystery")
    assert run(text)[1] == expected(text)
    assert len(run(text, Level.FLOAT32)[0]) == 3


@pytest.mark.parametrize("name", IF_FINITE)
def test_unsafe_fixes_must_be_asked_for(run, name):
    text = kernel(IF_FINITE[name])
    assert run(text, Level.FLOAT32)[1] == text
    (fix,), result = run(text, Level.UNSAFE)
    assert result == expected(text) and fix.notes[0].startswith("unsafe")


@pytest.mark.parametrize("x", ["x / x", "x * tl.log(x)", "x * (1 / x)", "x * float('inf')"])
def test_unsafe_fixes_keep_a_guard_against_a_plain_nan(run, x):
    assert run(kernel(f"y = tl.where(m, {x}, 0.0)"), Level.UNSAFE)[0] == []


def test_reasons_and_assumptions(run):
    fixes, _ = run(
        kernel("y = tl.where(m, x, 0.0)\nz = tl.load(a + i, m, 1.0)\ny += tl.sum(tl.where(m, z, 1.0))"), Level.FLOAT32
    )
    assert [(fix.reason, fix.notes) for fix in fixes] == [
        ("x is 0.0 wherever m is false: loaded with other=0.0 at line 16", ()),
        (
            "z is 1.0 wherever m is false: loaded with other=1.0 at line 18",
            ("assumes that what is loaded at line 18 is float32 or a narrower float",),
        ),
    ]


def test_a_reason_names_no_load_under_another_mask(run):
    (fix,), _ = run(kernel("z = tl.where(i < C, x, 0.0) + 1\ny = tl.where(i < C, z, 1.0)"))
    assert fix.reason == "z is 1.0 wherever i < C is false: an earlier operation has set those lanes"


@pytest.mark.parametrize(
    "imports, jit, prefix, count",
    [
        ("from triton import jit as j, language as L", "j", "L.", 1),
        ("import triton as t", "t.jit(debug=True)", "t.language.", 1),
        ("from triton import jit\nfrom triton.language import where, load, arange, store", "jit", "", 1),
        ("from triton import jit\nfrom triton.language import *", "jit", "", 1),
        ("try:\n    import triton, triton.language as tl\nexcept ImportError:\n    tl = None", "triton.jit", "tl.", 1),
        ("import triton\nimport numpy as tl", "triton.jit", "tl.", 0),
        ("import triton, triton.language as tl\ntl = other()", "triton.jit", "tl.", 0),
        ("import triton.language as tl\nfrom numba import jit", "jit", "tl.", 0),
    ],
)
def test_names_are_followed(run, imports, jit, prefix, count):
    body = "i = @arange(0, 8)\n    @store(a + i, @where(i < n, @load(a + i, i < n, 0.0), 0.0))".replace("@", prefix)
    assert len(run(f"{imports}\n@{jit}\ndef k(a, n):\n    {body}\n", Level.FLOAT32)[0]) == count


def test_a_helper_is_fixed_only_for_every_caller(run):
    helpers = """
@triton.jit
def relies(x, m):
    return tl.where(m, x, 0.0)

@triton.jit
def loads(p, m):
    z = tl.where(m, tl.load(p, m, 0.0), 0.0)  # -> tl.load(p, m, 0.0)
    return z

@triton.jit
def reduces(p, m):
    i = tl.arange(0, 8)
    return tl.where(m, tl.sum(tl.load(p + i[:, None] + i, m, 0.0), 1), 0.0)
"""
    text = kernel("y = relies(x, m) + loads(a + i, m)") + helpers
    assert run(text, Level.FLOAT32)[1] == expected(text)
