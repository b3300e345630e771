import collections
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.batches import TrainingBatches
from trainer.data.order import Mix, SampleOrder, shuffled
from trainer.data.samples import Sample

seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)


@seeded
@given(st.lists(st.integers(1, 300), min_size=1, max_size=5), st.integers(0, 2**63 - 1), st.integers(0, 10**9))
def test_every_epoch_holds_every_sample_once(sizes, seed, epoch):
    order, total = SampleOrder(sizes, [], seed), sum(sizes)
    drawn = sorted(order[position] for position in range(epoch * total, (epoch + 1) * total))
    assert drawn == [(source, index) for source, size in enumerate(sizes) for index in range(size)]


def test_epochs_and_seeds_are_shuffled_differently_and_well():
    size = 5000
    orders = [
        np.array([SampleOrder([size], [], seed)[epoch * size + index][1] for index in range(size)])
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    correlations = np.corrcoef([np.arange(size), *orders, np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(5)).max() < 4 / math.sqrt(size)


def test_a_huge_corpus_needs_no_index():
    assert len({shuffled(index, 10**15, "key") for index in range(1000)}) == 1000


@seeded
@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=9), st.integers(0, 10**12))
def test_a_mix_is_exact_over_any_window_and_numbers_its_draws(weights, start):
    mix = Mix(weights)
    counts = mix.counts(start)
    for position in range(start, start + 300):
        source, draw = mix.locate(position)
        assert draw == counts[source]
        counts[source] += 1
    for weight, count in zip(weights, counts, strict=True):
        assert abs(count - (start + 300) * weight / sum(weights)) <= math.log2(len(weights)) + 0.01


def test_extreme_weights_stay_inside_their_sources():
    order = SampleOrder([10, 10], [0.999, 0.001], seed=0)
    drawn = [order[position] for position in range(5000)]
    assert collections.Counter(source for source, _ in drawn) == {0: 4995, 1: 5}
    assert {index for _, index in drawn} == set(range(10))


@seeded
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(0, 999), st.sampled_from([0, 2]))
def test_the_ranks_share_out_consecutive_positions_on_any_layout(dp, micro, accumulation, position, read_ahead):
    size = dp * micro * accumulation

    def numbered(position):
        return Sample(np.array([position, 0]), loss_mask=None, starts=None)

    def batches_of(rank):
        return TrainingBatches(
            read=numbered,
            position=position,
            steps=5,
            global_batch_size=size,
            micro_batch_size=micro,
            dp_rank=rank,
            dp=dp,
            seq_len=1,
            masked=False,
            has_examples=False,
            pinned=False,
            read_ahead=read_ahead,
        )

    ranks = [batches_of(rank) for rank in range(dp)]
    seen = [token for step in zip(*ranks, strict=True) for batch in step for token in batch.tokens.flatten().tolist()]
    assert seen == list(range(position, position + 5 * size))
