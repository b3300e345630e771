"""Which sources are read in place, as far as that can be told before the start."""

from tests.support.s3 import error
from trainer.config.schema import Config
from trainer.data.local_copies import PYDOC, Access, foreseen_access


def test_the_access_follows_the_source_and_is_unknown_while_s3_fails(s3):
    config = Config()
    tokens = f"{s3.url}/tokens"
    s3.put("tokens/a.bin", b"")
    assert foreseen_access(config, "tokens") is foreseen_access(config, tokens) is Access.IN_PLACE
    assert foreseen_access(config.updated({"data.fetch": "copy"}), tokens) is Access.THROUGH_THE_CACHE
    assert foreseen_access(config, PYDOC) is Access.BUILT_IN

    s3.answers = lambda request: error(400, "Planted")
    assert foreseen_access(config, tokens) is Access.UNKNOWN
