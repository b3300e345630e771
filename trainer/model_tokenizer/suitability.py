"""The checks that a run's data means to the model what it meant to whoever made it. A start and `doctor` make them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from trainer.data.chat_format import check_one_template
from trainer.data.padding_check import check_padding
from trainer.data.run_data import RunData
from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats.token_manifest import TokenManifest
from trainer.model_tokenizer.choice import misfit, readable_tokenizer
from trainer.tokens.comparison import find_difference
from trainer.tokens.tokenizer import Tokenizer

_SAMPLED_WINDOWS = 16
_WINDOW_TOKENS = 2048


@dataclass(frozen=True)
class _Origin:
    """The tokenizer that made some of a source."""

    source: Source
    tokenizer: Tokenizer | None  # Its files may have been deleted.
    manifest: TokenManifest | None = None
    is_guess: bool = False  # The tokenizer only lies beside another tool's token files.

    @property
    def key(self) -> tuple[str, bool]:
        """The key is equal for sources that need to be compared only once."""
        checksum = ""
        if self.manifest:
            checksum = self.manifest.tokenizer_sha256
        elif self.tokenizer:
            checksum = self.tokenizer.sha256
        return checksum, self.source.has_examples

    def describe(self) -> str:
        if self.is_guess:
            return f"{self.source.name} has a tokenizer beside it"
        name = self.manifest.tokenizer if self.manifest else "data.tokenizer"
        return f"{self.source.name} was made with {name}"


def check_suitability(
    data: RunData, of_model: Tokenizer | None, vocab_size: int, named: Tokenizer | None, accepted: Collection[str]
) -> list[str]:
    """Refuses what would give a wrong model, in the data of all phases to come. Returns the warnings.

    `named` is data.tokenizer. `accepted` has the names and fingerprints of the sources that the run already has.
    """
    sources = data.training + data.held_out
    warnings = check_against_model(sources, of_model, vocab_size, named, accepted)
    warnings += check_padding(sources, accepted)
    for corpus in data.corpora:
        warnings += check_one_template(corpus.training, accepted)
    return list(dict.fromkeys(warnings))


def check_against_model(
    sources: Iterable[Samples],
    of_model: Tokenizer | None,
    vocab_size: int,
    named: Tokenizer | None = None,
    accepted: Collection[str] = (),
) -> list[str]:
    """Refuses data whose tokenizer neither equals nor extends the model's own, or has words beyond the model's ids.

    `named` is data.tokenizer. A tokenizer that made a source whose name or fingerprint is `accepted` is let through, so
    that a run under way can go on. Returns the warnings about those.
    """
    origins = _origins(sources, named, vocab_size)
    in_use = {each.key for each in origins if each.source.name in accepted or each.source.fingerprint in accepted}
    first_by_key = {each.key: each for each in reversed(origins)}
    warnings = []
    for origin in first_by_key.values():
        problem = _problem_with(origin, of_model, vocab_size)
        if not problem:
            continue
        if origin.key not in in_use:
            raise InputError(problem)
        warnings.append(f"The run keeps data that a new run would refuse. {problem}")
    return warnings


def _origins(sources: Iterable[Samples], named: Tokenizer | None, vocab_size: int) -> list[_Origin]:
    """Lists the tokenizers that made the sources. For another tool's files, that is `named` or the one beside them."""
    origins = []
    by_checksum: dict[str, Tokenizer | None] = {}
    for source in dict.fromkeys(samples.source for samples in sources):
        for manifest, folder in zip(source.manifests, source.manifest_folders, strict=True):
            checksum = manifest.tokenizer_sha256
            if not by_checksum.get(checksum):
                by_checksum[checksum] = readable_tokenizer(folder)
            origins.append(_Origin(source, by_checksum[checksum], manifest))
        if source.manifests:
            continue
        if named:
            origins.append(_Origin(source, named))
            continue
        beside = readable_tokenizer(source.folder)
        if beside and not misfit(beside, [source], vocab_size):
            origins.append(_Origin(source, beside, is_guess=True))
    return origins


def _problem_with(origin: _Origin, of_model: Tokenizer | None, vocab_size: int) -> str | None:
    tokenizer = origin.tokenizer
    if tokenizer and origin.source.largest_sampled_id >= tokenizer.vocab_size:
        return f"{origin.source.name} holds ids that {tokenizer.name} lacks. Name its own tokenizer in data.tokenizer."
    difference = _difference(origin, of_model) if of_model else None
    if difference:
        fix = "Run trainer prepare with the model's own tokenizer, or with one that only adds tokens to it."
        if origin.is_guess:
            fix += " If another tokenizer made the data, name that one in data.tokenizer."
        return f"{origin.describe()}, which is not the model's tokenizer: {difference}. {fix}"
    if tokenizer and tokenizer.needed_vocab_size > vocab_size:
        return (
            f"{origin.describe()}, which needs {tokenizer.needed_vocab_size:,} ids, and the model has {vocab_size:,}. "
            f"An export could not use that tokenizer. Set model.overrides.vocab_size={tokenizer.vocab_size}."
        )
    return None


def _difference(origin: _Origin, of_model: Tokenizer) -> str | None:
    """Says how the tokenizer departs from the model's. If its files are gone, only its size is known."""
    source = origin.source
    manifest = origin.manifest
    if origin.tokenizer:
        ids = _sample_of(source)
        if manifest and not manifest.has_examples:  # A sample of long documents may hold none of their ends.
            ids += [index for index in (manifest.begin_id, manifest.end_id) if index is not None]
        return find_difference(origin.tokenizer, of_model, ids, source.has_examples)
    largest_word_id = max(of_model.engine.get_vocab(with_added_tokens=False).values())
    if manifest and manifest.vocab_size <= largest_word_id:
        return f"it has only {manifest.vocab_size:,} tokens, where the model's has {of_model.vocab_size:,}"
    return None


def _sample_of(source: Source) -> list[int]:
    """Returns the ids of evenly spaced windows."""
    stride = max(_WINDOW_TOKENS, source.length // _SAMPLED_WINDOWS)
    starts = range(0, source.length, stride)
    windows = [source.read(start, min(start + _WINDOW_TOKENS, source.length)) for start in starts]
    return np.concatenate(windows).tolist()
