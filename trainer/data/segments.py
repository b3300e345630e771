"""Which samples each step has read, or will read: a run's history, as segments of steps with one mix and batch size.

A source goes on where an earlier segment has left it, through phases, branches and rollbacks. The history is in the
order of time. So after a rollback, a later segment holds the same steps as an earlier one, and is the one that counts.
"""

import collections
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from trainer.data.order import Mix, Reshuffle, SampleOrder


@dataclass(frozen=True)
class Stream:
    """One source's samples of one length, shuffled anew in each epoch."""

    fingerprint: str
    path: str
    samples: int
    shuffle: str  # With the epoch's number, the key of its permutation.
    drawn: int = 0  # Samples that were taken from it before position 0 of the segment's mix.
    cut: int | None = None  # The token at which the source's held-out part begins. Format versions 1 and 2 have none.
    reshuffles: tuple[Reshuffle, ...] = ()  # One for each change of `run.seed`.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Stream":
        reshuffles = tuple((first_draw, key) for first_draw, key in content.get("reshuffles", ()))
        return replace(cls(**content), reshuffles=reshuffles)

    def going_on_as(self, fresh: "Stream") -> "Stream":
        """Returns this stream under today's path. A new seed shuffles only the samples that it has yet to give."""
        stream = replace(self, path=fresh.path, cut=fresh.cut)
        last_key = self.reshuffles[-1][1] if self.reshuffles else self.shuffle
        if _seed_in(last_key) == _seed_in(fresh.shuffle):
            return stream
        return replace(stream, reshuffles=(*self.reshuffles, (self.drawn, fresh.shuffle)))


def shuffle_key(seed: int, place: int) -> str:
    """Returns the key that shuffles a new stream, from its place in `data.path`."""
    return f"{seed}/{place}"


def _seed_in(key: str) -> str:
    return key.partition("/")[0]


class StreamKey(NamedTuple):
    """What recognises a stream in another segment."""

    fingerprint: str
    listing: int  # A source that is listed twice is two streams.
    samples: int
    seq_len: int


@dataclass(frozen=True)
class Segment:
    """Steps in a row that read one mix of streams, with one batch size."""

    after_step: int
    last_step: int
    position: int  # Of its first sample, in its mix.
    batch_size: int
    seq_len: int
    seed: int
    weights: tuple[float, ...]
    streams: tuple[Stream, ...]
    skipped: bool = False  # A rollback has passed over this data, and no step has read it.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Segment":
        streams = tuple(Stream.from_json(stream) for stream in content["streams"])
        return replace(cls(**content), weights=tuple(content["weights"]), streams=streams)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(
            sizes=[stream.samples for stream in self.streams],
            weights=self.weights,
            seed=self.seed,
            shuffles=[stream.shuffle for stream in self.streams],
            drawn=[stream.drawn for stream in self.streams],
            reshuffles=[stream.reshuffles for stream in self.streams],
        )

    def position_after(self, step: int) -> int:
        return self.position + (step - self.after_step) * self.batch_size

    def drawn_by(self, step: int) -> list[int]:
        """Returns how many samples each stream has given by the end of a step."""
        mix = Mix(self.weights or [stream.samples for stream in self.streams])
        counts = mix.counts(self.position_after(step))
        return [stream.drawn + count for stream, count in zip(self.streams, counts, strict=True)]

    def drawn_by_stream(self, step: int) -> dict[StreamKey, int]:
        return dict(zip(self.stream_keys(), self.drawn_by(step), strict=True))

    def stream_keys(self) -> list[StreamKey]:
        listed = collections.Counter[str]()
        keys = []
        for stream in self.streams:
            listed[stream.fingerprint] += 1
            keys.append(StreamKey(stream.fingerprint, listed[stream.fingerprint], stream.samples, self.seq_len))
        return keys


def streams_at_end(history: Sequence[Segment]) -> dict[StreamKey, Stream]:
    """Returns every stream that a history has used, as it stands at the end."""
    streams = {}
    for segment in history:
        drawn = segment.drawn_by_stream(segment.last_step)
        for key, stream in zip(segment.stream_keys(), segment.streams, strict=True):
            streams[key] = replace(stream, drawn=drawn[key])
    return streams


def extended(history: Sequence[Segment], *fresh_segments: Segment) -> list[Segment]:
    """Appends segments that were made as if the run began with them, and lets their sources go on where they were."""
    history = list(history)
    streams = streams_at_end(history)
    for fresh in fresh_segments:
        if history and _is_same_mix(history[-1], fresh):
            history[-1:] = _in_same_mix(history[-1], fresh)
        else:
            history.append(_in_new_mix(fresh, streams))
        streams |= streams_at_end(history[-1:])
    return history


def _is_same_mix(last: Segment, fresh: Segment) -> bool:
    return last.stream_keys() == fresh.stream_keys() and last.weights == fresh.weights and last.seed == fresh.seed


def _in_new_mix(fresh: Segment, earlier: dict[StreamKey, Stream]) -> Segment:
    """The mix begins at position 0, and each source that the run has read goes on where it was."""
    pairs = zip(fresh.stream_keys(), fresh.streams, strict=True)
    streams = tuple(earlier.get(key, new).going_on_as(new) for key, new in pairs)
    return replace(fresh, streams=streams)


def _in_same_mix(last: Segment, fresh: Segment) -> list[Segment]:
    """Returns what takes the last segment's place: itself made longer, or itself and one from its last position."""
    pairs = zip(last.streams, fresh.streams, strict=True)
    streams = tuple(replace(old, path=new.path, cut=new.cut) for old, new in pairs)
    if last.last_step == fresh.after_step and last.batch_size == fresh.batch_size:
        return [replace(last, last_step=fresh.last_step, streams=streams)]
    return [last, replace(fresh, position=last.position_after(last.last_step), streams=streams)]


def segment_of(history: Sequence[Segment], step: int) -> Segment | None:
    """Returns the segment that counts for a step, which is the latest that holds it."""
    for segment in reversed(history):
        if segment.after_step < step <= segment.last_step:
            return segment
    return None


def until(history: Sequence[Segment], step: int) -> list[Segment]:
    """Returns the history as it stands between this step and the next."""
    kept = list(history)
    while kept and kept[-1].after_step > step:
        kept.pop()
    if not kept:
        return []
    last = kept.pop()
    if last.after_step < step:
        kept.append(replace(last, last_step=min(step, last.last_step)))
    return kept


def trained_on(history: Sequence[Segment]) -> collections.Counter[StreamKey]:
    """Returns how many samples each stream has given to the steps that no rollback has discarded."""
    counts = collections.Counter[StreamKey]()
    end = history[-1].last_step if history else 0
    for segment in reversed(history):
        if segment.skipped or segment.after_step >= end:
            continue
        counts.update(segment.drawn_by_stream(min(end, segment.last_step)))
        if segment is not history[0]:
            counts.subtract(segment.drawn_by_stream(segment.after_step))
        end = segment.after_step
    return counts
