"""Fills in what the checkpoints of earlier releases lack, so that the loop sees one format."""

from dataclasses import replace
from typing import Any

from trainer.checkpoint.manifest import FILE_DIGESTS, Manifest
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.held_out import cut_for, trained_files
from trainer.data.opened import OpenSources
from trainer.data.segments import Segment, Stream, shuffle_key
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.util import console

_VERSION_OF_0_2_0 = 2


def upgraded(saved: Manifest, opened: OpenSources) -> Manifest:
    """Returns a manifest with the data's history, its held-out cuts and its trained files.

    Where a release did not store them, they are worked out from its config, for the sources that can still be found.
    """
    if saved.format_version > _VERSION_OF_0_2_0:
        return saved
    config = saved.run_config
    paths = dict(zip(saved.data["data.path"], config.data.path, strict=False))
    paths |= {stream.fingerprint: stream.path for segment in saved.history for stream in segment.streams}
    found = [_find_source(fingerprint, path, opened) for fingerprint, path in paths.items()]
    sources = {source.fingerprint: source for source in found if source}
    cuts = {
        fingerprint: cut_for(source, config.data.val_fraction, config.data.seq_len)
        for fingerprint, source in sources.items()
    }

    history = saved.history
    if saved.position and not history:
        history = [_segment_from_position(saved, sources, cuts)]
    segments = [_with_cuts(segment, cuts).to_json() for segment in history]
    trained = trained_files([(sources[fingerprint], cut) for fingerprint, cut in cuts.items()], earlier={})
    return replace(saved, segments=segments, trained_files=trained)


def upgraded_identity(saved: Manifest) -> dict[str, Any]:
    """Returns the manifest's `data` with all of today's entries. Unlike `upgraded`, it needs no open data.

    A key that is newer than the checkpoint had its default then. Release 0.1.0 stored no digests of files.
    """
    return Config().select("data_identity") | {FILE_DIGESTS: []} | saved.data


def upgraded_base(saved: Manifest) -> dict[str, str]:
    """Returns a LoRA manifest's `base` with all entries. Release 0.2.0 stored only a checksum and a folder."""
    assert saved.base
    name = saved.base.get("name") or saved.config["model.init_from"]
    return {"merged_adapters": "0"} | saved.base | {"name": name}


def has_chosen_its_mask(saved: Manifest) -> bool:
    """Whether a `data.document_mask` of false was asked for. In earlier releases it was the default."""
    return saved.format_version > _VERSION_OF_0_2_0


def warn_of_ignored_masks(saved: Manifest, corpus: Corpus) -> None:
    """Warns if a resumed run has read examples as plain text so far."""
    if corpus.packed and "examples" not in saved.data:
        console.warn("Release 0.1.0 ignored this data's masks. From here on they hold, and its examples begin anew.")


def _find_source(fingerprint: str, path: str, opened: OpenSources) -> Source | None:
    """Looks among the sources that are in use, and then where the source once lay."""
    for source in opened.by_path.values():
        if source.fingerprint == fingerprint:
            return source
    try:
        source = Source(opened.local_path(path), path)
    except (InputError, OSError):
        return None
    return source if source.fingerprint == fingerprint else None


def _with_cuts(segment: Segment, cuts: dict[str, int]) -> Segment:
    streams = tuple(replace(stream, cut=cuts.get(stream.fingerprint)) for stream in segment.streams)
    return replace(segment, streams=streams)


def _segment_from_position(saved: Manifest, sources: dict[str, Source], cuts: dict[str, int]) -> Segment:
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
        streams=_streams(saved, sources, cuts),
    )


def _streams(saved: Manifest, sources: dict[str, Source], cuts: dict[str, int]) -> tuple[Stream, ...]:
    config = saved.run_config
    fingerprints = saved.data["data.path"]
    is_found = [fingerprint in sources for fingerprint in fingerprints]
    if any(is_found) and not all(is_found) and not config.data.weights:
        console.warn("A source of the earlier mix is gone, so its share is not known. The others skip some samples.")

    streams = []
    for place, (fingerprint, path) in enumerate(zip(fingerprints, config.data.path, strict=True)):
        # A source of unknown size counts as one sample. The others then seem to have given more than they did, never
        # less, so no sample is read twice.
        samples = _count_samples(sources[fingerprint], cuts[fingerprint], config) if is_found[place] else 1
        streams.append(Stream(fingerprint, path, samples, shuffle_key(config.run.seed, place)))
    return tuple(streams)


def _count_samples(source: Source, cut: int, config: Config) -> int:
    """Release 0.1.0 cut every source into samples, also one that holds examples."""
    return min(cut, source.length - 1) // config.data.seq_len
