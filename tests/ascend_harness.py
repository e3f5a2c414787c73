"""Ways to look at what the Ascend pipeline makes of a launch, and to run it changed or as C++."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest
from generator import Case
from hypothesis import assume

from bevel.driver import launch
from bevel.ir.types import F64
from bevel.passes.runner import lower
from bevel.runtime.arguments import Packer, storage_of
from bevel.runtime.tensors import address_of
from bevel.targets.ascend.emit.emitter import emit
from bevel.targets.ascend.machine import CHIPS
from bevel.targets.ascend.ops import INSTRUCTION
from bevel.targets.ascend.pipeline import PIPELINES
from bevel.targets.ascend.simulator.programs import simulate, storages_of

MODEL = Path(__file__).parent / "ascend/model"
_LAUNCH = re.compile(r"device::(\w+)<<<blocks, 0, stream>>>(\(.*?\));\n", re.DOTALL)
_MIXED = re.compile(r"__mix__\(1, (\d)\) void (\w+)")
_latest = {}


def attempt_of(call):
    """The last launch that `call` makes, on the variant that runs. Unless the test has a target, it is an A2."""
    attempts = []

    def watch(attempt, proceed):
        attempts.append(attempt)
        return proceed()

    def lower_and_keep(kernel, steps, options):
        return _latest.setdefault((kernel, steps, options), lower(kernel, steps, options))

    _latest.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BEVEL_TARGET", os.environ.get("BEVEL_TARGET", "ascend-a2"))
        patch.setattr(launch, "watchers", [watch])
        patch.setattr("bevel.targets.ascend.target.lower", lower_and_keep)
        call()
    return attempts[-1]


def case_without_float64(seed, choices, kind=Case):
    case = kind(seed, choices)
    assume(case.dtype is not F64)
    return case


def lowered(attempt, without=None):
    steps = [step for step in PIPELINES[attempt.target] if step.name != without]
    return lower(attempt.source.kernel, steps, attempt.options)


def as_launched(attempt):
    """As `lowered`, but with no second compile if the last `attempt_of` had to do one."""
    return _latest.get((attempt.source.kernel, PIPELINES[attempt.target], attempt.options)) or lowered(attempt)


def simulated(kernel, attempt, unit=None):
    packer = Packer(kernel.attrs["signature"], attempt.names)
    block = packer.pack(*attempt.grid, attempt.args)
    return simulate(kernel, attempt.grid, block, storages_of(kernel, packer.slots(block)), unit)


def instructions(kernel, *names):
    return [op for op in kernel.body.walk() if op.kind is INSTRUCTION and op.attrs["name"] in names]


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("storage", ctypes.c_void_p), ("storage_bytes", ctypes.c_uint64))


def for_model(source):
    """Only each `<<<...>>>` is replaced."""
    vectors = {name: count for count, name in _MIXED.findall(source)}
    return _LAUNCH.sub(
        lambda x: f"model::launch(blocks, {vectors.get(x[1], 0)}, [&] {{ device::{x[1]}{x[2]}; }});\n", source
    )


class Model:
    """Builds Ascend C with g++, against the model of the API."""

    def __init__(self, folder, target):
        self.folder, self.built = folder, 0
        self.command = ["g++", "-std=c++17", "-pthread", "-fPIC", "-ffp-contract=off", "-Wall", "-Werror"]
        self.command += ["-Wno-unused", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
        self.command += [f"-D__NPU_ARCH__={CHIPS[target].flag.removeprefix('dav-')}"]
        (folder / "api.h").write_text('#include "kernel_operator.h"\n')
        self.compile(folder / "api.h")

    def compile(self, *args):
        done = subprocess.run([*self.command, "-I", MODEL, *args], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]

    def run_program(self, *sources, args=()):
        """Builds C++ and Ascend C files into one program."""
        self.built += 1
        paths = [self.folder / f"program{self.built}_{k}.cpp" for k in range(len(sources))]
        for path, source in zip(paths, sources):
            path.write_text(f'#line 1 "{source}"\n' + for_model(source.read_text()))
        self.program = self.folder / f"program{self.built}"
        self.compile("-include", self.folder / "api.h", "-I", sources[0].parent, *paths, "-o", self.program)
        return self.run_again(*args)

    def run_again(self, *args):
        return subprocess.run([self.program, *args], capture_output=True, text=True, check=False, timeout=120)

    def run(self, attempt, proceed):
        """A watcher of launches."""
        kernel, self.built = lowered(attempt), self.built + 1
        source = emit(kernel, "source", attempt.options)
        path, library = self.folder / f"kernel{self.built}.cpp", self.folder / f"kernel{self.built}.so"
        path.write_text(for_model(source))
        self.compile("-include", self.folder / "api.h", "-shared", path, "-o", library)
        loaded = ctypes.CDLL(os.fspath(library))
        function = loaded[re.search(r"const char\* (launch_\w+)", source)[1]]
        function.restype = ctypes.c_char_p
        args = map(_argument, attempt.names, kernel.attrs["signature"], attempt.args)
        problem = function(None, *attempt.grid, *args)
        loaded.bevel_release_workspaces()  # so that the next launch finds poison there
        if problem:
            start, _, assumption = problem.decode().rpartition(" ")
            assert start == "this launch breaks the assumption", problem
            return assumption
        return None


def _argument(name, dtype, value):
    if dtype.is_pointer:
        start, end = storage_of(name, value)
        return Tensor(address_of(value), start, end - start)
    return ctypes.c_double(value) if dtype.is_float else ctypes.c_int64(value)
