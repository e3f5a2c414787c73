"""The user's inline PTX: what its text may do, and its LLVM-style constraints as a CUDA C++ `asm` statement."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.builder import given
from bevel.ir.nodes import Const, Op, Value
from bevel.ir.types import I1
from bevel.passes.ptx.operands import COMMENT, IMMEDIATES, OPERAND, constraints, packed
from bevel.targets.cpp.scalars import type_name
from bevel.targets.gpu.nvidia.emit.instructions import as_bits, volatile

_THREAD_ID = re.compile(r"%(tid|laneid|warpid|lanemask_\w+)\b|\belect\.sync\b")
_BLOCK_SIZE = re.compile(r"%ntid\b")
_COLLECTIVE = re.compile(r"\b(bar|barrier|shfl|vote|match|redux|activemask|movmatrix|mma)\.")
_MEMORY = re.compile(r"\b(ld|ldu|st|atom|red|cp|multimem|fence|membar|discard|tensormap)\.")


class _Register(NamedTuple):
    letter: str  # in CUDA C++, which has neither 8-bit nor predicate operands
    type: str
    bits: int


_REGISTERS = {
    "b": _Register("r", "u32", 32),
    "c": _Register("h", "u16", 16),
    "h": _Register("h", "u16", 16),
    "r": _Register("r", "u32", 32),
    "l": _Register("l", "u64", 64),
    "N": _Register("l", "u64", 64),
    "f": _Register("f", "float", 32),
    "d": _Register("d", "double", 64),
}


def behaviour(op: Op) -> dict[str, bool]:
    """It `sees_threads` if its result depends on the size of the block, or on which thread holds which element."""
    text = COMMENT.sub("", op.attrs["text"]) if op.kind is ops.INLINE_PTX else ""
    found = {"reads_thread_id": _THREAD_ID, "is_collective": _COLLECTIVE, "sees_threads": _BLOCK_SIZE}
    flags = {flag: True for name, pattern in found.items() if pattern.search(text) for flag in (name, "sees_threads")}
    flags |= given(touches_memory=bool(_MEMORY.search(text)))
    return flags or given(inert=op.kind is ops.INLINE_PTX and "pure" in op.attrs)


def _immediate(op: Op, value: Value) -> str:
    if not isinstance(value, Const) or not value.dtype.is_int:
        message = "an operand with the constraint `n` is not an integer constant"
        raise BevelError("bad-inline-ptx", message, op.loc, "pass a constexpr, or use `r`")
    return str(value.number)


def statements(op: Op, results: Sequence[str], args: Sequence[str]) -> list[str]:
    outputs, inputs = packed(op.results, op.attrs["pack"]), packed(op.args, op.attrs["pack"])
    letters = constraints(op, len(outputs), len(inputs))
    registers = {k: _REGISTERS[letter] for k, letter in enumerate(letters) if letter in _REGISTERS}
    tied = {k: int(letter) for k, letter in enumerate(letters) if letter.isdigit()}
    lines = [f"{register.type} r{k};" for k, register in registers.items()]
    spelled = {k: f"%{position}" for position, k in enumerate(registers)}
    for k, group in enumerate(inputs, len(outputs)):
        if letters[k] in IMMEDIATES:
            spelled[k] = _immediate(op, op.args[group[0]])
            continue
        home, dtype = tied.get(k, k), op.args[group[0]].dtype
        word = " | ".join(f"(u64){as_bits(args[x], dtype)} << {8 * dtype.size * n}" for n, x in enumerate(group))
        lines.append(f"r{home} = bits<{registers[home].type}>((u{registers[home].bits})({word}));")

    before, after = "", ""
    for k in (k for k, letter in enumerate(letters) if letter == "b"):
        word, spelled[k] = spelled[k], f"bevel_p{k}"
        before += f".reg .pred {spelled[k]}; "
        before += f"setp.ne.b32 {spelled[k]}, {word}, 0; " * (k >= len(outputs) or k in tied.values())
        after += f" selp.b32 {word}, 1, 0, {spelled[k]};" * (k < len(outputs))
    spelled |= {k: spelled[home] for k, home in tied.items()}

    def operand(found: re.Match[str]) -> str:
        if (number := found[1] or found[2]) and int(number) not in spelled:
            raise BevelError("bad-inline-ptx", f"this PTX names `{found[0]}`, which has no constraint", op.loc)
        return spelled[int(number)] if number else "$"

    text = OPERAND.sub(operand, op.attrs["text"].replace("%", "%%"))
    written = [f'"{"+" if k in tied.values() else "="}{registers[k].letter}"(r{k})' for k in range(len(outputs))]
    read = [f'"{register.letter}"(r{k})' for k, register in registers.items() if k >= len(outputs)]
    lines.append(volatile(f"{{ {before}{text}\n{after} }}" if before else text, ", ".join(read), ", ".join(written)))
    for k, group in enumerate(outputs):
        dtype = op.results[group[0]].dtype
        for n, x in enumerate(group):
            part = f"(u64)bits<u{registers[k].bits}>(r{k}) >> {8 * dtype.size * n}"
            lines.append(f"{results[x]} = {f'{part} & 1' if dtype is I1 else f'bits<{type_name(dtype)}>({part})'};")
    return lines
