"""Fills in what the checkpoints of release 0.1.0 lack, so that the loop sees one format. Needs no torch."""

from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.run_data import RunData
from trainer.data.samples import Samples, split_held_out
from trainer.data.segments import Segment, Stream
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.util import console

_ANY_VOCABULARY = 2**63


def segments_of(saved: Manifest, data: RunData) -> list[Segment]:
    """Returns a checkpoint's history of the data's order."""
    if saved.position and not saved.segments:
        return [_segment_from_position(saved, data)]
    return [Segment.from_json(segment) for segment in saved.segments]


def warn_of_ignored_masks(saved: Manifest, corpus: Corpus) -> None:
    """Warns if a resumed run has read examples as plain text so far."""
    if corpus.packed and "examples" not in saved.data:
        console.warn("Release 0.1.0 ignored this data's masks. From here on they hold, and its examples begin anew.")


def _segment_from_position(saved: Manifest, data: RunData) -> Segment:
    """Release 0.1.0 stored only the position, which is the end of one segment."""
    config = saved.run_config
    batch_size = config.train.global_batch_size
    if saved.position == saved.step * batch_size:
        after_step = 0
        position = 0
    else:  # The batch size has changed, so only the last step's samples are known.
        after_step = saved.step - 1
        position = saved.position - batch_size
    return Segment(
        after_step=after_step,
        last_step=saved.step,
        position=position,
        batch_size=batch_size,
        seq_len=config.data.seq_len,
        seed=config.run.seed,
        weights=config.data.weights,
        streams=_streams(saved, data),
    )


def _streams(saved: Manifest, data: RunData) -> tuple[Stream, ...]:
    config = saved.run_config
    sources = list(zip(saved.data["data.path"], config.data.path, strict=True))
    sizes = [_count_samples(fingerprint, path, config, data) for fingerprint, path in sources]
    if any(sizes) and not all(sizes) and not config.data.weights:
        console.warn("A source of the earlier mix is gone, so its share is not known. The others skip some samples.")

    streams = []
    for index, (fingerprint, path) in enumerate(sources):
        # A source of unknown size counts as one sample. The others then seem to have given more than they did, never
        # less, so no sample is read twice.
        samples = sizes[index] or 1
        streams.append(Stream(fingerprint, path, samples, shuffle=f"{config.run.seed}/{index}"))
    return tuple(streams)


def _count_samples(fingerprint: str, path: str, config: Config, data: RunData) -> int | None:
    """Returns how many training samples a source had under the checkpoint's config, or None if its tokens are gone."""
    still_in_use = [each.source for each in data.training if each.source.fingerprint == fingerprint]
    try:
        source = still_in_use[0] if still_in_use else Source(path, path)
        if source.fingerprint != fingerprint:
            return None
        samples = Samples.of(source, config.data.seq_len, _ANY_VOCABULARY)
        if config.data.val_fraction:
            samples = split_held_out(samples, config.data.val_fraction, samples.seq_len)[0]
        return len(samples)
    except (InputError, OSError):
        return None
