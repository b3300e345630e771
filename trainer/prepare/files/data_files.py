"""Tells a data set's data from its other files: the README, scripts, images, and copies in another format."""

import collections
import re
from collections.abc import Collection, Mapping
from posixpath import basename, dirname, join

from trainer.prepare.files.file_names import SOURCE_SUFFIXES, format_of, is_format_name, stem_of, suffix_of
from trainer.prepare.files.left_out import LeftOut
from trainer.prepare.files.splits import KEYWORDS

_NOT_DATA = "Not data. Name a file to have it read."
_TEMPLATE = "SageMaker JumpStart's prompt template is not data, and is not applied."
_COPY = "The same name is there in another format."
_OTHER_FORMAT = "Not in the data set's main format. Name a file to have it read."

_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "dummy_data.zip"}
_PAPERWORK = re.compile(
    r"(?i:readme|licen[cs]e|(md5|sha\d+|check)sums?)(\.\w+)?|requirements\.txt|Makefile|.*\.(md5|sha\d+)"
    r"|(\w+_)?(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS)([-_.].*)?"
)
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|svg|bmp|tiff?|ico|wav|mp3|flac|ogg|mp4|pyc)")
_TOOLS_FOLDER = re.compile(r"(^|/)(__MACOSX|__pycache__)/")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")
_MOST_SOURCE_FILES = 10  # Of one suffix. No data set needs more scripts or notes than this.
_FORMATS_BY_PREFERENCE = ["parquet", "arrow", "mds", "json", "csv", "text"]


def drop_non_data(sizes: Mapping[str, int], format_name: str | None, published: bool, left_out: LeftOut) -> list[str]:
    """Returns the files that hold data. A tree of documents or of source code is data throughout.

    `published` says that the folder is known to be a data set, since it is on the hub or has a card.
    """
    templates = _jumpstart_templates(sizes)
    left_out.add(_TEMPLATE, templates)
    paths = [path for path in sizes if path not in templates]
    data = [path for path in paths if not is_never_data(path)]

    records = [path for path in data if format_name != "text" and format_of(path) != "text"]
    only_txt = all(suffix_of(path) == ".txt" for path in data)
    read_as_records = format_name not in (None, "text")
    if published or records or only_txt or read_as_records:
        non_data = set(paths) - set(data)
        non_data |= _accompanying_sources(data, records, sizes, published)
    elif format_name is None:
        non_data = {path for path in paths if basename(path) in _METADATA}
    else:
        non_data = set()
    left_out.add(_NOT_DATA, non_data)
    return [path for path in paths if path not in non_data]


def _accompanying_sources(data: list[str], records: list[str], sizes: Mapping[str, int], published: bool) -> set[str]:
    """Returns the scripts and notes that lie beside a data set's data."""
    sources = collections.defaultdict(list)
    for path in data:
        if suffix_of(path) in SOURCE_SUFFIXES:
            sources[suffix_of(path)].append(path)
    accompanying = set()
    for suffix, files in sources.items():
        if len(files) == len(data) and suffix != ".py":  # A .py file alone is a loading script.
            continue
        if published or not _is_corpus(files, records, sizes):
            accompanying.update(files)
    return accompanying


def is_never_data(path: str) -> bool:
    """Whether the name alone shows that the file is no part of a data set's data."""
    name = basename(path)
    if name in _METADATA or _TOOLS_FOLDER.search(path) or _MEDIA.fullmatch(suffix_of(name)):
        return True
    return format_of(name) == "text" and bool(_PAPERWORK.fullmatch(name))


def _jumpstart_templates(paths: Collection[str]) -> set[str]:
    folders = {dirname(path) for path in paths if path.endswith(".jsonl")}
    return {path for path in (join(folder, "template.json") for folder in folders) if path in paths}


def _is_corpus(sources: list[str], records: list[str], sizes: Mapping[str, int]) -> bool:
    """Whether files of one suffix, such as .md, are too much to be mere company for the records."""
    if len(sources) > _MOST_SOURCE_FILES:
        return True
    source_bytes = sum(sizes[path] for path in sources)
    record_bytes = sum(sizes[path] for path in records)
    return len(sources) > len(records) and source_bytes > record_bytes


def in_main_format(paths: list[str], left_out: LeftOut) -> list[str]:
    """Keeps the commonest format, as `load_dataset` does. It serves published sets, which often come in several."""
    known = [path for path in paths if format_of(path) != "text" or suffix_of(path) == ".txt"]
    if not known:
        return paths
    main_format = _ranked_formats(known)[0]
    kept = [path for path in known if format_of(path) == main_format]
    left_out.add(_OTHER_FORMAT, set(paths) - set(kept))
    return kept


def without_json_beside_json_lines(paths: list[str], left_out: LeftOut) -> list[str]:
    """Beside a published set's JSON Lines, a .json file holds statistics or a copy."""
    if not any(suffix_of(path) == ".jsonl" for path in paths):
        return paths
    left_out.add(_OTHER_FORMAT, (path for path in paths if suffix_of(path) == ".json"))
    return [path for path in paths if suffix_of(path) != ".json"]


def without_copies(paths: list[str], left_out: LeftOut) -> list[str]:
    """Of files that differ only in their format, such as a.csv and a.parquet or parquet/a.parquet, keeps one."""
    if len(set(map(format_of, paths))) < 2:
        return paths
    same_name = collections.defaultdict(list)
    for path in paths:
        stem = _SHARD_NUMBER.sub("", stem_of(path))
        if format_of(path) != "text" or stem in KEYWORDS:  # Other text beside records is a corpus of its own.
            folders = [folder for folder in path.split("/")[:-1] if not is_format_name(folder)]
            same_name[*folders, stem].append(path)

    ranking = _ranked_formats(paths)
    copies: set[str] = set()
    for files in same_name.values():
        best_format = min(map(format_of, files), key=ranking.index)
        copies.update(path for path in files if format_of(path) != best_format)
    left_out.add(_COPY, copies)
    return [path for path in paths if path not in copies]


def _ranked_formats(paths: list[str]) -> list[str]:
    """Returns the formats, the commonest first."""
    counts = collections.Counter(map(format_of, paths))
    return sorted(_FORMATS_BY_PREFERENCE, key=lambda name: -counts[name])
