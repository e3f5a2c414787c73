"""Why an op can go, in a line and in the user's own words."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable

from bevel.analysis.known_values import KnownValues
from bevel.frontends.source.lifter import Lifted, Load, Site
from bevel.ir import ops
from bevel.ir.nodes import Const, Op, Value
from bevel.ir.rewrite import flows_into, reachable

IF_FINITE = "unsafe: assumes that values are finite, and ignores the sign of zero"
WIDE_MATH = "assumes that no math function is given bfloat16, which only forks of Triton allow"
_LONGEST = 48


def known(lifted: Lifted, analysis: KnownValues, site: Site, kept: ast.expr, value: Value) -> str:
    op, others = site.removable.op, [node for node in site.operands if node is not kept]
    if op.kind is ops.SELECT:
        side = "false" if kept is site.operands[1] else "true"
        claim = f"{_say(kept)} is {_say(others[1])} wherever {_say(others[0])} is {side}"
    elif isinstance(site.node, ast.Call):
        if len(others) == 2:
            return f"{_say(kept)} is always between {_say(others[0])} and {_say(others[1])}"
        limit = f"{'below' if op.kind is ops.MAX else 'above'} {_say(others[0])}" if others else "negative"
        return f"{_say(kept)} is never {limit}"
    else:
        verb = {ops.MUL: "multiplying by", ops.ADD: "adding", ops.SUB: "subtracting"}[op.kind]
        if any(isinstance(arg, Const) for arg in op.args):
            return f"{verb} {_say(others[0])} does not change {_say(kept)}"
        claim = f"{verb} {_say(others[0])} only resets lanes of {_say(kept)} to what they hold"
    loads = _loads(lifted, [value], _carries_the_fact(analysis, op))
    if not loads:
        return f"{claim}: an earlier operation has set those lanes"
    by_text: dict[str, list[int]] = {}
    for load in loads:
        by_text.setdefault(f"other={_say(load.other)}" if load.other else "zero padding", []).append(load.line)
    return f"{claim}: loaded with " + ", ".join(f"{text} at {_lines(at)}" for text, at in by_text.items())


def _carries_the_fact(analysis: KnownValues, op: Op) -> Callable[[Value], bool]:
    """A `where` is explained only by what is known under its own mask."""
    if op.kind is ops.SELECT:
        true, false, _ = analysis.masks[op.condition]
        tests = {literal.value for literal in true | false}
        return lambda source: any(literal.value in tests for literal in analysis.facts.get(source, ()))
    absorbed = {x for absorbing in analysis.absorbing.values() for x, found in absorbing.memo.items() if found}
    return lambda source: bool(analysis.facts.get(source)) or source in absorbed


def unused(site: Site, kept: ast.expr) -> str:
    if site.removable.op.kind is ops.MUL:
        return f"nothing uses the lanes where {_say(site.operands[kept is site.operands[0]])} is not 1"
    side = "false" if kept is site.operands[1] else "true"
    return f"nothing uses the lanes where {_say(site.operands[0])} is {side}"


def assumed_floats(lifted: Lifted, op: Op) -> str:
    loads = {load: load.result for load in lifted.loads if load.result.dtype.is_float}
    reached = set(_loads(lifted, op.args, lambda source: bool(source.shape) or source in loads.values()))
    assumed = [load for load in loads if lifted.loads[load] in reached] or list(loads)
    fills = [load.one("fill") for load in assumed]
    infinite = any(isinstance(fill, Const) and math.isinf(fill.number) for fill in fills)
    lines = _lines(lifted.loads[load].line for load in assumed)
    return f"assumes that what is loaded at {lines} is float32 or a narrower float" + " that has infinities" * infinite


def _loads(lifted: Lifted, values: Iterable[Value], follows: Callable[[Value], bool]) -> list[Load]:
    """The loads with an `other` that these values come from."""

    def sources_of(value: Value) -> Iterable[Value]:
        return filter(follows, flows_into(value) or (value.op.operands if value.op and value.op.is_pure else ()))

    reached = {value.op for value in reachable(values, sources_of)}
    return sorted((load for op, load in lifted.loads.items() if op in reached), key=lambda load: load.line)


def _lines(numbers: Iterable[int]) -> str:
    *rest, last = sorted(set(numbers)) or [0]
    return f"lines {', '.join(map(str, rest))} and {last}" if rest else f"line {last}"


def _say(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."
