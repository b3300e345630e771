"""Outputs of manifest version 3, as `prepare` has written them to S3, stay readable."""

from tests.support.command import ROOT
from trainer.formats.megatron import TokenFile
from trainer.formats.token_manifest import TokenManifest
from trainer.storage.folder import open_folder

BEGIN, END = 256, 257


def open_parts(name):
    folder = open_folder(ROOT / "tests/fixtures/token-parts" / name)
    tokens_by_prefix = TokenManifest.read(folder).tokens_by_prefix
    files = [TokenFile(folder, prefix) for prefix in sorted(tokens_by_prefix)]
    assert len(files) > 1 and [file.length for file in files] == list(tokens_by_prefix.values())
    return files


def test_the_parts_of_a_text_hold_its_documents_in_order():
    found = [
        file.read(start, start + length).tolist()
        for file in open_parts("text")
        for start, length in zip(*file.examples(), strict=True)
    ]
    assert found == [[BEGIN, *f"Document {number}.".encode(), END] for number in range(10)]


def test_the_parts_of_examples_have_masks_that_count_the_answers():
    learnt = []
    for file in open_parts("examples"):
        learnt += file.read(0, file.length)[file.counted(0, file.length)].tolist()
    assert learnt == [*b"0", END, *b"2", END, *b"4", END]
