"""Finds the token files at a path or in S3, tells their format, and opens them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainer.data.s3_listing import S3Listing, refuse_unfinished
from trainer.errors import InputError
from trainer.formats import arrow, mds
from trainer.formats.megatron import MASK_SUFFIX, PAIR_SUFFIXES, TokenFile
from trainer.formats.token_manifest import PREFIX, TokenManifest
from trainer.formats.token_part import TokenPart
from trainer.prepare.writer import TokenWriter
from trainer.storage.folder import Folder, LocalFolder
from trainer.storage.walk import list_below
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


def open_source_files(path: str, name: str) -> SourceFiles:
    """Opens Megatron files, on a disk or in S3, or an Arrow set on a disk. `name` is what messages call the source."""
    if path.startswith("s3://"):
        listing = S3Listing.of(path)
        return _open_megatron(_pairs_in_s3(listing), name, is_folder=not listing.pair, threads=S3_THREADS)
    saved_set = arrow.dataset_folder(Path(path))
    if saved_set:
        batches = arrow.open_batches(saved_set)
        return SourceFiles(LocalFolder(str(saved_set)), batches, has_examples=arrow.holds_examples(batches))
    return _open_megatron(_pairs_on_a_disk(Path(path)), name, is_folder=Path(path).is_dir(), threads=DISK_THREADS)


def _open_megatron(pairs: list[_Pair], name: str, is_folder: bool, threads: int) -> SourceFiles:
    manifests = _read_manifests(pairs, threads)
    if is_folder:
        pairs = _as_their_manifests_list(pairs, manifests)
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


def _read_manifests(pairs: list[_Pair], threads: int) -> dict[Folder, TokenManifest]:
    """Reads the manifests beside the pairs that are named as `prepare` names its own."""
    folders = list(dict.fromkeys(pair.folder for pair in pairs if pair.prefix == PREFIX or _is_part(pair)))
    found = map_in_background(TokenManifest.read, folders, threads)
    return {folder: manifest for folder, manifest in zip(folders, found, strict=True) if manifest}


def _as_their_manifests_list(pairs: list[_Pair], manifests: Mapping[Folder, TokenManifest]) -> list[_Pair]:
    """Refuses an output that has lost a part. Leaves out parts that are in no manifest, as a lost worker's may be."""
    present = set(pairs)
    for folder, manifest in manifests.items():
        for prefix in manifest.parts or ():
            if _Pair(folder, prefix) not in present:
                raise InputError(f"{folder.path_of(prefix)}.bin is missing, but its manifest lists it. Restore it.")

    def is_stray(pair: _Pair) -> bool:
        manifest = manifests.get(pair.folder)
        return bool(manifest and manifest.parts and _is_part(pair) and pair.prefix not in manifest.parts)

    return [pair for pair in pairs if not is_stray(pair)]


def _is_part(pair: _Pair) -> bool:
    return pair.prefix.startswith(f"{PREFIX}-")


def _check_against_manifest(pair: _Pair, file: TokenFile, manifest: TokenManifest) -> None:
    listed_tokens = manifest.tokens_by_prefix[pair.prefix]
    if listed_tokens != file.length:
        raise InputError(f"{pair} has {file.length:,} tokens, but its manifest has {listed_tokens:,}.")
    if manifest.has_examples and not file.has_masks:
        raise InputError(f"{pair}{MASK_SUFFIX} is missing. It says which tokens count in the loss.")


def _pairs_in_s3(listing: S3Listing) -> list[_Pair]:
    """Returns the pairs in the order that a copy on a disk would have them."""
    folders = listing.listed_folders()
    names = [name for name in listing.objects if name.endswith(PAIR_SUFFIXES)]
    if not names:
        raise InputError(f"{listing.folder} holds no .bin/.idx token files, and no state.json of an Arrow set.")
    pairs = []
    for path in sorted({name.rpartition(".")[0] for name in names}):
        prefix = path.rpartition("/")[2]
        pairs.append(_Pair(folders[path.removesuffix(prefix)], prefix))
    return pairs


def _pairs_on_a_disk(path: Path) -> list[_Pair]:
    prefixes = list(map(Path, find_prefixes(path)))
    folders = {prefix.parent: LocalFolder(str(prefix.parent)) for prefix in prefixes}
    return [_Pair(folders[prefix.parent], prefix.name) for prefix in prefixes]


def find_prefixes(path: Path) -> list[str]:
    """Returns the Megatron files that a path names: a folder, a prefix, or one file of a pair."""
    if path.is_dir():
        prefixes = _prefixes_below(path)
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


def _prefixes_below(top: Path) -> list[str]:
    """Refuses an output of `prepare` that is unfinished, and MDS folders that have to be named one by one."""
    listing = list_below(top)
    for folder in {file.parent for file in listing.hidden}:  # The writer's working files are hidden.
        if TokenWriter.left_unfinished(folder) and not TokenManifest.read(folder):
            raise InputError(f"{folder} is unfinished. Run its trainer prepare command again, or delete it.")
    names = [str(file.relative_to(top)) for file in listing.files + listing.hidden]
    refuse_unfinished(str(top), names)  # It may have been copied from S3.
    prefixes = {str(file.with_suffix("")) for file in listing.files if file.suffix in PAIR_SUFFIXES}
    if not prefixes:
        mds.refuse_splits(str(top), (str(file.relative_to(top)) for file in listing.files))
    return sorted(prefixes)
