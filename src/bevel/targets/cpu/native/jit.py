"""LLVM, through llvmlite: from module text to an object file, and from an object file to functions in this process."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import binding as llvm

from bevel.targets.cpu.machine import Cpu, cpu_named
from bevel.targets.cpu.native import symbols

_LIBRARIES = itertools.count()
_lock = threading.RLock()
# A child of fork() must not inherit LLVM in the middle of another thread's compile.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _new_target_machine(cpu: Cpu, effort: int = 2) -> Any:
    if cpu.triple == cpu_named("native").triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    return target.create_target_machine(cpu.name, cpu.llvm_features, opt=effort, reloc="pic", codemodel="small")


_target_machine = functools.cache(_new_target_machine)


def _generate(text: str, cpu: Cpu, as_object: bool, effort: int = 2) -> Any:
    """Bevel's passes have done the optimising, so LLVM only selects instructions and allocates registers."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _target_machine(cpu, effort)
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module) if as_object else machine.emit_assembly(module)


def to_object(text: str, cpu: Cpu, is_hurried: bool = False) -> bytes:
    """Hurried code is slower, but the time to make it is linear however many blocks a function has."""
    return bytes(_generate(text, cpu, as_object=True, effort=0 if is_hurried else 2))


def to_assembly(text: str, cpu: Cpu) -> str:
    return str(_generate(text, cpu, as_object=False))


@functools.cache
def _engine(tells_gdb: bool) -> Any:
    """In llvmlite, only LLVM's older linker speaks gdb's JIT interface."""
    return llvm.create_lljit_compiler(_new_target_machine(cpu_named("native")), use_jit_link=not tells_gdb)


class Library(dict[str, int]):
    """Maps each export to its address. The code stays loaded for as long as this is referred to."""

    tracker: Any


def link(code: bytes, exports: Sequence[str], imports: Mapping[str, int], kernel: str | None = None) -> Library:
    """To perf and gdb, a kernel's `run` has the kernel's name, and its other functions are inside that."""
    tools, paths = symbols.wanted(), {x: (kernel,) if x == "run" else (kernel, x) for x in exports if kernel}
    names = {name: symbols.mangled(*path) for name, path in paths.items() if "gdb" in tools}
    builder = llvm.JITLibraryBuilder().add_object_img(symbols.renamed(code, names) if names else code)
    builder.add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(names.get(name, name))
    with _lock:
        tracker = builder.link(_engine("gdb" in tools), f"bevel{next(_LIBRARIES)}")
    library = Library({name: tracker[names.get(name, name)] for name in exports})
    library.tracker = tracker
    if "perf" in tools:
        symbols.tell_perf(code, library, exports[0], paths)
    return library


def version() -> str:
    return ".".join(map(str, llvm.llvm_version_info))
