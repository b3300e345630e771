"""A receipt has the settings, and a digest of the code, from which graphs are traced."""

import pytest

from entrypoint.stacks import receipts
from tests.support.command import ROOT
from tests.support.families import write_family
from tests.support.in_process import job_for
from trainer.storage.folder import open_folder


@pytest.mark.parametrize("pattern", receipts._TRACED_CODE)
def test_each_pattern_of_the_traced_code_matches_a_file(pattern):
    """If its files had moved, a receipt would go on fitting after they changed. An __init__.py may be left behind."""
    names = {path.name for path in (ROOT / "trainer").glob(pattern)}
    assert names - {"__init__.py"}


@pytest.mark.parametrize("settings", ["lora.rank=4 model.init_from=base", "model.config=base"])
def test_a_stored_receipt_fits_the_job_that_wrote_it(settings):
    write_family("qwen2", vocab_size=258)
    job_settings = receipts.job_settings(job_for("tiny", *settings.split()))
    receipts.write_receipt(open_folder("cache"), receipts.Receipt(job_settings, []), node_rank=0)
    [stored] = receipts.read_receipts(open_folder("cache"))
    assert stored.differences(job_settings) == []
