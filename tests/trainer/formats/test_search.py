"""The search in a file's index, which takes a request for each read where the file lies in S3."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.formats import data_file
from trainer.formats.data_file import between


class Counted:
    def __init__(self, numbers):
        self.numbers = numbers
        self.reads = 0

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, part):
        self.reads += 1
        return self.numbers[part]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 900]), max_size=80), st.floats(0, 1), st.integers(0, 2000))
def test_it_finds_what_a_pass_over_all_numbers_finds(lengths, share, width):
    numbers = np.cumsum([0, *lengths])[:-1]
    low = int(share * sum(lengths))
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(data_file, "_SEARCH_BLOCK", 4)
        first, found = between(numbers, low, low + width, end=sum(lengths))
    assert found.tolist() == [number for number in numbers if low <= number < low + width]
    assert first == sum(number < low for number in numbers)


@pytest.mark.parametrize(("order", "mean_reads", "most_reads"), [("mixed", 1.3, 3), ("by length", 7, 12)])
def test_a_search_among_a_million_documents_takes_few_reads(order, mean_reads, most_reads):
    lengths = np.ceil(500 * np.random.default_rng(0).lognormal(sigma=1.2, size=10**6)).astype(np.int64)
    if order == "by length":
        lengths.sort()
    reads = []
    offsets = lengths.cumsum() - lengths
    for low in np.linspace(0, lengths.sum() - 8192, 200).astype(int).tolist():
        index = Counted(offsets)
        between(index, low, low + 8192, end=int(lengths.sum()))
        reads.append(index.reads)
    assert np.mean(reads) <= mean_reads and max(reads) <= most_reads
