import subprocess
import sys

import numpy as np
from debugging import PAST_THE_CALL, line_of, statement, stops, talk

import bevel
import bevel.language as T
from bevel.frontends.tile.calling.autotune import set_autotune_inputs


@T.macro
def scale(buffer, by):
    for j in T.Parallel(4):
        buffer[j] = buffer[j] * by


def scaled(stop, unused=0):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), Absent: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 4), threads=4) as bx:
            tx, start = T.get_thread_binding(), bx * 4
            S, own = T.alloc_shared((4,), "float32"), T.alloc_var("int32")
            own = tx + 1
            S[tx] = A[start + tx]
            if stop == "tile":
                breakpoint()
            scale(S, 2)
            for i in T.Parallel(4):
                y = S[i] + 1
                if stop == "element" and y > 2:
                    breakpoint()
                A[start + i] = y

    return main


def launch(kernel):
    x = np.arange(10, dtype=np.float32)
    kernel(x, None)
    np.testing.assert_array_equal(x, np.arange(10) * 2 + 1)


def test_buffers_tensors_and_threads_values_are_arrays(monkeypatch, capsys):
    monkeypatch.setenv("BEVEL_BREAK_PROGRAM", "1")
    asked = "p bx, tx, start, stop, S.tolist(), own.tolist()"
    commands = [asked, "next", "p S.tolist()", "next", "next", "next", "next", "p A[3:6].tolist()", "continue"]
    kernel = bevel.compile(scaled("tile"))
    answers = talk(monkeypatch, capsys, PAST_THE_CALL + commands, lambda: launch(kernel))[2:]
    assert answers[0] == "(1, 0, 4, 'tile', [4.0, 5.0, 6.0, 7.0], [1, 2, 3, 4])"
    assert (statement(answers[1]), answers[2]) == ("for i in T.Parallel(4):", "[8.0, 10.0, 12.0, 14.0]")
    assert (statement(answers[5]), answers[7]) == ("A[start + i] = y", "[3.0, 9.0, 5.0]")


def test_a_parallel_loop_stops_in_one_iteration_under_check_too(monkeypatch):
    kernel = bevel.compile(scaled("element"))
    with bevel.checking() as checker:
        assert len(stops(monkeypatch, lambda: launch(kernel))) == checker.launches == 1
    ((_, _, names),) = stops(monkeypatch, lambda: launch(kernel))
    assert (names["i"], names["y"]) == (1, 3)


def test_a_named_line_in_a_macro_leaves_the_kernel_as_it_was(monkeypatch):
    usual, line = scaled(None).script(), line_of(__file__, "buffer[j] = buffer[j] * by")
    monkeypatch.setenv("BEVEL_BREAK", f"{__file__}:{line}")
    function = scaled(None)
    ((name, stopped_at, names),) = stops(monkeypatch, lambda: launch(bevel.compile(function)))
    assert (name, stopped_at, names["by"], function.script()) == ("scale", line, 2, usual)


def test_an_autotuners_trials_do_not_stop(monkeypatch):
    tuned = bevel.autotune(configs=[{"unused": 0}, {"unused": 1}], warmup=0, rep=0)(bevel.jit(scaled))
    with set_autotune_inputs(np.zeros(4, np.float32), None):
        assert len(stops(monkeypatch, lambda: launch(tuned("tile")))) == 1


ON_TWO_CORES = """
import torch, tilelang, tilelang.ascend.language as T

@T.prim_func
def main(A: T.Tensor((32, 16), "float16"), C: T.Tensor((32, 32), "float32")):
    with T.Kernel(1):
        a, acc = T.alloc_l1((32, 16), "float16"), T.alloc_l0c((32, 32), "float32")
        mine = T.alloc_shared((16, 32), "float32")
        with T.Vector() as sid:
            for once in T.serial(1):
                T.ascend_cross_core_wait_flag(2, "PIPE_MTE3", 2)
                T.copy(mine, C[sid * 16, 0])
        with T.Cube():
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            breakpoint()
            T.dual_copy(acc, mine)
            T.ascend_cross_core_set_flag(2, "PIPE_FIX", 2)

print("sum", tilelang.compile(main, out_idx=-1)(torch.ones(32, 16, dtype=torch.half, device="cuda")).sum().item())
"""


def test_it_stops_under_the_stand_ins_and_between_cores(tmp_path):
    (script := tmp_path / "script.py").write_text(ON_TWO_CORES)
    command = [sys.executable, "-m", "bevel", "run", str(script)]
    done = subprocess.run(command, input="p acc[3, 4]\ncontinue\n", capture_output=True, text=True, timeout=120)
    assert done.stdout.endswith("(Pdb) np.float32(16.0)\n(Pdb) sum 16384.0\n"), done
