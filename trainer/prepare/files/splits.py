"""Chooses among a data set's splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainer.errors import InputError
from trainer.prepare.files.file_names import stem_of
from trainer.prepare.files.left_out import LeftOut, some_of

TRAIN = "train"
ALL = "all"
# The words by which `datasets` knows a split in the name of a file or folder.
KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[\W\d_]+")
_IN_NO_SPLIT = "In no split, beside a training split. --split all takes every data file."

Splits = dict[str, list[str]]  # The files of each split of one data set.


@dataclass
class Layout:
    """How a folder's files fall into splits. One folder may hold several data sets."""

    data_sets: list[Splits] = field(default_factory=list)
    unsplit: list[str] = field(default_factory=list)  # Data that has no splits, and so is training data.
    strays: list[str] = field(default_factory=list)  # Files of a data set that are in none of its splits.

    def split_names(self) -> set[str]:
        names = {name for splits in self.data_sets for name in splits}
        return names | {TRAIN} if self.unsplit else names

    def files(self) -> list[str]:
        in_splits = [path for splits in self.data_sets for paths in splits.values() for path in paths]
        return in_splits + self.unsplit + self.strays


def words_of(name: str) -> list[str]:
    return [word for word in _BETWEEN_WORDS.split(name.lower()) if word]


def purpose_of(name: str) -> str | None:
    """Returns train, validation or test, by the name's last keyword. So dev_to_train is for training."""
    purposes = [KEYWORDS[word] for word in words_of(name) if word in KEYWORDS]
    return purposes[-1] if purposes else None


def choose_split(layout: Layout, wanted: str | None, place: str, left_out: LeftOut) -> set[str]:
    """Returns the files of the split that `wanted` names, or of several, as in train+validation.

    Where the folder holds several data sets, each gives what it has of that split.
    """
    if wanted == ALL and ALL not in layout.split_names():
        return set(layout.files())
    chosen: set[str] = set()
    for name in (wanted or TRAIN).split("+"):
        files = _files_of(layout, name, place, left_out)
        if not files:
            raise _no_such_split(layout, name if wanted else None, place)
        chosen.update(files)

    for splits in layout.data_sets:
        for name, paths in splits.items():
            left_out.add_split(name, set(paths) - chosen)
    left_out.add_split(TRAIN, set(layout.unsplit) - chosen)
    left_out.add(_IN_NO_SPLIT, set(layout.strays) - chosen)
    return chosen


def _files_of(layout: Layout, wanted: str, place: str, left_out: LeftOut) -> list[str]:
    files = []
    for splits in layout.data_sets:
        name = _meant_split(splits, wanted, place)
        if name is not None:
            files += splits[name]
            left_out.splits_taken.add(name)
    if KEYWORDS.get(wanted) == TRAIN:
        files += layout.unsplit
        if layout.unsplit and layout.data_sets:
            left_out.splits_taken.add(TRAIN)
        return files
    if files:
        return files
    # The user may know a split that the names do not show to be one, such as holdout.jsonl.
    left_out.splits_taken.add(wanted)
    return [path for path in layout.files() if wanted in (stem_of(path), *path.split("/")[:-1])]


def _meant_split(splits: Splits, wanted: str, place: str) -> str | None:
    """Returns the split of that name. A keyword also stands for the only split of its purpose: train for train_sft."""
    if wanted in splits:
        return wanted
    if wanted not in KEYWORDS:
        return None
    purpose = KEYWORDS[wanted]
    if purpose in splits:
        return purpose
    candidates = [name for name in splits if purpose_of(name) == purpose]
    if len(candidates) > 1:
        raise InputError(f"{place} has several {purpose} splits. {_how_to_choose(splits)}")
    if candidates:
        return candidates[0]
    # A split such as "corpus" may be meant for training, so other data sets in the folder must not hide it.
    if purpose == TRAIN and any(purpose_of(name) is None for name in splits):
        raise InputError(f"{place} has no training split. {_how_to_choose(splits)}")
    return None


def _no_such_split(layout: Layout, wanted: str | None, place: str) -> InputError:
    if wanted is None:
        return InputError(f"{place} has no training split. {_how_to_choose(layout.split_names())}")
    return InputError(f"--split names {wanted!r}, but {place} has only: {some_of(layout.split_names(), 20)}.")


def _how_to_choose(names: Iterable[str]) -> str:
    return f"Its splits are: {some_of(names, 20)}. Choose with --split NAME, --split NAME+NAME or --split all."
