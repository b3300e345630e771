"""Compares the tokenizers that made a run's sources with each other, and with the model's."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats.token_manifest import TokenManifest
from trainer.storage.folder import Folder, open_folder
from trainer.tokens.comparison import find_difference
from trainer.tokens.tokenizer import DOUBT, Tokenizer, stored_tokenizer
from trainer.util import console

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
        """Is equal for sources that need to be compared only once."""
        checksum = self.manifest.tokenizer_sha256 if self.manifest else self.tokenizer and self.tokenizer.sha256
        return str(checksum), self.source.has_examples

    def describe(self) -> str:
        if self.is_guess:
            return f"{self.source.name} has a tokenizer beside it"
        name = self.manifest.tokenizer if self.manifest else "data.tokenizer"
        return f"{self.source.name} was made with {name}"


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
    warnings = []
    for origin in {each.key: each for each in reversed(origins)}.values():
        problem = _problem_with(origin, of_model, vocab_size)
        if problem and origin.key not in in_use:
            raise InputError(problem)
        if problem:
            warnings.append(f"The run keeps data that a new run would refuse. {problem}")
    return warnings


def models_tokenizer(folder: Folder | None, vocab_size: int) -> Tokenizer | None:
    """Returns the tokenizer of a model's folder or a checkpoint, if it has one that can belong to the weights."""
    tokenizer = _readable_in(folder) if folder else None
    return tokenizer if tokenizer and belongs_to_weights(tokenizer, vocab_size) else None


def belongs_to_weights(tokenizer: Tokenizer, vocab_size: int) -> bool:
    return DOUBT not in tokenizer.settings and tokenizer.needed_vocab_size <= vocab_size


def misfit(tokenizer: Tokenizer, sources: Sequence[Source], vocab_size: int) -> str | None:
    """Says why a tokenizer cannot belong to this model and these token files."""
    if tokenizer.needed_vocab_size > vocab_size:
        return f"it needs {tokenizer.needed_vocab_size:,} ids, and the model has {vocab_size:,}"
    beyond = (source for source in sources if source.largest_sampled_id >= tokenizer.vocab_size)
    return next((f"{source.name} holds ids that it lacks" for source in beyond), None)


def _origins(sources: Iterable[Samples], named: Tokenizer | None, vocab_size: int) -> list[_Origin]:
    origins = []
    by_checksum: dict[str, Tokenizer | None] = {}
    for source in dict.fromkeys(samples.source for samples in sources):
        for made, folder in zip(source.manifests, source.manifest_folders, strict=True):
            if not by_checksum.get(made.tokenizer_sha256):
                by_checksum[made.tokenizer_sha256] = _readable_in(open_folder(folder))
            origins.append(_Origin(source, by_checksum[made.tokenizer_sha256], made))
        if source.manifests:
            continue
        if named:
            origins.append(_Origin(source, named))
            continue
        beside = _readable_in(open_folder(source.folder))
        if beside and not misfit(beside, [source], vocab_size):
            origins.append(_Origin(source, beside, is_guess=True))
    return origins


def _problem_with(origin: _Origin, of_model: Tokenizer | None, vocab_size: int) -> str | None:
    tokenizer = origin.tokenizer
    if tokenizer and origin.source.largest_sampled_id >= tokenizer.vocab_size:
        return f"{origin.source.name} holds ids that {tokenizer.name} lacks. Name its own tokenizer in data.tokenizer."
    difference = of_model and _difference(origin, of_model)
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
    source, made = origin.source, origin.manifest
    if origin.tokenizer:
        ids = _sample_of(source)
        if made and not made.has_examples:  # A sample of long documents may hold none of their ends.
            ids += [index for index in (made.begin_id, made.end_id) if index is not None]
        return find_difference(origin.tokenizer, of_model, ids, source.has_examples)
    if made and made.vocab_size <= max(of_model.engine.get_vocab(with_added_tokens=False).values()):
        return f"it has only {made.vocab_size:,} tokens, where the model's has {of_model.vocab_size:,}"
    return None


def _sample_of(source: Source) -> list[int]:
    """Returns the ids of evenly spaced windows."""
    stride = max(_WINDOW_TOKENS, source.length // _SAMPLED_WINDOWS)
    starts = range(0, source.length, stride)
    windows = [source.read(start, min(start + _WINDOW_TOKENS, source.length)) for start in starts]
    return np.concatenate(windows).tolist()


def tokenizer_mismatch(sources: Iterable[Samples], first_id: int | None) -> str | None:
    """Returns a warning if the data's documents do not begin with the id that a model's config names.

    That is all that can be known of a model that has no tokenizer.
    """
    for made, folder, source in _tokenizers(sources):
        found = id_before_documents(made)
        if first_id in (None, found):
            continue
        # A chat model's config may name the token that begins a turn.
        tokenizer = _tokenizer_in(folder)
        named = tokenizer and tokenizer.settings.get("bos_token")
        if not (tokenizer and named and tokenizer.engine.token_to_id(named) == first_id):
            return (
                f"{source.name} was made with {made.tokenizer}, whose documents begin with id "
                f"{found}, but the model's begin with {first_id}. Use the model's own tokenizer."
            )
    return None


def id_before_documents(tokenizer: Tokenizer | TokenManifest) -> int:
    """Returns the id that stands before a document. It tells the usual tokenizers apart."""
    return tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id


def require_made_with(sources: Iterable[Samples], tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that did not make the data. The export would carry one that the model has never seen."""
    for made, folder, source in _tokenizers(sources):
        if made.tokenizer_sha256 != tokenizer.sha256 and not _alike(_tokenizer_in(folder), tokenizer):
            made_with = f"{source.name} was made with {made.tokenizer}"
            raise InputError(f"{made_with}, which differs from data.tokenizer. Unset that key.")


def check_one_tokenizer(sources: Iterable[Samples]) -> None:
    found = _tokenizers(sources)
    for (one, ones_folder, first), (other, others_folder, second) in itertools.pairwise(found):
        if one.tokenizer_sha256 != other.tokenizer_sha256:
            ours, theirs = _tokenizer_in(ones_folder), _tokenizer_in(others_folder)
            ids = {one.begin_id, one.end_id, other.begin_id, other.end_id}
            if not _alike(ours, theirs, [index for index in ids if index is not None]):
                raise InputError(f"{first.name} and {second.name} were prepared with different tokenizers.")
        if (one.begin_id, one.end_id) != (other.begin_id, other.end_id):
            console.warn(f"{first.name} and {second.name} begin or end their documents with different tokens.")


def _tokenizers(sources: Iterable[Samples]) -> list[tuple[TokenManifest, Path, Source]]:
    """Returns one manifest, with its folder and source, for each tokenizer and pair of begin and end ids."""
    found = {
        (made.tokenizer_sha256, made.begin_id, made.end_id): (made, folder, source)
        for source in (samples.source for samples in sources)
        for made, folder in zip(source.manifests, source.manifest_folders, strict=True)
    }
    return list(found.values())


def _tokenizer_in(folder: Path) -> Tokenizer | None:
    return stored_tokenizer(open_folder(folder))


def _alike(one: Tokenizer | None, other: Tokenizer | None, special_ids: Sequence[int] = ()) -> bool:
    if not (one and other and one.encodes_like(other)):
        return False
    return all(one.engine.id_to_token(index) == other.engine.id_to_token(index) for index in special_ids)


def _readable_in(folder: Folder) -> Tokenizer | None:
    try:
        return stored_tokenizer(folder)
    except InputError:  # Training needs none.
        return None
