"""Property tests on generated kernels. `--kernels N` tries more of them."""

import functools
import random

import pytest
from ascend_harness import case_without_float64
from generator import Case, SlicedCase
from harness import assert_same_bits, compiled, expect_reference_result, interpreted, interpreted_after, passes
from shrinking import for_each

import bevel
from bevel.driver import launch
from bevel.ir.parser import parse
from bevel.ir.printer import to_text
from bevel.ir.verifier import verify
from bevel.passes.runner import Options, lower
from bevel.targets.cpu.emit import emitter
from bevel.targets.cpu.machine import cpu_named, runs_here
from bevel.targets.cpu.passes import sink_invariants
from bevel.targets.cpu.pipeline import PIPELINE
from bevel.targets.gpu.nvidia.driver.driver_api import compile_source
from bevel.tools.lowering import emit_stage

MASK_PASSES = passes(
    "simplify",
    "substitute_induction_variables",
    "split_loops",
    "split_masks",
    "fold_known_values",
    "structure_addresses",
    "load_select_store",
    "narrow_live_lanes",
)


def test_cpu_agrees_with_the_interpreter(seeds):
    @for_each(Case, seeds)
    def check(case):
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), "cpu")


def test_cuda_agrees_with_the_interpreter(seeds, cuda_target, monkeypatch):
    @for_each(Case, seeds[:: 2 if cuda_target == "cuda-sim" else 1])
    def check(case):
        try:
            expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), cuda_target)
        except AssertionError:  # on a GPU, any of two lanes that store to one address may win
            with bevel.checking(raises=False) as checker, monkeypatch.context() as patch:
                patch.setattr(launch, "watchers", launch.watchers[-1:])
                compiled(case.kernel, case.grid, case.arguments()[1])
            if cuda_target != "cuda" or "race" not in [finding.kind for finding in checker.findings]:
                raise


def test_ascend_agrees_with_the_interpreter(seeds, ascend_target):
    @for_each(case_without_float64, seeds[::4])
    def check(case):
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), ascend_target)


@pytest.mark.host_only
def test_slices_and_odd_extents_agree_with_the_interpreter(seeds, target):
    @for_each(functools.partial(case_without_float64, kind=SlicedCase), seeds[:: 5 if target == "cpu" else 20])
    def check(case):
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), target)


def test_cuda_source_compiles(seeds):
    @for_each(Case, seeds[::5])
    def check(case):
        arch = "sm_90a" if case.seed % 2 else "sm_80"
        assert compile_source(emit_stage(case.kernel, "cuda", "source", Options(arch=arch)), arch)[0]


def test_older_cpus_and_fewer_passes_agree_too(seeds, monkeypatch):
    archs = [arch for arch in ("x86-64-v3", "x86-64-v2") if runs_here(cpu_named(arch))] or ["native"]
    optional = [step.name for step in PIPELINE if step.is_optional]

    @for_each(Case, seeds[::2])
    def check(case):
        rng = random.Random(case.seed)
        arch, off = rng.choice(archs), rng.sample(optional, rng.choice([0, 1, 3]))
        monkeypatch.setenv("BEVEL_CPU", arch)
        monkeypatch.setenv("BEVEL_DISABLE_PASSES", ",".join(off))
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), f"{arch} without {off}")


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_the_ways_of_long_kernels_agree_too(seed, monkeypatch):
    monkeypatch.setattr(sink_invariants, "MANY_INVARIANTS", 0)
    monkeypatch.setattr(emitter, "LONGEST_BLOCK", 5)

    @for_each(Case, [seed])
    def check(case):
        expect_reference_result(case, lambda args: compiled(case.kernel, case.grid, args), "cpu")


def test_each_mask_pass_keeps_the_result(seeds):
    @for_each(Case, seeds)
    def check(case):
        want, args = case.arguments()
        interpreted(case.kernel, case.grid, args)
        for count, step in enumerate(MASK_PASSES, 1):
            got, args = case.arguments()
            interpreted_after(case.kernel, MASK_PASSES[:count], case.grid, args)
            for one, other in zip(got, want):
                assert_same_bits(one, other, step.name)


def test_each_later_stage_runs_on_the_interpreter(seeds):
    @for_each(Case, seeds)
    def check(case):
        steps = PIPELINE[: len(PIPELINE) - case.seed % 12]
        expect_reference_result(
            case, lambda args: interpreted_after(case.kernel, steps, case.grid, args), steps[-1].name
        )


@pytest.mark.parametrize("seed", range(12))
def test_every_stage_prints_and_parses_back(seed):
    records = []
    lower(Case(seed).kernel, PIPELINE, Options(), records.append)
    for text in {records[0].before_script, *(record.after_script for record in records)}:
        kernel = parse(text)
        verify(kernel)
        assert to_text(kernel) == text
