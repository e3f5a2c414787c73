"""Runs the tests and examples of projects that are written for Ascend, unmodified, from checkouts that you name.

It exits with 1 if a failure has no entry in `explanations/`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import pypto
from run import HERE, Record, cause_of


def job(path: Path, *args: str, is_test: bool = True) -> Record:
    return {"case": path.stem, "path": str(path), "args": args, "is_test": is_test}


def triton_ascend_tests(root: Path) -> Iterator[Record]:
    return map(job, sorted(root.glob("third_party/ascend/unittest/pytest_ut/test_*.py")))


def triton_ascend_tutorials(root: Path) -> Iterator[Record]:
    for path in sorted(root.glob("third_party/ascend/tutorials/*.py")):
        text = path.read_text()
        yield job(path, is_test="__main__" not in text and "\ndef test_" in text)


def vllm_ascend(root: Path) -> Iterator[Record]:
    for path in sorted(root.glob("tests/e2e/**/triton/test_*.py")):
        yield job(path, f"--confcutdir={path.parents[2]}")  # the fixtures further up start whole models


def sgl_kernel_npu(root: Path) -> Iterator[Record]:
    """The other tests are of its Ascend C operators."""
    home = root / "python/sgl_kernel_npu/sgl_kernel_npu"
    modules = (path.relative_to(home.parent) for path in home.rglob("*.py") if "triton.jit" in path.read_text())
    names = [".".join(path.with_suffix("").parts) for path in modules]
    for path in sorted(root.glob("tests/python/sgl_kernel_npu/test_*.py")):
        text = path.read_text()
        if any(f"from {name} import" in text for name in names):
            yield job(path, is_test="__main__" not in text or "pytest" in text)


def pypto_examples(root: Path) -> Iterator[Record]:
    """They stand in its docs, so each is written to a file first."""
    for name, text in pypto.examples(root).items():
        yield job(Path("example.py"), is_test=False) | {"case": name, "text": text}


def tilelang_examples(root: Path) -> Iterator[Record]:
    """With the flags by which they check their results and skip their benchmarks."""
    for path in sorted(root.glob("examples/ascend/**/example_*.py")):
        flags = re.findall(r'add_argument\(\s*"--(?:no-)?(bench|benchmark|perf)"', path.read_text())
        yield job(path, *(f"--no-{flag}" for flag in flags), is_test=False)


# For each suite: the project, the target, and what gives its jobs.
SUITES = {
    "triton_ascend_tests": ("triton-ascend", "ascend-a2", triton_ascend_tests),
    "triton_ascend_tutorials": ("triton-ascend", "cpu", triton_ascend_tutorials),
    "vllm_ascend": ("vllm-ascend", "cpu", vllm_ascend),
    "sgl_kernel_npu": ("sgl-kernel-npu", "cpu", sgl_kernel_npu),
    "pypto_examples": ("pypto", "ascend-950", pypto_examples),
    "tilelang_examples": ("tilelang", "cpu", tilelang_examples),
}


def run_suite(project: str, jobs: list[Record], target: str, arguments: argparse.Namespace) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        plan, log, outputs = Path(folder, "plan"), Path(folder, "log"), arguments.outputs or Path(folder)
        outputs.mkdir(parents=True, exist_ok=True)
        settings = {"position": None if arguments.all_cases else arguments.case, "seconds": arguments.seconds}
        settings |= {"project": project, "root": str(getattr(arguments, project).resolve())}
        plan.write_text(json.dumps({"jobs": jobs, "log": str(log), "outputs": str(outputs.absolute()), **settings}))
        worker = [sys.executable, "-m", "bevel", "run", "--target", target, str(HERE / "ascend_worker.py"), str(plan)]
        subprocess.run(worker, stdout=sys.stderr, check=True)
        return [json.loads(line) for line in log.read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, metavar="SUITE", help=", ".join(SUITES))
    for project in dict.fromkeys(project for project, *_ in SUITES.values()):
        parser.add_argument(f"--{project}", dest=project, type=Path, metavar="CHECKOUT")
    parser.add_argument("--target", help="in place of each suite's own")
    parser.add_argument("--only", default="*", help="patterns for the names of files, with commas between")
    parser.add_argument("--case", type=int, default=0, help="which case of each test to run; -1 is the last")
    parser.add_argument("--all-cases", action="store_true")
    parser.add_argument("--seconds", type=int, default=600, help="the limit for each file")
    parser.add_argument("--outputs", type=Path, help="a folder for what each file prints")
    arguments, rows, troubles = parser.parse_args(), [], []
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    for suite in (suite for suite in arguments.suites if getattr(arguments, SUITES[suite][0])):
        project, target, jobs_in = SUITES[suite]
        found = list(jobs_in(getattr(arguments, project).resolve())) or sys.exit(f"that is no checkout of {project}")
        jobs = [job for job in found if any(fnmatch(job["case"], pattern) for pattern in arguments.only.split(","))]
        outcomes = run_suite(project, jobs, target := arguments.target or target, arguments) if jobs else []
        file, counts = HERE / "explanations" / f"{suite}.toml", Counter(outcome["status"] for outcome in outcomes)
        explanations = tomllib.loads(file.read_text()) if file.exists() else {}
        rows.append(
            f"| {suite} | {target} | {len(outcomes)} | {counts['right']} | {counts['empty']} | {counts['failed']} |"
        )
        troubles += [(suite, o, cause_of(o, target, explanations)) for o in outcomes if o["status"] == "failed"]

    print(
        "| suite | on | files | right | with no test to run | failed |\n|---|---|--:|--:|--:|--:|", *rows, "", sep="\n"
    )
    for suite, outcome, why in troubles:
        print(f"- {suite} {outcome['case']}: {outcome['detail']}\n  {why or 'NOT EXPLAINED'}")
    return int(any(why is None for *_, why in troubles))


if __name__ == "__main__":
    sys.exit(main())
