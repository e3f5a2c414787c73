"""Which ops `fix` asks the analyses about."""

from __future__ import annotations

import ast

from bevel.analysis.source_terms import ancestry
from bevel.frontends.source.functions import JitFunction
from bevel.frontends.source.lifter import Site
from bevel.ir import ops
from bevel.ir.folding import unbroadcast
from bevel.ir.nodes import Const, Value

_CALLS = ("where", "maximum", "minimum", "abs", "clamp")
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult)


def may_have_fixes(function: JitFunction) -> bool:
    """A quick test of the syntax: with no such call, and no arithmetic on a mask, a 0 or a 1, it need not be lifted."""
    operands: list[ast.expr] = []
    definitions: list[tuple[ast.expr, ast.expr]] = []
    for node in function.nodes:
        if isinstance(node, ast.Call):
            meaning = function.scope.resolve(node.func) if isinstance(node.func, ast.Name) else None
            name = meaning.rpartition(".")[2] if isinstance(meaning, str) else getattr(node.func, "attr", None)
            if name in _CALLS:
                return True
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, _ARITHMETIC):
            sides = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.value]
            neutral = 1 if isinstance(node.op, ast.Mult) else 0
            if any(isinstance(side, ast.Constant) and side.value == neutral for side in sides):
                return True
            operands += sides
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            definitions.append((node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value))
    return _has_a_mask(function, operands, definitions)


def _has_a_mask(function: JitFunction, operands: list[ast.expr], definitions: list[tuple[ast.expr, ast.expr]]) -> bool:
    """Whether an operand may be made from a comparison. `definitions` has each assignment's target and value."""
    masks: set[str] = set()

    def may_be_mask(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):  # a conversion, or a helper
            is_conversion = isinstance(node.func, ast.Attribute) and node.func.attr in ("to", "cast", "expand_dims")
            parts = [node.func, *node.args] if is_conversion else []
            return any(map(may_be_mask, parts)) or function.scope.resolve(node.func) in function.mentions
        if isinstance(node, ast.Name | ast.Compare):
            return isinstance(node, ast.Compare) or node.id in masks
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
            return False
        return any(map(may_be_mask, ast.iter_child_nodes(node)))

    for target, value in sorted(definitions, key=lambda pair: pair[0].lineno):
        if may_be_mask(value):
            masks.update(node.id for node in ast.walk(target) if isinstance(node, ast.Name))
    return any(map(may_be_mask, operands))


def is_boundary_op(site: Site) -> bool:
    """Arithmetic counts if one side is a literal, or is made from a mask.

    A named constant may be changed later, and the `* 1` of an index is a stride that its author spelled out. Both stay.
    """
    if isinstance(site.node, ast.Call):
        return True
    for arg, node in zip(site.removable.op.args, site.operands):
        if isinstance(arg, Const):
            if isinstance(node, ast.Constant) and arg.number in (0, 1) and _is_data(site.removable.op.result):
                return True
        elif made := unbroadcast(arg).op:
            made = (made.args[0].op or made) if made.kind is ops.RESHAPE else made
            if made.kind is ops.SELECT or (made.kind is ops.CAST and "unsigned" in made.attrs):
                return True
    return False


def _is_data(value: Value) -> bool:
    return value.dtype.is_float or any(op.kind is ops.LOAD and op.shape for op in ancestry(value))
