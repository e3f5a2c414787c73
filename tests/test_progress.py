"""The line of progress: on a terminal only, and gone before anything else is written."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import sys

import numpy as np
import pytest

import bevel
import bevel.language as T
from bevel import progress
from bevel.tools.fix.command import fix_paths

ENDLESS = """
import numpy as np, bevel, bevel.language as T

@bevel.jit
def endless(X):
    X: T.Tensor((2,), T.int32)
    with T.Kernel(3):
        while X[0] == 0:
            X[1] += 1

print("half a line, ", end="", flush=True)
try:
    endless(np.zeros(2, np.int32))
except KeyboardInterrupt:
    print("and the rest")
"""
INTERRUPTED = (
    "bevel check: 0 errors, 0 warnings in 1 launch of 1 kernel\r\n"
    "  not checked: the rest of a launch that was interrupted, in `endless`\r\n"
)
EAGER = "from bevel.cli import main, status_line; status_line.DELAY = 0.05; main.main()"
DRAWN = re.compile(r"(?:\x1b7\x1b\[\?7l\x1b\[K[^\n]*?\x1b\[\?7h\x1b8)+\x1b\[K")  # with the cursor put back, then erased


def read_until(terminal, text, wanted):
    with contextlib.suppress(OSError):  # the other end is closed
        while not (wanted and wanted.encode() in text) and select.select([terminal], [], [], 120)[0]:
            text += os.read(terminal, 4096)
    return text


@pytest.mark.parametrize(
    ("command", "status", "last"),
    [
        (["run", "--target", "reference"], "simulating endless (1/3 programs)", ""),
        (["check"], "checking endless (1/3 programs)", INTERRUPTED),
    ],
    ids=["simulated", "checked"],
)
def test_a_long_launch_shows_progress_and_leaves_no_trace(tmp_path, command, status, last):
    (script := tmp_path / "endless.py").write_text(ENDLESS)
    terminal, end = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", EAGER, *command, script],
        stdin=end,
        stdout=end,
        stderr=end,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background ignores it
    ) as child:
        os.close(end)
        try:
            text = read_until(terminal, b"", status)
            child.send_signal(signal.SIGINT)
            text = read_until(terminal, text, None).decode()
        finally:
            child.kill()
            os.close(terminal)
    assert status in text
    assert DRAWN.sub("", text) == f"half a line, and the rest\r\n{last}"


def test_nothing_is_shown_in_a_pipe(tmp_path):
    (script := tmp_path / "slow.py").write_text(
        "import time\nfrom bevel.progress import Task\nwith Task('slow'):\n    time.sleep(0.3)\n"
    )
    env = {**os.environ, "TERM": "xterm", "FORCE_COLOR": "1"}
    done = subprocess.run([sys.executable, "-c", EAGER, "run", script], capture_output=True, env=env, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.fixture
def told(monkeypatch):
    class Recorder(list):
        def begin(self, task):
            pass

        def end(self, task):
            self.append((task.text, task.done, task.total))

    monkeypatch.setattr(progress, "display", Recorder([None]))
    return progress.display


def test_tuning_and_compiling_say_how_far_they_are(told):
    @bevel.autotune(configs=[{"block": 4}, {"block": 8}], warmup=1, rep=1)
    @bevel.jit
    def told_of(X, block):
        X: T.Tensor((8,), T.int32)
        with T.Kernel(8 // block) as b:
            for i in T.Parallel(block):
                X[b * block + i] = 1

    told_of(np.zeros(8, np.int32))
    assert {("tuning", 0, 2), ("tuning", 1, 2), ("making machine code for told_of", 0, 0)} <= set(told)
    assert any(text == "compiling told_of" and done == total > 9 for text, done, total in told[1:])


def test_fix_counts_its_files(told, tmp_path):
    for name, text in (("a.py", "x = 1"), ("b.py", "import triton\ndef")):
        (tmp_path / name).write_text(text)
    assert fix_paths([tmp_path]) == 2
    assert told[-1] == ("fixing", 2, 2)
