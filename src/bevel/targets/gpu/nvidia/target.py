"""The targets `cuda` and `cuda-sim`. They share everything up to the last IR."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bevel.errors import BevelError, Location, OutOfRoom
from bevel.ir import interpreter, ops
from bevel.ir.nodes import Kernel, Region
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.ir.types import dtype_named
from bevel.passes.ptx.expansion import without_ptx
from bevel.passes.runner import Options, lower
from bevel.progress import Task
from bevel.runtime import cache
from bevel.runtime.arguments import Packer, packed_launch, placed
from bevel.runtime.gpu import has_gpu
from bevel.runtime.program import Grid, Launch, Source, Target
from bevel.targets.gpu.emulator.unfinished import UnfinishedBlock
from bevel.targets.gpu.machine import VECTOR_BYTES
from bevel.targets.gpu.nvidia.describe import describe
from bevel.targets.gpu.nvidia.driver import driver_api
from bevel.targets.gpu.nvidia.driver.host import bounded_arguments, host_check, host_maps
from bevel.targets.gpu.nvidia.driver.launches import Launches, shortcut
from bevel.targets.gpu.nvidia.driver.launching import Loaded, Variant
from bevel.targets.gpu.nvidia.emit import emitter
from bevel.targets.gpu.nvidia.machine import gpu_named
from bevel.targets.gpu.nvidia.pipeline import PIPELINE
from bevel.targets.gpu.nvidia.sm90.emulator import HopperBlock
from bevel.targets.gpu.nvidia.sm90.wgmma import choose_wgmma
from bevel.targets.gpu.ops import SHUFFLE_XOR
from bevel.targets.gpu.passes import variants
from bevel.targets.gpu.passes.shared_memory import plan_shared_memory

_EMULATED_BLOCKS = 2  # of a persistent grid: one pair, so that each runs several programs


def _emit(kernel: Kernel, stage: str, options: Options) -> str:
    return emitter.emit(kernel, options).text if stage == "source" else emitter.build(kernel, options).ptx


def _lower(kernel: Kernel, options: Options) -> cache.Entry:
    try:
        kernel = lower(kernel, PIPELINE, options)
    except OutOfRoom as error:  # autotuners meet it often
        return {"overflow": vars(error)}, b""
    facts = {name: kernel.attrs.get(name) for name in ("flat_grid", "persistent", "paired", "cooperative")}
    facts |= {"threads": emitter.block_size(kernel), "has_maps": "producers" in kernel.attrs}
    # A reduction always takes shared memory under Triton, so programs divide by its size to find their occupancy.
    facts["shared"] = max(kernel.attrs["shared"], VECTOR_BYTES * kernel.body.holds(SHUFFLE_XOR))
    facts["host"] = to_text(
        dataclasses.replace(kernel, body=Region((), ()), attrs={"signature": kernel.attrs["signature"]})
    )
    facts |= {"name": kernel.name, "arch": options.arch, "flags": kernel.attrs.get("ptxas_options", "")}
    module = emitter.emit(kernel, options)
    return {**facts, "entry": module.entry, "bounded": bounded_arguments(kernel)}, module.text.encode()


def _lowered(source: Source, options: Options) -> cache.Entry:
    """As CUDA C++. NVRTC is a step of its own, which a variant whose assumptions fail never takes."""
    options = dataclasses.replace(options, arch=gpu_named(options.arch).arch)
    facts, text = cache.fetch(["cuda", source.text, options.describe()], lambda: _lower(source.kernel, options))
    if overflow := facts.get("overflow"):
        raise OutOfRoom(**{**overflow, "location": _location(overflow["location"])})
    return facts, text


def _location(fields: Any) -> Location | None:
    return fields and Location(*fields)._replace(caller=_location(fields[-1]))


def _built(source: Source, facts: dict[str, Any], text: bytes) -> cache.Entry:
    """Keyed by the text, since configs that differ only in a hint often give the same."""

    def build() -> cache.Entry:
        with Task(f"making machine code for {facts['name']}"):
            cubin, ptx, _ = driver_api.compile_source(text.decode(), facts["arch"], flags.split())
        return {"ptx": ptx}, cubin

    flags = facts["flags"]
    try:
        more, cubin = cache.fetch(["cubin", text.decode(), facts["arch"], flags, driver_api.nvrtc_version()], build)
    except BevelError as error:
        kernel = source.kernel
        if error.name == "internal" and (inline := [op for op in kernel.body.walk() if op.kind is ops.INLINE_PTX]):
            hint = "look at this kernel's inline PTX first"
            raise BevelError("bad-inline-ptx", error.message, inline[0].loc, hint) from None
        if error.name == "internal" and flags:
            raise BevelError("bad-setting", error.message, kernel.loc, f"try without `{flags}` for ptxas") from None
        raise
    return facts | more, cubin


def compile_ahead(source: Source, options: Options) -> cache.Entry:
    """The variant for launches of which only what the front end noted is known. Needs no device."""
    kernel, interest = source.kernel, _outline_of(source)["interest"]
    multiples = kernel.attrs.get("multiples", [1] * len(kernel.params))
    specialised = tuple(
        (multiple if is_aligned else 1, 0) for multiple, (_, is_aligned, *_) in zip(multiples, interest)
    )
    return _built(source, *_lowered(source, dataclasses.replace(options, specialised=specialised)))


def _precompile(
    source: Source, names: Sequence[str], options: Options, grid: Grid, args: Sequence[Any]
) -> Callable[[], None]:
    options = dataclasses.replace(options, arch=driver_api.arch_of(driver_api.current_place()[0]()))
    return functools.partial(_compile_for_launch, source, names, options, grid, placed(names, args, "cuda"))


def _compile_for_launch(
    source: Source, names: Sequence[str], options: Options, grid: Grid, args: Sequence[Any]
) -> None:
    packer, interest = _outline(source, names, "cuda")
    slots = packer.slots(packer.checked(*grid, args))
    options = dataclasses.replace(options, specialised=variants.classifier(interest)(slots))
    while failed := host_check(parse((entry := _lowered(source, options))[0]["host"], "<host>"))(slots):
        options = dataclasses.replace(options, refuted=options.refuted | {failed})
    _built(source, *entry)


def _outline_of(source: Source) -> dict[str, Any]:
    def find() -> cache.Entry:
        signature = [param.dtype.name for param in source.kernel.params]
        return {"signature": signature, "interest": variants.interest_in(source.kernel)}, b""

    return cache.fetch(["cuda-outline", source.text], find)[0]


def _outline(source: Source, names: Sequence[str], device: str) -> tuple[Packer, variants.Interest]:
    facts = _outline_of(source)
    return Packer(list(map(dtype_named, facts["signature"])), names, device), facts["interest"]


def specialise_for(source: Source, names: Sequence[str], options: Options, args: Sequence[Any]) -> Options:
    is_on_gpu = any(getattr(arg, "is_cuda", False) and not getattr(arg, "is_cpu", False) for arg in args)
    packer, interest = _outline(source, names, "any")
    arch = driver_api.arch_of(driver_api.current_place()[0]()) if is_on_gpu and has_gpu() else options.arch
    slots = packer.slots(packer.pack(1, 1, 1, args))
    return dataclasses.replace(options, arch=arch, specialised=variants.classifier(interest)(slots))


def _prepare(source: Source, names: Sequence[str], options: Options) -> Launch:
    driver_api.driver()

    def variant_for(device: int, specialised: variants.Specialised, resident_blocks: int = 1) -> Variant:
        chosen = dataclasses.replace(options, arch=driver_api.arch_of(device), specialised=specialised)
        if resident_blocks > 1:  # few registers must do, and wgmma's cannot spill
            disabled = chosen.disabled | {choose_wgmma.name}
            chosen = dataclasses.replace(chosen, resident_blocks=resident_blocks, disabled=disabled)
        facts, text = _lowered(source, chosen)
        return Variant(facts, lambda: load(facts, text, device))

    def load(facts: dict[str, Any], text: bytes, device: int) -> Loaded:
        loaded = Loaded(*_built(source, facts, text), device)
        if source.on_load:
            source.on_load(loaded.binary)
        return loaded

    return Launches(*_outline(source, names, "cuda"), variant_for)


def _prepare_emulated(source: Source, names: Sequence[str], options: Options) -> Launch:
    emulated = without_ptx(source.kernel)
    packer, interest = _outline(source, names, "cpu")
    classify, lowered = variants.classifier(interest), dict[object, Any]()

    def launch(x: int, y: int, z: int, args: Sequence[Any], stream: int | None = None) -> str | None:
        block = packer.pack(x, y, z, args)
        if (key := classify(slots := packer.slots(block))) not in lowered:
            kernel = lower(emulated, PIPELINE, dataclasses.replace(options, specialised=key))
            lowered[key] = kernel, host_check(kernel)
        kernel, check = lowered[key]
        failed: str | None = check(slots)
        if failed is None:
            emulate(kernel, (x, y, z), block)
        return failed

    return launch


class _Unfinished(UnfinishedBlock, HopperBlock):
    pass


def emulate(kernel: Kernel, grid: tuple[int, int, int], block: bytes) -> None:
    """At any stage."""
    if "shared" not in kernel.attrs:
        kernel = plan_shared_memory.run(kernel, Options())
    memory, (pick, describe_maps) = np.frombuffer(block, np.uint8), host_maps(kernel)
    maps = describe_maps(pick(slots := Packer(kernel.attrs["signature"], ()).slots(block)))
    if "persistent" in kernel.attrs:
        grid = _EMULATED_BLOCKS, 1, 1
    launch, device = packed_launch(kernel, grid, memory, slots), dataclasses.replace(kernel, host=None)
    emulator = HopperBlock if "synchronised" in kernel.attrs else _Unfinished
    interpreter.interpret(device, launch, make=functools.partial(emulator, maps, []))


TARGET = Target("cuda", PIPELINE, _prepare, _emit, describe, specialise_for, emulate, _precompile, shortcut)
EMULATED = Target("cuda-sim", PIPELINE, _prepare_emulated, _emit, describe, specialise_for, emulate)
