"""`pytest --bevel-check` fails each test that launches a faulty kernel. Without the option it does nothing."""

from __future__ import annotations

import base64
import os
import pickle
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
    group.addoption(
        "--bevel-all-configs", action="store_true", default=True, help="try every autotune config (default)"
    )
    group.addoption("--bevel-no-all-configs", action="store_false", dest="bevel_all_configs", help="try only the first")
    group.addoption("--bevel-gpu", help="the cards that stock Triton must accept each launch for, or none")
    group.addoption("--bevel-bounds", choices=("view", "storage"), default="view", help="what an access must stay in")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.bevel_check:  # before any conftest imports Triton or PyTorch
        from bevel.tools.run import take_over

        os.environ["BEVEL_TARGET"] = "cpu"
        take_over()


def pytest_configure(config: pytest.Config) -> None:
    if config.option.bevel_check:
        config.pluginmanager.register(_Checks(), "bevel-checks")


class _Checks:
    def __init__(self) -> None:
        from bevel.tools.check.findings import Tally

        self.whole, self.latest = Tally(), Tally()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        from bevel.tools.check.checker import checking

        option = item.config.option
        settings = {"bounds": option.bevel_bounds, "all_configs": option.bevel_all_configs, "gpu": option.bevel_gpu}
        with checking(raises=False, **settings) as checker:
            try:
                result = yield
            except BaseException:
                if checker.findings:
                    item.add_report_section("call", "bevel check", str(checker))
                raise
            finally:
                self.latest = checker.tally
        try:
            for finding in [] if checker.errors else checker.findings:
                warnings.warn_explicit(str(finding), UserWarning, finding.location.file, finding.location.line)
            is_failed = bool(checker.errors)
        except UserWarning:  # under `-W error`
            is_failed = True
        if is_failed:
            pytest.fail(str(checker), pytrace=False)
        return result

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """pytest-xdist carries a report's attributes from its workers."""
        report = yield
        report.bevel_tally, self.latest = base64.b64encode(pickle.dumps(self.latest)).decode(), type(self.latest)()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if tally := getattr(report, "bevel_tally", None):
            self.whole.add(pickle.loads(base64.b64decode(tally)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_exempt = session.config.option.collectonly or hasattr(session.config, "workerinput")
        if not (self.whole.launches or session.exitstatus or is_exempt):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from bevel.tools.check.checker import nothing_checked

        for line in self.whole.summary() if self.whole.launches else str(nothing_checked()).splitlines():
            terminalreporter.write_line(line)
