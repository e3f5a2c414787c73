"""Prints the IR that the simulator runs as Ascend C, with the functions that launch it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from importlib import resources

from bevel.errors import BevelError
from bevel.ir import ops
from bevel.ir.nodes import Kernel
from bevel.ir.types import F32, I1, I8, I16, I32, I64
from bevel.passes.host import GRID_SLOTS
from bevel.passes.runner import Options
from bevel.runtime.exports import Export
from bevel.targets.ascend.emit.statements import DevicePrinter, HostPrinter, argument_names, parameters_of
from bevel.targets.ascend.explicit import joins_blocks, without_expectations
from bevel.targets.ascend.instructions import core_regions
from bevel.targets.ascend.machine import chip_of
from bevel.targets.ascend.simulator.programs import MAX_PROGRAMS, core_count
from bevel.targets.cpp.scalars import string
from bevel.targets.cpp.statements import identifier

_HEAD = """\
// Ascend C for {chip.name}, written by Bevel. No NPU has run it.
//
// With the CANN toolkit, save this as kernels.asc and build it:
//   bisheng kernels.asc -o libkernels.so -shared -fPIC -O2 -std=c++17 -ffp-contract=off --npu-arch={chip.flag}
// Constants and block sizes are those of the launches that Bevel saw. The launchers are:
{launchers}

#if defined(__NPU_ARCH__) && __NPU_ARCH__ != {arch}
#error "these kernels need --npu-arch={chip.flag}"
#endif
"""
_HOST_TYPES = {I1: "bool", I8: "signed char", I16: "short", I32: "int", I64: "long long", F32: "double"}


def resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def listed(items: Iterable[str]) -> str:
    return ",".join(f"\n      {item}" for item in items)


class Launcher:
    """A kernel's part of a file, under a name that no other kernel there has."""

    def __init__(self, export: Export, name: str) -> None:
        self.export, self.name = export, name
        self.parameters = parameters_of(export.variants[0], export.names)
        self.own = [x for x in self.parameters.values() if not x.is_storage]
        self.arguments = self.own[GRID_SLOTS:]
        self._passed = ", ".join(x.name for x in self.own)
        self._declared = [f"{'BevelTensor' if x.dtype.is_pointer else _HOST_TYPES[x.dtype]} {x.name}" for x in self.own]
        self.fast = [x for x in export.variants if x is not export.general]
        self.general = export.general if isinstance(export.general, Kernel) else None

    def prototype(self, prefix: str) -> str:
        return f'extern "C" const char* {prefix}_{self.name}({listed(["aclrtStream stream", *self._declared])})'

    def definitions(self) -> list[str]:
        device, host = list[str](), list[str]()
        for number, kernel in enumerate([*self.fast, *filter(None, [self.general])]):
            printer = DevicePrinter(without_expectations(kernel), self.parameters, f"{self.name}_v{number}")
            printer.region(printer.kernel.body)
            device += self._kernel(printer)
            host += self._test(kernel, printer.symbol) if kernel is not self.general else []
            host += self._queue(printer)
        return [
            *("namespace bevel::device {", *device, "}  // namespace bevel::device", ""),
            *("namespace bevel::host {", *host, *self._entries(), "}  // namespace bevel::host", ""),
        ]

    def _kernel(self, printer: DevicePrinter) -> list[str]:
        kernel, used = printer.kernel, [x for slot, x in self.parameters.items() if slot in printer.slots]
        kind = f"__mix__(1, {kernel.attrs.get('vector_cores', 1)})" if len(core_regions(kernel)) > 1 else "__vector__"
        kind = "__mix__(0, 1)" if kind == "__vector__" and joins_blocks(kernel) else kind  # it has no flags otherwise
        declarations = [f"{printer.type_of(x.dtype)} {x.name}" for x in used]
        declarations += ["GM_ADDR workspace"] * kernel.body.holds(ops.SCRATCH)
        return [
            *(line for function in printer.functions for line in function),
            *["// The general variant."] * (printer.symbol.endswith(f"_v{len(self.fast)}")),
            f'extern "C" __global__ {kind} void {printer.symbol}_kernel({listed(declarations)}) {{',
            "  InitSocState();",
            *printer.lines,
            "}",
            "",
        ]

    def _test(self, kernel: Kernel, symbol: str) -> list[str]:
        printer = HostPrinter(kernel, self.parameters)
        for x, multiple in zip(self.arguments, kernel.attrs.get("signature_multiples", ())):
            if multiple > 1:
                printer.say(
                    f'if ((u64){x.in_launcher} % {multiple}) return "{x.name} is not a multiple of {multiple}";'
                )
        if kernel.host:
            printer.region(kernel.host)
        return [
            f"static const char* test_{symbol}({listed(self._declared)}) {{",
            *printer.lines,
            "  return nullptr;",
            "}",
            "",
        ]

    def _queue(self, printer: DevicePrinter) -> list[str]:
        kernel, used = printer.kernel, [x for slot, x in self.parameters.items() if slot in printer.slots]
        arguments = [f"({printer.type_of(x.dtype)})" * x.dtype.is_pointer + x.in_launcher for x in used]
        cores = core_count(kernel, MAX_PROGRAMS)
        blocks = "grid_x" if "explicit" in kernel.attrs else f"min(grid_x * grid_y * grid_z, {cores})"
        lines = [f"const u32 blocks = {blocks};"]
        if kernel.body.holds(ops.SCRATCH):
            arguments.append("(GM_ADDR)workspace")
            lines.append(f"void* workspace = workspace_for(stream, {cores} * {max(kernel.attrs['scratch'], 1)}ull);")
            lines.append('if (!workspace) return "the workspace could not be allocated";')
        lines += [
            "const aclError earlier = last_error();",
            f"device::{printer.symbol}_kernel<<<blocks, 0, stream>>>({listed(arguments)});",
            'return last_error() == earlier ? nullptr : "the runtime refused the launch";',
        ]
        return _function(
            f"static const char* queue_{printer.symbol}({listed(['aclrtStream stream', *self._declared])})", lines
        )

    def _entries(self) -> list[str]:
        grid = [
            'if (grid_x < 0 || grid_y < 0 || grid_z < 0) return "the grid is negative";',
            "if (!grid_x || !grid_y || !grid_z) return nullptr;",
            f'if ((double)grid_x * grid_y * grid_z > {MAX_PROGRAMS}) return "the grid is too large";',
        ]
        queue = [f"return queue_{self.name}_v{k}(stream, {self._passed});" for k in range(len(self.fast) + 1)]
        lines = ["last_fallback() = nullptr;", *grid, "const char* unsuited = nullptr;"]
        for number in range(len(self.fast)):
            lines += [f"if (!(unsuited = test_{self.name}_v{number}({self._passed})))", f"  {queue[number]}"]
        if self.general:
            lines += ["last_fallback() = unsuited;", queue[-1]]
            return _function(self.prototype("launch"), lines) + _function(self.prototype("general"), [*grid, queue[-1]])
        if isinstance(error := self.export.general, BevelError):
            why = string(f", and Bevel could not compile a general variant: {error.message}")
            lines += [
                "static thread_local std::string message;",
                f"return (message = std::string(unsuited) + {why}).c_str();",
            ]
        else:
            lines.append("return unsuited;")
        return _function(self.prototype("launch"), lines)


def _function(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}", ""]


def launchers_of(exports: Sequence[Export]) -> list[Launcher]:
    """The second kernel of a name is NAME_2, unless a kernel is called that."""
    wanted = [identifier(export.variants[0].name) or "unnamed" for export in exports]
    names: list[str] = []
    for name in wanted:
        numbered = (x for k in itertools.count(2) if (x := f"{name}_{k}") not in (*wanted, *names))
        names.append(next(numbered) if name in names else name)
    return list(map(Launcher, exports, names))


def emit_library(exports: Sequence[Export]) -> str:
    chip, launchers = chip_of(exports[0].variants[0]), launchers_of(exports)
    names = "\n".join(f"//   launch_{x.name}" for x in launchers)
    parts = [_HEAD.format(chip=chip, arch=chip.flag.removeprefix("dav-"), launchers=names)]
    parts += map(resource, ["interface.h", "prelude.h", *["prelude_950.h"] * chip.has_registers])
    return "\n".join(parts + [line for launcher in launchers for line in launcher.definitions()])


def emit(kernel: Kernel, stage: str, options: Options) -> str:
    """One variant alone. Its launcher refuses what the variant does not suit."""
    if stage != "source":
        raise BevelError(
            "bad-stage", f"the target `{chip_of(kernel).name}` has no stage `{stage}`", hint="use `--emit source`"
        )
    return emit_library([Export(argument_names(kernel), [kernel])])
