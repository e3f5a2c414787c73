"""Runs published Triton libraries, unmodified, under `bevel run` and `bevel check`, and compares them with PyTorch.

It exits with 1 if a result is wrong, or if a failure or a finding has no entry in `explanations/`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SUITES = ("liger_ops", "fla_ops", "gems_ops", "training", "inductor")
Record = dict[str, Any]


def environment_of(suite: str) -> dict[str, str]:
    folders = [HERE.parent / ".libraries"]
    if suite == "gems_ops":  # it generates block pointers, which Triton 3.9 removed
        folders.append(HERE.parent / ".triton-oldest")
    path = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "GEMS_VENDOR": "nvidia"}


def run_suite(suite: str, command: list[str], choice: list[str]) -> tuple[list[Record], list[Record]]:
    """The outcome of each case, and the findings. After a crash, a new process goes on with the next case."""
    outcomes: dict[str, Record] = {}
    findings: list[Record] = []
    with tempfile.TemporaryDirectory() as folder:
        log, report = Path(folder, "log"), Path(folder, "report.json")
        options = ["--report", str(report)] if command == ["check"] else []
        worker = [sys.executable, "-m", "bevel", *command, *options, str(HERE / "worker.py"), suite, str(log), *choice]
        while True:
            known = len(outcomes)
            subprocess.run(worker, env=environment_of(suite), stdout=sys.stderr, check=False)
            if not log.exists():
                sys.exit(f"the suite {suite} could not be loaded; `make compatibility` installs what it needs")
            outcomes = {record["case"]: record for record in map(json.loads, log.read_text().splitlines())}
            if report.exists():
                findings += json.loads(report.read_text())["findings"]
                report.unlink()
            if len(outcomes) == known or list(outcomes.values())[-1]["status"] != "crashed":
                return list(outcomes.values()), findings


def cause_of(outcome: Record, target: str, explanations: Record) -> str | None:
    for entry in explanations.get("failure", ()):
        is_meant = fnmatch(outcome["case"], entry["case"]) and fnmatch(target, entry.get("target", "*"))
        if is_meant and entry["error"] in outcome["detail"]:
            return entry["cause"]
    return None


def verdict_on(finding: Record, explanations: Record) -> str | None:
    for entry in explanations.get("finding", ()):
        if finding["kind"] == entry["kind"] and finding["line"] in entry["lines"]:  # noqa: SIM102
            if fnmatch(finding["file"], f"*/{entry['file']}"):
                return entry["fault"]
    return None


def judge(suite: str, target: str, choice: list[str]) -> tuple[str, list[tuple[str, str | None]]]:
    """A row of the table, and each thing that went wrong with its explanation. `check` stands for a target here."""
    outcomes, findings = run_suite(suite, ["check"] if target == "check" else ["run", "--target", target], choice)
    file = HERE / "explanations" / f"{suite}.toml"
    explanations = tomllib.loads(file.read_text()) if file.exists() else {}
    counts = Counter(outcome["status"] for outcome in outcomes)
    kernels = {kernel for outcome in outcomes for kernel in outcome.get("kernels", ())}
    cells = [suite, target, len(outcomes), counts["right"], counts["wrong"], len(kernels)]
    cells.append(len(findings) if target == "check" else "-")
    troubles = [
        (f"{suite} {o['case']} on {target}: {o['status']}: {o['detail']}", cause_of(o, target, explanations))
        for o in outcomes
        if o["status"] != "right"
    ]
    troubles += [(f"{f['kind']} at {f['file']}:{f['line']}", verdict_on(f, explanations)) for f in findings]
    return "| " + " | ".join(map(str, cells)) + " |", troubles


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--targets", default="cpu,check", help="with commas between; `check` runs `bevel check`")
    parser.add_argument("--only", default="*", help="patterns for the names of cases, with commas between")
    parser.add_argument("--sample", action="store_true", help="only the cases that suit an emulator or a simulator")
    arguments = parser.parse_args()
    choice = ["--only", arguments.only, *["--sample"] * arguments.sample]
    results = [judge(suite, target, choice) for suite in arguments.suites for target in arguments.targets.split(",")]

    print("| suite | on | cases | right | wrong | kernels | findings |\n|---|---|--:|--:|--:|--:|--:|")
    print(*(row for row, _ in results), sep="\n", end="\n\n")
    troubles = [trouble for _, troubles in results for trouble in troubles]
    for what, why in troubles:
        print(f"- {what.splitlines()[0]}\n  {why or 'NOT EXPLAINED'}")
    return int(any(why is None for _, why in troubles))


if __name__ == "__main__":
    sys.exit(main())
