import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT, Started


@pytest.mark.parametrize(("required", "status"), [("", 0), ("1", 1)])
def test_skipped_trainium_tests_are_counted_in_the_last_line_and_can_fail_the_run(required, status):
    Path("tests/neuron").mkdir(parents=True)
    Path("tests/neuron/test_two.py").write_text("""
import pytest

@pytest.mark.skipif(True, reason="NxD is absent")
@pytest.mark.parametrize("case", [1, 2])
def test_skipped(case): ...
""")
    arguments = ["-P", "-m", "pytest", "--rootdir=.", "-p", "tests.support.trainium_skips", "tests/neuron"]
    environment = {"PYTHONPATH": str(ROOT), "REQUIRE_TRAINIUM_TESTS": required, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = Started(arguments, environment, program=[sys.executable]).expect(status)
    assert output.splitlines()[-1].startswith("2 Trainium tests did not run: NxD is absent.")
