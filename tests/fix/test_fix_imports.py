"""`fix` finds out what `tl` and `triton` are from the source of other modules, and says what it could not read."""

import textwrap

import pytest

from bevel.tools.fix.command import fix_paths

KERNEL = """
@triton.jit
def total(p, out, n, B: tl.constexpr):
    i = tl.arange(0, B)
    x = tl.load(p + i, mask=i < n, other=0.0).to(tl.float32)
    tl.store(out, tl.sum(tl.where(i < n, x, 0.0)))
"""
REAL = "import triton\nimport triton.language as tl\n"
INDENTED = textwrap.indent(REAL, "    ")
FROM_COMPAT = "from mylib.compat import tl, triton"
NOT_LANGUAGE = "`tl` is bound to something other than `triton.language`"


@pytest.fixture
def run(tmp_path, capsys):
    """Checks `mylib/ops/k.py`, beside these other files of the package. `ops` has no `__init__.py`."""

    def check(imports, files, kernel=KERNEL, root=""):
        for name, text in {"__init__.py": "", **files, "ops/k.py": f"{imports}\n{kernel}"}.items():
            (path := tmp_path / root / "mylib" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\nraise SystemExit('this must not run')\n")
        return fix_paths([path], check=True), capsys.readouterr().out.replace(str(path), "k.py").splitlines()

    return check


@pytest.mark.parametrize(
    "imports, files",
    [
        (FROM_COMPAT, {"compat.py": REAL}),
        (FROM_COMPAT, {"compat/__init__.py": "from .a import *", "compat/a.py": REAL}),
        (FROM_COMPAT, {"compat.py": "import triton\ntl: object = triton.language"}),
        (FROM_COMPAT, {"compat.py": f"if HAS:\n{INDENTED}else:\n    triton = Fake()\n    tl = Fake()"}),
        (FROM_COMPAT, {"compat.py": f"try:\n{INDENTED}except ImportError:\n    triton = tl = None"}),
        (FROM_COMPAT, {"compat.py": f"try:\n{INDENTED}except ImportError:\n    class tl: pass"}),
        (FROM_COMPAT, {"compat.py": "import triton\ntl = importlib.import_module('triton.language')"}),
        ("from ..compat import tl, triton", {"compat.py": REAL}),
        ("from .. import tl, triton", {"__init__.py": "from . import compat\n" + FROM_COMPAT, "compat.py": REAL}),
        ("from mylib.compat import *", {"compat.py": REAL}),
        ("import triton\nfrom mylib.compat import L as tl", {"compat.py": "from triton import language as L"}),
        ("import triton\nfrom mylib import tl", {"tl.py": "from triton.language import *"}),
        ("import mylib.compat\ntl = mylib.compat.tl\ntriton = mylib.compat.triton", {"compat.py": REAL}),
    ],
)
def test_reexports_are_followed(run, imports, files):
    status, lines = run(imports, files)
    assert (status, lines[1:]) == (1, ["Read 1 kernel.", "Would remove 1 operation in 1 of 1 file."])


def test_a_module_may_be_named_in_the_kernel(run):
    kernel = KERNEL.replace("tl.", "compat.tl.").replace("triton.", "compat.triton.")
    assert run("from mylib import compat", {"compat.py": REAL}, kernel)[0] == 1


def test_an_installed_module_is_read_too(run, tmp_path, monkeypatch):
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed/other.py").write_text("import triton\nimport numpy as tl")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    assert run("from other import tl, triton", {}, root="src")[0] == 0


@pytest.mark.parametrize(
    "files",
    [{}, {"compat.py": "def f(:"}, {"compat.py": "def __getattr__(name): ..."}, {"compat.py": FROM_COMPAT}],
    ids=["missing", "unparsable", "lazy", "circular"],
)
def test_without_source_the_names_are_believed_and_the_summary_says_so(run, files):
    status, lines = run(FROM_COMPAT, files)
    assert status == 1 and lines[1].startswith("Took `tl` and `triton` from `mylib.compat` to be Triton's")


@pytest.mark.parametrize(
    "imports, compat",
    [
        (FROM_COMPAT, "import triton\nimport numpy as tl"),
        (FROM_COMPAT, "import triton\nfrom elsewhere import language as tl"),
        (FROM_COMPAT, "import triton\nfrom triton.experimental.gluon import language as tl"),
        (FROM_COMPAT, "import triton\nclass tl: pass"),
        (FROM_COMPAT, REAL + "tl = Wrapper(tl)"),
        (FROM_COMPAT, f"if HAS:\n{INDENTED}    tl = Wrapper(tl)\nelse:\n    triton = None"),
        (FROM_COMPAT, f"try:\n{INDENTED}except ImportError:\n    pass\nelse:\n    tl = Wrapper(tl)"),
        (FROM_COMPAT, f"if HAS:\n{INDENTED}else:\n    import numpy as tl"),
        (FROM_COMPAT, REAL + "def swap():\n    global tl\n    tl = 1"),
        (REAL + "from mylib.compat import *", "import numpy as tl"),
        ("import triton\nimport elsewhere.tl as tl", ""),
    ],
)
def test_another_tl_is_left_alone_and_named(run, imports, compat):
    status, lines = run(imports, {"compat.py": compat})
    assert status == 0 and lines[0].endswith(f"could not read `total`: {NOT_LANGUAGE}")
    assert lines[1] == "Read 0 kernels, and could not read 1."


@pytest.mark.parametrize("compat, status", [("pick = tl.where", 1), ("pick = tl.where\nif FAST:\n    pick = f()", 0)])
def test_a_function_is_followed_if_all_its_bindings_agree(run, compat, status):
    kernel = KERNEL.replace("tl.where", "pick")
    assert run(FROM_COMPAT + ", pick", {"compat.py": REAL + compat}, kernel)[0] == status


def test_the_summary_counts_kernels_and_names_those_not_read(run):
    kernels = [
        "@triton.jit\ndef plain(p):\n    tl.store(p, 1)\n",
        KERNEL + "    t = [x for _ in range(2)]\n",
        KERNEL.replace("triton.jit", "gluon.jit"),
        KERNEL.replace("triton.jit", "mine"),
        "@numba.jit\ndef not_a_kernel(x):\n    return x\n",
    ]
    assert run(REAL + "from triton.experimental import gluon", {}, "".join(kernels)) == (
        0,
        [
            "k.py:13: could not read `total`: it has a comprehension",
            "k.py:16: could not read `total`: it is written in Gluon",
            "k.py:22: could not read `total`: its innermost decorator is not `triton.jit`",
            "Read 1 kernel, and could not read 3.",
            "Nothing to remove in 1 file.",
        ],
    )
