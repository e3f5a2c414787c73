"""Damaged input gives a result, or an error that is the input's and names its line."""

import random
from collections import Counter
from pathlib import Path

import generator
import pytest
from harness import kernel_of
from mutations import mutated_python, mutated_text

from bevel import BevelError
from bevel.driver import targets
from bevel.ir.printer import to_text
from bevel.ir.verifier import verify
from bevel.passes.runner import Options
from bevel.tools.fix.command import fixed
from bevel.tools.fix.finder import Level
from bevel.tools.fix.source_file import SourceFile
from bevel.tools.lowering import emit_stage, read_text

ROOT = Path(__file__).parents[1]
TTIR = (ROOT / "tests/data/scale.ttir").read_text()


def outcomes(count, attempt):
    found = Counter()
    for seed in range(count):
        try:
            found[attempt(random.Random(seed))] += 1
        except BevelError as error:
            assert error.name != "internal" and error.location, f"seed {seed}: {error}"
            found["refused"] += 1
    return found


@pytest.mark.parametrize("suffix", ["ttir", "ir"])
def test_damaged_text(suffix):
    texts = [TTIR]
    if suffix == "ir":
        texts = [(ROOT / "tests/data/format1.ir").read_text(), to_text(read_text(TTIR, "scale.ttir"))]
        texts.append(min((to_text(generator.Case(seed).kernel) for seed in range(8)), key=len))

    def attempt(rng):
        verify(kernel := read_text(mutated_text(rng, texts), f"kernel.{suffix}"))
        if rng.random() > 0.2:
            return "read"
        target = rng.choice(["cpu", "cpu", "cuda", "ascend-a2"])
        emit_stage(kernel, target, "asm" if target == "cpu" else "source", Options()).encode()
        return "compiled"

    found = outcomes(300, attempt)
    assert min(found["read"], found["compiled"], found["refused"]) > 1


def test_damaged_python(tmp_path):
    sources = [(ROOT / f"examples/triton/{name}.py").read_text() for name in ("rms_norm", "softmax", "attention")]

    def attempt(rng):
        (path := tmp_path / "kernel.py").write_text(mutated_python(rng, sources), encoding="utf-8")
        return "fixed" if fixed(SourceFile(path), rng.choice([*Level]))[0].fixes else "left"

    found = outcomes(80, attempt)
    assert min(found["fixed"], found["left"]) > 3


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%t = thread_id : i32", "belongs to one target's passes"),
        ("store %p, 1 <shape=[], distinct>", "its attribute `distinct`"),
        ("%t = load %p : i32[N]", "left open"),
    ],
)
def test_a_pipeline_refuses_text_that_no_front_end_makes(line, complaint):
    targets.declare_ops()
    with pytest.raises(BevelError, match=complaint) as refusal:
        emit_stage(kernel_of("%p: *i32", line), "cpu", "source", Options())
    assert (refusal.value.name, refusal.value.location.line) == ("bad-pipeline", 3)
