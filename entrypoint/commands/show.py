"""`trainer show`: prints the samples that the model has read in a step, or will read."""

import argparse
import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

from entrypoint.report.samples import printable, spelled, stretches
from trainer.checkpoint.locate import find_store
from trainer.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from trainer.checkpoint.rollbacks import Rollback, read_rollbacks
from trainer.checkpoint.start_point import StartPoint
from trainer.config import sources
from trainer.config.load import absolute, load_config
from trainer.config.phases import phases_of, sources_of
from trainer.config.schema import Config
from trainer.data.held_out import cut_for
from trainer.data.local_copies import make_local_copies, make_local_copy
from trainer.data.opened import OpenSources
from trainer.data.packing import Packing
from trainer.data.samples import Samples, open_samples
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
    shown = _Run(open_folder(absolute(options.run)), options)
    for sample in shown.samples(options.step, options.discarded, options.samples):
        if options.json:
            console.say(json.dumps(sample))
            continue
        console.say("--- Sample {number} of step {step}: {source}, from token {offset:,} ---".format(**sample))
        console.say(printable(sample["marked"]))
    return Status.DONE


class _Run:
    def __init__(self, folder: Folder, options: argparse.Namespace) -> None:
        store = find_store(folder)
        self.saved: Manifest | None = None
        self.checkpoint: Folder | None = None
        for each in [folder] if MANIFEST in folder.files() else map(store.folder, store.current_steps()):
            with contextlib.suppress(DamagedError):
                self.saved, self.checkpoint = Manifest.read(each), each
                break
        if not (text := read_saved_config(folder) or (self.checkpoint and read_saved_config(self.checkpoint))):
            raise InputError(f"There is no run in {folder}. Give a run's folder, its checkpoint.dir or one checkpoint.")
        settings = sources.from_mapping(text, f"the config in {folder}") + sources.from_arguments(options.settings)
        self.config = load_config("default", settings)
        done = self.saved.rollbacks if self.saved else 0
        self.pending: list[Rollback] = [each for each in read_rollbacks(store.root) if each.number > done]
        # A branch that has not saved yet.
        self.is_branch = not self.saved and self.config.checkpoint.resume not in ("auto", "never")
        if self.is_branch:
            self.checkpoint = open_folder(self.config.checkpoint.resume)
            self.saved = Manifest.read(self.checkpoint)
        self.named_tokenizer = options.tokenizer

    def samples(self, step: int, discarded: int, limit: int | None) -> Iterator[dict[str, Any]]:
        segment = self._segment(step, discarded)
        order, first = segment.order, segment.position_after(step - 1)
        opened = functools.cache(lambda index: self._open(segment.streams[index], segment.seq_len))
        for number, position in enumerate(range(first, first + segment.batch_size)[:limit], 1):
            stream, index = order[position]
            samples, tokenizer = opened(stream)
            ids, counted = samples[index].tolist(), samples.counted(index).tolist()
            place = {"source": _name_of(samples.source.name, self.config), "offset": samples.offset(index)}
            text = spelled(ids, tokenizer) if tokenizer else None
            marks = {"counted": counted, "marked": _marked(ids, counted, tokenizer, samples.source.has_examples)}
            yield {"step": step, "number": number, **place, "text": text, "ids": ids, **marks}

    def _segment(self, step: int, discarded: int) -> Segment:
        saved, config = self.saved, self.config
        is_stored = saved and saved.segments and step <= saved.step  # Then only its own sources have to be at hand.
        history = saved.history if saved and is_stored else self._planned()
        found = [
            segment for segment in history if segment.after_step < step <= segment.last_step and not segment.skipped
        ]
        if not 1 <= step <= max(config.train.max_steps, saved.step if saved else 0):
            raise InputError(f"--step is {step}, but the run has the steps from 1 to {config.train.max_steps}.")
        if not found:
            raise InputError(
                f"Release 0.1.0 ran step {step} with another batch size or other data, and kept no record."
            )
        if discarded >= len(found):
            raise InputError(f"Rollbacks have discarded step {step} {len(found) - 1} times. Leave out a --discarded.")
        return found[-1 - discarded]

    def _planned(self) -> list[Segment]:
        point = StartPoint(self.saved, self.is_branch, self.pending)
        opened = OpenSources(make_local_copies(self.config, from_step=point.step))
        # The run's stored config has the mask wherever the run uses it.
        settled = settle(
            self.config, point, opened, vocab_size=_ANY_VOCABULARY, shape=None, can_mask=False, from_step=point.step
        )
        return RunPlan.of(settled.config, settled.point, settled.data).samples.history

    def _open(self, stream: Stream, seq_len: int) -> tuple[Samples, Tokenizer | None]:
        """Finds a source by its tokens, since it may have moved."""
        for path in dict.fromkeys([stream.path, *sources_of(self.config)]):
            with contextlib.suppress(InputError):
                source = Source(make_local_copy(self.config, path), path)
                if source.fingerprint == stream.fingerprint:
                    break
        else:
            raise InputError(f"{stream.path} is gone, or holds other tokens. Say where it is now: data.path=PATH.")
        data = self.config.data
        cut = stream.cut
        if cut is None:  # An earlier release ran this step. Text has its samples at the same places under any cut.
            cut = cut_for(source, data.val_fraction, seq_len) if source.has_examples else source.length
        for alone in (False, True):  # The history stores the count of samples, and not how they were packed.
            packing = Packing(cuts_long=data.long_examples == "cut", alone=alone)
            samples = open_samples(source, range(cut), seq_len, _ANY_VOCABULARY, packing)
            if not source.has_examples or len(samples) == stream.samples:
                return samples, self._tokenizer_of(source)
        raise InputError(
            f"That step had {path} packed in another way. Give its data.val_fraction and data.long_examples."
        )

    def _tokenizer_of(self, source: Source) -> Tokenizer | None:
        if self.named_tokenizer:
            return read_tokenizer(self.named_tokenizer)
        folders = [*map(open_folder, source.manifest_folders[:1]), *filter(None, [self.checkpoint])]
        return next(filter(None, map(stored_tokenizer, folders)), None)


def _marked(ids: list[int], counted: list[bool], tokenizer: Tokenizer | None, is_packed: bool) -> str:
    """Returns a sample as it is printed. Unless all of it counts in the loss, brackets enclose what does."""
    if all(counted):
        return spelled(ids, tokenizer)
    end = len(ids)
    while is_packed and end and not (ids[end - 1] or counted[end - 1]):
        end -= 1
    parts = stretches(ids[:end], counted, tokenizer)
    return ("" if tokenizer else " ").join(parts) + f"\n({len(ids) - end:,} tokens of padding)" * (end < len(ids))


def _name_of(path: str, config: Config) -> str:
    named = (zip(stage.config.data.path, stage.config.data.names, strict=False) for stage in phases_of(config))
    return next((name for pairs in named for its_path, name in pairs if its_path == path), path)
