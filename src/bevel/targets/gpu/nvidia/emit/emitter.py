"""Prints thread-level IR as CUDA C++."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from bevel.analysis.uses import use_counts
from bevel.ir import ops
from bevel.ir.nodes import Const, Kernel, Op, Value
from bevel.ir.types import BF16, F16, F64, I1, DType, Type
from bevel.passes.host import argument_slot, first_slots, host_ops
from bevel.passes.runner import Options
from bevel.targets.cpp.scalars import type_name
from bevel.targets.cpp.statements import Printer, identifier
from bevel.targets.gpu.instructions import ON_PAIRS
from bevel.targets.gpu.machine import REGISTERS, WARP
from bevel.targets.gpu.nvidia import inline_ptx
from bevel.targets.gpu.nvidia.driver import driver_api
from bevel.targets.gpu.nvidia.emit import instructions, pairs, reports, sm90
from bevel.targets.gpu.nvidia.emit.accesses import accessor
from bevel.targets.gpu.nvidia.emit.instructions import as_bits
from bevel.targets.gpu.nvidia.emit.scalars import declared, expression
from bevel.targets.gpu.nvidia.machine import MAX_REGISTERS_PER_THREAD, WARP_GROUP, gpu_named
from bevel.targets.gpu.nvidia.sm90.ops import ROLES, TENSOR_MAP, WARP_GROUP_ID, WGMMA
from bevel.targets.gpu.nvidia.unrolling import LONGEST_BLOCK, separable_arrays
from bevel.targets.gpu.ops import is_shared


@dataclass
class Module:
    text: str
    entry: str


def emit(kernel: Kernel, options: Options) -> Module:
    emitter = _Emitter(kernel, options)
    emitter.region(kernel.body)
    entry = entry_name(kernel.name)
    count = first_slots(dtype.is_pointer for dtype in kernel.attrs["signature"])[-1]
    fields = "".join(f"  {emitter.slots.get(slot, 'i64')} slot{slot};\n" for slot in range(count))
    parameters, start = "const Arguments arguments", ["  extern __shared__ __align__(1024) char shared[];"]
    types = f"struct Arguments {{\n{fields}}};\n"
    if maps := len(host_ops(kernel, TENSOR_MAP)):
        types += f"struct alignas(64) TensorMaps {{ u64 words[{maps}][16]; }};\n"
        parameters += ", const __grid_constant__ TensorMaps maps"
    if kernel.body.holds(WARP_GROUP_ID, ROLES):
        start.append(f"  const i32 warp_group = __shfl_sync(~0u, threadIdx.x / {WARP_GROUP}, 0);")
    cluster = " __cluster_dims__(2, 1, 1)" * ("paired" in kernel.attrs)
    head = f'extern "C" __global__ void {_register_limit(kernel, options)}{cluster} {entry}({parameters}) {{'
    prelude = resources.files(__package__).joinpath("prelude.cuh").read_text()
    body = "\n".join([head, *start, *emitter.lines, "}"])
    return Module("\n".join([prelude, *emitter.helpers, types, body, ""]), entry)


def build(kernel: Kernel, options: Options) -> driver_api.Compiled:
    flags = kernel.attrs.get("ptxas_options", "").split()
    return driver_api.compile_source(emit(kernel, options).text, gpu_named(options.arch).arch, flags)


def entry_name(kernel_name: str) -> str:
    return identifier(kernel_name) + "_kernel"


def _register_limit(kernel: Kernel, options: Options) -> str:
    threads = block_size(kernel)
    if (
        blocks := max(options.resident_blocks, kernel.attrs.get("resident_blocks", 1))
    ) > 1 or "producers" in kernel.attrs:
        return f"__launch_bounds__({threads}, {blocks})"
    if "max_registers" in kernel.attrs and not kernel.body.holds(WGMMA):  # whose accumulators cannot spill
        return f"__maxnreg__({min(kernel.attrs['max_registers'], REGISTERS // threads, MAX_REGISTERS_PER_THREAD)})"
    return f"__launch_bounds__({threads})"


def block_size(kernel: Kernel) -> int:
    return int(kernel.attrs["threads"] + kernel.attrs.get("producers", 0))


class _Emitter(Printer):
    language = "CUDA C++"

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel)
        self.fuses, self.slots = options.fuses_floats, dict[int, str]()
        self.helpers: dict[str, None] = {}  # definitions that the kernel needs beyond the prelude
        self.capability = gpu_named(options.arch).capability
        self.used = use_counts(kernel.body)
        self.separate, self.block_start = separable_arrays(kernel), 0

    def declared(self, type: Type) -> str:
        return declared(type)

    def statement(self, op: Op) -> None:
        if op.kind in sm90.STATEMENTS:
            self.say(sm90.STATEMENTS[op.kind](op, self.each(op.args)))
        else:
            super().statement(op)

    def elementwise(self, op: Op) -> None:
        if op.result.shape and op.kind is ops.DIV:
            self.let(op.result, "divide({}, {})".format(*self.each(op.args)))
        elif op.result.shape or (op.kind in ON_PAIRS and op.result.dtype in (F16, BF16)):
            self.say(pairs.statement(op, self.let(op.result), self.each(op.args), self.capability, self.fuses))
        elif argument_slot(op.result, self.kernel) is None:
            self.let(op.result, expression(op, self.each(op.args), self.never_wraps(op), self.fuses))

    def before_loop(self, op: Op) -> None:
        if "unrolled" in op.attrs or "stages" in op.attrs or self.kernel.attrs.keys() & {"producers", "unrolled"}:
            self.say("#pragma unroll" if "unrolled" in op.attrs else "#pragma unroll 1")

    def on_thread_id(self, op: Op, args: list[str]) -> None:
        self.let(op.result, "threadIdx.x")

    def on_block_id(self, op: Op, args: list[str]) -> None:
        self.let(op.result, f"blockIdx.{'xyz'[op.attrs['axis']]}")

    def on_block_count(self, op: Op, args: list[str]) -> None:
        self.let(op.result, "gridDim.x")

    def on_clock(self, op: Op, args: list[str]) -> None:
        self.let(op.result, "nanoseconds()")

    def on_each_thread(self, op: Op, args: list[str]) -> None:
        if "unrolled" in self.kernel.attrs and len(self.lines) > self.block_start + LONGEST_BLOCK:
            self.say("end_basic_block();")
            self.block_start = len(self.lines)
        self.say(f"// line {op.loc.line}" if op.loc else "//")
        for result in op.results:
            self.let(result)
        self.block("", lambda: self.region(op.regions[0], op.results))

    def on_alloc(self, op: Op, args: list[str]) -> None:
        element, name = type_name(op.result.dtype), self.name(op.result)
        if is_shared(op.result):
            self.say(f"{element}* {name} = ({element}*)(shared + {op.attrs['offset']});")
        elif op.result in self.separate:
            self.say(f"{element} {', '.join(f'{name}_e{k} = {{}}' for k in range(op.shape[0]))};")
        else:
            self.say(f"{element} {name}[{op.shape[0]}] = {{}};")

    def element(self, op: Op, args: list[str], type: Type) -> str:
        if type.shape:
            return f"*({declared(type)}*)({args[0]} + {args[-1]})"
        if op.args[0] in self.separate and isinstance(index := op.args[-1], Const):
            return f"{args[0]}_e{index.number}"
        return f"{args[0]}[{args[-1]}]"

    def on_get(self, op: Op, args: list[str]) -> None:
        self.let(op.result, self.element(op, args, op.result.type))

    def on_put(self, op: Op, args: list[str]) -> None:
        self.say(f"{self.element(op, args, op.args[1].type)} = {args[1]};")

    def on_pack(self, op: Op, args: list[str]) -> None:
        dtype = op.result.dtype
        if dtype.size == 8:
            words = [f"(u32)({as_bits(x, dtype)} >> {shift})" for x in args for shift in (0, 32)]
        else:
            groups = [op.args[first : first + 4 // dtype.size] for first in range(0, len(args), 4 // dtype.size)]
            words = [self.word(group, dtype) for group in groups]
        self.let(op.result, f"{{{{{'(u16)' * (len(args) * dtype.size == 2)}{', '.join(words)}}}}}")

    def word(self, lanes: Sequence[Value], dtype: DType) -> str:
        if dtype.is_float and len(lanes) == 4:  # they are made in pairs, which the compiler would take apart
            return f"joined({self.word(lanes[:2], dtype)}, {self.word(lanes[2:], dtype)})"
        shifted = (f"{as_bits(self.name(x), dtype)} << {8 * dtype.size * k}" for k, x in enumerate(lanes))
        return f"({' | '.join(shifted)})"

    def on_take(self, op: Op, args: list[str]) -> None:
        dtype = op.result.dtype
        word, shift = divmod(8 * dtype.size * op.attrs["index"], 32)
        raw = (
            f"(u64){args[0]}.w[{word + 1}] << 32 | {args[0]}.w[{word}]"
            if dtype.size == 8
            else f"(u{8 * dtype.size})({args[0]}.w[{word}] >> {shift})"
        )
        self.let(op.result, f"{raw} != 0" if dtype is I1 else f"bits<{type_name(dtype)}>({raw})")

    def active(self, op: Op) -> str:
        return " && ".join(self.each(op.many("mask"))) or "true"

    def on_load(self, op: Op, args: list[str]) -> None:
        result, name = op.result, declared(op.result.type)
        if (slot := argument_slot(op.args[0], self.kernel)) is not None:
            self.slots[slot] = name
            self.let(result, f"arguments.slot{slot}")
            return
        words = f"Vector<{result.type.size}>"
        (fill,) = self.each(op.many("fill")) or [f"{words}{{}}" if op.shape else f"({name})0"]
        if op.shape:
            self.let(result, self.access(op, result.type, fill))
        else:
            loaded = self.access(op, result.type, f"bits<{words}>({fill})")
            self.let(result, f"{loaded}.w[0] != 0" if result.dtype is I1 else f"bits<{name}>({loaded})")

    def on_store(self, op: Op, args: list[str]) -> None:
        value = args[1] if op.shape else f"bits<Vector<{op.args[1].dtype.size}>>({args[1]})"
        self.say(f"{self.access(op, op.args[1].type, value)};")

    def access(self, op: Op, type: Type, value: str) -> str:
        function, definition = accessor(op, type.size)
        self.helpers[definition] = None
        return f"{function}({self.name(op.args[0])}, {self.active(op)}, {value})"

    def on_atomic(self, op: Op, args: list[str]) -> None:
        address, values = (args[0], args[1:]) if op.kind is ops.ATOMIC else (f"{args[0]} + {args[2]}", args[1:2])
        text = instructions.atomic(op, self.let(op.result), address, values, op.result in self.used, self.capability)
        self.block(f"if ({self.active(op)})", lambda: self.say(text))

    on_fetch_update = on_atomic

    def on_fence(self, op: Op, args: list[str]) -> None:
        self.say(instructions.volatile(f"fence.acq_rel.{op.attrs['scope']};"))

    def on_prefetch_l2(self, op: Op, args: list[str]) -> None:
        self.say(f'if ({args[1]}) asm volatile("prefetch.global.L2 [%0];" :: "l"({args[0]}));')

    def on_shuffle_xor(self, op: Op, args: list[str]) -> None:
        dtype, (function, lane) = op.result.dtype, ("shfl", args[1]) if args[1:] else ("shfl_xor", op.attrs["lanes"])
        shuffled = f"__{function}_sync(~0u, {as_bits(args[0], dtype)}, {lane})"
        self.let(op.result, f"bits<{type_name(dtype)}>({shuffled})" if dtype.bits >= 32 else shuffled)

    on_shuffle_from = on_shuffle_xor

    def on_warp_reduce(self, op: Op, args: list[str]) -> None:
        self.say(instructions.warp_reduce(op, self.let(op.result), args[0]))

    def on_barrier(self, op: Op, args: list[str]) -> None:
        is_partial = "producers" in self.kernel.attrs
        self.say(
            instructions.volatile(f"bar.sync 1, {self.kernel.attrs['threads']};") if is_partial else "__syncthreads();"
        )

    def on_copy_async(self, op: Op, args: list[str]) -> None:
        self.say(instructions.copy_async(op, args))

    def on_commit(self, op: Op, args: list[str]) -> None:
        self.say('asm volatile("cp.async.commit_group;" ::: "memory");')

    def on_wait(self, op: Op, args: list[str]) -> None:
        self.say(f'asm volatile("cp.async.wait_group {op.attrs["pending"]};" ::: "memory");')

    def on_ldmatrix(self, op: Op, args: list[str]) -> None:
        self.say(instructions.ldmatrix(op, self.let(op.result), args))

    def on_stmatrix(self, op: Op, args: list[str]) -> None:
        self.say(instructions.stmatrix(op, args))

    def on_mma(self, op: Op, args: list[str]) -> None:
        is_double = op.lhs.dtype is F64
        self.say(instructions.mma_on_doubles(op, args, self.capability) if is_double else instructions.mma(op, args))

    def on_warp_group_id(self, op: Op, args: list[str]) -> None:
        self.let(op.result, "warp_group")

    def on_roles(self, op: Op, args: list[str]) -> None:
        threads, shares_registers = self.kernel.attrs["threads"], self.kernel.attrs["producers"] == WARP_GROUP

        def produce() -> None:
            if shares_registers:
                self.say(sm90.GIVE_REGISTERS)
            self.helpers[sm90.ELECT] = None
            self.block(f"if (is_elected_in({threads // WARP}))", lambda: self.region(op.regions[0]))

        def consume() -> None:
            if shares_registers:
                self.say(sm90.TAKE_REGISTERS)
            self.region(op.regions[1])

        self.say(sm90.PUBLISH_BARRIERS)
        self.say(sm90.MEET_PARTNER if "paired" in self.kernel.attrs else "__syncthreads();")
        self.block(f"if (warp_group == {threads // WARP_GROUP})", produce)
        self.block("else", consume)

    def on_inline_ptx(self, op: Op, args: list[str]) -> None:
        lines = inline_ptx.statements(op, list(map(self.let, op.results)), args)
        self.block("", lambda: list(map(self.say, lines)))

    def on_print(self, op: Op, args: list[str]) -> None:
        self.say(reports.printf(op, self.name))

    def on_assert(self, op: Op, args: list[str]) -> None:
        self.helpers[reports.ASSERT_FAIL] = None
        self.say(f"if (!{args[0]}) {reports.failure(op, self.kernel.name)}")
