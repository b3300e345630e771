"""Which samples each step has read, or will read: a run's history, as segments of steps with one mix and batch size.

A source goes on where an earlier segment has left it, through stages, branches and rollbacks. The history is in the
order of time. So after a rollback, a later segment holds the same steps as an earlier one, and is the one that counts.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainer.data.order import Mix, SampleOrder


@dataclass(frozen=True)
class Stream:
    """One source's samples of one length, shuffled anew in each epoch."""

    fingerprint: str
    path: str
    samples: int
    shuffle: str  # With the epoch's number, the key of its permutation.
    drawn: int = 0  # Samples that were taken from it before position 0 of the segment's mix.


class StreamKey(NamedTuple):
    """What recognises a stream in another segment."""

    fingerprint: str
    listing: int  # A source that is listed twice is two streams.
    samples: int
    seq_len: int
    seed: int


@dataclass(frozen=True)
class Segment:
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
        streams = tuple(Stream(**stream) for stream in content["streams"])
        return replace(cls(**content), weights=tuple(content["weights"]), streams=streams)

    @property
    def order(self) -> SampleOrder:
        sizes, shuffles, drawn = zip(*((each.samples, each.shuffle, each.drawn) for each in self.streams), strict=True)
        return SampleOrder(sizes, self.weights, self.seed, shuffles, drawn)

    def position_after(self, step: int) -> int:
        return self.position + (step - self.after_step) * self.batch_size

    def drawn_by(self, step: int) -> list[int]:
        """Returns how many samples each stream has given by the end of a step."""
        counts = Mix(self.weights or [stream.samples for stream in self.streams]).counts(self.position_after(step))
        return [stream.drawn + count for stream, count in zip(self.streams, counts, strict=True)]

    def keys(self) -> list[StreamKey]:
        listed = collections.Counter[str]()
        keys = []
        for stream in self.streams:
            listed[stream.fingerprint] += 1
            keys.append(
                StreamKey(stream.fingerprint, listed[stream.fingerprint], stream.samples, self.seq_len, self.seed)
            )
        return keys


def reached(history: Sequence[Segment]) -> dict[StreamKey, Stream]:
    """Returns every stream that a history has used, as it stands at the end."""
    return {
        key: replace(stream, drawn=drawn)
        for segment in history
        for key, stream, drawn in zip(segment.keys(), segment.streams, segment.drawn_by(segment.last_step), strict=True)
    }


def extended(history: Sequence[Segment], fresh: Segment) -> list[Segment]:
    """Appends a segment that was made as if the run began with it, and lets its sources go on where they were."""
    last = history[-1] if history else None
    if not (last and (last.keys(), last.weights) == (fresh.keys(), fresh.weights)):
        known, pairs = reached(history), zip(fresh.keys(), fresh.streams, strict=True)
        return [*history, replace(fresh, streams=tuple(replace(known.get(k, new), path=new.path) for k, new in pairs))]
    streams = tuple(replace(old, path=new.path) for old, new in zip(last.streams, fresh.streams, strict=True))
    if (last.last_step, last.batch_size) == (fresh.after_step, fresh.batch_size):
        return [*history[:-1], replace(last, last_step=fresh.last_step, streams=streams)]
    return [*history, replace(fresh, position=last.position_after(last.last_step), streams=streams)]


def segment_of(history: Sequence[Segment], step: int) -> Segment | None:
    return next((segment for segment in reversed(history) if segment.after_step < step <= segment.last_step), None)


def until(history: Sequence[Segment], step: int) -> list[Segment]:
    """Returns the history as it stands between this step and the next."""
    kept = list(history)
    while kept and kept[-1].after_step > step:
        kept.pop()
    if kept and (last := kept.pop()).after_step < step:
        kept.append(replace(last, last_step=min(step, last.last_step)))
    return kept


def trained_on(history: Sequence[Segment]) -> collections.Counter[StreamKey]:
    """Returns how many samples each stream has given to the steps that no rollback has discarded."""
    counts, end = collections.Counter[StreamKey](), history[-1].last_step if history else 0
    for segment in (segment for segment in reversed(history) if not segment.skipped):
        if segment.after_step < end:
            counts.update(dict(zip(segment.keys(), segment.drawn_by(min(end, segment.last_step)), strict=True)))
            if segment is not history[0]:
                counts.subtract(dict(zip(segment.keys(), segment.drawn_by(segment.after_step), strict=True)))
            end = segment.after_step
    return counts
