"""Merges `T.Cube` and `T.Vector` blocks that wait for each other's flags into one sequence of statements.

The loops that hold flags are unrolled. Then each side runs until it must wait, as it might on the NPU.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bevel.analysis.footprints import with_nested
from bevel.driver.debug.marks import MARK
from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value, const
from bevel.ir.rewrite import Rewriter

CUBE, VECTOR = "Cube", "Vector"
ALL_CORES, THE_PAIR, BOTH_VECTOR_CORES, ONE_VECTOR_CORE = 0, 1, 2, 4  # the modes of a flag
_FLAGS_PER_CORE = 16
_MAX_ITERATIONS = 1024


def order_by_flags(kernel: Kernel, count: int) -> Kernel:
    if _is_in_order(kernel):
        return kernel
    flat = _Unroller(kernel).run()
    return Rewriter(replace(flat, body=Region(flat.body.params, _Merger(count).merged(flat.body.ops)))).run()


def flag_call(waits: bool) -> str:
    return f"`T.ascend_cross_core_{'wait' if waits else 'set'}_flag`"


def _is_flag(op: Op) -> bool:
    return op.kind is ops.BARRIER and "waits" in op.attrs


def _is_in_order(kernel: Kernel) -> bool:
    """Whether each wait comes after all the other side's signals already."""
    waiting = set[str]()
    for top in kernel.body.ops:
        flags = [op for op in with_nested(top) if _is_flag(op)]
        waiting.update(op.attrs["side"] for op in flags if op.attrs["waits"])
        if any(not op.attrs["waits"] and waiting - {op.attrs["side"]} for op in flags):
            return False
    return True


class _Unroller(Rewriter):
    iterations = 0

    def visit(self, op: Op) -> Sequence[Value]:
        flag = next(filter(_is_flag, with_nested(op)), None)
        if flag is None:
            return self.copy(op)
        known = [x.number for x in self.each(op.args) if isinstance(x, Const)]
        if len(known) < len(op.args) or op.kind in (ops.WHILE, ops.PARALLEL):
            raise _refusal(flag, "depends on a run-time value")
        if op.kind is not ops.FOR:
            return self.copy(op)
        for counter in range(*map(int, known)):
            self.iterations += 1
            if self.iterations > _MAX_ITERATIONS:
                raise _refusal(flag, f"is in loops of more than {_MAX_ITERATIONS} iterations")
            self.inline(op.body, [const(counter, op.start.dtype)])
        return []


def _refusal(flag: Op, reason: str) -> BevelError:
    hint = "write the statements of both cores in one loop, in order and without flags: Bevel synchronises them"
    return BevelError("unsupported-op", f"this {flag_call(flag.attrs['waits'])} {reason}", flag.loc, hint)


class _Merger:
    """Pure ops are left out, since the rewriter places them where they are used."""

    def __init__(self, count: int) -> None:
        self.count, self.done = count, list[Op]()
        self.pending = {CUBE: deque[Op](), VECTOR: deque[Op]()}
        self.signals = Counter[tuple[bool, int, int]]()  # by whether it goes to the cube, flag and vector core

    def merged(self, sequence: Iterable[Op]) -> list[Op]:
        side = None
        for op in (op for op in sequence if not op.is_pure):
            if "enters" in op.attrs:
                side = op.attrs["enters"]
            elif side is not None:
                self.pending[side].append(op)
            else:
                if op.kind is MARK:  # it may stand between two blocks that wait for each other
                    self.run()
                elif op.kind is not ops.ALLOC:
                    self.drain()
                self.done.append(op)
        self.drain()
        return self.done

    def run(self) -> None:
        while any(map(self.advance, self.pending.values())):
            pass

    def drain(self) -> None:
        self.run()
        for queue in filter(None, self.pending.values()):
            message = f"`T.{queue[0].attrs['side']}` waits here for a flag that the other side does not set in time"
            raise BevelError("deadlock", message, queue[0].loc, "each wait needs a set of its own")

    def advance(self, queue: deque[Op]) -> bool:
        before = len(queue)
        while queue and (not _is_flag(queue[0]) or self.passes(queue[0])):
            self.done.append(queue.popleft())
        return len(queue) < before

    def passes(self, flag: Op) -> bool:
        (number,) = flag.args
        assert isinstance(number, Const)
        (which, name), is_cube = divmod(int(number.number), _FLAGS_PER_CORE), flag.attrs["side"] == CUBE
        cores = [which] if is_cube and flag.attrs["mode"] == ONE_VECTOR_CORE else range(self.count)
        keys = [(is_cube == flag.attrs["waits"], name, core) for core in cores]
        if flag.attrs["waits"] and not all(self.signals[key] for key in keys):
            return False
        self.signals.update(dict.fromkeys(keys, -1 if flag.attrs["waits"] else 1))
        return True
