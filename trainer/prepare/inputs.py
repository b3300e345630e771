"""Finds the files that `prepare` reads, from the files, folders, patterns and data sets that it is given."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from trainer.config.load import absolute
from trainer.errors import InputError
from trainer.prepare.files import named_together
from trainer.prepare.files.data_sets import Wanted, choose_files
from trainer.prepare.files.indexed_folders import with_listed_shards
from trainer.prepare.files.left_out import LeftOut
from trainer.prepare.files.listing import Given, Listing, StoredFile, list_input
from trainer.storage.folder import FileVersion, Folder
from trainer.storage.many_requests import in_threads


@dataclass(frozen=True)
class Input:
    """A file that `prepare` reads, wherever it is stored."""

    name: str
    size: int
    version: str  # Changes when the content does.
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    stat: Callable[[], FileVersion] | None = None

    def is_as_listed(self) -> bool:
        """Whether this host has the file, with that size and time. Another host may not have the driver's disk."""
        if self.stat is None:
            return True
        try:
            found = self.stat()
        except OSError as error:
            if error.filename is None:  # S3 has failed or refused, and says why.
                raise
            return False
        return found.size == self.size and str(found.modified_ns) == self.version


def find_inputs(
    names: Sequence[str],
    out: Path | Folder,
    *,
    split: str | None = None,
    subset: str | None = None,
    format_name: str | None = None,
) -> list[Input]:
    """Lists the input files: in the order given, and by name within a folder or pattern.

    A data set gives its training split, or the one that `split` names, and this prints what is left out. `subset`
    chooses among the configs of a data set's card. `format_name` is the format in which all files will be read.
    """
    listings = named_together.with_saved_sets_whole(_list_all(names, out), out)
    left_out = LeftOut()
    files = _choose(listings, Wanted(split, subset, format_name), left_out)
    shards = with_listed_shards(files)
    left_out.say()
    named_together.warn_of_non_data(listings, {file.name for file in shards})
    asks_s3 = any(file.name.startswith("s3://") for file in shards)
    return list(in_threads(_as_input, shards) if asks_s3 else map(_as_input, shards))


def _as_input(file: StoredFile) -> Input:
    return Input(file.name, file.size, file.version(), file.open, file.stat)


def _list_all(names: Sequence[str], out: Path | Folder) -> list[Listing]:
    listings = []
    for name in names:
        listing = list_input(name, out)
        # When a command is repeated, a shell's * takes in the output too.
        is_output = len(names) > 1 and absolute(name) == absolute(str(out))
        if listing.files:
            listings.append(listing)
        elif not is_output:
            raise InputError(f"The input {name} does not exist, or holds no files.")
    return listings


def _choose(listings: list[Listing], wanted: Wanted, left_out: LeftOut) -> dict[str, StoredFile]:
    """Returns the files to read, by their names."""
    named = named_together.choose_among_named(listings, wanted.split, wanted.format_name, left_out)
    files: dict[str, StoredFile] = {}
    has_subsets = False
    for listing in listings:
        if listing.name in named.dropped:
            continue
        if listing.given is Given.FILE:
            chosen = list(listing.files.values())
        else:
            split = None if listing.name in named.taken_whole else wanted.split
            choice = choose_files(listing, replace(wanted, split=split), left_out)
            chosen = choice.files
            has_subsets = has_subsets or choice.has_subsets
        for file in chosen:
            if file.name in files:
                raise InputError(f"{file.name} is given twice. To repeat data, use data.weights.")
            files[file.name] = file
    if wanted.subset is not None and not has_subsets:
        raise InputError(
            f"--subset is {wanted.subset}, but no input is a folder with a README.md that lists subsets. "
            "Name the subset's folder or files instead."
        )
    return files
