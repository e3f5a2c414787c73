"""The rewriter that every pass builds on, and dead code elimination (DCE)."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from bevel.errors import internal_error
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.nodes import NOTHING, Box, Const, Kernel, Op, Region, Span, Value

T = TypeVar("T")
_TYPE = operator.attrgetter("type")


class OnDemand(Generic[T]):
    """A fact about each value, worked out from the facts of its inputs when first asked for, without recursion."""

    def __init__(self) -> None:
        self.memo: dict[Value, T] = {}

    def inputs(self, value: Value) -> Iterable[Value]:
        return value.op.operands if value.op is not None and value.op.is_pure else ()

    def compute(self, value: Value) -> T:
        raise NotImplementedError

    def __getitem__(self, value: Value) -> T:
        memo, stack = self.memo, [value]
        while value not in memo:
            if missing := [needed for needed in self.inputs(stack[-1]) if needed not in memo]:
                stack += missing
            elif (ready := stack.pop()) not in memo:
                memo[ready] = self.compute(ready)
        return memo[value]


def leaves(value: Value, is_inner: Callable[[Op], object]) -> list[Value]:
    """What an expression of these ops is made from: each value once, left to right, and without recursion."""
    found, seen, pending = [], set(), [value]
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            if part.op is not None and is_inner(part.op):
                pending += reversed(part.op.args)
            else:
                found.append(part)
    return found


def reachable(starts: Iterable[Value], sources_of: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """These values, their sources, the sources of those, and so on."""
    found, pending = set[Value](), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += sources_of(value)
    return found


class _Placer(OnDemand[Value]):
    """Builds, at the current point, a pure expression that the rewriter has not met: floating, or defined later."""

    def __init__(self, builder: Builder, placed: Mapping[Value, Value], earlier: dict[Value, Value]) -> None:
        super().__init__()
        self.builder, self.placed, self.earlier = builder, placed, earlier

    def is_at_hand(self, value: Value) -> bool:
        return value in self.earlier and self.builder.can_use(self.earlier[value])

    def inputs(self, value: Value) -> Iterable[Value]:
        return () if value in self.placed or self.is_at_hand(value) else super().inputs(value)

    def compute(self, value: Value) -> Value:
        if isinstance(value, Const) or value in self.placed:
            return self.placed.get(value, value)
        if self.is_at_hand(value):
            return self.earlier[value]
        op = value.op
        if op is None or not op.is_pure:
            raise internal_error(f"{value} is used where it is not defined", op.loc if op else None)
        named = {name: [self.memo[x] for x in values] for name, values in op.named.items()}
        results = self.builder.emit(op.kind, [self.memo[x] for x in op.args], op.attrs, named)
        self.earlier.update(zip(op.results, results))
        return self.earlier[value]


class Rewriter:
    """Copies a kernel op by op through an optimising builder. A pass overrides `visit`. `self[x]` maps values."""

    # Whether no value is ever mapped twice. Then a floating chain is placed once, not again for each of its links.
    maps_once = False

    def __init__(self, kernel: Kernel, builder: Builder | None = None) -> None:
        self.kernel = kernel
        self.b = builder or Builder()
        self.env: dict[Value, Value] = {}
        self._placed: dict[Value, Value] = {}
        self.requirements: dict[Value, str] = {}  # conditions on the launch that this pass has relied on

    def __getitem__(self, value: Value) -> Value:
        new = self.env.get(value)
        if new is not None:
            return new
        if isinstance(value, Const):
            return value
        return _Placer(self.b, self.env, self._placed if self.maps_once else {})[value]

    def each(self, values: Iterable[Value]) -> list[Value]:
        return list(map(self.__getitem__, values))

    def named(self, op: Op) -> dict[str, list[Value]]:
        return {name: self.each(values) for name, values in op.named.items()}

    def box(self, box: Box) -> Box:
        return tuple(Span(self[lo], self[hi]) for lo, hi in box)

    def visit(self, op: Op) -> Sequence[Value]:
        """Build what stands for `op`, and return what stands for its results."""
        return self.copy(op)

    def copy(
        self,
        op: Op,
        args: Sequence[Value] | None = None,
        attrs: Mapping[str, Any] | None = None,
        **named: Sequence[Value],
    ) -> Sequence[Value]:
        """Copy `op`, with any parts that are given in place of its own. Those are old or floating values too."""
        if args is None and attrs is None and not (named or op.regions):  # most ops, so it is worth a path
            return self._copy_plain(op)
        new_args = self.each(op.args if args is None else args)
        if op.kind is ops.IF:
            return self.b.branch(new_args[0], *(lambda arm=arm: self.inline(arm, ()) for arm in op.regions))
        new_named = {name: self.each(values) for name, values in {**op.named, **named}.items()}
        regions = [self.region(region, is_loop=not op.kind.is_concurrent) for region in op.regions]
        return self.b.emit(op.kind, new_args, op.attrs if attrs is None else attrs, new_named, regions)

    def _copy_plain(self, op: Op) -> Sequence[Value]:
        """Operands of the same types need not meet the type rule again."""
        new = tuple(map(self.__getitem__, op.operands))
        types = list(map(_TYPE, op.results)) if list(map(_TYPE, new)) == list(map(_TYPE, op.operands)) else None
        if not op.named:
            return self.b.emit(op.kind, new, op.attrs, NOTHING, (), types)
        rest = iter(new[len(op.args) :])
        named = {name: tuple(itertools.islice(rest, len(values))) for name, values in op.named.items()}
        return self.b.emit(op.kind, new[: len(op.args)], op.attrs, named, (), types)

    def region(self, region: Region, is_loop: bool = True) -> Region:
        params = [Value(param.type, param.name) for param in region.params]
        return self.b.region(params, lambda *args: self.inline(region, args), is_loop)

    def inline(self, region: Region, args: Sequence[Value]) -> list[Value]:
        """Rewrite the region's ops at the current point, and return what it yields."""
        self.env.update(zip(region.params, args))
        self.visit_all(region.ops)
        return self.each(region.yields)

    def visit_all(self, sequence: Iterable[Op]) -> None:
        for op in sequence:
            self.b.loc = op.loc
            made = self.visit(op)
            for old, new in zip(op.results, made) if op.results else ():
                self.env[old] = new
                if old.name and new.name is None and new.op is not None:
                    new.name = old.name

    def run(self, **attrs: Any) -> Kernel:
        kernel = self.kernel
        body, host = self._top(kernel.body), kernel.host and self._top(kernel.host)
        return dataclasses.replace(kernel, body=body, host=host, attrs={**kernel.attrs, **attrs})

    def _top(self, region: Region) -> Region:
        params = [Value(param.type, param.name) for param in region.params]
        built = self.b.region(params, lambda *args: self.inline(region, args))
        if self.requirements:
            tests = Rewriter(self.kernel)
            tests.env.update(zip(region.params, params))
            built = Region(params, tests.b.region([], lambda: tests._require(self.requirements)).ops + built.ops)
            self.requirements.clear()
        return without_dead_code(built)

    def _require(self, requirements: Mapping[Value, str]) -> None:
        for condition, assumption in requirements.items():
            self.b.emit(ops.REQUIRE, [self[condition]], {"assumption": assumption})


def rewrite(kernel: Kernel, rule: Callable[[Rewriter, Op], Sequence[Value] | None], once: bool = False) -> Kernel:
    """Apply a rule to every op. Where it returns None, the op is copied."""

    class WithRule(Rewriter):
        maps_once = once

        def visit(self, op: Op) -> Sequence[Value]:
            results = rule(self, op)
            return self.copy(op) if results is None else results

    return WithRule(kernel).run()


def flows_into(value: Value) -> Sequence[Value] | None:
    """The values that control flow may hand to a result or parameter of `if`, `for` or `while`. None for the rest."""
    op = value.op or value.owner
    if op is None or op.kind not in (ops.IF, ops.FOR, ops.WHILE):
        return None
    if op.kind is ops.IF:
        return [arm.yields[op.results.index(value)] for arm in op.regions]
    if value in op.carried or (op.kind is ops.FOR and value.op):
        slot = (op.results if value.op else op.carried).index(value)
        return [op.inits[slot], op.body.yields[slot]]
    passed = op.results if value.op else op.body.params
    return None if op.kind is ops.FOR else [op.regions[0].yields[1 + passed.index(value)]]


def _live(top: Region) -> set[Op | Value]:
    """The ops and values that some lasting effect depends on. A write to a buffer is live if the buffer is."""
    parent: dict[Op, Op] = {}
    writers: dict[Value, list[Op]] = {}
    live: set[Op | Value] = set()
    values, kept = list(top.yields), list[Op]()
    for op in top.walk():
        if op.is_pure:
            continue
        for region in op.regions:
            parent.update(dict.fromkeys(region.ops, op))
        if op.kind.is_lasting or "volatile" in op.attrs:
            kept.append(op)
        for buffer in ops.buffers_written(op) if op.kind.writes_buffers else ():
            writers.setdefault(buffer, []).append(op)
            if buffer.op and "address" in buffer.op.named:  # another buffer may lie in the same place
                kept.append(op)
    while values or kept:
        while kept:
            if (op := kept.pop()) in live:
                continue
            live.add(op)
            if op in parent and parent[op] not in live:
                kept.append(parent[op])
            if not op.regions:
                values += op.operands
            elif op.kind is ops.WHILE:
                values.append(op.regions[0].yields[0])
            elif op.kind is ops.FOR:
                values += op.bounds
            else:
                values += op.operands
                values += [y for region in op.regions if op.kind is not ops.IF for y in region.yields]
        fresh, values = set(values) - live, []
        live |= fresh
        for value in fresh:
            if (definition := value.op or value.owner) is not None:
                kept.append(definition)
                if not definition.is_pure:
                    values += (carried := flows_into(value) if definition.regions else None) or ()
                    kept += () if carried else writers.get(value, ())
    return live


def without_dead_code(top: Region) -> Region:
    """Drop what nothing depends on. This takes over the values of `top`, which must be fresh from a builder."""
    live = _live(top)

    def keep(items: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
        return [item for item, flag in zip(items, flags) if flag]

    def either(*rows: Sequence[Value]) -> list[bool]:
        return [any(value in live for value in column) for column in zip(*rows)]

    def prune(region: Region, params: Sequence[bool] | None = None, yields: Sequence[bool] | None = None) -> Region:
        kept = tuple([prune_inside(op) if op.regions else op for op in region.ops if op in live])
        if kept == region.ops and all(params or ()) and all(yields or ()):
            return region
        return Region(
            region.params if params is None else keep(region.params, params),
            kept,
            region.yields if yields is None else keep(region.yields, yields),
        )

    def prune_inside(op: Op) -> Op:
        args: Sequence[Value] = op.args
        first, last, results = op.regions[0], op.regions[-1], [True] * len(op.results)
        if op.kind is ops.IF:
            results = either(op.results)
            regions = [prune(arm, None, results) for arm in op.regions]
        elif op.kind is ops.FOR:
            results = either(op.results, op.carried)
            args, regions = keep(args, [True] * 3 + results), [prune(first, [True, *results], results)]
        elif op.kind is ops.WHILE:
            carried, results = either(first.params), either(op.results, last.params)
            args = keep(args, carried)
            regions = [prune(first, carried, [True, *results]), prune(last, results, carried)]
        else:
            regions = [prune(region) for region in op.regions]
        if all(results) and all(map(operator.is_, regions, op.regions)):
            return op
        pruned = Op(op.kind, args, op.attrs, op.named, regions, op.loc)
        pruned.results = tuple(keep(op.results, results))
        for result in pruned.results:
            result.op = pruned
        return pruned

    return prune(top)
