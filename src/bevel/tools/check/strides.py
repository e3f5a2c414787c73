"""Finds a tensor that is indexed as if it were contiguous, by the elements of another that it is paired with."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bevel.ir import ops
from bevel.ir.nodes import Op, Value
from bevel.ir.rewrite import flows_into, reachable
from bevel.ir.types import Array, row_major_strides
from bevel.tools.check.shadow import Argument

_EACH_PROGRAM, _MOST_CALLS = 2, 512  # for each site
Pair = tuple[int, int]


def paired_sites(numbers: Mapping[Op, int]) -> set[Pair]:
    """The accesses whose elements meet in one stored value or its address, with no matmul or transposition between."""

    def sources(value: Value) -> Sequence[Value]:
        stops = (ops.DOT, ops.TRANSPOSE, ops.GATHER, ops.ATOMIC)
        return flows_into(value) or (value.op.args if value.op and value.op.kind not in stops else ())

    groups = ({op, *(x.op for x in reachable(op.args, sources) if x.op)} for op in numbers if op.values)
    sites = (sorted(numbers[op] for op in group if op in numbers) for group in groups)
    return {pair for group in sites for pair in itertools.permutations(group, 2)}


def _axes(x: Argument) -> list[tuple[int, int]]:
    """The extent and the stride of each that is longer than 1."""
    return [(n, int(stride)) for n, stride in zip(x.view.shape, x.view.strides) if n > 1] if x.view else []


def is_rearranged(x: Argument) -> bool:
    """One with a stride of 0 is too small to be indexed as contiguous, so that is out of bounds."""
    extents, strides = zip(*_axes(x)) if _axes(x) else ((), ())
    return bool(strides) and min(strides) > 0 and strides != row_major_strides(extents)


def _positions(x: Argument, offsets: Array) -> Array:
    """Of these elements, in the order of the tensor's own indices."""
    axes, positions = _axes(x), np.zeros_like(offsets)
    steps = row_major_strides(tuple(extent for extent, _ in axes))
    for (_, stride), step in sorted(zip(axes, steps), key=lambda axis: -axis[0][1]):
        if stride > 0:
            positions, offsets = positions + offsets // stride * step, offsets % stride
    return positions


def _inner_sizes(x: Argument) -> set[int]:
    return {1, *itertools.accumulate((n for n, _ in _axes(x)[::-1]), operator.mul)}


def _alignments(small: Argument, large: Argument) -> Iterator[tuple[int, int]]:
    """Each way for one to span neighbouring axes of the other: how many elements it has, and how many lie inside it."""
    ours, theirs = _inner_sizes(small), _inner_sizes(large)
    for inner in theirs:
        spanned = {n // inner for n in theirs if inner <= n <= inner * max(ours)}
        if max(ours) in spanned and (ours <= spanned or spanned <= ours):
            yield max(ours), inner


def _in_order_of_use(positions: Array) -> list[int]:
    return list(dict.fromkeys(positions.tolist()))


class Samples:
    """The first offsets that each of some sites touches, in the first programs."""

    def __init__(self, pairs: set[Pair], arguments: Mapping[int, Argument]) -> None:
        """`arguments` has that of each site, if it has but one."""
        self.arguments, self.calls = arguments, Counter[int]()
        known = (pair for pair in sorted(pairs) if arguments.keys() >= {*pair})
        self.pairs = [(x, y) for x, y in known if is_rearranged(arguments[x]) and _axes(arguments[y])]
        self.offsets = {site: dict[tuple[int, int], Array]() for pair in self.pairs for site in pair}

    def add(self, site: int, program: int, addresses: Array) -> bool:
        """Returns whether more are wanted."""
        argument, seen = self.arguments[site], self.offsets[site]
        if (turn := next((k for k in range(_EACH_PROGRAM) if (program, k) not in seen), None)) is not None:
            seen[program, turn] = (addresses - argument.address) // argument.size
        self.calls[site] += 1
        return self.calls[site] < _MOST_CALLS

    def mismatches(self) -> Iterator[Pair]:
        """The site that ignores its strides, and the one that shows it."""
        found = set[int]()
        for ours, theirs in self.pairs:
            if ours not in found and self._ignores_strides(ours, theirs):
                found.add(ours)
                yield ours, theirs

    def _ignores_strides(self, ours: int, theirs: int) -> bool:
        x, y = self.arguments[ours], self.arguments[theirs]
        turns = self.offsets[ours].keys() & self.offsets[theirs].keys()
        mine, other = ([self.offsets[site][turn] for turn in turns] for site in (ours, theirs))
        is_smaller = max(_inner_sizes(x)) <= max(_inner_sizes(y))
        my_places, their_places = [_positions(x, at) for at in mine], [_positions(y, at) for at in other]

        def match(mine: list[Array], other: list[Array], alignments: list[tuple[int, int]]) -> bool:
            pairs = list(zip(mine, other) if is_smaller else zip(other, mine))
            return any(
                all(_in_order_of_use(a % count) == _in_order_of_use(b // inner % count) for a, b in pairs)
                for count, inner in alignments
            )

        whole = list(_alignments(x, y) if is_smaller else _alignments(y, x))
        rows = [(n, 1) for n, _ in _axes(x)[-1:] if n == _axes(y)[-1][0]]  # all that a gather of rows leaves in step
        return not match(my_places, their_places, whole) and any(
            (match(mine, their_places, ways) or match(mine, other, ways)) and not match(my_places, their_places, ways)
            for ways in (whole, rows)
        )
