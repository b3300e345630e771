"""A pytest plugin that keeps skipped Trainium tests from passing unnoticed.

The output ends with their number. With REQUIRE_TRAINIUM_TESTS=1, any such skip fails the run.
"""

import os

import pytest

_skipped = {}


def pytest_runtest_logreport(report):
    if report.skipped and report.nodeid.startswith("tests/neuron/"):
        _skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")


def pytest_sessionfinish(session):
    if _skipped and os.environ.get("REQUIRE_TRAINIUM_TESTS") and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_unconfigure(config):
    if _skipped and not hasattr(config, "workerinput"):
        reasons = "; ".join(sorted(set(_skipped.values())))
        print(f"{len(_skipped)} Trainium tests did not run: {reasons}. See docs/development.md.")
