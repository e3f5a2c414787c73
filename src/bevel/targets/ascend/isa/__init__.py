"""The instructions. Each is declared once, with its limits, its meaning, its cost and its Ascend C."""

from bevel.targets.ascend.isa import atomics, control, copies, cube, cube_950, reductions, selections, sorting, vector
from bevel.targets.ascend.isa.table import TABLE, Instruction

__all__ = [
    "TABLE",
    "Instruction",
    "atomics",
    "control",
    "copies",
    "cube",
    "cube_950",
    "reductions",
    "selections",
    "sorting",
    "vector",
]
