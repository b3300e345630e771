"""`trainer show`: prints the samples that the model has read in a step, or will read."""

import argparse
import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from entrypoint.commands.one_run import url_of_one_run
from entrypoint.report.samples import marked, printable, spelled
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.checkpoint.rollbacks import read_rollbacks
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import CheckpointStore
from trainer.config import sources
from trainer.config.load import load_config
from trainer.config.phases import phases_of, sources_of
from trainer.config.schema import Config
from trainer.data.held_out import cut_for
from trainer.data.local_copies import make_local_copies, make_local_copy
from trainer.data.opened import OpenSources
from trainer.data.packing import Packing
from trainer.data.samples import Sample, Samples, open_samples
from trainer.data.segments import Segment, Stream
from trainer.data.source import Source
from trainer.errors import InputError, Status
from trainer.plan.run_plan import RunPlan
from trainer.plan.settle import settle
from trainer.runs.folder import read_saved_config
from trainer.storage.folder import Folder, open_folder
from trainer.tokens.tokenizer import Tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console

_ANY_VOCABULARY = 2**63


def run(options: argparse.Namespace) -> int:
    shown = _Run.read(open_folder(url_of_one_run(options.run)), options)
    for sample in shown.samples(options.step, options.discarded, options.samples):
        if options.json:
            console.say(json.dumps(sample))
            continue
        console.say("--- Sample {number} of step {step}: {source}, from token {offset:,} ---".format(**sample))
        console.say(printable(sample["marked"]))
    return Status.DONE


@dataclass(frozen=True)
class _Run:
    """What a run's files say about its samples."""

    config: Config
    point: StartPoint  # What its next start would go on from.
    checkpoint: Folder | None  # The folder of that checkpoint.
    named_tokenizer: str | None

    @classmethod
    def read(cls, folder: Folder, options: argparse.Namespace) -> "_Run":
        store = find_store(folder)
        checkpoint, saved = _newest_readable_checkpoint(folder, store)
        saved_config = read_saved_config(folder)
        if not saved_config and checkpoint:
            saved_config = read_saved_config(checkpoint)
        if not saved_config:
            raise InputError(f"There is no run in {folder}. Give a run's folder, its checkpoint.dir or one checkpoint.")
        settings = sources.from_mapping(saved_config, f"the config in {folder}")
        config = load_config("default", settings + sources.from_arguments(options.settings))

        rollbacks_done = saved.rollbacks if saved else 0
        pending = [rollback for rollback in read_rollbacks(store.root) if rollback.number > rollbacks_done]
        is_unsaved_branch = not saved and config.checkpoint.resume not in ("auto", "never")
        if is_unsaved_branch:
            checkpoint = open_folder(config.checkpoint.resume)
            saved = Manifest.read(checkpoint)
        return cls(config, StartPoint(saved, is_unsaved_branch, pending), checkpoint, options.tokenizer)

    def samples(self, step: int, discarded: int, limit: int | None) -> Iterator[dict[str, Any]]:
        """Yields a step's samples as `--json` prints them."""
        segment = self._segment(step, discarded)
        order = segment.order
        positions = range(segment.position_after(step - 1), segment.position_after(step))

        @functools.cache
        def opened(stream_index: int) -> tuple[Samples, Tokenizer | None, str]:
            samples = self._samples_of(segment.streams[stream_index], segment.seq_len)
            return samples, self._tokenizer_of(samples.source), self._name_of(samples.source)

        places = [order[position] for position in positions[:limit]]

        @functools.cache
        def read_from(stream_index: int) -> Iterator[Sample]:
            samples, _, _ = opened(stream_index)
            return samples.read_all([index for stream, index in places if stream == stream_index])

        for number, (stream_index, index) in enumerate(places, 1):
            samples, tokenizer, source_name = opened(stream_index)
            sample = next(read_from(stream_index))
            ids = sample.ids.tolist()
            counted = sample.counted.tolist()
            yield {
                "step": step,
                "number": number,
                "source": source_name,
                "offset": samples.offset(index),
                "text": spelled(ids, tokenizer) if tokenizer else None,
                "ids": ids,
                "counted": counted,
                "marked": marked(ids, counted, tokenizer, is_packed=samples.source.has_examples),
            }

    def _segment(self, step: int, discarded: int) -> Segment:
        """Returns the segment that has a step, as it was before this many rollbacks discarded the step."""
        saved = self.point.saved
        is_stored = saved and saved.segments and step <= saved.step  # Then only its own sources have to be at hand.
        segments = saved.history if saved and is_stored else self._plan().samples.segments

        max_steps = self.config.train.max_steps
        if not 1 <= step <= max(max_steps, self.point.step):
            raise InputError(f"--step is {step}, but the run has the steps from 1 to {max_steps}.")
        trained = [segment for segment in segments if not segment.skipped]
        found = [segment for segment in trained if segment.after_step < step <= segment.last_step]
        if not found:
            raise InputError(
                f"Release 0.1.0 ran step {step} with another batch size or other data, and kept no record."
            )
        if discarded >= len(found):
            raise InputError(f"Rollbacks have discarded step {step} {len(found) - 1} times. Leave out a --discarded.")
        return found[-1 - discarded]

    def _plan(self) -> RunPlan:
        point = self.point
        opened = OpenSources(make_local_copies(self.config, from_step=point.step))
        # The run's stored config has the mask wherever the run uses it.
        settled = settle(
            self.config, point, opened, vocab_size=_ANY_VOCABULARY, shape=None, can_mask=False, from_step=point.step
        )
        return RunPlan.of(settled.config, settled.point, settled.data)

    def _source_of(self, stream: Stream) -> Source:
        """Finds a source by its tokens, since it may have moved."""
        for path in dict.fromkeys([stream.path, *sources_of(self.config)]):
            with contextlib.suppress(InputError):
                source = Source(make_local_copy(self.config, path), path)
                if source.fingerprint == stream.fingerprint:
                    return source
        raise InputError(f"{stream.path} is gone, or holds other tokens. Say where it is now: data.path=PATH.")

    def _samples_of(self, stream: Stream, seq_len: int) -> Samples:
        """Cuts a stream's source into the samples that the run has read."""
        source = self._source_of(stream)
        data = self.config.data
        cut = stream.cut
        if cut is None:  # An earlier release ran this step. Text has its samples at the same places under any cut.
            cut = cut_for(source, data.val_fraction, seq_len) if source.has_examples else source.length
        for alone in (False, True):  # The history stores the count of samples, and not how they were packed.
            packing = Packing(cuts_long=data.long_examples == "cut", alone=alone)
            samples = open_samples(source, range(cut), seq_len, _ANY_VOCABULARY, packing)
            if not source.has_examples or len(samples) == stream.samples:
                return samples
        raise InputError(
            f"That step had {source.name} packed in another way. Give its data.val_fraction and data.long_examples."
        )

    def _tokenizer_of(self, source: Source) -> Tokenizer | None:
        """Returns the tokenizer of --tokenizer, or else the source's, or else the checkpoint's."""
        if self.named_tokenizer:
            return read_tokenizer(self.named_tokenizer)
        tokenizer = None
        if source.manifest_folders:
            tokenizer = stored_tokenizer(source.manifest_folders[0])
        if not tokenizer and self.checkpoint:
            tokenizer = stored_tokenizer(self.checkpoint)
        return tokenizer

    def _name_of(self, source: Source) -> str:
        """Returns the first name that a phase gives a source, or else its path."""
        for phase in phases_of(self.config):
            for path, name in zip(phase.config.data.path, phase.config.data.names, strict=False):
                if path == source.name:
                    return name
        return source.name


def _newest_readable_checkpoint(folder: Folder, store: CheckpointStore) -> tuple[Folder | None, Manifest | None]:
    """Returns the newest checkpoint whose manifest can be read, and that manifest. The folder may itself be one."""
    checkpoints = [folder] if MANIFEST in folder.files() else map(store.folder, store.current_steps())
    for checkpoint in checkpoints:
        with contextlib.suppress(DamagedError):
            return checkpoint, Manifest.read(checkpoint)
    return None, None
