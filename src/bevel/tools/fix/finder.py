"""Asks the compiler's analyses which ops of a file can go."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bevel.analysis.finite_values import FiniteKnownValues
from bevel.analysis.known_values import KnownValues
from bevel.analysis.live_lanes import LiveLanes
from bevel.frontends.source.dtypes import SPELLINGS
from bevel.frontends.source.lifter import Lifted, Replacement, Site, lift
from bevel.frontends.source.names import JitFunction, jit_functions
from bevel.frontends.source.tiles import NotUnderstood, Tile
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


_Search = Callable[[JitFunction, Lifted], Iterator[_Finding]]


def find_fixes(
    module: ast.Module, unsafe: bool = False, ignored_lines: frozenset[int] = frozenset(), file: str = "<source>"
) -> list[Fix]:
    return _Finder(jit_functions(module, file), unsafe, ignored_lines).run()


class _Finder:
    def __init__(self, functions: Mapping[ast.FunctionDef, JitFunction], unsafe: bool, ignored_lines: frozenset[int]):
        self.functions, self.unsafe, self.ignored_lines = functions, unsafe, ignored_lines
        self.replaced: dict[ast.AST, Replacement] = {}
        self.fixes: list[Fix] = []

    def run(self) -> list[Fix]:
        """One removal can allow another, so go on until none is left: a second run then finds nothing."""
        pending = functions = [function for function in self.functions.values() if may_have_fixes(function)]
        while pending:
            changed = [function for function in pending if self.improve(function)]
            touches_helper = any(function.is_called for function in changed)
            pending = [
                function for function in functions if function in changed or (touches_helper and function.mentions)
            ]
        dropped = {node for fix in self.fixes for node in _dropped_nodes(fix.node, fix.kept)}
        fixes = [fix for fix in self.fixes if fix.node not in dropped]
        return sorted(fixes, key=lambda fix: (fix.node.lineno, fix.node.col_offset))

    def improve(self, function: JitFunction) -> bool:
        """Removals by known values change no bit, so they go together. So do those by live lanes.

        The two kinds do not mix: of two equal `where`s in a row, each makes the other redundant.
        """
        try:
            lifted = self.lift(function)
            if self.apply(self.by_known_values, function, lifted) or self.apply(self.by_live_lanes, function, lifted):
                return True
            if self.unsafe:
                return self.apply(self.if_finite, function, self.lift(function, ignore_zero_sign=True), is_unsafe=True)
        except NotUnderstood:
            pass
        return False

    def apply(self, search: _Search, function: JitFunction, lifted: Lifted, is_unsafe: bool = False) -> bool:
        """Accept all that the search finds. A second search tells which findings rest on the loads being of floats."""
        if not (findings := list(search(function, lifted))):
            return False
        plain = self.lift(function, assume_floats=False, ignore_zero_sign=is_unsafe)
        certain = {(found.site.node, found.replacement) for found in search(function, plain)}
        for found in findings:
            notes = [reasons.IF_FINITE] * is_unsafe
            if (found.site.node, found.replacement) not in certain:
                notes.append(reasons.assumed_floats(lifted, found.site.removable.op))
            self.accept(function, found, notes)
        return True

    def lift(self, function: JitFunction, assume_floats: bool = True, ignore_zero_sign: bool = False) -> Lifted:
        return lift(function, self.functions, self.replaced, assume_floats, ignore_zero_sign)

    def accept(self, function: JitFunction, found: _Finding, notes: list[str]) -> None:
        kept, dtype = self.replaced[found.site.node] = found.replacement
        conversion = f"{_language(function)}.{SPELLINGS[dtype]}" if dtype else None
        self.fixes.append(Fix(found.site.node, kept, conversion, found.reason, tuple(notes)))

    def by_known_values(
        self, function: JitFunction, lifted: Lifted, analysis: type[KnownValues] = KnownValues
    ) -> Iterator[_Finding]:
        sites = [site for site in lifted.sites if is_boundary_op(site)]
        if sites:
            known = analysis(lifted.kernel)
            for site in sites:
                value = _redundant(known, site)
                if value and (replacement := self.replacement(function, lifted, site, value)):
                    yield _Finding(site, replacement, reasons.known(lifted, known, site, replacement.kept, value))

    def if_finite(self, function: JitFunction, lifted: Lifted) -> Iterator[_Finding]:
        return self.by_known_values(function, lifted, FiniteKnownValues)

    def by_live_lanes(self, function: JitFunction, lifted: Lifted) -> Iterator[_Finding]:
        sites = [site for site in lifted.sites if site.removable.op.kind is ops.SELECT]
        if sites:
            live = LiveLanes(lifted.kernel)
            for site in sites:
                value = live.chosen(site.removable.op)
                if value and (replacement := self.replacement(function, lifted, site, value)):
                    yield _Finding(site, replacement, reasons.unused(site, replacement.kept))

    def replacement(self, function: JitFunction, lifted: Lifted, site: Site, value: Value) -> Replacement | None:
        """The operand that gave this value, if it can stand for the op: in shape, in type and in effects."""
        (op, operands, result), node = site.removable, site.node
        first = op.kind is ops.SELECT
        at = 0 if len(operands) > len(op.args) else op.args.index(value, first)
        kept, text = operands[at], site.operands[at]
        if not isinstance(kept, Tile) or kept.shape != result.shape or not result.hidden <= kept.hidden:
            return None
        dtype = None if kept.dtype is result.dtype else result.dtype
        if dtype and (dtype not in SPELLINGS or not _language(function)):
            return None
        if isinstance(node, ast.AugAssign) and (at != 0 or dtype):
            return None
        if not self.ignored_lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1)):
            return None
        return Replacement(text, dtype) if lifted.with_effects.isdisjoint(_dropped_nodes(node, text)) else None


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
