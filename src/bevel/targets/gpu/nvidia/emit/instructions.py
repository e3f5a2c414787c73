"""The ops that need an instruction of their own, as C++ with inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Op
from bevel.ir.types import BF16, F16, F32, F64, I8, DType
from bevel.targets.cpp.scalars import on_integers, string, type_name, unsigned
from bevel.targets.gpu.nvidia.emit.scalars import on_floats

_MMA = {F16: "m16n8k16.row.col.f32.f16.f16.f32", BF16: "m16n8k16.row.col.f32.bf16.bf16.f32"}
_MMA |= {F32: "m16n8k8.row.col.f32.tf32.tf32.f32", I8: "m16n8k32.row.col.s32.s8.s8.s32"}
_ON_INTEGERS = {"add": "add.u", "min": "min.s", "max": "max.s", "minu": "min.u", "maxu": "max.u"}
_ON_INTEGERS |= {"and": "and.b", "or": "or.b", "xor": "xor.b"}
_ON_BITS = {"swap": "exch.b", "compare_swap": "cas.b"}
_LETTERS = {16: "h", 32: "r", 64: "l"}


def volatile(instruction: str, inputs: str = "", outputs: str = "") -> str:
    return f'asm volatile({string(instruction)} : {outputs} : {inputs} : "memory");'


def numbered(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + k}" for k in range(count)) + "}"


def mma(op: Op, args: Sequence[str]) -> str:
    sums, upper, lower, a, b = args
    letter, part = "f" if op.args[0].dtype is F32 else "r", 2 * op.attrs["part"]
    outputs = ", ".join(f'"+{letter}"({sums}[{row}{step}])' for row in (upper, lower) for step in ("", " + 1"))
    inputs = ", ".join([*(f'"r"({a}.w[{k}])' for k in range(4)), *(f'"r"({b}.w[{part + k}])' for k in range(2))])
    registers = ", ".join([numbered(0, 4), numbered(4, 4), numbered(8, 2), numbered(0, 4)])
    return f'asm("mma.sync.aligned.{_MMA[op.args[3].dtype]} {registers};" : {outputs} : {inputs});'


def mma_on_doubles(op: Op, args: Sequence[str], capability: int) -> str:
    """Before sm_90, it takes 8 rows at a time."""
    sums, upper, lower, a, b = args

    def instruction(rows: dict[int, str]) -> str:
        outputs = ", ".join(f'"+d"({sums}[{row}{step}])' for row in rows.values() for step in ("", " + 1"))
        elements, count = [*((a, k) for k in rows), (b, op.attrs["part"])], len(rows)
        inputs = ", ".join(f'"d"(bits<double>((u64){x}.w[{2 * k + 1}] << 32 | {x}.w[{2 * k}]))' for x, k in elements)
        registers = numbered(0, 2 * count), numbered(2 * count, count), numbered(3 * count, 1), numbered(0, 2 * count)
        text = f"mma.sync.aligned.m{8 * count}n8k4.row.col.f64.f64.f64.f64 {', '.join(registers)};"
        return f'asm("{text}" : {outputs} : {inputs});'

    if capability >= 90:
        return instruction({0: upper, 1: lower})
    return f"{instruction({0: upper})} {instruction({1: lower})}"


def ldmatrix(op: Op, result: str, args: Sequence[str]) -> str:
    count, form = op.attrs["count"], ".trans" * ("transposed" in op.attrs)
    outputs = ", ".join(f'"=r"({result}.w[{k}])' for k in range(count))
    instruction = f"ldmatrix.sync.aligned.m8n8.x{count}{form}.shared.b16 {numbered(0, count)}, [%{count}];"
    return volatile(instruction, f'"r"(shared_address({args[0]} + {args[1]}))', outputs)


def stmatrix(op: Op, args: Sequence[str]) -> str:
    (buffer, words, offset), count, form = args, op.attrs["count"], ".trans" * ("transposed" in op.attrs)
    inputs = [f'"r"(shared_address({buffer} + {offset}))', *(f'"r"({words}.w[{k}])' for k in range(count))]
    return volatile(
        f"stmatrix.sync.aligned.m8n8.x{count}{form}.shared.b16 [%0], {numbered(1, count)};", ", ".join(inputs)
    )


def copy_async(op: Op, args: Sequence[str]) -> str:
    size = op.args[0].dtype.size
    whole = op.attrs["lanes"] * size
    inputs = f'"r"(shared_address({args[0]} + {args[1]})), "l"({args[2]}), "r"({args[3]} * {size})'
    return volatile(f"cp.async.{'cg' if whole == 16 else 'ca'}.shared.global [%0], [%1], {whole}, %2;", inputs)


def warp_reduce(op: Op, result: str, value: str) -> str:
    instruction = f"redux.sync.{_ON_INTEGERS[op.attrs['combine']]}32 %0, %1, 0xffffffff;"
    return f'asm volatile("{instruction}" : "=r"({result}) : "r"({value}));'


def atomic(op: Op, result: str, address: str, values: Sequence[str], is_used: bool, capability: int) -> str:
    dtype, scope = op.result.dtype, op.attrs.get("scope", "gpu")
    combine, bits, name = op.attrs["combine"], 8 * dtype.size, type_name(dtype)
    order = op.attrs.get("order", "relaxed" if op.kind is ops.FETCH_UPDATE else "acq_rel")
    is_reduction = not is_used and order in ("relaxed", "release") and combine not in _ON_BITS  # only a read acquires
    order = "relaxed" if "fenced" in op.attrs else order
    opcode = f"{'red' if is_reduction else 'atom'}.{order}.{scope}{'.global' * (op.kind is ops.ATOMIC)}"
    word, letter = f"u{bits}", _LETTERS.get(bits)
    if op.result.shape:
        return _add_vector(opcode, op, None if is_reduction else result, address, values[0])

    def giving_old(instruction: str, inputs: str) -> str:
        statement = volatile(instruction, inputs, f'"={letter}"(old)')
        return f"{{ {word} old; {statement} {result} = bits<{name}>(old); }}"

    if combine == "read" and letter:
        instruction = f"ld.{'acquire' if order.startswith('acq') else 'relaxed'}.{scope}.b{bits} %0, [%1];"
        return giving_old(instruction, f'"l"({address})')
    native = _ON_BITS.get(combine) or (_ON_INTEGERS.get(combine) if dtype.is_int else None)
    form = f"{native}{bits}" if native and bits >= 32 else None
    if combine == "add" and (dtype in (F16, F32, F64) or (dtype is BF16 and capability >= 90)):
        form = f"add.{'noftz.' * (bits == 16)}{dtype}"
    if form is None:
        is_system = scope == "sys"
        fence = f"__threadfence{'_system' * is_system}(); " * (order != "relaxed")
        changed = f"[&]({name} old) {{ return ({name})({_changed(op, dtype, values)}); }}"
        call = f"atomic_change<{str(is_system).lower()}>(({name}*)({address}), {changed})"
        return f"{fence}{result} = {call}; {fence}".rstrip()
    inputs = ", ".join([f'"l"({address})', *(f'"{letter}"(bits<{word}>({value}))' for value in values)])
    if is_reduction:
        return volatile(f"{opcode}.{form} [%0], %1;", inputs)
    instruction = f"{opcode}.{form} %0, [%1], " + ", ".join(f"%{2 + k}" for k in range(len(values))) + ";"
    return giving_old(instruction, inputs)


def _add_vector(opcode: str, op: Op, result: str | None, address: str, value: str) -> str:
    """Each element is added indivisibly, but not the vector as a whole."""
    dtype, count = op.result.dtype, op.result.type.size // 4
    form = f"{opcode}.add{'.noftz' * (dtype is not F32)}{f'.v{count}' * (count > 1)}.{dtype}{'x2' * (dtype is not F32)}"
    old, new = (numbered(first, count) if count > 1 else f"%{first}" for first in (0, 1 + count * bool(result)))
    inputs = ", ".join([f'"l"({address})', *(f'"r"({value}.w[{k}])' for k in range(count))])
    if result is None:
        return volatile(f"{form} [%0], {new};", inputs)
    outputs = ", ".join(f'"=r"({result}.w[{k}])' for k in range(count))
    return volatile(f"{form} {old}, [%{count}], {new};", inputs, outputs)


def _changed(op: Op, dtype: DType, values: Sequence[str]) -> str:
    combine = op.attrs["combine"]
    if combine not in ops.COMBINERS:
        return {"read": "old", "swap": "{0}", "compare_swap": "old == {0} ? {1} : old"}[combine].format(*values)
    if dtype in (F16, BF16):
        return f"to_{dtype}({on_floats(ops.COMBINERS[combine], F32, [f'from_{dtype}({x})' for x in ('old', *values)])})"
    if dtype.is_narrow_float:
        raise BevelError("unsupported-op", f"a GPU has no atomic `{combine}` on {dtype}", op.loc, "use a wider type")
    return (on_floats if dtype.is_float else on_integers)(ops.COMBINERS[combine], dtype, ["old", *values])


def as_bits(x: str, dtype: DType) -> str:
    return unsigned(f"bits<u{dtype.bits}>({x})" if dtype in (F32, F64) else x, dtype)
