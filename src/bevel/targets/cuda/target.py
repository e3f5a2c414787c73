"""The targets `cuda` and `cuda-sim`. They share everything up to the last IR."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bevel.errors import BevelError
from bevel.ir import interpreter, ops
from bevel.ir.nodes import Kernel, Region
from bevel.ir.printer import to_text
from bevel.ir.types import dtype_named
from bevel.passes.runner import Options, lower
from bevel.progress import Task
from bevel.runtime import cache
from bevel.runtime.arguments import Packer
from bevel.runtime.gpu import has_gpu
from bevel.runtime.program import Launch, Source, Target, refuse_inline_ptx
from bevel.runtime.reports import describe_site
from bevel.targets.cuda import driver_api, emitter, variants
from bevel.targets.cuda.describe import describe
from bevel.targets.cuda.hopper.bulk_copies import FITS_MAPS
from bevel.targets.cuda.hopper.emulator import HopperBlock
from bevel.targets.cuda.host import host_check, host_maps
from bevel.targets.cuda.launching import Loaded
from bevel.targets.cuda.machine import gpu_named
from bevel.targets.cuda.pipeline import PIPELINE
from bevel.targets.cuda.shared_memory import TOO_MUCH_SHARED

_EMULATED_BLOCKS = 2  # of a persistent grid: one pair, so that each runs several programs


def _emit(kernel: Kernel, stage: str, options: Options) -> str:
    text = emitter.emit(kernel, options).text
    if stage == "source":
        return text
    return driver_api.compile_source(text, gpu_named(options.arch).arch, "PTX")[0].rstrip(b"\0").decode()


def _lowered(kernel: Kernel, options: Options) -> Kernel:
    """A producer's rings share their room with nothing, so a kernel may fit only without them."""
    try:
        return lower(kernel, PIPELINE, options)
    except BevelError as error:
        if error.name != TOO_MUCH_SHARED or not gpu_named(options.arch).has_wgmma:
            raise
    return lower(kernel, PIPELINE, dataclasses.replace(options, refuted=options.refuted | {FITS_MAPS}))


def _compile(kernel: Kernel, options: Options) -> cache.Entry:
    kernel = _lowered(kernel, options)
    module = emitter.emit(kernel, options)
    facts = {name: kernel.attrs.get(name) for name in ("shared", "flat_grid", "persistent", "paired")}
    facts |= {"threads": emitter.block_size(kernel), "has_maps": "producers" in kernel.attrs}
    facts |= {"entry": module.entry, "reports": list(map(describe_site, module.reports))}
    facts["host"] = to_text(
        dataclasses.replace(kernel, body=Region((), ()), attrs={"signature": kernel.attrs["signature"]})
    )
    try:
        with Task(f"making machine code for {kernel.name}"):
            return facts, driver_api.compile_source(module.text, options.arch)[0]
    except BevelError as error:
        if error.name != "internal" or not (ptx := [op for op in kernel.body.walk() if op.kind is ops.INLINE_PTX]):
            raise
        raise BevelError(
            "bad-inline-ptx", error.message, ptx[0].loc, "look at this kernel's inline PTX first"
        ) from None


def _outline(source: Source, names: Sequence[str], device: str) -> tuple[Packer, Any]:
    def find() -> cache.Entry:
        signature = [param.dtype.name for param in source.kernel.params]
        return {"signature": signature, "interest": variants.interest_in(source.kernel)}, b""

    facts, _ = cache.fetch(["cuda-outline", source.text], find)
    return Packer(list(map(dtype_named, facts["signature"])), names, device), variants.classifier(facts["interest"])


def specialise_for(source: Source, names: Sequence[str], options: Options, args: Sequence[Any]) -> Options:
    is_on_gpu = any(getattr(arg, "is_cuda", False) and not getattr(arg, "is_cpu", False) for arg in args)
    packer, classify = _outline(source, names, "any")
    arch = driver_api.arch_of(driver_api.current_place()[0]()) if is_on_gpu and has_gpu() else options.arch
    return dataclasses.replace(options, arch=arch, specialised=classify(packer.slots(packer.pack(1, 1, 1, args))))


def _prepare(source: Source, names: Sequence[str], options: Options) -> Launch:
    driver_api.driver()
    (packer, classify), (current_device, current_stream) = _outline(source, names, "cuda"), driver_api.current_place()
    pack, slots_of, loaded = packer.pack, packer.slots, dict[object, Loaded]()

    def launch(x: int, y: int, z: int, args: Sequence[Any]) -> str | None:
        block, device = pack(x, y, z, args), current_device()
        slots = slots_of(block)
        if (variant := loaded.get(key := (device, classify(slots)))) is None:
            chosen = dataclasses.replace(options, arch=gpu_named(driver_api.arch_of(device)).arch, specialised=key[1])
            name = ["cuda", source.text, chosen.describe(), driver_api.nvrtc_version()]
            variant = loaded[key] = Loaded(*cache.fetch(name, lambda: _compile(source.kernel, chosen)), device)
        if (failed := variant.check(slots)) is None:
            variant.launch(x, y, z, block, slots, current_stream(device))
        return failed

    return launch


def _prepare_emulated(source: Source, names: Sequence[str], options: Options) -> Launch:
    refuse_inline_ptx(source.kernel)
    (packer, classify), lowered = _outline(source, names, "cpu"), dict[object, Any]()

    def launch(x: int, y: int, z: int, args: Sequence[Any]) -> str | None:
        block = packer.pack(x, y, z, args)
        if (key := classify(slots := packer.slots(block))) not in lowered:
            kernel = _lowered(source.kernel, dataclasses.replace(options, specialised=key))
            lowered[key] = kernel, host_check(kernel)
        kernel, check = lowered[key]
        failed: str | None = check(slots)
        if failed is None:
            emulate(kernel, (x, y, z), block)
        return failed

    return launch


def emulate(kernel: Kernel, grid: tuple[int, int, int], block: bytes) -> None:
    memory, (pick, describe_maps) = np.frombuffer(block, np.uint8), host_maps(kernel)
    maps = describe_maps(pick(Packer(kernel.attrs["signature"], ()).slots(block)))
    if "persistent" in kernel.attrs:
        grid = _EMULATED_BLOCKS, 1, 1
    launch, device = interpreter.Launch([np.array(memory.ctypes.data)], grid), dataclasses.replace(kernel, host=None)
    interpreter.interpret(device, launch, make=functools.partial(HopperBlock, maps, []))


TARGET = Target("cuda", PIPELINE, _prepare, _emit, describe, specialise_for)
EMULATED = Target("cuda-sim", PIPELINE, _prepare_emulated, _emit, describe, specialise_for)
