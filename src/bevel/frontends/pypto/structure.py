"""What gives a kernel its shape: its section, its block, its loops and its scalars."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from bevel.frontends.pypto.dtypes import DataType
from bevel.frontends.pypto.running import RUNNING, Block, Call, VectorCall
from bevel.frontends.pypto.vf.operands import LoopIndex
from bevel.targets.ascend.scripting.arguments import refusal


def section_vector(block: Block) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def get_block_idx(block: Block) -> int:
    return block.number


def get_block_num(block: Block) -> int:
    return block.count


def get_subblock_idx(block: Block) -> int:
    """With no cube core, a block is one vector core."""
    return 0


def get_subblock_num(block: Block) -> int:
    return 1


def range_(start: int, stop: int | None = None, step: int = 1) -> Iterable[int]:
    if not step:
        raise refusal("the step of `pl.range` cannot be 0")
    indices, running = range(0, start, step) if stop is None else range(start, stop, step), RUNNING.get()
    return _counted(running.trips, indices) if isinstance(running, VectorCall) else indices


def _counted(trips: list[int], indices: range) -> Iterator[int]:
    """Address registers follow the loops that are open."""
    depth = len(trips)
    try:
        for trip, index in enumerate(indices):
            trips[depth:] = [trip]
            yield LoopIndex(index)
    finally:
        del trips[depth:]


def min_(lhs: float, rhs: float) -> float:
    return min(lhs, rhs)


def max_(lhs: float, rhs: float) -> float:
    return max(lhs, rhs)


def const(value: float, dtype: DataType) -> float:
    return dtype.number(value)


def struct(*name: str, **fields: Any) -> SimpleNamespace:
    return SimpleNamespace(**fields)


IN_KERNEL: tuple[Call, ...] = (section_vector, get_block_idx, get_block_num, get_subblock_idx, get_subblock_num)
ANYWHERE: tuple[Call, ...] = (range_, min_, max_, const)
