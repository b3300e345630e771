"""A pytest plugin that marks tests by their fixtures and folders. scripts/test selects by those marks."""

import pytest

_HEAVY_FIXTURES = {"train", "unbroken", "start", "forked", "s3"}
# The code that these test calls torch, Lightning, OmegaConf, tokenizers or pyarrow, which are older in AWS's image.
_VERSION_SENSITIVE = (
    "tests/trainer/backends/",
    "tests/trainer/checkpoint/",
    "tests/trainer/config/",
    "tests/trainer/formats/",
    "tests/trainer/loop/test_training.py",
    "tests/trainer/model/",
    "tests/trainer/prepare/",
    "tests/trainer/tokens/",
    "tests/trainer/tools/",
    "tests/trainer/tracking/",
)


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if _HEAVY_FIXTURES.intersection(item.fixturenames):
            item.add_marker("heavy")
        if item.nodeid.startswith(_VERSION_SENSITIVE):
            item.add_marker("versions")
