"""Finds the token files at a path or in S3, tells their format, and opens them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainer.data.s3_listing import S3Listing, refuse_unfinished
from trainer.errors import InputError
from trainer.formats import arrow, mds
from trainer.formats.group_list import refuse_lost_groups
from trainer.formats.megatron import MASK_SUFFIX, PAIR_SUFFIXES, TokenFile
from trainer.formats.token_manifest import FILE_OF_A_PART, MANIFEST, PREFIX, TokenManifest
from trainer.formats.token_part import TokenPart
from trainer.prepare.writer import TokenWriter
from trainer.storage.folder import Folder, LocalFolder
from trainer.storage.walk import Listing, list_below
from trainer.util.background import map_in_background

DISK_THREADS = 16  # For a scan of many files. Most of its time goes to waiting for the file system.
S3_THREADS = 192


@dataclass(frozen=True)
class SourceFiles:
    """The opened files of a source, in any format."""

    folder: Folder  # Of the first file.
    parts: Sequence[TokenPart]
    has_examples: bool  # Examples are packed whole, and all else is cut into samples.
    manifests: dict[Folder, TokenManifest] = field(default_factory=dict)  # For the files that `prepare` wrote.
    is_prepared: bool = False  # Whether it wrote them all.


class _Pair(NamedTuple):
    """Where a .bin file and its .idx file lie. The pairs of one folder share the object for it."""

    folder: Folder
    prefix: str

    def __str__(self) -> str:
        return self.folder.path_of(self.prefix)

    @property
    def is_part(self) -> bool:
        """Whether it is named as `prepare` names the parts of an output in S3."""
        return bool(FILE_OF_A_PART.fullmatch(f"{self.prefix}.bin"))


class _Found(NamedTuple):
    """The Megatron files that a path names."""

    pairs: list[_Pair]
    described_folders: list[Folder]  # Those below it that have a manifest.json. Empty where it names one pair.


def open_source_files(path: str, name: str) -> SourceFiles:
    """Opens Megatron files, on a disk or in S3, or an Arrow set on a disk. `name` is what messages call the source."""
    if path.startswith("s3://"):
        return _open_megatron(_find_in_s3(S3Listing.of(path)), name, S3_THREADS)
    saved_set = arrow.dataset_folder(Path(path))
    if saved_set:
        batches = arrow.open_batches(saved_set)
        return SourceFiles(LocalFolder(str(saved_set)), batches, has_examples=arrow.holds_examples(batches))
    return _open_megatron(_find_on_a_disk(Path(path)), name, DISK_THREADS)


def _open_megatron(found: _Found, name: str, threads: int) -> SourceFiles:
    manifests = _read_manifests(found, threads)
    _refuse_lost_parts(found, manifests)
    pairs = [pair for pair in found.pairs if not _is_stray(pair, manifests.get(pair.folder))]
    if not pairs:
        raise InputError(f"{found.pairs[0]} is left over from an earlier prepare, and its manifest does not list it.")
    files = list(map_in_background(lambda pair: TokenFile(*pair), pairs, threads))

    described: dict[Folder, TokenManifest] = {}
    is_prepared = True
    for pair, file in zip(pairs, files, strict=True):
        manifest = manifests.get(pair.folder)
        if manifest and pair.prefix in manifest.tokens_by_prefix:
            _check_against_manifest(pair, file, manifest)
            described[pair.folder] = manifest
        else:
            is_prepared = False

    masked = [file for file in files if file.has_masks]
    if 0 < len(masked) < len(files):
        raise InputError(
            f"{name} holds both examples, such as {masked[0].file.path}, and plain text. "
            "Name each as a source of its own."
        )
    return SourceFiles(pairs[0].folder, files, has_examples=bool(masked), manifests=described, is_prepared=is_prepared)


def _read_manifests(found: _Found, threads: int) -> dict[Folder, TokenManifest]:
    """Reads the manifests that `prepare` has written. Another tool's manifest.json may hold anything."""
    like_ours = {pair.folder for pair in found.pairs if pair.prefix == PREFIX or pair.is_part}

    def read(folder: Folder) -> TokenManifest | None:
        if folder in like_ours:
            return TokenManifest.read(folder)
        with contextlib.suppress(InputError):
            return TokenManifest.read(folder)
        return None

    folders = list(like_ours.union(found.described_folders))
    manifests = map_in_background(read, folders, threads)
    return {folder: manifest for folder, manifest in zip(folders, manifests, strict=True) if manifest}


def _refuse_lost_parts(found: _Found, manifests: Mapping[Folder, TokenManifest]) -> None:
    present = set(found.pairs)
    for folder in found.described_folders:
        listed = manifests[folder].parts if folder in manifests else None
        for prefix in listed or ():
            if _Pair(folder, prefix) not in present:
                raise InputError(f"{folder.path_of(prefix)}.bin is missing, but its manifest lists it. Restore it.")


def _is_stray(pair: _Pair, manifest: TokenManifest | None) -> bool:
    """Whether a pair is a part that its manifest does not list, as a lost worker's may be. Refuses one with none."""
    if not pair.is_part:
        return False
    if not manifest:
        raise InputError(
            f"{pair} is a part of an output of trainer prepare, but no {MANIFEST} lies beside it. That output is "
            "unfinished, or only some of it was copied."
        )
    return pair.prefix not in manifest.tokens_by_prefix


def _check_against_manifest(pair: _Pair, file: TokenFile, manifest: TokenManifest) -> None:
    listed_tokens = manifest.tokens_by_prefix[pair.prefix]
    if listed_tokens != file.length:
        raise InputError(f"{pair} has {file.length:,} tokens, but its manifest has {listed_tokens:,}.")
    if manifest.has_examples and not file.has_masks:
        raise InputError(f"{pair}{MASK_SUFFIX} is missing. It says which tokens count in the loss.")


def _find_in_s3(listing: S3Listing) -> _Found:
    """Finds the pairs in the order that a copy on a disk would have them."""
    folders = listing.listed_folders()
    names = [name for name in listing.objects if name.endswith(PAIR_SUFFIXES)]
    if not names:
        raise InputError(f"{listing.folder} holds no .bin/.idx token files, and no state.json of an Arrow set.")
    pairs = []
    for path in sorted({name.rpartition(".")[0] for name in names}):
        prefix = path.rpartition("/")[2]
        pairs.append(_Pair(folders[path.removesuffix(prefix)], prefix))
    described = [] if listing.pair else [folder for folder in folders.values() if folder.has(MANIFEST)]
    return _Found(pairs, list(described))


def _find_on_a_disk(path: Path) -> _Found:
    listing = list_below(path) if path.is_dir() else None
    folder_at = functools.cache(lambda place: LocalFolder(str(place)))
    prefixes = [Path(prefix) for prefix in find_prefixes(path, listing)]
    pairs = [_Pair(folder_at(prefix.parent), prefix.name) for prefix in prefixes]
    manifests = [file for file in listing.files if file.name == MANIFEST] if listing else []
    return _Found(pairs, [folder_at(file.parent) for file in manifests])


def find_prefixes(path: Path, listing: Listing | None = None) -> list[str]:
    """Returns the Megatron files that a path names: a folder, a prefix, or one file of a pair.

    A caller that has listed the folder passes that `listing`.
    """
    if path.is_dir():
        prefixes = _prefixes_below(path, listing or list_below(path))
        if prefixes:
            return prefixes
    elif any(Path(f"{path}{suffix}").exists() for suffix in PAIR_SUFFIXES):
        return [str(path)]
    elif not path.exists():
        raise InputError(f"The data {path} does not exist. In a container, is its folder mounted?")
    elif path.suffix in PAIR_SUFFIXES:
        return [str(path.with_suffix(""))]
    raise InputError(
        f"{path} holds no .bin/.idx token files. Make them from text with: "
        "trainer prepare INPUT --tokenizer TOKENIZER --out DIR"
    )


def _prefixes_below(top: Path, listing: Listing) -> list[str]:
    """Refuses an output of `prepare` that is not whole, and MDS folders that have to be named one by one."""
    for folder in {file.parent for file in listing.hidden}:  # The writer's working files are hidden.
        if TokenWriter.left_unfinished(folder) and not TokenManifest.read(folder):
            raise InputError(f"{folder} is unfinished. Run its trainer prepare command again, or delete it.")
    names = [str(file.relative_to(top)) for file in listing.files + listing.hidden]
    refuse_unfinished(str(top), names)  # It may have been copied from S3.
    refuse_lost_groups(LocalFolder(str(top)), names)
    prefixes = {str(file.with_suffix("")) for file in listing.files if file.suffix in PAIR_SUFFIXES}
    if not prefixes:
        mds.refuse_splits(str(top), (str(file.relative_to(top)) for file in listing.files))
    return sorted(prefixes)
