"""Compare Bevel's machine code for sm_90 with stock Triton's, with no GPU: python sass.py [--save FOLDER] [LAYER...]

The layers are those of `field.py`, and LAYERS and SHRINK mean the same. No kernel runs. Each row counts what one warp
executes in an iteration of the kernel's main loop, or in the whole kernel if it has none: the main loop is the
innermost one with the most tensor instructions, or else with the most accesses to global memory.
"""

import argparse
import collections
import dataclasses
import importlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from timing import table

from bevel.driver import launch, tuning
from bevel.errors import OutOfRoom
from bevel.passes.runner import lower
from bevel.runtime.arguments import Packer
from bevel.targets.gpu.nvidia.driver.host import host_check
from bevel.targets.gpu.nvidia.emit import emitter
from bevel.targets.gpu.nvidia.pipeline import PIPELINE
from bevel.tools.run import take_over

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\S+)(.*);", re.MULTILINE)
_WIDTH = re.compile(r"\.(?:[US]?(8|16|64|128)|B?F(16|32)x(\d))\b")
COLUMNS = {
    "tensor": "HMMA|IMMA|DMMA|QMMA|[HQI]GMMA",
    "global": "LDG|STG|RED|REDG|ATOM|ATOMG",
    "asynchronous": "LDGSTS|UTMALDG|UTMASTG",
    "shared": "LDS|STS|LDSM|STSM",
    "shuffles": "SHFL",
    "barriers": "BAR",
    "local": "LDL|STL",
}


class Binary(NamedTuple):
    cubin: bytes
    source: str
    threads: int
    shared: int
    seconds: float


def _dump(cubin: bytes, what: str) -> str:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main_loop(sass: str) -> list[str]:
    """Its opcodes."""
    found = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(sass)]
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in found if opcode.startswith("BRA")]
    last_exit = max(at for at, opcode, _ in found if opcode.startswith("EXIT"))
    loops = [[opcode for at, opcode, _ in found if lo <= at <= hi] for lo, hi in jumps if lo < hi < last_exit]
    for column in ("tensor", "asynchronous", "global"):
        counts = [sum(_count(loop, column).values()) for loop in loops]
        if any(counts):
            densest = max(count / len(loop) for count, loop in zip(counts, loops))
            return max((x for count, x in zip(counts, loops) if count / len(x) > densest / 2), key=len)
    return [opcode for at, opcode, _ in found if at <= last_exit]


def _count(opcodes: list[str], column: str) -> collections.Counter[str]:
    """By name, and for an access to global memory by its bytes too."""
    counts = collections.Counter[str]()
    for opcode in opcodes:
        if re.fullmatch(COLUMNS[column], name := opcode.partition(".")[0]):
            width = _WIDTH.search(opcode)
            size = int(width[1] or int(width[2]) * int(width[3])) // 8 if width else 4
            is_sized = column in ("global", "asynchronous") and not name.startswith("U")
            counts[name + f"/{size}" * is_sized] += 1
    return counts


def cells(binary: Binary) -> list[str]:
    loop, usage = main_loop(_dump(binary.cubin, "-sass")), _dump(binary.cubin, "-res-usage")
    counts = {column: _count(loop, column) for column in COLUMNS}
    named = [", ".join(f"{count} {name}" for name, count in counts.pop(x).items()) for x in list(COLUMNS)[:3]]
    numbers = [binary.threads, *re.search(r"REG:(\d+) STACK:(\d+)", usage).groups(), binary.shared // 1024, len(loop)]
    return [*map(str, numbers), *named, *(str(x.total()) for x in counts.values()), f"{binary.seconds:.1f}"]


def by_triton(launcher: Any) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    options = {name: getattr(launcher.metadata, name) for name in ("num_warps", "num_stages", "maxnreg")}
    with mock.patch("bevel.frontends.triton.device.stands_in", False):  # or this card's kernels would go to Bevel
        start, kernel = time.perf_counter(), triton.compile(launcher.src, GPUTarget("cuda", 90, 32), options)
    facts = 32 * kernel.metadata.num_warps, kernel.metadata.shared, time.perf_counter() - start
    return Binary(kernel.asm["cubin"], kernel.asm["ttgir"], *facts)


def by_bevel(attempt: launch.Attempt) -> tuple[Binary, launch.Attempt]:
    """The variant whose assumptions this launch meets."""
    start, kernel = time.perf_counter(), lower(attempt.source.kernel, PIPELINE, options := attempt.options)
    packer = Packer(kernel.attrs["signature"], attempt.names, "any")
    if failed := host_check(kernel)(packer.slots(packer.pack(*attempt.grid, attempt.args))):
        return by_bevel(attempt._replace(options=dataclasses.replace(options, refuted=options.refuted | {failed})))
    cubin, source = emitter.build(kernel, options).cubin, emitter.emit(kernel, options).text
    facts = emitter.block_size(kernel), kernel.attrs["shared"], time.perf_counter() - start
    return Binary(cubin, source, *facts), attempt


def launches(make_layer: Any) -> Iterator[tuple[Any, launch.Attempt]]:
    """One for each distinct kernel, with Triton's launcher."""
    from bevel.frontends.triton.launcher import TritonLauncher

    found, current, call = {}, [], TritonLauncher.__call__

    def watch(attempt: launch.Attempt, proceed: launch.Proceed) -> None:
        found.setdefault(attempt.source.text, (current[-1], attempt))

    with (
        mock.patch.object(TritonLauncher, "__call__", lambda self, *args: (current.append(self), call(self, *args))[1]),
        mock.patch.object(launch, "watchers", [watch]),
    ):
        make_layer()()
    yield from found.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*")
    parser.add_argument("--save", type=Path, help="write each kernel's source and machine code there")
    parser.add_argument("--all-configs", action="store_true", help="not only an autotuner's first")
    args = parser.parse_args()
    tuning.policy = "all" if args.all_configs else "first"
    os.environ.update(BEVEL_TARGET="cuda-sim", BEVEL_GPU="sm_90", SHRINK=os.environ.get("SHRINK", "4"))
    take_over()
    layers = importlib.import_module(os.environ.get("LAYERS", "layers")).LAYERS
    header = ["kernel", "by", "threads", "registers", "stack", "KiB", "instructions", *COLUMNS, "compile, s"]
    for layer in args.layers or layers:
        rows = []
        for number, (launcher, attempt) in enumerate(launches(layers[layer])):
            try:
                both = {"Triton": by_triton(launcher), "Bevel": by_bevel(attempt)[0]}
            except OutOfRoom:
                continue
            for compiler, binary in both.items():
                rows.append([launcher.metadata.name[:40] * (compiler == "Triton"), compiler, *cells(binary)])
                if args.save:
                    stem = args.save / f"{layer}.{number}.{compiler}"
                    Path(f"{stem}.txt").write_text(binary.source)
                    Path(f"{stem}.sass").write_text(_dump(binary.cubin, "-sass"))
        table(layer, header, rows)


if __name__ == "__main__":
    main()
