"""Runs inline PTX symbolically: each register holds a value of the IR, and each instruction builds ops."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import Builder
from bevel.ir.expr import Expr
from bevel.ir.nodes import Kernel, Op, Value, const
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.ir.types import F32, F64, I1, I32, I64, INT_OF_WIDTH, DType
from bevel.passes.ptx.instructions import TYPES, Instruction, Unknown, joined, parts, resized
from bevel.passes.ptx.operands import COMMENT, OPERAND, REGISTER_BITS, constraints, packed
from bevel.passes.runner import Options, compiler_pass

_STATEMENT = re.compile(r"([{}\s]*)(?:@(!?\S+)\s+)?(\.reg\s*\.\w+|[\w.:]*)\s*(.*)", re.DOTALL)
_ITEM = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


@dataclass
class _Register:
    bits: int
    held: Expr | None = None


class _Machine:
    def __init__(self, builder: Builder) -> None:
        self.b, self.registers = builder, ChainMap[str, _Register]()

    def number(self, value: float, dtype: DType) -> Expr:
        return Expr(self.b, const(value, dtype))

    def read(self, name: str, dtype: DType) -> Expr:
        if name.startswith("!") and dtype is I1:
            return ~self.read(name[1:], dtype)
        if name.startswith("{"):
            names = _items(name[1:-1])
            return joined([self.read(x, _integer(dtype.bits // len(names))) for x in names], dtype)
        if name in self.registers:
            return resized(self.registers[name].held or self.number(0, I32), dtype)
        if found := re.fullmatch(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})", name):
            value = self.number(int(name[2:], 16), I32 if found[1] else I64).view(F32 if found[1] else F64)
            return value.to(dtype) if dtype.is_float else resized(value, dtype)
        try:
            return self.number(float(name) if dtype.is_float else int(name.rstrip("U"), 0), dtype)
        except ValueError:
            raise Unknown from None

    def write(self, name: str, value: Expr, guard: Expr | None, is_signed: bool) -> None:
        if name.startswith("{"):
            names = _items(name[1:-1])
            for each, part in zip(names, parts(value, _integer(value.dtype.bits // len(names)), len(names))):
                self.write(each, part, guard, False)
        elif name in self.registers:
            if (register := self.registers[name]).bits != value.dtype.bits:
                wide = _integer(register.bits)
                value = value.to(wide) if is_signed else resized(value, wide)
            register.held = value if guard is None else guard.choose(value, self.read(name, value.dtype))
        elif name != "_":
            raise Unknown

    def declare(self, kind: str, names: list[str]) -> None:
        if kind not in TYPES:
            raise Unknown
        for name in names:
            family = re.fullmatch(r"(.*)<(\d+)>", name)
            for each in [f"{family[1]}{k}" for k in range(int(family[2]))] if family else [name]:
                self.registers[each] = _Register(TYPES[kind].bits)

    def run(self, statement: str) -> None:
        braces, guard, name, rest = _STATEMENT.findall(statement)[0]
        for brace in "".join(braces.split()):
            self.registers = self.registers.new_child() if brace == "{" else self.registers.parents
        if name.startswith(".reg"):
            self.declare(name.rpartition(".")[2], _items(rest))
        elif name or rest:
            target, *sources = _items(rest) or [""]
            instruction = Instruction(name, [functools.partial(self.read, source) for source in sources])
            self.write(target, instruction.result(), self.read(guard, I1) if guard else None, instruction.is_signed)


def _items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text)]


def _integer(bits: int) -> DType:
    if bits not in INT_OF_WIDTH:
        raise Unknown
    return INT_OF_WIDTH[bits]


def _refusal(op: Op, statement: str) -> BevelError:
    message = f"only a real GPU can run the inline PTX `{' '.join(statement.split()).lstrip('{} ')}`"
    hint = "write it with `tl` ops or libdevice functions, or use the target `cuda`"
    return BevelError("unsupported-op", message, op.loc, hint)


def _expand(r: Rewriter, op: Op) -> Sequence[Value] | None:
    if op.kind is not ops.INLINE_PTX:
        return None
    text = OPERAND.sub(lambda found: f"${found[1] or found[2] or ''}", COMMENT.sub("", op.attrs["text"]))
    machine, args = _Machine(r.b), [Expr(r.b, value) for value in r.each(op.args)]
    outputs, inputs = packed(op.results, op.attrs["pack"]), packed(op.args, op.attrs["pack"])
    try:
        letters = constraints(op, len(outputs), len(inputs))
    except BevelError:  # it may be another chip's assembly
        raise _refusal(op, text.partition(";")[0]) from None
    for k, letter in enumerate(letters):
        register = machine.registers[f"${letter}"] if letter.isdigit() else _Register(REGISTER_BITS.get(letter, 64))
        machine.registers[f"${k}"] = register
        if k >= len(outputs):
            register.held = joined([args[x] for x in inputs[k - len(outputs)]])
    registers = dict(machine.registers)
    for statement in text.split(";"):
        try:
            machine.run(statement)
        except Unknown:
            raise _refusal(op, statement) from None
    words = [registers[f"${k}"].held or machine.number(0, I32) for k in range(len(outputs))]
    return [x.value for word, group in zip(words, outputs) for x in parts(word, op.results[group[0]].dtype, len(group))]


def without_ptx(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _expand) if kernel.body.holds(ops.INLINE_PTX) else kernel


@compiler_pass("legalise")
def expand_inline_ptx(kernel: Kernel, options: Options) -> Kernel:
    """Write inline PTX that is only arithmetic as ordinary ops, and refuse the rest."""
    return without_ptx(kernel)
