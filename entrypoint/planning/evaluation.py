"""What a run's evaluations will compute, beside its training."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path

from entrypoint.planning.saves import count_multiples
from trainer.checkpoint.start_point import StartPoint
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.local_copies import PYDOC, is_on_a_disk
from trainer.errors import InputError
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.storage.folder import open_folder
from trainer.tasks.files import read_questions
from trainer.tokens.tokenizer import Tokenizer, read_tokenizer, stored_tokenizer

_BYTES_IN_A_TOKEN = 4  # Usual for English. It stands in where the data's tokenizer is not on this machine.
_TEXTS_TO_MEASURE = 200


@dataclass(frozen=True)
class HeldOut:
    """What one evaluation reads of a phase's held-out sources."""

    sample_counts: list[int] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # The sources that this machine cannot count.

    @classmethod
    def of(cls, workload: Workload) -> "HeldOut":
        """Where the samples cannot be counted, `eval.max_samples` stands in."""
        config = workload.config
        if config.data.val_path:
            config = config.updated({"data.path": [], "data.weights": [], "data.names": []})
        elif not config.data.val_fraction:
            return cls()
        paths = config.data.val_path or config.data.path
        if paths and all(map(is_on_a_disk, paths)):
            with contextlib.suppress(InputError, OSError):
                return cls([len(samples) for samples in Corpus(config, workload.shape.vocab_size).held_out])
        if config.eval.max_samples:
            return cls([config.eval.max_samples])
        return cls(unknown=list(paths) or ["data.val_fraction"])


@dataclass(frozen=True)
class EvaluationSizes:
    """How much one evaluation reads. That is the same in every layout, so the files are opened once."""

    request_lengths: list[list[float]]  # For each task that is on this machine.
    unknown_tasks: list[str]
    _held_out_by_settings: dict[str, HeldOut] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> "EvaluationSizes":
        """Reads the tasks, and so refuses one that cannot be scored."""
        paths = job.config.eval.tasks
        tokenizer = _tokenizer_of_the_data(job.config) if paths else None
        return cls(
            request_lengths=[_request_lengths(path, tokenizer) for path in paths if _is_here(path)],
            unknown_tasks=[path for path in paths if not _is_here(path)],
        )

    def held_out(self, workload: Workload) -> HeldOut:
        settings = repr([workload.config.data, workload.config.eval])
        if settings not in self._held_out_by_settings:
            self._held_out_by_settings[settings] = HeldOut.of(workload)
        return self._held_out_by_settings[settings]

    def unknown(self, workload: Workload) -> list[str]:
        """Returns the tasks and the sources of a phase that this machine cannot count."""
        return self.unknown_tasks + self.held_out(workload).unknown

    def has_any(self, workload: Workload) -> bool:
        return bool(self.request_lengths or self.held_out(workload).sample_counts or self.unknown(workload))

    def flops(self, workload: Workload) -> int:
        """Returns what all ranks together compute in one evaluation."""
        of_tasks = [_task_samples(lengths, workload) for lengths in self.request_lengths]
        return sum(_flops(samples, workload) for samples in self.held_out(workload).sample_counts + of_tasks)


def count_evaluations(config: Config, steps: range, point: StartPoint) -> int:
    """Counts the evaluations in some steps of one phase, for a job that starts at `point`."""
    ends_the_run = steps[-1] == config.train.max_steps
    begins_the_run = steps[0] == point.step + 1 and not point.is_resume
    at_start = 1 if begins_the_run and config.eval.at_start else 0
    if ends_the_run:
        return at_start + count_multiples(steps[:-1], config.eval.every_steps) + 1
    return at_start + count_multiples(steps, config.eval.every_steps)


def _flops(samples: int, workload: Workload) -> int:
    """Returns the forward passes of these samples, with the empty rows that fill up the last micro-batches."""
    config = workload.config
    rows_at_once = workload.layout.dp * config.train.micro_batch_size
    rows = math.ceil(samples / rows_at_once) * rows_at_once
    return rows * config.data.seq_len * workload.shape.forward_flops_per_token(config.data.seq_len)


def _task_samples(request_lengths: list[float], workload: Workload) -> int:
    if not workload.packs_requests:
        return len(request_lengths)
    seq_len = workload.config.data.seq_len
    return math.ceil(sum(min(length, seq_len) for length in request_lengths) / seq_len)


def _is_here(path: str) -> bool:
    return not path.startswith("s3://") and Path(path).exists()


def _request_lengths(path: str, tokenizer: Tokenizer | None) -> list[float]:
    """Estimates the tokens of each of a task's requests, from their bytes and from the tokens of the first few."""
    sizes = []
    first_texts: list[str] = []
    for question in read_questions(path):
        texts = [request.context + request.continuation for request in dict.fromkeys(question.requests)]
        sizes += [len(text.encode()) for text in texts]
        first_texts += texts[: _TEXTS_TO_MEASURE - len(first_texts)]
    tokens_per_byte = 1 / _BYTES_IN_A_TOKEN
    if tokenizer:
        tokens_per_byte = sum(map(len, tokenizer.encode(first_texts))) / max(1, sum(sizes[: len(first_texts)]))
    return [size * tokens_per_byte for size in sizes]


def _tokenizer_of_the_data(config: Config) -> Tokenizer | None:
    """Returns the tokenizer that lies with the first source. `plan` uses no network, so it looks no further."""
    for path in config.data.path[:1]:
        if path == PYDOC:
            return read_tokenizer("bytes")
        if is_on_a_disk(path):
            with contextlib.suppress(InputError, OSError):
                return stored_tokenizer(open_folder(path))
    return None
