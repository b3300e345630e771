import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from tests.support.examples import some_examples, write_examples
from tests.support.small import write_tokens
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.packing import pack
from trainer.data.source import Source
from trainer.errors import InputError


@hypothesis.settings(derandomize=True, deadline=None, database=None)
@hypothesis.given(strategies.lists(strategies.integers(1, 40), min_size=1, max_size=200))
def test_each_example_is_packed_once_and_no_more_packs_are_made_than_first_fit_decreasing_needs(lengths):
    members, sizes = pack(np.array(lengths), 40)
    assert sorted(members) == list(range(len(lengths)))
    assert all(np.take(lengths, each).sum() <= 40 for each in np.split(members, sizes.cumsum()[:-1]))
    rooms = []
    for length in sorted(lengths, reverse=True):
        rooms += [40] * (max(rooms, default=0) < length)
        rooms[next(at for at, room in enumerate(rooms) if room >= length)] -= length
    assert len(sizes) == len(rooms)


def test_lengths_like_dollys_waste_little_and_the_first_packs_stand_for_all():
    lengths = np.clip(np.random.default_rng(0).lognormal(4.8, 0.9, 15_011), 12, 2049).astype(int)
    _, sizes = pack(lengths, 2049)
    assert 1 - lengths.sum() / (2049 * len(sizes)) < 0.01 and sizes[:200].mean() == pytest.approx(sizes.mean(), rel=0.2)


@pytest.mark.parametrize(("choice", "kept"), [("cut", 2), ("skip", 1)])
def test_a_long_example_is_cut_or_left_out_and_counted(choice, kept):
    path = write_examples("examples", [([1] * 3, [2] * 9), ([3] * 9, [4] * 2), ([5] * 4, [6] * 5)])
    config = Config().updated({"data.path": [path], "data.seq_len": 8, "data.long_examples": choice})
    [samples] = Corpus(config, 67).training
    found = sorted((samples[at].tolist(), samples.counted(at).sum()) for at in range(len(samples)))
    assert found == [([1] * 3 + [2] * 6, 6), ([5] * 4 + [6] * 5, 5)][-kept:]
    assert (samples.packs.cut, samples.packs.left_out) == (kept - 1, 3 - kept)
    with pytest.raises(InputError, match="all too long for data.seq_len=2. The shortest has 9 tokens"):
        Corpus(config.updated({"data.seq_len": 2}), 67)


def test_a_mask_that_is_short_changes_or_covers_only_some_files_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    source = Source(write_examples("data/a", some_examples(9, 0)), "x")
    assert source.file_digests and not source.counted(0, 2).any()
    (mask := tmp_path / "data/a.mask").write_bytes(b"\1" * source.length)
    with pytest.raises(InputError, match=r"a\.mask has changed while it was in use"):
        source.counted(0, 2)
    write_tokens("data/b", range(9))
    with pytest.raises(InputError, match="holds both examples"):
        Source("data", "x")
    mask.write_bytes(b"\1")
    with pytest.raises(InputError, match="truncated"):
        Source("data/a", "x")
