"""Checks what the manifests of a run's token files say of their tokenizers: they must agree with each other."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainer.data.samples import Samples
from trainer.data.source import Source
from trainer.errors import InputError
from trainer.formats.token_manifest import TokenManifest
from trainer.storage.folder import Folder
from trainer.tokens.tokenizer import Tokenizer, stored_tokenizer
from trainer.util import console


@dataclass(frozen=True)
class _Prepared:
    """A folder that `prepare` wrote, and the source that it is a part of."""

    source: Source
    folder: Folder
    manifest: TokenManifest

    @property
    def document_ids(self) -> tuple[int | None, int]:
        """The ids that begin and end its documents."""
        return self.manifest.begin_id, self.manifest.end_id

    def read_tokenizer(self) -> Tokenizer | None:
        return stored_tokenizer(self.folder)

    def describe(self) -> str:
        return f"{self.source.name} was made with {self.manifest.tokenizer}"


def check_one_tokenizer(sources: Iterable[Samples]) -> None:
    """Refuses sources whose tokenizers give text different ids, and warns if only their documents' tokens differ."""
    for first, second in itertools.pairwise(_one_for_each_tokenizer(sources)):
        both = f"{first.source.name} and {second.source.name}"
        if first.manifest.tokenizer_sha256 != second.manifest.tokenizer_sha256:
            special_ids = [index for index in first.document_ids + second.document_ids if index is not None]
            if not _are_alike(first.read_tokenizer(), second.read_tokenizer(), special_ids):
                raise InputError(
                    f"{first.folder} and {second.folder} were prepared with different tokenizers: "
                    f"{first.manifest.tokenizer} and {second.manifest.tokenizer}. Prepare all data with one tokenizer. "
                    "If one extends the other, take the extended one."
                )
        if first.document_ids != second.document_ids:
            console.warn(f"{both} begin or end their documents with different tokens.")


def require_made_with(sources: Iterable[Samples], tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that did not make the data. The export would carry one that the model has never seen."""
    for prepared in _one_for_each_tokenizer(sources):
        is_same = prepared.manifest.tokenizer_sha256 == tokenizer.sha256
        if not is_same and not _are_alike(prepared.read_tokenizer(), tokenizer):
            raise InputError(
                f"{prepared.describe()}, which differs from data.tokenizer. Unset that key, or prepare the data again "
                "with the tokenizer that it names."
            )


def tokenizer_mismatch(sources: Iterable[Samples], first_id: int | None) -> str | None:
    """Returns a warning if the data's documents do not begin with the id that a model's config names.

    That is all that can be known of a model that has no tokenizer.
    """
    if first_id is None:
        return None
    for prepared in _one_for_each_tokenizer(sources):
        found = _id_before_documents(prepared.manifest)
        # A chat model's config may name the token that begins a turn, which is its tokenizer's `bos_token`.
        if found != first_id and _bos_token_id(prepared.read_tokenizer()) != first_id:
            return (
                f"{prepared.describe()}, whose documents begin with id {found}, "
                f"but the model's begin with {first_id}. Use the model's own tokenizer."
            )
    return None


def _id_before_documents(manifest: TokenManifest) -> int:
    """Returns the id that stands before a document. It tells the usual tokenizers apart."""
    return manifest.end_id if manifest.begin_id is None else manifest.begin_id


def _bos_token_id(tokenizer: Tokenizer | None) -> int | None:
    if not tokenizer or not tokenizer.settings.get("bos_token"):
        return None
    return tokenizer.engine.token_to_id(tokenizer.settings["bos_token"])


def _one_for_each_tokenizer(sources: Iterable[Samples]) -> list[_Prepared]:
    """Returns one folder for each tokenizer and pair of begin and end ids."""
    found = {}
    for samples in sources:
        source = samples.source
        for manifest, folder in zip(source.manifests, source.manifest_folders, strict=True):
            found[manifest.tokenizer_sha256, manifest.begin_id, manifest.end_id] = _Prepared(source, folder, manifest)
    return list(found.values())


def _are_alike(one: Tokenizer | None, other: Tokenizer | None, special_ids: Sequence[int] = ()) -> bool:
    """Whether both tokenizers exist, give any text the same ids, and have the same tokens at the `special_ids`."""
    if not (one and other and one.encodes_like(other)):
        return False
    return all(one.engine.id_to_token(index) == other.engine.id_to_token(index) for index in special_ids)
