"""Finds the token files at a path, tells their format, and opens them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainer.errors import InputError
from trainer.formats import arrow, mds
from trainer.formats.megatron import MASK_SUFFIX, TokenFile
from trainer.formats.token_manifest import PREFIX, TokenManifest
from trainer.formats.token_part import TokenPart
from trainer.prepare.writer import TokenWriter
from trainer.storage.walk import list_below

_PAIR_SUFFIXES = (".bin", ".idx")


@dataclass(frozen=True)
class SourceFiles:
    """The opened files of a source, in any format."""

    folder: Path  # Of the first file.
    parts: Sequence[TokenPart]
    real_paths: set[Path]  # Of the .bin files or of the Arrow set, with links resolved.
    has_examples: bool  # Examples are packed whole, and all else is cut into samples.
    manifests: dict[Path, TokenManifest] = field(default_factory=dict)  # By folder, for the files that `prepare` wrote.


def open_source_files(path: str, name: str) -> SourceFiles:
    """Opens the Megatron files or the Arrow set at a local path. `name` is what messages call the source."""
    saved_set = arrow.dataset_folder(Path(path))
    if saved_set:
        return _open_arrow(saved_set)
    return _open_megatron(find_prefixes(Path(path)), name)


def _open_arrow(folder: Path) -> SourceFiles:
    batches = arrow.open_batches(folder)
    return SourceFiles(folder, batches, real_paths={folder.resolve()}, has_examples=arrow.holds_examples(batches))


def _open_megatron(prefixes: list[str], name: str) -> SourceFiles:
    files = [TokenFile.at(prefix) for prefix in prefixes]
    manifests = {}
    for prefix, file in zip(map(Path, prefixes), files, strict=True):
        manifest = TokenManifest.read(prefix.parent) if prefix.name == PREFIX else None
        if manifest:
            _check_against_manifest(prefix, file, manifest)
            manifests[prefix.parent] = manifest

    masked = [file for file in files if file.has_masks]
    if 0 < len(masked) < len(files):
        raise InputError(
            f"{name} holds both examples, such as {masked[0].file.path}, and plain text. "
            "Name each as a source of its own."
        )
    return SourceFiles(
        folder=Path(prefixes[0]).parent,
        parts=files,
        real_paths={Path(f"{prefix}.bin").resolve() for prefix in prefixes},
        has_examples=bool(masked),
        manifests=manifests,
    )


def _check_against_manifest(prefix: Path, file: TokenFile, manifest: TokenManifest) -> None:
    if manifest.tokens != file.length:
        raise InputError(f"{prefix} has {file.length:,} tokens, but its manifest has {manifest.tokens:,}.")
    if manifest.has_examples and not file.has_masks:
        raise InputError(f"{prefix}{MASK_SUFFIX} is missing. It says which tokens count in the loss.")


def find_prefixes(path: Path) -> list[str]:
    """Returns the Megatron files that a path names: a folder, a prefix, or one file of a pair."""
    if path.is_dir():
        prefixes = _prefixes_below(path)
        if prefixes:
            return prefixes
    elif any(Path(f"{path}{suffix}").exists() for suffix in _PAIR_SUFFIXES):
        return [str(path)]
    elif not path.exists():
        raise InputError(f"The data {path} does not exist. In a container, is its folder mounted?")
    elif path.suffix in _PAIR_SUFFIXES:
        return [str(path.with_suffix(""))]
    raise InputError(
        f"{path} holds no .bin/.idx token files. Make them from text with: "
        "trainer prepare INPUT --tokenizer TOKENIZER --out DIR"
    )


def _prefixes_below(top: Path) -> list[str]:
    """Refuses an output of `prepare` that is unfinished, and MDS folders that have to be named one by one."""
    listing = list_below(top)
    for folder in {file.parent for file in listing.hidden}:  # The writer's working files are hidden.
        if TokenWriter.left_unfinished(folder) and not TokenManifest.read(folder):
            raise InputError(f"{folder} is unfinished. Run its trainer prepare command again, or delete it.")
    prefixes = {str(file.with_suffix("")) for file in listing.files if file.suffix in _PAIR_SUFFIXES}
    if not prefixes:
        mds.refuse_splits(str(top), (str(file.relative_to(top)) for file in listing.files))
    return sorted(prefixes)
