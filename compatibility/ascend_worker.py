"""Runs other projects' tests and examples under `bevel run`, each in a fork that has PyTorch and Triton loaded already.

Its one argument is a JSON file of jobs and settings. It adds a line for each job to the log that they name.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
import types
from collections import defaultdict
from pathlib import Path

import pytest
import torch  # noqa: F401
import triton.language  # noqa: F401

from bevel.driver import settings, targets


class OneCaseOfEach:
    """A pytest plug-in. It keeps the case at one position among those of each test, and notes how they end."""

    def __init__(self, position: int | None) -> None:
        self.position, self.passed, self.failures = position, 0, []

    def pytest_collection_modifyitems(self, items: list) -> None:
        cases = defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        if self.position is not None:
            items[:] = [each[self.position % len(each)] for each in cases.values()]

    def pytest_runtest_logreport(self, report) -> None:
        self.passed += report.when == "call" and report.passed

    def pytest_exception_interact(self, call) -> None:
        self.failures.append(summary(call.excinfo.value))


def summary(error: BaseException) -> str:
    while error.__cause__ and type(error).__name__ in ("CollectError", "CompilationError"):
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def set_up_triton_ascend(root: Path, folder: Path) -> None:
    """A tutorial imports a module of the tests."""
    sys.path.append(str(root / "third_party/ascend/unittest/pytest_ut"))


def set_up_vllm_ascend(root: Path, folder: Path) -> None:
    """What its `setup.py` would do, short of building its C++."""
    (folder / "_build_info.py").write_text("__device_type__ = 'A2'\n")
    sys.path.insert(0, str(root))
    importlib.import_module("torch_npu")
    importlib.import_module("vllm_ascend").__path__.append(str(folder))
    platform = importlib.import_module("vllm_ascend.platform").NPUPlatform
    importlib.import_module("vllm.platforms").current_platform.__class__ = platform
    importlib.import_module("vllm_ascend.ops")


def set_up_sgl_kernel_npu(root: Path, folder: Path) -> None:
    """Its `__init__.py` imports `torch_npu`, and then loads its C++."""
    importlib.import_module("torch_npu")
    package = sys.modules["sgl_kernel_npu"] = types.ModuleType("sgl_kernel_npu")
    package.__path__ = [str(root / "python/sgl_kernel_npu/sgl_kernel_npu")]


SET_UP = {
    "triton-ascend": set_up_triton_ascend,
    "vllm-ascend": set_up_vllm_ascend,
    "sgl-kernel-npu": set_up_sgl_kernel_npu,
}


def run(job: dict, position: int | None) -> tuple[str, str]:
    if "text" in job:
        Path(job["path"]).write_text(job["text"])
    sys.path.insert(0, os.path.dirname(os.path.abspath(job["path"])))
    if job["is_test"]:
        plugin = OneCaseOfEach(position)
        code = pytest.main(
            [job["path"], "-q", "--tb=short", "-o", "addopts=", "-o", "cache_dir=" + os.getcwd(), *job["args"]],
            [plugin],
        )
        if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            return "failed", (plugin.failures or [f"pytest exits with {code}"])[0]
        return "right" if plugin.passed else "empty", ""
    sys.argv = [job["path"], *job["args"]]
    try:
        runpy.run_path(job["path"], run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            return "failed", summary(error)
    return "right", ""


def run_apart(job: dict, plan: dict) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        verdict, start = Path(folder, "verdict"), time.monotonic()
        if not (child := os.fork()):
            with (
                contextlib.suppress(BaseException),
                Path(plan["outputs"], job["case"].replace("/", "-")).open("w") as output,
            ):
                os.chdir(folder)
                os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
                signal.alarm(plan["seconds"])
                verdict.write_text(json.dumps(run(job, plan["position"])))
                sys.stdout.flush()
            os._exit(0)
        _, code, usage = os.wait4(child, 0)
        ending = "too slow" if code == signal.SIGALRM else f"crashed with the status {code}"
        status, detail = json.loads(verdict.read_text()) if verdict.exists() else ("failed", ending)
    seconds = {"seconds": time.monotonic() - start, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return {"case": job["case"], "status": status, "detail": detail, **seconds}


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    targets.target_named(settings.current().target)
    if set_up := SET_UP.get(plan["project"]):
        set_up(Path(plan["root"]), Path(sys.argv[1]).parent)
    for job in plan["jobs"]:
        outcome = run_apart(job, plan)
        print(outcome["case"], outcome["status"], f"{outcome['cpu_seconds']:.1f} s", outcome["detail"], flush=True)
        with open(plan["log"], "a") as log:
            print(json.dumps(outcome), file=log)
