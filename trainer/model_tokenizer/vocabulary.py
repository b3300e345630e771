"""The size of a model's vocabulary. Trained weights grow to hold the tokens of the data's tokenizer."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.manifest import Manifest
from trainer.config.schema import Config
from trainer.data.s3_listing import S3Listing
from trainer.data.source_files import find_prefixes
from trainer.errors import InputError
from trainer.formats.token_manifest import MANIFEST, TokenManifest
from trainer.model.shape import ModelShape
from trainer.storage.folder import Folder, open_folder
from trainer.tokens.tokenizer import read_tokenizer, stored_tokenizer


def grows_by_itself(config: Config) -> bool:
    return bool(config.model.init_from) and "vocab_size" not in config.model.overrides


def with_datas_vocabulary(
    shape: ModelShape, saved: Manifest | None, paths: Iterable[str], tokenizer_name: str | None
) -> ModelShape:
    """Returns the shape with the vocabulary that the checkpoint has, or else with room for the data's tokens.

    It reads only manifests and tokenizers. Whether those extend the model's own tokenizer is checked later, and so is
    a source that cannot be read here.
    """
    if saved:
        return _with_room_for(shape, saved.shape.vocab_size)

    rows = shape.vocab_size
    for path in paths:
        with contextlib.suppress(InputError):
            rows = _size_for_source(path, rows)
    if tokenizer_name:
        with contextlib.suppress(InputError):
            named = read_tokenizer(tokenizer_name)
            if named.needed_vocab_size > shape.vocab_size:
                rows = max(rows, named.vocab_size)
    return _with_room_for(shape, rows)


def _with_room_for(shape: ModelShape, vocab_size: int) -> ModelShape:
    return shape if vocab_size <= shape.vocab_size else replace(shape, vocab_size=vocab_size)


def _size_for_source(path: str, rows: int) -> int:
    """Returns the size of the source's tokenizer, unless `rows` are enough. A spare token such as <pad> needs none."""
    for folder in _prepared_folders(path):
        manifest = TokenManifest.read(folder)
        if not manifest:
            continue
        if manifest.vocab_size <= rows:
            return rows
        if manifest.largest_id >= rows:
            return manifest.vocab_size
        tokenizer = stored_tokenizer(folder)
        if tokenizer and tokenizer.needed_vocab_size > rows:
            return manifest.vocab_size
    return rows


def _prepared_folders(path: str) -> list[Folder]:
    """Returns the folders of a source that may be outputs of `prepare`."""
    if path.startswith("s3://"):
        return [folder for folder in S3Listing.of(path).listed_folders().values() if folder.has(MANIFEST)]
    folders = dict.fromkeys(Path(prefix).parent for prefix in find_prefixes(Path(path)))
    return [open_folder(folder) for folder in folders]
