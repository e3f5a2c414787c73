"""Sorting in UB, into falling order. A record has 8 bytes: a value from its first byte on, and a uint32 index."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bevel.ir.types import Array
from bevel.targets.ascend.isa.table import declare, elements, lanes_at, of_type, placed, within
from bevel.targets.ascend.machine import ELEMENTS, MAX_REPEATS, MAX_ROWS, Element, Pipe
from bevel.targets.ascend.simulator.core import Core, Cost, Work
from bevel.targets.ascend.simulator.memory import Lanes, Tensor

GROUP, RECORD = 32, 8  # values, and bytes
_VALUES = elements("half float")


def _records(core: Core, name: str, tensor: Tensor, count: int) -> Lanes:
    placed(core, name, tensor, "ub", RECORD)
    return lanes_at(core, name, tensor._replace(dtype=ELEMENTS["uint64_t"]), count)


def _write_sorted(target: Lanes, records: Array, is_poison: Array, dtype: Element) -> None:
    """Each row on its own. Equal values keep their order, and one undefined value spoils its row."""
    values = records.astype(f"u{dtype.itemsize}").view(dtype)
    ordered = np.take_along_axis(records, np.argsort(-values, axis=1, kind="stable"), 1)
    target.write(ordered.ravel(), np.asarray(is_poison.any(1)).repeat(records.shape[1]))


@declare("Sort32", Pipe.V, "wrri", "Sort32({0}, {1}, {2}, {3})")
def sort32(core: Core, dst: Tensor, src: Tensor, indices: Tensor, repeat: int) -> None:
    """No rate is published, so a record takes a cycle."""
    of_type(core, "Sort32", _VALUES, dst, src)
    of_type(core, "Sort32 with indices", elements("uint32"), indices)
    within(core, "Sort32", MAX_REPEATS, repeat_count=repeat)
    for tensor in (dst, src, indices):
        placed(core, "Sort32", tensor, "ub")
    values, numbers = (lanes_at(core, "Sort32", x, GROUP * repeat) for x in (src, indices))
    target = _records(core, "Sort32", dst, GROUP * repeat)

    def effect() -> None:
        records = values.read().view(f"u{src.dtype.itemsize}") | numbers.read().astype(np.uint64) << np.uint64(32)
        is_poison = (values.poison() != 0) | (numbers.poison() != 0)
        _write_sorted(target, records.reshape(-1, GROUP), is_poison.reshape(-1, GROUP), src.dtype)

    core.issue(Work("Sort32", Pipe.V, [values, numbers], [target], effect, Cost(GROUP * repeat)))


_MERGE = (
    "{{ const uint16_t lengths[] = {{(uint16_t){5}, (uint16_t){6}, (uint16_t){7}, (uint16_t){8}}}; "
    "MrgSort({0}, MrgSortSrcList<{T[0]}>({1}, {2}, {3}, {4}), MrgSort4Info(lengths, false, {mode[0]}, 1)); }}"
)


@declare("MrgSort", Pipe.V, "wrrrriiii", _MERGE)
def merge(core: Core, dst: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, *fields: int | str) -> None:
    """Up to four sorted lists, with their lengths. The mode has a bit for each that counts."""
    lists: Sequence[tuple[Tensor, int | str]] = [*zip((a, b, c, d), fields)][: int(fields[-1]).bit_count()]
    of_type(core, "MrgSort", _VALUES, dst, *(x for x, _ in lists))
    for _, length in lists:
        within(core, "MrgSort", MAX_ROWS, list_length=int(length))
    sources = [_records(core, "MrgSort", x, int(length)) for x, length in lists]
    target = _records(core, "MrgSort", dst, total := sum(int(length) for _, length in lists))

    def effect() -> None:
        parts = [x.read() for x in sources]
        values = [x.astype(f"u{dst.dtype.itemsize}").view(dst.dtype) for x in parts]
        is_spoilt = any(x.poison().any() for x in sources) or any((x[1:] > x[:-1]).any() for x in values)
        _write_sorted(target, np.concatenate(parts)[None], np.array([[is_spoilt]]), dst.dtype)

    core.issue(Work("MrgSort", Pipe.V, sources, [target], effect, Cost(total)))
