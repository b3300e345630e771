"""`trainer eval`: a model's loss and perplexity on held-out data."""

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
from trainer.data.corpus import Corpus, loss_fields
from trainer.data.local_copies import make_local_copies
from trainer.data.opened import OpenSources
from trainer.data.padding_check import check_padding
from trainer.data.samples import Samples
from trainer.data.tokenizer_checks import check_one_tokenizer
from trainer.errors import InputError, Status
from trainer.model_tokenizer.choice import models_tokenizer
from trainer.model_tokenizer.suitability import check_against_model
from trainer.plan.leaks import refuse_leaks
from trainer.tokens.text_sizes import count_bytes, text_sizes
from trainer.tokens.tokenizer import DOUBT, Tokenizer, read_tokenizer, stored_tokenizer
from trainer.util import console

_LARGEST_EXPONENT = 700  # A little above it, math.exp overflows.


def run(options: argparse.Namespace) -> int:
    trained = Trained.find(options)
    config = trained.config
    if config.data.val_path:  # The training data need not be at hand.
        config = config.updated({"data.path": [], "data.weights": [], "data.names": [], "data.val_fraction": 0.0})
    elif not (config.data.val_fraction and config.data.path):
        raise InputError("There is no held-out data. Name token files with data.val_path=PATH.")
    check_lists(config)
    corpus = _held_out_data(trained, config)
    check_one_tokenizer(corpus.training + corpus.held_out)
    tokenizer = None
    with contextlib.suppress(InputError):  # The loss does not need a tokenizer that can be read.
        tokenizer = stored_tokenizer(trained.folder)
    _check_held_out(trained, corpus)
    held_out = corpus.held_out
    model = trained.load(config.data.seq_len)
    from trainer.tools.inference import summed_loss  # Imports torch, so bad arguments are refused first.

    sums = [summed_loss(model, samples, config.train.micro_batch_size) for samples in held_out]
    fields = loss_fields(held_out, sums, sizes=_text_sizes(held_out, tokenizer))
    loss = math.nan if fields["val_loss"] is None else fields["val_loss"]
    fields |= {"perplexity": math.exp(min(loss, _LARGEST_EXPONENT)), "tokens": sum(count for _, count in sums)}
    if options.json:
        console.say(json.dumps(fields))
        return Status.DONE
    bits = f" bits_per_byte={fields['val_bits_per_byte']:.4f}" if fields.get("val_bits_per_byte") else ""
    console.say(f"val_loss={loss:.6f} perplexity={fields['perplexity']:.4f} tokens={fields['tokens']}{bits}")
    for name, of_source in fields.get("val_loss_by_source", {}).items():
        console.say(f"  {name}: {of_source}")
    return Status.DONE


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


def _text_sizes(sources: list[Samples], tokenizer: Tokenizer | None) -> list[int]:
    """Returns the bytes of the text that each source's loss is about, or nothing if the tokenizer is in doubt."""
    if not tokenizer or DOUBT in tokenizer.settings:
        return []
    token_sizes = text_sizes(tokenizer)
    totals = []
    for samples in sources:
        total = 0
        for index in range(len(samples)):
            labels = samples[index][1:]
            is_counted = samples.counted(index)[1:]
            total += count_bytes(token_sizes, labels[is_counted])
        totals.append(total)
    return totals


def _check_held_out(trained: Trained, corpus: Corpus) -> None:
    """Refuses data whose loss would say nothing of the model: that of another tokenizer, and padding."""
    saved = trained.origin.manifest if isinstance(trained.origin, Checkpoint) else None
    accepted = accepted_sources(saved, is_same_run=True)
    vocab_size = trained.shape.vocab_size
    of_model = models_tokenizer(trained.folder, vocab_size)
    named = read_tokenizer(trained.config.data.tokenizer) if trained.config.data.tokenizer else None
    warnings = check_against_model(corpus.held_out, of_model, vocab_size, named, accepted)
    for warning in (*warnings, *check_padding(corpus.held_out, accepted), *corpus.example_warnings()):
        console.warn(warning)
