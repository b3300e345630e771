"""Finds the files that `prepare` is given: on a disk, in S3, or in a data set on the Hugging Face hub."""

import contextlib
import fnmatch
import functools
import glob
import io
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from trainer.config.load import absolute
from trainer.errors import InputError
from trainer.tokens import arrow, mds
from trainer.tokens.token_manifest import OUTPUT_FILES
from trainer.util import console, hub
from trainer.util.paths import expand_home
from trainer.util.storage import Folder, open_folder
from trainer.util.walk import is_hidden, list_below, refuse_broken_link

_HUB = "hf://datasets/"
_HUB_FORMATS = (".parquet", ".jsonl", ".arrow", ".json", ".csv", ".txt")  # A repository may hold several.
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Input:
    name: str
    size: int
    version: str  # Changes when the content does.
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


def find_inputs(names: Sequence[str], out: Path) -> list[Input]:
    """Lists the input files: in the order given, and by name within a folder or pattern."""
    inputs: dict[str, Input] = {}
    for name in names:
        if name.startswith("s3://"):
            found = _in_s3(name)
        elif name.startswith(_HUB) or hub.is_hub_id(name):
            found = _on_hub(name.removeprefix(_HUB))
        else:
            found = _on_disk(name, out)
        # When a command is repeated, a shell's * takes in the output too.
        if not found and not (len(names) > 1 and absolute(name) == absolute(str(out))):
            raise InputError(f"The input {name} does not exist, or holds no files.")
        for item in _training_split(found):
            if inputs.setdefault(item.name, item) is not item:
                raise InputError(f"{item.name} is given twice. To repeat data, use data.weights.")
    return _without_bookkeeping(_with_mds_unpacked(inputs))


def _training_split(found: list[Input]) -> list[Input]:
    """Of the MDS folders that llm-foundry writes side by side, keeps the one for training."""
    folders = {item.name.rpartition("/")[0] for item in found if ".mds" in PurePosixPath(item.name).suffixes}
    parents = {folder.removesuffix("/train") for folder in folders if folder.endswith("/train")}
    others = {folder for folder in folders if folder.rpartition("/")[0] in parents and not folder.endswith("/train")}
    if others:
        console.say(f"Taking the train split, and leaving out {', '.join(sorted(others))}.")
    return [item for item in found if item.name.rpartition("/")[0] not in others]


def _with_mds_unpacked(inputs: dict[str, Input]) -> dict[str, Input]:
    """Puts the shards that an MDS index lists in the place of its folder's files. A merged index covers those below."""
    for name in sorted((name for name in inputs if name.endswith(f"/{mds.INDEX}")), key=len):
        if name not in inputs:
            continue
        with inputs[name].open() as stream:
            if not mds.is_index(content := stream.read(2**28)):
                continue
        folder = name.rpartition("/")[0]
        below = {n.removeprefix(f"{folder}/"): item for n, item in inputs.items() if n.startswith(f"{folder}/")}
        shards = {}
        for shard in mds.read_index(content, folder):
            stored = below[file := shard.stored_name(below, folder)]
            opening = functools.partial(_unpacked, shard, file, folder, stored)
            shards[f"{folder}/{shard.name}"] = Input(f"{folder}/{shard.name}", stored.size, stored.version, opening)
        items = [item for n, each in inputs.items() for item in (shards.values() if n == name else [each])]
        inputs = {
            item.name: item for item in items if item is shards.get(item.name) or not item.name.startswith(f"{folder}/")
        }
    return inputs


def _unpacked(shard: mds.Shard, file: str, folder: str, stored: Input) -> IO[bytes]:
    with stored.open() as stream:
        return io.BytesIO(shard.unpack(file, stream.read(), folder))


def _without_bookkeeping(inputs: dict[str, Input]) -> list[Input]:
    """Of each `save_to_disk` folder, keeps the Arrow files that it lists. Of several splits, keeps the training one."""
    dropped: set[str] = set()
    for name, item in inputs.items():
        folder, _, file = name.rpartition("/")
        if file == "dataset_dict.json":
            if f"{folder}/train/state.json" not in inputs:
                raise InputError(f"{folder} has several splits, and none is called train. Name the folder of one.")
            console.say(f"Taking the train split of {folder}, and no other.")
            dropped |= {n for n in inputs if n.startswith(f"{folder}/") and not n.startswith(f"{folder}/train/")}
        elif file == "state.json":
            with item.open() as stream:
                if b'"_data_files"' not in (state := stream.read(2**24)):
                    continue
            listed = {f"{folder}/{file}" for file in arrow.listed_files(state, name)}
            if missing := listed - inputs.keys():
                raise InputError(f"{min(missing)} is missing, though {name} lists it.")
            caches = {n for n in inputs if n.endswith(".arrow") and n.rpartition("/")[0] == folder} - listed
            dropped |= {name, f"{folder}/dataset_info.json", f"{folder}/README.md", *caches}
    if inputs and inputs.keys() <= dropped:
        raise InputError(f"{min(inputs)} belongs to a saved data set with no rows.")
    return [item for name, item in inputs.items() if name not in dropped]


def _visible(names: Sequence[str], place: str) -> list[str]:
    """Drops the hidden names, and says so."""
    hidden = set(filter(is_hidden, names))
    if hidden:
        console.note(f"Leaving out {len(hidden)} hidden files or folders in {place}, such as {min(hidden)}.")
    return sorted(set(names) - hidden)


def _on_disk(name: str, out: Path) -> list[Input]:
    given = expand_home(name)
    matches = [given] if given.exists() else map(Path, sorted(glob.glob(str(given), recursive=True)))  # noqa: PTH207
    files: list[Path] = []
    for path in matches:
        if path.is_dir():
            listing = list_below(path)
            below = [str(file.relative_to(path)) for file in listing.files + listing.hidden]
            files += [path / file for file in _visible(below, name)]
        else:
            refuse_broken_link(path)
            files.append(path)
    for path in files:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. A pipe could not be read again after a kill.")
    # A pattern with ** matches a folder and its files too, and the output may lie inside the input.
    paths = dict.fromkeys(Path(absolute(str(path))) for path in files)
    outputs = {Path(absolute(str(out)), file) for file in OUTPUT_FILES}
    return [
        _in_folder(open_folder(path.parent), path.name, path.stat().st_size) for path in paths if path not in outputs
    ]


def _in_folder(folder: Folder, file: str, size: int) -> Input:
    return Input(f"{folder}/{file}", size, folder.version(file), functools.partial(folder.open, file))


def _select(files: Sequence[str], wanted: str) -> list[str]:
    """Returns the files that match `wanted`, which is a file, a folder or a pattern."""
    return [
        file for file in files if f"{file}/".startswith(f"{wanted}/".lstrip("/")) or fnmatch.fnmatchcase(file, wanted)
    ]


def _in_s3(url: str) -> list[Input]:
    url = url.rstrip("/")
    if wildcard := _WILDCARD.search(url):
        cut = url.rindex("/", 0, wildcard.start())
        parent, wanted = url[:cut], url[cut + 1 :]
        sizes = open_folder(parent).files(recursive=True)
    elif sizes := open_folder(url).files(recursive=True):
        parent, wanted = url, ""
    elif url.count("/") > 2:
        parent, _, wanted = url.rpartition("/")
        sizes = open_folder(parent).files()
    else:
        return []
    return [_in_folder(open_folder(parent), file, sizes[file]) for file in _visible(_select(list(sizes), wanted), url)]


def _on_hub(address: str) -> list[Input]:
    """Lists a data set's files, from `owner/name` and perhaps a path, as in HuggingFaceFW/fineweb/sample/10BT."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    repository, wanted = "/".join(address.split("/")[:2]), "/".join(address.split("/")[2:]).rstrip("/")
    above = _WILDCARD.split(wanted)[0].rpartition("/")[0]
    with hub.explained("The input", repository):
        tree = HfApi().list_repo_tree(repository, above or None, recursive=True, repo_type="dataset")
        files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    candidates = _select(sorted(files), wanted)
    by_format = ([file for file in candidates if suffix in PurePosixPath(file).suffixes] for suffix in _HUB_FORMATS)
    chosen = next(filter(None, by_format), [])
    if chosen and chosen[0].endswith(".arrow"):
        chosen += [file for file in candidates if PurePosixPath(file).name in ("state.json", "dataset_dict.json")]
    console.say(f"Taking {len(chosen)} of the {len(candidates)} files in {address}.")
    return [
        Input(
            f"{_HUB}{repository}/{file}",
            files[file].size,
            files[file].blob_id,
            functools.partial(_download, repository, file),
        )
        for file in chosen
    ]


@contextlib.contextmanager
def _download(repository: str, file: str) -> Iterator[IO[bytes]]:
    """Fetches one file into a temporary folder. The hub's cache would grow to the size of the data set."""
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as scratch:
        with hub.explained("The input", repository):
            path = hf_hub_download(repository, file, repo_type="dataset", local_dir=scratch)
        with Path(path).open("rb") as stream:
            yield stream
