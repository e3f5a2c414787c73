"""Asks the compiler's analyses which ops of a file can go."""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bevel.analysis.finite_values import FiniteKnownValues
from bevel.analysis.known_values import KnownValues
from bevel.analysis.live_lanes import LiveLanes
from bevel.frontends.source.dtypes import SPELLINGS, hides_promotion
from bevel.frontends.source.functions import Functions, JitFunction, Unread, jit_functions
from bevel.frontends.source.lifter import Lifted, Replacement, Site, lift
from bevel.frontends.source.names import Imports
from bevel.frontends.source.operators import Assumption
from bevel.frontends.source.tiles import NotUnderstood, Operand, Tile
from bevel.ir import ops
from bevel.ir.nodes import Op, Value
from bevel.tools.fix import reasons
from bevel.tools.fix.candidates import is_boundary_op, may_have_fixes


@dataclass(frozen=True)
class Fix:
    node: ast.expr | ast.AugAssign
    kept: ast.expr
    conversion: str | None  # the type that `kept` must be converted to, as it is spelled there
    reason: str
    notes: tuple[str, ...]


class _Finding(NamedTuple):
    site: Site
    replacement: Replacement
    reason: str

    def is_same_as(self, other: _Finding) -> bool:
        return self.site.node is other.site.node and self.replacement == other.replacement

    @property
    def drops_promotion(self) -> bool:
        _, operands, result = self.site.removable
        kept = operands[self.site.operands.index(self.replacement.kept)]
        return kept.dtype is not result.dtype and not self.replacement.dtype


_Analysis = Callable[[JitFunction, Lifted], Iterator[_Finding]]
_ABOUT_LAUNCHES = Assumption.FLOATS | Assumption.LAUNCHED | Assumption.WIDE_MATH
_ARITHMETIC = (ops.SELECT, ops.ADD, ops.SUB, ops.MUL)  # which all promote by one rule


class Level(enum.IntEnum):
    """How much may be assumed. Each level includes those before it."""

    EXACT = 0
    FLOAT32 = 1
    UNSAFE = 2


class Search(NamedTuple):
    fixes: list[Fix]
    withheld: int  # how many more `Level.FLOAT32` would give
    read: int  # how many jit functions were judged
    unread: list[Unread]


def find_fixes(module: ast.Module, file: Path, imports: Imports, level: Level, ignored_lines: frozenset[int]) -> Search:
    functions, unread = jit_functions(module, file, imports)
    finder = _Finder(functions, ignored_lines)
    promising = [function for function in finder.candidates if finder.has_findings(function)]
    exact = finder.run(promising, Level.EXACT)
    assumed = finder.run(finder.candidates if level is Level.UNSAFE else promising, max(level, Level.FLOAT32))
    fixes = exact if level is Level.EXACT else assumed
    unread = sorted([*unread, *finder.unread.values()], key=lambda each: each.line)
    return Search(fixes, max(len(assumed) - len(fixes), 0), len(functions) - len(finder.unread), unread)


class _Finder:
    def __init__(self, functions: Functions, ignored_lines: frozenset[int]):
        self.functions, self.ignored_lines = functions, ignored_lines
        self.unread = {
            function: Unread(node.name, node.lineno, "`tl` is bound to something other than `triton.language`")
            for node, function in functions.items()
            if function.has_another_tl
        }
        self.candidates = [each for each in functions.values() if each not in self.unread and may_have_fixes(each)]
        self.replaced: dict[ast.AST, Replacement] = {}
        self.fixes: list[Fix] = []

    def has_findings(self, function: JitFunction) -> bool:
        """Most functions have none even with the assumptions, and are lifted only this once."""
        try:
            lifted = self.lift(function, _ABOUT_LAUNCHES)
            return any(self.by_known_values(function, lifted)) or any(self.by_live_lanes(function, lifted))
        except NotUnderstood as error:
            self.unread[function] = Unread(function.node.name, error.line or function.node.lineno, str(error))
            return False

    def run(self, pending: list[JitFunction], level: Level) -> list[Fix]:
        """One removal can allow another, so go on until none is left: a second run then finds nothing."""
        while pending:
            changed = [function for function in pending if self.improve(function, level)]
            touches_helper = any(function.is_called for function in changed)
            pending = [each for each in self.candidates if each in changed or (touches_helper and each.mentions)]
        dropped = {node for fix in self.fixes for node in _dropped_nodes(fix.node, fix.kept)}
        fixes = [fix for fix in self.fixes if fix.node not in dropped]
        return sorted(fixes, key=lambda fix: (fix.node.lineno, fix.node.col_offset))

    def improve(self, function: JitFunction, level: Level) -> bool:
        """Removals by known values change no bit, so they go together. So do those by live lanes.

        The two kinds do not mix: of two equal `where`s in a row, each makes the other redundant.
        """
        try:
            for assumes in (Assumption.NONE, _ABOUT_LAUNCHES)[: level + 1]:
                lifted, searches = self.lift(function, assumes), (self.by_known_values, self.by_live_lanes)
                if any(self.apply(search, function, lifted, assumes) for search in searches):
                    return True
            if level is Level.UNSAFE:
                if_finite = functools.partial(self.by_known_values, finite=True)
                return self.apply(if_finite, function, self.lift(function, ~Assumption.NONE), ~Assumption.NONE)
        except NotUnderstood:
            pass
        return False

    def apply(self, search: _Analysis, function: JitFunction, lifted: Lifted, assumes: Assumption) -> bool:
        """Accept all that the search finds. A search without an assumption tells which findings rest on it."""
        if not (findings := list(search(function, lifted))):
            return False
        # The arithmetic that hides a promotion may be about to go itself. Its operand is judged again afterwards.
        operands = {id(x) for found in findings for x in found.site.removable.operands}
        findings = [x for x in findings if not (x.drops_promotion and id(x.site.removable.result) in operands)]
        without = {x: [*search(function, self.lift(function, assumes ^ x))] for x in assumes & _ABOUT_LAUNCHES}
        for found in findings:
            needs = [x for x, others in without.items() if not any(map(found.is_same_as, others))]
            notes = [reasons.IF_FINITE] * (Assumption.UNSIGNED_ZERO in assumes)
            if Assumption.FLOATS in needs:
                notes.append(reasons.assumed_floats(lifted, found.site.removable.op))
            if Assumption.LAUNCHED in needs:
                notes.append(f"assumes that `{function.node.name}` is launched, and never called with tiles")
            if Assumption.WIDE_MATH in needs:
                notes.append(reasons.WIDE_MATH)
            kept, dtype = self.replaced[found.site.node] = found.replacement
            conversion = f"{_language(function)}.{SPELLINGS[dtype]}" if dtype else None
            self.fixes.append(Fix(found.site.node, kept, conversion, found.reason, tuple(notes)))
        return True

    def lift(self, function: JitFunction, assumes: Assumption) -> Lifted:
        return lift(function, self.functions, self.replaced, assumes)

    def by_known_values(self, function: JitFunction, lifted: Lifted, finite: bool = False) -> Iterator[_Finding]:
        if sites := [site for site in lifted.sites if is_boundary_op(site)]:
            known = (FiniteKnownValues if finite else KnownValues)(lifted.kernel)
            for site in sites:
                value = _redundant(known, site)
                if value and (replacement := self.replacement(function, lifted, site, value)):
                    yield _Finding(site, replacement, reasons.known(lifted, known, site, replacement.kept, value))

    def by_live_lanes(self, function: JitFunction, lifted: Lifted) -> Iterator[_Finding]:
        if sites := [(site, op) for site in lifted.sites if (op := _masking_op(site))]:
            live = LiveLanes(lifted.kernel)
            for site, op in sites:
                value = live.chosen(op) if op.kind is ops.SELECT else live.unscaled(op)
                if value and (replacement := self.replacement(function, lifted, site, value)):
                    yield _Finding(site, replacement, reasons.unused(site, replacement.kept))

    def replacement(self, function: JitFunction, lifted: Lifted, site: Site, value: Value) -> Replacement | None:
        """The operand that gave this value, if it can stand for the op: in shape, in type and in effects."""
        (op, operands, result), node = site.removable, site.node
        first = op.kind is ops.SELECT
        at = 0 if len(operands) > len(op.args) else op.args.index(value, first)
        kept, text = operands[at], site.operands[at]
        if not isinstance(kept, Tile) or kept.shape != result.shape:
            return None
        if not result.hidden - kept.hidden <= lifted.t.likely_scalars:
            return None
        dtype = None if kept.dtype is result.dtype else result.dtype
        if dtype and (dtype not in SPELLINGS or not _language(function)):
            if op.kind not in _ARITHMETIC or not _is_promoted_unseen(
                lifted, kept, operands[1 + 2 * first - at], result
            ):
                return None
            dtype = None
        if isinstance(node, ast.AugAssign) and (at != 0 or dtype):
            return None
        if not self.ignored_lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1)):
            return None
        return Replacement(text, dtype) if lifted.with_effects.isdisjoint(_dropped_nodes(node, text)) else None


def _masking_op(site: Site) -> Op | None:
    """The `select` or the product that stands in the kernel for this site, unless it was folded into something else."""
    written, placed = site.removable.op, site.removable.result.value.op
    if written.kind is ops.MUL and placed and placed.kind is ops.MUL and set(placed.args) == set(written.args):
        return placed if is_boundary_op(site) else None
    return written if written.kind is ops.SELECT else None


def _is_promoted_unseen(lifted: Lifted, kept: Tile, other: Operand, result: Tile) -> bool:
    targets, beside = lifted.t.uses.conversions(result), other.dtype if isinstance(other, Tile) else other
    return targets is not None and hides_promotion(kept.dtype, beside, targets)


def _redundant(known: KnownValues, site: Site) -> Value | None:
    op = site.removable.op
    if len(site.operands) == len(op.args):
        return known.redundant(op)
    raised = op.args[0].op  # a clamp is a maximum and then a minimum, and both must do nothing
    assert raised is not None
    x = raised.args[0]
    return x if known.redundant(raised) is x and known.redundant(Op(op.kind, [x, op.args[1]])) is x else None


def _dropped_nodes(node: ast.AST, kept: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if child is not kept:
            yield child
            yield from _dropped_nodes(child, kept)


def _language(function: JitFunction) -> str | None:
    spellings = function.scope.spelling_of_language()
    return next((text for text in spellings if text.partition(".")[0] not in function.locals), None)
