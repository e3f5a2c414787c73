"""A chip is a description. The figures are the vendor's; none was measured."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from bevel.errors import BevelError, calling_line
from bevel.ir.nodes import Kernel

BLOCK, REPEAT, FRACTAL, FRACTAL_ROWS = 32, 256, 512, 16  # bytes, but for the last
BLOCKS = REPEAT // BLOCK
MAX_REPEATS, MAX_ROWS = 255, 4095  # of one vector instruction, and of one copy
FLAG_IDS, USABLE_FLAG_IDS = 8, 6
CACHE_LINE = 64  # bytes, in the scalar unit's data cache
KIB = 1024

Element = np.dtype[Any]
ELEMENTS: dict[str, Element] = {
    "half": np.dtype(np.float16),
    "bfloat16_t": np.dtype(ml_dtypes.bfloat16),
    "float": np.dtype(np.float32),
    **{f"{sign}int{bits}_t": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
C_NAMES = {dtype: name for name, dtype in ELEMENTS.items()}


class Pipe(enum.Enum):
    S = "S"  # the scalar unit, which issues to all the others
    V = "V"
    M = "M"
    MTE1 = "MTE1"
    MTE2 = "MTE2"
    MTE3 = "MTE3"
    FIX = "FIX"
    ALL = "ALL"

    __hash__ = object.__hash__  # the default hashes the name, in Python


VECTOR_PIPES = (Pipe.S, Pipe.V, Pipe.MTE2, Pipe.MTE3)
CUBE_PIPES = (Pipe.S, Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX, Pipe.MTE3)
_CUBE_PAIRS = "M_MTE1 M_MTE2 M_FIX MTE1_MTE2 MTE1_MTE3 MTE1_FIX MTE2_MTE3 MTE2_FIX"
EVENTS = {
    "vector": {(x, y) for x in VECTOR_PIPES for y in VECTOR_PIPES if x is not y},
    "cube": {(Pipe(x), Pipe(y)) for pair in _CUBE_PAIRS.split() for x, y in (pair.split("_"), pair.split("_")[::-1])},
}


@dataclass(frozen=True)
class Space:
    core: str
    bytes: int  # that a kernel may use
    alignment: int
    position: str  # in Ascend C


@dataclass(frozen=True)
class Chip:
    name: str
    flag: str  # for the vendor's compiler
    cube_cores: int
    megahertz: int
    spaces: Mapping[str, Space]
    bytes_per_cycle: Mapping[tuple[str, str], int]
    float_depth: int  # of one step of Mmad on float32
    has_registers: bool  # vector functions, which the V pipe runs strictly in turn
    mutexes: int  # that a kernel may use
    l0a_is_nz: bool  # as L1 is; otherwise Zz

    @property
    def vector_cores(self) -> int:
        return 2 * self.cube_cores


def _spaces(ub: int, l1: int, l0c: int) -> dict[str, Space]:
    return {
        "ub": Space("vector", ub, BLOCK, "VECCALC"),
        "l1": Space("cube", l1, BLOCK, "A1"),
        "l0a": Space("cube", 64 * KIB, FRACTAL, "A2"),
        "l0b": Space("cube", 64 * KIB, FRACTAL, "B2"),
        "l0c": Space("cube", l0c, KIB, "CO1"),
    }


_A2_RATES = {("gm", "ub"): 59, ("ub", "gm"): 109, ("gm", "l1"): 78, ("l0c", "gm"): 41}
_A2_RATES |= {("l1", "l0a"): 256, ("l1", "l0b"): 128}
A2 = Chip(
    name="ascend-a2",
    flag="dav-2201",
    cube_cores=24,
    megahertz=1850,
    spaces=_spaces(188_160, 512 * KIB - 256, 128 * KIB),
    bytes_per_cycle=_A2_RATES,
    float_depth=4,
    has_registers=False,
    mutexes=0,
    l0a_is_nz=False,
)
_TABLES = {"bt": Space("cube", 4 * KIB, 64, "C2"), "fb": Space("cube", 4 * KIB, 128, "C2PIPE2GM")}  # biases, scales
A950 = Chip(
    name="ascend-950",
    flag="dav-3510",
    cube_cores=28,
    megahertz=1650,
    spaces=_spaces(248 * KIB, 512 * KIB, 256 * KIB) | _TABLES,
    bytes_per_cycle=_A2_RATES
    | {("l1", "l0b"): 256, ("l0c", "ub"): 128, ("ub", "l1"): 128},  # no fit is published for its GM
    float_depth=1,
    has_registers=True,
    mutexes=28,
    l0a_is_nz=True,
)
CHIPS = {chip.name: chip for chip in (A2, A950)}
SCOPES = tuple(A2.spaces)


def chip_of(kernel: Kernel) -> Chip:
    return chip_named(kernel.attrs.get("chip", A2.name))


def chip_named(name: str) -> Chip:
    if name not in CHIPS:
        raise BevelError("unknown-target", f"there is no chip `{name}`", calling_line(), f"choose {' or '.join(CHIPS)}")
    return CHIPS[name]


def rounded_up(number: Any, step: int) -> Any:
    """To a power of two. It takes integers or IR expressions."""
    return (number + (step - 1)) & -step
