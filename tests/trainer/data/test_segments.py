"""Whatever the stages, branches and rollbacks, a source goes on where it was."""

import collections
import json
from dataclasses import asdict

from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data.order import SampleOrder
from trainer.data.segments import Segment, Stream, extended, segment_of, until

SIZES = {"web": 50, "code": 17, "books": 5, "maths": 1}
MIXES = st.lists(st.tuples(st.sampled_from(list(SIZES)), st.integers(1, 9)), min_size=1, unique_by=lambda pair: pair[0])


def fresh(after_step, steps, batch_size, mix, weighted=True, seq_len=8):
    streams = tuple(Stream(name, name, SIZES[name], f"0/{index}") for index, (name, _) in enumerate(mix))
    weights = tuple(weight for _, weight in mix) if weighted else ()
    return Segment(after_step, after_step + steps, 0, batch_size, seq_len, 0, weights, streams)


def samples_of(history, step):
    segment = segment_of(history, step)
    places = (segment.order[at] for at in range(segment.position_after(step - 1), segment.position_after(step)))
    return [(segment.streams[stream].fingerprint, index) for stream, index in places]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.tuples(MIXES, st.booleans(), st.integers(1, 6), st.integers(1, 9), st.integers(0, 9), st.integers(0, 3))
    )
)
def test_no_sample_comes_twice_within_an_epoch_and_none_is_left_out(changes):
    history, step, read = [], 0, collections.defaultdict(list)
    for mix, weighted, batch_size, steps, never_run, rolled_back in changes:
        history = extended(history, fresh(step, steps + never_run, batch_size, mix, weighted))
        for name, index in (
            sample for each in range(step + 1, step + steps + 1) for sample in samples_of(history, each)
        ):
            read[name].append(index)
        # A checkpoint is saved there, and a resume or a branch goes on from it.
        stored = json.dumps([asdict(segment) for segment in until(history, step + steps)])
        history, step = list(map(Segment.from_json, json.loads(stored))), max(0, step + steps - rolled_back)
    for name, indices in read.items():
        for epoch in (indices[start : start + SIZES[name]] for start in range(0, len(indices), SIZES[name])):
            assert len(set(epoch)) == len(epoch)


def test_a_new_batch_size_alone_keeps_the_order_of_format_1():
    mix, order = [("web", 3), ("code", 1)], SampleOrder([50, 17], [3, 1], 0)
    history = extended(extended([], fresh(0, 3, 5, mix)), fresh(3, 9, 7, mix))
    expected = [(mix[source][0], index) for source, index in map(order.__getitem__, range(78))]
    assert [sample for step in range(1, 13) for sample in samples_of(history, step)] == expected
    assert [(stream.shuffle, stream.drawn) for stream in history[-1].streams] == [("0/0", 0), ("0/1", 0)]


def test_a_new_length_starts_a_shuffle_and_an_earlier_length_goes_on():
    mix, history = [("web", 1)], []
    for after_step, seq_len in enumerate((8, 16, 8)):
        history = extended(history, fresh(after_step, 1, 5, mix, seq_len=seq_len))
    assert [segment.drawn_by(segment.after_step) for segment in history] == [[0], [0], [5]]
