"""Talks to pdb, in this process."""

import io
import re
import sys


def talk(monkeypatch, capsys, commands, action):
    """Returns pdb's answer to each command, after what it says at the first stop. It must use every command."""
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(sys, "stdin", script := io.StringIO("".join(f"{command}\n" for command in commands)))
    monkeypatch.setattr(sys, "breakpointhook", _plain_pdb)
    tracer = sys.gettrace()
    try:
        action()
    finally:
        sys.settrace(tracer)
    assert not script.read()
    return [answer.strip() for answer in capsys.readouterr().out.split("(Pdb) ")]


def _plain_pdb():
    import bdb
    import pdb

    bdb.Breakpoint.clearBreakpoints()
    pdb.Pdb(nosigint=True, readrc=False).set_trace(sys._getframe(1))


def stops(monkeypatch, action):
    """The function, the line and the names at each call of the hook."""
    seen = []

    def hook():
        frame = sys._getframe(1)
        seen.append((frame.f_code.co_name, frame.f_lineno, dict(frame.f_locals)))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    action()
    return seen


def statement(answer):
    return re.findall(r"^-> (.*)", answer, re.MULTILINE)[-1]


def line_of(file, text):
    with open(file) as lines:
        return next(number for number, line in enumerate(lines, 1) if line.strip() == text)


# Since Python 3.13 pdb stops at `breakpoint()` itself, and before that at the next line.
PAST_THE_CALL = ["next"] if sys.version_info >= (3, 13) else ["p 0"]
