"""`trainer eval`: a model's loss and perplexity on held-out data, and its scores on tasks."""

import argparse
import contextlib
import json
import math

from entrypoint.commands.trained import Trained
from trainer.checkpoint.accepted_sources import accepted_sources
from trainer.checkpoint.start_point import StartPoint
from trainer.checkpoint.store import Checkpoint
from trainer.checkpoint.upgrade import upgraded
from trainer.config.phases import sources_of
from trainer.config.schema import Config
from trainer.config.validate import check_lists
from trainer.data.corpus import Corpus
from trainer.data.local_copies import make_local_copies
from trainer.data.opened import OpenSources
from trainer.data.padding_check import check_padding
from trainer.data.samples import Samples
from trainer.data.tokenizer_checks import check_one_tokenizer
from trainer.errors import InputError, Status
from trainer.metric_table import MEASURED_ON, Record
from trainer.model_tokenizer.choice import models_tokenizer
from trainer.model_tokenizer.suitability import check_against_model
from trainer.plan.leaks import refuse_leaks
from trainer.tasks.task import Task, load_tasks
from trainer.tokens.text_sizes import text_sizes
from trainer.tokens.tokenizer import DOUBT, Tokenizer, read_tokenizer, stored_tokenizer
from trainer.tracking.lines import detail_lines, warning_of
from trainer.util import console

_LARGEST_EXPONENT = 700  # A little above it, math.exp overflows.


def run(options: argparse.Namespace) -> int:
    trained = Trained.find(options)
    sources = _held_out_sources(trained)
    if not (sources or trained.config.eval.tasks):
        raise InputError(
            "There is no held-out data, and no task. Name token files with data.val_path=PATH, or questions with "
            "eval.tasks=FILE."
        )
    tokenizer = _own_tokenizer(trained)
    tasks = _tasks(trained, tokenizer)
    fields = _evaluate(trained, sources, tasks, tokenizer)
    if options.json:
        console.say(json.dumps(fields))
    else:
        _show(fields)
    warning = warning_of(fields)
    if warning:
        console.warn(warning)
    return Status.DONE


def _evaluate(trained: Trained, sources: list[Samples], tasks: list[Task], tokenizer: Tokenizer | None) -> Record:
    """Returns what a run would record of an evaluation, with the perplexity and the count of held-out tokens."""
    config = trained.config
    longest_request = max((int(task.request_lengths.max()) for task in tasks), default=0)
    task_seq_len = min(_task_seq_len(trained), longest_request)
    model = trained.load(max(config.data.seq_len, task_seq_len))
    # These import torch, so bad arguments are refused first.
    from trainer.evaluation.changes import evaluation_fields
    from trainer.evaluation.scores import held_out_scores, task_scores
    from trainer.tools.inference import held_out_sums
    from trainer.tools.task_scoring import log_likelihoods

    sizes = text_sizes(tokenizer) if tokenizer and sources else None
    sums = [held_out_sums(model, samples, config.train.micro_batch_size, sizes) for samples in sources]
    scores = held_out_scores(sources, sums)
    for task in tasks:
        scores += task_scores(task, log_likelihoods(model, task, task_seq_len), task_seq_len)

    saved = trained.origin.manifest if isinstance(trained.origin, Checkpoint) else None
    fields = evaluation_fields(scores, sources, tasks, saved.baselines if saved else {}, saved.step if saved else 0)
    fields[MEASURED_ON] = {score.name: score.data for score in scores}
    if sources:
        loss = math.nan if fields["val_loss"] is None else fields["val_loss"]
        fields["perplexity"] = math.exp(min(loss, _LARGEST_EXPONENT))
        fields["tokens"] = round(sum(of_source.tokens.sum() for of_source in sums))
    return fields


def _show(fields: Record) -> None:
    if "val_loss" in fields:
        loss = math.nan if fields["val_loss"] is None else fields["val_loss"]
        line = f"val_loss={loss:.6f} perplexity={fields['perplexity']:.4f} tokens={fields['tokens']}"
        if fields.get("val_bits_per_byte"):
            line += f" bits_per_byte={fields['val_bits_per_byte']:.4f}"
        change = fields.get("changes", {}).get("val_loss")
        if change:
            line += f" val_loss_change={change['change']:+.4f}"
        console.say(line)
    for line in detail_lines(fields):
        console.say(line)


def _own_tokenizer(trained: Trained) -> Tokenizer | None:
    """Returns the model's tokenizer, unless that is in doubt or cannot be read. A loss does not need it."""
    with contextlib.suppress(InputError):
        tokenizer = stored_tokenizer(trained.folder)
        if tokenizer and DOUBT not in tokenizer.settings:
            return tokenizer
    return None


def _tasks(trained: Trained, own_tokenizer: Tokenizer | None) -> list[Task]:
    config = trained.config
    if not config.eval.tasks:
        return []
    tokenizer = own_tokenizer
    if config.data.tokenizer and ("data.tokenizer" in trained.given_keys or not own_tokenizer):
        tokenizer = read_tokenizer(config.data.tokenizer)
    return load_tasks(config.eval.tasks, tokenizer, trained.shape.vocab_size, _task_seq_len(trained))


def _task_seq_len(trained: Trained) -> int:
    """A run's scores must match those that it has logged. Another model gets its whole context, as in lm_eval."""
    if isinstance(trained.origin, Checkpoint) or "data.seq_len" in trained.given_keys:
        return trained.config.data.seq_len
    return trained.shape.max_position_embeddings


def _held_out_sources(trained: Trained) -> list[Samples]:
    config = trained.config
    if config.data.val_path:  # The training data need not be at hand.
        config = config.updated({"data.path": [], "data.weights": [], "data.names": [], "data.val_fraction": 0.0})
    elif not (config.data.val_fraction and config.data.path):
        return []
    check_lists(config)
    corpus = _held_out_data(trained, config)
    check_one_tokenizer(corpus.training + corpus.held_out)
    _check_held_out(trained, corpus)
    return corpus.held_out


def _held_out_data(trained: Trained, config: Config) -> Corpus:
    """Opens the data. A run's sources keep the held-out parts that it gave them, and its training text is refused."""
    opened = OpenSources(make_local_copies(config))
    if not isinstance(trained.origin, Checkpoint):
        return Corpus(config, trained.shape.vocab_size, opened, trained.shape)

    for path in sources_of(config):
        opened.open(path)
    saved = upgraded(trained.origin.manifest, opened)
    opened.cuts.update(StartPoint(saved).cuts)
    # A run with no mask has had one example in each sample, and eval.max_samples has counted those.
    packs_examples = config.eval.max_samples is None
    corpus = Corpus(config, trained.shape.vocab_size, opened, trained.shape, auto_is_masked=packs_examples)
    refuse_leaks(corpus, saved.trained_files)
    return corpus


def _check_held_out(trained: Trained, corpus: Corpus) -> None:
    """Refuses data whose loss would say nothing of the model: that of another tokenizer, and padding."""
    saved = trained.origin.manifest if isinstance(trained.origin, Checkpoint) else None
    accepted = accepted_sources(saved, is_same_run=True)
    vocab_size = trained.shape.vocab_size
    of_model = models_tokenizer(trained.folder, vocab_size)
    named = read_tokenizer(trained.config.data.tokenizer) if trained.config.data.tokenizer else None
    warnings = check_against_model(corpus.held_out, of_model, vocab_size, named, accepted)
    if of_model and not named:
        _refuse_new_tokens(corpus, of_model)
    for warning in (*warnings, *check_padding(corpus.held_out, accepted), *corpus.example_warnings()):
        console.warn(warning)


def _refuse_new_tokens(corpus: Corpus, of_model: Tokenizer) -> None:
    """A model may have spare rows for the ids of an extended tokenizer, but it has never learnt those rows."""
    for samples in corpus.held_out:
        if any(manifest.largest_id >= of_model.vocab_size for manifest in samples.source.manifests):
            raise InputError(
                f"{samples.name} has tokens that the model's tokenizer lacks, so its loss would mean nothing. "
                "Prepare it with the model's own tokenizer, and compare bits per byte."
            )
