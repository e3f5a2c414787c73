"""The printer, the parser and the verifier; and the TTIR reader on text that Triton did not write."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest
from harness import interpreted, kernel_of

from bevel import BevelError
from bevel.frontends.triton.reader import read_ttir
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.ir.types import I32, Type
from bevel.ir.verifier import verify
from bevel.passes.runner import Options, compiler_pass, lower

DATA = Path(__file__).parent / "data"
STORED = (DATA / "format1.ir").read_text()
TTIR = (DATA / "scale.ttir").read_text()


def test_stored_text_of_format_1_still_reads_prints_and_runs():
    kernel = parse(STORED)
    assert to_text(kernel, locations=True) == STORED
    x, out = np.arange(12, dtype=np.float32), np.zeros(2, np.float32)
    interpreted(kernel, (2, 1, 1), [x, out, 6])
    assert out.tolist() == [15, 51]


def test_text_as_editors_save_it():
    assert to_text(parse("\ufeff// a note\r\n" + STORED.replace("\n", "\r\n"))) == to_text(parse(STORED))
    assert to_text(read_ttir("\ufeff" + TTIR.replace("\n", "\r\n"))) == to_text(read_ttir(TTIR))


@pytest.mark.parametrize(
    "text", ["f32(-0.0)", "f32(0x7fc00001)", "f16(-inf)", "bf16(0.100097656)", "f64(0.1)", "i8(-128)"]
)
def test_constants_keep_their_bits(text):
    dtype = text.partition("(")[0]
    assert text in to_text(kernel_of(f"%p: *{dtype}", f"store %p, {text} <shape=[]>"))


def test_types_may_be_symbolic_or_unknown_and_ops_opaque():
    body = """  %x = opaque <text="helper(x)"> : unknown[BLOCK, 1]
  %i = iota : i32[WIDTH]
  %row = reshape %i : i32[1, WIDTH]
  %sum = add %x, %row : unknown[BLOCK, WIDTH]"""
    kernel = kernel_of("%n: i32", body)
    verify(kernel)
    assert body in to_text(kernel)
    with pytest.raises(BevelError, match="`helper\\(x\\)` has no known meaning"):
        interpreted(kernel, (1, 1, 1), [0])


def test_a_diagnostic_shows_the_line(tmp_path):
    path = tmp_path / "bad.ir"
    path.write_text('bevel-ir 1\nkernel "k" do (%x: f32) {\n\t%y = add %x, 1 : f32 // \x1b[2J\n}\n')
    with pytest.raises(BevelError) as refusal:
        parse(path.read_text(), str(path))
    assert str(refusal.value).splitlines() == [
        "error[malformed-ir]: `add` is misused: its operands mix f32 and i32",
        f" --> {path}:3:2",
        "  |",
        "3 |     %y = add %x, 1 : f32 // \\x1b[2J",
        "  |     ^",
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%y = frobnicate %n : i32", "there is no op `frobnicate`"),
        ('%y = hint %n <least="4"> : i32', "it takes no attribute least"),
        ("parallel <shape=[2, true]> do (%i: i32, %j: i32) { }", "it takes no attribute shape"),
        ("%y = add %n, %z : i32", "`%z` is not defined here"),
        ("%n = add %n, 1 : i32", "`%n` is defined twice"),
        ("%y = add %n, 1 : i64", r"`add` gives \[i32\] here"),
        ("%y = add %n, 1 : i33", "there is no type `i33`"),
        ("%y = add %n, 1 <axis=0> : i32", "takes no attribute axis=0"),
        ("%y = add %n, 1 mask[true] : i32", "takes no operand `mask`"),
        ("%y = iota : i32[0]", "an extent is not positive"),
        ("%y = add %n, i32(1.5) : i32", "`1.5` is not a number of type i32"),
        ("if true do { }", "it takes two regions"),
        ("if true do { " * 200, "nested more than 100 deep"),
    ],
)
def test_malformed_text_is_refused_at_its_line(line, complaint):
    with pytest.raises(BevelError, match=complaint) as refusal:
        kernel_of("%n: i32", line)
    assert refusal.value.location.line == 3


def test_a_later_format_is_refused():
    with pytest.raises(BevelError, match="IR format 2"):
        parse(STORED.replace("bevel-ir 1", "bevel-ir 2"))


@pytest.mark.parametrize(
    ("old", "new", "name", "line"),
    [
        ("arith.mulf", "vendor.magic", "unsupported-op", 12),
        ("arith.mulf %6, %7", "arith.mulf %6, %2", "malformed-ttir", 12),
        ("sgt, %n, %c1", "sgt, %i, %c1", "malformed-ttir", 17),
        ("end = 64", "end = 0", "malformed-ttir", 4),
        ("tt.load %5", "tt.load %99", "malformed-ttir", 10),
        ("    tt.return\n  }", "    tt.return", "malformed-ttir", 1),
    ],
)
def test_bad_ttir_is_refused_at_its_line(old, new, name, line):
    with pytest.raises(BevelError) as refusal:
        read_ttir(TTIR.replace(old, new), "kernel.ttir")
    assert (refusal.value.name, *refusal.value.location[:2]) == (name, "kernel.ttir", line)


@pytest.mark.parametrize(("read", "text"), [(parse, STORED), (read_ttir, TTIR)], ids=["ir", "ttir"])
def test_damaged_text_gives_a_kernel_or_a_bevel_error(read, text):
    rng, accepted = random.Random(0), 0
    for _ in range(1500):
        start, source = rng.randrange(len(text)), rng.randrange(len(text))
        damaged = text[:start] + text[source : source + rng.randrange(12)] + text[start + rng.randrange(12) :]
        with contextlib.suppress(BevelError):
            kernel = read(damaged)
            accepted += 1
            try:
                verify(kernel)
            except BevelError as error:
                pytest.fail(f"{error}\n{damaged}")
    assert 0 < accepted < 1000


def test_broken_ir_is_blamed_on_the_pass_that_made_it():
    @compiler_pass("test")
    def uses_a_stranger(kernel, options):
        return Kernel(kernel.name, Region(kernel.params, [Op(ops.ABS, [Value(Type(I32))])]))

    records = []
    with pytest.raises(BevelError, match="the pass `uses_a_stranger` left broken IR"):
        lower(parse(STORED), [uses_a_stranger], Options(), records.append)
    assert "abs %undefined" in records[0].after_script

    @compiler_pass("test")
    def innocent(kernel, options):
        return Kernel(kernel.name, Region(kernel.params, kernel.body.ops))

    with pytest.raises(BevelError, match="the pass `uses_a_stranger` left broken IR"):
        lower(parse(STORED), [innocent, uses_a_stranger, innocent], Options())
