"""Turns a region into a Python function, so that the scalar unit's arithmetic costs what Python's own does.

An integer or a pointer is a signed `int`, a boolean is a `bool`, and a float is a scalar of NumPy. An op that is not
arithmetic calls the unit's method `on_NAME`, or else its `step`. Those find their operands in the unit's `values`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Region, Value
from bevel.ir.types import F32, I1, I32, Array

Scalar = Any
Function = Callable[..., Sequence[Scalar]]  # of a unit and the region's arguments

# `x` and `y` are the operands, and `u` and `v` the same as unsigned numbers. These may leave the range of the type.
_WRAPPING = {
    ops.ADD: "{x} + {y}",
    ops.SUB: "{x} - {y}",
    ops.MUL: "{x} * {y}",
    ops.ABS: "abs({x})",
    ops.SHL: "{x} << {v} if {v} < {bits} else 0",
    ops.SHRU: "{u} >> {v}",
    ops.DIVU: "{u} // ({v} or 1)",
    ops.REMU: "{u} % ({v} or 1)",
    ops.MULHIU: "{u} * {v} >> {bits}",
}
_LOGIC = {ops.AND: "{x} & {y}", ops.OR: "{x} | {y}", ops.XOR: "{x} ^ {y}", ops.EQ: "{x} == {y}", ops.NE: "{x} != {y}"}
_ON_INTEGERS = {
    **_LOGIC,
    ops.LT: "{x} < {y}",
    ops.LE: "{x} <= {y}",
    ops.LTU: "{u} < {v}",
    ops.LEU: "{u} <= {v}",
    ops.MIN: "{x} if {x} < {y} else {y}",
    ops.MAX: "{x} if {x} > {y} else {y}",
    ops.MINU: "{x} if {u} < {v} else {y}",
    ops.MAXU: "{x} if {u} > {v} else {y}",
    ops.SHR: "{x} >> {v}",
    ops.DIV: "{x} // {y} if {x} >= 0 < {y} else {meaning}",
    ops.REM: "{x} % {y} if {x} >= 0 < {y} else {meaning}",
}
_ON_FLOATS = {
    **{kind: _WRAPPING[kind] for kind in (ops.ADD, ops.SUB, ops.MUL, ops.ABS)},
    **{kind: f"bool({_ON_INTEGERS[kind]})" for kind in (ops.LT, ops.LE, ops.EQ, ops.NE)},
    ops.DIV: "{x} / {y}",
    ops.NEG: "-{x}",
}
_REINTERPRETED = {(F32, I32): "int({x}.view(np.int32))", (I32, F32): "np.int32({x}).view(np.float32)"}


def is_scalar(value: Value) -> bool:
    return not (value.shape or value.type.scope)


def native(value: Value, array: Array) -> Scalar:
    """Tiles and buffers stay as they are."""
    return array if not is_scalar(value) else array[()] if value.dtype.is_float else array.item()


def as_array(value: Value, held: Scalar) -> Array:
    return np.asarray(held, value.dtype.numpy if is_scalar(value) else None)


def _by_meaning(op: Op, *args: Scalar) -> Scalar:
    assert op.kind.meaning is not None
    return native(op.result, np.asarray(op.kind.meaning(op, *map(as_array, op.args, args))))


def _is_variable(op: Op) -> bool:
    """Whether it reads or writes one of the scalar unit's own variables."""
    if op.kind not in (ops.GET, ops.PUT) or op.buffer.type.scope != "registers":
        return False
    return len(op.buffer.shape) == 1 and is_scalar(op.result if op.results else op.value)


def values_shared(kernel: Kernel) -> set[Value]:
    """Those that a function must leave in `values`: for another region, or for a method of the unit."""
    shared = set[Value]()
    for region in kernel.body.walk_regions():
        own = {x for op in region.ops for x in op.results}
        shared.update(region.params, (x for x in region.yields if x not in own))
        for op in region.ops:
            is_inline = op.kind.meaning or _is_variable(op)
            shared.update((x for x in op.operands if x not in own) if is_inline else (*op.operands, *op.results))
    return shared


def translated(region: Region, unit: type, shared: Container[Value]) -> Function:
    return _Translator(unit, shared).function(region)


class _Translator:
    """The text holds only numbers and the names made here. Ops, values and constants are passed as objects."""

    def __init__(self, unit: type, shared: Container[Value]) -> None:
        self.unit, self.shared = unit, shared
        self.lines, self.locals = ["core, values = unit.core, unit.values"], dict[Value, str]()
        self.objects: dict[str, Any] = {"np": np, "native": native}

    def function(self, region: Region) -> Function:
        params = [f"p{k}" for k in range(len(region.params))]
        for param, name in zip(region.params, params):
            self.define(param, name)
        cycles = 0
        for op in region.ops:
            cycles += 1
            if op.kind.meaning:
                self.define(op.result, self.arithmetic(op))
            elif _is_variable(op):
                self.variable(op)
            else:
                self.call(op, cycles)
                cycles = 0
        results = "".join(f"{self.use(x)}, " for x in region.yields)
        self.lines += [f"core.scalar_cycles += {cycles}", f"return ({results})"]
        exec("\n    ".join([f"def region({', '.join(['unit', *params])}):", *self.lines]), self.objects)
        function: Function = self.objects.pop("region")
        return function

    def held(self, thing: object) -> str:
        self.objects[name := f"k{len(self.objects)}"] = thing
        return name

    def use(self, value: Value) -> str:
        if isinstance(value, Const):
            return self.held(value.array[()]) if value.dtype.is_float else f"({value.array.item()})"
        if value not in self.locals:
            self.locals[value] = name = f"x{len(self.locals)}"
            self.lines.append(f"{name} = values[{self.held(value)}]")
        return self.locals[value]

    def define(self, value: Value, text: str) -> None:
        self.locals[value] = name = f"x{len(self.locals)}"
        self.lines.append(
            f"{name} = values[{self.held(value)}] = {text}" if value in self.shared else f"{name} = {text}"
        )

    def call(self, op: Op, cycles: int) -> None:
        method = f"on_{op.kind.name}" if hasattr(self.unit, f"on_{op.kind.name}") else "step"
        self.lines.append(f"core.scalar_cycles += {cycles}; core.loc = {self.held(op.loc)}")
        self.lines.append(f"made = unit.{method}({self.held(op)})")
        for k, result in enumerate(op.results):
            self.define(result, _converted(result, f"made[{k}]"))

    def variable(self, op: Op) -> None:
        element = f"{self.use(op.buffer)}[{self.use(op.indices[0])}]"
        if op.results:
            self.define(op.result, _converted(op.result, element))
        else:
            self.lines.append(f"{element} = {self.use(op.value)}")

    def arithmetic(self, op: Op) -> str:
        return _expression(op, [self.use(x) for x in op.args], lambda: self.held(functools.partial(_by_meaning, op)))


def _expression(op: Op, args: Sequence[str], name_of_meaning: Callable[[], str]) -> str:
    form, bits = _form(op) if all(map(is_scalar, (*op.args, op.result))) else "{meaning}", op.args[0].dtype.bits
    meaning = f"{name_of_meaning()}({', '.join(args)})" if "{meaning}" in form else ""
    u, v = (f"({x} & {(1 << bits) - 1})" for x in (args[0], args[-1]))
    size = op.result.dtype.target.size if op.kind is ops.ADDPTR else 0
    return form.format(*args, x=args[0], y=args[-1], u=u, v=v, bits=bits, size=size, meaning=meaning)


def as_function(op: Op) -> Callable[..., Scalar]:
    """One op of arithmetic."""
    args = [f"x{k}" for k in range(len(op.args))]
    maker = _evaluated(f"lambda meaning: lambda {', '.join(args)}: {_expression(op, args, lambda: 'meaning')}")
    return maker(functools.partial(_by_meaning, op))


@functools.cache
def _evaluated(text: str) -> Callable[..., Callable[..., Scalar]]:
    function: Callable[..., Callable[..., Scalar]] = eval(text, {"np": np})
    return function


def _converted(value: Value, text: str) -> str:
    if not is_scalar(value):
        return text
    return f"{text}[()]" if value.dtype.is_float else f"{'bool' if value.dtype is I1 else 'int'}({text})"


def _form(op: Op) -> str:
    kind, dtype, to = op.kind, op.args[0].dtype, op.result.dtype
    wrapped = f"(%s) + {1 << to.bits - 1} & {(1 << to.bits) - 1}"
    wrapped = f"({wrapped}) - {1 << to.bits - 1}"
    if kind is ops.SELECT:
        return "{1} if {0} else {2}"
    if kind is ops.BITCAST and not (dtype.is_float or to.is_float):
        return "{x}"
    if kind is ops.BITCAST:
        return _REINTERPRETED.get((dtype, to), "{meaning}")
    if dtype.is_float:
        return _ON_FLOATS.get(kind, "{meaning}") if dtype is F32 else "{meaning}"
    if kind is ops.CAST:
        number = "{u}" if "unsigned" in op.attrs else "-{x}" if dtype is I1 else "{x}"
        if to.is_float:
            return f"np.float32({number})" if to is F32 and dtype.bits <= 32 else "{meaning}"
        return "bool({x} & 1)" if to is I1 else number if to.bits > dtype.bits else wrapped % number
    if kind is ops.ADDPTR:
        return wrapped % ("{x} - {y} * {size}" if op.args[1].dtype is I1 else "{x} + {y} * {size}")
    if dtype is I1:
        return _LOGIC.get(kind, "{meaning}")
    return wrapped % _WRAPPING[kind] if kind in _WRAPPING else _ON_INTEGERS.get(kind, "{meaning}")
