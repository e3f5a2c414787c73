"""MLIR's generic form, respelled as Triton's own. MLIR prints it for a module that its verifier would not take, such as
one with an extent that is no power of two.

    "arith.cmpi"(%a, %b) <{predicate = 2 : i64}> : (i32, i32) -> i1      becomes      arith.cmpi slt %a, %b : i1
"""

from __future__ import annotations

import re
from collections.abc import Callable

from bevel.frontends.triton.syntax import Module, RawBlock, RawOp

_PARTS = re.compile(r"\(([^)]*)\)(?:\[([^\]]*)\])?(?: <\{(.*)\}>)?(?: \([, ]*\))?(?: \{(.*)\})? : \(.*\) -> (.*)")
_BLOCK_PARAM = re.compile(r"%[\w.$-]+: [^%]*?(?= loc\(|, %|\):$)")


def _numbered(names: str, first: int = 0) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


_INTEGER_TESTS = _numbered("eq ne slt sle sgt sge ult ule ugt uge")
_FLOAT_TESTS = _numbered("false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true")
# Enumerations that Triton writes before the operands, in this order.
_KEYWORDS = {
    "atomic_rmw_op": _numbered("and or xor add fadd max min umax umin exch", 1),
    "kind": _numbered("add min max inc dec and or xor", 1),
    "sem": _numbered("relaxed acquire release acq_rel", 1),
    "scope": _numbered("gpu cta sys", 1),
}
_KEYWORDS_OF = {
    "arith.cmpi": {"predicate": _INTEGER_TESTS},
    "arith.cmpf": {"predicate": _FLOAT_TESTS},
    **{f"tt.get_{name}": {"axis": _numbered("x y z")} for name in ("program_id", "num_programs")},
}
# Those that it writes as attributes.
_ENUMERATIONS = {
    "cache": ("cacheModifier", _numbered("none ca cg wb cs wt cv", 1)),
    "inputPrecision": ("inputPrecision", _numbered("tf32 tf32x3 ieee bf16x3 bf16x6")),
    "propagateNan": ("propagateNan", {0: "none", 0xFFFF: "all"}),
    "rounding": ("rounding", _numbered("rtz rtne")),
}
_LEADING = "asm_string", "callee", "message", "prefix"  # written first, with no name
# These follow from the operands, or only allow a coarser result.
_DROPPED = "addrSpace allow_reorder evict fastmath op_bundle_sizes operandSegmentSizes overflowFlags value"


def respelled(module: Module) -> Module:
    pending = list(module.top.ops)
    while pending:
        op = pending.pop()
        pending += (inner for region in op.regions for block in region for inner in block.ops)
        if op.is_generic:
            try:
                op.text = _Generic(module, op).text()
            except (KeyError, IndexError, ValueError):
                raise module.error(f"cannot read this `{op.name}`", op.line) from None
            op.name = op.name.removeprefix("builtin.")
    return module


def _items(text: str) -> list[str]:
    """What stands between the commas that are in no brackets."""
    items, depth = [""], 0
    for piece in re.split(r"(->|[,<>()\[\]{}])", text):
        depth += (piece in ("<", "(", "[", "{")) - (piece in (">", ")", "]", "}"))
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items if item.strip()]


class _Generic:
    def __init__(self, module: Module, op: RawOp) -> None:
        if (found := _PARTS.fullmatch(op.text)) is None:
            raise ValueError
        operands, successors, properties, attributes, self.result = found.groups("")
        self.module, self.op, self.operands, self.successors = module, op, _items(operands), _items(successors)
        self.attrs = dict(item.partition(" = ")[::2] for item in _items(f"{properties}, {attributes}"))

    @property
    def entry(self) -> RawBlock:
        return self.op.regions[0][0]

    def text(self) -> str:
        head = _HEADS.get(self.op.name, _Generic.plain)(self)
        attrs = [
            f"{_ENUMERATIONS[name][0]} = {self.word(name, _ENUMERATIONS[name][1])}"
            if name in _ENUMERATIONS
            else f"{name} = {value}".removesuffix(" = ")
            for name, value in list(self.attrs.items())
            if name not in _DROPPED.split()
        ]
        return f" {head}" + f" {{{', '.join(attrs)}}}" * bool(attrs) + f" -> {self.result}"

    def word(self, name: str, words: dict[int, str]) -> str:
        return words[int(self.attrs.pop(name).partition(" ")[0])]

    def plain(self) -> str:
        keywords = _KEYWORDS_OF.get(self.op.name, _KEYWORDS)
        words = [self.word(name, keywords[name]) for name in keywords if name in self.attrs]
        return " ".join([*words, *(self.attrs.pop(x) for x in _LEADING if x in self.attrs), ", ".join(self.operands)])

    def constant(self) -> str:
        return f"{self.attrs['value'].partition(' : ')[0]} : {self.result}"

    def function(self) -> str:
        visibility = self.module.string(self.attrs.get("sym_visibility", "public"))
        params, promises = _BLOCK_PARAM.findall(self.entry.header), _items(self.attrs.get("arg_attrs", "[]")[1:-1])
        listed = ", ".join(f"{param} {promise}" for param, promise in zip(params, promises or [""] * len(params)))
        name, self.attrs = self.attrs["sym_name"], {}
        return f"{visibility} @{name}({listed})"

    def carried(self, params: list[str], inits: list[str]) -> str:
        return ", ".join(f"{param} = {init}" for param, init in zip(params, inits, strict=True))

    def for_loop(self) -> str:
        (counter, *params), (start, stop, step, *inits) = self.entry.params, self.operands
        sign = "unsigned " * (self.attrs.pop("unsignedCmp", None) is not None)
        return f"{sign}{counter} = {start} to {stop} step {step} iter_args({self.carried(params, inits)})"

    def branch(self) -> str:
        sizes = self.attrs.get("operandSegmentSizes", f": 0, {len(self.operands)}").partition(":")[2]
        operands = iter(self.operands)
        condition, *passed = (", ".join(next(operands, "") for _ in range(int(n))) for n in re.findall(r"\d+", sizes))
        return ", ".join([condition, *(f"{to}({args} : _)" for to, args in zip(self.successors, passed, strict=True))])

    def with_value_last(self) -> str:
        self.operands.append(self.operands.pop(1))
        return self.plain()


_HEADS: dict[str, Callable[[_Generic], str]] = {
    "arith.constant": _Generic.constant,
    "tt.func": _Generic.function,
    "scf.for": _Generic.for_loop,
    "scf.while": lambda op: f"({op.carried(op.entry.params, op.operands)})",
    **dict.fromkeys(("cf.br", "cf.cond_br"), _Generic.branch),
    **dict.fromkeys(("tt.descriptor_store", "tt.descriptor_reduce"), _Generic.with_value_last),
}
