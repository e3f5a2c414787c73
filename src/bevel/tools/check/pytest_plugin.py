"""`pytest --bevel-check` fails each test that launches a faulty kernel. Without the option it does nothing."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Generator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import pytest


class _AsInstalled:
    """pytest would rewrite the asserts of a plug-in's whole package, which means compiling all of Bevel once more."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("bevel.") else None


sys.meta_path.insert(0, _AsInstalled)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("bevel")
    group.addoption("--bevel-check", action="store_true", help="check each kernel launch, as `bevel check` does")
    group.addoption("--bevel-all-configs", action="store_true", help="check every config of an autotuned kernel")
    group.addoption("--bevel-bounds", choices=("view", "storage"), default="view", help="what an access must stay in")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.bevel_check:  # before any conftest imports Triton or PyTorch
        from bevel.tools.run import take_over

        os.environ["BEVEL_TARGET"] = "cpu"
        take_over()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    options = item.config.option
    if not options.bevel_check:
        return (yield)
    from bevel.tools.check.checker import checking

    with checking(raises=False, bounds=options.bevel_bounds, all_configs=options.bevel_all_configs) as checker:
        try:
            result = yield
        except BaseException:
            if checker.findings:
                item.add_report_section("call", "bevel check", str(checker))
            raise
    if checker.errors:
        pytest.fail(str(checker), pytrace=False)
    for finding in checker.findings:
        warnings.warn_explicit(str(finding), UserWarning, finding.location.file, finding.location.line)
    return result


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
