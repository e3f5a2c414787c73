import bdb
import inspect
import sys
import threading

import numpy as np
import pytest
import triton
import triton.language as tl
from debugging import PAST_THE_CALL, line_of, statement, stops, talk
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.autotuner import Autotuner

import bevel
from bevel.driver.debug import launcher


@triton.jit
def grown(v, by):
    w = v * by
    return w + 1


@triton.jit
def in_place(x_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pointers = x_ptr + at
    x = tl.load(pointers, mask=at < n)
    same, unused, top = x, (at - 1).to(tl.uint32), (tl.max(x, 0), BLOCK // 2)  # noqa: F841
    breakpoint()
    for i in range(2):
        x = grown(x, i + 2)
    tl.store(pointers, x, mask=at < n)


def launch_in_place(n=10):
    x = np.arange(n, dtype=np.float32)
    in_place[(triton.cdiv(n, 4),)](x, n, BLOCK=4)
    np.testing.assert_array_equal(x, (np.arange(n) * 2 + 1) * 3 + 1)


def test_one_program_is_shown_under_its_own_names(monkeypatch, capsys):
    monkeypatch.setenv("BEVEL_BREAK_PROGRAM", "2")
    ((function, line, _),) = stops(monkeypatch, launch_in_place)
    assert (function, line) == ("in_place", line_of(__file__, "breakpoint()"))
    assert "stopping in program (2, 0, 0) of `in_place`" in capsys.readouterr().err
    asked = "n, BLOCK, top[1], float(top[0])", "same.tolist()", "unused.dtype.name", "pointers", "(x_ptr + 1).load()"
    answers = talk(monkeypatch, capsys, [*(f"p {x}" for x in asked), "x[0] = 1", "continue"], launch_in_place)
    assert answers[1:4] == ["(10, 4, 2, 9.0)", "[8.0, 9.0, 0.0, 0.0]", "'uint32'"]
    assert answers[4:6] == ["<float32 at x_ptr + [ 8,  9, 10, 11]>", "np.float32(1.0)"]
    assert "read-only" in answers[6]


def test_pdb_steps_through_the_source_and_back_to_the_launch(monkeypatch, capsys):
    commands = [
        "next",
        "step",
        "next",
        "where",
        "up",
        "p i",
        "return",
        "p pointers.load().tolist()",
        "next",
        "continue",
    ]
    _, _, body, _, callee, where, _, i, returned, written, host, _ = talk(
        monkeypatch, capsys, PAST_THE_CALL + commands, launch_in_place
    )
    assert (statement(body), statement(callee), i) == ("x = grown(x, i + 2)", "w = v * by", "0")
    functions = [
        line.rpartition(
            ")",
        )[0].rpartition(")")[2]
        for line in where.splitlines()
        if line.endswith("()")
    ]
    assert [x for x in functions if x][-3:] == ["launch_in_place(", "in_place(", "grown("]
    assert returned.startswith("--Return--") and written == "[4.0, 10.0, 16.0, 22.0]"
    assert statement(host).startswith("np.testing.assert_array_equal")


def test_pdbs_own_breakpoints_take_conditions(monkeypatch, capsys):
    line = line_of(__file__, "return w + 1")
    commands = [f"tbreak {line}, by == 3", "continue", "p w.tolist()", "continue"]
    assert talk(monkeypatch, capsys, commands, launch_in_place)[3] == "[3.0, 9.0, 15.0, 21.0]"


def test_quitting_leaves_the_tensors_alone(monkeypatch, capsys):
    x, threads = np.arange(4, dtype=np.float32), threading.active_count()

    def hook():
        raise bdb.BdbQuit

    monkeypatch.setattr(sys, "breakpointhook", hook)
    with pytest.raises(bdb.BdbQuit):
        in_place[(3,)](x, 10, BLOCK=4)
    assert x.tolist() == [0, 1, 2, 3] and threading.active_count() == threads


@triton.jit
def counts(total, stray, n):
    before = tl.atomic_add(total, 1)
    for k in range(n):
        tl.store(stray + 1000, 7 + k, mask=before == 2)
    if before == 2:
        breakpoint()


def test_the_first_program_to_get_there_stops_and_check_sees_the_launch(monkeypatch):
    total, memory = np.zeros(1, np.int32), np.zeros(2000, np.int32)
    stray = np.ctypeslib.as_array(np.ctypeslib.as_ctypes(memory[:4]))
    with bevel.checking(raises=False) as checker:
        ((_, _, names),) = stops(monkeypatch, lambda: counts[(5,)](total, stray, 2))
    assert (names["before"], names["k"], (names["stray"] + 1000).load()) == (2, 1, 8)
    assert (total[0], memory.any()) == (5, False)
    assert [x.kind for x in checker.errors] == ["out-of-bounds"]


def plain(x):
    a = tl.load(x)
    b = tl.where(
        a > 0,  # inside a statement
        a * 2,
        0,
    )
    tl.store(x, b)


def test_a_named_line_stops_before_it_runs_and_an_autotuners_trials_do_not(monkeypatch, capsys):
    monkeypatch.setenv("BEVEL_BREAK", f"test_breakpoints.py:{line_of(__file__, 'a > 0,  # inside a statement')}")
    x, kernel = np.ones(1, np.int32), triton.jit(plain)
    first, names, _ = talk(monkeypatch, capsys, ["p sorted(locals())", "continue"], lambda: kernel[(1,)](x))
    assert (statement(first), names, x[0]) == ("b = tl.where(", "['a', 'x']", 2)
    monkeypatch.delenv("BEVEL_BREAK")
    configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
    tuned, y = triton.autotune(configs, [], restore_value=["x_ptr"])(in_place), np.zeros(4, np.float32)
    assert len(stops(monkeypatch, lambda: tuned[(1,)](y, 10 - 6))) == 1 and y.tolist() == [4] * 4


def test_where_it_cannot_stop_it_is_refused_unless_breakpoints_are_off(monkeypatch):
    with monkeypatch.context() as on_gpu:
        on_gpu.setenv("BEVEL_TARGET", "cuda")
        with pytest.raises(bevel.BevelError, match="a launch on a GPU cannot stop") as refusal:
            launch_in_place()
    assert refusal.value.location[:2] == (__file__, line_of(__file__, "breakpoint()"))
    monkeypatch.setattr(launcher, "refuser", "`bevel compile`")
    with pytest.raises(bevel.BevelError, match="`bevel compile` cannot stop"):
        launch_in_place()
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    launch_in_place()


@triton.jit
def with_arguments(x):
    breakpoint(header="here")


@pytest.mark.parametrize("name, setting", [("BEVEL_BREAK", "k.py"), ("BEVEL_BREAK_PROGRAM", "-1"), ("UNREAD", "")])
def test_bad_requests_are_refused(monkeypatch, name, setting):
    monkeypatch.setenv(name, setting)
    kernel = triton.jit(in_place.fn) if setting else with_arguments
    with pytest.raises(bevel.BevelError, match=r"names no|takes no arguments"):
        kernel[(1,)](np.zeros(4, np.float32), *(10, 4) * bool(setting))


def test_tritons_private_parts_are_where_they_were():
    for visit in (CodeGenerator.visit_FunctionDef, CodeGenerator.visit_For, CodeGenerator.visit_While):
        assert "self.visit_compound_statement(node.body)" in inspect.getsource(visit), "see `breakpoints.install`"
    assert "self.cur_node = last_node" in inspect.getsource(CodeGenerator.visit), "a block's owner is the current node"
    assert "self.lscope[name] = value" in inspect.getsource(CodeGenerator.set_value)
    assert "    def _bench(" in inspect.getsource(Autotuner), "see `launcher.trials`"
