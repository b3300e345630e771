"""A receipt has a digest of the code from which graphs are traced."""

import pytest

from entrypoint.stacks import receipts
from tests.support.command import ROOT


@pytest.mark.parametrize("pattern", receipts._TRACED_CODE)
def test_each_pattern_of_the_traced_code_matches_a_file(pattern):
    """If its files had moved, a receipt would go on fitting after they changed. An __init__.py may be left behind."""
    names = {path.name for path in (ROOT / "trainer").glob(pattern)}
    assert names - {"__init__.py"}
