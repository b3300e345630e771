"""Tells the user which files `prepare` leaves out, in a few lines however many there are."""

import collections
from collections.abc import Iterable

from trainer.util import console
from trainer.util.plural import count_of


class LeftOut:
    """Collects the files that are left out, by their reason, and the names of the splits."""

    def __init__(self) -> None:
        self.splits_taken: set[str] = set()
        self._other_splits: set[str] = set()
        self._in_other_splits: set[str] = set()
        self._by_reason: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, reason: str, paths: Iterable[str]) -> None:
        for path in paths:
            self._by_reason[reason].add(path)

    def add_split(self, split: str, paths: Iterable[str]) -> None:
        for path in paths:
            self._other_splits.add(split)
            self._in_other_splits.add(path)

    def forget(self, paths: set[str]) -> None:
        """Takes back files of other splits that turn out not to exist."""
        self._in_other_splits -= paths

    def include(self, other: "LeftOut", folder: str) -> None:
        """Takes over the findings for a folder, whose paths are relative to it."""
        prefix = f"{folder.rstrip('/')}/" if folder else ""
        self.splits_taken |= other.splits_taken
        self._other_splits |= other._other_splits
        self._in_other_splits |= {prefix + path for path in other._in_other_splits}
        for reason, paths in other._by_reason.items():
            self.add(reason, (prefix + path for path in paths))

    def say(self) -> None:
        if self.splits_taken:
            noun = "split" if len(self.splits_taken) == 1 else "splits"
            console.say(f"Taking the {some_of(self.splits_taken, 8)} {noun}.")
        if self._in_other_splits:
            reason = f"Not in that split, but in {some_of(self._other_splits, 8)}. --split takes another, or all."
            _say_files(self._in_other_splits, reason)
        for reason, paths in self._by_reason.items():
            _say_files(paths, reason)


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """Lists the first few names, as in "a, b, c and 97 more"."""
    ordered = sorted(set(names))
    shown = ", ".join(ordered[:limit])
    if len(ordered) <= limit:
        return shown
    return f"{shown} and {len(ordered) - limit:,} more"


def _say_files(paths: set[str], reason: str) -> None:
    files = count_of(len(paths), "file")
    console.say(f"Leaving out {files} ({some_of(paths, 4)}). {reason}")
