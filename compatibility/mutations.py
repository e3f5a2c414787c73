"""Plants faults in Liger, fla and flag-gems, one at a time, and counts those that `bevel check` finds by default.

Each mutant runs a case of the compatibility suite in a fork, once checked and once plainly. It *changes a result* if
the case is then wrong either way, and it is *found* if there is a finding. Cases with findings of their own are left
out.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from typing import Any, NamedTuple
from unittest import mock

import mutants
import torch
from cases import CASES
from triton.compiler.errors import CompilationError
from triton.runtime import JITFunction

import bevel
from bevel.analysis.footprints import whole_footprint
from bevel.driver import launch
from bevel.tools.check import unwritten

# Those that take about a second, so that hundreds of mutants are affordable.
QUICK_CASES = {
    "liger_ops": """rms_norm-plain add_rms_norm-plain layer_norm-plain group_norm-plain poly_norm-plain softmax-plain
        sparsemax-plain geglu-plain rope-plain cross_entropy-plain kl_divergence-plain jensen_shannon-plain
        total_variation-plain embedding-plain selective_log_softmax-plain streams_into_layer-plain""",
    "fla_ops": "rotary cross_entropy linear_kl_divergence fused_recurrent_linear_attn fused_recurrent_delta_rule",
    "gems_ops": "argmax sum_dim index_select embedding triu rms_norm cat dot trace bincount cummax masked_select addr",
}
_ZEROS = {"zeros": "empty", "zeros_like": "empty_like"}


class Mutant(NamedTuple):
    kind: str
    operator: str
    case: str
    place: str  # a kernel, or the file and line of an allocation
    detail: str  # the new source, or the name of an argument


def in_a_fork(work: Callable[[], Any], seconds: int = 60) -> Any:
    """None if it crashes, or does not end."""
    ours, theirs = multiprocessing.Pipe()

    def run() -> None:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        theirs.send(work())

    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    theirs.close()
    try:
        with contextlib.suppress(EOFError):
            return ours.recv() if ours.poll(seconds) else None
    finally:
        child.kill()


def outcome(case: str) -> str:
    torch.manual_seed(0)
    try:
        CASES[case].run()
    except CompilationError:
        return "invalid"
    except Exception:
        return "wrong"
    return "right"


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}"


def roles(attempt: launch.Attempt) -> dict[str, str]:
    """For each kind of argument that a mutation may need, the name of one."""
    kernel, found = attempt.source.kernel, {"any": ""}
    footprint = whole_footprint(kernel)
    for name, param, x in zip(attempt.names, kernel.params, attempt.args):
        if isinstance(x, torch.Tensor) and x.numel():
            is_read, is_written = param in footprint.loads, param in footprint.stores
            is_told_strides = any(isinstance(y, int) and "stride" in n for n, y in zip(attempt.names, attempt.args))
            applies = {
                "input": is_read and not is_written,
                "matrix": is_read and not is_written and min((0, *x.shape)[-2:]) > 1 and not is_told_strides,
                "updated": is_read and is_written,
                "empty": is_written and unwritten.may_hold_poison(x),
            }
            found = {role: name for role, holds in applies.items() if holds} | found
    return found


@contextlib.contextmanager
def allocating(choose: Callable[[str, str], str]) -> Iterator[None]:
    """`choose` gets the line that calls for zeros, and the function's name. It gives the one to call."""
    real = {name: getattr(torch, name) for name in (*_ZEROS, *_ZEROS.values())}

    def allocate(name: str, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        return real[choose(f"{caller.f_globals['__name__']}:{caller.f_lineno}", name)](*args, **kwargs)

    with mock.patch.multiple(torch, **{name: functools.partial(allocate, name) for name in _ZEROS}):
        yield


def mutants_of(case: str) -> list[Mutant]:
    found = []

    def note_launch(attempt: launch.Attempt, proceed: launch.Proceed) -> str | None:
        kernel, named = attempt.source.origin.src.fn, roles(attempt)
        for kind, edits in mutants.IN_SOURCE.items():
            for edit in edits:
                found.extend(
                    Mutant(kind, edit.__name__, case, name_of(kernel), x) for x in mutants.edits(kernel.src, edit)
                )
        for change, (kind, role) in mutants.IN_LAUNCH.items():
            found.extend([Mutant(kind, change.__name__, case, name_of(kernel), named[role])] if role in named else [])
        return proceed()

    def note_zeros(place: str, name: str) -> str:
        found.append(Mutant("unwritten-memory", "empty_for_zeros", case, place, ""))
        return name

    with bevel.checking(raises=False) as checker, allocating(note_zeros):
        launch.watchers.append(note_launch)
        is_usable = outcome(case) == "right" and not checker.findings
    return [x for x in found if is_usable and x.place.startswith(("liger_kernel.", "fla.", "flag_gems."))]


def planted(mutant: Mutant, is_checked: bool) -> tuple[str, list[str]]:
    own = JITFunction.run
    change = getattr(mutants, mutant.operator, None)
    changed = change(own, mutant.detail) if change in mutants.IN_LAUNCH else own

    def run(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
        if name_of(kernel) != mutant.place:
            return own(kernel, *args, **kwargs)
        if changed is own and kernel.src != mutant.detail:
            kernel._unsafe_update_src(mutant.detail)
        return changed(kernel, *args, **kwargs)

    JITFunction.run = run
    with (
        bevel.checking(raises=False) if is_checked else contextlib.nullcontext() as checker,
        allocating(lambda place, name: _ZEROS[name] if place == mutant.place else name),
    ):
        return outcome(mutant.case), sorted({finding.kind for finding in checker.findings}) if checker else []


def judge(mutant: Mutant) -> tuple[bool, list[str]] | None:
    """Whether it changes a result, and the kinds found. None if Triton rejects it."""
    status, kinds = in_a_fork(functools.partial(planted, mutant, True)) or ("wrong", [])
    if status == "right" and mutant.kind != "bad-launch":  # a GPU gives no result at all for those
        status = (in_a_fork(functools.partial(planted, mutant, False)) or ["wrong"])[0]
    return None if status == "invalid" else (status == "wrong" or mutant.kind == "bad-launch", kinds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=10, help="the most mutants for each way to plant a fault")
    parser.add_argument("--sample", type=int, default=0, help="another number picks other mutants")
    parser.add_argument("--only", default="*", help="a pattern for the ways")
    arguments, cases, pools = parser.parse_args(), {}, collections.defaultdict(dict)
    for suite, names in QUICK_CASES.items():
        CASES.clear()
        importlib.import_module(f"suites.{suite}")
        cases |= {f"{suite} {name}": CASES[name] for name in names.split()}
    CASES.update(cases)
    for mutant in (x for case in cases for x in in_a_fork(functools.partial(mutants_of, case)) or ()):
        pools[mutant.operator].setdefault(mutant[3:], mutant)
    rows = collections.defaultdict(collections.Counter)
    for operator in (name for name in sorted(pools) if fnmatch(name, arguments.only)):
        pool = list(pools[operator].values())
        for mutant in random.Random(arguments.sample).sample(pool, min(len(pool), arguments.each)):
            if verdict := judge(mutant):
                changes, kinds = verdict
                counts = {"planted": 1, "changes": changes, "both": changes and bool(kinds), "found": bool(kinds)}
                for row in (mutant.kind, "in all"):
                    rows[row].update({name: int(count) for name, count in counts.items()})
                print(*mutant[1:4], "changes" if changes else "keeps", kinds, file=sys.stderr, flush=True)
    print("| kind | planted | change a result | found of those | found of the rest |\n|---|--:|--:|--:|--:|")
    for kind, row in sorted(rows.items(), key=lambda item: (item[0] == "in all", item[0])):
        print(f"| {kind} | {row['planted']} | {row['changes']} | {row['both']} | {row['found'] - row['both']} |")


if __name__ == "__main__":
    main()
