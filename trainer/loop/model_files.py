"""Checks a start's data against its model, and makes the tokenizer's files that its checkpoints keep for the export."""

import json
from dataclasses import dataclass

from trainer.checkpoint.accepted_sources import accepted_sources
from trainer.checkpoint.origin import Origin
from trainer.checkpoint.resume import FoundStart
from trainer.config.phases import sources_of
from trainer.data.local_copies import is_on_a_disk
from trainer.data.run_data import RunData
from trainer.data.tokenizer_checks import tokenizer_mismatch
from trainer.errors import InputError
from trainer.job import Job
from trainer.model.shape import ModelShape
from trainer.model_tokenizer.choice import belongs_to_weights, choose_for_run, find_candidates
from trainer.model_tokenizer.new_tokens import NewTokens, find_new_tokens
from trainer.model_tokenizer.suitability import check_suitability
from trainer.model_tokenizer.vocabulary import grows_by_itself
from trainer.tokens.generation import GENERATION_FILE, read_generation_config
from trainer.tokens.tokenizer import Tokenizer
from trainer.util import console


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    contents: dict[str, bytes]  # The tokenizer's files and the generation config.
    stored_rows: int  # How many ids the weights have that the start loads.
    new_tokens: NewTokens | None  # Those of the tokenizer that the weights have never seen.


def model_files(job: Job, data: RunData, start: FoundStart, origin: Origin | None) -> ModelFiles:
    """Chooses the run's tokenizer. Refuses a job whose export would be another model.

    The weights that this start loads are its checkpoint's, or else those of `origin`.
    """
    vocab_size = job.shape.vocab_size
    folder = start.folder or (origin.files if origin else None)
    stored_rows = origin.vocab_size if origin and not start.checkpoint else vocab_size
    candidates = find_candidates(job.config.data.tokenizer, data.training, start.checkpoint, folder)
    of_model = candidates.of_model
    if of_model and not belongs_to_weights(of_model, vocab_size):
        of_model = None
    if not folder:
        _warn_of_unusual_heads(job.shape)
    if stored_rows < vocab_size and grows_by_itself(job.config) and not of_model:
        raise InputError(
            f"The data needs {vocab_size:,} ids, and {folder} has {stored_rows:,}. It has no tokenizer to show that "
            "the data's only adds tokens. Put the model's tokenizer there, or set "
            f"model.overrides.vocab_size={vocab_size}."
        )
    _check_data(job, data, start, of_model, candidates.named)

    sources = [samples.source for samples in data.training]
    generation = read_generation_config(folder) if folder else {}
    chosen = choose_for_run(candidates, sources, vocab_size, generation)
    if chosen.tokenizer and not folder:
        _warn_of_a_rebuilt_tokenizer(job.shape, chosen.tokenizer)
    contents = chosen.tokenizer.files() if chosen.tokenizer else {}
    if chosen.generation:
        contents[GENERATION_FILE] = json.dumps(chosen.generation, indent=2).encode()

    new_tokens = None
    if of_model and chosen.tokenizer and belongs_to_weights(chosen.tokenizer, vocab_size) and not start.is_resume:
        new_tokens = find_new_tokens(of_model, chosen.tokenizer, stored_rows, vocab_size)
    return ModelFiles(contents=contents, stored_rows=stored_rows, new_tokens=new_tokens)


def _warn_of_unusual_heads(shape: ModelShape) -> None:
    if shape.model_type == "llama" and shape.hidden_size % shape.num_attention_heads:
        console.warn(
            f"The model's hidden_size ({shape.hidden_size}) is not a multiple of its num_attention_heads "
            f"({shape.num_attention_heads}), so only transformers 4 will load its export. Version 5 refuses that."
        )


def _warn_of_a_rebuilt_tokenizer(shape: ModelShape, tokenizer: Tokenizer) -> None:
    """Beside a qwen2 model, transformers 5 keeps a tokenizer's vocabulary, and puts Qwen's rules around it."""
    if shape.model_type != "qwen2":
        return
    parts = json.loads(tokenizer.definition)
    splits_like_qwen = r"|\\p{N}|" in json.dumps(parts["pre_tokenizer"])  # Each digit is a word of its own.
    if not (splits_like_qwen and parts["normalizer"] == {"type": "NFC"}):
        console.warn(
            "The data's tokenizer is not Qwen's, but AutoTokenizer in transformers 5 splits text by Qwen's rules for "
            "any qwen2 model. Load the export's tokenizer with PreTrainedTokenizerFast, or train a qwen3 model."
        )


def _check_data(
    job: Job, data: RunData, start: FoundStart, of_model: Tokenizer | None, named: Tokenizer | None
) -> None:
    """Checks the training and the held-out data of all phases to come."""
    saved = start.checkpoint.manifest if start.checkpoint else None
    accepted = accepted_sources(saved, is_same_run=not start.is_branch)
    for warning in check_suitability(data, of_model, job.shape.vocab_size, named, accepted):
        console.warn(warning)

    base_has_no_tokenizer = job.config.model.init_from and not of_model and not saved
    # On one node, the entrypoint has already compared the first ids of data on a disk.
    is_unchecked = job.layout.nodes > 1 or not all(map(is_on_a_disk, sources_of(job.config)))
    if base_has_no_tokenizer and is_unchecked:
        mismatch = tokenizer_mismatch(data.training + data.held_out, job.shape.bos_token_id)
        if mismatch:
            console.warn(mismatch)
