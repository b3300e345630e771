"""What a run's evaluations will compute, beside its training."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path

from entrypoint.planning.phases import Outlook
from trainer.config.phases import Phase
from trainer.config.schema import Config
from trainer.data.corpus import Corpus
from trainer.data.local_copies import PYDOC, needs_local_copy
from trainer.errors import InputError
from trainer.job.workload import Workload
from trainer.storage.folder import open_folder
from trainer.tasks.files import read_questions
from trainer.tokens.tokenizer import Tokenizer, read_tokenizer, stored_tokenizer

_BYTES_IN_A_TOKEN = 4  # Usual for English. It stands in where the data's tokenizer is not on this machine.
_TEXTS_TO_MEASURE = 200


@dataclass
class EvaluationCost:
    evaluations: int = 0
    flops: float = 0.0  # Of all of them, over all ranks.
    unknown: list[str] = field(default_factory=list)  # The sources and tasks that this machine cannot count.

    @classmethod
    def of(cls, outlook: Outlook) -> "EvaluationCost":
        """Counts the evaluations that are yet to come. It reads the tasks, and so refuses one that cannot be scored."""
        job = outlook.job
        cost = cls()
        paths = job.config.eval.tasks
        tokenizer = _tokenizer_of_the_data(job.config) if paths else None
        cost.unknown += [path for path in paths if not _is_here(path)]
        tasks = [_request_lengths(path, tokenizer) for path in paths if _is_here(path)]

        for phase in outlook.plan.phases:
            if phase.last_step <= job.steps_done:
                continue
            workload = job.workload_at(phase.last_step)
            sample_counts = cost._held_out_samples(workload) + [_task_samples(each, workload) for each in tasks]
            if sample_counts or cost.unknown:
                evaluations = _evaluations_in(phase, outlook)
                cost.evaluations += evaluations
                cost.flops += evaluations * sum(_flops(samples, workload) for samples in sample_counts)
        cost.unknown = list(dict.fromkeys(cost.unknown))
        return cost

    def _held_out_samples(self, workload: Workload) -> list[int]:
        """Returns the samples of each held-out source. Where those cannot be counted, `eval.max_samples` stands in."""
        config = workload.config
        if config.data.val_path:
            config = config.updated({"data.path": [], "data.weights": [], "data.names": []})
        elif not config.data.val_fraction:
            return []
        paths = config.data.val_path or config.data.path
        if paths and not any(map(needs_local_copy, paths)):
            with contextlib.suppress(InputError, OSError):
                return [len(samples) for samples in Corpus(config, workload.shape.vocab_size).held_out]
        if config.eval.max_samples:
            return [config.eval.max_samples]
        self.unknown += paths or ["data.val_fraction"]
        return []


def _evaluations_in(phase: Phase, outlook: Outlook) -> int:
    config = outlook.job.config
    steps = phase.steps_between(outlook.job.steps_done, phase.last_step)
    every_steps = phase.config.eval.every_steps
    count = steps[-1] // every_steps - (steps[0] - 1) // every_steps if every_steps else 0
    ends_between_two = steps[-1] == config.train.max_steps and not (every_steps and steps[-1] % every_steps == 0)
    begins_the_run = steps[0] == outlook.job.steps_done + 1 and not outlook.point.is_resume
    return count + ends_between_two + (begins_the_run and config.eval.at_start)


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
        if not needs_local_copy(path):
            with contextlib.suppress(InputError, OSError):
                return stored_tokenizer(open_folder(path))
    return None
