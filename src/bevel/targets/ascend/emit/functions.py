"""A vector function as a free function of Ascend C. It takes only pointers into UB and scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value, is_const
from bevel.ir.types import F32, I1, Type
from bevel.targets.ascend.instructions import element_name, operands_of
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.isa.registers.unit import PREFIX
from bevel.targets.ascend.machine import ELEMENTS
from bevel.targets.cpp import scalars
from bevel.targets.cpp.statements import Printer, identifier

_RESULTS = {"out": "result", "second": "second"}  # in an instruction's text, and among its attributes
_SPECIAL_REGISTERS = {"mask": "MaskReg", "for_load": "UnalignRegForLoad", "for_store": "UnalignRegForStore"}
_PICKS = {ops.MIN: "<", ops.MAX: ">"}
_UP_TO_32_BITS = ("Interleave", "DeInterleave", "Squeeze", "SqueezeCounting", "Unsqueeze", "GatherLanes")


def _check_spelling(op: Op) -> None:
    """PyPTO has a few forms of instructions that Ascend C has no call for."""
    name, types = op.attrs["name"].removeprefix(PREFIX), op.attrs.get("types") or [op.attrs.get("result")]
    sizes = [ELEMENTS[x].itemsize for x in types if x in ELEMENTS]
    if (
        (name in _UP_TO_32_BITS and sizes[0] == 8)
        or (name == "GatherMixed" and sizes[0] < 4 <= sizes[1])
        or (name == "Reduce" and op.attrs["mode"] == ("SUM",) and types[0] in ("int16_t", "uint16_t"))
    ):
        message = f"Bevel cannot write `{name}` of {' and '.join(types)} in Ascend C"
        raise BevelError("unsupported-dtype", message, op.loc, "use elements of 32 bits")


def _is_literal(x: Value) -> bool:
    return isinstance(x, Const) and (x.dtype.is_int or (x.dtype is F32 and math.isfinite(x.number)))


class FunctionPrinter(Printer):
    """`outside` spells a value of the caller's, as an element of the given type or as it is."""

    language = "a vector function"

    def __init__(self, kernel: Kernel, function: Op, outside: Callable[[Value, str], str]) -> None:
        super().__init__(kernel)
        (self.body,), self.outside = function.regions, outside
        self.inside = {x for op in self.body.walk() for x in (*op.results, *(y for r in op.regions for y in r.params))}
        self.parameters: dict[tuple[Value, str], tuple[str, str, str]] = {}  # a type, a name and the argument
        self.elements: dict[Value, str] = {}

    def definition(self, name: str) -> list[str]:
        self.region(self.body)
        declared = ", ".join(f"{type} {parameter}" for type, parameter, _ in self.parameters.values())
        return [f"__simd_vf__ inline void {name}({declared}) {{", *self.lines, "}", ""]

    def call(self, name: str) -> str:
        return f"asc_vf_call<{name}>({', '.join(argument for _, _, argument in self.parameters.values())});"

    def parameter(self, value: Value, element: str = "") -> str:
        if (value, element) not in self.parameters:
            type, argument = element or self.declared(value.type), self.outside(value, element)
            if value.type.scope:
                type = f"__ubuf__ {element_name(value.dtype)}*"
                argument = f"({type}){argument}.GetPhyAddr()"
            stem = identifier(value.name or "") or ("tile" if value.type.scope else "scalar")
            self.parameters[value, element] = type, f"{stem}_p{len(self.parameters)}", argument
        return self.parameters[value, element][1]

    def name(self, value: Value) -> str:
        return super().name(value) if value in self.inside or isinstance(value, Const) else self.parameter(value)

    def declared(self, type: Type) -> str:
        return scalars.type_name(type.dtype)

    def elementwise(self, op: Op) -> None:
        """Only addresses and counts within UB, which cannot wrap."""
        args, type = self.each(op.args), self.declared(op.result.type)
        is_conversion = op.kind is ops.CAST and F32 in (op.args[0].dtype, op.result.dtype)
        if op.kind in _PICKS and op.result.dtype.is_int:  # the prelude's functions are not for the vector unit
            self.let(op.result, f"{args[0]} {_PICKS[op.kind]} {args[1]} ? {args[0]} : {args[1]}")
        else:
            self.let(op.result, f"({type}){args[0]}" if is_conversion else scalars.expression(op, args, True, type))

    def statement(self, op: Op) -> None:
        self.instruction(op) if "name" in op.attrs else super().statement(op)

    def register(self, value: Value, element: str) -> str:
        self.elements[value] = element
        self.say(f"Reg::{_SPECIAL_REGISTERS.get(element, f'RegTensor<{element}>')} {self.name(value)};")
        return self.name(value)

    def viewed(self, value: Value, element: str) -> str:
        return f"(Reg::RegTensor<{element}>&)" * (self.elements[value] != element) + self.name(value)

    def variable(self, value: Value, like: Value) -> None:
        """Declares one that control flow assigns to. A register takes the element type of `like`."""
        self.register(value, self.elements.get(like) or _element_of(like)) if value.shape else self.let(value)

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        pairs = [(target, value) for target, value in zip(targets, values) if target is not value]
        for k, (target, value) in enumerate(pairs):
            if value in targets:  # another assignment may come first
                self.inside.add(held := Value(value.type))
                self.variable(held, value)
                self.move(held, value)
                pairs[k] = target, held
        for target, value in pairs:
            self.move(target, value)

    def move(self, target: Value, value: Value) -> None:
        if target.shape:
            self.say(f"Reg::Move({self.name(target)}, {self.viewed(value, self.elements[target])});")
        else:
            self.say(f"{self.name(target)} = {self.name(value)};")

    def instruction(self, op: Op) -> None:
        types, operands = op.attrs.get("types", ()), list[str]()
        elements = iter(types)
        _check_spelling(op)
        for letter, value, offset in operands_of(op):
            element = next(elements) if letter in "rwv" else ""
            if letter == "e":
                is_plain = value in self.inside or _is_literal(value)
                cast = f"({types[0]}{'&' * value.dtype.is_narrow_float})" * (value.dtype is not F32)
                operands.append(cast + self.name(value) if is_plain else self.parameter(value, types[0]))
            elif offset is not None:
                start = f"(__ubuf__ {element}*)" * (element != element_name(value.dtype)) + self.name(value)
                operands.append(start + f" + {self.name(offset)}" * (not is_const(offset, 0)))
            else:
                operands.append(self.viewed(value, element) if letter == "v" else self.name(value))
        results = {key: self.register(x, op.attrs[attr]) for x, (key, attr) in zip(op.results, _RESULTS.items())}
        text = TABLE[op.attrs["name"]].text.format(*operands, **results, T=types, mode=op.attrs.get("mode", ()))
        for statement in [text] if text.startswith("{") else filter(None, text.split("; ")):
            self.say(f"{statement};")

    def on_if(self, op: Op, args: list[str]) -> None:
        for result in op.results:
            self.variable(result, result)
        self.block(f"if ({args[0]})", lambda: self.region(op.regions[0], op.results))
        if op.results or op.regions[1].ops:
            self.block("else", lambda: self.region(op.regions[1], op.results))

    def on_for(self, op: Op, args: list[str]) -> None:
        for param, result, first in zip(op.carried, op.results, op.inits):
            self.variable(param, first)
            self.move(param, first)
            self.names[result] = self.name(param)
            self.elements.update({result: self.elements[param]} if param.shape else {})
        index = self.name(op.counter)
        head = f"for (uint16_t {index} = 0; {index} < (uint16_t){args[1]}; ++{index})"
        self.block(head, lambda: self.region(op.body, op.carried))


def _element_of(register: Value) -> str:
    return "mask" if register.dtype is I1 else "uint8_t"
