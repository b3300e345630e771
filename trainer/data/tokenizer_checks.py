"""Compares the tokenizers that made a run's sources with each other, and with the model's."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.tokens.token_manifest import TokenManifest
from trainer.tokens.tokenizer import Tokenizer, stored_tokenizer
from trainer.util import console
from trainer.util.storage import open_folder


def tokenizer_mismatch(sources: Iterable[Samples], first_id: int | None) -> str | None:
    """Returns a warning if the data's documents do not begin as the model's do.

    Ids can fit a trained model's vocabulary and still be another tokenizer's.
    """
    for made, folder, source in _tokenizers(sources):
        if first_id not in (None, found := id_before_documents(made)):
            # A chat model's config may name the token that begins a turn.
            tokenizer = _tokenizer_in(folder)
            named = tokenizer and tokenizer.settings.get("bos_token")
            if not (tokenizer and named and tokenizer.engine.token_to_id(named) == first_id):
                return (
                    f"{source.name} was made with {made.tokenizer}, whose documents begin with id "
                    f"{found}, but the model's begin with {first_id}. Use the model's own tokenizer."
                )
    return None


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


def id_before_documents(tokenizer: Tokenizer | TokenManifest) -> int:
    """Returns the id that stands before a document. It tells the usual tokenizers apart."""
    return tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id
