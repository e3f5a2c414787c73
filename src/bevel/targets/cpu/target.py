"""Compiling for the CPU, and launching the result."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from bevel.analysis.ranges import Ranges
from bevel.errors import BevelError, calling_line
from bevel.ir import limits, ops
from bevel.ir.address_space import wild_address
from bevel.ir.nodes import Kernel, Op, Region
from bevel.ir.types import dtype_named
from bevel.passes.runner import Options, lower
from bevel.progress import Task
from bevel.runtime import cache
from bevel.runtime.arguments import Packer
from bevel.runtime.program import Launch, Source, Target
from bevel.runtime.reports import deliver, describe_site
from bevel.targets.cpu.describe import describe
from bevel.targets.cpu.emit import emitter
from bevel.targets.cpu.machine import cpu_named, runs_here
from bevel.targets.cpu.native import jit, line_table
from bevel.targets.cpu.native.pool import FAULT, FOR_PROGRAMS, MAX_WAITING, OUT_OF_MEMORY, the_pool
from bevel.targets.cpu.pipeline import PIPELINE

Fault = Callable[[int, int], BevelError]
_UNKNOWN_TRIPS = 256
_MANY_BLOCKS = 2500  # checks multiply the blocks, and LLVM's register allocation grows with their square
_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(time.monotonic_ns)


def _emit(kernel: Kernel, stage: str, options: Options) -> str:
    text = emitter.emit(kernel, options).text
    return text if stage == "source" else jit.to_assembly(text, cpu_named(options.arch))


def _prepare(source: Source, names: Sequence[str], options: Options) -> Launch:
    return build(source, names, options).launch


def build(source: Source, names: Sequence[str], options: Options, in_order: bool = False) -> Executable:
    """`in_order`, which is for `check`, runs the programs on the calling thread, unless one waits for another."""
    cpu = cpu_named(options.arch)
    if not runs_here(cpu):
        hint = "unset BEVEL_CPU, or use `bevel compile` to look at the code without running it"
        raise BevelError("bad-setting", f"this machine cannot run code for `{options.arch}`", hint=hint)
    key = ["cpu", source.text, options.describe(), repr(cpu), jit.version()]
    facts, code = cache.fetch(key, lambda: _compile(source.kernel, options, is_checked=in_order))
    fault = functools.partial(_fault, source, options, code)
    return Executable({**facts, "cost": 0} if in_order else facts, code, names, fault)


def _fault(source: Source, options: Options, code: bytes, address: int, offset: int) -> BevelError:
    """The error for a segmentation fault, this many bytes into `run`."""
    module = emitter.emit(lower(source.kernel, PIPELINE, options), options, with_sites=True)
    found = line_table.accesses_at(
        offset, module.sites or {}, code, jit.to_object(module.text, cpu_named(options.arch))
    )
    place = found[0].loc if len({op.loc for op in found}) == 1 else source.kernel.loc
    # The processor gives no address that lies beyond all that it could map.
    return wild_address(source.kernel.name, address or None, place)


def _compile(kernel: Kernel, options: Options, is_checked: bool) -> cache.Entry:
    kernel = lower(kernel, PIPELINE, options)
    module = emitter.emit(kernel, options)
    facts = {
        "name": kernel.name,
        "signature": [dtype.name for dtype in kernel.attrs["signature"]],
        "scratch": kernel.attrs["scratch"],
        "cost": _cost_of_a_program(kernel),
        "may_wait": any(map(ops.may_wait, kernel.body.walk())),
        "is_cooperative": "cooperative" in kernel.attrs and any(map(ops.may_wait, kernel.body.walk())),
        "assumptions": module.assumptions,
        "reports": [describe_site(op) for op in module.reports],
    }
    blocks = module.text.count(":\n") if is_checked else 0
    limits.check_blocks(blocks, kernel.loc)
    with Task(f"making machine code for {kernel.name}"):
        return facts, jit.to_object(module.text, cpu_named(options.arch), blocks > _MANY_BLOCKS)


def _cost_of_a_program(kernel: Kernel) -> int:
    """A rough count of instructions, which only decides whether a launch is worth other threads."""
    ranges = Ranges(kernel)

    def iterations(op: Op) -> int:
        if op.kind is not ops.FOR or op.args[0].defined_by(ops.PROGRAM_RANGE):
            return _UNKNOWN_TRIPS if ops.may_wait(op) else 1
        start, stop, step = (ranges[bound] for bound in op.bounds)
        return (stop.hi - start.lo) // max(step.lo, 1) + 1 if 0 <= stop.hi - start.lo <= 1 << 24 else _UNKNOWN_TRIPS

    def cost(region: Region) -> int:
        return sum(1 + iterations(op) * sum(map(cost, op.regions)) if op.regions else 1 for op in region.ops)

    return min(1 + cost(kernel.body), 1 << 40)


def _report(reports: Sequence[dict[str, Any]], fault: Fault, run: int, number: int, address: int, pc: int) -> None:
    """What a program calls to print or to fail, with a record's address; and what the pool calls after a fault."""
    if number == FAULT:
        raise fault(address, pc - run)
    fields: Any = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))
    deliver(reports[number], fields)


class Executable:
    def __init__(self, facts: dict[str, Any], code: bytes, names: Sequence[str], fault: Fault) -> None:
        self.facts, self.pool = facts, the_pool()
        self.pool.look_for_openmp()
        self.pack = Packer([dtype_named(name) for name in facts["signature"]], names).pack
        imports = {name: self.pool.library[name] for name in FOR_PROGRAMS}
        self.library = jit.link(code, ["run", "check"], {**imports, "bevel_clock": _address(_clock)}, facts["name"])
        self.report = functools.partial(_report, facts["reports"], fault, self.library["run"])
        words = self.library["run"], self.library["check"], facts["scratch"], facts["cost"], facts["may_wait"]
        self.description = (ctypes.c_int64 * (len(words) + 1))(*words, id(self.report))
        self.address = ctypes.addressof(self.description)

    def launch(self, x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> str | None:
        if self.facts["is_cooperative"] and x * y * z > MAX_WAITING:
            message = f"a cooperative grid on the CPU has at most {MAX_WAITING:,} programs, not {x * y * z:,}"
            raise BevelError("bad-grid", message, calling_line(), "size it by the device's `multi_processor_count`")
        block, pool = self.pack(x, y, z, args), self.pool
        status: int = pool.launch(self.address, block)
        if status >= 0:
            return self.facts["assumptions"][status - 1] if status else None
        failure = pool.failures.pop(_address(ctypes.c_char_p(block)), None)
        if status == OUT_OF_MEMORY or failure is None:
            message = f"there is no memory for {self.facts['scratch']:,} bytes of scratch for each thread"
            raise BevelError("out-of-memory", message, hint="use smaller tiles, or fewer threads (BEVEL_NUM_THREADS)")
        raise failure


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


TARGET = Target("cpu", PIPELINE, _prepare, _emit, describe)
