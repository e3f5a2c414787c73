"""The statements of Ascend C: the scalar unit's, the instructions as their table spells them, and the host's tests."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bevel.analysis.uses import use_counts
from bevel.errors import Location, printable
from bevel.ir import ops
from bevel.ir.nodes import Kernel, Op, Region, Value, is_const
from bevel.ir.types import F32, F64, I1, I32, I64, DType, Type
from bevel.passes.host import GRID_SLOTS, POINTER_SLOTS, argument_slot, first_slots
from bevel.passes.programs import is_program_loop
from bevel.targets.ascend.emit.functions import FunctionPrinter
from bevel.targets.ascend.instructions import element_name, operands_of
from bevel.targets.ascend.isa import TABLE
from bevel.targets.ascend.machine import SCOPES, chip_of
from bevel.targets.ascend.ops import FORMAT, INSTRUCTION, SERIAL_FUNCTION, VECTOR_FUNCTION
from bevel.targets.cpp import scalars
from bevel.targets.cpp.scalars import extended, string, type_name, unsigned
from bevel.targets.cpp.statements import Printer, identifier

_LONGEST_INLINE = 44  # characters
_UNSIGNED_LITERAL = re.compile(r"\(u32\)(\d+)\b")


class Parameter(NamedTuple):
    name: str
    dtype: DType
    in_launcher: str
    is_storage: bool = False


def argument_names(kernel: Kernel) -> list[str]:
    """As far as a packed kernel remembers them."""
    given = {}
    for op in (x for region in (kernel.body, kernel.host) if region for x in region.walk()):
        load = op.args[0].defined_by(ops.LOAD) if op.kind is ops.CAST else op if op.kind is ops.LOAD else None
        if load and op.result.name:
            given[argument_slot(load.pointer, kernel)] = op.result.name
    return [given.get(slot, "") for slot in first_slots(x.is_pointer for x in kernel.attrs["signature"])[:-1]]


def parameters_of(kernel: Kernel, names: Sequence[str]) -> dict[int, Parameter]:
    """What each slot of the packed arguments becomes. A float of any width is passed as a float32."""
    found = {k: Parameter(f"grid_{'xyz'[k]}", I32, f"grid_{'xyz'[k]}") for k in range(GRID_SLOTS)}
    for position, dtype in enumerate(kernel.attrs["signature"]):
        slot = len(found)
        name = f"arg{position}_{identifier(names[position])}".rstrip("_")
        found[slot] = Parameter(name, F32 if dtype.is_float else dtype, name + ".data" * dtype.is_pointer)
        bounds = ("start", f"(i64){name}.storage"), ("end", f"((i64){name}.storage + (i64){name}.storage_bytes)")
        for k, (suffix, text) in zip(range(1, POINTER_SLOTS * dtype.is_pointer), bounds):
            found[slot + k] = Parameter(f"{name}_{suffix}", I64, text, True)
    return found


def _used_once(top: Region) -> Iterator[Value]:
    """By a later op of their own region that has no region itself, so that no variable changes in between."""
    uses = use_counts(top)
    for region in top.walk_regions():
        own = {x for op in region.ops for x in op.results}
        yield from (x for op in region.ops if not op.regions for x in op.operands if x in own and uses[x] == 1)


class _Scalars(Printer):
    language = "Ascend C"

    def __init__(self, kernel: Kernel, parameters: dict[int, Parameter]) -> None:
        super().__init__(kernel)
        self.parameters, self.slots, self.widened = parameters, set[int](), dict[Value, Parameter]()
        self.used_once = {x for top in (kernel.body, kernel.host) if top for x in _used_once(top)}
        self.already_unsigned: dict[Value, str] = {}  # inlined sums and products, less their cast to i32

    def type_of(self, dtype: DType) -> str:
        return type_name(dtype)

    def declared(self, type: Type) -> str:
        return self.type_of(type.dtype)

    def spelled(self, parameter: Parameter) -> str:
        return parameter.name

    def on_load(self, op: Op, args: list[str]) -> None:
        slot = argument_slot(op.pointer, self.kernel)
        assert slot is not None
        self.slots.add(slot)
        parameter = self.widened[op.result] = self.parameters[slot]
        text = self.spelled(parameter)
        is_ready = parameter.dtype is op.result.dtype and (parameter.is_storage or text == parameter.name)
        self.names[op.result] = text if is_ready else f"(({self.type_of(op.result.dtype)}){text})"

    def elementwise(self, op: Op) -> None:
        source, to, args = op.args[0].dtype, op.result.dtype, self.each(op.args)
        if argument_slot(op.result, self.kernel) is not None:
            return
        if op.kind is ops.CAST and (parameter := self.widened.get(op.args[0])) and parameter.dtype is to:
            self.names[op.result] = self.narrowed(parameter)
        elif op.kind is ops.CAST and (source.is_float or to.is_float):
            self.define(op, _cast(args[0], source, to, "unsigned" in op.attrs))
        else:
            self.define(op, scalars.expression(op, args, self.never_wraps(op), self.type_of(to)))

    def define(self, op: Op, text: str) -> None:
        value, kind, text = op.result, op.kind, _UNSIGNED_LITERAL.sub(r"\1u", text)
        for arg in self.already_unsigned.keys() & op.args:
            text = text.replace(f"(u32){self.names[arg]}", self.already_unsigned[arg])
        if value not in self.used_once or value.name or len(text) > _LONGEST_INLINE:
            self.let(value, text)
        elif (
            value.dtype.is_pointer or value.dtype in (F32, F64) or (kind in ops.OPPOSITE and op.args[0].dtype is not I1)
        ):
            self.names[value] = f"({text})"
        else:
            self.names[value] = f"{type_name(value.dtype)}({text})"
            if value.dtype is I32 and kind in (ops.ADD, ops.SUB, ops.MUL) and not self.never_wraps(op):
                self.already_unsigned[value] = f"({text})"

    def narrowed(self, parameter: Parameter) -> str:
        return parameter.name


def _cast(x: str, source: DType, to: DType, is_unsigned: bool) -> str:
    """The scalar unit converts floats to signed integers only, and from them."""
    name = type_name(to)
    if source.is_int and is_unsigned and source.bits == 64:
        return f"{x} < 0 ? 2 * ({name})(i64)((u64){x} >> 1 | ({x} & 1)) : ({name}){x}"
    if to.is_float:
        return f"({name})(i64){extended(x, source, is_unsigned)}" if source.is_int else f"({name}){x}"
    low, high = to.limits_as(is_unsigned)
    whole = f"{x} < 0x1p63f ? (i64){x} : (i64)({x} - 0x1p64f)" if high > I64.limits[1] else f"(i64){x}"
    return f"{x} != {x} ? 0 : {x} <= {low}.0f ? (i64){low % 2**64}ull : {x} >= {high + 1}.0f ? (i64){high}ull : {whole}"


class HostPrinter(_Scalars):
    def spelled(self, parameter: Parameter) -> str:
        return parameter.in_launcher

    def narrowed(self, parameter: Parameter) -> str:
        return f"(float){parameter.name}" if parameter.dtype is F32 else parameter.name

    def on_require(self, op: Op, args: list[str]) -> None:
        test = f"if (!{args[0]}) return {string('this launch breaks the assumption ' + op.attrs['assumption'])};"
        if not is_const(op.args[0], 1) and test not in map(str.strip, self.lines):
            self.say(test)


class DevicePrinter(_Scalars):
    def __init__(self, kernel: Kernel, parameters: dict[int, Parameter], symbol: str) -> None:
        super().__init__(kernel, parameters)
        self.symbol = symbol
        self.group = "group_index()" if kernel.attrs.get("vector_cores") == 2 else "GetBlockIdx()"
        self.line: Location | None = None
        self.functions: list[list[str]] = []

    def type_of(self, dtype: DType) -> str:
        if not dtype.is_pointer:
            return type_name(dtype)
        return f"__gm__ {'i64*' if dtype.target.is_pointer else type_name(dtype)}"

    def statement(self, op: Op) -> None:
        at = op.loc and Location(op.loc.file, op.loc.line)
        if at and at != self.line and op.kind in (INSTRUCTION, VECTOR_FUNCTION, SERIAL_FUNCTION):
            self.line, source = at, printable(linecache.getline(at.file, at.line).strip())
            self.say(f"// {at.line}: {source}".rstrip("\\ ?/:"))  # a backslash would join the next line to it
        super().statement(op)

    def on_cores(self, op: Op, args: list[str]) -> None:
        self.lines.append("#ifdef __NPU_ARCH__  // a host pass lacks some of the cube core's instructions")
        self.block("if ASCEND_IS_AIC", lambda: self.region(op.regions[0]))
        self.lines.append("#endif")
        self.block("if ASCEND_IS_AIV", lambda: self.region(op.regions[1]))

    def on_vector_function(self, op: Op, args: list[str]) -> None:
        name = f"{self.symbol}_vf{len(self.functions)}"
        printer = FunctionPrinter(self.kernel, op, lambda x, to: self.as_element(x, to) if to else self.name(x))
        self.functions.append(printer.definition(name))
        self.say(printer.call(name))

    on_serial_function = on_vector_function

    def on_squeezed_bytes(self, op: Op, args: list[str]) -> None:
        self.let(op.result, "GetSpr<SpecialPurposeReg::AR>()")

    def on_printf(self, op: Op, args: list[str]) -> None:
        text = FORMAT.sub(lambda form: form[0][:-1] + "ll" * (form[0][-1] != "f") + form[0][-1], op.attrs["text"])
        self.say(f"AscendC::printf({', '.join([string(text), *args])});")

    def on_block_id(self, op: Op, args: list[str]) -> None:
        self.names[op.result] = f"i32({self.group})"

    def on_sub_block(self, op: Op, args: list[str]) -> None:
        self.names[op.result] = "i32(GetSubBlockIdx())"

    def on_block_count(self, op: Op, args: list[str]) -> None:
        self.names[op.result] = "i32(GetBlockNum())"

    def on_for(self, op: Op, args: list[str]) -> None:
        if not is_program_loop(op) or op.results:
            return super().on_for(op, args)
        # The launcher refuses a grid so large that this counter could wrap.
        self.names[op.counter] = "program"
        head = "for (i32 program = {}; program < {}; program += {})".format(*args)
        return self.block(head, lambda: self.region(op.body))

    def on_scratch(self, op: Op, args: list[str]) -> None:
        self.let(op.result, f"(__gm__ i8*)workspace + {self.group} * {self.kernel.attrs['scratch']}")

    def on_alloc(self, op: Op, args: list[str]) -> None:
        name, dtype = self.name(op.result), op.result.dtype
        if address := op.one("address"):
            place = f"TPosition::{chip_of(self.kernel).spaces[op.attrs['scope']].position}, {self.name(address)}"
            self.say(f"LocalTensor<{element_name(dtype)}> {name}({place}, {op.result.type.elements});")
        else:
            self.say(f"{self.type_of(dtype)} {name}[{op.result.type.elements}];")

    def from_element(self, text: str, dtype: DType) -> str:
        if dtype.is_narrow_float:
            return f"bits<{type_name(dtype)}>({text})"
        return f"{text} != 0" if dtype is I1 else f"({self.type_of(dtype)}){text}" if dtype.is_pointer else text

    def as_element(self, value: Value, element: str) -> str:
        name, is_whole = self.name(value), element.endswith(("int8_t", "int16_t", "int32_t", "int64_t"))
        if is_whole and value.dtype is not F32:
            return f"({element}){name}"
        return name if value.dtype is F32 and element == "float" else f"bits<{element}>({name})"

    def on_get(self, op: Op, args: list[str]) -> None:
        if op.buffer.type.scope in SCOPES:
            self.let(op.result, self.from_element(f"{args[0]}.GetValue({args[1]})", op.result.dtype))
        else:
            self.let(op.result, f"{args[0]}[{args[1]}]")

    def on_put(self, op: Op, args: list[str]) -> None:
        if op.buffer.type.scope in SCOPES:
            self.say(f"{args[0]}.SetValue({args[2]}, {self.as_element(op.value, element_name(op.buffer.dtype))});")
        else:
            self.say(f"{args[0]}[{args[2]}] = {args[1]};")

    def on_load(self, op: Op, args: list[str]) -> None:
        if argument_slot(op.pointer, self.kernel) is not None:
            return super().on_load(op, args)
        dtype, masks = op.result.dtype, " && ".join(self.each(op.many("mask")))
        loaded = self.from_element(f"gm<{element_name(dtype)}>({args[0]}).GetValue(0)", dtype)
        (fill,) = self.each(op.many("fill")) or ["0"]
        self.let(op.result, f"{masks} ? {loaded} : {fill}" if masks else loaded)
        return None

    def on_instruction(self, op: Op, args: list[str]) -> None:
        types, operands = op.attrs.get("types", ()), list[str]()
        elements = iter(types)
        for letter, value, offset in operands_of(op):
            text = self.name(value)
            if offset is not None:
                element = next(elements)
                text += f".ReinterpretCast<{element}>()" * (element != element_name(value.dtype))
                text += f"[{self.name(offset)}]" * (not is_const(offset, 0))
            elif letter in "RW":
                text = f"gm<{next(elements)}>({text})"
            operands.append(self.as_element(value, types[0]) if letter == "e" else text)
        self.say(TABLE[op.attrs["name"]].text.format(*operands, T=types, mode=op.attrs.get("mode", ())) + ";")

    def report(self, op: Op, form: str, *values: str) -> None:
        lane = op.many("lane")
        where = "pid (%d, %d, %d) " + f"idx ({', '.join(['%d'] * len(lane))})" * bool(lane)
        fields = [*self.each(op.many("program") + lane), string(op.attrs["text"]), *values]
        self.say(f'AscendC::printf("{where}{form}\\n", {", ".join(fields)});')

    def on_print(self, op: Op, args: list[str]) -> None:
        if not args:
            return self.report(op, "%s")
        dtype, x = op.args[0].dtype, args[0]
        if "hex" in op.attrs or dtype.is_narrow_float or dtype.is_pointer:
            raw = f"bits<u32>({x})" if dtype is F32 else f"(u64){x}" if dtype.is_pointer else unsigned(x, dtype)
            return self.report(op, "%s0x%x", raw)
        if dtype is F32:
            return self.report(op, "%s%f", x)
        return self.report(op, *(("%s%u", unsigned(x, dtype)) if "unsigned" in op.attrs else ("%s%d", x)))

    def on_assert(self, op: Op, args: list[str]) -> None:
        def stop() -> None:
            self.report(op, " failed: %s")
            self.say("Trap();")

        self.block(f"if (!{args[0]})", stop)
