"""Finds a folder's splits by the names of its files and subfolders.

The keywords are those of `datasets`. That library takes any keyword at its word, and drops every file without one, so a
train_station.txt hides a whole corpus. Here a name counts for more the plainer it is, and text needs more proof than
records do.
"""

import collections
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from posixpath import basename, dirname

from trainer.prepare.files.data_files import is_never_data
from trainer.prepare.files.file_names import format_of, stem_of, suffix_of
from trainer.prepare.files.splits import KEYWORDS, TRAIN, Layout, Splits, purpose_of, words_of

_HUB_SHARD = re.compile(r"(\w+(\.\w+)*)-\d{5}-of-\d{5}.*\..*")  # As `push_to_hub` names them.
_HUB_SHARD_FOLDER = "data"
_CORPUS_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens")
_ANY_SIGN = re.compile("|".join([*KEYWORDS, "-of-"]), re.IGNORECASE)
_FILLER_WORDS = {"of", "part", "shard", "split", "set", "data"}


@dataclass(frozen=True)
class Mark:
    """The name of a file, or of a folder above it, that puts the file into a split."""

    data_set: str  # The folder of the data set that has this split.
    split: str
    is_plain: bool  # The name says nothing else: train.csv and test-03/ are plain, and train_station.txt is not.
    other_words: tuple[str, ...] = ()
    is_folder: bool = False

    @property
    def is_training(self) -> bool:
        return purpose_of(self.split) == TRAIN


def find_layout(
    paths: Collection[str], format_name: str | None = None, published: bool = False, saved_sets: Collection[str] = ()
) -> Layout:
    """Sorts the files into splits. `saved_sets` are the folders whose every subfolder is known to be a split."""
    marks = {}
    for path in paths:
        mark = _saved_mark(path, saved_sets) or _mark_of(path)
        if mark:
            marks[path] = mark
    if not marks:
        return Layout(unsplit=list(paths))

    text = {path for path in paths if (format_name or format_of(path)) == "text" and not _is_hub_shard(path)}
    if published:
        text = {path for path in text if suffix_of(path) != ".txt"}
    marks = _without_chance_marks(marks, text, paths)
    marks = _without_rivals_of_hub_shards(marks)
    marks = _without_lone_shard_names(marks)

    splits_of_folder: dict[str, Splits] = collections.defaultdict(dict)
    for path, mark in marks.items():
        splits_of_folder[mark.data_set].setdefault(mark.split, []).append(path)
    layout = Layout(list(splits_of_folder.values()))

    unmarked = [path for path in paths if path not in marks]
    complete = _complete_data_sets(marks, unmarked, text)
    for path in unmarked:
        is_beside_card = published and bool(complete) and "/" not in path
        if is_beside_card or complete.intersection(folders_above(path)):
            layout.strays.append(path)
        else:
            layout.unsplit.append(path)
    return layout


def folders_above(path: str) -> Iterator[str]:
    """Yields the folders that hold a relative path, from the innermost to the top one, which is ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def _saved_mark(path: str, saved_sets: Collection[str]) -> Mark | None:
    folder = path.rpartition("/")[0]
    if saved_sets and folder and dirname(folder) in saved_sets:
        return Mark(dirname(folder), basename(folder), is_plain=True, is_folder=True)
    return None


def _mark_of(path: str) -> Mark | None:
    """Of several keywords in a path, a plain one wins. Among those, held-out data wins, as in training/test.jsonl."""
    if not _ANY_SIGN.search(path):  # A short cut, since a corpus may have millions of files.
        return None
    candidates = [_file_mark(path), *(_folder_mark(folder, path) for folder in folders_above(path) if folder)]
    marks = [mark for mark in candidates if mark]
    plain = [mark for mark in marks if mark.is_plain]
    held_out = [mark for mark in plain if not mark.is_training]
    if held_out:
        return held_out[-1]
    if marks:
        return (plain or marks)[0]
    hub_split = _hub_split(path)
    if hub_split and _is_hub_shard(path):
        return Mark(_data_set_of(path), hub_split, is_plain=True)
    return None


def _file_mark(path: str) -> Mark | None:
    hub_split = _hub_split(path)
    if hub_split and purpose_of(hub_split):
        return Mark(_data_set_of(path), hub_split, is_plain=True)
    return _keyword_mark(stem_of(path), _data_set_of(path), is_folder=False)


def _folder_mark(folder: str, path: str) -> Mark | None:
    name = basename(folder)
    mark = _keyword_mark(name, _data_set_of(folder), is_folder=True)
    # llm-foundry writes train_small beside train, as a split of its own that repeats some of the rows.
    if mark and not mark.is_plain and format_of(path) in ("mds", "arrow") and words_of(name)[0] in KEYWORDS:
        return Mark(mark.data_set, name, is_plain=True, is_folder=True)
    return mark


def _keyword_mark(name: str, data_set: str, is_folder: bool) -> Mark | None:
    purpose = purpose_of(name)
    if purpose is None:
        return None
    other_words = tuple(word for word in words_of(name) if word not in KEYWORDS and word not in _FILLER_WORDS)
    keywords = [word for word in words_of(name) if word in KEYWORDS]
    is_plain = len(keywords) == 1 and not other_words
    return Mark(data_set, purpose, is_plain, other_words, is_folder)


def _hub_split(path: str) -> str | None:
    shard = _HUB_SHARD.fullmatch(basename(path))
    return shard[1] if shard else None


def _is_hub_shard(path: str) -> bool:
    return basename(dirname(path)) == _HUB_SHARD_FOLDER and _hub_split(path) is not None


def _data_set_of(path: str) -> str:
    """Returns the folder of the data set to which a split's file or folder belongs."""
    folder = dirname(path)
    return dirname(folder) if basename(folder) == _HUB_SHARD_FOLDER else folder


def _without_chance_marks(marks: dict[str, Mark], text: set[str], paths: Collection[str]) -> dict[str, Mark]:
    """Drops the marks of text files, except where the folder is clearly laid out in splits."""
    with_training_records = {mark.data_set for path, mark in marks.items() if path not in text and mark.is_training}
    kept = {path: mark for path, mark in marks.items() if path not in text}
    text_marks: dict[str, dict[str, Mark]] = collections.defaultdict(dict)
    for path, mark in marks.items():
        is_script = not _is_corpus_text(path) and not mark.is_folder  # Such as train.py beside eval.py.
        if path in text and not is_script:
            text_marks[mark.data_set][path] = mark

    files_below = _count_below(paths)
    for folder, its_marks in text_marks.items():
        if folder in with_training_records or _are_text_splits(its_marks, files_below[folder]):
            kept.update(its_marks)
    return kept


def _is_corpus_text(path: str) -> bool:
    """Whether the suffix is one that text corpora have, as in wiki.train.raw or news.train, and not one of code."""
    suffix = suffix_of(path)
    return suffix in _CORPUS_SUFFIXES or suffix.removeprefix(".") in KEYWORDS


def _are_text_splits(marks: dict[str, Mark], files_in_folder: int) -> bool:
    """Whether several names agree that these are splits, since one name may be chance."""
    training = {mark.other_words for mark in marks.values() if mark.is_training}
    held_out = {mark.other_words for mark in marks.values() if not mark.is_training}
    twins = training & held_out  # As in wiki.train.raw and wiki.test.raw.
    if twins and len(marks) == files_in_folder:
        return True
    if not all(map(_is_corpus_text, marks)):
        return False  # A project's train/ and test/ packages.
    if twins and any(TRAIN in words_of(path) for path in marks):  # Not model_training.txt and model_evaluation.txt.
        return True
    plain_splits = {mark.split for mark in marks.values() if mark.is_plain}
    if TRAIN in plain_splits:
        return bool(held_out)
    are_files = not any(mark.is_folder for mark in marks.values())
    return are_files and len(plain_splits) > 1  # valid.txt and test.txt.


def _without_rivals_of_hub_shards(marks: dict[str, Mark]) -> dict[str, Mark]:
    """Where data/ holds the hub's shards, a train.jsonl elsewhere is what they were made from."""
    sharded = {mark.data_set for path, mark in marks.items() if _is_hub_shard(path) and mark.is_training}
    return {
        path: mark for path, mark in marks.items() if _is_hub_shard(path) or sharded.isdisjoint(folders_above(path))
    }


def _without_lone_shard_names(marks: dict[str, Mark]) -> dict[str, Mark]:
    """With no other split beside it, the "part" in data/part-00000-of-00009.parquet is just a name."""
    splits_of_folder = collections.defaultdict(set)
    for mark in marks.values():
        splits_of_folder[mark.data_set].add(mark.split)
    return {
        path: mark
        for path, mark in marks.items()
        if mark.is_folder or purpose_of(mark.split) or len(splits_of_folder[mark.data_set]) > 1
    }


def _complete_data_sets(marks: dict[str, Mark], unmarked: list[str], text: set[str]) -> set[str]:
    """Returns the folders whose training split is surely all of their training data."""
    marks_of_folder = collections.defaultdict(list)
    for mark in marks.values():
        marks_of_folder[mark.data_set].append(mark)
    unmarked_below = _count_below([path for path in unmarked if not is_never_data(path)])

    plain_records = [mark for path, mark in marks.items() if mark.is_plain and path not in text]
    complete = {mark.data_set for mark in plain_records if mark.is_training}
    for folder, its_marks in marks_of_folder.items():
        has_both_kinds = {mark.is_training for mark in its_marks} == {True, False}
        is_mostly_marked = unmarked_below[folder] <= len(its_marks)
        if has_both_kinds and is_mostly_marked:
            complete.add(folder)
    return complete


def _count_below(paths: Collection[str]) -> collections.Counter[str]:
    return collections.Counter(folder for path in paths for folder in folders_above(path))
