"""Loads and checks what a run's evaluations need, before its first step. A later refusal would cost unsaved steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer.data.run_data import RunData
from trainer.data.samples import Samples
from trainer.errors import InputError, hint
from trainer.evaluation.scores import lists_each_source
from trainer.job import Job
from trainer.job.workload import Workload
from trainer.metric_table import SCORES, flat_name
from trainer.model_tokenizer.new_tokens import NewTokens
from trainer.tasks.samples import RequestSamples
from trainer.tasks.task import Task, load_tasks
from trainer.tokens.text_sizes import text_sizes_in
from trainer.tokens.tokenizer import TOKENIZER_FILES, from_files
from trainer.util import console
from trainer.util.plural import count_of


@dataclass(frozen=True)
class EvaluationInputs:
    tasks: list[Task]
    text_sizes: np.ndarray | None  # Each token's bytes of text, if the run holds data out and knows its tokenizer.


def load_evaluation_inputs(job: Job, data: RunData, model_files: dict[str, bytes]) -> EvaluationInputs:
    """Rank 0 calls it, with the files that the run's checkpoints will carry."""
    paths = job.config.eval.tasks
    has_tokenizer = TOKENIZER_FILES[0] in model_files
    tokenizer = from_files(model_files, "the run's tokenizer") if paths and has_tokenizer else None
    shortest_seq_len = min(workload.config.data.seq_len for workload in job.workloads())
    inputs = EvaluationInputs(
        tasks=load_tasks(paths, tokenizer, job.shape.vocab_size, shortest_seq_len),
        text_sizes=text_sizes_in(model_files) if data.held_out else None,
    )
    _require_measured(job.config.checkpoint.keep_best, data, inputs)
    if inputs.tasks:
        _describe_tasks(job, inputs.tasks)
    return inputs


def load_base_tasks(workload: Workload, new_tokens: NewTokens | None) -> list[Task]:
    """Encodes the tasks with the base model's tokenizer. A choice may be too long in that, which is no fault."""
    assert new_tokens
    config = workload.config
    if not config.eval.tasks:
        return []
    tokenizer = from_files(new_tokens.base.files(), "the base model's tokenizer")  # As the run's own is loaded.
    tasks = []
    for path in config.eval.tasks:
        try:
            tasks += load_tasks([path], tokenizer, workload.shape.vocab_size, config.data.seq_len)
        except InputError as error:
            console.warn(f"The base model cannot score a task, so its scores are compared with step 0. {error}")
    return tasks


def check_ids(sources: Sequence[Samples], rank: int, ranks: int) -> None:
    """Reads this rank's share of the held-out samples, which refuses ids beyond the vocabulary."""
    for samples in sources:
        for _ in samples.read_all(range(rank, len(samples), ranks)):
            pass  # Reading a sample checks its ids.


def _require_measured(name: str | None, data: RunData, inputs: EvaluationInputs) -> None:
    known = _score_names(data, inputs)
    if name and name not in known:
        raise InputError(
            f"checkpoint.keep_best is {name}, which this run does not measure.{hint(name, known)} "
            f"Its scores are: {', '.join(known) or 'none'}."
        )


def _score_names(data: RunData, inputs: EvaluationInputs) -> list[str]:
    """Lists the scores that the evaluations of any phase will give."""
    sources: list[str | None] = [None] if data.held_out else []
    for corpus in data.corpora:
        if lists_each_source(corpus.held_out):
            sources += [samples.name for samples in corpus.held_out]
    names = []
    for metric in SCORES:
        if metric.per == "task":
            names += [flat_name(metric.key, task.name) for task in inputs.tasks]
        elif metric.key == "val_loss" or inputs.text_sizes is not None:
            names += [flat_name(metric.key, source) for source in dict.fromkeys(sources)]
    return names


def _describe_tasks(job: Job, tasks: list[Task]) -> None:
    workload = job.workload_at(job.steps_done + 1)

    def count_samples(packed: bool) -> int:
        return sum(len(RequestSamples.of(task, workload.config.data.seq_len, packed)) for task in tasks)

    questions = count_of(sum(len(task.questions) for task in tasks), "question")
    samples = count_of(count_samples(workload.packs_requests), "sample")
    text = f"Each evaluation scores {questions} of {count_of(len(tasks), 'task')}, in {samples}."
    if not workload.packs_requests and job.layout.kind.has_document_mask:
        text += f" data.document_mask=true would pack them into {count_samples(packed=True):,}."
    console.say(text)
