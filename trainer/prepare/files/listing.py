"""Lists what an input of `prepare` names: on a disk, in S3, or in a data set on the Hugging Face hub."""

import contextlib
import enum
import fnmatch
import functools
import glob
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trainer.config.load import absolute
from trainer.errors import InputError
from trainer.formats.token_manifest import OUTPUT_FILES, is_output_name
from trainer.storage import hub
from trainer.storage.folder import FileVersion, Folder, open_folder
from trainer.storage.paths import expand_home
from trainer.storage.walk import is_hidden, list_below, refuse_broken_link
from trainer.util import console
from trainer.util.plural import count_of

HUB_PREFIX = "hf://datasets/"
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class StoredFile:
    """A file on a disk, in S3 or on the hub. Nothing is downloaded until it is opened."""

    name: str  # The absolute path, or the address.
    size: int
    version: Callable[[], str]  # In S3 it costs a request, which a file that is left out does not need.
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    stat: Callable[[], FileVersion] | None = None  # Looks at the file again. The hub is asked only for its listing.

    def read(self, limit: int) -> bytes:
        with self.open() as stream:
            return stream.read(limit)


class Given(enum.Enum):
    """How the user has named the files."""

    FILE = enum.auto()
    FOLDER = enum.auto()
    PATTERN = enum.auto()


@dataclass(frozen=True)
class Listing:
    """The files of one input, in the order in which they are read."""

    name: str  # As the user typed it.
    given: Given
    files: dict[str, StoredFile]  # By their paths below `top`.
    on_hub: bool = False

    @property
    def top(self) -> str:
        """The folder that was named, or the one above the file or the first wildcard."""
        return self.name if self.given is Given.FOLDER else _above_wildcard(self.name)


def list_input(name: str, out: Path | Folder) -> Listing:
    """Lists an input, without hidden files and without the token files in `out`."""
    if name.startswith("s3://"):
        return _in_s3(name, out)
    if name.startswith(HUB_PREFIX) or hub.is_hub_id(name):
        return _on_hub(name)
    return _on_disk(name, out)


def _on_disk(name: str, out: Path | Folder) -> Listing:
    path = expand_home(name)
    if path.is_dir():
        given = Given.FOLDER
        top = path
        matches = [path]
    elif path.exists():
        given = Given.FILE
        top = path.parent
        matches = [path]
    else:
        given = Given.PATTERN
        top = next(parent for parent in path.parents if not _WILDCARD.search(str(parent)))
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207

    # The output may lie inside the input, and a pattern with ** matches a folder and its files too.
    seen = {str(Path(absolute(str(out)), file)) for file in OUTPUT_FILES}
    folder_at = functools.cache(open_folder)
    files = {}
    for file in _regular_files(matches, name):
        full_path = absolute(str(file))
        if full_path not in seen:
            seen.add(full_path)
            folder, file_name = posixpath.split(full_path)
            below_top = "/".join(file.parts[len(top.parts) :])
            files[below_top] = _in_folder(folder_at(folder), file_name, file.stat().st_size)
    return Listing(name, given, files)


def _regular_files(matches: list[Path], name: str) -> list[Path]:
    """Puts the files below each folder in its place."""
    files = []
    for path in matches:
        if path.is_dir():
            found = list_below(path)
            below = [str(file.relative_to(path)) for file in found.files + found.hidden]
            files += [path / file for file in _visible(below, name)]
        else:
            refuse_broken_link(path)
            files.append(path)
    for path in files:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. A pipe could not be read again after a kill.")
    return files


def _in_s3(name: str, out: Path | Folder) -> Listing:
    url = name.rstrip("/")
    if _WILDCARD.search(url):
        top = _above_wildcard(url)
        folder = open_folder(top)
        sizes = _files_below(folder, out)
        matches = _visible(_matching(sizes, url.removeprefix(f"{top}/")), url)
        return Listing(name, Given.PATTERN, {path: _in_folder(folder, path, sizes[path]) for path in matches})

    folder = open_folder(url)
    sizes = _files_below(folder, out)
    is_bucket = url.count("/") == 2
    if sizes or is_bucket:
        files = {path: _in_folder(folder, path, sizes[path]) for path in _visible(sizes, url)}
        return Listing(name, Given.FOLDER, files)

    top, _, file = url.rpartition("/")
    folder = open_folder(top)
    sizes = folder.files()
    files = {file: _in_folder(folder, file, sizes[file])} if file in sizes else {}
    return Listing(name, Given.FILE, files)


def _files_below(folder: Folder, out: Path | Folder) -> dict[str, int]:
    """The output may lie inside the input. Its files are left out, also those in the sources of --split-by."""

    def is_output(path: str) -> bool:
        address = folder.path_of(path)
        below_out = address.removeprefix(f"{out}/")
        return below_out != address and below_out.count("/") <= 1 and is_output_name(posixpath.basename(path))

    return {path: size for path, size in folder.files(recursive=True).items() if not is_output(path)}


def _in_folder(folder: Folder, path: str, size: int) -> StoredFile:
    return StoredFile(
        name=f"{folder}/{path}",
        size=size,
        version=functools.partial(folder.version, path),
        open=functools.partial(folder.open, path),
        stat=functools.partial(folder.stat, path),
    )


def _on_hub(name: str) -> Listing:
    """Lists a data set's files, from `owner/name` and perhaps a path, as in HuggingFaceFW/fineweb/sample/10BT."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    parts = name.removeprefix(HUB_PREFIX).rstrip("/").split("/")
    repository = "/".join(parts[:2])
    wanted = "/".join(parts[2:])
    above = _above_wildcard(wanted)
    with hub.explained("The input", repository):
        tree = HfApi().list_repo_tree(repository, above or None, recursive=True, repo_type="dataset")
        entries = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    if wanted in entries:
        given = Given.FILE
    elif _WILDCARD.search(wanted):
        given = Given.PATTERN
    else:
        given = Given.FOLDER
    top = wanted if given is Given.FOLDER else above

    files = {}
    for path in _matching(sorted(entries), wanted):
        below_top = path.removeprefix(f"{top}/")
        if given is Given.FILE or not is_hidden(below_top):  # Every repository has a .gitattributes, so say nothing.
            version = functools.partial(str, entries[path].blob_id)
            download = functools.partial(_download, repository, path)
            files[below_top] = StoredFile(f"{HUB_PREFIX}{repository}/{path}", entries[path].size, version, download)
    return Listing(name, given, files, on_hub=True)


@contextlib.contextmanager
def _download(repository: str, file: str) -> Iterator[IO[bytes]]:
    """Fetches one file into a temporary folder. The hub's cache would grow to the size of the data set."""
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as scratch:
        with hub.explained("The input", repository):
            path = hf_hub_download(repository, file, repo_type="dataset", local_dir=scratch)
        stream = Path(path).open("rb")  # noqa: SIM115
    with stream:  # The file has no name by now, so a killed worker leaves nothing behind.
        yield stream


def _above_wildcard(address: str) -> str:
    """Returns the last folder before the first wildcard, or the parent if there is no wildcard."""
    return _WILDCARD.split(address)[0].rpartition("/")[0]


def _matching(paths: Iterable[str], wanted: str) -> list[str]:
    """Returns the paths that match `wanted`, which is a file, a folder or a pattern."""
    prefix = f"{wanted}/" if wanted else ""
    return [path for path in paths if f"{path}/".startswith(prefix) or fnmatch.fnmatchcase(path, wanted)]


def _visible(paths: Iterable[str], place: str) -> list[str]:
    """Sorts the paths, drops the hidden ones, and says so."""
    everything = set(paths)
    hidden = set(filter(is_hidden, everything))
    if hidden:
        entries = count_of(len(hidden), "hidden file or folder", plural="hidden files or folders")
        which = min(hidden) if len(hidden) == 1 else f"such as {min(hidden)}"
        console.note(f"Leaving out {entries} in {place} ({which}).")
    return sorted(everything - hidden)
