"""How a child process takes up what its parent has handed down."""

from __future__ import annotations

from bevel.tools import children


def join_check() -> None:
    if told := children.inheritance().get("check"):
        from bevel.tools.check import checker

        checker.join(**told)


def join_parent() -> None:
    if children.inheritance().get("stand_ins"):
        from bevel.tools.run import take_over

        take_over()
    join_check()
